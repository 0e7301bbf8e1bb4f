"""The hypervolume in two dimensions: the area under a Pareto front, relative to the origin."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class _Staircase(NamedTuple):
    """The combinatorial structure of a Pareto front. Each field is `... x A`."""

    order: Tensor  # The point indices by decreasing `x`. The other fields are in this order.
    is_pareto: Tensor
    previous: Tensor  # The 1-based index of the preceding Pareto point, or 0 for the `x` axis.


@torch.no_grad()
def _find_staircase(x: Tensor, y: Tensor) -> _Staircase:
    """Find the Pareto front of the points with `... x A` coordinates `x` and `y`."""
    x, order = x.sort(dim=-1, descending=True)
    heights = pad(y.gather(-1, order) * (x > 0), (1, 0))
    max_heights, max_indices = heights.cummax(-1)
    is_pareto = heights[..., 1:] > max_heights[..., :-1]
    previous = pad(order + 1, (1, 0)).gather(-1, max_indices[..., :-1])
    return _Staircase(order, is_pareto, previous * (max_heights[..., :-1] > 0))


def _compute_area(x: Tensor, y: Tensor, staircase: _Staircase) -> Tensor:
    """Compute the `...` areas under `staircase`, at the `... x A` coordinates `x` and `y`."""
    order, is_pareto, previous = (field.expand(*x.shape[:-1], -1) for field in staircase)
    step_heights = y.gather(-1, order) - pad(y, (1, 0)).gather(-1, previous)
    return (x.gather(-1, order) * step_heights * is_pareto).sum(-1)


def compute_area_gain(x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor) -> Tensor:
    """Compute the hypervolume of updated points, minus that of their previous Pareto front.

    The previous front keeps its points and their order, and is evaluated at the new coordinates.
    Its area is linear in each coordinate, so under independent zero-mean updates its expectation
    is the previous hypervolume. It is thus a control variate that reduces the sampling variance.

    Args:
        x: The `... x A` previous first coordinates.
        y: The `... x A` previous second coordinates.
        new_x: The `... x A'` updated first coordinates. Points beyond the first `A` are new.
        new_y: The `... x A'` updated second coordinates.

    Returns:
        The differences of area, of shape `...`.
    """
    new_area = _compute_area(new_x, new_y, _find_staircase(new_x, new_y))
    return new_area - _compute_area(new_x, new_y, _find_staircase(x, y))
