"""Parsing of results that may be censored, as in `<0.01`, or have error bars."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from botorch_mocu.tables import numbers
from botorch_mocu.tables.cells import CellReader

_CENSORING_SIDES = {"<": -1, "≤": -1, ">": 1, "≥": 1}
# The groups are a comparison and its limit, or else a value and its error bar.
_READING_PATTERN = re.compile(r"([<≤>≥])=? ?(.+)|(.+?) ?(?:±|\+/?[-−]) ?(.+)")


class DetailKind(StrEnum):
    """Information that accompanies the values of a measured column.

    Attributes:
        SIDE: -1 for a left-censored value, 1 for a right-censored one, and otherwise 0.
        SD: The standard deviation that an error bar states, or NaN.
    """

    SIDE = "side"
    SD = "sd"


@dataclass(frozen=True)
class DetailKey:
    """The key in `ParsedTable.values` of a measured column's censoring sides or error bars."""

    column: Hashable
    kind: DetailKind


def read_results(
    reader: CellReader, name: Hashable, keywords: Sequence[str]
) -> dict[Hashable, np.ndarray]:
    """Read a measured column, and record an error for each invalid cell.

    Args:
        reader: The table's cells.
        name: The column.
        keywords: Lower-case words that are valid instead of a number.

    Returns:
        Arrays of shape `(n,)`: the values under `name` and, if any cell is censored or has an
        error bar, one array under each of the column's `DetailKey`s.
    """
    column = reader[name]
    text_indices = np.flatnonzero(np.isnan(column.values) & ~column.is_missing)
    matches = {
        index: match
        for index in text_indices
        if (match := _READING_PATTERN.fullmatch(column.text[index]))
    }
    if not matches:
        return {name: reader.read_numbers(name, keywords)}
    row_count = len(reader.table.frame)
    value_cells = column.cells.to_numpy(object, copy=True)
    error_bar_cells = np.full(row_count, "", object)
    sides = np.zeros(row_count)
    is_relative = np.zeros(row_count, bool)
    for index, match in matches.items():
        comparison, limit, value, error_bar = match.groups()
        value_cells[index] = limit or value
        sides[index] = _CENSORING_SIDES.get(comparison, 0)
        if error_bar:
            error_unit = numbers.parse_number(error_bar).unit
            value_unit = numbers.parse_number(value).unit
            is_percentage = "%" in (value_unit, column.unit) or "%" in str(name)
            is_relative[index] = error_unit == "%" and not is_percentage
            error_bar_cells[index] = error_bar.removesuffix(error_unit).strip()
            if error_unit and not value_unit and not is_relative[index]:  # 12.3 ± 0.4 GPa
                value_cells[index] = f"{value} {error_unit}"
    # Both are read as columns of the same table, so that its decimal mark applies to them.
    error_bar_name = f"{name}, error bar"
    frame = reader.table.frame.copy()
    frame[name] = value_cells
    frame[error_bar_name] = error_bar_cells
    split_reader = CellReader(replace(reader.table, frame=frame), reader.text_columns)
    values = split_reader.read_numbers(name, keywords)
    sds = split_reader.read_numbers(error_bar_name)
    split_reader.record_cell_errors(error_bar_name, sds < 0, "must not be negative.")
    reader.errors += split_reader.errors
    return {
        name: values,
        DetailKey(name, DetailKind.SIDE): sides,
        DetailKey(name, DetailKind.SD): np.where(is_relative, sds * np.abs(values) / 100, sds),
    }
