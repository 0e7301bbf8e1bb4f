"""Space-filling selection of an initial batch, by minimizing an energy distance."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.numerics.sampling import shuffle_rows
from botorch_mocu.space.encoding import Axis

# Candidates are subsampled to this many, since the cost of each exchange is linear in them.
_MAX_CANDIDATES = 2048
# About this many points represent a target distribution. More reduce its sampling error.
_NUM_REFERENCE_POINTS = 256
# Bounds the run time of the exchange algorithm, which stops earlier if a sweep changes nothing.
_MAX_SWEEPS = 10
# The weight of the joint distribution against the marginals, which take precedence.
_JOINT_WEIGHT = 0.25
# Relative differences of a total below this are rounding error.
_TOTAL_TOLERANCE = 1e-9
# Scaled totals are rounded to this many decimals, so that equal totals compare as equal.
_TOTAL_DECIMALS = 9
# Scores this close are tied and the first is selected, so that rounding error does not decide.
_TIE_TOLERANCE = 1e-6


class WeightedTotal(NamedTuple):
    """A weighted sum of the raw values of some `columns` of the encoded inputs."""

    columns: list[int]
    axes: list[Axis]
    weights: list[float]

    def compute_values(self, X: Tensor) -> Tensor:
        """Compute the `n` totals of `n x d` inputs."""
        terms = zip(self.columns, self.axes, self.weights, strict=True)
        return torch.stack([weight * axis.unnormalize(X[:, j]) for j, axis, weight in terms]).sum(0)


def select_space_filling(
    candidates: Tensor, existing_X: Tensor, n: int, seed: int, totals: Sequence[WeightedTotal] = ()
) -> list[int]:
    """Select `n` candidates that, together with `existing_X`, cover the space evenly.

    An exchange algorithm minimizes the energy distance to the uniform distribution on each
    column's distinct values and, to decorrelate the columns, to the candidates' joint
    distribution. A maximin design would select only vertices, and so reveal no curvature.

    Args:
        candidates: The `N x d` encoded candidates.
        existing_X: The `k x d` encoded designs that are already measured or pending.
        n: The number of candidates to select.
        seed: The random seed.
        totals: Sums that constraints bound. Each is covered like an additional column. Its terms
            follow the candidates' distribution, since uniform terms would push it to its bound.

    Returns:
        `n` distinct indices into `candidates`.
    """
    if n == 0:
        return []
    order = shuffle_rows(torch.arange(len(candidates)), seed)[: max(_MAX_CANDIDATES, n)]
    points = candidates[order]
    # The L1 norm grows with `d` and the L2 norm with `sqrt(d)`, so this keeps their ratio.
    joint_weight = _JOINT_WEIGHT * candidates.shape[1] ** 0.5
    summed_columns = {column for total in totals for column in total.columns}
    for total in totals:
        values = total.compute_values(points)
        span = float(values.max() - values.min())
        if span > _TOTAL_TOLERANCE * values.abs().max():  # Other constraints may fix the total.
            scale_factor = len(total.columns) ** 0.5 / span
            points = _append_total(points, total, scale_factor)
            existing_X = _append_total(existing_X, total, scale_factor)

    def compute_distances(X: Tensor) -> Tensor:
        euclidean = torch.cdist(X, points, compute_mode="donot_use_mm_for_euclid_dist")
        return torch.cdist(X, points, p=1) + joint_weight * euclidean

    # The mean distance of each point to the target distribution.
    target_distances = joint_weight * torch.cdist(points, points[:_NUM_REFERENCE_POINTS]).mean(1)
    for index, column in enumerate(points.T):
        values = column.sort().values if index in summed_columns else column.unique()
        stride = 1 + len(values) // _NUM_REFERENCE_POINTS
        target_distances += (column[:, None] - values[::stride]).abs().mean(1)

    selected = list(range(n))
    selected_distances = compute_distances(points[selected])
    base_scores = compute_distances(existing_X).sum(0) - (len(existing_X) + n) * target_distances
    for _ in range(_MAX_SWEEPS):
        previous_selection = selected.copy()
        for i in range(n):
            scores = base_scores + selected_distances.sum(0) - selected_distances[i]
            scores[selected[:i] + selected[i + 1 :]] = -torch.inf
            selected[i] = int((scores >= scores.max() - _TIE_TOLERANCE).nonzero()[0])
            selected_distances[i] = compute_distances(points[selected[i], None])[0]
        if selected == previous_selection:
            break
    return order[selected].tolist()


def _append_total(X: Tensor, total: WeightedTotal, scale_factor: float) -> Tensor:
    """Append the scaled `total` to `n x d` inputs, giving `n x (d + 1)`."""
    values = (scale_factor * total.compute_values(X)).round(decimals=_TOTAL_DECIMALS)
    return torch.column_stack([X, values])
