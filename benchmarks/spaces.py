"""Campaigns from no data, beside BayBE. PYTHON_BAYBE names an interpreter that has it."""

import numpy as np
import pandas as pd
import pickers
import protocol
from common import (
    format_mean_se,
    get_peak_memory_gb,
    parse_arguments,
    print_table,
    run_seeds,
    time_call,
)

from botorch_mocu import Campaign

BATCH_SIZE = 8
EXPERIMENT_COUNT = 40  # A first batch, and four with a model.
MAX_CARDINALITY = 4  # Nonzero components of a mixture.
CATEGORY_COUNTS = {"ligand": 6, "base": 4, "solvent": 3, "additive": 3}
STEPPED_RANGES = {"temperature": (40, 110, 10), "hours": (4, 20, 4), "equivalents": (1, 3, 0.5)}
REACTION_RANGES = {
    name: {"values": [f"{name} {i}" for i in range(n)]} for name, n in CATEGORY_COUNTS.items()
}
REACTION_RANGES |= {
    name: {"between": [low, high], "step": step}
    for name, (low, high, step) in STEPPED_RANGES.items()
}
COMPONENTS = [f"part {i}" for i in range(10)]
MIXTURE_RANGES = {name: {"between": [0, 100], "step": 1} for name in COMPONENTS}
MIXTURE_CONSTRAINTS = [
    {"sum": COMPONENTS, "equals": 100},
    {"nonzero": COMPONENTS, "at_most": MAX_CARDINALITY},
]


def make_reaction_objective(seed):
    """Make a yield with maximum 100: a logistic in the categories times a Gaussian peak."""
    generator = np.random.default_rng([seed, 0])
    effects = {name: generator.normal(0, 0.7, n) for name, n in CATEGORY_COUNTS.items()}
    interactions = generator.normal(0, 0.7, (6, 4))
    peaks = generator.uniform(0.15, 0.85, (6, 3))
    peaks = 0.7 * peaks[0] + 0.3 * peaks  # the peak depends on the ligand

    def compute_raw_yield(frame):
        codes = {name: frame[name].str[-1].astype(int).to_numpy() for name in CATEGORY_COUNTS}
        logit = sum(effects[name][code] for name, code in codes.items())
        logit = logit + interactions[codes["ligand"], codes["base"]]
        unit_X = np.column_stack(
            [(frame[n] - low) / (high - low) for n, (low, high, _) in STEPPED_RANGES.items()]
        )
        return np.exp(-2 * ((unit_X - peaks[codes["ligand"]]) ** 2).sum(1)) / (
            1 + np.exp(1.5 - logit)
        )

    axes = [
        definition["values"] for definition in REACTION_RANGES.values() if "values" in definition
    ]
    axes += [np.arange(low, high + 1e-9, step) for low, high, step in STEPPED_RANGES.values()]
    max_yield = compute_raw_yield(
        pd.MultiIndex.from_product(axes, names=list(REACTION_RANGES)).to_frame(index=False)
    ).max()
    return lambda frame: 100 * compute_raw_yield(frame) / max_yield


def make_mixture_objective(seed):
    """Make an objective with maximum 100, at a random mixture of four components."""
    generator = np.random.default_rng([seed, 1])
    optimum = np.zeros(10)
    optimum[generator.choice(10, 4, replace=False)] = 10 + generator.multinomial(
        60, generator.dirichlet([2] * 4)
    )
    weights = generator.uniform(0.5, 1.5, 10)
    return lambda frame: (
        100 * np.exp(-2 * ((frame[COMPONENTS].to_numpy(float) - optimum) ** 2 / 1e4) @ weights)
    )


def round_to_integer_percents(frame):
    """Round each row to integers that sum to 100, by the largest remainder method."""
    floor = np.floor(frame + 1e-6).clip(lower=0)
    ranks = (frame - floor).rank(axis=1, method="first", ascending=False)
    return floor + ranks.le(100 - floor.sum(axis=1), axis=0)


def run_in_ranges(directory, problem, method, seed):
    """Return the simple regret, the mean seconds of a batch with a model, and the peak GB."""
    is_mixture = problem == "mixture"
    ranges, objective = (
        (MIXTURE_RANGES, make_mixture_objective(seed))
        if is_mixture
        else (REACTION_RANGES, make_reaction_objective(seed))
    )
    runs = pd.DataFrame(columns=[*ranges, "result"])
    seconds = []
    noise = np.random.default_rng([seed, 2]).normal(0, 1, EXPERIMENT_COUNT)
    while len(runs) < EXPERIMENT_COUNT:
        if method == "BayBE":
            request = {
                "ranges": ranges,
                "max_cardinality": MAX_CARDINALITY if is_mixture else 0,
                "n": BATCH_SIZE,
                "seed": seed,
            }
            batch, elapsed, peak_gb = pickers.send_request(
                method, request | {"runs": runs.to_dict("list")}
            )
            batch = pd.DataFrame(batch)
            if is_mixture:
                batch = round_to_integer_percents(batch)
        else:
            options = {
                "ranges": ranges,
                "constraints": MIXTURE_CONSTRAINTS if is_mixture else [],
                "seed": seed,
            }
            batch, elapsed = time_call(
                lambda r=runs, o=options: Campaign(r, "result", **o).ask(BATCH_SIZE)
            )
            peak_gb = get_peak_memory_gb()
        batch = batch[list(ranges)].assign(
            result=objective(batch) + noise[len(runs) :][:BATCH_SIZE]
        )
        runs = (
            pd.concat([runs, batch], ignore_index=True)
            if len(runs)
            else batch.reset_index(drop=True)
        )
        seconds.append(elapsed)
    return 100 - objective(runs).max(), np.mean(seconds[1:]), peak_gb


def run_on_table(directory, table, method, seed):
    """Count experiments to the best 1% (61 if never): a batch of 5, then one at a time."""
    designs, true_values = protocol.load_table(directory, table)
    rows = []
    threshold = np.sort(true_values)[len(true_values) // -100]
    while len(rows) < protocol.MAX_PICK_COUNT and not (true_values[rows] >= threshold).any():
        n = 1 if rows else 5
        if method == "BayBE":
            request = {"features": designs.to_dict("list"), "rows": rows, "n": n, "seed": seed}
            rows += pickers.send_request(method, request | {"results": true_values[rows].tolist()})
        else:
            campaign = pickers.create_campaign(designs, rows, true_values[rows], seed=seed)
            rows += campaign.ask(n).index.tolist()
    return int(np.argmax([*(true_values[rows] >= threshold), True])) + 1


if __name__ == "__main__":
    options = parse_arguments(__doc__, 10, methods="Campaign;BayBE", part="reaction;mixture;tables")
    methods = options.methods.split(";")
    parts = options.part.split(";")
    rows = [
        [
            problem,
            method,
            *map(
                format_mean_se,
                np.array(run_seeds(run_in_ranges, options, [problem], method)[problem]).T,
            ),
        ]
        for problem in parts
        for method in methods
        if problem != "tables"
    ]
    print_table(["Problem", "Method", "Regret", "Seconds a batch", "Peak GB"], rows)
    if "tables" in parts:
        tables = protocol.load_index(options.tables).query("kind == 'reaction'").index.tolist()
        counts = [run_seeds(run_on_table, options, tables, method) for method in methods]
        rows = [
            [table, *(format_mean_se(by_table[table]) for by_table in counts)] for table in tables
        ]
        ratios = [
            protocol.format_ratio(options.tables, by_table, counts[-1]) for by_table in counts
        ]
        rows.append(["Ratio", *ratios])
        print_table(["Table", *methods], rows)
