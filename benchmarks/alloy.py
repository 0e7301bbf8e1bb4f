"""Simulated ten-step shape-memory-alloy campaigns: the robust action's actual dissipation."""

from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu.decision import POLICIES, simulate
from botorch_mocu.problems import ShapeMemoryAlloyDesign

if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=1, runs=1000)
    steps = (0, 1, 2, 3, 5, 10)
    for setup in ("published", "physical"):
        rows = []
        for seed in options.seeds:
            belief = ShapeMemoryAlloyDesign(setup, seed=seed).belief()
            for policy in POLICIES:
                curves, seconds = time_call(simulate, belief, policy, 10, options.runs, seed)
                rows.append(
                    [policy, f"{seconds:.0f}", *(format_mean_se(curves.cost[:, t]) for t in steps)]
                )
            print(f"{setup}, seed {seed}: optimal cost, {format_mean_se(curves.best_cost)}")
        print_table(["policy", "seconds", *(f"after {t}" for t in steps)], rows)
