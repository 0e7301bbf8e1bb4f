"""Evaluate input constraints on the rows of a table, and collect the outcome constraints."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.columns import DesignColumns
from botorch_mocu.campaign.descriptions import describe_constraint
from botorch_mocu.campaign.domain import (
    Constraint,
    DiscreteRange,
    FeatureRange,
    LinearConstraint,
    MembershipConstraint,
    to_category_levels,
)
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.space.parameters import RangeParameter
from botorch_mocu.tables import ParsedTable
from botorch_mocu.tables.compositions import is_sum_within_bounds
from botorch_mocu.tables.errors import create_unknown_name_error
from botorch_mocu.tables.numbers import compute_printing_error

# A lab may log the instrument's reading (95.2) and not the setpoint (95). It counts as that
# setpoint if it is within both of these tolerances.
STEP_TOLERANCE = 0.2  # Of the gap between setpoints; a quarter step may be a deliberate value.
VALUE_TOLERANCE = 0.05  # Of the value; keeps 0.02 apart from 0.01 where the next setpoint is 0.1.
MAX_DIAGNOSED_CONSTRAINTS = 24  # Isolating a conflict takes one feasibility test for each.
TINY_COEFFICIENT = 1e-300  # Replaces a zero divisor, so that the limits keep their signs.


def check_category_levels(name: Hashable, values: Sequence[Any], levels: np.ndarray) -> None:
    """Raise an `InputError` for any of `values` that is not among a column's `n` `levels`."""
    if levels.dtype.kind == "f" or all(isinstance(value, bool) for value in values):
        return
    valid_levels = pd.unique(levels).tolist()
    for category_level in to_category_levels(values):
        if category_level not in valid_levels:
            raise create_unknown_name_error(
                f"level of {name!r} named", category_level, valid_levels
            )


def describe_conflict(
    constraints: Sequence[Constraint], is_empty: Callable[[Sequence[Constraint]], bool]
) -> str:
    """Name a minimal subset of the `constraints` that `is_empty`, which all together are."""
    conflict = list(constraints)
    if len(conflict) <= MAX_DIAGNOSED_CONSTRAINTS:
        for constraint in constraints:
            others = [other for other in conflict if other is not constraint]
            if is_empty(others):
                conflict = others
    if not conflict:
        return ""
    opening = "These rules conflict:" if len(conflict) > 1 else "This rule cannot be met:"
    return " ".join([opening, *map(describe_constraint, conflict)])


def list_input_constraints(
    settings: Settings, measured_columns: list[Hashable]
) -> list[Constraint]:
    """List the constraints that involve no measured column."""
    outcomes = set(measured_columns)
    return [c for c in settings.parsed_constraints if outcomes.isdisjoint(c.columns)]


def _is_in_numeric_range(x: np.ndarray, feature_range: FeatureRange) -> np.ndarray:
    """Test which of the `n` values `x` lie in a range. A reading near a setpoint counts as it."""
    if isinstance(feature_range, DiscreteRange):
        setpoints = np.sort(np.array(feature_range.values, float))
        gaps = np.diff(setpoints, prepend=-np.inf, append=np.inf)
        tolerances = np.minimum(
            STEP_TOLERANCE * np.minimum(gaps[:-1], gaps[1:]), VALUE_TOLERANCE * np.abs(setpoints)
        )
        nearest = np.searchsorted((setpoints[:-1] + setpoints[1:]) / 2, x)
        return np.abs(x - setpoints[nearest]) <= tolerances[nearest]
    low = feature_range.low
    high = feature_range.high
    is_weighable = is_sum_within_bounds(
        x[:, None], np.ones(1), feature_range.min_nonzero or -np.inf, np.inf
    ) | (x == 0)
    if feature_range.step is None:
        return is_weighable & is_sum_within_bounds(x[:, None], np.ones(1), low, high)
    grid = RangeParameter(low, high, feature_range.step)
    tolerance = min(STEP_TOLERANCE * feature_range.step, VALUE_TOLERANCE * max(-low, high))
    is_on_grid = np.abs(x - grid.round_values(x)) <= np.maximum(
        tolerance, compute_printing_error(x)
    )
    return is_weighable & is_on_grid


def compute_allowed_rows(table: ParsedTable, settings: Settings) -> np.ndarray:
    """Return the mask of the rows that lie within the ranges and satisfy the input constraints."""
    columns = DesignColumns.from_table(table, settings)
    is_in_ranges = np.ones(len(table.values), dtype=bool)
    for name, feature_range in settings.parsed_ranges.items():
        if isinstance(feature_range, DiscreteRange) and not table.is_numeric(name):
            is_in_range = table.values[name].isin(feature_range.category_levels).to_numpy()
        else:
            is_in_range = _is_in_numeric_range(columns[name], feature_range)
        is_in_ranges &= is_in_range | ~columns.is_active(name)
    for constraint in settings.simple_constraints:
        if isinstance(constraint, MembershipConstraint) and not settings.ranges:
            check_category_levels(constraint.column, constraint.values, columns[constraint.column])

    def find_allowed(constraints: Sequence[Constraint]) -> np.ndarray:
        return np.logical_and.reduce([is_in_ranges, *map(columns.satisfies, constraints)])

    constraints = list_input_constraints(settings, table.roles.measured)
    is_allowed = find_allowed(constraints)
    if not is_allowed.any():
        conflict = describe_conflict(constraints, lambda subset: not find_allowed(subset).any())
        raise InputError(f"No row meets the constraints. {conflict}".strip())
    return is_allowed


def collect_outcome_constraints(
    settings: Settings, output_columns: list[Hashable]
) -> dict[int, tuple[float, float]]:
    """Intersect the windows and the constraints of each measured column.

    Returns:
        The feasible interval in raw units, by index in `output_columns`. Unconstrained columns
        are omitted.
    """
    intervals = {
        output_columns.index(name): (low, high) for name, (low, high) in settings.windows.items()
    }
    for constraint in settings.parsed_constraints:
        if not isinstance(constraint, LinearConstraint):
            continue
        limits = constraint.limits
        for column, coefficient in constraint.coefficients.items():
            if column not in output_columns or column in settings.computed:
                continue
            j = output_columns.index(column)
            divisor = coefficient or TINY_COEFFICIENT
            low, high = sorted([limits.lower / divisor, limits.upper / divisor])
            previous_low, previous_high = intervals.get(j, (low, high))
            intervals[j] = max(low, previous_low), min(high, previous_high)
            if intervals[j][0] >= intervals[j][1] or limits.lower > limits.upper:
                raise InputError(f"The constraints leave no feasible value of {column!r}.")
    return intervals
