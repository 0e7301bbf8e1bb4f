"""Time to create a campaign from a table of 100,000 rows: parsing and roles, without a fit."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu import Campaign

XLSX_ROW_DIVISOR = 5  # Workbooks are much slower to write and to read than text files.


def generate_table(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(0, 50, (row_count, 10)).round(5), columns=list("abcdefghij"))
    frame.insert(0, "sample", [f"S{i}" for i in range(row_count)])
    frame["solvent"] = rng.choice(["water", "ethanol", "ethyl acetate"], row_count)
    frame["T"] = rng.choice([300, 350, 400], row_count)
    return frame.assign(y=pd.Series(rng.random(30)), hardness=pd.Series(rng.random(20)))


def time_campaign_creation(source_format, row_count, seed):
    frame = generate_table(
        row_count // XLSX_ROW_DIVISOR if source_format == "xlsx" else row_count, seed
    )
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "table.xlsx" if source_format == "xlsx" else "table.csv")
        if source_format == "xlsx":
            frame.to_excel(source, index=False)
        elif source_format != "DataFrame":
            csv_options = {} if source_format == "CSV" else {"sep": ";", "decimal": ","}
            frame.to_csv(source, index=False, **csv_options)
        return time_call(Campaign, frame if source_format == "DataFrame" else source, "y")[1]


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=3, rows=100_000)
    timings = []
    for source_format in ("DataFrame", "CSV", "CSV with decimal commas", "xlsx"):
        seconds = [
            time_campaign_creation(source_format, options.rows, seed) for seed in options.seeds
        ]
        timings.append([source_format, format_mean_se(seconds)])
    print_table(["Source", "Seconds"], timings)
