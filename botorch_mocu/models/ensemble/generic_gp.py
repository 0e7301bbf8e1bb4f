"""The fallback for a Gaussian model of any class, which uses only its `posterior` method."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from botorch.models.model import Model
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.ensemble.averaging import (
    PointSets,
    compute_average_covariance,
    compute_average_variance,
)
from botorch_mocu.models.ensemble.gp_batch import BatchMoments, GPBatch
from botorch_mocu.models.gp.inspection import has_fixed_noise
from botorch_mocu.models.gp.noise import predict_fixed_noise

# Inputs are split into chunks of this size, since a joint posterior needs quadratic memory.
MAX_JOINT_POINTS = 512
# The model's cost is unknown, so block sizes assume that of an exact GP with this many rows.
ASSUMED_ENTRIES_PER_POINT = 64


@dataclass(frozen=True, eq=False)
class GenericGP(GPBatch):
    """A batch of one arbitrary single-output Gaussian model."""

    gp: Model

    @property
    def member_count(self) -> int:
        return 1

    @property
    def entries_per_point(self) -> int:
        return ASSUMED_ENTRIES_PER_POINT

    def predict_moments(self, X: Tensor, weights: Tensor | None = None) -> BatchMoments:
        return _GenericMoments(self.gp, PointSets(X, weights))

    def select_members(self, indices: Tensor | slice) -> Self:
        return self


def _concatenate_variances(distributions: list[MultivariateNormal]) -> Tensor:
    """Concatenate the marginal variances of all chunks to `1 x n`."""
    # GPyTorch floors `variance` at 1e-10, whatever the units.
    diagonals = [normal.lazy_covariance_matrix.diagonal() for normal in distributions]
    return torch.cat(diagonals).unsqueeze(0)


class _GenericMoments(BatchMoments):
    def __init__(self, gp: Model, inputs: PointSets) -> None:
        """Predict the means at `n` sets of raw inputs. The other moments are lazy."""
        self._gp = gp
        self._inputs = inputs
        self._X = inputs.points.flatten(0, -2)
        self._distributions = list(map(self._predict_joint, self._X.split(MAX_JOINT_POINTS)))
        means = torch.cat([normal.mean for normal in self._distributions]).unsqueeze(0)
        self.mean = inputs.average_values(lambda _: means)

    def _predict_joint(self, X: Tensor, observation_noise: bool = False) -> MultivariateNormal:
        """Predict the joint distribution at `... x n x d` inputs."""
        distribution = self._gp.posterior(X, observation_noise=observation_noise).distribution
        if distribution.mean.shape != X.shape[:-1]:
            raise UnsupportedInputError(
                "The model must give one value for each point. Give a MultiTaskGP its task as a "
                "column of X."
            )
        return distribution

    @cached_property
    def variance(self) -> Tensor:  # type: ignore[override]
        if self._inputs.weights is None:
            return _concatenate_variances(self._distributions).clamp_min(0)
        return compute_average_variance(self._compute_kernel, self._inputs).clamp_min(0)

    @cached_property
    def noise(self) -> Tensor:  # type: ignore[override]
        if has_fixed_noise(self._gp):
            return predict_fixed_noise(self._gp, self._X).T
        noisy_distributions = [
            self._predict_joint(chunk, observation_noise=True)
            for chunk in self._X.split(MAX_JOINT_POINTS)
        ]
        return _concatenate_variances(noisy_distributions) - self.variance

    def _compute_cross_covariance(self, row_X: Tensor, column_X: Tensor) -> Tensor:
        """Compute the `b x f x n` covariances of `b x f x d` inputs with `b x n x d` inputs."""
        joint = self._predict_joint(torch.cat([row_X, column_X], dim=1))
        row_count = row_X.shape[1]
        return joint.covariance_matrix[:, :row_count, row_count:]

    def compute_covariance(self, other: Self, batch_size: int) -> Tensor:
        rows = self._inputs.split_into_batches(batch_size)
        columns = other._inputs.split_into_batches(batch_size)
        return compute_average_covariance(self._compute_kernel, rows, columns)

    def _compute_kernel(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Compute `_compute_cross_covariance` in chunks, as a `1 x b x f x n` tensor."""
        row_chunks = rows.split(MAX_JOINT_POINTS, 1)
        column_chunks = columns.split(MAX_JOINT_POINTS, 1)
        block_rows = []
        for row_X in row_chunks:
            blocks = [self._compute_cross_covariance(row_X, column_X) for column_X in column_chunks]
            block_rows.append(torch.cat(blocks, dim=-1))
        return torch.cat(block_rows, dim=1).unsqueeze(0)
