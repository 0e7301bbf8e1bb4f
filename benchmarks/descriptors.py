"""Descriptor search on copper, octet binaries, perovskites and the Feynman equations."""

import json
import subprocess

import ase.io
import numpy as np
import pandas as pd
import sympy
from common import format_mean_se, parse_arguments, print_table, time_call
from sklearn.model_selection import KFold

from botorch_mocu.afe import (
    DEFAULT_OPERATORS,
    DescriptorClassifier,
    DescriptorRegressor,
    NeighborFeatures,
)

# Runs in the interpreter given by --sisso. It reads jobs, and writes their predictions and times.
SISSO_SCRIPT = """
import contextlib, io, json, sys, time, pandas as pd, sympy, torch
from TorchSisso import SissoModel
torch.set_num_threads(1)
results = []
for train, y, test, size in json.load(sys.stdin):
    frame = pd.DataFrame(train).add_prefix("x")
    frame.insert(0, "y", y)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        operators = ["+", "-", "*", "/", "exp", "pow(2)"]
        equation = SissoModel(frame, operators=operators, n_expansion=3, n_term=size, k=20).fit()[1]
    seconds = time.perf_counter() - start
    symbols = sympy.symbols(list(frame)[1:])
    function = sympy.lambdify(symbols, sympy.sympify(equation))
    results.append([function(*pd.DataFrame(test).to_numpy().T).tolist(), seconds])
print(json.dumps(results))
"""

RANDOM_SPLIT_COUNT = 10  # Copper splits besides the published one, for a standard error.
FOLD_COUNT = 5  # Cross-validation folds of the octet binaries.
FEYNMAN_ROW_COUNT = 100  # Training and test points per equation.
FEYNMAN_MAX_VARIABLES = 10  # The number of variable columns in the equation file.
FEYNMAN_MAX_COMPLEXITY = 15  # Above the default, since many of the equations are long.
EXTRAPOLATION_MARGIN = 0.1  # Test ranges extend by this fraction on each side.
RECOVERY_RTOL = 1e-8  # Only an exact formula extrapolates this accurately.
# Maps the unit file's columns to pint units. Any five independent units would do.
FEYNMAN_BASE_UNITS = {"m": "m", "s": "s", "kg": "kg", "T": "K", "V": "A"}


def compute_rmse(predictions, y):
    return float(np.sqrt(np.mean((np.asarray(predictions) - np.asarray(y)) ** 2)))


def load_octet_binaries(data_directory):
    table = pd.read_csv(data_directory / "descriptors" / "octet_binaries.csv")
    return table.filter(regex=r"^(IP|EA|r_)"), table["energy_diff"]


def run_copper(options):
    """Compare subset selection among all 325 columns with a search on 9 plain neighbor sums."""
    structures = ase.io.read(options.data / "copper" / "Cu-POET.extxyz", ":")
    split = json.loads((options.data / "copper" / "split.json").read_text())
    y = np.array([1e3 * atoms.get_potential_energy() / len(atoms) for atoms in structures])
    features = NeighborFeatures().transform(structures)
    plain_sums = [f"sum[r^{p}]" for p in (-12, -9, -6, -3, 0, 2)]
    plain_sums += [f"sum[exp(-{k}r)]" for k in (1, 2, 4)]
    indices = split["train"] + split["test"]
    orders = [np.array(indices)]
    orders += [np.random.default_rng(k).permutation(indices) for k in range(RANDOM_SPLIT_COUNT)]
    methods = {
        "Subset selection": (features, DescriptorRegressor(4, max_complexity=0, n_candidates=20)),
        "Search": (features[plain_sums], DescriptorRegressor(3)),
    }
    rows = []
    for name, (X, model) in methods.items():
        errors = []
        seconds = []
        for train, test in (np.split(order, 2) for order in orders):
            seconds.append(time_call(model.fit, X.iloc[train], y[train])[1])
            errors.append(np.abs(model.predict(X.iloc[test]) - y[test]).mean())
        rows.append(
            [name, f"{errors[0]:.2f}", format_mean_se(errors[1:]), format_mean_se(seconds, 2)]
        )
    print_table(["Method", "The review's split", "Ten random splits", "Seconds"], rows)


def predict_with_sisso(python_path, X, y, folds):
    """Fit TorchSISSO with two terms in each fold, and return its test predictions."""
    jobs = [
        (X.iloc[train].values.tolist(), y[train].tolist(), X.iloc[test].values.tolist(), 2)
        for train, test in folds
    ]
    output = subprocess.check_output(
        [python_path, "-c", SISSO_SCRIPT], input=json.dumps(jobs), text=True
    )
    return [predictions for predictions, _ in json.loads(output)]


def run_octets(options):
    """Compare `error_` with the cross-validated RMSE, repeating the whole search in each fold."""
    X, y = load_octet_binaries(options.data)
    rows = []
    for seed in options.seeds:
        folds = list(KFold(FOLD_COUNT, shuffle=True, random_state=seed).split(X))
        models = [DescriptorRegressor().fit(X.iloc[train], y[train]) for train, _ in folds]
        predictions_by_method = [
            [model.predict(X.iloc[test]) for model, (_, test) in zip(models, folds, strict=True)]
        ]
        if options.sisso:
            predictions_by_method.append(predict_with_sisso(options.sisso, X, y, folds))
        test_y = y[np.concatenate([test for _, test in folds])]
        errors = [
            f"{compute_rmse(np.concatenate(predictions), test_y):.3f}"
            for predictions in predictions_by_method
        ]
        rows.append([seed, f"{np.mean([model.error_ for model in models]):.3f}", *errors])
    print_table(["Split", "Mean error_", "RMSE", "TorchSISSO"][: len(rows[0])], rows)


def run_perovskites(options):
    """Report the classifier's training, cross-validated and test accuracy."""
    table = pd.read_csv(options.data / "descriptors" / "perovskite_stability.csv")
    X = table.filter(regex=r"^n[ABX]|Ang")
    y = table["exp_label"]
    is_train = table["is_train"] == 1
    units = dict.fromkeys(X.filter(like="Ang"), "angstrom")
    scores = []
    for seed in options.seeds:
        model = DescriptorClassifier(units=units, random_state=seed).fit(X[is_train], y[is_train])
        train_accuracy = model.score(X[is_train], y[is_train])
        test_accuracy = model.score(X[~is_train], y[~is_train])
        scores.append([100 * train_accuracy, 100 * (1 - model.error_), 100 * test_accuracy])
    print_table(
        ["training, %", "expected, %", "test, %"], [map(format_mean_se, np.array(scores).T)]
    )


def sample_inputs(ranges, margin, rng):
    """Sample each variable uniformly, with its range extended by `margin` on each side."""
    columns = {}
    for name, (lower, upper) in ranges.items():
        extension = margin * (upper - lower)
        columns[name] = rng.uniform(lower - extension, upper + extension, FEYNMAN_ROW_COUNT)
    return pd.DataFrame(columns)


def run_feynman(options):
    """Count the equations recovered to `RECOVERY_RTOL` on new points in wider ranges."""
    directory = options.data / "descriptors"
    equations = pd.read_csv(directory / "FeynmanEquations.csv").dropna(subset="Formula")
    exponents = pd.read_csv(directory / "units.csv").set_index("Variable")
    rng = np.random.default_rng(options.first_seed)
    failures = []
    for _, row in equations.iterrows():
        ranges = {
            row[f"v{i}_name"]: (row[f"v{i}_low"], row[f"v{i}_high"])
            for i in range(1, FEYNMAN_MAX_VARIABLES + 1)
            if pd.notna(row[f"v{i}_name"])
        }
        symbols = {name: sympy.Symbol(name) for name in ranges}
        formula_text = row["Formula"].replace("arcsin", "asin")
        formula = sympy.sympify(formula_text, symbols | {"ln": sympy.log})
        function = sympy.lambdify(list(symbols.values()), formula)
        train_X = sample_inputs(ranges, 0, rng)
        test_X = sample_inputs(ranges, EXTRAPOLATION_MARGIN, rng)
        units = {
            name: "*".join(
                f"{base_unit}**{exponents.loc[[name], column].iloc[0]}"
                for column, base_unit in FEYNMAN_BASE_UNITS.items()
            )
            for name in ranges
        }
        model = DescriptorRegressor(
            3,
            operators=(*DEFAULT_OPERATORS, "sin", "cos"),
            units=units,
            max_complexity=FEYNMAN_MAX_COMPLEXITY,
            time_limit=options.seconds or None,
        )
        test_y = function(*test_X.to_numpy().T)
        errors = model.fit(train_X, function(*train_X.to_numpy().T)).predict(test_X) - test_y
        max_error = np.abs(errors[np.isfinite(test_y)]).max()
        if not max_error < RECOVERY_RTOL * np.nanmax(np.abs(test_y)):
            failures.append(row["Filename"])
    print(f"Recovered {len(equations) - len(failures)} of {len(equations)}. Missed:", *failures)


PARTS = {
    "copper": run_copper,
    "octets": run_octets,
    "perovskites": run_perovskites,
    "feynman": run_feynman,
}

if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=5, part="", seconds=4.0, sisso="")
    # A warm-up fit keeps one-time initialization out of the timings.
    DescriptorRegressor(time_limit=1, max_memory_mb=1).fit(
        np.random.rand(30, 9), np.random.rand(30)
    )
    for part_name, run_part in PARTS.items():
        if options.part in part_name:
            run_part(options)
