"""Constraints on the inputs, in the format of BoTorch's `optimize_acqf`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.support.checks import check_finite

#: Each `(indices, coefficients, rhs)` compares `x[indices] @ coefficients` to `rhs`.
LinearConstraints = Sequence[tuple[Tensor, Tensor, float]]
#: Each is `(function, True)`, where `function(x) >= 0` for a feasible `d`-vector `x`.
NonlinearConstraints = Sequence[tuple[Callable[[Tensor], Tensor], bool]]

# Relative to the magnitude of the terms. It accepts points that were rounded to float32.
_LINEAR_TOLERANCE = 1e-6
# Absolute, since the magnitude of a nonlinear function's terms is not available.
_NONLINEAR_TOLERANCE = 1e-8


class InputConstraints:
    """Intra-point constraints: `r` linear ones, and any number of nonlinear inequalities.

    Attributes:
        matrix: The `r x d` coefficients of the linear constraints.
        rhs: Their `r` right-hand sides.
        is_equality: An `r` mask: `matrix @ x == rhs` where set, and `matrix @ x >= rhs` elsewhere.
        nonlinear: Functions of a `d`-vector that are non-negative where it is feasible.
    """

    def __init__(
        self,
        inequalities: LinearConstraints,
        equalities: LinearConstraints,
        nonlinear: NonlinearConstraints,
        reference_X: Tensor,
    ) -> None:
        """Validate the constraints, and convert the linear ones to a dense matrix.

        Args:
            inequalities: The `inequality_constraints` of `optimize_acqf`.
            equalities: Its `equality_constraints`.
            nonlinear: Its `nonlinear_inequality_constraints`.
            reference_X: `n x d` typical points, which set the dtype, device and tolerances.
        """
        d = reference_X.shape[1]
        device = reference_X.device
        linear = {f"inequality_constraints[{i}]": entry for i, entry in enumerate(inequalities)}
        linear |= {f"equality_constraints[{i}]": entry for i, entry in enumerate(equalities)}
        self.matrix = reference_X.new_zeros(len(linear), d)
        self.rhs = reference_X.new_zeros(len(linear))
        for row, (name, (indices, coefficients, rhs)) in enumerate(linear.items()):
            indices = torch.as_tensor(indices, device=device)
            coefficients = torch.as_tensor(coefficients, dtype=reference_X.dtype, device=device)
            is_in_range = ((indices >= -d) & (indices < d)).all()
            if indices.ndim != 1 or indices.shape != coefficients.shape or not is_in_range:
                raise InputError(
                    f"{name} needs one coefficient for each index, and indices below {d}; got "
                    f"indices {indices.tolist()} and coefficients {coefficients.tolist()}."
                )
            self.matrix[row].index_add_(0, indices % d, coefficients)
            self.rhs[row] = rhs
            check_finite(name, torch.cat([coefficients, self.rhs[row, None]]))
        self.is_equality = torch.arange(len(linear), device=device) >= len(inequalities)
        self._tolerances = _LINEAR_TOLERANCE * self.matrix.abs() @ reference_X.abs().amax(0)
        if not all(is_intra_point for _, is_intra_point in nonlinear):
            raise InputError("nonlinear_inequality_constraints must each concern one point.")
        self.nonlinear = [function for function, _ in nonlinear]

    def __bool__(self) -> bool:
        return bool(len(self.rhs) or self.nonlinear)

    def is_linear_satisfied(self, X: Tensor) -> Tensor:
        """Test `... x d` points against each linear constraint, giving a `... x r` mask."""
        slack = X @ self.matrix.T - self.rhs
        return slack.where(~self.is_equality, -slack.abs()) >= -self._tolerances

    @torch.no_grad()
    def is_feasible(self, X: Tensor) -> Tensor:
        """Test `... x d` points against all constraints, giving a mask of shape `...`."""
        feasible_mask = self.is_linear_satisfied(X).all(-1)
        for function in self.nonlinear:
            values = torch.stack([function(x).reshape(()) for x in X.flatten(0, -2)])
            feasible_mask &= values.view_as(feasible_mask) >= -_NONLINEAR_TOLERANCE
        return feasible_mask
