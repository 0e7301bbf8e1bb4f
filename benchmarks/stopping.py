"""Regret plus cost when a campaign stops by `should_continue`, by EI, or at a fixed budget.

A run starts from 10 rows outside the best 5%, and measures batches of 4 up to a budget of 60. Its
regret is that of the recommendation, and its price that of one experiment, both in the table's sds.
The fixed budget is the best one in hindsight for that price, across the tables.
"""

import numpy as np
import pickers
import protocol
import torch
from common import format_mean_se, parse_arguments, print_table, run_seeds

from botorch_mocu.campaign.analysis.stopping import MAX_LOOKAHEAD, find_best_batch_size
from botorch_mocu.campaign.replay import select_by_expected_improvement

BATCH_SIZE = 4
BUDGETS = np.arange(0, 61, BATCH_SIZE)
PRICES = 0.001, 0.01, 0.1


@torch.no_grad()
def compute_max_ei(state):
    """Return the highest EI over the best result, in raw units, on the campaign's model."""
    X = state.data.X[[select_by_expected_improvement(state)]]
    samples = state.surrogate.sample_joint(X, 4096, seed=0)
    return float((samples - state.data.observations.max().item()).clip(0).mean())


def run_campaign(directory, table, _, seed):
    """At each budget: the regret, the highest EI, and the gains that `should_continue` adds up."""
    designs, y = protocol.load_table(directory, table)
    y = (y - y.mean()) / y.std(ddof=1)
    rows = protocol.sample_initial_rows(y, seed)
    history = []
    for _ in BUDGETS:
        campaign = pickers.create_campaign(designs, rows, y[rows])
        state = campaign.study
        if not state.count_available():
            history.append([*history[-1][:1], 0, [0]])
            continue
        batch = campaign.ask(min(MAX_LOOKAHEAD, state.count_preferred_candidates()))
        regret, max_ei = y.max() - y[rows].max(), np.inf
        if campaign.has_model:
            (best,) = state.data.get_representative_rows(state.selector.recommend_designs())
            regret = y.max() - y[best]
            max_ei = compute_max_ei(state)
        history.append([regret, max_ei, batch["score"].fillna(np.inf).tolist()])
        rows += batch.index[:BATCH_SIZE].tolist()
    return history


def should_continue(scores, price):
    return find_best_batch_size(np.array(scores), np.full(len(scores), price)).is_profitable


def compute_losses(runs, price):
    """Return each rule's `tables x seeds` regrets plus costs and budgets, by the rule's name."""
    losses = np.array([[[step[0] for step in run] for run in seeds] for seeds in runs])
    losses += price * BUDGETS
    rules = {
        "should_continue": lambda step: should_continue(step[2], price),
        "EI": lambda step: step[1] > price,
    }
    stops = {"Fixed": np.full(losses.shape[:2], losses.mean((0, 1)).argmin())}
    for name, rule in rules.items():
        is_last = [
            [[*(not rule(step) for step in run[:-1]), True] for run in seeds] for seeds in runs
        ]
        stops[name] = np.argmax(is_last, axis=-1)
    return {
        name: (np.take_along_axis(losses, stop[..., None], -1)[..., 0], BUDGETS[stop])
        for name, stop in stops.items()
    }


if __name__ == "__main__":
    options = parse_arguments(__doc__, 3, halves="choice;test")
    for half in options.halves.split(";"):
        tables = protocol.split_tables(options.tables)[half]
        runs = list(run_seeds(run_campaign, options, tables, "Campaign").values())
        rows = []
        for price in PRICES:
            results = compute_losses(runs, price)
            cells = [
                f"{format_mean_se(losses.ravel())} after {budgets.mean():.0f}"
                for losses, budgets in results.values()
            ]
            ratio = results["should_continue"][0].mean() / results["Fixed"][0].mean()
            rows.append([price, *cells, f"{ratio:.2f}"])
        print_table([f"Price, the {half} half", *results, "Ratio to fixed"], rows)
