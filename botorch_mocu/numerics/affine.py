"""Extraction of the coefficients of a user-defined affine function."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError, NotLinearError

# Both signs and many orders of magnitude, so that a clamp or a kink at any scale is detected.
_PROBE_MAGNITUDES = (1e-6, -1e-3, 0.7, -2.5, 1e3, -1e6, 1e12, -1e12)
# Relative. Above float32 rounding error, since the function may be evaluated in float32.
_LINEARITY_TOLERANCE = 1e-6


def call_with_float32_fallback(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Call a user's function in float64, or in float32 if its tensors require that.

    Args:
        function: Raises `RuntimeError` on a dtype mismatch.
        arguments: Its float64 arguments, of any shape.

    Returns:
        The function's result. A float32 result of the fallback is converted to float64.
    """
    try:
        return function(*arguments)
    except RuntimeError:
        return function(*(argument.float() for argument in arguments)).double()


def extract_affine_coefficients(
    name: str, function: Callable[[Tensor], Tensor], num_outputs: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Extract `weights` and `offsets` such that `function(Y) = Y @ weights.T + offsets`.

    Args:
        name: The argument's name, for error messages.
        function: Maps `1 x n x m` outcomes to `k` values for each of the `n` points.
        num_outputs: The number of model outputs, `m`.
        device: The device on which to evaluate `function`.

    Returns:
        The `k x m` weights and the `k` offsets.

    Raises:
        NotLinearError: If `function` is not affine.
    """
    function = partial(call_with_float32_fallback, function)
    origin = torch.zeros(1, 1, num_outputs, dtype=torch.float64, device=device)
    magnitudes = origin.new_tensor(_PROBE_MAGNITUDES).unsqueeze(-1)
    probes = magnitudes * (1 + torch.arange(num_outputs, device=device)).sqrt()
    try:
        offsets = function(origin).detach().flatten()
        # Autograd, because finite differences would cancel catastrophically at a large offset.
        with torch.enable_grad():
            weights = torch.autograd.functional.jacobian(lambda Y: function(Y).flatten(), origin)
        values = function(probes.unsqueeze(0)).reshape(len(probes), -1)
    except (IndexError, RuntimeError) as error:
        raise InputError(
            f"{name} does not accept the model's {num_outputs} outputs: {error}"
        ) from error
    weights = weights.view(-1, num_outputs)
    residuals = (values - probes @ weights.T - offsets).abs()
    tolerance = _LINEARITY_TOLERANCE * (probes.abs() @ weights.abs().T + offsets.abs())
    if not (residuals <= tolerance).all():
        raise NotLinearError(f"{name} must be a weighted sum of the outputs at each point.")
    return weights, offsets
