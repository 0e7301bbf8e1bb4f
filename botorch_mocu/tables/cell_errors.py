"""Errors in cells, and their messages: a line for each of a few cells, or a summary of many."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from botorch_mocu.tables.errors import MAX_SEPARATE_COLUMNS, format_list
from botorch_mocu.tables.table import RowLocation

MAX_SEPARATE_CELLS = 5  # Up to this count in the whole table, each cell has a separate line.
MAX_LOCATED_CELLS = 100  # The line of one column locates this many cells, and counts the others.
_MAX_QUOTED_CELLS = 10  # Quoting the text of more cells would make that line unreadable.
_MAX_EXAMPLE_CELLS = 3  # Keeps each column's entry short in a line about several columns.
_MAX_TEXT_LENGTH = 60  # Enough to recognize a cell.


@dataclass(frozen=True)
class CellError:
    """One problem in some cells of one column.

    Attributes:
        column: The column's name.
        problem: The predicate of a sentence about a cell, followed by any advice.
        rows: The row labels of all those cells.
        locations: The locations of the first `MAX_LOCATED_CELLS` of them.
        texts: The text at each of the `locations`.
    """

    column: Hashable
    problem: str
    rows: Sequence[Hashable]
    locations: Sequence[RowLocation]
    texts: Sequence[str]

    def describe_cell(self, index: int = 0) -> str:
        """State the problem of the cell at `index`, without its location."""
        text = self.texts[index]
        subject = _quote_text(text) if text else "the empty cell"
        return f"{subject} {self.problem}"

    def format_cell_lines(self) -> list[str]:
        """Format one line for each located cell."""
        return [
            f"{location}, column {self.column!r}: {self.describe_cell(index)}"
            for index, location in enumerate(self.locations)
        ]

    def format_column_line(self) -> str:
        """Format one line that describes the first cell and locates the others."""
        line = self.format_cell_lines()[0]
        if len(self.rows) > 1:
            line += f" Likewise {self._format_locations(1, MAX_LOCATED_CELLS)}."
        return line

    def format_summary(self) -> str:
        """Format the column and its first cells, for a line about several columns."""
        return f"{self.column!r} in {self._format_locations(0, _MAX_EXAMPLE_CELLS)}"

    def _format_locations(self, start: int, stop: int) -> str:
        noun = self.locations[0].noun
        entries = []
        for index, location in enumerate(self.locations[start:stop], start):
            entry = f"{location.key if location.noun == noun else location}"
            if index < _MAX_QUOTED_CELLS and self.texts[index]:
                entry += f" ({_quote_text(self.texts[index])})"
            entries.append(entry)
        plural = "s" if len(self.rows) - start > 1 else ""
        remainder = f" and {len(self.rows) - stop:,} more" if len(self.rows) > stop else ""
        return f"{noun.lower()}{plural} {', '.join(entries)}{remainder}"


def _quote_text(text: str) -> str:
    return repr(text[:_MAX_TEXT_LENGTH])


def format_errors(errors: Sequence[CellError | str]) -> list[str]:
    """Format a line for each cell or, if there are many, for each column or common problem.

    Args:
        errors: Errors in cells, and complete messages, which are returned unchanged.
    """
    cell_lines = [
        line
        for error in errors
        for line in (error.format_cell_lines() if isinstance(error, CellError) else [error])
    ]
    if len(cell_lines) <= MAX_SEPARATE_CELLS:
        return cell_lines
    summaries_by_problem: dict[str, list[str]] = defaultdict(list)
    for error in errors:
        if isinstance(error, CellError):
            summaries_by_problem[error.problem].append(error.format_summary())
    lines = []
    for error in errors:
        if not isinstance(error, CellError):
            lines.append(error)
            continue
        summaries = summaries_by_problem[error.problem]
        if len(summaries) <= MAX_SEPARATE_COLUMNS:
            lines.append(error.format_column_line())
        else:
            lines.append(
                f"In {len(summaries):,} columns, a cell {error.problem} "
                f"Columns: {format_list(summaries, '; ')}."
            )
    return list(dict.fromkeys(lines))
