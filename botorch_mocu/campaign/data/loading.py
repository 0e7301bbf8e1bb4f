"""Load and parse a table according to a campaign's settings."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from os import PathLike

import pandas as pd

from botorch_mocu.campaign.data.computed import clear_inactive_factors
from botorch_mocu.campaign.data.range_kinds import (
    get_declared_levels,
    infer_range_kinds,
    infer_structure_kinds,
)
from botorch_mocu.campaign.domain import DiscreteRange, LinearConstraint, MembershipConstraint
from botorch_mocu.campaign.settings import Settings, to_column_list
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ColumnSpec, ParsedTable, RawTable, parse_table, read_table
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import parse_booleans
from botorch_mocu.tables.errors import create_unknown_name_error
from botorch_mocu.tables.status import FAILED, PENDING


def load_table(source: pd.DataFrame | str | PathLike[str], settings: Settings) -> RawTable:
    """Load the cells of a campaign's table, without its title, units and summary rows."""
    return read_table(
        source,
        list_expected_columns(settings),
        allow_empty=bool(settings.ranges),
        sheet_name=settings.sheet,
        declared_levels=get_declared_levels(settings),
    )


def list_expected_columns(settings: Settings) -> list[Hashable]:
    """List the columns that identify the header row: the measured targets, and the id."""
    constrained = [
        name for constraint in settings.parsed_constraints for name in constraint.columns
    ]
    outcomes = [name for name in constrained if name not in (*settings.computed, *settings.ranges)]
    return (settings.measured_targets or outcomes) + to_column_list(settings.id)


def get_noise_sources(
    settings: Settings, measured_columns: list[Hashable]
) -> dict[Hashable, float | Hashable]:
    """Return each measured column's noise sd or its sd column; empty if the noise is inferred."""
    noise = settings.noise
    if noise is not None and not isinstance(noise, Mapping):
        noise = {measured_columns[0]: noise}
    for column in noise or ():
        if column not in measured_columns:
            raise create_unknown_name_error("measured column", column, measured_columns)
    if noise and len(noise) < len(measured_columns):
        raise InputError(f"Give the noise of each of {measured_columns}, by name, or of none.")
    return dict(noise or {})


def parse_campaign_table(table: RawTable, settings: Settings) -> ParsedTable:
    """Assign column roles and parse the cells. The names in `settings` must be resolved."""
    _check_objectives(settings)
    spec = _build_column_spec(settings, table.frame.columns)
    parsed = parse_table(_parse_boolean_columns(table, settings), spec)
    _check_constraints(settings, parsed.roles.measured)
    named_substances = infer_structure_kinds(settings)
    parsed = replace(parsed, roles=replace(parsed.roles, named_substances=named_substances))
    parsed = clear_inactive_factors(parsed, settings)
    for name in spec.required_features:
        if name not in parsed.roles.features:
            raise InputError(f"Column {name!r} is set for each run, so it cannot have empty cells.")
    if settings.ranges:  # The rows are runs, not candidates, so one without a result is pending.
        is_blank = parsed.results.isna().all(axis=1) & ~parsed.status_masks[FAILED]
        parsed.status_masks[PENDING] |= is_blank
    return parsed


def _check_objectives(settings: Settings) -> None:
    """Check that `objective_weights` and `reference_point` name each objective, and no other."""
    objectives = [name for name in settings.targets if name not in settings.windows]
    for key in ("objective_weights", "reference_point"):
        values = getattr(settings, key)
        for name in values:
            if name not in objectives:
                raise InputError(
                    f"{key} names {name!r}, which is not one of the objectives {objectives}."
                )
        for name in objectives:
            if values and name not in values:
                raise InputError(f"{key} needs a value for {name!r} too.")
    if settings.reference_point and not (any(settings.signs) and len(objectives) > 1):
        raise InputError("reference_point needs several targets to trade off.")
    for name, distance in settings.reference_point.items():
        if name in settings.match and distance <= 0:
            raise InputError(
                f"The reference_point of {name!r} is a distance, so it must be positive."
            )


def _build_column_spec(settings: Settings, columns: pd.Index) -> ColumnSpec:
    """Collect the column roles that `settings` declares, and check that they are consistent."""
    ranges = settings.parsed_ranges
    set_members = [column for columns in settings.feature_sets for column in columns]
    features = to_column_list([*ranges, *settings.features, *set_members])
    required_features = settings.context_columns + settings.batch_constant
    if features:
        features = to_column_list([*features, *required_features])
    for name in features:
        if name in settings.covariates:
            raise InputError(f"Column {name!r} is a covariate, so it joins every feature set.")
        if ranges and name not in ranges:
            raise InputError(f"The feature {name!r} needs a range too.")
    noise = settings.noise.values() if isinstance(settings.noise, Mapping) else [settings.noise]
    sd_columns = [source for source in noise if isinstance(source, str)]
    for name in features:
        if name in sd_columns:
            raise InputError(f"Column {name!r} is a target's noise, not a feature.")
    constrained_columns = [
        name
        for constraint in settings.simple_constraints
        if not isinstance(constraint, MembershipConstraint)
        for name in constraint.columns
        if name not in (*settings.computed, *settings.targets)
    ]
    for constraint in settings.simple_constraints:
        for name in set(constraint.columns) & set(settings.covariates):
            raise InputError(f"Column {name!r} is a covariate, so it cannot be constrained.")
    for name in constrained_columns:
        if name in ranges and not ranges[name].is_numeric:
            raise InputError(f"Column {name!r} is a category, so it is constrained by one_of.")
    for name, kind in settings.read_as.items():
        if name in ranges and not isinstance(ranges[name], DiscreteRange):
            raise InputError(f"Column {name!r} has read_as = {kind!r}, so its range needs values.")
    has_cost_column = settings.cost in columns and settings.cost not in settings.computed
    return ColumnSpec(
        settings.measured_targets,
        features,
        settings.ignore,
        settings.id,
        constrained=to_column_list(constrained_columns),
        auxiliary=sd_columns + ([settings.cost] if has_cost_column else []),
        is_numeric={name: feature_range.is_numeric for name, feature_range in ranges.items()},
        read_as=infer_range_kinds(settings)
        | settings.read_as
        | dict.fromkeys(settings.structures, "category"),
        has_candidates=not ranges,
        required_features=required_features,
        optional_features=list(settings.activity_conditions),
        computed=list(settings.computed),
        covariates=settings.covariates,
    )


def _check_constraints(settings: Settings, measured_columns: list[Hashable]) -> None:
    """Reject constraints that the roles of their columns do not support."""
    for constraint in settings.parsed_constraints:
        is_simple_bound = (
            isinstance(constraint, LinearConstraint)
            and len(constraint.columns) == 1
            and constraint.limits.equals is None
        )
        for column in constraint.columns:
            if column in measured_columns and not is_simple_bound:
                raise InputError(
                    f"Column {column!r} has empty cells, so it is an outcome, and takes only "
                    "at_least and at_most, without a condition."
                )
    memberships = [c for c in settings.simple_constraints if isinstance(c, MembershipConstraint)]
    for conditions in (memberships, *settings.activity_conditions.values()):
        for name in settings.list_dependencies(n for c in conditions for n in c.columns):
            if settings.ranges and name not in settings.ranges:
                raise InputError(f"The constrained column {name!r} needs a range too.")


def _parse_boolean_columns(table: RawTable, settings: Settings) -> RawTable:
    """Convert each column with a Boolean range from text, such as yes and no, to Booleans."""
    for name, feature_range in settings.parsed_ranges.items():
        if isinstance(feature_range, DiscreteRange) and feature_range.is_boolean:
            reader = CellReader(table)
            booleans = parse_booleans(reader[name].text)
            is_optional = reader[name].is_missing & (name in settings.activity_conditions)
            is_invalid = pd.isna(booleans) & ~is_optional
            reader.record_cell_errors(name, is_invalid, "is neither true nor false.")
            reader.raise_errors()
            table = replace(table, frame=table.frame.copy())
            cells = booleans.astype(bool)
            table.frame[name] = booleans if is_optional.any() else cells
    return table
