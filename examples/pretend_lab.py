"""Simulate a lab: fill the pending cells of a CSV file with the yields of a fictitious coupling."""

import sys

import numpy as np
import pandas as pd

# The yield is a product of factors between 0 and 1. All values are invented.
LIGAND_FACTORS = {"PPh3": 0.35, "XPhos": 0.98, "SPhos": 0.75, "dppf": 0.5}
SOLVENT_FACTORS = {"toluene": 0.85, "dioxane": 1.0, "DMF": 0.7}  # Dioxane is the best.
ADDITIVE_EFFECTS = {"LiCl": 0.02, "water": -0.2}  # The relative change for each equivalent.
OPTIMAL_TEMPERATURE = 85  # In °C.
TEMPERATURE_WIDTH = 40  # This far from the optimum, in °C, the yield falls by a factor of e.
NOISE_SD = 2  # In percentage points.


def main(path):
    table = pd.read_csv(path, dtype={"Yield (%)": object})
    ligand_factor = table["ligand"].map(LIGAND_FACTORS)
    solvent_factor = table["solvent"].map(SOLVENT_FACTORS)
    temperature_deviation = (table["T (°C)"] - OPTIMAL_TEMPERATURE) / TEMPERATURE_WIDTH
    temperature_factor = np.exp(-(temperature_deviation**2))
    catalyst_factor = 1 - np.exp(-table["Pd (mol%)"])
    mean_yield = 100 * ligand_factor * solvent_factor * temperature_factor * catalyst_factor
    if "additive" in table:
        mean_yield *= (1 + table["additive"].map(ADDITIVE_EFFECTS) * table["equiv"]).fillna(1)
    noisy_yield = mean_yield + np.random.default_rng(len(table)).normal(0, NOISE_SD, len(table))
    table.loc[table["Yield (%)"] == "pending", "Yield (%)"] = noisy_yield.clip(0, 100).round()
    table.to_csv(path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
