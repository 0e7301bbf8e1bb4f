"""Experiments to the best 1% of each Buchwald table, given 400 rows of the next as `earlier`."""

import time
from functools import cache

import numpy as np
import pandas as pd
import pickers
import protocol
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import MultiTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from common import fit_model, format_mean_se, parse_arguments, print_table, run_seeds
from gpytorch.mlls import ExactMarginalLogLikelihood

TABLES = [f"buchwald_{letter}" for letter in "abcde"]
SOURCE_ROW_COUNT = 400  # MultiTaskGP's fit is cubic in this.
MAX_REFIT_ITERATIONS = 15  # Of a warm-started fit.
EVALUATION_BATCH_SIZE = 32  # Bounds the memory of an acquisition call.

load_table = cache(protocol.load_table)


def pick_by_multi_task_gp(source_table, designs, rows, results, fits):
    """Pick by LogEI on a MultiTaskGP, warm-started from `fits[-1]` or a run would take an hour."""
    X = pickers.encode_designs(pd.concat([designs, source_table[list(designs)]]))
    X = torch.cat([X, (torch.arange(len(X)) >= len(designs))[:, None]], -1)
    # Each campaign is standardized separately, which suits MultiTaskGP best.
    y = [
        (task_y - task_y.mean()) / task_y.std()
        for task_y in (results, source_table["result"].to_numpy())
    ]
    train_rows = rows + list(range(len(designs), len(X)))
    model = MultiTaskGP(
        X[train_rows], torch.tensor(np.concatenate(y))[:, None], -1, output_tasks=[0]
    )
    if fits:
        for parameter, previous in zip(model.parameters(), fits[-1].parameters(), strict=True):
            parameter.data.copy_(previous)
        mll = ExactMarginalLogLikelihood(model.likelihood, model)
        fit_gpytorch_mll_scipy(mll, options={"maxiter": MAX_REFIT_ITERATIONS})
    fits.append(model.eval() if fits else fit_model(model))
    acqf = LogExpectedImprovement(model, y[0].max())
    with torch.no_grad():
        scores = torch.cat(
            [acqf(batch[:, None, :-1]) for batch in X[: len(designs)].split(EVALUATION_BATCH_SIZE)]
        )
    scores[rows] = -torch.inf
    return int(scores.argmax())


def run_replay(directory, table, method, seed):
    """Return the experiment count, and the CPU seconds of the first pick and of a later one."""
    source_designs, true_values = load_table(
        directory, TABLES[(TABLES.index(table) + 1) % len(TABLES)]
    )
    source_table = source_designs.assign(result=true_values).sample(
        SOURCE_ROW_COUNT, random_state=seed
    )
    if method == "Shuffled":
        source_table["result"] = np.random.default_rng(seed).permutation(
            source_table["result"].to_numpy()
        )

    fits = []
    seconds = []

    def pick(*pick_arguments):
        start = time.process_time()
        if method == "MultiTaskGP":
            row = pick_by_multi_task_gp(source_table, *pick_arguments, fits)
        else:
            row = pickers.pick_by_mocu(
                *pick_arguments, earlier=[] if method == "None" else [source_table]
            )
        seconds.append(time.process_time() - start)
        return row

    torch.manual_seed(seed)
    count = protocol.count_experiments_to_top(*load_table(directory, table), seed, pick)
    return count, seconds[0], np.mean(seconds[1:] or np.nan)


if __name__ == "__main__":
    options = parse_arguments(__doc__, 20, methods="Earlier;Shuffled;None")
    stock = protocol.load_stored_results(options.tables, "stock")
    rows = []
    for method in options.methods.split(";"):
        runs = run_seeds(run_replay, options, TABLES, method)
        counts = {
            table: [metrics[0] for metrics in table_runs] for table, table_runs in runs.items()
        }
        seconds = np.nanmean(
            [metrics[1:] for table_runs in runs.values() for metrics in table_runs], 0
        )
        ratio = protocol.format_ratio(options.tables, counts, stock)
        rows.append(
            [
                method,
                *map(format_mean_se, counts.values()),
                ratio,
                *(f"{mean:.2g}" for mean in seconds),
            ]
        )
    print_table(["Method", *TABLES, "Ratio to stock", "First pick, s", "Later, s"], rows)
