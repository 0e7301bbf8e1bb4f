"""Merging new cells into one column of a table, without overwriting data.

Cells are held in object arrays with NaN for an empty cell. The table has `n` rows, and the new
results have `q`. A *source* is a column of the new results.
"""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from botorch_mocu.tables import metadata, numbers
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.exclusions import ExclusionReason
from botorch_mocu.tables.names import split_suffix
from botorch_mocu.tables.parsing import ParsedTable
from botorch_mocu.tables.readings import read_results
from botorch_mocu.tables.status import STATUS_KEYWORDS

_EQUALITY_RTOL = 1e-12  # Ignores the floating-point error of formatting and parsing a number.
# Like the features, these columns describe a row, so new results must agree with them.
_IMMUTABLE_REASONS = (
    ExclusionReason.CONSTANT,
    ExclusionReason.IDENTIFIER,
    ExclusionReason.ROW_COUNTER,
)


class CellMerger:
    """Converts the cells of a table and of new results to one notation, and merges them.

    Args:
        parsed: The parsed table.
        table_reader: Its cells.
        result_reader: The cells of the new results, and the collector of errors.
    """

    def __init__(
        self, parsed: ParsedTable, table_reader: CellReader, result_reader: CellReader
    ) -> None:
        self._parsed = parsed
        self._table_reader = table_reader
        self._result_reader = result_reader

    def _is_numeric(self, name: Hashable) -> bool:
        return name in self._parsed.values and self._parsed.is_numeric(name)

    def read_table_cells(self, name: Hashable, row_count: int) -> np.ndarray:
        """Read the table's column `name`, if it exists, padded with NaN to `row_count` cells."""
        reader = self._table_reader
        frame = reader.table.frame
        cells = np.full(row_count, np.nan, object)
        if self._is_numeric(name) and not reader[name].has_numeric_dtype:
            values = reader.fork().read_numbers(name, STATUS_KEYWORDS)
            cells[: len(frame)] = _normalize_cells(reader[name], values, reader[name].unit)
        elif name in frame:
            cells[: len(frame)] = frame[name].astype(object)
        return cells

    def read_result_cells(self, source: Hashable, name: Hashable) -> np.ndarray:
        """Read the `q` cells of `source` in the notation of the table's column `name`."""
        reader = self._result_reader
        column = reader[source]
        if not self._is_numeric(name):
            return np.where(column.is_in([""]), np.nan, column.cells.to_numpy(object))
        if name in self._parsed.roles.measured:
            # Censored values and error bars are validated, but are stored as text.
            read_results(reader, source, STATUS_KEYWORDS)
            values = reader.fork().read_numbers(source)
        else:
            values = reader.read_numbers(source)
        table_column = self._table_reader[name]
        if column.has_numeric_dtype and not table_column.unit:
            return np.where(column.is_missing, np.nan, column.cells.to_numpy(object))
        header_unit = split_suffix(name)[1]
        if table_column.parsed_numbers["value"].isna().all() and not header_unit:
            return _normalize_cells(column, values, column.unit)  # The first numbers define it.
        if column.unit not in ("", table_column.unit, header_unit):
            problem = f"is not in the unit of the table's {name!r}."
            reader.record_cell_errors(source, ~np.isnan(values), problem)
        return _normalize_cells(column, values, table_column.unit)

    def merge_cells(
        self, source: Hashable, name: Hashable, old: np.ndarray, new: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Merge new cells, and record an error for each one that may not replace the old cell.

        Args:
            source: The column of the new results.
            name: The table's column.
            old: The table's cells at `rows`, of shape `(q,)`.
            new: The result of `read_result_cells`, of shape `(q,)`.
            rows: The row indices, of shape `(q,)`. Those from `n` on are appended rows.

        Returns:
            The merged cells, of shape `(q,)`.
        """
        roles = self._parsed.roles
        reason = roles.ignored.get(name)
        record_errors = self._result_reader.record_cell_errors
        old_column = Column(pd.Series(old, name=name))
        is_filled = ~old_column.is_missing
        is_feature = name in roles.features
        if is_feature or reason in _IMMUTABLE_REASONS:
            # Without this check, a reset index would silently put results on the wrong rows.
            is_immutable = (rows < len(self._parsed.values)) & (is_filled | is_feature)
            expected = np.where(is_filled, old, 0.0) if self._is_numeric(name) else old
            is_category = is_feature and not self._is_numeric(name)
            is_changed = find_changed_cells(expected, new, allow_rounding=not is_category)
            problem = "is not what the table has in that row. Give another design a new label."
            record_errors(source, is_immutable & is_changed, problem)
            return np.where(is_immutable | pd.isna(new), old, new)

        is_changed = find_changed_cells(old, new)
        merged = np.where(is_changed, new, old)
        if name in roles.measured:
            is_result = is_filled & ~old_column.is_in(STATUS_KEYWORDS, ignore_case=True)
            problem = "would overwrite a measurement. Give a replicate a new label."
            record_errors(source, is_changed & is_result, problem)
            return merged

        old_values = old_column.parsed_numbers["value"]
        is_overwritten = is_changed & is_filled & ~old_column.is_in(numbers.SPREADSHEET_ERRORS)
        if reason is ExclusionReason.PLACEHOLDER:
            is_overwritten &= old_values.to_numpy() != 0
        has_result = self._parsed.results.notna().any(axis=1).to_numpy()
        is_protected = np.isin(rows, np.flatnonzero(has_result))
        if metadata.is_notes_header(name):
            for index in np.flatnonzero(is_overwritten & old_values.isna().to_numpy()):
                merged[index] = _join_notes(str(old[index]), str(new[index]))
                is_protected[index] = False
        problem = "would overwrite what a measured row has."
        record_errors(source, is_overwritten & is_protected, problem)
        return merged


def _normalize_cells(column: Column, values: np.ndarray, unit_symbol: str) -> np.ndarray:
    """Replace the numbers of `column` by its `n` `values`, so that decimal marks cannot mix."""
    cells = values.astype(object)
    if unit_symbol:
        cells[:] = [
            value if np.isnan(value) else numbers.format_quantity(value, unit_symbol)
            for value in values
        ]
    is_text = np.isnan(values) & ~column.is_missing
    return np.where(is_text, column.text, cells) if is_text.any() else cells


def find_changed_cells(
    old: np.ndarray, new: np.ndarray, allow_rounding: bool = False
) -> np.ndarray:
    """Find the filled cells of `new` that differ from `old`, both as text and as quantities.

    Args:
        old: Cells of shape `(q,)`.
        new: Cells of shape `(q,)`.
        allow_rounding: Whether `new` may have been rounded to the digits that the commands print.

    Returns:
        A mask of shape `(q,)`.
    """
    old_column = Column(pd.Series(old))
    new_column = Column(pd.Series(new))
    old_values = old_column.parsed_numbers["value"].to_numpy()
    new_values = new_column.parsed_numbers["value"].to_numpy()
    if allow_rounding:
        tolerances = numbers.compute_printing_error(new_values)
    else:
        tolerances = _EQUALITY_RTOL * np.abs(old_values)
    is_same_unit = old_column.parsed_numbers["unit"] == new_column.parsed_numbers["unit"]
    is_same_quantity = (np.abs(old_values - new_values) <= tolerances) & is_same_unit.to_numpy()
    return pd.notna(new) & (old_column.text != new_column.text) & ~is_same_quantity


def _join_notes(old: str, new: str) -> str:
    """Append the `new` note to the `old` one, unless either already includes the other."""
    if old in new:
        return new
    return old if new in old.split("; ") else f"{old}; {new}"


def restore_dtype(original: pd.Series | None, cells: np.ndarray) -> pd.Series:
    """Convert object `cells` to the dtype of the `original` column if that is lossless."""
    column = pd.Series(cells, dtype=object)
    if original is None:
        return column.infer_objects()
    if isinstance(original.dtype, pd.CategoricalDtype):
        old_levels = original.cat.categories.tolist()
        new_levels = [cell for cell in column.dropna().unique() if cell not in old_levels]
        return column.astype(pd.CategoricalDtype(old_levels + new_levels, original.cat.ordered))
    try:
        converted = column.astype(original.dtype)
        if original.dtype != object and _has_equal_cells(converted.astype(object), column):
            return converted
    except TypeError, ValueError, OverflowError:
        pass
    inferred = column.infer_objects()
    return inferred if original.dtype != object or inferred.dtype.kind == "f" else column


def _has_equal_cells(first: pd.Series, second: pd.Series) -> bool:
    is_empty = first.isna()
    return bool(is_empty.equals(second.isna()) and (first[~is_empty] == second[~is_empty]).all())
