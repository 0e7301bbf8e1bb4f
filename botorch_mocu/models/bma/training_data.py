"""Validation of the training data and the column references that `fit_bma` takes."""

from collections.abc import Hashable, Sequence
from numbers import Integral

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.support.checks import check_matrix


def check_training_data(
    train_X: Tensor, train_Y: Tensor, train_Yvar: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Validate the training data, and convert them to float64.

    Args:
        train_X: The `n x d` inputs.
        train_Y: The `n x m` outcomes. NaN is allowed where its row and column have another value.
        train_Yvar: Their `n x m` noise variances, or None.

    Returns:
        The same three tensors. The variance of a missing outcome is 0.
    """
    X = check_matrix("train_X", train_X)
    Y = _check_outcomes(train_Y)
    if len(X) != len(Y):
        raise InputError(f"train_X has {len(X)} rows, but train_Y has {len(Y)}.")
    return X, Y, None if train_Yvar is None else _check_noise(train_Yvar, Y)


def _check_outcomes(train_Y: Tensor) -> Tensor:
    """Validate `n x m` outcomes."""
    if not isinstance(train_Y, Tensor) or train_Y.ndim != 2:
        return check_matrix("train_Y", train_Y)
    is_observed = ~train_Y.isnan()
    is_allowed_nan = ~is_observed & is_observed.any(0) & is_observed.any(1, keepdim=True)
    Y = check_matrix("train_Y", train_Y.masked_fill(is_allowed_nan, 0))
    return Y.masked_fill(is_allowed_nan, torch.nan)


def _check_noise(train_Yvar: Tensor, Y: Tensor) -> Tensor:
    """Validate the `n x m` noise variances of the outcomes `Y`."""
    if isinstance(train_Yvar, Tensor) and train_Yvar.shape == Y.shape:
        train_Yvar = train_Yvar.masked_fill(Y.isnan(), 0)
    Yvar = check_matrix("train_Yvar", train_Yvar)
    if Yvar.shape != Y.shape:
        raise InputError(f"train_Yvar must have shape {tuple(Y.shape)}, got {tuple(Yvar.shape)}.")
    if (Yvar < 0).any():
        raise InputError(f"train_Yvar is negative at row {int((Yvar < 0).nonzero()[0, 0])}.")
    return Yvar


def split_data_by_output(
    X: Tensor, Y: Tensor, Yvar: Tensor | None
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Select the rows in which each output is observed.

    Args:
        X: The `n x d` inputs.
        Y: The `n x m` outcomes, with NaN for missing ones.
        Yvar: Their `n x m` noise variances, or None.

    Returns:
        For each output, its `k x d` inputs, `k x 1` outcomes and `k x 1` variances or None.
    """
    return [
        (X[rows], Y[rows, j, None], None if Yvar is None else Yvar[rows, j, None])
        for j, rows in enumerate(Y.isfinite().T)
    ]


def build_column_index(feature_names: Sequence[str] | None, d: int) -> dict[Hashable, int]:
    """Map each name, index and negative index of `d` columns to the column's index."""
    column_index: dict[Hashable, int] = {}
    if feature_names is not None:
        if len(feature_names) != d or len(set(feature_names)) != d:
            raise InputError(
                f"feature_names must be {d} different names, got {list(feature_names)}."
            )
        column_index = {name: i for i, name in enumerate(feature_names)}
    return column_index | {i: i % d for i in (*range(d), *range(-d, 0))}


def resolve_column_sets(
    argument_name: str,
    column_sets: Sequence[Sequence[int | str]],
    feature_names: Sequence[str] | None,
    d: int,
) -> list[list[int]]:
    """Convert sets of column names or indices to lists of unique non-negative indices.

    Args:
        argument_name: The name of the argument `column_sets`, for error messages.
        column_sets: The sets to convert.
        feature_names: The names of the columns, if they have any.
        d: The number of columns.
    """
    column_index = build_column_index(feature_names, d)
    resolved_sets = []
    for i, columns in enumerate(column_sets):
        if isinstance(columns, str | Integral) or len(columns) == 0:
            raise InputError(f"{argument_name}[{i}] must be a list of columns, got {columns!r}.")
        keys = columns.tolist() if isinstance(columns, Tensor) else columns
        for key in keys:
            if key not in column_index:
                choices = f"0 to {d - 1}"
                if feature_names is not None:
                    choices += f", or {list(feature_names)}"
                raise InputError(
                    f"{argument_name}[{i}] has no such column: {key!r}. Use {choices}."
                )
        resolved_sets.append(list(dict.fromkeys(column_index[key] for key in keys)))
    return resolved_sets
