"""Statements of domain knowledge about an output, in raw units, for `fit_bma` and `Campaign`."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.priors.expression import parse_formula


@dataclass(frozen=True)
class Knowledge:
    """A statement about one output. With several, `target` says which."""

    _: KW_ONLY
    target: Hashable | None = None


@dataclass(frozen=True)
class Increasing(Knowledge):
    """The output tends to increase with this feature. Monotonicity is not enforced."""

    feature: Hashable


@dataclass(frozen=True)
class Decreasing(Increasing):
    """The output tends to decrease with this feature."""


@dataclass(frozen=True)
class Irrelevant(Knowledge):
    """This feature has almost no effect on the output."""

    feature: Hashable


@dataclass(frozen=True)
class NoiseLevel(Knowledge):
    """A measurement's standard deviation is `sd`, to within `factor` with probability 0.9."""

    sd: float
    factor: float = 2.0

    def __post_init__(self) -> None:
        if not (0 < self.sd < math.inf and 1 < self.factor < math.inf):
            raise InputError(
                "NoiseLevel needs a positive sd and a factor above 1, "
                f"got sd={self.sd!r} and factor={self.factor!r}."
            )


@dataclass(frozen=True)
class Formula(Knowledge):
    """The output follows a formula, up to a small smooth discrepancy.

    Attributes:
        function: Called as `function(x, **coefficients)`, where `x[name]` is a column as a tensor.
            It must be written in PyTorch. Or text, such as "a + b / sqrt(`grain size`)".
        coefficients: The prior of each: `(low, high)`, for a range with probability 0.95, or a
            distribution. A tuple of names takes a joint prior, of which the mean and covariance are
            used. Normal coefficients that enter linearly are integrated out, and the others are
            sampled.

    Example:
        >>> Formula(lambda x, a, b: a + b / x["grain size"].sqrt(), {"a": (0, 200), "b": (0, 1)})
    """

    function: Callable[..., Tensor] | str
    coefficients: Mapping[str | tuple[str, ...], Any] | None = None

    def as_function(self) -> Callable[..., Tensor]:
        """Return `function` as a callable, parsing it if it is text."""
        return parse_formula(self.function) if isinstance(self.function, str) else self.function
