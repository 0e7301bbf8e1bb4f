"""The specification of objectives, their transforms, and outcome constraints."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from botorch_mocu.numerics.normal import compute_log_interval_probability

TradeOffForm = Literal["hypervolume", "weightings"]

# Each further objective adds a dimension to the sampled hypervolume integral.
MAX_OBJECTIVES = 4
# `erf` and `erfc` are saturated beyond these arguments; clamping avoids subnormal numbers.
MAX_ERF_ARGUMENT = 8
MAX_ERFC_ARGUMENT = 9
# The moment formula for the variance of `|y - target|` can cancel to 0, so it has this floor.
MIN_DISTANCE_VARIANCE_RATIO = 0.25
# Keeps the inverse standard deviation finite in float32.
MIN_FLOAT32_VARIANCE = 1e-30


@dataclass(frozen=True)
class NegativeDistance:
    """The objective `g(y) = -|y - target|`. All methods are elementwise."""

    target: float

    def __call__(self, y: Tensor) -> Tensor:
        return -(y - self.target).abs()

    def compute_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Compute `E[g(y)]` for `y ~ N(mean, variance)`: minus the mean of a folded normal."""
        offset = mean - self.target
        width = (2 * variance).clamp_min(torch.finfo(mean.dtype).tiny).sqrt()
        u = (offset / width).clamp(-MAX_ERF_ARGUMENT, MAX_ERF_ARGUMENT)
        return -offset * u.erf() - width * (-u.square()).exp() / math.sqrt(math.pi)

    def compute_variance(self, transformed_mean: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Compute `Var[g(y)]` from `E[g(y)]` and the moments of `y`, for any distribution."""
        second_moment = (mean - self.target).square() + variance
        min_variance = MIN_DISTANCE_VARIANCE_RATIO * variance
        return (second_moment - transformed_mean.square()).maximum(min_variance)

    def rescale_input(self, origin: float, factor: float) -> tuple[Self, float]:
        """Return `h` and `c` such that `h((y - origin) * factor) = c * g(y)`."""
        return type(self)((self.target - origin) * factor), factor


@dataclass(frozen=True)
class IntervalIndicator:
    """The objective `g(y) = 1 if lower <= y <= upper else 0`. All methods are elementwise."""

    lower: float
    upper: float

    def __call__(self, y: Tensor) -> Tensor:
        return ((y >= self.lower) & (y <= self.upper)).to(y)

    def compute_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Compute `P(lower <= y <= upper)` for `y ~ N(mean, variance)`."""
        if mean.dtype == torch.float64:
            return compute_log_interval_probability(mean, variance, self.lower, self.upper).exp()
        inverse_width = (2 * variance).clamp_min(MIN_FLOAT32_VARIANCE).rsqrt()
        near = torch.maximum(mean - self.upper, self.lower - mean) * inverse_width
        far = torch.maximum(mean - self.lower, self.upper - mean) * inverse_width
        near_tail = near.clamp_max(MAX_ERFC_ARGUMENT).erfc()
        far_tail = far.clamp_max(MAX_ERFC_ARGUMENT).erfc()
        return (near_tail - far_tail) / 2

    def compute_variance(self, transformed_mean: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Compute the Bernoulli variance `p (1 - p)`, with `p = transformed_mean`."""
        return (transformed_mean * (1 - transformed_mean)).clamp_min(0)

    def rescale_input(self, origin: float, factor: float) -> tuple[Self, float]:
        """Return `h` and `c` such that `h((y - origin) * factor) = c * g(y)`."""
        return type(self)((self.lower - origin) * factor, (self.upper - origin) * factor), 1.0


ObjectiveTransform = NegativeDistance | IntervalIndicator


class ObjectiveSpec(NamedTuple):
    """The objectives and outcome constraints. The mappings are keyed by model output index.

    Attributes:
        weights: The signed weight of each objective. `weight * output` is maximized.
        constraint_bounds: The feasible interval of each constrained output.
        form: How objectives are traded off, or None for their weighted sum.
        ref_point: For a trade-off, the worst acceptable `weight * output` of each objective.
        infeasible_value: For a weighted sum, the value of an action that proves infeasible.
        objective_transforms: Functions that are applied to outputs before they are weighted.
        compute_log_success: Maps `n x d` designs to the `n` log probabilities that a run succeeds.
    """

    weights: Mapping[int, float]
    constraint_bounds: Mapping[int, tuple[float, float]] = {}
    form: TradeOffForm | None = None
    ref_point: Mapping[int, float] | None = None
    infeasible_value: float | None = None
    objective_transforms: Mapping[int, ObjectiveTransform] = {}
    compute_log_success: Callable[[Tensor], Tensor] | None = None
