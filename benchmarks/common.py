"""Utilities of all benchmarks: argument parsing, timing, caching and result tables."""

import argparse
import itertools
import json
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from joblib import Parallel, delayed


def configure_process():
    """Use one thread and float64, and ignore warnings."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")


def parse_arguments(description, seeds, **extra_defaults):
    """Parse the common options and those in `extra_defaults`, and configure the process."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--first-seed", type=int, default=0)
    for name in ("data", "tables"):
        parser.add_argument(
            f"--{name}", type=Path, default=Path(__file__).parents[2] / "shared" / name
        )
    parser.add_argument("--keep", help="a directory in which results are cached")
    for name, default in ({"jobs": 1} | extra_defaults).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    options.seeds = range(options.first_seed, options.first_seed + options.seeds)
    configure_process()
    return options


def time_call(function, *args, **kwargs):
    """Return the result of `function` and the elapsed seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def run_in_new_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn"), configure_process) as pool:
        return pool.submit(function, *args).result()


def get_peak_memory_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def format_mean_se(values, digits=3):
    """Format the mean of `values` and its standard error."""
    values = np.asarray(values, dtype=float)
    error = values.std(ddof=1) / len(values) ** 0.5 if len(values) > 1 else np.nan
    return f"{values.mean():.{digits}g} ± {error:.2g}"


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)


def fit_model(model):
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def make_unit_bounds(d):
    return torch.stack([torch.zeros(d), torch.ones(d)])


def make_hartmann_data(n, seed):
    torch.manual_seed(seed)
    X = torch.rand(n, 6)
    return X, Hartmann(negate=True, noise_std=0.1)(X).unsqueeze(-1)


def fit_hartmann_gp(seed):
    return fit_model(SingleTaskGP(*make_hartmann_data(40, seed)))


def call_with_cache(directory, key, function, *args):
    """Return `function(*args)`, cached as JSON under `key` if `directory` is given."""
    configure_process()
    if not directory:
        return function(*args)
    path = Path(directory) / f"{', '.join(map(str, key))}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(function(*args)))
    return json.loads(path.read_text())


def run_seeds(run, options, tables, method):
    """Map each table to the results of `run(directory, table, method, seed)`, by seed."""
    keys = [(table, method, seed) for seed in options.seeds for table in tables]
    script = Path(sys.argv[0]).stem
    results = Parallel(options.jobs)(
        delayed(call_with_cache)(options.keep, (script, *key), run, options.tables, *key)
        for key in keys
    )
    return {table: results[i :: len(tables)] for i, table in enumerate(tables)}
