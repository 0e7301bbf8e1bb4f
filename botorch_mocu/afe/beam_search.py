"""A beam search over formulas with fitted constants, in which a Q-network ranks the mutations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from botorch_mocu.afe import dqn
from botorch_mocu.afe.constant_fitting import FormulaBatch
from botorch_mocu.afe.description_length import compute_description_length
from botorch_mocu.afe.expressions import (
    Expression,
    Formula,
    collect_columns,
    collect_operators,
    count_constants,
    count_operators,
    evaluate_expression,
    replace_constants,
)
from botorch_mocu.afe.features import FeatureBatch, build_feature
from botorch_mocu.afe.mutations import (
    BINARY_TEMPLATES,
    UNARY_TEMPLATES,
    Mutation,
    MutationType,
    Node,
    apply_mutation,
    generate_simplifications,
    list_nodes,
)
from botorch_mocu.afe.screening import ResidualScreen
from botorch_mocu.afe.settings import BeamSettings
from botorch_mocu.afe.tasks import EXACT_LOSS, RegressionTask

# The number of formulas kept as parents; it trades diversity against depth.
BEAM_WIDTH = 8
# Random mutations succeed rarely, so they are concentrated on fewer parents.
RANDOM_POLICY_PARENT_COUNT = 3
# Mutations fitted in one batch: larger batches amortize overhead, but use older Q-values.
MUTATIONS_PER_STEP = 48
# Each constant adds a finite-difference evaluation to every formula in the batch.
MAX_CONSTANTS = 5
# Only the top-ranked columns are used in mutations, which bounds the cost on wide tables.
MAX_MUTATION_COLUMNS = 10
# Larger than any association statistic, so columns that a formula already uses rank first.
USED_COLUMN_BONUS = 9
# Levenberg-Marquardt iterations for a new formula: enough to rank it, if not to converge.
SEARCH_ITERATIONS = 9
# Iterations for the simplifications after the search, which are compared more closely.
SIMPLIFICATION_ITERATIONS = 2 * SEARCH_ITERATIONS
# Iterations for the final beam, whose constants are reported.
FINAL_ITERATIONS = 4 * SEARCH_ITERATIONS
# Each round applies one simplification, so this bounds how much a final formula can shrink.
MAX_SIMPLIFICATION_ROUNDS = 6
# The prior variance of a normalized constant, which is of order 1.
CONSTANT_PRIOR_VARIANCE = 4
# Caps the nats saved by omitting the intercept, so that fit quality still decides at low noise.
MAX_INTERCEPT_COST = 6
# Fits whose losses agree to this relative tolerance are treated as forms of the same function.
DUPLICATE_LOSS_RTOL = 1e-4
# A formula within this many nats of the best may overtake it once its intercept is removed.
INTERCEPT_RETRY_MARGIN = 12
# Limits the fits spent on those retries in each step.
MAX_INTERCEPT_RETRIES = 8
# Above this relative loss, residuals reflect model error more than the structure of the noise.
MAX_LOSS_FOR_NOISE_MODEL = 0.2
# Predictions may cross 0 by this fraction of their maximum and still count as having one sign.
SIGN_CHANGE_TOLERANCE = 0.02
# Candidate noise floors, relative to the mean prediction; they bound the weights of rows near 0.
RELATIVE_NOISE_FLOORS = (0.003, 0.03, 0.3)
# The log likelihood ratio by which proportional noise must beat homoscedastic noise.
MIN_HETEROSCEDASTIC_GAIN = 4.0


class MutationPool(NamedTuple):
    """The `A` untried mutations of one formula."""

    mutations: Tensor  # A x 4, with the fields of `Mutation`.
    states: Tensor  # A x STATE_SIZE


@dataclass(eq=False)
class FittedFormula:
    """A formula after its constants are fitted."""

    formula: Formula  # With constants in normalized units.
    expressions: tuple[Expression, ...]  # With constants in base units.
    loss: float  # Relative to the constant model.
    cost: float  # The negative log posterior odds against the constant model.
    residual: Tensor  # n, weighted.
    is_simplified: bool = False  # Whether its simplifications have been tried.
    mutation_pool: MutationPool | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        return list_nodes(self.formula.expressions)


class _Proposal(NamedTuple):
    parent: FittedFormula
    child: Formula
    state: Tensor  # STATE_SIZE


def _create_constant_model(residual: Tensor) -> FittedFormula:
    """Create the formula without descriptors, given its `n` weighted residuals."""
    return FittedFormula(Formula(()), (), loss=1.0, cost=0.0, residual=residual, is_simplified=True)


def _enumerate_mutations(mutation_type: MutationType, *index_sets: Any) -> Tensor:
    """Form all `A x 4` combinations of some template indices, node indices and column indices."""
    axes = [[int(mutation_type)], *index_sets]
    product = torch.cartesian_prod(*(torch.as_tensor(axis, dtype=torch.long) for axis in axes))
    return product.view(-1, len(Mutation._fields))


class BeamSearch:
    """An anytime search for a formula: call `run_step` repeatedly, then `finalize_beam`.

    Attributes:
        beam: The lowest-cost formulas that are defined on the whole domain, in order of cost.
        sqrt_weights: The `n` factors by which the residuals are multiplied.
        fit_count: The number of formulas fitted so far.
    """

    def __init__(
        self,
        columns: FeatureBatch,
        y: Tensor,
        settings: BeamSettings,
        q_function: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """Start from the constant model.

        Args:
            columns: The non-constant primary features.
            y: The `n` target values.
            settings: The space of formulas, and the random seed.
            q_function: Maps `A x STATE_SIZE` states to `A` values. If `None`, mutations are
                chosen uniformly at random.
        """
        self._columns = columns
        self._task = RegressionTask(y)
        self._settings = settings
        self._q_function = q_function
        self._generator = torch.Generator().manual_seed(settings.seed)
        # Constant columns have been dropped, but expressions use the original column indices.
        self._column_values = y.new_zeros(max(columns.expressions) + 1, len(y))
        self._column_values[columns.expressions] = columns.values
        self._operators = set(settings.operators)
        self._unary_indices = self._find_allowed([template(0) for template in UNARY_TEMPLATES])
        self._binary_indices = self._find_allowed([template(0, 1) for template in BINARY_TEMPLATES])
        self._visited: set[tuple[frozenset[Expression], bool]] = set()
        self._intercept_retries: list[Formula] = []
        self._constant_model = _create_constant_model(y - y.mean())
        self.beam = [self._constant_model]
        self.sqrt_weights = torch.ones_like(y)
        self.fit_count = 0

    def run_step(
        self, seed_sets: Sequence[Sequence[Expression]] = ()
    ) -> list[tuple[Tensor, FittedFormula]]:
        """Fit one batch of mutations and simplifications, and update the beam.

        Args:
            seed_sets: Descriptor sets from another search, to be fitted as well.

        Returns:
            For each mutation, its state of length `STATE_SIZE` and the fitted child.
        """
        self._update_noise_weights()
        proposals = self._propose_mutations()
        other_formulas = self._propose_simplifications()
        other_formulas += filter(self._register_formula, map(Formula, map(tuple, seed_sets)))
        if not proposals and not other_formulas:
            return []
        fits = self._fit_formulas([proposal.child for proposal in proposals] + other_formulas)
        children = list(zip(proposals, fits, strict=False))
        # A child that is clearly worse than its parent would only displace other lineages.
        competitive_children = [
            fit
            for proposal, fit in children
            if fit.cost < proposal.parent.cost + 1 or proposal.parent.loss == 1
        ]
        self._update_beam(competitive_children + fits[len(proposals) :])
        max_retry_cost = self.beam[0].cost + INTERCEPT_RETRY_MARGIN
        retries = [fit for fit in fits if fit.cost < max_retry_cost and fit.formula.has_intercept]
        retries.sort(key=lambda fit: fit.cost)
        self._intercept_retries = [
            fit.formula._replace(has_intercept=False) for fit in retries[:MAX_INTERCEPT_RETRIES]
        ]
        return [(proposal.state, fit) for proposal, fit in children]

    def finalize_beam(
        self, formulas: list[Formula], seed_sets: Sequence[Sequence[Expression]]
    ) -> None:
        """Add `formulas` and `seed_sets`, simplify the best formulas, and refit the beam."""
        formulas = [*formulas, *map(Formula, map(tuple, seed_sets))]
        self._update_beam(self._fit_formulas([f for f in formulas if f.expressions]))
        self._update_noise_weights()
        for _ in range(MAX_SIMPLIFICATION_ROUNDS):
            if simplifications := self._propose_simplifications():
                self._update_beam(self._fit_formulas(simplifications, SIMPLIFICATION_ITERATIONS))
        previous_beam = self.beam
        self._refit_beam(FINAL_ITERATIONS)
        if self.beam[0].cost > previous_beam[0].cost + 1:  # The best fit converged to a pole.
            self.beam = previous_beam

    def get_mutation_pool(self, fit: FittedFormula) -> MutationPool:
        """Return the untried mutations of `fit`, with states that reflect the current beam."""
        if fit.mutation_pool is None:
            fit.mutation_pool = self._build_mutation_pool(fit)
        dqn.set_cost_gap(fit.mutation_pool.states, fit.cost - self.beam[0].cost)
        return fit.mutation_pool

    def _find_allowed(self, expressions: list[Expression]) -> list[int]:
        """Find the indices of the expressions that use only allowed operators."""
        return [
            i for i, tree in enumerate(expressions) if collect_operators(tree) <= self._operators
        ]

    def _register_formula(self, formula: Formula) -> bool:
        """Mark a formula's structure as visited. Return whether it is new and within the limits."""
        expressions = formula.expressions
        structure = (frozenset(replace_constants(expressions, repeat(0.0))), formula.has_intercept)
        if structure in self._visited:
            return False
        self._visited.add(structure)
        constant_count = count_constants(expressions)
        return (
            constant_count <= MAX_CONSTANTS
            and 2 * (constant_count + len(expressions)) < len(self.sqrt_weights)
            and all(count_operators(tree) <= self._settings.max_complexity for tree in expressions)
            and all(collect_operators(tree) <= self._operators for tree in expressions)
        )

    def _fit_formulas(
        self, formulas: Sequence[Formula], max_iterations: int = SEARCH_ITERATIONS
    ) -> list[FittedFormula]:
        """Fit the constants of `formulas` in one batch, and compute their costs."""
        if not formulas:
            return []
        self.fit_count += len(formulas)
        n = len(self.sqrt_weights)
        batch = FormulaBatch(formulas, self._column_values)
        result = batch.fit_constants(self._task.y, self.sqrt_weights, max_iterations)
        losses = result.residuals.square().sum(-1).nan_to_num(math.inf, math.inf)
        # The Occam factor of a Laplace approximation: the log ratio of prior to posterior volume.
        precision_factors = CONSTANT_PRIOR_VARIANCE * n / losses.clamp_min(EXACT_LOSS)
        precisions = result.gram.nan_to_num(0, 0, 0) * precision_factors[:, None, None]
        log_determinants = (precisions + torch.eye(precisions.shape[-1])).logdet()
        occam_costs = log_determinants.nan_to_num(math.inf) / 2
        fits = []
        for formula, residual, normalized_constants, constants, loss, cost in zip(
            formulas,
            result.residuals,
            result.normalized_constants.tolist(),
            result.constants.tolist(),
            losses.tolist(),
            occam_costs.tolist(),
            strict=True,
        ):
            trees = formula.expressions
            cost += compute_description_length(trees, self._columns.size)
            cost += self._task.compute_data_cost(loss, len(trees), count_constants(trees))
            if not formula.has_intercept and loss < 1:
                cost -= min(MAX_INTERCEPT_COST, math.log(n / max(loss, EXACT_LOSS)) / 2)
            normalized = Formula(
                replace_constants(trees, normalized_constants), formula.has_intercept
            )
            fits.append(
                FittedFormula(normalized, replace_constants(trees, constants), loss, cost, residual)
            )
        return fits

    def _update_beam(self, fits: Sequence[FittedFormula]) -> None:
        """Merge `fits` into the beam, skipping duplicates and formulas that violate a rule."""
        beam: list[FittedFormula] = []
        for fit in sorted([*self.beam, *fits], key=lambda fit: fit.cost):
            if len(beam) == BEAM_WIDTH or not fit.cost < math.inf:
                break
            tolerance = DUPLICATE_LOSS_RTOL * fit.loss + EXACT_LOSS
            if any(abs(fit.loss - other.loss) <= tolerance for other in beam):
                continue
            if fit in self.beam or all(
                build_feature(tree, self._columns).size for tree in fit.expressions
            ):
                beam.append(fit)
        self.beam = beam

    def _refit_beam(self, max_iterations: int) -> None:
        formulas = [fit.formula for fit in self.beam if fit.expressions]
        fits = self._fit_formulas(formulas, max_iterations)
        self.beam = [self._constant_model]
        self._update_beam(fits)

    def _build_mutation_pool(self, fit: FittedFormula) -> MutationPool:
        """Enumerate the mutations of `fit`, and encode their states."""
        y = self._task.y
        descriptor_count = len(fit.expressions)
        nodes = list_nodes(fit.expressions)
        if nodes:
            node_values = torch.stack(
                [evaluate_expression(subtree, self._column_values) for _, subtree in nodes]
            )
            fitted = node_values[0] / node_values[0].abs().max()
        else:
            node_values = self._column_values[:0]
            fitted = torch.ones_like(y)
        screen = ResidualScreen.from_target(
            fit.residual / self.sqrt_weights, node_values[:descriptor_count], self.sqrt_weights
        )
        statistics = dqn.compute_residual_statistics(
            torch.cat([self._column_values, node_values]), screen, fitted
        )
        column_count = len(self._column_values)
        column_statistics, node_statistics = statistics.split([column_count, len(nodes)])

        node_columns = [collect_columns(subtree) for _, subtree in nodes]
        is_column_used = torch.zeros(column_count, dtype=torch.float32)
        is_column_used[list(set().union(*node_columns))] = 1
        scores = column_statistics[:, dqn.ASSOCIATION_INDEX] + USED_COLUMN_BONUS * is_column_used
        columns = torch.tensor(self._columns.expressions)
        order = scores[columns].argsort(descending=True, stable=True)
        columns = columns[order][:MAX_MUTATION_COLUMNS]

        unary = self._unary_indices
        all_nodes = range(len(nodes))
        new_term_nodes = [0] if descriptor_count < self._settings.max_descriptors else []
        blocks = [
            _enumerate_mutations(MutationType.ADD_TERM, unary, new_term_nodes, columns),
            _enumerate_mutations(MutationType.MULTIPLY, unary, range(descriptor_count), columns),
            # Template 0 is the identity, and wrapping uses no column.
            _enumerate_mutations(MutationType.WRAP, unary[1:], all_nodes, [-1]),
            _enumerate_mutations(MutationType.COMBINE, self._binary_indices, all_nodes, columns),
        ]
        for i, (_, subtree) in enumerate(nodes):
            if len(node_columns[i]) == 1 and not isinstance(subtree, int):
                blocks.append(
                    _enumerate_mutations(MutationType.REPLACE, unary, [i], list(node_columns[i]))
                )
        mutations = torch.cat(blocks)
        states = dqn.encode_states(
            mutations,
            nodes,
            node_statistics,
            column_statistics,
            is_column_used,
            loss=max(fit.loss, EXACT_LOSS),
            row_count=len(y),
            constant_count=count_constants(fit.expressions),
            descriptor_count=descriptor_count,
        )
        return MutationPool(mutations, states)

    def _propose_mutations(self) -> list[_Proposal]:
        """Take the highest-valued mutations that give new formulas out of the parents' pools."""
        parent_count = RANDOM_POLICY_PARENT_COUNT if self._q_function is None else BEAM_WIDTH
        parents = list(dict.fromkeys([*self.beam[:parent_count], self._constant_model]))
        pools = [self.get_mutation_pool(parent) for parent in parents]
        states = torch.cat([pool.states for pool in pools])
        if self._q_function is None:
            q_values = torch.rand(len(states), generator=self._generator)
        else:
            q_values = self._q_function(states).flatten()
        pool_sizes = [len(pool.mutations) for pool in pools]
        # NumPy's scalar indexing is faster than torch's in the loop below.
        mutations = torch.cat([pool.mutations for pool in pools]).numpy()
        parent_indices = torch.repeat_interleave(torch.tensor(pool_sizes)).numpy()
        is_untried = torch.ones(len(states), dtype=torch.bool).numpy()
        proposals = []
        for i in q_values.argsort(descending=True, stable=True).numpy():
            is_untried[i] = False
            parent = parents[parent_indices[i]]
            child = apply_mutation(parent.formula, parent.nodes, Mutation(*mutations[i].tolist()))
            if self._register_formula(child):
                proposals.append(_Proposal(parent, child, states[i]))
                if len(proposals) == MUTATIONS_PER_STEP:
                    break
        masks = torch.from_numpy(is_untried).split(pool_sizes)
        for parent, pool, mask in zip(parents, pools, masks, strict=True):
            parent.mutation_pool = MutationPool(pool.mutations[mask], pool.states[mask])
        return proposals

    def _propose_simplifications(self) -> list[Formula]:
        """List the pending intercept retries, and the simplifications of the two best formulas."""
        formulas = list(filter(self._register_formula, self._intercept_retries))
        self._intercept_retries = []
        for fit in self.beam[:2]:
            if not fit.is_simplified:
                fit.is_simplified = True
                formulas.append(fit.formula)  # Its first fit may not have converged.
                formulas += filter(self._register_formula, generate_simplifications(fit.formula))
        return formulas

    def _update_noise_weights(self) -> None:
        """Switch once to weighted least squares, if the residuals grow with the predictions."""
        best = self.beam[0]
        y = self._task.y
        if (self.sqrt_weights != 1).any() or not EXACT_LOSS < best.loss < MAX_LOSS_FOR_NOISE_MODEL:
            return
        predictions = (y - best.residual * (y - y.mean()).norm()) * y.mean().sign()
        if predictions.min() < -SIGN_CHANGE_TOLERANCE * predictions.max():
            return  # Relative error is meaningless for a target that changes sign.
        magnitudes = predictions.abs()
        noise_floors = y.new_tensor(RELATIVE_NOISE_FLOORS).unsqueeze(-1) * magnitudes.mean()
        sqrt_weights = 1 / (magnitudes + noise_floors)
        # With a geometric mean of 1, the weights add no Jacobian term to the log likelihood.
        sqrt_weights = sqrt_weights / sqrt_weights.log().mean(-1, keepdim=True).exp()
        weighted_losses = (best.residual * sqrt_weights).square().sum(-1)
        log_loss_ratio, floor_index = (best.loss / weighted_losses).log().max(0)
        if len(y) / 2 * log_loss_ratio > MIN_HETEROSCEDASTIC_GAIN:
            self.sqrt_weights = sqrt_weights[floor_index]
            self._visited = set()
            weights = self.sqrt_weights.square()
            weighted_mean = weights @ y / weights.sum()
            self._constant_model = _create_constant_model((y - weighted_mean) * self.sqrt_weights)
            self._refit_beam(SEARCH_ITERATIONS)
