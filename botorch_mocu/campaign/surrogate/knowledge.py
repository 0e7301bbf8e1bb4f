"""Translate prior knowledge about a table's columns to the model's encoded inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.informed.coefficients import CoefficientTransform
from botorch_mocu.models.informed.raw_units import evaluate_in_raw_units
from botorch_mocu.priors import Formula, Increasing, Irrelevant, Knowledge
from botorch_mocu.tables.errors import create_unknown_name_error

MAX_FURTHER_ROWS = 10  # Rows that an error names after the first; keeps the message short.


def _encode_formula(formula: Formula, data: TrainingData) -> Formula:
    """Wrap `formula` to take encoded inputs. It may use constant columns, which are no inputs."""
    input_features = data.encoding.input_features
    axes = {name: (input_features.index(name), axis) for name, axis in data.encoding.axes.items()}
    numeric_columns = data.table.values.drop(columns=data.measured_columns).select_dtypes("number")
    constants = {
        name: values.dropna().iloc[0]
        for name, values in numeric_columns.items()
        if values.nunique() == 1
    }
    function = partial(evaluate_in_raw_units, formula.as_function(), axes, constants)
    return replace(formula, function=function)


def _check_finite(formula: Formula, data: TrainingData) -> None:
    """Name the rows where an encoded `formula` is not finite at its median coefficients."""
    priors = formula.coefficients or {}
    transform = CoefficientTransform(priors)
    transform.tabulate_quantiles(priors, [])
    medians = dict(zip(transform.names, transform(0 * transform.center), strict=True))
    values = formula.as_function()(dict(enumerate(data.encoded_X.T)), **medians)
    # The sum broadcasts a formula that depends on no input.
    is_invalid_row = ~(values + data.encoded_X[:, 0]).isfinite().numpy()[data.design_of_row]
    if not is_invalid_row.any():
        return
    raw_table = data.table.raw_table
    first_row = is_invalid_row.argmax()
    first_label, *other_labels = raw_table.frame.index[is_invalid_row].tolist()
    if data.is_generated[first_row]:
        location = "A design of the ranges"
    else:
        location = raw_table.format_row(first_label)
    cells = ", ".join(
        f"{name} = {data.table.values[name].iloc[first_row]:g}" for name in data.encoding.axes
    )
    message = f"{location}: the formula is not finite at {cells}."
    if other_labels:
        message += f" Likewise {raw_table.format_rows(other_labels[:MAX_FURTHER_ROWS])}."
    raise InputError(message)


def encode_knowledge(knowledge: Sequence[Knowledge], data: TrainingData) -> list[Knowledge]:
    """Validate the statements, and replace their column names by input and output indices."""
    targets = data.measured_columns
    input_features = data.encoding.input_features
    encoded: list[Knowledge] = []
    for statement in knowledge:
        if not isinstance(statement, Knowledge):
            raise InputError(f"knowledge has {statement!r}, which is not a Knowledge statement.")
        if statement.target is not None:
            if statement.target not in targets:
                raise create_unknown_name_error("target", statement.target, targets)
            statement = replace(statement, target=targets.index(statement.target))
        if isinstance(statement, Formula):
            formula = _encode_formula(statement, data)
            _check_finite(formula, data)
            encoded.append(formula)
        elif isinstance(statement, Increasing | Irrelevant):
            needs_numeric = isinstance(statement, Increasing)
            valid_names = list(data.encoding.axes) if needs_numeric else input_features
            if statement.feature not in valid_names:
                raise create_unknown_name_error("such feature as", statement.feature, valid_names)
            encoded += [
                replace(statement, feature=index)
                for index, name in enumerate(input_features)
                if name == statement.feature
            ]
        else:
            encoded.append(statement)
    return encoded
