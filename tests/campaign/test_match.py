"""Targets to match, against sampling from the campaign's model."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.sampling import SobolQMCNormalSampler
from torch.distributions import Normal

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.models import leave_one_out
from botorch_mocu.report.page import render_report
from botorch_mocu.report.status import compute_status

GRID = pd.DataFrame(np.random.default_rng(0).random((150, 2)).round(3), columns=["a", "b"])


def add_results(rows):
    a = rows["a"]
    b = rows["b"]
    return rows.assign(Af=80 * a + 15 * np.sin(5 * b), pH=3 + 8 * b, K=b - a**2)


TRUE_TABLE = add_results(GRID)


def create_campaign(names, row_count=150, measured_count=6, **options):
    return Campaign(GRID[:row_count].join(TRUE_TABLE[names][:measured_count]), **options)


def run_rounds(campaign, round_count, n=2):
    for _ in range(round_count):
        campaign.tell(TRUE_TABLE.loc[campaign.ask(n).index, campaign.targets])
    return TRUE_TABLE.loc[campaign.recommend().index]


def compute_expected_utility(model, X, goal):
    """Return the `... x n` expected utility of `... x n x d` designs, by quadrature."""
    member_utilities = []
    z = Normal(0, 1).icdf((torch.arange(400).double() + 0.5) / 400)
    for member in model.models:
        posterior = member.posterior(X)
        mean = posterior.mean
        sd = posterior.variance.sqrt()
        if isinstance(goal, list):
            member_utilities.append(Normal(mean, sd).cdf(torch.tensor(goal)).diff()[..., 0])
        else:
            member_utilities.append(-(mean + sd * z - goal).abs().mean(-1))
    return (torch.stack(member_utilities, -1) * model.weights.unsqueeze(-2)).sum(-1)


@torch.no_grad()
@pytest.mark.parametrize("goal", [37, [34, 40]])
def test_mocu_and_scores_match_the_full_posterior(goal):
    campaign = create_campaign(["Af"], 20, match={"Af": goal}, final_choice="any")
    model = campaign.model
    X = torch.tensor(GRID[:20].to_numpy())
    X = (X - X.amin(0)) / (X.amax(0) - X.amin(0))
    prior_utility = compute_expected_utility(model, X, goal)
    samples = model.posterior(X).rsample(torch.Size([40_000]))
    y, mean, _ = leave_one_out(model)[0]
    deviations = torch.distributions.StudentT(2.0).sample((40_000, 14, 1))
    samples[:, 6:] += 0.1 * (y - mean).square().mean().sqrt() * deviations
    utility = -(samples - 37).abs() if goal == 37 else ((samples - 37).abs() <= 3).double()
    assert campaign.recommend().index[0] == prior_utility.argmax()
    assert campaign.remaining_mocu() == pytest.approx(
        float(utility.amax(1).mean() - prior_utility.max()), rel=0.08
    )
    sampler = SobolQMCNormalSampler(torch.Size([512]), seed=0)
    gains = {}
    for row in range(6, 20):
        posterior_utility = compute_expected_utility(
            model.fantasize(X[row, None], sampler), X, goal
        )
        gains[row] = float(posterior_utility.amax(-1).mean() - posterior_utility.mean(0).max())
    pick = campaign.ask()
    assert pick["score"].item() == pytest.approx(gains[pick.index[0]], rel=0.15)
    assert gains[pick.index[0]] > 0.85 * max(gains.values())


def test_target_value_is_approached():
    campaign = create_campaign(["Af"], match={"Af": 37})
    assert abs(run_rounds(campaign, 4)["Af"].item() - 37) < 1
    (best,) = compute_status(campaign).best_measured
    assert abs(best["Af"] - 37) == (campaign.table["Af"] - 37).abs().min()


@pytest.mark.parametrize("Af", [37, [33, 41]])
@pytest.mark.parametrize("pH", [7, [6.5, 7.5]])
def test_multiple_targets_are_matched(Af, pH):
    ranges = {"a": [0, 1], "b": [0, 1]}
    names = ["a", "b", "Af", "pH"]
    campaign = Campaign(TRUE_TABLE[names][:6], match={"Af": Af, "pH": pH}, ranges=ranges)
    for _ in range(3):
        campaign.tell(add_results(campaign.ask(2))[names])
    best = add_results(campaign.recommend())
    assert abs(best["Af"].item() - 37) < 4 and abs(best["pH"].item() - 7) < 0.5
    assert campaign.ref_point is None and len(compute_status(campaign).best_measured) == 1


def test_window_with_an_objective_acts_as_a_constraint():
    campaign = create_campaign(["K", "Af"], maximize="K", match={"Af": [30, 44]})
    constrained = create_campaign(
        ["K", "Af"], maximize="K", constraints=[{"column": "Af", "at_least": 30, "at_most": 44}]
    )
    pd.testing.assert_frame_equal(campaign.ask(2), constrained.ask(2))
    best = run_rounds(campaign, 4)
    feasible = TRUE_TABLE[TRUE_TABLE["Af"].between(30, 44)]
    assert best.index[0] in feasible["K"].nlargest(3).index


def test_target_value_is_traded_off_against_an_objective(tmp_path):
    campaign = create_campaign(["K", "Af"], maximize="K", match={"Af": 37})
    front = run_rounds(campaign, 5)
    assert (front["Af"] - 37).abs().min() < 2 and front["K"].max() > TRUE_TABLE["K"].max() - 0.05
    assert campaign.ref_point["Af"] > 30 and "Bring Af to 37" in render_report(campaign)
    campaign.save(tmp_path / "saved.json")
    pd.testing.assert_frame_equal(Campaign.load(tmp_path / "saved.json").ask(), campaign.ask())


def test_distant_window_is_reached_in_ranges():
    table = pd.DataFrame({"x": [0.0, 0.1, 0.2, 0.3]}).assign(y=lambda rows: 100 * rows["x"])
    campaign = Campaign(table, ranges={"x": [0, 1]}, match={"y": [84, 86]})
    for _ in range(5):
        campaign.tell(campaign.ask().assign(y=lambda rows: 100 * rows["x"]))
    assert 0.84 <= campaign.recommend()["x"].item() <= 0.86


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": {"Af": "hot"}}, "match.Af is invalid: expected a number"),
        ({"match": {"Af": [8, 6]}}, "with low < high"),
        ({"match": {"Af": 37}, "maximize": "Af"}, "both `maximize` and `match`"),
        ({"match": {"af": 37}}, "Did you mean 'Af'"),
    ],
)
def test_invalid_match_is_named_in_the_error(options, message):
    with pytest.raises(InputError, match=message):
        create_campaign(["Af"], **options)


@pytest.mark.parametrize("goal", [0, [-1, 0]])
def test_results_over_decades_can_be_brought_to_zero(goal):
    table = pd.DataFrame({"x": np.linspace(0, 1, 21)})
    table["y"] = 10 ** (4 * table["x"][4::2])
    campaign = Campaign(table, match={"y": goal})
    assert campaign.recommend()["x"].item() < 0.6 and np.isfinite(campaign.ask()["score"].item())
