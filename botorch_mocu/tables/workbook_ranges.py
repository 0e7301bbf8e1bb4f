"""Extending the ranges that cover a table's last row over the rows that are added under it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from openpyxl.worksheet.cell_range import CellRange

# Elements whose `ref` is one area that has to include the whole table.
_AREA_TAGS = "{*}table", "{*}autoFilter", "{*}sortState", "{*}sortCondition"
# Elements whose `sqref` lists the cells that a rule applies to. Selections and sparklines also
# have one, but are not rules.
_RULE_TAGS = "{*}dataValidation", "{*}conditionalFormatting", "{*}ignoredError", "{*}protectedRange"
_BOUNDED_RANGE = re.compile(r"\$?[A-Z]+\$?\d+(:\$?[A-Z]+\$?\d+)?")
_SHEET_AREA = re.compile(r"('(?:[^']|'')+'|[^'!,()\s]+)!(\$[A-Z]+\$\d+:\$[A-Z]+\$\d+)")


@dataclass(frozen=True)
class TableGrowth:
    """The position of a table and of its added rows. Lines and columns count from 1.

    Attributes:
        columns: The table's columns.
        header_line: The line of its header.
        new_lines: The added rows, which directly follow its last row.
    """

    columns: range
    header_line: int
    new_lines: range

    def should_extend(self, area: CellRange, line: int) -> bool:
        """Test whether `area` covers the table in `line` and ends above the last added row."""
        overlaps_columns = area.min_col <= self.columns[-1] and area.max_col >= self.columns[0]
        return overlaps_columns and area.min_row <= line <= area.max_row < self.new_lines[-1]


def extend_areas(root: Any, growth: TableGrowth) -> None:
    """Extend the dimension, tables, filters and sort ranges in a worksheet or table part."""
    for element in root.iter("{*}dimension", *_AREA_TAGS):
        if _BOUNDED_RANGE.fullmatch(element.get("ref", "")):
            area = CellRange(element.get("ref"))
            if growth.should_extend(area, growth.new_lines[0] - 1):
                area.max_row = growth.new_lines[-1]
                element.set("ref", area.coord)


def extend_rules(root: Any, growth: TableGrowth) -> None:
    """Extend a worksheet's validations, conditional formats and other per-cell rules."""
    # A header's rules do not apply to data. An empty table has them in its first blank row.
    template_line = max(growth.new_lines[0] - 1, growth.header_line + 1)
    validated = [area for rule in root.iter("{*}dataValidation") for area in _parse_sqref(rule)]
    for rule in root.iter(*_RULE_TAGS):
        # A cell can have only one validation, but several conditional formats.
        occupied = validated if rule.tag.endswith("}dataValidation") else list(_parse_sqref(rule))
        references = []
        for reference in _get_sqref(rule).split():
            is_bounded = _BOUNDED_RANGE.fullmatch(reference)
            if is_bounded and growth.should_extend(CellRange(reference), template_line):
                references += _extend_area(CellRange(reference), growth.new_lines[-1], occupied)
            else:
                references.append(reference)
        if "sqref" in rule.attrib:
            rule.set("sqref", " ".join(references))
        elif references:
            rule.find("{*}sqref").text = " ".join(references)


def extend_defined_names(root: Any, sheet_title: str, growth: TableGrowth) -> bool:
    """Extend the print area and the names of whole table columns, and return whether any changed.

    Args:
        root: The root element of the workbook part.
        sheet_title: The worksheet that has the table.
        growth: The position of the table and of its added rows.
    """

    def extend_reference(match: re.Match[str]) -> str:
        title = match[1].removeprefix("'").removesuffix("'").replace("''", "'")
        area = CellRange(match[2])
        has_all_rows = area.min_row <= growth.header_line + 1 <= area.max_row
        if title != sheet_title or not has_all_rows:
            return match[0]
        if not growth.should_extend(area, growth.new_lines[0] - 1):
            return match[0]
        return f"{match[0].rpartition('$')[0]}${growth.new_lines[-1]}"

    has_changed = False
    for name in root.iter("{*}definedName"):
        # Anything but a list of areas is a formula, and formulas are never edited.
        if name.text and not _SHEET_AREA.sub("", name.text).strip(","):
            extended = _SHEET_AREA.sub(extend_reference, name.text)
            has_changed |= extended != name.text
            name.text = extended
    return has_changed


def _get_sqref(rule: Any) -> str:
    """Get a rule's ranges: an attribute, or a child element in the x14 extensions."""
    return rule.get("sqref") or rule.findtext("{*}sqref") or ""


def _parse_sqref(rule: Any) -> Iterator[CellRange]:
    return map(CellRange, filter(_BOUNDED_RANGE.fullmatch, _get_sqref(rule).split()))


def _extend_area(area: CellRange, last_line: int, occupied: Sequence[CellRange]) -> list[str]:
    """Extend `area` to `last_line`, stopping in each column above the next `occupied` range."""
    below = [other for other in occupied if area.max_row < other.min_row <= last_line]
    end_lines = {
        column: min(
            (other.min_row - 1 for other in below if other.min_col <= column <= other.max_col),
            default=last_line,
        )
        for column in range(area.min_col, area.max_col + 1)
    }
    common_end_line = min(end_lines.values())
    return [CellRange(None, area.min_col, area.min_row, area.max_col, common_end_line).coord] + [
        CellRange(None, column, common_end_line + 1, column, end_line).coord
        for column, end_line in end_lines.items()
        if end_line > common_end_line
    ]
