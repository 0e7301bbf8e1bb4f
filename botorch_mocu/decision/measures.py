"""Reductions of the actions' expected regrets to one number: MOCU and its concave variants."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from botorch_mocu.exceptions import InputError

#: Maps `... x A` expected regrets to `...` values.
Measure = Callable[[Tensor], Tensor]


def compute_min_regret(regrets: Tensor) -> Tensor:
    """Compute the standard MOCU, the minimum of `... x A` expected regrets, of shape `...`."""
    return regrets.amin(-1)


@dataclass(frozen=True)
class Soft:
    """Soft MOCU, `-log(sum_a exp(-k regret_a)) / k`, which tends to MOCU as `k` grows.

    Standard MOCU is piecewise linear in the posterior, so an experiment that cannot change the
    robust action by itself has zero value. Soft MOCU is strictly concave, so any information
    about the regrets has positive value.

    Attributes:
        k: The inverse temperature of the soft minimum, in units of `1 / cost`.
    """

    k: float

    def __post_init__(self) -> None:
        if not 0 < self.k < math.inf:
            raise InputError(f"k must be positive and finite, got {self.k}.")

    def __call__(self, regrets: Tensor) -> Tensor:
        """Reduce `... x A` expected regrets to `...` values."""
        return (-self.k * regrets).logsumexp(-1) / -self.k


@dataclass(frozen=True)
class Weighted:
    """Weighted MOCU, `(1 - c K) K` for the standard MOCU `K`: a concave alternative to `Soft`.

    It is constant beyond its maximum at `K = 1 / 2c`, so that it never decreases with `K`.

    Attributes:
        c: The curvature, in units of `1 / cost`. The default suits classification error rates.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.c < math.inf:
            raise InputError(f"c must be positive and finite, got {self.c}.")

    def __call__(self, regrets: Tensor) -> Tensor:
        """Reduce `... x A` expected regrets to `...` values."""
        clamped_mocu = compute_min_regret(regrets).clamp_max(0.5 / self.c)
        return (1 - self.c * clamped_mocu) * clamped_mocu
