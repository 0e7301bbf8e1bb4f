"""Evaluation of computed columns, inactive factors and constraints on arrays of designs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.campaign.domain import (
    CardinalityConstraint,
    ConditionalConstraint,
    Constraint,
    Expression,
    Lookup,
    MembershipConstraint,
    to_category_levels,
)
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ParsedTable
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import parse_booleans
from botorch_mocu.tables.compositions import is_sum_within_bounds
from botorch_mocu.tables.numbers import compute_printing_error

INACTIVE_LEVEL = ""  # The category of an inactive factor. An inactive number is 0.
SIGNIFICANT_DIGITS = 10  # Of an expression. Decoded inputs have rounding errors beyond them.
LOOKUP_RTOL = 1e-9  # Absorbs the rounding error of decoding a number from its model input.


def is_one_of(values: np.ndarray, allowed_values: Sequence[Any]) -> np.ndarray:
    """Test which of `n` floats or category levels equal one of `allowed_values`."""
    if values.dtype.kind == "f":
        x = values[:, None]
        allowed_numbers = pd.to_numeric(list(allowed_values), errors="coerce")
        return (np.abs(x - allowed_numbers) <= compute_printing_error(x)).any(1)
    codes, distinct_levels = pd.factorize(values, use_na_sentinel=False)
    if all(isinstance(value, bool) for value in allowed_values):
        return np.isin(parse_booleans(list(distinct_levels)), allowed_values)[codes]
    allowed_levels = set(to_category_levels(allowed_values))
    return np.array([text in allowed_levels for text in distinct_levels], bool)[codes]


class DesignColumns(dict[Hashable, np.ndarray]):
    """The columns of `n` designs, as floats or category levels, each evaluated on first use.

    They include the computed columns, and a factor is 0 or `INACTIVE_LEVEL` where it is inactive.
    """

    def __init__(
        self, read_column: Callable[[Hashable], np.ndarray], row_count: int, settings: Settings
    ) -> None:
        """
        Args:
            read_column: Returns the `n` values of a column that is not computed.
            row_count: The number `n` of designs.
            settings: Defines the computed columns and the conditions of the factors.
        """
        self._read_column = read_column
        self._row_count = row_count
        self._settings = settings

    @classmethod
    def from_frame(cls, features: pd.DataFrame, settings: Settings) -> DesignColumns:
        """Wrap `n` rows of parsed features."""
        return cls(lambda name: features[name].to_numpy(), len(features), settings)

    @classmethod
    def from_table(cls, table: ParsedTable, settings: Settings) -> DesignColumns:
        """Wrap the rows of `table`. A column without a role is parsed when it is needed."""

        def read_column(name: Hashable) -> np.ndarray:
            if name in table.values:
                return table.values[name].to_numpy()
            reader = CellReader(table.raw_table)
            if not reader[name].is_numeric:
                return np.asarray(reader.read_levels(name, check_spelling=False), object)
            numbers = reader.read_numbers(name)
            reader.raise_errors()
            return numbers

        return cls(read_column, len(table.values), settings)

    def __missing__(self, name: Hashable) -> np.ndarray:
        match self._settings.parsed_computed.get(name):
            case Lookup() as lookup:
                values = self._evaluate_lookup(name, lookup)
            case Expression() as expression:
                values = self._evaluate_expression(name, expression)
            case _:
                values = self._read_column(name)
                if name in self._settings.activity_conditions:
                    inactive_value = 0.0 if values.dtype.kind == "f" else INACTIVE_LEVEL
                    values = np.where(self.is_active(name), values, inactive_value)
        self[name] = values
        return values

    def is_active(self, name: Hashable) -> np.ndarray:
        """Return the `n` mask of the designs in which the factor `name` matters."""
        return self.meets_conditions(self._settings.activity_conditions.get(name, ()))

    def meets_conditions(self, conditions: Iterable[Constraint]) -> np.ndarray:
        """Test the `n` designs for all `conditions`. One on an inactive factor alone is false."""
        mask = np.ones(self._row_count, bool)
        for condition in conditions:
            mask &= self._evaluate_constraint(condition, if_inactive=False)
        return mask

    def satisfies(self, constraint: Constraint) -> np.ndarray:
        """Test the `n` designs for `constraint`. One on an inactive factor alone holds."""
        if isinstance(constraint, ConditionalConstraint):
            is_met = np.logical_and.reduce(list(map(self.satisfies, constraint.then)))
            return is_met | ~self.meets_conditions(constraint.when)
        return self._evaluate_constraint(constraint, if_inactive=True)

    def _evaluate_constraint(self, constraint: Constraint, if_inactive: bool) -> np.ndarray:
        assert not isinstance(constraint, ConditionalConstraint)
        name, *other_names = constraint.columns
        if isinstance(constraint, MembershipConstraint):
            mask = is_one_of(self[name], constraint.values)
        else:
            terms = np.column_stack([self._get_numbers(column) for column in constraint.columns])
            limits = constraint.limits
            if isinstance(constraint, CardinalityConstraint):
                nonzero_count = (terms != 0).sum(1)
                return (nonzero_count >= limits.lower) & (nonzero_count <= limits.upper)
            weights = np.array(list(constraint.coefficients.values()), float)
            mask = is_sum_within_bounds(terms, weights, limits.lower, limits.upper)
        if other_names or name not in self._settings.activity_conditions:
            return mask
        return np.where(self.is_active(name), mask, if_inactive)

    def _get_numbers(self, name: Hashable) -> np.ndarray:
        values = self[name]
        if values.dtype.kind != "f":
            raise InputError(f"Column {name!r} is a category, so it needs one_of or a lookup.")
        return values

    def _evaluate_expression(self, name: Hashable, expression: Expression) -> np.ndarray:
        inputs: dict[Hashable, Tensor] = {
            column: torch.tensor(self._get_numbers(column)) for column in expression.columns
        }
        values = expression.function(inputs).expand(self._row_count).numpy()
        # Rounding shows 3 * 0.1 as 0.3.
        with np.errstate(all="ignore"):
            factors = 10.0 ** (SIGNIFICANT_DIGITS - np.ceil(np.log10(np.abs(values))))
            rounded = np.rint(values * factors) / factors
        return np.where(np.isfinite(rounded) & (factors >= 1), rounded, values)

    def _evaluate_lookup(self, name: Hashable, lookup: Lookup) -> np.ndarray:
        codes, keys = pd.factorize(self[lookup.column], use_na_sentinel=False)
        if keys.dtype.kind == "f":
            numbers = pd.to_numeric(list(lookup.values), errors="coerce")
            matches = np.isclose(keys[:, None], numbers, rtol=LOOKUP_RTOL, atol=0)
        else:
            texts = np.array(to_category_levels(lookup.values), object)
            matches = keys[:, None] == texts
            if not pd.isna(parse_booleans(list(texts))).any():  # A TOML key is text.
                matches |= parse_booleans(list(keys))[:, None] == parse_booleans(list(texts))
        is_active = self.is_active(lookup.column)
        is_missing = ~matches.any(1)[codes] & is_active
        if is_missing.any():
            key = keys[codes[is_missing.argmax()]]
            key = float(key) if keys.dtype.kind == "f" else key
            raise InputError(f"computed.{name} has no value for {lookup.column!r} = {key!r}.")
        return np.array(list(lookup.values.values()), float)[matches.argmax(1)][codes] * is_active
