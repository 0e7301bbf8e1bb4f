import itertools

import pytest
import torch
from torch.distributions import Bernoulli, Normal
from torch.testing import assert_close

from botorch_mocu.decision import DesignProblem, choose_experiment, planned_mocu, simulate
from botorch_mocu.problems import GeneNetworkDesign, KuramotoDesign
from tests.reference import tensor


def compute_reference_plan_values(problem, weights, available, horizon):
    """Compute the planned MOCU of each first experiment from the Bellman recursion."""
    costs = problem.cost(problem.prior)
    tables = [
        problem.likelihood(problem.prior, experiment).probs for experiment in problem.experiments
    ]

    def compute_experiment_value(weights, available, i, horizon):
        next_available = available if problem.repeatable else [k for k in available if k != i]
        return sum(
            compute_state_value(weights * p, next_available, horizon - 1)
            for p in (tables[i], 1 - tables[i])
        )

    def compute_state_value(weights, available, horizon):
        if horizon == 0:
            return (weights @ costs).min() - weights @ costs.amin(-1)
        return min(compute_experiment_value(weights, available, i, horizon) for i in available)

    return torch.stack(
        [compute_experiment_value(weights, available, i, horizon) for i in available]
    )


@pytest.mark.parametrize("horizon", [1, 2, 3])
@pytest.mark.parametrize("error", [0.0, 0.15])
def test_planning_equals_enumeration(horizon, error):
    problem = GeneNetworkDesign.random(4, 4, seed=3, error=error)
    expected = compute_reference_plan_values(
        problem, torch.full((16,), 1 / 16).double(), [0, 1, 2, 3], horizon
    )
    assert_close(planned_mocu(problem.belief(), horizon), expected)


class ParityProblem(DesignProblem):
    """Predict whether bits 1 and 2 are equal. Bit 0 is a noisy observation of their parity."""

    prior = tensor([[(a ^ b) ^ (k < 2), a, b] for k in range(5) for a in (0, 1) for b in (0, 1)])
    experiments = tensor([[0], [1], [2]])
    repeatable = False

    def cost(self, models):
        is_equal = (models[:, 1] == models[:, 2]).double()
        return torch.stack([is_equal, 1 - is_equal], -1)

    def likelihood(self, models, experiment):
        return Bernoulli(models[:, int(experiment)])


def test_planning_finds_jointly_informative_experiments():
    belief = ParityProblem().belief()
    assert choose_experiment(belief) == 0 and choose_experiment(belief, horizon=2) == 1
    assert_close(belief.expected_remaining_mocu(), tensor([0.4, 0.5, 0.5]))
    greedy, planned = (simulate(belief, steps=2, runs=20, horizon=h).mocu[:, -1] for h in (1, 2))
    assert planned.max() == 0 and greedy.min() > 0.39


def test_rollouts_match_conjugate_plan():
    class SumProblem(DesignProblem):
        """Estimate a sum by observing either term precisely, or the sum with more noise."""

        prior = Normal(torch.zeros(2).double(), 1.0)
        experiments = tensor([[1, 0], [0, 1], [1, 1]])

        def cost(self, models):
            return (models.sum(-1, keepdim=True) - torch.linspace(-5, 5, 61)) ** 2

        def likelihood(self, models, experiment):
            return Normal(models @ experiment, 1.2 if experiment.all() else 0.3)

    def compute_posterior_variance(rows):
        whitened_design = (
            SumProblem.experiments[list(rows)] / tensor([0.3, 0.3, 1.2])[list(rows), None]
        )
        return (whitened_design.T @ whitened_design + torch.eye(2)).inverse().sum()

    variances = torch.stack(
        [compute_posterior_variance(rows) for rows in itertools.product(range(3), repeat=2)]
    )
    belief = SumProblem().belief(2048)
    assert_close(planned_mocu(belief, 2), variances.view(3, 3).amin(1), rtol=0.12, atol=0)
    assert choose_experiment(belief) == 2 != choose_experiment(belief, horizon=2)


def test_kuramoto_planning_tie_breaking_and_widest_policy():
    problem = KuramotoDesign.five_oscillators(coverage=0.995)
    belief = problem.belief(1024)
    pair_mocus = [belief.mocu_after(belief.experiments[[0, k]]) for k in range(1, 10)]
    assert min(pair_mocus) - 0.01 < planned_mocu(belief, 2)[0] <= min(pair_mocus) + 1e-12
    # Five pairs have their threshold in the middle of their interval.
    assert len({choose_experiment(belief, "entropy", seed) for seed in range(40)}) == 5
    assert belief.experiments[choose_experiment(belief, "widest")].tolist() == [2, 4]
