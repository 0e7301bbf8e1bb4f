import numpy as np
import pandas as pd
import pytest
import torch

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.status import compute_status

LIGANDS = {f"ligand {letter}": 3 * np.sin(2.3 * i) for i, letter in enumerate("abcdefghijkl")}
GRID = pd.MultiIndex.from_product([LIGANDS, np.linspace(20, 120, 11)], names=["ligand", "T"])
GRID = GRID.to_frame(index=False)
TRUE_VALUES = GRID["ligand"].map(LIGANDS) - ((GRID["T"] - 90) / 30) ** 2
TARGET_TABLE = GRID.assign(y=TRUE_VALUES.sample(11, random_state=0))


def make_source_table():
    """Make a source task with rescaled results, one ligand replaced and an extra feature."""
    source = GRID.assign(stirred=np.arange(len(GRID)) % 3 == 0)
    source["y (mg)"] = 500 + 40 * (TRUE_VALUES + source["stirred"])
    return source.replace("ligand c", "retired").sample(70, random_state=0)


def compute_rmse(campaign):
    return (campaign.predict()["y_mean"] - TRUE_VALUES).pow(2).mean() ** 0.5


def test_related_task_has_high_correlation_and_shuffled_task_low():
    source = make_source_table()
    shuffled_table = source.assign(
        **{"y (mg)": source["y (mg)"].sample(frac=1, random_state=1).to_numpy()}
    )
    baseline = Campaign(TARGET_TABLE, "y")
    transfer = Campaign(TARGET_TABLE, "y", earlier=[source, shuffled_table])
    assert compute_rmse(transfer) < 0.5 * compute_rmse(baseline)
    assert compute_rmse(Campaign(TARGET_TABLE, "y", earlier=shuffled_table)) < 1.1 * compute_rmse(
        baseline
    )
    related, shuffled = compute_status(transfer).overview["earlier"]
    assert related["trust"] > 0.8 > 0.4 > abs(shuffled["trust"])
    assert related["shared_features"] == ["ligand", "T"]
    assert transfer.predict().index.equals(TARGET_TABLE.index)
    assert transfer.recommend()["ligand"].iloc[0] in LIGANDS


def test_botorch_model_matches_the_predictions():
    campaign = Campaign(TARGET_TABLE, "y", earlier=make_source_table())
    mean = campaign.model.posterior(campaign.study.data.X[campaign.study.data.design_of_row]).mean[
        :, 0
    ]
    torch.testing.assert_close(mean.detach(), torch.tensor(campaign.predict()["y_mean"].to_numpy()))


@pytest.mark.parametrize("goal,sign", [("maximize", 1), ("minimize", -1)])
def test_first_batch_is_warm_started_from_the_source_task(goal, sign):
    batch = Campaign(GRID.assign(y=np.nan), earlier=make_source_table(), **{goal: "y"}).ask(4)
    ranks = (sign * TRUE_VALUES).rank(pct=True)[batch.index]
    assert ranks.iloc[:2].min() > 0.85 and batch.index.is_unique


def test_ranges_accept_a_source_task():
    ranges = {"ligand": {"values": list(LIGANDS)}, "T": [20, 120]}
    (best,) = Campaign(
        TARGET_TABLE.dropna(), "y", ranges=ranges, earlier=make_source_table()
    ).recommend()["T"]
    assert 75 < best < 105


def test_source_paths_are_relative_to_the_config_and_survive_a_save(tmp_path):
    make_source_table().to_csv(tmp_path / "old.csv", index=False, sep=";", decimal=",")
    (tmp_path / "lab.toml").write_text('maximize = "y"\nearlier = ["old.csv"]')
    campaign = Campaign(TARGET_TABLE, config=tmp_path / "lab.toml")
    campaign.save(tmp_path / "saved.json")
    (tmp_path / "old.csv").unlink()
    loaded = Campaign.load(tmp_path / "saved.json")
    pd.testing.assert_frame_equal(loaded.ask(2), campaign.ask(2))
    assert loaded.trust["earlier"].tolist() == ["old.csv"] and loaded.trust["trust"][0] > 0.8


@pytest.mark.parametrize(
    "change,message",
    [
        (lambda source: source.rename(columns={"y (mg)": "z"}), "no column 'y'"),
        (lambda source: source[["stirred", "y (mg)"]], "none of the features"),
        (lambda source: source[:2], "needs 3 results"),
        (lambda source: source.assign(T=["warm", *source["T"][1:]]), "column 'T': 'warm'"),
    ],
)
def test_errors_name_the_source_task(change, message):
    with pytest.raises(InputError, match=rf"Earlier campaign earlier\[0\]: .*{message}"):
        Campaign(TARGET_TABLE, "y", earlier=[change(make_source_table())])


@pytest.mark.parametrize(
    ("column", "convert", "remark", "shared_features"),
    [
        ("T", lambda T: T + 273, "It does not guide this campaign", ["t"]),
        ("T", lambda T: T / 1000, "It does not guide this campaign", ["t"]),
        ("T", lambda T: (T - 35) * 60, "Check that the units are the same", ["T (°C)", "t"]),
        ("T (K)", lambda T: T + 273, "their units differ", ["t"]),
        ("T", lambda T: T, None, ["T (°C)", "t"]),
    ],
)
def test_feature_in_other_units_is_reported(column, convert, remark, shared_features):
    generator = np.random.default_rng(0)
    T = generator.uniform(40, 120, 20).round()
    t = generator.uniform(1, 24, 20).round()
    earlier = pd.DataFrame({column: convert(T), "t": t, "y": T + 3 * t})
    ranges = {"T (°C)": {"between": [40, 120], "step": 5}, "t": {"between": [1, 24], "step": 1}}
    campaign = Campaign(pd.DataFrame(columns=[*ranges, "y"]), "y", ranges=ranges, earlier=earlier)
    assert campaign.trust["shared_features"].item() == shared_features
    assert [remark in text for text in campaign.remarks] == ([] if remark is None else [True])
