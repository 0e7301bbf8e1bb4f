"""The GPs with sampled hyperparameters, which form the default model."""

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

from botorch_mocu import BMAModel, fit_bma
from botorch_mocu.models import leave_one_out
from botorch_mocu.models.bma.groups import build_sampled_bma
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.models.sampled.hyperprior import HyperparameterSamples
from botorch_mocu.models.sampled.kernel import FeatureLayout, SampledKernel
from botorch_mocu.models.sampled.likelihood import MarginalLikelihood
from botorch_mocu.models.sampled.observations import Observations
from botorch_mocu.models.sampled.sampling import sample_gps
from tests.reference import build_three_members, make_toy_data, make_unit_bounds, rand, tensor


def make_mixed_inputs(n):
    """Return `n x 5` inputs: two numeric columns, and three one-hot columns."""
    return torch.cat([rand(n, 2), torch.eye(3).double()[torch.arange(n) % 3]], dim=-1)


@pytest.mark.parametrize("fixed_noise", [0.0, 0.1])
def test_log_evidence_and_gradient_match_dense_kernel(fixed_noise):
    X = make_mixed_inputs(9) - 0.5
    y = rand(9)
    layout = FeatureLayout([0, 1], tensor([0, 2]), [[2, 3, 4]])
    design_keys = tensor([0, 0, 1, 2, 3, 3, 3, 4, 5])
    design_variances = 5.0 * (design_keys == 3)
    row_variances = rand(9)
    nugget_fractions = rand(3, 1)
    is_replicate = (design_keys[:, None] == design_keys).double()
    outlier_terms = design_keys, design_variances, row_variances
    likelihood = MarginalLikelihood(
        layout, *layout(X), y, y * 0 + fixed_noise, y > 0, *outlier_terms
    )
    log_parameters = torch.randn(3, 11).double().requires_grad_()
    mean_slopes = rand(3, 2)
    coordinates = layout(X)[0][:, :2]
    residuals = y - mean_slopes @ (coordinates - coordinates.mean(0)).T
    expected = []
    for parameters, residual, nugget_fraction in zip(
        log_parameters.exp(), residuals, nugget_fractions, strict=True
    ):
        kernel = SampledKernel(layout, parameters[:-1])
        del kernel.log_values
        kernel.log_values = parameters[:-1].log()
        deviation = parameters[-1] * nugget_fraction + design_variances
        noise = parameters[-1] * (1 - nugget_fraction) + fixed_noise + 1e-6 + row_variances
        covariance = kernel(X).to_dense() + deviation * is_replicate + noise.diag()
        data_fit = residual @ torch.linalg.solve(covariance, residual)
        if not fixed_noise:
            # An inverse gamma prior of 4 pseudo-observations on the output scale gives a Student-t.
            data_fit = 13 * ((4 + data_fit) / 13).log()
        expected.append(-(covariance.logdet() + data_fit) / 2)
    expected = torch.stack(expected)
    expected_gradient = torch.autograd.grad(expected.sum(), log_parameters)[0]
    samples = HyperparameterSamples(log_parameters.detach(), mean_slopes, nugget_fractions)
    assert_close(likelihood.compute_log_evidence(samples)[0], expected)
    assert_close(likelihood.compute_gradient(samples), expected_gradient)


@pytest.mark.parametrize("fixed_noise", [0.0, 0.01])
def test_batched_posteriors_match_gpytorch_models(fixed_noise):
    X = make_mixed_inputs(12)
    test_X = make_mixed_inputs(5)
    y = 100 + 7 * (X[:, 0].sin() + X[:, 2])
    data = Observations(X, y, 0 * y + fixed_noise, (y > 0) & (fixed_noise == 0))
    gps = sample_gps(data, FeatureSpec(make_unit_bounds(5), [[2, 3, 4]], X.mean(0)))
    batched = gps.ensemble.predict_members(test_X)
    model = build_sampled_bma([gps])
    for i, member in enumerate(model.models):
        posterior = member.posterior(test_X)
        assert_close(batched.mean[i, 0], posterior.mean[:, 0])
        assert_close(batched.compute_covariance(batched)[i, 0], posterior.covariance_matrix)
    _, mixture_sd = gps.ensemble.compute_mean_and_sd(batched)
    assert_close(mixture_sd[0] ** 2, model.posterior(test_X).variance[:, 0])


def test_posterior_is_invariant_to_category_encoding():
    X = make_mixed_inputs(15)
    test_X = make_mixed_inputs(6)
    Y = (X[:, :1] * X[:, 1:2] + X[:, 3:4]).sin()
    expected = fit_bma(X, Y, cat_dims=[[2, 3, 4]]).posterior(test_X)
    for codes in (tensor([0, 1, 2]), tensor([2, 0, 1])):
        coded_X, coded_test_X = (
            torch.cat([x[:, :2], x[:, 2:] @ codes[:, None]], -1) for x in (X, test_X)
        )
        model = fit_bma(coded_X, Y, feature_names=list("abc"), cat_dims=["c"])
        actual = model.posterior(coded_test_X)
        assert_close([actual.mean, actual.variance], [expected.mean, expected.variance])


@pytest.mark.parametrize(("n", "d"), [(60, 100), (500, 5)])
def test_error_is_comparable_to_map_gp_with_many_features_or_rows(n, d):
    X = rand(n + 300, d)
    latent_Y = torch.sin(4 * X[:, :1]) + 2 * X[:, 1:2] * X[:, 2:3]
    train_Y = latent_Y[:n] + 0.05 * torch.randn(n, 1)
    baseline = SingleTaskGP(X[:n], train_Y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(baseline.likelihood, baseline))
    error, baseline_error = (
        (model.posterior(X[n:]).mean - latent_Y[n:]).std()
        for model in (fit_bma(X[:n], train_Y), baseline)
    )
    assert error < 1.25 * baseline_error


@pytest.mark.parametrize("evidence", ["first", "tempered"])
def test_leave_one_out_matches_model_without_row(evidence):
    X, Y = make_toy_data()
    model, reduced_model = (
        BMAModel(build_three_members(X[i:], Y[i:], outcome_transform=None), evidence=evidence)
        for i in (0, 1)
    )
    ((_, mean, sd),) = leave_one_out(model)
    expected = reduced_model.posterior(X[:1], observation_noise=True)
    assert_close([mean[0], sd[0] ** 2], [expected.mean[0, 0], expected.variance[0, 0]])


def test_leave_one_out_of_default_model_is_accurate_and_calibrated():
    X, Y = make_toy_data(30)
    ((y, mean, sd),) = leave_one_out(fit_bma(X, Y))
    assert_close(y, Y[:, 0])
    assert (mean - y).std() < 0.2 * y.std()
    assert ((mean - y).abs() < 3 * sd).all()
