"""The gain estimator for an action that is valued by its worst context."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast, override

import torch
from botorch.utils.safe_math import log_fatplus
from torch import Tensor

from botorch_mocu.acquisition.actions import ActionSet, Decision
from botorch_mocu.acquisition.gain.estimator import Experiments
from botorch_mocu.acquisition.gain.fantasies import EXCLUSION_PENALTY, Fantasies
from botorch_mocu.acquisition.gain.lookahead import LookAheadEstimator
from botorch_mocu.acquisition.gain.monte_carlo import SOFTPLUS_TEMPERATURE
from botorch_mocu.acquisition.gain.screening import estimate_log_relevance
from botorch_mocu.models.ensemble.contexts import WorstCaseEnsemble

MAX_CASE_POINTS = 512  # Pairs of an action and a case, each of which is updated in every fantasy.
MIN_ACTION_COUNT = 4  # With fewer, a bad result for the incumbent would leave little choice.


@dataclass(frozen=True, eq=False)
class WorstCaseEstimator(LookAheadEstimator):
    """The look-ahead on `max_a min_c E[utility(a, c)]`, for a table of `WorstCaseEnsemble`s.

    The minimum is not linear in the outcomes, so they are always sampled. Values have no gradient.
    """

    @override
    def screen_candidates(self, candidates: ActionSet) -> Tensor:
        return estimate_log_relevance(self.decision, candidates)

    @override
    def _compute_log_increment(self, batches: Experiments, num_earlier: int) -> Tensor:
        return self._integrate_monte_carlo(batches, num_earlier)

    @override
    @property
    def _has_exact_area(self) -> bool:
        return False

    @override
    @cached_property
    def _monte_carlo_decision(self) -> Decision:
        """The decision whose `A C` actions are the likely winners, each in all `C` cases."""
        ensembles = cast(tuple[WorstCaseEnsemble, ...], self.decision.action_set.ensembles)
        cases = ensembles[0].cases
        action_count = max(MIN_ACTION_COUNT, MAX_CASE_POINTS // len(cases.values))
        decision = self.decision.prune_actions(action_count)
        action_set = replace(
            decision.action_set,
            ensembles=tuple(ensemble.by_case for ensemble in ensembles),
            X=cases.expand(decision.X).flatten(0, 1),
        )
        return replace(decision, action_set=action_set, generate_extra_actions=None)

    @override
    def _estimate_log_gain(self, fantasies: Fantasies) -> Tensor:
        """Estimate `log E_Y[(u(challenger | Y) - u(incumbent | Y))^+]` for each of `b` batches."""
        utility = self.decision.utility
        case_count = self.decision.action_set.ensembles[0].samples_per_action
        no_action_utility = 0 if utility.may_abstain else EXCLUSION_PENALTY

        def compute_worst_utilities(observed_count: int) -> Tensor:
            """Compute `b x S x (A + 1)` utilities. The last is that of choosing no action."""
            observed = [observed_count] * len(self.decision.output_indices)
            (utilities,) = fantasies.approximate_utilities(observed, 0)
            worst = utilities.unflatten(-1, (-1, case_count)).amin(-1).double()
            no_action = worst.new_full((*worst.shape[:-1], 1), no_action_utility)
            return torch.cat([worst, no_action], dim=-1)

        after = compute_worst_utilities(fantasies.q)
        incumbent = compute_worst_utilities(fantasies.num_earlier).argmax(-1, keepdim=True)
        incumbent = incumbent.expand(*after.shape[:-1], 1)
        challenger_utility = after.scatter(-1, incumbent, -torch.inf).amax(-1)
        improvement = challenger_utility - after.gather(-1, incumbent)[..., 0]
        log_weights = utility.compute_scenario_weights(0, fantasies.scenarios).log()
        log_terms = log_fatplus(improvement, tau=SOFTPLUS_TEMPERATURE) + log_weights
        return (log_terms + fantasies.log_importance).logsumexp(-1)
