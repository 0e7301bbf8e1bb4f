import math

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior
from scipy.stats import multivariate_normal
from torch.distributions import Normal

from botorch_mocu import BMAModel, fit_bma
from botorch_mocu.models import log_evidence
from tests.reference import build_gp, make_toy_data, rand, tensor


def test_first_order_equals_log_density_of_raw_outcomes():
    X, Y = make_toy_data()
    Y = 50 * Y + 7
    covariance = 2 * torch.exp(-(torch.cdist(X, X) ** 2) / 0.18) + 0.01 * torch.eye(8)
    models = [
        build_gp(X, Y, 0.3, 2.0),
        build_gp(X, Y, 0.3, 2.0 * Y.var().item(), 30.0, outcome_transform=None),
    ]
    raw_covariance = (covariance - 0.01 * torch.eye(8)) * Y.var() + 30 * torch.eye(8)
    expected = tensor(
        [
            multivariate_normal(Y.mean().expand(8), covariance * Y.var()).logpdf(Y[:, 0]),
            multivariate_normal(torch.zeros(8), raw_covariance).logpdf(Y[:, 0]),
        ]
    )
    torch.testing.assert_close(torch.cat([log_evidence(model) for model in models]), expected)
    weights = BMAModel(models, prior_weights=[1, 3]).weights
    torch.testing.assert_close(weights, (expected + tensor([1, 3]).log()).softmax(0))


def test_batched_gp_has_separate_evidence_per_output():
    X, Y = make_toy_data()
    Y = torch.cat([Y, 30 * Y.cos()], -1)
    joint = SingleTaskGP(X, Y)
    joint.covar_module.lengthscale = tensor([[[0.2, 0.3]], [[0.7, 0.5]]])
    for j in range(2):
        single_output = SingleTaskGP(X, Y[:, [j]])
        single_output.covar_module.lengthscale = joint.covar_module.lengthscale[j]
        torch.testing.assert_close(log_evidence(joint)[j], log_evidence(single_output)[0])


@pytest.mark.parametrize("kernel", [RBFKernel, MaternKernel, None])
@pytest.mark.parametrize("noise", [0.2, 0.0])
def test_second_order_approximates_numerical_integral(kernel, noise):
    """`kernel=None` covers untransformed parameters, and `noise=0` an active bound."""
    X = rand(25, 1)
    Y = torch.sin(9 * X) + noise * torch.randn_like(X)
    prior = (0.0, 1.0) if kernel else (math.sqrt(2), math.sqrt(3))
    covar_module = kernel(lengthscale_prior=LogNormalPrior(*prior)) if kernel else None
    model = SingleTaskGP(X, Y, covar_module=covar_module)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))

    def make_midpoint_grid(low, high, n):
        return low + (high - low) * (torch.arange(n).double() + 0.5) / n, (high - low) / n

    log_lengthscales, lengthscale_step = make_midpoint_grid(-3.6, 1, 60)
    log_noises, noise_step = make_midpoint_grid(math.log(1e-4), 0, 150)
    mean_constants, mean_step = make_midpoint_grid(-4, 4, 40)
    r = (X - X.T).abs() / log_lengthscales.exp().view(-1, 1, 1, 1)
    matern = (1 + 5**0.5 * r + 5 * r**2 / 3) * torch.exp(-(5**0.5) * r)
    K = matern if kernel is MaternKernel else torch.exp(-(r**2) / 2)
    K = K + log_noises.exp().view(-1, 1, 1) * torch.eye(25)
    residual = (Y - Y.mean()) / Y.std() - mean_constants
    log_joint = -(residual * torch.linalg.solve(K, residual.expand(60, 150, -1, -1))).sum(-2) / 2
    log_joint = log_joint - K.logdet()[..., None] / 2 - 25 * (2 * math.pi * Y.var()).log() / 2
    log_joint = log_joint + Normal(*prior).log_prob(log_lengthscales)[:, None, None]
    log_joint = log_joint + Normal(-4, 1).log_prob(log_noises)[:, None]
    integral = log_joint.logsumexp((0, 1, 2)) + math.log(lengthscale_step * noise_step * mean_step)
    assert log_evidence(model, "second").item() == pytest.approx(integral.item(), abs=0.4)
    assert abs(log_evidence(model, "first") - integral) > 1


def test_second_order_preserves_state_and_selects_relevant_features():
    X = rand(25, 4)
    model = fit_bma(X, (5 * X[:, :1]).sin(), feature_sets=[[0, 1], [2, 3]], evidence="second")
    assert model.weights[0] > 0.99
    initial_state = {key: value.clone() for key, value in model.state_dict().items()}
    log_evidence(model.models[0], "second")
    torch.testing.assert_close(dict(model.state_dict()), initial_state, rtol=0, atol=0)
