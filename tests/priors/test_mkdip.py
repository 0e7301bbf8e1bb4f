import math

import pytest
import torch
from scipy import optimize, stats
from torch.distributions import Normal
from torch.testing import assert_close

from botorch_mocu.exceptions import InputError, KnowledgeWarning
from botorch_mocu.priors import (
    ConditionalEntropy,
    ConditionalProbability,
    Correlation,
    Expectation,
    Range,
    families,
    mkdip,
)
from tests.reference import rand, tensor

pytestmark = pytest.mark.filterwarnings("error::botorch_mocu.exceptions.KnowledgeWarning")


def build_moment_constraints(mean, sd, i=0):
    return [
        Expectation(lambda t: t[..., i], equals=mean),
        Expectation(lambda t: (t[..., i] - mean) ** 2, at_most=sd**2),
    ]


@pytest.mark.parametrize("mean,sd", [(2, 3), (0, 1e-9), (-2e-20, 3e-20), (2e23, 3e23), (300, 0.01)])
def test_mean_and_variance_give_normal_in_any_units(mean, sd):
    result = mkdip("normal", constraints=build_moment_constraints(mean, sd))
    assert result.converged and not result.conflicts and result.slacks[0] < 1e-4 * sd
    assert abs(result.prior.loc - mean) < 1e-4 * sd and abs(result.prior.scale / sd - 1) < 1e-4


@pytest.mark.parametrize("mean", [3.0, 1e-15, 1e12])
def test_positive_mean_gives_exponential(mean):
    prior = mkdip("gamma", [Expectation(0, equals=mean)]).prior
    assert_close(
        torch.stack([prior.concentration, prior.rate * mean]), tensor([1, 1]), atol=5e-3, rtol=0
    )


def test_range_of_scale_parameter_is_symmetric_in_logs():
    prior = mkdip("log-normal", [Range(1e-6, 1e-2)]).prior
    assert_close(
        prior.cdf(tensor([1e-6, 1e-4, 1e-2])), tensor([0.025, 0.5, 0.975]), atol=1e-3, rtol=0
    )


def test_unconstrained_regression_gives_least_squares_posterior():
    X = rand(12, 2)
    y = X @ tensor([3.0, -2]) + 0.1 * torch.randn(12)

    def build_likelihood(samples, X):
        return Normal(samples @ X.T, 0.1)

    result = mkdip("normal", dim=2, data=(X, y), likelihood=build_likelihood, beta=6 / 7)
    is_prior_row = ~torch.isin(y, result.held_out[1])
    X = X[is_prior_row]
    y = y[is_prior_row]
    assert len(y) == 6 == len(result.held_out[0])
    assert_close(result.prior.mean, torch.linalg.solve(X.T @ X, X.T @ y), atol=1e-3, rtol=0)
    assert_close(result.prior.covariance_matrix, 0.01 * (X.T @ X).inverse(), atol=0, rtol=0.01)


def test_no_constraints_give_uniform():
    assert_close(
        mkdip("dirichlet", dim=5).prior.concentration, torch.ones(5).double(), atol=1e-3, rtol=0
    )
    assert_close(mkdip("beta").prior.stddev, tensor(12**-0.5), atol=1e-3, rtol=0)


def test_beta_with_fixed_mean_matches_direct_search():
    optimum = optimize.minimize_scalar(
        lambda n: -stats.beta(0.2 * n, 0.8 * n).entropy(), (1, 4, 50)
    )
    prior = mkdip("beta", [Expectation(0, equals=0.2)]).prior
    assert_close(prior.concentration1, tensor(0.2 * optimum.x), rtol=0.01, atol=0)


@pytest.mark.parametrize("family", ["normal", "log-normal", "gamma"])
def test_range_holds_on_new_samples_and_scales_with_units(family):
    unscaled, scaled = (
        mkdip(family, [Range(2 * factor, 5 * factor, 0.9)]).prior for factor in (1.0, 1e-9)
    )
    samples = unscaled.sample((10**5,))
    assert ((samples > 2) & (samples < 5)).double().mean().item() == pytest.approx(0.9, abs=0.004)
    assert_close(
        torch.stack([scaled.mean, scaled.stddev]) * 1e9,
        torch.stack([unscaled.mean, unscaled.stddev]),
        rtol=0.01,
        atol=0,
    )
    if family == "normal":
        assert_close(unscaled.scale, tensor(1.5 / stats.norm.ppf(0.95)))


def test_joint_normal_satisfies_correlation_and_discontinuous_expectation():
    exceedance = Expectation(lambda t: t[..., 1] > 1e-6, equals=0.7)
    constraints = [
        *build_moment_constraints(500, 20),
        Range(0, 4e-6, of="b"),
        exceedance,
        Correlation("a", "b", -1, 0.6),
    ]
    samples = mkdip("normal", constraints, names=["a", "b"]).prior.sample((10**5,))
    assert samples.T.corrcoef()[0, 1].item() == pytest.approx(-0.6, abs=0.01)
    assert (samples[:, 1] > 1e-6).double().mean().item() == pytest.approx(0.7, abs=0.01)
    assert samples[:, 0].std().item() == pytest.approx(20, rel=0.02)


def estimate_dirichlet_quantities(prior):
    p = prior.sample((10**5,)).view(-1, 2, 3, 2)
    joint = p.sum(2)
    conditional = joint / joint.sum(-1, keepdim=True)
    entropy = -torch.xlogy(joint, conditional).nansum((1, 2))
    mean = joint.mean(0)
    correlation = (mean[1, 1] - mean[1].sum() * mean[:, 1].sum()) / (
        mean.sum(0) * mean.sum(1)
    ).prod().sqrt()
    return torch.stack(
        [(p[:, 1, 2].sum(-1) / p[:, 1].sum((1, 2))).mean(), entropy.mean(), correlation]
    )


def test_dirichlet_statements_hold_on_new_samples():
    constraints = [
        ConditionalProbability({"B": 2}, given={"X": 1}, at_least=0.7),
        ConditionalEntropy("R", given=["X"], at_most=0.3),
        Correlation("X", "R", sign=-1, strength=0.85),
    ]
    result = mkdip("dirichlet", constraints, names={"X": 2, "B": 3, "R": 2})
    probability, entropy, correlation = estimate_dirichlet_quantities(result.prior)
    assert probability > 0.695 and entropy < 0.305 and correlation < -0.845


def test_dirichlet_closed_forms_match_monte_carlo():
    family = families.Dirichlet(list("XBR"), [2, 3, 2], None)
    state = {"concentration": 0.3 + 2 * rand(12)}
    statements = [
        ConditionalProbability({"B": 2}, given={"X": 1}, equals=0),
        ConditionalEntropy("R", given=["X"], at_most=0),
        Correlation("X", "R"),
    ]
    prior = family.build_distribution(state)
    actual = torch.stack([statement.closed_form(family, state) for statement in statements])
    assert_close(actual, estimate_dirichlet_quantities(prior), atol=4e-3, rtol=0)
    p = prior.sample((10**5,))
    data = tensor([[0, 2, 1], [1, 0, 0]])
    assert_close(
        family.compute_model_entropy(state), torch.special.entr(p).sum(-1).mean(), atol=4e-3, rtol=0
    )
    assert_close(
        family.compute_log_likelihood(state, data), p[:, [5, 6]].log().mean(), atol=0.02, rtol=0
    )


def test_normal_wishart_closed_forms_match_monte_carlo():
    family = families.NormalWishart(list("abc"), 4.0)
    state = family.apply_step(family.create_initial_state(), 2 * rand(9) - 1)
    prior = family.build_distribution(state)
    data = rand(4, 3)
    covariance = (state["scale_tril"] @ state["scale_tril"].T * 8).numpy()
    precision = tensor(
        stats.wishart(8, torch.tensor(covariance).inverse().numpy(), seed=0).rvs(40_000)
    )
    mean = torch.distributions.MultivariateNormal(
        state["loc"], precision_matrix=4 * precision
    ).sample()
    model = torch.distributions.MultivariateNormal(mean, precision_matrix=precision)
    flat_samples = torch.cat([mean, precision.flatten(1)], -1)
    conditional_variance = (
        model.covariance_matrix[:, 0, 0]
        - model.covariance_matrix[:, 0, 2] ** 2 / model.covariance_matrix[:, 2, 2]
    )
    for actual, expected in [
        (family.compute_model_entropy(state), model.entropy().mean()),
        (family.compute_log_likelihood(state, data), model.log_prob(data[:, None]).mean()),
        (
            ConditionalEntropy("a", ["c"], at_most=0).closed_form(family, state),
            Normal(0, conditional_variance.sqrt()).entropy().mean(),
        ),
        (prior.entropy(), -prior.log_prob(flat_samples).mean()),
        (prior.sample((40_000,)).std(0), flat_samples.std(0)),
        (family.draw_samples(state, 8192).mean(0), flat_samples.mean(0)),
    ]:
        assert_close(actual, expected, atol=0.04, rtol=0.02)


def test_normal_wishart_with_correlation_uses_only_prior_rows():
    data = 300 + torch.randn(20, 2).double() * tensor([5, 1e-3])
    result = mkdip("normal-wishart", [Correlation(0, 1, 1, 0.7)], dim=2, data=data, beta=1.0)
    prior_rows = data[~(data[:, None] == result.held_out).all(-1).any(-1)]
    assert len(prior_rows) == len(result.held_out) == 10
    covariance = result.prior.scale_tril @ result.prior.scale_tril.T
    assert (covariance[0, 1] / covariance.diagonal().prod().sqrt()).item() == pytest.approx(
        0.7, abs=1e-3
    )
    assert_close(
        (result.prior.loc - prior_rows.mean(0)) / prior_rows.std(0),
        torch.zeros(2).double(),
        atol=1e-2,
        rtol=0,
    )


@pytest.mark.parametrize("beta", [0.3, 0.8])
def test_likelihood_objective_matches_analytic_optimum(beta):
    data = 4 + torch.randn(6).double()
    options = {"data": data, "prior_share": 1.0, "beta": beta}
    prior = mkdip("normal", likelihood=lambda t: Normal(t[:, 0], 2.0), **options).prior
    expected = torch.stack([data.mean(), tensor(2 * math.sqrt((1 - beta) / beta))])
    assert_close(torch.stack([prior.loc, prior.scale]), expected, rtol=0.01, atol=0)


def test_maximal_data_information_matches_direct_search():
    def compute_cost(a):
        distribution = stats.beta(a, a)
        return distribution.expect(lambda p: stats.bernoulli.entropy(p)) - distribution.entropy()

    optimum = optimize.minimize_scalar(compute_cost, bounds=(0.5, 1.5), options={"xatol": 1e-3})
    assert_close(
        mkdip("beta", objective="information").prior.concentration1,
        tensor(optimum.x),
        rtol=0.01,
        atol=0,
    )


@pytest.mark.parametrize(
    "conflicting",
    [
        [Expectation(0, at_least=5), Expectation(0, at_most=3)],
        [Expectation(0, equals=5), Expectation(lambda t: t[:, 0] ** 2, at_most=4)],
        [Range(0, 1), Range(2, 3)],
    ],
)
def test_warning_names_conflicting_constraints(conflicting):
    with pytest.warns(KnowledgeWarning, match=r"constraints\[1\].*constraints\[2\]"):
        result = mkdip("normal", [Range(-100, 100), *conflicting])
    assert len(result.conflicts) == 2 and not result.converged
    assert result.slacks[0] < 1e-3 < result.slacks[1:].max() and result.prior.scale > 0.01


def test_soft_constraint_trades_off_against_entropy():
    constraints = [ConditionalProbability({0: 1}, at_least=0.99)]
    hard, soft = (mkdip("beta", constraints, slack_penalty=penalty) for penalty in (None, 2.0))
    assert hard.slacks < 1e-4 and soft.slacks > 0.1 and soft.converged and soft.prior.mean > 0.55


@pytest.mark.parametrize(
    "family,constraints",
    [
        ("normal", []),
        ("normal", [Expectation(0, equals=2.0)]),
        ("gamma", [Expectation(0, at_least=2.0)]),
        ("log-normal", [Range(low=1.0)]),
    ],
)
def test_improper_prior_raises_input_error(family, constraints):
    with pytest.raises(InputError, match="too weak"):
        mkdip(family, constraints)


def test_errors_name_invalid_arguments():
    for message, call in [
        ("family must be", lambda: mkdip("cauchy")),
        ("give equals", lambda: Expectation(0)),
        ("no variable 'z'", lambda: mkdip("normal", [Range(0, 1, of="z")], names=["a"])),
        ("set dim", lambda: mkdip("normal", build_moment_constraints(0, 1, i=1))),
        ("needs a Dirichlet", lambda: mkdip("gamma", [ConditionalProbability({0: 1}, equals=1)])),
        ("needs a likelihood", lambda: mkdip("normal", objective="information")),
        ("not finite", lambda: mkdip("beta", [Expectation(lambda t: (-t).log(), equals=0)])),
        ("shrinks to a point", lambda: mkdip("beta", data=tensor([0, 1]), prior_share=1, beta=1)),
        ("limit", lambda: mkdip("dirichlet", names=list("abcdefghijklmnopqrst"))),
    ]:
        with pytest.raises(InputError, match=message):
            call()
