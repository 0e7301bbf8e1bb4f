"""Translate a campaign's constraints and `active_when` conditions to a `ParameterSpace`'s."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.columns import INACTIVE_LEVEL, DesignColumns, is_one_of
from botorch_mocu.campaign.domain import (
    CardinalityConstraint,
    ConditionalConstraint,
    Constraint,
    LinearConstraint,
    MembershipConstraint,
    to_category_levels,
)
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.space.parameter_constraints import (
    EmptySpaceError,
    ParameterConstraints,
    Predicate,
    Rule,
)
from botorch_mocu.space.parameters import ChoiceParameter, Parameter

GRID_RTOL = 1e-9  # Absorbs rounding error only: any larger offset is a different value.
MAX_TABULATED_VALUES = 1000  # A test of one parameter with so few values is evaluated only once.


def get_feature_values(parameter: Parameter, x: np.ndarray) -> np.ndarray:
    """Convert `n` values of a parameter to floats or to category levels."""
    if parameter.is_numeric:
        return x
    assert isinstance(parameter, ChoiceParameter)
    return np.array(to_category_levels(parameter.values), object)[x.astype(int)]


def find_allowed_values(parameter: Parameter, values: Sequence[object]) -> np.ndarray:
    """Return the parameter's values, or category indices, that are among the user's `values`."""
    if isinstance(parameter, ChoiceParameter):
        return parameter.grid[is_one_of(get_feature_values(parameter, parameter.grid), values)]
    numbers = np.unique(pd.to_numeric(list(values), errors="coerce"))
    numbers = numbers[~np.isnan(numbers)].astype(float)
    rounded = parameter.round_values(numbers, high_precision=True)
    return numbers[np.isclose(rounded, numbers, rtol=GRID_RTOL, atol=0)]


class ConstraintBuilder:
    """Collects the linear rows, their gates, and the rules of a search space."""

    def __init__(self, parameters: Mapping[Hashable, Parameter], settings: Settings) -> None:
        self._parameters = parameters
        self._names = list(parameters)
        self._settings = settings
        self._rows: list[list[float]] = []
        self._gates: dict[int, Predicate] = {}
        self._rules: list[Rule] = []

    def build_constraints(self) -> ParameterConstraints:
        """Return the constraints that have been added."""
        matrix = np.reshape(self._rows, (-1, len(self._names) + 3))
        *weights, lower, upper, is_cardinality = matrix.T.astype(float)
        return ParameterConstraints(
            np.transpose(weights), lower, upper, is_cardinality > 0, self._gates, self._rules
        )

    def add_activity(self, name: Hashable, active_parameter: Parameter) -> None:
        """Require that a factor lies in its range where it is active, and is empty elsewhere."""
        j = self._names.index(name)
        parameter = self._parameters[name]
        is_active = self._compile_conditions(self._settings.activity_conditions[name])
        (inactive_value,) = find_allowed_values(
            parameter, [0 if parameter.is_numeric else INACTIVE_LEVEL]
        )
        is_valid_if_active = parameter is active_parameter

        def is_satisfied(X: np.ndarray) -> np.ndarray:
            is_empty = X[:, j] == inactive_value
            return np.where(is_active(X), ~is_empty | is_valid_if_active, is_empty)

        def sample_values(X: np.ndarray, unit_x: np.ndarray) -> np.ndarray:
            # The inactive level is the first, so it shifts the indices of the other categories.
            values = active_parameter.unnormalize(unit_x) + (0 if parameter.is_numeric else 1)
            return np.where(is_active(X), values, inactive_value)

        self._rules.append(Rule(is_satisfied, self._find_columns([name]), {j: sample_values}))

    def add_constraint(self, constraint: Constraint, when: tuple[Constraint, ...] = ()) -> None:
        """Add an input constraint, which applies only to the points that meet all of `when`."""
        if isinstance(constraint, ConditionalConstraint):
            for consequence in constraint.then:
                self.add_constraint(consequence, constraint.when)
            return
        name, *other_names = constraint.columns
        is_counted = isinstance(constraint, CardinalityConstraint)
        if not (other_names or is_counted):
            when += self._settings.activity_conditions.get(name, ())
        is_direct = set(constraint.columns) <= set(self._names)
        is_row = is_direct and not isinstance(constraint, MembershipConstraint)
        full_constraint = ConditionalConstraint(when, (constraint,))
        columns = self._find_columns(full_constraint.columns)
        is_satisfied = self._compile_test(
            full_constraint.columns, lambda c: c.satisfies(full_constraint)
        )
        if is_row and (other_names or is_counted or not when):
            assert not isinstance(constraint, MembershipConstraint)
            if when:
                self._gates[len(self._rows)] = self._compile_conditions(when)
                self._rules.append(Rule(lambda X: np.ones(len(X), bool), columns, {}))
            self._add_row(constraint, is_conditional=bool(when))
        elif is_direct:
            is_met = self._compile_test([name], lambda c: c.satisfies(constraint))
            applies = self._compile_conditions(when)
            samplers = {self._names.index(name): self._build_sampler(constraint)}
            self._rules.append(Rule(lambda X: is_met(X) | ~applies(X), columns, samplers))
        else:  # A computed column has no inverse, so any of its inputs is sampled anew.
            samplers = {
                j: partial(_sample_between, self._parameters[self._names[j]], 0, 1)
                for j in self._find_columns(constraint.columns)
            }
            self._rules.append(Rule(is_satisfied, columns, samplers))

    def _add_row(
        self, constraint: LinearConstraint | CardinalityConstraint, is_conditional: bool
    ) -> None:
        limits = constraint.limits
        if limits.lower > limits.upper and not is_conditional:
            raise EmptySpaceError
        coefficients: Mapping[Hashable, float] = dict.fromkeys(constraint.columns, 1)
        if isinstance(constraint, LinearConstraint):
            coefficients = constraint.coefficients
        weights = [coefficients.get(name, 0) for name in self._names]
        is_cardinality = isinstance(constraint, CardinalityConstraint)
        self._rows.append([*weights, limits.lower, limits.upper, is_cardinality])

    def _build_sampler(
        self, constraint: Constraint
    ) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Build a sampler of the values that a constraint on one parameter allows, if any does."""
        parameter = self._parameters[constraint.columns[0]]
        if isinstance(constraint, MembershipConstraint):
            values = find_allowed_values(parameter, constraint.values)
        else:
            assert isinstance(constraint, LinearConstraint)
            (coefficient,) = constraint.coefficients.values()
            limits = np.array([constraint.limits.lower, constraint.limits.upper]) / (
                coefficient or 1
            )
            values = find_allowed_values(parameter, [limits[0]] if limits[0] == limits[1] else [])
            if not len(values):
                ends = parameter.normalize(limits.clip(parameter.low, parameter.high))
                return partial(_sample_between, parameter, *ends)
        if not len(values):
            return partial(_sample_between, parameter, 0, 1)
        return lambda X, unit_x: values[(unit_x * len(values)).astype(int)]

    def _find_columns(self, names: Sequence[Hashable]) -> list[int]:
        """Find the parameters that the columns `names` are, or depend on."""
        return [self._names.index(name) for name in self._settings.list_dependencies(names)]

    def _compile_conditions(self, conditions: tuple[Constraint, ...]) -> Predicate:
        names = [name for condition in conditions for name in condition.columns]
        return self._compile_test(names, lambda columns: columns.meets_conditions(conditions))

    def _compile_test(
        self, names: Sequence[Hashable], test: Callable[[DesignColumns], np.ndarray]
    ) -> Predicate:
        """Turn a `test` of the columns `names` into one of points. A search calls it very often."""

        def test_points(X: np.ndarray) -> np.ndarray:
            def read_column(name: Hashable) -> np.ndarray:
                return get_feature_values(self._parameters[name], X[:, self._names.index(name)])

            return test(DesignColumns(read_column, len(X), self._settings))

        columns = self._find_columns(names)
        parameters = [self._parameters[self._names[j]] for j in columns]
        if not columns or math.prod(p.num_values for p in parameters) > MAX_TABULATED_VALUES:
            return test_points
        grids = [parameter.grid for parameter in parameters]
        mesh = np.stack(np.meshgrid(*grids, indexing="ij"), axis=-1)
        points = np.zeros((mesh[..., 0].size, len(self._names)))
        points[:, columns] = mesh.reshape(len(points), -1)
        results = test_points(points).reshape(mesh.shape[:-1])
        midpoints = [(grid[1:] + grid[:-1]) / 2 for grid in grids]
        return lambda X: results[
            tuple(map(np.searchsorted, midpoints, X[:, columns].T, strict=True))
        ]


def _sample_between(
    parameter: Parameter, start: float, end: float, X: np.ndarray, unit_x: np.ndarray
) -> np.ndarray:
    """Map `n` uniform samples to the parameter's values between two normalized positions."""
    return parameter.unnormalize(start + (end - start) * unit_x)
