"""Reading columns as numbers or categories, while collecting the errors of invalid cells."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from copy import copy
from functools import cached_property

import numpy as np
import pandas as pd

from botorch_mocu.tables import numbers
from botorch_mocu.tables.cell_errors import MAX_LOCATED_CELLS, CellError, format_errors
from botorch_mocu.tables.columns import Column, compute_level_key
from botorch_mocu.tables.errors import create_input_error, format_list
from botorch_mocu.tables.table import RawTable

MAX_NUMBER = 1e150  # Its square must be finite.
# Next to 950,5, the cell 1.200 plausibly means 1200. Next to 2,5, it more plausibly means 1.2.
_MIN_MAGNITUDE_NEAR_THOUSANDS = 100


class CellReader:
    """Reads the columns of a table with `n` rows, and collects errors until `raise_errors`.

    Attributes:
        table: The unparsed cells.
        text_columns: Columns that are not numeric, so that their `12,13` shows no decimal mark.
        errors: The errors so far. A string is a complete message about whole columns.
    """

    def __init__(self, table: RawTable, text_columns: Collection[Hashable] = ()) -> None:
        self.table = table
        self.text_columns = text_columns
        self.errors: list[CellError | str] = []
        self._columns = {name: Column(cells) for name, cells in table.frame.items()}
        self._error_masks: dict[Hashable, np.ndarray] = {}

    def __getitem__(self, name: Hashable) -> Column:
        return self._columns[name]

    def fork(self) -> CellReader:
        """Create a reader of the same cached columns that has a separate, empty list of errors."""
        reader = copy(self)
        reader.errors = []
        reader._error_masks = {}
        return reader

    def record_cell_errors(
        self, name: Hashable, is_invalid: np.ndarray | pd.Series, problem: str
    ) -> None:
        """Record an error for some cells of a column, except those that have one already.

        Args:
            name: The column.
            is_invalid: The mask of the cells, of shape `(n,)`.
            problem: The predicate of a sentence about one cell, followed by any advice.
        """
        has_error = self._error_masks.get(name, np.zeros(len(self.table.frame), bool))
        indices = np.flatnonzero(np.asarray(is_invalid) & ~has_error)
        self._error_masks[name] = has_error | np.asarray(is_invalid)
        if len(indices):
            rows = self.table.frame.index[indices].tolist()
            locations = [self.table.locate_row(row) for row in rows[:MAX_LOCATED_CELLS]]
            texts = self[name].text[indices[:MAX_LOCATED_CELLS]].tolist()
            self.errors.append(CellError(name, problem, rows, locations, texts))

    def raise_errors(self) -> None:
        """Raise one `InputError` for all recorded errors, if there are any."""
        if self.errors:
            raise create_input_error(*format_errors(self.errors))

    def read_numbers(self, name: Hashable, keywords: Sequence[str] = ()) -> np.ndarray:
        """Read a column as numbers, and record an error for each invalid cell.

        Args:
            name: The column.
            keywords: Lower-case words that are valid instead of a number.

        Returns:
            Floats of shape `(n,)`, with NaN for missing cells, other text and overflows.
        """
        column = self[name]
        values = column.values.copy()
        if not column.has_numeric_dtype:
            may_be_nan = column.is_missing | column.is_in(keywords, ignore_case=True)
            problem = "is not a number."
            if keywords:
                choices = ", ".join(map(repr, keywords))
                problem += f" Use a plain number, {choices} or an empty cell."
            self.record_cell_errors(name, np.isnan(values) & ~may_be_nan, problem)
            expected_form = f"in {column.unit}" if column.unit else "plain numbers"
            problem = f"is unlike the other cells, which are {expected_form}."
            self.record_cell_errors(name, column.has_other_unit, problem)
            is_thousands = self._find_thousands_separators(name)
            values[is_thousands] = [float(f"{1000 * value:.15g}") for value in values[is_thousands]]
        is_overflow = np.abs(values) > MAX_NUMBER
        self.record_cell_errors(name, is_overflow, f"is not a finite number below {MAX_NUMBER:g}.")
        return np.where(is_overflow, np.nan, values)

    def read_levels(self, name: Hashable, check_spelling: bool = True) -> pd.Categorical:
        """Read a column as category levels.

        Args:
            name: The column.
            check_spelling: Whether to record errors for spreadsheet errors, and for the rarer
                spellings of a category level.
        """
        column = self[name]
        codes, distinct_texts = pd.factorize(column.text)
        texts = pd.Series(distinct_texts, dtype=object).str.normalize("NFKC")
        texts = texts.str.replace(r"^'(?=[-=+@])", "", regex=True)  # Undoes `escape_formula`.
        if check_spelling and not column.has_categorical_dtype:
            keys = texts.map(compute_level_key)
            counts = pd.Series(np.bincount(codes, minlength=len(texts)))
            order = counts.sort_values(ascending=False, kind="stable").index
            modal_texts = texts[order].groupby(keys[order]).transform("first").sort_index()
            is_variant = (modal_texts != texts).to_numpy()
            choices = format_list([repr(text) for text in modal_texts[is_variant].unique()], " or ")
            problem = f"is written as {choices} in other cells."
            self.record_cell_errors(name, is_variant[codes], problem)
            is_error = column.is_in(numbers.SPREADSHEET_ERRORS)
            self.record_cell_errors(name, is_error, "is an error of the spreadsheet.")
        return pd.Categorical(texts.to_numpy()[codes])

    @property
    def decimal_mark(self) -> str:
        """The table's only decimal mark or, failing that, the default for its separator."""
        if len(self._table_decimal_marks) == 1:
            return next(iter(self._table_decimal_marks))
        return "," if self.table.separator == ";" else "."

    @cached_property
    def _table_decimal_marks(self) -> set[str]:
        return self._collect_decimal_marks(self._columns)

    def _collect_decimal_marks(self, names: Iterable[Hashable]) -> set[str]:
        """Collect the decimal marks that the numeric text in the named columns uses."""
        columns = [self[name] for name in names if name not in self.text_columns]
        return {
            mark
            for column in columns
            if not column.has_numeric_dtype and column.is_numeric
            for mark in column.decimal_marks
        }

    def _find_thousands_separators(self, name: Hashable) -> np.ndarray:
        """Find which cells like `1.200` or `1,200` mean 1200, and record the undecidable ones."""
        column = self[name]
        parsed = column.parsed_numbers
        is_thousands = np.zeros(len(column.cells), bool)
        for mark, other_mark in (".,", ",."):
            is_ambiguous = (parsed["is_ambiguous"] & (parsed["decimal_mark"] == mark)).to_numpy()
            if not is_ambiguous.any():
                continue
            inferred_marks = (
                set(column.decimal_marks)
                or self._table_decimal_marks
                or self._infer_default_marks(column) & {mark}
            )
            if inferred_marks == {mark}:
                continue
            has_other_mark = column.decimal_marks.get(other_mark, np.zeros_like(is_ambiguous))
            mark_count = is_ambiguous.sum() + np.sum(column.decimal_marks.get(mark, 0))
            is_other_minority = 0 < has_other_mark.sum() < mark_count
            # An instrument's 1.234 is often pasted among decimal commas; the reverse is rare.
            is_separator = inferred_marks == {other_mark} and (has_other_mark.any() or mark == ",")
            if is_other_minority and not (
                is_separator and self._is_decimal_mark_confirmed(name, other_mark)
            ):
                problem = f"has another decimal mark than the cells with {mark!r}."
                self.record_cell_errors(name, has_other_mark, problem)
            elif is_separator:
                is_thousands |= is_ambiguous
            else:
                advice = f"Write 1{mark}200 as 1200 or as 1{mark}2000."
                problem = f"could be a fraction or thousands. {advice}"
                self.record_cell_errors(name, is_ambiguous, problem)
        return is_thousands

    def _infer_default_marks(self, column: Column) -> set[str]:
        """Infer the decimal mark if no cell shows it. Semicolons suggest decimal commas."""
        if self.table.separator == ",":
            return {"."}
        parsed = column.parsed_numbers
        has_integers = (parsed["value"].notna() & (parsed["decimal_mark"] == "")).any()
        return set() if has_integers or self.table.separator == ";" else {"."}

    def _is_decimal_mark_confirmed(self, name: Hashable, mark: str) -> bool:
        """Test whether cells such as `1.234,5`, or the other columns, use the decimal `mark`."""
        column = self[name]
        magnitudes = column.parsed_numbers["value"].abs()[column.decimal_marks[mark]]
        if (magnitudes >= _MIN_MAGNITUDE_NEAR_THOUSANDS).all():
            return True
        other_names = (other_name for other_name in self._columns if other_name != name)
        return self._collect_decimal_marks(other_names) == {mark}
