"""The prior over formulas, as a description length in nats.

The *cost* of a formula is its description length plus `Task.compute_data_cost`: the negative log
posterior odds against the constant model. The description length corrects for multiple testing.
"""

import math
from collections.abc import Sequence

from botorch_mocu.afe.expressions import Expression, get_arguments
from botorch_mocu.afe.operators import OPERATORS

# About one bit, for a binary choice: "this node is a column" or "another descriptor follows".
FLAG_LENGTH = 0.7
# Nats added for a power of a power, and subtracted for one of the `COMMON_COMPOSITIONS`.
COMPOSITION_ADJUSTMENT = 2.0
# The log of the approximate number of features that one search can evaluate.
LOG_SEARCH_SIZE = 16.0
# The weight of length beyond `LOG_SEARCH_SIZE`; it is nonzero so that shorter formulas win ties.
EXCESS_LENGTH_WEIGHT = 0.1

# A power of a power usually only approximates some other function.
POWER_OPERATORS = {"square", "cube", "sqrt", "cbrt", "power"}
# exp(c / x) and x / (x + c) are frequent in physical models.
COMMON_COMPOSITIONS = {("rate", "inverse"), ("/", "shift")}


def compute_description_length(expressions: Sequence[Expression], column_count: int) -> float:
    """Compute the negative log prior of an unordered set of descriptors, in nats."""
    used_columns: set[int] = set()

    def compute_tree_length(node: Expression) -> float:
        if isinstance(node, int):
            is_reused = node in used_columns
            used_columns.add(node)
            choice_count = min(column_count, 2 * len(used_columns)) if is_reused else column_count
            return FLAG_LENGTH + math.log(choice_count)
        arguments = get_arguments(node)
        last_operator = arguments[-1][0] if isinstance(arguments[-1], tuple) else None
        length = OPERATORS[node[0]].code_length
        if node[0] in POWER_OPERATORS and last_operator in POWER_OPERATORS:
            length += COMPOSITION_ADJUSTMENT
        elif (node[0], last_operator) in COMMON_COMPOSITIONS:
            length -= COMPOSITION_ADJUSTMENT
        return length + sum(map(compute_tree_length, arguments))

    ordered_length = sum(FLAG_LENGTH + compute_tree_length(tree) for tree in expressions)
    return ordered_length - math.lgamma(1 + len(expressions))


def compute_capped_length(expressions: Sequence[Expression], column_count: int) -> float:
    """Compute a description length that is softly capped at the log size of the search.

    A search evaluates few of the long formulas, so it needs a correction only for that many tests.
    This applies to descriptors without constants. If no short formula generated the data, long
    ones predict better than short ones.
    """
    lengths = [compute_description_length([tree], column_count) for tree in expressions]
    return sum(
        min(length, LOG_SEARCH_SIZE + EXCESS_LENGTH_WEIGHT * (length - LOG_SEARCH_SIZE))
        for length in lengths
    )
