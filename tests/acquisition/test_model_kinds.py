"""Encoded categories, and models that are not stock exact GPs, against dense references."""

from functools import partial

import gpytorch
import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelList, MultiTaskGP, SingleTaskGP
from botorch.models.deterministic import GenericDeterministicModel
from botorch.models.transforms.input import NumericToCategoricalEncoding
from gpytorch.kernels import InducingPointKernel, RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch.nn.functional import one_hot
from torch.testing import assert_close

from botorch_mocu import MOCU, BMAModel, fit_bma, qLogMultiObjectiveMOCU, robust_action
from botorch_mocu.exceptions import InputError
from tests.reference import (
    build_gp,
    compute_log_gain_of_lines,
    compute_log_knowledge_gradient,
    make_toy_data,
    make_unit_bounds,
    rand,
    tensor,
)


def make_level_data():
    """Return 18 rows of one number, their levels of which 1 is the best, and their outcomes."""
    x = rand(18, 1)
    levels = torch.arange(18) % 3
    return x, levels, torch.sin(4 * x) - (levels[:, None] - 1).abs()


@pytest.mark.parametrize("kind", ["encoding", "task", "task with gaps"])
def test_box_takes_only_the_codes_of_a_transformed_column(kind):
    x, levels, Y = make_level_data()
    step = 3 if kind == "task with gaps" else 1
    X = torch.cat([x, step * levels[:, None]], 1)
    encoding = NumericToCategoricalEncoding(2, {1: 3}, {1: partial(one_hot, num_classes=3)})
    model = (
        SingleTaskGP(X, Y, input_transform=encoding)
        if kind == "encoding"
        else MultiTaskGP(X, Y, -1)
    )
    grid = torch.cartesian_prod(torch.linspace(0, 1, 201).double(), step * tensor([0, 1, 2]))
    expected = grid[model.posterior(grid).mean.argmax()]
    action = robust_action(model, bounds=tensor([[0, 0], [1, 2 * step]]))
    assert action[1] == expected[1]
    assert_close(action, expected, rtol=0, atol=0.006)


@pytest.mark.parametrize("is_declared_in_model", [True, False])
@pytest.mark.parametrize("upper", [[1, 1, 1, 1], [1, 1, 0, 1], [0, 1, 1, 1]])
def test_box_takes_exactly_one_level_of_one_hot_columns(is_declared_in_model, upper):
    x, levels, Y = make_level_data()
    X = torch.cat([x, one_hot(levels)], 1)
    options = {"cat_dims": [[1, 2, 3]]}
    model = (
        fit_bma(X, Y, bounds=make_unit_bounds(4), **options)
        if is_declared_in_model
        else build_gp(X, Y)
    )
    bounds = tensor([[0, 0, 0, 0], upper])
    options = {"bounds": bounds} | ({} if is_declared_in_model else options)
    pairs = torch.cartesian_prod(torch.arange(101), torch.arange(3))
    grid = torch.cat([pairs[:, :1].double() / 100, one_hot(pairs[:, 1])], 1)
    grid = grid[(grid <= bounds[1]).all(-1)]
    assert_close(robust_action(model, **options), robust_action(model, grid), rtol=0, atol=0.011)
    expected = MOCU(model, grid)(grid[::17, None])
    values = MOCU(model, **options)(grid[::17, None])
    assert_close(values, expected, rtol=0, atol=0.1 * expected.max().item() + 1e-4)


def test_bounds_without_any_one_hot_level_are_rejected():
    model = build_gp(*make_toy_data(8, 3))
    with pytest.raises(InputError, match=r"no level of the one-hot columns \[1, 2\]"):
        robust_action(model, bounds=tensor([[0, 0, 0], [1, 0, 0]]), cat_dims=[[1, 2]])


def test_table_without_q_dimension_gives_one_value_for_each_row():
    model = build_gp(*make_toy_data())
    pool = rand(20, 2)
    assert_close(MOCU(model, pool)(pool), compute_log_knowledge_gradient(model, pool, pool).exp())


def test_model_average_as_cost_model_divides_by_its_mean():
    X, Y = make_toy_data()
    model = build_gp(X, Y)
    cost_model = fit_bma(X, 5 + X[:, :1])
    pool = rand(20, 2)
    expected = MOCU(model, pool)(pool) / cost_model.posterior(pool).mean[:, 0]
    assert_close(MOCU(model, pool, cost_model=cost_model)(pool), expected)


def test_sparse_gp_matches_its_stock_posterior():
    X, Y = make_toy_data(12)
    likelihood = GaussianLikelihood()
    kernel = InducingPointKernel(RBFKernel(), X[:5].clone(), likelihood)
    model = SingleTaskGP(X, Y, likelihood=likelihood, covar_module=kernel).eval()
    pool = rand(20, 2)
    experiments = rand(6, 2)
    expected = compute_log_knowledge_gradient(model, pool, experiments).exp()
    assert_close(MOCU(model, pool)(experiments), expected, rtol=1e-5, atol=1e-9)


def test_deterministic_output_shifts_each_action_and_is_never_learnt():
    gp = build_gp(*make_toy_data())
    model = ModelList(gp, GenericDeterministicModel(lambda X: -X[..., 1:]))
    pool = rand(20, 2)
    transform = ScalarizedPosteriorTransform(tensor([1, 1]))
    values = MOCU(model, pool, posterior_transform=transform)(pool)
    posterior = gp.posterior(pool)
    sds = gp.posterior(pool, observation_noise=True).variance.sqrt()
    intercepts = posterior.mean[:, 0] - pool[:, 1]
    slopes = posterior.distribution.covariance_matrix / sds
    expected = tensor([float(compute_log_gain_of_lines(intercepts, row)) for row in slopes]).exp()
    assert_close(values, expected, rtol=0, atol=0.02 * expected.max().item())
    assert qLogMultiObjectiveMOCU(model, pool)(pool[:, None]).max() > -10


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self, stock):
        super().__init__(stock.train_inputs[0], stock.train_targets, stock.likelihood)
        self.mean = stock.mean_module
        self.kernel = stock.covar_module

    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))


def test_plain_gpytorch_members_equal_stock_members():
    X, Y = make_toy_data()
    Y = (Y - Y.mean()) / Y.std()
    members = [SingleTaskGP(X, Y, outcome_transform=None) for _ in range(2)]
    members[1].covar_module.lengthscale = 0.6
    pool = rand(20, 2)
    plain_members = [PlainGP(member).eval() for member in members]
    plain_members[0](pool)  # Leaves caches with an autograd graph.
    plain = BMAModel(plain_members)
    stock = BMAModel(members)
    assert_close(plain.weights, stock.weights)
    assert_close(MOCU(plain, pool)(pool), MOCU(stock, pool)(pool))
    means = [
        model.condition_on_observations(pool[:2], Y[:2]).posterior(pool).mean
        for model in (plain, stock)
    ]
    assert_close(*means)
