"""Exhaustive enumeration of the feature generation tree, in order of complexity."""

from collections.abc import Sequence

import torch

from botorch_mocu.afe.features import FeatureBatch, apply_operator, can_combine
from botorch_mocu.afe.operators import OPERATORS

# A complexity limit that no feature reaches in practice.
UNLIMITED_COMPLEXITY = 99
# Pairs are evaluated in chunks of this size to bound the memory of intermediate tensors.
PAIR_CHUNK_SIZE = 8192
# Beyond this multiple of the size limit, a mask of the allowed pairs is too large to build.
MAX_PAIR_MASK_RATIO = 20

NONCOMMUTATIVE_OPERATORS = ("-", "/")


class FeatureLibrary:
    """Every distinct valid feature up to some complexity.

    Attributes:
        layers: The features of complexity 0, 1, 2 and so on.
        features: The concatenation of `layers`.
    """

    def __init__(self, columns: FeatureBatch, operators: Sequence[str]) -> None:
        """Start from the primary features `columns`. The `operators` must have no constants."""
        self._unary_operators = [name for name in operators if not OPERATORS[name].is_binary]
        self._binary_operators = [name for name in operators if OPERATORS[name].is_binary]
        self.layers: list[FeatureBatch] = []
        self.features = columns.create_empty()
        self._append_distinct([columns])

    def estimate_next_layer_size(self, max_size: int) -> int:
        """Bound the size of the next layer from above. A bound over `max_size` may be loose."""
        size = self.layers[-1].size * len(self._unary_operators)
        for name, left, right in self._list_binary_operations():
            pair_count = left.size * right.size
            if pair_count > MAX_PAIR_MASK_RATIO * max_size:
                size += pair_count
            else:
                size += int(can_combine(name, left, right, UNLIMITED_COMPLEXITY).sum())
        return size

    def add_layer(self) -> None:
        """Enumerate the features of the next complexity."""
        batches = [apply_operator(name, self.layers[-1]) for name in self._unary_operators]
        for name, left, right in self._list_binary_operations():
            is_allowed = can_combine(name, left, right, UNLIMITED_COMPLEXITY)
            is_allowed = is_allowed & right.is_in_domain(name)
            if left is right and name not in NONCOMMUTATIVE_OPERATORS:
                is_allowed = is_allowed.triu()
            for pairs in is_allowed.nonzero().split(PAIR_CHUNK_SIZE):
                batches.append(
                    apply_operator(name, left.select(pairs[:, 0]), right.select(pairs[:, 1]))
                )
        self._append_distinct([self.features.create_empty(), *batches])

    def _append_distinct(self, batches: list[FeatureBatch]) -> None:
        """Append a layer with the first occurrence of each feature that is not yet present."""
        layer = FeatureBatch.concatenate(batches)
        hashes = torch.cat([self.features.hash_features(), layer.hash_features()])
        _, hash_ids = hashes.unique(return_inverse=True)
        indices = torch.arange(len(hashes))
        first_indices = torch.zeros_like(indices).scatter_reduce_(
            0, hash_ids, indices, "amin", include_self=False
        )
        is_first = first_indices[hash_ids] == indices
        self.layers.append(layer.select(is_first[self.features.size :]))
        self.features = FeatureBatch.concatenate([self.features, self.layers[-1]])

    def _list_binary_operations(self) -> list[tuple[str, FeatureBatch, FeatureBatch]]:
        """List each binary operator with the pairs of layers that give the next complexity."""
        operand_complexity = len(self.layers) - 1
        return [
            (name, self.layers[i], self.layers[operand_complexity - i])
            for name in self._binary_operators
            for i in range(operand_complexity + 1)
            if name in NONCOMMUTATIVE_OPERATORS or i <= operand_complexity - i
        ]
