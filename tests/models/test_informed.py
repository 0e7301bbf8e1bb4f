"""GPs whose mean function and hyperpriors come from domain knowledge."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import LogNormal
from torch.testing import assert_close

from botorch_mocu import MOCU, Campaign, fit_bma
from botorch_mocu.exceptions import InputError
from botorch_mocu.models import coefficient_posterior, log_evidence
from botorch_mocu.priors import Decreasing, Formula, Increasing, Irrelevant, NoiseLevel
from tests.reference import compute_log_knowledge_gradient, rand, tensor

HALL_PETCH = Formula(lambda x, a, b: a + b / x["d"].sqrt(), {"a": (0, 2e8), "b": (0, 1e6)})


def make_hall_petch_data(n):
    d = 1e-6 * 100 ** rand(n, 1)
    return d, 7e7 + 6e5 / d.sqrt() + 4e6 * torch.randn_like(d)


def test_linear_coefficients_are_integrated_out():
    d, Y = make_hall_petch_data(5)
    test_X = tensor([[5e-7], [1e-5], [3e-4]])
    gp = fit_bma(d, Y, feature_names=["d"], knowledge=[HALL_PETCH]).models[-1]
    all_X = torch.cat([d, test_X])
    basis = torch.cat([torch.ones_like(all_X), all_X.rsqrt()], -1)
    mean = basis @ tensor([1e8, 5e5])
    residual_covariance = gp.covar_module.kernels[0](gp.input_transform(all_X)).to_dense() * Y.var()
    K = (basis * (tensor([1e8, 5e5]) / 1.959964) ** 2 @ basis.T + residual_covariance).detach()
    train_covariance = K[:5, :5] + gp.likelihood.noise.detach() * Y.var() * torch.eye(5)
    kalman_gain = torch.linalg.solve(train_covariance, K[:5, 5:]).T
    assert_close(
        gp.posterior(test_X).mean[:, 0],
        mean[5:] + kalman_gain @ (Y[:, 0] - mean[:5]),
        rtol=1e-6,
        atol=0,
    )
    assert_close(
        gp.posterior(test_X).covariance_matrix,
        K[5:, 5:] - kalman_gain @ K[:5, 5:],
        rtol=1e-5,
        atol=0,
    )
    assert_close(
        log_evidence(gp)[0],
        torch.distributions.MultivariateNormal(mean[:5], train_covariance).log_prob(Y[:, 0]),
    )
    assert_close(
        MOCU(gp, test_X)(test_X[:, None]),
        compute_log_knowledge_gradient(gp, test_X, test_X).exp(),
        rtol=1e-5,
        atol=1e-9,
    )


def test_correct_formula_gains_weight_and_incorrect_formula_loses_weight():
    d, Y = make_hall_petch_data(12)
    incorrect = Formula(lambda x, a: a * x["d"], {"a": (4e12, 5e12)})
    assert fit_bma(d, Y, feature_names=["d"], knowledge=[HALL_PETCH]).weights[-1] > 0.95
    assert fit_bma(d, Y, feature_names=["d"], knowledge=[incorrect]).weights[-1] < 0.05
    model = fit_bma(d, Y, feature_names=["d"], knowledge=[incorrect, HALL_PETCH])
    assert model.names[-2:] == ["knowledge 1", "knowledge 2"]
    assert model.weights[-1] > 0.9


def test_nonlinear_coefficients_extrapolate_and_reload():
    T = 300 + 200 * rand(8, 1)
    Y = 5 * (-900 * (1 / T - 1 / 400)).exp() + 0.01 * torch.randn_like(T)
    formula = Formula(
        lambda x, A, E: A * (-E * (1 / x[0] - 1 / 400)).exp(), {"A": (1, 20), "E": (100, 3000)}
    )
    model = fit_bma(T, Y, knowledge=[formula])
    test_T = tensor([[600.0]])
    assert model.posterior(test_T).mean.item() == pytest.approx(5 * np.exp(0.75), rel=0.03)
    reloaded = fit_bma(T, Y, knowledge=[formula], bounds=tensor([[0], [900]]))
    reloaded.load_state_dict(model.state_dict())
    assert_close(reloaded.posterior(test_T).mean, model.posterior(test_T).mean)


def test_nonlinear_posterior_matches_grid_quadrature():
    S = tensor([[0.3], [0.8], [1.4], [2.0]])
    sd = 0.05
    Y = 6 * S / (4 + S) + sd * tensor([[0.5], [-1], [0.3], [0.8]])
    priors = {
        "V": torch.distributions.LogNormal(1.5, 0.7),
        "K": torch.distributions.Gamma(3.0, 0.7),
    }
    formula = Formula(lambda x, V, K: V * x[0] / (K + x[0]), priors)
    model = fit_bma(S, Y, torch.full_like(Y, sd**2), knowledge=[formula])
    V, K = torch.cartesian_prod(*[torch.linspace(0.02, 30, 1000).double()] * 2).T
    sum_of_squares = ((V * S / (K + S) - Y) / sd).square().sum(0)
    weights = (priors["V"].log_prob(V) + priors["K"].log_prob(K) - sum_of_squares / 2).softmax(0)

    def compute_interval(values):
        order = values.argsort()
        return values[order][torch.searchsorted(weights[order].cumsum(0), tensor([0.025, 0.975]))]

    for summary, values in zip(coefficient_posterior(model), (V, K), strict=True):
        assert summary["mean"] == pytest.approx(float(weights @ values), rel=0.1)
        assert [summary["2.5%"], summary["97.5%"]] == pytest.approx(
            compute_interval(values).tolist(), rel=0.25
        )
    predicted_interval = (
        model.posterior(tensor([[30.0]])).quantile(tensor([0.025, 0.975])).flatten()
    )
    assert_close(predicted_interval, compute_interval(V * 30 / (K + 30)), rtol=0.2, atol=0)


def test_log_normal_coefficient_stays_positive():
    X = rand(6, 1)
    formula = Formula(lambda x, a, b: a + b * x[0], {"a": (9, 11), "b": LogNormal(0.0, 2.0)})
    model = fit_bma(X, 10 - 0.1 * X + 0.1 * torch.randn_like(X), knowledge=[formula])
    assert 0 < coefficient_posterior(model)[1]["2.5%"] < 0.05


def test_formula_of_correlated_proxy_gains_weight():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"cheap": generator.uniform(1, 6, 200), "kind": [*"abcdefghij"] * 20})
    actual_gaps = 0.3 + 1.3 * table["cheap"] + 0.25 * generator.standard_normal(200)
    table["gap"] = actual_gaps[table["cheap"] < 1.7][:6]
    formula = Formula("a + b * cheap", {"a": (-1, 1), "b": (0.8, 2)})
    campaign = Campaign(table, minimize="gap", knowledge=[formula])
    assert campaign.weights["gap"]["knowledge"] > 0.9
    assert (campaign.predict()["gap_mean"] - actual_gaps).std() < 0.5
    slope = campaign.coefficients.set_index("coefficient").loc["b"]
    assert slope["2.5%"] < 1.3 < slope["97.5%"]


def test_nonfinite_formula_error_names_candidate():
    table = pd.DataFrame({"d": [4.0, 9, 16, 25, 0, 2], "y": [3, 2, 1.5, 1, None, None]})
    formula = Formula("a / sqrt(d)", {"a": (0, 10)})
    with pytest.raises(InputError, match="Row 4: the formula is not finite at d = 0"):
        Campaign(table, "y", knowledge=[formula])
    model = fit_bma(
        *tensor(table[:4].to_numpy()).split(1, 1), feature_names=["d"], knowledge=[formula]
    )
    with pytest.raises(InputError, match="not finite at the input"):
        model.posterior(tensor([[-1.0]]))


@pytest.mark.parametrize("name", ["trend", "laws"])
def test_state_dict_of_release_0_2_0_loads(name):
    stored = json.loads(
        (Path(__file__).parents[1] / "stored/model-0.2.0-knowledge.json").read_text()
    )
    formulas = [
        Formula(lambda x, a, b: a + b * x[0].log(), {"a": (0, 3), "b": LogNormal(0.0, 0.5)}),
        Formula(lambda x, v, k: v * x[0] / (k + x[0]), {"v": (1, 9), "k": (0.5, 5)}),
        Formula(lambda x, p: 1.7 * x[0] ** p, {"p": (0.1, 0.9)}),
    ]
    model = fit_bma(
        tensor(stored["X"]),
        tensor(stored["Y"]),
        knowledge=formulas if name == "laws" else [Increasing(0)],
        kernels=["additive+matern", "quadratic+rbf", "rbf"],
    )
    state = stored[name]["state"].items()
    model.load_state_dict(
        {key: torch.tensor(value, dtype=getattr(torch, dtype)) for key, (dtype, value) in state}
    )
    posterior = model.posterior(tensor(stored["at"]))
    assert_close(posterior.mean[:, 0], tensor(stored[name]["mean"]))
    assert_close(posterior.variance[:, 0], tensor(stored[name]["variance"]))


def test_trend_irrelevance_and_noise_statements_affect_posterior():
    X = rand(5, 3) * tensor([1e-9, 1, 1e4])
    Y = 1e3 * torch.randn(5, 1).double()
    knowledge = [Increasing(0), Irrelevant(1), Decreasing(2), NoiseLevel(5e3, factor=1.2)]
    gp = fit_bma(X, Y, knowledge=knowledge).models[-1]
    low, high = X.aminmax(dim=0)
    corners = torch.cat([low[None], low + (high - low).diag()])
    change = gp.posterior(corners).mean[1:, 0] - gp.posterior(corners).mean[0]
    assert change[0] > 500 and change[1].abs() < 20 and change[2] < -500
    assert 4e3 < (gp.likelihood.noise.sqrt() * Y.std()).item() < 6e3


def test_campaign_resolves_knowledge_by_column_name():
    d, Y = make_hall_petch_data(30)
    frame = pd.DataFrame({"d": d[:, 0], "k": 6e5, "mill": ["a", "b"] * 15, "strength": Y[:, 0]})
    frame.loc[frame["d"].rank() <= 22, "strength"] = np.nan
    formula = Formula(lambda x, a: a + x["k"] / x["d"].sqrt(), {"a": (0, 2e8)})
    campaign = Campaign(frame, "strength", knowledge=[formula, Irrelevant("mill")])
    campaign.predict()  # This fits with gradients disabled.
    assert not campaign.model.failures and campaign.recommend().index[0] == d.argmin()
    assert campaign.predict()["strength_mean"].max() == pytest.approx(Y.max().item(), rel=0.1)
    for message, statement in [
        ("Did you mean 'mill'", Irrelevant("mil")),
        ("feature as 'mill'", Increasing("mill")),
        ("no target 'y'", Increasing("d", target="y")),
        ("no numeric feature 'size'", Formula(lambda x: x["size"])),
        ("not finite", Formula(lambda x: (-x["d"]).log())),
        ("low < high", Formula(lambda x, a: a * x["d"], {"a": (2, 1)})),
    ]:
        with pytest.raises(InputError, match=message):
            Campaign(frame, "strength", knowledge=[statement]).ask()


def test_knowledge_targets_one_of_several_outputs():
    d, Y = make_hall_petch_data(10)
    Y = torch.cat([(1e5 * d).sin(), Y], -1)
    with pytest.raises(InputError, match="needs a target"):
        fit_bma(d, Y, knowledge=[Increasing(0)])
    formula = Formula(HALL_PETCH.function, HALL_PETCH.coefficients, target=1)
    assert fit_bma(d, Y, feature_names=["d"], knowledge=[formula]).weights[1, -1] > 0.9
