"""Replays on real tables with a result in every row, and stock BoTorch's stored results on them.

The directory has one CSV file per table, with the target last. `index.csv` gives each one's `study`
and `goal`. `stock.json` and `stock_noisy.json` give stock's results by table and by seed, from 0.
"""

import json

import numpy as np
import pandas as pd

# The stored results were obtained with these values, and are comparable only with them.
NUM_INITIAL_ROWS = 10
MAX_PICK_COUNT = 60
NUM_NOISY_PICKS = 30
NOISE_SD = 0.5  # In standard deviations of the table's results.

NUM_BOOTSTRAP_SAMPLES = 400  # Enough for a standard error with two decimals.


def load_index(directory):
    return pd.read_csv(directory / "index.csv", index_col="name")


def load_stored_results(directory, name):
    return json.loads((directory / f"{name}.json").read_text())


def split_tables(directory, tables=None):
    """Split `tables`, by default those of `stock.json`, by study into tuning and test halves."""
    if tables is None:
        tables = load_stored_results(directory, "stock")
    studies = load_index(directory).study[list(tables)]
    is_tuning = studies.isin(sorted(set(studies))[::2])
    return {
        "choice": list(studies.index[is_tuning]),
        "test": list(studies.index[~is_tuning]),
    }


def load_table(directory, name, max_row_count=1000):
    """Load at most `max_row_count` designs and their mean results, signed for maximization."""
    table = pd.read_csv(directory / f"{name}.csv", keep_default_na=False, na_values=[""]).dropna()
    table = table.groupby(list(table.columns[:-1]), as_index=False).mean()
    if len(table) > max_row_count:
        table = table.sample(max_row_count, random_state=0).reset_index(drop=True)
    designs = table.iloc[:, :-1]
    sign = 1 if load_index(directory).goal[name] == "max" else -1
    return designs.loc[:, designs.nunique() > 1], sign * table.iloc[:, -1].to_numpy(float)


def sample_initial_rows(true_values, seed):
    """Sample `NUM_INITIAL_ROWS` rows outside the best 5%."""
    eligible_rows = np.argsort(-true_values, kind="stable")[-(-len(true_values) // 20) :]
    generator = np.random.default_rng(seed)
    return generator.choice(eligible_rows, NUM_INITIAL_ROWS, replace=False).tolist()


def count_experiments_to_top(designs, true_values, seed, pick):
    """Count the calls of `pick(designs, rows, results)` until it returns one of the best 1%.

    A replicate counts as an experiment, and gives the same result again.
    """
    rows = sample_initial_rows(true_values, seed)
    threshold = np.sort(true_values)[len(true_values) // -100]
    for count in range(1, MAX_PICK_COUNT + 1):
        rows.append(pick(designs, rows, true_values[rows]))
        if true_values[rows[-1]] >= threshold:
            return count
    return MAX_PICK_COUNT + 1


def run_noisy_campaign(
    designs, true_values, seed, pick, noise_sd=NOISE_SD, pick_count=NUM_NOISY_PICKS
):
    """Return the rows that a noisy campaign measures, with replicates, and their results."""
    generator = np.random.default_rng(seed + 7)
    errors = noise_sd * generator.standard_normal(NUM_INITIAL_ROWS + pick_count)
    rows = sample_initial_rows(true_values, seed)
    for _ in range(pick_count):
        rows.append(pick(designs, rows, true_values[rows] + errors[: len(rows)]))
    return rows, true_values[rows] + errors


def format_ratio(directory, results, baseline, floor=0.0):
    """Format the geometric mean, over studies, of the ratio of mean results.

    `results` and `baseline` map tables to results by seed; `floor` is added to both means. The
    standard error is a bootstrap over seeds, paired where both have the same number.
    """
    generator = np.random.default_rng(0)
    log_ratios = {}
    for name, values in results.items():
        values = np.array(values, float)
        baseline_values = np.array(baseline[name], float)
        resamples = [
            generator.integers(len(x), size=(NUM_BOOTSTRAP_SAMPLES, len(x)))
            for x in (values, baseline_values)
        ]
        if len(values) == len(baseline_values):
            resamples[1] = resamples[0]
        means = [
            np.r_[x.mean(), x[i].mean(1)]
            for x, i in zip((values, baseline_values), resamples, strict=True)
        ]
        log_ratios[name] = np.log((means[0] + floor) / (means[1] + floor))
    means = np.exp(pd.DataFrame(log_ratios).T.groupby(load_index(directory).study).mean().mean())
    return f"{means[0]:.2f} ± {means[1:].std():.2f}"
