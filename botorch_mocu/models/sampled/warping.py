"""Output warping: the identity, a map that saturates at bounds, the logit, or the log."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn.functional import softplus

MIN_NONZERO_COUNT = 3  # Fewer values give an unreliable ratio.
MIN_NONZERO_FRACTION = 0.9  # Zero has no logarithm.
TRIM_DIVISOR = 10  # Trimming 10% per tail excludes outliers.
MIN_DYNAMIC_RANGE = 30.0  # Narrower data gain little from a log.
DOMAIN_MARGIN = 0.01  # Of the range. Outcomes may lie on a bound, so the domain extends beyond it.
MAX_SPAN_RATIO = 4  # To the range of the data. A distant bound must not set the transition width.
BOUNDED_WIDTH_DIVISOR = 20  # The "bounded" warping is linear except in about 5% of the span.
LOGIT_WIDTH_FACTOR = 10  # A transition this much wider than the domain approximates the logit.
LOG_WIDTH_DIVISORS = (1, 10)  # The log turns linear at the largest outcome, or a decade below it.
TAIL_DISTANCE = 1e-3  # Of the smallest inlier. Predictions for other designs seldom go so far.
MIN_TAIL_RATIO = 1e-300  # Keeps the inverse of the tail compression finite.


@dataclass(frozen=True)
class OutcomeWarping:
    """An increasing map that is linear, but logarithmic within about `width` of a domain endpoint.

    With a large `width` it is the log or the logit.

    Attributes:
        name: "linear", "bounded", "logit" or "log".
        domain: The open interval that is mapped onto the real line.
        width: The width of the transition from logarithmic to linear.
        bounds: The interval of possible outcomes, to which `back` clamps.
        factor: Multiplies the warped values, for a derivative of 1 at a typical outcome.
        tail: For a log with an outlier of the opposite sign, the domain endpoint that the outlier
            lies beyond, and a knot next to it. Beyond the knot, outcomes are compressed
            hyperbolically, so that none reaches the endpoint.
    """

    name: str = "linear"
    domain: tuple[float, float] = (-math.inf, math.inf)
    width: float = 1.0
    bounds: tuple[float, float] = (-math.inf, math.inf)
    factor: float = 1.0
    tail: tuple[float, float] | None = None

    def __call__(self, y: Tensor) -> Tensor:
        """Warp raw outcomes `y`, of any shape. Values outside the domain give infinities."""
        if self.name == "linear":
            return y
        y = self._compress_tail(y)[0]
        low, high = self.domain
        lower_distance = (y - low).clamp_min(0) / self.width
        upper_distance = (high - y).clamp_min(0) / self.width
        barrier = (-lower_distance.neg().expm1()).log() - (-upper_distance.neg().expm1()).log()
        return self.factor * (y + self.width * barrier)

    def back(self, z: Tensor) -> Tensor:
        """Convert warped values `z`, of any shape, to raw units within `bounds`."""
        y = z
        if self.name != "linear":
            low, high = self.domain
            width = self.width
            y = z / self.factor
            if math.isinf(low):
                y = high - width * softplus((high - y) / width)
            else:
                y = low + width * (softplus((y - low) / width) - softplus((y - high) / width))
        if self.tail is not None:
            endpoint, knot = self.tail
            ratio = ((y - endpoint) / (knot - endpoint)).clamp_min(MIN_TAIL_RATIO)
            y = y.where(ratio >= 1, knot + (knot - endpoint) * (1 - 1 / ratio))
        return y.clamp(*self.bounds)

    def compute_derivative(self, y: Tensor) -> Tensor:
        """Compute the derivative of the warping at raw outcomes `y`, of any shape."""
        y, tail_derivative = self._compress_tail(y)
        lower_term, upper_term = (
            1 / ((y - endpoint).abs() / self.width).expm1() for endpoint in self.domain
        )
        return tail_derivative * self.factor * (1 + lower_term + upper_term)

    def overlaps_interval(self, lower: float, upper: float) -> bool:
        """Test whether the domain contains part of the interval from `lower` to `upper`."""
        return self.domain[0] < upper and lower < self.domain[1]

    def normalize_at(self, y: Tensor) -> Self:
        """Return the multiple of this warping that has a derivative of 1 at the scalar `y`."""
        return replace(self, factor=self.factor / float(self.compute_derivative(y)))

    def _compress_tail(self, y: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the compressed outcomes and the derivative of the compression, shaped as `y`."""
        if self.tail is None:
            return y, 1.0
        endpoint, knot = self.tail
        ratio = 1 / (1 + ((knot - y) / (knot - endpoint)).relu())
        return y.where(ratio == 1, endpoint + (knot - endpoint) * ratio), ratio.square()


def has_wide_dynamic_range(y: Tensor) -> bool:
    """Test whether `y` qualifies for a log transform.

    Args:
        y: The `n` observations, in raw units.

    Returns:
        True if `y` is mostly nonzero, has one sign, and its trimmed max/min magnitude ratio exceeds
        `MIN_DYNAMIC_RANGE`.
    """
    magnitudes = y[y != 0].abs().sort().values
    required_count = max(MIN_NONZERO_COUNT, MIN_NONZERO_FRACTION * len(y))
    if len(magnitudes) < required_count or y.min() < 0 < y.max():
        return False
    trim_count = len(magnitudes) // TRIM_DIVISOR
    return bool(magnitudes[-1 - trim_count] > MIN_DYNAMIC_RANGE * magnitudes[trim_count])


def list_candidate_warpings(
    y: Tensor, is_inlier: Tensor, bounds: tuple[float, float]
) -> list[OutcomeWarping]:
    """List the warpings among which the evidence chooses, the simplest first.

    Args:
        y: The `n` outcomes, in raw units. Each warping is finite at all of them.
        is_inlier: The `n` mask of the outcomes that determine the warpings' parameters.
        bounds: The interval of possible outcomes.
    """
    inliers = y[is_inlier]
    if any(map(math.isfinite, bounds)):
        warpings = _list_bounded_warpings(inliers, bounds)
    else:
        warpings = [OutcomeWarping()]
    if has_wide_dynamic_range(inliers):
        warpings += _list_log_warpings(y, is_inlier, bounds)
    median = inliers.sort().values[[(len(inliers) - 1) // 2, len(inliers) // 2]].mean()
    return [warping.normalize_at(median) for warping in warpings]


def _list_bounded_warpings(inliers: Tensor, bounds: tuple[float, float]) -> list[OutcomeWarping]:
    """List the warpings of `n` inliers that saturate at the finite `bounds`."""
    low, high = bounds
    extremes = [*filter(math.isfinite, bounds), float(inliers.min()), float(inliers.max())]
    max_span = MAX_SPAN_RATIO * float(inliers.max() - inliers.min()) or math.inf
    span = min(max(extremes) - min(extremes), max_span) or 1.0
    domain = low - DOMAIN_MARGIN * span, high + DOMAIN_MARGIN * span
    warpings = [OutcomeWarping("bounded", domain, span / BOUNDED_WIDTH_DIVISOR, bounds)]
    if math.isfinite(high - low):
        warpings.append(OutcomeWarping("logit", domain, LOGIT_WIDTH_FACTOR * (high - low), bounds))
    return warpings


def _list_log_warpings(
    y: Tensor, is_inlier: Tensor, bounds: tuple[float, float]
) -> list[OutcomeWarping]:
    """List the log warpings of `n` outcomes whose inliers, given by an `n` mask, have one sign."""
    low, high = bounds
    inliers = y[is_inlier]
    min_magnitude = float(inliers[inliers != 0].abs().min())
    max_magnitude = float(inliers.abs().max())
    shift = min_magnitude if (inliers == 0).any() else 0.0
    sign = -1 if inliers.max() <= 0 else 1
    if sign > 0:
        domain = -shift, high + DOMAIN_MARGIN * max_magnitude
        bounds = max(low, 0), high
    else:
        domain = low - DOMAIN_MARGIN * max_magnitude, shift
        bounds = low, min(high, 0)
    tail = None
    if (sign * y[~is_inlier] <= 0).any():
        endpoint = -sign * shift
        tail = endpoint, endpoint + sign * TAIL_DISTANCE * min_magnitude
        bounds = min(bounds[0], float(y.min())), max(bounds[1], float(y.max()))
    # Beyond the data the warping is linear, or predictions would extrapolate by further decades.
    return [
        OutcomeWarping("log", domain, max_magnitude / divisor, bounds, tail=tail)
        for divisor in LOG_WIDTH_DIVISORS
    ]
