"""One suggestion from large tables. Each case runs in a new process, for its peak memory."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.optim import optimize_acqf_discrete
from common import (
    format_mean_se,
    get_peak_memory_gb,
    parse_arguments,
    print_table,
    run_in_new_process,
    time_call,
)

from botorch_mocu import MOCU, Campaign, LogMOCU, fit_bma
from botorch_mocu.campaign.selection import greedy
from botorch_mocu.cli import app

# Rows, features, measurements and members, where 0 stands for the default ones.
CASES = [
    (500, 12, 30, 0),
    (10_000, 12, 30, 0),
    (100_000, 12, 30, 0),
    (100_000, 12, 30, 6),
    (1_000_000, 12, 30, 0),
    (10_000, 12, 2000, 0),
    (10_000, 100, 100, 16),
]


def evaluate_objective(frame):
    return np.sin(6 * frame["x0"]) + frame["x1"] * frame["x2"] + 0.5 * np.cos(4 * frame["x5"])


def make_problem(row_count, feature_count, measured_count, member_count, seed):
    """Return a random table, and its feature sets or None."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((row_count, feature_count)).round(5)).add_prefix("x")
    set_size = feature_count // 3
    feature_sets = [
        rng.choice(frame.columns, set_size, replace=False).tolist() for _ in range(member_count)
    ]
    frame["y"] = evaluate_objective(frame)[:measured_count] + rng.normal(0, 0.05, measured_count)
    return frame, feature_sets or None


def fit_on_tensors(frame, feature_sets):
    names = list(frame)[:-1]
    measured_count = frame["y"].count()
    X = torch.tensor(frame[names].to_numpy())
    Y = torch.tensor(frame[["y"]].to_numpy())
    return X, fit_bma(
        X[:measured_count], Y[:measured_count], feature_sets=feature_sets, feature_names=names
    )


def time_campaign(frame, feature_sets):
    return time_call(lambda: Campaign(frame, "y", feature_sets=feature_sets).ask())[1]


def time_botorch(frame, feature_sets):
    def pick_row():
        X, model = fit_on_tensors(frame, feature_sets)
        optimize_acqf_discrete(LogMOCU(model, actions=X), 1, X)

    return time_call(pick_row)[1]


def time_command(frame, feature_sets):
    """Time `suggest`, which also reads a file and computes the remaining MOCU."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        table = Path(directory, "table.csv")
        config = Path(directory, "settings.toml")
        frame.to_csv(table, index=False)
        config.write_text(f"maximize = 'y'\nfeature_sets = {feature_sets or []}")
        command_line = ["suggest", str(table), "--config", str(config)]
        return time_call(app, command_line, standalone_mode=False)[1]


INTERFACES = {
    "ask": time_campaign,
    "command": time_command,
    "LogMOCU": time_botorch,
}


def measure_case(interface, case, seeds):
    INTERFACES[interface](*make_problem(50, 6, 10, 0, 0))  # loads the libraries
    seconds = [INTERFACES[interface](*make_problem(*case, seed)) for seed in seeds]
    return seconds, get_peak_memory_gb()


@torch.no_grad()
def compute_gain_ratios(member_count, seed):
    """Return the exact gain of each screened pick on 10,000 rows, over the maximum gain."""
    # Disable confirmations, which are picked by their margin and not by their gain.
    greedy.POLICY = replace(greedy.POLICY, confirmation_ratio=np.inf)
    frame, feature_sets = make_problem(10_000, 12, 30, member_count, seed)
    campaign = Campaign(frame, "y", features=list(frame)[:-1], feature_sets=feature_sets)
    X = torch.tensor(frame.drop(columns="y").to_numpy())
    X = (X - X.amin(0)) / (X.amax(0) - X.amin(0))
    model = campaign.model
    rows = X[30:, None]
    actions = X[[*range(30), campaign.recommend().index[0]]]
    gains_if_measured = MOCU(model, actions, include_candidates=True)(rows)
    gains_if_any = MOCU(model, X)(rows)
    any_row_campaign = Campaign(
        frame, "y", features=list(frame)[:-1], feature_sets=feature_sets, final_choice="any"
    )
    picks = [
        (gains_if_measured, campaign.ask().index[0] - 30),
        (gains_if_any, any_row_campaign.ask().index[0] - 30),
        (gains_if_any, MOCU(model, X, max_actions=256)(rows).argmax()),
    ]
    return [float(gains[row] / gains.max()) for gains, row in picks]


def measure_memory_by_round():
    campaign = Campaign(make_problem(20_000, 12, 30, 0, 0)[0], "y")
    peaks = []
    for _ in range(50):
        batch = campaign.ask()
        campaign.tell(batch.assign(y=evaluate_objective(batch)))
        peaks.append(get_peak_memory_gb())
    return [f"{peaks[i - 1]:.3f}" for i in (1, 10, 25, 50)]


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=3, part="", ways=";".join(INTERFACES), cases="0123456")
    if options.part in "time":
        interfaces = options.ways.split(";")
        rows = []
        for case in (CASES[int(i)] for i in options.cases):
            seeds = options.seeds[:1] if case[0] * case[2] > 10**7 else options.seeds
            results = [
                run_in_new_process(measure_case, interface, case, seeds) for interface in interfaces
            ]
            rows.append(
                [
                    *case,
                    *(f"{format_mean_se(seconds)} s, {peak:.2f} GB" for seconds, peak in results),
                ]
            )
        print_table(["rows", "features", "measured", "members", *interfaces], rows)
    if options.part in "screening":
        rows = []
        for member_count in (0, 6):
            gain_ratios = np.array(
                [compute_gain_ratios(member_count, seed) for seed in options.seeds]
            ).T
            rows.append(
                [
                    member_count,
                    *(f"{ratios.mean():.4f}, worst {ratios.min():.4f}" for ratios in gain_ratios),
                ]
            )
        print_table(["members", "ask", "ask, any row", "max_actions=256"], rows)
    if options.part in "rounds":
        print_table(["peak GB, round 1", 10, 25, 50], [run_in_new_process(measure_memory_by_round)])
