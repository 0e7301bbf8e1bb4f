from functools import partial

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import (
    MixedSingleTaskGP,
    ModelListGP,
    MultiTaskGP,
    SingleTaskGP,
    SingleTaskVariationalGP,
)
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import Normalize, Warp
from botorch.models.transforms.input import FilterFeatures
from botorch.optim import optimize_acqf
from gpytorch.kernels import MaternKernel, PeriodicKernel
from gpytorch.means import LinearMean
from torch.testing import assert_close

from botorch_mocu import MOCU, BMAModel, LogMOCU, fit_bma, robust_action
from botorch_mocu.exceptions import InputError
from tests.reference import (
    build_gp,
    build_three_members,
    compute_batch_gain,
    compute_gain_of_means,
    compute_log_knowledge_gradient,
    compute_mixture_gain,
    make_toy_data,
    make_unit_bounds,
    rand,
    sample_updated_means,
    tensor,
)

WEIGHTS = [0.5, 0.3, 0.2]


def build_multi_task_gp(X, Y):
    X = torch.cat([X, (torch.arange(len(X)) % 2)[:, None]], -1)
    return MultiTaskGP(X, Y, task_feature=-1, output_tasks=[0])


GP_FACTORIES = {
    "stock": SingleTaskGP,
    "matern": partial(build_gp, kernel=MaternKernel),
    "matern 3/2": partial(build_gp, kernel=partial(MaternKernel, nu=1.5)),
    "periodic": partial(build_gp, kernel=PeriodicKernel, lengthscale=2.0),
    "main effects": lambda X, Y: fit_bma(X, Y, kernels=["additive+matern"]).models[0],
    "response surface": lambda X, Y: fit_bma(X, Y, kernels=["quadratic+rbf"]).models[0],
    "sampled": lambda X, Y: fit_bma(X, Y).models[0],
    "trend": lambda X, Y: fit_bma(X, Y, kernels=["linear+matern"]).models[0],
    "linear mean": lambda X, Y: build_gp(X, Y, mean_module=LinearMean(2)),
    "fixed noise": lambda X, Y: build_gp(X, 100 * Y, train_Yvar=200 * rand(len(X), 1)),
    "raw": partial(build_gp, outcome_transform=None, input_transform=Normalize(2)),
    "filtered": lambda X, Y: build_gp(X, Y, input_transform=FilterFeatures(torch.tensor([0]))),
    "warped": lambda X, Y: build_gp(
        X, Y, input_transform=Warp(2, [0, 1], bounds=make_unit_bounds(2))
    ),
    "mixed": lambda X, Y: MixedSingleTaskGP(X, Y, cat_dims=[1]),
    "multi-task": build_multi_task_gp,
    "variational": SingleTaskVariationalGP,
}


@pytest.mark.parametrize("kind", GP_FACTORIES)
@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
def test_single_gp_equals_exact_knowledge_gradient(kind):
    model = GP_FACTORIES[kind](*make_toy_data()).eval()
    actions = rand(50, 2)
    X = rand(8, 2)
    model.posterior(X)  # a variational GP initializes itself on first use
    for maximize in (True, False):
        expected = compute_log_knowledge_gradient(model, actions, X, sign=1 if maximize else -1)
        actual = LogMOCU(model, actions, maximize=maximize)(X[:, None])
        assert_close(actual, expected, rtol=1e-10, atol=1e-8)
    assert_close(
        MOCU(model, actions, maximize=False)(X[:, None]), expected.exp(), rtol=1e-8, atol=1e-30
    )


def test_noiseless_mocu_equals_expected_improvement():
    X, Y = make_toy_data(6)
    model = build_gp(X, Y, 0.25, train_Yvar=torch.full_like(Y, 1e-5))
    model.likelihood.noise_covar.noise = torch.full_like(Y[:, 0], 1e-14)
    candidates = rand(40, 1, 2)
    expected = LogExpectedImprovement(model, Y.max())(candidates).exp()
    assert_close(
        MOCU(model, X, include_candidates=True)(candidates), expected, rtol=1e-6, atol=1e-12
    )


@pytest.mark.parametrize("variance_ratio", [1.0, 100.0, 1e4])
@pytest.mark.parametrize("size", [40, 600])
def test_mixtures_match_quadrature(variance_ratio, size):
    X, Y = make_toy_data()
    members = [
        *build_three_members(X, Y)[:2],
        build_gp(X, Y, 0.4, variance_ratio, 0.01 * variance_ratio),
    ]
    model = BMAModel(members, WEIGHTS)
    actions = rand(size, 2)
    expected = compute_mixture_gain(members, WEIGHTS, actions, actions[:10])
    for num_nodes in (40, 80):
        actual = MOCU(model, actions, num_nodes=num_nodes)(actions[:10, None])
        assert_close(actual, expected, rtol=0, atol=2e-4 * expected.max().item())


def test_disagreement_of_confident_members_has_positive_gain():
    X = tensor([[0.0], [1.0]])
    members = [build_gp(X, X, noise=1e-4), build_gp(X, 1 - X, noise=1e-4)]
    assert all(MOCU(member, X)(X[:, None]).max() < 1e-10 for member in members)
    assert_close(
        MOCU(BMAModel(members, [1, 1]), X)(X[:, None]), tensor([0.5, 0.5]), atol=1e-3, rtol=0
    )


def test_fully_bayesian_gp_equals_mixture_of_its_samples():
    X, Y = make_toy_data()
    model = EnsembleMapSaasSingleTaskGP(X, Y, num_taus=2)
    model.covar_module.base_kernel.lengthscale = tensor([[[0.2, 0.9]], [[0.6, 0.3]]])
    members = []
    for i in range(2):
        member = build_gp(X, Y, kernel=partial(MaternKernel, ard_num_dims=2))
        member.covar_module.base_kernel.lengthscale = model.covar_module.base_kernel.lengthscale[i]
        member.covar_module.outputscale = model.covar_module.outputscale[i]
        member.likelihood.noise = model.likelihood.noise[i]
        members.append(member)
    actions = rand(20, 2)
    expected = compute_mixture_gain(members, [0.5, 0.5], actions, actions)
    assert_close(MOCU(model, actions)(actions[:, None]), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("mixture", [False, True])
def test_log_value_and_gradient_are_accurate_where_gain_underflows(mixture):
    X = tensor([[0.0], [0.5]])
    model = build_gp(X, tensor([[45.0], [0.0]]), 0.1, noise=1e-4, outcome_transform=None)
    actions = tensor([[0.0], [1.0]])
    candidates = torch.linspace(0.85, 0.99, 8).double()[:, None]
    expected = compute_log_knowledge_gradient(model, actions, candidates)
    assert expected.max() < -(40**2) / 2
    acqf = LogMOCU(BMAModel([model, model], [1, 3]) if mixture else model, actions)
    x = candidates[:, None].clone().requires_grad_()
    assert_close(acqf(x), expected, rtol=1e-9, atol=0)
    perturbed = compute_log_knowledge_gradient(model, actions, candidates + 1e-8)
    gradient = torch.autograd.grad(acqf(x).sum(), x)[0].flatten()
    assert_close(gradient, (perturbed - expected) / 1e-8, rtol=1e-4, atol=0)


def test_input_transform_equals_prescaled_inputs():
    X, Y = make_toy_data()
    pool = rand(20, 2)
    prescaled = build_gp(X, Y)
    raw = build_gp(2000 * X, Y, input_transform=Normalize(2, bounds=2000 * make_unit_bounds(2)))
    for _ in range(2):
        expected = LogMOCU(prescaled, pool)(pool[:, None])
        assert_close(
            LogMOCU(raw, 2000 * pool)(2000 * pool[:, None]), expected, rtol=1e-8, atol=1e-8
        )
        prescaled = BMAModel([prescaled], [1]).condition_on_observations(pool[:1], Y[:1]).models[0]
        raw = BMAModel([raw], [1]).condition_on_observations(2000 * pool[:1], Y[:1]).models[0]


def test_posterior_transform_scales_and_negates():
    model = BMAModel(build_three_members(*make_toy_data()), WEIGHTS)
    pool = rand(20, 2)
    transform = ScalarizedPosteriorTransform(tensor([-3.0]), offset=10.0)
    expected = 3 * MOCU(model, pool, maximize=False)(pool[:, None])
    assert_close(MOCU(model, pool, posterior_transform=transform)(pool[:, None]), expected)


@pytest.mark.parametrize("batched", [False, True])
def test_weighted_sum_conditions_on_all_outputs(batched):
    X, Y = make_toy_data()
    pool = rand(20, 2)
    Y = torch.cat([Y, (7 * X[:, 1:]).cos()], -1)
    gps = [SingleTaskGP(X, Y[:, [j]]) for j in range(2)]
    model = SingleTaskGP(X, Y) if batched else ModelListGP(*gps)

    def compute_mocu(weights):
        transform = ScalarizedPosteriorTransform(tensor(weights))
        return MOCU(model, pool, posterior_transform=transform, num_fantasies=512)(pool[:4, None])

    assert_close(
        compute_mocu([0.0, 1.0]), compute_log_knowledge_gradient(gps[1], pool, pool[:4]).exp()
    )
    for x, actual in zip(pool[:4], compute_mocu([1.0, -0.5]), strict=True):
        first, second = (sample_updated_means([gp], [1.0], pool, x[None]) for gp in gps)
        expected = compute_gain_of_means(first - 0.5 * second[torch.randperm(len(second))])
        assert actual.item() == pytest.approx(expected.item(), rel=0.05, abs=5e-4)


@pytest.mark.parametrize("num_pending", [1, 3])
def test_pending_points_give_incremental_gain(num_pending):
    members = build_three_members(*make_toy_data())
    pool = rand(25, 2)
    pending = rand(num_pending, 2)
    candidates = pool[:8]
    before = compute_batch_gain(members, WEIGHTS, pool, pending)
    after = [
        compute_batch_gain(members, WEIGHTS, pool, torch.cat([pending, x[None]]))
        for x in candidates
    ]
    expected = torch.stack(after) - before
    for num_fantasies, tolerance in ((32, 0.2), (4096, 0.03)):
        acqf = MOCU(
            BMAModel(members, WEIGHTS), pool, X_pending=pending, num_fantasies=num_fantasies
        )
        assert_close(
            acqf(candidates[:, None]), expected, rtol=0, atol=tolerance * expected.max().item()
        )


@pytest.mark.parametrize("mixture", [False, True])
def test_box_matches_dense_grid(mixture):
    members = build_three_members(*make_toy_data(10))
    model = BMAModel(members, WEIGHTS) if mixture else members[0]
    side = torch.linspace(0, 1, 121, dtype=torch.float64)
    X = rand(40, 1, 2)
    dense = MOCU(model, torch.cartesian_prod(side, side))(X)
    assert_close(
        MOCU(model, bounds=make_unit_bounds(2))(X), dense, rtol=0, atol=0.05 * dense.max().item()
    )


def test_box_with_fixed_column_is_invariant_to_input_units():
    X, Y = make_toy_data(10, 3)
    input_scale = tensor([1e-9, 1.0, 5e3])
    bounds = tensor([[0, 0.5, 0], [1, 0.5, 1]])
    raw = build_gp(
        X * input_scale, Y, input_transform=Normalize(3, bounds=make_unit_bounds(3) * input_scale)
    )
    candidates = rand(10, 1, 3)
    expected = MOCU(build_gp(X, Y), bounds=bounds)(candidates)
    assert_close(
        MOCU(raw, bounds=bounds * input_scale)(candidates * input_scale),
        expected,
        rtol=1e-4,
        atol=1e-7,
    )
    side = torch.linspace(0, 1, 101, dtype=torch.float64)
    dense = MOCU(build_gp(X, Y), torch.cartesian_prod(side, tensor([0.5]), side))(candidates)
    assert_close(expected, dense, rtol=0, atol=0.05 * dense.max().item())


def test_optimizer_finds_maximum_in_box():
    acqf = LogMOCU(build_gp(*make_toy_data()), bounds=make_unit_bounds(2))
    x, value = optimize_acqf(acqf, make_unit_bounds(2), q=1, num_restarts=6, raw_samples=128)
    assert_close(value, acqf(x)[0])
    assert value >= acqf(rand(2000, 1, 2)).max() - 1e-6


def test_many_members_and_features_do_not_underflow():
    X = rand(20, 100)
    members = [build_gp(X, X[:, :1], 1 + i / 4) for i in range(16)]
    values = LogMOCU(BMAModel(members, [1] * 16), bounds=make_unit_bounds(100))(rand(8, 1, 100))
    assert (values > -30).all()


def test_errors_name_invalid_arguments():
    X, Y = make_toy_data()
    model = build_gp(X, Y)
    X_with_nan = X.clone()
    X_with_nan[2, 0] = torch.nan
    for message, call in [
        ("exactly one of", lambda: MOCU(model)),
        ("exactly one of", lambda: MOCU(model, X, bounds=make_unit_bounds(2))),
        ("actions is empty", lambda: MOCU(model, X[:0])),
        ("actions has nan at row 2, column 0", lambda: MOCU(model, X_with_nan)),
        ("actions must have shape n x 2", lambda: MOCU(model, rand(5, 3))),
        ("lower above upper", lambda: MOCU(model, bounds=make_unit_bounds(2).flip(0))),
        ("X_pending has nan", lambda: MOCU(model, X, X_pending=X_with_nan)),
        ("X has nan", lambda: MOCU(model, X)(X_with_nan[:, None])),
        ("batch x 1 x 2", lambda: MOCU(model, X)(rand(4, 2, 2))),
        ("batch x 1 x 2", lambda: MOCU(model, X)(rand(4, 1, 3))),
        ("num_fantasies", lambda: MOCU(model, X, num_fantasies=0)),
        ("needs a posterior_transform", lambda: MOCU(ModelListGP(model, model), X)),
        ("batch dimensions", lambda: MOCU(SingleTaskGP(X[None], Y[None]), X)),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_pruning_gives_lower_bounds_and_keeps_best_candidate():
    X, Y = make_toy_data(15)
    pool = rand(2500, 2)
    model = fit_bma(X, Y)
    candidates = pool[::10, None]
    exact, pruned = (MOCU(model, pool, max_actions=size)(candidates) for size in (None, 256))
    assert (pruned <= exact * 1.001 + 1e-9).all() and (pruned < 0.999 * exact).any()
    assert exact[pruned.argmax()] > 0.99 * exact.max()
    best = model.posterior(pool[:, None]).mean.argmax()
    assert torch.equal(robust_action(model, pool), pool[best])


def test_pruning_restores_only_rows_of_actions():
    X, Y = make_toy_data()
    pool = rand(40, 2)
    non_actions = rand(5, 2)
    model = build_gp(X, Y)
    acqf = LogMOCU(model, pool, max_actions=1)
    best = robust_action(model, pool)
    rows = pool[(pool != best).any(-1)][:5]
    expected = torch.cat(
        [compute_log_knowledge_gradient(model, torch.stack([best, x]), [x]) for x in rows]
    )
    assert_close(acqf(rows[:, None]), expected)
    assert (acqf(non_actions[:, None]).exp() == 0).all()


def test_default_pruning_of_dense_grid_keeps_best_values():
    model = build_gp(*make_toy_data(10))
    side = torch.linspace(0, 1, 101, dtype=torch.float64)
    grid = torch.cartesian_prod(side, side)
    for X in (grid[::31, None], rand(300, 1, 2)):
        exact, default = (MOCU(model, grid, max_actions=size)(X) for size in (len(grid), None))
        assert_close(default, exact, rtol=0, atol=0.05 * exact.max().item())
        assert exact[default.argmax()] > 0.99 * exact.max()
