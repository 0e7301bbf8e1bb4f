"""Computed columns and inactive factors, in a parsed table."""

from dataclasses import replace

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.columns import DesignColumns
from botorch_mocu.campaign.descriptions import format_exact
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ParsedTable
from botorch_mocu.tables.cells import MAX_NUMBER, CellReader

COPY_RTOL = 5e-3  # A table may show a computed column, rounded to three digits.


def clear_inactive_factors(table: ParsedTable, settings: Settings) -> ParsedTable:
    """Give each inactive factor one value, so that it makes no new design.

    Raises:
        InputError: If an active factor has an empty cell.
    """
    if not settings.activity_conditions:
        return table
    columns = DesignColumns.from_table(table, settings)
    reader = CellReader(table.raw_table)
    values = table.values.copy()
    for name in settings.activity_conditions:
        is_empty = values[name].isna() if table.is_numeric(name) else values[name] == ""
        problem = "needs a value, since its active_when holds in this row."
        reader.record_cell_errors(name, is_empty & columns.is_active(name), problem)
        values[name] = columns[name] if table.is_numeric(name) else pd.Categorical(columns[name])
    reader.raise_errors()
    return replace(table, values=values)


def add_computed_columns(table: ParsedTable, settings: Settings) -> ParsedTable:
    """Return `table` with the computed columns among its `values`."""
    if not settings.computed:
        return table
    _check_inputs(table, settings)
    columns = DesignColumns.from_table(table, settings)
    values = table.values.copy()
    reader = CellReader(table.raw_table)
    for name in settings.computed:
        values[name] = columns[name]
        is_invalid = ~(np.abs(columns[name]) < MAX_NUMBER)
        if is_invalid.any():
            location = describe_inputs(columns, name, int(is_invalid.argmax()), settings)
            raise InputError(f"computed.{name} is not a finite number at {location}.")
        if name in table.raw_table.frame:
            differs = np.abs(reader.read_numbers(name) - columns[name]) > COPY_RTOL * np.abs(
                columns[name]
            )
            problem = f"differs from computed.{name}. Correct one of them, or rename the column."
            reader.record_cell_errors(name, differs, problem)
    reader.raise_errors()
    return replace(table, values=values)


def describe_inputs(columns: DesignColumns, name: object, row: int, settings: Settings) -> str:
    """Write the values that the column `name` depends on, in one row."""
    names = settings.list_dependencies([name])
    cells = [f"{column} = {format_exact(columns[column].tolist()[row])}" for column in names]
    return ", ".join(cells) or "any design"


def _check_inputs(table: ParsedTable, settings: Settings) -> None:
    """Reject computed columns that depend on something which is unknown before a run."""
    roles = table.roles
    for name in settings.computed:
        needs_features = bool(settings.ranges) or name in settings.targets
        for column in settings.list_dependencies([name]):
            if column in roles.measured or column in roles.covariates:
                raise InputError(
                    f"computed.{name} uses {column!r}, which is not known until a run is made."
                )
            is_constant = not settings.ranges and table.raw_table.frame[column].nunique() == 1
            if needs_features and column not in roles.features and not is_constant:
                raise InputError(f"computed.{name} uses {column!r}, which must then be a feature.")
