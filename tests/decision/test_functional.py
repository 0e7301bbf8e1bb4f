import math

import pytest
import torch
from torch.distributions import Independent, Normal, Poisson, StudentT, Uniform
from torch.testing import assert_close

from botorch_mocu import MOCU
from botorch_mocu.decision import (
    Soft,
    Weighted,
    expected_remaining_mocu,
    mocu,
    multi_objective_mocu,
    robust_action,
    scalarize,
)
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import draw_sobol_normal
from tests.reference import build_gp, make_toy_data, rand, tensor

INF = math.inf


def compute_reference_remaining_mocu(costs, likelihoods, weights, measure=None):
    values = []
    for table in likelihoods:
        joints = [joint for joint in (table * weights[:, None]).T if joint.sum() > 0]
        terms = [
            joint.sum() * compute_reference_mocu(costs, joint / joint.sum(), measure)
            for joint in joints
        ]
        values.append(sum(terms))
    return torch.stack(values)


def compute_reference_mocu(costs, weights, measure=None):
    costs = costs[weights > 0]
    weights = weights[weights > 0]
    regrets = (weights[:, None] * costs).sum(0) - weights @ costs.amin(-1)
    return regrets.min() if measure is None else measure(regrets)


def test_quadratic_case_matches_published_values():
    theta = tensor([[1.0], [3.0]])
    weights = tensor([1 / 3, 2 / 3])
    psi = torch.linspace(-4, 0, 12001, dtype=torch.float64)
    costs = (psi**2 + 2 * theta * psi + 10).clamp_min(0)
    likelihoods = tensor([[[0.9, 0.1], [0.3, 0.7]], [[0.8, 0.2], [0.1, 0.9]]])
    assert psi[robust_action(costs, weights)].item() == pytest.approx(-7 / 3)
    expected_costs = expected_remaining_mocu(costs, likelihoods, weights) + weights @ costs.amin(-1)
    assert_close(expected_costs, tensor([4.2711, 4.12]), atol=5e-5, rtol=0)


def test_two_switch_case_matches_published_values():
    costs = tensor([[0.2, 0.8, 0.2, 0.8], [0.15, 0.15, 0.85, 0.85]]).T
    weights = tensor([0.35, 0.3, 0.25, 0.1])
    positive_probability = tensor([[0.4, 0.4, 0.8, 0.8], [0.2, 0.6, 0.2, 0.6]])
    remaining = expected_remaining_mocu(
        costs, torch.stack([1 - positive_probability, positive_probability], -1), weights
    )
    assert mocu(costs, weights).item() == pytest.approx(0.1675)
    assert robust_action(costs, weights) == 1
    assert_close(remaining + weights @ costs.amin(-1), tensor([0.346, 0.355]), atol=5e-4, rtol=0)


@pytest.mark.parametrize("has_infinite_costs", [False, True])
def test_random_tables_match_bayes_rule(has_infinite_costs):
    costs = rand(12, 5)
    weights = rand(12) * (torch.arange(12) > 1)
    if has_infinite_costs:
        costs[:, 1:] = costs[:, 1:].masked_fill(rand(12, 4) < 0.2, INF)
    likelihoods = rand(6, 12, 4) * (rand(6, 12, 4) < 0.4) + tensor([0.01, 0, 0, 0])
    likelihoods /= likelihoods.sum(-1, keepdim=True)
    variants = [
        (None, None),
        (Soft(7.0), lambda r: -(-7 * r).exp().sum().log() / 7),
        (Weighted(0.5), lambda r: (1 - 0.5 * r.min()) * r.min()),
    ]
    for measure, formula in variants:
        expected = compute_reference_remaining_mocu(
            costs, likelihoods, weights / weights.sum(), formula
        )
        assert_close(
            expected_remaining_mocu(costs, likelihoods, weights, measure=measure), expected
        )
        assert_close(
            mocu(costs, weights, measure=measure),
            compute_reference_mocu(costs, weights / weights.sum(), formula),
        )


def test_infinite_costs_count_only_with_positive_weight():
    costs = [[1, INF], [INF, 2]]
    assert mocu(costs) == INF and mocu(costs, [1, 0]) == 0
    tables = torch.stack([torch.eye(2), torch.full((2, 2), 0.5)])
    assert expected_remaining_mocu(costs, tables).tolist() == [0, INF]
    assert mocu([[INF, INF], [3, 2]]) == 0 and robust_action([[INF, INF], [3, 2]]) == 1


def test_mean_minimax_and_cvar_select_different_actions():
    costs = tensor([[0, 4, 2]] * 17 + [[9, 4, 2]] * 2 + [[9, 4, 5]])
    assert [robust_action(costs, criterion=c) for c in ("mean", "minimax", "cvar")] == [0, 1, 2]
    assert robust_action(costs, criterion="cvar", level=0) == 0
    assert robust_action(costs, criterion="cvar", level=0.97) == 1


def test_multi_objective_mocu_uses_one_robust_action_per_scalarization():
    costs = rand(10, 6, 2)
    weights = rand(10).softmax(0)
    objective_weights = torch.linspace(0, 1, 2001).tolist()
    values = torch.stack(
        [compute_reference_mocu(costs @ tensor([w, 1 - w]), weights) for w in objective_weights]
    )
    assert multi_objective_mocu(costs, weights).item() == pytest.approx(
        values.mean().item(), rel=1e-3
    )
    assert_close(
        multi_objective_mocu(costs, weights, tensor([[1, 0]])), mocu(costs[..., 0], weights)
    )
    assert expected_remaining_mocu(scalarize(costs), torch.eye(10)[None]) == 0


def test_gaussian_samples_converge_to_gp_acquisition():
    model = build_gp(*make_toy_data(), noise=0.1)
    actions = rand(6, 2)
    posterior = model.posterior(actions).distribution
    noise_sd = (model.likelihood.noise * model.outcome_transform.stdvs[0] ** 2).sqrt().detach()
    expected = MOCU(model, actions)(actions[:, None])
    errors = []
    for num_samples in (256, 65536):
        normal = draw_sobol_normal(num_samples, 6, 0, actions.device)
        f = (
            posterior.mean + normal @ torch.linalg.cholesky(posterior.covariance_matrix).T
        ).detach()
        gain = mocu(-f) - expected_remaining_mocu(-f, [Normal(column, noise_sd) for column in f.T])
        errors.append((gain - expected).abs().max() / expected.max())
    assert errors[1] < 0.01 and errors[1] < errors[0] / 3


@pytest.mark.parametrize(
    "build_likelihood,tolerance",
    [
        (lambda m: Normal(m, 0.4), 0.002),
        (lambda m: Normal(m, 0.1 + m), 0.002),
        (lambda m: StudentT(4.0, m, 0.3), 0.005),
        (lambda m: Uniform(m - 0.5, m + 0.5), 0.01),
        (lambda m: Poisson(4 * m), 0.03),
    ],
)
def test_other_likelihoods_match_fine_discretization(build_likelihood, tolerance):
    costs = rand(8, 3)
    means = 2 * rand(8)
    likelihood = build_likelihood(means)
    grid = torch.arange(60) if isinstance(likelihood, Poisson) else torch.linspace(-12, 14, 20001)
    likelihood._validate_args = False
    table = likelihood.log_prob(grid.double()[:, None]).softmax(0).T
    expected = expected_remaining_mocu(costs, table[None]).item()
    actual = expected_remaining_mocu(costs, [build_likelihood(means)]).item()
    assert actual == pytest.approx(expected, abs=tolerance * mocu(costs).item())


def test_two_observations_equal_one_with_half_variance():
    costs = rand(8, 3)
    means = rand(8)
    pair = Independent(Normal(means[:, None].expand(8, 2), 0.3), 1)
    vector_mocu, scalar_mocu = expected_remaining_mocu(
        costs, [pair, Normal(means, 0.3 / 2**0.5)], num_outcomes=1024
    )
    assert vector_mocu.item() == pytest.approx(scalar_mocu.item(), rel=0.02)


def test_invalid_input_error_names_argument():
    costs = rand(3, 2)
    for message, call in [
        ("nan for model 1, action 0", lambda: mocu([[1, 2], [math.nan, 1]])),
        ("-inf for model 0", lambda: mocu([[-INF, 2]])),
        ("models x actions", lambda: mocu(rand(3))),
        ("models x actions", lambda: mocu(rand(3, 0))),
        ("3 entries", lambda: mocu(costs, [1, 2])),
        ("negative", lambda: mocu(costs, [1, -1, 1])),
        ("experiments x 3 models", lambda: expected_remaining_mocu(costs, rand(2, 4, 2))),
        ("experiment 0, model 0", lambda: expected_remaining_mocu(costs, 1 + rand(2, 3, 2))),
        ("batch_shape", lambda: expected_remaining_mocu(costs, [Normal(0.0, 1.0)])),
        ("criterion", lambda: robust_action(costs, criterion="best")),
        ("k must be", lambda: Soft(0)),
    ]:
        with pytest.raises(InputError, match=message):
            call()
