"""The parameters of a campaign's search space: numeric ranges and finite choices.

Values are float arrays of any shape, and categories are represented by their indices.
"""

import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

# Digits after the leading digit of a range's width. Lab equipment is rarely set more finely.
_DEFAULT_DIGITS = 3
# Additional digits, for values that a constraint determines exactly.
_HIGH_PRECISION_DIGITS = 9
# A value this close to an integer differs from it only by rounding error.
_INTEGER_TOLERANCE = 1e-7
# In steps. Keeps `high` on the grid if the division by `step` rounds down.
_GRID_TOLERANCE = 1e-9
# Keeps `10 ** decimals` far from overflow.
_MAX_DECIMALS = 200
# The probability of sampling 0 for an amount that may be absent.
_ZERO_FRACTION = 0.15
# Larger integers are not all representable in float64.
_MAX_EXACT_INTEGER = 2**53


def _round_to_integer(x: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
    """Compute `floor(x + offset)` for an `offset` in `[0, 1)`, preserving near-integers."""
    return np.where(np.abs(x - np.rint(x)) < _INTEGER_TOLERANCE, np.rint(x), np.floor(x + offset))


def _round_to_decimals(
    x: np.ndarray, decimals: np.ndarray | float, offset: np.ndarray | float
) -> np.ndarray:
    """Round `x` down to `decimals` digits, after adding `offset` times the last digit's value."""
    # Only non-negative powers of 10 are exact in floating point.
    multiplier = 10.0 ** np.maximum(decimals, 0)
    divisor = 10.0 ** np.maximum(-np.asarray(decimals), 0)
    # Adding 0.0 converts -0.0 to 0.0.
    return _round_to_integer(x * multiplier / divisor, offset) * divisor / multiplier + 0.0


@dataclass(frozen=True)
class RangeParameter:
    """The interval from `low` to `high` or, with a `step`, the values `low + k * step` in it."""

    low: float
    high: float
    step: float | None = None
    is_log: bool = False
    is_numeric = True

    @property
    def num_values(self) -> float:
        """The number of valid values, which is infinite without a `step`."""
        if self.step is None:
            return math.inf
        return math.floor((self.high - self.low) / self.step + _GRID_TOLERANCE) + 1

    @property
    def grid(self) -> np.ndarray:
        """All valid values, in increasing order. This requires a `step`."""
        return self.round_values(self.low + (self.step or 0) * np.arange(self.num_values))

    @cached_property
    def _grid_decimals(self) -> int:
        """The number of decimals that represents `low` and `step` exactly."""
        numbers = (Decimal(repr(float(value))).normalize() for value in (self.low, self.step or 0))
        return min(max(-int(number.as_tuple().exponent) for number in numbers), _MAX_DECIMALS)

    def normalize(self, x: np.ndarray) -> np.ndarray:
        """Map values to `[0, 1]`, logarithmically if `is_log`."""
        if self.is_log:
            return np.log(np.maximum(x, self.low) / self.low) / math.log(self.high / self.low)
        return (x - self.low) / (self.high - self.low)

    def unnormalize(self, unit_x: np.ndarray) -> np.ndarray:
        """Map `unit_x`, clipped to `[0, 1]`, to valid values."""
        unit_x = unit_x.clip(0, 1)
        if self.is_log:
            return self.round_values(self.low * (self.high / self.low) ** unit_x)
        if self.step:  # Equal bins, so that the end points are as probable as the other values.
            return self.round_values(self.low + self.step * np.floor(unit_x * self.num_values))
        return self.round_values(self.low + unit_x * (self.high - self.low))

    def round_values(
        self, x: np.ndarray, offset: np.ndarray | float = 0.5, high_precision: bool = False
    ) -> np.ndarray:
        """Round to valid values.

        Args:
            x: The values.
            offset: 0.5 rounds to the nearest value. Uniform samples give stochastic rounding.
            high_precision: Whether to keep additional digits, if there is no `step`.

        Returns:
            Valid values, of the shape of `x`.
        """
        x = x.clip(self.low, self.high)
        if self.step:
            index = _round_to_integer((x - self.low) / self.step, offset)
            index = index.clip(0, self.num_values - 1)
            return _round_to_decimals(self.low + index * self.step, self._grid_decimals, 0.5)
        width = self.high - self.low
        magnitude = np.minimum(10 * x, width) if self.is_log else width
        digits = _DEFAULT_DIGITS + (_HIGH_PRECISION_DIGITS if high_precision else 0)
        decimals = digits - np.floor(np.log10(magnitude))
        return _round_to_decimals(x, decimals, offset).clip(self.low, self.high)

    def to_user_values(self, x: np.ndarray) -> np.ndarray:
        """Convert values for output: to integers if all valid values are integers."""
        is_integer = self.step and self.step % 1 == 0 and self.low % 1 == 0
        return x.astype(np.int64) if is_integer and abs(self.high) < _MAX_EXACT_INTEGER else x


@dataclass(frozen=True)
class ChoiceParameter:
    """A finite set of `values`: numbers in increasing order, or categories.

    It has the same methods as `RangeParameter`.
    """

    values: tuple[Any, ...]
    is_numeric: bool

    @cached_property
    def grid(self) -> np.ndarray:
        """The numeric values, or the indices of the categories."""
        return np.array(self.values if self.is_numeric else range(self.num_values), float)

    @property
    def num_values(self) -> int:
        return len(self.values)

    @property
    def low(self) -> float:
        return float(self.grid[0])

    @property
    def high(self) -> float:
        return float(self.grid[-1])

    def _interpolate_index(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.grid, np.arange(self.num_values))

    def normalize(self, x: np.ndarray) -> np.ndarray:
        """Map values to the midpoints of equal bins of `[0, 1]`."""
        return (self._interpolate_index(x) + 0.5) / self.num_values

    def unnormalize(self, unit_x: np.ndarray) -> np.ndarray:
        """Map `unit_x` to the values of the bins that contain it."""
        return self.grid[(unit_x * self.num_values).astype(int).clip(0, self.num_values - 1)]

    def round_values(
        self, x: np.ndarray, offset: np.ndarray | float = 0.5, high_precision: bool = False
    ) -> np.ndarray:
        """Round as `RangeParameter.round_values` does. `high_precision` has no effect."""
        return self.grid[_round_to_integer(self._interpolate_index(x), offset).astype(int)]

    def to_user_values(self, x: np.ndarray) -> list[Any]:
        """Convert `n` values to the corresponding elements of `values`."""
        return [self.values[i] for i in np.rint(self._interpolate_index(x)).astype(int)]


@dataclass(frozen=True)
class ZeroOrRangeParameter:
    """Either 0, or a value of a range that excludes 0. It has the methods of `RangeParameter`."""

    nonzero: RangeParameter
    is_numeric = True

    @property
    def low(self) -> float:
        return min(self.nonzero.low, 0)

    @property
    def high(self) -> float:
        return max(self.nonzero.high, 0)

    @property
    def step(self) -> float | None:
        return self.nonzero.step

    @property
    def is_log(self) -> bool:
        return self.nonzero.is_log

    @property
    def num_values(self) -> float:
        return self.nonzero.num_values + 1

    @property
    def grid(self) -> np.ndarray:
        return np.sort(np.append(self.nonzero.grid, 0))

    def normalize(self, x: np.ndarray) -> np.ndarray:
        """Map 0 to the middle of the first part of `[0, 1]`, and the range to the rest."""
        unit_x = _ZERO_FRACTION + (1 - _ZERO_FRACTION) * self.nonzero.normalize(x).clip(0, 1)
        return np.where(x == 0, _ZERO_FRACTION / 2, unit_x)

    def unnormalize(self, unit_x: np.ndarray) -> np.ndarray:
        x = self.nonzero.unnormalize((unit_x - _ZERO_FRACTION) / (1 - _ZERO_FRACTION))
        return np.where(unit_x < _ZERO_FRACTION, 0.0, x)

    def round_values(
        self, x: np.ndarray, offset: np.ndarray | float = 0.5, high_precision: bool = False
    ) -> np.ndarray:
        nearest_end = np.clip(0, self.nonzero.low, self.nonzero.high)
        is_zero = _round_to_integer(x / nearest_end, offset) < 1
        return np.where(is_zero, 0.0, self.nonzero.round_values(x, offset, high_precision))

    def to_user_values(self, x: np.ndarray) -> np.ndarray:
        return self.nonzero.to_user_values(x)


Parameter = RangeParameter | ChoiceParameter | ZeroOrRangeParameter
