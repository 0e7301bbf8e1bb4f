"""Write alloys.csv: five-element fcc alloys, a few with a bulk modulus computed by ASE's EMT.

    python examples/make_alloys.py                   # Write the table.
    python examples/make_alloys.py Cu8Ni12Pd12 ...   # Compute the moduli of suggested alloys.

EMT is a cheap model potential: the moduli are its outputs, not those of real alloys.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.eos import EquationOfState
from ase.formula import Formula

# In Å. Their mean over an alloy's atoms is the center of its volume scan.
LATTICE_CONSTANTS = {"Ag": 4.09, "Al": 4.05, "Cu": 3.61, "Ni": 3.52, "Pd": 3.89}
ATOM_COUNT = 32  # A 2 x 2 x 2 supercell of the cubic fcc cell.
ATOM_COUNT_STEP = 4  # The resolution of the composition grid: 12.5%.
MAX_ATOMS_PER_ELEMENT = 16  # No element exceeds 50%.
MEASURED_COUNT = 10  # The size of the initial design.
CELL_SCALE_FACTORS = np.linspace(0.97, 1.03, 7)  # They bracket the equilibrium volume.


def compute_bulk_modulus(formula: str) -> float:
    """Compute the bulk modulus in GPa of one random cell, with the atoms on their lattice sites."""
    symbols = np.random.default_rng(0).permutation(list(Formula(formula)))
    lattice_constant = np.mean([LATTICE_CONSTANTS[symbol] for symbol in symbols])
    atoms = bulk("Cu", cubic=True, a=lattice_constant).repeat(2)
    atoms.set_chemical_symbols(symbols)
    atoms.calc = EMT()
    initial_cell = atoms.cell.copy()
    volumes = []
    energies = []
    for scale_factor in CELL_SCALE_FACTORS:
        atoms.set_cell(initial_cell * scale_factor, scale_atoms=True)
        volumes.append(atoms.get_volume())
        energies.append(atoms.get_potential_energy())
    _, _, modulus = EquationOfState(volumes, energies).fit()
    return round(modulus / units.GPa, 2)


def make_table() -> pd.DataFrame:
    """List every composition in atomic percent, with the moduli of a random few."""
    elements = list(LATTICE_CONSTANTS)
    allowed_counts = range(0, MAX_ATOMS_PER_ELEMENT + 1, ATOM_COUNT_STEP)
    grid = itertools.product(allowed_counts, repeat=len(elements))
    atom_counts = pd.DataFrame([row for row in grid if sum(row) == ATOM_COUNT], columns=elements)
    formulas = [
        "".join(f"{element}{count}" for element, count in row.items() if count)
        for _, row in atom_counts.iterrows()
    ]
    table = (100 * atom_counts / ATOM_COUNT).assign(modulus=np.nan)
    table.insert(0, "alloy", formulas)
    for index in np.random.default_rng(0).choice(len(table), MEASURED_COUNT, replace=False):
        table.loc[index, "modulus"] = compute_bulk_modulus(formulas[index])
    return table


if __name__ == "__main__":
    for formula in sys.argv[1:]:
        print(formula, compute_bulk_modulus(formula))
    if not sys.argv[1:]:
        make_table().to_csv(Path(__file__).with_name("alloys.csv"), index=False)
