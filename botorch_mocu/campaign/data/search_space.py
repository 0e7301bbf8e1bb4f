"""Build a `ParameterSpace` from a campaign's ranges, and convert between its points and rows."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.columns import INACTIVE_LEVEL
from botorch_mocu.campaign.data.computed import add_computed_columns
from botorch_mocu.campaign.data.constraints import (
    check_category_levels,
    describe_conflict,
    list_input_constraints,
)
from botorch_mocu.campaign.data.space_rules import (
    GRID_RTOL,
    ConstraintBuilder,
    find_allowed_values,
    get_feature_values,
)
from botorch_mocu.campaign.domain import (
    CardinalityConstraint,
    Constraint,
    FeatureRange,
    IntervalRange,
    MembershipConstraint,
    to_category_levels,
)
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.space.parameter_constraints import EmptySpaceError
from botorch_mocu.space.parameter_space import ParameterSpace
from botorch_mocu.space.parameters import (
    ChoiceParameter,
    Parameter,
    RangeParameter,
    ZeroOrRangeParameter,
)
from botorch_mocu.tables import ParsedTable

DEFAULT_MIN_NONZERO_FRACTION = 0.01  # Of its range, for an amount that may have to be present.
NUM_DIAGNOSIS_SAMPLES = 256  # Fewer than for candidates, since any one point ends the test.
# A sample may miss a context, so each is combined with this many points. Some are feasible.
NUM_CONTEXT_ANCHORS = 4


def generate_points(
    table: ParsedTable, settings: Settings, seed: int
) -> tuple[ParameterSpace, np.ndarray]:
    """Build the space of the ranges, and enumerate or sample `k x p` of its points.

    Raises:
        InputError: If it is empty. The message names the constraints that conflict.
    """
    constraints = list_input_constraints(settings, table.roles.measured)
    # The table's rows come later, so this reports a computed column that lacks a range.
    add_computed_columns(table, settings)

    def is_empty(subset: Sequence[Constraint]) -> bool:
        try:
            build_search_space(settings, subset).generate_candidates(NUM_DIAGNOSIS_SAMPLES, seed)
        except EmptySpaceError:
            return True
        return False

    try:
        space = build_search_space(settings, constraints)
        return space, space.generate_candidates(POLICY.num_initial_samples, seed)
    except EmptySpaceError as error:
        raise InputError(f"{error} {describe_conflict(constraints, is_empty)}".strip()) from None


def build_search_space(settings: Settings, constraints: Sequence[Constraint]) -> ParameterSpace:
    """Build the space that the ranges and the input `constraints` define.

    Parameters are sorted by name, so that the order of `settings.ranges` has no effect.
    """
    parameters = {
        name: _build_parameter(_exclude_traces(name, settings), name in settings.read_as)
        for name in sorted(settings.ranges, key=str)
    }
    for constraint in settings.simple_constraints:
        if isinstance(constraint, MembershipConstraint):
            parameter = parameters.get(constraint.column)
            if parameter and not parameter.is_numeric:
                levels = get_feature_values(parameter, parameter.grid)
                check_category_levels(constraint.column, constraint.values, levels)
    other_constraints = []
    for constraint in constraints:
        if isinstance(constraint, MembershipConstraint) and constraint.column in parameters:
            name = constraint.column
            parameters[name] = _restrict_parameter(parameters[name], constraint.values)
        else:
            other_constraints.append(constraint)
    active_parameters = {name: parameters[name] for name in settings.activity_conditions}
    parameters |= {name: _add_inactive_value(p) for name, p in active_parameters.items()}
    builder = ConstraintBuilder(parameters, settings)
    for name, parameter in active_parameters.items():
        builder.add_activity(name, parameter)
    for constraint in other_constraints:
        builder.add_constraint(constraint)
    return ParameterSpace(parameters, builder.build_constraints())


def _exclude_traces(name: Hashable, settings: Settings) -> FeatureRange:
    """Return the range of a feature, with a `min_nonzero` if a trace could count as present."""
    feature_range = settings.parsed_ranges[name]
    is_counted = any(
        isinstance(c, CardinalityConstraint) and c.limits.lower > 0 and name in c.columns
        for c in settings.simple_constraints
    )
    if not (is_counted and isinstance(feature_range, IntervalRange) and feature_range.low == 0):
        return feature_range
    if feature_range.step or feature_range.min_nonzero:
        return feature_range
    return replace(feature_range, min_nonzero=DEFAULT_MIN_NONZERO_FRACTION * feature_range.high)


def _add_inactive_value(parameter: Parameter) -> Parameter:
    """Extend a parameter by the value that stands for an inactive factor, unless it has that."""
    if isinstance(parameter, ChoiceParameter) and not parameter.is_numeric:
        return ChoiceParameter((INACTIVE_LEVEL, *parameter.values), is_numeric=False)
    if len(find_allowed_values(parameter, [0])):
        return parameter
    if isinstance(parameter, RangeParameter) and parameter.low * parameter.high > 0:
        return ZeroOrRangeParameter(parameter)
    return ChoiceParameter(tuple(sorted([0, *parameter.to_user_values(parameter.grid)])), True)


def _build_parameter(feature_range: FeatureRange, is_categorical: bool) -> Parameter:
    if isinstance(feature_range, IntervalRange):
        low = feature_range.low
        high = feature_range.high
        is_log = feature_range.log
        if is_log is None:
            is_log = feature_range.step is None and 0 < POLICY.log_scale_ratio * low <= high
        step = feature_range.step
        if feature_range.min_nonzero is None:
            return RangeParameter(low, high, step, is_log)
        low = feature_range.min_nonzero
        if step:
            grid = RangeParameter(0, high, step)
            low = float(grid.round_values(np.array(low), offset=1 - GRID_RTOL))
            if low + step > high:
                return ChoiceParameter((0, low) if low >= feature_range.min_nonzero else (0,), True)
        return ZeroOrRangeParameter(RangeParameter(low, high, step, is_log))
    if feature_range.is_numeric and not is_categorical:
        return ChoiceParameter(tuple(sorted(feature_range.values)), is_numeric=True)
    value_by_level = dict(zip(feature_range.category_levels, feature_range.values, strict=True))
    values = tuple(value_by_level[key] for key in sorted(value_by_level))
    return ChoiceParameter(values, is_numeric=False)


def _restrict_parameter(parameter: Parameter, values: Sequence[object]) -> ChoiceParameter:
    """Keep those of the user's `values` that `parameter` has."""
    kept_values = parameter.to_user_values(find_allowed_values(parameter, values))
    if not len(kept_values):
        raise EmptySpaceError
    is_array = isinstance(kept_values, np.ndarray)
    return ChoiceParameter(
        tuple(np.asarray(kept_values).tolist() if is_array else kept_values), parameter.is_numeric
    )


def add_context_points(space: ParameterSpace, points: np.ndarray, settings: Settings) -> np.ndarray:
    """Extend `n x p` points by their projections to the target fidelity, and by every context."""
    if not settings.context_columns:
        return points
    projections = points.copy()
    for name, value in settings.target_fidelity.items():
        j = space.names.index(name)
        targets = find_allowed_values(space.parameters[j], [value])
        if not len(targets):
            raise InputError(f"target_fidelity {value!r} is not in the range of {name!r}.")
        projections[:, j] = targets[0]
    columns = [space.names.index(name) for name in settings.contexts]
    if math.prod(space.parameters[j].num_values for j in columns) > POLICY.max_contexts:
        raise InputError(
            f"The ranges of the contexts {settings.contexts} need values or a step, and at most "
            f"{POLICY.max_contexts:,} combinations."
        )
    contexts = np.array(list(product(*(space.parameters[j].grid for j in columns))))
    anchors = projections[:: 1 + len(points) // NUM_CONTEXT_ANCHORS]
    crossed = np.repeat(anchors, len(contexts), axis=0)
    crossed[:, columns] = np.tile(contexts, (len(anchors), 1))
    added = np.concatenate([projections, crossed])
    return np.unique(np.concatenate([points, added[space.is_feasible(added)]]), axis=0)


def get_log_flags(space: ParameterSpace) -> dict[Hashable, bool]:
    """Return whether each interval is log-scaled. `Encoding` infers that for discrete numbers."""
    return {
        name: parameter.is_log
        for name, parameter in zip(space.names, space.parameters, strict=True)
        if not isinstance(parameter, ChoiceParameter)
    }


def _get_level_index(parameter: Parameter) -> pd.Index:
    assert isinstance(parameter, ChoiceParameter)
    return pd.Index(to_category_levels(parameter.values), dtype=object)


def convert_points_to_features(space: ParameterSpace, points: np.ndarray) -> pd.DataFrame:
    """Convert `n x p` points of `space` to parsed features: floats and category levels."""
    columns = zip(space.names, space.parameters, points.T, strict=True)
    return pd.DataFrame({name: get_feature_values(parameter, x) for name, parameter, x in columns})


def convert_features_to_points(space: ParameterSpace, features: pd.DataFrame) -> np.ndarray:
    """Convert parsed rows to `n x p` points of `space`, dropping the rows that are not in it."""
    points = np.zeros((len(features), len(space.names)))
    is_on_grid = np.ones(len(features), bool)
    for j, (name, parameter) in enumerate(zip(space.names, space.parameters, strict=True)):
        if parameter.is_numeric:
            x = features[name].to_numpy(float)
        else:
            x = _get_level_index(parameter).get_indexer(features[name].astype(object)).astype(float)
        points[:, j] = parameter.round_values(x, high_precision=True)
        is_on_grid &= np.isclose(points[:, j], x, rtol=GRID_RTOL, atol=0)
    return points[is_on_grid & space.is_feasible(points)]


def append_points(table: ParsedTable, space: ParameterSpace, points: np.ndarray) -> ParsedTable:
    """Return `table` with one unmeasured row appended for each of the `n x p` `points`."""
    frame = table.raw_table.frame
    new_index = pd.Index([f"new {len(frame)}.{i}" for i in range(len(points))])

    def append_rows(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
        old = old.set_axis(old.index.to_flat_index())
        new = new.set_axis(new_index)
        return pd.concat([old, new]) if len(old) else new.reindex(columns=old.columns)

    categorical_columns = [name for name in space.names if not table.is_numeric(name)]
    values = append_rows(
        table.values.astype(dict.fromkeys(categorical_columns, object)),
        convert_points_to_features(space, points),
    )
    new_cells = space.to_frame(points)
    cells = append_rows(frame, new_cells)
    integer_columns = new_cells.select_dtypes("integer").columns
    for name in integer_columns.difference(categorical_columns, sort=False):
        if not (values[name] % 1).any():
            cells[name] = values[name].to_numpy().astype(int)
    new_masks = pd.DataFrame(False, new_index, table.status_masks.columns)
    return replace(
        table,
        raw_table=replace(table.raw_table, frame=cells),
        values=values.astype(dict.fromkeys(categorical_columns, "category")),
        status_masks=append_rows(table.status_masks, new_masks),
    )
