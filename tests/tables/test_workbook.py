"""Choosing a worksheet, and adding rows under its table."""

import io
import zipfile

import openpyxl
import pandas as pd
import pytest
from lxml import etree
from openpyxl.formatting.rule import CellIsRule
from openpyxl.styles import Font
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.datavalidation import DataValidation

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables.files import read_sheet
from botorch_mocu.tables.workbook_editing import edit_workbook

SHEET_PART = "xl/worksheets/sheet1.xml"
EXTENSIONS = b"""<extLst xmlns:x14="http://schemas.microsoft.com/office/spreadsheetml/2009/9/main"
 xmlns:xm="http://schemas.microsoft.com/office/excel/2006/main"><ext uri="{0}">
<x14:conditionalFormatting><xm:sqref>A2:A4 C3:C4</xm:sqref></x14:conditionalFormatting>
<x14:dataValidation><xm:sqref>B2:B4</xm:sqref></x14:dataValidation>
<x14:sparkline><xm:f>A4:B4</xm:f><xm:sqref>C4</xm:sqref></x14:sparkline>
</ext></extLst></worksheet>"""


def create_workbook(row_count=3):
    workbook = openpyxl.Workbook()
    workbook.active.title = "Lab's runs"
    workbook.active.append(["T", "y", "notes"])
    for index in range(row_count):
        workbook.active.append([20 + 10 * index, 1.5 + index])
    return workbook


def replace_in_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[SHEET_PART]
    parts[SHEET_PART] = parts[SHEET_PART].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def add_two_rows(path):
    sheet = read_sheet(path, ["y"])
    rows = [{0: 55.0, 1: "pending"}] * 2
    return io.BytesIO(edit_workbook(path.read_bytes(), sheet, {}, max(sheet.rows), rows))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lab.xlsx"


@pytest.mark.parametrize("state", ["visible", "hidden", "veryHidden"])
def test_named_sheet_is_read(state, path):
    workbook = create_workbook()
    sheet = workbook.create_sheet("Blends")
    for row in (["fraction", "y"], [0.1, 7.5], [0.3, 8.5], [0.5]):
        sheet.append(row)
    sheet.sheet_state = state
    workbook.save(path)
    assert Campaign(path, "y", sheet="Blends").table["y"].tolist()[:2] == [7.5, 8.5]
    with pytest.raises(InputError, match="no sheet 'blend'. Did you mean 'Blends'"):
        Campaign(path, "y", sheet="blend")


def test_sheet_option_requires_workbook(tmp_path):
    frame = pd.DataFrame({"T": [1, 2], "y": [1.5, None]})
    frame.to_csv(tmp_path / "lab.csv", index=False)
    for source in (frame, tmp_path / "lab.csv"):
        with pytest.raises(InputError, match="sheet='Runs' needs an xlsx workbook"):
            Campaign(source, "y", sheet="Runs")


def test_incorrect_dimension_hides_no_cell(path):
    create_workbook().save(path)
    replace_in_sheet(path, b'ref="A1:C4"', b'ref="A1"')
    assert read_sheet(path, ["y"]).rows[4] == ["40", 3.5, ""]


@pytest.mark.parametrize("line,message", [(2, "not an xlsx"), (10**12, "exceeds the limit")])
def test_invalid_row_number_is_rejected(line, message, path):
    create_workbook().save(path)
    replace_in_sheet(path, b'<row r="4"', b'<row r="%d"' % line)
    with pytest.raises(InputError, match=message):
        read_sheet(path, ["y"])


@pytest.mark.parametrize(
    "row_count,before,expected",
    [
        (3, ["A2:A4 C2:C4"], ["A2:A6 C2:C6"]),
        (3, ["A4", "B2:B5"], ["A4:A6", "B2:B6"]),
        (3, ["A2:A3", "B2:B99", "H2:H4"], ["A2:A3", "B2:B99", "H2:H4"]),
        (3, ["A2:B4", "B6:B9"], ["A2:B5 A6", "B6:B9"]),
        (0, ["A1", "B2"], ["A1", "B2:B3"]),
    ],
)
def test_added_rows_are_validated(row_count, before, expected, path):
    workbook = create_workbook(row_count)
    for sqref in before:
        workbook.active.add_data_validation(DataValidation(type="decimal", sqref=sqref))
    workbook.save(path)
    validations = openpyxl.load_workbook(add_two_rows(path)).active.data_validations
    assert [str(rule.sqref) for rule in validations.dataValidation] == expected


def test_added_rows_extend_the_x14_rules_but_not_sparklines(path):
    create_workbook().save(path)
    replace_in_sheet(path, b"</worksheet>", EXTENSIONS)
    root = etree.fromstring(zipfile.ZipFile(add_two_rows(path)).read(SHEET_PART))
    assert [element.text for element in root.iter("{*}sqref")] == ["A2:A6 C3:C6", "B2:B6", "C4"]


def test_added_rows_extend_formats_filters_and_names(path):
    workbook = create_workbook()
    sheet = workbook.active
    sheet.conditional_formatting.add("B2:B4", CellIsRule("greaterThan", ["2"]))
    sheet.auto_filter.ref = sheet.print_area = "A1:C4"
    sheet["C4"].font = Font(italic=True)
    sheet.row_dimensions[4].height = 30
    sheet.row_dimensions[4].hidden = True
    names = {"results": "$B$2:$B$4", "last_two": "$B$3:$B$4", "doubled": "$B$2:$B$4*2"}
    for name, area in names.items():
        workbook.defined_names[name] = DefinedName(name, attr_text=f"'Lab''s runs'!{area}")
    workbook.save(path)
    workbook = openpyxl.load_workbook(add_two_rows(path))
    sheet = workbook.active
    assert [str(rule.sqref) for rule in sheet.conditional_formatting] == ["B2:B6"]
    assert sheet.auto_filter.ref == "A1:C6" and sheet.print_area.endswith("$A$1:$C$6")
    assert sheet["C6"].font.italic and sheet["C6"].value is None
    assert sheet.row_dimensions[6].height == 30 and not sheet.row_dimensions[6].hidden
    areas = {
        name: value.attr_text.partition("!")[2] for name, value in workbook.defined_names.items()
    }
    assert areas == names | {"results": "$B$2:$B$6"}
