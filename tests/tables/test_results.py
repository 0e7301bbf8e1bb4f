"""`tell` records every result on its row, or raises."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from tests.campaign.tables import make_lab_table


def test_tell_accepts_abbreviated_target_name():
    campaign = Campaign(make_lab_table().rename(columns={"K": "K (GPa)"}), "K")
    batch = campaign.ask(2)
    for message, results in [
        ("nothing was recorded", batch.assign(K=pd.Series([1.0, 2.0]))),
        ("no column 'k'", batch.assign(k=[1.0, 2.0])),
        ("overwrite", batch.assign(K=[1.0, 2.0], **{"K (GPa)": [1.0, 3.0]})),
        ("not in the unit", batch.assign(K=["1 MPa", "2 MPa"])),
        ("nothing was recorded", batch.assign(modulus=[1.0, 2.0])),
    ]:
        with pytest.raises(InputError, match=message):
            campaign.tell(results)
    campaign.tell(batch.assign(K=[151.0, 187.5]))
    assert campaign.table["K (GPa)"][batch.index].tolist() == [151, 187.5]
    assert list(campaign.table) == ["name", "x", "T", "K (GPa)"]


@pytest.mark.parametrize("options", [{"id": "name"}, {}, {"features": ["x", "T"]}])
@pytest.mark.parametrize(
    "set_labels",
    [lambda rows: rows, lambda rows: rows.set_index("name"), lambda rows: rows.set_axis([30, 31])],
)
def test_rows_are_matched_by_their_id(options, set_labels):
    frame = make_lab_table().assign(notes=None)
    frame.loc[41, "notes"] = "old powder"
    campaign = Campaign(frame, "K", **options)
    results = pd.DataFrame({"name": ["S41", "S40"], "K": [7.0, 8.0], "notes": "cracked"})
    campaign.tell(set_labels(results.assign(hardness=[5.5, 6.5])))
    table = campaign.table
    assert table["K"][8:].dropna().to_dict() == {40: 8, 41: 7}
    assert table["notes"].dropna().to_dict() == {40: "cracked", 41: "old powder; cracked"}
    assert table["hardness"].dropna().to_dict() == {40: 6.5, 41: 5.5}
    assert campaign.features == ["x", "T"]


def test_tell_handles_numeric_new_and_repeated_ids():
    frame = make_lab_table().assign(name=[f"{i + 1:03}" for i in range(60)])
    campaign = Campaign(frame, "K", id="name")
    campaign.tell(pd.DataFrame({"name": [20], "K": [1.0]}))
    campaign.tell(pd.Series({"021": 2.0}))
    campaign.tell(pd.DataFrame({"name": ["extra"], "x": 0.5, "T": 400, "K": 3.0}))
    campaign.tell(frame.loc[[0]].assign(K=4.0).set_axis([99]))
    assert campaign.table["K"][8:].dropna().to_dict() == {19: 1, 20: 2, 60: 3, 99: 4}
    for ids, message in [(["030", "030"], "given twice"), (["030", "nil"], "not in the table")]:
        with pytest.raises(InputError, match=message):
            campaign.tell(pd.DataFrame({"name": ids, "K": [1.0, 2.0]}))


def test_tell_matches_id_in_table_index():
    campaign = Campaign(make_lab_table().set_index("name"), "K")
    campaign.tell(pd.DataFrame({"name": ["S41"], "K": [7.0]}))
    assert campaign.table["K"]["S41"] == 7 and len(campaign.table) == 60


def test_roles_and_dtypes_after_tell_match_fresh_campaign():
    frame = make_lab_table(12, 6).assign(p=1.0, dry=[True, False] * 6, n=[1, 2, 4] * 4)
    frame["cat"] = pd.Categorical([1, 2, 3] * 4)
    campaign = Campaign(frame, "K")
    campaign.tell(frame.loc[[0, 1]].assign(p=[1, 2], cat=[2, 4], K=9.0).set_axis([50, 51]))
    fresh = Campaign(campaign.table, "K")
    assert campaign.features == fresh.features == ["x", "T", "p", "dry", "n", "cat"]
    assert campaign.table.dtypes.map(str).equals(frame.dtypes.map(str))
    assert campaign.study.data.encoded_X.shape[1] == 5 + 4
    pd.testing.assert_frame_equal(campaign.predict(), fresh.predict())


def test_tell_merges_floats_with_decimal_commas(tmp_path):
    (tmp_path / "t.csv").write_text("x;T;y\n1,234;300 K;50,5%\n2,345;1,5 K;\n3,456;400 K;\n")
    campaign = Campaign(tmp_path / "t.csv", "y")
    campaign.tell(pd.DataFrame({"x": [2.345, 5.125], "T": [1.5, 1.125], "y": 1.234}, [1, 7]))
    for instance in (campaign, Campaign(campaign.table, "y")):
        expected = [[50.5, 1.234, 300], [1.234, 2.345, 1.5], [np.nan, 3.456, 400]]
        np.testing.assert_equal(
            instance.study.user_table.values.to_numpy(), [*expected, [1.234, 5.125, 1.125]]
        )


INDEX_SETTERS = {
    "range": lambda frame: frame,
    "text": lambda frame: frame.set_axis([f"r{i}" for i in frame.index]),
    "multi_index": lambda frame: frame.set_axis(
        pd.MultiIndex.from_tuples([(f"p{i // 5}", i) for i in frame.index], names=["plate", "pos"])
    ),
    "file": None,
}


def generate_table(seed, measured_count):
    rng = np.random.default_rng(seed)
    frame = make_lab_table(24, 0).assign(
        x=rng.random(24).round(4), gas=rng.choice(["Ar", "-", "N2"], 24)
    )
    frame.loc[rng.choice(24, measured_count, replace=False), "K"] = rng.normal(
        size=measured_count
    ).round(4)
    return frame, rng


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 1000),
    st.sampled_from(list(INDEX_SETTERS)),
    st.lists(st.sampled_from(["ask", "label", "id", "new", "fail", "reload"]), max_size=6),
)
def test_every_result_is_recorded_on_its_row(seed, index_kind, steps):
    frame, rng = generate_table(seed, 2)
    expected = frame.set_index("name")["K"].dropna().to_dict()
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "t.csv")
        campaign_path = Path(directory, "c.json")
        frame.to_csv(source, index=False, sep=";", decimal=",")
        campaign = Campaign(
            source if index_kind == "file" else INDEX_SETTERS[index_kind](frame), "K"
        )
        for i, step in enumerate([*steps, "reload"]):
            if step == "reload":
                campaign.save(campaign_path)
                campaign = Campaign.load(campaign_path)
                continue
            table = campaign.table
            rows = table[~table["name"].isin(list(expected))].sample(2, random_state=rng)
            rows = campaign.ask(2) if step == "ask" else rows
            if step == "new":
                rows = rows.assign(name=[f"S{100 + i}", f"S{200 + i}"], x=rng.random(2))
            rows = rows.assign(K="failed" if step == "fail" else rng.normal(size=2))
            expected |= dict(zip(rows["name"], rows["K"], strict=True))
            results_by_step = {"label": rows["K"], "id": rows[["K", "name"]].reset_index(drop=True)}
            campaign.tell(
                results_by_step.get(step, rows.reset_index(drop=True) if step == "new" else rows)
            )
    parsed = campaign.study.user_table
    actual = parsed.values["K"].astype(object).mask(parsed.status_masks["failed"], "failed")
    assert actual.set_axis(parsed.raw_table.frame["name"]).dropna().to_dict() == expected


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000), st.sampled_from([0, 2, 7]))
def test_campaign_is_invariant_to_row_and_column_order(seed, measured_count):
    frame, rng = generate_table(seed, measured_count)
    shuffled = frame.sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng)
    first = Campaign(frame, "K")
    second = Campaign(shuffled, "K")
    assert set(first.features) == set(second.features) and first.ignored == second.ignored
    pd.testing.assert_frame_equal(first.ask(2), second.ask(2), check_like=True, rtol=1e-3)
    if first.has_model:
        assert first.remaining_mocu() == pytest.approx(second.remaining_mocu(), rel=1e-3)
