"""Declared categories, the letter case of headers, and errors in many columns."""

import datetime

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ColumnSpec, RawTable, parse_table
from botorch_mocu.tables.cells import CellReader

ROW_COUNT = 12
INDICES = np.arange(ROW_COUNT)
CATEGORY_COLUMNS = {
    "number lists": [f"12,{i + 13},40" for i in INDICES],
    "number pairs": [f"12,{i + 13}" for i in INDICES],
    "integers": INDICES,
    "floats": INDICES / 8,
    "nullable integers": pd.array(INDICES, "Int64"),
    "text dates": [f"2024-05-{i + 1:02}" for i in INDICES],
    "typed dates": pd.date_range("2024-05-01", periods=ROW_COUNT),
    "text times": [f"{i}:30:00" for i in INDICES],
    "typed times": [datetime.time(i, 30) for i in INDICES],
    "durations": pd.to_timedelta(INDICES, "h"),
    "identifiers": [f"S{i:03}" for i in INDICES],
    "quantities": [f"{i} {'h' if i % 2 else 'min'}" for i in INDICES],
}


def create_table(**columns):
    return pd.DataFrame(columns).assign(y=pd.Series([1.0, 4.0]))


@pytest.mark.parametrize("cells", CATEGORY_COLUMNS.values(), ids=list(CATEGORY_COLUMNS))
def test_declared_category_applies_to_any_column(cells):
    table = create_table(run=cells, x=[f"{1.001 + i % 3:.3f}" for i in INDICES])
    campaign = Campaign(table, "y", read_as={"run": "category"})
    campaign.tell(table.loc[[5, 0]].assign(y=2.5).set_axis([5, 99]))
    assert campaign.read_as == {"run": "category", "x": "number"}
    assert campaign.study.user_table.values["x"].max() == 3.001
    assert len(campaign.table) == ROW_COUNT + 1
    assert campaign.study.data.encoded_X.shape == (ROW_COUNT, ROW_COUNT + 1)


def test_tell_compares_categories_exactly():
    table = create_table(day=CATEGORY_COLUMNS["typed dates"], code=INDICES + 1000001)
    campaign = Campaign(table, "y", read_as={"day": "category", "code": "category"})
    campaign.tell(pd.DataFrame({"day": "2024-05-01", "code": 1000001, "y": 2.0}, [99]))
    assert len(campaign.study.data.encoded_X) == ROW_COUNT
    with pytest.raises(InputError, match="'1000000' is not what the table has"):
        campaign.tell(pd.DataFrame({"code": 1000000, "y": 2.0}, [5]))


def test_declared_category_rejects_numeric_constraint():
    constraints = [{"column": "x", "at_most": 5}]
    with pytest.raises(InputError, match="'x' has read_as = 'category'.*one_of"):
        Campaign(create_table(x=INDICES), "y", read_as={"x": "category"}, constraints=constraints)


@pytest.mark.parametrize("convert_case", [str, str.upper, str.lower, str.title, str.swapcase])
@pytest.mark.parametrize(
    "header,cells,expected",
    [
        ("sampleID", INDICES * 7 + 100, "identifier"),
        ("runNo", INDICES * 7 + 100, "identifier"),
        ("ligandID", INDICES % 3, "category"),
        ("acid", INDICES % 3, "number"),
        ("ionicLiquid", INDICES % 3, "number"),
        ("molybdate", INDICES * 7 + 100, "number"),
        ("labNotes", ["cracked", ""] * 6, "notes"),
        ("time (h)", ["1h", "2h", "3h", "4"] * 3, "number"),
    ],
)
def test_header_case_does_not_affect_roles(header, cells, expected, convert_case):
    name = convert_case(header)
    table = create_table(**{name: cells}, x=np.sqrt(INDICES))
    parsed = parse_table(RawTable(table), ColumnSpec(["y"]))
    role = parsed.roles.ignored.get(name)
    assert (role or ("number" if parsed.is_numeric(name) else "category")) == expected


@pytest.mark.parametrize("convert_case", [str, str.upper, str.lower])
@pytest.mark.parametrize("template", ["{}", "x_{}", "x{}", "{} (at%)"])
def test_element_columns_are_recognized_in_any_case(template, convert_case):
    names = [convert_case(template.format(symbol)) for symbol in ("Ni", "Cu")]
    nickel = 10.5 + INDICES
    copper = 5.5 + INDICES % 4
    alloys = [f"Ni{x}Cu{z}Pd{100 - x - z}" for x, z in zip(nickel, copper, strict=True)]
    table = create_table(alloy=alloys, **{names[0]: nickel, names[1]: copper})
    assert parse_table(RawTable(table), ColumnSpec(["y"])).roles.features == names


def get_error_lines(table):
    with pytest.raises(InputError) as error:
        parse_table(RawTable(table), ColumnSpec(["y"]))
    return str(error.value).splitlines()


def test_cell_error_exposes_column_rows_and_problem():
    reader = CellReader(RawTable(pd.DataFrame({"ratio: a/b": ["1", "x", "2", "3", "z"]})))
    reader.read_numbers("ratio: a/b")
    (error,) = reader.errors
    assert (error.column, error.rows, error.problem) == ("ratio: a/b", [1, 4], "is not a number.")
    assert error.describe_cell(1) == "'z' is not a number."


def test_ignored_reasons_are_plain_strings():
    ignored = Campaign(create_table(x=np.sqrt(INDICES), pressure=1.0), "y").ignored
    assert repr(ignored) == "{'pressure': 'constant'}"


def test_sparse_columns_have_one_error_line():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.random((40, 101))).add_prefix("c").rename(columns={"c100": "y"})
    table.iloc[5:15, :100] = np.nan
    (line,) = get_error_lines(table)
    assert line.startswith("In 100 columns, a cell needs a value") and "--ignore" in line
    assert all(f"'c{index}' in rows 5, 6, 7 and 7 more" in line for index in range(100))


def test_columns_of_uncertain_role_have_one_error_line():
    columns = {f"c{index}": [f"L{row}" for row in INDICES] for index in range(20)}
    (line,) = get_error_lines(create_table(x=INDICES % 3 / 2, **columns))
    assert all(f"{name!r} (identifier)" in line for name in columns) and "--ignore" in line


def test_many_cell_errors_are_grouped_by_column():
    table = create_table(x=["a", 0.5, "b", *INDICES[3:] / 7], s=["Oil", "Gas", *["oil", "gas"] * 5])
    assert get_error_lines(table.drop(columns="s")) == [
        "Row 0, column 'x': 'a' is not a number.",
        "Row 2, column 'x': 'b' is not a number.",
    ]
    table.loc[[5, 6], "x"] = "c"
    assert get_error_lines(table) == [
        "Row 0, column 'x': 'a' is not a number. Likewise rows 2 ('b'), 5 ('c'), 6 ('c').",
        "Row 0, column 's': 'Oil' is written as 'oil' or 'gas' in other cells. "
        "Likewise row 1 ('Gas').",
    ]


def test_declared_category_applies_to_numeric_range(tmp_path):
    options = {"read_as": {"mold": "category"}}
    table = pd.DataFrame(columns=["mold", "x", "y"])
    ranges = {"mold": {"values": [1, 2, 10]}, "x": [0, 1]}
    campaign = Campaign(table, "y", ranges=ranges, **options)
    campaign.tell(campaign.ask(4).assign(y=[1.0, 4.0, 2.0, 3.0]))
    campaign.save(tmp_path / "campaign.json")
    campaign = Campaign.load(tmp_path / "campaign.json")
    assert campaign.read_as == {"mold": "category", "x": "number"}
    assert campaign.study.data.encoded_X.shape[1] == 3 + 1
    assert set(campaign.ask(2)["mold"]) <= {1, 2, 10}
    with pytest.raises(InputError, match="'mold' has read_as = 'category', so its range needs"):
        Campaign(table, "y", ranges=ranges | {"mold": [1, 10]}, **options)
