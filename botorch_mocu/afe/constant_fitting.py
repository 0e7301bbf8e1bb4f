"""Fitting the constants of many different formulas at once, by variable projection.

The slopes that combine the descriptors are projected out, and Levenberg-Marquardt fits the rest.
Operators are grouped by height and name, so one evaluation of a batch takes a few dozen tensor
calls. Constants are optimized in *normalized units*, in which they are of order 1 for columns of
any magnitude: a rate is per standard deviation of its argument, and a shift is relative to its RMS.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.afe.expressions import Expression, Formula, evaluate_expression, get_arguments
from botorch_mocu.afe.operators import OPERATORS, Domain
from botorch_mocu.numerics.optimize import solve_least_squares

# Close to the square root of machine epsilon, which balances truncation and rounding error.
FINITE_DIFFERENCE_STEP = 1e-7
# The relative loss reduction at which a fit stops; smaller gains do not change the ranking.
CONVERGENCE_TOLERANCE = 1e-4
# The largest step of a normalized constant; longer steps can jump across a pole.
MAX_STEP = 1.5
# A floor on a descriptor's magnitude, so that the zero padding stays zero when it is scaled.
MIN_MAGNITUDE = 1e-140
# A scaled descriptor with a smaller norm after orthogonalization is collinear, and is ignored.
MIN_ORTHOGONAL_NORM = 1e-7

# The height of a node above the precomputed subtrees, and its operator's name.
_GroupKey = tuple[int, str]


class _NodeAddress(NamedTuple):
    group: _GroupKey | None  # `None` for a precomputed subtree, which has no constants.
    offset: int


class _Instruction(NamedTuple):
    """One operator, applied to `G` nodes with consecutive rows in the value buffer."""

    name: str
    first_row: int
    formula_indices: Tensor  # G
    constant_indices: Tensor  # G
    argument_rows: list[Tensor]  # For each argument, G rows of the value buffer.


class ConstantFit(NamedTuple):
    """The fits of `P` formulas with up to `K` constants each, on `n` rows."""

    normalized_constants: Tensor  # P x K
    constants: Tensor  # P x K, in base units.
    residuals: Tensor  # P x n, weighted, and scaled so that the constant model's have norm 1.
    gram: Tensor  # P x K x K: J^T J, with J the Jacobian of the residuals.


def _compute_rms(values: Tensor) -> Tensor:
    """Compute the `... x 1` root mean squares of `... x n` values."""
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True) / values.shape[-1] ** 0.5


def _compute_constant_scale(name: str, arguments: list[Tensor]) -> Tensor | float:
    """Compute the `... x 1` factors from normalized to base units, given `... x n` arguments."""
    if name == "rate":
        return 1 / _compute_rms(arguments[0] - arguments[0].mean(-1, keepdim=True))
    if name == "blend":
        return _compute_rms(arguments[0]) / _compute_rms(arguments[1])
    return _compute_rms(arguments[0]) if name == "shift" else 1.0


class _FormulaCompiler:
    """Splits formulas into precomputed subtrees and groups of nodes that depend on constants."""

    def __init__(self, formulas: Sequence[Formula]) -> None:
        # Row 0 is reserved for zeros, which pad the formulas with fewer descriptors.
        self.precomputed: dict[Expression, int] = {None: 0}
        self.initial_constants: list[list[float]] = [[] for _ in formulas]
        self._groups: dict[_GroupKey, list[tuple[int, int, list[_NodeAddress]]]] = defaultdict(list)
        roots = [
            [self._add_node(tree, i) or self._add_precomputed(tree) for tree in formula.expressions]
            for i, formula in enumerate(formulas)
        ]
        first_rows: dict[_GroupKey | None, int] = {None: 0}
        self.row_count = len(self.precomputed)
        self.instructions: list[_Instruction] = []
        for key in sorted(self._groups):  # Arguments have a lower height, so they come first.
            first_rows[key] = self.row_count
            self.row_count += len(self._groups[key])
            table = [
                [formula_index, constant_index, *(first_rows[g] + i for g, i in arguments)]
                for formula_index, constant_index, arguments in self._groups[key]
            ]
            formula_indices, constant_indices, *argument_rows = torch.tensor(table).T.contiguous()
            self.instructions.append(
                _Instruction(
                    key[1], first_rows[key], formula_indices, constant_indices, argument_rows
                )
            )
        self.root_rows = [[first_rows[g] + i for g, i in addresses] for addresses in roots]

    def _add_node(self, node: Expression, formula_index: int) -> _NodeAddress | None:
        """Add `node` and its subtrees to their groups. Return `None` if it has no constants."""
        arguments = get_arguments(node)
        addresses = [self._add_node(argument, formula_index) for argument in arguments]
        has_constant = bool(arguments) and type(node[-1]) is float
        heights = [address.group[0] for address in addresses if address and address.group]
        if not (has_constant or heights):
            return None
        key = (1 + max(heights, default=0), node[0])
        argument_addresses = [
            address or self._add_precomputed(argument)
            for address, argument in zip(addresses, arguments, strict=True)
        ]
        constants = self.initial_constants[formula_index]
        self._groups[key].append((formula_index, len(constants), argument_addresses))
        if has_constant:
            constants.append(node[-1])
        return _NodeAddress(key, len(self._groups[key]) - 1)

    def _add_precomputed(self, subtree: Expression) -> _NodeAddress:
        return _NodeAddress(None, self.precomputed.setdefault(subtree, len(self.precomputed)))


class FormulaBatch:
    """`P` formulas with up to `K` constants each, compiled for batched evaluation."""

    def __init__(self, formulas: Sequence[Formula], columns: Tensor) -> None:
        """Compile `formulas`, with initial constants in normalized units, for `d x n` columns."""
        compiled = _FormulaCompiler(formulas)
        max_descriptors = max(1, *map(len, compiled.root_rows))
        max_constants = max(1, *map(len, compiled.initial_constants))
        self._instructions = compiled.instructions
        self._root_rows = torch.tensor(
            [rows + [0] * (max_descriptors - len(rows)) for rows in compiled.root_rows]
        ).T.contiguous()
        self._initial_constants = columns.new_tensor(
            [row + [0.0] * (max_constants - len(row)) for row in compiled.initial_constants]
        )
        self._has_intercept = columns.new_tensor([formula.has_intercept for formula in formulas])
        # Each node has its unperturbed values, and then its values with each constant perturbed.
        self._values = columns.new_empty(compiled.row_count, 1 + max_constants, columns.shape[1])
        subtrees = list(compiled.precomputed)[1:]
        precomputed = [0 * columns[0], *(evaluate_expression(tree, columns) for tree in subtrees)]
        self._values[: len(precomputed)] = torch.stack(precomputed).unsqueeze(1)
        directions = torch.cat([columns.new_zeros(1, max_constants), torch.eye(max_constants)])
        self._perturbations = directions * FINITE_DIFFERENCE_STEP

    def fit_constants(self, y: Tensor, sqrt_weights: Tensor, max_iterations: int) -> ConstantFit:
        """Fit every formula's constants by weighted least squares.

        Args:
            y: The `n` target values.
            sqrt_weights: The `n` factors by which the residuals are multiplied.
            max_iterations: The maximum number of Levenberg-Marquardt iterations.

        Returns:
            The constants and residuals of all `P` formulas.
        """
        intercept = sqrt_weights / sqrt_weights.norm()
        target = y / y.abs().max() * sqrt_weights
        target = target / (target - intercept * (intercept @ target)).norm()
        intercepts = (self._has_intercept[:, None] * intercept).unsqueeze(1)
        target = target - intercepts * (intercept @ target)

        def compute_residuals(
            normalized_constants: Tensor, constants_out: Tensor | None = None
        ) -> tuple[Tensor, Tensor]:
            """Map `P x K` constants to `P x n` residuals and their `P x n x K` Jacobians."""
            self._evaluate_nodes(normalized_constants, constants_out)
            basis = [intercepts]
            residuals = target
            for rows in self._root_rows:  # Modified Gram-Schmidt, one descriptor at a time.
                vector = self._values.index_select(0, rows).mul_(sqrt_weights)
                vector.div_(vector[:, :1].abs().amax(-1, keepdim=True).clamp_min(MIN_MAGNITUDE))
                for basis_vector in basis:
                    projection = torch.linalg.vecdot(vector, basis_vector).unsqueeze(-1)
                    vector.addcmul_(basis_vector, projection, value=-1)
                norm = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
                basis.append(vector.div_(norm.masked_fill_(norm < MIN_ORTHOGONAL_NORM, torch.inf)))
                projection = torch.linalg.vecdot(vector, residuals).unsqueeze(-1)
                residuals = residuals.addcmul(vector, projection, value=-1)
            jacobians = (residuals[:, 1:] - residuals[:, :1]).mT / FINITE_DIFFERENCE_STEP
            return residuals[:, 0], jacobians

        normalized_constants, _ = solve_least_squares(
            compute_residuals,
            self._initial_constants,
            max_iterations,
            tolerance=CONVERGENCE_TOLERANCE,
            max_step=MAX_STEP,
        )
        constants = torch.zeros_like(normalized_constants)
        residuals, jacobians = compute_residuals(normalized_constants, constants)
        return ConstantFit(normalized_constants, constants, residuals, jacobians.mT @ jacobians)

    def _evaluate_nodes(self, normalized_constants: Tensor, constants_out: Tensor | None) -> None:
        """Fill the value buffer for `P x K` constants, and `constants_out` with base-unit ones."""
        perturbed = (normalized_constants.unsqueeze(1) + self._perturbations).mT.unsqueeze(-1)
        for name, first_row, formula_indices, constant_indices, argument_rows in self._instructions:
            operator = OPERATORS[name]
            arguments = [self._values.index_select(0, rows) for rows in argument_rows]
            if operator.domain is Domain.NONZERO:
                # A change of sign implies a pole between two rows; the square root makes it NaN.
                minima, maxima = arguments[-1][:, :1].aminmax(dim=-1, keepdim=True)
                arguments[-1].mul_((minima.sign() * maxima.sign()).sqrt())
            if operator.has_constant:
                constant_scale = _compute_constant_scale(name, arguments)
                arguments.append(perturbed[formula_indices, constant_indices] * constant_scale)
                if constants_out is not None:
                    constants_out[formula_indices, constant_indices] = arguments[-1][:, 0, 0]
            end_row = first_row + len(formula_indices)
            self._values[first_row:end_row] = operator.numeric(*arguments)
