"""The interface of a batch of GP posteriors, reduced to the moments that a look-ahead needs."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor


class BatchMoments(ABC):
    """The posterior moments of `M` GPs at `n` points, in raw units and float64."""

    mean: Tensor  # M x n

    @property
    @abstractmethod
    def variance(self) -> Tensor:
        """The `M x n` variances, without noise."""

    @property
    @abstractmethod
    def noise(self) -> Tensor:
        """The `M x n` noise variances of new observations, which only single points have."""

    @abstractmethod
    def compute_covariance(self, other: Self, batch_size: int) -> Tensor:
        """Compute the covariances with other points, batch by batch.

        Args:
            other: The moments at `b n` points, where this object has `b f` points.
            batch_size: The number `b` of equal batches into which both sets are split.

        Returns:
            An `M x b x f x n` tensor.
        """


class GPBatch(ABC):
    """An immutable snapshot of `M` single-output Gaussian posteriors."""

    @property
    @abstractmethod
    def member_count(self) -> int:
        """The number `M` of posteriors."""

    @property
    @abstractmethod
    def entries_per_point(self) -> int:
        """The number of tensor entries that each member stores for a test point."""

    @abstractmethod
    def predict_moments(self, X: Tensor, weights: Tensor | None = None) -> BatchMoments:
        """Predict at `n x d` raw inputs, or the `n` means of `n x C x d` ones with `C` weights."""

    @abstractmethod
    def select_members(self, indices: Tensor | slice) -> Self:
        """Return the posteriors of the members at `indices`."""
