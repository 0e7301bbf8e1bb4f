"""The expected gain of one outcome of one output, in closed form."""

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import Decision
from botorch_mocu.models.ensemble.conditioning import FantasyPosteriors, OutcomePredictive
from botorch_mocu.numerics.envelope import UpdateLines
from botorch_mocu.numerics.gain import compute_log_expected_gain


def compute_closed_form_log_gain(decision: Decision, X: Tensor, num_nodes: int) -> Tensor:
    """Compute the log expected gain of single experiments.

    Member `i`, with weight `w_i`, predicts the outcome `y ~ N(m_i, s_i^2)` at `x`. Its mean at
    action `a` is then a line in `z_i = (y - m_i) / s_i`, with intercept `mu_i(a)` and slope
    `Sigma_i(a, x) / s_i`. The outcome also reweights the members, so

        gain(x) = ∫ max_a sum_i w_i N(y; m_i, s_i^2) [mu_i(a) + z_i Sigma_i(a, x) / s_i] dy
                  - max_a sum_i w_i mu_i(a).

    `compute_log_expected_gain` finds the breakpoints of this upper envelope, and integrates
    between them. For one member, the result is the knowledge gradient.

    Args:
        decision: A single-output decision with `M` members and `A` actions.
        X: `b x 1 x d` experiments.
        num_nodes: The resolution of the search for breakpoints.

    Returns:
        `b` log gains, in the units of the objective.
    """
    b = len(X)
    actions = decision.action_set
    (ensemble,) = actions.ensembles
    (weight,) = decision.utility.weights
    experiments = ensemble.pointwise.predict_members(X)
    predictive = OutcomePredictive(
        FantasyPosteriors(experiments), X.new_ones(b, 1, dtype=torch.bool)
    )

    # The fixed actions are one block, and any extra actions a second.
    blocks = list(actions.posteriors)
    if decision.generate_extra_actions is not None:
        extra_X = decision.generate_extra_actions(X, [experiments])
        blocks.append(ensemble.predict_members(extra_X.flatten(1, 2)))
    intercepts = [(block.mean * weight).transpose(0, 1).expand(b, -1, -1) for block in blocks]
    slopes = [
        predictive.compute_loadings(FantasyPosteriors(block), weight)[:, :, 0].transpose(0, 1)
        for block in blocks
    ]
    if actions.compute_log_success:
        # The expected utility is `P(success) * (value - infeasible_value)`. An extra action is an
        # experiment with an outcome, so it has succeeded.
        probabilities = [actions.log_feasibility.exp(), X.new_ones(())]
        infeasible_value = decision.utility.origin * weight
        for i in range(len(blocks)):
            intercepts[i] = (intercepts[i] - infeasible_value) * probabilities[i]
            slopes[i] = slopes[i] * probabilities[i]

    lines = UpdateLines(
        intercept=_concatenate_blocks(intercepts),  # b x M x A
        slope=_concatenate_blocks(slopes),  # b x M x A
        outcome_mean=experiments.mean[..., 0].T,  # b x M
        outcome_sd=predictive.cholesky_factor[..., 0, 0].T,  # b x M
        log_weight=ensemble.log_weights.expand(b, -1),  # b x M
    )
    return compute_log_expected_gain(lines, decision.find_best_indices().expand(b), num_nodes)


def _concatenate_blocks(blocks: list[Tensor]) -> Tensor:
    """Concatenate `b x M x n` blocks along the actions, without copying a single block."""
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-1)
