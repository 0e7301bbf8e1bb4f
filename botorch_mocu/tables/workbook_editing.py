"""Filling cells and adding rows in a workbook, while preserving its other content.

The XML is edited directly. A library that loads and saves a workbook would drop its charts, its
formulas' stored values and any other unsupported content.
"""

import io
import math
import zipfile
from collections.abc import Collection, Mapping
from typing import Any

from lxml import etree
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.cell import coordinate_to_tuple

from botorch_mocu.tables import numbers
from botorch_mocu.tables.errors import create_input_error
from botorch_mocu.tables.table import Sheet
from botorch_mocu.tables.workbook_parts import WORKBOOK_PART, iterate_relationships, parse_part
from botorch_mocu.tables.workbook_ranges import (
    TableGrowth,
    extend_areas,
    extend_defined_names,
    extend_rules,
)

CellValue = str | float | bool

# An added row inherits the height and the style, but not `hidden` or `outlineLevel`.
_ROW_FORMAT_ATTRIBUTES = "ht", "customHeight", "s", "customFormat"


def edit_workbook(
    content: bytes,
    sheet: Sheet,
    filled_cells: Mapping[int, Mapping[int, CellValue]],
    last_line: int,
    added_rows: list[dict[int, CellValue]],
) -> bytes:
    """Create an edited copy of a workbook.

    Args:
        content: The file's bytes.
        sheet: The worksheet to edit, from `read_sheet`.
        filled_cells: New values for existing rows, by line and column index.
        last_line: The line below which the `added_rows` are written. Their lines must be empty.
        added_rows: The values of each new row, by column index.

    Returns:
        The bytes of the copy.
    """
    source = zipfile.ZipFile(io.BytesIO(content))
    if any(name.startswith("_xmlsignatures/") for name in source.namelist()):
        raise create_input_error(
            "The workbook is signed, and a copy with suggestions would not be."
        )
    new_lines = range(last_line + 1, last_line + 1 + len(added_rows))
    occupied_lines = [line for line in new_lines if line in sheet.rows]
    if occupied_lines:
        raise create_input_error(
            f"The suggestions need {len(added_rows)} empty rows under the table, but line "
            f"{occupied_lines[0]} is in use. Insert rows above it, so that the spreadsheet "
            "adjusts its formulas."
        )
    parts = {sheet.part: parse_part(source, sheet.part)}
    editor = _WorksheetEditor(parts[sheet.part], sheet)
    if added_rows:
        columns = _find_table_columns(sheet, [sheet.columns[index] for index in added_rows[0]])
        growth = TableGrowth(columns, sheet.header_line, new_lines)
        if last_line != sheet.header_line:
            for line in new_lines:
                editor.copy_formats(last_line, line, columns)
        for _, kind, part in iterate_relationships(source, sheet.part):
            if kind.endswith("/table"):
                parts[part] = parse_part(source, part)
        for root in parts.values():
            extend_areas(root, growth)
        extend_rules(parts[sheet.part], growth)
        workbook_root = parse_part(source, WORKBOOK_PART)
        if extend_defined_names(workbook_root, sheet.title, growth):
            parts[WORKBOOK_PART] = workbook_root
    for line, cells in {**filled_cells, **dict(zip(new_lines, added_rows, strict=True))}.items():
        for column_index, value in cells.items():
            editor.write_cell(line, sheet.columns[column_index], value)

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as target:
        for entry in source.infolist():
            if (root := parts.get(entry.filename)) is None:
                target.writestr(entry, source.read(entry))
            else:
                options = {"xml_declaration": True, "encoding": "UTF-8", "standalone": True}
                target.writestr(entry, etree.tostring(root, **options))
    return buffer.getvalue()


def _find_table_columns(sheet: Sheet, written_columns: Collection[int]) -> range:
    """Find the span of `written_columns` and their neighbours, up to an empty column."""
    first = min(written_columns)
    last = max(written_columns)
    while first - 1 in sheet.columns:
        first -= 1
    while last + 1 in sheet.columns:
        last += 1
    return range(first, last + 1)


class _WorksheetEditor:
    """Edits the XML tree of a worksheet. Lines and columns count from 1."""

    def __init__(self, root: Any, sheet: Sheet) -> None:
        self._sheet = sheet
        self._sheet_data = root.find("{*}sheetData")
        self._namespace = self._sheet_data.tag.removesuffix("sheetData")
        self._merged_ranges = [
            range_boundaries(element.get("ref")) for element in root.iter("{*}mergeCell")
        ]
        self._rows = {}
        line = 0
        for row in self._sheet_data:  # Some writers omit the row numbers.
            line = int(row.get("r", line + 1))
            row.set("r", str(line))
            self._rows[line] = row

    def _collect_cells(self, line: int) -> dict[int, Any]:
        """Collect the cell elements of a row by column, and give each an explicit reference."""
        cells = {}
        column = 0
        for cell in self._rows[line].iterfind("{*}c"):
            column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
            cell.set("r", f"{get_column_letter(column)}{line}")
            cells[column] = cell
        return cells

    def _ensure_cell(self, line: int, column: int) -> Any:
        """Return a cell's element, after inserting it and its row if they are missing."""
        if line not in self._rows:
            row = etree.Element(self._namespace + "row", r=str(line))
            self._sheet_data.insert(sum(other < line for other in self._rows), row)
            self._rows[line] = row
        row = self._rows[line]
        cells = self._collect_cells(line)
        if (cell := cells.get(column)) is None:
            cell = etree.Element(self._namespace + "c", r=f"{get_column_letter(column)}{line}")
            row.insert(sum(other < column for other in cells), cell)
            row.attrib.pop("spans", None)
        return cell

    def copy_formats(self, source_line: int, line: int, columns: range) -> None:
        """Copy the formats of `source_line` to `line` and its unformatted cells in `columns`."""
        self._ensure_cell(line, columns[0])
        for name in _ROW_FORMAT_ATTRIBUTES:
            if (value := self._rows[source_line].get(name)) and not self._rows[line].get(name):
                self._rows[line].set(name, value)
        for column, source_cell in self._collect_cells(source_line).items():
            if column in columns and source_cell.get("s", "0") != "0":
                cell = self._ensure_cell(line, column)
                if cell.get("s", "0") == "0":
                    cell.set("s", source_cell.get("s"))

    def write_cell(self, line: int, column: int, value: CellValue) -> None:
        """Set a cell's value, and keep its format."""
        cell = self._ensure_cell(line, column)
        reference = cell.get("r")
        if cell.find("{*}f") is not None:
            raise create_input_error(
                f"Cell {reference} holds a formula, which a suggestion would replace."
            )
        if any(
            min_column <= column <= max_column and min_line <= line <= max_line
            for min_column, min_line, max_column, max_line in self._merged_ranges
        ):
            raise create_input_error(
                f"Cell {reference} is merged with others, so it cannot take a suggestion."
            )
        if int(cell.get("s", 0)) in self._sheet.percent_styles and not isinstance(value, bool):
            number = numbers.parse_number(value).value if isinstance(value, str) else value
            if not math.isnan(number):
                value = float(f"{number / 100:.15g}")
        cell[:] = []
        if isinstance(value, str):  # An inline string is never evaluated as a formula.
            cell.set("t", "inlineStr")
            inline_string = etree.SubElement(cell, self._namespace + "is")
            etree.SubElement(inline_string, self._namespace + "t").text = value
        else:
            cell.set("t", "b" if isinstance(value, bool) else "n")
            etree.SubElement(cell, self._namespace + "v").text = repr(float(value)).removesuffix(
                ".0"
            )
