import contextlib
import csv
import io
import json
import runpy
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.cli import app
from botorch_mocu.exceptions import InputWarning
from tests.campaign.tables import make_lab_table

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_suggest(*arguments):
    return CliRunner().invoke(app, ["suggest", *map(str, arguments)], catch_exceptions=False)


def test_example_table_matches_its_generator_script():
    generated = runpy.run_path(EXAMPLES / "make_alloys.py")["make_table"]()
    pd.testing.assert_frame_equal(generated, pd.read_csv(EXAMPLES / "alloys.csv"), atol=0.02)


def test_all_formats_give_the_campaigns_picks():
    path = EXAMPLES / "alloys.csv"
    campaign = Campaign(path, "modulus")
    expected = campaign.ask(2)["alloy"].tolist()
    table, as_csv, as_json = (
        run_suggest(path, "--maximize", "modulus", "-n", 2, "--format", output_format).stdout
        for output_format in ("table", "csv", "json")
    )
    assert all(word in table for word in [*expected, "Remaining MOCU", "Model weights"])
    assert pd.read_csv(io.StringIO(as_csv))["alloy"].tolist() == expected
    result = json.loads(as_json)
    assert [row["alloy"] for row in result["suggestions"]] == expected
    assert result["remaining_mocu"] == campaign.remaining_mocu()
    assert expected[0] in path.read_text().splitlines()[result["suggestions"][0]["line"] - 1]


def test_user_text_is_not_interpreted_as_markup_or_formula(tmp_path):
    frame = make_lab_table(20)
    path = tmp_path / "lab.csv"
    frame.assign(name="=[/b]\x1b" + frame["name"]).to_csv(path, index=False)
    arguments = [path, "--maximize", "K", "--id", "name"]
    assert "=[/b] S" in run_suggest(*arguments).stdout
    (row,) = csv.DictReader(io.StringIO(run_suggest(*arguments, "--format", "csv").stdout))
    assert row["name"].startswith("'=")


@pytest.mark.parametrize(
    "path,options,message",
    [
        ("alloys.csv", ["--maximize", "modulos"], "Did you mean 'modulus'"),
        ("alloys.csv", [], "target column"),
        ("absent.csv", ["--maximize", "K"], "No such file"),
    ],
)
def test_input_error_is_one_line_on_stderr(path, options, message):
    result = run_suggest(EXAMPLES / path, *options)
    assert result.exit_code == 2 and result.stdout == ""
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_max_phases_suggestions_are_in_the_top_quartile(data, tmp_path):
    full = pd.read_csv(data / "max_phases" / "max_phases.csv").set_index("phase")
    blanked = full.copy()
    blanked.loc[~full.index.isin(full.index[::20]), ["K", "G"]] = None
    blanked.to_csv(tmp_path / "max.csv")
    result = run_suggest(tmp_path / "max.csv", "--maximize", "K", "-n", 3, "--format", "json")
    result = json.loads(result.stdout)
    phases = [row["phase"] for row in result["suggestions"]]
    assert "G" not in result["features"] and blanked.loc[phases, "K"].isna().all()
    assert full.loc[phases, "K"].mean() > full["K"].quantile(0.75)


def test_several_targets(tmp_path):
    frame = make_lab_table(30)
    frame.assign(cost=frame["T"].where(frame["K"].notna())).to_csv(tmp_path / "lab.csv")
    options = ["--maximize", "K", "--minimize", "cost", "-n", 2, "--format", "json"]
    result = json.loads(run_suggest(tmp_path / "lab.csv", *options).stdout)
    assert len({row["name"] for row in result["suggestions"]}) == 2
    assert set(result["model_weights"]) == set(result["reference_point"]) == {"K", "cost"}


def test_each_invalid_cell_gets_a_line_and_ignore_skips_the_column(tmp_path):
    frame = make_lab_table(20).astype(object)
    path = tmp_path / "lab.csv"
    frame.loc[[2, 9], "T"] = "hot"
    frame.to_csv(path, index=False)
    assert [line[:14] for line in run_suggest(path, "--maximize", "K").stderr.splitlines()] == [
        "Error: Line 4,",
        "Error: Line 11",
    ]
    result = run_suggest(path, "--maximize", "K", "--ignore", "T", "--format", "json")
    assert json.loads(result.stdout)["features"] == ["x"]


def test_printed_settings_have_all_their_digits(tmp_path):
    (tmp_path / "runs.csv").write_text("wavelength,signal\n")
    (tmp_path / "lab.toml").write_text(
        'maximize = "signal"\n[ranges]\nwavelength = [1550.112, 1550.118]'
    )
    arguments = tmp_path / "runs.csv", "--config", tmp_path / "lab.toml", "-n", 6
    printed = [float(line.split()[-1]) for line in run_suggest(*arguments).stdout.splitlines()[1:7]]
    rows = json.loads(run_suggest(*arguments, "--format", "json").stdout)["suggestions"]
    assert printed == [row["wavelength"] for row in rows]


def test_output_is_utf8_on_a_narrow_stream(tmp_path):
    path = tmp_path / "lab.csv"
    make_lab_table().rename(columns={"T": "ΔT"}).to_csv(path, index=False)
    result = CliRunner("cp1252").invoke(app, ["suggest", str(path), "--maximize", "K"])
    assert result.exit_code == 0
    assert "ΔT".encode() in result.stdout_bytes


def test_stdout_can_be_redirected_to_a_string_buffer():
    arguments = ["suggest", str(EXAMPLES / "alloys.csv"), "--maximize", "modulus"]
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        app([*arguments, "--format", "json"], standalone_mode=False)
    assert len(json.loads(stdout.getvalue())["suggestions"]) == 1


@pytest.mark.parametrize("command", ["suggest", "predict"])
def test_wide_table_gives_no_warning(command, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((30, 110)).round(4)).add_prefix("x")
    path = tmp_path / "wide.csv"
    table.assign(y=(table["x0"] + table["x1"] ** 2)[:12]).to_csv(path)
    result = CliRunner().invoke(app, [command, str(path), "--maximize", "y"])
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.filterwarnings("default")
def test_terminal_shows_no_traceback_or_library_warning(monkeypatch):
    def fail_to_ask(campaign, n):
        warnings.warn("overflow in exp", RuntimeWarning, stacklevel=1)
        warnings.warn("check the table", InputWarning, stacklevel=1)
        raise ZeroDivisionError("division by zero")

    monkeypatch.setattr(Campaign, "ask", fail_to_ask)
    result = run_suggest(EXAMPLES / "alloys.csv", "--maximize", "modulus")
    warning, error = result.stderr.splitlines()
    assert (result.exit_code, warning) == (1, "Warning: check the table")
    assert error.startswith("Internal error: ZeroDivisionError")


def test_repeated_option_with_two_values_is_rejected():
    result = run_suggest(EXAMPLES / "alloys.csv", "--match", "modulus=1", "--match", "modulus=2")
    assert "--match gives column 'modulus' two values" in result.stderr
