"""Tables and settings as JSON data, with the type of every label and cell."""

import datetime
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from botorch_mocu.tables import RawTable

# A value that JSON lacks is an object with one of these keys.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "pairs": dict,
    "tuple": tuple,
    "float": float,
    "decimal": Decimal,
    "timestamp": pd.Timestamp,
    "timedelta": pd.Timedelta,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "period": lambda arguments: pd.Period(*arguments),
    "interval": lambda arguments: pd.Interval(*arguments),
}
_TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?([+-]\d\d:\d\d)?"
_TIMEDELTA_PATTERN = r"-?\d+ days \+?\d\d:\d\d:\d\d(\.\d+)?"


def encode_value(value: Any) -> Any:
    """Convert `value` to JSON data that `decode_object` restores. Other types become text."""
    match value:
        case str() | bool() | int() | None:
            return value
        case float():
            if math.isnan(value):
                return None
            return {"float": str(value)} if math.isinf(value) else value
        case Mapping():
            return {"pairs": [list(map(encode_value, pair)) for pair in value.items()]}
        case tuple():
            return {"tuple": list(map(encode_value, value))}
        case list():
            return list(map(encode_value, value))
        case _ if pd.api.types.is_scalar(value) and pd.isna(value):
            return None
        case datetime.datetime() | np.datetime64():
            return {"timestamp": pd.Timestamp(value).isoformat()}
        case datetime.timedelta() | np.timedelta64():
            return {"timedelta": str(pd.Timedelta(value))}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.time():
            return {"time": value.isoformat()}
        case Decimal():
            return {"decimal": str(value)}
        case pd.Period():
            return {"period": [str(value), value.freqstr]}
        case pd.Interval():
            return {"interval": encode_value([value.left, value.right, value.closed])}
    return encode_value(value.item()) if hasattr(value, "item") else str(value)


def decode_object(data: dict[str, Any]) -> Any:
    """Restore one JSON object; this is the `object_hook` of `json.loads`."""
    if len(data) == 1 and (tag := next(iter(data))) in _DECODERS:
        return _DECODERS[tag](data[tag])
    return data


def _encode_column(values: pd.Series | pd.Index) -> dict[str, Any]:
    data = {"name": values.name, "dtype": str(values.dtype), "cells": values.tolist()}
    if isinstance(values.dtype, pd.CategoricalDtype):
        data["categories"] = _encode_column(values.dtype.categories)
        data["ordered"] = values.dtype.ordered
    return data


def _decode_column(data: Mapping[str, Any]) -> pd.Series:
    dtype = data["dtype"]
    if "categories" in data:
        dtype = pd.CategoricalDtype(pd.Index(_decode_column(data["categories"])), data["ordered"])
    return pd.Series(data["cells"], dtype=dtype, name=data["name"])


def encode_table(table: RawTable) -> dict[str, Any]:
    """Convert a table to data for `encode_value`, with one column for each index level."""
    index = table.frame.index
    return {
        "levels": [_encode_column(index.get_level_values(i)) for i in range(index.nlevels)],
        "columns": [_encode_column(values) for _, values in table.frame.items()],
        "lines": table.line_numbers.tolist(),
        "remarks": list(table.remarks),
        "separator": table.separator,
    }


def decode_table(data: Mapping[str, Any]) -> RawTable:
    """Restore a table of any campaign format."""
    index_levels = map(_decode_column, data["levels"]) if "levels" in data else _migrate_index(data)
    first, *others = index_levels
    index = (
        pd.MultiIndex.from_arrays([first, *others])
        if others
        else pd.Index(first, dtype=first.dtype, tupleize_cols=False)
    )
    columns = {column["name"]: _decode_column(column) for column in data["columns"]}
    return RawTable(
        pd.DataFrame(columns).set_axis(index),
        pd.Series(data["lines"], dtype=int),
        tuple(data.get("remarks", ())),
        data.get("separator", ","),
    )


def _migrate_index(data: Mapping[str, Any]) -> list[pd.Series]:
    """Split the index of formats 1 to 3 into levels. They stored times in a MultiIndex as text."""
    names = data["index"]["names"]
    if len(names) == 1:
        return [_decode_column(data["index"])]
    index_levels = []
    for name, (_, labels) in zip(
        names, pd.DataFrame(data["index"]["cells"], columns=range(len(names))).items(), strict=True
    ):
        if len(labels) and labels.astype(str).str.fullmatch(_TIMESTAMP_PATTERN).all():
            labels = labels.map(pd.Timestamp)
        elif len(labels) and labels.astype(str).str.fullmatch(_TIMEDELTA_PATTERN).all():
            labels = labels.map(pd.Timedelta)
        index_levels.append(labels.rename(name))
    return index_levels
