"""Regret after 30 noisy experiments, and the calibration of the remaining MOCU and intervals."""

import numpy as np
import pandas as pd
import pickers
import protocol
import torch
from botorch.test_functions import Hartmann
from common import format_mean_se, parse_arguments, print_table, run_seeds

METHODS = {"MOCU": pickers.pick_by_noisy_mocu, "NEI": pickers.pick_by_noisy_ei}
HARTMANN = "Hartmann-6"
MAX_ROW_COUNT = 300  # As for the stored results.
REGRET_FLOOR = 0.02  # Added to both mean regrets of a ratio, since either can be 0.


def run_replay(directory, table, method, seed):
    """Return the regret, the remaining MOCU, and the coverage of the 90% intervals."""
    torch.manual_seed(seed)
    if table == HARTMANN:
        X = np.random.default_rng([seed, 1]).random((1000, 6))
        designs = pd.DataFrame(X).add_prefix("x")
        true_values = Hartmann(negate=True)(torch.from_numpy(X)).numpy()
        protocol_options = {"noise_sd": 0.25, "pick_count": 40}
    else:
        designs, true_values = protocol.load_table(directory, table, MAX_ROW_COUNT)
        true_values = (true_values - true_values.mean()) / true_values.std(ddof=1)
        protocol_options = {}
    rows, results = protocol.run_noisy_campaign(
        designs, true_values, seed, METHODS[method], **protocol_options
    )
    campaign = pickers.create_noisy_campaign(designs, rows, results)
    row = [*range(len(true_values)), *rows][campaign.recommend().index[0]]
    state = campaign.study
    inputs = state.data.X[state.data.design_of_row[: len(true_values)]]
    low = state.surrogate.predict_quantiles(inputs, 0.05)["result"]
    high = state.surrogate.predict_quantiles(inputs, 0.95)["result"]
    return (
        true_values.max() - true_values[row],
        campaign.remaining_mocu(),
        np.mean((low <= true_values) & (true_values <= high)),
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, 12, methods="MOCU;NEI", halves=f"choice;test;{HARTMANN}")
    directory = options.tables
    methods = options.methods.split(";")
    stock = protocol.load_stored_results(directory, "stock_noisy")
    for half in options.halves.split(";"):
        if half == HARTMANN:
            runs = np.array(run_seeds(run_replay, options, [half], "MOCU")[half])
            print_table(
                [half, "Regret", "Remaining", "Covered"], [["", *map(format_mean_se, runs.T)]]
            )
            continue
        tables = [table for table in protocol.split_tables(directory)[half] if table in stock]
        runs = [run_seeds(run_replay, options, tables, method) for method in methods]
        regrets = [
            {table: [metrics[0] for metrics in method_runs[table]] for table in tables}
            for method_runs in runs
        ]
        rows = [
            [
                table,
                *(format_mean_se(by_table[table]) for by_table in [stock, *regrets]),
                *map(format_mean_se, np.array(runs[0][table]).T[1:]),
            ]
            for table in tables
        ]
        ratios = [
            protocol.format_ratio(directory, by_table, stock, REGRET_FLOOR) for by_table in regrets
        ]
        rows.append(["Ratio to stock", "", *ratios])
        for name, baseline in zip(methods[1:], regrets[1:], strict=True):
            ratio = protocol.format_ratio(directory, regrets[0], baseline, REGRET_FLOOR)
            rows.append([f"Ratio to {name}", "", ratio])
        print_table([f"The {half} half", "Stock, stored", *methods, "Remaining", "Covered"], rows)
