import pytest
import torch

from botorch_mocu import fit_bma
from botorch_mocu.decision import run_design
from botorch_mocu.priors import MKDIPrior
from botorch_mocu.problems import CellCycle, LandauBoundary, VerticalBoundaryDesign
from botorch_mocu.problems.cell_cycle import _compute_successor_indices
from tests.reference import rand


def test_energy_gap_changes_sign_at_boundary():
    landau = LandauBoundary()
    X = torch.lerp(*landau.bounds, rand(20, 3))
    assert (landau.energy_gap(X, landau(X) - 0.01) > 0).all()
    assert (landau.energy_gap(X, landau(X) + 0.01) < 0).all()


def test_design_loop_finds_steep_boundary():
    landau = LandauBoundary()
    systems = 2 * rand(15, 2) - 1
    X = torch.lerp(*landau.bounds, rand(8, 3))
    options = {
        "feature_names": landau.names,
        "knowledge": landau.knowledge(),
        "bounds": landau.bounds,
    }
    model = fit_bma(X, landau(X)[:, None] + 2 * torch.randn(8, 1), **options)
    problem = VerticalBoundaryDesign(model, systems, landau.noise_sd)
    *_, belief = run_design(problem.belief(), lambda x: landau(x) + 2 * torch.randn(()), steps=3)
    costs = problem.cost(landau(problem.experiments)[None])[0]
    assert costs[belief.robust_action()] < costs.quantile(0.15)


def test_cell_cycle_has_published_attractors():
    successors = _compute_successor_indices(is_mutant=False)
    states = torch.arange(1024)
    for _ in range(50):
        states = successors[states]
    states = states.unique()
    assert len(states) == 8 and states[successors[states] == states].tolist() == [0b0110000100]


@pytest.mark.filterwarnings("error")
def test_pathway_priors_outperform_uniform_priors_on_few_samples():
    problem = CellCycle()
    uniform_priors = [MKDIPrior("dirichlet", concentration=torch.ones(128).double())] * 2
    datasets = [problem.sample(3, seed) for seed in range(200)]
    errors = [
        sum(problem.error(problem.classifier(priors, counts)) for counts in datasets)
        / len(datasets)
        for priors in (problem.pathway_priors(), uniform_priors)
    ]
    assert problem.probabilities.amin(0).sum() / 2 < errors[0] < errors[1]
