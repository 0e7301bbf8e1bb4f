"""Embedded-atom features of structures: embedding functions of sums over each atom's neighbors."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

from botorch_mocu.exceptions import InputError

# Exponents from -16 to 4, which span steep repulsion to slowly varying pair terms.
DEFAULT_POWERS = tuple(p / 2 for p in range(-32, 9))
# Decay rates from 0.25 to 6 per Å, which span the cutoff radius to a fraction of a bond.
DEFAULT_DECAYS = tuple(k / 4 for k in range(1, 25))
# The embedding functions, keyed by the format of their column names.
EMBEDDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "{}": lambda density: density,
    "sqrt({})": np.sqrt,
    "1/{}": np.reciprocal,
    "{}^2": np.square,
    "log({})": np.log,
}


class NeighborFeatures(TransformerMixin, BaseEstimator):
    r"""Compute columns `mean_i F(sum_j g(r_ij) f(r_ij))` from ASE structures.

    `g` is a power or an exponential of the distance in Å. `F` is the identity, a square root, an
    inverse, a square or a logarithm. `f` falls smoothly from 1 at `inner` to 0 at `cutoff`.
    Elements are not distinguished. The transformer is stateless; pass its output to a
    `DescriptorRegressor`.

    Args:
        inner: The distance in Å at which the cutoff function starts to fall.
        cutoff: The neighbor radius in Å.
        powers: The exponents `p` of the functions `g(r) = r^p`.
        decays: The rates `k` of the functions `g(r) = exp(-k r)`.

    Example:
        >>> search = DescriptorRegressor(4, max_complexity=0)
        >>> make_pipeline(NeighborFeatures(), search).fit(structures, energies_per_atom)
    """

    def __init__(
        self,
        inner: float = 3.0,
        cutoff: float = 5.0,
        powers: Sequence[float] = DEFAULT_POWERS,
        decays: Sequence[float] = DEFAULT_DECAYS,
    ) -> None:
        self.inner = inner
        self.cutoff = cutoff
        self.powers = powers
        self.decays = decays

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Return the transformer unchanged, since it has no fitted state."""
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names, such as `sqrt(sum[r^-4])`."""
        labels = [f"r^{p:g}" for p in self.powers] + [f"exp(-{k:g}r)" for k in self.decays]
        names = [template.format(f"sum[{label}]") for template in EMBEDDINGS for label in labels]
        return np.array(names, dtype=object)

    def transform(self, X: Sequence[Any]) -> pd.DataFrame:
        """Compute one row of features for each `ase.Atoms` in `X`, counting periodic images."""
        from ase.neighborlist import neighbor_list  # An optional dependency.

        if not 0 <= self.inner < self.cutoff:
            raise InputError(
                f"Expected 0 <= inner < cutoff, got inner={self.inner} and cutoff={self.cutoff}."
            )
        rows = []
        for structure_index, atoms in enumerate(X):
            atom_indices, r = neighbor_list("id", atoms, self.cutoff)
            if len(atoms) == 0 or len(np.unique(atom_indices)) < len(atoms) or r.min() == 0:
                raise InputError(
                    f"Structure {structure_index} is empty, has an atom with no neighbor within "
                    f"cutoff={self.cutoff}, or has two atoms at the same position."
                )
            pair_terms = np.hstack(
                [np.power.outer(r, self.powers), np.exp(-np.outer(r, self.decays))]
            )
            # The neighbor list is sorted by atom, so each atom's pairs are contiguous.
            first_pair_indices = np.searchsorted(atom_indices, range(len(atoms)))
            pair_terms = pair_terms * self._compute_cutoff_function(r)[:, None]
            densities = np.add.reduceat(pair_terms, first_pair_indices)
            rows.append(np.concatenate([embed(densities).mean(0) for embed in EMBEDDINGS.values()]))
        return pd.DataFrame(rows, columns=self.get_feature_names_out())

    def _compute_cutoff_function(self, r: np.ndarray) -> np.ndarray:
        """Evaluate the smooth cutoff function at distances `r` of up to `cutoff`."""
        inner_squared = self.inner**2
        cutoff_squared = self.cutoff**2
        r_squared = np.maximum(r, self.inner) ** 2
        return (
            (2 * r_squared - 3 * inner_squared + cutoff_squared)
            * (cutoff_squared - r_squared) ** 2
            / (cutoff_squared - inner_squared) ** 3
        )
