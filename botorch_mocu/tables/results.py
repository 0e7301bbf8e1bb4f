"""Merging new results into a table, as `Campaign.tell` does: all of them, or none."""

import difflib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from botorch_mocu.tables.cell_merging import CellMerger, find_changed_cells, restore_dtype
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.errors import create_input_error, create_unknown_name_error
from botorch_mocu.tables.exclusions import ExclusionReason
from botorch_mocu.tables.matching import (
    append_replicate_labels,
    infer_id_column,
    is_indexed_by_id,
    match_rows,
)
from botorch_mocu.tables.names import find_matching_columns, resolve_column, split_suffix
from botorch_mocu.tables.parsing import ParsedTable
from botorch_mocu.tables.table import RawTable, check_size

_MIN_TYPO_SIMILARITY = 0.75  # Above difflib's default, so that fewer new columns count as typos.


class ReplicateRequests(NamedTuple):
    """The indices of the measured rows whose label may be reused to add a replicate.

    Attributes:
        list_unconfirmed_rows: Lists the rows with an unconfirmed outlier. This fits a model.
        suggested_rows: The rows that `ask` has suggested since the last results.
    """

    list_unconfirmed_rows: Callable[[], np.ndarray]
    suggested_rows: Sequence[int]


def merge_results(
    parsed: ParsedTable,
    results: pd.DataFrame | pd.Series,
    id_column: Hashable,
    requests: ReplicateRequests,
) -> RawTable:
    """Merge new results into a copy of a table, or raise an `InputError`.

    Args:
        parsed: The table.
        results: New cells for existing or new rows. Their empty cells change nothing.
        id_column: The column that identifies the rows, or None to infer it.
        requests: The measured rows that may be replicated under their existing labels.
    """
    table = parsed.raw_table
    roles = parsed.roles
    text_columns = [name for name in roles.features if not parsed.is_numeric(name)]
    table_reader = CellReader(table, text_columns)
    results = _convert_to_frame(results, parsed)
    index_names = list(table.frame.index.names)
    if all(name in results and name not in table.frame for name in index_names):
        results = results.set_index(index_names)  # A batch read from a file has them as columns.
    sources, has_predictions = _map_result_columns(results.columns, parsed)
    if id_column is None:
        id_column = infer_id_column(table_reader, [*sources, *results.index.names], parsed)
    if id_column not in sources and is_indexed_by_id(results.index, id_column, table.frame):
        ids = results.index.get_level_values(id_column if id_column in results.index.names else 0)
        results = results.reset_index(drop=True)
        results[id_column] = ids
        sources[id_column] = [id_column]
    text_sources = [source for name in text_columns for source in sources.get(name, ())]
    result_reader = CellReader(RawTable(results), text_sources)

    id_source = sources.get(id_column, [None])[0]
    rows, labels = match_rows(table_reader, result_reader, id_column, id_source, parsed)
    is_new = rows >= len(table.frame)
    missing_features = [name for name in roles.features if name not in sources]
    if is_new.any() and missing_features:
        raise create_input_error(
            f"Row {results.index[is_new][0]} is not in the table. To add it as a new "
            f"design, give its features too; {missing_features[0]!r} is missing."
        )
    merger = CellMerger(parsed, table_reader, result_reader)
    is_replicate = _find_replicates(merger, sources, rows, parsed, requests)
    replicated_rows = rows[is_replicate]
    if len(replicated_rows):
        rows[is_replicate] = len(labels) + np.arange(len(replicated_rows))
        labels = append_replicate_labels(labels, replicated_rows)
    check_size(len(labels), len(table.frame.columns))

    columns = {}
    # A batch from `ask` must bring results. Other input may only add rows or change other cells.
    has_new_data = is_new.any() and not has_predictions
    for name in dict.fromkeys([*table.frame, *sources]):
        cells = merger.read_table_cells(name, len(labels))
        reason = roles.ignored.get(name)
        if reason is ExclusionReason.CONSTANT:
            cells[len(table.frame) :] = cells[0]
        elif name in (*roles.features, id_column) or reason is ExclusionReason.IDENTIFIER:
            cells[rows[is_replicate]] = cells[replicated_rows]
        for source in sources.get(name, ()):
            new = merger.read_result_cells(source, name)
            old = cells[rows]
            cells[rows] = merger.merge_cells(source, name, old, new, rows)
            has_result = name in roles.measured and pd.notna(new).any()
            if has_result or (not has_predictions and find_changed_cells(old, cells[rows]).any()):
                has_new_data = True
        columns[name] = restore_dtype(table.frame.get(name), cells)
    result_reader.raise_errors()
    if not has_new_data:
        raise create_input_error(
            f"The results have no value for {roles.measured}, so nothing was recorded. If they "
            "were assigned from a Series, do its labels match the rows'?"
        )
    frame = pd.DataFrame(columns).set_axis(labels).rename_axis(columns=table.frame.columns.names)
    return replace(table, frame=frame)


def _find_replicates(
    merger: CellMerger,
    sources: dict[Hashable, list[Hashable]],
    rows: np.ndarray,
    parsed: ParsedTable,
    requests: ReplicateRequests,
) -> np.ndarray:
    """Find the new results that measure an unconfirmed outlier again, under its existing label.

    An equal value may be the old result submitted twice, which must not confirm it. So it counts
    only if that replicate was suggested, and no other old result comes with it.

    Args:
        merger: The cells of the table and of the new results.
        sources: For each column, the columns of the new results that map to it.
        rows: The matched row index of each new result, of shape `(q,)`.
        parsed: The table.
        requests: The rows that may be replicated.

    Returns:
        A mask of shape `(q,)`.
    """
    is_existing = rows < len(parsed.values)
    is_repeated = np.zeros(len(rows), bool)
    is_changed = np.zeros(len(rows), bool)
    if not is_existing.any():
        return is_repeated
    clamped_rows = np.where(is_existing, rows, 0)
    for name in parsed.roles.measured:
        has_result = is_existing & parsed.values[name].notna().to_numpy()[clamped_rows]
        if not has_result.any():
            continue
        for source in sources.get(name, ()):
            old = merger.read_table_cells(name, len(parsed.values))[clamped_rows]
            new = merger.read_result_cells(source, name)
            is_repeated |= has_result & pd.notna(new)
            is_changed |= has_result & find_changed_cells(old, new)
    if is_repeated.any() and np.isin(rows[is_repeated], requests.suggested_rows).all():
        return is_repeated
    if not is_changed.any():  # Avoids fitting a model.
        return is_changed
    return is_changed & np.isin(rows, requests.list_unconfirmed_rows())


def _convert_to_frame(results: object, parsed: ParsedTable) -> pd.DataFrame:
    """Validate the type of `results`, and assign a Series to its measured column."""
    if isinstance(results, pd.Series):
        # A Series that is computed from one feature inherits its name, which is then ignored.
        measured = parsed.roles.measured
        matches = find_matching_columns(results.name, parsed.raw_table.frame.columns)
        candidates = [name for name in matches if name in measured] or measured
        if len(candidates) == 1:
            return results.to_frame(candidates[0])
    if not isinstance(results, pd.DataFrame):
        raise create_input_error(f"The results must be a DataFrame, got {type(results).__name__}.")
    return results


def _map_result_columns(
    result_columns: pd.Index, parsed: ParsedTable
) -> tuple[dict[Hashable, list[Hashable]], bool]:
    """Map the columns of new results to the table's, omitting the predictions that `ask` adds.

    Returns:
        For each existing or new column, the `result_columns` that map to it; and whether any
        of the `result_columns` are predictions.
    """
    table_columns = parsed.raw_table.frame.columns
    measured = parsed.roles.measured
    computed = parsed.roles.computed
    stems = "|".join(re.escape(str(name)) for name in measured + computed)
    probabilities = "chance_(to_work|to_beat_best|best|feasible)"
    prediction_pattern = re.compile(
        rf"(({stems})_(mean|sd|5%|95%)|score|line|kind|reason|{probabilities})_*"
    )
    sources: dict[Hashable, list[Hashable]] = {}
    has_predictions = False
    for name in result_columns:
        if name in computed:
            continue
        if name not in table_columns and prediction_pattern.fullmatch(str(name)):
            has_predictions = True
        elif find_matching_columns(name, table_columns):
            sources.setdefault(resolve_column(name, table_columns), []).append(name)
        else:
            _reject_misspelled_column(name, measured)
            sources[name] = [name]
    if not sources.keys() & set(measured) and sources.keys() - set(table_columns):
        raise create_unknown_name_error("column", measured[0], result_columns)
    return sources, has_predictions


def _reject_misspelled_column(name: Hashable, measured: list[Hashable]) -> None:
    """Raise an `InputError` if the new column `name` resembles one of the `measured` columns."""
    stem = split_suffix(name)[0].casefold()
    measured_stems = [split_suffix(column)[0].casefold() for column in measured]
    matches = difflib.get_close_matches(stem, measured_stems, n=1, cutoff=_MIN_TYPO_SIMILARITY)
    if matches:
        suggestion = measured[measured_stems.index(matches[0])]
        raise create_input_error(f"The table has no column {name!r}. Did you mean {suggestion!r}?")
