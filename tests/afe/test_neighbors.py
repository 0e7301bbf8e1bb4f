import ase.build
import numpy as np
import pytest
from ase.calculators.emt import EMT
from sklearn.pipeline import make_pipeline

from botorch_mocu.afe import DescriptorRegressor, NeighborFeatures


def test_feature_names_state_the_formula():
    names = NeighborFeatures(powers=[-4], decays=[]).get_feature_names_out()
    assert names[:2].tolist() == ["sum[r^-4]", "sqrt(sum[r^-4])"]


def test_neighbor_sums_count_periodic_images():
    lattice = ase.build.bulk("Cu", a=3.6)
    coordination = NeighborFeatures(inner=3.7, cutoff=3.8).transform([lattice])
    assert coordination.loc[0, ["sum[r^0]", "sum[r^0]^2"]].tolist() == pytest.approx([18, 18**2])


def test_pipeline_fits_emt_energies():
    structures = []
    energies = []
    for seed, lattice_constant in enumerate(np.linspace(3.5, 3.75, 30)):
        atoms = ase.build.bulk("Cu", a=lattice_constant).repeat(2)
        atoms.rattle(0.02 + 0.02 * (seed % 5), seed=seed)
        atoms.calc = EMT()
        structures.append(atoms)
        energies.append(atoms.get_potential_energy() / len(atoms))
    model = make_pipeline(NeighborFeatures(), DescriptorRegressor(3, max_complexity=0))
    assert model.fit(structures[::2], energies[::2]).score(structures[1::2], energies[1::2]) > 0.999
