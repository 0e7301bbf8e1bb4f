"""The evaluation of a formula of a table's columns on encoded model inputs."""

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from botorch_mocu.models.gp.serialization import serializable_function

if TYPE_CHECKING:  # Importing it loads pandas.
    from botorch_mocu.space.encoding import Axis

#: The input index and the axis of each numeric feature.
type _IndexedAxes = Mapping[Hashable, tuple[int, Axis]]


class _RawColumns(dict):
    """A formula's view of the encoded inputs: by column name, and in raw units."""

    def __init__(
        self, inputs: Mapping[int, Tensor], axes: _IndexedAxes, constants: Mapping[Hashable, float]
    ) -> None:
        self._inputs = inputs
        self._axes = axes
        self._constants = constants

    def __contains__(self, name: object) -> bool:
        return name in self._axes or name in self._constants

    def __missing__(self, name: Hashable) -> Tensor:
        if name in self._axes:
            index, axis = self._axes[name]
            return axis.unnormalize(self._inputs[index])
        if name not in self._constants:
            from botorch_mocu.tables.errors import create_unknown_name_error  # Loads pandas.

            valid_names = [*self._constants, *self._axes]
            raise create_unknown_name_error("numeric feature", name, valid_names)
        return torch.full_like(self._inputs[0], self._constants[name])


@serializable_function("formula_in_raw_units")
def evaluate_in_raw_units(
    function: Callable[..., Tensor],
    axes: _IndexedAxes,
    constants: Mapping[Hashable, float],
    inputs: Mapping[int, Tensor],
    /,
    **coefficients: Tensor,
) -> Tensor:
    """Evaluate a formula of raw columns on encoded `inputs`, each of shape `... x n`."""
    return function(_RawColumns(inputs, axes, constants), **coefficients)
