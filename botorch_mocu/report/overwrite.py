"""Deciding whether `suggest --output` may replace an existing file.

A suggestion that the user has corrected looks like any other, so content alone cannot show that a
file is unedited. Each output's SHA-256 digest is therefore recorded in the user's cache directory.
Any edit changes the digest. A missing record can only cause a refusal, never a loss.
"""

import hashlib
import json
import warnings
from collections.abc import Collection, Hashable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd
from platformdirs import user_cache_path

from botorch_mocu.exceptions import InputError, InputWarning
from botorch_mocu.support.files import write_atomically
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.files import MAX_FILE_BYTES, WORKBOOK_SUFFIXES
from botorch_mocu.tables.inventory import CellKey, Inventory, read_inventory
from botorch_mocu.tables.status import PENDING

_MAX_QUOTED_LENGTH = 40  # Enough to recognize a cell in a one-line message.


def record_output(content: bytes, source_content: bytes, written_cells: Sequence[CellKey]) -> None:
    """Record that `content` is `source_content` with suggestions in `written_cells`."""
    record = {"source": _compute_digest(source_content), "cells": written_cells}
    record_path = _get_record_path(content)
    try:
        record_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record_path, json.dumps(record))
    except OSError as error:
        warnings.warn(
            f"Cannot write to {record_path.parent} ({error.strerror}), so a later run will not "
            "replace this output.",
            InputWarning,
            stacklevel=2,
        )


def check_replaceable(
    output: Path, content: bytes, source: Path, expected: Sequence[Hashable]
) -> None:
    """Raise an `InputError` unless replacing `output` loses nothing but unedited suggestions.

    Args:
        output: The file to write, which need not exist.
        content: Its new content.
        source: The table that `content` is a copy of.
        expected: Column names that identify the header row.
    """
    if not output.is_file():
        return
    unreadable = InputError(f"{output} exists and is not a copy of the table. Choose another name.")
    if output.stat().st_size > MAX_FILE_BYTES:
        raise unreadable
    old_content = output.read_bytes()
    source_content = source.read_bytes()
    if old_content in (b"", content, source_content):
        return
    record = _load_record(old_content)
    if record and record["source"] == _compute_digest(source_content):
        return
    try:
        old_inventory = read_inventory(output, expected)
    except InputError as error:
        raise unreadable from error
    written_cells = set(map(tuple, record["cells"])) if record else set()
    if loss := _find_loss(old_inventory, read_inventory(source, expected), written_cells):
        raise InputError(
            f"{output} has {loss}, which the table lacks. Choose another name, or delete it."
        )
    # A text file has nothing but cells. No inventory of a workbook is sure to be complete.
    if not record and output.suffix.lower() in WORKBOOK_SUFFIXES:
        raise InputError(
            f"{output} is not an unedited output of this command, so it may have content that "
            "the table lacks. Choose another name, or delete it."
        )


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _get_record_path(content: bytes) -> Path:
    return user_cache_path("botorch_mocu") / "outputs" / f"{_compute_digest(content)}.json"


def _load_record(content: bytes) -> dict[str, Any] | None:
    try:
        return json.loads(_get_record_path(content).read_bytes())
    except OSError, ValueError:
        return None


def _find_loss(old: Inventory, source: Inventory, written_cells: Collection[CellKey]) -> str | None:
    """Describe one item of `old`, outside of `written_cells`, that `source` lacks."""
    # A result in the table supersedes the mark `pending`. A placeholder such as NA does not.
    pending_cells = [key for key, value in old.values.items() if value == PENDING]
    results = Column(
        pd.Series([str(source.values.get(key, "")) for key in pending_cells], dtype=object)
    )
    superseded_cells = set(compress(pending_cells, ~results.is_missing))
    lost_cells = [
        key
        for key, value in old.values.items()
        if source.values.get(key) != value
        and key not in written_cells
        and key not in superseded_cells
    ]
    if lost_cells:
        # A pending row may be a mere suggestion, so another row is the more useful one to name.
        pending_rows = {key[:2] for key in pending_cells}
        key = min(lost_cells, key=lambda key: key[:2] in pending_rows)
        return f"{str(old.values[key])[:_MAX_QUOTED_LENGTH]!r} in {_format_line(key)}"
    written_rows = {key[:2] for key in written_cells}
    for key, cell_format in old.formats.items():
        if key[:2] not in written_rows and source.formats.get(key) != cell_format:
            return f"a cell format in {_format_line(key)}"
    if lost_objects := old.objects - source.objects:
        return f"comments, charts or other objects ({next(iter(lost_objects))[0]})"
    return None


def _format_line(key: CellKey) -> str:
    title, line, _ = key
    return f"line {line} of {title!r}" if title else f"line {line}"
