"""Outcomes and noise variances of a BoTorch GP, in raw units."""

import torch
from botorch.models import MultiTaskGP
from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.models.gp.inspection import count_outputs

# A variance above this multiple of the median marks a poor measurement, not typical noise.
MAX_VARIANCE_TO_MEDIAN_RATIO = 10


def untransform_outcomes(model: Model, Y: Tensor, X: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Undo the outcome transform of `model`.

    Args:
        model: A GP, with or without an outcome transform.
        Y: The `... x n x m` transformed outcomes.
        X: Their `... x n x d` inputs, which a stratified transform needs.

    Returns:
        The `... x n x m` raw outcomes, and the factors that convert their variances to raw units.
    """
    if not hasattr(model, "outcome_transform"):
        return Y, torch.ones_like(Y)
    return model.outcome_transform.untransform(Y, torch.ones_like(Y), X=X)


def compute_variance_factor(model: Model, X: Tensor) -> Tensor:
    """Compute the `... x n x m` ratios of raw to transformed variances at `... x n x d` inputs."""
    zeros = X.new_zeros(*X.shape[:-1], count_outputs(model))
    return untransform_outcomes(model, zeros, X)[1]


def compute_typical_noise(variances: Tensor) -> Tensor:
    """Average noise variances, excluding NaN and values far above the median.

    Args:
        variances: A `... x n` tensor.

    Returns:
        The `...` trimmed means.
    """
    median = variances.nanmedian(-1, keepdim=True).values
    is_typical = variances <= MAX_VARIANCE_TO_MEDIAN_RATIO * median
    return variances.where(is_typical, torch.nan).nanmean(-1)


def predict_fixed_noise(model: Model, X: Tensor) -> Tensor:
    """Predict the noise variances of new observations, for a GP with `train_Yvar`.

    Args:
        model: A GP with a fixed-noise likelihood.
        X: The `... x n x d` inputs.

    Returns:
        The `... x n x m` variances in raw units.
    """
    if hasattr(model, "new_noise"):  # The training outcomes may be means of replicates.
        return model.new_noise.expand(*X.shape[:-1], 1)
    if isinstance(model, MultiTaskGP):
        return _predict_task_noise(model, X)
    noise = model.likelihood.noise
    batch_ndim = noise.ndim - 2 if model.num_outputs > 1 else noise.ndim - 1
    typical_noise = compute_typical_noise(noise).view(*noise.shape[:batch_ndim], 1, -1)
    return typical_noise * compute_variance_factor(model, X)


def _predict_task_noise(model: MultiTaskGP, X: Tensor) -> Tensor:
    """Predict `... x n x 1` raw variances from the training rows with the task of each input."""
    (train_X,) = model.train_inputs
    task_column = model._task_feature
    if X.shape[-1] < train_X.shape[-1]:
        task = torch.full_like(X[..., :1], model._output_tasks[0])
        X = torch.cat([X[..., :task_column], task, X[..., task_column:]], dim=-1)
    is_same_task = X[..., task_column, None] == train_X[..., None, :, task_column]
    # A task without training data uses all rows.
    is_included = is_same_task | ~is_same_task.any(-1, keepdim=True)
    train_noise = model.likelihood.noise.unsqueeze(-2).where(is_included, torch.nan)
    noise = compute_typical_noise(train_noise).unsqueeze(-1)
    return noise * untransform_outcomes(model, torch.zeros_like(noise), X)[1]
