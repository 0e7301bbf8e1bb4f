"""The expected gain of several outcomes, as a weighted average over fantasies."""

import torch
from botorch.utils.safe_math import log_fatplus
from torch import Tensor

from botorch_mocu.acquisition.gain.fantasies import Fantasies
from botorch_mocu.numerics.gain import compute_safe_log
from botorch_mocu.numerics.staircase import compute_area_gain

# The temperature of the fat-tailed softplus: negligible bias, but a gradient at a gain of 0.
SOFTPLUS_TEMPERATURE = 1e-9
# The weight of the absolute area changes, which keep a gradient if their sum is negative by chance.
ABSOLUTE_GAIN_WEIGHT = 1e-3


def estimate_log_gain(fantasies: Fantasies) -> Tensor:
    """Estimate the log gain of the new experiments, for any utility.

    `gain = E_Y[max(0, u(challenger | Y) - u(incumbent | Y))]`, where the incumbent is the best
    action before the new outcomes `Y`, and the challenger is the best other action after them.
    Both are evaluated after `Y`, so no term is negative. The utility's linear groups are observed
    one after another, and their gains add up.

    Args:
        fantasies: The sampled outcomes of `b` batches.

    Returns:
        `b` log gains, in the user's units.
    """
    decision = fantasies.decision
    num_objectives = decision.action_set.num_objectives
    before = [fantasies.num_earlier] * len(decision.output_indices)
    log_terms = []
    for i, group in enumerate(decision.utility.linear_groups):
        # The constrained outputs are observed with the first group.
        after = [
            fantasies.q if j in group or j >= num_objectives else count
            for j, count in enumerate(before)
        ]
        incumbent = fantasies.select_best_actions(before, group.start, is_baseline=i == 0)
        challenger = fantasies.select_best_actions(after, group.start, excluded=incumbent)
        pair = torch.stack([incumbent, challenger], dim=-1)
        utilities, log_factor = fantasies.compute_utilities(after, group.start, pair)
        weights = decision.utility.compute_scenario_weights(group.start, fantasies.scenarios)
        log_factor = log_factor + weights.log()
        log_improvement = log_fatplus(utilities.diff()[..., 0], tau=SOFTPLUS_TEMPERATURE)
        log_terms.append(log_improvement + log_factor + fantasies.log_importance)
        before = after
    return torch.cat(log_terms, dim=-1).logsumexp(-1)


def estimate_log_area_gain(fantasies: Fantasies) -> Tensor:
    """Estimate the log hypervolume gain of two unconstrained objectives, with exact areas.

    Args:
        fantasies: The sampled outcomes of `b` batches.

    Returns:
        `b` log gains, in the product of the objectives' units.
    """
    utility = fantasies.decision.utility
    num_baseline_actions = fantasies.num_fixed
    if fantasies.num_earlier:
        num_baseline_actions += fantasies.num_baseline_extras
    before = _compute_objective_means(fantasies, fantasies.num_earlier, num_baseline_actions)
    after = _compute_objective_means(fantasies, fantasies.q, None)
    gains = compute_area_gain(*before, *after) * fantasies.log_importance.exp()
    gain = gains.sum(-1).relu() + ABSOLUTE_GAIN_WEIGHT * gains.abs().sum(-1)
    return compute_safe_log(gain) + (utility.weights / utility.scale_factor).log().sum()


def _compute_objective_means(
    fantasies: Fantasies, num_observed: int, num_actions: int | None
) -> tuple[Tensor, Tensor]:
    """Compute both objectives' `b x S x n` means at the first `num_actions` actions, or at all."""
    observed = [num_observed, num_observed]
    x_blocks = fantasies.compute_means(0, observed, use_float32=False)
    y_blocks = fantasies.compute_means(1, observed, use_float32=False)
    if num_actions == fantasies.num_fixed:
        return x_blocks[0], y_blocks[0]
    shape = torch.broadcast_shapes(*(block.shape[:2] for block in x_blocks + y_blocks))
    x = torch.cat([block.expand(*shape, -1) for block in x_blocks], -1)
    y = torch.cat([block.expand(*shape, -1) for block in y_blocks], -1)
    return x[..., :num_actions], y[..., :num_actions]
