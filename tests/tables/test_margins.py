"""Summaries and range descriptions are never designs, and designs are never skipped."""

import io

import pandas as pd
import pytest

from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import read_table

HEADER = "name,T,flow,y\n"
RUNS = "{}, 20,1,1.0\n{},30,4,2.5\n{},40,2,2.9\n{},70,3,4.4\n"
BLANK_RUNS = RUNS.format(*[""] * 4)
SERIAL_RUNS = RUNS.format("S1", "S2", "S3", "S4")
SOLVENT_RUNS = RUNS.format(*["water", "ethanol"] * 2)
POOLING_RUNS = RUNS.format(*["max", "min"] * 2)


def load_rows(rows, index_col=None, **options):
    return read_table(
        pd.read_csv(io.StringIO(HEADER + rows), index_col=index_col), ["y"], **options
    )


@pytest.mark.parametrize("label", ["mean", "Total", "sum", "median"])
def test_complete_row_unequal_to_statistic_is_kept_or_rejected(label):
    row = f"{label},35,3,9.0\n"
    assert len(load_rows(POOLING_RUNS + row).frame) == 5
    assert len(load_rows(SOLVENT_RUNS + row + row).frame) == 6
    with pytest.raises(InputError, match="^Row 4 is labelled as a summary, but"):
        load_rows(SOLVENT_RUNS + row)


def test_summary_must_equal_labelled_statistic():
    for runs in (SOLVENT_RUNS, POOLING_RUNS):
        assert len(load_rows(runs + "Mean,40,2.5,2.7\n").frame) == 4
    with pytest.raises(InputError, match="^Row 4 is labelled as a summary, but"):
        load_rows(SOLVENT_RUNS + "Total,40,2.5,2.7\n")


def test_row_with_declared_category_is_kept():
    declared_levels = {"NAME": ["water", "ethanol", "mean", "start", "stop"]}
    for rows in ("mean,40,2.5,2.7\n", "start,10,1,\nstop,80,5,\n"):
        table = load_rows(SOLVENT_RUNS + rows, declared_levels=declared_levels)
        assert len(table.frame) == 4 + rows.count("\n") and not table.remarks
    rows = SERIAL_RUNS + "mean,35,3,9.0\nS5,1,1,1\nS6,2,2,2\n"
    assert len(load_rows(rows, declared_levels=declared_levels).frame) == 7


@pytest.mark.parametrize("runs", [BLANK_RUNS, SERIAL_RUNS], ids=["blank", "serial"])
@pytest.mark.parametrize(
    "labels",
    [
        ("start", "stop", "step"),
        ("Min", "Max"),
        ("low", "high"),
        ("Lower bound", "Upper bound", "Increment"),
        ("from:", "to:", "step size"),
    ],
)
def test_range_rows_are_skipped(labels, runs):
    values = "10,1", "80,5", "5,0.5"
    rows = "".join(f"{label},{cells},\n" for label, cells in zip(labels, values, strict=False))
    for text in (rows + runs, runs + rows):
        table = load_rows(text)
        assert table.frame["T"].tolist() == [20, 30, 40, 70]
        assert len(table.remarks) == len(labels)


def test_range_rows_in_index_or_above_units_are_skipped():
    rows = "start,10,1,\nstop,80,5,\n"
    assert len(load_rows(rows + SERIAL_RUNS, index_col=0).frame) == 4
    assert len(load_rows(rows + "units,K,mL/min,\n" + SOLVENT_RUNS).frame) == 4


@pytest.mark.parametrize(
    "text",
    [
        "min,10,1,0\nmax,80,5,100\n" + BLANK_RUNS,
        "low,25,1,\nhigh,60,5,\n" + SERIAL_RUNS,
        "low,10,1,\nhigh,80,5,\n" + SOLVENT_RUNS,
    ],
)
def test_ambiguous_range_rows_are_rejected(text):
    with pytest.raises(InputError, match="^Row 0 may describe the ranges.*rows 1.$"):
        load_rows(text)


@pytest.mark.parametrize(
    "text",
    [
        "low,10,1,\nhigh,80,5,\n" + RUNS.format(*["low", "high"] * 2),
        "low,10,1,\nhigh,80,5,\n" + RUNS.format(*["medium"] * 4),
        "low,10,1,\nmedium,20,2,\nhigh,80,5,\n",
        "low,10,1,3\nhigh,80,5,4\n" + SOLVENT_RUNS,
        "step,10,1,\n" + RUNS.format(*["ramp", "pulse"] * 2),
        RUNS.format("start", "", "", "end"),
    ],
)
def test_categories_resembling_range_labels_are_kept(text):
    table = load_rows(text)
    assert len(table.frame) == text.count("\n") and not table.remarks
