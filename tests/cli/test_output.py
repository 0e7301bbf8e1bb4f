import csv
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.worksheet.table import Table
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.cli import app
from botorch_mocu.cli.output import OutputFormat, print_result
from tests.campaign.tables import make_lab_table

SETTINGS = """maximize = "yield"
[ranges]
dose = { between = [0.001, 2], step = 0.001 }
share = { between = [5, 50], step = 5 }
group = { values = ["-OH", "=O", "a;b", "é"] }
dry = { values = [true, false] }
"""
HEADER = ["dose", "share", "group", "dry", "yield", "notes"]


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def run_suggest(tmp_path):
    (tmp_path / "lab.toml").write_text(SETTINGS, encoding="utf-8")

    def invoke_command(source, output):
        options = "--config", tmp_path / "lab.toml", "-n", 3, "--format", "json"
        return run_cli("suggest", tmp_path / source, *options, "--output", tmp_path / output)

    return invoke_command


def extract_designs(rows):
    return [(float(row["dose"]), float(row["share"]), row["group"]) for row in rows]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
def test_five_rounds_through_a_semicolon_file_change_no_byte(encoding, run_suggest, tmp_path):
    text = "Étude 7\r\n" + ";".join(HEADER) + '\r\n0,50;10 %;é;yes; 3,10;"one;\r\ntwo"\r\n'
    for round_index in range(5 if encoding == "cp1252" else 1):
        before = text.encode(encoding)
        (tmp_path / f"{round_index}.csv").write_bytes(before)
        suggestions = json.loads(
            run_suggest(f"{round_index}.csv", f"{round_index + 1}.csv").stdout
        )["suggestions"]
        after = (tmp_path / f"{round_index + 1}.csv").read_bytes()
        assert after.startswith(before) and after.decode(encoding).count("pending;\r\n") == 3
        rows = list(csv.reader(io.StringIO(after.decode(encoding)), delimiter=";"))[-3:]
        assert not any(row[2].startswith(("=", "-")) or "." in row[0] for row in rows)
        written_designs = [
            (float(dose.replace(",", ".")), float(fraction[:-2]), group.lstrip("'"))
            for dose, fraction, group, *_ in rows
        ]
        assert written_designs == extract_designs(suggestions)
        text = after.decode(encoding)
        for dose, fraction, _ in written_designs:
            text = text.replace("pending", f"{dose + fraction / 9:.2f}".replace(".", ","), 1)


def create_workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    other = book.create_sheet("stock")
    for row in ([], [None, *HEADER], [None, 0.5, 0.1, "é", True, 3.1, "first"]):
        sheet.append(row)
    sheet["C3"].number_format = "0%"
    sheet.add_table(Table(displayName="runs", ref="B2:G3"))
    other.append([4, "=A1*2"])
    chart = BarChart()
    other.add_chart(chart)
    chart.add_data(Reference(other, 1, 1))
    return book


def read_cells(path):
    book = openpyxl.load_workbook(path)
    filled_cells = (
        cell for sheet in book for row in sheet for cell in row if cell.value is not None
    )
    return {
        (cell.parent.title, cell.coordinate): (cell.value, cell.number_format)
        for cell in filled_cells
    }


def test_five_rounds_through_a_workbook_change_no_cell(run_suggest, tmp_path):
    book = create_workbook()
    for round_index in range(5):
        old = tmp_path / f"{round_index}.xlsx"
        book.save(old)
        suggestions = json.loads(run_suggest(old.name, "new.xlsx").stdout)["suggestions"]
        new = tmp_path / "new.xlsx"
        assert read_cells(old).items() <= read_cells(new).items()
        with zipfile.ZipFile(old) as before, zipfile.ZipFile(new) as after:
            changed = {part for part in before.namelist() if before.read(part) != after.read(part)}
        assert changed == {"xl/worksheets/sheet1.xml", "xl/tables/table1.xml"}
        book = openpyxl.load_workbook(new)
        sheet = book.active
        rows = list(sheet.iter_rows(min_row=4 + 3 * round_index, min_col=2))
        assert [
            (dose.value, round(100 * fraction.value), group.value)
            for dose, fraction, group, *_ in rows
        ] == extract_designs(suggestions)
        assert sheet.tables["runs"].ref == f"B2:G{6 + 3 * round_index}"
        for dose, fraction, group, dry, result, _ in rows:
            assert (fraction.number_format, group.data_type, dry.data_type) == ("0%", "s", "b")
            assert result.value == "pending"
            result.value = dose.value + 9 * fraction.value


def test_output_that_would_lose_content_is_rejected(run_suggest, tmp_path):
    book = create_workbook()
    book.active["B5"] = "Mean"
    book.active["F5"] = 3.1
    book.active.append([])
    book.active["B3"] = 0.5
    book.active["B4"] = 0.7
    book.active["C4"] = "20%"
    book.active["D4"] = "é"
    book.active["E4"] = False
    book.active["F4"] = 3.1
    book.save(tmp_path / "full.xlsx")
    assert "line 5 is in use" in run_suggest("full.xlsx", "new.xlsx").stderr
    assert "must end in .xlsx" in run_suggest("full.xlsx", "new.csv").stderr
    assert not list(tmp_path.glob("new*"))


def test_candidates_are_marked_pending_and_no_result_is_overwritten(tmp_path):
    source = tmp_path / "lab.csv"
    make_lab_table().to_csv(source, index=False)
    arguments = ["suggest", source, "--maximize", "K", "--output"]
    output = tmp_path / "next.csv"
    (tmp_path / "link.csv").symlink_to(source)
    assert "only read" in run_cli(*arguments, tmp_path / "link.csv").stderr
    assert [run_cli(*arguments, output, "-n", n).exit_code for n in (4, 2, 2)] == [0, 0, 0]
    assert output.read_text().replace("pending", "") == source.read_text()
    marked = pd.read_csv(output).query("K == 'pending'").index
    assert set(marked) == set(Campaign(source, "K").ask(2).index)
    edited = output.read_text().replace("pending", "77.5", 1)
    output.write_text(edited)
    assert "'77.5' in line" in run_cli(*arguments, output).stderr and output.read_text() == edited


def test_another_seed_replaces_a_suggestion_but_not_a_corrected_one(tmp_path):
    source = tmp_path / "lab.csv"
    source.write_text("T,y\n20,1.5\n")
    config = tmp_path / "lab.toml"
    config.write_text('maximize = "y"\n[ranges]\nT = [20, 70]\n')
    output = tmp_path / "next.csv"
    command = "suggest", source, "--config", config, "--output", output
    for count in (3, 1):
        assert run_cli(*command, "-n", count, "--seed", count).exit_code == 0
        assert output.read_text().count("pending") == count
    corrected = "T,y\n20,1.5\n43.5,pending\n"
    output.write_text(corrected)
    assert "'43.5' in line 3" in run_cli(*command).stderr
    assert output.read_text() == corrected


def test_configured_sheet_receives_the_suggestions(run_suggest, tmp_path):
    book = create_workbook()
    book.copy_worksheet(book.active).title = "second"
    source = tmp_path / "lab.xlsx"
    book.save(source)
    assert "--sheet NAME (sheet=)" in run_suggest("lab.xlsx", "new.xlsx").stderr
    (tmp_path / "lab.toml").write_text('sheet = "second"\n' + SETTINGS, encoding="utf-8")
    assert run_suggest("lab.xlsx", "new.xlsx").exit_code == 0
    added = read_cells(tmp_path / "new.xlsx").keys() - read_cells(source).keys()
    assert added == {("second", f"{column}{line}") for column in "BCDEF" for line in (4, 5, 6)}


def test_blank_row_with_ranges_is_not_suggested_again():
    ranges = {"x": {"between": [0, 10], "step": 1}}
    table = pd.DataFrame({"x": [0, 3, 10], "y": [1.0, 4, 2]})
    (first,) = Campaign(table, "y", ranges=ranges).ask()["x"]
    table.loc[3] = first, np.nan
    assert first not in Campaign(table, "y", ranges=ranges).ask(7)["x"].tolist()


def test_predict_gives_every_row_and_the_terminal_rounds_it(tmp_path):
    path = tmp_path / "lab.csv"
    make_lab_table().to_csv(path, index=False)
    arguments = "predict", path, "--maximize", "K"
    rows = pd.read_csv(io.StringIO(run_cli(*arguments, "--format", "csv").stdout))
    pd.testing.assert_frame_equal(rows[["K_mean", "K_sd"]], Campaign(path, "K").predict())
    assert (rows["K_5%"] < rows["K_mean"]).all() and (rows["K_mean"] < rows["K_95%"]).all()
    text = run_cli(*arguments).stdout
    assert "predicted K" in text and "K_5%" not in text and f"{rows['K_mean'][0]:.4f}" not in text


def test_numbers_in_terminal_tables_are_right_justified(capsys):
    rows = [
        {"name": "a", "amount": 5, "T": 1.5},
        {"name": "longer", "amount": 1250, "T": 300.5},
    ]
    print_result({"rows": rows}, OutputFormat.table, ["rows"])
    assert capsys.readouterr().out.splitlines()[:3] == [
        "name    amount      T",
        "a            5    1.5",
        "longer    1250  300.5",
    ]
