"""Physical bounds of the measured columns, such as 0 to 100 for a yield in percent."""

import math
import re
from collections.abc import Hashable
from itertools import takewhile

import pandas as pd

from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ParsedTable
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.errors import create_unknown_name_error
from botorch_mocu.tables.names import split_words

PERCENT_BOUNDS = 0.0, 100.0
BOUND_EXTENSION_FACTOR = 2  # Times the violation, so that a design can still beat that result.
TOLERATED_VIOLATION_COUNT = 1  # One result outside the bounds is never taken for wrong bounds.

_FRACTION_WORDS = {"yield", "conversion", "purity"}
_RELATIVE_WORDS = {"relative", "rel", "normalized", "normalised", "change", "delta", "log", "vs"}
_PREPOSITIONS = {"of", "at", "in", "on", "by", "to", "for", "after"}


def _is_percentage_of_whole(name: Hashable, cells: pd.Series) -> bool:
    """Test whether a column is in percent, and is a fraction by definition."""
    words = split_words(name)
    head = list(takewhile(lambda word: word not in _PREPOSITIONS, words))
    if not head or head[-1] not in _FRACTION_WORDS or _RELATIVE_WORDS & set(words):
        return False
    return bool(re.search(r"(?<!\d)%", str(name))) or Column(cells).unit == "%"


def compute_outcome_bounds(
    table: ParsedTable, settings: Settings
) -> dict[Hashable, tuple[float, float]]:
    """Return each measured column's `target_bounds`, or its default bounds.

    A bound that an observation violates is extended past that observation.
    """
    measured_columns = table.roles.measured
    for name in settings.target_bounds:
        if name not in measured_columns:
            raise create_unknown_name_error("measured column", name, measured_columns)
    bounds = {}
    for name in measured_columns:
        y = table.values[name].dropna().to_numpy()
        low, high = -math.inf, math.inf
        if name in settings.target_bounds:
            low, high = map(float, settings.target_bounds[name])
            if ((y < low) | (y > high)).sum() > max(TOLERATED_VIOLATION_COUNT, len(y) / 2):
                raise InputError(f"Most results of {name!r} lie outside its target_bounds.")
        elif _is_percentage_of_whole(name, table.raw_table.frame[name]):
            low, high = PERCENT_BOUNDS
        low -= BOUND_EXTENSION_FACTOR * (low - y).max(initial=0)
        high += BOUND_EXTENSION_FACTOR * (y - high).max(initial=0)
        bounds[name] = float(low), float(high)
    return bounds
