"""Contexts, covariates and a target fidelity in a campaign."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from botorch_mocu import MOCU, Campaign
from botorch_mocu.cli import app
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.page import render_report

SUBSTRATES = ["aryl", "vinyl", "alkyl", "benzyl"]
# The best cell, the best mean and the best worst case have three different ligands.
YIELDS = {
    "specialist": [95, 10, 15, 20],
    "average": [80, 85, 75, 20],
    "steady": [50, 55, 52, 48],
    "poor": [20, 25, 10, 30],
}
DAY_SHIFTS = {"2026-03-02": 0, "2026-03-03": 1, "2026-03-04": -8, "2026-03-05": -9}


def make_screen(measured_fraction=1.0):
    rows = product(YIELDS, range(4), [40, 60])
    frame = pd.DataFrame(
        [(ligand, SUBSTRATES[i], T, YIELDS[ligand][i] * T / 60) for ligand, i, T in rows],
        columns=["ligand", "substrate", "T", "y"],
    )
    is_measured = np.random.default_rng(0).random(len(frame)) < measured_fraction
    return frame.assign(y=frame["y"].where(is_measured))


def compute_response(frame):
    return 90 - 40 * ((frame["x"] - 0.6) ** 2 + (frame["z"] - 0.4) ** 2)


def make_dated_runs(shifts=DAY_SHIFTS, seed=0):
    """Make runs whose late days, which have low results, explore near the optimum."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((24, 2)).round(1), columns=["x", "z"])
    frame = frame.loc[(compute_response(frame) + rng.normal(0, 8, 24)).sort_values().index]
    frame["date"] = np.repeat(list(shifts), 24 // len(shifts))
    y = compute_response(frame) + frame["date"].map(shifts) + rng.normal(0, 0.3, 24)
    return frame.assign(y=y.round(1)).reset_index(drop=True)


def make_two_level_table(measured_count=12):
    rng = np.random.default_rng(0)
    grid = pd.DataFrame(product(np.arange(9) / 8, np.arange(6) / 5), columns=["x", "z"])
    levels = [grid.assign(method="screen", hours=1), grid.assign(method="full", hours=20)]
    frame = pd.concat(levels, ignore_index=True)
    y = compute_response(frame) + (frame["method"] == "screen") * rng.normal(15, 0.5, len(frame))
    return frame.assign(y=y.where(frame.index.isin(rng.choice(len(y), measured_count, False))))


@pytest.mark.parametrize(
    ("aggregation", "direction", "ligand", "T", "expected"),
    [
        ("mean", "maximize", "average", 60, 65),
        ("worst", "maximize", "steady", 60, 48),
        ("mean", "minimize", "poor", 40, 21.25 * 2 / 3),
        ("worst", "minimize", "poor", 40, 20),
    ],
)
def test_recommendation_serves_all_contexts(aggregation, direction, ligand, T, expected):
    options = {direction: "y", "contexts": ["substrate"], "context_aggregation": aggregation}
    campaign = Campaign(make_screen(), noise=0.1, **options)
    (row,) = campaign.recommend().to_dict("records")
    assert (row["ligand"], row["T"]) == (ligand, T)
    assert pd.isna([row["substrate"], row["y"]]).all()
    assert row["y_mean"] == pytest.approx(expected, abs=0.5)
    assert row["y_5%"] < expected < row["y_95%"]
    by_context = [row[f"y_mean[{name}]"] for name in SUBSTRATES]
    assert by_context == pytest.approx(np.multiply(YIELDS[ligand], T / 60), abs=0.5)
    assert row["chance_best"] > 0.99
    assert campaign.remaining_mocu() < 0.01


@pytest.mark.parametrize(("aggregation", "ligand"), [("mean", "average"), ("worst", "steady")])
def test_closed_loop_finds_general_conditions(aggregation, ligand):
    truth = make_screen()["y"]
    campaign = Campaign(make_screen(0), "y", contexts="substrate", context_aggregation=aggregation)
    for _ in range(10):
        campaign.tell(truth[campaign.ask(2).index])
    assert campaign.recommend()[["ligand", "T"]].to_numpy().tolist() == [[ligand, 60]]


def test_score_and_prediction_equal_those_of_the_acquisition():
    campaign = Campaign(make_screen(0.4), "y", contexts="substrate")
    data = campaign.study.data
    contexts = dict(zip(data.contexts.columns, data.contexts.values.T, strict=True))
    gains = MOCU(campaign.model, data.X, contexts=contexts)(data.X[data.is_candidate, None])
    assert campaign.ask()["score"].item() == pytest.approx(float(gains.max()), rel=1e-4)
    means = campaign.table.join(campaign.predict()).groupby(["ligand", "T"])["y_mean"].mean()
    assert campaign.recommend()["y_mean"].item() == pytest.approx(means.max())


def test_conditions_that_are_excluded_in_one_context_are_not_recommended():
    frame = make_screen()
    frame["hazard"] = (frame["ligand"] == "average") & (frame["substrate"] == "vinyl")
    constraints = [{"column": "hazard", "one_of": [False]}]
    campaign = Campaign(frame, "y", contexts="substrate", ignore="hazard", constraints=constraints)
    assert campaign.recommend()["ligand"].item() == "steady"


def test_covariate_is_averaged_out_and_never_chosen():
    ranges = {"x": [0, 1], "z": [0, 1]}
    campaign = Campaign(make_dated_runs(), "y", ranges=ranges, covariates="date")
    best = campaign.recommend()
    assert compute_response(best).item() > 89.5
    assert best["y_mean"].item() == pytest.approx(90 - 4, abs=1)
    assert "date" not in campaign.features
    batch = campaign.ask(3)
    assert batch["date"].isna().all()
    campaign.tell(batch.assign(y=compute_response(batch) + 6, date="2026-03-09"))
    assert compute_response(campaign.recommend()).item() > 89.5
    assert campaign.recommend()["y_mean"].item() == pytest.approx(90 - 2, abs=1)


def test_many_covariate_levels_keep_their_mean():
    shifts = {f"2026-03-{day + 10}": shift for day, shift in enumerate([0, 6, -5, 3, -9, 1, 4, -8])}
    frame = make_dated_runs(shifts)
    predictions = Campaign(frame, "y", covariates="date").predict()["y_mean"]
    assert (predictions - compute_response(frame)).mean() == pytest.approx(-1, abs=0.5)


def test_replicates_on_different_days_are_one_design():
    frame = make_dated_runs().drop_duplicates(["x", "z"], ignore_index=True)
    spikes = pd.DataFrame(
        {"x": 0.05, "z": 0.95, "date": ["2026-03-02", "2026-03-05"], "y": [204, 195]}
    )
    candidates = pd.DataFrame({"x": [0.05, 0.55], "z": [0.95, 0.45]})
    campaign = Campaign(
        pd.concat([frame, spikes, candidates], ignore_index=True), "y", covariates="date"
    )
    assert campaign.recommend()["y_mean"].item() == pytest.approx(200, abs=4)
    assert campaign.suspects.empty
    assert campaign.ask()["x"].item() == 0.55


@pytest.mark.parametrize("column", ["date", "batch"])
def test_ignored_shift_is_remarked(column):
    frame = make_dated_runs().rename(columns={"date": column})
    (remark,) = Campaign(frame, "y", features=["x", "z"]).remarks
    assert f"shift with {column!r}" in remark and "covariates" in remark
    assert not Campaign(frame, "y", covariates=column).remarks


def test_dates_without_a_shift_are_not_remarked():
    for seed in range(10):
        frame = make_dated_runs(dict.fromkeys(DAY_SHIFTS, 0), seed)
        assert not Campaign(frame, "y", features=["x", "z"]).remarks


def test_screens_are_suggested_and_the_target_level_recommended():
    truth = make_two_level_table(108)["y"]
    campaign = Campaign(
        make_two_level_table(), "y", cost="hours", target_fidelity={"method": "full"}
    )
    batch = campaign.ask(6)
    assert (batch["method"] == "screen").sum() >= 4
    campaign.tell(truth[batch.index])
    best = campaign.recommend()
    assert best["method"].item() == "full"
    assert compute_response(best).item() > 89
    assert best["y_mean"].item() == pytest.approx(90, abs=2)  # Screens read 15 higher.
    assert (campaign.rivals()["method"] == "full").all()


@pytest.mark.parametrize("aggregation", ["mean", "worst"])
@pytest.mark.parametrize(
    "targets",
    [
        {"maximize": "y"},
        {"maximize": "y", "minimize": "waste"},
        {"maximize": "y", "constraints": [{"column": "waste", "at_most": 0.9}]},
        {"match": {"y": 85}},
    ],
    ids=["one", "two", "constrained", "match"],
)
def test_all_three_combine_with_ranges_and_survive_a_save(aggregation, targets, tmp_path):
    ranges = {
        "x": [0, 1],
        "z": {"between": [0, 1], "step": 0.25},
        "lot": {"values": ["A", "B", "C"]},
        "method": {"values": ["screen", "full"]},
    }
    campaign = Campaign(
        pd.DataFrame(columns=[*ranges, "day", "y", "waste"]),
        ranges=ranges,
        contexts="lot",
        context_aggregation=aggregation,
        covariates="day",
        target_fidelity={"method": "full"},
        **targets,
    )
    batch = campaign.ask(20)
    y = compute_response(batch) - 3 * (batch["lot"] == "B") + 5 * (batch["method"] == "screen")
    batch = batch.assign(y=y.astype(object), waste=batch["x"], day=["Mon", "Tue"] * 10)
    batch.loc[batch.index[0], ["y", "waste"]] = "failed", np.nan
    campaign.tell(batch)
    campaign.save(tmp_path / "campaign.json")
    batch = campaign.ask(2)
    assert batch[list(ranges)].notna().all(axis=None) and (batch["score"] > 0).all()
    best = campaign.recommend()
    assert (best["method"] == "full").all() and best["lot"].isna().all()
    assert (best["y_mean[B]"] < best["y_mean[A]"]).all()
    pd.testing.assert_frame_equal(Campaign.load(tmp_path / "campaign.json").recommend(), best)


def test_commands_and_report_show_each_context(tmp_path):
    frame = make_screen().drop(index=[9, 11]).assign(day=["Mon", "Tue", "Wed"] * 10)
    frame.to_csv(tmp_path / "lab.csv", index=False)
    arguments = ["status", str(tmp_path / "lab.csv"), "--maximize", "y", "--context", "substrate"]
    result = CliRunner().invoke(app, [*arguments, "--covariate", "day", "--format", "json"])
    fields = json.loads(result.stdout)
    assert (
        fields["recommended"][0]["ligand"] == "average" and "line" not in fields["recommended"][0]
    )
    results = {row["substrate"]: row["y"] for row in fields["by_context"]}
    assert results == {"aryl": None, "vinyl": None, "alkyl": 75, "benzyl": 20}
    assert fields["best_measured"][0]["ligand"] == "steady"  # The best that is complete.
    assert "mean of 4 contexts, of which it has been measured in 2" in fields["answer"]["How sure?"]
    page = render_report(Campaign(frame, "y", contexts="substrate", covariates="day"))
    assert "Dots mark the measured cells" in page


def test_target_fidelity_option(tmp_path):
    make_two_level_table().to_csv(tmp_path / "lab.csv", index=False)
    options = ["--maximize", "y", "--cost", "hours", "--target-fidelity", "method=full"]
    result = CliRunner().invoke(
        app, ["status", str(tmp_path / "lab.csv"), *options, "--format", "json"]
    )
    fields = json.loads(result.stdout)
    assert {row["method"] for row in fields["recommended"] + fields["best_measured"]} == {"full"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contexts": "substrat"}, "substrat'.*Did you mean 'substrate'"),
        ({"contexts": "y"}, "'y' is in both `maximize` and `contexts`"),
        ({"contexts": "T", "covariates": "T"}, "'T' is in both `contexts` and `covariates`"),
        ({"contexts": "T", "ignore": "T"}, "'T' is in both `contexts` and `ignore`"),
        ({"contexts": ["ligand", "substrate", "T"]}, "Every feature is a context.*'ligand'"),
        ({"context_aggregation": "worst"}, "context_aggregation needs contexts"),
        ({"contexts": "T", "context_aggregation": "wurst"}, "Did you mean 'worst'"),
        ({"target_fidelity": {"ligand": "stedy"}}, "'ligand' named 'stedy'"),
        ({"target_fidelity": {"T": 50}}, "'T' = 50"),
        (
            {"covariates": "T", "constraints": [{"column": "T", "at_most": 50}]},
            "'T' is a covariate",
        ),
        ({"contexts": "T", "ranges": {"T": [40, 60]}}, r"contexts \['T'\] need values or a step"),
        ({"target_fidelity": {"T": 90}, "ranges": {"T": [40, 60]}}, "not in the range of 'T'"),
    ],
)
def test_invalid_settings_name_the_column(options, message):
    with pytest.raises(InputError, match=message):
        Campaign(make_screen(), "y", **options)
