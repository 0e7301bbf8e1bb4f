"""Selection of the actions of a large set that are likely to become the best."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.acquisition.actions.utility import Utility
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.numerics.envelope import compute_argmax
from botorch_mocu.numerics.normal import compute_log_interval_probability
from botorch_mocu.numerics.sampling import thin_ranking

# The number of simulated experiments: more cover the space better, at linear cost.
NUM_PROBES = 48
# Simulations per retained action: more find rarer winners, at linear cost.
SIMULATIONS_PER_ACTION = 3
# Simulated outcomes are overdispersed, since the best action changes mainly in the tails.
OUTCOME_SD_INFLATION = 1.3
# Two probes are treated as independent and can remove too much variance, so it has this floor.
MIN_VARIANCE_RATIO = 1e-3


@torch.no_grad()
def select_likely_winners(
    utility: Utility, actions: ActionSet, log_ei: Tensor, max_count: int, seed: int
) -> Tensor:
    """Select the actions that are the best most often after simulated experiments.

    In a dense set these are mainly neighbours of the incumbent, whose expected improvement is
    small, so a ranking by `log_ei` alone would miss them.

    Args:
        utility: The utility of the actions.
        actions: The `A` actions.
        log_ei: Their `A` log expected improvements, which select the probes and break ties.
        max_count: The number of actions to select.
        seed: The seed of the simulation.

    Returns:
        At most `max_count` indices, by descending win count.
    """
    ranking = log_ei.argsort(descending=True, stable=True)
    # With contexts, successive probes measure their actions in successive contexts.
    probe_inputs = actions.ensembles[0].expand_actions(actions.X[thin_ranking(ranking, NUM_PROBES)])
    probe_indices = torch.arange(len(probe_inputs), device=ranking.device)
    probe_X = probe_inputs[probe_indices, probe_indices % probe_inputs.shape[1]]
    probes = ActionSet(tuple(ensemble.pointwise for ensemble in actions.ensembles), (), probe_X)
    num_simulations = SIMULATIONS_PER_ACTION * max_count
    generator = torch.Generator().manual_seed(seed)

    # Even simulations observe one probe, and the others two.
    probe_pairs = torch.randint(
        len(probes), (num_simulations, 2), generator=generator, device="cpu"
    )
    probe_pairs[::2, 1] = probe_pairs[::2, 0]
    is_probed = torch.zeros(num_simulations, len(probes)).to(actions.X)
    is_probed.scatter_(1, probe_pairs.to(ranking), 1.0)
    shape = len(actions.ensembles), num_simulations, len(probes)
    normals = torch.randn(shape, generator=generator, dtype=torch.float32).to(actions.X)
    outcomes = OUTCOME_SD_INFLATION * normals * is_probed
    scenario_shape = num_simulations, utility.scenario_dim
    scenarios = torch.rand(scenario_shape, generator=generator, dtype=torch.float32).to(actions.X)
    outcome_sds = []
    for ensemble, posteriors in zip(actions.ensembles, probes.posteriors, strict=True):
        _, sd = ensemble.compute_mean_and_sd(posteriors)
        outcome_sds.append((sd**2 + ensemble.average_members(posteriors.noise))[0].sqrt())

    def simulate_utilities(block: ActionSet) -> Tensor:
        """Compute the `num_simulations x n` expected utilities after the simulated outcomes."""
        log_feasibility = outcomes.new_zeros(())
        if block.compute_log_success:
            log_feasibility = block.compute_log_success(block.X)
        means = []
        for j, ensemble in enumerate(block.ensembles):
            posteriors = block.posteriors[j]
            covariance = ensemble.compute_covariance(probes.posteriors[j], posteriors)
            loadings = covariance / outcome_sds[j][:, None]
            mean = torch.addmm(ensemble.average_members(posteriors.mean), outcomes[j], loadings)
            is_constrained = j >= block.num_objectives
            if is_constrained or j in block.objective_transforms:
                prior_variance = ensemble.compute_mean_and_sd(posteriors)[1].square()
                variance = prior_variance - is_probed @ loadings.square()
                variance = variance.maximum(MIN_VARIANCE_RATIO * prior_variance)
                if is_constrained:
                    bounds = block.constraint_bounds[j - block.num_objectives]
                    log_probability = compute_log_interval_probability(mean, variance, *bounds)
                    log_feasibility = log_feasibility + log_probability
                else:
                    mean = block.objective_transforms[j].compute_mean(mean, variance)
            means.append(mean)
        utilities = utility.compute_utility(utility.normalize_objectives(means), 0, scenarios)
        return utilities * log_feasibility.exp() if block.may_be_infeasible else utilities

    block_maxima = []
    block_winners = []
    block_start = 0
    for block in actions.iterate_blocks():
        utilities = simulate_utilities(block)
        best_indices = compute_argmax(utilities)
        block_maxima.append(utilities.gather(1, best_indices[:, None])[:, 0])
        block_winners.append(best_indices + block_start)
        block_start += len(block)
    best_blocks = torch.stack(block_maxima).argmax(0, keepdim=True)
    winners = torch.stack(block_winners).gather(0, best_blocks)[0]
    win_counts = torch.bincount(winners, minlength=len(actions))
    return ranking[win_counts[ranking].argsort(descending=True, stable=True)[:max_count]]


class NearestActionLookup:
    """An extra-action generator that restores the pruned action nearest to each experiment."""

    def __init__(self, X: Tensor, fallback_X: Tensor, max_distance: float) -> None:
        """Index the actions.

        Args:
            X: The `A x d` actions before pruning.
            fallback_X: The `d` values of the action to use if none is within `max_distance`.
            max_distance: A Euclidean distance, with each column divided by its range.
        """
        span = X.amax(0) - X.amin(0)
        self._span = span.where(span > 0, torch.inf)
        self._max_distance = max_distance
        # `KDTree.query` returns the index `A` if it finds no neighbour.
        self._X = torch.cat([X, fallback_X[None]])
        self._tree = KDTree((X / self._span).cpu().numpy())

    def __call__(self, X: Tensor, posteriors: list[MemberPosteriors]) -> Tensor:
        """Map `b x q x d` experiments to `b x q x 1 x d` actions."""
        normalized_X = (X.detach() / self._span).cpu().numpy()
        _, indices = self._tree.query(normalized_X, distance_upper_bound=self._max_distance)
        return self._X[torch.as_tensor(indices, device=X.device)].unsqueeze(-2)
