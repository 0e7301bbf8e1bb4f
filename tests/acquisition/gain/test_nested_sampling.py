"""Objectives that are not weighted sums, against nested sampling from stock fantasy models."""

import pytest
import torch
from botorch.acquisition.objective import GenericMCObjective
from botorch.acquisition.risk_measures import CVaR
from botorch.models.transforms import Log
from botorch.models.transforms.input import InputPerturbation
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Branin
from torch.testing import assert_close

from botorch_mocu import (
    MOCU,
    BMAModel,
    LogMOCU,
    fit_bma,
    qLogMultiObjectiveMOCU,
    qMOCU,
    remaining_mocu,
    robust_action,
)
from botorch_mocu.acquisition.gain.nonlinear_decision import NonlinearDecision
from botorch_mocu.exceptions import UnsupportedInputError
from tests.reference import (
    build_gp,
    build_three_members,
    make_toy_data,
    make_unit_bounds,
    rand,
    tensor,
)

SQUARED_DISTANCE = GenericMCObjective(lambda Y, X=None: -(Y[..., 0] - 0.8).square())


def build_sampler(num_samples, seed=0):
    return SobolQMCNormalSampler(torch.Size([num_samples]), seed=seed)


def compute_gain(utilities):
    """Compute `E[max_a u] - max_a E[u]` from `S x A` utilities."""
    return utilities.amax(-1).mean() - utilities.mean(0).max()


@torch.no_grad()
@pytest.mark.parametrize("q", [1, 2])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_squared_distance_matches_fantasy_models(is_mixture, q):
    members = build_three_members(*make_toy_data())
    pool = rand(12, 2)
    X = rand(4, q, 2)
    model = BMAModel(members, [0.5, 0.3, 0.2]) if is_mixture else members[0]
    expected = []
    for batch in X:
        after = model.fantasize(batch, build_sampler(2048)).posterior(pool)
        expected.append(compute_gain(-((after.mean - 0.8).square() + after.variance)[..., 0]))
    expected = torch.stack(expected)
    assert_close(
        qMOCU(model, pool, objective=SQUARED_DISTANCE)(X),
        expected,
        rtol=0,
        atol=0.12 * expected.max(),
    )
    sampled_utilities = SQUARED_DISTANCE(model.posterior(pool).rsample(torch.Size([10**5])))
    assert_close(
        remaining_mocu(model, pool, objective=SQUARED_DISTANCE),
        compute_gain(sampled_utilities),
        rtol=0.06,
        atol=0,
    )
    assert torch.equal(
        robust_action(model, pool, objective=SQUARED_DISTANCE),
        pool[sampled_utilities.mean(0).argmax()],
    )


@torch.no_grad()
@pytest.mark.parametrize("maximize", [True, False])
def test_log_outcomes_match_fantasy_models(maximize):
    X, Y = make_toy_data()
    pool = rand(12, 2)
    latent = build_gp(X, Y, outputscale=0.3, outcome_transform=None)
    expected = []
    latent.posterior(pool)
    for x in pool[:5]:
        after = latent.fantasize(x[None], build_sampler(2048)).posterior(pool)
        expected.append(
            compute_gain((2 * maximize - 1) * (after.mean + after.variance / 2).exp()[..., 0])
        )
    model = build_gp(X, Y.exp(), outputscale=0.3, outcome_transform=Log())
    actual = MOCU(model, pool, maximize=maximize)(pool[:5, None])
    expected = torch.stack(expected)
    assert_close(actual, expected, rtol=0, atol=0.12 * expected.max())


@torch.no_grad()
def test_risk_measure_matches_fantasy_models():
    X, Y = make_toy_data()
    pool = rand(8, 2)
    perturbations = 0.1 * torch.randn(4, 2).double()
    unperturbed = build_gp(X, Y)
    risk = CVaR(alpha=0.5, n_w=4)
    expected = []
    points = (pool[:, None] + perturbations).flatten(0, 1)
    unperturbed.posterior(points)
    for x in pool[:4]:
        after = unperturbed.fantasize(x[None], build_sampler(256)).posterior(points)
        expected.append(compute_gain(risk(build_sampler(512, 1)(after)).mean(0)))
    model = build_gp(X, Y, input_transform=InputPerturbation(perturbations))
    actual = MOCU(model, pool, objective=risk)(pool[:4, None])
    expected = torch.stack(expected)
    assert_close(actual, expected, rtol=0, atol=0.12 * expected.max())


def test_objective_may_depend_on_design():
    model = build_gp(*make_toy_data())
    pool = rand(12, 2)
    net_objective = GenericMCObjective(lambda Y, X=None: Y[..., 0] - X.sum(-1))
    best = (model.posterior(pool).mean[:, 0] - pool.sum(-1)).argmax()
    assert torch.equal(robust_action(model, pool, objective=net_objective), pool[best])


def test_box_is_differentiable_and_matches_dense_grid():
    model = build_gp(*make_toy_data())
    X = rand(3, 1, 2)
    exp_objective = GenericMCObjective(lambda Y, X=None: Y[..., 0].exp())
    acqf = LogMOCU(model, bounds=make_unit_bounds(2), objective=exp_objective)
    assert torch.autograd.gradcheck(acqf, X[:1].clone().requires_grad_())
    side = torch.linspace(0, 1, 61, dtype=torch.float64)
    dense = MOCU(model, torch.cartesian_prod(side, side), objective=exp_objective)(X)
    assert_close(acqf(X).exp(), dense, rtol=0, atol=0.1 * dense.max().item())


def test_unsupported_nonlinear_problems_are_rejected():
    X, Y = make_toy_data()
    log_model = build_gp(X, Y.exp(), outcome_transform=Log())
    with pytest.raises(UnsupportedInputError, match="one objective without outcome constraints"):
        qLogMultiObjectiveMOCU(log_model, X)
    with pytest.raises(UnsupportedInputError, match="must be used together"):
        MOCU(build_gp(X, Y, input_transform=InputPerturbation(tensor([[0.1, 0.1]]))), X)


@pytest.mark.parametrize(("seed", "row_count"), [(2, 12), (0, 30)])
def test_sampled_identity_matches_exact_gain_on_default_model(seed, row_count):
    torch.manual_seed(seed)
    branin = Branin(negate=True)
    X = rand(row_count, 2)
    Y = branin(torch.lerp(*branin.bounds, X))[:, None]
    Y += 3 * torch.randn_like(Y)
    model = fit_bma(X, Y, bounds=make_unit_bounds(2))
    pool = rand(50, 2)
    clamped_identity = GenericMCObjective(lambda Y, X=None: Y[..., 0].clamp(-1e5, 1e5))
    with torch.no_grad():
        exact = MOCU(model, pool)(pool[:, None])
        acqf = MOCU(model, pool, objective=clamped_identity)
        assert isinstance(acqf._problem.decision, NonlinearDecision)
        assert_close(acqf(pool[:, None]), exact, rtol=0, atol=0.1 * exact.max().item())
