"""The descriptor search on noisy textbook formulas with three irrelevant columns, and on noise.

A formula is recovered if the result uses no irrelevant column, and has an RMSE under 3 noise sds on
ranges that are 30% wider. The baseline is Operon (`pip install pyoperon`), given the noise sd.
"""

import time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import format_mean_se, parse_arguments, print_table, run_seeds
from numpy import exp, log, sqrt

from botorch_mocu.afe import DescriptorClassifier, DescriptorRegressor
from botorch_mocu.afe.cross_validation import select_validated_model
from botorch_mocu.afe.selection import select_model

# Each function is followed by its arguments' ranges. The search was developed on "choice" only.
# The names seed the data, so renaming a problem changes its results.
PROBLEMS = {
    "choice": {
        "Arrhenius": (lambda T: 2e5 * exp(-4000 / T), (300, 450)),
        "Michaelis-Menten": (lambda S: 12 * S / (3 + S), (2.5, 16)),
        "Avrami": (lambda t: 1 - exp(-((t / 40) ** 2.5)), (12, 75)),
        "Vogel-Fulcher": (lambda T: -3 + 900 / (T - 180), (260, 480)),
        "Odd power": (lambda x: 3 * x**1.37, (2, 12)),
        "Hall-Petch": (lambda d: 70 + 600 / sqrt(d), (8, 45)),
        "Creep": (lambda s, T: s**4.3 * exp(-6000 / T), (20, 35), (700, 900)),
        "Logistic": (lambda t: 5 / (1 + exp(-0.6 * (t - 9))), (3, 16)),
        "Two powers": (lambda a, b: 0.023 * a**0.8 * b**0.4, (1e4, 5e4), (2, 9)),
        "First order": (lambda c, t: c * exp(-0.13 * t), (1, 4), (3, 18)),
    },
    "test": {
        "Hill": (lambda c: 90 * c**2.7 / (6**2.7 + c**2.7), (2.2, 14)),
        "Curie-Weiss": (lambda T: 1.5e5 / (T - 385), (430, 600)),
        "Stretched exponential": (lambda t: 8 * exp(-((t / 20) ** 0.6)), (10, 70)),
        "Paris": (lambda K: 3e-11 * K**3.2, (8, 30)),
        "Parabolic growth": (lambda t, T: sqrt(t) * exp(-5000 / T), (10, 60), (800, 1100)),
        "Varshni": (lambda T: 1.52 - 5.4e-4 * T**2 / (T + 204), (80, 500)),
        "Saturation and heat": (lambda S, T: S / (4 + S) * exp(-2000 / T), (3, 20), (290, 360)),
        "Gaussian peak": (lambda x: 7 * exp(-(((x - 55) / 12) ** 2)), (30, 80)),
        "Tafel": (lambda i: 0.31 + 0.052 * log(i), (15, 100)),
        "Viscosity": (lambda T: 0.02 * exp(500 / (T - 150)), (270, 400)),
        "Order parameter": (lambda T: 2 * (650 - T) ** 0.33, (300, 590)),
        "Freundlich and mass": (lambda c, m: 4 * m * c**0.43, (5, 30), (1, 3)),
    },
}
ALL_PROBLEMS = PROBLEMS["choice"] | PROBLEMS["test"]

# The ranges differ in magnitude, like those of real columns.
IRRELEVANT_RANGES = {"useless1": (1, 5), "useless2": (0.1, 0.9), "useless3": (200, 300)}
ROW_COUNT_RANGE = (30, 101)  # Half-open; the size of a typical lab table.
RELATIVE_NOISE_RANGE = (0.01, 0.05)  # As a fraction of the target's sd.
TEST_ROW_COUNT = 500  # Large enough for the sampling error of the RMSE to be small.
EXTRAPOLATION_MARGIN = 0.15  # Test ranges extend by this fraction on each side.
MAX_RECOVERED_ERROR = 3  # In noise sds; it allows for the error of the fitted constants.
NOISE_ROW_COUNT_RANGE = (15, 80)  # Half-open; small tables give the most spurious fits.
NOISE_COLUMN_COUNT_RANGE = (3, 10)  # Half-open; more columns give more spurious fits.


class RecoveryResult(NamedTuple):
    is_recovered: bool
    seconds: float
    formula: str
    error: float  # The test RMSE, in noise sds.


def fit_operon(X, y, noise_sd, seed):
    """Fit Operon, which selects by description length. Return its predictor and its formula."""
    from pyoperon.sklearn import SymbolicRegressor

    model = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,exp,log,sqrt,square,pow,constant,variable",
        objectives=["r2", "length"],
        optimizer_iterations=5,
        max_length=20,
        population_size=500,
        pool_size=500,
        max_evaluations=500_000,
        uncertainty=[noise_sd],
        n_threads=1,
        random_state=seed,
    ).fit(np.array(X, order="F"), y)
    formula = model.get_model_string(model.model_, 6, list(X))
    return lambda test_X: model.predict(np.array(test_X, order="F")), formula


def fit_descriptors(X, y, method, seed):
    """Fit with the defaults, or as "<policy> <evaluations>". Return the predictor and formula."""
    policy, _, budget = method.partition(" ")
    options = {"max_evaluations": int(budget), "policy": policy} if budget else {}
    # Policies are compared on the search alone, without its cross-validation.
    select = select_model if budget else select_validated_model
    with patch("botorch_mocu.afe.base.select_validated_model", select):
        model = DescriptorRegressor(random_state=seed, **options).fit(X, y)
    return model.predict, str(model.formula_.evalf(4))


def sample_inputs(ranges, row_count, margin, rng):
    """Sample each column uniformly, with its range extended by `margin` on each side."""
    lower, upper = np.array(list(ranges.values())).T
    unit_X = rng.uniform(-margin, 1 + margin, (row_count, len(ranges)))
    return pd.DataFrame(lower + (upper - lower) * unit_X, columns=list(ranges))


def run_recovery(table_directory, name, method, seed):
    """Fit `method` to noisy samples of problem `name`. Return the fields of `RecoveryResult`."""
    function, *active_ranges = ALL_PROBLEMS[name]
    rng = np.random.default_rng([seed, *name.encode()])
    row_count = int(rng.integers(*ROW_COUNT_RANGE))
    relative_noise = rng.uniform(*RELATIVE_NOISE_RANGE)
    ranges = {f"x{i}": bounds for i, bounds in enumerate(active_ranges)} | IRRELEVANT_RANGES
    train_X = sample_inputs(ranges, row_count, 0, rng)
    test_X = sample_inputs(ranges, TEST_ROW_COUNT, EXTRAPOLATION_MARGIN, rng)
    train_y, test_y = (function(*X.to_numpy().T[: len(active_ranges)]) for X in (train_X, test_X))
    noise_sd = relative_noise * train_y.std()
    train_y = train_y + noise_sd * rng.standard_normal(row_count)
    start_time = time.process_time()
    if method == "Operon":
        predict, formula = fit_operon(train_X, train_y, noise_sd, seed)
    else:
        predict, formula = fit_descriptors(train_X, train_y, method, seed)
    seconds = time.process_time() - start_time
    rmse = np.sqrt(np.mean((predict(test_X) - test_y) ** 2))
    uses_irrelevant_column = any(column in formula for column in IRRELEVANT_RANGES)
    is_recovered = bool(rmse < MAX_RECOVERED_ERROR * noise_sd and not uses_irrelevant_column)
    return is_recovered, seconds, formula, rmse / noise_sd


def has_false_positive(table_directory, noise_type, method, seed):
    """Test whether the search reports a formula for a target that is pure noise."""
    rng = np.random.default_rng([seed, *noise_type.encode()])
    shape = (rng.integers(*NOISE_ROW_COUNT_RANGE), rng.integers(*NOISE_COLUMN_COUNT_RANGE))
    X = rng.uniform(1, 3, shape)
    noise = rng.standard_normal(len(X))
    y = {"labels": noise > np.median(noise), "normal": noise, "log-normal": exp(noise)}[noise_type]
    model = DescriptorClassifier() if noise_type == "labels" else DescriptorRegressor()
    return bool(model.fit(X, y).descriptors_)


def print_false_positives(options):
    results = run_seeds(has_false_positive, options, ["normal", "log-normal", "labels"], "Ours")
    rows = [[noise_type, f"{sum(flags)} of {len(flags)}"] for noise_type, flags in results.items()]
    print_table(["Noise", "Formulas"], rows)


def collect_recovery_results(options, names, method):
    """Return each problem's results for all seeds."""
    results = run_seeds(run_recovery, options, names, method)
    return {name: [RecoveryResult(*run) for run in runs] for name, runs in results.items()}


def print_recovery_rates(options, half):
    methods = options.methods.split(";")
    names = list(PROBLEMS[half])
    method_results = [collect_recovery_results(options, names, method) for method in methods]
    rows = [
        [name, *(sum(run.is_recovered for run in results[name]) for results in method_results)]
        for name in names
    ]
    for label, field in (("Fraction recovered", "is_recovered"), ("Seconds", "seconds")):
        summaries = [
            format_mean_se([getattr(run, field) for runs in results.values() for run in runs], 2)
            for results in method_results
        ]
        rows.append([label, *summaries])
    print_table([f"The {half} half", *methods], rows)
    if options.show:
        for name, runs in method_results[0].items():
            print(*(f"{name}: {run.error:.1f} sds, {run.formula}" for run in runs), sep="\n")


if __name__ == "__main__":
    options = parse_arguments(
        __doc__, 4, methods="Ours;Operon", halves="choice;test", part="laws", show=0
    )
    if options.part == "noise":
        print_false_positives(options)
    elif options.part == "laws":
        for half in options.halves.split(";"):
            print_recovery_rates(options, half)
