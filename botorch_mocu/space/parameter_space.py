"""The search space of a campaign: named parameters, and constraints between them."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import override

import numpy as np
import pandas as pd
import torch

from botorch_mocu.numerics.sampling import draw_sobol
from botorch_mocu.space.milp import find_nearest_feasible_point
from botorch_mocu.space.parameter_constraints import (
    EmptySpaceError,
    ParameterConstraints,
    Rule,
    enumerate_feasible_points,
)
from botorch_mocu.space.parameters import Parameter
from botorch_mocu.space.search_space import SearchSpace

# Up to this size every point is scored, which is exact. Larger spaces are sampled and searched.
MAX_ENUMERATED_POINTS = 10_000

# Sampling.
# With this many values a parameter's end points are rarely sampled, unless its range is widened.
_MIN_VALUES_TO_WIDEN = 20
# The widening on each side, as a fraction of the range. Samples there are clipped to the boundary.
_BOUNDARY_MARGIN = 0.05
# With fewer distinct feasible points, the random walk gets more starting points from the MILP.
_MIN_DISTINCT_POINTS = 24
# MILP solves are slow, so the first attempt makes only this many.
_NUM_INITIAL_SOLVES = 2
# The random walk lengthens with the number of constrained parameters, up to a cap on its cost.
_MIN_WALK_STEPS = 8
_WALK_STEPS_PER_PARAMETER = 2
_MAX_WALK_STEPS = 56
# As a fraction of the range. The walk needs long steps to mix, and no fine ones.
_MIN_WALK_STEP_SIZE = 0.1

# Mutation.
# As a fraction of the range. Small enough to refine an optimum in the evolutionary search.
_MIN_MUTATION_STEP_SIZE = 0.002
# One parameter always mutates, and each does with probability `_MUTATION_RATE / d`.
_MUTATION_RATE = 0.7
# The fraction of mutations that zero or swap mixture components, which small steps rarely do.
_STRUCTURAL_MUTATION_PROBABILITY = 0.2
# Of those, swaps and removals are equally probable.
_SWAP_PROBABILITY = 0.5

# Repair.
# Each round retries with other random parameters. Points that remain infeasible are discarded.
_NUM_REPAIR_ROUNDS = 6
# The last two rounds keep additional digits, in case no value of default precision is feasible.
_FIRST_HIGH_PRECISION_ROUND = _NUM_REPAIR_ROUNDS - 2
# A parameter that repairs one constraint is chosen for another only if there is no alternative.
_REUSE_PRIORITY = 1e-9
# Relative. Regularizes the Gram matrix of inactive or linearly dependent constraints.
_GRAM_JITTER = 1e-14
# Avoids a division by zero for a constraint on fixed parameters.
_MIN_POSITIVE = 1e-300
# Avoids 0 / 0 for a point that is already at the vertex.
_MIN_DISTANCE = 1e-100


class ParameterSpace(SearchSpace[np.ndarray]):
    """The product of named parameters, restricted by constraints.

    A large constrained space is explored by random mutations, each followed by a repair of the
    constraints that it violates.

    Attributes:
        names: The `d` parameter names, in column order.
        parameters: The `d` parameters.
        constraints: The constraints between them.
    """

    def __init__(
        self, parameters: Mapping[Hashable, Parameter], constraints: ParameterConstraints
    ) -> None:
        self.names = list(parameters)
        self.parameters = list(parameters.values())
        self.constraints = constraints
        bounds = [(parameter.low, parameter.high) for parameter in self.parameters]
        self._low, self._high = np.array(bounds).T
        self._is_variable = np.array([parameter.num_values > 1 for parameter in self.parameters])
        self._allows_zero = np.array(
            [parameter.round_values(np.zeros(1))[0] == 0 for parameter in self.parameters]
        )
        # Mixture components usually have equal parameters, which are processed in one call.
        self._columns_by_parameter: dict[Parameter, list[int]] = {}
        for column, parameter in enumerate(self.parameters):
            self._columns_by_parameter.setdefault(parameter, []).append(column)

    @override
    def enumerate_points(self) -> np.ndarray | None:
        return self._all_points

    @cached_property
    def _all_points(self) -> np.ndarray | None:
        X = enumerate_feasible_points(self.parameters, self.constraints, MAX_ENUMERATED_POINTS)
        if X is not None and not len(X):
            raise EmptySpaceError
        return X

    @override
    def is_feasible(self, X: np.ndarray) -> np.ndarray:
        return self.constraints.is_feasible(X)

    def to_frame(self, X: np.ndarray) -> pd.DataFrame:
        """Convert `n x d` points to a data frame with the user's names, categories and dtypes."""
        columns = zip(self.names, self.parameters, X.T, strict=True)
        return pd.DataFrame({name: parameter.to_user_values(x) for name, parameter, x in columns})

    @override
    def sample_points(self, n: int, seed: int) -> np.ndarray:
        """Sample up to `n` distinct points, as sorted rows.

        Unconstrained parameters follow a Sobol sequence, and constrained ones a random walk.
        """
        generator = np.random.default_rng(seed)
        X = self._sample_box(n, seed)
        is_constrained = self.constraints.is_constrained
        if not is_constrained.any():
            return np.unique(X, axis=0)
        num_steps = _MIN_WALK_STEPS + _WALK_STEPS_PER_PARAMETER * is_constrained.sum()
        walkers = self._repair_points(X, np.zeros(X.shape, bool), generator)
        walkers = walkers[self.is_feasible(walkers)]
        # The second attempt runs only if the first reaches too few distinct points.
        for num_solves, is_last in ((_NUM_INITIAL_SOLVES, False), (_MIN_DISTINCT_POINTS, True)):
            if len(walkers) < _MIN_DISTINCT_POINTS:
                solutions = self._solve_for_feasible_points(X[:num_solves], generator)
                walkers = np.concatenate([walkers, solutions])
            if not len(walkers):
                continue
            walkers = np.resize(walkers, X.shape)
            for _ in range(min(num_steps, _MAX_WALK_STEPS)):
                walkers = self.mutate_points(
                    walkers, generator, _MIN_WALK_STEP_SIZE, is_constrained
                )
            _, distinct_rows = np.unique(walkers[:, is_constrained], axis=0, return_index=True)
            if len(distinct_rows) >= _MIN_DISTINCT_POINTS or is_last:
                walkers = self._move_inward(walkers, X, generator)
                return np.unique(np.where(is_constrained, walkers, X), axis=0)
            walkers = walkers[distinct_rows]
        raise EmptySpaceError(
            "The search found no design that meets the constraints, though there may be one. "
            "List the candidates in the table instead of giving ranges."
        )

    def _sample_box(self, n: int, seed: int) -> np.ndarray:
        """Sample `n x d` valid values from a Sobol sequence, ignoring the constraints."""
        unit_X = draw_sobol(n, len(self.names), seed, torch.device("cpu")).numpy()
        columns = []
        for parameter, unit_x in zip(self.parameters, unit_X.T, strict=True):
            if parameter.num_values >= _MIN_VALUES_TO_WIDEN:
                unit_x = (1 + 2 * _BOUNDARY_MARGIN) * unit_x - _BOUNDARY_MARGIN
            columns.append(parameter.unnormalize(unit_x))
        return np.column_stack(columns)

    def _move_inward(
        self, X: np.ndarray, unconstrained_X: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        """Redistribute the points that repairs have accumulated on linear inequality boundaries.

        Args:
            X: `n x d` feasible points.
            unconstrained_X: `n x d` samples from the box. As many points leave a boundary as
                there are samples that violate it.
            generator: The source of the step lengths.

        Returns:
            `n x d` feasible points.
        """
        constraints = self.constraints
        X = X.copy()
        is_counted = constraints.weights[constraints.is_cardinality].any(0)
        violations = constraints.compute_violations(unconstrained_X)
        is_inequality = ~constraints.is_cardinality & (constraints.lower < constraints.upper)
        is_inequality[list(constraints.gates)] = False
        for k in np.flatnonzero(is_inequality):
            for sign, opposite_bound in ((1, constraints.lower[k]), (-1, constraints.upper[k])):
                weights = sign * constraints.weights[k]
                rows = np.argsort(-X @ weights, kind="stable")
                rows = rows[: (sign * violations[:, k] > 0).sum()]
                original = X[rows]
                is_movable = (weights != 0) & ~(is_counted & (original == 0))
                direction = (np.where(weights > 0, self._low, self._high) - original) * is_movable
                slack = original @ weights - sign * opposite_bound
                max_step = slack.clip(0) / (-direction @ weights).clip(_MIN_DISTANCE)
                # The density falls linearly toward the vertex, near which the region is narrow.
                step = max_step.clip(max=1) * (1 - np.sqrt(generator.random(len(rows))))
                proposals = original + step[:, None] * direction
                proposals = self._round_changes(proposals, original, generator.random(len(rows)))
                proposals = self._repair_points(proposals, is_movable, generator)
                X[rows] = np.where(self.is_feasible(proposals)[:, None], proposals, original)
        return X

    def _solve_for_feasible_points(
        self, targets: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        """Find up to `n` feasible points near `n x d` `targets`, with one MILP for each."""
        solutions = []
        for target in targets:
            solution = find_nearest_feasible_point(self.parameters, self.constraints, target)
            if solution is None:
                break
            solutions.append(solution)
        X = np.reshape(solutions, (-1, len(self.names)))
        # The solver's tolerance is looser than that of `is_feasible`.
        X = self._repair_points(X, np.zeros(X.shape, bool), generator, _FIRST_HIGH_PRECISION_ROUND)
        return X[self.is_feasible(X)]

    def mutate_points(
        self,
        X: np.ndarray,
        generator: np.random.Generator,
        min_step_size: float = _MIN_MUTATION_STEP_SIZE,
        is_mutable: np.ndarray | bool = True,
    ) -> np.ndarray:
        """Change a few random parameters of each point, and repair the constraints with others.

        Args:
            X: `n x d` feasible points.
            generator: The source of randomness.
            min_step_size: The standard deviation of a normalized step is log-uniform between
                this and 1.
            is_mutable: A `d` mask of the parameters that may be chosen for a step.

        Returns:
            `n x d` feasible points. A point whose repair fails is returned unchanged.
        """
        n, d = X.shape
        priorities = generator.random((n, d)) * (self._is_variable & is_mutable)
        is_mutated = priorities == priorities.max(1, keepdims=True)
        is_mutated |= priorities > 1 - _MUTATION_RATE / d
        steps = generator.standard_normal((n, d)) * min_step_size ** generator.random((n, 1))
        proposals = X.copy()
        for parameter, cells in self._group_cells(is_mutated):
            step = steps[cells]
            if parameter.is_numeric:
                # A shorter step than the grid spacing could round back to the same value.
                step = np.copysign(np.maximum(np.abs(step), 1 / parameter.num_values), step)
                unit_x = parameter.normalize(X[cells]) + step
            else:
                unit_x = generator.random(len(step))
            proposals[cells] = parameter.unnormalize(unit_x)
        is_constrained = self.constraints.is_constrained
        if not is_constrained.any():
            return proposals

        # In some rows, instead set the `first` component to zero or swap it with the `second`.
        rows = np.flatnonzero(generator.random(n) < _STRUCTURAL_MUTATION_PROBABILITY)
        first, second = generator.choice(np.flatnonzero(is_constrained), (2, len(rows)))
        is_swap = generator.random(len(rows)) < _SWAP_PROBABILITY
        proposals[rows] = X[rows]
        proposals[rows, second] = X[rows, np.where(is_swap, first, second)]
        proposals[rows, first] = X[rows, second] * is_swap
        proposals[rows] = self._round_changes(proposals[rows], X[rows], np.full(len(rows), 0.5))
        is_mutated[rows] = False
        is_mutated[rows, first] = True

        proposals = self._repair_points(proposals, is_mutated, generator)
        return np.where(self.is_feasible(proposals)[:, None], proposals, X)

    def repair_around(
        self, X: np.ndarray, fixed_columns: list[int], generator: np.random.Generator
    ) -> np.ndarray:
        """Make `n x d` points feasible with their `fixed_columns` unchanged, or else drop them."""
        is_fixed = np.zeros(X.shape, bool)
        is_fixed[:, fixed_columns] = True
        repaired = self._repair_points(X, is_fixed, generator)
        return repaired[self.is_feasible(repaired) & ((repaired == X) | ~is_fixed).all(1)]

    def _group_cells(
        self, mask: np.ndarray
    ) -> Iterator[tuple[Parameter, tuple[np.ndarray, np.ndarray]]]:
        """Yield each distinct parameter, with the indices of its cells in the `n x d` `mask`."""
        for parameter, columns in self._columns_by_parameter.items():
            rows, column_indices = mask[:, columns].nonzero()
            if len(rows):
                yield parameter, (rows, np.take(columns, column_indices))

    def _round_changes(
        self, X: np.ndarray, original: np.ndarray, offsets: np.ndarray, high_precision: bool = False
    ) -> np.ndarray:
        """Round in-place the cells of `n x d` `X` that differ from `original`, by `n` `offsets`."""
        for parameter, cells in self._group_cells(original != X):
            X[cells] = parameter.round_values(X[cells], offsets[cells[0]], high_precision)
        return X

    def _repair_points(
        self,
        X: np.ndarray,
        is_fixed: np.ndarray,
        generator: np.random.Generator,
        first_round: int = 0,
    ) -> np.ndarray:
        """Repair each violated constraint by changing a randomly chosen parameter.

        Args:
            X: `n x d` points with valid values.
            is_fixed: An `n x d` mask of the values to keep if possible.
            generator: The source of randomness.
            first_round: The index of the repair round to start from.

        Returns:
            `n x d` points, of which some may still be infeasible.
        """
        X = X.copy()
        is_cardinality = self.constraints.is_cardinality
        for round_index in range(first_round, _NUM_REPAIR_ROUNDS):
            rows = np.flatnonzero(~self.is_feasible(X))
            if not len(rows):
                break
            points = X[rows]
            priorities = generator.random(points.shape) * ~is_fixed[rows] * self._is_variable
            for rule in self.constraints.rules:
                self._repair_rule(points, rule, priorities, generator)
            for k in np.flatnonzero(is_cardinality).tolist():
                self._repair_cardinality(points, k, priorities, generator)
            if not is_cardinality.all():
                corrected = points + self._compute_linear_correction(points, priorities)
                # Stochastic rounding, except in the last round.
                if round_index < _NUM_REPAIR_ROUNDS - 1:
                    offsets = generator.random(len(rows))
                else:
                    offsets = np.full(len(rows), 0.5)
                high_precision = round_index >= _FIRST_HIGH_PRECISION_ROUND
                points = self._round_changes(corrected, points, offsets, high_precision)
            X[rows] = points
        return X

    def _repair_rule(
        self, X: np.ndarray, rule: Rule, priorities: np.ndarray, generator: np.random.Generator
    ) -> None:
        """Sample a parameter anew in the `n x d` points that violate `rule`, in-place.

        That parameter has the highest of the `n x d` `priorities`, which is then set to 0, so that
        the repair of other constraints leaves it unchanged.
        """
        rows = np.flatnonzero(~rule.is_satisfied(X))
        if not (len(rows) and rule.samplers):
            return
        columns = np.array(list(rule.samplers))
        chosen = columns[priorities[rows][:, columns].argmax(1)]
        for j, sample_values in rule.samplers.items():
            selected = rows[chosen == j]
            X[selected, j] = sample_values(X[selected], generator.random(len(selected)))
            priorities[selected, j] = 0

    def _repair_cardinality(
        self, X: np.ndarray, k: int, priorities: np.ndarray, generator: np.random.Generator
    ) -> None:
        """Set parameters to zero or to nonzero values until cardinality constraint `k` holds.

        Args:
            X: `n x d` points, modified in-place.
            k: The index of the constraint.
            priorities: `n x d` non-negative numbers. The highest in a row are changed first.
            generator: The source of the nonzero values.
        """
        violations = self.constraints.compute_violations(X)[:, k, None]
        is_eligible = np.where(violations > 0, (X != 0) & self._allows_zero, X == 0)
        is_eligible &= self.constraints.weights[k] > 0
        ranks = (-priorities * is_eligible).argsort(1).argsort(1)
        is_chosen = is_eligible & (ranks < np.abs(violations))
        X[is_chosen & (violations > 0)] = 0
        for parameter, cells in self._group_cells(is_chosen & (violations < 0)):
            # Squaring favors small values, which perturb the linear constraints less.
            X[cells] = parameter.unnormalize(generator.random(len(cells[0])) ** 2)

    def _compute_linear_correction(self, X: np.ndarray, priorities: np.ndarray) -> np.ndarray:
        """Compute the minimum-norm change that satisfies the linear constraints.

        One parameter is selected for each active constraint: a violated one, or an equality.

        Args:
            X: `n x d` points.
            priorities: `n x d` non-negative numbers. The highest eligible one is selected.

        Returns:
            The `n x d` change, before rounding.
        """
        constraints = self.constraints
        is_linear = ~constraints.is_cardinality
        violations = constraints.compute_violations(X)[:, is_linear]
        weights = constraints.weights[is_linear]
        is_equality = (constraints.lower == constraints.upper) & constraints.find_applicable(X)
        is_active = (violations != 0) | is_equality[:, is_linear]
        # A zero must stay zero if one of its cardinality constraints is at its upper bound.
        is_saturated = constraints.compute_totals(X) >= constraints.upper
        is_saturated &= constraints.is_cardinality & constraints.find_applicable(X)
        priorities = priorities * ~((is_saturated @ constraints.weights > 0) & (X == 0))

        is_selected = np.zeros(X.shape, bool)
        rows = np.arange(len(X))
        for k, coefficients in enumerate(weights):
            direction = -violations[:, k, None] * coefficients
            can_move = np.where(direction > 0, self._high > X, (self._low < X) | (direction == 0))
            scores = priorities * (coefficients != 0) * can_move
            scores = scores * np.where(is_selected, _REUSE_PRIORITY, 1)
            is_selected[rows, scores.argmax(1)] |= is_active[:, k] & scores.any(1)

        span = self._high - self._low
        row_norms = (np.abs(weights) @ span).clip(_MIN_POSITIVE)
        matrix = weights * span / row_norms[:, None] * is_active[..., None] * is_selected[:, None]
        gram = matrix @ matrix.swapaxes(1, 2)
        jitter = _GRAM_JITTER * gram.max((1, 2), keepdims=True) + _MIN_POSITIVE
        gram += np.eye(len(weights)) * jitter
        multipliers = np.linalg.solve(gram, (violations / row_norms * matrix.any(-1))[..., None])
        return -(matrix * multipliers).sum(1) * span
