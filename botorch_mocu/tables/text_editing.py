"""Filling cells and adding rows in a text table, while preserving all of its other bytes."""

import csv
import io
import re
from collections.abc import Mapping
from itertools import pairwise

from botorch_mocu.tables.errors import create_input_error
from botorch_mocu.tables.table import Sheet


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def edit_text_table(
    content: bytes,
    sheet: Sheet,
    filled_cells: Mapping[int, Mapping[int, str]],
    last_line: int,
    added_rows: list[dict[int, str]],
) -> bytes:
    """Create an edited copy of a text table, in its encoding and quoting style.

    Args:
        content: The file's bytes.
        sheet: Its cells, from `read_sheet`.
        filled_cells: New text for existing rows, by line and column index.
        last_line: The line below which the `added_rows` are inserted.
        added_rows: The text of each new row, by column index.

    Returns:
        The bytes of the copy.
    """
    separator = sheet.separator
    lines = io.StringIO(sheet.text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    # A record spans several physical lines if a quoted field contains a newline.
    boundaries = [0, *(reader.line_num for _ in reader)]
    records = ["".join(lines[start:stop]) for start, stop in pairwise(boundaries)]
    delimiter = re.escape(separator)
    field_pattern = re.compile(
        rf'(?:^|(?<={delimiter}))( *"(?:[^"]|"")*"|[^{delimiter}]*)(?:{delimiter}|\Z)'
    )

    def split_record(record: str) -> tuple[list[str], str]:
        """Split `record` into its fields, with their quotes, and its line terminator."""
        body = record.rstrip("\r\n")
        return field_pattern.findall(body), record[len(body) :]

    def format_field(text: str, template_field: str) -> str:
        # Unnecessary quotes around `template_field` show that the file quotes this column.
        is_quoted_column = re.fullmatch(f' *"[^"\r\n{delimiter}]*"', template_field)
        if is_quoted_column or re.search(f'["\r\n{delimiter}]', text):
            return '"' + text.replace('"', '""') + '"'
        return text

    for line, cells in filled_cells.items():
        fields, terminator = split_record(records[line - 1])
        fields += [""] * (max(cells) + 1 - len(fields))
        for column_index, text in cells.items():
            fields[column_index] = format_field(text, fields[column_index])
        records[line - 1] = separator.join(fields) + terminator
    if added_rows:
        last_fields, terminator = split_record(records[last_line - 1])
        newline = terminator or split_record(records[0])[1] or "\n"
        last_fields += [""] * (max(map(max, added_rows)) + 1 - len(last_fields))
        new_records = [
            separator.join(
                format_field(row.get(column_index, ""), template_field)
                for column_index, template_field in enumerate(last_fields)
            )
            for row in added_rows
        ]
        last_record = records[last_line - 1].removesuffix(terminator)
        records[last_line - 1] = newline.join([last_record, *new_records]) + terminator
    byte_order_mark = content.removesuffix(sheet.text.encode(sheet.encoding))
    try:
        return byte_order_mark + "".join(records).encode(sheet.encoding)
    except UnicodeEncodeError as error:
        characters = error.object[error.start : error.end]
        raise create_input_error(
            f"The table's encoding has no {characters!r}. Save it in UTF-8."
        ) from None
