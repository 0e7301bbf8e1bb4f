"""Rows of a campaign as plain records, for JSON, the terminal and the report."""

from typing import Any

import pandas as pd

from botorch_mocu.campaign import Campaign
from botorch_mocu.campaign.output_names import (
    PREDICTION_STATISTICS,
    get_output_name,
    get_statistic_name,
)

Records = list[dict[Any, Any]]


def to_plain_records(frame: pd.DataFrame) -> Records:
    """Convert `frame` to one dictionary for each row, with None for missing values."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def to_records(campaign: Campaign, rows: pd.DataFrame, with_results: bool = False) -> Records:
    """Reduce rows of `ask` or `recommend` to their line, identifiers, predictions and features.

    Args:
        campaign: The campaign that the rows come from.
        rows: Rows with the table's columns and any that the campaign added.
        with_results: Whether to keep the measured columns too.
    """
    state = campaign.study
    measured_columns = state.measured_columns if with_results else []
    added_columns = [column for column in rows if column not in state.user_columns]
    computed_columns = [column for column in state.settings.computed if column in rows]
    for column in set(computed_columns) & set(campaign.targets):
        if rows[column].notna().all():  # Its value says all that its prediction would.
            names = {
                get_output_name(get_statistic_name(column, statistic), state.user_columns)
                for statistic in PREDICTION_STATISTICS
            }
            added_columns = [name for name in added_columns if name not in names]
    design_columns = campaign.features + computed_columns
    rows = rows[state.identifier_columns + measured_columns + added_columns + design_columns]
    rows = rows.copy()
    line_numbers = state.user_table.raw_table.line_numbers.reindex(rows.index).dropna()
    if len(line_numbers):
        rows.insert(0, get_output_name("line", state.user_columns), line_numbers.astype("Int64"))
    return to_plain_records(rows)
