"""Converting expressions in base units to SymPy formulas in the columns' original units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy

from botorch_mocu.afe.expressions import Expression, get_arguments
from botorch_mocu.afe.operators import OPERATORS

# The number of significant digits with which a float64 round-trips.
FLOAT_DIGITS = 17
# A conversion factor this close to 1 differs from it by rounding error, and is omitted.
CONVERSION_TOLERANCE = 1e-12
# Fitted exponents are rounded in unit labels, to keep the labels readable.
UNIT_EXPONENT_DECIMALS = 3


class SymbolicConstant(NamedTuple):
    """The description of a fitted number."""

    kind: str  # An operator's name, "slope" or "intercept".
    operand: sympy.Expr  # The formula on which it acts.
    factor: float  # Converts its value from base units to `physical_unit`.
    physical_unit: Any


class SymbolicExpression(NamedTuple):
    """An expression in base units, written as `factor * formula`."""

    formula: sympy.Expr
    factor: float
    physical_unit: Any  # The unit of `formula`, as a pint `UnitsContainer`.
    constants: tuple[SymbolicConstant, ...] = ()  # In the order of `collect_constants`.


def _apply_conversion(formula: sympy.Expr, factor: float) -> sympy.Expr:
    if abs(factor - 1) < CONVERSION_TOLERANCE:
        return formula
    return sympy.Float(f"{factor:.15g}") * formula


def convert_to_symbolic(
    expression: Expression, columns: Sequence[SymbolicExpression]
) -> SymbolicExpression:
    """Convert `expression`, inserting a conversion factor only where two units must agree."""
    if isinstance(expression, int):
        return columns[expression]
    operator = OPERATORS[expression[0]]
    arguments = [convert_to_symbolic(argument, columns) for argument in get_arguments(expression)]
    if operator.has_constant:
        return _convert_operator_with_constant(expression[0], arguments, expression[-1])
    first = arguments[0]
    last = arguments[-1]
    constants = tuple(constant for argument in arguments for constant in argument.constants)
    dimensionless = first.physical_unit**0
    if operator.dimension_exponents is None:
        converted_last = _apply_conversion(last.formula, last.factor / first.factor)
        formula = operator.symbolic(first.formula, converted_last)
        return SymbolicExpression(formula, first.factor, first.physical_unit, constants)
    if operator.dimension_exponents == (0,):
        formula = operator.symbolic(_apply_conversion(first.formula, first.factor))
        return SymbolicExpression(formula, 1.0, dimensionless, constants)
    factor = 1.0
    result_unit = dimensionless
    for argument, exponent in zip(arguments, operator.dimension_exponents, strict=True):
        factor = factor * argument.factor**exponent
        result_unit = result_unit * argument.physical_unit**exponent
    formula = operator.symbolic(*(argument.formula for argument in arguments))
    return SymbolicExpression(formula, factor, result_unit, constants)


def _convert_operator_with_constant(
    name: str, arguments: list[SymbolicExpression], value: float
) -> SymbolicExpression:
    """Apply an operator whose constant has `value` in base units, and absorbs any conversion."""
    first = arguments[0]
    last = arguments[-1]
    dimensionless = first.physical_unit**0
    result_factor = first.factor
    result_unit = first.physical_unit
    if name == "shift":
        constant_factor = 1 / first.factor
        constant_unit = first.physical_unit
    elif name == "blend":
        constant_factor = last.factor / first.factor
        constant_unit = first.physical_unit / last.physical_unit
    elif name == "rate":
        constant_factor = first.factor
        constant_unit = first.physical_unit**-1
        result_factor = 1.0
        result_unit = dimensionless
    else:  # "power"
        constant_factor = 1.0
        constant_unit = dimensionless
        result_factor = first.factor**value
        result_unit = first.physical_unit ** round(value, UNIT_EXPONENT_DECIMALS)
    converted_value = sympy.Float(value * constant_factor, FLOAT_DIGITS)
    formula = OPERATORS[name].symbolic(*(operand.formula for operand in arguments), converted_value)
    constants = (
        *(constant for argument in arguments for constant in argument.constants),
        SymbolicConstant(name, last.formula, constant_factor, constant_unit),
    )
    return SymbolicExpression(formula, result_factor, result_unit, constants)
