"""Campaign settings, from keyword arguments or a TOML file."""

import math
import tomllib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, product
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd
from pydantic import TypeAdapter

from botorch_mocu.acquisition.actions import MAX_OBJECTIVES
from botorch_mocu.campaign import schema
from botorch_mocu.campaign.domain import (
    ConditionalConstraint,
    Constraint,
    Expression,
    FeatureRange,
    Lookup,
    parse_computed,
    parse_constraint,
    parse_constraints,
    parse_range,
    to_category_levels,
)
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables.cells import MAX_NUMBER
from botorch_mocu.tables.errors import create_unknown_name_error

MAX_NESTING_DEPTH = 7  # Admits every valid setting, and keeps recursion off the stack limit.
MAX_CONFIG_BYTES = 2**22  # Bounds the time and memory of parsing a file given by mistake.
_EXCLUSIVE_SETTINGS = (
    *combinations(
        ("maximize", "minimize", "match", "contexts", "covariates", "target_fidelity"), 2
    ),
    *product(("contexts", "covariates", "target_fidelity"), ("ignore",)),
    *product(("covariates",), ("features", "ranges")),
    *product(("batch_constant",), ("maximize", "minimize", "match", "covariates", "ignore")),
    *product(
        ("computed",),
        ("features", "ranges", "contexts", "covariates", "target_fidelity", "batch_constant"),
    ),
    *product(("maximize", "minimize", "match"), ("read_as",)),
)


def to_column_list(columns: Any) -> list[Any]:
    """Convert one column name, several or None to a list without duplicates."""
    if columns is None:
        return []
    return list(dict.fromkeys(columns)) if pd.api.types.is_list_like(columns) else [columns]


def _check_size(key: object, value: Any, depth: int = 0) -> None:
    """Reject a setting whose magnitude or nesting depth would overflow later."""
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"The setting {key!r} is nested too deeply.")
    if isinstance(value, int | float) and MAX_NUMBER < abs(value) != math.inf:
        raise InputError(f"The setting {key!r} has a number past the limit of {MAX_NUMBER:g}.")
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _check_size(key, part, depth + 1)


@dataclass
class Settings:
    r"""The keywords of `Campaign`, which are also the keys of its TOML file.

    Attributes:
        maximize: The target column, or a list of them, where more is better.
        minimize: Likewise, where less is better. Up to four targets in all.
        match: For further targets, the value to come close to or the `[low, high]` to fall in.
        features: The columns that describe a design. By default, all but identifiers, notes,
            constants and other outcomes.
        ignore: Columns that are never features.
        read_as: For text columns, "formula", "smiles" or "category", to override the inferred kind.
        feature_sets: Competing sets of columns, each of which becomes one member of the model.
        ranges: Instead of a list of candidates, each feature's `[low, high]`, or
            `{"between": [low, high], "step": step, "log": bool}`, or `{"values": [...]}`.
            `values` may map names to SMILES. `min_nonzero` is the smallest amount other than 0, and
            `active_when` a constraint outside which the feature has no effect.
        constraints: Each is `{"column": name}`, `{"sum": names or {name: weight}}` or
            `{"nonzero": names}`, with `at_least`, `at_most` or `equals`; or a column with `one_of`.
            A column with empty cells is a measured outcome. `{"when": ..., "then": ...}` has two
            such constraints, or lists of them.
        cost: Each experiment's cost: a number, a column or a computed column. Scores are then per
            unit of it.
        noise: A measurement's known standard deviation, or the column that holds it. With
            several measured columns, a mapping from each.
        target_bounds: For measured columns, the `[low, high]` that a result can physically be.
            Either may be infinite. A yield, conversion or purity in percent has `[0, 100]` by
            default. A result beyond a bound moves it.
        knowledge: Statements from `botorch_mocu.priors`, by column name and in raw units.
        earlier: Related campaigns with the same target, each a file or a DataFrame. In a TOML
            file, paths are relative to it.
        descriptors: How many descriptors to search the measured rows for, for each target. They
            become one more feature set.
        final_choice: With one measured column, what a result may change the recommendation to:
            "measured" for a design that has been tried by then, or "any" for any row.
        replicate: Whether an open row may be suggested although its design has been measured.
            The model then expects noisier results.
        id: A column that names the rows, and so is not a feature.
        seed: Fixes every random choice.
        sheet: The worksheet to read. By default, the visible one that has the target.
        contexts: Features, such as the substrate, that each experiment sets but the recommendation
            does not: it must serve all their combinations.
        context_aggregation: Whether conditions are valued by their "mean" or their "worst" context.
        covariates: Columns, such as the day, that are modelled but never chosen. Predictions are
            averaged over their recorded values.
        target_fidelity: For columns that name the source of a result, the value that counts. Other
            sources are suggested by gain per cost, but never recommended.
        batch_constant: Features that all the runs of one batch share.
        objective_weights: For each target, the positive value of one unit. Their weighted sum is
            then the only objective.
        reference_point: For each target of a Pareto front, the worst acceptable value or distance.
        computed: Exact columns, each an expression or `{"column": name, "values": {...}}`. They
            may be targets, constrained, or the cost.
        unit_value: The value, in units of cost, of one unit of the target or the weighted sum.
    """

    maximize: schema.ColumnNames = field(default_factory=list)
    minimize: schema.ColumnNames = field(default_factory=list)
    features: schema.ColumnNames = field(default_factory=list)
    feature_sets: schema.FeatureSets = field(default_factory=list)
    ranges: dict[Hashable, schema.Range] = field(default_factory=dict)
    constraints: list[schema.Constraint] = field(default_factory=list)
    cost: schema.ColumnName = None
    noise: schema.Noise = None
    knowledge: list[schema.Statement] = field(default_factory=list)
    descriptors: schema.DescriptorCount = 0
    id: schema.ColumnName = None
    seed: schema.Seed = 0
    final_choice: schema.FinalChoice = "measured"
    replicate: schema.Boolean = False
    ignore: schema.ColumnNames = field(default_factory=list)
    target_bounds: dict[Hashable, schema.Bounds] = field(default_factory=dict)
    match: dict[Hashable, schema.Match] = field(default_factory=dict)
    read_as: dict[Hashable, schema.ColumnKind] = field(default_factory=dict)
    earlier: schema.Sources = field(default_factory=list)
    sheet: str | None = None
    contexts: schema.ColumnNames = field(default_factory=list)
    context_aggregation: schema.Aggregation = "mean"
    covariates: schema.ColumnNames = field(default_factory=list)
    target_fidelity: dict[Hashable, schema.DiscreteValue] = field(default_factory=dict)
    batch_constant: schema.ColumnNames = field(default_factory=list)
    objective_weights: dict[Hashable, schema.PositiveNumber] = field(default_factory=dict)
    reference_point: dict[Hashable, schema.Number] = field(default_factory=dict)
    computed: dict[str, schema.ComputedColumn] = field(default_factory=dict)
    unit_value: schema.PositiveNumber | None = None

    def __post_init__(self) -> None:
        vars(self).update(schema.validate_settings(_SCHEMA, vars(self)))
        if not 1 <= len(self.targets) <= MAX_OBJECTIVES:
            raise InputError(
                f"Name 1 to {MAX_OBJECTIVES} target columns, to maximize, minimize or match."
            )
        for first, second in _EXCLUSIVE_SETTINGS:
            if both := set(getattr(self, first)) & set(getattr(self, second)):
                raise InputError(f"Column {both.pop()!r} is in both `{first}` and `{second}`.")
        for name in self.context_columns + self.covariates:
            if name in (self.id, self.cost):
                raise InputError(
                    f"Column {name!r} is the id or the cost, so it cannot be a context, a "
                    "covariate or a fidelity."
                )
        if self.context_aggregation != "mean" and not self.contexts:
            raise InputError("context_aggregation needs contexts.")
        if self.objective_weights and self.reference_point:
            raise InputError("objective_weights give one objective, which has no reference_point.")
        if self.unit_value is not None and self.cost is None:
            raise InputError("unit_value needs a cost to be compared with.")
        try:
            TopologicalSorter(self._dependencies).prepare()
        except CycleError as error:
            cycle = " on ".join(map(repr, reversed(error.args[1])))
            raise InputError(f"computed or active_when is circular: {cycle}.") from None

    @property
    def targets(self) -> list[Hashable]:
        return self.maximize + self.minimize + list(self.match)

    @property
    def measured_targets(self) -> list[Hashable]:
        """The `targets` that are not computed."""
        return [name for name in self.targets if name not in self.computed]

    @property
    def context_columns(self) -> list[Hashable]:
        """The features that an experiment sets but an action does not: contexts and fidelities."""
        return self.contexts + list(self.target_fidelity)

    @property
    def windows(self) -> dict[Hashable, list[float]]:
        """The targets to match that have an interval, and not one value."""
        return {name: target for name, target in self.match.items() if isinstance(target, list)}

    @property
    def signs(self) -> list[int]:
        """For each of `targets`, 1 to maximize it, -1 to minimize it or 0 to match it."""
        return [1] * len(self.maximize) + [-1] * len(self.minimize) + [0] * len(self.match)

    @property
    def sign_by_target(self) -> dict[Hashable, int]:
        """The `signs`, by column name."""
        return dict(zip(self.targets, self.signs, strict=True))

    @cached_property
    def parsed_ranges(self) -> dict[Hashable, FeatureRange]:
        """The `ranges`, as typed objects."""
        return {name: parse_range(definition) for name, definition in self.ranges.items()}

    @cached_property
    def parsed_constraints(self) -> list[Constraint]:
        """The `constraints`, as typed objects."""
        return list(map(parse_constraint, self.constraints))

    @cached_property
    def parsed_computed(self) -> dict[Hashable, Lookup | Expression]:
        """The `computed` columns, as typed objects."""
        return {name: parse_computed(definition) for name, definition in self.computed.items()}

    @cached_property
    def activity_conditions(self) -> dict[Hashable, tuple[Constraint, ...]]:
        """The `active_when` of each range that has one."""
        ranges = self.ranges.items()
        return {
            name: parse_constraints(r["active_when"]) for name, r in ranges if "active_when" in r
        }

    @property
    def simple_constraints(self) -> list[Constraint]:
        """All constraints, with those of a `when`, a `then` or an `active_when` listed singly."""
        constraints = [part for parts in self.activity_conditions.values() for part in parts]
        for constraint in self.parsed_constraints:
            constraints += (
                [*constraint.when, *constraint.then]
                if isinstance(constraint, ConditionalConstraint)
                else [constraint]
            )
        return constraints

    @cached_property
    def structures(self) -> dict[Hashable, dict[str, str]]:
        """For each range of named substances, the SMILES or formula of each category level."""
        return {
            name: dict(zip(to_category_levels(values), values.values(), strict=True))
            for name, definition in self.ranges.items()
            if isinstance(values := definition.get("values"), dict)
        }

    @cached_property
    def _dependencies(self) -> dict[Hashable, list[Hashable]]:
        """The columns that each computed column, or the activity of each factor, refers to."""
        graph = {name: list(column.columns) for name, column in self.parsed_computed.items()}
        for name, conditions in self.activity_conditions.items():
            graph[name] = [column for condition in conditions for column in condition.columns]
        return graph

    def list_dependencies(self, names: Iterable[Hashable]) -> list[Hashable]:
        """List the table's columns that determine the values of the columns `names`."""
        visited = list(dict.fromkeys(names))
        for name in visited:
            visited += [other for other in self._dependencies.get(name, ()) if other not in visited]
        return [name for name in dict.fromkeys(visited) if name not in self.computed]

    @classmethod
    def read(cls, path: str | PathLike[str] | None, **options: Any) -> Settings:
        """Read the TOML file at `path`, if given. `options` that are not None override it."""
        stored = {} if path is None else _read_toml(Path(path))
        if path is not None and isinstance(stored.get("earlier"), str | list):
            names = [stored["earlier"]] if isinstance(stored["earlier"], str) else stored["earlier"]
            stored["earlier"] = [Path(path).parent / str(name) for name in names]
        merged = stored | {name: value for name, value in options.items() if value is not None}
        for key, value in merged.items():
            if key not in cls.__dataclass_fields__:
                raise create_unknown_name_error("setting named", key, cls.__dataclass_fields__)
            _check_size(key, value)
        return cls(**merged)

    def as_data(self) -> dict[str, Any]:
        """Return options for `read`: plain data, unless a formula has functions or priors."""
        kinds = {kind: name for name, kind in schema.KNOWLEDGE_TYPES.items()}
        statements = []
        for statement in self.knowledge:
            target_item, (_, subject), *other_items = vars(statement).items()
            entry = {kinds[type(statement)]: subject, **dict([target_item, *other_items])}
            statements.append({key: value for key, value in entry.items() if value is not None})
        options = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return options | {"knowledge": statements}


_SCHEMA = TypeAdapter(TypedDict("Settings", Settings.__annotations__))  # type: ignore[operator]


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_CONFIG_BYTES // 2**20} MB.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    except ValueError:
        raise InputError(f"{path} has a number past the limit of {MAX_NUMBER:g}.") from None
