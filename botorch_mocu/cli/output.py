"""Results on stdout. A user's text is never interpreted as markup or as a formula."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from botorch_mocu.cli.messages import replace_control_characters

Rows = list[dict[str, Any]]


class OutputFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def print_result(
    fields: dict[str, Any], output_format: OutputFormat, table_keys: list[str]
) -> None:
    """Print the result of a command.

    Args:
        fields: The result.
        output_format: How to print it.
        table_keys: The fields that are its main tables. CSV has room for those alone, so there the
            other fields go to stderr.
    """
    tables = {key: fields[key] for key in table_keys if fields.get(key)}
    other_fields = {key: value for key, value in fields.items() if key not in table_keys}
    has_titles = len(table_keys) > 1
    match output_format:
        case OutputFormat.json:
            print(json.dumps(_replace_non_finite(fields), indent=2, allow_nan=False))
        case OutputFormat.csv:
            _print_csv(tables, has_titles)
            _print_fields(other_fields, sys.stderr)
        case OutputFormat.table:
            _print_text(tables, other_fields, has_titles)


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON lacks, by None at any depth."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_csv(tables: dict[str, Rows], has_kind_column: bool) -> None:
    from botorch_mocu.campaign.output_names import get_output_name  # loads PyTorch
    from botorch_mocu.tables.text_editing import escape_formula

    rows = [row for table in tables.values() for row in table]
    header = list(dict.fromkeys(key for row in rows for key in row))
    if has_kind_column and rows:
        kind_key = get_output_name("kind", header)
        header = [kind_key, *header]
        rows = [{kind_key: name} | row for name, table in tables.items() for row in table]
    lines: list[list[Any]] = [header, *([row.get(key) for key in header] for row in rows)]
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )


def _print_text(tables: dict[str, Rows], fields: dict[str, Any], has_titles: bool) -> None:
    """Print any answers, the main tables, any reasons, other tables, and then all else."""
    for question, answer in fields.pop("answer", {}).items():
        heading = question if question.endswith("?") else f"{question}:"
        print(replace_control_characters(f"{heading} {answer}"), end="\n\n")
    for key, rows in tables.items():
        if has_titles:
            print(f"{_format_title(key)}:")
        _print_table(rows)
    if reasons := fields.pop("reasons", None):
        for number, reason in enumerate(reasons, start=1):
            print(f"{number}. {_format_value(reason)}")
        print()
    for key in [key for key, value in fields.items() if _is_table(value)]:
        print(f"{_format_title(key)}:")
        _print_table(fields.pop(key))
    _print_fields(fields, sys.stdout)


def _print_fields(fields: dict[str, Any], stream: TextIO) -> None:
    for key, value in fields.items():
        if value or value == 0:
            line = f"{_format_title(key)}: {_format_value(value)}"
            print(replace_control_characters(line), file=stream)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _format_title(key: str) -> str:
    return (
        key.replace("_", " ").capitalize().replace("mocu", "MOCU").replace("Rivals", "Runners-up")
    )


def _format_value(value: Any) -> str:
    if isinstance(value, dict) and any(isinstance(entry, dict) for entry in value.values()):
        return "; ".join(f"{key} ({_format_value(entry)})" for key, entry in value.items())
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_format_value(entry)}" for key, entry in value.items())
    if isinstance(value, list):
        are_sentences = all(str(entry).endswith(".") for entry in value)
        return (" " if are_sentences else ", ").join(map(_format_value, value))
    if isinstance(value, float):
        is_short = float(f"{value:.9g}") == value
        return f"{value:.9g}" if is_short else f"{value:.5g}"
    return "" if value is None else replace_control_characters(str(value))


def _build_table(columns: Iterable[Sequence[str]]) -> Table:
    """Lay out `columns` of cells. Each is one multi-line `Text`, which is never read as markup."""
    table = Table.grid(padding=(0, 2))
    table.add_row(
        *(
            Text("\n".join(cells), justify="right" if index else "left", no_wrap=True)
            for index, cells in enumerate(columns)
        )
    )
    return table


def _print_table(rows: Rows) -> None:
    """Print one line a row or, if that is too wide and the transpose narrower, one column a row."""
    keys = list(rows[0])
    grid = [list(map(_format_value, keys))]
    grid += [[_format_value(row[key]) for key in keys] for row in rows]
    table = _build_table(zip(*grid, strict=True))
    console = Console(width=sys.maxsize)  # a value is never wrapped or cut
    width = console.measure(table).maximum
    if width > Console().width and len(grid) < width:  # each row takes at least one character
        transposed = _build_table(grid)
        table = transposed if console.measure(transposed).maximum < width else table
    console.print(table, "")
