"""Results that span decades, are bounded or censored, or have typos."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.status import compute_status
from tests.campaign.tables import compute_true_K, make_lab_table


def make_noisy_table(measured_count=20, **options):
    frame = make_lab_table(80, measured_count, **options)
    return frame.assign(K=frame["K"] + np.random.default_rng(1).normal(0, 0.05, len(frame)))


@pytest.mark.parametrize("sign", [1, -1])
def test_log_warped_target_keeps_its_sign_and_reaches_its_smallest_magnitude(sign):
    frame = make_noisy_table()
    frame["K"] = sign * 10 ** (6 - frame["K"] / 2)
    true_values = sign * 10 ** (6 - compute_true_K(frame) / 2)
    campaign = Campaign(frame, **{"minimize" if sign > 0 else "maximize": "K"})
    ratios = campaign.predict()["K_mean"] / true_values
    assert campaign.scales["K"].name == "log"
    assert ratios.min() > 0 and ratios.median() == pytest.approx(1, abs=0.1)
    assert true_values[campaign.recommend().index[0]] / true_values.abs().min() * sign < 1.1
    assert campaign.ask()["score"].item() < campaign.remaining_mocu() < true_values.abs().min()


def test_results_near_zero_are_not_log_warped():
    frame = make_lab_table(60, 30)
    assert Campaign(frame.assign(K=frame["K"] - frame["K"].min()), "K").scales["K"].name == "linear"


@pytest.mark.parametrize(
    ("name", "options"), [("yield (%)", {}), ("yield", {"target_bounds": {"yield": [0, 100]}})]
)
def test_bounded_target_is_predicted_within_its_bounds(name, options):
    frame = pd.DataFrame({"T": np.arange(0, 130, 10)})
    frame[name] = pd.Series({4: 20, 5: 45, 6: 70, 7: 92})
    campaign = Campaign(frame, name, **options)
    means = campaign.predict()[f"{name}_mean"]
    (recommended,) = compute_status(campaign).recommended
    assert means.between(0, 100).all() and recommended[f"{name}_95%"] <= 100
    np.testing.assert_allclose(means[4:8], frame[name][4:8], atol=6)
    assert 0.1 < campaign.remaining_mocu() < 100 - recommended[f"{name}_5%"]


def test_percentages_that_pass_100_are_not_bounded():
    frame = pd.DataFrame({"x": range(6), "strain (%)": [80, 110, 140, 170, 200, None]})
    assert Campaign(frame, "strain").predict()["strain (%)_mean"].iloc[-1] > 200
    with pytest.raises(InputError, match="outside its target_bounds"):
        Campaign(frame, "strain", target_bounds={"strain": [0, 100]})


@pytest.mark.parametrize(
    ("typo_kind", "decades"),
    [*product(["times 100", "sentinel", "two sentinels"], [0, 3]), ("sign", 0)],
)
def test_typo_is_reported_and_does_not_distort_the_model(typo_kind, decades):
    frame = make_noisy_table(25)
    frame["K"] = 10 ** (frame["K"] * decades / 11) if decades else frame["K"] + 20
    rows = [3, 9] if typo_kind == "two sentinels" else [3]
    corrupted = frame.copy()
    typos = {"times 100": 100 * frame["K"][3], "sign": -frame["K"][3]}
    corrupted.loc[rows, "K"] = typos.get(typo_kind, -999)
    clean = Campaign(frame, "K")
    campaign = Campaign(corrupted, "K")
    assert clean.suspects.empty and campaign.suspects.index.tolist() == rows
    assert compute_status(campaign).overview["suspect_results"][0].startswith("Row 3, column 'K'")
    differences = campaign.predict()["K_mean"] - clean.predict()["K_mean"]
    assert differences.drop(rows).abs().mean() < 0.1 * frame["K"].std()
    assert (np.sign(differences[rows]) == np.sign(corrupted["K"] - frame["K"])[rows]).all()
    best = campaign.recommend()
    if corrupted["K"].idxmax() == 3:  # the measurement is followed until a replicate contradicts it
        assert best.index[0] == 3
        campaign.tell(campaign.ask().assign(K=frame["K"][3]))
        best = campaign.recommend()
    assert compute_true_K(best).item() > compute_true_K(frame).max() - 0.15


def test_replicate_confirms_outlier():
    frame = make_noisy_table(25).drop(columns="name")
    frame.loc[3, "K"] = 40.0
    frame.loc[80] = frame.loc[3].where(frame.columns != "K")
    campaign = Campaign(frame, "K")
    assert "measure it again" in compute_status(campaign).overview["suspect_results"][0]
    assert campaign.ask(2).index[0] == 80
    campaign.tell(pd.Series({80: 39.5}))
    assert campaign.suspects.empty and campaign.recommend().index[0] in (3, 80)


def test_censored_results_are_predicted_beyond_their_limits():
    x = np.linspace(0, 1, 15)
    y = 10 * x - 3
    cells = ["<1" if value < 1 else ">6" if value > 6 else f"{value:.2f}" for value in y]
    campaign = Campaign(pd.DataFrame({"x": x, "y": cells}), "y")
    means = campaign.predict()["y_mean"]
    assert means.iloc[0] < 0.5 and means.iloc[-1] > 6.1 and campaign.suspects.empty
    np.testing.assert_allclose(means[6:13], y[6:13], atol=0.35)


@pytest.mark.parametrize("template", ["{} ± {}", "{}+/-{}", "{} +- {}"])
def test_error_bars_in_cells_equal_a_noise_column(template):
    frame = make_noisy_table(12).assign(sd=np.linspace(0.1, 2, 80).round(2))
    cells = [
        template.format(*mean_and_sd)
        for mean_and_sd in zip(frame["K"][:12], frame["sd"], strict=False)
    ]
    text_table = frame.drop(columns="sd").assign(K=pd.Series(cells))
    expected = Campaign(frame, "K", noise="sd").predict()
    pd.testing.assert_frame_equal(Campaign(text_table, "K").predict(), expected)


def test_rows_with_and_without_error_bars_can_be_mixed():
    frame = make_noisy_table(20).astype({"K": object})
    frame.loc[5, "K"] = f"{frame['K'][5] + 30:.1f} ± 50"
    campaign = Campaign(frame, "K")
    assert campaign.predict()["K_mean"][5] == pytest.approx(compute_true_K(frame)[5], abs=0.5)
    assert campaign.suspects.empty


def test_botorch_model_predicts_in_warped_units():
    frame = make_noisy_table().assign(K=lambda rows: 10 ** (rows["K"] / 2))
    campaign = Campaign(frame, "K")
    X = torch.tensor(frame[["x", "T"]].to_numpy())
    mean = campaign.model.posterior((X - X.amin(0)) / (X.amax(0) - X.amin(0))).mean[:, 0].detach()
    np.testing.assert_allclose(campaign.scales["K"].back(mean), campaign.predict()["K_mean"], 1e-6)


def test_best_outlier_is_replicated_with_ranges():
    frame = make_noisy_table(25).dropna().drop(columns="name")
    frame.loc[3, "K"] = 40.0
    pick = Campaign(frame, "K", ranges={"x": [0, 1], "T": [300, 500]}).ask()
    assert pick[["x", "T"]].to_numpy().tolist() == frame.loc[[3], ["x", "T"]].to_numpy().tolist()
