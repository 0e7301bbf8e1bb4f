"""The model evidence (marginal likelihood) of a fitted GP."""

from typing import Literal, get_args

import torch
from botorch.models.model import Model
from gpytorch.models import ExactGP
from torch import Tensor

from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.models.gp.copying import copy_module
from botorch_mocu.models.gp.laplace import compute_laplace_log_evidence, compute_log_likelihood
from botorch_mocu.models.gp.noise import untransform_outcomes
from botorch_mocu.models.gp.splitting import split_outputs

EvidenceOrder = Literal["first", "second", "tempered"]

# All members are misspecified, so untempered weights concentrate on one of them too early.
TEMPERED_EVIDENCE_EXPONENT = 0.25


def check_evidence_order(order: str) -> None:
    """Raise `InputError` unless `order` is an `EvidenceOrder`."""
    if order not in get_args(EvidenceOrder):
        raise InputError(f"evidence must be 'first', 'second' or 'tempered', got {order!r}.")


def get_evidence_exponent(order: EvidenceOrder) -> float:
    """Return the power to which `order` raises the evidence."""
    return TEMPERED_EVIDENCE_EXPONENT if order == "tempered" else 1.0


def log_evidence(model: Model, order: EvidenceOrder = "first") -> Tensor:
    r"""Compute the log probability of a fitted GP's training outcomes, in their raw units.

    Args:
        model: A fitted exact GP with `m` independent outputs.
        order: "first" is the marginal likelihood at the fitted hyperparameters. "second"
            integrates likelihood times prior over them by Laplace's method, which penalizes each
            fitted hyperparameter. "tempered" is the fourth root of "first", so that weights
            concentrate more slowly.

    Returns:
        A tensor of `m` log evidences, one for each output.
    """
    check_evidence_order(order)
    log_evidences = []
    for gp in split_outputs(model):
        _, variance_factor = get_training_outcomes(gp)
        if order == "second":
            transformed_log_evidence = compute_laplace_log_evidence(copy_module(gp).double())
        else:
            with torch.no_grad():
                transformed_log_evidence = compute_log_likelihood(gp)
        log_jacobian = variance_factor.double().log().sum() / 2
        log_evidences.append(transformed_log_evidence.double() - log_jacobian)
    return torch.stack(log_evidences) * get_evidence_exponent(order)


def get_training_outcomes(gp: Model) -> tuple[Tensor, Tensor]:
    """Return the training outcomes of a GP in raw units, and put it in eval mode.

    Args:
        gp: An exact single-output GP without batch dimensions.

    Returns:
        The `n x 1` raw outcomes, and the `n x 1` ratios of raw to transformed variances.
    """
    if not isinstance(gp, ExactGP) or gp.train_targets.ndim != 1:
        raise UnsupportedInputError(
            f"The evidence needs an exact GP without batch dimensions, got {type(gp).__name__}. "
            "Pass weights instead."
        )
    gp.eval()
    return untransform_outcomes(gp, gp.train_targets.unsqueeze(-1), gp.train_inputs[0])
