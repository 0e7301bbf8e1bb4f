import pytest
import torch
from botorch.models import ModelListGP, SingleTaskGP
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import MaternKernel, RBFKernel
from torch.testing import assert_close

from botorch_mocu import fit_bma, remaining_mocu, robust_action
from botorch_mocu.models.bma.to_ensembles import build_ensembles
from tests.reference import make_unit_bounds, rand

PATH_COUNT = 96


def build_model(kind, dimension, row_count=25):
    X = rand(row_count, dimension)
    Y = (3 * X).sin().sum(1, keepdim=True) + 0.3 * rand(row_count, 1)
    if kind == "bma":
        return fit_bma(X, Y, bounds=make_unit_bounds(dimension))
    kernel = RBFKernel() if kind == "rbf" else MaternKernel(kind)
    kernel.lengthscale = 0.25 * dimension**0.5
    model = SingleTaskGP(X, Y, covar_module=kernel)
    model.likelihood.noise = 0.1
    return model.eval()


def estimate_regret_by_ascent(model, action, to_design):
    """Return the mean and standard standard_error of the regret on BoTorch's sample paths."""
    paths = draw_matheron_paths(model, torch.Size([PATH_COUNT]))
    pool = 2 * torch.randn(512, len(action), dtype=torch.float64)
    with torch.no_grad():
        logits = pool[paths(to_design(pool)).topk(3).indices]
    optimizer = torch.optim.Adam([logits.requires_grad_()], 0.4, betas=(0.7, 0.9))
    for _ in range(50):
        (logits.grad,) = torch.autograd.grad(-paths(to_design(logits)).sum(), logits)
        optimizer.step()
    with torch.no_grad():
        regrets = paths(to_design(logits)).amax(-1) - paths(action[None])[:, 0]
    return regrets.mean().item(), regrets.std().item() / PATH_COUNT**0.5


@pytest.mark.parametrize("kind", ["rbf", 2.5, 1.5, "bma"])
@torch.no_grad()
def test_fourier_paths_match_posterior_moments(kind):
    member = build_ensembles(build_model(kind, 3))[0].select_member(0)
    X = rand(6, 3)
    values = torch.cat([member.sample_fourier_paths(40)(X[None]) for _ in range(100)])
    (mean,), (sd,) = member.compute_mean_and_sd(member.predict_members(X))
    assert ((values.mean(0) - mean).abs() < 0.08 * sd).all()
    assert_close(values.std(0), sd, rtol=0.08, atol=0)


@pytest.mark.parametrize(
    "kind,dimension,is_simplex", [("rbf", 20, False), (2.5, 12, True), (1.5, 10, False)]
)
def test_box_mocu_matches_path_ascents_in_high_dimensions(kind, dimension, is_simplex):
    model = build_model(kind, dimension)
    options = {"bounds": make_unit_bounds(dimension)}
    if is_simplex:
        options["equality_constraints"] = [(torch.arange(dimension), torch.ones(dimension), 1.0)]
    to_design = torch.nn.Softmax(-1) if is_simplex else torch.sigmoid
    lower_bound, standard_error = estimate_regret_by_ascent(
        model, robust_action(model, **options), to_design
    )
    assert lower_bound - 3 * standard_error < remaining_mocu(model, **options) < 1.3 * lower_bound


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("kind,dimension", [("rbf", 1), ("bma", 1), (2.5, 2)])
def test_box_mocu_matches_a_dense_grid_and_is_seeded(kind, dimension):
    model = build_model(kind, dimension, row_count=7)
    side = torch.linspace(0, 1, 200 if dimension == 1 else 33, dtype=torch.float64)
    with torch.no_grad():
        posterior = model.posterior(torch.cartesian_prod(*[side] * dimension).view(-1, dimension))
        expected = posterior.rsample(torch.Size([6000])).amax(1).mean() - posterior.mean.max()
    state = torch.get_rng_state()
    value = remaining_mocu(model, bounds=make_unit_bounds(dimension))
    assert value.item() == pytest.approx(expected.item(), rel=0.08)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(123)
    assert value == remaining_mocu(model, bounds=make_unit_bounds(dimension))


def test_box_mocu_with_an_outcome_constraint_matches_a_dense_grid():
    model = ModelListGP(build_model("rbf", 1, 7), build_model("rbf", 1, 7))
    constraints = [lambda Y: Y[..., 1] - 0.9]
    grid = torch.linspace(0, 1, 700, dtype=torch.float64)[:, None]
    expected = remaining_mocu(model, grid, constraints=constraints)
    value = remaining_mocu(model, bounds=make_unit_bounds(1), constraints=constraints)
    assert value.item() == pytest.approx(expected.item(), rel=0.08)
