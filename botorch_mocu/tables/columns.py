"""Lazily computed views of one column's cells, as text and as numbers."""

import re
from collections.abc import Collection, Iterable
from datetime import timedelta
from functools import cached_property

import numpy as np
import pandas as pd

from botorch_mocu.tables import numbers
from botorch_mocu.tables.names import normalize_text, split_suffix

SAMPLE_SIZE = 200  # Enough cells to estimate a majority, at a cost independent of the row count.
BOOLEAN_PAIRS = ("true", "false"), ("yes", "no"), ("y", "n"), ("on", "off"), ("1", "0")

_MAX_ELEMENT_SYMBOL_LENGTH = 2  # Up to this length, case distinguishes substances: Co and CO.
_MAX_SHORT_FORMULA_LENGTH = 4  # Up to this length, mixed case suggests a formula, as in NaOH.

_BOOLEANS_BY_TEXT = {text: text == pair[0] for pair in BOOLEAN_PAIRS for text in pair}
_NON_NUMERIC_CHARACTER = re.compile(r"[^-+0-9.,eE\n]")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}(?:[eE].*)?")


class Column:
    """The `n` cells of one column. Each distinct cell is parsed once; arrays have shape `(n,)`.

    Attributes:
        cells: The unparsed cells.
        has_numeric_dtype: Whether the cells are numbers already.
        has_categorical_dtype: Whether the user has declared them to be category levels.
    """

    def __init__(self, cells: pd.Series) -> None:
        self.cells = cells
        self.has_numeric_dtype = pd.api.types.is_numeric_dtype(cells)
        self.has_categorical_dtype = isinstance(cells.dtype, pd.CategoricalDtype)

    @cached_property
    def _factorization(self) -> tuple[np.ndarray, list[object]]:
        """Each row's code, and the distinct cells. An empty cell has the code -1, and is last."""
        try:
            codes, distinct_cells = pd.factorize(self.cells)
        except TypeError:  # Some cells are unhashable, such as lists.
            codes, distinct_cells = pd.factorize(self.cells.map(str, na_action="ignore"))
        return codes, [
            numbers.format_quantity(cell / timedelta(hours=1), "h")
            if isinstance(cell, timedelta)
            else cell
            for cell in [*distinct_cells.tolist(), ""]
        ]

    @property
    def _codes(self) -> np.ndarray:
        return self._factorization[0]

    @property
    def _distinct_cells(self) -> list[object]:
        return self._factorization[1]

    @cached_property
    def _distinct_texts(self) -> list[str]:
        return [
            cell
            if type(cell) is str and " " not in cell and cell.isprintable()
            else normalize_text(cell)
            for cell in self._distinct_cells
        ]

    @cached_property
    def text(self) -> np.ndarray:
        """The normalized text of each cell."""
        return np.array(self._distinct_texts, dtype=object)[self._codes]

    def is_in(self, texts: Collection[str], ignore_case: bool = False) -> np.ndarray:
        """Test which cells are among `texts`, which must be lower-case if `ignore_case` is set."""
        if self.has_numeric_dtype:
            return np.isnan(self.values) & ("" in texts)
        is_member = [
            (text.casefold() if ignore_case else text) in texts for text in self._distinct_texts
        ]
        return np.array(is_member)[self._codes]

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        """Test whether `pattern` matches the majority of a sample of the distinct cells."""
        texts = sorted(set(self._distinct_texts) - numbers.MISSING_TEXTS)
        sample = texts[:: 1 + len(texts) // SAMPLE_SIZE]
        return 2 * sum(bool(pattern.fullmatch(text)) for text in sample) > len(sample)

    @cached_property
    def is_missing(self) -> np.ndarray:
        """Which cells are empty or hold a placeholder such as NA."""
        return self.is_in(numbers.MISSING_TEXTS)

    @cached_property
    def values(self) -> np.ndarray:
        """The number in each cell, or NaN. An ambiguous mark is read as the decimal mark."""
        cells = self.cells if self.has_numeric_dtype else self.parsed_numbers["value"]
        return cells.to_numpy(float, na_value=np.nan)

    @cached_property
    def parsed_numbers(self) -> pd.DataFrame:
        """A row for each cell, and a column for each field of `numbers.ParsedNumber`."""
        if self.has_numeric_dtype:
            return _create_number_frame(self.values)
        texts = self._distinct_texts
        parsed = _parse_plain_numbers(
            ["" if text in numbers.MISSING_TEXTS else text for text in texts]
        )
        if parsed is None:
            parsed = pd.DataFrame(map(numbers.parse_number, texts))
        # A float is never ambiguous, even in a column of text.
        cells = self._distinct_cells
        float_indices = [index for index, cell in enumerate(cells) if isinstance(cell, float)]
        if float_indices:
            floats = np.array([cells[index] for index in float_indices])
            parsed.iloc[float_indices] = _create_number_frame(floats)
        return parsed.iloc[self._codes].reset_index(drop=True)

    @cached_property
    def _cell_units(self) -> pd.Series:
        """Each number's unit symbol. It defaults to the header's, if some cell repeats that."""
        cell_units = self.parsed_numbers["unit"][self.parsed_numbers["value"].notna()]
        header = str(self.cells.name)
        header_unit = "%" if "%" in header else split_suffix(header)[1].replace(" ", "")
        # A change of the header's case gives MPA, mpa or Mpa, but never MPa from mPa.
        if header_unit.isupper() or header_unit.islower() or header_unit.istitle():
            variants = {
                symbol
                for symbol in cell_units.unique()
                if symbol.casefold() == header_unit.casefold()
            }
            if len(variants) == 1:
                header_unit = variants.pop()
        if header_unit and (cell_units == header_unit).any():
            return cell_units.replace("", header_unit)
        return cell_units

    @cached_property
    def unit(self) -> str:
        """The modal unit symbol of the numbers, which may be empty."""
        if self.has_numeric_dtype or self._cell_units.empty:
            return ""
        return str(self._cell_units.value_counts().sort_index().idxmax())

    @cached_property
    def has_other_unit(self) -> np.ndarray:
        """Which cells are numbers whose unit symbol differs from `unit`."""
        is_different = self._cell_units != self.unit
        return is_different.reindex(self.parsed_numbers.index, fill_value=False).to_numpy()

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the majority of filled cells are numbers, so that other text is an error."""
        if self.has_numeric_dtype or self.has_categorical_dtype:
            return self.has_numeric_dtype
        is_number = self.parsed_numbers["value"].notna().to_numpy()
        if self.has_other_unit.any():  # 4H and 6C are names, although 4 h and 6 min are not.
            is_number = is_number & ~self.parsed_numbers["may_be_label"].to_numpy()
        is_filled = ~self.is_missing & ~self.is_in(numbers.SPREADSHEET_ERRORS)
        return bool(2 * is_number.sum() > is_filled.sum())

    @cached_property
    def decimal_marks(self) -> dict[str, np.ndarray]:
        """For each decimal mark that some cells unambiguously use, the mask of those cells."""
        is_unambiguous = ~self.parsed_numbers["is_ambiguous"].to_numpy()
        masks = {
            mark: is_unambiguous & (self.parsed_numbers["decimal_mark"] == mark).to_numpy()
            for mark in ".,"
        }
        return {mark: mask for mark, mask in masks.items() if mask.any()}


def _parse_plain_numbers(texts: list[str]) -> pd.DataFrame | None:
    """Parse digits with one kind of decimal mark in bulk, or return None for any other `texts`."""
    joined = "\n".join(texts)
    mark = "," if "," in joined else "."
    if _NON_NUMERIC_CHARACTER.search(joined) or (mark == "," and "." in joined):
        return None
    texts = joined.replace(",", ".").split("\n")
    try:
        parsed = _create_number_frame(np.array([text or "nan" for text in texts], dtype=float))
    except ValueError:
        return None
    parsed["decimal_mark"] = np.array(["", mark], object)[[int("." in text) for text in texts]]
    parsed["is_ambiguous"] = [bool(_AMBIGUOUS_NUMBER.fullmatch(text)) for text in texts]
    return parsed


def _create_number_frame(values: np.ndarray) -> pd.DataFrame:
    """Create the `Column.parsed_numbers` of `n` plain floats."""
    return pd.DataFrame({"value": values, **numbers.ParsedNumber._field_defaults})


def parse_booleans(texts: Iterable[str]) -> np.ndarray:
    """Parse `n` texts to an object array of True, False, or None outside of `BOOLEAN_PAIRS`."""
    return np.array([_BOOLEANS_BY_TEXT.get(text.casefold()) for text in texts], object)


def compute_level_key(category_level: str) -> str:
    """Compute a key that is equal for spelling variants of one category level.

    `Water`, `water` and `water.` have one key. `Co` and `CO` differ, as do `CoS` and `COS`.
    """
    text = category_level.rstrip(".,;\x00") or category_level
    are_words = all(
        token.isalpha()
        and (token.isupper() or token[1:].islower() or len(token) > _MAX_SHORT_FORMULA_LENGTH)
        for token in text.split()
    )
    return text.casefold() if are_words and len(text) > _MAX_ELEMENT_SYMBOL_LENGTH else text
