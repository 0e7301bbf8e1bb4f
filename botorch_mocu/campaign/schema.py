"""The type of each campaign setting, for pydantic to validate and normalize."""

import math
from collections.abc import Hashable, Mapping
from numbers import Integral, Real
from os import PathLike
from typing import Annotated, Any, Literal, TypedDict, get_args

import numpy as np
import pandas as pd
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StrictBool,
    StrictStr,
    Tag,
    TypeAdapter,
    ValidationError,
)

from botorch_mocu.exceptions import InputError
from botorch_mocu.priors import Decreasing, Formula, Increasing, Irrelevant, Knowledge, NoiseLevel
from botorch_mocu.tables.errors import create_unknown_name_error
from botorch_mocu.tables.substances import COLUMN_KINDS

MAX_SOURCE_TASKS = 10  # Each one is fitted separately, and adds a model input.
MAX_SEED = 2**63 - 2**21  # Leaves room for the row count, which is added to the seed.
MAX_DESCRIPTORS = 100  # Far more than a lab's table can support.
MIN_RELATIVE_STEP = 1e-12  # A smaller step is lost to float64 rounding.
MAX_SHOWN_LENGTH = 80  # Characters of an invalid value that a message repeats.

# The two forms of a setting. They appear in an error's location, from which they are removed.
_DEFAULT_TAG = "<default form>"
_ALTERNATIVE_TAG = "<alternative form>"

KNOWLEDGE_TYPES: dict[str, type[Knowledge]] = {
    "increasing": Increasing,
    "decreasing": Decreasing,
    "irrelevant": Irrelevant,
    "noise": NoiseLevel,
    "formula": Formula,
}


def _describe_value(value: Any) -> str:
    """Return the start of `repr(value)`, on one line."""
    return " ".join(repr(value).split())[:MAX_SHOWN_LENGTH]


def is_finite_number(value: Any) -> bool:
    """Test whether `value` is a finite real number, and not a Boolean."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _to_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def _check_real(value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or value != value:
        raise ValueError(f"expected a number, got {_describe_value(value)}")
    return _to_builtin(value)


def _check_finite(value: Any) -> float:
    if math.isinf(_check_real(value)):
        raise ValueError(f"expected a finite number, got {value}")
    return _to_builtin(value)


def _check_positive(value: Any) -> float:
    if _check_finite(value) <= 0:
        raise ValueError(f"expected a positive number, got {value}")
    return _to_builtin(value)


def _check_column(value: Any) -> Hashable:
    if not pd.api.types.is_hashable(value):
        raise ValueError(f"expected one column name, got {_describe_value(value)}")
    return _to_builtin(value)


def _check_discrete_value(value: Any) -> Hashable:
    if not pd.api.types.is_scalar(value) or pd.isna(value):
        raise ValueError(f"expected a number, text, true or false, got {_describe_value(value)}")
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return _check_finite(value) if is_number else _to_builtin(value)


def _to_list(value: Any) -> list[Any]:
    """Wrap a single item. A mapping is an error, since its values would be dropped."""
    if isinstance(value, Mapping):
        raise ValueError(f"expected a list, got the key-value pairs {_describe_value(value)}")
    if value is None:
        return []
    return list(value) if pd.api.types.is_list_like(value) else [value]


def _drop_duplicates(items: list[Hashable]) -> list[Hashable]:
    return list(dict.fromkeys(items))


def _check_interval(value: Any) -> list[float]:
    is_pair = isinstance(value, list | tuple | np.ndarray) and np.shape(value) == (2,)
    if not (is_pair and _check_real(value[0]) < _check_real(value[1])):
        raise ValueError(f"expected [low, high] with low < high, got {_describe_value(value)}")
    return list(map(_to_builtin, value))


def _check_finite_interval(value: Any) -> list[float]:
    return list(map(_check_finite, _check_interval(value)))


def _check_match(value: Any) -> float | list[float]:
    if is_finite_number(value):
        return _check_finite(value)
    if pd.api.types.is_list_like(value) and any(map(is_finite_number, value)):
        return _check_interval(value)
    raise ValueError(f"expected a number, or [low, high], got {_describe_value(value)}")


def _check_noise(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {column: _check_noise_source(source) for column, source in value.items()}
    return None if value is None else _check_noise_source(value)


def _check_noise_source(value: Any) -> float | str:
    if not (isinstance(value, str) or (is_finite_number(value) and value >= 0)):
        raise ValueError(f"expected an sd of 0 or more, or a column, got {_describe_value(value)}")
    return _to_builtin(value)


def _to_integer(value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ValueError(f"expected a whole number, got {_describe_value(value)}")
    return int(value)


def _build_option_validator(kind: str, options: tuple[str, ...]) -> BeforeValidator:
    """Build a validator whose error suggests the nearest of the `options`."""

    def check_option(value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            raise create_unknown_name_error(kind, value, options)
        return value

    return BeforeValidator(check_option)


Number = Annotated[Any, BeforeValidator(_check_finite)]
PositiveNumber = Annotated[Any, BeforeValidator(_check_positive)]
Boolean = Annotated[StrictBool, BeforeValidator(_to_builtin)]
ColumnName = Annotated[Any, BeforeValidator(_check_column)]
ColumnNames = Annotated[
    list[ColumnName], BeforeValidator(_to_list), AfterValidator(_drop_duplicates)
]
DiscreteValue = Annotated[Any, BeforeValidator(_check_discrete_value)]
DiscreteValues = Annotated[
    list[DiscreteValue],
    Field(min_length=1),
    BeforeValidator(_to_list),
    AfterValidator(_drop_duplicates),
]
Bounds = Annotated[Any, BeforeValidator(_check_interval)]
Match = Annotated[Any, BeforeValidator(_check_match)]
Noise = Annotated[Any, BeforeValidator(_check_noise)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED), BeforeValidator(_to_integer)]
DescriptorCount = Annotated[int, Field(ge=0, le=MAX_DESCRIPTORS), BeforeValidator(_to_integer)]
FeatureSets = Annotated[
    list[Annotated[ColumnNames, Field(min_length=1)]], BeforeValidator(_to_list)
]
ColumnKind = Annotated[Any, _build_option_validator("way to read a column named", COLUMN_KINDS)]
FinalChoiceName = Literal["measured", "any"]
FinalChoice = Annotated[
    FinalChoiceName, _build_option_validator("option", get_args(FinalChoiceName))
]
AggregationName = Literal["mean", "worst"]
Aggregation = Annotated[
    AggregationName, _build_option_validator("option", get_args(AggregationName))
]


def _to_sources(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | PathLike | pd.DataFrame) else _to_list(value)


Sources = Annotated[list[Any], Field(max_length=MAX_SOURCE_TASKS), BeforeValidator(_to_sources)]


def _check_keys(value: Any, valid_keys: Any) -> Any:
    """Return the mapping `value`, or suggest the nearest of `valid_keys` for an unknown key."""
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a table of keys, got {_describe_value(value)}")
    for key in value:
        if key not in valid_keys:
            raise create_unknown_name_error("key named", key, valid_keys)
    return value


def _to_weights(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping | pd.Series):
        return dict(value)
    columns = list(map(_check_column, _to_list(value)))
    if len(set(columns)) < len(columns):
        raise ValueError(f"{_describe_value(value)} names a column twice")
    return dict.fromkeys(columns, 1.0)


class _ConstraintFields(TypedDict, total=False):
    column: ColumnName
    sum: Annotated[dict[ColumnName, Number], Field(min_length=1), BeforeValidator(_to_weights)]
    nonzero: Annotated[ColumnNames, Field(min_length=1)]
    at_least: Number
    at_most: Number
    equals: DiscreteValue
    one_of: DiscreteValues


def _normalize_constraint(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `{"sum": weights}` or `{"nonzero": names}` with limits, or a column's `one_of`."""
    subjects = [key for key in ("column", "sum", "nonzero") if key in fields]
    limits = {key: value for key, value in fields.items() if key not in subjects}
    is_numeric = "one_of" not in limits and all(map(is_finite_number, limits.values()))
    if subjects == ["column"] and len(limits) == 1 and not is_numeric:
        return {"column": fields["column"], "one_of": limits.get("one_of") or [limits["equals"]]}
    if len(subjects) != 1 or not limits or not is_numeric:
        raise ValueError(
            f"{fields} needs one of column, sum and nonzero, with a number as limit; or a column "
            "with one_of"
        )
    return {"sum": {fields["column"]: 1.0}, **limits} if subjects == ["column"] else fields


SimpleConstraint = Annotated[
    _ConstraintFields,
    BeforeValidator(lambda value: _check_keys(value, _ConstraintFields.__annotations__)),
    AfterValidator(_normalize_constraint),
]


def _to_constraint_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, Mapping) else _to_list(value)


Conjunction = Annotated[
    list[SimpleConstraint], Field(min_length=1), BeforeValidator(_to_constraint_list)
]


class _ConditionalFields(TypedDict):
    when: Conjunction
    then: Conjunction


def _classify_constraint(value: Any) -> str:
    is_conditional = isinstance(value, Mapping) and ("when" in value or "then" in value)
    return _ALTERNATIVE_TAG if is_conditional else _DEFAULT_TAG


Constraint = Annotated[
    Annotated[SimpleConstraint, Tag(_DEFAULT_TAG)]
    | Annotated[
        _ConditionalFields,
        BeforeValidator(lambda value: _check_keys(value, _ConditionalFields.__annotations__)),
        Tag(_ALTERNATIVE_TAG),
    ],
    Discriminator(_classify_constraint),
]


def _classify_mapping(value: Any) -> str:
    return _ALTERNATIVE_TAG if isinstance(value, Mapping) else _DEFAULT_TAG


class _LookupFields(TypedDict):
    column: ColumnName
    values: Annotated[dict[DiscreteValue, Number], Field(min_length=1)]


ComputedColumn = Annotated[
    Annotated[StrictStr, Tag(_DEFAULT_TAG)]
    | Annotated[
        _LookupFields,
        BeforeValidator(lambda value: _check_keys(value, _LookupFields.__annotations__)),
        Tag(_ALTERNATIVE_TAG),
    ],
    Discriminator(_classify_mapping),
]
RangeValues = Annotated[
    Annotated[DiscreteValues, Tag(_DEFAULT_TAG)]
    | Annotated[dict[StrictStr, StrictStr], Field(min_length=1), Tag(_ALTERNATIVE_TAG)],
    Discriminator(_classify_mapping),
]


class _RangeFields(TypedDict, total=False):
    values: RangeValues
    between: Annotated[Any, BeforeValidator(_check_finite_interval)]
    step: Number
    log: Boolean
    min_nonzero: PositiveNumber
    active_when: Conjunction


def _expand_range(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _check_keys(value, _RangeFields.__annotations__)
    if np.shape(np.array(value, object)) != (2,) or not all(isinstance(v, Real) for v in value):
        raise ValueError(
            f"expected [low, high] or {{values = [...]}}, got {_describe_value(value)}"
        )
    return {"between": value}


def _check_range(definition: _RangeFields) -> _RangeFields:
    if "between" not in definition:
        if set(definition) - {"active_when"} != {"values"}:
            raise ValueError("a range needs between = [low, high], or only values")
        return definition
    low, high = definition["between"]
    if "values" in definition:
        raise ValueError("beside between, a range takes step and log, but not values")
    min_step = MIN_RELATIVE_STEP * max(-low, high)
    if "step" in definition and not min_step < definition["step"] <= high - low:
        raise ValueError("the step must be positive, and fit within its range")
    if "min_nonzero" in definition and not low == 0 < definition["min_nonzero"] < high:
        raise ValueError("min_nonzero must lie inside a range that starts at 0")
    if definition.get("log") and definition.get("min_nonzero", low) <= 0:
        raise ValueError("a range must be positive to be in logs")
    return definition


Range = Annotated[_RangeFields, BeforeValidator(_expand_range), AfterValidator(_check_range)]


class _KnowledgeFields(TypedDict, total=False):
    increasing: ColumnName
    decreasing: ColumnName
    irrelevant: ColumnName
    noise: Number
    factor: Number
    formula: Any
    coefficients: dict[Any, Any]
    target: ColumnName


_KNOWLEDGE_ADAPTER = TypeAdapter(_KnowledgeFields)


def _to_knowledge(value: Any) -> Knowledge:
    if isinstance(value, Knowledge):
        return value
    fields: dict[str, Any] = dict(
        _KNOWLEDGE_ADAPTER.validate_python(_check_keys(value, _KnowledgeFields.__annotations__))
    )
    kinds = [key for key in fields if key in KNOWLEDGE_TYPES]
    if len(kinds) != 1:
        raise ValueError(f"expected one of {list(KNOWLEDGE_TYPES)}, got {_describe_value(value)}")
    knowledge_type = KNOWLEDGE_TYPES[kinds[0]]
    subject = fields.pop(kinds[0])
    if unexpected_keys := fields.keys() - knowledge_type.__dataclass_fields__.keys():
        raise ValueError(f"{kinds[0]} does not take {unexpected_keys.pop()}")
    if knowledge_type is Formula and not (isinstance(subject, str) or callable(subject)):
        raise ValueError(f"expected a formula as text, got {_describe_value(subject)}")
    return knowledge_type(subject, **fields)  # type: ignore[call-arg]


Statement = Annotated[Any, BeforeValidator(_to_knowledge)]


def validate_settings(schema: TypeAdapter, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the normalized `values`, or raise an `InputError` with one message per problem."""
    try:
        return schema.validate_python(values)
    except ValidationError as error:
        raise InputError(*map(_format_error, error.errors())) from None


def _format_error(error: Mapping[str, Any]) -> str:
    name, *path = (key for key in error["loc"] if key not in (_DEFAULT_TAG, _ALTERNATIVE_TAG))
    location = name + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        problem = f"{error['msg']}, got {_describe_value(error['input'])}"
    if not problem.endswith((".", "?")):
        problem += "."
    return f"The setting {location} is invalid: {problem}"
