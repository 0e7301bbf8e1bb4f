"""Batches of evaluated expressions, and the physical and numerical rules for combining them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.afe.expressions import Expression, get_arguments
from botorch_mocu.afe.operators import OPERATORS, Domain, propagate_bounds

# A difference whose interval comes this close to 0, relative to its mean magnitude, acts as a pole.
POLE_MARGIN = 0.03
# Features within this factor of 1 can be squared in float64 without overflow or underflow.
MAX_MAGNITUDE = 1e140
# A feature whose range is a smaller fraction of its magnitude is constant up to rounding error.
MIN_RELATIVE_RANGE = 1e-9
# A sum is rounding noise if it, or one operand, is smaller than the others by this factor.
CANCELLATION_TOLERANCE = 1e-7
# The sine and cosine of larger arguments oscillate so fast that they behave like noise.
MAX_TRIGONOMETRIC_ARGUMENT = 100
# 6^3: multiplying by it turns dimension exponents from three nested roots into integers.
EXPONENT_DENOMINATOR = 216
# A prime base for hashing the exponents, larger than typical integer exponents.
DIMENSION_HASH_BASE = 1009
# Feature hashes keep about 10 digits, so that values that differ by rounding error collide.
HASH_RESOLUTION = 1e10
# An arbitrary prime that mixes the log magnitude into a feature hash.
MAGNITUDE_HASH_DIVISOR = 7
# An arbitrary prime that separates the hashes of equal values with different dimensions.
DIMENSION_HASH_MULTIPLIER = 7919
# An arbitrary prime that separates the hashes of equal values in different groups.
GROUP_HASH_MULTIPLIER = 104729


class FeatureBatch(NamedTuple):
    """`N` features, evaluated on `n` rows.

    Attributes:
        expressions: The `N` expression trees.
        values: The `N x n` values, in base units.
        complexity: The `N` operator counts.
        dimensions: The `N x b` exponents of the `b` base dimensions.
        group_masks: `N` bit masks. Two features may combine if their masks intersect.
        is_sign_definite: `N` flags: whether the structure alone rules out a change of sign.
        bounds: The `N x 2` intervals, for columns anywhere within their ranges.
    """

    expressions: list[Expression]
    values: Tensor
    complexity: Tensor
    dimensions: Tensor
    group_masks: Tensor
    is_sign_definite: Tensor
    bounds: Tensor

    @classmethod
    def from_columns(
        cls,
        columns: Tensor,
        dimensions: Tensor,
        group_masks: Tensor,
        domain_columns: Tensor | None = None,
    ) -> FeatureBatch:
        """Create the primary features, one for each column.

        Args:
            columns: The `d x n` columns, in base units.
            dimensions: The `d x b` exponents of the base dimensions.
            group_masks: The `d` group bit masks.
            domain_columns: `d x m` further values that the bounds must include.

        Returns:
            `d` features of complexity 0.
        """
        all_values = columns if domain_columns is None else torch.cat([columns, domain_columns], -1)
        lower, upper = all_values.aminmax(dim=-1)
        return cls(
            expressions=list(range(len(columns))),
            values=columns,
            complexity=torch.zeros_like(group_masks),
            dimensions=dimensions,
            group_masks=group_masks,
            is_sign_definite=(lower >= 0) | (upper <= 0),
            bounds=torch.stack([lower, upper], dim=-1),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[FeatureBatch]) -> FeatureBatch:
        """Concatenate one or more batches that are evaluated on the same rows."""
        expressions = [expression for batch in batches for expression in batch.expressions]
        _, *tensor_fields = zip(*batches, strict=True)
        return cls(expressions, *map(torch.cat, tensor_fields))

    @property
    def size(self) -> int:
        """The number of features, `N`."""
        return len(self.expressions)

    def select(self, index: Tensor) -> FeatureBatch:
        """Select features by a vector of indices, or by a boolean mask of length `N`."""
        if index.dtype == torch.bool:
            index = index.nonzero().squeeze(-1)
        expressions = [self.expressions[i] for i in index.tolist()]
        return FeatureBatch(expressions, *(field.index_select(0, index) for field in self[1:]))  # type: ignore[union-attr]

    def select_first(self, max_count: int) -> FeatureBatch:
        """Select up to `max_count` leading features."""
        return self.select(torch.arange(min(self.size, max_count)))

    def create_empty(self) -> FeatureBatch:
        """Create a batch with no features on the same rows."""
        return self.select(torch.arange(0))

    def hash_dimensions(self) -> Tensor:
        """Compute `N` integers that are equal for equal dimensions, and 0 if dimensionless."""
        multipliers = DIMENSION_HASH_BASE ** torch.arange(self.dimensions.shape[1])
        return ((self.dimensions * EXPONENT_DENOMINATOR).round().long() * multipliers).sum(-1)

    def hash_features(self) -> Tensor:
        """Compute `N` integers that are equal for equal values, dimensions and groups."""
        magnitudes = self.values.abs().amax(-1)
        projection = torch.arange(1, self.values.shape[1] + 1).double().square().sin()
        codes = self.values @ projection / magnitudes + magnitudes.log() / MAGNITUDE_HASH_DIVISOR
        return (
            (codes * HASH_RESOLUTION).round().long()
            + DIMENSION_HASH_MULTIPLIER * self.hash_dimensions()
            + GROUP_HASH_MULTIPLIER * self.group_masks
        )

    def is_bounded_away_from_zero(self) -> Tensor:
        """Test which of the `N` intervals exclude 0, by a margin unless the sign is definite."""
        lower, upper = self.bounds.unbind(-1)
        distances = lower.where(lower > 0, -upper)
        margins = (POLE_MARGIN * self.values.abs().mean(-1)).where(~self.is_sign_definite, 0.0)
        return distances > margins

    def is_in_domain(self, name: str) -> Tensor:
        """Test which of the `N` features may be the last argument of the operator `name`."""
        operator = OPERATORS[name]
        if operator.dimension_exponents == (0,) and not operator.has_constant:
            is_allowed = self.hash_dimensions() == 0
        else:
            is_allowed = torch.ones_like(self.is_sign_definite)
        if operator.domain in (Domain.POSITIVE, Domain.NONZERO):
            is_allowed = is_allowed & self.is_bounded_away_from_zero()
        if operator.domain in (Domain.POSITIVE, Domain.NONNEGATIVE):
            is_allowed = is_allowed & (self.bounds[:, 0] >= 0)
        return is_allowed


def can_combine(
    name: str, left: FeatureBatch, right: FeatureBatch, max_complexity: int | Tensor
) -> Tensor:
    """Test which pairs satisfy the dimension, group and complexity rules of a binary operator.

    Args:
        name: A key of `OPERATORS`.
        left: `N` first arguments.
        right: `M` second arguments.
        max_complexity: The limit on the result's complexity: an integer, or `N x 1` integers.

    Returns:
        An `N x M` boolean mask.
    """
    is_allowed = right.complexity < max_complexity - left.complexity.unsqueeze(-1)
    if not bool((left.group_masks == 1).all() and (right.group_masks == 1).all()):
        is_allowed &= (left.group_masks.unsqueeze(-1) & right.group_masks) != 0
    if OPERATORS[name].dimension_exponents is None:
        is_allowed &= left.hash_dimensions().unsqueeze(-1) == right.hash_dimensions()
    return is_allowed


def apply_operator(
    name: str, *arguments: FeatureBatch, constant: Sequence[float] = ()
) -> FeatureBatch:
    """Apply an operator elementwise to batches, and drop the invalid results.

    Args:
        name: A key of `OPERATORS`.
        arguments: One or two batches of `N` features each.
        constant: The operator's constant as a sequence of length 1, if it has one.

    Returns:
        Up to `N` features that are defined on the whole domain, dimensionally consistent,
        non-constant and not dominated by rounding error.
    """
    operator = OPERATORS[name]
    first = arguments[0]
    last = arguments[-1]
    values = operator.numeric(*(argument.values for argument in arguments), *constant)
    bounds = propagate_bounds(name, [argument.bounds for argument in arguments], *constant)
    group_masks = first.group_masks & last.group_masks
    minima, maxima = values.aminmax(dim=-1)
    magnitudes = torch.maximum(-minima, maxima)
    is_valid = (
        (bounds.abs().amax(-1) < MAX_MAGNITUDE)
        & (magnitudes > 1 / MAX_MAGNITUDE)
        & (maxima - minima > MIN_RELATIVE_RANGE * magnitudes)
        & last.is_in_domain(name)
    )
    if operator.is_binary:
        is_valid &= group_masks != 0
    if name == "power":
        is_valid &= last.is_bounded_away_from_zero() | (constant[0] > 0)
    elif name in ("sin", "cos"):
        is_valid &= first.values.abs().amax(-1) < MAX_TRIGONOMETRIC_ARGUMENT
    if operator.dimension_exponents is None:
        dimensions = first.dimensions
        operand_magnitudes = torch.stack([argument.values.abs().amax(-1) for argument in arguments])
        is_valid &= magnitudes > CANCELLATION_TOLERANCE * operand_magnitudes.amax(0)
        is_valid &= operand_magnitudes.amin(0) > CANCELLATION_TOLERANCE * magnitudes
        is_valid &= first.hash_dimensions() == last.hash_dimensions()
    else:
        dimensions = operator.dimension_exponents[0] * first.dimensions
        if operator.is_binary:
            dimensions = dimensions + operator.dimension_exponents[1] * last.dimensions
    argument_expressions = zip(*(argument.expressions for argument in arguments), strict=True)
    expressions = [
        (name, *operands, *constant)
        for operands, is_kept in zip(argument_expressions, is_valid.tolist(), strict=True)
        if is_kept
    ]
    complexity = sum((argument.complexity for argument in arguments[1:]), first.complexity + 1)
    is_sign_definite = _is_result_sign_definite(name, first, last, constant)
    (valid_indices,) = is_valid.nonzero(as_tuple=True)
    fields = (values, complexity, dimensions, group_masks, is_sign_definite, bounds)
    return FeatureBatch(expressions, *(field.index_select(0, valid_indices) for field in fields))


def _is_result_sign_definite(
    name: str, first: FeatureBatch, last: FeatureBatch, constant: Sequence[float]
) -> Tensor:
    """Test which of `N` results cannot change sign, given the operator's first and last operand."""
    operator = OPERATORS[name]
    is_definite = first.is_sign_definite & last.is_sign_definite
    if operator.dimension_exponents is None:
        has_equal_signs = (first.bounds[:, 1] > 0) == (last.bounds[:, 1] > 0)
        return is_definite & (has_equal_signs if name == "+" else ~has_equal_signs)
    if name == "shift":
        return is_definite & ((first.bounds[:, 1] > 0) == (constant[0] > 0))
    if name == "blend":
        is_addend_positive = (last.bounds[:, 1] > 0) == (constant[0] > 0)
        return is_definite & ((first.bounds[:, 1] > 0) == is_addend_positive)
    if operator.dimension_exponents == (0,) and name != "power":
        return torch.full_like(is_definite, name in ("exp", "rate"))
    return is_definite


def build_feature(expression: Expression, columns: FeatureBatch) -> FeatureBatch:
    """Evaluate `expression` as a batch of one feature, or of none if any subtree is invalid."""
    if isinstance(expression, int):
        return columns.select(torch.tensor([columns.expressions.index(expression)]))
    arguments = [build_feature(argument, columns) for argument in get_arguments(expression)]
    if not all(argument.size for argument in arguments):
        return columns.create_empty()
    return apply_operator(expression[0], *arguments, constant=expression[1 + len(arguments) :])
