import pytest
import torch
from botorch.models import MultiTaskGP, SingleTaskMultiFidelityGP
from botorch.models.cost import AffineFidelityCostModel
from botorch.optim import optimize_acqf_discrete
from torch.testing import assert_close

from botorch_mocu import MOCU, BMAModel, LogMOCU, qLogMOCU, qMOCU, robust_action
from botorch_mocu.exceptions import InputError
from tests.reference import (
    build_gp,
    build_three_members,
    compute_batch_gain,
    compute_log_knowledge_gradient,
    make_toy_data,
    make_unit_bounds,
    rand,
    tensor,
)

WEIGHTS = [0.5, 0.3, 0.2]


@pytest.fixture
def model():
    return BMAModel(build_three_members(*make_toy_data()), WEIGHTS)


@pytest.mark.parametrize("domain", [{"actions": rand(20, 2)}, {"bounds": make_unit_bounds(2)}])
def test_batch_of_one_equals_mocu(model, domain):
    X = rand(6, 1, 2)
    assert_close(qMOCU(model, **domain)(X), MOCU(model, **domain)(X))
    assert_close(qLogMOCU(model, **domain)(X), LogMOCU(model, **domain)(X))


@pytest.mark.parametrize("q", [2, 4])
@pytest.mark.parametrize("weights", [WEIGHTS, [1.0, 0, 0]])
def test_batches_match_brute_force(model, q, weights):
    pool = rand(25, 2)
    X = rand(5, q, 2)
    expected = torch.stack([compute_batch_gain(model.models, weights, pool, batch) for batch in X])
    for num_fantasies, tolerance in ((None, 0.07), (2048, 0.015)):
        actual = qMOCU(BMAModel(model.models, weights), pool, num_fantasies=num_fantasies)(X)
        assert_close(actual, expected, rtol=0, atol=tolerance * expected.max().item())


def test_batch_in_box_matches_dense_grid(model):
    side = torch.linspace(0, 1, 41, dtype=torch.float64)
    X = rand(6, 3, 2)
    dense = qMOCU(model, torch.cartesian_prod(side, side))(X)
    assert_close(
        qMOCU(model, bounds=make_unit_bounds(2))(X), dense, rtol=0, atol=0.08 * dense.max().item()
    )


def test_pending_points_are_part_of_the_batch(model):
    pool = rand(20, 2)
    pending = rand(2, 2)
    X = rand(4, 2, 2)
    joint = qMOCU(model, pool)(torch.cat([pending.expand(4, -1, -1), X], dim=1))
    assert_close(qMOCU(model, pool, X_pending=pending)(X), joint)


def test_only_informative_design_is_not_selected_twice():
    X = tensor([[0.0], [0.5], [1.0]])
    model = build_gp(X, tensor([[0.0], [-5.0], [-5.0]]), 0.05, 30, noise=30)
    choices = X.repeat(4, 1)
    for acqf_class in (LogMOCU, qLogMOCU):
        picks, _ = optimize_acqf_discrete(acqf_class(model, X, X_pending=X[:1]), 2, choices)
        assert sorted(picks.flatten().tolist()) == [0.5, 1.0]


def build_two_source_gp(correlation):
    """Build a GP whose column 1 is the source, with 0 as the target source."""
    x = rand(6, 1)
    X = torch.cat([x, (torch.arange(6) % 2)[:, None]], -1)
    model = MultiTaskGP(X, (6 * x).sin(), task_feature=1)
    task_kernel = model.covar_module.kernels[1]
    task_kernel.covar_factor = tensor(
        [[1.0, 1e-9], [correlation + 1e-9, (1 - correlation**2) ** 0.5 + 1e-9]]
    )
    task_kernel.var = torch.full((2,), 1e-12, dtype=torch.float64)
    return model.eval()


@pytest.mark.parametrize("correlation,expected_source", [(0.0, 0), (1.0, 1)])
def test_cheap_source_is_selected_only_if_correlated_with_target(correlation, expected_source):
    model = build_two_source_gp(correlation)
    x = torch.linspace(0, 1, 15, dtype=torch.float64)
    choices = torch.cartesian_prod(x, tensor([0, 1]))
    options = {"target_fidelities": {1: 0}, "cost_model": lambda X: 1 - 0.9 * X[..., 1]}
    for tested_model in (model, BMAModel([model, model])):
        acqf = MOCU(tested_model, choices, **options)
        assert optimize_acqf_discrete(acqf, 1, choices)[0][0, 1] == expected_source
        target_value, cheap_value = acqf(choices[:, None]).view(-1, 2).T
        assert_close(cheap_value, 10 * correlation * target_value, rtol=1e-4, atol=1e-8)
    assert_close(
        target_value, compute_log_knowledge_gradient(model, choices[::2], choices[::2]).exp()
    )
    assert robust_action(model, bounds=make_unit_bounds(2), target_fidelities={1: 0})[1] == 0


def test_multi_fidelity_value_per_cost():
    X, Y = make_toy_data(10)
    model = SingleTaskMultiFidelityGP(X, Y, data_fidelities=[1]).eval()
    pool = rand(12, 2)
    at_target = torch.cat([pool[:, :1], torch.ones(12, 1)], -1)
    cost = AffineFidelityCostModel({1: 4.0}, fixed_cost=1.0)
    expected = compute_log_knowledge_gradient(model, at_target, pool) - (1 + 4 * pool[:, 1]).log()
    assert_close(
        LogMOCU(model, pool, target_fidelities={1: 1}, cost_model=cost)(pool[:, None]), expected
    )
    expected_batch = qMOCU(model, at_target)(pool[:2]) / (2 + 4 * pool[:2, 1].sum())
    assert_close(qMOCU(model, at_target, cost_model=cost)(pool[:2]), expected_batch)
    with pytest.raises(InputError, match="cost_model must be positive"):
        MOCU(model, pool, cost_model=lambda X: 0 * X[..., 0])(pool[:1])
