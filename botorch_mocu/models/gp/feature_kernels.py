"""Kernels that are linear in a few fixed features of inputs in `[-1/2, 1/2]`."""

import math
from abc import abstractmethod
from typing import Any

import torch
from gpytorch.kernels import LinearKernel
from linear_operator import LinearOperator
from torch import Tensor

from botorch_mocu.models.gp.serialization import Serializable

NUM_COSINES = 8  # For each input. More resolve narrower peaks, at the cost of more features.
CURVATURE_TO_SLOPE_RATIO = 0.25  # Of their prior sds, so that the trend is mainly linear.

# The summed variance of the cosines of a uniform input, whose amplitudes are 1 / frequency.
_COSINE_VARIANCE = sum(1 / frequency**2 for frequency in range(1, NUM_COSINES + 1)) / 2


class FeatureKernel(LinearKernel):
    """A linear kernel on features whose variances sum to about 1 for uniform inputs."""

    @staticmethod
    @abstractmethod
    def compute_features(X: Tensor) -> Tensor:
        """Map `... x d` inputs to `... x k` features."""

    def forward(self, x1: Tensor, x2: Tensor, **options: Any) -> Tensor | LinearOperator:
        return super().forward(self.compute_features(x1), self.compute_features(x2), **options)


class MainEffectsKernel(Serializable, FeatureKernel, pickle_name="main_effects_kernel"):
    """An additive kernel, so an observation informs all designs that share one input's value.

    Each input has a cosine series whose amplitudes decay as those of Brownian motion do, so that it
    can form a step or a narrow peak. The series is constant outside the input's range.
    """

    @staticmethod
    def compute_features(X: Tensor) -> Tensor:
        """Map `... x d` inputs to `... x (d NUM_COSINES)` features."""
        frequencies = torch.arange(1, NUM_COSINES + 1, dtype=X.dtype, device=X.device)
        angles = (X.clamp(-0.5, 0.5) + 0.5).unsqueeze(-1) * (math.pi * frequencies)
        normalizer = math.sqrt(_COSINE_VARIANCE * X.shape[-1])
        return (angles.cos() / (frequencies * normalizer)).flatten(-2)


class ResponseSurfaceKernel(Serializable, FeatureKernel, pickle_name="response_surface_kernel"):
    """A slope and a mild curvature for each input. Half the curvature's variance is shared."""

    @staticmethod
    def compute_features(X: Tensor) -> Tensor:
        """Map `... x d` inputs to `... x (2 d + 1)` features."""
        # Without the clamp, the quadratic term's variance would dominate far outside the range.
        centered_squares = X.clamp(-1, 1).square() - 1 / 12
        # A uniform input has variance 1/12, and its square has variance 1/180.
        quadratic = centered_squares * (CURVATURE_TO_SLOPE_RATIO * math.sqrt(180))
        features = [X * math.sqrt(12), quadratic, quadratic.sum(-1, keepdim=True)]
        return torch.cat(features, dim=-1) / math.sqrt(X.shape[-1])
