"""Input conversion, axes setup and styles that all plots use."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

# Thresholds and targets are gray and dashed, so that they do not read as data.
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.4", "linestyle": "--"}
# Uncertainty bands are light enough for overlapping curves to stay visible.
BAND_STYLE: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}
# In points; small enough that neighboring observations rarely overlap.
MARKER_SIZE = 4


def to_float_array(values: Any) -> np.ndarray:
    """Convert a tensor, a data frame or a sequence to a float array of the same shape."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    return np.asarray(values, dtype=float)


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, so that matplotlib does not parse `text` as mathtext."""
    return str(text).replace("$", r"\$")


def prepare_axes(ax: Axes | None, x_label: object, y_label: object) -> Axes:
    """Label and style `ax`, or new axes if it is `None`."""
    if ax is None:
        import matplotlib.pyplot as plt  # Imported lazily, because it selects a display backend.

        ax = plt.subplots(layout="constrained")[1]
    ax.set(xlabel=escape_mathtext(x_label), ylabel=escape_mathtext(y_label))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
