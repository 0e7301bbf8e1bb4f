"""The roles of a table's columns: those that the user specifies, and those that are inferred."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from botorch_mocu.tables import metadata, numbers, outcomes
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.errors import MAX_SEPARATE_COLUMNS, format_list
from botorch_mocu.tables.exclusions import Confidence, Exclusion, ExclusionReason
from botorch_mocu.tables.outcomes import Measurements
from botorch_mocu.tables.substances import ColumnKind
from botorch_mocu.tables.table import RawTable


@dataclass(frozen=True)
class ColumnSpec:
    """The user's specification of the columns, by their full names.

    Attributes:
        targets: The columns to be measured.
        features: The columns that describe a design. If empty, they are inferred.
        ignore: Columns that are never features.
        id_column: The column that identifies the rows.
        constrained: Numeric columns, each either filled in every row or measured.
        auxiliary: Numeric columns that are features only if they are in `features`: cost and noise.
        is_numeric: For features whose type does not depend on the cells, whether it is numeric.
        read_as: Features that are formulas, SMILES or categories, regardless of their cells.
        has_candidates: False if the table has only the rows that have been run.
        is_campaign: False for a regression, in which repeated rows and exact relations are valid.
        required_features: Columns that are features even if the others are inferred.
        covariates: Columns that are read like features, but may be empty and are not features.
        optional_features: Named features whose cells may be empty.
        computed: Columns that the settings define. The table's columns of these names are not read.
    """

    targets: Sequence[Hashable]
    features: Sequence[Hashable] = ()
    ignore: Sequence[Hashable] = ()
    id_column: Hashable | None = None
    constrained: Sequence[Hashable] = ()
    auxiliary: Sequence[Hashable] = ()
    is_numeric: Mapping[Hashable, bool] = field(default_factory=dict)
    read_as: Mapping[Hashable, ColumnKind] = field(default_factory=dict)
    has_candidates: bool = True
    is_campaign: bool = True
    required_features: Sequence[Hashable] = ()
    covariates: Sequence[Hashable] = ()
    optional_features: Sequence[Hashable] = ()
    computed: Sequence[Hashable] = ()


@dataclass(frozen=True)
class ColumnRoles:
    """The resolved roles of the columns.

    Attributes:
        features: The columns that describe a design.
        measured: The targets, followed by the constrained outcomes.
        ignored: The excluded columns, each with its reason.
        substances: The features that are formulas or SMILES, each with its kind.
        covariates: The columns that are modelled, but are not part of a design.
        computed: The columns that the settings define.
        named_substances: The categories whose structures the settings give, each with its kind.
    """

    features: list[Hashable]
    measured: list[Hashable]
    ignored: dict[Hashable, ExclusionReason]
    substances: dict[Hashable, ColumnKind] = field(default_factory=dict)
    covariates: list[Hashable] = field(default_factory=list)
    computed: list[Hashable] = field(default_factory=list)
    named_substances: dict[Hashable, ColumnKind] = field(default_factory=dict)


def find_excluded_columns(
    reader: CellReader,
    columns: Sequence[Hashable],
    numeric_values: Mapping[Hashable, np.ndarray],
    required_features: Sequence[Hashable],
    measurements: Measurements,
    is_campaign: bool,
) -> dict[Hashable, ExclusionReason]:
    """Find the columns that are not features, and record an error if that is too uncertain.

    Args:
        reader: The table's cells, and the collector of errors.
        columns: The columns without a specified role.
        numeric_values: The values of the numeric columns, each of shape `(n,)`.
        required_features: Columns that are never excluded.
        measurements: The results so far.
        is_campaign: See `ColumnSpec`.

    Returns:
        The reason for each excluded column.
    """
    exclusions = {}
    for name in columns:
        if name in required_features:
            continue
        values = numeric_values.get(name)
        if exclusion := _classify_column(reader, name, values, measurements, is_campaign):
            exclusions[name] = exclusion
    if len(exclusions) == len(columns):  # Then a counter or a target's copy is the only variable.
        exclusions = {
            name: exclusion
            for name, exclusion in exclusions.items()
            if exclusion.reason not in (ExclusionReason.ROW_COUNTER, ExclusionReason.TARGET_COPY)
        }
    features = [name for name in columns if name not in exclusions]
    uncertain_columns = [
        name
        for name, exclusion in exclusions.items()
        if exclusion.confidence is not Confidence.CERTAIN
    ]
    repeated_ids = [
        name
        for name in features
        if (metadata.is_row_id_header(name) or metadata.is_id_header(name))
        and name not in required_features
        and not (name in numeric_values and (numeric_values[name] % 1 > 0).any())
    ]
    if not is_campaign or not (uncertain_columns or repeated_ids):
        return {name: exclusion.reason for name, exclusion in exclusions.items()}

    def encode_column(name: Hashable) -> np.ndarray:
        """Number the distinct cells from 1, with 0 for NaN."""
        cells = numeric_values[name] if name in numeric_values else reader[name].text
        return pd.factorize(cells)[0] + 1

    design_codes = np.zeros(len(reader.table.frame), int)
    for name in features:
        if name not in repeated_ids:
            design_codes = _combine_codes(design_codes, encode_column(name))
    for name in repeated_ids:
        # Replicates may have one identifier, which then adds no information to the features.
        id_codes = encode_column(name)
        refined_codes = _combine_codes(design_codes, id_codes)
        is_redundant = refined_codes.max() == design_codes.max()
        is_unique = design_codes.max() < id_codes.max() / metadata.MIN_UNIQUE_FRACTION
        if id_codes.max() > 2 and is_redundant and is_unique:
            exclusions[name] = Exclusion(ExclusionReason.IDENTIFIER)
        else:
            design_codes = refined_codes
    problems = {}
    for name in uncertain_columns:
        reason, confidence = exclusions[name]
        refined_codes = _combine_codes(design_codes, encode_column(name))
        if refined_codes.max() > design_codes.max():
            rows = _format_merged_rows(reader.table, design_codes, refined_codes)
            problems[name] = f"({reason}), but without it {rows} would be one design"
        elif confidence is Confidence.AMBIGUOUS:
            problems[name] = f"({reason}), but it may be one"
    reader.errors += _format_role_errors(problems)
    return {name: exclusions[name].reason for name in columns if name in exclusions}


def _combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the distinct pairs of two arrays of `n` nonnegative codes, from 0."""
    return pd.factorize(first * (second.max(initial=0) + 1) + second)[0]


def _format_merged_rows(
    table: RawTable, design_codes: np.ndarray, refined_codes: np.ndarray
) -> str:
    """Format two rows that are equal in the `n` `design_codes` but not in the `refined_codes`."""
    codes = pd.Series(design_codes).iloc[np.unique(refined_codes, return_index=True)[1]]
    indices = codes.index[codes == codes[codes.duplicated()].iloc[0]][:2]
    return table.format_rows(table.frame.index[indices].tolist())


def _format_role_errors(problems: Mapping[Hashable, str]) -> list[str]:
    """Report the columns of uncertain role: a line for each of a few, or one line for many."""
    if len(problems) <= MAX_SEPARATE_COLUMNS:
        return [
            f"Column {name!r} does not look like a feature {problem}. Leave it out with --ignore "
            f"{str(name)!r} (ignore=), or use it by naming every feature with --feature "
            "(features=)."
            for name, problem in problems.items()
        ]
    columns = format_list([f"{name!r} {problem}" for name, problem in problems.items()], "; ")
    return [
        f"{len(problems):,} columns do not look like features. Leave them out with --ignore "
        f"(ignore=), or name every feature with --feature (features=). Columns: {columns}."
    ]


def _classify_column(
    reader: CellReader,
    name: Hashable,
    values: np.ndarray | None,
    measurements: Measurements,
    is_campaign: bool,
) -> Exclusion | None:
    """Infer why a column is not a feature. `values` has shape `(n,)`, or is None for text."""
    column = reader[name]
    is_empty = column.is_missing | column.is_in(numbers.SPREADSHEET_ERRORS)
    if is_empty.all():
        return Exclusion(ExclusionReason.EMPTY)
    metadata_exclusion = metadata.classify_metadata_column(name, column, values)
    if metadata_exclusion and metadata_exclusion.confidence is Confidence.CERTAIN:
        return metadata_exclusion
    if exclusion := outcomes.classify_by_missingness(is_empty, measurements):
        # In text, "-" may be a category level that every candidate happens to have.
        if values is None and (is_empty & ~column.is_in([""]) & measurements.is_measured).any():
            return exclusion._replace(confidence=Confidence.LIKELY)
        return exclusion
    cells = column.text if values is None else values
    if (cells == cells[0]).all():
        return Exclusion(ExclusionReason.CONSTANT)
    if values is None:
        return _classify_text_column(reader, name, is_empty, metadata_exclusion)
    if is_campaign:
        return outcomes.classify_by_values(name, values, measurements) or metadata_exclusion
    return metadata_exclusion


def _classify_text_column(
    reader: CellReader, name: Hashable, is_empty: np.ndarray, metadata_exclusion: Exclusion | None
) -> Exclusion | None:
    """Record errors for text that is meant as times or numbers; else keep `metadata_exclusion`."""
    column = reader[name]
    is_time = column.matches_pattern(numbers.TIME_OR_RATIO_PATTERN) and (
        metadata_exclusion or column.matches_pattern(numbers.TIME_PATTERN)
    )
    is_unnamed_identifier = (
        metadata_exclusion
        and metadata_exclusion.reason is ExclusionReason.IDENTIFIER
        and not metadata.has_id_word(name)
    )
    if is_time:
        problem = "is a time, not a number"
    elif is_unnamed_identifier and column.matches_pattern(numbers.MALFORMED_NUMBER_PATTERN):
        problem = "is not a number"
    else:
        return metadata_exclusion
    advice = "Write a plain one, or leave the column out with --ignore (ignore=)."
    is_invalid = ~is_empty & column.parsed_numbers["value"].isna()
    reader.record_cell_errors(name, is_invalid, f"{problem}. {advice}")
    return Exclusion(ExclusionReason.NOT_NUMBERS) if is_invalid.any() else metadata_exclusion
