import json
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.priors import Formula, Increasing, NoiseLevel
from tests.campaign.tables import compute_true_K, make_lab_table


@pytest.mark.parametrize("source", ["file", "frame"])
def test_saving_and_loading_at_each_step_changes_nothing(source, tmp_path):
    table = make_lab_table(30).assign(gas=["Ar", "N2"] * 15)
    path = tmp_path / "campaign.json"
    table.to_csv(tmp_path / "lab.csv", index=False, sep=";", decimal=",")
    table = table.assign(date=pd.Timestamp("2024-05-01"), gas=table["gas"].astype("category"))
    knowledge = [Increasing("T"), NoiseLevel(0.1), Formula("a * x", {"a": (0, 20)})]
    campaign = Campaign(
        tmp_path / "lab.csv" if source == "file" else table.set_index("name"),
        "K",
        knowledge=knowledge,
        seed=3,
    )
    for result in (compute_true_K, lambda batch: "failed"):
        batch = campaign.ask(1)
        campaign.tell(batch.assign(K=result(batch)))
        campaign.save(path)
        loaded = Campaign.load(path)
        pd.testing.assert_frame_equal(loaded.ask(1), campaign.ask(1))
        assert loaded.table.fillna({"K": 0}).equals(campaign.table.fillna({"K": 0}))
    assert loaded.ask(1).index[0] != batch.index[0]


def test_campaign_saved_by_0_1_0_loads():
    loaded = Campaign.load(Path(__file__).parents[1] / "stored/campaign-0.1.0.json")
    fresh = Campaign(make_lab_table(12, 6), "K", knowledge=[Increasing("T")], seed=3)
    pd.testing.assert_frame_equal(loaded.table, fresh.table, check_index_type=False)
    pd.testing.assert_frame_equal(loaded.ask(2), fresh.ask(2))


def test_callable_formula_must_be_passed_to_load(tmp_path):
    knowledge = [Formula(lambda x, a: a * x["x"], {"a": (0, 20)})]
    Campaign(make_lab_table(), "K", knowledge=knowledge).save(tmp_path / "c.json")
    with pytest.raises(InputError, match="knowledge= again"):
        Campaign.load(tmp_path / "c.json")
    assert "knowledge" in Campaign.load(tmp_path / "c.json", knowledge).weights.index


def test_only_an_earlier_save_is_replaced_or_read(tmp_path):
    path = tmp_path / "lab.csv"
    make_lab_table().to_csv(path)
    before = path.read_bytes()
    campaign = Campaign(path, "K")
    with pytest.raises(InputError, match="not an earlier output"):
        campaign.save(path)
    assert path.read_bytes() == before
    with pytest.raises(InputError, match="not a saved campaign"):
        Campaign.load(path)
    (tmp_path / "c.json").write_text(json.dumps({"botorch_mocu_campaign": 99}))
    with pytest.raises(InputError, match="newer release"):
        Campaign.load(tmp_path / "c.json")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_sigkill_during_a_save_loses_no_data(tmp_path):
    path = tmp_path / "c.json"
    Campaign(make_lab_table(), "K").save(path)
    code = """
import os, signal, sys, pandas
from botorch_mocu import Campaign
campaign = Campaign.load(sys.argv[1])
campaign.tell(pandas.Series({20: 1.0}))
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
campaign.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    pd.testing.assert_frame_equal(
        Campaign.load(path).table, make_lab_table(), check_index_type=False
    )
    campaign = Campaign.load(path)
    campaign.tell(pd.Series({21: 2.0}))
    campaign.save(path)
    assert Campaign.load(path).table["K"].dropna().iloc[8:].to_dict() == {21: 2.0}


def test_campaign_saved_by_0_2_0_loads():
    loaded = Campaign.load(Path(__file__).parents[1] / "stored/campaign-0.2.0.json")
    assert loaded.features == ["x", "T", "gas"] and loaded.table["notes"][0] == "cracked"
    assert loaded.table["K"][:9].tolist() == [
        *make_lab_table(12, 6)["K"][:6],
        1.5,
        "failed",
        "pending",
    ]
    assert loaded.study.settings.replicate and loaded.ask(1).index[0] > 8


def test_saved_table_with_ambiguous_columns_still_loads(tmp_path):
    with pytest.warns(UserWarning, match="keeps the features"):
        loaded = Campaign.load(Path(__file__).parents[1] / "stored/campaign-0.2.0-doubtful.json")
    loaded.tell(loaded.ask(1).assign(K=5.0))
    loaded.save(tmp_path / "c.json")
    reloaded = Campaign.load(tmp_path / "c.json")
    assert reloaded.features == ["time", "dry", "x"] and reloaded.table["K"].count() == 6


@pytest.mark.parametrize(
    "update", [{"K": 1.0}, {"K": "failed"}, {"K": "pending"}, {"notes": "wet"}]
)
def test_save_never_overwrites_a_concurrent_update(update, tmp_path):
    path = tmp_path / "c.json"
    Campaign(make_lab_table().assign(notes=None), "K").save(path)
    first = Campaign.load(path)
    second = Campaign.load(path)
    first.tell(pd.DataFrame(update, index=[50]))
    first.save(path)
    second.tell(pd.Series({51: 2.0}))
    before = path.read_bytes()
    with pytest.raises(InputError, match="has not seen: row 50"):
        second.save(path)
    assert path.read_bytes() == before
    second.tell(pd.DataFrame(update, index=[50]))
    Campaign(second.table[::-1].reset_index(drop=True), "K").save(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_save_keeps_modes_and_links(link, tmp_path):
    path = tmp_path / "c.json"
    other = tmp_path / "d.json"
    campaign = Campaign(make_lab_table(), "K")
    campaign.save(path)
    path.chmod(0o640)
    getattr(other, link)(path)
    campaign.tell(pd.Series({50: 1.0}))
    campaign.save(other)
    assert other.samefile(path) and path.stat().st_mode & 0o777 == 0o640
    assert Campaign.load(path).table["K"][50] == 1 and len(list(tmp_path.iterdir())) == 2


def test_format_2_keeps_a_column_that_is_no_formula_as_a_category():
    with pytest.warns(UserWarning, match="Ni38Ti50Cu1x"):
        campaign = Campaign.load(Path(__file__).parents[1] / "stored/campaign-format-2.json")
    assert campaign.read_as == {"alloy": "category"} and campaign.table["y"].count() == 4
