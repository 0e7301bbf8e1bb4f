"""Comparing two versions of a table, to find the results that one of them lacks."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.exclusions import ExclusionReason
from botorch_mocu.tables.parsing import ParsedTable
from botorch_mocu.tables.status import FAILED

_COMPARED_DIGITS = 12  # Ignores the floating-point error of saving and parsing a number.


class _Record(NamedTuple):
    """The fact that a design has a filled cell in a column or, with a `value`, that result."""

    design: tuple[Any, ...]
    column: Hashable
    value: str | None = None


def find_missing_results(source: ParsedTable, destination: ParsedTable) -> list[str]:
    """Find the results, status keywords and notes in `source` that `destination` lacks.

    Rows are compared by their designs, so their order and their labels do not matter.

    Returns:
        The location of each such cell in `source`, as in "line 7, column 'y'".
    """
    features = [name for name in source.roles.features if name in destination.values]
    measured = source.roles.measured
    columns = measured + [
        name
        for name, reason in source.roles.ignored.items()
        if reason in (ExclusionReason.NOTES, ExclusionReason.OUTCOME)
    ]
    remaining_counts = Counter(
        record for _, record in _iterate_records(destination, features, columns, measured)
    )
    locations = []
    for row, record in _iterate_records(source, features, columns, measured):
        remaining_counts[record] -= 1
        if remaining_counts[record] < 0:
            row_location = source.raw_table.format_row(row).lower()
            locations.append(f"{row_location}, column {record.column!r}")
    return list(dict.fromkeys(locations))


def _iterate_records(
    parsed: ParsedTable, features: list[Hashable], columns: list[Hashable], measured: list[Hashable]
) -> Iterator[tuple[Hashable, _Record]]:
    """Yield the row label and a record for each filled cell, and another one for each result."""
    reader = CellReader(parsed.raw_table)
    frame = parsed.raw_table.frame
    for name in columns:
        if name not in frame:
            continue
        indices = np.flatnonzero(~reader[name].is_missing)
        rows = frame.index[indices].tolist()
        designs = map(tuple, parsed.values[features].iloc[indices].to_numpy(object).tolist())
        is_measured = name in measured and name in parsed.roles.measured
        values = parsed.values[name].to_numpy() if is_measured else np.full(len(frame), np.nan)
        is_failed = reader[name].is_in([FAILED], ignore_case=True)
        for index, row, design in zip(indices, rows, designs, strict=True):
            yield row, _Record(design, name)
            if is_failed[index] or not np.isnan(values[index]):
                yield row, _Record(design, name, f"{values[index]:.{_COMPARED_DIGITS}g}")
