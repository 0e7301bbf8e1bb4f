import pytest
import torch
from torch.testing import assert_close

from botorch_mocu.decision import choose_experiment, simulate
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems import FilterDesign
from tests.reference import tensor


def test_two_compartment_model_matches_reference_values():
    belief = FilterDesign.two_compartments().belief()
    robust_cost, optimal_cost = (belief.weights @ costs for costs in belief.score(belief.models))
    assert_close(
        torch.stack([robust_cost, optimal_cost]), tensor([0.0343, 0.0079]), rtol=0.02, atol=0
    )
    assert_close(belief.mocu(), robust_cost - optimal_cost)
    expected_costs = optimal_cost + belief.expected_remaining_mocu()
    assert_close(expected_costs, tensor([0.0300, 0.0245, 0.0233]), rtol=0.02, atol=0)
    assert choose_experiment(belief) == 2


def test_cost_matches_simulated_paths():
    problem = FilterDesign.two_compartments(step=0.5)
    belief = problem.belief().update(1, 0.62)
    rates = torch.stack([marginal.sample((20_000,)) for marginal in problem.prior], -1)
    rates[:, 1] = 0.62
    drift = problem.drift(rates)
    paths = [problem.start.expand(len(rates), 2)]
    dt = 0.5 / 20
    transition = torch.linalg.matrix_exp(dt * drift)
    for _ in range(20 * 20):
        paths.append(
            (transition * paths[-1][:, None]).sum(-1) + 0.1 * dt**0.5 * torch.randn(len(rates), 2)
        )
    Y = torch.stack(paths[::20], dim=1)
    X = Y[..., 0] + 0.2 * torch.randn(len(Y), 21)
    Y = Y.flatten(1)
    filter_error = (X @ belief.robust_action().view(42, 21).T - Y).square().mean()
    regression_error = (X @ torch.linalg.lstsq(X, Y).solution - Y).square().mean()
    assert_close(belief.weights @ belief.score(belief.models)[0], filter_error, rtol=0.03, atol=0)
    assert regression_error <= filter_error < 1.01 * regression_error


def test_observing_all_parameters_leaves_no_regret():
    belief = FilterDesign.two_compartments(step=1.0).belief(27)
    curves = simulate(belief, steps=3, runs=2, horizon=2)
    assert_close(curves.regret[:, -1], tensor([0, 0]), atol=1e-9, rtol=0)
    with pytest.raises(InputError, match="No model"):
        belief.update(0, 2.0)
