import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.cli import app
from tests.campaign.tables import make_lab_table
from tests.campaign.test_outliers import SPIKE, create_table


def run_on_table(tmp_path, frame, command, *options):
    frame.to_csv(tmp_path / "lab.csv", index=False)
    arguments = [command, tmp_path / "lab.csv", "--maximize", "K", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_status_reports_the_recommendation_as_json_and_csv(tmp_path):
    frame = make_lab_table(measured_count=15)
    fields = json.loads(run_on_table(tmp_path, frame, "status", "--format", "json").stdout)
    (best,) = fields["best_measured"]
    (recommended,) = fields["recommended"]
    assert best["K"] == frame["K"].max()
    assert recommended["K_5%"] < recommended["K_mean"] < recommended["K_95%"]
    assert fields["best_experiment_worth"] == pytest.approx(
        Campaign(frame, "K").ask()["score"].item()
    )
    assert fields["best_experiment_worth"] < fields["remaining_mocu"]
    assert fields["leave_one_out"]["K"]["r2"] > 0.8
    as_csv = pd.read_csv(
        io.StringIO(run_on_table(tmp_path, frame, "status", "--format", "csv").stdout)
    )
    assert as_csv["kind"].tolist() == ["recommended", "best_measured"]


@pytest.mark.parametrize("measured_count", [0, 1, 60])
def test_status_and_report_at_either_end_of_a_campaign(measured_count, tmp_path):
    frame = make_lab_table(measured_count=measured_count)
    assert f"measured: {measured_count}" in run_on_table(tmp_path, frame, "status").stdout
    assert run_on_table(tmp_path, frame, "report", "-o", tmp_path / "r.html").exit_code == 0


@pytest.mark.parametrize(("text", "goal"), [("5", 5), ("-2:3", [-2, 3]), ("[6, 8]", [6, 8])])
def test_match_option_is_parsed(text, goal, tmp_path):
    path = tmp_path / "lab.csv"
    make_lab_table().to_csv(path, index=False)
    arguments = ["suggest", str(path), "--format", "json", "--match"]
    (pick,) = json.loads(CliRunner().invoke(app, [*arguments, f"K={text}"]).stdout)["suggestions"]
    assert pick["name"] == Campaign(path, match={"K": goal}).ask()["name"].item()
    assert "COL=VALUE" in CliRunner().invoke(app, [*arguments, "K"]).stderr


def test_report_is_self_contained_and_escapes_text(tmp_path):
    frame = make_lab_table().rename(columns={"x": "$\\bad{<script>$"})
    frame = frame.assign(name="<script>" + frame["name"], cost=frame["T"].where(frame["K"].notna()))
    page = tmp_path / "report.html"
    for _ in range(2):
        assert (
            run_on_table(tmp_path, frame, "report", "--minimize", "cost", "-o", page).exit_code == 0
        )
    text = page.read_text(encoding="utf-8")
    assert "<script" not in text
    assert "&lt;script&gt;S" in text
    assert "http" not in text.split("base64")[0]
    assert text.count('src="data:image/png') == text.count("src=") >= 7
    assert run_on_table(tmp_path, frame, "report", "-o", tmp_path / "lab.csv").exit_code == 2
    assert pd.read_csv(tmp_path / "lab.csv").shape == frame.shape


def test_replay_policies_beat_random_selection(tmp_path):
    result = run_on_table(
        tmp_path, make_lab_table(150, 150), "replay", "--runs", 3, "--steps", 8, "--format", "csv"
    )
    rows = pd.read_csv(io.StringIO(result.stdout), index_col="policy")
    assert np.all(rows["experiments_to_top"][["mocu", "ei"]] < rows["experiments_to_top"]["random"])
    assert "8 of 9" in result.stderr


def test_status_prints_the_recommendation_without_suspects_as_a_table(tmp_path):
    frame = create_table(name="K")
    frame.loc[SPIKE, "K"] = 100
    lines = run_on_table(tmp_path, frame, "status").stdout.splitlines()
    title_index = lines.index("Recommended without suspects:")
    header, row = (re.split(r"\s{2,}", line.strip()) for line in lines[title_index + 1 :][:2])
    cells = dict(zip(header, row, strict=True))
    assert (cells["T"], cells["time"]) == ("110", "8")
    assert re.fullmatch(r"[\d.]+ \([\d.]+ to [\d.]+\)", cells["predicted K"])
