"""Global sensitivity analysis over the allowed designs: Sobol indices and main effects.

A feature's main effect is the mean prediction at each of its values, and its first-order Sobol
index is the main effect's fraction of the total variance. An independent feature is set to each
value in the same background designs (partial dependence). A dependent one, such as a mixture
component, would then leave the allowed designs, so it uses local regression on them instead. Only
numeric features count as dependent: a category that is confounded with another feature must not
inherit its effect.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from botorch_mocu.campaign.analysis.dependence import find_dependent_features
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.output_names import (
    INTERVAL_QUANTILES,
    PREDICTION_STATISTICS,
    get_statistic_name,
)
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate
from botorch_mocu.numerics.sampling import draw_midpoint_sobol

# Each of these sizes trades Monte Carlo or discretization error against time.
NUM_PATHS = 128  # Posterior sample paths, which give the credible intervals.
NUM_ANCHORS = 144  # Designs at which the paths are sampled exactly.
MAX_SAMPLE_SIZE = 4096  # Allowed designs that represent their distribution.
VARIANCE_SAMPLE_SIZE = 1024  # Background designs that estimate the total variance.
PREDICTION_BUDGET = 9000  # Predictions for all main effects together.
NUM_GRID_POINTS = 16  # Quantiles of a numeric feature in its main effect.
MAX_GRID_LEVELS = 48  # The same for a categorical feature.
NUM_PAIR_GRID_POINTS = 8  # Coarser for interactions, whose grids are products.
MAX_PAIR_GRID_LEVELS = 12  # The same for a categorical feature.
NUM_INTERACTION_FEATURES = 4  # Features whose pairs are evaluated; the cost is quadratic.
# Small level counts divide these background sizes, which balances the other categories.
MIN_BACKGROUND_SIZE = 12
BACKGROUND_SIZES = 24, 60, 120

MIN_EXACT_MATCH_FRACTION = 0.5 / NUM_GRID_POINTS  # A value with half a bin needs no smoothing.
SMOOTHING_SPAN = 0.3  # The fraction of the designs in a local regression; trades bias for variance.
KERNEL_RADIUS = 1.01  # In bandwidths; above 1, so that designs at the boundary keep some weight.
SMOOTHING_JITTER = 1e-9  # Falls back to a local mean where all neighbours have one value.

_INDEX_QUANTILES = {"share": 0.5, "share_5%": 0.05, "share_95%": 0.95}


class _Grid(NamedTuple):
    """`G` values of a feature, and their probabilities over the allowed designs."""

    values: np.ndarray
    weights: np.ndarray


def _compute_smoothing_weights(column: np.ndarray, value: object) -> np.ndarray:
    """Return `n` weights for the mean at `value`: by exact matches, or local linear regression."""
    is_match = column == value
    if isinstance(value, str) or is_match.mean() > MIN_EXACT_MATCH_FRACTION:
        return is_match / max(1, is_match.sum())
    offsets = (column - value) / np.quantile(np.abs(column - value), SMOOTHING_SPAN)
    weights = (1 - (offsets / KERNEL_RADIUS) ** 2).clip(0)  # The Epanechnikov kernel.
    weights *= weights @ offsets**2 - offsets * (weights @ offsets) + SMOOTHING_JITTER
    return weights / weights.sum()


def _summarize_indices(indices: np.ndarray) -> np.ndarray:
    """Reduce the `S` Sobol indices of the paths to their median and 90% interval."""
    return np.quantile(indices, list(_INDEX_QUANTILES.values()))


class SensitivityAnalysis:
    """The sensitivity of one measured column, estimated on `S` posterior sample paths."""

    def __init__(
        self, data: TrainingData, surrogate: Surrogate, settings: Settings, target: Hashable
    ) -> None:
        """
        Args:
            data: The data that `surrogate` was fitted to, whose generated points are space-filling.
            surrogate: The posterior.
            settings: The campaign's settings.
            target: One of the measured columns.
        """
        self._data = data
        self._surrogate = surrogate
        self._settings = settings
        self._target = target
        self._names = data.feature_names
        self._is_numeric = data.user_table.is_numeric
        self._population = data.get_allowed_features()
        self._sample = self._population.iloc[:: 1 + (len(self._population) - 1) // MAX_SAMPLE_SIZE]

    @cached_property
    def _dependent_features(self) -> list[Hashable]:
        numeric_features = self._sample[list(filter(self._is_numeric, self._names))]
        return find_dependent_features(numeric_features, self._settings.parsed_constraints)

    def _compute_quantiles(self, name: Hashable, quantile_levels: np.ndarray) -> np.ndarray:
        """Compute quantiles of a feature over the allowed designs; categories sort as text."""
        if name not in self._dependent_features:
            exact = self._data.compute_range_quantiles(name, quantile_levels)
            if exact is not None:
                return exact
        values = self._sample[name].sort_values().to_numpy()
        return values[(quantile_levels * len(values)).astype(int).clip(0, len(values) - 1)]

    def _build_background(self, n: int) -> pd.DataFrame:
        """Build `n` designs in which each independent feature is stratified."""
        rows = np.random.default_rng(0).permutation(len(self._sample))
        frame = self._sample.iloc[np.resize(rows, n)].reset_index(drop=True)
        unit_X = draw_midpoint_sobol(n, len(self._names), 0, torch.device("cpu")).numpy()
        for name, quantile_levels in zip(sorted(self._names, key=str), unit_X.T, strict=True):
            if name not in self._dependent_features:
                frame[name] = self._compute_quantiles(name, quantile_levels)
        return frame

    def _build_grid(self, name: Hashable, num_points: int, max_levels: int) -> _Grid:
        """Return a feature's distinct values if they are few enough, or else its quantiles."""
        size = num_points if self._is_numeric(name) else max_levels
        column = (self._sample if name in self._dependent_features else self._population)[name]
        frequencies = column.value_counts(normalize=True).sort_index()
        frequencies = frequencies[frequencies > 0]
        if 0 < len(frequencies) <= size:
            return _Grid(frequencies.index.to_numpy(), frequencies.to_numpy())
        # The extremes have no weight: they only extend a profile over the whole range.
        quantile_levels = np.r_[0, (np.arange(size) + 0.5) / size, 1]
        weights = pd.Series(np.r_[0, np.full(size, 1 / size), 0])
        weights = weights.groupby(self._compute_quantiles(name, quantile_levels)).sum()
        return _Grid(weights.index.to_numpy(), weights.to_numpy())

    @cached_property
    def _paths(self) -> Callable[[torch.Tensor], np.ndarray]:
        anchor_X = self._data.encode_inputs(self._build_background(NUM_ANCHORS))
        return self._surrogate.sample_paths(self._target, anchor_X, NUM_PATHS, self._settings.seed)

    def _evaluate_paths(self, features: pd.DataFrame) -> np.ndarray:
        """Evaluate the same `S` paths at `n` designs, to `S x n` values in raw units."""
        return self._paths(self._data.encode_inputs(features))

    @cached_property
    def _sample_values(self) -> np.ndarray:
        return self._evaluate_paths(self._sample)

    @cached_property
    def _total_variance(self) -> np.ndarray:
        """Each path's variance, or infinity where nothing varies, which makes its indices 0."""
        values = self._evaluate_paths(self._build_background(VARIANCE_SAMPLE_SIZE))
        has_variation = self._data.observations[self._target].nunique() > 1
        return np.where(has_variation & (np.ptp(values, axis=1) > 0), values.var(1), np.inf)

    def _evaluate_on_grid(self, name: Hashable, grid: _Grid, background_size: int) -> np.ndarray:
        """Return `S x G x background_size` values, or `S x G x 1` means of a dependent feature."""
        if name in self._dependent_features:
            column = self._sample[name].to_numpy()
            weights = np.stack([_compute_smoothing_weights(column, x) for x in grid.values])
            return (self._sample_values @ weights.T)[..., None]
        rows = np.tile(np.arange(background_size), len(grid.values))
        frame = self._build_background(background_size).iloc[rows].copy()
        frame[name] = grid.values.repeat(background_size)
        return self._evaluate_paths(frame).reshape(NUM_PATHS, len(grid.values), background_size)

    @cached_property
    def _grid_values(self) -> dict[Hashable, tuple[_Grid, np.ndarray]]:
        """By feature, its grid and the result of `_evaluate_on_grid`."""
        grids = {
            name: self._build_grid(name, NUM_GRID_POINTS, MAX_GRID_LEVELS) for name in self._names
        }
        max_size = PREDICTION_BUDGET // sum(len(grid.values) for grid in grids.values())
        size = max((n for n in BACKGROUND_SIZES if n <= max_size), default=MIN_BACKGROUND_SIZE)
        if len(grids) == 1:
            size = 1
        return {
            name: (grid, self._evaluate_on_grid(name, grid, size)) for name, grid in grids.items()
        }

    def _compute_variance_fractions(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Map `S x ... x G` values to the `S` ratios of their mean grid variance to the total."""
        variances = (values - (values @ weights)[..., None]) ** 2 @ weights
        return (variances.reshape(NUM_PATHS, -1).mean(1) / self._total_variance).clip(0, 1)

    @cached_property
    def sobol_indices(self) -> pd.DataFrame:
        """First-order and total-effect indices. See `Campaign.effects`."""
        rows = {}
        for name, (grid, values) in self._grid_values.items():
            first_order = self._compute_variance_fractions(values.mean(-1), grid.weights)
            if len(self._names) == 1:  # Exact, whatever the error of the grid.
                first_order = np.isfinite(self._total_variance).astype(float)
            total_effect = np.nan
            if name not in self._dependent_features:
                totals = self._compute_variance_fractions(values.swapaxes(1, 2), grid.weights)
                total_effect = max(np.median(totals), np.median(first_order))
            rows[name] = (*_summarize_indices(first_order), total_effect)
        frame = pd.DataFrame(rows.values(), pd.Index(rows, name="feature", tupleize_cols=False))
        frame.columns = [*_INDEX_QUANTILES, "with_interactions"]
        return frame.sort_values("share", ascending=False, kind="stable")

    @cached_property
    def interactions(self) -> pd.DataFrame:
        """Second-order indices. See `Campaign.interactions`."""
        indices = self.sobol_indices
        higher_order = (indices["with_interactions"] - indices["share"]).dropna()
        rows = [
            [*pair, *_summarize_indices(self._compute_second_order_indices(*pair))]
            for pair in combinations(higher_order.nlargest(NUM_INTERACTION_FEATURES).index, 2)
        ]
        frame = pd.DataFrame(rows, columns=["first", "second", *_INDEX_QUANTILES])
        return frame.sort_values("share", ascending=False, kind="stable", ignore_index=True)

    def _build_pair_grid(self, name: Hashable) -> _Grid:
        values, weights = self._build_grid(name, NUM_PAIR_GRID_POINTS, MAX_PAIR_GRID_LEVELS)
        return _Grid(values[weights > 0], weights[weights > 0])

    def _compute_second_order_indices(self, first: Hashable, second: Hashable) -> np.ndarray:
        """Compute the `S` Sobol indices of the interaction of two independent features."""
        first_grid = self._build_pair_grid(first)
        second_grid = self._build_pair_grid(second)
        background_size = 1 if len(self._names) == 2 else MIN_BACKGROUND_SIZE
        shape = len(first_grid.values), len(second_grid.values), background_size
        first_indices, second_indices, background_rows = np.indices(shape).reshape(3, -1)
        frame = self._build_background(background_size).iloc[background_rows].copy()
        frame[first] = first_grid.values[first_indices]
        frame[second] = second_grid.values[second_indices]
        values = self._evaluate_paths(frame).reshape(NUM_PATHS, *shape).mean(-1)
        # Centring along both axes removes the main effects.
        values -= (first_grid.weights @ values)[:, None]
        values -= (values @ second_grid.weights)[..., None]
        weights = np.outer(first_grid.weights, second_grid.weights).ravel()
        return self._compute_variance_fractions(values.reshape(NUM_PATHS, -1), weights)

    def compute_profile(self, name: Hashable) -> pd.DataFrame:
        """Summarize the main effect of a feature. See `Campaign.profile`."""
        grid, values = self._grid_values[name]
        if not self._is_numeric(name) and self._population[name].nunique() > MAX_GRID_LEVELS:
            grid = self._build_grid(name, NUM_GRID_POINTS, len(self._population))
            values = self._evaluate_on_grid(name, grid, min(values.shape[-1], MIN_BACKGROUND_SIZE))
        curves = values.mean(-1)
        interval = np.quantile(curves, list(INTERVAL_QUANTILES.values()), axis=0)
        statistics = curves.mean(0), curves.std(0), *interval
        labels = [get_statistic_name(self._target, suffix) for suffix in PREDICTION_STATISTICS]
        return pd.DataFrame(
            dict(zip(labels, statistics, strict=True)), pd.Index(grid.values, name=name)
        )
