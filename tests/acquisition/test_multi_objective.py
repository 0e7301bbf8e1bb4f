import pytest
import torch
from botorch.acquisition.multi_objective import (
    qLogExpectedHypervolumeImprovement,
    qLogNoisyExpectedHypervolumeImprovement,
)
from botorch.acquisition.multi_objective.objective import WeightedMCMultiOutputObjective
from botorch.models import ModelListGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.multi_objective.box_decompositions import (
    FastNondominatedPartitioning,
)
from torch.testing import assert_close

from botorch_mocu import BMAModel, ModelAveragedAcquisition, fit_bma, qLogMultiObjectiveMOCU
from botorch_mocu.exceptions import InputError
from tests.reference import build_gp, make_unit_bounds, rand, sample_updated_means, tensor

WEIGHTS = [[0.7, 0.3], [0.2, 0.8], [0.5, 0.5]]


def build_model(m=2, output_scales=(1, 1, 1)):
    """Build a model with separate weights for each output; return each output's members too."""
    X = rand(7, 2)
    Y = [X[:, :1] + (5 * X[:, 1:]).sin() / 3, 1 - X[:, :1] ** 2, X[:, 1:]]
    members = [
        [build_gp(X, y * factor, lengthscale) for lengthscale in (0.25, 0.7)]
        for y, factor in zip(Y[:m], output_scales, strict=False)
    ]
    return BMAModel([ModelListGP(*gps) for gps in zip(*members, strict=True)], WEIGHTS[:m]), members


def sample_means_after(members, pool, X, measured, num_samples=2**13):
    """Sample the `S x A x m` posterior means of `pool` after measuring `X`."""
    columns = []
    for j, gps in enumerate(members):
        after = sample_updated_means(gps, WEIGHTS[j], pool, X, num_samples, seed=j)
        columns.append(
            after[torch.randperm(num_samples)] if measured[j] else after.mean(0).expand_as(after)
        )
    return torch.stack(columns, -1)


def compute_hypervolume(Y, ref_point):
    """Compute the hypervolume of `... x n x m` points by inclusion-exclusion."""
    n = Y.shape[-2]
    subsets = (torch.arange(1, 2**n)[:, None] >> torch.arange(n) & 1).bool()
    corners = Y[..., None, :, :].where(subsets[..., None], torch.inf).amin(-2)
    return (corners - ref_point).relu().prod(-1) @ (2.0 * (subsets.sum(-1) % 2) - 1).double()


@pytest.mark.parametrize(
    "m,q,measured", [(2, 1, [1, 1]), (2, 2, [1, 1]), (2, 1, [0, 1]), (3, 1, [1, 1, 1])]
)
def test_hypervolume_form_matches_brute_force(m, q, measured):
    model, members = build_model(m)
    pool = rand(6, 2)
    ref_point = -0.3 * torch.ones(m).double()
    X = pool[torch.arange(4)[:, None] + torch.arange(q)]
    expected = []
    for batch in X:
        after = sample_means_after(members, pool, batch, measured)
        expected.append(
            compute_hypervolume(after, ref_point).mean()
            - compute_hypervolume(after.mean(0), ref_point)
        )
    mask = torch.tensor([measured]).bool()
    acqf = qLogMultiObjectiveMOCU(
        model, pool, ref_point, X_evaluation_mask=mask, num_fantasies=2048
    )
    assert_close(acqf(X).exp(), torch.stack(expected), rtol=0, atol=0.08 * max(expected).item())


def test_weightings_form_matches_brute_force():
    model, members = build_model()
    pool = rand(12, 2)
    ref_point = tensor([-0.3, -0.1])
    span = model.posterior(pool).mean.amax(0).detach() - ref_point
    weight = (torch.arange(40).double() + 0.5) / 40
    expected = []
    for x in pool[:5]:
        sums = (
            sample_means_after(members, pool, x[None], [1, 1])
            / span
            @ torch.stack([weight, 1 - weight])
        )
        expected.append((sums.amax(1).mean(0) - sums.mean(0).amax(0)).mean())
    acqf = qLogMultiObjectiveMOCU(model, pool, ref_point, form="weightings", num_fantasies=1024)
    assert_close(
        acqf(pool[:5, None]).exp(), torch.stack(expected), rtol=0, atol=0.04 * max(expected).item()
    )


def test_only_hypervolume_values_nonconvex_front():
    X = tensor([[0.0], [0.5], [1.0]])
    noise = tensor([[1e-5], [2e-3], [1e-5]])
    gps = [
        build_gp(X, y, 0.05, train_Yvar=noise)
        for y in (tensor([[1], [0.3], [0]]), tensor([[0], [0.3], [1]]))
    ]
    pool = torch.cat([X, X[1:2] + 0.004])
    hypervolume_gain, weighting_gain = (
        qLogMultiObjectiveMOCU(ModelListGP(*gps), pool, [0, 0], form=form)(pool[3:]).exp()
        for form in ("hypervolume", "weightings")
    )
    assert hypervolume_gain > 1e-3 and weighting_gain < hypervolume_gain / 10


def test_remaining_mocu_equals_expected_hypervolume_regret():
    model, _ = build_model()
    pool = rand(6, 2)
    ref_point = tensor([-0.3, -0.3])
    posterior = model.posterior(pool)
    volumes = compute_hypervolume(posterior.rsample(torch.Size([40_000])), ref_point)
    expected = (volumes.mean() - compute_hypervolume(posterior.mean, ref_point)).item()
    remaining = qLogMultiObjectiveMOCU(model, pool, ref_point).remaining_mocu(2**14)
    assert remaining.item() == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("form", ["hypervolume", "weightings"])
def test_values_and_ref_point_follow_signs_and_units(form):
    unscaled_model = build_model()[0]
    pool = rand(15, 2)
    torch.manual_seed(0)
    scaled_model = build_model(output_scales=(1e6, -1e-3))[0]
    unscaled_acqf = qLogMultiObjectiveMOCU(unscaled_model, pool, form=form)
    signed_acqf = qLogMultiObjectiveMOCU(scaled_model, pool, form=form, maximize=[True, False])
    objective = WeightedMCMultiOutputObjective(tensor([1e-6, -1e3]))
    weighted_acqf = qLogMultiObjectiveMOCU(scaled_model, pool, form=form, objective=objective)
    assert_close(signed_acqf.ref_point, unscaled_acqf.ref_point * tensor([1e6, -1e-3]))
    assert_close(weighted_acqf.ref_point, unscaled_acqf.ref_point)
    factor = 1e3 if form == "hypervolume" else 1
    assert_close(
        signed_acqf(pool[:, None]).exp() / factor,
        unscaled_acqf(pool[:, None]).exp(),
        rtol=1e-5,
        atol=1e-9,
    )
    assert_close(weighted_acqf(pool[:, None]), unscaled_acqf(pool[:, None]), rtol=1e-5, atol=1e-5)
    front = unscaled_model.posterior(unscaled_acqf.pareto_actions()).mean
    assert (front > unscaled_acqf.ref_point).all() and torch.equal(
        signed_acqf.pareto_actions(), unscaled_acqf.pareto_actions()
    )


def test_box_matches_dense_grid():
    model = build_model()[0]
    side = torch.linspace(0, 1, 41).double()
    X = rand(8, 1, 2)
    dense = qLogMultiObjectiveMOCU(model, torch.cartesian_prod(side, side), [-0.3, -0.3])(X).exp()
    box = qLogMultiObjectiveMOCU(model, ref_point=[-0.3, -0.3], bounds=make_unit_bounds(2))(X).exp()
    assert_close(box, dense, rtol=0, atol=0.2 * dense.max().item())


def test_objectives_have_separate_weights_and_training_rows():
    X = rand(30, 4)
    Y = torch.stack([(5 * X[:, 0]).sin(), (5 * X[:, 3]).cos()], -1)
    Y[:8, 0] = Y[-8:, 1] = torch.nan
    model = fit_bma(X, Y, feature_sets=[[0, 1], [2, 3]])
    assert_close(model.weights, torch.eye(2).double(), atol=1e-3, rtol=0)
    assert_close(model.posterior(X[:8]).mean[:, 0], (5 * X[:8, 0]).sin(), atol=0.15, rtol=0)


@pytest.mark.filterwarnings("ignore:Failed to (compile|load)")
@pytest.mark.parametrize("shared", [False, True])
def test_stock_hypervolume_improvement_is_the_weighted_sum(shared, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.load", None)  # BoTorch's build takes a minute
    model, members = build_model()
    model = BMAModel(model.models, [0.7, 0.3]) if shared else model
    baseline = members[0][0].train_inputs[0]
    X = rand(6, 1, 2)
    ref_point = tensor([-0.3, -0.3])
    partitioning = FastNondominatedPartitioning(ref_point, model.posterior(baseline).mean.detach())

    def build_ehvi(model):
        sampler = SobolQMCNormalSampler(torch.Size([2048]), seed=0)
        return qLogExpectedHypervolumeImprovement(model, ref_point, partitioning, sampler)

    def build_nehvi(model):
        sampler = SobolQMCNormalSampler(torch.Size([512]), seed=0)
        return qLogNoisyExpectedHypervolumeImprovement(model, ref_point, baseline, sampler)

    for factory, tolerance in ((build_ehvi, 0.04), (build_nehvi, 0.1)):
        expected = ModelAveragedAcquisition(model, factory)(X).exp()
        stock = factory(model)
        assert_close(stock(X).exp(), expected, rtol=0, atol=tolerance * expected.max().item())
    assert stock(baseline[:, None]).exp().max() < 0.01 * expected.max()


def test_errors_name_invalid_arguments():
    model = build_model()[0]
    pool = rand(5, 2)
    for message, tested_model, options in [
        ("2 to 4 objectives", model.subset_output([0]), {}),
        ("ref_point must have 2", model, {"ref_point": [0.0]}),
        ("ref_point has nan", model, {"ref_point": [0.0, torch.nan]}),
        ("maximize must have", model, {"maximize": [True] * 3}),
        ("form must be", model, {"form": "area"}),
    ]:
        with pytest.raises(InputError, match=message):
            qLogMultiObjectiveMOCU(tested_model, pool, **options)
