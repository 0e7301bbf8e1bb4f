"""Seconds for jobs on tables, beside a stock pick: one `SingleTaskGP` fit and one LogEI pass."""

from functools import partial

import numpy as np
import pandas as pd
import pickers
import torch
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf_discrete
from botorch.test_functions import Levy
from common import format_mean_se, make_unit_bounds, parse_arguments, print_table, time_call

import botorch_mocu as bm


def make_data(row_count, measured_count):
    """Return `row_count x 5` inputs, and `measured_count x 2` outcomes of the first rows."""
    X = torch.rand(row_count, 5)
    train_X = X[:measured_count]
    Y = torch.stack([-Levy(5)(6 * train_X - 3), train_X[:, 0] - train_X[:, 1:3].prod(-1)], dim=-1)
    return X, Y + 0.05 * Y.std(0) * torch.randn_like(Y)


def to_frame(X, Y):
    return pd.DataFrame(X.numpy()).add_prefix("x").assign(y=pd.Series(Y[:, 0].numpy()))


def prepare_ask(n, X, Y):
    table = to_frame(X, Y)
    return lambda: bm.Campaign(table, "y").ask(n)


def prepare_remaining_mocu(X, Y):
    table = to_frame(X, Y)
    return lambda: bm.Campaign(table, "y").remaining_mocu()


def prepare_discrete_pick(kind, output_count, q, X, Y, **options):
    model = bm.fit_bma(X[: len(Y)], Y[:, :output_count], bounds=make_unit_bounds(5))
    return lambda: optimize_acqf_discrete(kind(model, X, **options), q, X)


def prepare_ensemble_pick(member_count, X, Y):
    """Prepare a pick with equally weighted GPs that differ in lengthscales and noise."""
    gps = [SingleTaskGP(X[: len(Y)], Y[:, :1]) for _ in range(member_count)]
    for gp in gps:
        gp.covar_module.lengthscale = 0.6 * (0.5 * torch.randn(5)).exp()
        gp.likelihood.noise = 0.001 + 0.05 * torch.rand(())
    model = bm.BMAModel(gps, [1.0] * member_count)
    return lambda: optimize_acqf_discrete(bm.LogMOCU(model, X), 1, X)


OUTCOME_CONSTRAINTS = [lambda Y: Y[..., 1] - 0.2]
JOBS = {
    "ask(1)": (1000, partial(prepare_ask, 1)),
    "ask(12)": (2000, partial(prepare_ask, 12)),
    "ask(48)": (2000, partial(prepare_ask, 48)),
    "ask(96)": (2000, partial(prepare_ask, 96)),
    "ask(1), long": (100_000, partial(prepare_ask, 1)),
    "remaining_mocu, long": (100_000, prepare_remaining_mocu),
    "32 members": (500, partial(prepare_ensemble_pick, 32)),
    "256 members": (500, partial(prepare_ensemble_pick, 256)),
    "LogMOCU": (3000, partial(prepare_discrete_pick, bm.LogMOCU, 1, 1)),
    "constraint": (
        3000,
        partial(prepare_discrete_pick, bm.LogMOCU, 2, 1, constraints=OUTCOME_CONSTRAINTS),
    ),
    "q=3": (3000, partial(prepare_discrete_pick, bm.qLogMOCU, 1, 3)),
    "two objectives": (3000, partial(prepare_discrete_pick, bm.qLogMultiObjectiveMOCU, 2, 1)),
}


def time_job(row_count, prepare, seed):
    torch.manual_seed(seed)
    X, Y = make_data(row_count, 30)
    stock_arguments = pd.DataFrame(X.numpy()), list(range(len(Y))), Y[:, 0].numpy()
    return time_call(prepare(X, Y))[1], time_call(pickers.pick_by_stock_ei, *stock_arguments)[1]


if __name__ == "__main__":
    options = parse_arguments(__doc__, 5, only=";".join(JOBS))
    time_job(*JOBS["ask(1)"], 0)  # PyTorch's one-off imports

    def measure_row(name):
        job_seconds, stock_seconds = np.array(
            [time_job(*JOBS[name], seed) for seed in options.seeds]
        ).T
        return (
            name,
            JOBS[name][0],
            format_mean_se(job_seconds),
            format_mean_se(stock_seconds),
            f"{job_seconds.sum() / stock_seconds.sum():.3g}",
        )

    header = ["Job", "Rows", "Seconds", "A stock pick", "Stock picks"]
    print_table(header, map(measure_row, options.only.split(";")))
