"""Covariances of weighted averages of a GP, accumulated without forming the full product."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The covariances of each member in one kernel call: more cost less overhead, but miss the cache.
MAX_CHUNK_ENTRIES = 2**16

#: Maps `b x f x k` and `b x n x k` points to `M x b x f x n` covariances.
Kernel = Callable[[Tensor, Tensor], Tensor]


class PointSets(NamedTuple):
    """`n` single points, or `n` weighted sets of `C` points.

    Attributes:
        points: An `... x n x k` tensor without `weights`, and otherwise `... x n x C x k`.
        weights: The `C` weights, which sum to 1.
    """

    points: Tensor
    weights: Tensor | None = None

    def split_into_batches(self, batch_size: int) -> PointSets:
        """Reshape the leading dimension `b n` to `b x n`."""
        return self._replace(points=self.points.unflatten(0, (batch_size, -1)))

    def average_values(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Average a map from `p x k` points to `M x p` values over each set, giving `M x n`."""
        if self.weights is None:
            return function(self.points)
        return (
            function(self.points.flatten(0, 1)).unflatten(1, (len(self.points), -1)) @ self.weights
        )


def compute_average_covariance(kernel: Kernel, rows: PointSets, columns: PointSets) -> Tensor:
    """Compute `sum_c sum_e p_c p_e kernel(row_c, column_e)` for all pairs of sets.

    Args:
        kernel: The covariance of single points.
        rows: `b x f` sets.
        columns: `b x n` sets.

    Returns:
        An `M x b x f x n` tensor.
    """
    if columns.weights is None:
        if rows.weights is None:
            return kernel(rows.points, columns.points)
        return _average_rows(kernel, rows, columns.points)
    n = columns.points.shape[1]
    entries_per_context = rows.points[..., 0].numel() * n
    total = columns.points.new_zeros(())
    for points, weights in _split_contexts(columns, entries_per_context):
        covariance = compute_average_covariance(kernel, rows, PointSets(points))
        total = total + covariance.unflatten(-1, (n, -1)) @ weights
    return total


def compute_average_variance(kernel: Kernel, sets: PointSets) -> Tensor:
    """Compute the `M x n` variances of the averages over `n` sets."""
    batches = sets.split_into_batches(len(sets.points))
    return compute_average_covariance(kernel, batches, batches)[..., 0, 0]


def _average_rows(kernel: Kernel, rows: PointSets, column_points: Tensor) -> Tensor:
    """Compute the `M x b x f x n` covariances of `b x f` sets with `b x n x k` single points."""
    f = rows.points.shape[1]
    total = column_points.new_zeros(())
    for points, weights in _split_contexts(rows, f * column_points[..., 0].numel()):
        covariance = kernel(points, column_points).unflatten(2, (f, -1))
        total = total + torch.einsum("mbfcn,c->mbfn", covariance, weights)
    return total


def _split_contexts(sets: PointSets, entries_per_context: int) -> list[tuple[Tensor, Tensor]]:
    """Split `b x n` sets into chunks of `c` contexts: `b x (n c) x k` points and `c` weights."""
    assert sets.weights is not None
    size = max(1, MAX_CHUNK_ENTRIES // max(1, entries_per_context))
    chunks = zip(sets.points.split(size, dim=2), sets.weights.split(size), strict=True)
    return [(points.flatten(1, 2), weights) for points, weights in chunks]
