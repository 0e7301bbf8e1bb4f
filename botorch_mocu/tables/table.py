"""Unparsed tables, with the locations of their rows in the source file."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from botorch_mocu.tables.errors import create_input_error, format_list
from botorch_mocu.tables.names import normalize_text

MAX_ROWS = 1_100_000  # Admits a full worksheet, and bounds the memory use.
MAX_COLUMNS = 2000  # Admits descriptor tables, and bounds the memory use.
MAX_HEADER_LINES = 50  # Titles and notes above a header are shorter than this.


def check_size(row_count: int, column_count: int) -> None:
    """Raise an `InputError` if a table exceeds `MAX_ROWS` or `MAX_COLUMNS`."""
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS:
        raise create_input_error(
            f"The table exceeds the limit of {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns."
        )


@dataclass
class Sheet:
    """All cells of a text file or a worksheet, including those above the header.

    Lines count from 1. Column indices count from 0, and skip a worksheet's empty columns.

    Attributes:
        rows: The cells of each line.
        hidden_lines: A worksheet's hidden rows.
        uncomputed_cells: `(line, column_index)` of the formulas without a stored value.
        merged_cells: `(line, column_index)` of the cells that repeat a merged cell above.
        columns: For each column index, the column's number in the file, counting from 1.
        separator: A text file's delimiter.
        text: A text file's content.
        encoding: The codec that encodes `text` to the file's bytes, without a byte order mark.
        title: The worksheet's title.
        part: The worksheet's path in the xlsx archive.
        percent_styles: The indices of the workbook's styles that have a percent format.
        header_line: The line of the header.
    """

    rows: dict[int, list[Any]] = field(default_factory=dict)
    hidden_lines: list[int] = field(default_factory=list)
    uncomputed_cells: list[tuple[int, int]] = field(default_factory=list)
    merged_cells: list[tuple[int, int]] = field(default_factory=list)
    _: KW_ONLY
    columns: Sequence[int] = range(1, MAX_COLUMNS + 1)
    separator: str = ","
    text: str = ""
    encoding: str = "utf_8"
    title: str = ""
    part: str = ""
    percent_styles: set[int] = field(default_factory=set)
    header_line: int = 0

    @property
    def column_names(self) -> list[str]:
        """The names in the header, with `Unnamed: <index>` for an empty cell, as in pandas."""
        header = self.rows[self.header_line]
        return [normalize_text(cell) or f"Unnamed: {index}" for index, cell in enumerate(header)]


class RowLocation(NamedTuple):
    """How messages refer to a row: "Line" and its line number, or "Row" and its label."""

    noun: str
    key: Hashable

    def __str__(self) -> str:
        return f"{self.noun} {self.key}"


@dataclass(frozen=True)
class RawTable:
    """The unparsed cells under a table's header.

    Attributes:
        frame: The cells.
        line_numbers: By row label, the row's line in the source file.
        remarks: Messages for the user about how the file was read, such as skipped rows.
        separator: The file's delimiter, which is evidence for its decimal mark.
        uncomputed_rows: By column, the labels of the rows whose formula has no stored value.
        merged_rows: By column, the labels of the rows that repeat a merged cell above.
    """

    frame: pd.DataFrame
    line_numbers: pd.Series = field(default_factory=lambda: pd.Series(dtype=int))
    remarks: tuple[str, ...] = ()
    separator: str = ","
    uncomputed_rows: dict[Hashable, list[Hashable]] = field(default_factory=dict)
    merged_rows: dict[Hashable, list[Hashable]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for noun, labels in (("column", self.frame.columns), ("row label", self.frame.index)):
            if labels.has_duplicates:
                duplicate = labels[labels.duplicated()][0]
                raise create_input_error(f"The {noun} {duplicate!r} appears twice.")

    def locate_row(self, row: Hashable) -> RowLocation:
        """Locate the row labelled `row` by its line if it comes from a file, else by its label."""
        if isinstance(row, int) and row in self.line_numbers.index:
            return RowLocation("Line", self.line_numbers[row])
        return RowLocation("Row", row)

    def format_row(self, row: Hashable) -> str:
        """Format the location of the row labelled `row`, as in "Line 7" or "Row 5"."""
        return str(self.locate_row(row))

    def format_rows(self, rows: Sequence[Hashable]) -> str:
        """Format the locations of several rows, as in "lines 7, 9" or "rows 5, 7"."""
        lines = self.line_numbers.reindex(rows).tolist() if len(self.line_numbers) else [None]
        if pd.isna(lines).any():
            return f"rows {format_list(rows)}"
        return f"lines {format_list(lines)}"
