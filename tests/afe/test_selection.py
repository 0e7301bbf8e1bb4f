"""Statistical validity: no spurious formulas, and calibrated errors and probabilities."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit
from typer.testing import CliRunner

from botorch_mocu.afe import DescriptorClassifier, DescriptorRegressor
from botorch_mocu.cli import app
from botorch_mocu.exceptions import InputError
from tests.afe.helpers import make_table

MEDIUM_BUDGET = {"max_evaluations": 600_000, "max_memory_mb": 20}


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_gives_constant_model(seed):
    X = make_table(20, "abcde", seed)
    noise = np.random.default_rng(9 + seed).standard_normal(20)
    regressor = DescriptorRegressor(**MEDIUM_BUDGET).fit(X, noise)
    assert regressor.descriptors_ == []
    assert regressor.predict(X) == pytest.approx([noise.mean()] * 20)
    assert regressor.error_ == pytest.approx(noise.std(ddof=1), rel=0.15)
    classifier = DescriptorClassifier(**MEDIUM_BUDGET).fit(X, noise > np.median(noise))
    assert np.abs(classifier.predict_proba(X) - 0.5).max() < 0.2


def test_command_reports_no_formula_for_noise(tmp_path):
    path = tmp_path / "noise.csv"
    make_table(20, "abcd").assign(y=np.random.default_rng(1).random(20)).to_csv(path, index=False)
    arguments = ["descriptors", str(path), "--target", "y", "--max-complexity", "2"]
    assert CliRunner().invoke(app, arguments).stdout.startswith("Found: Nothing found")
    json_output = CliRunner().invoke(app, [*arguments, "--format", "json"]).stdout
    assert json.loads(json_output)["formula"] is None


def test_constants_and_standard_errors_match_scipy_and_reload(tmp_path):
    X = make_table(50, "abcd").assign(T=np.linspace(30, 180, 50))
    y = 7 * np.exp(-2500 / (X["T"] + 273.15)) + 2e-4 * np.random.default_rng(0).standard_normal(50)
    model = DescriptorRegressor(units={"T": "degC"}, **MEDIUM_BUDGET).fit(X, y)
    expected_values, covariance = curve_fit(
        lambda T, E, A: A * np.exp(E / (T + 273.15)), X["T"], y, [-2500, 7]
    )
    constants = model.constants_
    assert constants["kind"].tolist() == ["rate", "slope"]
    assert constants["unit"].tolist() == ["kelvin", "y"]
    np.testing.assert_allclose(constants["value"], expected_values, rtol=1e-3)
    np.testing.assert_allclose(constants["standard_error"], np.diag(covariance) ** 0.5, rtol=0.02)
    assert float(model.formula_.subs("T", 100)) == pytest.approx(7 * np.exp(-2500 / 373.15), 0.02)
    assert 1.5e-4 < model.error_ < 2.6e-4
    model.save(tmp_path / "model.json")
    loaded = DescriptorRegressor.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    pd.testing.assert_frame_equal(loaded.constants_, constants)


def test_shift_has_column_unit_and_is_precise_under_proportional_noise():
    X = make_table(60, "abcd").assign(S=np.geomspace(0.2, 40, 60))
    y = 12 * X["S"] / (3 + X["S"]) * (1 + 0.02 * np.random.default_rng(0).standard_normal(60))
    model = DescriptorRegressor(units={"S": "mmol/l"}, **MEDIUM_BUDGET).fit(X, y)
    shift = model.constants_.iloc[0]
    assert (shift["kind"], shift["unit"]) == ("shift", "millimole / liter")
    assert abs(shift["value"] - 3) < 3 * shift["standard_error"] < 0.1


def test_offset_units_are_converted_and_logarithmic_units_rejected():
    table = make_table(30, "abcd")
    X = pd.DataFrame({"T": 100 * table["a"], "Tm": 600 * table["b"]})
    y = (X["T"] + 459.67) / 1.8 / X["Tm"]
    model = DescriptorRegressor(1, units={"T": "degF", "Tm": "K"}, max_complexity=1).fit(X, y)
    assert float(model.formula_.subs({"T": 32, "Tm": 273.15})) == pytest.approx(1)
    with pytest.raises(InputError, match="'dBm' of column 'T' is logarithmic"):
        DescriptorRegressor(units={"T": "dBm"}).fit(X, y)


def test_classifier_is_not_overconfident():
    X = make_table(2060, "abcd")
    logits = 4 * (X["a"] / X["b"] - 1)
    y = np.random.default_rng(0).random(len(X)) < 1 / (1 + np.exp(-logits))
    model = DescriptorClassifier(**MEDIUM_BUDGET).fit(X[:60], y[:60])
    confidence = model.predict_proba(X[60:]).max(1).mean()
    accuracy = model.score(X[60:], y[60:])
    # On 60 rows, accuracy has a standard error of about 0.055. Underconfidence is the safer error.
    assert -0.11 < confidence - accuracy < 0.03
    assert model.error_ == pytest.approx(1 - accuracy, abs=0.12)
