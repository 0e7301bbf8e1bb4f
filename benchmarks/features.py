"""Every public feature at a typical size and at ten times that, from Python and as a command."""

import subprocess
import sys
import tempfile
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ase.build import bulk
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from common import make_unit_bounds, parse_arguments, print_table, time_call
from speed import make_data

import botorch_mocu as bm
from botorch_mocu import afe, decision, priors, problems
from botorch_mocu.campaign.replay import replay
from botorch_mocu.report.page import render_report
from botorch_mocu.report.status import compute_status


def make_table(row_count, measured_count):
    X, Y = make_data(row_count, measured_count)
    frame = pd.DataFrame(X.numpy()).add_prefix("x")
    return frame.join(pd.DataFrame(Y.numpy(), columns=["y", "z"]))


def prepare_fit(size_factor, **options):
    X, Y = make_data(30 * size_factor, 30 * size_factor)
    return partial(bm.fit_bma, X, Y[:, :1], **options)


def prepare_table_job(job, output_count=1):
    def prepare(size_factor):
        X, Y = make_data(300 * size_factor, 30)
        return partial(job, bm.fit_bma(X[:30], Y[:, :output_count], bounds=make_unit_bounds(5)), X)

    return prepare


def create_pick_job(kind, q=1, **options):
    return lambda model, X: optimize_acqf_discrete(kind(model, X, **options), q, X)


def build_averaged_ei(model, X):
    return bm.ModelAveragedAcquisition(model, lambda gp: LogExpectedImprovement(gp, 0.0))


def prepare_box_pick(kind, q, size_factor):
    model = prepare_fit(size_factor, bounds=make_unit_bounds(5))()
    box = make_unit_bounds(5)
    return lambda: optimize_acqf(kind(model, bounds=box), box, q, 10, 512)


def prepare_campaign_job(job, size_factor, targets="y", measured_count=30, **options):
    frame = make_table(300 * size_factor, measured_count)
    return lambda: job(bm.Campaign(frame, targets, **options))


def save_and_load(campaign):
    with tempfile.TemporaryDirectory() as directory:
        campaign.save(Path(directory, "saved.json"))
        bm.Campaign.load(Path(directory, "saved.json"))


def prepare_ranking(problem, **options):
    return lambda: decision.choose_experiment(problem.belief(**options))


def prepare_descriptor_search(kind, size_factor):
    frame = make_table(100 * size_factor, 100 * size_factor)
    y = frame["y"] if kind is afe.DescriptorRegressor else frame["y"] > frame["y"].median()
    return partial(kind(verbose=False).fit, frame.iloc[:, :5], y)


def prepare_command(name, *options, row_count=300, measured_count=30):
    def prepare(size_factor):
        table = make_table(row_count * size_factor, measured_count or row_count * size_factor)
        text = table.drop(columns="z").to_csv(index=False)

        def run_command():
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "table.csv").write_text(text)
                executable = Path(sys.executable).with_name("botorch-mocu")
                command_line = [executable, name, "table.csv", *options]
                subprocess.run(command_line, cwd=directory, check=True, capture_output=True)

        return run_command

    return prepare


def create_ask_job(n):
    return methodcaller("ask", n)


# Each entry takes the size factor, prepares its inputs, and returns the call to time.
FEATURES = {
    "fit_bma | 30 points": prepare_fit,
    "fit_bma, second order | 30 points": partial(prepare_fit, evidence="second"),
    "fit_bma, knowledge | 30 points": partial(prepare_fit, knowledge=[priors.Increasing(0)]),
    "LogMOCU | 300 rows": prepare_table_job(create_pick_job(bm.LogMOCU)),
    "LogMOCU, constraint | 300 rows": prepare_table_job(
        create_pick_job(bm.LogMOCU, constraints=[lambda Y: Y[..., 1]]), 2
    ),
    "qLogMOCU, q=3 | 300 rows": prepare_table_job(create_pick_job(bm.qLogMOCU, 3)),
    "qLogMultiObjectiveMOCU | 300 rows": prepare_table_job(
        create_pick_job(bm.qLogMultiObjectiveMOCU), 2
    ),
    "ModelAveragedAcquisition | 300 rows": prepare_table_job(create_pick_job(build_averaged_ei)),
    "remaining_mocu | 300 rows": prepare_table_job(bm.remaining_mocu),
    "robust_action | 300 rows": prepare_table_job(bm.robust_action),
    "LogMOCU, box | 30 points": partial(prepare_box_pick, bm.LogMOCU, 1),
    "qLogMOCU, box, q=3 | 30 points": partial(prepare_box_pick, bm.qLogMOCU, 3),
    "ask(1) | 300 rows": partial(prepare_campaign_job, create_ask_job(1)),
    "ask(5) | 300 rows": partial(prepare_campaign_job, create_ask_job(5)),
    "ask(5), any row | 300 rows": partial(
        prepare_campaign_job, create_ask_job(5), final_choice="any"
    ),
    "ask(5), two targets | 300 rows": partial(
        prepare_campaign_job, create_ask_job(5), targets=["y", "z"]
    ),
    "status | 300 rows": partial(prepare_campaign_job, compute_status),
    "report | 300 rows": partial(prepare_campaign_job, render_report),
    "save and load | 300 rows": partial(prepare_campaign_job, save_and_load),
    "replay, 2 runs | 300 rows": lambda size_factor: prepare_campaign_job(
        partial(replay, runs=2), size_factor, measured_count=300 * size_factor
    ),
    "expected_remaining_mocu | 10,000 models": lambda size_factor: partial(
        decision.expected_remaining_mocu,
        torch.rand(10**4 * size_factor, 50),
        torch.rand(20, 10**4 * size_factor, 4).softmax(-1),
    ),
    "simulate, classifier | 10 runs": lambda size_factor: partial(
        decision.simulate,
        problems.ClassifierDesign.bumps().belief(),
        steps=5,
        runs=10 * size_factor,
    ),
    "Kuramoto ranking | 20,480 samples": lambda size_factor: prepare_ranking(
        problems.KuramotoDesign.random(6, seed=7), num_samples=20_480 * size_factor
    ),
    "Alloy ranking | 22,500 models": lambda size_factor: prepare_ranking(
        problems.ShapeMemoryAlloyDesign(num_models=22_500 * size_factor)
    ),
    "mkdip | 2 parameters": lambda size_factor: partial(
        priors.mkdip,
        "normal",
        [priors.Range(0, 1 + i, of=i) for i in range(2 * size_factor)],
        dim=2 * size_factor,
    ),
    "DescriptorRegressor | 100 rows": partial(prepare_descriptor_search, afe.DescriptorRegressor),
    "DescriptorClassifier | 100 rows": partial(prepare_descriptor_search, afe.DescriptorClassifier),
    "NeighborFeatures | 20 structures": lambda size_factor: partial(
        afe.NeighborFeatures().transform, [bulk("Cu", cubic=True).repeat(2)] * 20 * size_factor
    ),
    "botorch-mocu suggest | 300 rows": prepare_command("suggest", "--maximize", "y"),
    "botorch-mocu status | 300 rows": prepare_command("status", "--maximize", "y"),
    "botorch-mocu report | 300 rows": prepare_command("report", "--maximize", "y"),
    "botorch-mocu replay, 2 runs | 300 rows": prepare_command(
        "replay", "--maximize", "y", "--runs", "2", measured_count=0
    ),
    "botorch-mocu descriptors | 100 rows": prepare_command(
        "descriptors", "--target", "y", row_count=100, measured_count=0
    ),
}


def time_feature(name, size_factor, seed):
    torch.manual_seed(seed)
    return time_call(FEATURES[name](size_factor))[1]


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=1, only="")
    FEATURES["ask(1) | 300 rows"](1)()  # loads the libraries

    def measure_row(name):
        medians = [
            np.median([time_feature(name, size_factor, seed) for seed in options.seeds])
            for size_factor in (1, 10)
        ]
        return [name, *(f"{median:.2g}" for median in medians)]

    rows = (measure_row(name) for name in FEATURES if options.only in name)
    print_table(["Feature", "Usual size", "Seconds", "At ten times the size"], rows)
