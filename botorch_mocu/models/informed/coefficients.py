"""The coefficients of a formula, as a transform of standard normal variables."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn import Module

from botorch_mocu.exceptions import InputError
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.numerics.sampling import fork_seeded_rng

Z_95 = 1.959964  # A range is the central 95% of a normal, which maximizes the entropy.
MIN_LOG_NORMAL_RATIO = 100.0  # A positive range that spans two decades has a log-normal prior.
MAX_KNOT_Z = 4.0  # Quantiles are tabulated up to this many sds, and extrapolated linearly beyond.
NUM_KNOTS = 65  # One for each eighth of an sd.
NUM_QUANTILE_SAMPLES = 2**17  # For a prior without `icdf`. A few must fall beyond the last knot.
MIN_POSITIVE_QUANTILE = 1e-300  # Keeps the log finite for a quantile that underflows.

# The values of `CoefficientTransform.forms`, which saved models hold.
FORM_NORMAL = 0
FORM_QUANTILES = 1
FORM_LOG_QUANTILES = 2

#: For a coefficient, a `(low, high)` range or a distribution. A tuple of names has a joint prior.
CoefficientPriors = Mapping[str | tuple[str, ...], Any]


class CoefficientTransform(Serializable, Module, pickle_name="coefficient_transform"):
    """The map from `k` standard normal variables `z` to coefficients with given priors.

    The coefficients are `center + factor @ z`, except those for which `tabulate_quantiles` stores
    an inverse CDF. The buffer names are `state_dict` keys.

    Attributes:
        names: The `k` names of the coefficients.
        center: The `k` prior means.
        factor: The `k x k` Cholesky factor of the prior covariance.
        forms: One `FORM_*` code for each coefficient.
        knots: The `k x NUM_KNOTS` quantiles, or their logs, at equally spaced `z`.
    """

    center: Tensor
    factor: Tensor
    forms: Tensor
    knots: Tensor

    def __init__(self, priors: CoefficientPriors) -> None:
        super().__init__()
        self.names: list[str] = []
        empty = torch.zeros(0, dtype=torch.float64, device="cpu")
        means = [empty]
        factors = [empty.view(0, 0)]
        for key, prior in priors.items():
            names = [key] if isinstance(key, str) else list(key)
            mean, factor = _compute_mean_and_cholesky(key, prior, len(names))
            self.names += names
            means.append(mean)
            factors.append(factor)
        self.register_buffer("center", torch.cat(means))
        self.register_buffer("factor", torch.block_diag(*factors))
        self.register_buffer("forms", torch.full((len(self.names),), FORM_NORMAL, device="cpu"))
        self.register_buffer("knots", empty.new_zeros(len(self.names), NUM_KNOTS))

    def tabulate_quantiles(self, priors: CoefficientPriors, linear_indices: list[int]) -> None:
        """Replace the normal approximation of each non-normal prior by its quantiles.

        Args:
            priors: The priors that were passed to the constructor.
            linear_indices: The coefficients in which the formula is linear.
        """
        for i, name in enumerate(self.names):
            if name not in priors:  # It has a joint prior.
                continue
            quantiles = _compute_quantiles(priors[name], i in linear_indices)
            if quantiles is None:
                continue
            if quantiles[0] >= 0 and quantiles[NUM_KNOTS // 4] > 0:
                self.forms[i] = FORM_LOG_QUANTILES
                self.knots[i] = quantiles.clamp_min(MIN_POSITIVE_QUANTILE).log()
            else:
                self.forms[i] = FORM_QUANTILES
                self.knots[i] = quantiles

    @property
    def is_normal(self) -> Tensor:
        """The `k` mask of the coefficients with a normal prior."""
        return self.forms == FORM_NORMAL

    @property
    def log_sds(self) -> Tensor:
        """The `k` approximate sds of the logs of positive coefficients, and 0 for the others."""
        central_range = self.knots[:, 3 * NUM_KNOTS // 4] - self.knots[:, NUM_KNOTS // 4]
        return central_range / MAX_KNOT_Z * (self.forms == FORM_LOG_QUANTILES)

    def forward(self, z: Tensor) -> Tensor:
        """Map `... x k` standard normal variables to `... x k` coefficients."""
        normal_values = self.center + z @ self.factor.T
        if self.is_normal.all():
            return normal_values
        position = (z / MAX_KNOT_Z + 1) * (NUM_KNOTS // 2)
        left_position = position.nan_to_num().floor().clamp(0, NUM_KNOTS - 2)
        row_offsets = NUM_KNOTS * torch.arange(len(self.names), device=z.device)
        left_index = left_position.long() + row_offsets
        right_knots = self.knots.take(left_index + 1)
        interpolated = self.knots.take(left_index).lerp(right_knots, position - left_position)
        quantiles = interpolated.where(self.forms == FORM_QUANTILES, interpolated.exp())
        return normal_values.where(self.is_normal, quantiles)


def _compute_mean_and_cholesky(
    key: str | tuple[str, ...], prior: Any, count: int
) -> tuple[Tensor, Tensor]:
    """Return the `count` means of `prior` and the `count x count` factor of its covariance."""
    if isinstance(prior, tuple | list):
        if len(prior) != 2 or not all(isinstance(endpoint, Real) for endpoint in prior):
            raise InputError(f"The range of {key!r} must be two numbers, got {prior!r}.")
        low, high = torch.tensor(prior, dtype=torch.float64, device="cpu")
        mean = (low + high) / 2
        covariance = ((high - low).relu() / 2 / Z_95) ** 2
    elif not hasattr(prior, "log_prob"):
        raise InputError(f"{key!r} needs a range (low, high) or a prior, got {prior!r}.")
    else:
        mean = prior.mean
        covariance = prior.covariance_matrix if count > 1 else prior.variance
    if mean.numel() != count:
        raise InputError(f"The prior of {key!r} must have {count} parameters, got {mean.numel()}.")
    factor, error_code = torch.linalg.cholesky_ex(covariance.double().cpu().reshape(count, -1))
    if error_code or not factor.isfinite().all():
        raise InputError(
            f"{key!r} needs a range with low < high, or a finite variance, got {prior!r}."
        )
    return mean.double().cpu().flatten(), factor


def _compute_quantiles(prior: Any, is_linear: bool) -> Tensor | None:
    """Compute the `NUM_KNOTS` quantiles of a univariate prior, or return None if it is normal."""
    z = torch.linspace(-MAX_KNOT_Z, MAX_KNOT_Z, NUM_KNOTS, dtype=torch.float64, device="cpu")
    probabilities = torch.special.ndtr(z)
    if isinstance(prior, tuple | list):
        low, high = prior
        if 0 < MIN_LOG_NORMAL_RATIO * low <= high:
            return math.sqrt(low * high) * (high / low) ** (z / 2 / Z_95)
        if is_linear or low < 0:
            return None
        # A negative rate or half-saturation constant gives a pole, so the normal is truncated at 0.
        mean = (low + high) / 2
        sd = (high - low) / 2 / Z_95
        tail_probabilities = (1 - probabilities) * math.erfc(-mean / sd / 2**0.5) / 2
        return mean - sd * torch.special.ndtri(tail_probabilities)
    distribution = getattr(prior, "distribution", prior)
    if isinstance(distribution, Normal) or distribution.event_shape:
        return None
    device = distribution.mean.device
    try:
        return distribution.icdf(probabilities.to(device)).double().cpu().flatten()
    except NotImplementedError:
        with fork_seeded_rng(0, device):
            samples = distribution.sample((NUM_QUANTILE_SAMPLES,))
        return samples.double().cpu().flatten().quantile(probabilities)
