import pytest
import torch
from botorch.acquisition import PosteriorMean
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP
from botorch.optim import optimize_acqf

from botorch_mocu import MOCU, BMAModel, fit_bma, remaining_mocu, robust_action
from botorch_mocu.acquisition.actions import regret
from tests.reference import (
    build_gp,
    build_three_members,
    make_toy_data,
    make_unit_bounds,
    rand,
    tensor,
)

WEIGHTS = [0.5, 0.3, 0.2]


@torch.no_grad()
def estimate_regret(members, pool, sign=1):
    posteriors = [member.posterior(pool) for member in members]
    best = [(sign * p.rsample(torch.Size([20_000]))).amax(1).mean() for p in posteriors]
    mean = sum(w * p.mean for w, p in zip(WEIGHTS, posteriors, strict=True))
    return (tensor(WEIGHTS) @ torch.stack(best) - (sign * mean).max()).item()


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("num_exact", [1024, 64])
@pytest.mark.parametrize("maximize", [True, False])
def test_remaining_mocu_is_the_expected_regret(maximize, num_exact, monkeypatch):
    monkeypatch.setattr(regret, "MAX_EXACT_POINTS", num_exact)
    members = build_three_members(*make_toy_data())
    pool = rand(200, 2)
    model = BMAModel(members, WEIGHTS)
    value = remaining_mocu(model, pool, maximize=maximize)
    assert value.item() == pytest.approx(
        estimate_regret(members, pool, 1 if maximize else -1), rel=0.04
    )
    assert MOCU(model, pool, maximize=maximize)(pool[:, None]).max() < value


@pytest.mark.filterwarnings("ignore:A not p.d.")
def test_remaining_mocu_in_box_matches_dense_grid():
    members = build_three_members(*make_toy_data())
    side = torch.linspace(0, 1, 25, dtype=torch.float64)
    expected = estimate_regret(members, torch.cartesian_prod(side, side))
    value = remaining_mocu(BMAModel(members, WEIGHTS), bounds=make_unit_bounds(2))
    assert value.item() == pytest.approx(expected, rel=0.05)


def test_remaining_mocu_of_weighted_sum_matches_brute_force():
    X, Y = make_toy_data()
    pool = rand(15, 2)
    model = ModelListGP(build_gp(X, Y), build_gp(X, Y.cos(), 0.2))
    transform = ScalarizedPosteriorTransform(tensor([1.0, -2.0]))
    posterior = model.posterior(pool, posterior_transform=transform)
    expected = posterior.rsample(torch.Size([10**5])).amax(1).mean() - posterior.mean.max()
    value = remaining_mocu(model, pool, posterior_transform=transform)
    assert value.item() == pytest.approx(expected.item(), rel=0.03)


def test_fully_measured_noiseless_pool_has_zero_mocu():
    X, Y = make_toy_data(20)
    model = fit_bma(X, Y, torch.zeros_like(Y))
    assert remaining_mocu(model, X) < 1e-6 and MOCU(model, X)(X[:, None]).max() < 1e-6
    assert torch.equal(robust_action(model, X), X[Y.argmax()])
    assert torch.equal(robust_action(model, X, maximize=False), X[Y.argmin()])


def test_robust_action_in_box_maximizes_posterior_mean():
    model = BMAModel(build_three_members(*make_toy_data(12, 4)), WEIGHTS)
    _, best = optimize_acqf(PosteriorMean(model), make_unit_bounds(4), 1, 20, 512)
    assert (
        model.posterior(robust_action(model, bounds=make_unit_bounds(4))[None]).mean >= best - 1e-6
    )
