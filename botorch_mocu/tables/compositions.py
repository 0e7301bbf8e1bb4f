"""Compositional data: columns whose sum is a fixed total."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from botorch_mocu.tables.numbers import compute_printing_error, compute_resolution

_SUM_RTOL = 0.0101  # Accepts 3 * 0.33 as a total of 1, but not 3 * 0.3.
_MIN_ROUNDED_SUM = 0.99  # 3 * 0.33 of a total of 1. Rescales `_SUM_RTOL` from a sum to its total.
_MIN_COLUMN_MAXIMUM = 1e-300  # Excludes columns of zeros, which would fit any composition.
_MIN_DISTINCT_ROWS = 4  # Fewer rows may add up to the total by chance.
_MILP_ROW_COUNT = 64  # Keeps the program small. Its solution is then checked on all rows.
_MILP_NODE_LIMIT = 200  # Bounds the time of branch and bound on a wide table.
_MILP_COLUMN_PENALTY = 1e-6  # Breaks ties in favor of fewer columns.
_MAX_VIOLATION_FRACTION = 0.25  # If more rows violate a sum, it selects points from a grid.
_FINE_RESOLUTION = 1e-3  # Relative to the total. Steps this fine are rounding, not a grid.


def find_composition_columns(values: pd.DataFrame) -> list[Hashable]:
    """Find columns that add up to 100 or to 1 in every row, counting NaN as 0.

    Args:
        values: The numeric columns, `n x d`.

    Returns:
        The names of the components, or an empty list.
    """
    for total in (100, 1):
        is_in_range = (values.min() >= 0) & values.max().between(_MIN_COLUMN_MAXIMUM, total)
        names = sorted(values.columns[is_in_range], key=lambda name: str(name).casefold())
        candidates = values[names]
        fractions = candidates.fillna(0).to_numpy() / total
        if candidates.empty or fractions.sum(1).min() < 1 - _SUM_RTOL:
            continue
        distinct_rows = pd.DataFrame(fractions).drop_duplicates().to_numpy()
        if len(distinct_rows) < _MIN_DISTINCT_ROWS:
            continue
        is_component = _select_components(distinct_rows)
        if is_component is None:
            continue
        if np.abs(fractions[:, is_component].sum(1) - 1).max() <= _SUM_RTOL:
            return candidates.columns[is_component].tolist()
    return []


def _select_components(fractions: np.ndarray) -> np.ndarray | None:
    """Select columns by a mixed-integer linear program on a sample of the rows.

    It minimizes `t <= _SUM_RTOL` over binary `z`, subject to `|fractions @ z - 1| <= t`.

    Args:
        fractions: Distinct rows, `n x d`.

    Returns:
        The mask `z` of shape `(d,)`, or None if no solution is obtained.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp  # Slow to import.

    d = fractions.shape[1]
    # Sorting by a generic projection makes the sample independent of the order of the rows.
    order = np.argsort(fractions @ np.sqrt(np.arange(2, 2 + d)))
    sample = fractions[[*order[:: 1 + len(order) // _MILP_ROW_COUNT], *fractions.argmax(0)]]
    slack_column = np.ones((len(sample), 1))
    solution = milp(
        [*[_MILP_COLUMN_PENALTY] * d, 1],
        integrality=[*[1] * d, 0],
        bounds=Bounds(0, [*[1] * d, _SUM_RTOL]),
        constraints=[
            LinearConstraint(np.hstack([sample, -slack_column]), ub=1),
            LinearConstraint(np.hstack([sample, slack_column]), lb=1),
        ],
        options={"node_limit": _MILP_NODE_LIMIT},
    )
    return None if solution.x is None else solution.x[:-1] > 0.5


def is_sum_within_bounds(
    values: np.ndarray, weights: np.ndarray, lower: float, upper: float
) -> np.ndarray:
    """Test `lower <= values @ weights <= upper`, allowing for the rounding of `values`.

    Args:
        values: The terms, `n x d`.
        weights: Their coefficients, of shape `(d,)`.
        lower: The lower bound.
        upper: The upper bound, which equals `lower` for an equality constraint.

    Returns:
        A mask of shape `(n,)`.
    """
    sums = values @ weights
    violations = np.maximum(lower - sums, sums - upper)
    tolerances = compute_printing_error(values) @ np.abs(weights)
    if lower == upper and len(weights) > 1 and (violations > tolerances).any():
        resolutions = compute_resolution(values).min(1)
        rounding_errors = np.minimum(
            resolutions / 2 * ((values != 0) @ np.abs(weights)),
            _SUM_RTOL * np.abs(values) @ np.abs(weights) / _MIN_ROUNDED_SUM,
        )
        # If the sum selects rows from a grid, small violations are other grid points.
        is_violated = violations > np.maximum(rounding_errors, tolerances)
        is_grid = is_violated.mean() > _MAX_VIOLATION_FRACTION
        is_fine = resolutions * len(weights) < _FINE_RESOLUTION * abs(upper)
        tolerances = np.maximum(tolerances, rounding_errors * (is_fine | (not is_grid)))
    return violations <= tolerances
