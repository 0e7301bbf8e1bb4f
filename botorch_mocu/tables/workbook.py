"""The cells of an xlsx workbook, as a spreadsheet program displays them."""

import warnings
import zlib
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import openpyxl

from botorch_mocu.tables import numbers
from botorch_mocu.tables.errors import create_input_error, create_unknown_name_error
from botorch_mocu.tables.table import MAX_COLUMNS, MAX_HEADER_LINES, Sheet
from botorch_mocu.tables.workbook_parts import (
    SheetLayout,
    find_percent_styles,
    find_sheet_parts,
    needs_recalculation,
    scan_layout,
)

_MAX_UNPACKED_BYTES = 2**30  # A small archive may expand beyond the available memory.

HeaderScore = Callable[[list[Any]], tuple[int, int]]


@contextmanager
def open_workbook(path: Path, data_only: bool) -> Iterator[tuple[ZipFile, Any]]:
    """Open the archive and a read-only openpyxl workbook. A corrupt file raises an `InputError`."""
    try:
        with ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise create_input_error(f"{path} unpacks to more than the limit of 1 GB.")
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
            with closing(workbook):
                yield archive, workbook
    except (BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise create_input_error(f"{path} is not an xlsx workbook.") from error


def read_worksheet(path: Path, score_header: HeaderScore, sheet_name: str | None = None) -> Sheet:
    """Read one worksheet.

    Args:
        path: The workbook.
        score_header: Gives a row's count of expected column names, and its count of cells.
        sheet_name: The worksheet's title. By default, the visible one with the best header.
    """
    with open_workbook(path, data_only=True) as (archive, workbook):
        reader = _SheetReader(archive, workbook)
        titles = [worksheet.title for worksheet in workbook.worksheets]
        if sheet_name is not None:
            if sheet_name not in titles:
                raise create_unknown_name_error("sheet", sheet_name, titles)
            return reader.read_sheet(sheet_name)
        scores = {
            title: max(
                map(score_header, reader.read_sheet(title, MAX_HEADER_LINES).rows.values()),
                default=(0, 0),
            )
            for title in titles
            if workbook[title].sheet_state == "visible"
        }
        if not scores:
            raise create_input_error(
                f"{path} has no visible sheet. Choose one with --sheet NAME (sheet=)."
            )
        best_title = max(scores, key=scores.__getitem__)
        tied_titles = [title for title in scores if scores[title][0] == scores[best_title][0] > 0]
        if len(tied_titles) > 1:
            raise create_input_error(
                f"The sheets {tied_titles} all have the target column. "
                "Choose one with --sheet NAME (sheet=), or hide the others."
            )
        return reader.read_sheet(best_title)


class _SheetReader:
    """Combines the values that openpyxl reads with the layout of the worksheet's XML."""

    def __init__(self, archive: ZipFile, workbook: Any) -> None:
        self._archive = archive
        self._workbook = workbook
        self._parts = find_sheet_parts(archive)
        self._percent_styles = find_percent_styles(archive)
        self._needs_recalculation = needs_recalculation(archive)

    def read_sheet(self, title: str, max_row_count: int | None = None) -> Sheet:
        """Read the sheet `title`, or only its first `max_row_count` rows with content."""
        layout = scan_layout(self._archive, self._parts[title], self._percent_styles, max_row_count)
        cells = self._read_values(title, layout)
        uncomputed = []
        for (line, column), formula in layout.formulas.items():
            value = cells.get(line, {}).get(column)
            # Some writers store 0 as a placeholder for the result.
            if value is None or (self._needs_recalculation and value == 0):
                uncomputed.append((line, column))
                cells.setdefault(line, {})[column] = formula
        for line, column in layout.percent_cells:
            if type(cells.get(line, {}).get(column)) in (int, float):
                percentage = float(f"{100 * cells[line][column]:.15g}")
                cells[line][column] = numbers.format_quantity(percentage, "%")
        merged = _fill_merged_cells(cells, layout)
        columns = sorted({column for row in cells.values() for column in row})[:MAX_COLUMNS]
        indices = {column: index for index, column in enumerate(columns)}
        return Sheet(
            rows={
                line: [_format_value(cells[line].get(column, "")) for column in columns]
                for line in sorted(cells)
            },
            hidden_lines=layout.hidden_lines,
            uncomputed_cells=[
                (line, indices[column]) for line, column in uncomputed if column in indices
            ],
            merged_cells=[(line, indices[column]) for line, column in merged if column in indices],
            columns=columns,
            title=title,
            part=self._parts[title],
            percent_styles=self._percent_styles,
        )

    def _read_values(self, title: str, layout: SheetLayout) -> dict[int, dict[int, Any]]:
        """Read the stored values that are not empty, by line and column."""
        if not layout.lines:
            return {}
        # Without these bounds, openpyxl pads every row up to the farthest formatted cell.
        rows = self._workbook[title].iter_rows(
            max_row=layout.lines[-1], max_col=max(layout.columns), values_only=True
        )
        lines = set(layout.lines)
        cells = {}
        for line, row in enumerate(rows, start=1):
            if line in lines:
                values = {column: row[column - 1] for column in layout.columns}
                cells[line] = {
                    column: value for column, value in values.items() if value not in (None, "")
                }
        return {line: values for line, values in cells.items() if values}


def _fill_merged_cells(
    cells: dict[int, dict[int, Any]], layout: SheetLayout
) -> list[tuple[int, int]]:
    """Copy each merged value downwards, and return the `(line, column)` of the copies."""
    lines = sorted(cells)
    copies = []
    # Downwards only: copied across, a title would be mistaken for a header.
    for column, min_line, _, max_line in layout.merged_ranges:
        if (value := cells.get(min_line, {}).get(column)) is not None:
            for line in lines[bisect(lines, min_line) : bisect(lines, max_line)]:
                cells[line][column] = value
                copies.append((line, column))
    return copies


def _format_value(value: Any) -> Any:
    """Keep floats and text, and convert any other value to text. Durations are in hours."""
    if type(value) in (float, str):
        return value
    if isinstance(value, timedelta):
        return numbers.format_quantity(value / timedelta(hours=1), "h")
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)
