"""Parsing and evaluation of a formula given as text, without `eval`."""

import ast
import math
import operator
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError

_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {
    name: getattr(torch, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "abs")
}
MAX_LENGTH = 500  # In characters. Bounds the time and memory of parsing a settings file.
MAX_DEPTH = 250  # Evaluation and pickling are recursive, and must stay within the recursion limit.
MAX_QUOTED_LENGTH = 60  # Keeps error messages short.


def _compute_depth(tree: ast.AST) -> int:
    """Compute the depth of `tree` without recursion."""
    depth = 0
    nodes = [tree]
    while nodes:
        depth += 1
        nodes = [child for node in nodes for child in ast.iter_child_nodes(node)]
    return depth


def parse_formula(text: str) -> Callable[..., Tensor]:
    """Parse an arithmetic expression, in which a name with spaces is enclosed in backticks.

    Returns:
        A picklable `function(x, **coefficients)`, where `x` maps column names to tensors.
    """
    if len(text) > MAX_LENGTH:
        raise InputError(f"A formula may have at most {MAX_LENGTH} characters, got {len(text)}.")
    try:
        source = re.sub(r"`([^`]*)`", lambda match: repr(match[1]), text.strip().replace("^", "**"))
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        raise InputError(f"The formula {text!r} cannot be read.") from error
    excerpt = text[:MAX_QUOTED_LENGTH]
    for node in ast.walk(tree):
        number = node.value if isinstance(node, ast.Constant) else None
        if isinstance(number, int | float) and number > sys.float_info.max:
            raise InputError(f"The formula {excerpt!r} has a number that is too large.")
    if _compute_depth(tree) > MAX_DEPTH:
        raise InputError(f"The formula {excerpt!r} is nested too deeply.")

    return partial(_evaluate, tree)


def list_formula_names(text: str) -> list[str]:
    """List the distinct variables of an expression, other than `pi`."""
    tree = parse_formula(text).args[0]  # type: ignore[attr-defined]
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) if node not in functions and name != "pi":
                names.append(name)
            case ast.Constant(str() as name):
                names.append(name)
    return list(dict.fromkeys(names))


# Saved models refer to this function by its module and name.
def _evaluate(tree: ast.expr, x: Mapping[str, Tensor], /, **coefficients: Tensor) -> Tensor:
    """Evaluate `tree` elementwise on columns `x` and scalar `coefficients`."""

    def evaluate_node(node: ast.expr) -> Tensor:
        match node:
            case ast.Constant(int() | float() as number):
                return torch.tensor(float(number), dtype=torch.float64)
            case ast.Name("pi") if "pi" not in x and "pi" not in coefficients:
                return torch.tensor(math.pi, dtype=torch.float64)
            case ast.Name(name) | ast.Constant(str() as name):
                return coefficients[name] if name in coefficients else x[name]
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](evaluate_node(left), evaluate_node(right))
            case ast.UnaryOp(operation, operand) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](evaluate_node(operand))
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](evaluate_node(argument))
        raise InputError(
            f"A formula may use + - * / ^ and {list(_FUNCTIONS)}, not {ast.unparse(node)!r}."
        )

    return evaluate_node(tree)
