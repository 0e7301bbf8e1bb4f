"""Finding products of powers by log-linear regression.

A product of powers of the columns and of one more feature is linear in their logarithms, so least
squares finds its exponents, even at a complexity that enumeration cannot reach.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_mocu.afe.features import FeatureBatch, apply_operator
from botorch_mocu.afe.screening import MIN_DIVISOR, ResidualScreen

# With fewer rows per column, the regression on all columns overfits.
MIN_ROWS_PER_COLUMN = 3
# Features are screened in chunks of this size to bound the memory of intermediate tensors.
SCREENING_CHUNK_SIZE = 8192
# Added to losses so that exact fits tie, and complexity decides between them.
LOSS_EPSILON = 1e-10
# A small penalty per operator, in log loss, that favors the simplest of equivalent extra factors.
OPERATOR_PENALTY = 0.01
# The number of top-ranked extra factors tried; each costs one regression.
EXTRA_FACTOR_COUNT = 12
# Exponents beyond 8 in magnitude indicate collinearity rather than a physical relation.
MAX_DOUBLED_EXPONENT = 16

# Maps twice an exponent to the operators that produce that power.
POWER_OPERATORS = {
    1: ["sqrt"],
    2: [],
    3: ["cube", "sqrt"],
    4: ["square"],
    6: ["cube"],
    8: ["square", "square"],
}


def _compute_log_magnitudes(values: Tensor) -> Tensor:
    """Compute `log |values|` elementwise, with a finite result for 0."""
    return values.abs().clamp_min(MIN_DIVISOR).log()


def find_monomials(
    y: Tensor,
    columns: FeatureBatch,
    extra_factors: FeatureBatch,
    operators: Sequence[str],
    max_complexity: int,
) -> list[FeatureBatch]:
    """Find products of half-integer powers that are nearly proportional to `y`.

    Args:
        y: The `n` target values.
        columns: The primary features, all of which may be factors.
        extra_factors: Further features, of which each product may use one.
        operators: The names of the allowed operators.
        max_complexity: The maximum number of operators in a product.

    Returns:
        Batches of one feature each.
    """
    columns = columns.select((columns.values != 0).all(-1))
    if (y == 0).any() or not 0 < columns.size < len(y) / MIN_ROWS_PER_COLUMN:
        return []
    log_y = _compute_log_magnitudes(y)
    screen = ResidualScreen.from_target(log_y, _compute_log_magnitudes(columns.values))
    chunks = extra_factors.values.split(SCREENING_CHUNK_SIZE)
    losses = torch.cat(
        [screen.compute_relative_losses(_compute_log_magnitudes(chunk)) for chunk in chunks]
    )
    log_losses = (losses.nan_to_num(1.0) + LOSS_EPSILON).log()
    scores = log_losses + OPERATOR_PENALTY * extra_factors.complexity
    best_indices = scores.argsort(stable=True)[:EXTRA_FACTOR_COUNT].split(1)
    monomials = []
    for index in (torch.arange(0), *best_indices):  # The first product has no extra factor.
        factors = FeatureBatch.concatenate([columns, extra_factors.select(index)])
        design = _compute_log_magnitudes(factors.values)
        design = design - design.mean(-1, keepdim=True)
        doubled_exponents = 2 * torch.linalg.pinv(design.T) @ (log_y - log_y.mean())
        monomial = _build_monomial(factors, doubled_exponents.round().long().tolist(), operators)
        if monomial is not None and monomial.size and monomial.complexity <= max_complexity:
            monomials.append(monomial)
    return monomials


def _build_monomial(
    factors: FeatureBatch, doubled_exponents: list[int], operators: Sequence[str]
) -> FeatureBatch | None:
    """Multiply powers of `factors`. The result is empty or `None` if it cannot be expressed."""

    def apply_if_allowed(name: str, *arguments: FeatureBatch) -> FeatureBatch:
        if name in operators and all(argument.size for argument in arguments):
            return apply_operator(name, *arguments)
        return factors.create_empty()

    if max(map(abs, doubled_exponents)) > MAX_DOUBLED_EXPONENT:
        return None
    product = None
    # Positive exponents come first, so that the others are divisions and need no reciprocal.
    for index in sorted(range(len(doubled_exponents)), key=lambda i: doubled_exponents[i] < 0):
        is_positive = doubled_exponents[index] > 0
        remainder = abs(doubled_exponents[index])
        while remainder:
            doubled_power = max(power for power in POWER_OPERATORS if power <= remainder)
            remainder -= doubled_power
            factor = factors.select(torch.tensor([index]))
            for name in POWER_OPERATORS[doubled_power]:
                factor = apply_if_allowed(name, factor)
            if product is None:
                product = factor if is_positive else apply_if_allowed("inverse", factor)
            else:
                product = apply_if_allowed("*" if is_positive else "/", product, factor)
    return product
