"""Parsing and formatting of single numbers, without the context of their column."""

import math
import re
from typing import NamedTuple

import numpy as np

#: The significant digits of the numbers that the commands print.
PRINTED_DIGITS = 5
#: The maximum rounding error in multiples of the last digit: a half, plus a floating-point margin.
MAX_ROUNDING_ERROR = 0.501

#: Missing values in a numeric column. In a text column, all but the first are category levels.
MISSING_TEXTS = frozenset(
    ["", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "-", "–", "—"]
)
SPREADSHEET_ERRORS = frozenset(["#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"])

#: A time of day, a duration, or a ratio such as 1:10.
TIME_OR_RATIO_PATTERN = re.compile(r"\d+:[0-5]\d(:[0-5]\d([.,]\d+)?)?( ?[AP]M)?", re.I)
#: Among the matches of `TIME_OR_RATIO_PATTERN`, those that cannot be ratios.
TIME_PATTERN = re.compile(r".*:.*:.*|.*:0.*|0\d:.*|.*M", re.I)
#: Text that is meant as a number, such as (1.25), 300-350, 1.2x10^-3 and 5 mg per litre.
MALFORMED_NUMBER_PATTERN = re.compile(r"[\W\d]*\d[\W\d]*|\W?\d+([.,]\d| ).*")
DATE_PATTERN = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2}"
    r"|\d\d?[-. ]+(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?([- ]\d{2,4})?)"
    r"([ T]\d\d?:\d\d.*)?",
    re.I,
)

_MAX_DECIMALS = 12  # Further decimals are hard to distinguish from floating-point error.
_MIN_RELATIVE_RESOLUTION = 1e-12  # Assumed for a number with more than `_MAX_DECIMALS` decimals.
_ROUNDING_RTOL = 1e-13  # Allows for the floating-point error of `np.round`.
_INTEGER_ATOL = 1e-6  # Allows for the floating-point error of dividing by a power of ten.
_FLOAT32_RTOL = 2e-7  # A value may have been stored in single precision.


class ParsedNumber(NamedTuple):
    """The number in one cell.

    Attributes:
        value: The number, or NaN if the cell has none.
        decimal_mark: The decimal mark that `value` assumes, or empty if it assumes none.
        is_ambiguous: Whether that mark may also be a thousands separator, as in `1.200`.
        unit: The unit of measurement or the currency.
        may_be_label: Whether letters directly follow the digits, as in the steel grade `316L`.
    """

    value: float
    decimal_mark: str = ""
    is_ambiguous: bool = False
    unit: str = ""
    may_be_label: bool = False


def _compile_number_pattern(decimal_mark: str, thousands_separator: str) -> re.Pattern[str]:
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands_separator}\s'’]\d{{3}})+)"
    mantissa = rf"(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    return re.compile(rf"[+-]?{mantissa}(?:[eE][+-]?\d+)?")


_PATTERNS_BY_DECIMAL_MARK = {
    ".": _compile_number_pattern(".", ","),
    ",": _compile_number_pattern(",", "."),
}
# The groups are the currency, the digits, a space and the unit of measurement.
_QUANTITY_PATTERN = re.compile(
    r"([$€£¥]?) ?([+-]?[\d.,](?:[\d.,\s'’]*[\d.,])?(?:[eE][+-]?\d+)?)"
    r"( ?)((?:[^\W\d_]|[%°℃€£$])(?:[^\W\d_]|[%°/·²³⁻¹.]|\^?-?\d(?!\d)| %| (?<=° )[CF]){0,11})?"
)
_NOT_A_NUMBER = ParsedNumber(math.nan)


def parse_number(text: str) -> ParsedNumber:
    """Parse the number, decimal mark and unit of measurement in a cell's normalized `text`."""
    match = _QUANTITY_PATTERN.fullmatch(text.replace("−", "-").removeprefix("'"))
    if not match:
        return _NOT_A_NUMBER
    currency, digits, space, unit_symbol = match.groups("")
    valid_marks = [
        mark for mark, pattern in _PATTERNS_BY_DECIMAL_MARK.items() if pattern.fullmatch(digits)
    ]
    # 3a names a compound, and 2A12 an alloy.
    if not valid_marks or (not space and re.fullmatch(r"[a-f]|[A-Za-z]\d.*", unit_symbol)):
        return _NOT_A_NUMBER
    present_marks = [mark for mark in valid_marks if mark in digits]
    mark = (present_marks or valid_marks)[0]
    fits_both_marks = len(valid_marks) == 2
    return ParsedNumber(
        value=float(re.sub(rf"[^\d{mark}eE+-]", "", digits).replace(",", ".")),
        decimal_mark="" if fits_both_marks and not present_marks else mark,
        is_ambiguous=fits_both_marks and bool(present_marks),
        unit=currency + unit_symbol.replace(" ", ""),
        may_be_label=not space and unit_symbol.isalpha(),
    )


def format_quantity(value: float, unit_symbol: str) -> str:
    """Format `value` and `unit_symbol` as text that `parse_number` reads unambiguously."""
    digits = repr(float(value)).removesuffix(".0")
    if parse_number(digits).is_ambiguous:
        digits += "0"
    return f"{digits} {unit_symbol}"


def compute_resolution(values: np.ndarray) -> np.ndarray:
    """Compute the value of each number's last digit: 0.01 for 3.25, and 1 for any integer.

    Args:
        values: An array of any shape.

    Returns:
        An array of the same shape.
    """
    resolution = np.abs(values) * _MIN_RELATIVE_RESOLUTION
    with np.errstate(over="ignore", invalid="ignore"):
        for decimals in range(_MAX_DECIMALS, -1, -1):
            is_rounded = np.abs(values.round(decimals) - values) <= _ROUNDING_RTOL * np.abs(values)
            resolution = np.where(is_rounded, 10.0**-decimals, resolution)
    return resolution


def compute_printing_error(values: np.ndarray) -> np.ndarray:
    """Bound each number's absolute rounding error, if it was copied from a command's output.

    Args:
        values: An array of any shape.

    Returns:
        An array of the same shape. A number with more than `PRINTED_DIGITS` significant digits
        was not printed, and has only the error of single precision.
    """
    magnitudes = np.abs(values)
    with np.errstate(divide="ignore", invalid="ignore"):
        resolution = 10.0 ** (np.floor(np.log10(magnitudes)) - PRINTED_DIGITS + 1)
        significands = magnitudes / resolution
        may_be_printed = np.abs(significands.round() - significands) < _INTEGER_ATOL
    return np.where(may_be_printed, MAX_ROUNDING_ERROR * resolution, 0) + _FLOAT32_RTOL * magnitudes
