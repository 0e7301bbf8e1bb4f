"""A synthetic table of candidates that many tests share."""

import numpy as np
import pandas as pd


def compute_true_K(frame):
    """Return the noise-free target, whose maximum is 10 at x = 0.6 and T = 400."""
    return 10 - 30 * (frame["x"] - 0.6) ** 2 - (frame["T"] / 100 - 4) ** 2


def make_lab_table(row_count=60, measured_count=8):
    """Make `row_count` random designs, of which the first `measured_count` have a result."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "name": [f"S{i}" for i in range(row_count)],
            "x": rng.random(row_count).round(4),
            "T": rng.uniform(300, 500, row_count).round(1),
        }
    )
    return frame.assign(K=compute_true_K(frame).round(4).where(frame.index < measured_count))
