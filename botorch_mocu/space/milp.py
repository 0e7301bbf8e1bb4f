"""Mixed-integer linear programming, to find a feasible point or prove that there is none."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from botorch_mocu.space.parameter_constraints import EmptySpaceError, ParameterConstraints
from botorch_mocu.space.parameters import ChoiceParameter, Parameter, ZeroOrRangeParameter

# Bounds the branch-and-bound search. Unlike a time limit, a node limit is deterministic.
_MAX_NODES = 20_000
# Loose, because feasibility matters more than the distance to the target.
_MIP_RELATIVE_GAP = 0.5
# The status with which `scipy.optimize.milp` reports an infeasible problem.
_STATUS_INFEASIBLE = 2
# A parameter without a step is rescaled to this magnitude, so that solver tolerances are uniform.
_SCALED_MAGNITUDE = 1000
# Scaled values below the solver's feasibility tolerance are zero.
_ZERO_TOLERANCE = 1e-7
# The fraction of a continuous range from which a value counts as nonzero in a cardinality.
_MIN_NONZERO_FRACTION = 1e-5
# Avoids a division by zero for a parameter whose only value is zero.
_MIN_MAGNITUDE = 1e-300


class _MixedIntegerProgram:
    """A builder for the arguments of `scipy.optimize.milp`."""

    def __init__(self) -> None:
        self._variables: list[tuple[float, float, bool, float]] = []
        self._constraints: list[tuple[Mapping[int, float], float, float]] = []

    def add_variable(
        self, low: float, high: float, is_integer: bool = False, cost: float = 0
    ) -> int:
        """Add a variable with the objective coefficient `cost`, and return its index."""
        self._variables.append((low, high, is_integer, cost))
        return len(self._variables) - 1

    def add_binary_variable(self) -> int:
        """Add a variable that is 0 or 1, and return its index."""
        return self.add_variable(0, 1, is_integer=True)

    def add_constraint(self, terms: Mapping[int, float], lower: float, upper: float) -> None:
        """Bound a weighted sum. `terms` maps variable indices to their coefficients."""
        norm = max(map(abs, terms.values()), default=0) or 1
        scaled_terms = {index: coefficient / norm for index, coefficient in terms.items()}
        self._constraints.append((scaled_terms, lower / norm, upper / norm))

    def find_solution(self) -> np.ndarray | None:
        """Return the values of the variables, or None if the solver stops without a solution."""
        matrix = dok_array((len(self._constraints), len(self._variables)))
        for row, (terms, _, _) in enumerate(self._constraints):
            matrix[row, list(terms)] = list(terms.values())
        low, high, is_integer, costs = zip(*self._variables, strict=True)
        _, lower, upper = zip(*self._constraints, strict=True)
        result = milp(
            costs,
            integrality=is_integer,
            bounds=Bounds(low, high),
            constraints=LinearConstraint(matrix.tocsr(), lower, upper),
            options={"node_limit": _MAX_NODES, "mip_rel_gap": _MIP_RELATIVE_GAP},
        )
        if result.status == _STATUS_INFEASIBLE:
            raise EmptySpaceError
        return result.x


def find_nearest_feasible_point(
    parameters: Sequence[Parameter], constraints: ParameterConstraints, target: np.ndarray
) -> np.ndarray | None:
    """Find a point that is feasible to the solver's tolerance, and near `target` in the L1 norm.

    Args:
        parameters: The `d` parameters.
        constraints: The constraints between them. Gated ones and rules are not enforced.
        target: A `d`-vector of valid values. Those of unconstrained parameters are kept.

    Returns:
        A `d`-vector, or None if the solver reaches its node limit without a solution.

    Raises:
        EmptySpaceError: If the solver proves that the constraints are infeasible.
    """
    lower, upper = constraints.unconditional_limits
    program = _MixedIntegerProgram()
    constraint_terms: list[dict[int, float]] = [{} for _ in constraints.lower]
    scaled_variables = {}
    for j in np.flatnonzero(constraints.is_constrained).tolist():
        parameter = parameters[j]
        scale_factor = _compute_scale_factor(parameter)
        x = _add_parameter(program, parameter, scale_factor, target[j])
        scaled_variables[j] = (x, scale_factor)
        indicators: tuple[int, ...] = ()
        if constraints.weights[constraints.is_cardinality, j].any():
            indicators = _add_sign_indicators(program, parameter, scale_factor, x)
        for k, weight in enumerate(constraints.weights[:, j]):
            if constraints.is_cardinality[k]:
                constraint_terms[k].update(dict.fromkeys(indicators, float(weight)))
            else:
                constraint_terms[k][x] = weight * scale_factor
    for k, terms in enumerate(constraint_terms):
        program.add_constraint(terms, lower[k], upper[k])

    solution = program.find_solution()
    if solution is None:
        return None
    point = target.copy()
    for j, (x, scale_factor) in scaled_variables.items():
        is_nonzero = abs(solution[x]) >= _ZERO_TOLERANCE
        value = solution[x : x + 1] * scale_factor * is_nonzero
        point[j] = parameters[j].round_values(value, high_precision=True)[0]
    return point


def _compute_scale_factor(parameter: Parameter) -> float:
    """Compute the raw value that corresponds to 1 in the program: the step, if there is one."""
    if not isinstance(parameter, ChoiceParameter) and parameter.step:
        return parameter.step
    return max(abs(parameter.low), abs(parameter.high), _MIN_MAGNITUDE) / _SCALED_MAGNITUDE


def _add_parameter(
    program: _MixedIntegerProgram, parameter: Parameter, scale_factor: float, target: float
) -> int:
    """Add the scaled `parameter`, with its distance to `target` as a cost. Return its index."""
    low = parameter.low / scale_factor
    high = parameter.high / scale_factor
    x = program.add_variable(low, high)
    distance = program.add_variable(0, np.inf, cost=1 / (1 + high - low))
    program.add_constraint({x: 1, distance: -1}, -np.inf, target / scale_factor)
    program.add_constraint({x: 1, distance: 1}, target / scale_factor, np.inf)
    if isinstance(parameter, ChoiceParameter):
        one_hot = {program.add_binary_variable(): value / scale_factor for value in parameter.grid}
        program.add_constraint(dict.fromkeys(one_hot, 1), 1, 1)
        program.add_constraint(one_hot | {x: -1}, 0, 0)
    elif isinstance(parameter, ZeroOrRangeParameter):
        is_present = program.add_binary_variable()
        start = parameter.nonzero.low / scale_factor
        width = parameter.nonzero.high / scale_factor - start
        excess = program.add_variable(0, np.inf, is_integer=bool(parameter.step))
        program.add_constraint({x: 1, is_present: -start, excess: -1}, 0, 0)
        program.add_constraint({excess: 1, is_present: -width}, -np.inf, 0)
    elif parameter.step:
        grid_index = program.add_variable(0, parameter.num_values - 1, is_integer=True)
        program.add_constraint({x: 1, grid_index: -1}, low, low)
    return x


def _add_sign_indicators(
    program: _MixedIntegerProgram, parameter: Parameter, scale_factor: float, x: int
) -> tuple[int, int]:
    """Add big-M indicators of `x > 0` and of `x < 0`, and return their indices."""
    positive = program.add_binary_variable()
    negative = program.add_binary_variable()
    low = parameter.low / scale_factor
    high = parameter.high / scale_factor
    min_magnitude = _find_min_nonzero_magnitude(parameter) / scale_factor
    program.add_constraint({x: 1, positive: -max(high, 0), negative: min_magnitude}, -np.inf, 0)
    program.add_constraint({x: 1, positive: -min_magnitude, negative: -min(low, 0)}, 0, np.inf)
    program.add_constraint({positive: 1, negative: 1}, 0, 1)
    return positive, negative


def _find_min_nonzero_magnitude(parameter: Parameter) -> float:
    """Find the smallest absolute value of `parameter`, excluding zero."""
    if isinstance(parameter, ChoiceParameter):
        magnitudes = np.abs(parameter.grid)
    elif isinstance(parameter, ZeroOrRangeParameter):
        magnitudes = np.abs([parameter.nonzero.low, parameter.nonzero.high])
    else:
        step = parameter.step or _MIN_NONZERO_FRACTION * (parameter.high - parameter.low)
        magnitudes = np.abs(parameter.round_values(np.array([-step, 0, step]), high_precision=True))
    return float(magnitudes[magnitudes > 0].min(initial=max(magnitudes.max(), _MIN_MAGNITUDE)))
