"""Conversion of BoTorch's objectives and outcome constraints to weights and intervals."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from botorch.acquisition.objective import MCAcquisitionObjective, PosteriorTransform
from botorch.acquisition.risk_measures import RiskMeasureMCObjective
from torch import Tensor

from botorch_mocu.exceptions import InputError, NotLinearError, UnsupportedInputError
from botorch_mocu.models.gp import posterior_transforms
from botorch_mocu.numerics.affine import call_with_float32_fallback, extract_affine_coefficients

#: Maps `... x m` outcomes to values that are `<= 0` where feasible.
OutcomeConstraint = Callable[[Tensor], Tensor]


def extract_constraint_bounds(
    constraints: Sequence[OutcomeConstraint], num_outputs: int, device: torch.device
) -> dict[int, tuple[float, float]]:
    """Convert outcome constraints to intervals.

    Args:
        constraints: Functions that are each affine in exactly one output.
        num_outputs: The number `m` of the model's outputs.
        device: The device on which the functions are evaluated.

    Returns:
        The feasible `(lower, upper)` of each constrained output, by output index.
    """
    bounds: dict[int, tuple[float, float]] = {}
    for i, constraint in enumerate(constraints):
        name = f"constraints[{i}]"
        weights, offsets = extract_affine_coefficients(name, constraint, num_outputs, device)
        if len(weights) != 1 or weights.count_nonzero() != 1:
            raise UnsupportedInputError(f"{name} must bound exactly one output.")
        output_index = int(weights[0].nonzero())
        bound = float(-offsets[0] / weights[0, output_index])
        lower, upper = bounds.get(output_index, (-math.inf, math.inf))
        if weights[0, output_index] > 0:
            upper = min(upper, bound)
        else:
            lower = max(lower, bound)
        if lower >= upper:
            raise InputError(f"{name} leaves no feasible value of output {output_index}.")
        bounds[output_index] = lower, upper
    return bounds


def extract_objective_weights(
    posterior_transform: PosteriorTransform | None,
    objective: MCAcquisitionObjective | None,
    unconstrained_outputs: list[int],
    num_outputs: int,
    X: Tensor,
) -> tuple[Tensor, Tensor]:
    """Express `k` objectives as `weights @ outputs + offsets`.

    Args:
        posterior_transform: A weighted sum of the outputs, or None.
        objective: An alternative to `posterior_transform`, or None.
        unconstrained_outputs: The indices of the outputs that are the objectives by default.
        num_outputs: The number `m` of the model's outputs.
        X: `n x d` designs, over whose range `objective` must not vary.

    Returns:
        The `k x m` weights and the `k` offsets.

    Raises:
        NotLinearError: If the objectives are not affine, or depend on the design.
    """
    device = X.device
    if posterior_transform is not None and objective is not None:
        raise UnsupportedInputError("Pass posterior_transform or objective, not both.")
    if posterior_transform is not None:
        weights, offset = posterior_transforms.extract_affine_coefficients(
            posterior_transform, num_outputs, device
        )
        weights = weights.unsqueeze(0)
        offsets = offset.view(1)
    elif objective is not None:
        coefficients = [
            extract_affine_coefficients(
                "objective", partial(_evaluate_at_design, objective, x), num_outputs, device
            )
            for x in (X.amin(0), X.amax(0), X.mean(0), X[0])
        ]
        weights, offsets = coefficients[0]
        for other_weights, other_offsets in coefficients:
            if not (torch.equal(weights, other_weights) and torch.equal(offsets, other_offsets)):
                raise NotLinearError("objective depends on the design.")
    else:
        weights = torch.eye(num_outputs, dtype=torch.float64, device=device)[unconstrained_outputs]
        offsets = weights.new_zeros(len(unconstrained_outputs))
    if len(weights) == 0 or not weights.any(-1).all():
        raise InputError("There is nothing to optimize: an objective gives every output weight 0.")
    for output_index in weights.any(0).nonzero().flatten().tolist():
        if output_index not in unconstrained_outputs:
            raise UnsupportedInputError(
                f"Output {output_index} is both an objective and constrained, which is not "
                "supported. With several objectives, put its limit in ref_point."
            )
    return weights, offsets


def build_sampled_objective(
    posterior_transform: PosteriorTransform | None,
    objective: MCAcquisitionObjective | None,
    num_outputs: int,
    sign: Tensor,
) -> Callable[[Tensor, Tensor], Tensor]:
    """Combine the arguments into one objective that is to be maximized.

    Args:
        posterior_transform: A transform that is applied to the samples first, or None.
        objective: Any Monte Carlo objective, or None.
        num_outputs: The number `m` of the model's outputs.
        sign: One element: 1 to maximize, and -1 to minimize.

    Returns:
        A function from `S x b x n x m` samples and `b x n x d` designs to `S x b x n` values.
    """
    if posterior_transform is None and objective is None and num_outputs > 1:
        raise InputError(f"A model with {num_outputs} outputs needs an objective.")
    evaluate = partial(_evaluate_signed_objective, posterior_transform, objective, float(sign))
    return partial(call_with_float32_fallback, evaluate)


def _evaluate_at_design(objective: MCAcquisitionObjective, x: Tensor, Y: Tensor) -> Tensor:
    """Evaluate `objective` on `... x n x m` outcomes, all at the one design `x` of `d` values."""
    return objective(Y, X=x.to(Y).expand(Y.shape[-2], -1))


def _evaluate_signed_objective(
    posterior_transform: PosteriorTransform | None,
    objective: MCAcquisitionObjective | None,
    sign: float,
    Y: Tensor,
    X: Tensor,
) -> Tensor:
    """Map `S x b x n x m` samples `Y` at designs `X` to values that are to be maximized."""
    if posterior_transform is not None:
        Y = posterior_transform.evaluate(Y).unsqueeze(-1)
    if isinstance(objective, RiskMeasureMCObjective):
        # A risk measure assumes maximization, so the sign is applied first.
        return objective(sign * Y, X=X)
    values = Y[..., 0] if objective is None else objective(Y, X=X)
    if values.shape != Y.shape[:-1]:
        raise InputError(
            f"objective must return one value for each design: expected shape "
            f"{tuple(Y.shape[:-1])}, got {tuple(values.shape)}."
        )
    return sign * values
