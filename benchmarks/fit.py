"""Fitting six members: fit_bma against fit_gpytorch_mll on each, with the same objective."""

import numpy as np
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from common import (
    fit_model,
    format_mean_se,
    make_hartmann_data,
    parse_arguments,
    print_table,
    time_call,
)
from gpytorch.mlls import ExactMarginalLogLikelihood
from table import FEATURE_SETS

from botorch_mocu import fit_bma

OBSERVATION_COUNTS = (10, 40, 400)  # A first batch, a typical campaign, and a large table.
TIE_TOLERANCE = 0.01  # In nats. Smaller differences come from the optimizers' stopping rules.
HEADER = [
    "points",
    "fit_bma, s",
    "stock, s",
    "ratio",
    "better / same / worse",
    "log posterior lead",
]


def fit_botorch_gps(X, Y):
    """Fit BoTorch's default GP on each feature set of `n x 6` inputs."""
    gps = []
    for columns in FEATURE_SETS:
        kernel = get_covar_module_with_dim_scaled_prior(len(columns), active_dims=columns)
        gp = SingleTaskGP(X, Y, covar_module=kernel, input_transform=Normalize(X.shape[1]))
        gps.append(fit_model(gp))
    return gps


@torch.no_grad()
def compute_log_posterior(gp):
    """Compute the log of likelihood times prior at the fitted hyperparameters."""
    gp.train()
    mll = ExactMarginalLogLikelihood(gp.likelihood, gp)
    return mll(gp(*gp.train_inputs), gp.train_targets).item() * len(gp.train_targets)


def compare_fits(observation_count, seeds):
    """Return the row of the result table for one training set size."""
    bma_times = []
    botorch_times = []
    differences = []
    for seed in seeds:
        X, Y = make_hartmann_data(observation_count, seed)
        model, bma_time = time_call(fit_bma, X, Y, feature_sets=FEATURE_SETS)
        botorch_gps, botorch_time = time_call(fit_botorch_gps, X, Y)
        bma_times.append(bma_time)
        botorch_times.append(botorch_time)
        for member, botorch_gp in zip(model.models, botorch_gps, strict=True):
            differences.append(compute_log_posterior(member) - compute_log_posterior(botorch_gp))
    differences = np.array(differences)
    better_count = (differences > TIE_TOLERANCE).sum()
    tie_count = (abs(differences) <= TIE_TOLERANCE).sum()
    worse_count = (differences < -TIE_TOLERANCE).sum()
    return [
        observation_count,
        format_mean_se(bma_times),
        format_mean_se(botorch_times),
        f"{sum(botorch_times) / sum(bma_times):.1f}",
        f"{better_count} / {tie_count} / {worse_count}",
        format_mean_se(differences),
    ]


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=10)
    fit_botorch_gps(*make_hartmann_data(10, 0))  # Warm-up, so that lazy imports are not timed.
    print_table(HEADER, [compare_fits(count, options.seeds) for count in OBSERVATION_COUNTS])
