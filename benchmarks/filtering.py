"""The two-compartment model's ranking from exact moments, compared with simulated paths.

Errors are those of the three expected costs, against a grid of 11 nodes for each parameter.
"""

import numpy as np
import torch
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu.problems import FilterDesign

PROBLEM = FilterDesign.two_compartments()


def rank_by_exact_moments(num_samples):
    belief = PROBLEM.belief(num_samples)
    return belief, belief.expected_remaining_mocu()


def compute_expected_costs(belief, remaining_mocu):
    return remaining_mocu + belief.weights @ PROBLEM.least_cost(belief.models)


def estimate_filter_error(rates):
    """Estimate the optimal filter's mean squared error from one path per row of `n x 3` rates."""
    num_paths = len(rates)
    drift = PROBLEM.drift(rates)
    transition = torch.linalg.matrix_exp(PROBLEM.step * drift)
    half_transition = torch.linalg.matrix_exp(0.5 * PROBLEM.step * drift)
    # The 2 x 2 products are written out, which is faster than a batched matrix product.
    (a11, a12), (a21, a22) = transition.permute(1, 2, 0).contiguous()
    noise_gain = 0.1 * PROBLEM.step**0.5 * half_transition.permute(1, 2, 0).contiguous()
    (b11, b12), (b21, b22) = noise_gain
    Y = torch.zeros(PROBLEM.times, 2, num_paths)
    noise = torch.randn(PROBLEM.times, 3, num_paths, dtype=torch.float32)
    Y[0, 0] = PROBLEM.start[0]
    for t in range(1, PROBLEM.times):
        y1, y2 = Y[t - 1]
        w1, w2, _ = noise[t]
        Y[t, 0] = a11 * y1 + a12 * y2 + b11 * w1 + b12 * w2
        Y[t, 1] = a21 * y1 + a22 * y2 + b21 * w1 + b22 * w2
    X = Y[:, 0] + PROBLEM.noise_sd * noise[:, 2]
    Y = Y.flatten(0, 1)
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(X @ X.T), X @ Y.T, upper=False)
    return (Y.square().sum() - whitened.square().sum()) / len(Y) / (num_paths - len(X))


def estimate_costs_from_paths(num_paths):
    """Estimate the 3 expected costs, with `num_paths` paths per node of the observed parameter."""
    belief = PROBLEM.belief()
    expected_costs = []
    for parameter_index in range(3):
        nodes, node_indices = belief.models[:, parameter_index].unique(return_inverse=True)
        errors = []
        for node in nodes:
            rates = torch.stack([marginal.sample((num_paths,)) for marginal in PROBLEM.prior], -1)
            rates[:, parameter_index] = node
            errors.append(estimate_filter_error(rates))
        node_weights = torch.zeros(len(nodes)).index_add(0, node_indices, belief.weights)
        expected_costs.append(torch.stack(errors) @ node_weights)
    return torch.stack(expected_costs)


if __name__ == "__main__":
    options = parse_arguments(__doc__, 3, paths=10_000)
    reference_costs = compute_expected_costs(*rank_by_exact_moments(11**3))
    rows = []
    for num_samples in (27, 125):
        runs = [time_call(rank_by_exact_moments, num_samples) for _ in options.seeds]
        rankings, exact_seconds = zip(*runs, strict=True)
        error = (compute_expected_costs(*rankings[0]) / reference_costs - 1).square().mean().sqrt()
        rows.append([f"{num_samples} nodes", format_mean_se(exact_seconds, 2), f"{error:.1e}"])
    squared_errors = []
    path_seconds = []
    for seed in options.seeds:
        torch.manual_seed(seed)
        costs, seconds = time_call(estimate_costs_from_paths, options.paths)
        squared_errors.append((costs / reference_costs - 1).square().mean())
        path_seconds.append(seconds - exact_seconds[0])  # Excludes building the grid.
    error = np.mean(squared_errors) ** 0.5
    rows.append([f"15 x {options.paths} paths", format_mean_se(path_seconds, 2), f"{error:.1e}"])
    print_table(["Method", "Seconds", "Relative error"], rows)
