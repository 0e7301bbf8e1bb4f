"""The search space of an acquisition function: a box with discrete columns and constraints."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import override

import torch
from botorch.exceptions.errors import InfeasibilityError
from botorch.utils.sampling import find_interior_point
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.optimize import LinearBounds, minimize_in_box
from botorch_mocu.numerics.sampling import draw_sobol
from botorch_mocu.space.constraints import InputConstraints
from botorch_mocu.space.search_space import SearchSpace

# Up to this size a discrete box is treated as a table of actions, which is exact but costlier.
MAX_ENUMERATED_POINTS = 4096

# Samples in the search for one feasible mixed-integer point. More find a smaller feasible region.
_NUM_FALLBACK_SAMPLES = 4096
# These rows of a sample are pushed toward the faces, where the posterior variance is highest.
_BOUNDARY_ROWS = slice(32, 64)
# Accepts a discrete value that lies outside the bounds only by rounding error.
_BOUNDS_TOLERANCE = 1e-12
# Sweeps of alternating projections. Few suffice, since a final contraction ensures feasibility.
_NUM_PROJECTION_SWEEPS = 3
# Avoids a division by zero if the interior point lies on a face.
_MIN_SLACK = 1e-12

_INFEASIBLE_MESSAGE = "No point within bounds meets the input constraints."


class BoxSpace(SearchSpace[Tensor]):
    """The intersection of a box with linear constraints, with optional discrete columns.

    `X` denotes points in raw units, and `unit_X` points that are normalized to the unit cube.

    Attributes:
        span: The `d` side lengths of the box.
        is_continuous: A `d` mask of the columns that are neither discrete nor fixed.
        has_constraints: Whether there are input constraints.
    """

    def __init__(
        self,
        bounds: Tensor,
        constraints: InputConstraints,
        discrete_values: Mapping[int, Tensor | None] | None = None,
        one_hot_groups: Sequence[list[int]] = (),
    ) -> None:
        """Build the space, and check that it is not empty.

        Args:
            bounds: The `2 x d` lower and upper bounds.
            constraints: Linear constraints, in raw units.
            discrete_values: For each discrete column, its values, or None for the integers.
            one_hot_groups: Lists of columns, of which exactly one is 1 and the others are 0.
        """
        self._bounds = bounds
        self._lower = bounds[0]
        self._constraints = constraints
        self._one_hot_groups = one_hot_groups
        indicators = {i: bounds.new_tensor([0, 1]) for group in one_hot_groups for i in group}
        self._discrete_values = {
            column: self._restrict_to_bounds(column, values)
            for column, values in {**(discrete_values or {}), **indicators}.items()
        }
        for group in one_hot_groups:
            if (bounds[0, group] > 0).sum() > 1 or not (bounds[1, group] >= 1).any():
                raise InputError(f"bounds allow no level of the one-hot columns {group}.")
        self.span = bounds[1] - bounds[0]
        self.is_continuous = self.span > 0
        self.is_continuous[list(self._discrete_values)] = False
        self.has_constraints = bool(constraints)
        self._fallback_point: Tensor | None = None
        if self.has_constraints:
            self._build_polytope()
            if self._discrete_values:
                self._fallback_point = self._find_fallback_point()

    def _restrict_to_bounds(self, column: int, values: Tensor | None) -> Tensor | None:
        """Sort the distinct `values` within the bounds of `column`. None denotes the integers."""
        low, high = self._bounds[:, column].tolist()
        if values is None:
            is_empty = math.ceil(low) > math.floor(high)
        else:
            is_inside = (values >= low - _BOUNDS_TOLERANCE) & (values <= high + _BOUNDS_TOLERANCE)
            values = values[is_inside].unique()
            is_empty = not is_inside.any()
        if is_empty:
            raise InputError(f"Column {column} has none of its values within bounds.")
        return values

    def _build_polytope(self) -> None:
        """Express the constraints in normalized coordinates, and precompute their projections."""
        constraints = self._constraints
        matrix = constraints.matrix * self.span
        rhs = constraints.rhs - constraints.matrix @ self._lower
        norm = matrix.norm(dim=-1)
        # A zero row involves only fixed columns, so it holds either everywhere or nowhere.
        if ((norm == 0) & ~constraints.is_linear_satisfied(self._lower)).any():
            raise InputError(_INFEASIBLE_MESSAGE)
        matrix = (matrix / norm[:, None])[norm > 0]
        rhs = (rhs / norm)[norm > 0]
        is_equality = constraints.is_equality[norm > 0]
        self._linear_bounds = LinearBounds(matrix, rhs, rhs.where(is_equality, torch.inf))
        self._inequality_matrix = matrix[~is_equality]
        self._inequality_rhs = rhs[~is_equality]
        self._equality_matrix = matrix[is_equality]
        self._equality_rhs = rhs[is_equality]

        # The inequalities and the faces of the cube, as `face_matrix @ x >= face_rhs`.
        identity = torch.eye(len(self.span)).to(self._bounds)
        self._face_matrix = torch.cat([self._inequality_matrix, identity, -identity])
        self._face_rhs = torch.cat([self._inequality_rhs, 0 * self.span, 0 * self.span - 1])
        # `find_interior_point` appends a slack variable, for which the equalities need a column.
        padded_equalities = torch.nn.functional.pad(self._equality_matrix, (0, 1))
        system = (-self._face_matrix, -self._face_rhs, padded_equalities, self._equality_rhs)
        try:
            interior_point = find_interior_point(*(part.cpu().numpy() for part in system))
        except InfeasibilityError:
            raise InputError(_INFEASIBLE_MESSAGE) from None
        self._interior_point = self._bounds.new_tensor(interior_point)
        row_space_projector = torch.linalg.pinv(self._equality_matrix) @ self._equality_matrix
        self._null_space_projector = identity - row_space_projector
        self._continuous_pinv = torch.linalg.pinv(self._equality_matrix * self.is_continuous)

    def _find_fallback_point(self) -> Tensor | None:
        """Find a feasible normalized `d`-vector, to replace points that rounding leaves infeasible.

        Returns None if the search fails, but the space is enumerable and so needs no projection.
        """
        unit_X = draw_sobol(_NUM_FALLBACK_SAMPLES, len(self.span), 0, self.span.device)
        unit_X = self.project_normalized(unit_X)
        unit_X = unit_X[self.is_feasible(self.unnormalize(unit_X))]
        if len(unit_X):
            return unit_X[0]
        if not self.is_enumerable:
            raise InputError("No point was found that meets the input constraints. Give actions.")
        return None

    @override
    def enumerate_points(self) -> Tensor | None:
        return self._all_points

    @cached_property
    def _all_points(self) -> Tensor | None:
        column_values = []
        for column, (low, high) in enumerate(self._bounds.T.tolist()):
            if self.is_continuous[column]:
                return None
            values = self._discrete_values.get(column, self._lower[column, None])
            if values is None:
                if high - low > MAX_ENUMERATED_POINTS:
                    return None
                values = self.span.new_tensor(range(math.ceil(low), math.floor(high) + 1))
            column_values.append(values)
        if math.prod(map(len, column_values)) > MAX_ENUMERATED_POINTS:
            return None
        X = torch.cartesian_prod(*column_values).view(-1, len(column_values))
        feasible_mask = self.is_feasible(X)
        for group in self._one_hot_groups:
            feasible_mask &= X[:, group].sum(-1) == 1
        if not feasible_mask.any():
            raise InputError(_INFEASIBLE_MESSAGE)
        return X[feasible_mask]

    @override
    def sample_points(self, n: int, seed: int) -> Tensor:
        """Project `n` Sobol points onto the space. Returns exactly `n x d`, in sequence order."""
        unit_X = draw_sobol(n, len(self.span), seed, self.span.device)
        # Stretched to [-1, 2], so that the projection clamps two thirds of their coordinates.
        unit_X[_BOUNDARY_ROWS].mul_(3).sub_(1)
        return self.unnormalize(self.project_normalized(unit_X))

    @override
    def is_feasible(self, X: Tensor) -> Tensor:
        return self._constraints.is_feasible(X)

    def normalize(self, X: Tensor) -> Tensor:
        """Map `... x d` raw points to the unit cube. Fixed columns map to 0."""
        return (X - self._lower) / self.span.where(self.span > 0, torch.inf)

    def unnormalize(self, unit_X: Tensor) -> Tensor:
        """Map `... x d` normalized points to raw units, and round the discrete columns."""
        X = torch.addcmul(self._lower, unit_X, self.span)
        for group in self._one_hot_groups:
            lower, upper = self._bounds[:, group]
            scores = X[..., group].where(upper >= 1, -torch.inf).where(lower <= 0, torch.inf)
            levels = scores.argmax(-1)
            X[..., group] = torch.nn.functional.one_hot(levels, len(group)).to(X)
        for column, values in self._discrete_values.items():
            x = X[..., column].detach().contiguous()
            if values is None:
                low, high = self._bounds[:, column]
                X[..., column] = x.round().clamp(low.ceil(), high.floor())
            else:
                X[..., column] = values[torch.bucketize(x, (values[1:] + values[:-1]) / 2)]
        return X

    def project(self, X: Tensor) -> Tensor:
        """Map `... x d` raw points to nearby feasible raw points."""
        return self.unnormalize(self.project_normalized(self.normalize(X)))

    def project_normalized(self, unit_X: Tensor) -> Tensor:
        """Map normalized points to nearby feasible ones.

        This approximates the Euclidean projection, and is continuous except for the rounding of
        discrete columns.

        Args:
            unit_X: `... x d` normalized points, which may lie outside the unit cube.

        Returns:
            `... x d` normalized points that `unnormalize` maps to feasible ones.
        """
        unit_X = unit_X.clamp(0, 1)
        if not self.has_constraints:
            return unit_X
        center = self._interior_point
        for _ in range(_NUM_PROJECTION_SWEEPS):
            for normal, rhs in zip(self._inequality_matrix, self._inequality_rhs, strict=True):
                unit_X = unit_X + (rhs - unit_X @ normal).relu().unsqueeze(-1) * normal
            unit_X = center + (unit_X.clamp(0, 1) - center) @ self._null_space_projector
        # Alternating projections converge only in the limit, so contract toward the center.
        center_slack = (self._face_matrix @ center - self._face_rhs).clamp_min(_MIN_SLACK)
        gauge = ((center - unit_X) @ self._face_matrix.T / center_slack).amax(-1, keepdim=True)
        unit_X = center + (unit_X - center) / gauge.clamp_min(1)
        if not self._discrete_values:
            return unit_X
        # Rounding the discrete columns violates the equalities; the continuous ones compensate.
        unit_X = self.normalize(self.unnormalize(unit_X))
        residuals = self._equality_rhs - unit_X @ self._equality_matrix.T
        unit_X = (unit_X + residuals @ self._continuous_pinv.T).clamp(0, 1)
        if self._fallback_point is None:
            return unit_X
        feasible_mask = self.is_feasible(self.unnormalize(unit_X))
        return unit_X.where(feasible_mask.unsqueeze(-1), self._fallback_point)

    def minimize_loss(
        self, loss: Callable[[Tensor], tuple[Tensor, Tensor]], starts: Tensor, maxiter: int
    ) -> Tensor:
        """Minimize a loss over the space, from several starting points at once.

        Args:
            loss: Maps `n x d` normalized points to the sum of their losses and its gradient.
            starts: The `n x d` normalized starting points.
            maxiter: The maximum number of iterations.

        Returns:
            The `n x d` feasible normalized minimizers.
        """
        lower = starts.new_zeros(())
        upper = starts.new_ones(())
        linear_bounds = self._linear_bounds if self.has_constraints else None
        unit_X, _ = minimize_in_box(loss, starts, lower, upper, linear_bounds, maxiter=maxiter)
        return self.project_normalized(unit_X)
