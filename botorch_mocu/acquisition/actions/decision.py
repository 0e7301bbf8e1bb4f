"""The final decision: a utility, and the actions over which it is maximized."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.acquisition.actions.box import BoxActions, generate_raw_samples
from botorch_mocu.acquisition.actions.objectives import ObjectiveSpec
from botorch_mocu.acquisition.actions.pruning import NearestActionLookup, select_likely_winners
from botorch_mocu.acquisition.actions.regret import (
    DEFAULT_NUM_SAMPLES,
    HiddenDeviations,
    estimate_expected_regret,
)
from botorch_mocu.acquisition.actions.trade_off import (
    HypervolumeUtility,
    RandomWeightingUtility,
    TradeOffUtility,
)
from botorch_mocu.acquisition.actions.utility import Utility, WeightedSumUtility
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.numerics.sampling import thin_ranking
from botorch_mocu.space import BoxSpace

#: Maps `b x q x d` experiments and each output's posteriors there to `b x q x K x d` actions.
ExtraActionGenerator = Callable[[Tensor, list[MemberPosteriors]], Tensor]

# Below this probability of feasibility, a recommendation would mislead.
MIN_RECOMMENDED_FEASIBILITY = 1e-3
# Pruning keeps a Pareto set up to this multiple of `max_count`, since it defines the baseline.
MAX_FRONT_RATIO = 3
# The fixed actions of a trade-off in a box: more resolve the front better, at linear cost.
NUM_BOX_FRONT_ACTIONS = 192
# The order of outputs only has to be reproducible, so a subsample of the actions determines it.
MAX_ORDERING_POINTS = 256
# The sort key is rounded, so that rounding errors cannot change that order.
ORDERING_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Decision:
    """The problem `max_a E[utility(a)]` over `A` actions. Create one with `build_decision`.

    Attributes:
        objective_spec: The objectives and outcome constraints.
        utility: The utility that implements them.
        action_set: The fixed actions, and the posterior of `m` outputs there.
        output_indices: The model's index of each of those outputs.
        seed: The seed of all quasi-random samples.
        generate_extra_actions: Generates further actions that depend on the experiments.
        are_extra_actions_pruned_rows: Whether the extra actions are rows that pruning removed, and
            so are available without the experiments too.
        box: The box that `action_set` discretizes, if any.
    """

    objective_spec: ObjectiveSpec
    utility: Utility
    action_set: ActionSet
    output_indices: list[int]
    seed: int
    generate_extra_actions: ExtraActionGenerator | None = None
    are_extra_actions_pruned_rows: bool = False
    box: BoxActions | None = None
    _pruned_decisions: dict = field(default_factory=dict, init=False)

    @property
    def X(self) -> Tensor:
        """The `A x d` fixed actions."""
        return self.action_set.X

    @property
    def means(self) -> Tensor:
        """The `A x m` posterior means, in the order of `output_indices`."""
        return self.action_set.means

    @property
    def sds(self) -> Tensor:
        """The `A x m` posterior standard deviations, in the order of `output_indices`."""
        return self.action_set.sds

    @property
    def is_single_output(self) -> bool:
        """Whether there is one output and no objective transform."""
        return self.action_set.is_single_output

    @property
    def has_contexts(self) -> bool:
        """Whether an action's value differs from what an experiment at its inputs measures."""
        ensemble = self.action_set.ensembles[0]
        return ensemble.pointwise is not ensemble

    @property
    def is_hypervolume(self) -> bool:
        """Whether the utility is the hypervolume of several objectives."""
        return isinstance(self.utility, HypervolumeUtility)

    @cached_property
    def log_ei(self) -> Tensor:
        """The `A` approximate log expected improvements of the normalized utility."""
        return self.utility.estimate_log_ei(self.action_set)

    def find_best_indices(self) -> Tensor:
        """Find the index of the robust action, or the indices of the Pareto set (perhaps none)."""
        return self.utility.find_best_indices(self.action_set)

    def recommend_indices(self) -> Tensor:
        """Return `find_best_indices`, sorted by the first objective from best to worst.

        Raises:
            InputError: If none of those actions is likely to be feasible.
        """
        indices = self.find_best_indices()
        log_feasibility = self.action_set.log_feasibility[indices]
        if len(indices) == 0 or log_feasibility.max().exp() < MIN_RECOMMENDED_FEASIBILITY:
            raise InputError("No action is likely to meet the constraints yet.")
        objective_indices = self.output_indices[: self.action_set.num_objectives]
        column = self.output_indices.index(min(objective_indices))
        values = self.means[indices, column] * self.utility.weights[column]
        return indices[values.argsort(descending=True)]

    def compute_scalarizations(self, actions: ActionSet | None = None) -> Tensor:
        """Compute the `n x L` smooth criteria of `actions`, by default of the fixed actions."""
        return self.utility.compute_scalarizations(self.action_set if actions is None else actions)

    def compute_margin_over(self, indices: Tensor) -> float:
        """Compute the robust action's mean less the best mean at `indices`, for one objective."""
        values = self.means[:, 0] * self.utility.weights
        (best_index,) = self.find_best_indices()
        return float(values[best_index] - values[indices].max())

    def get_origin(self, output_index: int) -> Tensor:
        """Get the scalar value of model output `output_index` from which utility is measured."""
        return self.utility.origin[self.output_indices.index(output_index)]

    def get_ref_point(self) -> Tensor:
        """Get a trade-off's `k` signed reference values, ordered as `objective_spec.weights`."""
        assert isinstance(self.utility, TradeOffUtility)
        columns = [self.output_indices.index(j) for j in self.objective_spec.weights]
        return self.utility.ref_point[columns]

    def estimate_remaining_mocu(
        self,
        num_samples: int = DEFAULT_NUM_SAMPLES,
        hidden_deviations: HiddenDeviations | None = None,
        counts_infeasibility: bool = True,
    ) -> Tensor:
        """Estimate the MOCU over the fixed actions: see `estimate_expected_regret`."""
        return estimate_expected_regret(
            self.utility,
            self.action_set,
            self.log_ei,
            self.seed,
            num_samples,
            hidden_deviations,
            counts_infeasibility,
        )

    def create_action_set(self, X: Tensor, append_incumbents: bool = False) -> ActionSet:
        """Create an action set of other designs, under the same posterior.

        Args:
            X: `n x d` designs, which become the first `n` actions.
            append_incumbents: If True, append the best fixed action of each scalarization, so that
                improvements in the new set are measured from the current decision.
        """
        if append_incumbents:
            X = torch.cat([X, self._incumbent_X])
        return self.action_set.with_designs(X)

    def with_actions(self, X: Tensor, generate_extra_actions: ExtraActionGenerator | None) -> Self:
        """Return the decision with the same utility and the `n x d` fixed actions `X`."""
        action_set = self.create_action_set(X)
        return replace(self, action_set=action_set, generate_extra_actions=generate_extra_actions)

    def prune_actions(self, max_count: int, max_distance: float = torch.inf) -> Self:
        """Return the decision over about `max_count` fixed actions.

        No other method drops actions. The result is independent of the experiments, so an
        acquisition value does not depend on the other batches in the same call.

        Args:
            max_count: The target number of fixed actions.
            max_distance: Each experiment restores its nearest action within this distance, unless
                the decision already has extra actions.
        """
        if self.box is not None or len(self.action_set) <= max_count:
            return self
        key = max_count, max_distance
        if key not in self._pruned_decisions:
            best_indices = self.find_best_indices()
            challengers = select_likely_winners(
                self.utility, self.action_set, self.log_ei, max_count, self.seed
            )
            num_challengers = max(max_count - len(best_indices), max_count // 2)
            challengers = challengers[~torch.isin(challengers, best_indices)][:num_challengers]
            best_indices = thin_ranking(best_indices, MAX_FRONT_RATIO * max_count)
            X = self.X[torch.cat([best_indices, challengers]).sort().values]
            generate = self.generate_extra_actions or NearestActionLookup(
                self.X, X[0], max_distance
            )
            self._pruned_decisions[key] = replace(
                self.with_actions(X, generate),
                are_extra_actions_pruned_rows=self.generate_extra_actions is None,
            )
        return self._pruned_decisions[key]

    @cached_property
    def _incumbent_X(self) -> Tensor:
        return self.X[self.compute_scalarizations().argmax(0).unique()]


def use_experiments_as_actions(X: Tensor, posteriors: list[MemberPosteriors]) -> Tensor:
    """Map `b x q x d` experiments to themselves, as `b x q x 1 x d` extra actions."""
    return X.unsqueeze(-2)


@torch.no_grad()
def build_decision(
    ensembles: Sequence[Ensemble],
    objective_spec: ObjectiveSpec,
    actions: Tensor | BoxSpace,
    seed: int = 0,
    generate_extra_actions: ExtraActionGenerator | None = None,
    train_X: Tensor | None = None,
) -> Decision:
    """Build the decision over a table or a box.

    Args:
        ensembles: The posterior of each model output.
        objective_spec: The objectives and outcome constraints.
        actions: An `A x d` table, or a box.
        seed: The seed of all quasi-random samples.
        generate_extra_actions: For a table, generates actions that depend on the experiments.
        train_X: For a box, `n x d` measured designs to include among the fixed actions.

    Returns:
        The decision. It omits outputs that cannot affect the utility.
    """
    spec = objective_spec
    if spec.constraint_bounds or spec.form == "hypervolume":
        # These utilities multiply outputs. The expectation factorizes only for independent ones.
        ensembles = [replace(ensemble, weight_group=j) for j, ensemble in enumerate(ensembles)]
    weights = dict(spec.weights)
    if spec.form is None:
        # An output that shares member weights with an objective is informative, even at weight 0.
        groups = {ensembles[j].weight_group for j in weights}
        weights = {
            j: weights.get(j, 0.0)
            for j, ensemble in enumerate(ensembles)
            if ensemble.weight_group in groups
        }

    X = generate_raw_samples(actions, train_X, seed) if isinstance(actions, BoxSpace) else actions
    objective_indices = _sort_outputs(ensembles, weights, X)
    constraint_indices = _sort_outputs(ensembles, dict.fromkeys(spec.constraint_bounds, 1), X)
    output_indices = objective_indices + constraint_indices
    objective_by_constraint = {
        k: objective_indices.index(j)
        for k, j in enumerate(constraint_indices, start=len(objective_indices))
        if j in objective_indices
    }
    outputs = [ensembles[j] for j in output_indices]
    for k in objective_by_constraint:  # Each copy updates its weights once.
        outputs[k] = replace(outputs[k], weight_group=len(ensembles) + k)
    action_set = ActionSet(
        tuple(outputs),
        tuple(spec.constraint_bounds[j] for j in constraint_indices),
        X,
        {output_indices.index(j): transform for j, transform in spec.objective_transforms.items()},
        spec.compute_log_success,
        objective_by_constraint,
    )
    utility = _build_utility(spec, objective_indices, action_set, seed)
    if not isinstance(actions, BoxSpace):
        return Decision(spec, utility, action_set, output_indices, seed, generate_extra_actions)

    box = BoxActions(actions, utility, action_set, seed)
    if spec.form is None:
        action_set = box.fixed_actions
        generate_extra_actions = box.generate_newton_actions
    else:
        # The maximizers raise the best means, to which a trade-off is normalized.
        action_set = action_set.with_designs(torch.cat([X, box.maximizers]))
        utility = _build_utility(spec, objective_indices, action_set, seed)
        action_set = _select_front_actions(box, utility, seed)
        generate_extra_actions = box.generate_front_actions
    return Decision(
        spec, utility, action_set, output_indices, seed, generate_extra_actions, box=box
    )


def _build_utility(
    spec: ObjectiveSpec, objective_indices: list[int], actions: ActionSet, seed: int
) -> Utility:
    """Build the utility of the model outputs `objective_indices`, normalized over `actions`."""
    X = actions.X
    weights = X.new_tensor([spec.weights.get(j, 0.0) for j in objective_indices])
    if spec.form is None:
        value = None if spec.infeasible_value is None else X.new_tensor(spec.infeasible_value)
        return WeightedSumUtility(actions, weights, value)
    ref_point = None
    if spec.ref_point:
        ref_point = X.new_tensor([spec.ref_point[j] for j in objective_indices])
    if spec.form == "hypervolume":
        return HypervolumeUtility(actions, weights, ref_point, seed)
    return RandomWeightingUtility(actions, weights, ref_point, seed)


def _select_front_actions(box: BoxActions, utility: Utility, seed: int) -> ActionSet:
    """Select the maximizers of a trade-off, and the points of `box` likeliest to join the front."""
    dense_actions = box.build_dense_actions()
    log_ei = utility.estimate_log_ei(dense_actions)
    max_count = NUM_BOX_FRONT_ACTIONS - len(box.maximizers)
    indices = select_likely_winners(utility, dense_actions, log_ei, max_count, seed)
    X = torch.cat([box.maximizers, dense_actions.X[indices]])
    return dense_actions.with_designs(X.unique(dim=0))


def _sort_outputs(
    ensembles: Sequence[Ensemble], weights: Mapping[int, float], X: Tensor
) -> list[int]:
    """Sort the keys of `weights` by a statistic of their posterior means at `n x d` designs.

    Quasi-random samples are assigned to outputs in this order, so that results do not depend on
    the order of the model's outputs.
    """

    def compute_skew(j: int) -> float:
        posteriors = ensembles[j].predict_members(X[:: 1 + len(X) // MAX_ORDERING_POINTS])
        means = ensembles[j].average_members(posteriors.mean) * weights[j]
        skew = (means.mean() - means.min()) / (means.max() - means.min())
        return round(float(skew.nan_to_num()), ORDERING_DECIMALS)

    return sorted(weights, key=compute_skew) if len(weights) > 1 else list(weights)
