"""Plots of a quantity against the number of experiments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from botorch_mocu.plots.common import (
    BAND_STYLE,
    MARKER_SIZE,
    REFERENCE_LINE_STYLE,
    escape_mathtext,
    prepare_axes,
    to_float_array,
)

# A fraction of the x range; it keeps the first and last markers inside the axes.
PROGRESS_X_MARGIN = 0.03
# One compact row above the axes, where it cannot hide an observation.
PROGRESS_LEGEND_STYLE: dict[str, Any] = {
    "frameon": False,
    "ncols": 3,
    "fontsize": "small",
    "handletextpad": 0.3,
    "loc": "lower left",
    "bbox_to_anchor": (-0.03, 1),
    "columnspacing": 0.8,
}


def _prepare_experiment_axes(ax: Axes | None, y_label: str) -> Axes:
    ax = prepare_axes(ax, "experiments", y_label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.margins(x=0)
    return ax


def convergence(
    curves: Mapping[str, Any], label: str = "best so far", ax: Axes | None = None
) -> Axes:
    """Plot the mean curve of each policy, with a band of one standard error.

    Args:
        curves: For each policy's name, `runs x steps` values, or the `steps` values of one run.
        label: The label of the y axis.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    ax = _prepare_experiment_axes(ax, label)
    for name, values in curves.items():
        runs = np.atleast_2d(to_float_array(values))
        steps = np.arange(runs.shape[1])
        mean = runs.mean(0)
        (line,) = ax.plot(steps, mean, label=escape_mathtext(name))
        if len(runs) > 1:
            standard_error = runs.std(0, ddof=1) / len(runs) ** 0.5
            lower = mean - standard_error
            upper = mean + standard_error
            ax.fill_between(steps, lower, upper, color=line.get_color(), **BAND_STYLE)
    if any(curves):
        ax.legend(frameon=False)
    return ax


def remaining_mocu(values: Any, threshold: float | None = None, ax: Axes | None = None) -> Axes:
    """Plot the remaining MOCU after each experiment.

    Args:
        values: `steps` or `runs x steps` values, or a mapping of them as for `convergence`.
        threshold: The height of a horizontal reference line.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    ax = convergence(values if isinstance(values, Mapping) else {"": values}, "remaining MOCU", ax)
    if threshold is not None:
        ax.axhline(threshold, **REFERENCE_LINE_STYLE)
    ax.set_ylim(bottom=0)
    return ax


def model_weights(weights: Any, names: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the weights of an ensemble's members as stacked areas.

    Args:
        weights: `steps x members` weights.
        names: The members' names. Defaults to their indices.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    weights = to_float_array(weights)
    ax = _prepare_experiment_axes(ax, "model weight")
    labels = list(map(escape_mathtext, range(weights.shape[1]) if names is None else names))
    ax.stackplot(np.arange(len(weights)), weights.T, labels=labels)
    ax.set_ylim(0, 1)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    return ax


def progress(
    results: Any,
    goal: Any = np.inf,
    counts: Any = None,
    label: object = "result",
    ax: Axes | None = None,
) -> Axes:
    """Plot the observations in run order, and the best eligible one so far.

    Args:
        results: The `n` observations.
        goal: `inf` to maximize, `-inf` to minimize, a target value, or a target interval.
        counts: `n` booleans: whether each observation is eligible to be the best. Defaults to all.
        label: The label of the y axis.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    y = to_float_array(results)
    lower, upper = np.resize(to_float_array(goal), 2)
    is_eligible = np.ones(len(y), bool) if counts is None else np.asarray(counts)
    runs = np.arange(1, len(y) + 1)
    ax = _prepare_experiment_axes(ax, str(label))
    ax.plot(
        runs[is_eligible], y[is_eligible], "o", color="0.6", markersize=MARKER_SIZE, label="result"
    )
    if not is_eligible.all():
        ax.plot(
            runs[~is_eligible],
            y[~is_eligible],
            "x",
            color="C3",
            markersize=MARKER_SIZE + 1,
            label="does not count",
        )
    if np.isinf(lower) and lower == upper:
        losses = -np.sign(lower) * y
    else:
        losses = np.abs(y - y.clip(lower, upper))
    losses = np.where(is_eligible, losses, np.inf)
    is_incumbent = is_eligible & (losses <= np.minimum.accumulate(losses))
    if is_incumbent.any():
        best_values = y[is_incumbent]
        step_runs = [*runs[is_incumbent], len(y)]
        ax.step(step_runs, [*best_values, best_values[-1]], where="post", label="best so far")
    for bound in {lower, upper} - {np.inf, -np.inf}:
        ax.axhline(bound, linewidth=1, **REFERENCE_LINE_STYLE)
    ax.margins(x=PROGRESS_X_MARGIN)
    ax.legend(**PROGRESS_LEGEND_STYLE)
    return ax
