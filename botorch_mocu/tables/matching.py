"""Matching the rows of new results to the rows of a table, by identifier or by label."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import count
from numbers import Integral

import numpy as np
import pandas as pd

from botorch_mocu.tables import metadata
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.errors import create_input_error
from botorch_mocu.tables.exclusions import ExclusionReason
from botorch_mocu.tables.parsing import ParsedTable

_MAX_ID_DIGITS = 100  # Python limits the length of a string that it converts to an integer.


def is_indexed_by_id(result_labels: pd.Index, id_column: Hashable, frame: pd.DataFrame) -> bool:
    """Test whether `result_labels` are values of `frame[id_column]` instead of its row labels."""
    if id_column is None or id_column in frame.index.names:
        return False
    ids = set(frame[id_column].tolist()) - set(frame.index)
    return id_column in result_labels.names or any(
        isinstance(label, str) and label in ids for label in result_labels
    )


def infer_id_column(
    table_reader: CellReader, result_columns: list[Hashable], parsed: ParsedTable
) -> Hashable:
    """Infer which ignored column among `result_columns` best identifies the rows, or None."""
    scores = {}
    for name, reason in parsed.roles.ignored.items():
        if name not in result_columns:
            continue
        column = table_reader[name]
        if reason is ExclusionReason.IDENTIFIER or _is_identifier(name, column):
            scores[name] = metadata.is_row_id_header(name), len(set(column.text))
    return max(scores, key=lambda name: (scores[name], str(name).casefold()), default=None)


def _is_identifier(name: Hashable, column: Column) -> bool:
    """Test whether `column` holds identifiers or row numbers in the majority of its rows."""
    if column.is_missing.all() or column.is_missing.mean() >= 0.5:
        return False
    values = column.parsed_numbers["value"].to_numpy() if column.is_numeric else None
    exclusion = metadata.classify_metadata_column(name, column, values)
    id_reasons = ExclusionReason.IDENTIFIER, ExclusionReason.ROW_COUNTER
    return exclusion is not None and exclusion.reason in id_reasons


def match_rows(
    table_reader: CellReader,
    result_reader: CellReader,
    id_column: Hashable,
    id_source: Hashable,
    parsed: ParsedTable,
) -> tuple[np.ndarray, pd.Index]:
    """Match each of `q` new result rows to a row of the table, or to an appended row.

    Args:
        table_reader: The table's cells.
        result_reader: The cells of the new results.
        id_column: The table's column of identifiers.
        id_source: The column of the new results that holds them, or None to match by label.
        parsed: The parsed table.

    Returns:
        The row indices, of shape `(q,)`; and the table's labels, followed by the appended rows'.
    """
    table_labels = table_reader.table.frame.index
    result_labels = result_reader.table.frame.index
    index_depth = table_labels.nlevels
    is_comparable = result_labels.nlevels == index_depth or index_depth == 1
    if not is_comparable and id_source is None:
        raise create_input_error(
            f"The table's index has {index_depth} levels, but that of the results has "
            f"{result_labels.nlevels}."
        )
    indices = table_labels.to_flat_index().get_indexer(result_labels.to_flat_index())
    if id_source is not None:
        indices = _match_by_id(table_reader[id_column], result_reader, id_source, indices, parsed)
    is_new = indices < 0
    if not is_new.any():
        return indices, table_labels
    used_labels = set(table_labels)
    next_integer = 1 + max(
        (int(label) for label in [*used_labels, *result_labels] if isinstance(label, Integral)),
        default=-1,
    )
    new_labels = []
    for label in result_labels[is_new]:
        if label in used_labels or not is_comparable:  # Its id is new, but its label is unusable.
            label = next_integer if index_depth == 1 else (next_integer, *[""] * (index_depth - 1))
            next_integer += 1
        new_labels.append(label)
    indices[is_new] = len(table_labels) + np.arange(len(new_labels))
    labels = pd.Index([*table_labels, *new_labels], tupleize_cols=index_depth > 1)
    return indices, labels.set_names(table_labels.names)


def _match_by_id(
    table_ids: Column,
    result_reader: CellReader,
    id_source: Hashable,
    label_matches: np.ndarray,
    parsed: ParsedTable,
) -> np.ndarray:
    """Refine the `q` row indices in `label_matches` by identifier. A new row has the index -1."""
    rows_by_id: dict[object, list[int]] = defaultdict(list)
    for row, text in enumerate(table_ids.text):
        rows_by_id[text].append(row)
        if text.isdecimal():  # A spreadsheet turns 007 into 7.
            rows_by_id[int(text[:_MAX_ID_DIGITS])].append(row)
    result_labels = result_reader.table.frame.index
    # The default index of a DataFrame carries no information.
    has_labels = not result_labels.equals(pd.RangeIndex(len(result_labels)))
    is_incomplete = parsed.results.isna().any(axis=1).to_numpy()
    features = parsed.values[parsed.roles.features].to_numpy()
    indices = label_matches.copy()
    is_ambiguous = np.zeros(len(result_labels), bool)
    is_blank = result_reader[id_source].is_in([""])
    used_rows: set[int] = set()
    for i, text in enumerate(result_reader[id_source].text):
        if is_blank[i]:
            continue
        integer_id = int(text[:_MAX_ID_DIGITS]) if text.isdecimal() else None
        id_rows = rows_by_id.get(text) or rows_by_id.get(integer_id, [])
        unused_rows = [row for row in id_rows if row not in used_rows]
        incomplete_rows = [row for row in unused_rows if is_incomplete[row]]
        candidate_rows = incomplete_rows or unused_rows
        if label_matches[i] in unused_rows and (has_labels or len(id_rows) == 1):
            indices[i] = label_matches[i]
        elif not id_rows or (has_labels and label_matches[i] < 0 and not incomplete_rows):
            indices[i] = -1  # A new design, or a replicate under a new label.
        elif len({tuple(features[row]) for row in candidate_rows}) == 1:
            indices[i] = candidate_rows[0]
        else:
            is_ambiguous[i] = True
        used_rows.add(indices[i])
    for is_invalid, problem in [
        (is_ambiguous, "is given twice, or names several designs of the table."),
        (is_blank & (not has_labels) & ~is_blank.all(), "must name the row."),
        ((indices >= 0) & pd.Index(indices).duplicated(), "names a row that is given twice."),
    ]:
        result_reader.record_cell_errors(id_source, is_invalid, problem)
    result_reader.raise_errors()
    return indices


def append_replicate_labels(index: pd.Index, row_indices: np.ndarray) -> pd.Index:
    """Append an unused label to `index` for a replicate of each row at `row_indices`.

    It is the next integer if the row's label is one, and is otherwise derived from that label.
    """
    labels = index.tolist()
    used_labels = set(labels)
    for label in index[row_indices].tolist():
        if isinstance(label, int):
            new_label: Hashable = 1 + max(used for used in used_labels if isinstance(used, int))
        else:
            *outer_keys, last_key = label if isinstance(label, tuple) else [label]
            names = (f"{last_key} replicate {number}" for number in count(1))
            candidates = ((*outer_keys, name) if outer_keys else name for name in names)
            new_label = next(candidate for candidate in candidates if candidate not in used_labels)
        used_labels.add(new_label)
        labels.append(new_label)
    return pd.Index(labels, tupleize_cols=index.nlevels > 1).set_names(index.names)
