"""Detection of metadata columns: identifiers, notes and dates. A header alone never suffices."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from botorch_mocu.tables.columns import SAMPLE_SIZE, Column
from botorch_mocu.tables.exclusions import Confidence, Exclusion, ExclusionReason, create_exclusion
from botorch_mocu.tables.names import (
    DATE_WORDS,
    ID_WORDS,
    NOTE_WORDS,
    ROW_WORDS,
    SOURCE_WORDS,
    split_suffix,
    split_words,
)
from botorch_mocu.tables.numbers import DATE_PATTERN

MIN_UNIQUE_FRACTION = 0.7  # Identifiers repeat for some replicates; category levels repeat more.
_MIN_SERIAL_FRACTION = 0.9  # Tolerates a few names, such as "control", among serial identifiers.
_MIN_COUNTER_FRACTION = 0.9  # Tolerates a few repeated numbers in a row counter.
_MAX_SETTING_COUNT = (
    10  # More consecutive integers than this may be a counter, wherever they start.
)

_YEAR_PATTERN = re.compile(r".*\d{4}.*")
_SERIAL_PATTERN = r".*\d\D{0,2}"


def is_id_header(name: Hashable) -> bool:
    """Test whether `name` ends in the word "id", so that its values are unordered."""
    return split_words(name)[-1:] == ["id"] and not split_suffix(name)[1]


def is_notes_header(name: Hashable) -> bool:
    """Test whether `name` has a word such as "notes" or "comment"."""
    return bool(NOTE_WORDS & set(split_words(name)))


def is_row_id_header(name: Hashable) -> bool:
    """Test whether `name` refers only to rows, like `sample no` but unlike `Reynolds number`."""
    words = set(split_words(name))
    return (
        bool(words)
        and words <= ROW_WORDS | ID_WORDS
        and words != {"order"}
        and not split_suffix(name)[1]
    )


def has_id_word(name: Hashable) -> bool:
    """Test whether any word of `name` refers to rows or identifiers."""
    return bool(set(split_words(name)) & (ROW_WORDS | ID_WORDS | {"cas"}))


def classify_metadata_column(
    name: Hashable, column: Column, values: np.ndarray | None
) -> Exclusion | None:
    """Classify a column as dates, notes, identifiers or a row counter.

    Args:
        name: The column's header.
        column: Its cells.
        values: Its numbers, of shape `(n,)`, or None if it is not numeric.

    Returns:
        The exclusion, or None if the column is not metadata.
    """
    if values is not None and (column.unit or (np.floor(values) < values).any()):
        return None  # "Ref. index" is a refractive index, and "Id" a drain current.
    words = split_words(name)
    is_filled = ~column.is_missing
    entries = pd.Series(column.text[is_filled] if values is None else values[is_filled]).dropna()
    distinct_count = entries.nunique()
    is_unique = (
        distinct_count > max(2, MIN_UNIQUE_FRACTION * len(entries))
        and not column.has_categorical_dtype
    )
    if values is None and column.matches_pattern(DATE_PATTERN):
        return create_exclusion(ExclusionReason.DATES, is_certain=bool(DATE_WORDS & set(words)))
    is_free_text = is_unique or not is_filled.all()
    if is_notes_header(name) and (
        is_free_text or set(words) <= NOTE_WORDS or words[-1].endswith("s")
    ):
        return Exclusion(ExclusionReason.NOTES)
    is_source_header = bool(words) and words[-1] in SOURCE_WORDS
    if is_source_header and (is_free_text or column.matches_pattern(_YEAR_PATTERN)):
        is_certain = len(words) == 1 or words[-1] == "date"
        return create_exclusion(ExclusionReason.NOTES, is_certain=is_certain)
    if values is None:
        if not is_unique:
            return None
        sample = entries[:: 1 + len(entries) // SAMPLE_SIZE]
        is_serial = sample.str.fullmatch(_SERIAL_PATTERN).mean() > _MIN_SERIAL_FRACTION
        is_certain = is_row_id_header(name) and (
            is_serial or bool({"id", "uid", "uuid"} & set(words))
        )
        return create_exclusion(ExclusionReason.IDENTIFIER, is_certain=is_certain)
    if (is_unique or distinct_count == len(entries)) and (
        is_row_id_header(name) or is_id_header(name)
    ):
        return create_exclusion(ExclusionReason.IDENTIFIER, is_certain=is_row_id_header(name))
    is_consecutive = (
        distinct_count > max(2, _MIN_COUNTER_FRACTION * len(entries))
        and np.ptp(entries) == distinct_count - 1
    )
    if not is_consecutive or split_suffix(name)[1]:
        return None
    if entries.min() in (0, 1):
        return Exclusion(ExclusionReason.ROW_COUNTER, Confidence.LIKELY)
    if distinct_count > _MAX_SETTING_COUNT:
        return Exclusion(ExclusionReason.ROW_COUNTER, Confidence.AMBIGUOUS)
    return None
