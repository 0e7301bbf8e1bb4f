"""Monte Carlo probabilities that a design is optimal, or improves on the incumbents."""

import numpy as np
import pandas as pd
import torch

from botorch_mocu.acquisition.actions import Decision
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.selection.objectives import compute_objective_values
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate
from botorch_mocu.numerics.sampling import thin_ranking

NUM_OPTIMALITY_SAMPLES = 1024  # A standard error of at most 1.6 percentage points.
NUM_PARETO_SAMPLES = 256  # Fewer, since dominance compares every pair of designs.
NUM_IMPROVEMENT_SAMPLES = 512  # Fewer, since every `ask` pays for them.
MAX_CHALLENGERS = 640  # Designs sampled jointly with the recommendation; the cost is cubic.
MAX_PARETO_CHALLENGERS = 192  # The same where every pair is compared in every sample.
MAX_SAMPLED_INPUTS = 4096  # Bounds the memory if each action is sampled in all its contexts,
MIN_CHALLENGERS = 8  # unless that would leave fewer challengers than this.
NUM_SAMPLE_BLOCKS = 16  # Divides the sample counts, and bounds the memory of pairwise comparison.


def _sample_objective_values(
    data: TrainingData,
    surrogate: Surrogate,
    settings: Settings,
    designs: np.ndarray,
    num_samples: int,
) -> np.ndarray:
    """Sample the `S x n x L` true objective values of `n` actions; -inf where infeasible."""
    X = data.X[designs]
    Y = surrogate.action_predictor.sample_joint(X, num_samples, settings.seed)
    results = pd.DataFrame(Y.reshape(-1, Y.shape[-1]), columns=data.output_columns)
    values = compute_objective_values(results, settings, data.observations)
    is_feasible = data.satisfies_outcome_constraints(Y)
    if surrogate.feasibility_model:
        # One threshold per sample, so that a safer design never fails where a riskier succeeds.
        thresholds = np.random.default_rng(settings.seed).random((num_samples, 1))
        success_probability = surrogate.feasibility_model.compute_log_action_probability(X).exp()
        is_feasible &= thresholds < success_probability.numpy()
    return np.where(is_feasible[..., None], values.reshape(num_samples, len(designs), -1), -np.inf)


def _count_comparisons(values: np.ndarray, others: np.ndarray, compare: np.ufunc) -> np.ndarray:
    """Count the `S x r x L` `others` for which `compare(other, value)` holds in every objective.

    `values` has shape `S x n x L`, and the result `S x n`.
    """
    by_objective = zip(np.moveaxis(values, -1, 0), np.moveaxis(others, -1, 0), strict=True)
    holds = [compare(other[:, None], value[..., None]) for value, other in by_objective]
    return np.logical_and.reduce(holds).sum(-1)


def _compute_win_fractions(values: np.ndarray) -> np.ndarray:
    """Map `S x n x L` samples to `S x n` indicators of optimality. Tied designs split one win."""
    is_feasible = values[..., 0] > -np.inf
    if values.shape[-1] == 1:
        is_best = is_feasible & (values == values.max(1, keepdims=True))[..., 0]
        return is_best / is_best.sum(1, keepdims=True).clip(1)
    tie_count = _count_comparisons(values, values, np.equal)
    is_best = is_feasible & (_count_comparisons(values, values, np.greater_equal) == tie_count)
    return is_best / tie_count


def estimate_improvement_probabilities(
    data: TrainingData,
    surrogate: Surrogate,
    settings: Settings,
    designs: np.ndarray,
    incumbents: np.ndarray,
) -> np.ndarray:
    """Estimate the probability that none of the `incumbents` weakly dominates each design.

    Returns:
        One probability for each of `designs`; NaN if there is no incumbent.
    """
    if not len(incumbents):
        return np.full(len(designs), np.nan)
    distinct, indices = np.unique(np.concatenate([designs, incumbents]), return_inverse=True)
    samples = _sample_objective_values(data, surrogate, settings, distinct, NUM_IMPROVEMENT_SAMPLES)
    values, incumbent_values = np.split(samples[:, indices], [len(designs)], axis=1)
    return (_count_comparisons(values, incumbent_values, np.greater_equal) == 0).mean(0)


@torch.no_grad()
def estimate_optimality_probabilities(
    data: TrainingData,
    surrogate: Surrogate,
    decision: Decision,
    recommended: np.ndarray,
    settings: Settings,
) -> pd.Series:
    """Estimate the probability that a design is the best or, in a trade-off, Pareto-optimal.

    Returns:
        Probabilities indexed by design: first the `recommended` ones, then their challengers from
        the most probable down.
    """
    action_designs = data.action_designs
    ranking = action_designs[decision.log_ei.argsort(descending=True, stable=True).numpy()]
    max_count = MAX_PARETO_CHALLENGERS if decision.is_hypervolume else MAX_CHALLENGERS
    samples_per_action = decision.action_set.ensembles[0].samples_per_action
    challengers = thin_ranking(
        torch.from_numpy(ranking[~np.isin(ranking, recommended)]),
        min(max_count, max(MIN_CHALLENGERS, MAX_SAMPLED_INPUTS // samples_per_action)),
    )
    designs = np.concatenate([recommended, challengers.numpy()])
    num_samples = NUM_PARETO_SAMPLES if decision.is_hypervolume else NUM_OPTIMALITY_SAMPLES
    samples = _sample_objective_values(data, surrogate, settings, designs, num_samples)
    blocks = np.split(samples, NUM_SAMPLE_BLOCKS)
    block_means = [_compute_win_fractions(block).mean(0) for block in blocks]
    probabilities = pd.Series(np.mean(block_means, 0), designs)
    count = len(recommended)
    return pd.concat([probabilities[:count], probabilities[count:].sort_values(ascending=False)])
