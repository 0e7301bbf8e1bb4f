"""Seconds from a table of 2,000 rows and eight features to the report's page, after imports."""

import numpy as np
import pandas as pd
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu import Campaign
from botorch_mocu.report.page import render_report


def time_report(measured_count, seed):
    X = pd.DataFrame(np.random.default_rng(seed).random((2000, 8)), columns=list("abcdefgh"))
    table = X.assign(y=(np.sin(5 * X["a"]) + X["b"] * X["c"])[:measured_count])
    return time_call(lambda: render_report(Campaign(table, "y")))[1]


if __name__ == "__main__":
    options = parse_arguments(__doc__, 5)
    time_report(10, 0)  # loads matplotlib
    rows = [
        [n, format_mean_se([time_report(n, seed) for seed in options.seeds])] for n in (30, 200)
    ]
    print_table(["Measured", "Seconds"], rows)
