import numpy as np
import pandas as pd
import pytest
import torch
from botorch.utils.multi_objective.pareto import is_non_dominated

from botorch_mocu import MOCU, Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.gp.prediction import compute_posterior
from tests.campaign.tables import compute_true_K, make_lab_table
from tests.reference import compute_mixture_gain, tensor


def ask_labels(frame, n=3, **options):
    return Campaign(frame, **(options or {"maximize": "K"})).ask(n).index.tolist()


@pytest.mark.parametrize("final_choice", ["measured", "any"])
def test_first_pick_has_the_highest_gain_by_quadrature(final_choice):
    frame = make_lab_table(25, 5)
    campaign = Campaign(frame, maximize="K", final_choice=final_choice)
    X = tensor(frame[["x", "T"]].to_numpy())
    X = (X - X.amin(0)) / (X.amax(0) - X.amin(0))
    model = campaign.model
    members = model.models, model.weights.tolist()
    gains = compute_mixture_gain(*members, X, X[5:])
    if final_choice == "measured":
        action_rows = [*range(5), campaign.recommend().index[0]]
        gains = torch.cat(
            [compute_mixture_gain(*members, X[[*action_rows, i]], X[[i]]) for i in range(5, 25)]
        )
    first = campaign.ask(1)
    assert first.index[0] == 5 + gains.argmax()
    assert first["score"].item() == pytest.approx(gains.max().item(), rel=1e-3)
    assert gains.max() < campaign.remaining_mocu()
    posterior = model.posterior(X)
    expected = torch.cat([posterior.mean, posterior.variance.sqrt()], -1).detach()
    np.testing.assert_allclose(campaign.predict(), expected, rtol=1e-6)


def test_campaign_finds_the_best_row():
    frame = make_lab_table().set_index("name")
    campaign = Campaign(frame, maximize="K")
    initial_mocu = campaign.remaining_mocu()
    for _ in range(4):
        batch = campaign.ask(2)
        assert batch["K"].isna().all()
        campaign.tell(batch.assign(K=compute_true_K(batch)))
    assert compute_true_K(campaign.recommend()).item() > compute_true_K(frame).max() - 0.02
    assert campaign.remaining_mocu() < initial_mocu / 3 and frame["K"].count() == 8
    pd.testing.assert_frame_equal(campaign.predict(), Campaign(campaign.table, "K").predict())


@pytest.mark.parametrize("scale_factor", [1e-20, 1e23])
def test_picks_are_invariant_to_units_sign_and_non_feature_columns(scale_factor):
    frame = make_lab_table()
    transformed = frame.assign(
        x=frame["x"] * scale_factor,
        K=-frame["K"] * scale_factor,
        pressure=1.0,
        run=np.arange(60) + 1,
        notes=["cracked", "", "fine"] * 20,
        hardness=2 * frame["K"],
    )
    campaign = Campaign(transformed, minimize="K")
    assert campaign.features == ["x", "T"]
    assert set(campaign.ignored) == {"name", "pressure", "run", "notes", "hardness"}
    assert campaign.ask(3).index.tolist() == ask_labels(frame)


def test_numeric_column_is_a_feature_despite_an_identifier_name():
    frame = make_lab_table().rename(columns={"x": "ref. index", "T": "Id"})
    assert Campaign(frame, "K").features == ["ref. index", "Id"]


def test_repeated_candidates_give_distinct_new_designs():
    frame = make_lab_table(20)
    frame = pd.concat([frame, *[frame.assign(K=np.nan)] * 3], ignore_index=True).drop(
        columns="name"
    )
    batch = Campaign(frame, "K").ask(5)
    assert len(batch) == 5 and batch["x"].is_unique and not batch["x"].isin(frame["x"][:8]).any()


def test_noisy_best_result_is_replicated_only_on_request():
    frame = pd.DataFrame({"x": [0, 1, 2, 3, 4, 4, 0.5], "K": [0, 0, 0, 5, 5.1, np.nan, np.nan]})
    assert ask_labels(frame, 1, maximize="K", noise=0.7) == [6]
    assert ask_labels(frame, 1, maximize="K", noise=0.7, replicate=True) == [5]


def test_failed_and_pending_rows_are_not_suggested_again():
    frame = make_lab_table()
    first, second, _ = ask_labels(frame)
    campaign = Campaign(frame, "K")
    campaign.tell(pd.Series({first: "pending"}))
    assert campaign.ask(1).index[0] == second
    campaign.tell(pd.Series({first: "Failed"}))
    assert first not in ask_labels(campaign.table, 5)
    assert len(campaign.model.models[0].train_targets) == 8


def test_categories_and_feature_sets():
    frame = make_lab_table(measured_count=20)
    frame["solvent"] = ["water", "Na", "None"] * 20
    frame["K"] += 50 * (frame["solvent"] == "Na")
    campaign = Campaign(frame, "K", feature_sets=[["x", "T"], ["x", "T", "solvent"]])
    assert campaign.weights.loc["x, T, solvent", "K"] > 0.99
    assert campaign.recommend()["solvent"].item() == "Na"


@pytest.mark.parametrize("measured_count", [0, 1, 2])
def test_initial_design_is_space_filling(measured_count):
    frame = pd.DataFrame({"x": np.arange(101.0), "K": np.nan})
    frame.loc[frame.index < measured_count, "K"] = frame["x"]
    assert np.diff(sorted(ask_labels(frame, 4))).min() >= 12
    with pytest.raises(InputError, match="need 3 measured"):
        Campaign(frame, "K").recommend()


@pytest.mark.parametrize("has_costs", [False, True])
@pytest.mark.parametrize("final_choice", ["measured", "any"])
def test_screening_keeps_the_best_gain_per_cost(final_choice, has_costs):
    frame = make_lab_table(1500).assign(
        price=lambda rows: np.where(has_costs & (rows["x"] > 0.1), 99, 1)
    )
    campaign = Campaign(frame, "K", cost="price", final_choice=final_choice)
    X = tensor(frame[["x", "T"]].to_numpy())
    X = (X - X.amin(0)) / (X.amax(0) - X.amin(0))
    actions = X[[*range(8), campaign.recommend().index[0]]] if final_choice == "measured" else X
    gains = MOCU(campaign.model, actions, include_candidates=True)(X[:, None]).detach().numpy()
    scores = gains / frame["price"]
    first = campaign.ask(1)
    assert first["score"].item() == pytest.approx(scores[first.index[0]], rel=1e-3)
    assert first["score"].item() > 0.99 * scores[8:].max()


def test_cheaper_row_of_a_duplicated_design_is_suggested():
    frame = make_lab_table().drop(columns="name")
    frame = pd.concat([frame.assign(price=100), frame[8:].assign(price=1)], ignore_index=True)
    for rows in (frame, frame[::-1]):
        assert Campaign(rows, "K", cost="price").ask(3)["price"].tolist() == [1, 1, 1]


def test_scores_are_invariant_to_target_order():
    frame = make_lab_table(40, 10).assign(
        G=lambda rows: (rows["T"] / 10 + rows["x"]).where(rows.index < 10)
    )
    first, second = (Campaign(frame, targets) for targets in (["K", "G"], ["G", "K"]))
    pd.testing.assert_series_equal(first.ask(3)["score"], second.ask(3)["score"])
    assert first.remaining_mocu() == pytest.approx(second.remaining_mocu())


@pytest.mark.parametrize("measured_count", [10, 300, 301])
def test_row_with_huge_noise_barely_changes_the_score(measured_count):
    frame = make_lab_table(measured_count + 30, measured_count).assign(sd=0.3)
    frame["K"] += np.random.default_rng(0).normal(0, 0.3, len(frame))
    noisy_row = pd.DataFrame({"name": ["extra"], "x": 0.5, "T": 444.4, "K": 9.0, "sd": 1000.0})
    tables = frame, pd.concat([frame, noisy_row], ignore_index=True)
    for table in tables:
        campaign = Campaign(table, "K", noise="sd")
        x = tensor([[0.3, 0.3]])
        (member, *_) = campaign.model.models
        noise = compute_posterior(member, x, True).variance - compute_posterior(member, x).variance
        assert noise.item() == pytest.approx(0.09)
    before, after = (Campaign(table, "K", noise="sd").ask()["score"].item() for table in tables)
    assert after == pytest.approx(before, rel=0.25)


def test_tell_adds_new_designs_and_loses_nothing():
    frame = make_lab_table()
    campaign = Campaign(frame, "K")
    for message, results in [
        ("Row 0, column 'K'.*overwrite", pd.DataFrame({"K": [1.0, 2.0]}, index=[20, 0])),
        ("Row 21, column 'K': 'high'", pd.DataFrame({"K": [1.0, "high"]}, index=[20, 21])),
        ("Row 99 is not in the table", pd.DataFrame({"K": [1.0]}, index=[99])),
        ("not what the table has", frame.loc[[30], ["x"]].assign(K=1.0).set_axis([20])),
        ("no column 'k'. Did you mean 'K'", pd.DataFrame({"k": [1.0]}, index=[20])),
        ("appears twice", pd.DataFrame({"K": [1.0, 2.0]}, index=[20, 20])),
    ]:
        with pytest.raises(InputError, match=message):
            campaign.tell(results)
        pd.testing.assert_frame_equal(campaign.table, frame)
    campaign.tell(pd.DataFrame({"x": [0.6], "T": [400.0], "K": [30.0]}, index=["extra"]))
    assert campaign.table["K"].count() == 9 and campaign.recommend().index[0] == "extra"


def test_invalid_input_is_named_in_the_error():
    frame = make_lab_table()
    for message, table, options in [
        ("Did you mean 'K'", frame, {"maximize": "k"}),
        ("no column 'y'", frame, {"maximize": "K", "feature_sets": [["x", "y"]]}),
        ("'K' is a target", frame, {"maximize": "K", "features": ["x", "K"]}),
        ("target column", frame, {}),
        ("final_choice", frame, {"maximize": "K", "final_choice": "all"}),
        ("replicate is invalid", frame, {"maximize": "K", "replicate": "no"}),
        ("Row 12, column 'x'", frame.assign(x=frame["x"].drop(12)), {"maximize": "K"}),
        (
            "Row 3, column 'K'",
            frame.assign(K=frame["K"].replace(frame["K"][3], np.inf)),
            {"maximize": "K"},
        ),
        (
            "Row 1, column 's'.*written as",
            frame.assign(s=["water", "Water."] * 30),
            {"maximize": "K"},
        ),
        ("No column varies", frame[["name", "K"]], {"maximize": "K"}),
    ]:
        with pytest.raises(InputError, match=message):
            Campaign(table, **options)
    with pytest.raises(InputError, match="52 different designs are left"):
        ask_labels(frame, 53)


def test_multiple_targets_measured_jointly_or_separately():
    frame = make_lab_table(40, 12)
    frame["cost"] = (frame["T"] / 10).where(frame.index < 10)
    campaign = Campaign(frame, maximize="K", minimize="cost")
    assert campaign.features == ["x", "T"] and campaign.weights.shape == (3, 2)
    assert len(campaign.ask(30).index.intersection([10, 11])) == 2  # their cost is unmeasured
    initial_mocu = campaign.remaining_mocu()
    for _ in range(4):
        batch = campaign.ask(3)
        campaign.tell(
            batch.assign(K=batch["K"].fillna(compute_true_K(batch)), cost=batch["T"] / 10)
        )
    values = tensor(np.stack([compute_true_K(frame), -frame["T"]], -1))
    front = set(frame.index[is_non_dominated(values).numpy()])
    assert len(front ^ set(campaign.recommend().index)) <= 2
    assert campaign.remaining_mocu() < initial_mocu and campaign.ref_point["cost"] > 38
