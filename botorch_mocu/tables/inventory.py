"""An inventory of everything in a table's file, for comparing two versions of it."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from botorch_mocu.tables.files import WORKBOOK_SUFFIXES, read_sheet

# Parts that are compared through the cells, or that a program regenerates at each save.
_DERIVED_PARTS = re.compile(
    r"docProps/|\[Content_Types\]|.*(\.rels|\.vml|/)$"
    r"|xl/(sharedStrings|styles|calcChain|theme/|printerSettings/)"
)

CellKey = tuple[str, int, int]


@dataclass
class Inventory:
    """The content of a file. Cells are keyed by sheet title ("" in a text file), line and column.

    Attributes:
        values: The values and formulas of the cells that are not empty.
        formats: The formats of the cells that do not have the default one.
        objects: The counts of a workbook's other content, such as comments, charts and images,
            keyed by the kind of part and a fingerprint.
    """

    values: dict[CellKey, Any] = field(default_factory=dict)
    formats: dict[CellKey, Hashable] = field(default_factory=dict)
    objects: Counter[tuple[str, str]] = field(default_factory=Counter)


def read_inventory(path: Path, expected_columns: Sequence[Hashable]) -> Inventory:
    """Read a workbook, or a text table whose header has the `expected_columns`."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook_inventory(path)
    return Inventory(
        {
            ("", line, column): cell.strip()
            for line, row in read_sheet(path, expected_columns).rows.items()
            for column, cell in enumerate(row, start=1)
            if cell.strip()
        }
    )


def _read_workbook_inventory(path: Path) -> Inventory:
    from openpyxl.cell.read_only import EMPTY_CELL  # Slow to import.

    from botorch_mocu.tables.workbook import open_workbook

    inventory = Inventory()
    format_hashes: dict[int, Hashable] = {}
    with open_workbook(path, data_only=False) as (archive, workbook):
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()
            for cell in (
                cell for row in sheet.iter_rows() for cell in row if cell is not EMPTY_CELL
            ):
                key = sheet.title, cell.row, cell.column
                if cell.value is not None:
                    # Array and data table formulas are objects without equality.
                    is_object = cell.data_type == "f" and not isinstance(cell.value, str)
                    inventory.values[key] = vars(cell.value) if is_object else cell.value
                if cell.has_style:
                    style_id = id(cell.style_array)
                    if style_id not in format_hashes:
                        style = cell.font, cell.fill, cell.border, cell.alignment, cell.protection
                        format_hashes[style_id] = hash((cell.number_format, repr(style)))
                    inventory.formats[key] = format_hashes[style_id]
        inventory.objects = _count_objects(archive)
    return inventory


def _count_objects(archive: ZipFile) -> Counter[tuple[str, str]]:
    """Count the parts of each kind, the texts outside of cells, and the binary parts' digests."""
    from botorch_mocu.tables.workbook_parts import parse_part

    counts: Counter[tuple[str, str]] = Counter()
    for part in archive.namelist():
        if _DERIVED_PARTS.match(part):
            continue
        kind = re.sub(r"\d+", "", part)  # Parts are renumbered at each save.
        counts[kind, ""] += 1
        if not part.endswith(".xml"):
            counts[kind, hashlib.sha256(archive.read(part)).hexdigest()] += 1
            continue
        root = parse_part(archive, part)
        # The cells are compared separately. Ranges in names and rules move as the table grows.
        for element in list(root.iter("{*}sheetData", "{*}definedName", "{*}sqref")):
            element.clear()
        counts.update((kind, text.strip()) for text in root.itertext() if text.strip())
    return counts
