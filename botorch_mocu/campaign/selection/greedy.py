"""Sequential greedy batch selection: screen all candidates, then score the finalists exactly."""

import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import Decision
from botorch_mocu.acquisition.gain import Experiments, GainEstimator
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.numerics.sampling import thin_ranking

# Log scores that differ by rounding error are ties, which the candidates' order breaks.
TIE_TOLERANCE = 1e-7  # For exact gains.
RANKING_DECIMALS = 6  # For screening scores.
FINALISTS_PER_PICK = 2  # The pool grows with the batch, so that the last pick still has a choice.
# Given earlier picks, screening overrates the incumbent's contexts, which would fill the finalists.
CONTEXTS_PER_ROUND = 2


def _find_first_maximum(scores: Tensor) -> int:
    """Return the index of the first of the `n` log scores that ties with their maximum."""
    return int((scores >= scores.max() - TIE_TOLERANCE).nonzero()[0])


def _rank_descending(scores: Tensor) -> Tensor:
    """Return the `n` indices that sort the `n` log scores, with ties in their original order."""
    return scores.round(decimals=RANKING_DECIMALS).argsort(descending=True, stable=True)


def _interleave_actions(ranking: Tensor, actions: Tensor) -> Tensor:
    """Reorder `k` ranked candidates so that each round has at most a few of any one action."""
    labels = pd.Series(actions[ranking].numpy())
    rounds = labels.groupby(labels).cumcount().to_numpy() // CONTEXTS_PER_ROUND
    return ranking[torch.tensor(rounds).argsort(stable=True)]


@torch.no_grad()
def select_batch(
    decision: Decision,
    estimator: GainEstimator,
    candidates: Experiments,
    screening_scores: Tensor,
    costs: Tensor,
    n: int,
    required: list[int],
    recommended: Tensor,
    margin: float,
    unconfirmed: list[int],
    actions: Tensor,
) -> tuple[list[int], Tensor]:
    """Select `n` candidates, each by its gain per cost given the pending and the earlier picks.

    Args:
        decision: The decision among all actions.
        estimator: The gain for the same decision, possibly restricted to fewer actions.
        candidates: The `c x d` candidate designs, and the outputs that each would measure.
        screening_scores: Their `c` results of `estimator.screen_candidates`.
        costs: The `c` positive costs.
        n: The batch size.
        required: Indices of candidates that lead the batch, whatever their gain.
        recommended: The 0 or 1 indices of a recommendation that has to be confirmed by a result.
        margin: Its predicted lead over the best measured action, in warped units.
        unconfirmed: Indices of candidates of which the batch includes at least one, unless
            `required` fills it.
        actions: The `c` labels of the actions that the candidates belong to.

    Returns:
        The `n` indices of the picks among the candidates, and their `n` gains in warped units.
    """
    # Only a single output has a screening score that accounts for the earlier picks.
    is_rescreened = decision.is_single_output
    log_costs = costs.log()
    ranking = _rank_descending(screening_scores - log_costs)
    if is_rescreened:
        pool_size = max(POLICY.screening_pool_size, FINALISTS_PER_PICK * n)
    else:
        pool_size = POLICY.num_multi_output_finalists + FINALISTS_PER_PICK * n
    pool = thin_ranking(ranking, pool_size)
    pool_posteriors = decision.create_action_set(candidates.X[pool])

    remaining = pool
    picks: list[int] = []
    gains = []
    while len(picks) < n:
        if is_rescreened and picks:
            pool_scores = estimator.screen_candidates(pool_posteriors) - log_costs[pool]
            remaining = pool[_rank_descending(pool_scores)]
        if picks and decision.has_contexts:
            remaining = _interleave_actions(remaining, actions)
        remaining = remaining[~torch.isin(remaining, remaining.new_tensor(picks))]
        finalists = thin_ranking(remaining, POLICY.num_finalists) if is_rescreened else remaining
        if len(picks) < len(required):
            finalists = remaining.new_tensor([required[len(picks)]])
        elif len(picks) == n - 1 and unconfirmed and set(picks).isdisjoint(unconfirmed):
            finalists = ranking[torch.isin(ranking, ranking.new_tensor(unconfirmed))]
            finalists = thin_ranking(finalists, POLICY.num_finalists)
        elif not picks:
            if not is_rescreened:  # The first pick must not depend on the batch size.
                finalist_count = POLICY.num_multi_output_finalists + FINALISTS_PER_PICK
                finalists = thin_ranking(ranking, finalist_count)
            finalists = torch.cat([finalists, recommended])

        log_gains = estimator.compute_log_gain(candidates.select((finalists, None)))
        scores = log_gains - log_costs[finalists]
        best = _find_first_maximum(scores)
        if (
            len(recommended)
            and not (picks or required)
            and margin / costs[recommended] > POLICY.confirmation_ratio * scores[best].exp()
        ):
            best = len(finalists) - 1
        picks.append(int(finalists[best]))
        gains.append(log_gains[best].exp())
        estimator = estimator.add_pending(candidates.select(picks[-1:]))
    return picks, torch.stack(gains)
