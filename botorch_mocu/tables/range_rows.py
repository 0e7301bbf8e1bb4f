"""Detection of rows that describe the features' ranges, such as start, stop and step."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_QUALIFIER = r"(?:[ _-]?(?:bounds?|limits?|values?|levels?|size|width))?"
_SUFFIX = r"\.?(?: ?[(\[].*[)\]])? ?[:=]?"
_LOWER = "min|minimum|low|lower|lowest|lo|lb|start|begin|from"
_UPPER = "max|maximum|high|higher|upper|highest|hi|ub|stop|end|to"
_STEP = "steps?|increments?|interval|resolution|delta|spacing"
_MIDDLE = "mid|middle|medium|cent(?:er|re)|default|nominal|baseline"
_LABEL = re.compile(
    rf"(?:range[ _-]?)?(?:(?P<lower>{_LOWER})|(?P<upper>{_UPPER})|{_STEP}|{_MIDDLE})"
    + _QUALIFIER
    + _SUFFIX,
    re.I,
)
# Unlike low and high, these are implausible as category levels.
_EXPLICIT_LABEL = re.compile(rf"{_STEP}|bound|limit|range|^(?:from|to|stop|lb|ub)\b", re.I)


class RangeRows(NamedTuple):
    """Adjacent rows that may describe ranges.

    Attributes:
        indices: Their row indices.
        is_certain: False if they may also be designs, so that the user has to decide.
    """

    indices: np.ndarray
    is_certain: bool


def find_range_rows(
    labels: np.ndarray, values: np.ndarray, has_result: np.ndarray, is_leading: bool
) -> Iterator[RangeRows]:
    """Find the rows that one column labels as bounds or steps.

    Args:
        labels: The column's text, of shape `(n,)`; empty for missing cells and declared
            category levels.
        values: The numbers in the other non-target columns, or NaN, of shape `(n, d)`.
        has_result: Which rows have a target value or a status keyword, of shape `(n,)`.
        is_leading: Whether the column is the first one or the index.

    Yields:
        Each block of such rows.
    """
    matches = {label: match for label in set(labels) if (match := _LABEL.fullmatch(label))}
    has_numbers = ~np.isnan(values).all(1)
    is_labelled = np.array([label in matches for label in labels]) & has_numbers
    indices = np.flatnonzero(is_labelled)
    is_design = has_numbers & ~is_labelled
    # A column of blanks, numbers or serial identifiers has no category levels.
    has_category_levels = any(label and not re.search(r"\d", label) for label in labels[is_design])
    blocks = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    if len(set(labels[indices])) < len(indices) or not len(indices):
        return  # Category levels repeat, and the labels of ranges do not.
    for block in blocks:
        lower_rows = [index for index in block if matches[labels[index]]["lower"]]
        upper_rows = [index for index in block if matches[labels[index]]["upper"]]
        lower = values[lower_rows[0]] if lower_rows else np.nan
        upper = values[upper_rows[0]] if upper_rows else np.nan
        has_both_bounds = bool(lower_rows and upper_rows)
        is_measured = has_result[block].any()
        is_label_column = is_design.any() and not has_category_levels
        if not has_both_bounds and (is_measured or not (is_leading and is_label_column)):
            continue
        if any(_EXPLICIT_LABEL.search(label) for label in labels[block]):
            yield RangeRows(block, not is_measured)
            continue
        if np.any(lower > upper) or not (lower_rows or upper_rows) or not is_design.any():
            continue
        is_enclosing = not np.any((values[is_design] < lower) | (values[is_design] > upper))
        # Two of these three indicators are needed: each one alone also occurs among designs.
        indicator_count = is_label_column + (not is_measured) + is_enclosing
        if indicator_count == 3:
            yield RangeRows(block, has_both_bounds)
        elif indicator_count == 2 and has_both_bounds and len(blocks) == 1:
            yield RangeRows(block, False)
