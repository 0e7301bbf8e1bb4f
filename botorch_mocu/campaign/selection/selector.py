"""A campaign's decision: the recommendation, its remaining MOCU, and the next batch."""

import math
from collections.abc import Hashable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import (
    HiddenDeviations,
    NegativeDistance,
    build_decision,
    use_experiments_as_actions,
)
from botorch_mocu.acquisition.gain import (
    Experiments,
    GainEstimator,
    LookAheadEstimator,
    WorstCaseEstimator,
)
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.selection.batch_groups import select_best_group
from botorch_mocu.campaign.selection.greedy import select_batch
from botorch_mocu.campaign.selection.objectives import (
    GainUnit,
    build_objective_spec,
    get_gain_unit,
)
from botorch_mocu.campaign.selection.risk import filter_risky_candidates
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import thin_ranking

RISK_PENALTY = 1e6  # Exceeds any difference of log gains, so that risky points rank last.
MIN_DISCOUNT = 1e-100  # Keeps the cost of a design that is certain to fail finite.
NUM_UNWARPING_NODES = 64  # Quantiles over which a gain is converted to raw units.
MIN_UNWARPING_SLOPE = 1e-12  # Keeps gains positive and ordered where the warping saturates.


class BatchSelector:
    """Builds the `Decision` among the actions of `data`, and selects experiments for it.

    Attributes:
        decision: Its actions are `data.action_designs`, in that order.
    """

    def __init__(self, data: TrainingData, surrogate: Surrogate, settings: Settings) -> None:
        self._data = data
        self._surrogate = surrogate
        self._feasibility = surrogate.feasibility_model
        self._action_designs = data.action_designs
        self._settings = settings
        self._is_grouped = bool(settings.context_columns)
        self.decision = build_decision(
            surrogate.action_predictor.ensembles,
            build_objective_spec(data, surrogate, settings),
            data.contexts.project(data.X[torch.from_numpy(self._action_designs)]),
            settings.seed,
            # An experiment that succeeds becomes an action without risk.
            use_experiments_as_actions if self._feasibility and not self._is_grouped else None,
        )
        # Whether the final choice must be a measured design. None is measured in every context.
        self._needs_confirmation = (
            settings.final_choice == "measured"
            and len(surrogate.columns) == 1
            and not settings.contexts
        )
        # Empty unless it must.
        self._measured_actions = torch.from_numpy(
            np.flatnonzero(data.is_measured[self._action_designs] & self._needs_confirmation)
        )

    @cached_property
    def _estimator(self) -> GainEstimator:
        """The gain over the actions that the next results can lead to, given the pending ones."""
        decision = self.decision
        # A result of low fidelity can lead to any action, but does not make it a measured one.
        if len(self._measured_actions) and not self._is_grouped:
            actions = torch.cat([self._measured_actions, decision.find_best_indices()]).unique()
            decision = decision.with_actions(decision.X[actions], use_experiments_as_actions)
        is_mean = self._settings.context_aggregation == "mean"
        estimator_type = LookAheadEstimator if is_mean else WorstCaseEstimator
        return estimator_type(decision, self._build_experiments(self._data.pending_designs))

    def _build_experiments(self, designs: np.ndarray) -> Experiments:
        """Return the experiments that measure the missing outputs of each design."""
        evaluation_mask = self._data.get_evaluation_mask(designs)[:, self.decision.output_indices]
        return Experiments(self._data.X[designs], evaluation_mask)

    def select_designs(
        self, candidates: np.ndarray, n: int, required_designs: list[int]
    ) -> tuple[np.ndarray, list[float]]:
        """Select the next batch.

        Args:
            candidates: The indices of the designs that can be run.
            n: The batch size.
            required_designs: Designs that lead the batch, whatever their gain.

        Returns:
            The `n` design indices, and their expected gains in raw units per unit of cost.
        """
        X = self._data.X
        if self._settings.batch_constant:
            candidates = self._select_batch_group(candidates, n, required_designs)
            required_designs = [design for design in required_designs if design in candidates]
        batch_group = self._data.batch_groups[candidates[0]]
        if self._feasibility:
            log_discounts = self._compute_log_discounts(X[candidates])
            candidates = filter_risky_candidates(candidates, log_discounts, n)
        if self._settings.contexts:
            candidates = self._shortlist_by_action(candidates)
        unconfirmed = self.find_unconfirmed_recommendations().tolist() if n > 1 else []
        unconfirmed = [i for i in unconfirmed if self._data.batch_groups[i] == batch_group]
        candidates = np.union1d(candidates, required_designs + unconfirmed).astype(int)
        costs = torch.from_numpy(self._data.get_costs(candidates))
        # A run that fails gains nothing, so a result costs that much more.
        discounts = (
            self._compute_log_discounts(X[torch.from_numpy(candidates)])
            .exp()
            .clamp_min(MIN_DISCOUNT)
        )
        recommended, margin = self._find_recommended_candidate(candidates)
        picks, gains = select_batch(
            self.decision,
            self._estimator,
            self._build_experiments(candidates),
            screening_scores=self._screen_designs(candidates),
            costs=costs / discounts,
            n=n,
            required=np.searchsorted(candidates, required_designs).tolist(),
            recommended=recommended,
            margin=margin,
            unconfirmed=np.searchsorted(candidates, unconfirmed).tolist(),
            actions=torch.from_numpy(self._data.groups.action_of_design[candidates]),
        )
        designs = candidates[picks]
        return designs, (self._compute_expected_gains(gains, designs) / costs[picks]).tolist()

    def _select_batch_group(
        self, candidates: np.ndarray, n: int, required_designs: list[int]
    ) -> np.ndarray:
        """Keep the candidates of one group: that of a required design, or else the best."""
        groups = self._data.batch_groups[candidates]
        required_groups = groups[np.isin(candidates, required_designs)]
        if len(required_groups):
            return candidates[groups == required_groups[0]]
        discounts = (
            self._compute_log_discounts(self._data.X[candidates]).exp().clamp_min(MIN_DISCOUNT)
        )
        costs = torch.from_numpy(self._data.get_costs(candidates)) / discounts
        experiments = self._build_experiments(candidates)
        scores = self._screen_designs(candidates)
        return candidates[
            groups == select_best_group(self._estimator, experiments, scores, costs, groups, n)
        ]

    def _shortlist_by_action(self, candidates: np.ndarray) -> np.ndarray:
        """Keep the candidates of the most promising actions, since each context adds a cost."""
        log_ei = np.full(len(self._data.X), -np.inf)
        log_ei[self._action_designs] = self.decision.log_ei.numpy()
        log_ei[self.find_best_designs()] = np.inf
        ranking = np.argsort(-log_ei[self._data.groups.action_of_design[candidates]], kind="stable")
        return candidates[thin_ranking(torch.from_numpy(ranking), POLICY.context_pool_size).numpy()]

    def _screen_designs(self, designs: np.ndarray) -> Tensor:
        """Approximate the `c` log gains of `c` designs as experiments."""
        if self._is_grouped:
            return self._estimator.screen_candidates(
                self.decision.create_action_set(self._data.X[designs])
            )
        # Each design is an action, whose posterior is cached.
        return self._action_scores[torch.from_numpy(np.searchsorted(self._action_designs, designs))]

    @cached_property
    def _action_scores(self) -> Tensor:
        return self._estimator.screen_candidates(self.decision.action_set)

    def _find_recommended_candidate(self, candidates: np.ndarray) -> tuple[Tensor, float]:
        """Locate the recommendation among the candidates, if the final choice must be measured.

        Returns:
            Its 0 or 1 candidate indices, and its margin over the best measured action. If none is
            measured at the target fidelity, the margin is over the median action.
        """
        baseline = self._measured_actions
        if not len(baseline):
            if not (self._needs_confirmation and self._is_grouped):
                return baseline, 0.0
            baseline = self.decision.compute_scalarizations().median(0).indices
        indices = np.flatnonzero(candidates == self.find_best_designs())
        return torch.from_numpy(indices), self.decision.compute_margin_over(baseline)

    @torch.no_grad()
    def screen_inputs(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Score arbitrary designs cheaply, for a search over a large space.

        Args:
            X: `n x d` model inputs.

        Returns:
            Their `n` approximate log gains as experiments, penalized for the risk of failure, and
            their `n x L` scalarized utilities as actions.
        """
        log_discounts = self._compute_log_discounts(X)
        action_set = self.decision.create_action_set(X, append_incumbents=True)
        log_gains = self._estimator.screen_candidates(action_set)[: len(X)]
        violations = (math.log(POLICY.min_success_discount) - log_discounts).relu()
        scalarizations = self.decision.compute_scalarizations(action_set)[: len(X)]
        return log_gains + log_discounts - RISK_PENALTY * violations, scalarizations

    def _compute_log_discounts(self, X: Tensor) -> Tensor:
        """Map `n x d` inputs to the `n` log factors on their gains for the risk of failure."""
        if self._feasibility is None:
            return X.new_zeros(len(X))
        return self._feasibility.compute_log_discount(X)

    def _compute_expected_gains(self, gains: Tensor, designs: np.ndarray) -> Tensor:
        """Convert `n` warped gains to raw units, times the designs' probabilities of success."""
        gains = self._unwarp_gains(gains)
        if self._feasibility is None:
            return gains
        return gains * self._feasibility.compute_log_probability(self._data.X[designs]).exp()

    def _unwarp_gains(self, gains: Tensor) -> Tensor:
        """Convert gains of any shape to the expected improvement of the recommendation."""
        if self.gain_unit is not GainUnit.TARGET:
            return gains
        decision = self.decision
        ((j, sign),) = decision.objective_spec.weights.items()
        warping = self._surrogate.warpings[j]
        if warping.name == "linear":
            return gains
        transform = decision.objective_spec.objective_transforms.get(j)
        if isinstance(transform, NegativeDistance):
            target = warping.back(gains.new_tensor(transform.target))
            return gains / warping.compute_derivative(target)
        (best,) = decision.find_best_indices()
        quantile_levels = (torch.arange(NUM_UNWARPING_NODES).to(gains) + 0.5) / NUM_UNWARPING_NODES
        z = torch.special.ndtri(quantile_levels)
        baseline = decision.means[best, 0] + decision.sds[best, 0] * z
        improvement = warping.back(baseline + sign * gains.unsqueeze(-1)) - warping.back(baseline)
        return improvement.abs().mean(-1).maximum(MIN_UNWARPING_SLOPE * gains)

    def recommend_designs(self) -> np.ndarray:
        """Return the index of the robust design, or those of the Pareto set from end to end.

        Raises:
            InputError: If no action is likely to be feasible, or to reach a reference point.
        """
        decision = self.decision
        indices = decision.recommend_indices()
        if self._settings.reference_point:
            means = list(decision.means[indices].T)
            indices = indices[
                (torch.stack(decision.utility.normalize_objectives(means)) >= 0).all(0)
            ]
            if not len(indices):
                raise InputError("No design is predicted to reach the reference_point yet.")
        return self._action_designs[indices.numpy()]

    def find_best_designs(self) -> np.ndarray:
        """Return the designs of `recommend_designs`, unordered and however infeasible."""
        return self._action_designs[self.decision.find_best_indices().numpy()]

    def find_unconfirmed_recommendations(self) -> np.ndarray:
        """Return the unmeasured recommendations that can be run. A batch of several has one."""
        if self._is_grouped or (
            len(self._surrogate.columns) == 1 and not len(self._measured_actions)
        ):
            return self._action_designs[:0]
        try:
            recommended = self.recommend_designs()
        except InputError:  # No design is likely to be feasible.
            return self._action_designs[:0]
        return recommended[self._data.is_new_candidate[recommended]]

    @cached_property
    def remaining_mocu(self) -> float:
        """The expected regret of the recommendation, in `gain_unit`."""
        outputs = self.decision.output_indices
        groups = self._data.groups
        context_count = len(groups.context_designs)
        counts = np.stack(
            [groups.count_contexts(self._data.is_observed[:, j]) for j in outputs], -1
        )
        is_unmeasured = torch.from_numpy(counts[self._action_designs] < context_count)
        deviation_scales = POLICY.hidden_deviation_scale * self._surrogate.residual_sds[outputs]
        deviation_scales /= math.sqrt(context_count)  # Those of different contexts average out.
        # A hypervolume or a probability has a natural value for an infeasible action: zero.
        counts_infeasibility = self.gain_unit in (GainUnit.HYPERVOLUME, GainUnit.WINDOW_PROBABILITY)
        mocu = self.decision.estimate_remaining_mocu(
            hidden_deviations=HiddenDeviations(is_unmeasured, deviation_scales),
            counts_infeasibility=counts_infeasibility,
        )
        return float(self._unwarp_gains(mocu))

    @property
    def gain_unit(self) -> GainUnit:
        """The unit of the scores and of `remaining_mocu`."""
        return get_gain_unit(self.decision.objective_spec, self._settings)

    @property
    def gain_column(self) -> Hashable:
        """The first objective, whose unit `GainUnit.TARGET` refers to."""
        return self._surrogate.columns[next(iter(self.decision.objective_spec.weights))]

    @property
    def ref_point(self) -> dict[Hashable, float]:
        """By objective, the raw value or distance from which hypervolume is counted."""
        spec = self.decision.objective_spec
        point = {}
        for j in sorted(spec.weights):
            origin = self.decision.get_origin(j)
            unwarp = self._surrogate.warpings[j].back
            transform = spec.objective_transforms.get(j)
            if isinstance(transform, NegativeDistance):
                value = (unwarp(transform.target - origin) - unwarp(transform.target + origin)) / 2
            else:
                value = unwarp(origin)
            point[self._surrogate.columns[j]] = float(value)
        return point
