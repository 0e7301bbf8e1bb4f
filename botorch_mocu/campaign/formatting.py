"""Designs as the DataFrames that `Campaign` returns: the user's columns, then predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.output_names import (
    MOMENT_STATISTICS,
    get_output_name,
    get_statistic_name,
)
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.feasibility import FeasibilityModel
from botorch_mocu.campaign.surrogate.predictor import Predictor
from botorch_mocu.tables import ExclusionReason

_DESIGN_METADATA = ExclusionReason.CONSTANT, ExclusionReason.IDENTIFIER


def predict_columns(
    data: TrainingData,
    surrogate: Predictor | None,
    feasibility_model: FeasibilityModel | None,
    designs: np.ndarray,
) -> dict[str, Any]:
    """Compute the means, sds and applicable probabilities of `designs`, by output column.

    Without a `surrogate`, the columns that need one are NaN.
    """
    columns: dict[str, Any]
    if surrogate is None:
        columns = {
            get_statistic_name(name, statistic): np.nan
            for name in data.output_columns
            for statistic in MOMENT_STATISTICS
        }
    else:
        columns = surrogate.predict(data.X[designs])
    if feasibility_model:
        log_probability = feasibility_model.compute_log_probability(data.encoded_X[designs])
        columns["chance_to_work"] = log_probability.exp().numpy()
    if data.outcome_constraints:
        if surrogate is None:
            columns["chance_feasible"] = np.full(len(designs), np.nan)
        else:
            columns["chance_feasible"] = surrogate.compute_constraint_probability(data.X[designs])
    return columns


def format_rows(
    data: TrainingData, positions: np.ndarray, added_columns: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the rows at `positions`, with numeric text parsed and `added_columns` appended."""
    table = data.table
    rows = table.raw_table.frame.iloc[positions]
    columns = dict(rows.items())
    for name in filter(table.is_numeric, table.roles.features + data.measured_columns):
        kept_dtype_kinds = "f" if name in data.measured_columns else "fiub"
        if rows[name].dtype.kind not in kept_dtype_kinds or rows[name].hasnans:
            columns[name] = table.values[name].to_numpy()[positions]
    for name, is_inactive in data.inactive_rows.items():
        columns[name] = pd.Series(columns[name], rows.index).mask(is_inactive[positions])
    for name in table.roles.computed:
        columns[name] = table.values[name].to_numpy()[positions]
    user_columns = list(columns)
    for name, values in added_columns.items():
        columns[get_output_name(name, user_columns)] = values
    return pd.DataFrame(columns, rows.index)


def format_suggestions(
    data: TrainingData, settings: Settings, designs: np.ndarray, added_columns: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the row to run for each of `designs`, with `added_columns` appended.

    A replicate without an open row has the label and the design of a measured row, but not its
    results, notes or dates.
    """
    positions = data.get_rows_to_run(designs)
    suggestions = format_rows(data, positions, added_columns)
    is_open = data.is_open_row[positions]
    if not is_open.all():
        roles = data.table.roles
        design_columns = {*roles.features, *roles.computed, settings.id, settings.cost}
        design_columns |= {
            name for name, reason in roles.ignored.items() if reason in _DESIGN_METADATA
        }
        for name in data.table.raw_table.frame:
            if name not in design_columns:
                suggestions[name] = suggestions[name].where(is_open)
    return suggestions
