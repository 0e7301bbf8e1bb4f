"""A linear-time approximation of the gain, for screening the experiments of a large table."""

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import ActionSet, Decision, use_experiments_as_actions
from botorch_mocu.models.ensemble.conditioning import FantasyEnsemble
from botorch_mocu.numerics.gain import compute_safe_log
from botorch_mocu.numerics.normal import compute_log_ei

# The actions that may replace the incumbent: more tighten the approximation, at linear cost.
NUM_CHALLENGERS = 32
# If experiments become actions, the main challenger is the experiment, so fewer others suffice.
NUM_CHALLENGERS_BESIDE_EXPERIMENT = 6
# With contexts, the challengers together have about this many inputs, which bounds the cost.
MAX_CHALLENGER_INPUTS = 384
# With fewer challengers, the later picks of a batch would have none that is still in doubt.
MIN_CHALLENGERS = 6
# Up to this many inputs, it is affordable to treat each experiment's action as a challenger too.
MAX_EXPERIMENT_ACTION_INPUTS = 6


def estimate_log_relevance(decision: Decision, candidates: ActionSet) -> Tensor:
    """Score `n` experiments by the log expected improvement of their actions, for any decision.

    Experiments on the same action are ranked by the posterior variance in their contexts.
    """
    utility = decision.utility
    if not decision.has_contexts:
        is_cached = candidates is decision.action_set
        return decision.log_ei if is_cached else utility.estimate_log_ei(candidates)
    X = decision.create_action_set(candidates.X, append_incumbents=True).X
    first_inputs = [
        candidates.ensembles[0].expand_actions(block)[:, 0]
        for block in X.split(candidates.ensembles[0].block_size)
    ]
    distinct_X, action_indices = torch.cat(first_inputs).unique(dim=0, return_inverse=True)
    actions = decision.create_action_set(distinct_X)
    log_ei = utility.estimate_log_ei(actions)
    # The incumbent cannot improve on itself, but an experiment may show that it is worse.
    log_ei = log_ei.index_fill(0, utility.find_best_indices(actions), log_ei.max())
    log_uncertainty = _estimate_log_uncertainty(decision, candidates.X)
    return log_ei[action_indices[: len(candidates)]] + log_uncertainty


def _estimate_log_uncertainty(decision: Decision, X: Tensor) -> Tensor:
    """Compute the log of the total normalized posterior variance at `n x d` single inputs."""
    objectives = decision.action_set.ensembles[: decision.action_set.num_objectives]
    inputs = ActionSet(tuple(ensemble.pointwise for ensemble in objectives), (), X)
    return compute_safe_log((inputs.sds * decision.utility.scale_factor).square().sum(-1))


def approximate_log_gain(
    decision: Decision,
    fantasy_ensemble: FantasyEnsemble,
    pending_gain: float,
    candidates: ActionSet,
) -> Tensor:
    """Approximate the log gain of single experiments by pairwise comparisons with the incumbent.

    With one challenger `c`, the gain is the expected improvement `E[(mean_c + slope_c Z)^+]` of
    its difference from the incumbent. The result is the sum of that for the best of a few actions
    and that for the experiment itself.

    Args:
        decision: A single-output decision.
        fantasy_ensemble: Its ensemble, given the pending experiments.
        pending_gain: Their normalized gain, which a challenger has to exceed as well.
        candidates: The `n` experiments.

    Returns:
        `n` log gains in normalized utility.
    """
    ensemble = fantasy_ensemble.ensemble
    num_challengers = max(MIN_CHALLENGERS, MAX_CHALLENGER_INPUTS // ensemble.inputs_per_action)
    decision = decision.prune_actions(min(NUM_CHALLENGERS, num_challengers))
    factor = decision.utility.scale_factor
    challengers = decision.action_set
    if decision.generate_extra_actions is use_experiments_as_actions:
        ranking = (challengers.means[:, 0] * factor).argsort(descending=True, stable=True)
        top_X = challengers.X[ranking[:NUM_CHALLENGERS_BESIDE_EXPERIMENT]]
        challengers = challengers.with_designs(top_X)
    incumbent = int(decision.utility.find_best_indices(challengers))
    (challenger_posteriors,) = challengers.posteriors
    conditioned_challengers = fantasy_ensemble.condition_posteriors(challenger_posteriors)
    margins = (challengers.means[:, 0] - challengers.means[incumbent, 0]) * factor - pending_gain

    def approximate_block(block: ActionSet) -> Tensor:
        posteriors = (
            ensemble.pointwise.predict_members(block.X)
            if decision.has_contexts
            else block.posteriors[0]
        )
        conditioned = fantasy_ensemble.condition_posteriors(posteriors)
        member_covariances = conditioned_challengers.compute_covariance(conditioned)
        outcome_variances = (conditioned.variance + posteriors.noise)[:, 0]

        # The fixed challengers use the Gaussian with the mixture's moments.
        deviations = posteriors.mean[:, 0] - ensemble.average_members(posteriors.mean)
        mixture_variance = ensemble.average_members(outcome_variances + deviations**2)
        covariance = ensemble.compute_covariance(
            challenger_posteriors, posteriors, member_covariances
        )
        slopes = covariance * factor / mixture_variance.sqrt()
        relative_slopes = (slopes - slopes[incumbent]).abs()
        challenger_log_gain = compute_log_ei(margins[:, None], relative_slopes).amax(0)
        if ensemble.inputs_per_action > MAX_EXPERIMENT_ACTION_INPUTS:
            return challenger_log_gain

        # The experiment's action is scored by member: a remote one's gain lies in optimistic ones.
        (actions,) = block.posteriors
        incumbent_means = challenger_posteriors.mean[..., incumbent, None]
        member_margins = (actions.mean - incumbent_means)[:, 0] * factor - pending_gain
        if decision.has_contexts:
            action_covariances = fantasy_ensemble.compute_paired_covariance(actions, posteriors)
        else:
            action_covariances = conditioned.variance[:, 0]
        relative_covariances = action_covariances - member_covariances[:, 0, incumbent]
        member_slopes = relative_covariances * factor / outcome_variances.sqrt()
        member_log_gains = compute_log_ei(member_margins, member_slopes.abs())
        experiment_log_gain = (member_log_gains + ensemble.log_weights[:, None]).logsumexp(0)
        return challenger_log_gain.logaddexp(experiment_log_gain)

    if ensemble.inputs_per_action > MAX_EXPERIMENT_ACTION_INPUTS:  # Allows larger blocks.
        candidates = ActionSet((ensemble.pointwise,), (), candidates.X)
    return candidates.map_blocks(approximate_block)
