"""Saving and loading a fitted descriptor estimator as JSON."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from botorch_mocu.afe.expressions import Expression
from botorch_mocu.afe.linear_model import LinearModel
from botorch_mocu.afe.operators import OPERATORS
from botorch_mocu.exceptions import InputError
from botorch_mocu.support.files import write_atomically

# Format 2 added the unit offsets; format 1 treated every temperature as a difference.
FORMAT_VERSION = 2

# The keys below are part of the file format. This maps the fields of `LinearModel` to them.
MODEL_KEYS = {
    "expressions": "expressions",
    "slopes": "slopes",
    "intercept": "intercept",
    "training_error": "error",
    "standard_errors": "errors",
    "validation_error": "new_error",
    "baseline_error": "baseline",
}
MODEL_KEY = "_model"
PARETO_FRONT_KEY = "_front"
UNIT_FACTORS_KEY = "_factors"
UNIT_OFFSETS_KEY = "_offsets"
# Public fitted attributes, which are stored under their names if the estimator has them.
PUBLIC_ATTRIBUTES = (
    "classes_",
    "feature_names_in_",
    "n_features_in_",
    "n_evaluations_",
    "exhaustive_complexity_",
)


def save_estimator(estimator: Any, path: str | PathLike[str]) -> None:
    """Write the parameters and the fitted state of a `DescriptorEstimator` to `path`."""
    # JSON keys must be strings, but column names need not be.
    parameters = estimator.get_params() | {"units": list((estimator.units or {}).items())}
    state = {name: value for name, value in vars(estimator).items() if name in PUBLIC_ATTRIBUTES}
    state[UNIT_FACTORS_KEY] = estimator._unit_factors
    state[UNIT_OFFSETS_KEY] = estimator._unit_offsets
    state[MODEL_KEY] = _encode_model(estimator._model)
    state[PARETO_FRONT_KEY] = [_encode_model(model) for model in estimator._pareto_front]
    data = {
        "format": FORMAT_VERSION,
        "class": type(estimator).__name__,
        "parameters": parameters,
        "state": state,
    }
    write_atomically(path, json.dumps(data, default=lambda array: array.tolist()))


def load_estimator(estimator_type: Any, path: str | PathLike[str]) -> Any:
    """Read an estimator of `estimator_type`, raising `InputError` if the file is not one."""
    text = Path(path).read_text(encoding="utf-8")
    try:
        return _decode_estimator(estimator_type, json.loads(text))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved {estimator_type.__name__}: {error}.") from error


def _decode_estimator(estimator_type: Any, data: Any) -> Any:
    if data["format"] not in (1, FORMAT_VERSION) or data["class"] != estimator_type.__name__:
        raise ValueError(f"it contains a {data['class']} in format {data['format']}")
    parameters = data["parameters"]
    state = data["state"]
    estimator = estimator_type(**parameters | {"units": dict(parameters["units"]) or None})
    for name in state.keys() & PUBLIC_ATTRIBUTES:
        setattr(estimator, name, state[name])
    if "classes_" in state:
        estimator.classes_ = np.array(state["classes_"])
    if "feature_names_in_" in state:
        estimator.feature_names_in_ = np.array(state["feature_names_in_"], dtype=object)
    column_count = len(state[UNIT_FACTORS_KEY])
    estimator._unit_factors = list(map(float, state[UNIT_FACTORS_KEY]))
    estimator._unit_offsets = list(map(float, state.get(UNIT_OFFSETS_KEY, [0] * column_count)))
    estimator._model = _decode_model(state[MODEL_KEY], column_count)
    estimator._pareto_front = [
        _decode_model(model, column_count) for model in state[PARETO_FRONT_KEY]
    ]
    return estimator


def _encode_model(model: LinearModel) -> dict[str, Any]:
    return {MODEL_KEYS[field]: value for field, value in vars(model).items() if value is not None}


def _decode_model(data: Any, column_count: int) -> LinearModel:
    fields = {field: data[key] for field, key in MODEL_KEYS.items() if key in data}
    fields["expressions"] = [_decode_expression(e, column_count) for e in fields["expressions"]]
    fields["slopes"] = list(map(float, fields["slopes"]))
    fields["intercept"] = float(fields["intercept"])
    return LinearModel(**fields)


def _decode_expression(data: Any, column_count: int) -> Expression:
    """Convert nested lists to an expression, checking operators, arities and column indices."""
    if type(data) is int and 0 <= data < column_count:
        return data
    operator = OPERATORS[data[0]]
    arity = 2 if operator.is_binary else 1
    if not isinstance(data, list) or len(data) != 1 + arity + int(operator.has_constant):
        raise ValueError(f"{data!r} is not an expression")
    arguments = (_decode_expression(argument, column_count) for argument in data[1 : 1 + arity])
    return (data[0], *arguments, *map(float, data[1 + arity :]))
