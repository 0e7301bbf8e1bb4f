"""The regret of general conditions: those with the best mean over all substrates of a screen.

The problem and the bandit are those of Wang et al. (Nature 626, 2024). From 5 random rows, a policy
measures one cell at a time. Its figure is the regret of its recommendation after 10, 20, ..., 100
experiments, as a fraction of that of random conditions. `generality.json` stores the baselines.
"""

import numpy as np
import pandas as pd
import pickers
import protocol
from common import format_mean_se, parse_arguments, print_table, run_seeds, time_call

CONTEXT_COLUMNS = {
    "amidation": ["nucleophile_smiles"],
    "arylation_scope": ["electrophile_smiles", "nucleophile_smiles"],
    "buchwald_a": ["aryl_halide", "additive"],
    "buchwald_c": ["aryl_halide", "additive"],
    "buchwald_e": ["aryl_halide", "additive"],
    "ni_suzuki_ligands": ["chloride_smiles", "boronic_acid_smiles"],
}
BASELINES = {"bandit": "Bandit", "ucb": "GP-UCB", "ei": "EI"}
INITIAL_COUNT = 5
BUDGETS = range(10, 101, 10)


def load_screen(directory, name):
    table = pd.read_csv(directory / f"{name}.csv", keep_default_na=False)
    return table.iloc[:, :-1], table.iloc[:, -1].to_numpy(float)


def run_replay(directory, name, method, seed):
    """Return the relative regret at each budget. A replicate counts, and repeats its result."""
    designs, y = load_screen(directory, name)
    contexts = CONTEXT_COLUMNS[name]
    conditions = [column for column in designs if column not in contexts]
    values = designs.assign(y=y).groupby(conditions)["y"].mean()
    rows = np.random.default_rng(seed).choice(len(y), INITIAL_COUNT, replace=False).tolist()
    options = {"read_as": dict.fromkeys(designs, "category")} if method == "Categories" else {}
    regrets = []
    while len(rows) <= BUDGETS[-1]:
        campaign = pickers.create_campaign(designs, rows, y[rows], contexts=contexts, **options)
        if len(rows) in BUDGETS:
            value = campaign.recommend().join(values, on=conditions)["y"].iloc[0]
            regrets.append((values.max() - value) / (values.max() - values.mean()))
        rows.append(int(campaign.ask().index[0]))
    return regrets


def time_pick(designs, y, row_count, seed, **options):
    rows = np.random.default_rng(seed).choice(len(y), row_count, replace=False).tolist()
    return time_call(lambda: pickers.create_campaign(designs, rows, y[rows], **options).ask())[1]


def print_regrets(options, tables):
    stored = protocol.load_stored_results(options.tables, "generality")
    regrets = run_seeds(run_replay, options, tables, options.method)
    ours = np.array([regrets[name] for name in tables]).mean(-1)
    baselines = [np.array([stored[name][key] for name in tables]).mean(-1) for key in BASELINES]
    rows = [
        [name, *(format_mean_se(runs[i]) for runs in [*baselines, ours])]
        for i, name in enumerate(tables)
    ]
    generator = np.random.default_rng(0)

    def resample_log_means(runs):
        indices = generator.integers(runs.shape[1], size=(400, runs.shape[1]))
        return np.log(np.column_stack([runs.mean(1), runs[:, indices].mean(-1)])).mean(0)

    ratios = [np.exp(resample_log_means(ours) - resample_log_means(runs)) for runs in baselines]
    rows.append(["Campaign's ratio", *(f"{r[0]:.2f} ± {r[1:].std():.2f}" for r in ratios), ""])
    print_table(["Screen", *BASELINES.values(), options.method], rows)


def print_times(options):
    designs, y = load_screen(options.tables, "arylation_scope")
    variants = {}, {"contexts": CONTEXT_COLUMNS["arylation_scope"]}
    time_pick(designs, y, 10, 0)  # Describes the molecules, which are then cached.
    rows = []
    for row_count in (10, 50, 100):
        times = [
            [time_pick(designs, y, row_count, seed, **variant) for variant in variants]
            for seed in options.seeds
        ]
        plain, with_contexts = np.transpose(times)
        ratio = with_contexts.mean() / plain.mean()
        rows.append(
            [row_count, format_mean_se(plain), format_mean_se(with_contexts), f"{ratio:.1f}"]
        )
    print_table(["Measured", "Plain, s", "With contexts, s", "Ratio"], rows)


if __name__ == "__main__":
    options = parse_arguments(__doc__, 20, method="Campaign", part="", only="")
    if options.part in "speed":
        print_times(options)
    if options.part in "replays":
        print_regrets(options, options.only.split(";") if options.only else list(CONTEXT_COLUMNS))
