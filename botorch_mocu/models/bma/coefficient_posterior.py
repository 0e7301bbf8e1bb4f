"""The posterior distribution of the coefficients of a model's formulas."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.gp.inspection import get_submodels
from botorch_mocu.numerics.linalg import compute_inverse_cholesky
from botorch_mocu.numerics.sampling import draw_sobol_normal, resample_systematic

NUM_SAMPLES = 4096  # A power of 2 for the Sobol sequence, with about 100 samples in each 2.5% tail.


@torch.no_grad()
def coefficient_posterior(model: BMAModel) -> list[dict[str, Any]]:
    r"""Summarize each coefficient of each `Formula` in raw units, given that the formula holds.

    Args:
        model: A model that was fitted with `knowledge`.

    Returns:
        One record for each coefficient. Its keys are `law` (the formula's entry in
        `model.recipes`), `output`, `coefficient`, `mean`, `sd`, and the quantiles `2.5%` and
        `97.5%`.
    """
    records = []
    for recipe, run in groupby(range(len(model.models)), model.recipes.__getitem__):
        member_indices = list(run)
        gps_by_member = [get_submodels(model.models[i]) for i in member_indices]
        for output_index, gps in enumerate(zip(*gps_by_member, strict=True)):
            formula = getattr(getattr(gps[0], "mean_module", None), "formula", None)
            if formula is None or not formula.is_user_defined:
                continue
            weight_row = output_index if model.per_output else 0
            weights = model.log_weights[weight_row, member_indices].softmax(0)
            samples = _sample_mixture_coefficients(gps, weights, len(formula.point))
            for name, values in zip(formula.coefficients.names, samples.T, strict=True):
                records.append(
                    {
                        "law": recipe,
                        "output": output_index,
                        "coefficient": name,
                        "mean": float(values.mean()),
                        "sd": float(values.std()),
                        "2.5%": float(values.quantile(0.025)),
                        "97.5%": float(values.quantile(0.975)),
                    }
                )
    return records


def _sample_mixture_coefficients(
    gps: Sequence[Model], weights: Tensor, coefficient_count: int
) -> Tensor:
    """Draw `NUM_SAMPLES x coefficient_count` samples from `K` GPs with these `K` weights."""
    member_indices = resample_systematic(weights, NUM_SAMPLES)
    base_samples = draw_sobol_normal(NUM_SAMPLES, coefficient_count, 0, weights.device)
    return torch.cat(
        [_sample_coefficients(gp, base_samples[member_indices == i]) for i, gp in enumerate(gps)]
    )


def _sample_coefficients(gp: Model, base_samples: Tensor) -> Tensor:
    """Sample one member's coefficients, by Bayesian linear regression on its linearized formula.

    Args:
        gp: An informed GP whose formula has `k` coefficients.
        base_samples: `S x k` standard normal samples.

    Returns:
        `S x k` coefficients in raw units.
    """
    formula = gp.mean_module.formula
    (train_X,) = gp.eval().train_inputs
    prior_mean, basis = formula(train_X)
    noise = gp.likelihood.noise.expand(len(train_X)).diag()
    residual_covariance = gp.covar_module.kernels[0](train_X).to_dense() + noise
    inverse_cholesky = compute_inverse_cholesky(residual_covariance)
    whitened_basis = inverse_cholesky @ basis
    whitened_residuals = inverse_cholesky @ (gp.train_targets - prior_mean)
    precision = whitened_basis.T @ whitened_basis + torch.eye(len(formula.point)).to(train_X)
    covariance_root = compute_inverse_cholesky(precision)
    whitened_mean = covariance_root @ whitened_basis.T @ whitened_residuals
    samples = (whitened_mean + base_samples) @ covariance_root
    return formula.coefficients(formula.middle + formula.spread * samples)
