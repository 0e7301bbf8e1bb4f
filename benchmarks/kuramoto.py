"""Kuramoto costs and rankings beside bisection over compiled RK4 runs; policies on N=5 and N=7."""

import json

import numba
import numpy as np
import torch
from common import format_mean_se, get_peak_memory_gb, parse_arguments, print_table, time_call

from botorch_mocu.decision import POLICIES, simulate
from botorch_mocu.problems import KuramotoDesign

SAMPLES = 20_480  # The published number of samples per MOCU estimate.
NUM_BISECTION_SAMPLES = 200  # Bisection is slow, so its time is extrapolated from this many.

# The settings of the published synchronisation test.
NUM_STEPS = 800  # RK4 steps, of which the second half is tested.
TIME_STEP = 1 / 160  # Gives a duration of 5.
INCREMENT_TOLERANCE = 1e-3  # The largest range of the phase increments of a locked system.
BISECTION_TOLERANCE = 2.5e-4  # The final width of the bracket on the control.


@numba.njit(fastmath=True)
def compute_phase_velocity(omega, a, phase, out):
    out[:] = omega
    for i in range(len(omega)):
        for j in range(i):
            torque = a[i, j] * np.sin(phase[j] - phase[i])
            out[i] += torque
            out[j] -= torque


@numba.njit(fastmath=True)
def is_synchronized(omega, a, control):
    """Run the published synchronisation test, with an early exit on failure."""
    n = len(omega)
    h = TIME_STEP
    a[-1, :] = control
    phase = np.zeros(n)
    trial = np.zeros(n)
    k = np.zeros((4, n))
    min_increment = np.inf
    max_increment = -np.inf
    for step in range(NUM_STEPS):
        for stage, step_fraction in enumerate((0.0, 0.5, 0.5, 1.0)):
            for i in range(n):
                trial[i] = phase[i] + step_fraction * h * k[stage - 1, i]
            compute_phase_velocity(omega, a, trial, k[stage])
        for i in range(n):
            increment = h / 6 * (k[0, i] + 2 * k[1, i] + 2 * k[2, i] + k[3, i])
            phase[i] += increment
            if step > NUM_STEPS // 2:
                min_increment = min(min_increment, increment)
                max_increment = max(max_increment, increment)
        if step > NUM_STEPS // 2 and max_increment - min_increment > INCREMENT_TOLERANCE:
            return False
    return True


@numba.njit
def bisect_thresholds(omega, couplings):
    costs = np.empty(len(couplings))
    for index, a in enumerate(couplings):
        low = 0.0
        high = 2.0
        while not is_synchronized(omega, a, high):
            high += 2
        while high - low >= BISECTION_TOLERANCE:
            middle = (low + high) / 2
            if is_synchronized(omega, a, middle):
                high = middle
            else:
                low = middle
        costs[index] = high
    return costs


def measure_runtimes(design, seed):
    """Time all thresholds, a ranking, and all thresholds by bisection, in seconds."""
    torch.manual_seed(seed)
    n = len(design.frequencies)
    i, j = design.oscillators.pairs
    couplings = torch.zeros(SAMPLES, n, n)
    couplings[:, i, j] = couplings[:, j, i] = design.prior.sample((SAMPLES,))
    omega = np.append(design.frequencies, design.frequencies.mean())
    padded = np.pad(couplings[:NUM_BISECTION_SAMPLES], ((0, 0), (0, 1), (0, 1)))
    bisect_thresholds(omega, padded[:1])
    return (
        time_call(design.control_cost, couplings)[1],
        time_call(lambda: design.belief(SAMPLES, seed).expected_remaining_mocu())[1],
        time_call(bisect_thresholds, omega, padded)[1] * SAMPLES / len(padded),
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=5, runs=20, sets=10)
    _, seconds = time_call(lambda: KuramotoDesign.random(20).belief().expected_remaining_mocu())
    print(
        f"N=20, a whole ranking: {seconds:.1f} s, {get_peak_memory_gb():.2f} GB, imports included\n"
    )
    seven_oscillators = json.loads((options.data / "kuramoto" / "instances.json").read_text())[
        "N7"
    ].values()
    builders = {
        "N=5": KuramotoDesign.five_oscillators,
        "N=7": lambda coverage=1.0: KuramotoDesign(*seven_oscillators, coverage),
    }
    rows = []
    for name, build_design in builders.items():
        cost_seconds, ranking_seconds, bisection_seconds = np.array(
            [measure_runtimes(build_design(), seed) for seed in options.seeds]
        ).T
        num_informative = int((build_design().belief(8).information() > 0).sum())
        ratios = [
            bisection_seconds.sum() / cost_seconds.sum(),
            2 * num_informative * bisection_seconds.sum() / ranking_seconds.sum(),
        ]
        times = map(format_mean_se, (cost_seconds, bisection_seconds, ranking_seconds))
        rows.append([name, *times, *(f"{ratio:,.0f}" for ratio in ratios)])
    header = ["class", "costs, s", "bisection, s", "ranking, s", "costs ratio", "ranking ratio"]
    print_table(header, rows)
    rows = []
    steps = (1, 2, 5)
    for name, build_design in builders.items():
        # Runs on one sample set have correlated errors, so each set counts as one observation.
        priors = [build_design(0.995).belief(seed=seed) for seed in range(options.sets)]
        print(f"{name} starts from {format_mean_se([prior.mocu() for prior in priors], 4)}")
        for policy in (*POLICIES, "widest"):
            runs = [
                simulate(prior, policy, max(steps), options.runs, prior.seed) for prior in priors
            ]
            means = np.array([curves.mocu.mean(0) for curves in runs])
            rows.append([name, policy, *(format_mean_se(means[:, t], 4) for t in steps)])
    print_table(["class", "policy", *(f"MOCU after {t}" for t in steps)], rows)
