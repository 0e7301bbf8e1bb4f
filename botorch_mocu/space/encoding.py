"""The encoding of a table's feature columns as model inputs."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.space.embedding import SubstanceEmbedding, fit_embedding
from botorch_mocu.tables.substances import ColumnKind, compute_substance_key

# Bounds the time and memory of a fit, which grow with the number of inputs.
MAX_INPUTS = 500

# A substance column counts as this many inputs toward `MAX_INPUTS`, whatever its actual width.
_INPUTS_PER_SUBSTANCE = 25
# Relative to the value, so that 0.1 + 0.2 equals 0.3 but 1e-13 differs from 1e-14.
_RELATIVE_TOLERANCE = 1e-13
# Relative to the column's median magnitude, so that a cancellation residue equals zero.
_ABSOLUTE_TOLERANCE = 1e-16
# The minimum max/min ratio for a default log transform. Narrower columns gain little from it.
_MIN_LOG_DYNAMIC_RANGE = 100.0
# A default log transform also needs a median this low in the linear range (right-skewed values),
_MAX_LINEAR_MEDIAN_POSITION = 0.15
# and one that is not too high in the log range (where the transform would skew them to the left).
_MAX_LOG_MEDIAN_POSITION = 0.65
# Longer columns are subsampled for that test, which bounds the cost of sorting.
_MAX_AXIS_SAMPLES = 4096
# Normalized values are rounded to this many decimals, so that a change of units preserves ties.
_NORMALIZED_DECIMALS = 12
# Relative. Above that rounding error, so that a normalized zero maps back to exactly zero.
_ZERO_TOLERANCE = 1e-11


def assign_design_indices(
    features: pd.DataFrame, substances: Mapping[Hashable, ColumnKind]
) -> np.ndarray:
    """Number the distinct feature rows, independently of the order of rows and columns.

    Args:
        features: `n` rows of numeric or categorical features.
        substances: The kind of each substance column, in which synonyms count as equal.

    Returns:
        `n` consecutive design indices from 0, which are equal for replicates.
    """
    design_indices = np.zeros(len(features), int)
    for name in sorted(features, key=str):
        if design_indices.max(initial=-1) == len(features) - 1:
            break  # All rows are already distinct.
        ranks = _rank_values(features[name], substances.get(name))
        _, design_indices = np.unique(
            design_indices * (ranks.max() + 1) + ranks, return_inverse=True
        )
    return design_indices


def _rank_values(column: pd.Series, substance_kind: ColumnKind | None) -> np.ndarray:
    """Rank the `n` values of `column`, with equal ranks for equivalent values."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        distinct, indices = np.unique(column.to_numpy(), return_inverse=True)
        atol = _ABSOLUTE_TOLERANCE * float(np.median(np.abs(distinct)))
        is_new_value = np.diff(distinct) > _RELATIVE_TOLERANCE * np.abs(distinct[1:]) + atol
        return np.concatenate([[0], is_new_value.cumsum()])[indices]
    codes = column.cat.codes.to_numpy(int)
    if substance_kind is None:
        return codes
    keys = [compute_substance_key(substance_kind, text) for text in column.cat.categories]
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.array([rank_by_key[key] for key in keys], int)[codes]


def _is_log_distributed(values: np.ndarray) -> bool:
    """Test whether sorted positive `values` span decades and are more uniform on a log scale."""
    if len(values) <= 2 or values[-1] < _MIN_LOG_DYNAMIC_RANGE * values[0]:
        return False
    low, high = values[[0, -1]]
    median = np.median(values)
    return bool(
        median < _MAX_LINEAR_MEDIAN_POSITION * high
        and np.log(median / low) < _MAX_LOG_MEDIAN_POSITION * np.log(high / low)
    )


@dataclass(frozen=True)
class Axis:
    """The normalization of a numeric feature to `[0, 1]`.

    Attributes:
        low: The minimum, after any log transform.
        span: The maximum minus the minimum, after any log transform.
        log_shift: If not None, `log(x + log_shift)` is normalized instead of `x`.
    """

    low: float
    span: float
    log_shift: float | None

    def __setstate__(self, state: dict[str, float | None]) -> None:
        """Restore the axis of a saved model, in which 0.3.0 named the last field `shift`."""
        vars(self).update(zip(self.__dataclass_fields__, state.values(), strict=True))

    @classmethod
    def from_values(cls, values: np.ndarray, is_log: bool | None) -> Self:
        """Fit the normalization to a feature's values.

        Args:
            values: The `n` raw values.
            is_log: Whether to apply a log transform if no value is negative. None infers it.

        Returns:
            An axis that maps the minimum to 0 and the maximum to 1.
        """
        min_positive = values.min(where=values > 0, initial=values.max())
        subsample = values[:: 1 + len(values) // _MAX_AXIS_SAMPLES]
        distinct = np.unique([*subsample, values.min(), min_positive, values.max()])
        positive = distinct[distinct > 0]
        if is_log is None:
            is_log = _is_log_distributed(positive)
        log_shift = None
        extremes = distinct[[0, -1]]
        if is_log and len(positive) and distinct[0] >= 0:
            # A shift is needed only for zeros, such as the concentration in a control run.
            log_shift = float(positive[0] / 2) if distinct[0] == 0 else 0.0
            extremes = np.log(extremes + log_shift)
        low, high = extremes
        return cls(float(low), float(high - low), log_shift)

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Map raw values of any shape to `[0, 1]`."""
        if self.log_shift is not None:
            values = np.log(values + self.log_shift)
        return ((values - self.low) / self.span).round(_NORMALIZED_DECIMALS)

    def unnormalize(self, unit_x: Tensor) -> Tensor:
        """Map normalized values of any shape to raw units."""
        values = self.low + self.span * unit_x
        magnitude = self.span
        if self.log_shift is not None:
            values = values.exp() - self.log_shift
            magnitude = self.log_shift
        # Zero must be restored exactly, since a user's formula may be undefined there.
        return values.where(values.abs() > _ZERO_TOLERANCE * magnitude, 0)


class Encoding:
    """Normalizes numeric features, one-hot encodes categories and embeds substances.

    Constant features have no inputs.

    Attributes:
        axes: The normalization of each numeric feature.
        input_features: The name of the feature that each of the `d` inputs encodes.
        blocks: The groups of inputs that share a lengthscale, such as a one-hot encoding.
        parent_inputs: For each descriptor input of a substance that is also one-hot encoded, the
            index of the first one-hot input.
    """

    def __init__(
        self,
        features: pd.DataFrame,
        is_log: Mapping[Hashable, bool],
        substances: Mapping[Hashable, ColumnKind],
    ) -> None:
        """Fit the encoding.

        Args:
            features: One row for each design, with numeric or categorical columns.
            is_log: Whether to log-transform each numeric feature. Inferred for those omitted.
            substances: The kind of each categorical column that contains substances.
        """
        self.axes: dict[Hashable, Axis] = {}
        self.input_features: list[Hashable] = []
        self.blocks: list[list[int]] = []
        self.parent_inputs: dict[int, int] = {}
        self._categories: dict[Hashable, pd.Index] = {}
        self._embeddings: dict[Hashable, SubstanceEmbedding] = {}
        input_count = 0
        for name, column in features.items():
            widths = self._fit_feature(name, column, is_log.get(name), substances.get(name))
            first_input = len(self.input_features)
            block_edges = first_input + np.cumsum(widths)
            self.blocks += [list(range(start, end)) for start, end in pairwise(block_edges)]
            if name in self._embeddings and self._embeddings[name].has_one_hot:
                one_hot_start = self.blocks[-1][0]
                descriptor_inputs = range(first_input, one_hot_start)
                self.parent_inputs |= dict.fromkeys(descriptor_inputs, one_hot_start)
            self.input_features += [name] * sum(widths)
            input_count += _INPUTS_PER_SUBSTANCE if name in self._embeddings else sum(widths)
            if input_count > MAX_INPUTS:
                raise InputError(f"The features need more than the limit of {MAX_INPUTS} inputs.")
        if not self.input_features:
            raise InputError(
                "No column varies between the designs and can serve as a feature. "
                "Name the features with --feature (features=)."
            )

    def _fit_feature(
        self,
        name: Hashable,
        column: pd.Series,
        is_log: bool | None,
        substance_kind: ColumnKind | None,
    ) -> list[int]:
        """Store a feature's encoder. Return its number of scalar inputs, then its block widths."""
        if not isinstance(column.dtype, pd.CategoricalDtype):
            axis = Axis.from_values(column.to_numpy(), is_log)
            if axis.span > 0:
                self.axes[name] = axis
                return [1]
            return [0]
        categories = column.cat.remove_unused_categories().cat.categories
        if substance_kind is not None:
            if len({compute_substance_key(substance_kind, text) for text in categories}) <= 1:
                return [0]
            identifies_design = len(categories) == len(column)
            embedding = fit_embedding(substance_kind, tuple(categories.tolist()), identifies_design)
            self._embeddings[name] = embedding
            return embedding.widths
        if len(categories) > MAX_INPUTS:
            raise InputError(
                f"Column {name!r} has {len(categories)} categories; the limit is {MAX_INPUTS}."
            )
        if len(categories) <= 1:
            return [0]
        self._categories[name] = categories
        return [0, len(categories)]

    def __call__(self, features: pd.DataFrame) -> Tensor:
        """Encode `n` rows of features as `n x d` inputs in float64."""
        blocks = []
        for name in dict.fromkeys(self.input_features):
            if name in self.axes:
                blocks.append(self.axes[name].normalize(features[name].to_numpy())[:, None])
            elif name in self._embeddings:
                codes, texts = pd.factorize(features[name])
                blocks.append(self._embeddings[name](list(texts))[codes])
            else:
                codes = self._categories[name].get_indexer(features[name])
                blocks.append(codes[:, None] == np.arange(len(self._categories[name])))
        return torch.from_numpy(np.hstack(blocks, dtype=float))
