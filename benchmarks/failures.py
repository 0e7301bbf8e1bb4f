"""Failure rates and regrets of picks, against uniformly random ones, where a region always fails.

The target is minus the squared distance from an optimum in the unit square. The regret is that of
the best successful run, against the best feasible design.
"""

import numpy as np
import pandas as pd
from common import format_mean_se, parse_arguments, print_table

from botorch_mocu import Campaign

START_COUNT = 8  # Random designs before the first pick.
TABLE_SIZE = 300  # Candidates of a campaign on a table.
REFERENCE_SIZE = 20_000  # Random designs that approximate the optimum within ranges.
# For each shape: a test of failure, and an optimum inside, near and away from the region.
REGIONS = {
    "corner": (lambda x, z: x + z > 1.4, [(0.85, 0.85), (0.65, 0.65), (0.25, 0.3)]),
    "band": (lambda x, z: abs(x - 0.6) < 0.1, [(0.6, 0.5), (0.45, 0.5), (0.15, 0.5)]),
    "hole": (lambda x, z: np.hypot(x - 0.5, z - 0.5) < 0.25, [(0.55, 0.5), (0.8, 0.5), (0.1, 0.1)]),
}
POSITIONS = "inside", "near", "away"


def run_campaign(shape, optimum, space, seed, pick_count):
    """Return the failure rate and regret of the picks, and then those of random picks."""
    generator = np.random.default_rng(seed)
    size = TABLE_SIZE if space == "table" else REFERENCE_SIZE
    designs = pd.DataFrame(generator.random((size, 2)), columns=["x", "z"])

    def measure_rows(rows):
        values = -((rows["x"] - optimum[0]) ** 2 + (rows["z"] - optimum[1]) ** 2)
        return values.mask(REGIONS[shape][0](rows["x"], rows["z"]))

    def add_results(rows):
        return rows[["x", "z"]].assign(y=measure_rows(rows).astype(object).fillna("failed"))

    table = add_results(designs[:START_COUNT])
    options = {"ranges": {"x": [0, 1], "z": [0, 1]}}
    if space == "table":
        table = designs.assign(y=table["y"])
        options = {}
    campaign = Campaign(table, "y", seed=seed, **options)
    results = []
    for _ in range(pick_count):
        pick = campaign.ask()
        results.append(measure_rows(pick).item())
        campaign.tell(add_results(pick))
    true_values = measure_rows(designs)
    regret = true_values.max() - np.nanmax([*true_values[:START_COUNT], *results])
    random_regret = true_values.max() - true_values[: START_COUNT + pick_count].max()
    return np.isnan(results).mean(), regret, true_values.isna().mean(), random_regret


if __name__ == "__main__":
    options = parse_arguments(__doc__, 10, spaces="table;ranges", picks=15)
    header = ["Failure rate", "Regret", "Random: failure rate", "Random: regret"]
    for space in options.spaces.split(";"):
        rows = []
        all_runs = []
        for shape, (_, optima) in REGIONS.items():
            for position, optimum in zip(POSITIONS, optima, strict=True):
                runs = [
                    run_campaign(shape, optimum, space, seed, options.picks)
                    for seed in options.seeds
                ]
                all_runs.append(runs)
                rows.append([f"{shape}, {position}", *map(format_mean_se, np.transpose(runs))])
        rows.append(["Mean", *map(format_mean_se, np.mean(all_runs, axis=0).T)])
        print_table([f"In {space}", *header], rows)
