"""Prediction and conditioning for a BoTorch GP, with noise variances in raw units."""

import torch
from botorch.models import MultiTaskGP
from botorch.models.model import Model, ModelList
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.gp.inspection import get_submodels, has_fixed_noise
from botorch_mocu.models.gp.noise import compute_variance_factor, predict_fixed_noise


def _cast_to_model_dtype(model: Model, values: Tensor) -> Tensor:
    return values.to(next(model.parameters()).dtype)


def compute_posterior(
    model: Model, X: Tensor, observation_noise: bool | Tensor = False
) -> GPyTorchPosterior:
    """Compute the posterior of `model`.

    Args:
        model: A Gaussian GP with `m` outputs.
        X: The `batch x q x d` inputs, of any floating-point dtype.
        observation_noise: True to add the model's noise, or `batch x q x m` raw variances to add.

    Returns:
        The posterior over `batch x q x m` outcomes.
    """
    X = _cast_to_model_dtype(model, X)
    submodels = get_submodels(model)
    noise = observation_noise
    accepts_noise_tensor = len(submodels) == 1 or not any(
        isinstance(submodel, MultiTaskGP) for submodel in submodels
    )
    if noise is True and accepts_noise_tensor and all(map(has_fixed_noise, submodels)):
        noise_by_output = [
            variances
            for submodel in submodels
            for variances in predict_fixed_noise(submodel, X).unbind(-1)
        ]
        noise = torch.stack(torch.broadcast_tensors(*noise_by_output), dim=-1)
    if not isinstance(noise, Tensor):
        return model.posterior(X, observation_noise=noise)
    noise = _cast_to_model_dtype(model, noise)
    if isinstance(model, MultiTaskGP):  # Its `posterior` rejects a noise tensor.
        latent = model.posterior(X).distribution
        noise_covariance = DiagLinearOperator(noise[..., 0].expand(latent.mean.shape))
        return GPyTorchPosterior(
            MultivariateNormal(latent.mean, latent.lazy_covariance_matrix + noise_covariance)
        )
    factors = torch.cat([compute_variance_factor(submodel, X) for submodel in submodels], dim=-1)
    return model.posterior(X, observation_noise=noise / factors)


def condition_model(model: Model, X: Tensor, Y: Tensor, noise: Tensor | None) -> Model:
    """Condition `model` on new observations. GPyTorch requires that it has already predicted.

    Args:
        model: A Gaussian GP with `m` outputs.
        X: The `batch x n x d` inputs.
        Y: The `fantasies x batch x n x m` raw outcomes.
        noise: Their `batch x n x m` raw noise variances, only for a model with fixed noise.

    Returns:
        A new model.
    """
    if isinstance(model, ModelList):
        output_counts = [submodel.num_outputs for submodel in model.models]
        noises = [None] * len(output_counts) if noise is None else noise.split(output_counts, -1)
        conditioned = [
            condition_model(submodel, X, submodel_Y, submodel_noise)
            for submodel, submodel_Y, submodel_noise in zip(
                model.models, Y.split(output_counts, -1), noises, strict=True
            )
        ]
        return type(model)(*conditioned)
    X = _cast_to_model_dtype(model, X)
    Y = _cast_to_model_dtype(model, Y)
    if not has_fixed_noise(model):
        if noise is not None:
            raise UnsupportedInputError("noise must be None for a model that infers its noise.")
        return model.condition_on_observations(X, Y)
    if noise is None:
        noise = predict_fixed_noise(model, X)
    noise = _cast_to_model_dtype(model, noise) / compute_variance_factor(model, X)
    shape = torch.broadcast_shapes(X.shape[:-2], model.batch_shape) + Y.shape[-2:]
    return model.condition_on_observations(X, Y, noise=noise.expand(shape))
