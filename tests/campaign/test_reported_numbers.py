import itertools

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.campaign.analysis.explanations import format_probability
from botorch_mocu.campaign.analysis.probabilities import _compute_win_fractions
from botorch_mocu.report.answers import compose_answers
from botorch_mocu.report.formatting import format_two_digits
from botorch_mocu.report.page import render_report
from botorch_mocu.report.status import compute_status
from tests.campaign.tables import make_lab_table

assert_close = np.testing.assert_allclose
GOALS = {
    "plain": {"minimize": "loss"},
    "window": {"minimize": "loss", "match": {"Af": [100, 130]}},
    "constraint": {"minimize": "loss", "constraints": [{"column": "Af", "at_least": 100}]},
    "front": {"minimize": "loss", "maximize": "Af"},
}


def build_alloy_campaign(**goal):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(itertools.product(range(0, 21, 2), repeat=2), columns=["Cu", "Hf"])
    runs = table.sample(12, random_state=1)
    table["loss"] = 4 + 2.5 * runs["Hf"] + 0.1 * (runs["Cu"] - 10) ** 2 + rng.normal(0, 1, 12)
    if goal != GOALS["plain"]:
        table["Af"] = 40 + 9 * runs["Hf"] - 4 * runs["Cu"] + rng.normal(0, 15, 12)
    return Campaign(table, **goal)


def test_tied_designs_split_one_win():
    single = np.array([[3.0, 3, 1, -np.inf], [-np.inf] * 4])[..., None]
    assert _compute_win_fractions(single).tolist() == [[0.5, 0.5, 0, 0], [0] * 4]
    front = np.array([[[3.0, 1], [3, 1], [3, 0], [0, 2], [-np.inf, -np.inf]]])
    assert _compute_win_fractions(front).tolist() == [[0.5, 0.5, 0, 1, 0]]


@pytest.mark.parametrize(
    "goal", [{"maximize": "y", "target_bounds": {"y": [0, 100]}}, {"match": {"y": [30, 90]}}]
)
def test_chances_of_being_best_sum_to_one_on_a_plateau(goal):
    table = pd.DataFrame({"x": np.arange(40.0)})
    campaign = Campaign(table.assign(y=(4 * table["x"][::3]).clip(upper=100)), **goal)
    contenders = pd.concat([campaign.recommend(), campaign.rivals(40)])
    assert contenders["chance_best"].sum() == pytest.approx(1)


def test_tie_in_a_window_is_no_improvement():
    table = pd.DataFrame({"x": np.arange(40.0)})
    campaign = Campaign(
        table.assign(y=4 * table["x"][[0, 5, 12, 15, 30, 39]]), match={"y": [30, 90]}
    )
    batch = campaign.ask(34)
    assert batch["chance_to_beat_best"].max() < 0.05 and batch["chance_feasible"].max() > 0.95


@pytest.mark.parametrize(
    "goal",
    [
        {"minimize": "loss", "constraints": [{"column": "Hf", "equals": 21}]},
        {"minimize": "loss", "constraints": [{"column": "Af", "at_least": 270}]},
        {"match": {"Af": [270, 300]}},
    ],
)
def test_chance_to_beat_best_is_empty_without_a_feasible_result(goal):
    table = build_alloy_campaign(**GOALS["front"]).table
    table.loc[200, ["Cu", "Hf"]] = 0, 21
    batch = Campaign(table, features=["Cu", "Hf"], **goal).ask()
    assert batch["chance_to_beat_best"].isna().all()
    assert "beating" not in batch["reason"].item()


@pytest.mark.parametrize("name,upper", [("window", 130), ("constraint", np.inf)])
def test_chance_feasible_matches_posterior_samples_and_is_accepted_by_tell(name, upper):
    campaign = build_alloy_campaign(**GOALS[name])
    X = campaign.study.data.X[campaign.study.data.design_of_row]
    batch = campaign.ask(2)
    rows = pd.concat([campaign.recommend(), campaign.rivals(), batch])
    samples = campaign.model.posterior(X[rows.index.unique().tolist()]).sample((8000,))[..., 1]
    samples = campaign.scales["Af"].back(samples).numpy()
    expected = pd.Series(((samples >= 100) & (samples <= upper)).mean(0), rows.index.unique())
    assert_close(rows["chance_feasible"], expected[rows.index], atol=0.02)
    sentence = f"meeting the limits is {format_probability(rows['chance_feasible'].iloc[0])}"
    assert sentence in compose_answers(campaign, compute_status(campaign))["How sure?"]
    campaign.tell(batch.assign(loss=20.0, Af=110.0))
    assert list(campaign.table) == ["Cu", "Hf", "loss", "Af"]


@pytest.mark.parametrize("name", GOALS)
def test_batch_includes_an_untried_recommendation(name):
    campaign = build_alloy_campaign(**GOALS[name])
    untried = campaign.recommend().query("loss.isna()").index
    first = campaign.ask().index[0]
    for size in (2, 5):
        batch = campaign.ask(size)
        assert batch.index[0] == first and batch.index.isin(untried).any()
    text = compose_answers(campaign, compute_status(campaign))["Go on?"]
    assert ("should be confirmed" in text) == (name != "front" and first in untried)


def test_best_experiment_gain_is_the_highest_score_despite_a_confirmation():
    table = pd.DataFrame(itertools.product(range(40, 121, 5), range(1, 25)), columns=["T", "t"])
    true_values = 90 * np.exp(-(((table["T"] - 95) / 25) ** 2) - ((table["t"] - 16) / 9) ** 2)
    measured = np.random.default_rng(0).choice(table.index[true_values < 60], 24, replace=False)
    campaign = Campaign(table.assign(y=true_values.round(1)[measured]), "y")
    expected = campaign.ask(5)["score"].max()
    max_score = compute_status(campaign).best_experiment_worth
    assert campaign.ask()["score"].item() < expected / 10
    assert max_score == pytest.approx(expected)
    assert f"expected to gain {format_two_digits(max_score)}." in render_report(campaign, n=1)


def test_small_remaining_mocu_is_no_advice_to_stop():
    campaign = Campaign(make_lab_table(measured_count=55), "K")
    text = compose_answers(campaign, compute_status(campaign))["Go on?"]
    assert campaign.remaining_mocu() < 0.02
    assert text.startswith("That depends on what an experiment costs") and "assumes" in text


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_confounded_inert_categories_get_small_sobol_indices(repeat_count):
    table = pd.DataFrame(
        {
            "T": [20, 40, 20, 40, 60, 60, 80, 80, 100, 100],
            "ligand": [f"ligand {letter}" for letter in "AABBCDEFGH"],
            "solvent": ["THF", "THF", "DMF", "DMF", "THF", "water", "water", "oil", "oil", "water"],
        }
    )
    table = pd.concat([table.assign(T=table["T"] + 5 * i) for i in range(repeat_count)])
    table["y"] = 0.8 * table["T"] + np.random.default_rng(0).normal(0, 2, len(table))
    campaign = Campaign(table.reset_index(drop=True), "y", features=["T", "ligand", "solvent"])
    assert_close(campaign.effects()["share"][["T", "ligand", "solvent"]], [1, 0, 0], atol=0.1)


def test_correlated_inert_feature_in_a_small_table_gets_a_small_sobol_index():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"T": rng.uniform(20, 100, 14)})
    table["time"] = table["T"] + rng.normal(0, 7, 14)
    campaign = Campaign(table.assign(y=0.8 * table["T"] + rng.normal(0, 1, 14)), "y")
    assert_close(campaign.effects()["share"][["T", "time"]], [1, 0], atol=0.1)


def test_constant_results_are_reported_without_division_by_zero():
    table = make_lab_table()
    table["purity"] = table["K"] * 0 + 0.1
    campaign = Campaign(table, ["K", "purity"])
    campaign.study.has_model = True
    assert compute_status(campaign).leave_one_out["purity"]["r2"] is None
    assert campaign.effects("purity")["share"].tolist() == [0, 0]
    assert "All results of purity are equal" in render_report(campaign, n=1)
