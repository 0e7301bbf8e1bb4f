"""A fitted linear combination of descriptors, and the standard errors of its parameters."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from botorch_mocu.afe.expressions import (
    Expression,
    collect_constants,
    evaluate_descriptors,
    replace_constants,
)
from botorch_mocu.afe.screening import MIN_DIVISOR


@dataclass(frozen=True)
class LinearModel:
    """The predictor `slopes @ descriptors + intercept`, in base units.

    Errors are RMSEs for regression and error rates for classification. They are `None` where they
    were not computed.

    Attributes:
        expressions: The descriptors.
        slopes: One coefficient for each descriptor.
        intercept: The constant term.
        training_error: The error on the rows to which the model was fitted.
        standard_errors: For the descriptors' constants, then the slopes, then the intercept.
        validation_error: The cross-validated error of the whole search.
        baseline_error: The cross-validated error of the constant model.
    """

    expressions: list[Expression]
    slopes: list[float]
    intercept: float
    training_error: float | None = None
    standard_errors: list[float] | None = None
    validation_error: float | None = None
    baseline_error: float | None = None

    def predict(self, columns: Tensor) -> Tensor:
        """Compute the `n` values of the predictor for `d x n` columns."""
        descriptors = evaluate_descriptors(self.expressions, columns)
        return columns.new_tensor(self.slopes) @ descriptors + self.intercept

    def shrink_to_constant(self, factor: float, constant: float) -> LinearModel:
        """Return the model `factor * self + (1 - factor) * constant`."""
        return replace(
            self,
            slopes=[factor * slope for slope in self.slopes],
            intercept=factor * self.intercept + (1 - factor) * constant,
        )


def compute_standard_errors(
    model: LinearModel, columns: Tensor, y: Tensor, has_intercept: bool, sqrt_weights: Tensor
) -> list[float]:
    """Compute `sigma * sqrt(diag((J^T W J)^-1))`, which assumes that the formula's form is correct.

    Args:
        model: A regression model.
        columns: The `d x n` columns, in base units.
        y: The `n` target values.
        has_intercept: If false, the intercept is fixed, and its standard error is 0.
        sqrt_weights: The square roots of the `n` row weights `W`.

    Returns:
        The standard errors of the descriptors' constants, the slopes and the intercept.
    """
    n = len(y)
    constants = collect_constants(model.expressions)
    with torch.enable_grad():
        # With a copy of the constants for each row, one backward pass gives the whole Jacobian.
        copies = columns.new_tensor(constants).view(-1, 1).repeat(1, n).requires_grad_()
        descriptors = evaluate_descriptors(replace_constants(model.expressions, copies), columns)
        predictions = descriptors.new_tensor(model.slopes) @ descriptors + model.intercept
        jacobian_blocks = [descriptors]
        if constants:
            (gradients,) = torch.autograd.grad(predictions.sum(), copies)
            jacobian_blocks.insert(0, gradients.nan_to_num())
    if has_intercept:
        jacobian_blocks.append(torch.ones(1, n))
    jacobian = torch.cat(jacobian_blocks).detach() * sqrt_weights
    magnitudes = jacobian.abs().amax(-1).clamp_min(MIN_DIVISOR)
    degrees_of_freedom = max(1, n - len(jacobian))
    noise_sd = ((predictions.detach() - y) * sqrt_weights).norm() / degrees_of_freedom**0.5
    errors = torch.linalg.pinv(jacobian.T / magnitudes, rtol=0).norm(dim=-1) / magnitudes * noise_sd
    return errors.tolist() if has_intercept else [*errors.tolist(), 0.0]
