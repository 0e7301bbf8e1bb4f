"""The embedding of a column of chemical formulas or molecules as model inputs."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from botorch_mocu.space.descriptors import (
    Descriptors,
    describe_formulas,
    describe_molecules,
    describe_stereochemistry,
)
from botorch_mocu.tables.substances import ColumnKind, compute_substance_key

# PCA is fitted to a subsample of this many substances, since its cost is cubic in them.
_MAX_PCA_SAMPLES = 512
# The principal components kept. Sparse compositions need more than the correlated properties.
_NUM_PROPERTY_COMPONENTS = 24
_NUM_COMPOSITION_COMPONENTS = 48
# A projection is zero-padded to this width, so that it is a block and not a scalar input.
_MIN_BLOCK_WIDTH = 2
# Relative. Eigenvalues tied with the first discarded one are discarded too: rounding orders them.
_EIGENVALUE_TIE_TOLERANCE = 1e-6
# Eigenvalues below these relative and absolute thresholds are rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-10
_MIN_EIGENVALUE = 1e-20
# Formulas in which up to this many elements vary are treated as a single alloy system.
_MAX_SYSTEM_ELEMENTS = 12
# Up to this many substances each get a one-hot input, if they recur across designs.
_MAX_ONE_HOT_SUBSTANCES = 100
# The knots of each property's empirical CDF. Few keep the transform smooth.
_NUM_QUANTILE_KNOTS = 17
# Property values that agree to this many decimals differ only by rounding error.
_PROPERTY_DECIMALS = 9
_MIN_PROPERTY_RANGE = 1e-9
# Inputs are rounded to this many decimals, so that equal substances get identical inputs.
_OUTPUT_DECIMALS = 12
# Avoids 0 / 0 for the empty composition of "none".
_MIN_COMPOSITION_TOTAL = 1e-300
# Covers the substance columns of a campaign and of its source tasks.
_MAX_CACHED_EMBEDDINGS = 16


class _PCAProjection:
    """A projection onto principal components, scaled to a mean squared norm of 1."""

    def __init__(self, rows: np.ndarray, max_components: int) -> None:
        """Fit to `n x p` rows, by an eigendecomposition of their `n x n` Gram matrix."""
        self._mean = rows.mean(0)
        centered = rows - self._mean
        eigenvalues, eigenvectors = np.linalg.eigh(centered @ centered.T)
        cutoff = eigenvalues[-max_components - 1 :][0] * (1 + _EIGENVALUE_TIE_TOLERANCE)
        cutoff = max(cutoff, _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1], _MIN_EIGENVALUE)
        is_kept = eigenvalues > cutoff
        norms = np.sqrt(eigenvalues[is_kept] * eigenvalues[is_kept].sum() / len(rows))
        components = centered.T @ eigenvectors[:, is_kept] / norms
        padding = max(0, _MIN_BLOCK_WIDTH - components.shape[1])
        self._components = np.pad(components, ((0, 0), (0, padding)))

    def __call__(self, rows: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Project `n x p` rows to `n x k`. Centering afterwards keeps a sparse input sparse."""
        return rows @ self._components - self._mean @ self._components


class SubstanceEmbedding:
    """Maps substances to scalar inputs in `[0, 1]`, followed by blocks of inputs.

    Each scalar input has a separate lengthscale. Each block measures one kind of similarity: of
    the properties, of the composition or, for a few recurring substances, of identity (one-hot).

    Attributes:
        widths: The number of scalar inputs, followed by the width of each block.
        has_one_hot: Whether the last block is a one-hot encoding.
    """

    def __init__(self, kind: ColumnKind, texts: Sequence[str], identifies_design: bool) -> None:
        """Fit the embedding.

        Args:
            kind: Whether `texts` are chemical formulas or SMILES strings.
            texts: The distinct cells of the column.
            identifies_design: Whether every design has a different substance.
        """
        self._kind = kind
        self._describe_substances = describe_formulas if kind == "formula" else describe_molecules
        text_by_key = {compute_substance_key(kind, text): text for text in texts}
        keys = sorted(text_by_key)
        descriptors = self._describe_substances([text_by_key[key] for key in keys])
        self.has_one_hot = len(keys) <= _MAX_ONE_HOT_SUBSTANCES and not identifies_design
        self._one_hot_keys = keys if self.has_one_hot else []

        quantile_levels = np.linspace(0, 1, _NUM_QUANTILE_KNOTS)
        self._knots = np.quantile(descriptors.properties, quantile_levels, axis=0).T
        self._varying_properties = np.flatnonzero(np.ptp(self._knots, axis=1) > _MIN_PROPERTY_RANGE)

        # Within one alloy system the element fractions are the scalar inputs. Across systems, the
        # primary properties are.
        low = descriptors.composition.min(0).toarray().ravel()
        high = descriptors.composition.max(0).toarray().ravel()
        is_single_system = kind == "formula" and (high > low).sum() <= _MAX_SYSTEM_ELEMENTS
        uses_fractions = is_single_system and len(keys) > (high > 0).sum()
        self._fraction_columns = np.flatnonzero((high > low) & uses_fractions)
        self._fraction_low = low[self._fraction_columns]
        self._fraction_span = (high - low)[self._fraction_columns]
        self._num_scalar_properties = 0
        if not self.has_one_hot and not len(self._fraction_columns):
            is_primary = self._varying_properties < descriptors.num_primary
            self._num_scalar_properties = int(is_primary.sum())

        stride = 1 + (len(keys) - 1) // _MAX_PCA_SAMPLES
        properties = self._normalize_properties(descriptors)
        self._property_sd = properties.std(0)
        self._project_properties = _PCAProjection(
            properties[::stride] / self._property_sd, _NUM_PROPERTY_COMPONENTS
        )
        self._project_composition = _PCAProjection(
            _apply_hellinger_transform(descriptors.composition[::stride]).toarray(),
            _NUM_COMPOSITION_COMPONENTS,
        )

        variants = _encode_variants(kind, keys)
        self._variants = dict(zip(keys, variants, strict=True))
        # For a substance that is not among `texts`.
        self._default_variant = variants.mean(0) if kind == "smiles" else np.zeros_like(variants[0])
        blocks = self._compute_blocks(texts)
        self.widths = [block.shape[1] for block in blocks]
        self._row_by_text = {text: row for row, text in enumerate(texts)}
        self._inputs = np.hstack(blocks).round(_OUTPUT_DECIMALS)

    def _normalize_properties(self, descriptors: Descriptors) -> np.ndarray:
        """Map the `p` varying properties of `n` substances to an `n x p` array in `[0, 1]`.

        The average of a quantile and a min-max transform limits the effect of extreme substances.
        """
        normalized = np.empty((len(descriptors.properties), len(self._varying_properties)))
        for i, j in enumerate(self._varying_properties):
            knots, ranks = np.unique(self._knots[j].round(_PROPERTY_DECIMALS), return_index=True)
            knot_values = (ranks / ranks[-1] + (knots - knots[0]) / (knots[-1] - knots[0])) / 2
            normalized[:, i] = np.interp(descriptors.properties[:, j], knots, knot_values)
        return normalized

    def _compute_blocks(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Compute the `n x width` scalar inputs and blocks of `n` substances."""
        descriptors = self._describe_substances(texts)
        keys = [compute_substance_key(self._kind, text) for text in texts]
        properties = self._normalize_properties(descriptors)
        fractions = descriptors.composition[:, self._fraction_columns].toarray()
        fractions = (fractions - self._fraction_low) / self._fraction_span
        variants = [self._variants.get(key, self._default_variant) for key in keys]
        scalars = np.hstack([fractions, properties[:, : self._num_scalar_properties], variants])
        property_block = self._project_properties(properties / self._property_sd)
        composition_block = self._project_composition(
            _apply_hellinger_transform(descriptors.composition)
        )
        if not self.has_one_hot:
            return [scalars, property_block, composition_block]
        # Among a few substances, only one of the two similarities is informative.
        similarity_block = composition_block if self._kind == "smiles" else property_block
        one_hot = np.array([[key == category for category in self._one_hot_keys] for key in keys])
        return [scalars, similarity_block, one_hot]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Embed `n` substances as an `n x sum(widths)` array."""
        if all(text in self._row_by_text for text in texts):
            return self._inputs[[self._row_by_text[text] for text in texts]]
        return np.hstack(self._compute_blocks(texts)).round(_OUTPUT_DECIMALS)


#: `SubstanceEmbedding` for a tuple of texts. New results seldom change a table's substances.
fit_embedding = lru_cache(_MAX_CACHED_EMBEDDINGS)(SubstanceEmbedding)


def _rank_variants(keys: Sequence[Hashable]) -> np.ndarray:
    """Separate the substances that have equal descriptors.

    Args:
        keys: For each of `n` distinct substances, what determines its descriptors.

    Returns:
        `n` ranks in `[0, 1]` among the substances with the same key. The first has 0.
    """
    counters: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    ranks = np.array([next(counters[key]) for key in keys])
    return ranks / max(int(ranks.max()), 1)


def _encode_variants(kind: ColumnKind, substance_keys: list[Any]) -> np.ndarray:
    """Encode what distinguishes stereoisomers, or formulas of equal composition.

    Args:
        kind: The kind of the substances.
        substance_keys: The keys of `n` distinct substances, sorted.

    Returns:
        `n x k` inputs in `[0, 1]`, where `k` is 0 if no substance is a variant of another.
    """
    if kind == "formula":
        columns = _rank_variants([formula.composition for formula in substance_keys])[:, None]
    else:
        isomers = [describe_stereochemistry(smiles) for smiles in substance_keys]
        if len({isomer.constitution for isomer in isomers}) == len(isomers):
            return np.empty((len(isomers), 0))
        # The label counts generalize across molecules; the rank separates (R,S) from (S,R).
        label_counts = [(isomer.e_minus_z, isomer.r_minus_s) for isomer in isomers]
        columns = np.column_stack([label_counts, _rank_variants(isomers)])
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    return (columns - columns.min(0)) / np.ptp(columns, axis=0)


def _apply_hellinger_transform(composition: sparse.csr_array) -> sparse.csr_array:
    """Take the square roots of the `n x k` row fractions, which emphasizes minor components."""
    totals = np.maximum(composition.sum(1), _MIN_COMPOSITION_TOTAL)
    return sparse.csr_array(composition / totals[:, None]).sqrt()
