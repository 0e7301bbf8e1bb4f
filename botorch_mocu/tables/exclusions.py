"""Reasons for excluding a column from the features."""

from enum import IntEnum, StrEnum
from typing import NamedTuple


class ExclusionReason(StrEnum):
    """Why a column is not a feature. The values are shown to the user."""

    EMPTY = "empty"
    CONSTANT = "constant"
    IDENTIFIER = "identifier"
    ROW_COUNTER = "row counter"
    NOTES = "notes"
    DATES = "dates"
    NOT_NUMBERS = "not numbers"
    OUTCOME = "filled in only for some rows, like an outcome"
    PLACEHOLDER = "the same until measured, like an outcome"
    TARGET_COPY = "a copy of a target"
    NOT_NAMED = "not named as a feature"
    REQUESTED = "ignored on request"


class Confidence(IntEnum):
    """How reliable an inferred exclusion is.

    Attributes:
        CERTAIN: The column is always excluded.
        LIKELY: It is excluded unless some rows differ only in this column, which is an error.
        AMBIGUOUS: The user has to decide, so it is always an error.
    """

    CERTAIN = 0
    LIKELY = 1
    AMBIGUOUS = 2


class Exclusion(NamedTuple):
    """An inference that a column is not a feature."""

    reason: ExclusionReason
    confidence: Confidence = Confidence.CERTAIN


def create_exclusion(reason: ExclusionReason, *, is_certain: bool) -> Exclusion:
    """Create an exclusion that is `CERTAIN` if `is_certain`, and otherwise `LIKELY`."""
    return Exclusion(reason, Confidence.CERTAIN if is_certain else Confidence.LIKELY)
