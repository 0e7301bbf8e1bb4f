import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.campaign.serialization import encode_value
from botorch_mocu.exceptions import InputWarning

DAYS = pd.date_range("2026-03-28", periods=3)
INDEXES = {
    "datetime": DAYS,
    "time zone": DAYS.tz_localize("Europe/Berlin"),
    "date": pd.Index(DAYS.date),
    "time": pd.Index([datetime.time(hour) for hour in (8, 9, 10)]),
    "timedelta": pd.to_timedelta([1, 2, 3.5], "h"),
    "period": DAYS.to_period("D"),
    "interval": pd.interval_range(0, 3),
    "decimal": pd.Index([Decimal("0.1"), Decimal("0.2"), Decimal("0.3")]),
    "categorical": pd.CategoricalIndex(["low", "mid", "top"], ["top", "mid", "low"], ordered=True),
    "date text": pd.Index(DAYS.astype(str) + " 00:00:00"),
}


@pytest.mark.parametrize("is_multiindex", [False, True])
@pytest.mark.parametrize("index_type", INDEXES)
def test_index_keeps_its_type_so_tell_adds_no_row(index_type, is_multiindex, tmp_path):
    index = INDEXES[index_type].rename("day")
    if is_multiindex:
        index = pd.MultiIndex.from_arrays([index, list("ABA")], names=["day", "well"])
    table = pd.DataFrame({"x": [0.1, 0.5, 0.7], "y": [1, np.nan, np.nan]}, index)
    campaign = Campaign(table, "y")
    campaign.save(tmp_path / "campaign.json")
    loaded = Campaign.load(tmp_path / "campaign.json")
    pd.testing.assert_frame_equal(loaded.table, table, check_freq=False)
    loaded.tell(table[1:].assign(y=[5.0, 6.0]))
    assert loaded.table["y"].tolist() == [1, 5, 6]


def test_infinite_bound_is_saved_as_valid_json(tmp_path):
    table = pd.DataFrame({"x": [0.1, 0.5], "y": [1, np.nan]})
    path = tmp_path / "c.json"
    Campaign(table, "y", target_bounds={"y": [0, np.inf]}).save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert Campaign.load(path).study.settings.target_bounds == {"y": [0, np.inf]}


@pytest.mark.parametrize(("cell", "kind"), [("Ti6Al4V", "formula"), ("Li1.2H2O", "category")])
def test_format_3_opens_with_a_formula_that_is_now_rejected(cell, kind, tmp_path):
    table = pd.DataFrame({"alloy": [f"Ni{50 + i}Ti{50 - i}" for i in range(30)]})
    path = tmp_path / "c.json"
    Campaign(table.assign(y=pd.Series([1.0, 2.0, 4.0])), "y").save(path)
    data = json.loads(path.read_text().replace("Ni50Ti50", cell)) | {"botorch_mocu_campaign": 3}
    del data["roles"]
    path.write_text(json.dumps(data))
    with pytest.warns(InputWarning, match=cell):
        campaign = Campaign.load(path)
    assert campaign.read_as == {"alloy": kind}
    assert campaign.table["alloy"][0] == cell


@pytest.mark.parametrize("version", [1, 2, 4])
def test_formula_that_was_a_label_does_not_become_a_feature(version, tmp_path):
    columns = {
        "name": [f"Ni{50 + i}Ti{50 - i}" for i in range(12)],
        "salt": ["NaCl", "KBr", "CaCl2"] * 4,
        "T": np.repeat([20.0, 45.0, 60.0, 90.0], 3).tolist(),
        "y": [1.0, None, 2.5] * 4,
    }
    data = {
        "settings": {"maximize": ["y"], "knowledge": []},
        "index": {"name": None, "dtype": "int64", "cells": list(range(12)), "names": [None]},
        "columns": [
            {"name": name, "dtype": str(pd.Series(cells).dtype), "cells": cells}
            for name, cells in columns.items()
        ],
        "lines": [],
    }
    if version != 2:
        data["roles"] = {"features": ["salt", "T"]} | (
            {"numeric": ["T"], "substances": {}} if version == 4 else {}
        )
    encoded = {key: encode_value(value) for key, value in data.items()}
    path = tmp_path / "c.json"
    path.write_text(json.dumps({"botorch_mocu_campaign": version} | encoded))
    with pytest.warns(InputWarning, match="keeps the features"):
        campaign = Campaign.load(path)
    campaign.save(path)
    assert campaign.read_as == Campaign.load(path).read_as == {"salt": "category", "T": "number"}
