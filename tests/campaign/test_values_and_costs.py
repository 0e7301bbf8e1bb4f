"""Weighted and constrained targets, computed columns, costs, and the verdict on stopping."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.campaign.analysis.stopping import find_best_batch_size
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.page import render_report
from tests.campaign.tables import make_lab_table
from tests.cli.test_commands import run_on_table

TARGETS = {"maximize": "strength", "minimize": "mass"}


def make_beams(measured_step=1):
    """Make beams whose strength is `20 sqrt(x)`, and whose mass is `x`."""
    frame = pd.DataFrame({"x": np.arange(1.0, 26)})
    is_measured = frame.index % measured_step == 0
    results = frame.assign(strength=20 * frame["x"] ** 0.5, mass=frame["x"])
    return frame.join(results.loc[is_measured, ["strength", "mass"]])


def create_beam_campaign(measured_step=1, is_mass_computed=False, **options):
    frame = make_beams(measured_step)
    if is_mass_computed:
        frame = frame.drop(columns="mass")
        options["computed"] = {"mass": "x"}
    return Campaign(frame, features="x", **TARGETS | options)


@pytest.mark.parametrize("is_mass_computed", [False, True])
@pytest.mark.parametrize(("mass_weight", "best_x"), [(5, 4), (2.5, 16)])
def test_objective_weights_give_one_recommendation(is_mass_computed, mass_weight, best_x):
    weights = {"strength": 1, "mass": mass_weight}
    campaign = create_beam_campaign(1, is_mass_computed, objective_weights=weights)
    assert campaign.recommend()["x"].item() == best_x  # 10 / sqrt(x) equals the weight there.
    assert campaign.ref_point is None


def test_weighted_gains_are_in_units_of_value():
    campaigns = [
        create_beam_campaign(8, objective_weights={"strength": factor, "mass": 3 * factor})
        for factor in (1, 100)
    ]
    first, second = (campaign.ask(2) for campaign in campaigns)
    assert first.index.equals(second.index)
    assert second["score"].tolist() == pytest.approx((100 * first["score"]).tolist(), rel=1e-4)
    assert campaigns[1].remaining_mocu() == pytest.approx(100 * campaigns[0].remaining_mocu())


def test_reference_point_bounds_the_front():
    point = {"strength": 51, "mass": 12.5}
    campaign = create_beam_campaign(2, reference_point=point)
    assert sorted(campaign.recommend()["x"]) == list(range(7, 13))
    assert campaign.ref_point.to_dict() == point
    assert campaign.ask()["x"].between(6, 13).all()
    with pytest.raises(InputError, match="reach the reference_point"):
        create_beam_campaign(2, reference_point={"strength": 90, "mass": 3}).recommend()


@pytest.mark.parametrize("is_mass_computed", [False, True])
def test_target_may_have_a_constraint(is_mass_computed):
    limits = [{"column": "strength", "at_least": 50}, {"column": "mass", "at_most": 10.5}]
    campaign = create_beam_campaign(1, is_mass_computed, constraints=limits)
    assert sorted(campaign.recommend()["x"]) == [7, 8, 9, 10]


def test_gain_of_a_constrained_target_equals_that_without_an_active_limit():
    frame = make_lab_table()
    limit = [{"column": "K", "at_most": 1000}]
    free = Campaign(frame, "K", final_choice="any").ask()
    limited = Campaign(frame, "K", final_choice="any", constraints=limit).ask()
    assert limited["score"].item() == pytest.approx(free["score"].item(), rel=0.1)
    capped = Campaign(
        make_beams(2), "strength", features="x", constraints=[{"column": "strength", "at_most": 68}]
    )
    assert capped.recommend()["x"].item() == 11


def test_cheapest_design_that_meets_an_outcome_constraint():
    campaign = Campaign(
        make_beams(2).drop(columns="mass"),
        minimize="price",
        computed={"price": "3 * x"},
        constraints=[{"column": "strength", "at_least": 64.5}],
    )
    best = campaign.recommend()
    assert best[["x", "price", "price_sd"]].to_numpy().tolist() == [[11, 33, 0]]
    assert campaign.ask()["x"].item() in (10, 12)  # The untried neighbors of the boundary.
    assert list(campaign.weights) == ["strength"]
    assert "price = 3 * x." in render_report(campaign)


def test_computed_columns_are_exact_and_survive_tell():
    prices = {"PPh3": 1, "XPhos": 30}
    ranges = {"ligand": {"values": list(prices)}, "Pd (mol%)": [0.5, 4], "T": {"values": [40, 80]}}
    computed = {
        "total": "unit * Pd + heating",
        "unit": {"column": "ligand", "values": prices},
        "heating": {"column": "T", "values": {"40": 0, "80": 2}},
    }
    frame = pd.DataFrame(columns=[*ranges, "y"])
    campaign = Campaign(frame, "y", "total", ranges=ranges, computed=computed)
    batch = campaign.ask(6)
    campaign.tell(batch.assign(y=batch["total"] ** 0.5))
    assert list(campaign.table) == list(frame)
    batch = campaign.ask(3)
    expected = batch["ligand"].map(prices) * batch["Pd (mol%)"] + (batch["T"] - 40) / 20
    assert batch["total_mean"].tolist() == pytest.approx(expected.tolist(), rel=1e-9)
    assert not batch["total_sd"].any()


def test_table_may_show_a_computed_column_but_not_contradict_it():
    frame = make_beams(2).assign(mass=lambda f: f["x"] / 3).round(3)
    assert Campaign(frame, **TARGETS, computed={"mass": "x / 3"}).features == ["x"]
    with pytest.raises(InputError, match="'mass'.*differs from computed.mass"):
        Campaign(frame, **TARGETS, computed={"mass": "x / 2"})


@pytest.mark.parametrize("cost", ["hours", "price"])
def test_ranges_prefer_the_cheap_fidelity(cost):
    ranges = {"x": [0, 1], "method": {"values": ["screen", "full"]}}
    hours = {"screen": 1, "full": 20}
    frame = pd.DataFrame({"x": [0.1, 0.5, 0.9, 0.1, 0.9], "method": ["screen"] * 3 + ["full"] * 2})
    frame = frame.assign(hours=frame["method"].map(hours), y=[3.0, 5.5, 4.1, 2.0, 3.1])
    options = {"ranges": ranges, "target_fidelity": {"method": "full"}, "final_choice": "any"}
    computed = {"price": {"column": "method", "values": hours}}
    campaign = Campaign(frame, "y", cost=cost, computed=computed, **options)
    assert campaign.ask(2)["method"].tolist() == ["screen"] * 2
    data = campaign.study.data
    designs = np.flatnonzero(data.is_candidate)
    expected = data.features["method"].astype(object).map(hours).to_numpy()[designs]
    assert data.get_costs(designs) == pytest.approx(expected, rel=0.02)


def test_verdict_changes_where_the_cost_equals_the_gain():
    frame = make_lab_table()
    scores = Campaign(frame, "K").ask(16)["score"]
    break_even = 100 * (scores.cumsum() / np.arange(1, 17)).max()
    assert Campaign(frame, "K", cost=0.99 * break_even, unit_value=100).should_continue()
    assert not Campaign(frame, "K", cost=1.01 * break_even, unit_value=100).should_continue()


def test_batch_can_pay_where_one_experiment_does_not():
    best = find_best_batch_size(np.array([0.1, 0.5, 4, 2, 0.2]), np.ones(5))
    assert best == (4, 6.6, 4) and best.is_profitable


def test_no_verdict_without_costs():
    with pytest.raises(InputError, match="needs the settings cost and unit_value"):
        Campaign(make_lab_table(), "K", cost=1).should_continue()
    assert Campaign(make_lab_table(measured_count=1), "K", cost=9, unit_value=1).should_continue()
    assert not Campaign(make_lab_table(9, 9), "K", cost=1e-9, unit_value=1).should_continue()


@pytest.mark.parametrize(("cost", "verdict"), [(0.001, "Yes"), (1e6, "No")])
def test_status_shows_both_amounts(tmp_path, cost, verdict):
    (tmp_path / "lab.toml").write_text(f"cost = {cost}\nunit_value = 100\n")
    options = "--config", tmp_path / "lab.toml", "--format", "json"
    fields = json.loads(run_on_table(tmp_path, make_lab_table(), "status", *options).stdout)
    batch = fields["next_batch"]
    assert batch["cost"] == pytest.approx(cost * batch["size"])
    assert (
        batch["should_continue"] == (batch["expected_gain"] > batch["cost"]) == (verdict == "Yes")
    )
    amounts = re.match(
        rf"{verdict}\. .*gain (\S+), at a cost of (\S+)\.", fields["answer"]["Go on?"]
    )
    shown = [float(amount.replace(",", "")) for amount in amounts.groups()]
    assert shown == pytest.approx([batch["expected_gain"], batch["cost"]], rel=0.005)


def test_report_opens_with_the_next_run_and_the_trade_off():
    page = render_report(create_beam_campaign(3))
    assert re.findall("<dt>(.*?)</dt>", page)[:2] == ["Run next", "Make"]
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings[:3] == ["Trade-offs between the targets", "Run next", "Recommended"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective_weights": {"strength": 1}}, "needs a value for 'mass'"),
        ({"objective_weights": {"strength": 1, "mass": -1}}, "objective_weights.mass.*positive"),
        ({"objective_weights": {"strength": 1, "mass": 1, "x": 1}}, "names 'x'"),
        ({"reference_point": {"mass": 1}}, "needs a value for 'strength'"),
        ({"reference_point": {"strength": 1}, "minimize": []}, "several targets"),
        ({"unit_value": 5}, "unit_value needs a cost"),
        ({"cost": -2.0}, "cost must be positive"),
        ({"computed": {"c": "x - 2"}, "cost": "c"}, "'c' must be positive, but is not at x = 2"),
        ({"computed": {"c": "1 / (x - 3)"}}, "computed.c is not a finite number at x = 3"),
        ({"computed": {"c": "strength / x"}}, "uses 'strength', which is not known"),
        ({"computed": {"c": "d", "d": "c"}}, "circular"),
        ({"computed": {"c": "xx"}}, "'xx'.*Did you mean 'x'"),
        ({"computed": {"c": "__import__('x')"}}, "formula"),
        ({"computed": {"c": {"column": "x", "values": {1: 5}}}}, "no value for 'x' = 2"),
        ({"computed": {"x": "1"}}, "'x' is in both `computed` and `features`"),
    ],
)
def test_invalid_settings_name_the_column(options, message):
    with pytest.raises(InputError, match=message):
        create_beam_campaign(2, **options)
