"""Removal of margin rows, which are not designs: units, ranges, summaries and footnotes."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cached_property

import numpy as np
import pandas as pd

from botorch_mocu.tables import numbers
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.errors import create_input_error
from botorch_mocu.tables.names import find_matching_columns, normalize_text, split_suffix
from botorch_mocu.tables.range_rows import RangeRows, find_range_rows
from botorch_mocu.tables.status import STATUS_KEYWORDS
from botorch_mocu.tables.table import RawTable

_MAX_MARGIN_ROWS = 16  # Bounds the search for a footer, which tries each possible first row.
_SAMPLE_ROW_COUNT = 2000  # Enough rows to show the form of a design, at a bounded cost.
_MIN_SUMMARIZED_ROWS = 3  # A design may equal a statistic of fewer rows by coincidence.
_MAX_ORDINAL_LEVELS = 5  # In a column with so few distinct cells, "Average" may be a setting.

_SUMMARY_LABEL = re.compile(
    r"((grand |sub-?|overall )?(total|sum|average|mean|median)s?|avg\.?|variance"
    r"|(std?|standard)\.? ?(dev|deviation|err|error)\.?[sp]?)( \(.*\))? ?[:=]?",
    re.I,
)
# These also name people, category levels and elements.
_WEAK_SUMMARY_LABEL = re.compile(
    r"(max|min)(imum)?\.?:?|(std|sd|sem?|rsd|cv|count|range|n|var):?", re.I
)
# A column with such category levels may also have "mean" or "max" as one.
_RELATED_LEVEL = re.compile(
    f"{_SUMMARY_LABEL.pattern}|(max|min)(imum)?|low|medium|high|first|last|mode|rms", re.I
)
# For each pattern of a label, the columns of `_compute_statistics` that it may denote.
_STATISTICS_BY_LABEL = {
    r"average|avg|mean": ["mean"],
    r"median": ["median"],
    r"total|sum": ["sum", "count"],
    r"err|^se": ["sem"],
    r"var": ["var", "population_var"],
    r"rsd|cv": ["cv", "cv_percent"],
    r"dev|^st?d": ["std", "population_std"],
    r"max": ["max"],
    r"min": ["min"],
    r"range": ["range"],
    r"": ["count"],
}


class _MarginKind(StrEnum):
    """The content of a margin row. The values are shown to the user."""

    UNITS = "units"
    RANGE = "a bound or the step of the ranges"
    SUMMARY = "a summary"
    NOTE = "a note"
    AMBIGUOUS = "either a summary or a design"


def remove_margin_rows(
    table: RawTable,
    targets: Sequence[Hashable],
    declared_levels: Mapping[Hashable, Collection[str]],
) -> RawTable:
    """Remove the rows that are not designs, or raise an `InputError` if that is ambiguous.

    Args:
        table: The cells under the header.
        targets: The full names of the target columns.
        declared_levels: By the user's name for a column, category levels, which never label a
            margin row.

    Returns:
        The table without those rows, with a remark for each.
    """
    if len(table.frame) < 2:
        return table
    levels_by_column = {
        column: category_levels
        for name, category_levels in declared_levels.items()
        for column in find_matching_columns(name, table.frame.columns)
    }
    classifier = _RowClassifier(table.frame, targets, levels_by_column)
    blocks = classifier.find_range_rows()
    range_indices = [index for block in blocks if block.is_certain for index in block.indices]
    uncertain_range_labels = table.frame.index[
        [index for block in blocks if not block.is_certain for index in block.indices]
    ]
    if range_indices:
        table = _remove_rows(table, dict.fromkeys(range_indices, _MarginKind.RANGE))
        if len(table.frame) < 2:
            return table
        classifier = _RowClassifier(table.frame, targets, levels_by_column)
    row_count = len(table.frame)
    margins = {0: _MarginKind.UNITS} if classifier.has_units_row() else {}
    body_start = len(margins)
    body_stop = row_count
    # Summaries are adjacent, so the first of them has only designs above it.
    for footer_start in range(max(body_start + 1, row_count - _MAX_MARGIN_ROWS), row_count):
        if footer := classifier.classify_footer(range(body_start, footer_start)):
            margins |= footer
            body_stop = footer_start
            break
    is_uncertain_range = table.frame.index.isin(uncertain_range_labels)
    is_uncertain_range[list(margins)] = False
    _reject_rows(
        table,
        subtotals=classifier.find_subtotals(body_stop),
        summaries=[index for index, kind in margins.items() if kind is _MarginKind.AMBIGUOUS],
        ranges=np.flatnonzero(is_uncertain_range).tolist(),
    )
    return _remove_rows(table, margins)


def _reject_rows(
    table: RawTable, subtotals: list[int], summaries: list[int], ranges: list[int]
) -> None:
    """Raise an `InputError` for any indices of subtotals, ambiguous summaries or ranges."""
    advice = "Remove it or, if it is a design, change its label."
    mismatch = "its numbers are not that statistic of the rows above"
    messages = []
    for indices, problem in [
        (subtotals, "is a total or an average among designs. Remove it."),
        (summaries, f"is labelled as a summary, but {mismatch}. {advice}"),
        (ranges, f"may describe the ranges of the features. {advice}"),
    ]:
        if rows := table.frame.index[indices].tolist():
            others = f" Likewise {table.format_rows(rows[1:])}." if rows[1:] else ""
            messages.append(f"{table.format_row(rows[0])} {problem}{others}")
    if messages:
        raise create_input_error(*messages)


def _remove_rows(table: RawTable, kinds: Mapping[int, _MarginKind]) -> RawTable:
    """Remove the rows whose indices are the keys of `kinds`, with a remark for each."""
    if not kinds:
        return table
    frame = table.frame
    remarks = [
        f"{table.format_row(row)} is skipped: it holds {kind}."
        for row, kind in zip(frame.index[list(kinds)].tolist(), kinds.values(), strict=True)
    ]
    remaining_rows = frame.iloc[np.setdiff1d(np.arange(len(frame)), list(kinds))]
    return replace(table, frame=remaining_rows, remarks=(*table.remarks, *remarks))


def _compute_statistics(values: pd.DataFrame) -> pd.DataFrame:
    """Compute the statistics that a summary may hold: one row for each column of `values`."""
    names = "mean", "median", "sum", "count", "min", "max", "std", "var", "sem"
    statistics = pd.DataFrame({name: getattr(values, name)() for name in names})
    cv = statistics["std"] / statistics["mean"]
    return statistics.assign(
        population_std=values.std(ddof=0),
        population_var=values.var(ddof=0),
        range=statistics["max"] - statistics["min"],
        cv=cv,
        cv_percent=100 * cv,
    )


def _find_statistic_names(label: str) -> list[str]:
    """Find the columns of `_compute_statistics` that a summary's `label` may denote."""
    stem = split_suffix(label)[0]
    return next(
        names for pattern, names in _STATISTICS_BY_LABEL.items() if re.search(pattern, stem, re.I)
    )


def _normalize_digits(text: str) -> str:
    """Replace each run of digits by 0, so that serial identifiers become equal."""
    return re.sub(r"\d+", "0", text)


class _RowClassifier:
    """Classifies rows by comparing them with a sample of the table.

    Row arguments are indices into the whole table. The masks and `_text` are `s x d`, for the `s`
    sampled rows, which include the first and last `_MAX_MARGIN_ROWS`.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        targets: Sequence[Hashable],
        declared_levels: Mapping[Hashable, Collection[str]],
    ) -> None:
        self._frame = frame
        self._declared_levels = [declared_levels.get(name, ()) for name in frame]
        self._is_target = frame.columns.isin(targets)
        indices = np.arange(len(frame))
        if len(frame) > _SAMPLE_ROW_COUNT:
            evenly_spaced = np.linspace(0, len(frame) - 1, _SAMPLE_ROW_COUNT).astype(int)
            ends = [*indices[:_MAX_MARGIN_ROWS], *indices[-_MAX_MARGIN_ROWS:]]
            indices = np.union1d(evenly_spaced, ends)
        self._sampled_rows = indices
        columns = [Column(cells) for _, cells in frame.iloc[indices].items()]
        self._columns = columns
        self._is_empty = np.stack([column.is_missing for column in columns], -1)
        self._is_number = np.stack([~np.isnan(column.values) for column in columns], -1)
        self._is_word = ~self._is_empty & ~self._is_number
        for j in np.flatnonzero(self._is_target).tolist():
            self._is_word[:, j] &= ~columns[j].is_in(STATUS_KEYWORDS, ignore_case=True)
        self._is_numeric_column = self._is_number.sum(0) >= np.maximum(self._is_word.sum(0) - 1, 1)
        self._is_numeric_column |= self._is_target
        for j, category_levels in enumerate(self._declared_levels):
            if category_levels:  # A declared one is never a label or a unit symbol.
                self._is_word[:, j] &= [not self._is_declared(j, text) for text in columns[j].text]

    def _is_declared(self, column_index: int, text: str) -> bool:
        normalized = unicodedata.normalize("NFKC", normalize_text(text))
        return normalized in self._declared_levels[column_index]

    @cached_property
    def _text(self) -> np.ndarray:
        """The sampled cells. Numeric dtypes are not converted, since they are only compared."""
        cells = [
            column.cells.to_numpy(object, na_value="") if column.has_numeric_dtype else column.text
            for column in self._columns
        ]
        return np.stack(cells, -1)

    @cached_property
    def _values(self) -> pd.DataFrame:
        """The numbers in all rows, `n x d`, or NaN."""
        columns = [Column(cells).parsed_numbers["value"] for _, cells in self._frame.items()]
        return pd.concat(columns, axis=1, ignore_index=True)

    def find_range_rows(self) -> list[RangeRows]:
        """Find the rows that a text column or the index labels as bounds or steps."""
        values = np.stack([column.values for column in self._columns], -1)
        has_result = (~self._is_empty & ~self._is_word)[:, self._is_target].any(1)
        is_feature = ~self._is_target & self._is_numeric_column
        blocks: list[RangeRows] = []
        if self._frame.index.inferred_type in ("string", "mixed", "mixed-integer"):
            row_labels = self._frame.index[self._sampled_rows]
            labels = np.array([normalize_text(label) for label in row_labels], object)
            blocks += find_range_rows(labels, values[:, is_feature], has_result, is_leading=True)
        for j in np.flatnonzero(self._is_word.any(0) & ~self._is_target):
            labels = np.where(self._is_word[:, j], self._columns[j].text, "")
            is_other = is_feature & (np.arange(len(is_feature)) != j)
            blocks += find_range_rows(labels, values[:, is_other], has_result, is_leading=j == 0)
        return [block._replace(indices=self._sampled_rows[block.indices]) for block in blocks]

    def has_units_row(self) -> bool:
        """Test whether the first row holds units: no numbers, and only words that no design has."""
        if self._is_number[0].any():
            return False
        first_row = self._text[0]
        # A header that is merged downwards repeats its names in the first row.
        is_word = self._is_word[0] & (first_row != [normalize_text(name) for name in self._frame])
        if (is_word & (self._text[1:] == first_row).any(0)).any():
            return False
        if self._is_empty[0].all():  # Each dimensionless quantity may have a dash.
            return bool(((first_row != "") & self._is_numeric_column & ~self._is_target).any())
        symbol_count = (is_word & self._is_numeric_column).sum()
        labels = [
            text for text in first_row[is_word & ~self._is_numeric_column] if text[0] not in "(["
        ]
        has_gap = (self._is_empty[0] & ~self._is_empty[1:].any(0) & ~self._is_target).any()
        is_labelled = all(split_suffix(text)[0].casefold() in ("unit", "units") for text in labels)
        return bool(symbol_count > 1 or (symbol_count == 1 and (is_labelled or has_gap)))

    def classify_footer(self, body: range) -> dict[int, _MarginKind]:
        """Classify all rows below the designs in `body`, or none if one of them is a design."""
        kinds: dict[int, _MarginKind] = {}
        for row in range(body.stop, len(self._frame)):
            kind = self._classify_footer_row(row, body, _MarginKind.SUMMARY in kinds.values())
            if kind is None:
                return {}
            kinds[row] = kind
        return kinds

    def _classify_footer_row(
        self, row: int, body: range, follows_summary: bool
    ) -> _MarginKind | None:
        """Classify a row below the designs in `body`, or return None if it is a design."""
        sample_index = np.searchsorted(self._sampled_rows, row)
        is_word = self._is_word[sample_index]
        is_empty = self._is_empty[sample_index]
        is_number = self._is_number[sample_index]
        row_label = self._frame.index[row]
        if not (is_word.any() or is_empty[~self._is_target].any() or isinstance(row_label, str)):
            return None
        is_body = (self._sampled_rows >= body.start) & (self._sampled_rows < body.stop)
        texts = self._text[sample_index]
        is_new_word = is_word & ~(self._text[is_body] == texts).any(0)
        is_numeric_column = ~self._is_word[is_body].any(0) & self._is_number[is_body].any(0)
        has_gap = (is_empty & ~self._is_empty[is_body].any(0) & ~self._is_target).any()
        has_misplaced_word = (is_word & is_numeric_column & ~self._is_target).any()
        is_complete = not (has_gap or has_misplaced_word)
        has_numbers = is_number.any()
        has_result = (is_number & self._is_target).any()
        has_enough_designs = len(body) >= _MIN_SUMMARIZED_ROWS

        labels = list(texts[is_new_word][:1])
        if isinstance(row_label, str):
            labels.append(row_label)
        summary_label = next(filter(_SUMMARY_LABEL.fullmatch, labels), None)
        label = summary_label
        if label is None and has_numbers:
            label = next(filter(_WEAK_SUMMARY_LABEL.fullmatch, labels), None)
        if label:
            names = _find_statistic_names(label)
            is_statistic = has_numbers and self._is_statistic(row, body, names)
            label_columns = np.flatnonzero(is_word & (texts == label)).tolist()
            if any(self._may_be_level(j, label, is_body, is_complete) for j in label_columns):
                is_summary = is_statistic and (has_result or not is_complete)
                return _MarginKind.SUMMARY if is_summary else None
            is_expected = summary_label or follows_summary
            if not is_complete or (is_statistic and (is_expected or has_enough_designs)):
                return _MarginKind.SUMMARY
            return _MarginKind.AMBIGUOUS if is_expected else None

        if not has_numbers:
            is_single_cell = is_word.sum() == 1 and (~is_empty).sum() == 1
            if not (is_single_cell and has_gap):
                return None
            is_prose = has_misplaced_word or texts[is_word][0].count(" ") > 1
            return _MarginKind.NOTE if is_prose or follows_summary else None

        # With a label in another language, or with none, the numbers are the only evidence.
        has_new_format = any(
            _normalize_digits(texts[j]) not in map(_normalize_digits, self._text[is_body, j])
            for j in np.flatnonzero(is_new_word)
        )
        is_atypical = not is_complete or (has_new_format and is_number.sum() > 1)
        if not (is_atypical and has_result and has_enough_designs):
            return None
        names = ["mean", "sum", "std", "population_std", "sem"]
        if follows_summary or has_misplaced_word:
            names += ["min", "max", "median", "count"]
        return _MarginKind.SUMMARY if self._is_statistic(row, body, names) else None

    def _may_be_level(
        self, column_index: int, label: str, is_body: np.ndarray, is_complete: bool
    ) -> bool:
        """Test whether `label` repeats like a category level, or has related ones in the body."""
        texts = self._text[:, column_index]
        is_repeated = is_complete and (texts == label).sum() > 1
        return is_repeated or any(map(_RELATED_LEVEL.fullmatch, set(texts[is_body])))

    def _is_statistic(self, row: int, body: range, names: list[str]) -> bool:
        """Test whether one of the named statistics gives every number of `row`, as rounded."""
        values = self._values.iloc[row].dropna()
        designs = self._values.iloc[body.start : body.stop]
        is_measured = designs.loc[:, self._is_target].notna().any(axis=1)
        # A summary may cover only the measured rows, or include the summaries above it.
        populations = designs, designs[is_measured], self._values.iloc[body.start : row]
        tolerances = numbers.compute_resolution(values.to_numpy()) * numbers.MAX_ROUNDING_ERROR
        return any(
            _compute_statistics(population[values.index])[names]
            .sub(values, axis=0)
            .abs()
            .le(tolerances, axis=0)
            .all()
            .any()
            for population in populations
        )

    def find_subtotals(self, body_stop: int) -> list[int]:
        """Find the rows above `body_stop` with a summary's label in one of the first 2 columns."""
        for j, (_, cells) in enumerate(self._frame.iloc[:body_stop, :2].items()):
            if self._columns[j].has_numeric_dtype or self._is_target[j]:
                continue
            texts = self._text[~self._is_empty[:, j], j]
            distinct_texts = set(texts)
            if not self._is_numeric_column[j] and len(distinct_texts) <= len(texts) / 2:
                continue
            indices = [
                index
                for index, cell in enumerate(cells.tolist())
                if type(cell) is str
                and _SUMMARY_LABEL.fullmatch(cell)
                and not self._is_declared(j, cell)
            ]
            # Low, Average and High, or mean, median and max, may be category levels.
            related_count = sum(bool(_RELATED_LEVEL.fullmatch(text)) for text in distinct_texts)
            distinct_count = len(distinct_texts)
            is_category = (
                distinct_count <= _MAX_ORDINAL_LEVELS or 2 * related_count > distinct_count
            )
            if indices and (self._is_numeric_column[j] or not is_category):
                return indices
        return []
