"""Whether the values of a categorical range are plain categories, formulas or SMILES."""

from collections.abc import Hashable

import pandas as pd

from botorch_mocu.campaign.domain import DiscreteRange
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import RawTable
from botorch_mocu.tables.cell_errors import CellError
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.substances import (
    ColumnKind,
    compute_substance_key,
    infer_column_kind,
    validate_substances,
)


def get_declared_levels(settings: Settings) -> dict[Hashable, list[str]]:
    """Return the category levels of each non-numeric range."""
    return {
        name: feature_range.category_levels
        for name, feature_range in settings.parsed_ranges.items()
        if isinstance(feature_range, DiscreteRange) and not feature_range.is_numeric
    }


def infer_range_kinds(settings: Settings) -> dict[Hashable, ColumnKind]:
    """Infer the kind of each categorical feature from its range, since the table may be empty."""
    return {
        name: _infer_kind(name, declared_levels, settings.read_as.get(name))
        for name, declared_levels in get_declared_levels(settings).items()
        if name not in settings.structures
    }


def infer_structure_kinds(settings: Settings) -> dict[Hashable, ColumnKind]:
    """Infer whether the structures of each range of named substances are formulas or SMILES."""
    kinds: dict[Hashable, ColumnKind] = {}
    for name, structures in settings.structures.items():
        texts = list(structures.values())
        is_formula = infer_column_kind(name, Column(pd.Series(texts, dtype=object))) == "formula"
        kind: ColumnKind = settings.read_as.get(name, "formula" if is_formula else "smiles")
        if kind == "category":
            continue
        kinds[name] = _infer_kind(name, texts, kind)
        label_by_key: dict[Hashable, str] = {}
        for label, text in structures.items():
            first_label = label_by_key.setdefault(compute_substance_key(kind, text), label)
            if first_label != label:
                raise InputError(f"In the range of {name!r}: {first_label!r} is {label!r}.")
    return kinds


def _infer_kind(name: Hashable, texts: list[str], declared_kind: ColumnKind | None) -> ColumnKind:
    """Validate the `texts` of a range as substances of a declared or an inferred kind."""
    # Each text is repeated, as in a screening table, so that the column is no identifier.
    reader = CellReader(RawTable(pd.DataFrame({name: texts * 2}, dtype=object)))
    kind = declared_kind or infer_column_kind(name, reader[name])
    categories = reader.read_levels(name, check_spelling=False)
    kind, _ = validate_substances(reader, name, categories, kind, declared_kind is not None)
    if reader.errors:
        error = reader.errors[0]
        problem = error.describe_cell() if isinstance(error, CellError) else error
        raise InputError(f"In the range of {name!r}: {problem}")
    return kind
