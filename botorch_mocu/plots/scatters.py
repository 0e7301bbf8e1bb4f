"""Scatter plots with one marker for each design."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from botorch_mocu.exceptions import InputError
from botorch_mocu.plots.common import (
    MARKER_SIZE,
    REFERENCE_LINE_STYLE,
    prepare_axes,
    to_float_array,
)

# The 95% quantile of the standard normal: the half-width of a central 90% interval.
Z_95 = 1.645
# In points; thin, so that overlapping error bars do not hide the markers.
ERROR_BAR_WIDTH = 0.7
# In square points; large enough for the color of a marker to be readable.
COLORED_MARKER_AREA = 28
# In points; the ring around the best candidate must enclose its marker.
HIGHLIGHT_MARKER_SIZE = 13


def pareto_front(
    Y: Any,
    maximize: Sequence[bool] = (True, True),
    labels: Sequence[object] = ("objective 1", "objective 2"),
    ax: Axes | None = None,
) -> Axes:
    """Plot two objectives, with a step line through the non-dominated outcomes.

    Args:
        Y: The `n x 2` outcomes.
        maximize: For each objective, whether larger values are better.
        labels: The labels of the x and y axes.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    Y = to_float_array(Y)
    if Y.ndim != 2 or Y.shape[1] != 2:
        raise InputError(f"Y must have two columns, got shape {Y.shape}.")
    ax = prepare_axes(ax, labels[0], labels[1])
    signed_Y = Y * np.where(maximize, 1, -1)
    # In decreasing order of objective 1, a point is non-dominated if it improves objective 2.
    order = np.lexsort((-signed_Y[:, 1], -signed_Y[:, 0]))
    running_maximum = np.maximum.accumulate(signed_Y[order, 1])
    front = Y[order[np.diff(running_maximum, prepend=-np.inf) > 0]]
    ax.scatter(Y[:, 0], Y[:, 1], s=MARKER_SIZE**2, color="0.65", label="dominated")
    ax.plot(*front.T, "o-", drawstyle="steps-post", label="Pareto front")
    ax.legend(frameon=False)
    return ax


def parity(measured: Any, mean: Any, sd: Any, label: str = "value", ax: Axes | None = None) -> Axes:
    """Plot predictions against measurements, with 90% normal intervals.

    Args:
        measured: The `n` measurements.
        mean: The `n` predictive means.
        sd: The `n` predictive standard deviations.
        label: The name of the quantity.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    measured, mean, sd = (to_float_array(values).ravel() for values in (measured, mean, sd))
    ax = prepare_axes(ax, f"measured {label}", f"predicted {label}")
    ax.errorbar(
        measured, mean, Z_95 * sd, fmt="o", markersize=MARKER_SIZE, elinewidth=ERROR_BAR_WIDTH
    )
    ax.axline((measured.mean(), measured.mean()), slope=1, linewidth=1, **REFERENCE_LINE_STYLE)
    return ax


def acquisition(
    X: Any,
    values: Any,
    labels: Sequence[object] = ("feature 1", "feature 2"),
    measured: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot acquisition values over one or two features, and highlight the best candidate.

    Args:
        X: The `n x d` candidates, with `d` equal to 1 or 2.
        values: The `n` acquisition values.
        labels: The names of the features.
        measured: The `m x d` designs that have been measured.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    values = to_float_array(values).ravel()
    X = to_float_array(X).reshape(len(values), -1)
    if X.shape[1] > 2:
        raise InputError(f"X must have one or two features, got {X.shape[1]}.")
    is_univariate = X.shape[1] == 1
    order = values.argsort()
    ax = prepare_axes(ax, labels[0], "score" if is_univariate else labels[1])
    if is_univariate:
        ax.plot(X[:, 0], values, ".")
        X = np.column_stack([X, values])
    else:
        # In increasing order, the best candidates are on top.
        markers = ax.scatter(X[order, 0], X[order, 1], c=values[order], s=COLORED_MARKER_AREA)
        ax.figure.colorbar(markers, ax=ax, label="score")
    if measured is not None and len(measured):
        measured_X = to_float_array(measured).reshape(len(measured), -1)
        heights = np.zeros(len(measured_X)) if is_univariate else measured_X[:, 1]
        ax.plot(measured_X[:, 0], heights, "x", color="C3", label="measured")
    ax.plot(
        *X[order[-1]],
        "o",
        markersize=HIGHLIGHT_MARKER_SIZE,
        fillstyle="none",
        color="C1",
        label="best",
    )
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax
