"""Exact GP posteriors that share their training inputs, computed with dense linear algebra."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.averaging import (
    PointSets,
    compute_average_covariance,
    compute_average_variance,
)
from botorch_mocu.models.ensemble.gp_batch import BatchMoments, GPBatch
from botorch_mocu.models.ensemble.priors import BatchPrior
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.numerics.linalg import compute_inverse_cholesky


@dataclass(frozen=True, eq=False)
class ExactGPBatch(Serializable, GPBatch, pickle_name="exact_gp_batch"):
    """`M` priors conditioned on observations at the same `N` inputs.

    Attributes:
        prior: The priors.
        train_points: The `N x k` embedded training inputs.
        train_y: The `M x N` outcomes.
        inverse_cholesky: The `M x N x N` inverse Cholesky factors of the outcomes' covariance `K`.
        coefficients: The `M x 1 x N` values of `K^-1 (y - prior mean)`.
        new_noise: The `M` noise variances of a new observation.
    """

    prior: BatchPrior
    train_points: Tensor
    train_y: Tensor
    inverse_cholesky: Tensor
    coefficients: Tensor
    new_noise: Tensor

    @classmethod
    def from_observations(
        cls,
        prior: BatchPrior,
        train_points: Tensor,
        train_y: Tensor,
        train_noise: Tensor,
        new_noise: Tensor,
    ) -> Self:
        """Condition `prior` on observations.

        Args:
            prior: The `M` priors.
            train_points: The `N x k` embedded inputs.
            train_y: The outcomes, broadcastable to `M x N`.
            train_noise: Their noise variances, broadcastable to `M x N`.
            new_noise: The `M` noise variances of a new observation.
        """
        covariance = prior.compute_covariance(train_points[None], train_points[None])[:, 0]
        covariance.diagonal(dim1=1, dim2=2).add_(train_noise)
        inverse_cholesky = compute_inverse_cholesky(covariance)
        residuals = train_y - prior.compute_mean(train_points)
        coefficients = residuals.unsqueeze(1) @ inverse_cholesky.mT @ inverse_cholesky
        train_y = train_y.expand_as(residuals)
        return cls(prior, train_points, train_y, inverse_cholesky, coefficients, new_noise)

    @property
    def member_count(self) -> int:
        return len(self.inverse_cholesky)

    @property
    def entries_per_point(self) -> int:
        return len(self.train_points)

    def predict_moments(self, X: Tensor, weights: Tensor | None = None) -> BatchMoments:
        points = self.prior.embed(X.flatten(0, -2)).unflatten(0, X.shape[:-1])
        return _ExactMoments(self, PointSets(points, weights))

    def select_members(self, indices: Tensor | slice) -> Self:
        return replace(
            self,
            prior=self.prior.select_members(indices),
            train_y=self.train_y[indices],
            inverse_cholesky=self.inverse_cholesky[indices],
            coefficients=self.coefficients[indices],
            new_noise=self.new_noise[indices],
        )

    @property
    def squared_mahalanobis(self) -> Tensor:
        """The `M` squared Mahalanobis distances of the outcomes from the prior mean."""
        residuals = self.train_y - self.prior.compute_mean(self.train_points)
        return (residuals * self.coefficients[:, 0]).sum(-1)

    def compute_unnormalized_log_likelihood(self) -> Tensor:
        """Compute the `M` log marginal likelihoods, without the constant `-N log(2 pi) / 2`."""
        log_determinant = self.inverse_cholesky.diagonal(dim1=1, dim2=2).log().sum(1)
        return log_determinant - self.squared_mahalanobis / 2

    def compute_loo_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Compute leave-one-out predictions in closed form.

        Returns:
            The `M x N` outcomes, and their `M x N` predictive means and variances, with noise.
        """
        variances = 1 / self.inverse_cholesky.square().sum(1)
        return self.train_y, self.train_y - variances * self.coefficients[:, 0], variances


class _ExactMoments(BatchMoments):
    def __init__(self, gps: ExactGPBatch, points: PointSets) -> None:
        """Predict the means at `n` sets of embedded points. The other moments are lazy."""
        self._gps = gps
        self._points = points
        covariance = compute_average_covariance(
            gps.prior.compute_covariance,
            PointSets(gps.train_points[None]),
            points.split_into_batches(1),
        )
        self._train_covariance = covariance[:, 0]  # M x N x n
        prior_mean = points.average_values(gps.prior.compute_mean)
        self.mean = prior_mean + (gps.coefficients @ self._train_covariance)[:, 0]

    @cached_property
    def _whitened_covariance(self) -> Tensor:
        """The `M x N x n` values of `L^-1 k(train, x)`."""
        return self._gps.inverse_cholesky @ self._train_covariance

    @cached_property
    def _kriging_weights(self) -> Tensor:
        """The `M x n x N` values of `k(x, train) K^-1`."""
        return self._whitened_covariance.mT @ self._gps.inverse_cholesky

    @cached_property
    def variance(self) -> Tensor:  # type: ignore[override]
        prior = self._gps.prior
        if self._points.weights is None:
            prior_variance = prior.compute_variance(self._points.points)
        else:
            prior_variance = compute_average_variance(prior.compute_covariance, self._points)
        return (prior_variance - self._whitened_covariance.square().sum(1)).clamp_min(0)

    @property
    def noise(self) -> Tensor:
        return self._gps.new_noise.unsqueeze(-1).expand_as(self.mean)

    def compute_covariance(self, other: Self, batch_size: int) -> Tensor:
        batch_shape = (batch_size, -1)
        prior_covariance = compute_average_covariance(
            self._gps.prior.compute_covariance,
            self._points.split_into_batches(batch_size),
            other._points.split_into_batches(batch_size),
        )
        if batch_size == 1:
            baddbmm = torch.baddbmm if prior_covariance.requires_grad else Tensor.baddbmm_
            covariance = baddbmm(
                prior_covariance[:, 0], self._kriging_weights, other._train_covariance, alpha=-1
            )
            return covariance.unsqueeze(1)
        train_covariance = other._train_covariance.unflatten(2, batch_shape).transpose(1, 2)
        return prior_covariance - self._kriging_weights.unflatten(1, batch_shape) @ train_covariance
