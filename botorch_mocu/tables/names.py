"""Column names: normalization, splitting into words and units, and lookup by an abbreviation."""

import re
from collections.abc import Collection, Hashable
from datetime import datetime
from typing import Any

from botorch_mocu.tables.errors import create_input_error, create_unknown_name_error

_MAX_SYMBOL_LENGTH = 3  # Longer runs of letters are words, unlike K, Tg and GPa.

_SUFFIX_PATTERN = re.compile(r"(.+?)\s*(?:\(([^\[\]]*)\)|\[(.*)\]|\s/\s(.*))")
_WORD_PATTERN = re.compile(rf"[^\W\d_]{{{_MAX_SYMBOL_LENGTH + 1},}}")
_LAB_UNITS = {"equiv", "sccm", "slpm", "arb", "units", "wppm", "atom", "mass", "weight", "cells"}
# These are as short as unit symbols, but denote a different quantity.
_QUALIFIERS = {"sd", "std", "se", "sem", "err", "var", "avg", "max", "log", "ln", "old", "new"}
_QUALIFIERS |= {"raw", "fit", "est", "dft", "sim", "exp", "lit", "ref", "rel", "ci"}

ROW_WORDS = {"sample", "specimen", "run", "experiment", "exp", "expt", "trial", "test", "entry"}
ROW_WORDS |= {"row", "batch", "lot", "well", "vial", "serial", "record", "unnamed", "candidate"}
ID_WORDS = {"id", "uid", "uuid", "idx", "index", "no", "nr", "num", "number", "#", "name"}
ID_WORDS |= {"label", "code", "barcode", "order"}
NOTE_WORDS = {"note", "notes", "comment", "comments", "remark", "remarks", "doi"}
SOURCE_WORDS = {"ref", "refs", "reference", "references", "date"}
DATE_WORDS = {"date", "day", "time", "timestamp", "when", "on", "started", "finished"}
_KEYWORDS = ROW_WORDS | ID_WORDS | NOTE_WORDS | SOURCE_WORDS | DATE_WORDS | {"cas"}
_KEYWORD_PATTERN = re.compile("|".join(sorted(_KEYWORDS, key=len, reverse=True)))
# Keywords that can be split from any other word. Molybdate and formulation contain none.
_AFFIX_PATTERN = re.compile(
    r"(smiles|^notes|^comments|^date|(?:notes?|comments?|remarks?|doi|formula|composition"
    r"|name|label|time|timestamp|(?<=..)references?|(?<![abio])(?<!up)date)$)"
)
# Ordinary words that end in "id": acid, liquid, lipid, solid, hybrid, colloid, German Chlorid.
_ORDINARY_ID_WORD_PATTERN = re.compile(
    r"(?:^.{0,2}|[aou]|ac|lip|sol|[bdgt]r|ox|[lu]or|[ao]m|sm|lf|rb|ap|val|hum|rig|pt|od|an)id$"
)


def normalize_text(cell: object) -> str:
    """Convert `cell` to text, stripped and with single spaces between its words."""
    if isinstance(cell, datetime):  # A date must give the same text as a datetime at midnight.
        return str(cell).removesuffix(" 00:00:00")
    return " ".join((f"{cell:.15g}" if isinstance(cell, float) else str(cell)).split())


def split_suffix(name: object) -> tuple[str, str]:
    """Split `K (GPa)`, `K [GPa]` or `K / GPa` into a stem and a suffix, which may be empty."""
    match = _SUFFIX_PATTERN.fullmatch(str(name))
    if not match:
        return str(name), ""
    return match[1], normalize_text(match[2] or match[3] or match[4] or "")


def fold_word_case(name: object) -> str:
    """Case-fold the words of `name` but not its symbols, since K and k are different properties."""
    return _WORD_PATTERN.sub(lambda match: match[0].casefold(), normalize_text(name))


def split_words(name: object) -> list[str]:
    """Split the stem of `name` into lower-case words, regardless of its case.

    `sampleID`, `SAMPLEID` and `sample id` all give `["sample", "id"]`.
    """
    tokens = re.findall(r"[^\W\d_]+|#", split_suffix(name)[0].casefold())
    return [word for token in tokens for word in _split_compound(token)]


def _split_compound(token: str) -> list[str]:
    """Split a run of lower-case letters at the keywords that determine a column's role."""
    keywords = _KEYWORD_PATTERN.findall(token)
    if "".join(keywords) == token:
        return keywords
    if token.endswith("id") and not _ORDINARY_ID_WORD_PATTERN.search(token):
        return [*_split_compound(token.removesuffix("id")), "id"]
    return [part for part in _AFFIX_PATTERN.split(token) if part]


def has_all_words(name: object, other_name: object) -> bool:
    """Test whether `name` has every word of `other_name`, as `logK` has K and `YIELDPCT` yield."""
    text = " ".join(split_words(name))
    qualifier = f"(?:{'|'.join(_QUALIFIERS)}|norm|scaled|pct)?"
    # A symbol occurs inside unrelated words by chance, so it has to be a whole word.
    patterns = [
        word if len(word) > _MAX_SYMBOL_LENGTH else rf"(?<!\S){qualifier}{word}{qualifier}(?!\S)"
        for word in split_words(other_name)
    ]
    return bool(patterns) and all(re.search(pattern, text) for pattern in patterns)


def resolve_column(name: Hashable, columns: Collection[Hashable]) -> Any:
    """Return the only one of `columns` that matches `name`, or raise an `InputError`."""
    matches = find_matching_columns(name, columns)
    if len(matches) > 1:
        raise create_input_error(
            f"There is no column {name!r}, and it could mean any of {matches}."
        )
    if not matches:
        raise create_unknown_name_error("column", name, columns)
    return matches[0]


def find_matching_columns(name: Hashable, columns: Collection[Hashable]) -> list[Hashable]:
    """Find the column `name` or else those that differ from it only by case or a unit suffix."""
    if name in columns:
        return [name]
    query = fold_word_case(name)
    return [
        column
        for column in columns
        if fold_word_case(column) == query
        or (_fold_stem(column) == query and _has_unit_suffix(column, columns))
    ]


def _fold_stem(name: object) -> str:
    return fold_word_case(split_suffix(name)[0])


def _has_unit_suffix(column: Hashable, columns: Collection[Hashable]) -> bool:
    """Test whether the suffix is a unit, unlike in `strength / density` and `strength (sd)`."""
    suffix = split_suffix(column)[1]
    may_be_ratio = not str(column).endswith((")", "]"))
    if may_be_ratio and _fold_stem(suffix) in map(_fold_stem, columns):
        return False
    symbols = re.findall(r"[A-Za-z]+", suffix)
    if _QUALIFIERS & {symbol.casefold() for symbol in symbols}:
        return False
    return all(
        _is_unit_symbol(symbol)
        for symbol in symbols
        if (may_be_ratio or len(symbol) > _MAX_SYMBOL_LENGTH)
        and symbol.casefold() not in _LAB_UNITS
    )


def _is_unit_symbol(symbol: str) -> bool:
    """Test whether pint recognizes `symbol`, as one unit of measurement or a product of two."""
    import pint  # Slow to import, and seldom needed.

    registry = pint.get_application_registry()
    # mAh and Ohmcm are products, written without a space.
    split_indices = (0,) if symbol.islower() else (0, -1, -2)
    return any(
        all(registry.parse_unit_name(part) for part in (variant[:index], variant[index:]) if part)
        for variant in (symbol, symbol.casefold())
        for index in split_indices
    )
