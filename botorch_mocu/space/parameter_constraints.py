"""Linear, cardinality and conditional constraints on parameters, and enumeration under them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from botorch_mocu.exceptions import InputError
from botorch_mocu.space.parameters import Parameter

#: Maps `n x d` points to an `n` mask.
Predicate = Callable[[np.ndarray], np.ndarray]

# Relative to the magnitude of the terms. Smaller violations of a sum are rounding error.
_FEASIBILITY_TOLERANCE = 1e-11
# Looser, so that pruning never discards a point that the final feasibility test would accept.
_PRUNING_TOLERANCE = 1e3 * _FEASIBILITY_TOLERANCE
# Bounds the memory of one enumeration step before pruning, as a multiple of `max_points`.
_MAX_EXPANSION_FACTOR = 100


class EmptySpaceError(InputError):
    """The constraints leave no point, or none that the search can find."""

    def __init__(self, message: str = "No design meets the constraints.") -> None:
        super().__init__(message)


class Rule(NamedTuple):
    """A constraint of any form, which is repaired by sampling a parameter anew.

    Attributes:
        is_satisfied: The test.
        columns: The parameters that it depends on.
        samplers: For each parameter that may repair it, a map from `n x d` points and `n` uniform
            samples to `n` new values.
    """

    is_satisfied: Predicate
    columns: Sequence[int]
    samplers: Mapping[int, Callable[[np.ndarray, np.ndarray], np.ndarray]]


@dataclass(frozen=True, eq=False)
class ParameterConstraints:
    """`r` constraints on `d` parameters, of the form `lower <= total <= upper`.

    The total is `weights @ x` for a linear constraint, and `weights @ (x != 0)` for a cardinality
    constraint. One with an entry in `gates` applies only where that holds. All `rules` apply too.
    """

    weights: np.ndarray  # r x d
    lower: np.ndarray  # r
    upper: np.ndarray  # r
    is_cardinality: np.ndarray  # r
    gates: Mapping[int, Predicate] = field(default_factory=dict)
    rules: Sequence[Rule] = ()

    @cached_property
    def is_constrained(self) -> np.ndarray:
        """A `d` mask of the parameters that occur in a constraint."""
        mask = np.asarray(self.weights.any(0))
        mask[[j for rule in self.rules for j in rule.columns]] = True
        return mask

    @property
    def unconditional_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The `r` lower and upper limits that hold everywhere: infinite for a gated constraint."""
        is_gated = np.isin(np.arange(len(self.lower)), list(self.gates))
        return np.where(is_gated, -np.inf, self.lower), np.where(is_gated, np.inf, self.upper)

    def find_applicable(self, X: np.ndarray) -> np.ndarray:
        """Return the `n x r` mask of the constraints that apply to each of `n x d` points."""
        mask = np.ones((len(X), len(self.lower)), bool)
        for k, gate in self.gates.items():
            mask[:, k] = gate(X)
        return mask

    def compute_totals(self, X: np.ndarray) -> np.ndarray:
        """Compute the `n x r` totals of `n x d` points."""
        return np.where(self.is_cardinality, (X != 0) @ self.weights.T, X @ self.weights.T)

    def compute_violations(self, X: np.ndarray) -> np.ndarray:
        """Compute the signed constraint violations.

        Args:
            X: `n x d` points.

        Returns:
            `n x r` distances: positive above `upper`, negative below `lower`, and otherwise zero.
        """
        totals = self.compute_totals(X)
        violations = totals - totals.clip(self.lower, self.upper)
        violations = np.where(self.lower > self.upper, 1, violations) * self.find_applicable(X)
        tolerances = _FEASIBILITY_TOLERANCE * np.abs(X) @ np.abs(self.weights.T)
        return violations * (np.abs(violations) > tolerances * ~self.is_cardinality)

    def is_feasible(self, X: np.ndarray) -> np.ndarray:
        """Test `n x d` points against all constraints, giving an `n` mask."""
        mask = ~self.compute_violations(X).any(-1)
        for rule in self.rules:
            mask &= rule.is_satisfied(X)
        return mask


def enumerate_feasible_points(
    parameters: Sequence[Parameter], constraints: ParameterConstraints, max_points: int
) -> np.ndarray | None:
    """Enumerate breadth-first, pruning partial assignments whose totals cannot become feasible.

    Args:
        parameters: The `d` parameters.
        constraints: The constraints between them.
        max_points: The maximum number of partial or complete assignments.

    Returns:
        All `n x d` feasible points, or None if `max_points` is exceeded.
    """
    if any(parameter.num_values > max_points for parameter in parameters):
        return None
    # For each parameter, the `num_values x r` contributions of its values to the totals.
    terms = []
    for parameter, weights in zip(parameters, constraints.weights.T, strict=True):
        values = parameter.grid[:, None]
        terms.append(np.where(constraints.is_cardinality, values != 0, values) * weights)
    # Constrained parameters come first, so that pruning precedes the free combinations.
    order = np.argsort(~constraints.is_constrained, kind="stable").tolist()
    tolerances = _PRUNING_TOLERANCE * sum(np.abs(term).max(0) for term in terms)
    lower, upper = constraints.unconditional_limits
    assignments = np.zeros((1, 0), int)
    totals = np.zeros((1, len(constraints.lower)))
    for num_assigned, j in enumerate(order, start=1):
        if len(assignments) * len(terms[j]) > _MAX_EXPANSION_FACTOR * max_points:
            return None
        totals = totals[:, None] + terms[j]
        min_remaining = sum(terms[k].min(0) for k in order[num_assigned:])
        max_remaining = sum(terms[k].max(0) for k in order[num_assigned:])
        can_meet_upper = totals + min_remaining <= upper + tolerances
        can_meet_lower = totals + max_remaining >= lower - tolerances
        rows, value_indices = (can_meet_upper & can_meet_lower).all(-1).nonzero()
        if len(rows) > max_points:
            return None
        assignments = np.column_stack([assignments[rows], value_indices])
        totals = totals[rows, value_indices]
    X = np.column_stack(
        [parameter.grid[assignments[:, order.index(j)]] for j, parameter in enumerate(parameters)]
    )
    return X[constraints.is_feasible(X)]
