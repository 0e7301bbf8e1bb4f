"""Batches whose runs share the values of some features, such as a heating block's temperature."""

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.acquisition.gain import Experiments, GainEstimator
from botorch_mocu.numerics.sampling import thin_ranking
from botorch_mocu.space.parameter_space import ParameterSpace

MAX_COMPARED_GROUPS = 6  # Each costs a fraction of one greedy selection.
MAX_COMPARED_PICKS = 8  # The later picks of a long batch add little to tell the groups apart.
SHORTLIST_PER_PICK = 6  # A trial batch is spread over a group's leading candidates.
POINTS_PER_GROUP = 192  # In a sampled space. It exceeds the largest batch.
NUM_VALUE_BINS = 8  # In a sampled space, values in the same bin of a range count as one option.


def select_best_group(
    estimator: GainEstimator,
    candidates: Experiments,
    screening_scores: Tensor,
    costs: Tensor,
    groups: np.ndarray,
    n: int,
) -> int:
    """Select the group in which a batch of `n` has the highest joint gain per cost.

    Args:
        estimator: The gain of experiments.
        candidates: The `c x d` candidate designs.
        screening_scores: Their `c` approximate log gains.
        costs: Their `c` positive costs.
        groups: Their `c` group indices. Every group has at least `n` candidates.
        n: The batch size.
    """
    scores = screening_scores - costs.log()
    ranking = scores.argsort(descending=True, stable=True)
    ranked_groups = groups[ranking.numpy()]
    q = min(n, MAX_COMPARED_PICKS)
    order = np.argsort(ranked_groups, kind="stable")
    labels, starts = np.unique(ranked_groups[order], return_index=True)
    members = ranking[torch.from_numpy(order)].tensor_split(starts[1:].tolist())
    batches = torch.stack(
        [thin_ranking(indices[: SHORTLIST_PER_PICK * q], q) for indices in members]
    )
    compared = scores[batches].logsumexp(-1).argsort(descending=True, stable=True)
    compared = compared[:MAX_COMPARED_GROUPS]
    log_gains = estimator.compute_log_gain(candidates.select(batches[compared]))
    return int(labels[compared[(log_gains - costs[batches[compared]].sum(-1).log()).argmax()]])


def cross_constant_values(
    space: ParameterSpace,
    ranked_points: np.ndarray,
    required_points: np.ndarray,
    columns: list[int],
    seed: int,
) -> np.ndarray:
    """Generate points that share values, which those of a sample hardly ever do.

    Args:
        space: The search space.
        ranked_points: `k x p` feasible points, the most promising first.
        required_points: Further points whose values must form a group.
        columns: The parameters that are constant within a batch.
        seed: Fixes the repair of constraints.

    Returns:
        Feasible points: the leading ones, each with the values of a few leading, distinct ones.
    """
    bins = []
    for j in columns:
        parameter = space.parameters[j]
        x = ranked_points[:, j]
        is_coarse = not parameter.is_numeric or parameter.num_values <= NUM_VALUE_BINS
        bins.append(x if is_coarse else np.floor(NUM_VALUE_BINS * parameter.normalize(x)))
    first_rows = np.sort(np.unique(np.column_stack(bins), axis=0, return_index=True)[1])
    anchors = np.concatenate([required_points, ranked_points[first_rows[:MAX_COMPARED_GROUPS]]])
    points = ranked_points[thin_ranking(torch.arange(len(ranked_points)), POINTS_PER_GROUP).numpy()]
    crossed = np.tile(points, (len(anchors), 1))
    crossed[:, columns] = anchors[:, columns].repeat(len(points), axis=0)
    return space.repair_around(crossed, columns, np.random.default_rng(seed))
