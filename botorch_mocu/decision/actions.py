"""Solvers for the robust action and its regret: over a finite set, over a box, or user-defined."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from botorch_mocu.decision.functional import Criterion, compute_risk
from botorch_mocu.decision.measures import Measure
from botorch_mocu.decision.protocol import ProblemProtocol
from botorch_mocu.decision.regrets import (
    RegretTable,
    check_costs,
    compute_regrets,
    find_undominated_actions,
)
from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.numerics.optimize import run_pattern_search
from botorch_mocu.numerics.sampling import draw_midpoint_sobol, resample_systematic
from botorch_mocu.support.checks import check_bounds

# Sobol actions that initialise a search in a box. More resolve narrower basins at linear cost.
_NUM_SOBOL_STARTS = 256
# Per-model optima added to those starts, in case the robust action lies between Sobol points.
_NUM_OPTIMUM_STARTS = 64
# Pattern search iterations. Each one without an improvement halves the step size.
_BASE_SEARCH_ITERATIONS = 10
# Additional iterations per action dimension, since an iteration moves in one direction only.
_SEARCH_ITERATIONS_PER_DIMENSION = 30
# Per-model optima that are candidate actions after an outcome. More tighten the MOCU upper bound.
_NUM_CHALLENGERS = 128
# Fractions of the way from the robust action to a challenger, for weakly informative outcomes.
_INTERPOLATION_FRACTIONS = (0.1, 0.3, 0.6)
# Interpolating every third challenger at three fractions only doubles the candidate set.
_INTERPOLATION_STRIDE = 3
# Posteriors per `cost` call in a box. Peak memory is proportional to this times `K`.
_COST_BATCH_SIZE = 256
# Posteriors per `best_action` call. Smaller, since a user-defined action may be a large matrix.
_BEST_ACTION_BATCH_SIZE = 64


class ActionSolver(ABC):
    """Minimises the expected cost over the actions, for `K x p` weighted models.

    Attributes:
        statistics: `K x C` per-model statistics whose weighted sum determines the MOCU of a
            posterior, or None if `compute_mocu_terms` needs the weights themselves.
        weights: The `K` probabilities of the models. Set by `reweight_models`.
    """

    #: Tensors with one row per model, which `reweight_models` subsets.
    _per_model_attributes: ClassVar[tuple[str, ...]] = ("models",)
    #: Cached properties that depend on `weights`, which `reweight_models` invalidates.
    _cached_attributes: ClassVar[tuple[str, ...]] = ()

    statistics: Tensor | None = None
    weights: Tensor

    def __init__(self, problem: ProblemProtocol, models: Tensor) -> None:
        self.problem = problem
        self.models = models

    def reweight_models(self, indices: Tensor | None, weights: Tensor) -> Self:
        """Create the solver of another posterior, without evaluating the costs again.

        Args:
            indices: The indices of the `n` models to keep, or None for all.
            weights: The `n` probabilities of those models.

        Returns:
            A shallow copy.
        """
        solver = copy(self)
        solver.weights = weights
        for name in self._cached_attributes:
            vars(solver).pop(name, None)
        if indices is not None:
            for name in self._per_model_attributes:
                setattr(solver, name, getattr(self, name).index_select(0, indices))
        return solver

    def prune_actions(self) -> Self:
        """Drop dominated actions. The result is valid only for standard MOCU terms."""
        return self

    @abstractmethod
    def compute_mocu_terms(self, weighted_sums: Tensor, measure: Measure | None) -> Tensor:
        """Compute the mass of each unnormalised posterior times its MOCU.

        Args:
            weighted_sums: `N x C` weighted sums of the rows of `statistics` or, if that is None,
                the `N x K` weights.
            measure: The reduction over actions, or None for the minimum.

        Returns:
            A tensor of `N` values.
        """

    @abstractmethod
    def find_robust_action(self, criterion: Criterion = "mean", cvar_level: float = 0.9) -> Tensor:
        """Find the action that minimises a risk measure: an index or an `a`-dim tensor."""

    @abstractmethod
    def evaluate_robust_action(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the `n` costs of the robust action and `n` optimal costs of `n x p` models."""


class FiniteActionSolver(ActionSolver):
    """Enumerates a finite set of actions, whose costs are tabulated once."""

    _per_model_attributes = ("models", "statistics")

    statistics: Tensor

    def __init__(self, problem: ProblemProtocol, models: Tensor) -> None:
        super().__init__(problem, models)
        costs = check_costs(problem.cost(models)).detach()
        if len(costs) != len(models):
            raise InputError(f"cost returned {len(costs)} rows for {len(models)} models.")
        regrets = compute_regrets(costs)
        self._action_indices = find_undominated_actions(regrets)
        self._regret_table = RegretTable(regrets[..., self._action_indices])
        self.statistics = self._regret_table.statistics

    def compute_mocu_terms(self, weighted_sums: Tensor, measure: Measure | None) -> Tensor:
        """Compute `N` exact MOCU terms from `N x C` weighted sums of `statistics`."""
        return self._regret_table.compute_mocu_terms(weighted_sums, measure)

    def prune_actions(self) -> Self:
        """Drop the actions that are dominated under the remaining models."""
        shape = self._regret_table.shape
        has_infinite_regrets = self.statistics.shape[1] > 1 + shape.numel()
        if has_infinite_regrets:
            return self
        regrets = self.statistics[:, 1:].unflatten(1, shape)
        solver = copy(self)
        solver._regret_table = RegretTable(regrets[..., find_undominated_actions(regrets)])
        solver.statistics = solver._regret_table.statistics
        return solver

    def find_robust_action(self, criterion: Criterion = "mean", cvar_level: float = 0.9) -> Tensor:
        """Find the index of the robust action, or `D` indices for several decisions."""
        if criterion == "mean":
            regrets = self._regret_table.compute_expected_regrets(self.weights @ self.statistics)
            return self._action_indices[regrets.argmin(-1)].squeeze(0)
        costs = check_costs(self.problem.cost(self.models))
        return compute_risk(costs, self.weights, criterion, cvar_level).argmin(-1).squeeze(0)

    def evaluate_robust_action(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `n` robust and `n` optimal costs of `n x p` models, averaged over decisions."""
        costs = check_costs(self.problem.cost(models))
        action_indices = self.find_robust_action().view(1, -1, 1).expand(len(costs), -1, 1)
        return costs.gather(-1, action_indices).mean((1, 2)), costs.amin(-1).mean(-1)


def check_no_measure(measure: Measure | None) -> None:
    """Raise an `UnsupportedInputError` for a measure, since those need a finite action set."""
    if measure is not None:
        raise UnsupportedInputError(
            f"measure must be None if the actions are continuous, got {measure!r}."
        )


class BoxActionSolver(ActionSolver):
    """Finds each model's optimum and the robust action by pattern search in `action_bounds`.

    After a hypothetical outcome, the action is the best of a fixed set of challengers and the
    posterior mean of the per-model optima. The latter is exact for a quadratic cost.
    """

    _per_model_attributes = ("models", "_optimal_actions", "_optimal_costs")
    _cached_attributes = ("_robust_action", "_challenger_regrets")

    def __init__(self, problem: ProblemProtocol, models: Tensor) -> None:
        super().__init__(problem, models)
        bounds = check_bounds(torch.as_tensor(problem.action_bounds)).to(models)
        unit_actions = draw_midpoint_sobol(_NUM_SOBOL_STARTS, bounds.shape[1], 0, models.device)
        self._bounds = bounds
        self._starts = torch.cat([bounds, bounds[0].lerp(bounds[1], unit_actions)])
        self._optimal_actions, self._optimal_costs = self._optimize_per_model(models)

    def _compute_costs(self, models: Tensor, actions: Tensor) -> Tensor:
        """Compute `K x A` costs of `K x p` models and `A x a` or per-model `K x A x a` actions."""
        shape = (len(models), actions.shape[-2])
        costs = self.problem.cost(models.unsqueeze(1), actions.expand(*shape, -1))
        if costs.shape != shape:
            raise InputError(
                f"cost(models, actions) must return one value per pair, of shape {shape}, got "
                f"{tuple(costs.shape)}. Index the arguments as models[..., 0] and actions[..., 0]."
            )
        return check_costs(costs.detach())[:, 0]

    def _compute_regrets(self, actions: Tensor) -> Tensor:
        """Compute the `K x A` non-negative regrets of `A x a` actions."""
        regrets = self._compute_costs(self.models, actions) - self._optimal_costs.unsqueeze(-1)
        return regrets.nan_to_num(0.0, torch.inf).relu()

    def _minimize_in_bounds(
        self, objective: Callable[[Tensor], Tensor], starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Minimise `B` objectives from `B x a` starts. Return `B x a` actions and `B` values."""
        num_dimensions = starts.shape[1]
        sobol_spacing = _NUM_SOBOL_STARTS ** (-1 / num_dimensions)
        num_iterations = _BASE_SEARCH_ITERATIONS + _SEARCH_ITERATIONS_PER_DIMENSION * num_dimensions
        return run_pattern_search(objective, starts, self._bounds, sobol_spacing, num_iterations)

    def _optimize_per_model(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Find the `K x a` optimal actions and `K` optimal costs of `K x p` models."""
        starts = self._starts[self._compute_costs(models, self._starts).argmin(-1)]
        return self._minimize_in_bounds(lambda X: self._compute_costs(models, X), starts)

    def _minimize_risk(self, criterion: Criterion, cvar_level: float) -> Tensor:
        """Find the `a`-dim action that minimises a risk measure under `weights`."""

        def compute_action_risks(actions: Tensor) -> Tensor:
            """Map `1 x n x a` actions to `1 x n` risks."""
            costs = self._compute_costs(self.models, actions.flatten(0, 1))
            if criterion == "mean":
                costs = (costs - self._optimal_costs.unsqueeze(-1)).nan_to_num(0.0, torch.inf)
            return compute_risk(costs, self.weights, criterion, cvar_level).view(actions.shape[:2])

        model_indices = resample_systematic(self.weights, _NUM_OPTIMUM_STARTS)
        starts = torch.cat([self._starts, self._optimal_actions[model_indices]])
        best_start = starts[compute_action_risks(starts[None]).argmin(-1)]
        actions, _ = self._minimize_in_bounds(compute_action_risks, best_start)
        return actions[0]

    @cached_property
    def _robust_action(self) -> Tensor:
        return self._minimize_risk("mean", 0.0)

    @cached_property
    def _challenger_regrets(self) -> RegretTable:
        """The regrets of the robust action, of sampled optima, and of actions between them."""
        order = self._optimal_actions[:, 0].argsort(stable=True)
        model_indices = order[resample_systematic(self.weights[order], _NUM_CHALLENGERS)]
        optima = self._optimal_actions[model_indices]
        interpolants = [
            self._robust_action.lerp(optima[::_INTERPOLATION_STRIDE], fraction)
            for fraction in _INTERPOLATION_FRACTIONS
        ]
        challengers = torch.cat([self._robust_action[None], optima, *interpolants])
        return RegretTable(self._compute_regrets(challengers).unsqueeze(1))

    def compute_mocu_terms(self, weighted_sums: Tensor, measure: Measure | None) -> Tensor:
        """Compute upper bounds on `N` MOCU terms from `N x K` unnormalised weights."""
        check_no_measure(measure)
        mass = weighted_sums.detach().sum(-1, keepdim=True)
        mean_optima = weighted_sums.detach() @ self._optimal_actions / mass
        mean_optima = mean_optima.nan_to_num().clamp(*self._bounds)
        batches = zip(
            weighted_sums.split(_COST_BATCH_SIZE), mean_optima.split(_COST_BATCH_SIZE), strict=True
        )
        mean_optimum_terms = [
            (weights * self._compute_regrets(actions).T.where(weights > 0, 0.0)).sum(-1)
            for weights, actions in batches
        ]
        table = self._challenger_regrets
        challenger_terms = table.compute_mocu_terms(weighted_sums @ table.statistics, None)
        return torch.cat(mean_optimum_terms).minimum(challenger_terms)

    def find_robust_action(self, criterion: Criterion = "mean", cvar_level: float = 0.9) -> Tensor:
        """Find the `a`-dim robust action."""
        if criterion == "mean":
            return self._robust_action
        return self._minimize_risk(criterion, cvar_level)

    def evaluate_robust_action(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `n` robust and `n` optimal costs of `n x p` models."""
        robust_costs = self._compute_costs(models, self._robust_action[None])[:, 0]
        _, optimal_costs = self._optimize_per_model(models)
        # The search is approximate, so the robust action may improve on its result.
        return robust_costs, optimal_costs.minimum(robust_costs)


class CustomActionSolver(ActionSolver):
    """Delegates the minimisation to the problem's `best_action` and `least_cost`."""

    _per_model_attributes = ("models", "_optimal_costs")
    _cached_attributes = ("_robust_action",)

    def __init__(self, problem: ProblemProtocol, models: Tensor) -> None:
        super().__init__(problem, models)
        self._optimal_costs = check_costs(problem.least_cost(models).unsqueeze(-1))[:, 0, 0]

    @cached_property
    def _robust_action(self) -> Tensor:
        actions, _ = self.problem.best_action(self.models, self.weights[None])
        return actions[0]

    def compute_mocu_terms(self, weighted_sums: Tensor, measure: Measure | None) -> Tensor:
        """Compute `N` MOCU terms from `N x K` unnormalised weights."""
        check_no_measure(measure)
        (nonzero_rows,) = (weighted_sums.sum(-1) > 0).nonzero(as_tuple=True)
        mass = weighted_sums[nonzero_rows].sum(-1, keepdim=True)
        weights = weighted_sums[nonzero_rows] / mass
        batches = weights.split(_BEST_ACTION_BATCH_SIZE)
        costs = torch.cat([self.problem.best_action(self.models, batch)[1] for batch in batches])
        terms = mass[:, 0] * (costs - weights @ self._optimal_costs).relu()
        return weighted_sums.new_zeros(len(weighted_sums)).index_add(0, nonzero_rows, terms)

    def find_robust_action(self, criterion: Criterion = "mean", cvar_level: float = 0.9) -> Tensor:
        """Find the `a`-dim robust action. Only the criterion "mean" is supported."""
        if criterion != "mean":
            raise UnsupportedInputError(
                f"criterion must be 'mean' if the problem implements best_action, "
                f"got {criterion!r}."
            )
        return self._robust_action

    def evaluate_robust_action(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `n` robust and `n` optimal costs of `n x p` models."""
        return self.problem.cost(models, self._robust_action), self.problem.least_cost(models)


def get_solver_class(problem: ProblemProtocol) -> type[ActionSolver]:
    """Get the solver for the action space of `problem`."""
    if problem.overrides_best_action:
        return CustomActionSolver
    return FiniteActionSolver if problem.action_bounds is None else BoxActionSolver
