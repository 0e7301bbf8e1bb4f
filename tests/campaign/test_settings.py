import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from tests.campaign.tables import compute_true_K, make_lab_table

TOML = """
maximize = "K"
id = "name"
cost = "price"

[[constraints]]
column = "T"
at_most = 450

[[constraints]]
column = "density"
at_most = 5.5

[[knowledge]]
formula = "a - b * (`x` - 0.6)^2"
coefficients = { a = [5, 15], b = [10, 50] }
target = "K"
"""


def create_configured_campaign(tmp_path, text=TOML):
    frame = make_lab_table(measured_count=12)
    (tmp_path / "lab.toml").write_text(text, encoding="utf-8")
    frame = frame.assign(price=1.0, density=(10 * frame["x"]).where(frame["K"].notna()))
    return Campaign(frame, config=tmp_path / "lab.toml")


def test_constraints_bind_experiments_and_the_recommendation(tmp_path):
    campaign = create_configured_campaign(tmp_path)
    assert campaign.features == ["x", "T"] and "knowledge" in campaign.weights.index
    assert (campaign.ask(4)["T"] <= 450).all()
    assert 0.4 < campaign.recommend()["x"].item() <= 0.55


@pytest.mark.parametrize(
    "old,new,message",
    [
        ("maximize", "maximise", "Did you mean 'maximize'"),
        ("at_most = 450", "atmost = 450", "Did you mean 'at_most'"),
        ('"density"', '"densty"', "Did you mean 'density'"),
        ("at_most = 450", "at_most = 1", "No row meets"),
        ("= 450", '= "hot"', "at_most is invalid: expected a number"),
        ("`x`", "__import__('os').getcwd()", "A formula may use"),
        ("[5, 15]", "5", "needs a range"),
        ("cost =", "cost", "not TOML"),
        ("= 450", "= 1" + "0" * 400, "past the limit"),
        ("= 450", "= 1" + "0" * 5000, "past the limit"),
        ("0.6", "1" + "0" * 400, "too large"),
        ("0.6", "-" * 400 + "1", "nested too deeply"),
        ("= 450", "= " + "[" * 2000 + "]" * 2000, "nested too deeply"),
        ("cost =", "noise" + ".a" * 500 + " =", "nested too deeply"),
        ("cost =", "seed = 99999999999999999999\ncost =", "seed is invalid: .* less than or equal"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_config_is_named_in_the_error(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        create_configured_campaign(tmp_path, TOML.replace(old, new)).ask()


def test_scores_are_per_unit_cost():
    frame = make_lab_table()
    free = Campaign(frame, "K").ask(1)
    priced = frame.assign(price=np.where(frame.index == free.index[0], 1e6, 4.0))
    assert Campaign(priced, "K", cost="price").ask(1).index[0] != free.index[0]
    flat = Campaign(frame.assign(price=4.0), "K", cost="price").ask(1)
    assert flat["score"].item() == pytest.approx(free["score"].item() / 4)


def test_declared_noise_downweights_an_outlier():
    frame = make_lab_table(measured_count=20).assign(error=0.01)
    frame.loc[0, ["K", "error"]] = 500, 1e4
    campaign = Campaign(frame, "K", noise="error")
    assert "error" not in campaign.features and campaign.predict()["K_mean"][0] < 30
    campaign.tell(pd.DataFrame({"K": [3.0], "error": [2.0]}, index=[30]))
    assert campaign.table["error"][30] == 2


def test_many_replicates_are_averaged():
    designs = make_lab_table(20, 20).drop(columns="name")
    frame = pd.concat([designs] * 50, ignore_index=True)
    frame["K"] += np.random.default_rng(0).normal(0, 0.5, 1000)
    campaign = Campaign(frame, "K")
    assert len(campaign.model.models[0].train_targets) == 20
    assert campaign.predict()["K_sd"].max() == pytest.approx(0.5 / 50**0.5, rel=0.15)


def test_ranges_replace_a_list_of_candidates():
    ranges = {"x": [0, 1], "T": [300, 500], "gas": {"values": ["Ar", "N2"]}}
    campaign = Campaign(pd.DataFrame(columns=["x", "T", "gas", "K"]), "K", ranges=ranges)
    for n in (6, *[1] * 12):
        batch = campaign.ask(n)
        campaign.tell(batch.assign(K=compute_true_K(batch) + (batch["gas"] == "N2")))
    best = campaign.recommend()
    assert len(campaign.table) == 18
    assert best["gas"].item() == "N2"
    assert compute_true_K(best).item() > 9.8


def test_mixture_sums_to_its_total():
    frame = pd.DataFrame(
        {"a": [20, 70, 10.0], "b": [30, 10, 80.0], "c": [50, 20, 10.0], "K": [1, 2, 4]}
    )
    constraints = [{"sum": ["a", "b", "c"], "equals": 100}, {"column": "b", "at_most": 60}]
    campaign = Campaign(frame, "K", ranges=dict.fromkeys("abc", (0, 100)), constraints=constraints)
    for rows in (campaign.ask(2), campaign.recommend()):
        np.testing.assert_allclose(rows[list("abc")].sum(axis=1), 100)
        assert rows["b"].max() < 60.001


@pytest.mark.parametrize(
    "options,message",
    [
        ({"maximize": {"K": 100}}, "maximize is invalid: expected a list, got the key-value"),
        ({"features": {"x": 1, "T": 2}}, "features is invalid"),
        ({"ignore": {"name": False}}, "ignore is invalid"),
        ({"feature_sets": {"first": ["x"]}}, "feature_sets is invalid"),
        ({"feature_sets": [["x"], []]}, r"feature_sets\[1\] is invalid"),
        ({"ranges": {"x": {"values": {"PPh3": 3}}}}, r"ranges\.x\.values\.PPh3 is invalid"),
        ({"ranges": {"x": {"values": [[1, 2], [3, 4]]}}}, r"ranges\.x\.values\[0\] is invalid"),
        ({"ranges": {"x": {"values": [1, np.nan]}}}, r"ranges\.x\.values\[1\] is invalid"),
        ({"ranges": {"x": [0, 1, 0.1]}}, r"expected \[low, high\] or"),
        ({"ranges": {"x": [False, True]}}, "expected a number, got False"),
        ({"ranges": {"x": {"between": [0, 1], "log": "no"}}}, r"ranges\.x\.log is invalid"),
        ({"constraints": [{"nonzero": {"x": 2}, "at_most": 1}]}, r"\[0\]\.nonzero is invalid"),
        ({"constraints": [{"column": ["x", "T"], "at_most": 1}]}, "expected one column name"),
        ({"constraints": [{"column": "x", "one_of": {"a": 1}}]}, "one_of is invalid"),
        ({"constraints": [{"sum": ["x", "x"], "at_most": 1}]}, "names a column twice"),
        ({"constraints": [{"column": "T", "equals": 334.1, "at_most": 300}]}, "No row meets"),
        ({"constraints": {"column": "x", "at_most": 1}}, "constraints is invalid"),
        ({"knowledge": [{"increasing": "x", "factor": 2}]}, "increasing does not take factor"),
        ({"knowledge": [{"increasing": ["x", "T"]}]}, "expected one column name"),
        ({"knowledge": [{"formula": 3}]}, "expected a formula as text"),
        ({"noise": True}, "noise is invalid"),
        ({"noise": [0.1, 0.2]}, "noise is invalid"),
        ({"id": ["name", "x"]}, "id is invalid"),
        ({"seed": True}, "seed is invalid"),
        ({"replicate": "false"}, "replicate is invalid"),
        ({"read_as": {"K": "category"}}, "both `maximize` and `read_as`"),
        ({"target_bounds": [0, 100]}, "target_bounds is invalid"),
        ({"earlier": {"old.csv": 0.5}}, "earlier is invalid"),
        ({"sheet": 2}, "sheet is invalid"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_malformed_setting_is_rejected_by_name(options, message):
    with pytest.raises(InputError, match=message):
        Campaign(make_lab_table(), **{"maximize": "K"} | options)


def test_two_names_for_one_column_are_rejected():
    table = make_lab_table().rename(columns={"K": "K (GPa)"})
    with pytest.raises(InputError, match=r"`match` names column 'K \(GPa\)' twice"):
        Campaign(table, match={"K": 5, "K (GPa)": 7})


def test_numpy_and_pandas_values_are_valid_settings():
    table = make_lab_table()
    ranges = {"x": np.array([0, 1]), "T": {"values": table["T"].to_numpy()}}
    campaign = Campaign(table, table.columns[-1:], ranges=ranges, seed=np.int64(3))
    assert campaign.study.settings.ranges["x"] == {"between": [0, 1]}
    assert campaign.study.settings.ranges["T"] == {"values": table["T"].tolist()}


def test_knowledge_works_with_a_declared_noise():
    table = make_lab_table(measured_count=12)
    campaign = Campaign(table, "K", knowledge=[{"irrelevant": "T"}], noise=0.05)
    np.testing.assert_allclose(campaign.predict()["K_mean"][:12], table["K"][:12], atol=0.15)


def test_error_says_that_all_candidates_are_pending():
    table = make_lab_table().astype({"K": object}).fillna("PENDING")
    with pytest.raises(InputError, match="Designs marked pending: 52"):
        Campaign(table, "K").ask()
