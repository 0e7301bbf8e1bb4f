import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from botorch_mocu.decision import choose_experiment, simulate
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems import ClassifierDesign, GeneNetworkDesign


def test_classifier_mocu_equals_excess_error():
    problem = ClassifierDesign.bumps(side=8)
    belief = problem.belief().update(48, 1)
    probabilities = problem.probabilities
    weights = probabilities[:, 48, 1] / probabilities[:, 48, 1].sum()
    predictive = torch.tensordot(weights, probabilities, dims=1)
    assert torch.equal(belief.robust_action(), predictive.argmax(-1))
    assert_close(belief.mocu(), (weights @ probabilities.amax(-1) - predictive.amax(-1)).mean())


def test_mocu_selects_boundary_and_entropy_selects_edges():
    belief = ClassifierDesign.bumps(side=8).belief()
    assert abs(choose_experiment(belief, "mocu") - 49.5) < 5
    assert abs(choose_experiment(belief, "entropy") - 49.5) > 45


def compute_marker_probability(regulation, marker, perturbation):
    """Compute the stationary probability of `marker` from a power of the transition matrix."""
    states = list(itertools.product([0, 1], repeat=len(regulation)))
    transitions = np.zeros((len(states), len(states)))
    for (i, state), flips in itertools.product(enumerate(states), states):
        net_input = regulation @ state
        rule_successor = np.where(net_input == 0, state, net_input > 0)
        successor = np.bitwise_xor(state, flips) if any(flips) else rule_successor
        transitions[i, states.index(tuple(successor))] += np.prod(
            [perturbation if flip else 1 - perturbation for flip in flips]
        )
    return np.linalg.matrix_power(transitions, 2**16)[0] @ np.array(states)[:, marker]


def test_gene_network_costs_are_stationary_probabilities():
    problem = GeneNetworkDesign.random(genes=4, unknown=3)
    costs = problem.cost(problem.prior)
    for model, action in [(0, 0), (5, 1), (7, 9)]:
        regulation = problem.regulation.clone()
        regulation[*problem.unknown.T] = problem.prior[model]
        if action:
            regulation[*problem.edges[action - 1]] = 0
        assert costs[model, action].item() == pytest.approx(
            compute_marker_probability(regulation.numpy(), 0, 0.01)
        )


def test_determining_every_edge_leaves_no_regret():
    belief = GeneNetworkDesign.random().belief()
    mocu_curves, random_curves = (
        simulate(belief, policy, steps=5, runs=200) for policy in ("mocu", "random")
    )
    assert mocu_curves.regret[:, -1].abs().max() < 1e-12 < mocu_curves.mocu[0, 0]
    assert mocu_curves.mocu[:, 1:].mean() < random_curves.mocu[:, 1:].mean()
    noisy_belief = GeneNetworkDesign.random(error=0.2).belief().update(0, 1)
    assert noisy_belief.weights[noisy_belief.models[:, 0] > 0].sum().item() == pytest.approx(0.8)


def test_oversized_networks_are_rejected():
    with pytest.raises(InputError, match="n <= 8"):
        GeneNetworkDesign.random(genes=30)
