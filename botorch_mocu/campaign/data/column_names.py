"""Resolution of the column names in a campaign's settings to a table's exact headers."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from botorch_mocu.campaign.schema import is_finite_number
from botorch_mocu.campaign.settings import Settings, to_column_list
from botorch_mocu.exceptions import InputError
from botorch_mocu.priors.expression import list_formula_names
from botorch_mocu.tables import RawTable
from botorch_mocu.tables.names import resolve_column


def resolve_column_names(settings: Settings, table: RawTable) -> Settings:
    """Return `settings` with each column name replaced by its exact header in `table`."""
    columns = pd.Index(to_column_list([*table.frame, *settings.computed]), tupleize_cols=False)
    resolve_name = partial(
        resolve_column, columns=columns if settings.computed else table.frame.columns
    )

    def resolve_keys(setting: str, by_column: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        names = pd.Index(map(resolve_name, by_column), tupleize_cols=False, dtype=object)
        if names.has_duplicates:
            raise InputError(f"`{setting}` names column {names[names.duplicated()][0]!r} twice.")
        return dict(zip(names, by_column.values(), strict=True))

    def resolve_noise(source: object) -> object:
        return resolve_name(source) if isinstance(source, str) else source

    def resolve_constraint(definition: Any) -> Any:
        if "when" in definition:
            return {key: list(map(resolve_constraint, parts)) for key, parts in definition.items()}
        if "sum" in definition:
            return definition | {"sum": resolve_keys("sum", definition["sum"])}
        if "nonzero" in definition:
            return definition | {"nonzero": list(map(resolve_name, definition["nonzero"]))}
        return definition | {"column": resolve_name(definition["column"])}

    def resolve_range(definition: Any) -> Any:
        if "active_when" not in definition:
            return definition
        return definition | {
            "active_when": list(map(resolve_constraint, definition["active_when"]))
        }

    def resolve_computed(definition: Any) -> Any:
        if not isinstance(definition, str):
            return definition | {"column": resolve_name(definition["column"])}
        headers = {name: resolve_name(name) for name in list_formula_names(definition)}

        def quote_header(match: re.Match) -> str:
            name = match[0].strip("`")
            return match[0] if headers.get(name, name) == name else f"`{headers[name]}`"

        return re.sub(r"`[^`]*`|\w+", quote_header, definition)

    cost = settings.cost
    if is_finite_number(cost) and cost not in table.frame:
        if cost <= 0:
            raise InputError(f"The cost must be positive, got {cost}.")
    elif cost is not None:
        cost = resolve_name(cost)
    noise = resolve_noise(settings.noise)
    if isinstance(noise, Mapping):
        sources = resolve_keys("noise", noise)
        noise = {name: resolve_noise(source) for name, source in sources.items()}
    column_lists: dict[str, Any] = {
        key: list(map(resolve_name, getattr(settings, key)))
        for key in (
            "maximize",
            "minimize",
            "features",
            "ignore",
            "contexts",
            "covariates",
            "batch_constant",
        )
    }
    column_mappings: dict[str, Any] = {
        key: resolve_keys(key, getattr(settings, key))
        for key in (
            "ranges",
            "match",
            "read_as",
            "target_bounds",
            "target_fidelity",
            "objective_weights",
            "reference_point",
        )
    }
    column_mappings["ranges"] = {
        name: resolve_range(r) for name, r in column_mappings["ranges"].items()
    }
    return replace(
        settings,
        **column_lists,
        **column_mappings,
        feature_sets=[list(map(resolve_name, names)) for names in settings.feature_sets],
        constraints=list(map(resolve_constraint, settings.constraints)),
        id=None if settings.id is None else resolve_name(settings.id),
        cost=cost,
        computed={name: resolve_computed(column) for name, column in settings.computed.items()},
        noise=noise,
    )
