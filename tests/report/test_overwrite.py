"""An existing output is replaced only if nothing but unedited suggestions is lost."""

import itertools
import random
import shutil
from collections import Counter

import openpyxl
import pandas as pd
import pytest
from openpyxl.comments import Comment
from openpyxl.styles import Font

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.export import write_suggestions

RANGES = {"T": [0, 100]}
FIRST_RESULT = 1000  # Entered results are distinct, and larger than any other cell.
OPERATIONS = ["suggest"] * 4 + ["edit", "tell", "save"] * 3 + ["load", "delete"]


def add_suggestions(source, output, *temperatures):
    """Do what `suggest --output` does with a given batch, which saves fitting a model."""
    batch = pd.DataFrame({"T": temperatures}, index=range(-len(temperatures), 0))
    write_suggestions(Campaign(source, "y", ranges=RANGES), batch, source, output)


def read_frame(path):
    return (pd.read_csv if path.suffix == ".csv" else pd.read_excel)(path, dtype=object)


def write_frame(frame, path):
    (frame.to_csv if path.suffix == ".csv" else frame.to_excel)(path, index=False)


def edit_workbook(path, edit):
    book = openpyxl.load_workbook(path)
    edit(book.active)
    book.save(path)


@pytest.fixture
def source(tmp_path):
    book = openpyxl.Workbook()
    for row in (["T", "y"], [20, 1.5], [40, 2.5]):
        book.active.append(row)
    book.active["B2"].comment = Comment("first run", "lab")
    book.create_sheet("orders").append(["item", "state"])
    book.save(tmp_path / "lab.xlsx")
    return tmp_path / "lab.xlsx"


CONTENT_EDITS = {
    "pending row": lambda sheet: sheet.append([33, "pending"]),
    "other sheet": lambda sheet: sheet.parent["orders"].append(["XPhos", "pending"]),
    "empty sheet": lambda sheet: sheet.parent.create_sheet("plans"),
    "new comment": lambda sheet: setattr(sheet["A2"], "comment", Comment("cracked", "lab")),
    "edited comment": lambda sheet: setattr(sheet["B2"], "comment", Comment("redone", "lab")),
    "font": lambda sheet: setattr(sheet["A2"], "font", Font(bold=True)),
}
OUTPUT_EDITS = CONTENT_EDITS | {
    "result": lambda sheet: sheet.cell(4, 2, 3.5),
    "setting": lambda sheet: sheet.cell(4, 1, 43.5),
    "column width": lambda sheet: setattr(sheet.column_dimensions["A"], "width", 30),
}


@pytest.mark.parametrize("edit", OUTPUT_EDITS)
def test_edited_workbook_is_not_replaced(edit, source):
    output = source.with_stem("next")
    add_suggestions(source, output, 50, 60)
    edit_workbook(output, OUTPUT_EDITS[edit])
    edited = output.read_bytes()
    with pytest.raises(InputError, match="the table lacks"):
        add_suggestions(source, output, 50, 60)
    assert output.read_bytes() == edited


@pytest.mark.parametrize("edit", CONTENT_EDITS)
def test_output_of_a_table_with_more_content_is_not_replaced(edit, source):
    other = shutil.copy(source, source.with_stem("other"))
    edit_workbook(other, CONTENT_EDITS[edit])
    output = source.with_stem("next")
    add_suggestions(other, output, 50)
    with pytest.raises(InputError, match="the table lacks"):
        add_suggestions(source, output, 50)


def test_unedited_output_is_replaced_after_the_table_has_grown(source):
    output = source.with_stem("next")
    add_suggestions(source, output, 50, 60)
    edit_workbook(source, CONTENT_EDITS["pending row"])
    add_suggestions(source, output, 70)
    assert read_frame(output)["T"].tolist() == [20, 40, 33, 70]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_edited_output_is_replaced_once_it_has_been_copied_to_the_table(suffix, tmp_path):
    source = tmp_path / f"lab{suffix}"
    output = tmp_path / f"next{suffix}"
    write_frame(pd.DataFrame({"T": [20, 50], "y": [1.5, 2.5]}), output)
    shutil.copy(output, source)
    add_suggestions(source, output, 70)
    assert read_frame(output)["T"].astype(int).tolist() == [20, 50, 70]


@pytest.mark.parametrize("missing", ["", "NA"])
def test_candidate_that_the_user_marked_is_kept_until_it_has_a_result(missing, tmp_path):
    source = tmp_path / "lab.csv"
    output = tmp_path / "next.csv"
    template = "T,y\n20,1.5\n30,{}\n40,{}\n"
    source.write_text(template.format(missing, missing))
    output.write_text(template.format("pending", missing))
    campaign = Campaign(source, "y")
    with pytest.raises(InputError, match="'pending' in line 3"):
        write_suggestions(campaign, campaign.table.loc[[2]], source, output)
    source.write_text(template.format(2.5, missing))
    write_suggestions(Campaign(source, "y"), campaign.table.loc[[2]], source, output)
    assert output.read_text() == template.format(2.5, "pending")


def read_results(path):
    frame = Campaign.load(path).table if path.suffix == ".json" else read_frame(path)
    return set(pd.to_numeric(frame["y"], errors="coerce").dropna())


@pytest.mark.parametrize("suffix,seed", [(".csv", 0), (".csv", 1), (".xlsx", 2)])
def test_no_sequence_of_operations_loses_a_result(suffix, seed, tmp_path):
    rng = random.Random(seed)
    results = itertools.count(FIRST_RESULT)
    tables = [tmp_path / f"{name}{suffix}" for name in ("lab", "first", "second")]
    save_path = tmp_path / "campaign.json"
    write_frame(pd.DataFrame({"T": [20], "y": [next(results)]}), tables[0])
    campaigns = [Campaign(tables[0], "y", ranges=RANGES) for _ in range(2)]
    entered = {tables[0]: {FIRST_RESULT}}
    outcomes = Counter()

    def choose_table():
        return rng.choice([path for path in tables if path.exists()])

    def enter_result():
        path = choose_table()
        frame = read_frame(path)
        row = next(iter(frame.index[frame["y"] == "pending"]), len(frame))
        result = next(results)
        frame.loc[row] = rng.randrange(100), result
        write_frame(frame, path)
        entered[path].add(result)

    for _ in range(70):
        operation = rng.choice(OPERATIONS)
        index = rng.randrange(len(campaigns))
        campaign = campaigns[index]
        try:
            if operation == "suggest":
                source = choose_table()
                output = rng.choice([path for path in tables if path != source])
                add_suggestions(source, output, *rng.sample(range(100), rng.randint(1, 2)))
                outcomes["replaced"] += output in entered
                entered[output] = entered.get(output, set()) | entered[source]
            elif operation == "edit":
                enter_result()
            elif operation == "tell":
                result = next(results)
                campaign.tell(pd.DataFrame({"T": rng.randrange(100), "y": result}, [result]))
            elif operation == "save":
                campaign.save(save_path)
                saved_results = set(pd.to_numeric(campaign.table["y"]))
                entered[save_path] = entered.get(save_path, set()) | saved_results
            elif operation == "load" and save_path.exists():
                campaigns[index] = Campaign.load(save_path)
            elif operation == "delete" and (path := choose_table()) != tables[0]:
                path.unlink()
                del entered[path]
        except InputError:
            outcomes[f"{operation} rejected"] += 1
        assert {path: read_results(path) for path in entered} == entered
    assert outcomes["replaced"] and outcomes["suggest rejected"] and outcomes["save rejected"]
