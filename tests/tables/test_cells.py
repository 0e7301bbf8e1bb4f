"""A cell is parsed to the value that a spreadsheet displays, or the error locates it."""

import datetime
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.status import compute_status


@pytest.fixture
def load_csv(tmp_path):
    def load_campaign(text, **options):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return Campaign(tmp_path / "t.csv", "y", **options)

    return load_campaign


@pytest.fixture
def load_worksheet(tmp_path):
    def load_campaign(edit_sheet, **options):
        workbook = openpyxl.Workbook()
        workbook.active.append(["u", "y"])
        for i in range(8):
            workbook.active.append([i * 0.37 % 1, 10 + (3 * i) % 5 if i < 5 else None])
        edit_sheet(workbook.active)
        workbook.save(tmp_path / "t.xlsx")
        return Campaign(tmp_path / "t.xlsx", "y", **options)

    return load_campaign


def get_values(campaign, name="y"):
    return campaign.study.user_table.values[name].dropna().tolist()


@pytest.mark.parametrize(
    "rows,expected",
    [
        ("10;950|25;1.200|30;", None),
        ("10;1.100|25;1.200|30;", None),
        ("10;950,5|25;1.200|30;", [950.5, 1200]),
        ("10;0.5|25;1.200|30;", [0.5, 1.2]),
        ("1.5;950|25;1.200|30;", [950, 1.2]),
        ("1,5;950|25;1,200|30;", [950, 1.2]),
        ("10;12 GPa|25;7,5 GPa|30;", [12, 7.5]),
    ],
)
def test_ambiguous_separator_is_inferred_or_rejected(rows, expected, load_csv):
    text = "x;y\n" + rows.replace("|", "\n")
    if expected:
        assert get_values(load_csv(text)) == expected
    else:
        with pytest.raises(InputError, match="Line 3, column 'y': '1.200' could be"):
            load_csv(text)


@pytest.mark.parametrize(
    "template,inconsistent_cell",
    [("1{}", "95%"), ("1{}%", "0.95"), ("30{} K", "25 °C"), ("1.23{}", "2,5"), ("1{}", "1-Mar")],
)
def test_error_names_only_inconsistent_number(template, inconsistent_cell):
    cells = [inconsistent_cell, *(template.format(i) for i in range(5))]
    with pytest.raises(InputError) as error:
        Campaign(pd.DataFrame({"x": np.arange(6) / 7, "y": cells}), "y")
    assert re.fullmatch(f"Row 0, column 'y': '{inconsistent_cell}'[^\n]*", str(error.value))


def test_error_names_rarer_category_spelling():
    frame = pd.DataFrame({"s": ["Ethyl Acetate", *["ethyl acetate", "Co", "CO"] * 3], "y": np.nan})
    with pytest.raises(InputError, match="^Row 0, column 's'.*'ethyl acetate' in other cells.$"):
        Campaign(frame, "y")


def test_one_error_reports_all_invalid_cells():
    frame = pd.DataFrame({"a": np.arange(90) / 7, "b": np.arange(90) / 9, "y": 1.0}).astype(object)
    frame.loc[3, "a"] = "x"
    frame.loc[5, "b"] = None
    frame.loc[60:79, "y"] = "high"
    with pytest.raises(InputError) as error:
        Campaign(frame, "y")
    reported_rows = set(map(int, re.findall(r"(?:Row|rows|,) (\d+)", str(error.value))))
    assert reported_rows == {3, 5, *range(60, 80)}


BODY = "name,x,y\na,1,5\nb,2.5,6\nc,3,7\nd,4,\n"


@pytest.mark.parametrize(
    "footer",
    [
        "Max,4,7\nStd dev,1.1,0.8\nMedian,2.7,6\n",
        "\nTotal,,18\n",
        "Mittelwert,2.63,6\n",
        ",,6\n",
        ",Mean,6\n,SD,1\nAll runs were done twice,,\n",
    ],
)
def test_summary_rows_are_skipped_with_remarks(footer, load_csv):
    campaign = load_csv(BODY + footer)
    assert get_values(campaign) == [5, 6, 7] and len(campaign.table) == 4
    assert len(campaign.remarks) == len(footer.strip().splitlines())
    assert (
        compute_status(campaign)
        .overview["remarks"][0]
        .startswith(f"Line {6 + (footer[0] == '\n')} is skipped")
    )


@pytest.mark.parametrize(
    "text",
    [
        BODY + "Max,3.5,6.5\n",
        "run,x,z,y\nR1,1,1,4\nR2,3,1,6\nR3,1,3,5\nR4,3,3,9\nR5,2,2,6\n",  # a centre point
        "load,x,y\nLow,1.5,4\nAverage,1.5,6\nLow,2,5\nHigh,2,9\nAverage,2,7\n",
        "gas,dish,y\nAr,flat,pending\nAr,deep,6\nN2,flat,5\nN2,deep,\n",
    ],
)
def test_designs_resembling_margin_rows_are_kept(text, load_csv):
    campaign = load_csv(text)
    assert len(campaign.table) == text.count("\n") - 1 and not campaign.remarks


@pytest.mark.parametrize("units", [",K,GPa", "-,[°C],%", "units,mm,-", ",,wt%", ",-,-"])
def test_units_row_is_skipped_with_remark(units, load_csv):
    campaign = load_csv(BODY.replace("\n", f"\n{units}\n", 1))
    assert get_values(campaign, "x") == [1, 2.5, 3, 4] and campaign.table.index.tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert campaign.remarks == ["Line 2 is skipped: it holds units."]
    assert compute_status(campaign).best_measured[0]["line"] == 5


def test_percent_formats_are_read_as_displayed(load_worksheet):
    def set_percent_cell(sheet):
        sheet["B3"] = 0.95
        sheet["B3"].number_format = "0%"

    with pytest.raises(InputError, match="^Line 3, column 'y': '95 %'[^\n]*$"):
        load_worksheet(set_percent_cell)
    with_percent_header = load_worksheet(
        lambda sheet: (set_percent_cell(sheet), sheet.cell(1, 2, "y (%)"))
    )
    assert get_values(with_percent_header, "y (%)") == [10, 95, 11, 14, 12]

    def format_results(sheet, number_format):
        for row in range(2, 7):
            sheet.cell(row, 2, row * 0.01234).number_format = number_format

    assert get_values(load_worksheet(lambda sheet: format_results(sheet, "0.0%")))[:2] == [
        2.468,
        3.702,
    ]
    assert get_values(load_worksheet(lambda sheet: format_results(sheet, '0.0"%"')))[0] == 0.02468


def add_column(sheet, name, cells):
    for row, cell in enumerate([name, *cells], start=1):
        sheet.cell(row, 3, cell)


def test_merged_features_and_hidden_rows_are_read(load_worksheet):
    def edit_sheet(sheet):
        add_column(sheet, "temp", [300, None, None, 400])
        sheet.merge_cells("C2:C4")
        sheet.merge_cells("C5:C9")
        sheet.row_dimensions[3].hidden = True
        sheet["XFD1048576"].font = openpyxl.styles.Font(bold=True)

    campaign = load_worksheet(edit_sheet)
    assert get_values(campaign, "temp") == [300] * 3 + [400] * 5 and len(get_values(campaign)) == 5
    assert campaign.remarks == ["Hidden rows count like the others: lines 3."]
    with pytest.raises(InputError, match="Line 3, column 'y'.*merged"):
        load_worksheet(lambda sheet: sheet.merge_cells("B2:B3"))


def test_formulas_need_stored_values(load_worksheet, tmp_path):
    def edit_sheet(sheet):
        add_column(sheet, "ratio", [f"=A{row}/2" for row in range(2, 10)])

    with pytest.raises(InputError, match="Line 2, column 'ratio'.*no stored value"):
        load_worksheet(edit_sheet)
    assert load_worksheet(edit_sheet, ignore="ratio").features == ["u"]

    def load_with_stored_values(replacement):
        with zipfile.ZipFile(tmp_path / "t.xlsx") as old:
            parts = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(tmp_path / "s.xlsx", "w") as new:
            for name, part in parts.items():
                new.writestr(name, re.sub(rb"A(\d)/2</f><v ?(/|></v)>", replacement, part))
        return Campaign(tmp_path / "s.xlsx", "y")

    assert get_values(load_with_stored_values(rb"A\1/2</f><v>\1.5</v>"), "ratio")[:2] == [2.5, 3.5]
    with pytest.raises(InputError, match="no stored value"):
        load_with_stored_values(rb"A\1/2</f><v>0</v>")


def test_durations_are_hours_and_dates_are_not_numbers(load_worksheet):
    durations = [datetime.timedelta(minutes=30 * k) for k in (1, 2, 4, 60) * 2]
    assert get_values(load_worksheet(lambda sheet: add_column(sheet, "hold", durations)), "hold")[
        :4
    ] == [0.5, 1, 2, 30]
    days = [datetime.date(2024, 5, k) for k in (1, 2) * 4]
    assert load_worksheet(lambda sheet: add_column(sheet, "made", days)).ignored == {
        "made": "dates"
    }
    with pytest.raises(InputError, match="Line 2, column 'hold': '01:30:00' is a time"):
        load_worksheet(
            lambda sheet: add_column(sheet, "hold", [datetime.time(k, 30) for k in (1, 2) * 4])
        )
    with pytest.raises(InputError, match="Line 4, column 'y': '2024-05-01' is not a number"):
        load_worksheet(lambda sheet: sheet.cell(4, 2, days[0]))
    assert load_worksheet(
        lambda sheet: add_column(sheet, "ratio", ["1:10", "1:20"] * 4)
    ).features == ["u", "ratio"]


def find_feasible_mixtures(rows, total=100):
    frame = pd.DataFrame(rows, columns=list("ABC")).assign(y=np.nan)
    campaign = Campaign(frame, "y", constraints=[{"sum": list("ABC"), "equals": total}])
    data = campaign.study.data
    return data.is_action[data.design_of_row].tolist()


def test_rounded_compositions_meet_their_sum():
    exact = [[50, 50, 0], [0, 50, 50], [20, 30, 50]]
    rounded = [[33.333] * 3, [33.3] * 3, [16.67, 16.67, 66.67], [33, 33, 33]]
    assert find_feasible_mixtures([*exact, *rounded, [33.3, 33.3, 33.1]]) == [True] * 7 + [False]
    printed = np.random.default_rng(0).dirichlet([0.3] * 3, 200) * 100
    assert all(find_feasible_mixtures([[float(f"{x:.5g}") for x in row] for row in printed]))
    grid = [[a, b, c] for a in range(30, 37) for b in range(30, 37) for c in range(30, 37)]
    assert find_feasible_mixtures(grid) == [sum(row) == 100 for row in grid]
    assert find_feasible_mixtures([[0.3, 0.3, 0.3], [0.5, 0.2, 0.3]], total=1) == [False, True]
