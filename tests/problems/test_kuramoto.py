import json

import numpy as np
import pytest
import torch
from botorch.optim import optimize_acqf_discrete
from scipy.integrate import odeint
from scipy.optimize import differential_evolution
from torch.testing import assert_close

from botorch_mocu import DesignMOCU
from botorch_mocu.decision import SampledBelief, choose_experiment, simulate
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems import Kuramoto, KuramotoDesign
from tests.reference import rand, tensor


def is_locked_in_simulation(frequencies, couplings, control, duration=3000):
    """Integrate from zero phases, with the control as an oscillator, and test for phase slips."""
    omega = np.append(frequencies, frequencies.mean()) - frequencies.mean().item()
    a = np.pad(couplings, (0, 1), constant_values=control)
    coupled_slice = slice(None) if control > 0 else slice(-1)

    def compute_phase_velocity(phase, _):
        return omega + (a * np.sin(phase - phase[:, None])).sum(-1)

    times = [0, duration / 2, duration]
    phases = odeint(compute_phase_velocity, 0 * omega, times, rtol=1e-8, atol=1e-8, mxstep=10**6)
    return np.ptp((phases[2] - phases[1])[coupled_slice]) < 1


def is_threshold_in_simulation(frequencies, couplings, cost):
    if cost == 0:
        return is_locked_in_simulation(frequencies, couplings, 0.0)
    is_locked_above = is_locked_in_simulation(frequencies, couplings, cost + 1e-3)
    return is_locked_above and (
        cost < 1e-3 or not is_locked_in_simulation(frequencies, couplings, cost - 1e-3)
    )


def symmetrize_upper(upper):
    return upper.triu(1) + upper.triu(1).mT


@pytest.mark.parametrize("n", [3, 4, 6, 10])
@pytest.mark.parametrize("strength", [0.05, 1.0, 2.0, 6.0])
def test_costs_match_long_simulation(n, strength):
    frequencies = 6 * rand(n) - 3
    upper = symmetrize_upper(rand(n, n) * (rand(n, n) < 0.7)) * 5 * strength / n
    design = KuramotoDesign(frequencies, 0 * upper, upper)
    couplings = symmetrize_upper(rand(300, n, n)) * upper
    costs = design.control_cost(couplings)
    # A small batch is solved by continuation, and a large one by warm-started Newton's method.
    assert_close(design.control_cost(couplings[:60]), costs[:60], atol=1e-8, rtol=0)
    for i in (costs.argmin(), costs.argmax(), 0):
        assert is_threshold_in_simulation(frequencies, couplings[i], costs[i].item())


def test_costs_match_analytic_solutions():
    def compute_cost(frequencies, coupling):
        n = len(frequencies)
        matrix = torch.full((n, n), coupling, dtype=torch.float64)
        return KuramotoDesign(frequencies, matrix, matrix).control_cost(matrix[None]).item()

    assert compute_cost([0.0, 1.0, 5.0], 0.0) == pytest.approx(
        3
    )  # The largest offset from the mean.
    assert compute_cost([-2.0, 0.0, 2.0], 0.0) == pytest.approx(2)  # Two critical modes.
    assert compute_cost([-2e9, 0.0, 2e9], 0.0) == pytest.approx(2e9)
    assert (
        compute_cost([1.0, 1.0, 1.0], 0.0)
        == compute_cost([-1.0, 1.0], 1.001)
        == compute_cost([0.0, 1.0, 5.0], 1e6)
        == 0
    )
    # A symmetric pair locks where 1 = a sin(2 phi) + c sin(phi) first has a solution.
    phi = torch.linspace(0.1, 2, 10**5, dtype=torch.float64)
    expected = ((1 - 0.9 * (2 * phi).sin()) / phi.sin()).min().item()
    assert compute_cost([-1.0, 1.0], 0.9) == pytest.approx(expected, abs=1e-8)


def test_mocu_and_first_experiment_match_literature():
    belief = KuramotoDesign.five_oscillators(coverage=0.995).belief()
    assert belief.mocu().item() == pytest.approx(0.30, abs=0.015)
    assert belief.experiments[choose_experiment(belief)].tolist() == [0, 1]
    candidates, _ = optimize_acqf_discrete(DesignMOCU(belief), 2, belief.experiments)
    assert candidates[0].tolist() == [0, 1] and candidates[1].tolist() != [0, 1]
    assert (belief.expected_remaining_mocu() == belief.mocu()).sum() == 5  # Certain outcomes.


def test_five_oscillators_match_published_bounds(data):
    published = json.loads((data / "kuramoto" / "instances.json").read_text())["N5"]
    expected = KuramotoDesign(*published.values()).bounds
    assert_close(KuramotoDesign.five_oscillators().bounds, expected)


def test_default_control_covers_entire_uncertainty_class():
    """In this class a stronger coupling can raise the cost, so the weakest corner is not worst."""
    lower = symmetrize_upper(
        tensor([[0, 1.3, 1.3, 0], [0, 0, 0, 0.2], [0, 0, 0, 0.4], [0, 0, 0, 0]])
    )
    upper = lower + 0.05
    upper[1, 3] = upper[3, 1] = 1.0
    design = KuramotoDesign([-2.9, 1.1, 1.3, -0.7], lower, upper)
    belief = design.belief(2048)

    def compute_loss(models):
        return -design.oscillators.compute_thresholds(tensor(models.T)).numpy()

    options = {"vectorized": True, "updating": "deferred", "polish": False, "maxiter": 40}
    max_threshold = -differential_evolution(
        compute_loss, design.bounds.T.tolist(), seed=0, **options
    ).fun
    assert max_threshold > design.oscillators.compute_thresholds(design.bounds[0]) + 1e-3
    assert max_threshold - 1e-6 <= belief.robust_action() <= 1.02 * max_threshold


def test_reusing_samples_matches_resampling_for_each_outcome():
    design = KuramotoDesign.five_oscillators()
    belief = design.belief(4096)
    lower, upper = (torch.zeros(5, 5).double() for _ in range(2))
    for matrix, values in zip((lower, upper), design.bounds, strict=True):
        matrix[*design.oscillators.pairs] = values
    locked_lower = lower.clone()
    unlocked_upper = upper.clone()
    locked_lower[0, 1] = unlocked_upper[0, 1] = (2.5 - 0.6667) / 2
    resampled_mocus = [
        KuramotoDesign(design.frequencies, symmetrize_upper(low), symmetrize_upper(high))
        .belief(4096, seed=1)
        .mocu()
        for low, high in ((lower, unlocked_upper), (locked_lower, upper))
    ]
    assert abs(belief.expected_remaining_mocu()[0] - sum(resampled_mocus) / 2) < 1e-3
    for outcome in (0, 1):
        assert abs(belief.update([1, 0], outcome).mocu() - resampled_mocus[outcome]) < 1e-3


def test_sampled_belief_agrees_on_control_grid():
    design = KuramotoDesign.five_oscillators()
    belief = SampledBelief(design, 2000)
    thresholds = design.oscillators.compute_thresholds(belief.models)
    assert abs(belief.mocu() - (thresholds.max() - thresholds.mean())) < 0.005
    assert choose_experiment(belief) == 0


def test_policies_reach_same_cost_and_mocu_converges_faster():
    belief = KuramotoDesign.five_oscillators().belief(512)
    curves = {
        policy: simulate(belief, policy, steps=10, runs=4)
        for policy in ("mocu", "entropy", "random")
    }
    for policy_curves in curves.values():
        assert (
            policy_curves.experiments.sort().values == torch.arange(10)
        ).all() and policy_curves.regret.min() >= 0
        assert_close(policy_curves.cost[:, -1], curves["mocu"].cost[:, -1])
    assert curves["mocu"].mocu[:, 1].mean() < curves["random"].mocu[:, 1].mean()


def test_synthetic_function_has_correct_gradient_and_optimum():
    function = Kuramoto()
    X = torch.lerp(*function.bounds, 0.1 + 0.8 * rand(2, 10)).requires_grad_()
    assert torch.autograd.gradcheck(function, X)
    assert (
        function(torch.lerp(*function.bounds, rand(2000, 10).round())).min()
        > function.optimal_value - 1e-9
    )


def test_invalid_input_error_names_argument():
    design = KuramotoDesign.five_oscillators()
    ones = torch.ones(3, 3)
    belief = design.belief(64)
    for message, call in [
        ("lower must be 3 x 3", lambda: KuramotoDesign([1, 2, 3], ones[:2], ones)),
        ("above upper for the pair", lambda: KuramotoDesign([1, 2, 3], 2 * ones, ones)),
        ("upper is not symmetric", lambda: KuramotoDesign([1, 2, 3], 0 * ones, ones.triu())),
        ("coverage", lambda: KuramotoDesign([1, 2, 3], ones, ones, coverage=99.5)),
        ("couplings has nan", lambda: design.control_cost(torch.full((1, 5, 5), torch.nan))),
        ("couplings is negative", lambda: design.control_cost(-torch.ones(1, 5, 5))),
        ("not a pair", lambda: belief.update([2, 2], 1)),
        ("No model", lambda: belief.update([0, 2], 1)),
        ("No model", lambda: belief.update([0, 1], 1).update([0, 1], 0)),
        ("only 10 experiments", lambda: simulate(belief, steps=11)),
    ]:
        with pytest.raises(InputError, match=message):
            call()
