"""The remaining MOCU over a finite action set: the expected regret of the robust action."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.acquisition.actions.joint_sampling import MAX_EXACT_POINTS, draw_joint_samples
from botorch_mocu.acquisition.actions.utility import Utility
from botorch_mocu.numerics.sampling import draw_midpoint_sobol, shuffle_rows, thin_ranking

# The number of joint posterior samples: more lower the Monte Carlo error, at linear cost.
DEFAULT_NUM_SAMPLES = 2048
# Bounds the memory of the `S x n` samples.
MAX_SAMPLED_ACTIONS = 3072
# An action that is valued by its worst context takes many samples, but a regret needs a choice.
MIN_SAMPLED_ACTIONS = 8
# A denser table does not hide more exceptional designs, so only this many actions may deviate.
MAX_DEVIATING_ACTIONS = 256
# Actions are dropped while their total expected improvement is below this fraction of the highest.
NEGLIGIBLE_EI_RATIO = 1e-6
# Independent streams of samples. `draw_joint_samples` uses the offsets 0 and 1.
SCENARIO_SEED_OFFSET = 2
SUCCESS_SEED_OFFSET = 3
DEVIATION_SEED_OFFSET = 4


class HiddenDeviations(NamedTuple):
    """Heavy-tailed deviations from the GP posterior that unmeasured actions may have.

    Attributes:
        is_unmeasured: An `A x m` mask, in the decision's order of outputs.
        scales: The `m` scale parameters of their Student t distributions (2 degrees of freedom).
    """

    is_unmeasured: Tensor
    scales: Tensor


@torch.no_grad()
def estimate_expected_regret(
    utility: Utility,
    actions: ActionSet,
    log_ei: Tensor,
    seed: int,
    num_samples: int,
    hidden_deviations: HiddenDeviations | None,
    counts_infeasibility: bool,
) -> Tensor:
    """Estimate `E[max_a u(a)] - max_a E[u(a)]`, the expected value of perfect information.

    Args:
        utility: The utility `u`.
        actions: The `A` actions.
        log_ei: Their `A` log expected improvements, which select the actions to sample.
        seed: The seed of the samples.
        num_samples: The number of joint posterior samples.
        hidden_deviations: Any deviations to add to the samples of the objectives.
        counts_infeasibility: If False, a chosen action that violates an outcome constraint keeps
            its value, so the result is how much better the best feasible action is.

    Returns:
        A scalar tensor, in the user's units.
    """
    best_indices = thin_ranking(utility.find_best_indices(actions), MAX_EXACT_POINTS // 2)
    ranking = log_ei.index_fill(0, best_indices, torch.inf).argsort(descending=True, stable=True)
    relevant = _drop_negligible_actions(ranking, log_ei) if actions.is_single_output else ranking
    max_count = max(
        MIN_SAMPLED_ACTIONS, MAX_SAMPLED_ACTIONS // actions.ensembles[0].samples_per_action
    )
    indices = thin_ranking(relevant, max(max_count, len(best_indices)))
    exact_indices = thin_ranking(indices, MAX_EXACT_POINTS)
    indices = _append_missing(exact_indices, indices)
    deviating_indices = indices[:0]
    if hidden_deviations is not None:
        deviating_indices = _select_deviating_actions(
            ranking, hidden_deviations, min(max_count, MAX_DEVIATING_ACTIONS)
        )
        indices = _append_missing(indices, deviating_indices)

    X = actions.X[indices]
    exact_count = (
        MAX_EXACT_POINTS if actions.ensembles[0].inputs_per_action > 1 else len(exact_indices)
    )
    samples = draw_joint_samples(actions.ensembles, X, num_samples, seed, exact_count)
    if hidden_deviations is not None and len(deviating_indices):
        is_deviating = torch.isin(indices, deviating_indices)
        is_unmeasured = hidden_deviations.is_unmeasured[indices[is_deviating]]
        for j in range(actions.num_objectives):
            deviation_seed = seed + DEVIATION_SEED_OFFSET + j
            deviations = _draw_student_t(num_samples, len(deviating_indices), deviation_seed).to(X)
            scales = hidden_deviations.scales[j] * is_unmeasured[:, j]
            samples[j][:, is_deviating] += scales * deviations
    for k, j in actions.objective_by_constraint.items():
        samples[k] = samples[j]
    for j, transform in actions.objective_transforms.items():
        samples[j] = transform(samples[j])
    sampled_objectives = utility.normalize_objectives(samples)
    mean_objectives = utility.normalize_objectives(list(actions.means[indices].T[:, None]))
    is_feasible = _sample_feasibility(actions, X, samples, seed)
    scenario_seed = seed + SCENARIO_SEED_OFFSET
    scenarios = draw_midpoint_sobol(num_samples, utility.scenario_dim, scenario_seed, X.device)
    scenarios = shuffle_rows(scenarios, scenario_seed)

    # Revealing one linear group after another splits the regret into nonnegative terms.
    total_regret = log_ei.new_zeros(())
    for group in utility.linear_groups:
        j = group.start
        objectives_before = sampled_objectives[:j] + mean_objectives[j:]
        objectives_after = sampled_objectives[: group.stop] + mean_objectives[group.stop :]
        utility_before = utility.compute_utility(objectives_before, j, scenarios, is_exact=True)
        unconstrained = utility.compute_utility(objectives_after, j, scenarios, is_exact=True)
        utility_after = unconstrained * is_feasible
        # Feasibility is revealed with the first group.
        feasibility = is_feasible if j else actions.log_feasibility[indices].exp()
        expected_utility, chosen = (utility_before * feasibility).max(-1)
        chosen = chosen.expand(len(utility_after))[:, None]
        best = utility_after.amax(-1)
        if actions.constraint_bounds and not counts_infeasibility:
            realized = unconstrained.gather(-1, chosen)[:, 0].minimum(best)
        else:
            realized = utility_after.gather(-1, chosen)[:, 0]
        if utility.may_abstain:
            best = best.relu()
            realized = realized * (expected_utility > 0)
        total_regret += ((best - realized) * utility.compute_scenario_weights(j, scenarios)).mean()
    return total_regret


def _append_missing(indices: Tensor, other_indices: Tensor) -> Tensor:
    """Append the entries of the vector `other_indices` that the vector `indices` lacks."""
    return torch.cat([indices, other_indices[~torch.isin(other_indices, indices)]])


def _drop_negligible_actions(ranking: Tensor, log_ei: Tensor) -> Tensor:
    """Truncate a ranking of `A` actions. Each adds at most its expected improvement to MOCU."""
    log_tail_sums = log_ei[ranking].flip(0).logcumsumexp(0).flip(0)
    is_relevant = log_tail_sums > log_ei.max() + math.log(NEGLIGIBLE_EI_RATIO)
    return ranking[: max(1, int(is_relevant.sum()))]


def _select_deviating_actions(
    ranking: Tensor, hidden_deviations: HiddenDeviations, max_count: int
) -> Tensor:
    """Select up to `max_count` evenly spaced unmeasured actions from a ranking of `A` actions."""
    unmeasured = ranking[hidden_deviations.is_unmeasured.any(-1)[ranking]]
    steps = torch.arange(min(len(unmeasured), max_count), device=ranking.device)
    return unmeasured[steps * len(unmeasured) // max(1, len(steps))]


def _draw_student_t(num_samples: int, n: int, seed: int) -> Tensor:
    """Draw `num_samples x n` values with 2 degrees of freedom, stratified in each column."""
    p = (torch.arange(num_samples, dtype=torch.float64, device="cpu") + 0.5) / num_samples
    quantiles = (2 * p - 1) / (2 * p * (1 - p)).sqrt()
    generator = torch.Generator().manual_seed(seed)
    orders = [torch.randperm(num_samples, generator=generator, device="cpu") for _ in range(n)]
    return quantiles[torch.stack(orders, -1)]


def _sample_feasibility(actions: ActionSet, X: Tensor, samples: list[Tensor], seed: int) -> Tensor:
    """Return the feasibility mask of `n x d` designs, broadcastable to the `S x n` samples."""
    is_feasible = X.new_ones(1, len(X), dtype=torch.bool)
    for j, (lower, upper) in enumerate(actions.constraint_bounds, start=actions.num_objectives):
        is_feasible = is_feasible & (samples[j] >= lower) & (samples[j] <= upper)
    if actions.compute_log_success:
        # All designs share one variate: if one fails, so do all with a lower success probability.
        uniform_samples = draw_midpoint_sobol(len(samples[0]), 1, 0, X.device)
        uniform_samples = shuffle_rows(uniform_samples, seed + SUCCESS_SEED_OFFSET)
        is_feasible = is_feasible & (uniform_samples.log() < actions.compute_log_success(X))
    return is_feasible
