"""Source tasks for transfer learning: load earlier campaigns, and match their columns."""

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ExclusionReason, ParsedTable, RawTable, read_table
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.names import find_matching_columns, fold_word_case, split_suffix

MAX_EXTRAPOLATION = 0.25  # Of a source feature's range; beyond it, predictions are held constant.
MIN_OVERLAP = 0.1  # A smaller fraction of designs in common suggests different units.

_POSSIBLY_CONSTANT = ExclusionReason.CONSTANT, ExclusionReason.NOT_NAMED


class SourceTask:
    """An earlier campaign's table. Two are equal if their names and cells are."""

    def __init__(self, name: str, table: RawTable) -> None:
        self.name = name
        self.table = table
        cells = f"{table.separator} {table.frame.dtypes.tolist()} {table.frame.to_csv()}"
        self._digest = hashlib.sha256(cells.encode(errors="replace")).hexdigest()

    def __repr__(self) -> str:
        return f"SourceTask({self.name!r}, {self._digest})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SourceTask) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self._digest)


class SharedColumn(NamedTuple):
    """A column of a source task that the current campaign has too.

    Attributes:
        current_name: Its name in the current campaign.
        is_numeric: Whether the current campaign reads it as numbers.
        kind: Its `ColumnKind` if it is a current feature, or else None.
        constant_value: Its value if the current campaign holds it constant, or else None.
    """

    current_name: Hashable
    is_numeric: bool
    kind: Any
    constant_value: Any


def format_source_message(task_name: str, message: str) -> str:
    """Prefix `message` with the source task that it is about."""
    return f"Earlier campaign {task_name}: {message}"


def create_source_error(task_name: str, error: InputError) -> InputError:
    """Return `error` with the source task named in each of its messages."""
    return InputError(*(format_source_message(task_name, message) for message in error.messages))


def load_source_tasks(settings: Settings) -> Settings:
    """Return `settings` with each file or DataFrame of `earlier` loaded as a `SourceTask`."""
    tasks: list[SourceTask] = []
    # A source table may have any one of the targets, possibly in another unit.
    target_names = [*settings.targets, *(split_suffix(name)[0] for name in settings.targets)]
    for i, source in enumerate(settings.earlier):
        name = Path(source).name if isinstance(source, str | PathLike) else f"earlier[{i}]"
        if any(name == task.name for task in tasks):
            name += f" ({i})"
        table = None
        for target in target_names:
            with suppress(InputError):
                table = table or read_table(source, [target])
        try:
            tasks.append(SourceTask(name, table or read_table(source, settings.targets[:1])))
        except InputError as error:
            raise create_source_error(name, error) from None
    return replace(settings, earlier=tasks)


def match_column(name: Hashable, columns: pd.Index) -> Hashable | None:
    """Return the one of `columns` that `name` refers to, or None if there is not exactly one."""
    matches = find_matching_columns(name, columns) or [
        column for column in columns if find_matching_columns(column, [name])
    ]
    return matches[0] if len(matches) == 1 else None


def match_outcome_column(name: Hashable, columns: pd.Index) -> Hashable | None:
    """Match an outcome. Its unit may differ, since source predictions are standardized."""
    column = match_column(name, columns)
    return match_column(split_suffix(name)[0], columns) if column is None else column


def find_shared_columns(current: ParsedTable, source: RawTable) -> dict[Hashable, SharedColumn]:
    """Find the source columns that the `current` campaign varies or holds constant.

    Returns:
        The columns, by their names in `source`.
    """
    shared = {}
    frame = current.raw_table.frame
    roles = current.roles
    for name in frame:
        source_name = match_column(name, source.frame.columns)
        is_feature = name in roles.features
        if source_name is None or not (is_feature or name in roles.ignored):
            continue
        column = Column(frame[name])
        if is_feature:
            kind = roles.substances.get(name, "category")
            shared[source_name] = SharedColumn(name, current.is_numeric(name), kind, None)
        elif roles.ignored[name] in _POSSIBLY_CONSTANT and (
            len(set(column.text)) == 1 and not column.is_missing.any()
        ):
            value = column.values[0] if column.is_numeric else column.text[0]
            shared[source_name] = SharedColumn(name, column.is_numeric, None, value)
        source_unit = Column(source.frame[source_name]).unit
        is_numeric = source_name in shared and shared[source_name].is_numeric
        if is_numeric and column.unit and source_unit and column.unit != source_unit:
            raise InputError(
                f"Column {source_name!r} is in {source_unit}, but here in {column.unit}."
            )
    return shared


def compare_feature_ranges(
    shared: dict[Hashable, SharedColumn], source: RawTable, current_features: pd.DataFrame
) -> tuple[list[Hashable], list[str]]:
    """Find the shared columns whose source range barely overlaps the current designs.

    Returns:
        Their names in `source`, and remarks on all columns whose units seem to differ.
    """
    mismatched = []
    remarks = []
    for name in source.frame:
        if name not in shared:
            stem, unit_suffix = split_suffix(name)
            remarks += [
                f"{name!r} is not used for {feature!r}, since their units differ."
                for feature in current_features
                if unit_suffix and fold_word_case(split_suffix(feature)[0]) == fold_word_case(stem)
            ]
            continue
        if not shared[name].is_numeric or shared[name].constant_value is not None:
            continue
        source_values = pd.Series(CellReader(source).fork().read_numbers(name)).dropna()
        current_values = current_features[shared[name].current_name]
        low, high = source_values.min(), source_values.max()
        margin = MAX_EXTRAPOLATION * (high - low)
        if not margin > 0 or current_values.nunique() < 2:
            continue
        comparison = (
            f"{name!r} runs from {low:g} to {high:g}, but here from "
            f"{current_values.min():g} to {current_values.max():g}."
        )
        if current_values.between(low - margin, high + margin).mean() < MIN_OVERLAP:
            mismatched.append(name)
            remarks.append(f"{comparison} It does not guide this campaign. Check its unit.")
        elif source_values.between(current_values.min(), current_values.max()).mean() < MIN_OVERLAP:
            remarks.append(f"{comparison} Check that the units are the same.")
    return mismatched, remarks
