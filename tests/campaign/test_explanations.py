import numpy as np
import pandas as pd
import pytest
from scipy import stats

from botorch_mocu import Campaign
from tests.campaign.tables import make_lab_table

assert_close = np.testing.assert_allclose


def evaluate_ishigami(unit_X):
    a, b, c = (np.pi * (2 * unit_X[:, :3] - 1)).T
    return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2


def evaluate_bilinear(unit_X):
    return 2 * unit_X[:, 0] + unit_X[:, 1] + 4 * (unit_X[:, 0] - 0.5) * (unit_X[:, 2] - 0.5)


@pytest.mark.parametrize("as_ranges", [False, True])
@pytest.mark.parametrize(
    "function,sobol_indices",
    [(evaluate_ishigami, [0.314, 0.442, 0, 0]), (evaluate_bilinear, [12 / 19, 3 / 19, 0, 0])],
)
def test_effects_match_analytic_sobol_indices(function, sobol_indices, as_ranges):
    unit_X = stats.qmc.LatinHypercube(4, rng=0).random(2000)
    unit_X[:100] = stats.qmc.LatinHypercube(4, rng=1).random(100)
    table = pd.DataFrame(unit_X, columns=[*"abc", "noise"]).assign(
        y=pd.Series(function(unit_X[:100]))
    )
    ranges = dict.fromkeys(table.columns[:4], [0, 1]) if as_ranges else {}
    campaign = Campaign(table.dropna() if as_ranges else table, "y", ranges=ranges)
    assert_close(campaign.effects()["share"][table.columns[:4]], sobol_indices, atol=0.05)
    strongest = campaign.interactions().iloc[0]
    assert {strongest["first"], strongest["second"]} == {"a", "c"}
    if function is evaluate_bilinear:  # 100 points detect Ishigami's interaction, but not its size
        assert_close(strongest["share"], 4 / 19, atol=0.03)


def test_profiles_are_means_over_the_allowed_designs():
    grid = pd.MultiIndex.from_product([[*"pqr"], range(9), range(5)], names=["kind", "t", "s"])
    table = grid.to_frame(index=False)
    true_values = table["kind"].map({"p": 0, "q": 4, "r": 1}) + table["t"] * (1 + table["s"] / 4)
    constraints = [{"column": "s", "at_most": 2}]
    campaign = Campaign(
        table.assign(y=true_values.sample(50, random_state=0)), "y", constraints=constraints
    )
    for name in ("kind", "t"):
        profile = campaign.profile(name)
        expected = true_values[table["s"] <= 2].groupby(table[name]).mean()
        assert profile.index.tolist() == expected.index.tolist()
        assert_close(profile["y_mean"], expected, atol=0.15)
        assert (profile["y_5%"] < expected).mean() > 0.6 < (expected < profile["y_95%"]).mean()


def test_mixture_effects_and_profiles_stay_on_the_simplex():
    fractions = pd.DataFrame(np.random.default_rng(0).dirichlet([1, 1, 1], 1500), columns=[*"abc"])
    campaign = Campaign(fractions.assign(y=fractions["a"][:30]), "y")
    # Given b, the rest is split evenly, so the mean of a is (1 - b) / 2.
    assert_close(campaign.effects()["share"][[*"abc"]], [1, 0.25, 0.25], atol=0.06)
    profile = campaign.profile("b")["y_mean"][1:-1]
    assert_close(profile, (1 - profile.index) / 2, atol=0.06)


def test_probabilities_match_posterior_samples():
    frame = make_lab_table(measured_count=6)
    campaign = Campaign(frame, "K")
    X = campaign.study.data.X[campaign.study.data.design_of_row]
    samples = campaign.model.posterior(X).sample((4000,))[..., 0].numpy()
    batch = campaign.ask(3)
    top_rows = pd.concat([campaign.recommend(), campaign.rivals()])
    is_improvement = samples[:, batch.index] > samples[:, [frame["K"].idxmax()]]
    assert_close(batch["chance_to_beat_best"], is_improvement.mean(0), atol=0.04)
    win_fractions = np.bincount(samples.argmax(1), minlength=len(frame)) / len(samples)
    assert_close(top_rows["chance_best"], win_fractions[top_rows.index], atol=0.04)
    for reason, chance in zip(batch["reason"], batch["chance_to_beat_best"], strict=True):
        assert reason.startswith(("Confirms", "Refines", "Explores")) and f"{chance:.0%}" in reason
