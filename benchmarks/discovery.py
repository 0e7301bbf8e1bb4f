"""Experiments until a row of the best 1% is measured, from ten rows outside the best 5%.

For PHYSBO or BayBE, set PYTHON_PHYSBO or PYTHON_BAYBE to the interpreter of an environment with it.
"""

from functools import partial

import numpy as np
import pickers
import protocol
import torch
from common import format_mean_se, parse_arguments, print_table, run_seeds
from matplotlib.figure import Figure

METHODS = {
    "Campaign": pickers.pick_by_mocu,
    "Any row": partial(pickers.pick_by_mocu, final_choice="any"),
    "EI": pickers.pick_by_ei,
    "Stock": pickers.pick_by_stock_ei,
    "PHYSBO": partial(pickers.pick_by_peer, "PHYSBO"),
    "BayBE": partial(pickers.pick_by_peer, "BayBE"),
    "Random": pickers.pick_at_random,
}


def run_replay(directory, table, method, seed):
    torch.manual_seed(seed)
    return protocol.count_experiments_to_top(
        *protocol.load_table(directory, table), seed, METHODS[method]
    )


def plot_counts(path, campaign_counts, stock_counts):
    tables = sorted(campaign_counts, key=lambda table: np.mean(stock_counts[table]))
    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    ax = figure.subplots()
    series = [(stock_counts, "SingleTaskGP + LogEI", "0.6")]
    for i, (counts, label, color) in enumerate([*series, (campaign_counts, "botorch_mocu", "C0")]):
        count_matrix = np.array([counts[table] for table in tables])
        error = count_matrix.std(1, ddof=1) / count_matrix.shape[1] ** 0.5
        positions = np.arange(len(tables)) + 0.4 * i - 0.2
        ax.bar(positions, count_matrix.mean(1), 0.4, yerr=error, label=label, color=color)
    labels = [table.replace("_", " ") for table in tables]
    ax.set_xticks(range(len(tables)), labels, rotation=40, ha="right", fontsize=8)
    ax.set_ylabel("experiments to the best 1%")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    options = parse_arguments(__doc__, 20, methods="Campaign", halves="choice;test", figure="")
    directory = options.tables
    methods = options.methods.split(";")
    stock = protocol.load_stored_results(directory, "stock")
    for half in options.halves.split(";"):
        tables = protocol.split_tables(directory)[half]
        counts = [run_seeds(run_replay, options, tables, method) for method in methods]
        rows = [
            [table, *(format_mean_se(by_table[table]) for by_table in [stock, *counts])]
            for table in tables
        ]
        ratios = [protocol.format_ratio(directory, by_table, stock) for by_table in counts]
        rows.append(["Ratio to stock", "", *ratios])
        worst_ratios = [
            max(np.mean(by_table[table]) / np.mean(stock[table]) for table in tables)
            for by_table in counts
        ]
        rows.append(["Worst table", "", *(f"{ratio:.2f}" for ratio in worst_ratios)])
        print_table([f"The {half} half", "Stock, stored", *methods], rows)
        if options.figure and half == "test":
            plot_counts(options.figure, counts[0], stock)
