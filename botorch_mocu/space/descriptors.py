"""Numeric descriptors of chemical formulas (from pymatgen) and molecules (from RDKit)."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from botorch_mocu.tables.substances import is_no_substance, parse_composition, parse_smiles

# The conventional ECFP4 settings. Fewer bits cause more hash collisions between fragments.
_FINGERPRINT_SIZE = 2048
_FINGERPRINT_RADIUS = 2
# About a second; symmetric cages can take far longer.
_MAX_CIP_ITERATIONS = 1_250_000
# Molecules. A campaign re-encodes its candidates often, so a large library should fit.
_MOLECULE_CACHE_SIZE = 2**18
_NUM_ELEMENTS = 118
# Curium. Few properties of heavier elements have been measured.
_MAX_TABULATED_ATOMIC_NUMBER = 96
# The length of the result of `_get_element_properties`.
_NUM_ELEMENT_PROPERTIES = 12
# The length of `primary` in `_describe_molecule`.
_NUM_PRIMARY_MOLECULE_PROPERTIES = 14
# Variances are rounded to this many decimals, so that cancellation error becomes exactly zero.
_VARIANCE_DECIMALS = 9
_SUBSHELL_CAPACITIES = {"s": 2, "p": 6, "d": 10, "f": 14}


class Descriptors(NamedTuple):
    """The descriptors of `n` substances. A cell that says "none" has zero properties."""

    properties: np.ndarray  # n x p
    num_primary: int  # The first properties, which may each get a separate lengthscale.
    composition: sparse.csr_array  # n x k: the element fractions, or the fragment counts


@cache
def load_element_properties() -> np.ndarray:
    """Load the `119 x 12` element properties, indexed by atomic number.

    Row 0 is zero. A missing value is filled from the preceding element.
    """
    from pymatgen.core.periodic_table import Element

    rows = [np.zeros(_NUM_ELEMENT_PROPERTIES)]
    with warnings.catch_warnings(action="ignore"):
        for atomic_number in range(1, _NUM_ELEMENTS + 1):
            values = np.full(_NUM_ELEMENT_PROPERTIES, np.nan)
            if atomic_number <= _MAX_TABULATED_ATOMIC_NUMBER:
                values = np.array(_get_element_properties(Element.from_Z(atomic_number)), float)
            rows.append(np.where(np.isnan(values), rows[-1], values))
    return np.stack(rows)


def _get_element_properties(element: Any) -> list[float | None]:
    """Get the properties of a pymatgen `Element`, with None for missing values."""
    num_vacancies = sum(
        _SUBSHELL_CAPACITIES[subshell] - num_electrons
        for _, subshell, num_electrons in element.full_electronic_structure
    )
    return [
        element.mendeleev_no,
        element.X,  # Pauling electronegativity
        element.atomic_radius,
        element.melting_point,
        element.group,
        element.row,
        element.ionization_energy,
        num_vacancies,
        element.molar_volume and np.log(element.molar_volume),
        element.boiling_point,
        element.electron_affinity,
        element.atomic_mass,
    ]


def describe_formulas(texts: Sequence[str]) -> Descriptors:
    """Compute composition-based descriptors.

    Args:
        texts: `n` chemical formulas.

    Returns:
        The weighted mean and standard deviation, the minimum and the maximum of each element
        property, of which the means are primary; and the `n x 119` atomic fractions.
    """
    # "none" is represented by the atomic number 0.
    compositions = [parse_composition(text) or ((0, 1.0),) for text in texts]
    row_offsets = np.cumsum([0, *map(len, compositions)])
    atomic_numbers, fractions = np.array([pair for pairs in compositions for pair in pairs]).T
    atomic_numbers = atomic_numbers.astype(int)
    composition = sparse.csr_array(
        (fractions, atomic_numbers, row_offsets), shape=(len(texts), _NUM_ELEMENTS + 1)
    )
    element_properties = load_element_properties()
    mean = composition @ element_properties
    variance = np.maximum(composition @ element_properties**2 - mean**2, 0)
    sd = np.sqrt(variance.round(_VARIANCE_DECIMALS))
    minimum = np.minimum.reduceat(element_properties[atomic_numbers], row_offsets[:-1])
    maximum = np.maximum.reduceat(element_properties[atomic_numbers], row_offsets[:-1])
    properties = np.hstack([mean, sd, minimum, maximum])
    return Descriptors(properties, _NUM_ELEMENT_PROPERTIES, composition)


def _load_molecule(smiles: str) -> Any:
    """Build a new RDKit `Mol` from a validated SMILES string."""
    from rdkit import Chem

    parsed = parse_smiles(smiles)
    assert parsed is not None, f"Invalid SMILES {smiles!r} passed validation."
    _, serialized_molecule = parsed
    return Chem.Mol(serialized_molecule)


@lru_cache(_MOLECULE_CACHE_SIZE)
def _describe_molecule(text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute a molecule's properties, and the indices and counts of its fingerprint's bits."""
    from rdkit import Chem
    from rdkit.Chem import rdFingerprintGenerator, rdMolDescriptors, rdmolops

    molecule = Chem.Mol() if is_no_substance(text) else _load_molecule(text)
    num_atoms = max(1, molecule.GetNumHeavyAtoms())
    log_p, refractivity = rdMolDescriptors.CalcCrippenDescriptors(molecule)
    polar_area = rdMolDescriptors.CalcTPSA(molecule)
    weight = rdMolDescriptors.CalcExactMolWt(molecule)
    extensive = [
        polar_area,
        rdMolDescriptors.CalcNumLipinskiHBD(molecule),
        rdMolDescriptors.CalcNumHBA(molecule),
        rdMolDescriptors.CalcNumRotatableBonds(molecule, strict=False),
        rdMolDescriptors.CalcNumAromaticRings(molecule),
        rdMolDescriptors.CalcNumAliphaticRings(molecule),
        rdMolDescriptors.CalcNumHeteroatoms(molecule),
    ]
    primary = [
        log_p,
        np.log1p(weight),
        *np.sqrt(extensive),
        rdMolDescriptors.CalcFractionCSP3(molecule),
        *(value / num_atoms for value in (polar_area, refractivity, weight, log_p)),
    ]
    areas_and_counts = [
        *rdMolDescriptors.SlogP_VSA_(molecule),
        *rdMolDescriptors.SMR_VSA_(molecule),
        *rdMolDescriptors.PEOE_VSA_(molecule),
        *rdMolDescriptors.MQNs_(molecule),
    ]
    secondary = np.sqrt(np.nan_to_num(areas_and_counts).clip(0))
    properties = np.array([*primary, *secondary, rdmolops.GetFormalCharge(molecule)])
    generator = rdFingerprintGenerator.GetMorganGenerator(
        radius=_FINGERPRINT_RADIUS, fpSize=_FINGERPRINT_SIZE
    )
    fingerprint = generator.GetCountFingerprintAsNumPy(molecule)
    (bit_indices,) = fingerprint.nonzero()
    return properties, bit_indices.astype(np.int16), fingerprint[bit_indices].astype(np.float32)


def describe_molecules(texts: Sequence[str]) -> Descriptors:
    """Compute molecular descriptors.

    Args:
        texts: `n` SMILES strings.

    Returns:
        RDKit's inexpensive 2D descriptors, and the `n x 2048` Morgan count fingerprints.
    """
    properties, bit_indices, counts = zip(*map(_describe_molecule, texts), strict=True)
    row_offsets = np.cumsum([0, *map(len, bit_indices)])
    fingerprints = sparse.csr_array(
        (np.concatenate(counts, dtype=float), np.concatenate(bit_indices, dtype=int), row_offsets),
        shape=(len(texts), _FINGERPRINT_SIZE),
    )
    return Descriptors(np.stack(properties), _NUM_PRIMARY_MOLECULE_PROPERTIES, fingerprints)


class Stereochemistry(NamedTuple):
    """The stereochemistry of one molecule, on which its `Descriptors` do not depend."""

    constitution: str  # The canonical SMILES without stereo marks.
    e_minus_z: int  # The number of E double bonds minus that of Z double bonds.
    r_minus_s: int  # The number of R centers minus that of S centers.


@lru_cache(_MOLECULE_CACHE_SIZE)
def describe_stereochemistry(smiles: str) -> Stereochemistry:
    """Count the CIP labels of a molecule, given its canonical `smiles`."""
    if not set(smiles) & set("@/\\"):
        return Stereochemistry(smiles, 0, 0)
    from rdkit import Chem
    from rdkit.Chem import rdCIPLabeler

    molecule = _load_molecule(smiles)
    with suppress(RuntimeError):  # Past the iteration limit, the remaining labels are omitted.
        rdCIPLabeler.AssignCIPLabels(molecule, maxRecursiveIterations=_MAX_CIP_ITERATIONS)
    sites = [*molecule.GetAtoms(), *molecule.GetBonds()]
    counts = Counter(site.GetProp("_CIPCode") for site in sites if site.HasProp("_CIPCode"))
    Chem.RemoveStereochemistry(molecule)
    constitution = Chem.CanonSmiles(Chem.MolToSmiles(molecule))
    return Stereochemistry(constitution, counts["E"] - counts["Z"], counts["R"] - counts["S"])
