"""Reading text files and workbooks in their common dialects."""

import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import RawTable
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.files import read_sheet
from botorch_mocu.tables.text_editing import edit_text_table
from tests.campaign.tables import make_lab_table

FRAME = make_lab_table(20).rename(columns={"T": "T (°C)"})
PLAIN_CSV = FRAME.to_csv(index=False, lineterminator="\n")
FILE_CONTENTS = {
    "bom and crlf": PLAIN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": PLAIN_CSV.encode("cp1252"),
    "unicode text": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "german": FRAME.to_csv(index=False, sep=";", decimal=",").encode(),
    "quoted commas": FRAME.to_csv(index=False, decimal=",").encode(),
    "title and gaps": (
        "Alloys, by date\n\n" + PLAIN_CSV.replace("S9", ",,,\nS9") + "\n\n"
    ).encode(),
    "minus sign": PLAIN_CSV.replace("-", "−").encode(),
    "spaces": PLAIN_CSV.replace(",", " , ").encode(),
    "index and NA": FRAME.to_csv(na_rep="NA").encode(),
    "trailing commas": PLAIN_CSV.replace("\n", ",,\n").encode(),
}


@pytest.mark.parametrize("dialect", FILE_CONTENTS)
def test_file_dialects_give_same_suggestion(dialect, tmp_path):
    (tmp_path / "lab.csv").write_bytes(FILE_CONTENTS[dialect])
    columns = ["name", "x", "T (°C)", "K_mean", "score"]
    actual = Campaign(tmp_path / "lab.csv", "K").ask(1)[columns]
    expected = Campaign(FRAME, "K").ask(1)[columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


@pytest.mark.parametrize(
    "old,new,message",
    [
        ("S5,", "S5,about ", "Line 7, column 'x': 'about"),
        ("S5,", "S5,1,", "Line 7 has 5 cells"),
        ("S5,", '"S5,', "Line 7 has a stray or unclosed quote"),
        ("S9,", "Total,", "Line 11 is a total"),
        ("name,", "x,", "'x' appears twice"),
        (PLAIN_CSV, "", "empty"),
        (PLAIN_CSV, "x,K\n", "no rows"),
    ],
)
def test_errors_state_their_location(old, new, message, tmp_path):
    (tmp_path / "lab.csv").write_text(PLAIN_CSV.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        Campaign(tmp_path / "lab.csv", "K")


def read_numbers(*cells, other_cell="1"):
    reader = CellReader(RawTable(pd.DataFrame({"a": cells, "b": other_cell})))
    values = reader.read_numbers("a").tolist()
    reader.raise_errors()
    return values


def test_number_notations_are_parsed():
    assert read_numbers("1.234", "−2e-3", "1 000") == [1.234, -0.002, 1000]
    assert read_numbers("1,234", "1,234.5") == [1234, 1234.5]
    assert read_numbers("1.234", "1.234,5") == [1234, 1234.5]
    assert read_numbers("1,234", other_cell="0,5") == [1.234]
    assert read_numbers("12%", "7.5 %") == [12, 7.5]
    for cells, other_cell in [(["1,234"], "1"), (["1.234"], "0,5"), (["12%", "0.3"], "1")]:
        with pytest.raises(InputError, match="column 'a'"):
            read_numbers(*cells, other_cell=other_cell)


def test_workbook_table_is_located_among_sheets(tmp_path):
    path = tmp_path / "lab.xlsx"
    frame = FRAME.rename(columns={"K": "K (GPa)"})
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"read me": ["Results of 2024"]}).to_excel(writer, sheet_name="notes")
        frame.to_excel(writer, sheet_name="runs", startrow=2, startcol=1, index=False)
    actual = Campaign(path, "K").ask(2)
    expected = Campaign(FRAME, "K").ask(2)
    pd.testing.assert_series_equal(actual["score"], expected["score"])
    frame.astype(object).assign(x="=B2*2").to_excel(path, index=False)
    with pytest.raises(InputError, match="Line 2, column 'x'.*no stored value"):
        Campaign(path, "K", features=["T (°C)"], constraints=[{"column": "x", "at_most": 1}])


def test_oversized_table_is_rejected():
    with pytest.raises(InputError, match="limit"):
        Campaign(pd.DataFrame(columns=range(3000)), 0)


@pytest.mark.parametrize(
    "file,target",
    [
        ("AgNP_dataset.csv", "loss"),
        ("Crossed barrel_dataset.csv", "toughness"),
        ("Perovskite_dataset.csv", "Instability index"),
        ("niti_alloys.csv", "Hysteresis (C)"),
    ],
)
def test_published_pools_need_no_preprocessing(file, target, data, tmp_path):
    frame = pd.read_csv(data / "pools" / file, dtype=str, keep_default_na=False)
    frame.loc[len(frame) // 5 :, target] = ""
    frame.to_csv(tmp_path / file, index=False)
    features = list(frame)[:19] if "niti" in file else list(frame)[:-1]
    campaign = Campaign(
        tmp_path / file, minimize=target, features=features if "niti" in file else None
    )
    batch = campaign.ask(2)
    assert batch[target].isna().all() and not batch.duplicated(features).any()
    assert set(campaign.features) <= set(features) and batch["score"].min() > 0


def test_target_lookup_ignores_case_unless_ambiguous(tmp_path):
    frame = FRAME.rename(columns={"K": "MODULUS (GPa)"})
    (tmp_path / "lab.csv").write_text("a,b,c,d,e,f,g\n" + frame.to_csv(index=False), "utf-8")
    campaign = Campaign(tmp_path / "lab.csv", "modulus")
    assert campaign.targets == ["MODULUS (GPa)"]
    assert list(campaign.ask(2).index) == list(Campaign(FRAME, "K").ask(2).index)
    with pytest.raises(InputError, match="no column 'modulus'"):
        Campaign(frame.assign(Modulus=1.0), "modulus")


@pytest.mark.parametrize("encoding", ["utf_8", "utf_16_le", "utf_16_be"])
def test_edited_copy_keeps_byte_order_mark(encoding, tmp_path):
    text = "\ufeffT (°C),y\n20,1.5\n"
    content = text.encode(encoding)
    path = tmp_path / "lab.csv"
    path.write_bytes(content)
    copy = edit_text_table(content, read_sheet(path, ["y"]), {}, 2, [{0: "30", 1: "pending"}])
    assert copy == f"{text}30,pending\n".encode(encoding)
