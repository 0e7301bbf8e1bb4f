"""Censored measurements, such as `<0.01`, by expectation propagation."""

import math

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.sampled.observations import Observations

DAMPING = 0.7  # Undamped parallel updates oscillate when limits are neighbors.
MAX_MARGIN = 3.0  # In sds. A limit that is more surely met carries no information.
MIN_VARIANCE_REDUCTION = 1e-3  # Bounds the noise of such a limit's pseudo-observation.
MIN_CAVITY_FRACTION = 1e-6  # Of the leave-one-out variance, from which cancellation could leave 0.


def update_censored(
    ensemble: Ensemble, current: Observations, uncensored: Observations, censoring: Tensor
) -> Observations:
    """Replace each censoring limit by the Gaussian pseudo-observation that matches its moments.

    Args:
        ensemble: The model, conditioned on `current`.
        current: The `n` observations after the previous sweep.
        uncensored: The same observations, with each limit as the outcome.
        censoring: `n` signs: 1 or -1 where the value lies above or below the limit, otherwise 0.

    Returns:
        The observations after one more damped sweep.
    """
    is_censored = censoring != 0
    _, cavity_mean, loo_sd = ensemble.predict_loo()
    site_noise = current.train_Yvar - uncensored.train_Yvar
    cavity_variance = (loo_sd.square() - site_noise).maximum(MIN_CAVITY_FRACTION * loo_sd.square())
    cavity_sd = cavity_variance.sqrt()
    margin = (censoring * (cavity_mean - uncensored.y) / cavity_sd).clamp_max(MAX_MARGIN)
    hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-margin / math.sqrt(2))
    reduction = (hazard * (hazard + margin)).clamp(MIN_VARIANCE_REDUCTION, 1)
    site_mean = current.y.lerp(cavity_mean + censoring * cavity_sd * hazard / reduction, DAMPING)
    site_noise = site_noise.lerp(cavity_variance * (1 / reduction - 1), DAMPING) * is_censored
    return uncensored._replace(
        y=site_mean.where(is_censored, uncensored.y),
        train_Yvar=uncensored.train_Yvar + site_noise,
    )
