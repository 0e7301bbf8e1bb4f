"""Normal probabilities and expectations that stay accurate far into the tails."""

import math
from functools import reduce

import torch
from botorch.utils.probability.utils import log_prob_normal_in
from scipy.special import roots_legendre
from torch import Tensor

# Near the smallest float64, and its square root: floors that keep logs and quotients finite.
_MIN_POSITIVE = 1e-300
_MIN_SD = 1e-150
# Caps z-scores, so that log probabilities and their gradients stay finite.
_MAX_Z_SCORE = 1e5
# In standard deviations. Keeps the log probability finite if both bounds are clamped or equal.
_MIN_INTERVAL_WIDTH = 1e-6
# Below this z-score, cancellation leaves too few digits of `1 + z * mills_ratio`.
_MIN_EI_Z_SCORE = -1e4
# The square of a larger z-score would approach overflow.
_MAX_EI_Z_SCORE = 1e150
# A row's smallest squared z-score is reduced to this, so that its probability fits in float32.
_MAX_SQUARED_Z_SCORE = 18
# Beyond this argument, `erfc` approaches the slow denormal range of float32.
_MAX_ERFC_ARGUMENT = 9
# Keeps correlations off -1 and 1, where the gradient of `asin` is infinite.
_CORRELATION_MARGIN = 1e-9
# Gauss-Legendre nodes. The cost is linear in them; correlations near -1 or 1 need more.
_NUM_QUADRATURE_NODES = 10


def compute_log_interval_probability(
    mean: Tensor, variance: Tensor, lower: float, upper: float
) -> Tensor:
    """Compute `log P(lower <= x <= upper)` for a normal `x`.

    Args:
        mean: The means, of shape `...`.
        variance: The variances, of shape `...`.
        lower: The lower bound, which may be `-inf`.
        upper: The upper bound, which may be `inf`.

    Returns:
        The log probabilities, of shape `...`.
    """
    sd = variance.clamp_min(_MIN_POSITIVE).sqrt()

    def standardize_bound(bound: float) -> Tensor:
        return ((bound - mean) / sd).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    if lower == -math.inf:
        return torch.special.log_ndtr(standardize_bound(upper))
    if upper == math.inf:
        return torch.special.log_ndtr(-standardize_bound(lower))
    z_lower = standardize_bound(lower)
    z_upper = standardize_bound(upper).maximum(z_lower + _MIN_INTERVAL_WIDTH)
    return log_prob_normal_in(z_lower, z_upper)


def compute_log_ei(mean: Tensor, sd: Tensor) -> Tensor:
    """Compute the log expected improvement over zero, `log E[max(0, x)]`, for a normal `x`.

    Args:
        mean: The means, of shape `...`.
        sd: The standard deviations, of shape `...`.

    Returns:
        `log(sd (z Phi(z) + phi(z)))` with `z = mean / sd`, of shape `...`.
    """
    sd = sd.clamp_min(_MIN_SD)
    z = (mean / sd).clamp(_MIN_EI_Z_SCORE, _MAX_EI_Z_SCORE)
    tail_z = z.clamp_max(0)
    # Far below zero the two terms underflow and cancel, so `phi(z)` is factored out.
    factor = 1 + tail_z * torch.special.erfcx(-tail_z / math.sqrt(2)) * math.sqrt(math.pi / 2)
    log_factor = factor.clamp_min(_MIN_POSITIVE).log()
    tail_log_ei = log_factor - tail_z.square() / 2 - math.log(2 * math.pi) / 2
    direct_ei = z * torch.special.ndtr(z) + (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    return sd.log() + tail_log_ei.where(z < 0, direct_ei.log())


def approximate_interval_probabilities(
    means: list[Tensor], variances: list[Tensor], lower: float, upper: float
) -> list[Tensor]:
    """Approximate `2 P(lower <= x <= upper)` for blocks of normals, to rank them within a row.

    If all probabilities in a row would underflow, they are multiplied by about a common factor.

    Args:
        means: Blocks of `... x n_i` means. They may be overwritten.
        variances: Blocks of `... x n_i` variances. They are overwritten.
        lower: The lower bound, which may be `-inf`.
        upper: The upper bound, which may be `inf`.

    Returns:
        Blocks of `... x n_i` unnormalized probabilities.
    """
    inverse_sds = [variance.rsqrt_() for variance in variances]
    # The signed distance to the nearer bound, which is positive outside the interval.
    if math.isinf(lower):
        distances = [mean.sub_(upper) for mean in means]
    elif math.isinf(upper):
        distances = [mean.neg_().add_(lower) for mean in means]
    else:
        distances = [torch.maximum(mean - upper, lower - mean) for mean in means]
    z_scores = [
        distance.mul_(inverse_sd)
        for distance, inverse_sd in zip(distances, inverse_sds, strict=True)
    ]
    min_z = reduce(torch.minimum, [z.amin(-1, keepdim=True) for z in z_scores])
    squared_z_shift = (min_z.relu().square() - _MAX_SQUARED_Z_SCORE).relu()

    def compute_tail(z: Tensor) -> Tensor:
        if squared_z_shift.any():
            z = (z.square() - squared_z_shift).sqrt_().where(squared_z_shift > 0, z)
        return z.mul_(math.sqrt(0.5)).clamp_max_(_MAX_ERFC_ARGUMENT).erfc_()

    if math.isinf(upper - lower):
        return [compute_tail(z) for z in z_scores]
    far_z_scores = [
        z + (upper - lower) * inverse_sd
        for z, inverse_sd in zip(z_scores, inverse_sds, strict=True)
    ]
    return [
        compute_tail(near_z) - compute_tail(far_z)
        for near_z, far_z in zip(z_scores, far_z_scores, strict=True)
    ]


def compute_orthant_covariance(
    a: Tensor, b: Tensor, correlation: Tensor, num_nodes: int = _NUM_QUADRATURE_NODES
) -> Tensor:
    """Compute `P(x < a, y < b) - P(x < a) P(y < b)` for standard normals, by Drezner's integral.

    Args:
        a: The thresholds of `x`, broadcastable to `...`.
        b: The thresholds of `y`, broadcastable to `...`.
        correlation: The correlations of `x` and `y`, of shape `...`.
        num_nodes: The number of Gauss-Legendre nodes.

    Returns:
        The covariances of the two indicators, of shape `...`.
    """
    angle = correlation.clamp(-1 + _CORRELATION_MARGIN, 1 - _CORRELATION_MARGIN).asin()
    product = a * b
    mean_square = (a**2 + b**2) / 2
    nodes, weights = roots_legendre(num_nodes)
    total = torch.zeros_like(angle)
    for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
        sine = (angle * ((node + 1) / 2)).sin()
        total = total + weight * ((product * sine - mean_square) / (1 - sine.square())).exp()
    return total * angle / (4 * math.pi)
