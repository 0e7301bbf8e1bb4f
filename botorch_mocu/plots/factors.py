"""Plots of how the predictions depend on each feature."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from botorch_mocu.plots.common import BAND_STYLE, escape_mathtext, prepare_axes, to_float_array

# Longer tick labels are abbreviated, so that they leave room for the plot.
MAX_LABEL_LENGTH = 24
# An abbreviated label keeps its end, which often has the unit or the distinguishing suffix.
LABEL_SUFFIX_LENGTH = 10
# A row of a heat map is labelled with the values of several features.
MAX_ROW_LABEL_LENGTH = 48
# The space beyond the first and last category, in rows; it must exceed half of `BAR_HEIGHT`.
CATEGORY_MARGIN = 0.6
# In rows; it leaves a gap between adjacent bars.
BAR_HEIGHT = 0.6
# A curve with fewer points gets markers, to show that its feature is discrete.
MIN_UNMARKED_POINTS = 6
# If the largest x exceeds the median by this factor, a linear axis would crowd the points.
LOG_AXIS_RATIO = 30
# The padding around explicit axis limits, as a fraction of their range.
LIMIT_MARGIN = 0.04
# With more columns, a heat map labels only some of them.
MAX_COLUMN_LABELS = 32
# White with a dark edge, to show on any color.
MEASURED_CELL_STYLE: dict[str, Any] = {
    "s": 14,
    "c": "white",
    "edgecolors": "0.1",
    "linewidths": 0.6,
}
# Intervals of categories are wide and translucent, to resemble the band of a curve.
CATEGORY_INTERVAL_STYLE: dict[str, Any] = {"alpha": 0.35, "linewidth": 5}


def _abbreviate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    if len(label) <= max_length:
        return label
    return f"{label[: max_length - LABEL_SUFFIX_LENGTH - 1]}…{label[-LABEL_SUFFIX_LENGTH:]}"


def _set_category_axis(ax: Axes, names: Any, max_length: int = MAX_LABEL_LENGTH) -> np.ndarray:
    """Label the y axis with `names` from top to bottom, and return their y positions."""
    labels = [escape_mathtext(_abbreviate_label(str(name), max_length)) for name in names]
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 1 + CATEGORY_MARGIN, -CATEGORY_MARGIN)
    return np.arange(len(labels))


def effects(shares: Any, ax: Axes | None = None) -> Axes:
    """Plot first-order Sobol indices as bars with 90% intervals.

    Args:
        shares: The data frame that `Campaign.effects` returns.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    ax = prepare_axes(ax, "share of the variation", "")
    positions = _set_category_axis(ax, shares.index)
    ax.barh(positions, shares["share"], BAR_HEIGHT)
    ax.hlines(positions, shares["share_5%"], shares["share_95%"], color="0.15", linewidth=1)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return ax


def profile(
    curve: Any,
    label: object = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the first target against one feature, with 90% intervals.

    A numeric feature gives a curve with a band. A categorical one gives a marker per category.

    Args:
        curve: The data frame that `Campaign.profile` returns.
        label: The label of the target's axis. Defaults to the target's name.
        limits: The lower and upper limit of the target's axis.
        ax: The axes to draw on. Defaults to new axes.

    Returns:
        The axes.
    """
    mean, _, lower, upper, *_ = to_float_array(curve).T
    if label is None:
        label = str(curve.columns[0]).removesuffix("_mean")
    is_numeric = curve.index.dtype.kind in "fiu"
    if is_numeric:
        ax = prepare_axes(ax, curve.index.name, label)
        x = to_float_array(curve.index)
        ax.fill_between(x, lower, upper, **BAND_STYLE)
        ax.plot(x, mean, marker="o" if len(x) < MIN_UNMARKED_POINTS else None)
        if x[0] > 0 and x[-1] > LOG_AXIS_RATIO * np.median(x):
            ax.set_xscale("log")
    else:
        ax = prepare_axes(ax, label, curve.index.name)
        positions = _set_category_axis(ax, curve.index)
        ax.hlines(positions, lower, upper, **CATEGORY_INTERVAL_STYLE)
        ax.plot(mean, positions, "o")
    if limits is not None and limits[0] < limits[1]:
        margin = LIMIT_MARGIN * (limits[1] - limits[0])
        set_limits = ax.set_ylim if is_numeric else ax.set_xlim
        set_limits(limits[0] - margin, limits[1] + margin)
    return ax


def heat_map(values: Any, is_measured: Any = None, label: Any = "", ax: Axes | None = None) -> Axes:
    """Plot predictions for conditions by contexts.

    Args:
        values: A data frame with one row for each of `A` conditions, and `C` columns.
        is_measured: An `A x C` mask of the cells to mark with a dot.
        label: The label of the color bar.
        ax: The axes to draw on.
    """
    ax = prepare_axes(ax, values.columns.name or "", values.index.name or "")
    image = ax.imshow(to_float_array(values), aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=escape_mathtext(label))
    _set_category_axis(ax, values.index, MAX_ROW_LABEL_LENGTH)
    positions = range(0, values.shape[1], 1 + (values.shape[1] - 1) // MAX_COLUMN_LABELS)
    labels = [escape_mathtext(_abbreviate_label(str(values.columns[j]))) for j in positions]
    ax.set_xticks(positions, labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.tick_params(labelsize="small")
    if is_measured is not None:
        rows, columns = to_float_array(is_measured).nonzero()
        ax.scatter(columns, rows, **MEASURED_CELL_STYLE)
    return ax
