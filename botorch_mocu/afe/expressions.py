"""Expression trees, stored as hashable nested tuples.

An expression is a column index, or a tuple of an operator name and its argument expressions.
An operator's constant comes last, as a float: `("rate", ("inverse", 0), -2.0)` is `exp(-2 / x0)`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from botorch_mocu.afe.operators import OPERATORS

Expression = Any


class Formula(NamedTuple):
    """The structure of a linear model: its descriptors, without their slopes."""

    expressions: tuple[Expression, ...]
    has_intercept: bool = True


def get_arguments(expression: Expression) -> Sequence[Expression]:
    """Return the arguments of the root operator, excluding its constant."""
    if isinstance(expression, int):
        return ()
    return expression[1:-1] if isinstance(expression[-1], float) else expression[1:]


def iterate_subtrees(expression: Expression) -> Iterator[Expression]:
    """Yield every subtree of `expression` in post-order."""
    for argument in get_arguments(expression):
        yield from iterate_subtrees(argument)
    yield expression


def collect_operators(expression: Expression) -> set[str]:
    """Return the names of the operators used, except "negative", which is always allowed."""
    names = {node[0] for node in iterate_subtrees(expression) if isinstance(node, tuple)}
    return names - {"negative"}


def collect_columns(expression: Expression) -> set[int]:
    """Return the indices of the columns used."""
    return {node for node in iterate_subtrees(expression) if isinstance(node, int)}


def collect_constants(expressions: Sequence[Expression]) -> list[float]:
    """Return the constants of all `expressions` in post-order."""
    return [
        node[-1]
        for expression in expressions
        for node in iterate_subtrees(expression)
        if isinstance(node, tuple) and type(node[-1]) is float
    ]


def count_constants(expressions: Sequence[Expression]) -> int:
    """Count the constants of all `expressions`."""
    return len(collect_constants(expressions))


def replace_constants(
    expressions: Sequence[Expression], values: Iterable[float | Tensor]
) -> tuple[Expression, ...]:
    """Substitute `values` for the constants, in the order of `collect_constants`."""
    remaining_values = iter(values)
    return tuple(_replace_constants(expression, remaining_values) for expression in expressions)


def _replace_constants(expression: Expression, values: Iterator[float | Tensor]) -> Expression:
    if isinstance(expression, int):
        return expression
    arguments = [_replace_constants(argument, values) for argument in get_arguments(expression)]
    if type(expression[-1]) is float:
        return (expression[0], *arguments, next(values))
    return (expression[0], *arguments)


def count_operators(expression: Expression) -> int:
    """Count the operators, which defines the complexity of an expression."""
    if isinstance(expression, int):
        return 0
    return 1 + sum(map(count_operators, get_arguments(expression)))


def compute_total_complexity(expressions: Sequence[Expression]) -> int:
    """Count the operators, plus one for each descriptor."""
    return sum(1 + count_operators(expression) for expression in expressions)


def evaluate_expression(expression: Expression, columns: Tensor) -> Tensor:
    """Evaluate `expression` on `d x n` columns, giving `n` values."""
    if isinstance(expression, int):
        return columns[expression]
    if not isinstance(expression, tuple):  # A constant.
        return expression
    arguments = (evaluate_expression(argument, columns) for argument in expression[1:])
    return OPERATORS[expression[0]].numeric(*arguments)


def evaluate_descriptors(expressions: Sequence[Expression], columns: Tensor) -> Tensor:
    """Evaluate `k` expressions on `d x n` columns, giving `k x n` values. `k` may be 0."""
    rows = (evaluate_expression(expression, columns)[None] for expression in expressions)
    return torch.cat([columns[:0], *rows])
