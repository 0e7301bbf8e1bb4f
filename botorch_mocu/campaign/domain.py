"""Typed ranges, constraints and computed columns, from the dicts that `schema` has validated."""

import math
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from botorch_mocu.campaign.schema import is_finite_number
from botorch_mocu.priors.expression import list_formula_names, parse_formula
from botorch_mocu.tables.names import normalize_text


def to_category_levels(values: Iterable[Any]) -> list[str]:
    """Normalize `values` to the text that a table's categorical columns store."""
    return [unicodedata.normalize("NFKC", normalize_text(value)) for value in values]


@dataclass(frozen=True)
class IntervalRange:
    """The numbers from `low` to `high`.

    Attributes:
        step: The spacing of a grid, or None for a continuous range.
        log: Whether the feature is log-scaled, or None to infer that from the bounds.
        min_nonzero: The smallest value other than 0, if the range starts at 0 and has one.
    """

    low: float
    high: float
    step: float | None = None
    log: bool | None = None
    min_nonzero: float | None = None

    @property
    def is_numeric(self) -> bool:
        return True


@dataclass(frozen=True)
class DiscreteRange:
    """An explicit set of numbers or category levels."""

    values: tuple[Any, ...]

    @property
    def is_numeric(self) -> bool:
        return all(map(is_finite_number, self.values))

    @property
    def is_boolean(self) -> bool:
        return all(isinstance(value, bool) for value in self.values)

    @property
    def category_levels(self) -> list[str]:
        return to_category_levels(self.values)


@dataclass(frozen=True)
class Limits:
    """The right-hand sides of a constraint. Those that were not given are None."""

    at_least: float | None = None
    at_most: float | None = None
    equals: float | None = None

    @property
    def lower(self) -> float:
        return max((x for x in (self.equals, self.at_least) if x is not None), default=-math.inf)

    @property
    def upper(self) -> float:
        return min((x for x in (self.equals, self.at_most) if x is not None), default=math.inf)


@dataclass(frozen=True)
class LinearConstraint:
    """Limits on a weighted sum of columns, or on a single column."""

    coefficients: Mapping[Hashable, float]
    limits: Limits

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return tuple(self.coefficients)


@dataclass(frozen=True)
class CardinalityConstraint:
    """Limits on the number of `columns` that are nonzero."""

    columns: tuple[Hashable, ...]
    limits: Limits


@dataclass(frozen=True)
class MembershipConstraint:
    """Restricts `column` to one of `values`."""

    column: Hashable
    values: tuple[Any, ...]

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return (self.column,)


@dataclass(frozen=True)
class ConditionalConstraint:
    """Requires all of `then` in the designs that meet all of `when`."""

    when: tuple[Constraint, ...]
    then: tuple[Constraint, ...]

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return tuple(dict.fromkeys(name for part in self.when + self.then for name in part.columns))


@dataclass(frozen=True)
class Lookup:
    """A computed column with one of `values` for each value of `column`."""

    column: Hashable
    values: Mapping[Any, float]

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return (self.column,)


@dataclass(frozen=True)
class Expression:
    """A computed column that is a `function` of a mapping from its `columns` to tensors."""

    function: Callable[..., Any]
    columns: tuple[Hashable, ...]


FeatureRange = IntervalRange | DiscreteRange
Constraint = LinearConstraint | CardinalityConstraint | MembershipConstraint | ConditionalConstraint


def parse_computed(definition: str | Mapping[str, Any]) -> Lookup | Expression:
    """Convert one value of `Settings.computed`."""
    if isinstance(definition, str):
        return Expression(parse_formula(definition), tuple(list_formula_names(definition)))
    return Lookup(definition["column"], definition["values"])


def parse_constraints(definitions: Iterable[Mapping[str, Any]]) -> tuple[Constraint, ...]:
    """Convert a `when`, a `then` or an `active_when`."""
    return tuple(map(parse_constraint, definitions))


def parse_range(definition: Mapping[str, Any]) -> FeatureRange:
    """Convert one value of `Settings.ranges`."""
    if "values" in definition:
        return DiscreteRange(tuple(definition["values"]))
    low, high = definition["between"]
    return IntervalRange(
        low, high, definition.get("step"), definition.get("log"), definition.get("min_nonzero")
    )


def parse_constraint(definition: Mapping[str, Any]) -> Constraint:
    """Convert one item of `Settings.constraints`."""
    if "when" in definition:
        when = parse_constraints(definition["when"])
        return ConditionalConstraint(when, parse_constraints(definition["then"]))
    if "one_of" in definition:
        return MembershipConstraint(definition["column"], tuple(definition["one_of"]))
    limits = Limits(definition.get("at_least"), definition.get("at_most"), definition.get("equals"))
    if "nonzero" in definition:
        return CardinalityConstraint(tuple(definition["nonzero"]), limits)
    return LinearConstraint(definition["sum"], limits)
