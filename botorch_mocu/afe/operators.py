"""The operators of the descriptor search, with their dimensional rules and interval arithmetic."""

import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import product
from typing import NamedTuple

import sympy
import torch
from torch import Tensor


class Domain(Enum):
    """The set that must contain the whole interval of an operator's last argument."""

    REAL = auto()
    NONNEGATIVE = auto()
    POSITIVE = auto()
    NONZERO = auto()


class Operator(NamedTuple):
    """A unary or binary function, optionally with a fitted constant as an extra last argument.

    Attributes:
        numeric: The function on tensors.
        symbolic: The function on SymPy expressions.
        dimension_exponents: The exponent of each argument's dimension in the result's dimension.
            `None` means that the arguments and the result have the same dimension. `(0,)` means
            that the result is dimensionless; so is the argument, unless a constant absorbs it.
        code_length: The negative log prior probability of the operator at a node, in nats.
        domain: The domain of the last expression argument.
        has_constant: Whether the operator takes a fitted constant.
    """

    numeric: Callable[..., Tensor]
    symbolic: Callable[..., sympy.Expr]
    dimension_exponents: tuple[float, ...] | None
    code_length: float
    domain: Domain = Domain.REAL
    has_constant: bool = False

    @property
    def is_binary(self) -> bool:
        return self.dimension_exponents is None or len(self.dimension_exponents) == 2


# The order defines the one-hot encoding on which `dqn.npz` was trained.
OPERATORS = {
    "exp": Operator(torch.exp, sympy.exp, (0,), 4.0),
    "log": Operator(torch.log, sympy.log, (0,), 3.0, Domain.POSITIVE),
    "square": Operator(torch.square, lambda a: a**2, (2,), 3.0),
    "cube": Operator(lambda a: a**3, lambda a: a**3, (3,), 4.0),
    "inverse": Operator(torch.reciprocal, lambda a: 1 / a, (-1,), 2.0, Domain.NONZERO),
    "sqrt": Operator(torch.sqrt, sympy.sqrt, (1 / 2,), 3.0, Domain.NONNEGATIVE),
    "cbrt": Operator(lambda a: a ** (1 / 3), sympy.cbrt, (1 / 3,), 4.5, Domain.NONNEGATIVE),
    "sin": Operator(torch.sin, sympy.sin, (0,), 3.5),
    "cos": Operator(torch.cos, sympy.cos, (0,), 3.5),
    "+": Operator(operator.add, operator.add, None, 2.5),
    "-": Operator(operator.sub, operator.sub, None, 2.5),
    "|-|": Operator(
        lambda a, b: (a - b).abs(), lambda a, b: sympy.Abs(a - b, evaluate=False), None, 3.0
    ),
    "*": Operator(operator.mul, operator.mul, (1, 1), 1.3),
    "/": Operator(operator.truediv, operator.truediv, (1, -1), 1.5, Domain.NONZERO),
    "shift": Operator(operator.add, operator.add, (1,), 2.0, has_constant=True),
    "rate": Operator(
        lambda a, c: (c * a).exp(), lambda a, c: sympy.exp(c * a), (0,), 1.5, has_constant=True
    ),
    "power": Operator(
        lambda a, c: (c * a.log()).exp(),
        operator.pow,
        (0,),
        2.0,
        Domain.NONNEGATIVE,
        has_constant=True,
    ),
    "blend": Operator(
        lambda a, b, c: a + c * b, lambda a, b, c: a + c * b, (1, 0), 2.5, has_constant=True
    ),
    # Applied only to a shift, to express powers of `c - x`.
    "negative": Operator(operator.neg, operator.neg, (1,), 1.0),
}
DEFAULT_OPERATORS = tuple(name for name in OPERATORS if name not in ("sin", "cos", "negative"))


def propagate_bounds(name: str, argument_bounds: Sequence[Tensor], *constant: float) -> Tensor:
    """Bound the result of an operator by interval arithmetic.

    Args:
        name: A key of `OPERATORS`.
        argument_bounds: For each argument, `N x 2` intervals inside the operator's domain.
        constant: The operator's constant, if it has one.

    Returns:
        The `N x 2` lower and upper bounds of the results.
    """
    function = operator.sub if name == "|-|" else OPERATORS[name].numeric
    vertices = product(*(bounds.unbind(-1) for bounds in argument_bounds))
    lower, upper = torch.stack([function(*vertex, *constant) for vertex in vertices]).aminmax(dim=0)
    # Non-monotonic operators can also have an extremum inside the interval.
    start, end = argument_bounds[0].unbind(-1)
    if name == "|-|":
        lower, upper = torch.maximum(lower, -upper).clamp_min(0), torch.maximum(-lower, upper)
    elif name == "square":
        lower = lower.where(start * end > 0, 0.0)
    elif name in ("sin", "cos"):
        # Measured in periods from a maximum, maxima are integers and minima are half-integers.
        phase = math.pi / 2 if name == "sin" else 0.0
        start_periods = (start - phase) / (2 * math.pi)
        end_periods = (end - phase) / (2 * math.pi)
        upper = upper.where(start_periods.ceil() > end_periods, 1.0)
        lower = lower.where((start_periods + 0.5).ceil() > end_periods + 0.5, -1.0)
    return torch.stack([lower, upper], dim=-1)
