"""Multi-step lookahead by dynamic programming or rollouts."""

import math

import torch
from torch import Tensor

from botorch_mocu.decision.belief import Belief
from botorch_mocu.support.checks import check_count

# Leaf posteriors of exact dynamic programming. Each costs one ranking of all experiments.
_MAX_EXACT_LEAVES = 20_000
# Outcomes per experiment that are enumerated. Above it, the outcome is treated as continuous.
_MAX_EXACT_OUTCOMES = 16
# Outcomes that a rollout samples at each depth; the last repeats. Early outcomes matter more.
_ROLLOUT_OUTCOME_COUNTS = (8, 3, 1)
# The golden ratio conjugate, whose multiples modulo 1 spread the resampling offsets evenly.
_OFFSET_INCREMENT = 0.618034

#: One `(experiment index, outcome index, branch index)` triple per step from the root.
_Path = tuple[tuple[int, int, int], ...]


@torch.no_grad()
def planned_mocu(belief: Belief, horizon: int) -> Tensor:
    r"""Compute the expected MOCU after each experiment and the best adaptive plan that follows.

    With `V_0(b) = MOCU(b)` and `V_h(b) = min_e E_y[V_{h-1}(b | e, y)]`, the value of experiment
    `e` is `E_y[V_{horizon-1}(belief | e, y)]`. It is exact, by dynamic programming, if the outcomes
    are enumerable and the tree is small. Otherwise rollouts sample the outcomes and choose each
    later experiment greedily.

    Args:
        belief: The current posterior.
        horizon: The number of experiments in a plan, including the first.

    Returns:
        A tensor of `E` values, with `inf` for an experiment that cannot be repeated.
    """
    is_available = belief.available()
    is_repeatable = belief.problem.repeatable
    horizon = check_count("horizon", horizon)
    if not is_repeatable:
        horizon = min(horizon, int(is_available.sum()))
    belief = belief.for_planning()
    is_exact = _can_plan_exactly(belief, is_available, horizon)
    # A posterior does not depend on the order of its observations, so the keys are sorted.
    value_cache: dict[tuple, Tensor] = {}

    def compute_values(node: Belief, path: _Path, is_allowed: Tensor) -> Tensor:
        """Compute the `E` values at `node`, with `inf` for the experiments not evaluated."""
        depth = len(path)
        if depth == horizon - 1:
            return node.expected_remaining_mocu().where(is_allowed, torch.inf)
        if is_exact or depth == 0:
            candidates = is_allowed.nonzero()[:, 0].tolist()
        else:
            candidates = [int(node.expected_remaining_mocu().where(is_allowed, torch.inf).argmin())]
        if is_exact:
            max_outcomes = _MAX_EXACT_OUTCOMES
        else:
            max_outcomes = _ROLLOUT_OUTCOME_COUNTS[min(depth, len(_ROLLOUT_OUTCOME_COUNTS) - 1)]
        # Common random numbers: the offset depends on the branch indices, not on the experiments.
        offset = (0.5 + _OFFSET_INCREMENT * sum(branch + 1 for *_, branch in path)) % 1
        values = torch.full_like(is_allowed, torch.inf, dtype=torch.float64)
        for index in candidates:
            is_allowed_next = is_allowed.clone()
            is_allowed_next[index] = is_repeatable
            expected_value = values.new_zeros(())
            branches = node.branches(index, max_outcomes, offset)
            for branch_index, (outcome_index, probability, child) in enumerate(branches):
                child_path = (*path, (index, outcome_index, branch_index))
                key = tuple(sorted(step[:2] for step in child_path))
                if key not in value_cache:
                    value_cache[key] = compute_values(child, child_path, is_allowed_next).min()
                expected_value += probability * value_cache[key]
            values[index] = expected_value
        return values

    return compute_values(belief, (), is_available)


def _can_plan_exactly(belief: Belief, is_available: Tensor, horizon: int) -> bool:
    """Test whether the tree over the experiments in an `E`-dim mask is small enough to expand."""
    if horizon == 1:
        return True
    indices = is_available.nonzero()[:, 0].tolist()
    num_outcomes = max(len(belief.branches(i, _MAX_EXACT_OUTCOMES + 1, 0.5)) for i in indices)
    depth = horizon - 1
    # A leaf is a multiset of observations, or a set if the experiments are not repeatable.
    if belief.problem.repeatable:
        num_leaves = math.comb(len(indices) * num_outcomes + depth - 1, depth)
    else:
        num_leaves = math.comb(len(indices), depth) * num_outcomes**depth
    return num_outcomes <= _MAX_EXACT_OUTCOMES and num_leaves <= _MAX_EXACT_LEAVES
