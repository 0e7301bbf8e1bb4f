"""Moments and quantiles of Gaussian mixtures, with the `M` components on the first dimension."""

import torch
from torch import Tensor

# Each step halves the bracket, which ends close to the resolution of float64.
_NUM_BISECTION_STEPS = 50


def compute_moments(weights: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the mixture's mean and variance, by the total variance formula.

    Args:
        weights: Normalized weights, broadcastable to `M x ...`.
        means: The `M x ...` component means.
        variances: The `M x ...` component variances.

    Returns:
        The mean and the variance, both of shape `...`.
    """
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + (means - mean).square())).sum(0)


@torch.no_grad()
def compute_quantile(
    weights: Tensor, means: Tensor, variances: Tensor, quantile_level: Tensor | float
) -> Tensor:
    """Compute the mixture's quantile, by bisection between the components' quantiles.

    Args:
        weights: Normalized weights, broadcastable to `M x ...`.
        means: The `M x ...` component means.
        variances: The `M x ...` component variances.
        quantile_level: Probabilities in `(0, 1)`, broadcastable to `...`.

    Returns:
        The quantiles, of shape `...`.
    """
    sd = variances.sqrt()
    z = torch.special.ndtri(torch.as_tensor(quantile_level).to(sd))
    lower, upper = (means + sd * z).aminmax(dim=0)
    for _ in range(_NUM_BISECTION_STEPS):
        middle = (lower + upper) / 2
        is_below = (weights * torch.special.ndtr((middle - means) / sd)).sum(0) < quantile_level
        lower = middle.where(is_below, lower)
        upper = upper.where(is_below, middle)
    return upper
