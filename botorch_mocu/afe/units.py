"""Parsing the physical units and the groups of columns into tensors."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import pint
import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError

# Each group takes one bit of a signed 64-bit mask.
MAX_GROUPS = 62
# Keeps an error message readable for a wide table.
MAX_NAMES_IN_MESSAGE = 30
# A conversion whose slope varies by more than this rounding allowance is not affine.
AFFINE_RTOL = 1e-9

ABSOLUTE_TEMPERATURE_UNITS = {"degree_Celsius": "kelvin", "degree_Fahrenheit": "degree_Rankine"}

_get_registry = cache(pint.UnitRegistry)


def _get_column_index(argument: str, name: Hashable, column_names: Sequence[Hashable]) -> int:
    if name not in column_names:
        raise InputError(
            f"{argument} names {name!r}, which is not a column. "
            f"The columns are: {column_names[:MAX_NAMES_IN_MESSAGE]}."
        )
    return column_names.index(name)


def parse_units(
    units: Mapping[Hashable, str] | None, column_names: Sequence[Hashable]
) -> tuple[Tensor, list[float], list[float]]:
    """Parse each column's dimension and its conversion `factor * x + offset` to base units.

    Args:
        units: Pint unit strings by column name. Other columns are dimensionless.
        column_names: The names of the `d` columns.

    Returns:
        The `d x b` exponents of the base dimensions, the `d` factors, and the `d` offsets.
    """
    dimensionalities: list[dict[str, float]] = [{} for _ in column_names]
    factors = [1.0] * len(column_names)
    offsets = [0.0] * len(column_names)
    for name, unit_text in (units or {}).items():
        index = _get_column_index("units", name, column_names)
        try:
            zero, one, two = (
                _get_registry().Quantity(x, unit_text).to_base_units() for x in (0.0, 1.0, 2.0)
            )
        except Exception as error:  # Pint's parser raises many unrelated exception types.
            raise InputError(
                f"The unit {unit_text!r} of column {name!r} is not recognized."
            ) from error
        # Rounding removes the cancellation error from subtracting an offset.
        factor = float(
            f"{one.magnitude - zero.magnitude:.12g}" if zero.magnitude else one.magnitude
        )
        if not math.isclose(two.magnitude - one.magnitude, factor, rel_tol=AFFINE_RTOL):
            raise InputError(
                f"The unit {unit_text!r} of column {name!r} is logarithmic. Convert the column to "
                "a linear unit, or omit its unit to treat it as dimensionless."
            )
        dimensionalities[index] = dict(one.dimensionality)
        factors[index] = factor
        offsets[index] = float(zero.magnitude)
    bases = sorted({base for exponents in dimensionalities for base in exponents}) or ["none"]
    dimensions = [[exponents.get(base, 0) for base in bases] for exponents in dimensionalities]
    return torch.tensor(dimensions).double(), factors, offsets


def parse_absolute_unit(unit_text: str | None) -> Any:
    """Parse a unit as a pint `UnitsContainer`, with temperatures measured from absolute zero."""
    if unit_text is None:
        return pint.util.UnitsContainer()
    unit_items = _get_registry().Quantity(1.0, unit_text).unit_items()
    return pint.util.UnitsContainer(
        {ABSOLUTE_TEMPERATURE_UNITS.get(name, name): exponent for name, exponent in unit_items}
    )


def encode_groups(
    groups: Sequence[Sequence[Hashable]] | None, column_names: Sequence[Hashable]
) -> Tensor:
    """Encode group membership as `d` bit masks. Without `groups`, all columns form one group."""
    if groups is None:
        return torch.ones(len(column_names), dtype=torch.long)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"groups may have at most {MAX_GROUPS} entries, got {len(groups)}.")
    masks = torch.zeros(len(column_names), dtype=torch.long)
    for bit, group in enumerate(groups):
        for name in group:
            masks[_get_column_index(f"groups[{bit}]", name, column_names)] |= 1 << bit
    return masks
