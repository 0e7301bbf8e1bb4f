"""Picks in a box (Hartmann-6, 40 noisy points): seconds, and gain on a dense action set."""

import numpy as np
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.optim import optimize_acqf
from common import (
    fit_hartmann_gp,
    format_mean_se,
    kept,
    make_hartmann_data,
    make_unit_bounds,
    parse_arguments,
    print_table,
    time_call,
)
from judge import estimate_gains

from botorch_mocu import fit_bma, qLogMOCU

BOX = make_unit_bounds(6).double()
MODELS = {
    "one GP": fit_hartmann_gp,
    "default": lambda seed: fit_bma(*make_hartmann_data(40, seed), bounds=BOX),
}


def optimize_batch(acqf, q):
    return optimize_acqf(acqf, BOX, q, num_restarts=10, raw_samples=512)[0]


METHODS = {
    "qKnowledgeGradient": lambda model, q: optimize_batch(qKnowledgeGradient(model), q),
    "MOCU": lambda model, q: optimize_batch(qLogMOCU(model, bounds=BOX), q),
}


def run_method(method, model_name, q, seed):
    """Return the run time in seconds, and the `q x d` picks as a list."""
    picks, seconds = time_call(METHODS[method], MODELS[model_name](seed), q)
    return seconds, picks.tolist()


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=10, q=1, model="one GP")
    METHODS["MOCU"](fit_hartmann_gp(0), 1)  # PyTorch's one-off imports, for all methods
    seconds = []
    gains = []
    for seed in options.seeds:
        keys = [(method, options.model, options.q, seed) for method in METHODS]
        times, picks = zip(
            *(kept(options.keep, ("box", *key), run_method, *key) for key in keys), strict=True
        )
        seconds.append(times)
        gains.append(estimate_gains(MODELS[options.model](seed), list(map(torch.tensor, picks))))
    seconds = np.array(seconds).T
    gains = np.array(gains).T
    print_table(
        ["method", "seconds", "times faster than qKG", "gain"],
        [
            [
                name,
                format_mean_se(times),
                f"{seconds[0].sum() / times.sum():.3g}",
                format_mean_se(gain),
            ]
            for name, times, gain in zip(METHODS, seconds, gains, strict=True)
        ],
    )
