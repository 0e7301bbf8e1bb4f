"""Reading a text file, a workbook or a DataFrame into a `RawTable`."""

import codecs
import csv
import io
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from botorch_mocu.tables.errors import create_input_error, format_list
from botorch_mocu.tables.margins import remove_margin_rows
from botorch_mocu.tables.names import fold_word_case, normalize_text, resolve_column, split_suffix
from botorch_mocu.tables.table import MAX_HEADER_LINES, RawTable, Sheet, check_size

MAX_FILE_BYTES = 2**30  # A file is read into memory as a whole.
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm"

_MAX_NAME_LENGTH = 200  # Longer cells are prose, on which `split_suffix` would be slow.
_SEPARATOR_SAMPLE_LENGTH = 10**5  # Enough characters to contain the header.
_MAX_REPORTED_LINES = 20  # Bounds the message about lines with too many cells.
_MAX_MESS_RATIO = 9  # So high that charset-normalizer never rejects a table as too unlike prose.


def read_table(
    source: pd.DataFrame | str | PathLike[str],
    expected_columns: Sequence[Hashable],
    allow_empty: bool = False,
    *,
    sheet_name: str | None = None,
    declared_levels: Mapping[Hashable, Collection[str]] | None = None,
) -> RawTable:
    """Copy a DataFrame or read a file, and remove the rows that are not designs.

    Args:
        source: A DataFrame, or the path of a text table or a workbook.
        expected_columns: Column names that identify the header row.
        allow_empty: Whether a table without data rows is valid.
        sheet_name: The worksheet to read. By default, the one with the `expected_columns`.
        declared_levels: By column, the category levels that the settings declare.

    Returns:
        The table. A DataFrame keeps its row labels, and a file's rows are labelled from 0.
    """
    if isinstance(source, pd.DataFrame):
        if sheet_name is not None:
            raise create_input_error(
                f"sheet={sheet_name!r} needs an xlsx workbook, got a DataFrame."
            )
        check_size(*source.shape)
        table = RawTable(source.copy())
    elif isinstance(source, str | PathLike):
        table = _convert_sheet(read_sheet(Path(source), expected_columns, sheet_name))
    else:
        raise create_input_error(
            f"The table must be a DataFrame or a path, got {type(source).__name__}."
        )
    targets = [resolve_column(name, table.frame.columns) for name in expected_columns]
    table = remove_margin_rows(table, targets, declared_levels or {})
    if len(table.frame) == 0 and not allow_empty:
        raise create_input_error("The table has no rows.")
    return table if isinstance(source, pd.DataFrame) else _reset_row_labels(table)


def read_sheet(
    path: Path, expected_columns: Sequence[Hashable], sheet_name: str | None = None
) -> Sheet:
    """Read all cells of a file, and locate its header.

    Args:
        path: A text table or a workbook.
        expected_columns: Column names that identify the header row.
        sheet_name: The worksheet to read. By default, the one with the `expected_columns`.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise create_input_error(
            f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB."
        )
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise create_input_error(f"{path} is in a format that is not read. Save it as xlsx or CSV.")
    score_header = partial(_score_header, expected_columns=expected_columns)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        from botorch_mocu.tables.workbook import read_worksheet  # Slow to import.

        sheet = read_worksheet(path, score_header, sheet_name)
    elif sheet_name is not None:
        raise create_input_error(
            f"sheet={sheet_name!r} needs an xlsx workbook, but {path} is a text file."
        )
    else:
        sheet = _read_text_file(path, expected_columns)
    filled_lines = (line for line, row in sheet.rows.items() if any(map(normalize_text, row)))
    first_lines = list(islice(filled_lines, MAX_HEADER_LINES))
    if not first_lines:
        raise create_input_error(
            f"The sheet {sheet.title!r} is empty." if sheet.title else "The file is empty."
        )
    sheet.header_line = max(first_lines, key=lambda line: score_header(sheet.rows[line]))
    return sheet


def _score_header(row: list[Any], expected_columns: Sequence[Hashable]) -> tuple[int, int]:
    """Score `row` as a header: by its count of expected names, then by its count of cells."""
    cells = [cell for cell in map(normalize_text, row) if cell]
    names = {
        fold_word_case(name)
        for cell in cells
        for name in (cell, split_suffix(cell[:_MAX_NAME_LENGTH])[0])
    }
    return sum(fold_word_case(name) in names for name in expected_columns), len(cells)


def _decode_text(content: bytes) -> tuple[str, str] | None:
    """Decode a file, or return None if it is not text.

    Returns:
        The text, and the codec that encodes it to `content` without its byte order mark.
    """
    encodings = ["utf_8", "utf_16", "cp1252"]
    matches = from_bytes(content, cp_isolation=encodings, threshold=_MAX_MESS_RATIO)
    best = max(matches, key=lambda match: "utf_8" in match.could_be_from_charset, default=None)
    if best is None:
        return None
    if best.encoding == "utf_16":  # This codec would encode in the machine's byte order.
        return str(best), "utf_16_be" if content.startswith(codecs.BOM_UTF16_BE) else "utf_16_le"
    return str(best), best.encoding


def _read_text_file(path: Path, expected_columns: Sequence[Hashable]) -> Sheet:
    """Read a delimited file. Its lines are numbered by record, as a spreadsheet shows them."""
    content = path.read_bytes()
    check_size(content.count(b"\n") // 2, 0)  # Fails early for a file that is far too long.
    decoded = _decode_text(content)
    if decoded is None:
        raise create_input_error(f"{path} is not a text table. Save it as CSV in UTF-8.")
    text, encoding = decoded

    def iterate_rows(separator: str, max_length: int | None = None) -> Iterable[list[str]]:
        lines = io.StringIO(text[:max_length], newline="")
        is_complete = max_length is None  # A truncated text may end inside quotes.
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_complete)

    def score_separator(separator: str) -> tuple[int, int]:
        sample = [row for row in iterate_rows(separator, _SEPARATOR_SAMPLE_LENGTH) if any(row)]
        scores = (_score_header(row, expected_columns) for row in sample[:MAX_HEADER_LINES])
        return max(scores, default=(0, 0))

    rows: dict[int, list[str]] = {}
    try:
        separator = max(",;\t|", key=score_separator)
        for line, row in enumerate(iterate_rows(separator), start=1):
            rows[line] = row
    except csv.Error as error:
        raise create_input_error(
            f"Line {len(rows) + 1} has a stray or unclosed quote ({error})."
        ) from None
    return Sheet(rows, separator=separator, text=text, encoding=encoding)


def _convert_sheet(sheet: Sheet) -> RawTable:
    """Convert the cells under the header to a table whose row labels are their line numbers."""
    frame = _build_frame(sheet)
    column_names = sheet.column_names

    def group_by_column(cells: list[tuple[int, int]]) -> dict[Hashable, list[Hashable]]:
        lines_by_column: dict[Hashable, list[Hashable]] = defaultdict(list)
        for line, column_index in cells:
            lines_by_column[column_names[column_index]].append(line)
        return dict(lines_by_column)

    remarks = []
    if hidden_lines := [line for line in sheet.hidden_lines if line in frame.index]:
        remarks.append(f"Hidden rows count like the others: lines {format_list(hidden_lines)}.")
    return RawTable(
        frame,
        line_numbers=frame.index.to_series(),
        remarks=tuple(remarks),
        separator=sheet.separator,
        uncomputed_rows=group_by_column(sheet.uncomputed_cells),
        merged_rows=group_by_column(sheet.merged_cells),
    )


def _build_frame(sheet: Sheet) -> pd.DataFrame:
    """Build a frame indexed by line, without empty rows, repeated headers and unused columns."""
    rows = {
        line: [cell.strip() if type(cell) is str else cell for cell in row]
        for line, row in sheet.rows.items()
    }
    header = rows[sheet.header_line]
    body = {
        line: row
        for line, row in rows.items()
        if line > sheet.header_line and row.count("") < len(row) and row != header
    }
    width = len(header)
    check_size(len(body), width)
    _check_row_widths(body, width)
    cells = [row if len(row) == width else (row + [""] * width)[:width] for row in body.values()]
    names = sheet.column_names
    frame = pd.DataFrame(cells, pd.Index(list(body), dtype=int), names, dtype=object)
    unnamed = [name for name, cell in zip(names, header, strict=True) if not normalize_text(cell)]
    return frame.drop(columns=[name for name in unnamed if (frame[name] == "").all()])


def _check_row_widths(rows: Mapping[int, list[Any]], header_width: int) -> None:
    """Reject rows wider than the header, unless the excess is the file's trailing separators."""
    if not rows:
        return
    modal_width = Counter(map(len, rows.values())).most_common(1)[0][0]
    messages = [
        f"Line {line} has {len(row)} cells, but the header has {header_width}."
        for line, row in rows.items()
        if len(row) > header_width and (len(row) > modal_width or any(row[header_width:]))
    ]
    if messages:
        summary = " ".join(messages[:_MAX_REPORTED_LINES])
        raise create_input_error(f"{summary} Does a cell hold the separator without quotes?")


def _reset_row_labels(table: RawTable) -> RawTable:
    """Replace row labels that are line numbers by 0, 1, 2, ..."""
    lines = table.frame.index

    def convert_lines(
        lines_by_column: dict[Hashable, list[Hashable]],
    ) -> dict[Hashable, list[Hashable]]:
        indices_by_column = {
            name: lines.get_indexer(column_lines) for name, column_lines in lines_by_column.items()
        }
        return {name: indices[indices >= 0].tolist() for name, indices in indices_by_column.items()}

    return replace(
        table,
        frame=table.frame.reset_index(drop=True),
        line_numbers=pd.Series(lines, dtype=int),
        uncomputed_rows=convert_lines(table.uncomputed_rows),
        merged_rows=convert_lines(table.merged_rows),
    )
