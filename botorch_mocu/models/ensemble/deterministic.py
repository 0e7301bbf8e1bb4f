"""An output that is a known function of the inputs, as a GP without variance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.averaging import PointSets
from botorch_mocu.models.ensemble.gp_batch import BatchMoments, GPBatch


@dataclass(frozen=True, eq=False)
class DeterministicBatch(GPBatch):
    """A batch of one `function` from `n x d` raw inputs to `n` values."""

    function: Callable[[Tensor], Tensor]

    @property
    def member_count(self) -> int:
        return 1

    @property
    def entries_per_point(self) -> int:
        return 1

    def predict_moments(self, X: Tensor, weights: Tensor | None = None) -> BatchMoments:
        mean = PointSets(X, weights).average_values(lambda points: self.function(points)[None])
        return _DeterministicMoments(mean)

    def select_members(self, indices: Tensor | slice) -> Self:
        return self


class _DeterministicMoments(BatchMoments):
    def __init__(self, mean: Tensor) -> None:
        self.mean = mean

    @property
    def variance(self) -> Tensor:
        return torch.zeros_like(self.mean)

    @property
    def noise(self) -> Tensor:
        """Any positive value serves, since an outcome is uncorrelated with every action."""
        return torch.ones_like(self.mean)

    def compute_covariance(self, other: Self, batch_size: int) -> Tensor:
        row_count = self.mean.shape[1] // batch_size
        return self.mean.new_zeros(1, batch_size, row_count, other.mean.shape[1] // batch_size)
