site_name: botorch_mocu
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            heading_level: 3
nav:
  - index.md
  - first-campaign.md
  - screen.md
  - concepts.md
  - when.md
  - campaign.md
  - tables.md
  - settings.md
  - contexts.md
  - acquisition.md
  - extensions.md
  - models.md
  - knowledge.md
  - decision.md
  - problems.md
  - descriptors.md
  - plots-and-data.md
  - api.md
  - benchmarks.md
  - limits.md
  - departures.md
  - architecture.md
