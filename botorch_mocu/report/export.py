"""A copy of the lab's file, with the suggested experiments marked as pending."""

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from botorch_mocu.campaign import Campaign
from botorch_mocu.campaign.data.loading import (
    list_expected_columns,
    load_table,
    parse_campaign_table,
)
from botorch_mocu.campaign.state import CampaignState
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.overwrite import check_replaceable, record_output
from botorch_mocu.support.files import acquire_write_lock, write_atomically
from botorch_mocu.tables import RawTable
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import BOOLEAN_PAIRS, Column
from botorch_mocu.tables.files import WORKBOOK_SUFFIXES, read_sheet
from botorch_mocu.tables.numbers import format_quantity
from botorch_mocu.tables.status import PENDING
from botorch_mocu.tables.table import Sheet
from botorch_mocu.tables.text_editing import edit_text_table, escape_formula

ROUND_TRIP_TOLERANCE = 1e-12  # Relative. A percent format costs a number its last digits.

_CURRENCY_SYMBOLS = tuple("$€£¥")

Cells = dict[int, Any]  # by column index


def write_suggestions(campaign: Campaign, batch: pd.DataFrame, source: Path, output: Path) -> None:
    """Copy `source`, which the campaign was read from, with the rows of `ask` marked or added.

    An existing `output` is replaced only if that loses nothing but unedited suggestions.
    """
    state = campaign.study
    settings = state.settings
    _check_output_path(source, output)
    expected_columns = list_expected_columns(settings)
    source_content = source.read_bytes()
    table = load_table(source, settings)
    sheet = read_sheet(source, expected_columns, settings.sheet)
    filled_cells, added_rows = _plan_edits(state, batch, table, sheet, _is_workbook(source))
    last_line = max(table.line_numbers, default=sheet.header_line)
    if _is_workbook(source):
        from botorch_mocu.tables.workbook_editing import edit_workbook  # slow to load

        content = edit_workbook(source_content, sheet, filled_cells, last_line, added_rows)
    else:
        content = edit_text_table(source_content, sheet, filled_cells, last_line, added_rows)

    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "copy" + source.suffix)
        copy.write_bytes(content)
        _check_round_trip(state, batch, copy)
    written_cells = [
        (sheet.title, int(line), sheet.columns[index])
        for line, row in [*filled_cells.items(), *enumerate(added_rows, start=last_line + 1)]
        for index in row
    ]
    with acquire_write_lock(output):
        check_replaceable(output, content, source, expected_columns)
        record_output(content, source_content, written_cells)
        write_atomically(output, content)


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def _check_output_path(source: Path, output: Path) -> None:
    if output.exists() and output.samefile(source):
        raise InputError(f"{output} is the table itself, which is only read. Choose another name.")
    has_same_suffix = output.suffix.lower() == source.suffix.lower()
    if not has_same_suffix and (_is_workbook(source) or _is_workbook(output)):
        raise InputError(f"The output is a copy of the table, so it must end in {source.suffix}.")


def _plan_edits(
    state: CampaignState, batch: pd.DataFrame, table: RawTable, sheet: Sheet, is_workbook: bool
) -> tuple[dict[int, Cells], list[Cells]]:
    """Return the cells to fill in open rows, by line number, and the rows to add."""
    reader = CellReader(table)
    decimal_mark = None if is_workbook else reader.decimal_mark
    column_indices: dict[Hashable, int] = {name: i for i, name in enumerate(sheet.column_names)}
    filled_cells: dict[int, Cells] = {}
    added_rows: list[Cells] = []
    for label, row in zip(batch.index, batch.to_dict("records"), strict=True):
        if label in table.line_numbers.index and state.data.is_open_row[label]:
            filled_cells[table.line_numbers[label]] = {
                column_indices[name]: PENDING
                for name in state.measured_columns
                if reader[name].is_missing[label]
            }
            continue
        cells = {
            name: _format_cell(row[name], reader[name], decimal_mark)
            for name in state.roles.features
            if pd.notna(row[name])
        }
        cells |= dict.fromkeys(state.measured_columns, PENDING)
        added_rows.append({column_indices[name]: cell for name, cell in cells.items()})
    return filled_cells, added_rows


def _format_cell(value: Any, column: Column, decimal_mark: str | None) -> Any:
    """Format `value` like the other cells of `column`. `decimal_mark` is None for a workbook."""
    is_workbook = decimal_mark is None
    if isinstance(value, bool | np.bool_):
        return _format_boolean(bool(value), column, is_workbook)
    if isinstance(value, str):
        return value if is_workbook else escape_formula(value)
    if is_workbook and not column.unit:
        return float(value)
    decimal_mark = next(iter(column.decimal_marks), decimal_mark or ".")
    digits = format_quantity(value, "").strip().replace(".", decimal_mark)
    if column.unit in _CURRENCY_SYMBOLS:
        return column.unit + digits
    return f"{digits} {column.unit}".strip()


def _format_boolean(value: bool, column: Column, is_workbook: bool) -> Any:
    example = next(filter(None, column.text), "TRUE")
    pair = next(pair for pair in BOOLEAN_PAIRS if example.casefold() in pair)
    if is_workbook and pair[0] in ("true", "1"):
        return value if pair[0] == "true" else float(value)
    word = pair[0] if value else pair[1]
    if example.isupper():
        return word.upper()
    return word.title() if example.istitle() else word


def _check_round_trip(state: CampaignState, batch: pd.DataFrame, copy: Path) -> None:
    """Raise an `InputError` unless `copy` parses as the table with `batch` pending."""
    original = state.user_table
    reread = parse_campaign_table(load_table(copy, state.settings), state.settings)
    row_count = len(original.values)
    numeric_features = list(filter(original.is_numeric, state.roles.features))
    open_labels = original.values.index[state.data.is_open_row[:row_count]]
    added = batch[~batch.index.isin(open_labels)]
    expected = np.vstack(
        [rows[numeric_features].to_numpy(float) for rows in (original.values, added)]
    )
    expected = np.nan_to_num(expected)  # An inactive factor is empty, and is parsed as 0.
    pending_count = original.status_masks[PENDING].sum() + len(batch)
    if not (
        reread.roles.features == state.roles.features
        and reread.results[:row_count].equals(original.results)
        and reread.status_masks[PENDING].sum() == pending_count
        and np.allclose(
            reread.values[numeric_features].to_numpy(float), expected, ROUND_TRIP_TOLERANCE, 0
        )
    ):
        raise InputError(
            "With the suggestions in it, the table would be read differently, so no copy is "
            "written. Name the features with --feature, or enter the suggestions by hand."
        )
