"""Experiments to the best 1% where a design is one chemical formula, or one SMILES string.

Stock gets descriptors, less those that correlate above 0.7: our 48 statistics of the elements, or
all of RDKit's. For BayBE, set PYTHON_BAYBE to an interpreter that has `baybe[chem]`.
"""

from functools import cache

import numpy as np
import pandas as pd
import pickers
import protocol
import torch
from common import format_mean_se, parse_arguments, print_table, run_seeds, time_call
from rdkit import Chem, RDLogger
from rdkit.Chem import Descriptors

from botorch_mocu import Campaign
from botorch_mocu.space.descriptors import describe_formulas

MAX_CORRELATION = 0.7  # The threshold of BayBE's default decorrelation.

load_table = cache(protocol.load_table)


@cache
def compute_descriptors(directory, table):
    """Return the `n x d` decorrelated descriptors of the designs of `table`."""
    texts = load_table(directory, table)[0].iloc[:, 0].tolist()
    if protocol.load_index(directory).kind[table] == "formula":
        X = pd.DataFrame(describe_formulas(texts).properties)
    else:
        RDLogger.DisableLog("rdApp.*")
        X = pd.DataFrame(
            [Descriptors.CalcMolDescriptors(Chem.MolFromSmiles(text)) for text in texts]
        )
    X = X.loc[:, np.isfinite(X).all() & (X.nunique() > 1)]
    correlations = X.corr().abs().to_numpy()
    selected_columns = []
    for j in range(len(correlations)):
        if (correlations[j, selected_columns] <= MAX_CORRELATION).all():
            selected_columns.append(j)
    return pickers.encode_designs(X.iloc[:, selected_columns])


def run_replay(directory, table, method, seed):
    def pick_by_stock(designs, rows, results):
        return pickers.pick_by_fast_stock_ei(compute_descriptors(directory, table), rows, results)

    def pick_by_baybe(designs, rows, results):
        request = {"features": designs.to_dict("list"), "rows": rows, "results": results.tolist()}
        if protocol.load_index(directory).kind[table] == "formula":
            request["descriptors"] = compute_descriptors(directory, table).tolist()
        else:
            request["molecules"] = list(designs)
        return pickers.send_request("BayBE", request | {"seed": seed})[0]

    pick = {"Stock": pick_by_stock, "BayBE": pick_by_baybe, "Campaign": pickers.pick_by_mocu}[
        method
    ]
    return protocol.count_experiments_to_top(*load_table(directory, table), seed, pick)


def time_first_and_next_pick(table):
    """Time the first pick from a DataFrame, and then a `tell` and the next pick."""
    true_values = table.pop(table.columns[-1])
    campaign, read_seconds = time_call(
        Campaign, table.assign(y=true_values.sample(30, random_state=0)), "y"
    )
    batch, ask_seconds = time_call(campaign.ask)
    next_seconds = time_call(
        lambda: (campaign.tell(true_values[batch.index].rename("y")), campaign.ask())
    )[1]
    return f"{read_seconds + ask_seconds:.2f}", f"{next_seconds:.2f}"


if __name__ == "__main__":
    options = parse_arguments(
        __doc__, 20, methods="Campaign", halves="choice;test", part="", only=""
    )
    directory = options.tables
    methods = ["Stock", *filter(None, options.methods.split(";"))]
    kinds = protocol.load_index(directory).kind
    if options.part in "speed":
        names = kinds.index[kinds == "formula"]
        formulas = pd.concat(
            pd.read_csv(directory / f"{name}.csv").set_axis(["formula", "y"], axis=1).dropna()
            for name in names
        )
        formulas = formulas.drop_duplicates("formula").head(10_000).reset_index(drop=True)
        tables = {"formulas": formulas, "molecules": pd.read_csv(directory / "laser_emitters.csv")}
        rows = [
            [f"{len(frame)} {kind}", *time_first_and_next_pick(frame)]
            for kind, frame in tables.items()
        ]
        print_table(["Candidates", "First pick, s", "Tell and next pick, s"], rows)
    halves = protocol.split_tables(directory, kinds.index[kinds.isin(["formula", "molecule"])])
    for kind in ("formula", "molecule") if options.part in "replays" else ():
        for half in options.halves.split(";"):
            tables = [table for table in halves[half] if kinds[table] == kind]
            tables = [
                table for table in tables if not options.only or table in options.only.split(";")
            ]
            if not tables:
                continue
            torch.manual_seed(0)
            counts = [run_seeds(run_replay, options, tables, method) for method in methods]
            rows = [
                [table, *(format_mean_se(by_table[table]) for by_table in counts)]
                for table in tables
            ]
            rows.append(
                [
                    "Ratio",
                    "",
                    *(
                        protocol.format_ratio(directory, by_table, counts[0])
                        for by_table in counts[1:]
                    ),
                ]
            )
            print_table([f"{kind}, the {half} half", *methods], rows)
