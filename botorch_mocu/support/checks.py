"""Argument validation, with messages that name the argument, the row and the column."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError


def check_finite(name: str, values: Tensor) -> None:
    """Raise an `InputError` that locates the first NaN or infinity in `values`, of any shape."""
    is_nonfinite = ~values.isfinite()
    if is_nonfinite.any():
        index = is_nonfinite.nonzero()[0].tolist()
        location = f"row {index[0]}, column {index[1]}" if len(index) == 2 else f"index {index}"
        raise InputError(f"{name} has {values[tuple(index)].item()} at {location}.")


def check_matrix(name: str, values: Tensor, num_columns: int | None = None) -> Tensor:
    """Check that `values` is a finite, nonempty matrix.

    Args:
        name: The argument's name, for error messages.
        values: An `n x d` tensor.
        num_columns: The required `d`, or None to accept any.

    Returns:
        The `n x d` values, detached and in float64.
    """
    if not isinstance(values, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(values).__name__}.")
    if values.numel() == 0:
        raise InputError(f"{name} is empty: it has shape {tuple(values.shape)}.")
    if values.ndim != 2 or num_columns not in (None, values.shape[1]):
        raise InputError(
            f"{name} must have shape n x {num_columns or 'd'} (rows x columns), "
            f"got {tuple(values.shape)}."
        )
    check_finite(name, values)
    return values.detach().double()


def check_bounds(bounds: Tensor, num_columns: int | None = None) -> Tensor:
    """Check that `bounds` defines a nonempty box.

    Args:
        bounds: `2 x d` lower and upper bounds.
        num_columns: The required `d`, or None to accept any.

    Returns:
        The `2 x d` bounds, detached and in float64.
    """
    bounds = check_matrix("bounds", bounds, num_columns)
    if len(bounds) != 2:
        raise InputError(f"bounds must have shape 2 x d, got {tuple(bounds.shape)}.")
    reversed_columns = (bounds[0] > bounds[1]).nonzero()
    if len(reversed_columns):
        raise InputError(f"bounds has lower above upper in column {int(reversed_columns[0])}.")
    return bounds


def check_weights(
    name: str, weights: Tensor | Sequence[float], size: int, device: torch.device
) -> Tensor:
    """Check that `weights` are finite, non-negative and not all zero, and normalize them.

    Args:
        name: The argument's name, for error messages.
        weights: `... x size` weights.
        size: The required length of the last dimension.
        device: The device of the result.

    Returns:
        `... x size` weights in float64 that sum to 1 over the last dimension.
    """
    values = torch.as_tensor(weights, dtype=torch.float64, device=device).detach()
    if values.ndim == 0 or values.shape[-1] != size:
        raise InputError(f"{name} must have {size} entries, got shape {tuple(values.shape)}.")
    check_finite(name, values)
    if (values < 0).any():
        raise InputError(f"{name} is negative at index {(values < 0).nonzero()[0].tolist()}.")
    total = values.sum(-1, keepdim=True)
    if (total == 0).any():
        raise InputError(f"{name} must not be all zero.")
    return values / total


def check_count(name: str, value: int, minimum: int = 1) -> int:
    """Check that `value` is an integer no less than `minimum`, and return it as an `int`."""
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)
