import io
import json
import math

import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.campaign.analysis.explanations import format_probability
from botorch_mocu.cli.output import OutputFormat, print_result
from botorch_mocu.report.answers import compose_answers
from botorch_mocu.report.formatting import format_exact, format_for_terminal, format_two_digits
from botorch_mocu.report.page import render_report
from botorch_mocu.report.records import to_records
from botorch_mocu.report.status import compute_status
from tests.campaign.tables import make_lab_table
from tests.cli.test_output import run_cli


@pytest.mark.parametrize(
    "id_name,first,second,target",
    [
        ("reason", "line", "chance_best", "score"),
        ("line", "score", "K_mean", "K"),
        ("K_sd", "share_5%", "share", "K"),
        ("kind", "trust", "expected gain", "mean"),
    ],
)
def test_user_columns_named_like_output_columns(id_name, first, second, target, tmp_path):
    # `second` sorts before `first`, as "T" does before "x", so both campaigns sample alike.
    make_lab_table().to_csv(tmp_path / "plain.csv", index=False)
    table = make_lab_table().set_axis([id_name, first, second, target], axis=1)
    path = tmp_path / "renamed.csv"
    table.to_csv(path, index=False)
    plain = Campaign(tmp_path / "plain.csv", "K", id="name")
    campaign = Campaign(path, target, id=id_name, features=[first, second])

    expected = plain.ask().iloc[0]
    batch = campaign.ask()
    formatted = format_for_terminal(campaign, {"suggestions": to_records(campaign, batch)})
    (cells,) = formatted["suggestions"]
    assert formatted["reasons"] == [expected["reason"]]
    for name, plain_name in ((id_name, "name"), (first, "x"), (second, "T")):
        assert cells[name] == format_exact(expected[plain_name])
    heading = "expected gain_" if second == "expected gain" else "expected gain"
    assert cells[heading] == format_two_digits(expected["score"])
    assert "±" in cells[f"predicted {target}"]

    status = compute_status(campaign)
    (best,) = compute_status(plain).recommended
    text = compose_answers(campaign, status)
    assert text["Make"].endswith(f"(line {best['line']}).")
    assert (
        text["How sure?"] == target + compose_answers(plain, compute_status(plain))["How sure?"][1:]
    )
    assert format_probability(best["chance_best"]) in text["How sure?"]
    assert format_for_terminal(campaign, status.to_dict())["best_measured"][0][
        target
    ] == format_exact(table[target].max())
    page = render_report(campaign, n=1)
    assert f"<th>{id_name}</th>" in page and page.count('class="reason"') == 1


def test_csv_status_keeps_a_user_column_named_kind(tmp_path):
    path = tmp_path / "lab.csv"
    make_lab_table().rename(columns={"name": "kind"}).to_csv(path, index=False)
    result = run_cli("status", path, "--maximize", "K", "--id", "kind", "--format", "csv")
    rows = pd.read_csv(io.StringIO(result.stdout))
    assert rows["kind_"].tolist() == ["recommended", "best_measured"]
    assert rows["kind"].str.startswith("S").all()


def test_json_has_null_for_non_finite_numbers(capsys):
    print_result(
        {"a": [{"b": math.nan, "c": (math.inf, 1.5)}], "d": -math.inf}, OutputFormat.json, []
    )
    assert json.loads(capsys.readouterr().out) == {"a": [{"b": None, "c": [None, 1.5]}], "d": None}
