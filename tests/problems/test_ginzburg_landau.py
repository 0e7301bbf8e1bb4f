import numpy as np
import pytest
import torch
from torch.testing import assert_close

from botorch_mocu.decision import choose_experiment
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems import DopedAlloy, GinzburgLandau, ShapeMemoryAlloyDesign
from tests.reference import tensor

DOPANTS = tensor([[20, 1, 0], [20, 1, 500], [20, 1, 1500], [30, 1, 1500], [30, 3, 2500]])


@pytest.mark.parametrize("stress,time_step", [(0.0, 0.05), (0.02, 0.05), (0.1, 2.0)])
def test_energy_never_increases_at_fixed_load(stress, time_step):
    alloy = DopedAlloy(DOPANTS, size=16, temperature=279.0)
    strain = 0.01 * torch.randn(5, 16, 16).double()
    energies = []
    for _ in range(60):
        energies.append(alloy.energy(strain, stress))
        strain = alloy.relax(strain, tensor([stress]), time_step)[0]
    assert torch.stack(energies).diff(dim=0).max() < 1e-17 and (energies[-1] < energies[0]).all()


def test_uniform_sample_matches_analytic_hysteresis_loop():
    stress = np.polynomial.Polynomial([0, 3, 0, -1.7e4, 0, 3e7])
    energy = stress.integ()
    # The forward and reverse transformations jump from a spinodal to the other stable branch.
    forward_start, reverse_start = sorted(root for root in stress.deriv().roots().real if root > 0)
    forward_end = max((stress - stress(forward_start)).roots().real)
    roots = (stress - stress(reverse_start)).roots()
    reverse_end = min(root.real for root in roots if root.real > 0 and abs(root.imag) < 1e-9)
    area = stress(forward_start) * (forward_end - forward_start)
    area -= stress(reverse_start) * (reverse_start - reverse_end)
    area += (
        energy(forward_start) - energy(reverse_end) + energy(reverse_start) - energy(forward_end)
    )
    alloy = DopedAlloy(DOPANTS[:1], size=2)
    fast_loop, slow_loop = (
        alloy.loop(peak=0.02, duration=duration, time_step=0.15) for duration in (250, 2000)
    )
    # The delay of a jump scales as rate^(2/3), so two rates extrapolate to the quasi-static loop.
    assert (4 * slow_loop.dissipation - fast_loop.dissipation) / 3 == pytest.approx(
        1e6 * area, rel=0.01
    )
    strain = slow_loop.strain[0].numpy()
    is_on_stable_branch = (strain < 0.7 * forward_start) | (strain > 1.1 * reverse_start)
    assert np.median(np.abs(stress(strain) - slow_loop.stress.numpy())[is_on_stable_branch]) < 2e-5


def test_dissipation_converges_and_falls_with_concentration_and_potency():
    alloy = DopedAlloy(DOPANTS, size=16)
    dissipation = alloy.loop().dissipation
    refined_dissipation = alloy.loop(time_step=0.03).dissipation
    assert_close(dissipation, refined_dissipation, rtol=0.02, atol=0)
    assert (dissipation.diff() < 0).all()


def test_twins_lie_along_diagonals():
    (field,) = DopedAlloy(DOPANTS[1:2], temperature=277.0).twins()
    assert field.min() < -0.02 and field.max() > 0.02
    kx, ky = divmod(int(torch.fft.fft2(field - field.mean()).abs().argmax()), 64)
    assert kx in (ky, 64 - ky)
    with pytest.raises(InputError, match="positive spreads"):
        DopedAlloy(tensor([[20, 0, 100]]))


def test_design_problem_costs_match_simulator():
    simulator = GinzburgLandau(size=8, duration=60.0)
    problem = ShapeMemoryAlloyDesign(simulator, num_models=300)
    model = problem.prior[0]
    actions = problem.experiments[::11]
    inputs = torch.stack([model[:7], model[7:], actions[:, 1]], -1)
    assert_close(problem.cost(model[None])[0, ::11], simulator(inputs), rtol=0.1, atol=0)
    belief = problem.belief()
    assert belief.expected_remaining_mocu()[choose_experiment(belief)] < belief.mocu()
