"""The XML parts of an xlsx archive, for what openpyxl's read-only mode does not expose."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile, ZipFile

from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import column_index_from_string, range_boundaries

from botorch_mocu.tables.table import check_size

WORKBOOK_PART = "xl/workbook.xml"
STYLES_PART = "xl/styles.xml"
XML_TRUE = "1", "true"

_RELATIONSHIP_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"


@dataclass
class SheetLayout:
    """The structure of a worksheet, without its values. Lines and columns count from 1.

    Attributes:
        lines: The rows that have content, in ascending order.
        columns: The columns that have content.
        hidden_lines: The hidden rows.
        merged_ranges: `(min_column, min_line, max_column, max_line)` of each merged range.
        formulas: By `(line, column)`, the formulas whose stored result is not text.
        percent_cells: `(line, column)` of each cell with content and a percent format.
    """

    lines: list[int] = field(default_factory=list)
    columns: set[int] = field(default_factory=set)
    hidden_lines: list[int] = field(default_factory=list)
    merged_ranges: list[tuple[int, int, int, int]] = field(default_factory=list)
    formulas: dict[tuple[int, int], str] = field(default_factory=dict)
    percent_cells: list[tuple[int, int]] = field(default_factory=list)


def parse_part(archive: ZipFile, part: str) -> Any:
    """Parse an XML part, without expanding entities, and return its root element."""
    return etree.fromstring(archive.read(part), etree.XMLParser(resolve_entities=False))


def iterate_relationships(archive: ZipFile, part: str) -> Iterator[tuple[str, str, str]]:
    """Yield the id, the type and the target part of each relationship of `part`."""
    directory, name = posixpath.split(part)
    relationships_part = f"{directory}/_rels/{name}.rels"
    if relationships_part in archive.namelist():
        for relationship in parse_part(archive, relationships_part).iterfind("{*}Relationship"):
            target = posixpath.normpath(posixpath.join(directory, relationship.get("Target", "")))
            yield relationship.get("Id"), relationship.get("Type", ""), target.lstrip("/")


def find_sheet_parts(archive: ZipFile) -> dict[str, str]:
    """Map each sheet's title to its part."""
    targets = {key: target for key, _, target in iterate_relationships(archive, WORKBOOK_PART)}
    return {
        sheet.get("name"): targets[sheet.get(_RELATIONSHIP_ID)]
        for sheet in parse_part(archive, WORKBOOK_PART).iterfind("{*}sheets/{*}sheet")
        if sheet.get(_RELATIONSHIP_ID)
    }


def find_percent_styles(archive: ZipFile) -> set[int]:
    """Find the style indices that show a number times 100. A quoted or escaped % is a label."""
    if STYLES_PART not in archive.namelist():
        return set()
    styles = parse_part(archive, STYLES_PART)
    formats = BUILTIN_FORMATS | {
        int(element.get("numFmtId")): element.get("formatCode", "")
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    return {
        index
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if "%" in re.sub(r'"[^"]*"|[\\_*].', "", formats.get(int(style.get("numFmtId", 0)), ""))
    }


def needs_recalculation(archive: ZipFile) -> bool:
    """Test whether the writer left it to the spreadsheet program to compute the formulas."""
    properties = parse_part(archive, WORKBOOK_PART).find("{*}calcPr")
    return properties is not None and properties.get("fullCalcOnLoad") in XML_TRUE


def scan_layout(
    archive: ZipFile, part: str, percent_styles: set[int], max_row_count: int | None = None
) -> SheetLayout:
    """Stream through a worksheet's XML.

    Args:
        archive: The workbook.
        part: The worksheet's part.
        percent_styles: The result of `find_percent_styles`.
        max_row_count: Stop after this many rows with content. By default, scan the whole sheet
            and raise an `InputError` as soon as it exceeds the size limits.
    """
    layout = SheetLayout()
    line = 0
    style_keys = set(map(str, percent_styles))
    tags = "{*}row", "{*}mergeCell"
    with archive.open(part) as stream:
        for _, element in etree.iterparse(stream, tag=tags, resolve_entities=False):
            if element.tag.endswith("}mergeCell"):
                layout.merged_ranges.append(range_boundaries(element.get("ref")))
            elif element.getparent().tag.endswith("}sheetData"):
                previous_line = line
                line = int(float(element.get("r", line + 1)))
                if line <= previous_line:  # openpyxl would skip the row silently.
                    raise BadZipFile(f"Row {line} follows row {previous_line}.")
                _scan_row(element, line, style_keys, layout)
            element.clear()
            if layout.lines:
                check_size(layout.lines[-1], 0 if max_row_count else len(layout.columns))
            if len(layout.lines) == max_row_count:
                break
    return layout


def _scan_row(row: Any, line: int, percent_styles: set[str], layout: SheetLayout) -> None:
    if row.get("hidden") in XML_TRUE:
        layout.hidden_lines.append(line)
    if not any(map(len, row)):  # Its cells have formats but no content.
        return
    layout.lines.append(line)
    has_formula = next(row.iter("{*}f"), None) is not None
    first = _parse_column(row[0])
    last = _parse_column(row[-1])
    has_no_new_column = first and last and layout.columns.issuperset(range(first, last + 1))
    if has_no_new_column and not has_formula and not percent_styles:
        return  # The common case, in which the cells need not be visited.
    column = 0
    for cell in row:
        column = _parse_column(cell) or column + 1
        if len(cell) == 0:
            continue
        layout.columns.add(column)
        if cell.get("s", "0") in percent_styles:
            layout.percent_cells.append((line, column))
        # A formula of type "str" has been computed, even if its result is empty.
        if has_formula and cell[0].tag.endswith("}f") and cell.get("t") != "str":
            layout.formulas[line, column] = f"={cell[0].text or ''}"


def _parse_column(cell: Any) -> int | None:
    """Parse the column number from a cell's reference, which is optional."""
    reference = cell.get("r")
    return column_index_from_string(reference.rstrip("0123456789")) if reference else None
