"""Held-out error from a few random rows of each real table, beside that of the stock GP."""

import numpy as np
import pickers
import protocol
import torch
from common import parse_arguments, print_table, run_seeds

TRAINING_SIZES = 5, 20, 200
MAX_TRAINING_FRACTION = 0.7  # Leaves held-out rows in a small table.


def predict_with_campaign(designs, rows, results):
    return pickers.create_campaign(designs, rows, results).predict()["result_mean"].to_numpy()


def predict_with_stock_gp(designs, rows, results):
    model, X = pickers.fit_stock_model(designs, rows, results)
    return model.posterior(X).mean.detach().numpy()[:, 0]


def compute_error(directory, table, method, seed):
    """Return the held-out RMSE, in standard deviations of the table's results."""
    name, size = method.split()
    designs, true_values = protocol.load_table(directory, table)
    torch.manual_seed(seed)
    order = np.random.default_rng(seed).permutation(len(true_values))
    rows, held_out = np.split(
        order, [min(int(size), int(MAX_TRAINING_FRACTION * len(true_values)))]
    )
    if np.ptp(true_values[rows]) == 0:
        return float(
            np.sqrt(np.mean((true_values[rows[0]] - true_values[held_out]) ** 2))
            / true_values.std()
        )
    predicted = {"ours": predict_with_campaign, "stock": predict_with_stock_gp}[name](
        designs, rows.tolist(), true_values[rows]
    )
    return float(np.sqrt(np.mean((predicted - true_values)[held_out] ** 2)) / true_values.std())


if __name__ == "__main__":
    options = parse_arguments(__doc__, 4, halves="choice;test")

    def format_error_ratio(half, size):
        tables = protocol.split_tables(options.tables)[half]
        errors = (
            run_seeds(compute_error, options, tables, f"{name} {size}")
            for name in ("ours", "stock")
        )
        return protocol.format_ratio(options.tables, *errors)

    rows = (
        [half, *(format_error_ratio(half, size) for size in TRAINING_SIZES)]
        for half in options.halves.split(";")
    )
    print_table(["Half", *(f"{size} rows" for size in TRAINING_SIZES)], rows)
