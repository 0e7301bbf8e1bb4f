"""The kernels that `fit_bma` can fit, with their hyperpriors for standardized outcomes."""

import math
from typing import Literal, NamedTuple

from gpytorch.kernels import LinearKernel

from botorch_mocu.models.gp.feature_kernels import MainEffectsKernel, ResponseSurfaceKernel

KernelName = Literal[
    "rbf", "matern", "linear+matern", "additive+matern", "quadratic+rbf", "short-range"
]

MIN_VARIANCE = 1e-4  # BoTorch's lower bound on inferred noise, which keeps Cholesky stable.
MIN_LENGTHSCALE = 2.5e-2  # BoTorch's lower bound, in normalized inputs.


class LogNormalSpec(NamedTuple):
    """The log-normal prior and the lower bound of a positive hyperparameter."""

    log_mean: float
    log_sd: float
    lower_bound: float = MIN_VARIANCE

    @classmethod
    def from_mode(
        cls, log_mode: float, log_sd: float, lower_bound: float = MIN_VARIANCE
    ) -> LogNormalSpec:
        """Specify the prior by the log of its mode, which is `log_mean - log_sd^2`."""
        return cls(log_mode + log_sd**2, log_sd, lower_bound)


class TrendSpec(NamedTuple):
    """A kernel term that is linear in features of the inputs."""

    kernel_class: type[LinearKernel]
    variance: LogNormalSpec


class GPSpec(NamedTuple):
    """A Matérn 5/2 or RBF kernel, with an optional output scale and an optional trend."""

    lengthscale: LogNormalSpec
    noise: LogNormalSpec
    outputscale: LogNormalSpec | None = None
    trend: TrendSpec | None = None
    is_rbf: bool = False
    has_diffuse_priors: bool = False  # The MAP objective then has several local optima.


# BoTorch's default noise prior.
BOTORCH_NOISE = LogNormalSpec(-4.0, 1.0)
# BoTorch's prior expects almost no noise. This one's mode is 3% of the outcome variance.
LAB_NOISE = LogNormalSpec.from_mode(-3.5, 1.5)
# Tighter than BoTorch's sqrt(3), under which ten observations can switch off nearly all inputs.
LENGTHSCALE_LOG_SD = 0.85
# A uniform input has variance 1/12, so a linear trend then explains half the outcome variance.
LINEAR_TREND_VARIANCE = 6


def get_gp_spec(name: KernelName, input_count: int) -> GPSpec:
    """Look up the kernel structure and the hyperpriors for a kernel name.

    Args:
        name: The name of the kernel.
        input_count: The number of non-constant inputs. Lengthscales grow with its square root, as
            the diagonal of the unit cube does.
    """
    log_diagonal = math.log(input_count) / 2
    from_mode = LogNormalSpec.from_mode
    botorch_spec = GPSpec(
        lengthscale=LogNormalSpec(math.sqrt(2) + log_diagonal, math.sqrt(3), MIN_LENGTHSCALE),
        noise=BOTORCH_NOISE,
        has_diffuse_priors=True,
    )
    linear_variance = from_mode(log_mode=math.log(LINEAR_TREND_VARIANCE / input_count), log_sd=1.0)
    specs = {
        "rbf": botorch_spec._replace(is_rbf=True),
        "matern": botorch_spec,
        "linear+matern": botorch_spec._replace(
            outputscale=from_mode(log_mode=-0.5, log_sd=1.0),
            trend=TrendSpec(LinearKernel, linear_variance),
        ),
        # Main effects and interactions have similar variances.
        "additive+matern": GPSpec(
            lengthscale=from_mode(log_diagonal - 0.7, LENGTHSCALE_LOG_SD, MIN_LENGTHSCALE),
            noise=LAB_NOISE,
            outputscale=from_mode(log_mode=0.0, log_sd=1.0),
            trend=TrendSpec(MainEffectsKernel, from_mode(log_mode=-0.5, log_sd=1.0)),
        ),
        # The trend dominates, and the RBF term is a small, smooth correction.
        "quadratic+rbf": GPSpec(
            lengthscale=from_mode(log_diagonal - 0.2, LENGTHSCALE_LOG_SD, MIN_LENGTHSCALE),
            noise=from_mode(log_mode=-4.0, log_sd=1.5),
            outputscale=from_mode(log_mode=-2.0, log_sd=1.5),
            trend=TrendSpec(ResponseSurfaceKernel, from_mode(log_mode=-0.3, log_sd=1.0)),
            is_rbf=True,
        ),
        # A narrow prior keeps the lengthscales near a ninth of the diagonal.
        "short-range": GPSpec(
            lengthscale=from_mode(log_diagonal - 2.2, log_sd=0.3, lower_bound=MIN_LENGTHSCALE),
            noise=LAB_NOISE,
            outputscale=from_mode(log_mode=0.0, log_sd=0.5),
        ),
    }
    return specs[name]
