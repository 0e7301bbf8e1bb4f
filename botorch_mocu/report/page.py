"""A campaign as one self-contained HTML page."""

from functools import partial

import jinja2

from botorch_mocu.campaign import Campaign
from botorch_mocu.report import figures
from botorch_mocu.report.answers import compose_answers, describe_next_runs
from botorch_mocu.report.formatting import format_designs, format_statistics, get_reasons
from botorch_mocu.report.records import to_records
from botorch_mocu.report.settings_text import (
    describe_objectives,
    describe_rules,
)
from botorch_mocu.report.status import REFERENCE_BATCH_SIZE, compute_status
from botorch_mocu.tables.status import FAILED

#: Marks a file as a report, which a later report may replace.
REPORT_PREFIX = "<!DOCTYPE html><!-- botorch-mocu report -->"
MAX_ROW_COUNT = 20  # A longer table no longer fits a printed page.
MAX_PROFILE_COUNT = 4  # For all targets together; each figure adds to the rendering time.


def render_report(
    campaign: Campaign, title: str = "Campaign", n: int = REFERENCE_BATCH_SIZE
) -> str:
    """Render the page, with the next `n` experiments. It has no scripts, and loads nothing."""
    state = campaign.study
    settings = state.settings
    n = min(n, state.count_available())
    batch = campaign.ask(n) if n else None
    suggestions = [] if batch is None else to_records(campaign, batch)
    status = compute_status(campaign, batch)
    modeled_targets = settings.measured_targets if campaign.has_model else []
    is_failed = state.user_table.status_masks[FAILED].to_numpy()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    return REPORT_PREFIX + environment.get_template("page.html").render(
        title=title,
        status=status.to_dict(),
        format_designs=partial(format_designs, campaign=campaign),
        format_statistics=format_statistics,
        get_reasons=partial(get_reasons, user_columns=state.user_columns),
        max_row_count=MAX_ROW_COUNT,
        objectives=describe_objectives(settings),
        answers={"Run next": describe_next_runs(campaign, suggestions)}
        | compose_answers(campaign, status),
        is_searched=state.is_searched,
        batch=suggestions,
        is_per_cost=settings.cost is not None,
        failed=to_records(campaign, state.user_frame[is_failed]),
        rules=describe_rules(settings),
        contexts=list(figures.plot_contexts(campaign)),
        progress=list(figures.plot_progress(campaign)),
        effects=[
            image
            for target in modeled_targets
            for image in figures.plot_effects(
                campaign, target, MAX_PROFILE_COUNT // len(modeled_targets)
            )
        ],
        front=list(figures.plot_pareto_front(campaign, bool(status.recommended))),
        checks=list(figures.plot_cross_validation(campaign)) if campaign.has_model else [],
    )
