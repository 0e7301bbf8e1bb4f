"""The coefficients of an affine BoTorch posterior transform."""

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from torch import Tensor

from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.numerics import affine
from botorch_mocu.support.checks import check_finite


def extract_affine_coefficients(
    transform: PosteriorTransform, num_outputs: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Extract the coefficients of a transform that must equal `Y @ weights + offset`.

    Args:
        transform: The posterior transform.
        num_outputs: The number `m` of model outputs.
        device: The device of the results.

    Returns:
        The `m` weights and the scalar offset, in float64.
    """
    if isinstance(transform, ScalarizedPosteriorTransform):
        weights = transform.weights.to(device, torch.float64)
        if len(weights) != num_outputs:
            raise InputError(
                f"posterior_transform has {len(weights)} weights for {num_outputs} outputs."
            )
        check_finite("posterior_transform.weights", weights)
        return weights, weights.new_tensor(float(transform.offset))
    weights, offsets = affine.extract_affine_coefficients(
        "posterior_transform", transform.evaluate, num_outputs, device
    )
    if len(weights) != 1:
        raise UnsupportedInputError("posterior_transform must reduce the outputs to one.")
    return weights[0], offsets[0]
