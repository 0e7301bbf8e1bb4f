"""The prior means and covariances of a batch of GPs, in raw units and float64."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import gpytorch
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from linear_operator import to_dense
from torch import Tensor
from torch.nn import Module

from botorch_mocu.models.gp.serialization import Serializable

#: Maps `... x d` inputs to `... x c` coordinates and `... x F` features.
Featurizer = Callable[[Tensor], tuple[Tensor, Tensor]]


class BatchPrior(ABC):
    """The priors of `M` GPs. Inputs are embedded once, and reused in many kernel evaluations."""

    @abstractmethod
    def embed(self, X: Tensor) -> Tensor:
        """Map `... x n x d` raw inputs to the `... x n x k` points that the other methods take."""

    @abstractmethod
    def compute_mean(self, points: Tensor) -> Tensor:
        """Compute the `M x n` means of `n x k` points."""

    @abstractmethod
    def compute_variance(self, points: Tensor) -> Tensor:
        """Compute the `M x n` variances of `n x k` points."""

    @abstractmethod
    def compute_covariance(self, row_points: Tensor, column_points: Tensor) -> Tensor:
        """Compute the covariances between two sets of points.

        Args:
            row_points: A `b x f x k` tensor. It is faster to pass the smaller set here.
            column_points: A `b x n x k` tensor.

        Returns:
            An `M x b x f x n` tensor.
        """

    @abstractmethod
    def select_members(self, indices: Tensor | slice) -> Self:
        """Return the priors of the members at `indices`."""


class Matern52(torch.autograd.Function):
    """The Matérn 5/2 correlation `(1 + r + r^2 / 3) exp(-r)`, computed in place from `r^2`.

    `r^2` is 5 times the squared scaled distance, and may have any shape.
    """

    @staticmethod
    def forward(context: Any, squared_distances: Tensor) -> Tensor:
        distances = squared_distances.clamp_min_(0).sqrt()
        exponential = distances.neg().exp_()
        decay = distances.add_(1).mul_(exponential)
        context.save_for_backward(decay)
        context.mark_dirty(squared_distances)
        return squared_distances.mul_(exponential).div_(3).add_(decay)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (decay,) = context.saved_tensors
        return (gradient * decay).div_(-6)


@dataclass(frozen=True, eq=False)
class StructuredPrior(Serializable, BatchPrior, pickle_name="structured_prior"):
    """GPs whose kernels are a stationary ARD term plus a term that is linear in shared features.

    Two matrix products then give the covariances of all members. An embedded point is
    `[x, x^2, 1, features]` for the coordinates `x`, so squared distances are inner products.

    Attributes:
        featurize: Maps raw inputs to `c` coordinates, which should be near 0, and `F` features.
        is_rbf: Whether the stationary term is an RBF kernel, rather than a Matérn 5/2 kernel.
        mean_constant: The `M` constant means.
        output_scale: The `M` variances of the stationary term.
        inverse_squared_lengthscales: An `M x c` tensor.
        feature_variances: The `M x F` variances of the features' coefficients.
        mean_slopes: The `M x s` slopes of the means along the first `s` coordinates, if any.
    """

    featurize: Featurizer
    is_rbf: bool
    mean_constant: Tensor
    output_scale: Tensor
    inverse_squared_lengthscales: Tensor
    feature_variances: Tensor
    mean_slopes: Tensor | None = None

    def embed(self, X: Tensor) -> Tensor:
        coordinates, features = self.featurize(X)
        ones = coordinates.new_ones(*coordinates.shape[:-1], 1)
        return torch.cat([coordinates, coordinates.square(), ones, features], dim=-1)

    @property
    def _feature_offset(self) -> int:
        """The index of the first feature in an embedded point."""
        return 2 * self.inverse_squared_lengthscales.shape[1] + 1

    def compute_mean(self, points: Tensor) -> Tensor:
        if self.mean_slopes is None:
            return self.mean_constant.unsqueeze(-1).expand(-1, len(points))
        coordinates = points[:, : self.mean_slopes.shape[1]]
        return torch.addmm(self.mean_constant[:, None], self.mean_slopes, coordinates.T)

    def compute_variance(self, points: Tensor) -> Tensor:
        features = points[:, self._feature_offset :]
        return torch.addmm(self.output_scale[:, None], self.feature_variances, features.square().T)

    def compute_covariance(self, row_points: Tensor, column_points: Tensor) -> Tensor:
        offset = self._feature_offset
        member_count = len(self.output_scale)
        batch_size, row_count, _ = row_points.shape
        coordinates = row_points[:, None, :, : offset // 2]
        weights = self.inverse_squared_lengthscales[:, None] * (-0.5 if self.is_rbf else 5)
        weights = weights.expand(batch_size, member_count, row_count, -1)
        weighted = weights * coordinates
        norms = (weighted * coordinates).sum(-1, keepdim=True)
        row_factors = torch.cat([-2 * weighted, weights, norms], dim=-1)
        squared_distances = torch.bmm(row_factors.flatten(1, 2), column_points[..., :offset].mT)
        correlation = squared_distances.exp_() if self.is_rbf else Matern52.apply(squared_distances)
        output_scale = self.output_scale.repeat_interleave(row_count).unsqueeze(-1)
        if correlation.requires_grad:
            covariance = correlation * output_scale
        else:
            covariance = correlation.mul_(output_scale)
        if self.feature_variances.shape[1]:
            row_features = self.feature_variances[:, None] * row_points[:, None, :, offset:]
            covariance.baddbmm_(row_features.flatten(1, 2), column_points[..., offset:].mT)
        return covariance.unflatten(1, (member_count, row_count)).transpose(0, 1)

    def select_members(self, indices: Tensor | slice) -> Self:
        return replace(
            self,
            mean_constant=self.mean_constant[indices],
            output_scale=self.output_scale[indices],
            inverse_squared_lengthscales=self.inverse_squared_lengthscales[indices],
            feature_variances=self.feature_variances[indices],
            mean_slopes=None if self.mean_slopes is None else self.mean_slopes[indices],
        )

    def scale_variance(self, factor: float) -> Self:
        """Return the priors with every covariance multiplied by `factor`."""
        return replace(
            self,
            output_scale=factor * self.output_scale,
            feature_variances=factor * self.feature_variances,
        )


@dataclass(frozen=True, eq=False)
class ModulePrior(BatchPrior):
    """The prior of one GP with arbitrary GPyTorch modules, which model standardized outcomes."""

    input_transform: Module
    mean_module: Mean
    kernel: Kernel
    outcome_mean: Tensor
    outcome_sd: Tensor

    def embed(self, X: Tensor) -> Tensor:
        return self.input_transform(X)

    def compute_mean(self, points: Tensor) -> Tensor:
        return (self.outcome_mean + self.outcome_sd * self.mean_module(points)).view(1, -1)

    def compute_variance(self, points: Tensor) -> Tensor:
        return (self.outcome_sd**2 * self.kernel(points, points, diag=True)).view(1, -1)

    def compute_covariance(self, row_points: Tensor, column_points: Tensor) -> Tensor:
        with gpytorch.settings.lazily_evaluate_kernels(False):
            covariance = to_dense(self.kernel(row_points, column_points))
        return (self.outcome_sd**2 * covariance).unsqueeze(0)

    def select_members(self, indices: Tensor | slice) -> Self:
        return self
