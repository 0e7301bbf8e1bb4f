import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    qKnowledgeGradient,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
)
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Log, Normalize
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from torch.testing import assert_close

from botorch_mocu import BMAModel, LogMOCU, fit_bma
from botorch_mocu.exceptions import InputError
from tests.reference import (
    build_gp,
    build_three_members,
    compute_mixture_gain,
    make_toy_data,
    make_unit_bounds,
    rand,
    tensor,
)

WEIGHTS = [0.6, 0.3, 0.1]


def make_sampler(sample_count):
    return SobolQMCNormalSampler(torch.Size([sample_count]), seed=0)


def average_members(values):
    return sum(weight * value for weight, value in zip(WEIGHTS, values, strict=True))


@pytest.fixture
def model():
    return BMAModel(build_three_members(*make_toy_data()), WEIGHTS)


def test_moments_samples_and_quantiles_match_mixture(model):
    X = rand(2, 3, 2)
    posterior = model.posterior(X)
    members = [member.posterior(X) for member in model.models]
    mean = average_members([p.mean for p in members])
    assert_close(posterior.mean, mean)
    assert_close(
        posterior.variance, average_members([p.variance + p.mean**2 for p in members]) - mean**2
    )
    samples = make_sampler(2**14)(posterior)[:, 0, :, 0]
    second_moment = average_members([p.covariance_matrix + p.mean @ p.mean.mT for p in members])[0]
    assert_close(samples.T @ samples / len(samples), second_moment, atol=5e-3, rtol=0)
    quantiles = posterior.quantile(tensor([0.05, 0.9]))
    quantile_levels = average_members(
        [torch.special.ndtr((quantiles - p.mean) / p.variance.sqrt()) for p in members]
    )
    assert_close(quantile_levels, tensor([0.05, 0.9]).view(2, 1, 1, 1).expand_as(quantile_levels))


@pytest.mark.parametrize("unit_factor", [1e-20, 1e-7, 1e23])
def test_posterior_is_equivariant_to_outcome_units(unit_factor):
    X, Y = make_toy_data()
    test_X = rand(2, 2).repeat(2, 1)
    unscaled = fit_bma(X, Y).posterior(test_X)
    scaled = fit_bma(X, Y * unit_factor).posterior(test_X)
    assert_close(scaled.variance / unit_factor**2, unscaled.variance, rtol=1e-4, atol=0)
    assert_close(
        make_sampler(8)(scaled) / unit_factor, make_sampler(8)(unscaled), rtol=0, atol=1e-4
    )


def test_botorch_ei_equals_weighted_member_sum(model):
    X = rand(40, 1, 2)
    best_f = tensor(1.0)
    expected = average_members(
        [LogExpectedImprovement(member, best_f)(X).exp() for member in model.models]
    )
    actual = qLogExpectedImprovement(model, best_f, make_sampler(4096))(X).exp()
    assert_close(actual, expected, rtol=0, atol=0.01 * expected.max().item())


def test_botorch_noisy_ei_equals_weighted_member_sum(model):
    X = rand(30, 1, 2)
    X_baseline = model.models[0].train_inputs[0]

    def compute_noisy_ei(gp):
        return qLogNoisyExpectedImprovement(gp, X_baseline, make_sampler(4096))(X).exp()

    expected = average_members([compute_noisy_ei(member) for member in model.models])
    assert_close(compute_noisy_ei(model), expected, rtol=0, atol=0.03 * expected.max().item())


def test_botorch_knowledge_gradient_matches_quadrature(model):
    actions = rand(12, 2)
    x = tensor([[0.35, 0.9]])
    acqf = qKnowledgeGradient(model, num_fantasies=1024, sampler=make_sampler(1024))
    means = model.fantasize(x, acqf.sampler).posterior(actions).mean[..., 0]
    value = acqf(torch.cat([x, actions[means.argmax(-1)]]))
    expected = compute_mixture_gain(model.models, WEIGHTS, actions, x)
    gain = value - model.posterior(actions).mean.max()
    assert gain.item() == pytest.approx(expected.item(), rel=0.05)


def test_thompson_sampling_selects_members_by_weight():
    X = tensor([[0.0], [1.0]])
    model = BMAModel([build_gp(X, X), build_gp(X, 1 - X)], [0.8, 0.2])
    maximizers = MaxPosteriorSampling(model)(X, num_samples=4000)
    assert maximizers.mean().item() == pytest.approx(0.8, abs=0.03)
    paths = draw_matheron_paths(model, torch.Size([2000]))(X)
    assert paths.argmax(-1).double().mean().item() == pytest.approx(0.8, abs=0.04)
    assert PathwiseThompsonSampling(model)(rand(5, 2, 1)).shape == (5,)


@pytest.mark.parametrize("has_fixed_noise", [False, True])
def test_conditioning_equals_construction_from_all_data(has_fixed_noise):
    X, Y = make_toy_data(10)
    X = 2000 * X
    noise = 0.05 * rand(10, 1)

    def build_model(n):
        options = {"outcome_transform": None, "input_transform": Normalize(2, bounds=bounds)}
        if has_fixed_noise:
            options["train_Yvar"] = noise[:n]
        return BMAModel(build_three_members(X[:n], Y[:n], **options), prior_weights=WEIGHTS)

    bounds = 2000 * make_unit_bounds(2)
    test_X = 2000 * rand(5, 2)
    initial = build_model(7)
    expected = build_model(10)
    weights = initial.weights.clone()
    conditioned = initial.condition_on_observations(
        X[7:], Y[7:], noise[7:] if has_fixed_noise else None
    )
    assert_close(conditioned.weights, expected.weights)
    assert_close(conditioned.posterior(test_X).mean, expected.posterior(test_X).mean)
    assert_close(
        LogMOCU(conditioned, test_X)(test_X[:, None]), LogMOCU(expected, test_X)(test_X[:, None])
    )
    assert_close(initial.weights, weights)


def test_noise_is_in_raw_units():
    X, Y = make_toy_data()
    model = BMAModel([build_gp(X, 100 * Y, train_Yvar=torch.full_like(Y, 4.0))])
    x = rand(1, 2)
    noise = tensor([[900.0]])
    variance = model.posterior(x).variance
    assert_close(model.posterior(x, observation_noise=noise).variance, variance + 900)
    conditioned = model.condition_on_observations(x, tensor([[50.0]]), noise=noise)
    assert_close(conditioned.posterior(x).variance, 1 / (1 / variance + 1 / 900))


@pytest.mark.parametrize("options", [{}, {"train_Yvar": 0.02 + torch.zeros(8, 1).double()}])
def test_fantasy_weights_average_to_current_weights(options):
    model = BMAModel(build_three_members(*make_toy_data(), **options), WEIGHTS)
    fantasy = model.fantasize(rand(3, 2, 2), make_sampler(1024))
    assert fantasy.batch_shape == (1024, 3)
    assert fantasy.weights.std(0).min() > 0.01
    assert_close(fantasy.weights.mean(0), tensor(WEIGHTS).expand(3, 3), atol=0.01, rtol=0)


def test_multi_output_scalarization_and_subsetting():
    X, Y = make_toy_data()
    members = [
        ModelListGP(build_gp(X, Y, lengthscale), build_gp(X, -(Y**2), lengthscale))
        for lengthscale in (0.2, 0.6)
    ]
    test_X = rand(4, 2)
    transform = ScalarizedPosteriorTransform(tensor([2.0, -1.0]), 3.0)
    for weights in ([0.3, 0.7], [[0.3, 0.7], [0.9, 0.1]]):
        model = BMAModel(members, weights)
        posterior = model.posterior(test_X, posterior_transform=transform)
        samples = make_sampler(2**13)(model.posterior(test_X))
        expected = transform.evaluate(samples)
        assert_close(posterior.mean[:, 0], expected.mean(0), atol=5e-3, rtol=0)
        assert_close(posterior.variance[:, 0], expected.var(0), atol=0, rtol=0.03)
        assert_close(model.posterior(test_X, [1]).mean, model.posterior(test_X).mean[:, 1:])


def test_state_dict_reloads_in_new_process(tmp_path):
    X, Y = make_toy_data(12)
    candidates = rand(30, 2)
    model = fit_bma(X, Y)
    scores = LogMOCU(model, candidates)(candidates[:, None])
    expected = [model.weights, model.posterior(candidates).mean.detach(), scores]
    torch.save([X, Y, candidates, model.state_dict(), expected], tmp_path / "saved.pt")
    code = """
import sys, torch
from botorch_mocu import *
X, Y, candidates, state, expected = torch.load(sys.argv[1], weights_only=True)
model = fit_bma(X, Y, bounds=torch.tensor([[-3.0, -3.0], [9.0, 9.0]]))
model.posterior(candidates)
model.load_state_dict(state)
scores = LogMOCU(model, candidates)(candidates[:, None])
actual = [model.weights, model.posterior(candidates).mean, scores]
torch.testing.assert_close(actual, expected)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved.pt"], check=True)


@pytest.mark.parametrize(
    "release,kernels",
    [
        ("0.1.0", ["rbf", "matern", "linear+matern"]),
        ("0.2.0", ["additive+matern", "quadratic+rbf", "short-range"]),
    ],
)
def test_state_dict_from_earlier_release_loads(release, kernels):
    stored = json.loads((Path(__file__).parents[1] / f"stored/model-{release}.json").read_text())
    X = tensor(stored["X"])
    model = fit_bma(X, X.prod(-1, keepdim=True), kernels=kernels)
    state_dict = {
        key: torch.tensor(values, dtype=getattr(torch, dtype))
        for key, (dtype, values) in stored["state"].items()
    }
    model.load_state_dict(state_dict)
    assert_close(model.posterior(X + 0.1).mean, tensor(stored["mean"]))


def test_warm_start_on_more_data_preserves_targets():
    X, Y = make_toy_data(12)
    Y[8:] += 3
    model = BMAModel([build_gp(X, Y)])
    model.load_state_dict(BMAModel([build_gp(X[:8], Y[:8], 0.02, noise=1e-4)]).state_dict())
    assert_close(model.posterior(X).mean, Y, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
def test_errors_name_invalid_arguments(model):
    X, Y = make_toy_data()
    members = list(model.models)
    for message, arguments, options in [
        ("at least one", [[]], {}),
        ("must have 3 entries", [members, [1, 2]], {}),
        ("negative", [members, [1, -1, 1]], {}),
        ("weights has nan", [members, [1, torch.nan, 1]], {}),
        ("all zero", [members, [0, 0, 0]], {}),
        ("prior_weights", [members, WEIGHTS], {"prior_weights": WEIGHTS}),
        ("evidence must be", [members], {"evidence": "third"}),
        (r"models\[3\].*Log", [[*members, SingleTaskGP(X, Y.exp(), outcome_transform=Log())]], {}),
        (r"models\[3\].*other outcomes", [[*members, build_gp(X, Y)]], {}),
        (r"models\[3\].*outputs", [[*members, SingleTaskGP(X, Y.repeat(1, 2))]], {}),
        (r"models\[0\].*BoTorch GP", [[torch.nn.Linear(1, 1)]], {}),
    ]:
        with pytest.raises(InputError, match=message):
            BMAModel(*arguments, **options)
    with pytest.raises(InputError, match="noise must be None for a model that infers its noise"):
        model.condition_on_observations(X, Y, noise=Y.abs())
