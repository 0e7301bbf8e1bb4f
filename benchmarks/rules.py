"""The time of a batch of 8 with each of a lab's rules, beside the same campaign without it."""

import numpy as np
import pandas as pd
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu import Campaign

LIGANDS = {
    "PPh3": "c1ccc(P(c2ccccc2)c2ccccc2)cc1",
    "PCy3": "C1CCC(P(C2CCCCC2)C2CCCCC2)CC1",
    "SPhos": "COc1cccc(OC)c1-c1ccccc1P(C1CCCCC1)C1CCCCC1",
}
PRICES = {"PPh3": 1, "PCy3": 4, "SPhos": 18}
HAS_ADDITIVE = {"column": "equiv", "at_least": 0.5}
BOILING_POINT = {
    "when": {"column": "solvent", "one_of": ["THF"]},
    "then": {"column": "T", "at_most": 60},
}


def make_settings(rules, is_stepped):
    def make_range(low, high, step):
        return {"between": [low, high]} | ({"step": step} if is_stepped else {})

    ranges = {
        "ligand": {"values": LIGANDS if "named substances" in rules else list(LIGANDS)},
        "solvent": {"values": ["THF", "toluene", "DMF"]},
        "additive": {"values": ["LiCl", "water"]},
        "T": make_range(40, 110, 10),
        "Pd": make_range(1, 5, 1),
        "equiv": make_range(0, 2, 0.25),
    }
    settings = {"ranges": ranges, "constraints": []}
    if "active_when and min_nonzero" in rules:
        ranges["equiv"]["min_nonzero"] = 0.5
        ranges["additive"]["active_when"] = HAS_ADDITIVE
    if "conditional" in rules:
        settings["constraints"].append(BOILING_POINT)
    if "computed" in rules:
        computed = {"unit": {"column": "ligand", "values": PRICES}, "price": "10 + unit * Pd"}
        settings |= {"computed": computed, "cost": "price"}
        settings["constraints"].append({"column": "price", "at_most": 70})
    if "batch_constant" in rules:
        settings["batch_constant"] = ["T"]
    if "bounded target" in rules:
        settings["constraints"].append({"column": "y", "at_least": 20})
    if "second target" in rules:
        settings["minimize"] = "waste"
    if "objective_weights" in rules:
        settings["objective_weights"] = {"y": 1, "waste": 5}
    if "reference_point" in rules:
        settings["reference_point"] = {"y": 0, "waste": 6}
    return settings


def time_batch(rules, is_stepped, seed):
    """Time the campaign's construction and its batch, given the same 24 results under any rules."""
    settings = make_settings(["active_when and min_nonzero"], is_stepped)
    columns = list(settings["ranges"])
    table = Campaign(pd.DataFrame(columns=[*columns, "y"]), "y", seed=seed, **settings).ask(24)
    table = table[columns].fillna({"additive": "LiCl"}).reset_index(drop=True)
    y = 8 * table["Pd"] + table["ligand"].map(PRICES) - (table["T"] - 80) ** 2 / 40
    table["y"] = y + np.random.default_rng(seed).normal(0, 2, len(y))
    table["waste"] = table["Pd"] + table["equiv"] ** 2
    settings = make_settings(rules, is_stepped)
    return time_call(lambda: Campaign(table, "y", **settings).ask(8))[1]


if __name__ == "__main__":
    options = parse_arguments(__doc__, 5)
    rules = ["batch_constant", "conditional", "active_when and min_nonzero", "named substances"]
    rules += ["computed", "bounded target"]
    time_batch(rules, True, 0)  # Loads the libraries.
    one_target = {"none": [], **{rule: [rule] for rule in rules}, "all": rules}
    two_targets = {
        "none": [],
        "objective_weights": ["objective_weights"],
        "reference_point": ["reference_point"],
        "all, with weights": [*rules, "objective_weights"],
    }
    for variants, extra_rules in ((one_target, []), (two_targets, ["second target"])):
        columns = []
        for is_stepped in (True, False):
            times = np.array(
                [
                    [time_batch(v + extra_rules, is_stepped, seed) for v in variants.values()]
                    for seed in options.seeds
                ]
            ).T
            columns.append(
                [f"{format_mean_se(t)} ({t.mean() / times[0].mean():.1f})" for t in times]
            )
        header = [f"Rules, {1 + len(extra_rules)} targets", "Stepped, s (ratio)", "Continuous"]
        print_table(header, zip(variants, *columns, strict=True))
