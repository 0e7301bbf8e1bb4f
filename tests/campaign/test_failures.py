"""Runs that fail."""

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.report.status import compute_status

UNIT_SQUARE = {"x": [0, 1], "z": [0, 1]}


def evaluate_paraboloid(rows):
    return -((rows["x"] - 0.5) ** 2 + (rows["z"] - 0.6) ** 2)


def simulate_results(rows, is_success, objective=evaluate_paraboloid):
    """Return `objective` of `rows`, with "failed" where `is_success` is False."""
    return objective(rows).astype(object).where(is_success, "failed")


def sample_designs(seed, n):
    return pd.DataFrame(np.random.default_rng(seed).random((n, 2)), columns=["x", "z"])


def test_failure_region_is_avoided_and_optimum_is_reached():
    def run_experiments(rows):
        return rows[["x", "z"]].assign(y=simulate_results(rows, rows["x"] + rows["z"] <= 1.3))

    has_failed = []
    for seed in range(3):
        campaign = Campaign(
            run_experiments(sample_designs(seed, 6)), "y", ranges=UNIT_SQUARE, seed=seed
        )
        for _ in range(15):
            campaign.tell(run_experiments(campaign.ask()))
        has_failed += (campaign.table["y"][6:] == "failed").tolist()
        assert evaluate_paraboloid(campaign.recommend()).item() > -0.002
    assert np.mean(has_failed) <= 0.24


@pytest.mark.parametrize("options", [{}, {"final_choice": "any"}, {"minimize": "cost"}])
def test_infeasible_optimum_is_not_recommended(options):
    table = sample_designs(0, 300)
    is_success = table["x"] + table["z"] <= 1.3
    table["y"] = simulate_results(table, is_success, lambda rows: rows["x"] + rows["z"])[:40]
    table["cost"] = table["x"].where(is_success)[:40]
    campaign = Campaign(table, "y", **options)
    best = campaign.recommend()
    batch = campaign.ask(4)
    assert 1.15 < (best["x"] + best["z"]).max() <= 1.3 and best["chance_to_work"].min() > 0.6
    assert (batch["x"] + batch["z"]).max() < 1.4
    assert batch["score"].max() < campaign.remaining_mocu()
    assert compute_status(campaign).designs["failed"] == (~is_success[:40]).sum()
    campaign.tell(batch.assign(y="failed"))
    assert "chance_to_work" not in campaign.table


def test_random_failures_do_not_exclude_the_optimum():
    for seed in range(3):
        generator = np.random.default_rng(seed)
        table = sample_designs(seed, 12)
        table.loc[0] = 0.5, 0.6  # a random failure at the optimum
        table["y"] = simulate_results(table, table.index % 4 > 0)
        campaign = Campaign(table, "y", ranges=UNIT_SQUARE, seed=seed)
        for _ in range(8):
            pick = campaign.ask()
            campaign.tell(pick.assign(y=simulate_results(pick, generator.random(1) > 0.25)))
        assert evaluate_paraboloid(campaign.recommend()).item() > -0.004


def test_failing_category_is_dropped_before_there_is_a_model():
    table = pd.DataFrame({"base": list("AAAAABC"), "T": [1, 3, 5, 7, 9, 2, 8]})
    table["y"] = ["failed"] * 5 + [1.0, 2.0]
    ranges = {"base": {"values": list("ABC")}, "T": [0, 10]}
    assert "A" not in Campaign(table, "y", ranges=ranges).ask(6)["base"].tolist()


def test_untried_design_is_not_mistaken_for_a_measured_one():
    # The last two rows collide under a key that is linear in log(2), ..., log(8).
    rows = [[0] * 7, [2] * 7, [0, 0, 2, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 1]]
    table = pd.DataFrame(rows, columns=list("abcdefg")).assign(y=[1.0, "failed", 2.0, None])
    state = Campaign(table, "y", features=list("abcdefg")).study
    is_certain = state.feasibility_model.compute_log_probability(state.data.encoded_X) == 0
    assert is_certain.tolist() == state.data.is_measured.tolist()


REACTION_RANGES = {"T": {"between": [40, 120], "step": 5}, "t": {"between": [1, 24], "step": 1}}


def create_earlier_runs():
    """The yield rises with `T`, and every run with `T` of 95 or more fails."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"T": generator.choice(np.arange(40, 121, 5), 60)})
    table["t"] = generator.integers(1, 25, 60)
    return table.assign(y=simulate_results(table, table["T"] < 95, compute_yield))


def compute_yield(rows):
    return 0.7 * rows["T"] + 0.5 * rows["t"]


@pytest.mark.parametrize("earlier_names", [{}, {"t": "pressure"}], ids=["all shared", "T shared"])
def test_earlier_failures_count_in_the_first_batch_and_later(earlier_names):
    earlier = create_earlier_runs().rename(columns=earlier_names)
    table = pd.DataFrame(columns=["T", "t", "y"])
    campaign = Campaign(table, "y", ranges=REACTION_RANGES, earlier=[earlier])
    for count in (6, 3):
        batch = campaign.ask(count)
        assert 80 <= batch["T"].max() < 95
        campaign.tell(batch.assign(y=compute_yield(batch)))
    assert campaign.recommend()["T"].item() == 90


def test_present_successes_override_earlier_failures():
    table = pd.DataFrame({"T": [50, 70, 85, 100, 110, 115], "t": [20, 4, 12, 5, 18, 10]})
    table["y"] = compute_yield(table)
    pick = Campaign(table, "y", ranges=REACTION_RANGES, earlier=[create_earlier_runs()]).ask()
    assert pick["T"].item() >= 110 and pick["chance_to_work"].item() > 0.7


def test_category_that_failed_in_a_source_task_is_avoided():
    table = pd.DataFrame([(b, t) for b in "ABC" for t in range(10)], columns=["base", "T"])
    earlier = table.assign(
        y=simulate_results(table, table["base"] != "B", lambda rows: 1.0 * rows["T"])
    )
    batch = Campaign(table.assign(y=np.nan), "y", earlier=[earlier]).ask(8)
    assert set(batch["base"]) == {"A", "C"}


def test_picks_for_an_optimum_in_a_failing_band_fail_less_often_than_random_ones():
    has_failed = []
    random_rates = []
    for seed in range(3):
        table = sample_designs(seed, 300)
        is_success = (table["x"] - 0.6).abs() >= 0.1
        results = simulate_results(
            table, is_success, lambda rows: evaluate_paraboloid(rows - [0.1, -0.1])
        )
        campaign = Campaign(table.assign(y=results[:8]), "y", seed=seed)
        for _ in range(12):
            pick = campaign.ask()
            campaign.tell(pick.assign(y=results[pick.index]))
            has_failed.append(not is_success[pick.index].item())
        random_rates.append(1 - is_success.mean())
    assert np.mean(has_failed) < np.mean(random_rates)
