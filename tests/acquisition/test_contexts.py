"""Actions that are valued by their mean, or their worst, over contexts."""

import pytest
import torch
from botorch.models import ModelListGP, SingleTaskVariationalGP
from botorch.models.transforms import Log
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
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
from botorch_mocu.acquisition.actions import ObjectiveSpec, build_decision
from botorch_mocu.acquisition.gain import Experiments, WorstCaseEstimator
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.bma.to_ensembles import build_ensembles
from botorch_mocu.models.ensemble import averaging
from botorch_mocu.models.ensemble.contexts import Contexts, take_worst_case
from botorch_mocu.models.ensemble.priors import StructuredPrior
from tests.reference import (
    build_gp,
    build_three_members,
    compute_gain_by_quadrature,
    compute_gain_of_means,
    compute_moments,
    make_toy_data,
    make_unit_bounds,
    rand,
    sample_updated_means,
    tensor,
)

LEVELS = tensor([0.1, 0.5, 0.9])
WEIGHTS = tensor([0.5, 0.2, 0.3])
OPTIONS = {"contexts": {1: LEVELS}, "context_weights": WEIGHTS}
ACTIONS = torch.stack([torch.linspace(0, 1, 9), torch.full((9,), 7.0)], dim=1).double()


def expand_actions(actions=ACTIONS):
    return torch.cartesian_prod(actions[:, 0], LEVELS)


def average_contexts(values):
    return values.unflatten(-1, (-1, len(LEVELS))) @ WEIGHTS


@torch.no_grad()
def compute_reference_gains(models, weights, candidates, actions=ACTIONS):
    gains = []
    for x in candidates:
        moments = [compute_moments(model, expand_actions(actions), x[None]) for model in models]
        means, covariances, outcome_means, variances = map(torch.stack, zip(*moments, strict=True))
        sds = variances.flatten().sqrt()
        slopes = average_contexts(covariances[..., 0]) / sds[:, None]
        gains.append(
            compute_gain_by_quadrature(
                weights, average_contexts(means), slopes, outcome_means[:, 0], sds
            )
        )
    return torch.stack(gains)


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
@pytest.mark.parametrize("model_type", ["gp", "members", "default", "variational"])
@pytest.mark.parametrize("chunk_entries", [1, 2**16])
def test_gain_matches_dense_quadrature(model_type, chunk_entries, monkeypatch):
    monkeypatch.setattr(averaging, "MAX_CHUNK_ENTRIES", chunk_entries)
    X, Y = make_toy_data()
    model = {
        "gp": lambda: BMAModel([build_gp(X, Y)]),
        "members": lambda: BMAModel(build_three_members(X, Y), tensor([0.5, 0.3, 0.2])),
        "default": lambda: fit_bma(X, Y),
        "variational": lambda: BMAModel([SingleTaskVariationalGP(X, Y).eval()], tensor([1.0])),
    }[model_type]()
    candidates = rand(6, 2)
    expected = compute_reference_gains(model.models, model.weights, candidates)
    actual = MOCU(model, ACTIONS, **OPTIONS)(candidates[:, None])
    assert_close(actual, expected, rtol=0, atol=2e-4 * float(expected.max()))


@torch.no_grad()
def test_gain_matches_fantasize():
    model = build_gp(*make_toy_data())
    X = rand(4, 1, 2)
    fantasies = model.fantasize(X, SobolQMCNormalSampler(torch.Size([4096]), seed=0))
    means = average_contexts(fantasies.posterior(expand_actions()).mean[..., 0])
    expected = means.amax(-1).mean(0) - means.mean(0).amax(-1)
    assert_close(MOCU(model, ACTIONS, **OPTIONS)(X), expected, rtol=0.02, atol=1e-4)


def test_batch_and_pending_gains_match_sampling():
    members = build_three_members(*make_toy_data())
    model = BMAModel(members, tensor([0.5, 0.3, 0.2]))
    X = rand(3, 2)
    means = sample_updated_means(members, model.weights, expand_actions(), X)
    expected = compute_gain_of_means(average_contexts(means)).view(1)
    assert_close(qMOCU(model, ACTIONS, **OPTIONS)(X), expected, rtol=0.05, atol=0)
    pending = qMOCU(model, ACTIONS, X_pending=X[:2], **OPTIONS)
    assert_close(pending(X[2:]), expected, rtol=0.05, atol=0)


@torch.no_grad()
def test_robust_action_and_remaining_mocu_match_posterior_samples():
    model = build_gp(*make_toy_data())
    posterior = model.posterior(expand_actions())
    best = average_contexts(posterior.mean[:, 0]).argmax()
    samples = average_contexts(posterior.sample(torch.Size([2**16]))[..., 0])
    assert torch.equal(robust_action(model, ACTIONS, **OPTIONS), ACTIONS[best])
    expected = (samples.amax(-1) - samples[:, best]).mean()
    assert_close(remaining_mocu(model, ACTIONS, **OPTIONS), expected, rtol=0.05, atol=0)


def test_box_matches_a_dense_table():
    model = build_gp(*make_toy_data())
    bounds = make_unit_bounds(2)
    grid = torch.linspace(0, 1, 201).double()[:, None].repeat(1, 2)
    candidates = rand(6, 2)
    expected = compute_reference_gains([model], tensor([1.0]), candidates, grid)
    actual = MOCU(model, bounds=bounds, **OPTIONS)(candidates[:, None])
    assert_close(actual, expected, rtol=0, atol=0.02 * float(expected.max()))
    best = robust_action(model, bounds=bounds, **OPTIONS)
    assert_close(best[0], robust_action(model, grid, **OPTIONS)[0], rtol=0, atol=0.005)
    remaining = remaining_mocu(model, bounds=bounds, **OPTIONS)
    assert_close(remaining, remaining_mocu(model, grid, **OPTIONS), rtol=0.05, atol=0)
    acqf = LogMOCU(model, bounds=bounds, **OPTIONS)
    _, log_gain = optimize_acqf(acqf, bounds, q=1, num_restarts=3, raw_samples=32)
    assert log_gain.exp() >= actual.max()


def test_two_objectives_match_sampled_hypervolumes():
    X, Y = make_toy_data()
    models = [build_gp(X, Y), build_gp(X, -Y + X[:, :1])]
    x = rand(1, 2)
    ref_point = tensor([-2.0, -2.0])

    def compute_hypervolume(first, second):
        first, order = (first - ref_point[0]).relu().sort(descending=True)
        heights = (second - ref_point[1]).relu().gather(-1, order).cummax(-1).values
        return (first * heights.diff(prepend=0 * heights[..., :1])).sum(-1)

    means = [sample_updated_means([model], [1.0], expand_actions(), x) for model in models]
    first, second = average_contexts(means[0]), average_contexts(means[1][torch.randperm(2**16)])
    baseline = compute_hypervolume(first.mean(0), second.mean(0))
    expected = compute_hypervolume(first, second).mean() - baseline
    acqf = qLogMultiObjectiveMOCU(
        ModelListGP(*models), ACTIONS, ref_point, num_fantasies=4096, **OPTIONS
    )
    assert_close(acqf(x).exp()[0], expected, rtol=0.1, atol=0)


@torch.no_grad()
def test_nonlinear_outcomes_are_averaged_in_raw_units():
    X, Y = make_toy_data()
    model = build_gp(X, Y.exp(), outcome_transform=Log())
    samples = average_contexts(
        model.posterior(expand_actions()).sample(torch.Size([2**15]))[..., 0]
    )
    best = samples.mean(0).argmax()
    assert torch.equal(robust_action(model, ACTIONS, **OPTIONS), ACTIONS[best])
    expected = (samples.amax(-1) - samples[:, best]).mean()
    assert_close(remaining_mocu(model, ACTIONS, **OPTIONS), expected, rtol=0.1, atol=0)
    assert MOCU(model, ACTIONS, **OPTIONS)(X[:2, None] + 0.1).shape == (2,)


def test_worst_case_gain_matches_sampling():
    members = build_three_members(*make_toy_data())
    model = BMAModel(members, tensor([0.5, 0.3, 0.2]))
    cases = Contexts.create_uniform([1], LEVELS[:, None])
    no_contexts = Contexts.create_uniform([], LEVELS.new_zeros(1, 0))
    ensemble = take_worst_case(*build_ensembles(model), cases, no_contexts, (0, torch.inf))
    decision = build_decision([ensemble], ObjectiveSpec({0: 1.0}), ACTIONS)
    X = rand(4, 1, 2)
    mask = torch.ones(4, 1, 1, dtype=torch.bool)
    estimator = WorstCaseEstimator(decision, Experiments(X[0, :0], mask[0, :0]), 256)
    expected = []
    for x in X:
        means = sample_updated_means(members, model.weights, expand_actions(), x).view(-1, 9, 3)
        worst_means = means.mean(0).amin(-1)
        expected.append((means.amin(-1).amax(-1) - means.amin(-1)[:, worst_means.argmax()]).mean())
    assert_close(decision.means[:, 0], worst_means, rtol=0, atol=1e-3)
    actual = estimator.compute_log_gain(Experiments(X, mask)).exp()
    assert_close(actual, torch.stack(expected), rtol=0.05, atol=1e-4)


def test_several_context_columns_are_paired_and_repeated_actions_merged():
    model = build_gp(*make_toy_data(10, 3))
    contexts = {1: [0.0, 1.0], -1: [0.3, 0.6]}
    actions = rand(5, 3)
    inputs = [actions.clone(), actions.clone()]
    inputs[0][:, 1:] = tensor([0.0, 0.3])
    inputs[1][:, 1:] = tensor([1.0, 0.6])
    means = model.posterior(torch.stack(inputs)).mean.mean(0)
    assert torch.equal(robust_action(model, actions, contexts=contexts), actions[means.argmax()])
    X = rand(3, 1, 3)
    repeated = MOCU(model, torch.cat(inputs), contexts=contexts)
    assert_close(repeated(X), MOCU(model, actions, contexts=contexts)(X))


def test_no_kernel_call_covers_all_actions_contexts_and_candidates(monkeypatch):
    sizes = []
    compute_covariance = StructuredPrior.compute_covariance

    def record_size(self, rows, columns):
        sizes.append(rows[..., 0].numel() * columns.shape[1])
        return compute_covariance(self, rows, columns)

    monkeypatch.setattr(StructuredPrior, "compute_covariance", record_size)
    MOCU(build_gp(*make_toy_data()), rand(50, 2), contexts={1: rand(60)})(rand(400, 1, 2))
    assert 0 < max(sizes) < 50 * 60 * 400 / 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contexts": {2: LEVELS}}, "contexts has column 2, out of range"),
        ({"contexts": [1]}, "contexts must map each column index"),
        ({"contexts": {0: LEVELS, 1: LEVELS[:2]}}, r"contexts\[1\] has shape \(2,\)"),
        ({"contexts": {1: LEVELS, -1: LEVELS}}, "names a column twice"),
        ({"contexts": {1: [torch.nan]}}, r"contexts\[1\]"),
        ({"context_weights": WEIGHTS}, "context_weights needs contexts"),
        (OPTIONS | {"context_weights": [1, 2]}, "context_weights must have 3 entries"),
        (OPTIONS | {"context_weights": [1, -1, 1]}, "must be nonnegative"),
        (OPTIONS | {"target_fidelities": {1: 1.0}}, "Column 1 is in both"),
    ],
)
def test_invalid_contexts_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        MOCU(build_gp(*make_toy_data()), ACTIONS, **options)
