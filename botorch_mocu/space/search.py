"""Evolutionary search of a parameter space that is too large to enumerate."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.numerics.sampling import thin_ranking
from botorch_mocu.space.parameter_space import ParameterSpace

# Parents selected by gain in a generation; half as many are added by utility. More add diversity.
_NUM_PARENTS = 32
# The cost of a generation is proportional to this; more offspring search each parent more finely.
_OFFSPRING_PER_PARENT = 10
# Caps the points selected by utility, since the final selection serves mainly to propose gains.
_MAX_SELECTED_BY_UTILITY = 64
# A mutation changes few parameters, so larger spaces get more generations, up to a cap on cost.
_PARAMETERS_PER_EXTRA_GENERATION = 2
_MAX_EXTRA_GENERATIONS = 15


def _select_points(X: np.ndarray, gains: Tensor, utilities: Tensor, count: int) -> np.ndarray:
    """Select up to `count` points by gain, followed by the best points by each utility.

    Args:
        X: The `n x d` population.
        gains: Its `n` gains.
        utilities: Its `n x L` utilities.
        count: The number to select by gain. About half as many are selected by utility.

    Returns:
        `k x d` points, in which a point that is selected by both criteria occurs twice.
    """
    by_gain = thin_ranking(gains.argsort(descending=True, stable=True), count)
    num_per_utility = max(1, min(count // 2, _MAX_SELECTED_BY_UTILITY) // utilities.shape[1])
    by_utility = utilities.argsort(dim=0, descending=True, stable=True)[:num_per_utility]
    return X[torch.cat([by_gain, by_utility.flatten().unique()]).numpy()]


def run_evolutionary_search(
    space: ParameterSpace,
    X: np.ndarray,
    score_points: Callable[[np.ndarray], tuple[Tensor, Tensor]],
    seed: int,
    *,
    min_generations: int,
    num_survivors: int,
) -> np.ndarray:
    """Search for points of high gain or high utility, by repeated selection and mutation.

    Args:
        space: The space to search.
        X: The `n x d` initial population of feasible points.
        score_points: Maps `k x d` points to their `k` gains as experiments and their `k x L`
            utilities as actions. Both are maximized.
        seed: The random seed.
        min_generations: The number of generations, before those added for the dimension `d`.
        num_survivors: The number of points to return by gain. The best by utility are added.

    Returns:
        `k x d` feasible points from all generations, possibly with duplicates.
    """
    generator = np.random.default_rng(seed)
    gains, utilities = score_points(X)
    visited = {point.tobytes() for point in X}
    num_extra_generations = len(space.names) // _PARAMETERS_PER_EXTRA_GENERATION
    for _ in range(min_generations + min(num_extra_generations, _MAX_EXTRA_GENERATIONS)):
        parents = _select_points(X, gains, utilities, _NUM_PARENTS)
        offspring = space.mutate_points(parents.repeat(_OFFSPRING_PER_PARENT, axis=0), generator)
        unvisited = {key: point for point in offspring if (key := point.tobytes()) not in visited}
        if not unvisited:
            continue
        visited.update(unvisited)
        offspring = np.stack(list(unvisited.values()))
        offspring_gains, offspring_utilities = score_points(offspring)
        X = np.concatenate([X, offspring])
        gains = torch.cat([gains, offspring_gains])
        utilities = torch.cat([utilities, offspring_utilities])
    return _select_points(X, gains, utilities, num_survivors)
