"""Input and outcome transforms that work in any units, and for constant data."""

import math

import torch
from botorch.models.transforms import Normalize, Standardize
from torch import Tensor

# Of standardized fixed noise. GPyTorch would round a smaller variance up to 1e-6, with a warning.
MIN_NOISE = 1.000001e-6
# Outcomes whose relative range is below this differ only by float64 rounding error.
CONSTANT_OUTCOME_TOLERANCE = 1e-14


def compute_center_and_span(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the affine map that takes each column to `[-1/2, 1/2]`.

    Args:
        bounds: A `2 x d` tensor.

    Returns:
        The `d` centers and the `d` spans. A constant column's span is its magnitude, or 1 if that
        is zero, so that it is always safe to divide by.
    """
    span = bounds[1] - bounds[0]
    fallback_span = bounds[0].abs().where(bounds[0] != 0, 1.0)
    return bounds.mean(0), span.where(span > 0, fallback_span)


def build_transforms(
    X: Tensor, Y: Tensor, Yvar: Tensor | None, bounds: Tensor, columns: list[int]
) -> tuple[Normalize, Standardize, int, Tensor | None]:
    """Build the transforms of a single-output GP.

    Args:
        X: The `n x d` inputs.
        Y: The `n x 1` outcomes.
        Yvar: Their `n x 1` noise variances, or None.
        bounds: The `2 x d` range of the inputs.
        columns: The indices of the inputs that the GP uses.

    Returns:
        The input transform to `[-1/2, 1/2]`; the fitted outcome transform; the number of
        non-constant `columns`, at least 1; and `Yvar`, floored at a standardized `MIN_NOISE`.
    """
    center, span = compute_center_and_span(bounds)
    # Constant columns must not change the dimension-scaled priors.
    input_count = max(1, int((bounds[1] > bounds[0])[columns].sum()))
    widened_bounds = torch.stack([center - span / 2, center + span / 2])
    transform_bounds = widened_bounds.where(bounds[0] == bounds[1], bounds)
    input_transform = Normalize(X.shape[-1], bounds=transform_bounds, center=0.0)
    is_constant = bool((Y.amax() - Y.amin()) <= CONSTANT_OUTCOME_TOLERANCE * Y.abs().amax())
    outcome_transform = Standardize(1, min_stdv=math.inf if is_constant else 0.0)
    targets, noise = outcome_transform(Y, Yvar)
    if Yvar is not None:
        _, Yvar = outcome_transform.untransform(targets, noise.clamp_min(MIN_NOISE))
    return input_transform, outcome_transform, input_count, Yvar
