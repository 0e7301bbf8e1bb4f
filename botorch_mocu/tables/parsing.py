"""Parsing a raw table into column roles and typed values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from botorch_mocu.tables import metadata
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.compositions import find_composition_columns
from botorch_mocu.tables.errors import create_input_error
from botorch_mocu.tables.exclusions import ExclusionReason
from botorch_mocu.tables.outcomes import Measurements
from botorch_mocu.tables.readings import read_results
from botorch_mocu.tables.roles import ColumnRoles, ColumnSpec, find_excluded_columns
from botorch_mocu.tables.status import STATUS_KEYWORDS
from botorch_mocu.tables.substances import (
    ColumnKind,
    find_substance_features,
    infer_column_kind,
    validate_substances,
)
from botorch_mocu.tables.table import RawTable

_CONSTANT_CHECK_ROWS = 50  # Varying columns show it within these rows, and need not be parsed.


@dataclass(frozen=True)
class ParsedTable:
    """The roles and values of a table's columns. Every frame has the raw table's row labels.

    Attributes:
        raw_table: The unparsed cells.
        roles: The role of each column.
        values: The columns in use and the numeric constants, as floats or as categories; and
            any censoring sides and error bars, under their `DetailKey`s.
        status_masks: The boolean columns `PENDING` and `FAILED`.
        remarks: Messages for the user about how the table was read.
    """

    raw_table: RawTable
    roles: ColumnRoles
    values: pd.DataFrame
    status_masks: pd.DataFrame
    remarks: tuple[str, ...] = ()

    def is_numeric(self, name: Hashable) -> bool:
        """Test whether the column `name` of `values` holds floats, as opposed to categories."""
        return not isinstance(self.values[name].dtype, pd.CategoricalDtype)

    @property
    def results(self) -> pd.DataFrame:
        """The values of the measured columns."""
        return self.values[self.roles.measured]


def parse_table(table: RawTable, spec: ColumnSpec) -> ParsedTable:
    """Resolve the column roles and parse the cells, or raise one `InputError` for all errors.

    Args:
        table: The unparsed cells.
        spec: The roles that the user has specified.
    """
    reader = CellReader(table, spec.read_as)
    _validate_spec(spec)
    frame = table.frame
    named_features = list(spec.features)
    specified = [
        *spec.targets,
        *spec.auxiliary,
        *spec.constrained,
        *spec.covariates,
        *named_features,
    ]
    non_features = (
        *spec.targets,
        *spec.auxiliary,
        *spec.covariates,
        *spec.computed,
        *spec.ignore,
        spec.id_column,
    )
    unassigned = [] if named_features else [name for name in frame if name not in non_features]
    _check_formulas(reader, specified + unassigned)

    # The errors of a column that turns out to be excluded do not matter, so they are discarded.
    trial_reader = reader.fork()
    numeric_columns = [
        name
        for name in named_features + unassigned
        if name not in spec.read_as and spec.is_numeric.get(name, reader[name].is_numeric)
    ]
    numeric_values = {
        name: trial_reader.read_numbers(name)
        for name in dict.fromkeys([*numeric_columns, *spec.constrained])
    }
    components = _find_components(reader, numeric_values, spec.targets or spec.constrained)
    zero_filled = [name for name in components if np.isnan(numeric_values[name]).any()]
    numeric_values |= {name: np.nan_to_num(numeric_values[name]) for name in zero_filled}

    def read_numeric_column(name: Hashable) -> np.ndarray:
        return numeric_values[name] if name in zero_filled else reader.read_numbers(name)

    measured = list(spec.targets) + [
        name
        for name in spec.constrained
        if name not in named_features
        and (np.isnan(numeric_values[name]).any() or not spec.has_candidates)
    ]
    if not measured:
        raise create_input_error("Nothing is measured: name a target or an outcome constraint.")
    values, status_masks = _read_measured_columns(reader, measured)
    measurements = Measurements(
        pd.DataFrame({name: values[name] for name in measured}), status_masks.any(axis=1).to_numpy()
    )

    unassigned = [name for name in unassigned if name not in measured]
    computed = [name for name in unassigned if not table.uncomputed_rows.get(name)]
    kinds = {
        name: spec.read_as.get(name) or infer_column_kind(name, reader[name])
        for name in named_features + computed
        if name not in numeric_values and spec.is_campaign
    }
    substance_features = find_substance_features(reader, kinds, numeric_values)
    required_features = [*components, *spec.read_as, *spec.required_features, *substance_features]
    ignored = find_excluded_columns(
        reader, computed, numeric_values, required_features, measurements, spec.is_campaign
    )
    features = named_features or [name for name in unassigned if name not in ignored]
    for name in spec.constrained:
        if ignored.get(name) is ExclusionReason.PLACEHOLDER:
            problem = "stands for a result that is not measured yet. Leave such cells empty."
            reader.record_cell_errors(name, ~measurements.is_measured, problem)

    substances: dict[Hashable, ColumnKind] = {}
    remarks = list(table.remarks)
    for name in features:
        if name in numeric_values and not _is_integer_category(name, numeric_values[name], spec):
            values[name] = read_numeric_column(name)
            is_empty = np.isnan(values[name])
            advice = "Write 0 if that is what it means"
        else:
            kind = kinds.get(name, "category")
            values[name] = reader.read_levels(name, check_spelling=kind == "category")
            kind, substance_remarks = validate_substances(
                reader, name, values[name], kind, is_declared=name in spec.read_as
            )
            if kind != "category":
                substances[name] = kind
            remarks += substance_remarks
            is_empty = reader[name].is_in([""])
            advice = "Write 'none' if that is what it means"
        if not named_features:
            advice += ", or leave the column out with --ignore (ignore=)"
        problem = f"needs a value, since the column is a feature. {advice}."
        if name not in spec.optional_features:
            reader.record_cell_errors(name, is_empty, problem)
    for name in (*spec.auxiliary, *spec.constrained):
        if name not in values:
            values[name] = read_numeric_column(name)
    for name in spec.covariates:
        is_numeric = name not in spec.read_as and reader[name].is_numeric
        values[name] = reader.read_numbers(name) if is_numeric else reader.read_levels(name)
    reader.raise_errors()

    if named_features:
        in_use = {*specified, *spec.computed, spec.id_column}
        ignored = {name: ExclusionReason.NOT_NAMED for name in frame if name not in in_use}
    ignored |= dict.fromkeys(spec.ignore, ExclusionReason.REQUESTED)
    for name, reason in ignored.items():  # A `Formula` of prior knowledge may use a constant.
        may_be_constant = named_features or reason is ExclusionReason.CONSTANT
        if may_be_constant and name not in values and _is_numeric_constant(trial_reader, name):
            values[name] = trial_reader.read_numbers(name)
    if zero_filled:
        remarks.append(f"Empty cells of {zero_filled} count as 0, since the rows then add up.")
    roles = ColumnRoles(
        features, measured, ignored, substances, list(spec.covariates), list(spec.computed)
    )
    return ParsedTable(
        table, roles, pd.DataFrame(values, frame.index), status_masks, tuple(remarks)
    )


def _validate_spec(spec: ColumnSpec) -> None:
    """Raise an `InputError` if `spec` gives a column conflicting roles."""
    for name in spec.features:
        if name in (*spec.targets, spec.id_column):
            raise create_input_error(f"Column {name!r} is a target or the id, not a feature.")
    for name in spec.ignore:
        if name in (*spec.targets, *spec.features):
            raise create_input_error(
                f"Column {name!r} is a target or a feature, so it cannot be ignored."
            )
    for name in spec.constrained:
        if name in spec.read_as:
            raise create_input_error(
                f"Column {name!r} has read_as = {spec.read_as[name]!r}, so it is not numeric "
                "and can be constrained only by one_of."
            )


def _check_formulas(reader: CellReader, names: Sequence[Hashable]) -> None:
    """Record an error for each workbook formula without a stored value in the named columns."""
    problem = "is a formula with no stored value. Open the workbook, and save it again."
    for name in dict.fromkeys(names):
        if rows := reader.table.uncomputed_rows.get(name):
            reader.record_cell_errors(name, reader.table.frame.index.isin(rows), problem)


def _read_measured_columns(
    reader: CellReader, measured: Sequence[Hashable]
) -> tuple[dict[Hashable, np.ndarray | pd.Categorical], pd.DataFrame]:
    """Read the `measured` columns into entries of `ParsedTable.values`, and its `status_masks`."""
    index = reader.table.frame.index
    values: dict[Hashable, np.ndarray | pd.Categorical] = {}
    for name in measured:
        values |= read_results(reader, name, STATUS_KEYWORDS)
        if rows := reader.table.merged_rows.get(name):
            problem = "is merged with the cell above. Give each row a separate result."
            reader.record_cell_errors(name, index.isin(rows) & ~np.isnan(values[name]), problem)
    status_masks = pd.DataFrame(index=index)
    for keyword in STATUS_KEYWORDS:
        masks = [reader[name].is_in([keyword], ignore_case=True) for name in measured]
        status_masks[keyword] = np.any(masks, 0)
    return values, status_masks


def _find_components(
    reader: CellReader, numeric_values: Mapping[Hashable, np.ndarray], targets: Sequence[Hashable]
) -> list[Hashable]:
    """Find the columns of a composition, if that could explain some column's blanks or zeros."""
    is_run = np.any([~reader[name].is_missing for name in targets], 0)
    # A column that is filled exactly where the targets are is an outcome.
    candidates = {
        name: values
        for name, values in numeric_values.items()
        if (is_run.all() or (reader[name].is_missing == is_run).any())
        and (reader[name].is_missing == np.isnan(values)).all()
    }
    has_blanks = any(np.isnan(values).any() for values in candidates.values())
    has_zeros = not is_run.all() and any(
        not values[~is_run].any() for values in candidates.values()
    )
    return find_composition_columns(pd.DataFrame(candidates)) if has_blanks or has_zeros else []


def _is_integer_category(name: Hashable, values: np.ndarray, spec: ColumnSpec) -> bool:
    """Test whether the `n` `values` of an inferred feature are codes, as under `ligand id`."""
    return (
        not spec.features
        and metadata.is_id_header(name)
        and name not in spec.constrained
        and not (values % 1 > 0).any()
    )


def _is_numeric_constant(reader: CellReader, name: Hashable) -> bool:
    if reader.table.frame[name][:_CONSTANT_CHECK_ROWS].map(str).nunique() != 1:
        return False
    return bool(reader[name].is_numeric and np.ptp(reader.read_numbers(name)) == 0)
