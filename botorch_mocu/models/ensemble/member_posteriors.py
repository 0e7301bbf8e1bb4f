"""The posteriors of all members of an ensemble at a set of inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.gp_batch import BatchMoments

# Relative to the largest variance: allows repeated points, and changes samples negligibly.
CHOLESKY_JITTER = 1e-7
# Avoids a division by zero if all variances vanish.
MIN_VARIANCE = 1e-300


def _concatenate_members(tensors: list[Tensor]) -> Tensor:
    """Concatenate along the first dimension, without copying a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


@dataclass(frozen=True, eq=False)
class MemberPosteriors:
    """The posteriors of `M` members at `b x n` inputs.

    Attributes:
        batch_moments: The moments of each `GPBatch` at the `b n` flattened inputs.
        batch_size: The number `b` of input batches.
    """

    batch_moments: tuple[BatchMoments, ...]
    batch_size: int

    def _combine_members(self, tensors: list[Tensor]) -> Tensor:
        """Combine one `members x (b n)` tensor for each `GPBatch` into `M x b x n`."""
        return _concatenate_members(tensors).unflatten(1, (self.batch_size, -1))

    @cached_property
    def mean(self) -> Tensor:
        """The `M x b x n` means."""
        return self._combine_members([moments.mean for moments in self.batch_moments])

    @cached_property
    def variance(self) -> Tensor:
        """The `M x b x n` variances, without noise."""
        return self._combine_members([moments.variance for moments in self.batch_moments])

    @property
    def noise(self) -> Tensor:
        """The `M x b x n` noise variances of new observations."""
        return self._combine_members([moments.noise for moments in self.batch_moments])

    def split_into_batches(self, batch_size: int) -> Self:
        """Regroup the same inputs into `batch_size` batches of equal length."""
        return replace(self, batch_size=batch_size)

    def compute_covariance(self, other: Self) -> Tensor:
        """Compute each member's covariances between these `b x f` inputs and others.

        Args:
            other: The posteriors at `b x n` inputs. A batch size of 1 on either side broadcasts.

        Returns:
            An `M x b x f x n` tensor.
        """
        shared_size = self.batch_size if self.batch_size == other.batch_size else 1
        pairs = zip(self.batch_moments, other.batch_moments, strict=True)
        covariance = _concatenate_members(
            [rows.compute_covariance(columns, shared_size) for rows, columns in pairs]
        )
        if self.batch_size > shared_size:
            return covariance[:, 0].unflatten(1, (self.batch_size, -1))
        if other.batch_size > shared_size:
            return covariance[:, 0].unflatten(2, (other.batch_size, -1)).transpose(1, 2)
        return covariance

    def compute_cholesky_factor(self) -> Tensor:
        """Compute the `n x n` Cholesky factor of the covariance, for `M = b = 1`."""
        covariance = self.compute_covariance(self)[0, 0]
        max_variance = covariance.diagonal().amax().clamp_min(MIN_VARIANCE)
        covariance = covariance / max_variance
        covariance.diagonal().add_(CHOLESKY_JITTER)
        factor, error_code = torch.linalg.cholesky_ex(covariance)
        if error_code:  # After noiseless observations, rounding error dominates the covariance.
            min_eigenvalue = torch.linalg.eigvalsh(covariance)[0]
            covariance.diagonal().add_(2 * min_eigenvalue.abs() + CHOLESKY_JITTER)
            factor = torch.linalg.cholesky(covariance)
        return factor * max_variance.sqrt()
