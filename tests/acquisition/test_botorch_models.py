"""BoTorch's other models and tools, with MOCU and with the default model."""

import io

import pytest
import torch
from botorch.acquisition import qMaxValueEntropy
from botorch.acquisition.cost_aware import GenericCostAwareUtility, InverseCostWeightedUtility
from botorch.acquisition.multi_step_lookahead import qMultiStepLookahead
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import MixedSingleTaskGP, ModelListGP, MultiTaskGP, SingleTaskGP
from botorch.models.cost import FixedCostModel
from botorch.models.deterministic import GenericDeterministicModel
from botorch.models.kernels.orthogonal_additive_kernel import OrthogonalAdditiveKernel
from botorch.models.robust_relevance_pursuit_model import RobustRelevancePursuitSingleTaskGP
from botorch.models.transforms import Warp
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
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
from botorch_mocu.exceptions import NotGaussianError
from tests.reference import (
    build_gp,
    compute_batch_gain,
    compute_mixture_gain,
    make_toy_data,
    make_unit_bounds,
    rand,
    tensor,
)


def test_replicates_of_noisy_experiment_match_brute_force():
    X, Y = make_toy_data()
    pool = rand(20, 2)
    model = build_gp(X, Y, train_Yvar=torch.full_like(Y, 0.5))
    x = pool[MOCU(model, pool)(pool[:, None]).argmax()].expand(4, 2)
    value = qMOCU(model, pool)(x).item()
    assert value == pytest.approx(compute_batch_gain([model], [1.0], pool, x).item(), rel=0.05)
    assert value > 1.3 * MOCU(model, pool)(x[:1]).item()


def test_new_observation_has_noise_of_its_task():
    X, Y = make_toy_data(16, 3)
    X[:, 2] = torch.arange(16) % 2
    model = BMAModel([MultiTaskGP(X, Y, -1, train_Yvar=0.01 + 5 * X[:, 2:], output_tasks=[0])])
    x = tensor([[0.3, 0.9, 0.0]])
    before = model.posterior(x)
    after = model.condition_on_observations(x, before.mean + 1).posterior(x)
    assert_close(after.mean - before.mean, before.variance / (before.variance + 0.01))


def test_warp_with_as_many_inputs_as_outputs_is_not_sliced():
    X, Y = make_toy_data()
    pool = rand(20, 2)

    def build_warped_gp(Y):
        warp = Warp(2, [0, 1], bounds=make_unit_bounds(2))
        warp.concentration0.data, warp.concentration1.data = tensor([[0.5, 2.0], [3.0, 0.7]])
        return SingleTaskGP(X, Y, input_transform=warp).eval()

    first_output = ScalarizedPosteriorTransform(tensor([1.0, 0.0]))
    acqf = MOCU(
        build_warped_gp(torch.cat([Y, X[:, :1]], -1)), pool, posterior_transform=first_output
    )
    expected = compute_mixture_gain([build_warped_gp(Y)], [1.0], pool, pool[:4])
    assert_close(acqf(pool[:4, None]), expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("kind", ["mixed", "sampled", "integer"])
def test_box_restricts_discrete_columns_to_their_values(kind):
    X, Y = make_toy_data(14, 2)
    X[:, 1] = (3 * X[:, 1]).floor()
    bounds = tensor([[0, 0], [1, 2]])
    model = {
        "mixed": lambda: MixedSingleTaskGP(X, Y, cat_dims=[1]),
        "sampled": lambda: fit_bma(X, Y, cat_dims=[1], bounds=bounds),
        "integer": lambda: build_gp(X, Y),
    }[kind]()
    box = {"bounds": bounds, "discrete_dims": [1] if kind == "integer" else []}
    feasible_grid = torch.cartesian_prod(torch.linspace(0, 1, 101).double(), tensor([0, 1, 2]))
    assert_close(
        remaining_mocu(model, **box), remaining_mocu(model, feasible_grid), rtol=0.1, atol=0
    )
    assert_close(
        robust_action(model, **box), robust_action(model, feasible_grid), rtol=0, atol=0.011
    )
    dense = MOCU(model, feasible_grid)(feasible_grid[::20, None])
    assert_close(
        MOCU(model, **box)(feasible_grid[::20, None]), dense, rtol=0, atol=0.1 * dense.max().item()
    )


@pytest.mark.parametrize("kind", ["relevance pursuit", "orthogonal additive"])
@pytest.mark.filterwarnings("ignore:SparseOutlierNoise")
def test_specialized_gps_work_as_members(kind):
    X, Y = make_toy_data(10)
    pool = rand(15, 2)
    if kind == "relevance pursuit":
        member = RobustRelevancePursuitSingleTaskGP(X, Y)
        member.likelihood.noise_covar.expand_support([3])
        member.likelihood.noise_covar.raw_rho.data.fill_(0.9)
    else:
        member = SingleTaskGP(X, Y, covar_module=OrthogonalAdditiveKernel(dim=2, dtype=X.dtype))
    members = [member.eval(), build_gp(X, Y)]
    actual = MOCU(BMAModel(members, [0.6, 0.4]), pool)(pool[:4, None])
    assert_close(
        actual, compute_mixture_gain(members, [0.6, 0.4], pool, pool[:4]), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"kernels": ["additive+matern", "quadratic+rbf"]}])
def test_model_survives_torch_save(options):
    model = fit_bma(*make_toy_data(), **options)
    X = rand(3, 2)
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    assert_close(torch.load(stream, weights_only=False).posterior(X).mean, model.posterior(X).mean)


def test_acquisition_function_casts_to_float32():
    pool = rand(20, 2)
    acqf = MOCU(fit_bma(*make_toy_data()), pool, X_pending=pool[:1])
    before = acqf(pool[1:, None])
    after = acqf.to(torch.float32)(pool[1:, None].float())
    assert acqf.X_pending.dtype == acqf.model.weights.dtype == torch.float32
    assert_close(after, before.float(), rtol=0, atol=0.01 * before.max().item())


def test_matheron_paths_match_default_model_moments():
    model = fit_bma(*make_toy_data(), bounds=make_unit_bounds(2))
    X = rand(6, 2)
    samples = draw_matheron_paths(model, torch.Size([2000]))(X)
    posterior = model.posterior(X)
    sd = posterior.variance[:, 0].sqrt()
    assert ((samples.mean(0) - posterior.mean[:, 0]).abs() < 0.12 * sd).all()
    assert_close(samples.std(0), sd, rtol=0.15, atol=0)


def test_multi_step_lookahead_accepts_default_model():
    model = fit_bma(*make_toy_data())
    x, action = rand(2, 1, 1, 2)
    acqf = qMultiStepLookahead(
        model, [1], samplers=[SobolQMCNormalSampler(torch.Size([512]), seed=0)]
    )
    # With the same action in every fantasy, the expected mean is the current one.
    value = acqf(torch.cat([x, action.expand(1, 512, 2)], dim=1))
    assert_close(value, model.posterior(action).mean.view(1), rtol=0, atol=0.01)
    with pytest.raises(NotGaussianError, match="mixture"):
        qMaxValueEntropy(model, rand(10, 2))(x)


def test_cost_aware_utility_is_applied_to_expected_gain():
    model = build_gp(*make_toy_data())
    pool = rand(20, 2)
    X = pool[:6, None]
    costs = GenericDeterministicModel(lambda X: 1 + X[..., :1])
    gains = MOCU(model, pool)(X)
    utility = InverseCostWeightedUtility(costs)
    expected = utility(X, gains[None])[0]
    assert_close(MOCU(model, pool, cost_aware_utility=utility)(X), expected)
    assert_close(LogMOCU(model, pool, cost_aware_utility=utility)(X), expected.log())
    halving_utility = GenericCostAwareUtility(lambda X, deltas: deltas / 2)
    assert_close(MOCU(model, pool, cost_aware_utility=halving_utility)(X), gains / 2)


def test_cost_sums_over_measured_objectives():
    X, Y = make_toy_data()
    pool = rand(20, 2)
    model = ModelListGP(build_gp(X, Y), build_gp(X, -X[:, :1]))
    costs = FixedCostModel(tensor([2.0, 5.0]))
    for mask, cost in [([True, False], 2), ([False, True], 5), ([True, True], 7)]:
        base_options = {"actions": pool, "X_evaluation_mask": torch.tensor([mask])}
        expected = (
            qLogMultiObjectiveMOCU(model, **base_options)(pool[:4, None]) - tensor(cost).log()
        )
        utility = InverseCostWeightedUtility(costs)
        for options in ({"cost_model": costs}, {"cost_aware_utility": utility}):
            assert_close(
                qLogMultiObjectiveMOCU(model, **base_options, **options)(pool[:4, None]), expected
            )
