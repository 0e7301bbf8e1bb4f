import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from sklearn.utils.estimator_checks import check_estimator
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.afe import DescriptorClassifier, DescriptorRegressor
from botorch_mocu.afe.search import DescriptorSearch
from botorch_mocu.cli import app
from botorch_mocu.exceptions import InputError
from tests.afe.helpers import COLUMN_NAMES, SMALL_BUDGET, make_noisy_problem, make_table

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TARGET_FUNCTIONS = {
    "gravity": lambda a, b, c, d: a * c / b**2,
    "nested sums": lambda a, b, c, d: a / (b + c + d),
    "two terms": lambda a, b, c, d: 3 * a * b - 2 * c**2 + 5 * a.mean() ** 2,
    "relativistic": lambda a, b, c, d: a * b / np.sqrt(1 + (b / c) ** 2),
}


def evaluate_formula(formula, X):
    """Evaluate a SymPy formula on the columns of a data frame."""
    function = sympy.lambdify([sympy.Symbol(name) for name in X], formula, dummify=True)
    return function(*X.to_numpy().T)


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e23])
@pytest.mark.parametrize("function_name", TARGET_FUNCTIONS)
def test_exact_formula_is_recovered_at_any_magnitude(function_name, magnitude):
    X = magnitude * make_table(80)
    y = TARGET_FUNCTIONS[function_name](*X.to_numpy().T)
    model = DescriptorRegressor(2).fit(X[:40], y[:40])
    tolerance = 1e-8 * np.abs(y).max()
    np.testing.assert_allclose(model.predict(X), y, atol=tolerance)
    np.testing.assert_allclose(evaluate_formula(model.formula_, X), y, atol=tolerance)


def test_search_reaches_beyond_exhaustive_complexity():
    X = make_table()
    a, b, c, d = X.to_numpy().T
    y = np.exp(a / b) * c + d * a
    model = DescriptorRegressor(1, max_memory_mb=20).fit(X, y)
    assert model.exhaustive_complexity_ < 4
    assert model.score(X, y) > 1 - 1e-12


def test_units_are_enforced_and_converted():
    X = make_table()
    a, b, c, _ = X.to_numpy().T
    units = dict(zip(COLUMN_NAMES, ["nm", "angstrom", "eV", "degC"], strict=True))
    model = DescriptorRegressor(1, units=units).fit(X, c / (a + b / 10))
    np.testing.assert_allclose(evaluate_formula(model.formula_, X), c / (a + b / 10))
    np.testing.assert_allclose(evaluate_formula(model.descriptors_[0], X), model.transform(X)[:, 0])
    # This target is dimensionally inconsistent. A valid descriptor is homogeneous in each unit.
    model = DescriptorRegressor(2, units=units, **SMALL_BUDGET).fit(X, np.exp(a) * (b + c))
    for factors in ([3, 3, 1, 1], [1, 1, 3, 1], [1, 1, 1, 3]):
        ratios = model.transform(X * factors) / model.transform(X)
        np.testing.assert_allclose(ratios, ratios[[0]].repeat(len(X), 0))


def test_groups_and_max_complexity_are_enforced():
    X = make_table()
    groups = [COLUMN_NAMES[:2], COLUMN_NAMES[2:]]
    model = DescriptorRegressor(3, groups=groups, max_complexity=4, **SMALL_BUDGET)
    model.fit(X, X.prod(axis=1))
    for descriptor in model.descriptors_:
        used_names = {symbol.name for symbol in descriptor.free_symbols}
        assert any(used_names <= set(group) for group in groups)
    assert model.front_["complexity"].max() <= 15
    assert model.front_["error"].is_monotonic_decreasing


def test_seeded_fit_is_reproducible_across_processes():
    rng_state = torch.get_rng_state()
    model = DescriptorRegressor(max_evaluations=1_000_000, max_memory_mb=20)
    expected = str(model.fit(*make_noisy_problem()).formula_)
    assert torch.equal(rng_state, torch.get_rng_state())
    code = (
        "import torch; torch.set_num_threads(2);"
        "from botorch_mocu.afe import DescriptorRegressor;"
        "from tests.afe.helpers import make_noisy_problem;"
        "model = DescriptorRegressor(max_evaluations=1_000_000, max_memory_mb=20);"
        "print(model.fit(*make_noisy_problem()).formula_)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected


def test_keyboard_interrupt_keeps_best_model(monkeypatch):
    def raise_interrupt(self, size):
        raise KeyboardInterrupt

    monkeypatch.setattr(DescriptorSearch, "_run_rollouts", raise_interrupt)
    X, y = make_noisy_problem()
    assert DescriptorRegressor(time_limit=1e6, max_memory_mb=20).fit(X, y).score(X, y) > 0.5


def test_classifier_finds_boundary_and_reloads(tmp_path):
    X = make_table(300)
    y = np.where(X["E"] * X["lambda"] / X["r [1]"] > 2, "stable", "unstable")
    model = DescriptorClassifier(1, units={"E": "eV"}, **SMALL_BUDGET).fit(X[:150], y[:150])
    assert model.score(X[150:], y[150:]) > 0.96
    path = tmp_path / "model.json"
    model.save(path)
    loaded = DescriptorClassifier.load(path)
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert loaded.latex_ == model.latex_
    assert list(loaded.predict(X)) == list(model.predict(X))
    saved = json.loads(path.read_text())
    saved["state"]["_model"]["expressions"] = [["__import__", 0]]
    path.write_text(json.dumps(saved))
    with pytest.raises(InputError, match="not a saved"):
        DescriptorClassifier.load(path)


@pytest.mark.parametrize("estimator_type", [DescriptorRegressor, DescriptorClassifier])
def test_scikit_learn_estimator_checks(estimator_type):
    estimator = estimator_type(max_evaluations=1000, max_complexity=1, n_candidates=1)
    check_estimator(estimator, on_skip=None)


def test_input_errors_name_the_invalid_value():
    X, y = make_noisy_problem()
    X_with_nan = X.set_axis(X.index + 100)
    X_with_nan.loc[107, "r [1]"] = np.nan
    for message, options, arguments in [
        (r"Row 107, column 'r \[1\]' is NaN", {}, (X_with_nan, y)),
        ("Row 3 of y", {}, (X, y.mask(y.index == 3))),
        ("Row 0, column 'E' is not a number", {}, (X.assign(E="high"), y)),
        ("'angstrum' of column 'E'", {"units": {"E": "angstrum"}}, (X, y)),
        ("units names 'F'", {"units": {"F": "eV"}}, (X, y)),
        ("operators has 'tan'", {"operators": ["tan"]}, (X, y)),
    ]:
        with pytest.raises(InputError, match=message):
            DescriptorRegressor(**options).fit(*arguments)


def test_constant_column_does_not_change_formula():
    X, y = make_noisy_problem()
    expected = DescriptorRegressor(**SMALL_BUDGET).fit(X, y).formula_
    assert DescriptorRegressor(**SMALL_BUDGET).fit(X.assign(c=2.0), y).formula_ == expected


def test_campaign_and_command_use_descriptors(tmp_path):
    X = make_table(80).rename(columns={"E": "charge"})
    force = X["mass (kg)"] * X["lambda"] / X["r [1]"] ** 2
    frame = X.assign(force=force.where(X.index < 16))
    campaign = Campaign(frame, "force", descriptors=1)
    assert " on " in campaign.weights["force"].idxmax()
    assert campaign.recommend().index[0] == force.idxmax()
    assert len(campaign.ask(2)) == 2
    frame.to_csv(tmp_path / "lab.csv", index=False)
    arguments = ["descriptors", str(tmp_path / "lab.csv"), "--target", "force", "--unit", "r [1]=m"]
    result = json.loads(
        CliRunner().invoke(app, [*arguments, "--format", "json"], catch_exceptions=False).stdout
    )
    assert "lambda*mass (kg)/r [1]**2" in result["formula"]
    assert result["front"][-1]["error"] < 1e-9


def test_model_from_release_0_2_loads():
    model = DescriptorRegressor.load(STORED_DIRECTORY / "descriptors-0.2.0.json")
    assert model.predict(pd.DataFrame({"a": [5.0], "b": [2.0]})) == pytest.approx(3 * 5 / 2 + 1)


def test_saving_preserves_format_2_keys_and_values(tmp_path):
    stored_path = STORED_DIRECTORY / "descriptors-format-2.json"
    DescriptorRegressor.load(stored_path).save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text()) == json.loads(stored_path.read_text())
