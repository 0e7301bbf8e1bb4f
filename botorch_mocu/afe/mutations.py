"""Mutations that extend a formula, and rewrites that simplify it.

`dqn.npz` was trained on the order of `MutationType`, `UNARY_TEMPLATES` and `BINARY_TEMPLATES`.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from botorch_mocu.afe.expressions import (
    Expression,
    Formula,
    collect_columns,
    count_operators,
    get_arguments,
)

# A descriptor's index, followed by an index into each nested tuple down to a node.
NodePath = tuple[int, ...]
# A subtree, with its path.
Node = tuple[NodePath, Expression]

# Only a subtree with this few operators is a plausible single argument of the whole formula.
MAX_COLLAPSED_COMPLEXITY = 2

# Functions of one argument. Their constants are initial values, in normalized units.
UNARY_TEMPLATES: list[Callable[[Expression], Expression]] = [
    lambda x: x,
    lambda x: ("inverse", x),
    lambda x: ("log", x),
    lambda x: ("square", x),
    lambda x: ("sqrt", x),
    lambda x: ("exp", x),
    lambda x: ("sin", x),
    lambda x: ("cos", x),
    lambda x: ("power", x, 0.8),
    lambda x: ("rate", x, -0.3),
    lambda x: ("rate", ("inverse", x), -0.3),
    lambda x: ("shift", x, 0.1),
    lambda x: ("log", ("shift", x, 0.3)),
    lambda x: ("inverse", ("shift", x, 0.3)),
    lambda x: ("inverse", ("shift", x, -3.0)),
    lambda x: ("/", x, ("shift", x, 0.5)),
    lambda x: ("shift", ("rate", x, -0.7), -2.0),
    lambda x: ("rate", ("power", x, 1.5), -0.7),
    lambda x: ("rate", ("square", ("shift", x, -0.9)), -1.0),
    lambda x: ("inverse", ("shift", ("rate", x, -2.0), 0.2)),
    lambda x: ("inverse", ("shift", ("power", x, 2.0), 0.5)),
    lambda x: ("inverse", ("shift", ("square", ("shift", x, -0.9)), 0.3)),
    lambda x: ("power", ("shift", x, 0.1), 0.7),
    lambda x: ("power", ("negative", ("shift", x, -2.5)), 0.5),
]
# Functions of a subtree `a` and a column `x`.
BINARY_TEMPLATES: list[Callable[[Expression, Expression], Expression]] = [
    lambda a, x: ("+", a, x),
    lambda a, x: ("-", a, x),
    lambda a, x: ("*", a, x),
    lambda a, x: ("/", a, x),
    lambda a, x: ("blend", a, x, 0.05),
    lambda a, x: ("*", a, ("shift", x, 2.0)),
    lambda a, x: ("*", a, ("power", x, 0.1)),
    lambda a, x: ("*", a, ("rate", ("inverse", x), -0.1)),
]
# The exponents to which a fitted exponent is rounded, and the operators that produce each.
RATIONAL_EXPONENTS = {
    1: [],
    2: ["square"],
    3: ["cube"],
    0.5: ["sqrt"],
    1 / 3: ["cbrt"],
    1.5: ["sqrt", "cube"],
}


class MutationType(IntEnum):
    """How a mutation inserts a template into a formula."""

    ADD_TERM = 0  # A unary template of a column becomes a new descriptor.
    MULTIPLY = 1  # A unary template of a column multiplies a descriptor.
    WRAP = 2  # A unary template is applied to a subtree.
    REPLACE = 3  # A unary template of a column replaces a subtree that uses only that column.
    COMBINE = 4  # A binary template combines a subtree with a column.


class Mutation(NamedTuple):
    """An action of the beam search. A tensor of mutations has these four columns."""

    mutation_type: int  # A `MutationType`.
    template_index: int  # Into `BINARY_TEMPLATES` for `COMBINE`, otherwise `UNARY_TEMPLATES`.
    node_index: int  # Into the result of `list_nodes`. Ignored by `ADD_TERM`.
    column_index: int  # -1 for `WRAP`.


def list_nodes(expressions: Sequence[Expression]) -> list[Node]:
    """List every subtree with its path in breadth-first order, so the descriptors come first."""
    nodes: list[Node] = [((i,), expression) for i, expression in enumerate(expressions)]
    for path, subtree in nodes:  # The list is also the queue.
        nodes += [((*path, i), argument) for i, argument in enumerate(get_arguments(subtree), 1)]
    return nodes


def _replace_subtree(tree: tuple, path: NodePath, subtree: Expression) -> tuple:
    index = path[0]
    child = _replace_subtree(tree[index], path[1:], subtree) if path[1:] else subtree
    return (*tree[:index], child, *tree[index + 1 :])


def apply_mutation(formula: Formula, nodes: list[Node], mutation: Mutation) -> Formula:
    """Return the mutated formula, with an intercept. `nodes` is `list_nodes` of its expressions."""
    mutation_type, template_index, node_index, column_index = mutation
    if mutation_type == MutationType.ADD_TERM:
        return Formula((*formula.expressions, UNARY_TEMPLATES[template_index](column_index)))
    path, subtree = nodes[node_index]
    if mutation_type == MutationType.COMBINE:
        subtree = BINARY_TEMPLATES[template_index](subtree, column_index)
    elif mutation_type == MutationType.MULTIPLY:
        factor = UNARY_TEMPLATES[template_index](column_index)
        is_reciprocal = isinstance(factor, tuple) and factor[0] == "inverse"
        subtree = ("/", subtree, factor[1]) if is_reciprocal else ("*", subtree, factor)
    elif mutation_type == MutationType.WRAP:
        subtree = UNARY_TEMPLATES[template_index](subtree)
    else:
        subtree = UNARY_TEMPLATES[template_index](column_index)
    return Formula(_replace_subtree(formula.expressions, path, subtree))


def generate_simplifications(formula: Formula) -> Iterator[Formula]:
    """Yield variants that toggle the intercept, drop a term, collapse, or simplify one node."""
    expressions = formula.expressions
    yield Formula(expressions, not formula.has_intercept)
    if len(expressions) > 1:
        for i in range(len(expressions)):
            yield Formula(expressions[:i] + expressions[i + 1 :])
    yield from _generate_collapsed_formulas(expressions)
    for path, subtree in list_nodes(expressions):
        for replacement in _list_simpler_subtrees(subtree):
            yield formula._replace(expressions=_replace_subtree(expressions, path, replacement))


def _generate_collapsed_formulas(expressions: Sequence[Expression]) -> Iterator[Formula]:
    """Yield each unary template of a repeated subtree, multiplied by the other columns used.

    A long formula that repeats a combination of columns may only approximate such a function.
    """
    combinations = [
        subtree
        for _, subtree in list_nodes(expressions)
        if count_operators(subtree) <= MAX_COLLAPSED_COMPLEXITY
        and len(collect_columns(subtree)) > 1
    ]
    for subtree in dict.fromkeys(tree for tree in combinations if combinations.count(tree) > 1):
        used_columns = set().union(*map(collect_columns, expressions))
        other_columns = sorted(used_columns - collect_columns(subtree))
        for template in UNARY_TEMPLATES[1:]:
            product = template(subtree)
            for column in other_columns:
                product = ("*", product, column)
            yield Formula((product,))


def _list_simpler_subtrees(subtree: Expression) -> list[Expression]:
    """List the root's arguments and, for a fitted power, the nearest rational power."""
    replacements = list(get_arguments(subtree))
    if replacements and subtree[0] == "/":
        replacements[1] = ("inverse", replacements[1])
    if replacements and subtree[0] == "power":
        _, power, exponent = subtree
        nearest = min(RATIONAL_EXPONENTS, key=lambda rational: abs(rational - abs(exponent)))
        for name in RATIONAL_EXPONENTS[nearest]:
            power = (name, power)
        replacements.append(power if exponent > 0 else ("inverse", power))
    return replacements
