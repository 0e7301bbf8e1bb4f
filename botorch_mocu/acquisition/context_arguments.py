"""Validation of the `contexts` and `context_weights` arguments."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.models.ensemble.contexts import Contexts
from botorch_mocu.support.checks import check_finite

ContextValues = Mapping[int, Tensor | Sequence[float]]


def resolve_column_index(argument_name: str, column: int, d: int) -> int:
    """Convert a column index that may be negative to one in `range(d)`."""
    if isinstance(column, str) or not -d <= column < d:
        raise InputError(f"{argument_name} has column {column!r}, out of range for {d} columns.")
    return column % d


def parse_contexts(
    values_by_column: ContextValues | None, weights: Tensor | Sequence[float] | None, X: Tensor
) -> Contexts | None:
    """Parse the contexts of `n x d` actions `X`, or return None if there are none.

    Args:
        values_by_column: For each context column, its value in each of the `C` contexts.
        weights: `C` nonnegative weights, which are normalized. By default they are equal.
        X: Supplies the number of columns, the dtype and the device.
    """
    if values_by_column is not None and not isinstance(values_by_column, Mapping):
        raise InputError("contexts must map each column index to its values, as in {2: levels}.")
    if not values_by_column:
        if weights is not None:
            raise InputError("context_weights needs contexts.")
        return None
    columns = [resolve_column_index("contexts", j, X.shape[1]) for j in values_by_column]
    if len(set(columns)) < len(columns):
        raise InputError(f"contexts names a column twice: {list(values_by_column)}.")
    vectors = [
        torch.as_tensor(v, dtype=X.dtype, device=X.device) for v in values_by_column.values()
    ]
    for column, vector in zip(values_by_column, vectors, strict=True):
        if vector.ndim != 1 or not 0 < len(vector) == len(vectors[0]):
            raise InputError(
                f"contexts[{column}] has shape {tuple(vector.shape)}. Each column needs one "
                "value for each context, and there must be at least one."
            )
        check_finite(f"contexts[{column}]", vector)
    values = torch.stack(vectors, dim=1).detach()
    if weights is None:
        return Contexts.create_uniform(columns, values)
    weights = torch.as_tensor(weights, dtype=X.dtype, device=X.device).detach()
    if weights.shape != (len(values),):
        raise InputError(
            f"context_weights must have {len(values)} entries, got shape {tuple(weights.shape)}."
        )
    check_finite("context_weights", weights)
    if weights.min() < 0 or not weights.any():
        raise InputError("context_weights must be nonnegative, and not all 0.")
    return Contexts(columns, values[weights > 0], weights[weights > 0] / weights.sum())
