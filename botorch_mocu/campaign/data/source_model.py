"""Transfer learning: model each source task separately, and predict at the current designs."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.campaign.data.designs import EncodedDesigns
from botorch_mocu.campaign.data.outcome_bounds import compute_outcome_bounds
from botorch_mocu.campaign.data.source_tasks import (
    MAX_EXTRAPOLATION,
    SharedColumn,
    SourceTask,
    compare_feature_ranges,
    create_source_error,
    find_shared_columns,
    format_source_message,
    match_column,
    match_outcome_column,
)
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.classification.ep import EPClassifier
from botorch_mocu.models.classification.fit import fit_classifier
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.models.sampled.fit import fit_outcome_model
from botorch_mocu.tables import ColumnSpec, ParsedTable, parse_table
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import Column, compute_level_key
from botorch_mocu.tables.metadata import classify_metadata_column

MAX_CACHED_SOURCE_MODELS = 40  # Ten source tasks with four targets each.
PREDICTION_DECIMALS = 12  # Removes rounding noise, so that equal designs get equal inputs.
MAX_FACTOR_LEVELS = 50  # A column with more distinct values is more likely an outcome.
MIN_ROWS_PER_FACTOR_LEVEL = 5  # Controlled factors repeat their values; outcomes do not.


class SourceModel:
    """A source task's prediction of one measured column, standardized by the source's results.

    Attributes:
        task_name: The name of the source task.
        target: The column's name in the current campaign.
        shared_features: The current features that the prediction depends on.
        has_failures: Whether the source task has failed runs.
    """

    def __init__(
        self,
        task: SourceTask,
        target: Hashable,
        source_column: Hashable,
        shared_items: tuple[tuple[Hashable, SharedColumn], ...],
        mismatched_columns: tuple[Hashable, ...],
        unshared_columns: tuple[Hashable, ...],
    ) -> None:
        """Fit the model. The arguments are hashable, so that fits can be cached.

        Args:
            task: The source task.
            target: The column's name in the current campaign.
            source_column: Its name in the source task.
            shared_items: The items of `find_shared_columns` that describe the current designs.
            mismatched_columns: Shared columns whose ranges barely overlap. They are modelled, but
                held at their means in predictions.
            unshared_columns: The source's other columns. Factors among them are treated likewise.
        """
        shared = dict(shared_items)
        self.task_name = task.name
        self.target = target
        self._shared = shared
        self._last_prediction = b"", torch.empty(0)

        is_run = ~Column(task.table.frame[source_column]).is_missing
        runs = replace(task.table, frame=task.table.frame[is_run])
        other_columns = [name for name in unshared_columns if name != source_column]
        spec = ColumnSpec(
            [source_column],
            [*shared, *mismatched_columns, *_find_factor_columns(CellReader(runs), other_columns)],
            is_numeric={name: column.is_numeric for name, column in shared.items()},
            read_as={
                name: column.kind
                for name, column in shared.items()
                if column.kind and not column.is_numeric
            },
        )
        min_count = POLICY.min_measured_designs
        if is_run.sum() < min_count:
            raise InputError(f"It needs {min_count} results of {source_column!r}.")
        settings = Settings(maximize=[source_column])
        table = parse_table(runs, spec)
        designs = EncodedDesigns(table, settings, {})
        self._designs = designs
        self.has_failures = bool(designs.has_failed.any())
        self.shared_features = [
            column.current_name
            for name, column in shared.items()
            if column.constant_value is None and name in designs.encoding.input_features
        ]

        measurements = designs.get_measurements(source_column, designs.encoded_X)
        bounds = compute_outcome_bounds(table, settings)[source_column]
        if len(measurements.y) < min_count or measurements.y.min() == measurements.y.max():
            raise InputError(f"It needs {min_count} results, not all the same.")
        outcome_model = fit_outcome_model(
            measurements,
            FeatureSpec.from_encoding(designs.encoding, designs.encoded_X),
            bounds,
            sign=0,
            is_noisy=False,
            required_interval=(-np.inf, np.inf),
        )
        self._ensemble = outcome_model.base_ensemble
        self._outcome_mean = outcome_model.prior_mean
        self._outcome_sd = outcome_model.inlier_sd

    def predict(self, features: pd.DataFrame) -> Tensor:
        """Predict the `n` standardized outcomes at `n` rows of the current campaign's features."""
        key = pd.util.hash_pandas_object(features, index=False).to_numpy().tobytes()
        last_key, prediction = self._last_prediction
        if key != last_key:  # A `tell` seldom changes the designs.
            prediction = self._compute_prediction(features)
            self._last_prediction = key, prediction
        return prediction

    @torch.no_grad()
    def _compute_prediction(self, features: pd.DataFrame) -> Tensor:
        ensemble = self._ensemble
        blocks = self._encode_features(features).split(ensemble.block_size)
        means = torch.cat(
            [ensemble.average_members(ensemble.predict_members(X).mean)[0] for X in blocks]
        )
        return ((means - self._outcome_mean) / self._outcome_sd).round(decimals=PREDICTION_DECIMALS)

    @torch.no_grad()
    def predict_success(self, features: pd.DataFrame) -> Tensor:
        """Predict the `n` probabilities that current designs would have succeeded in the source."""
        return self._classifier.compute_log_probability(self._encode_features(features)).exp()

    @cached_property
    def _is_shared_input(self) -> Tensor:
        """The `d` mask of the source's inputs that encode a shared column."""
        input_features = self._designs.encoding.input_features
        return torch.tensor([name in self._shared for name in input_features])

    @cached_property
    def _classifier(self) -> EPClassifier:
        """Of the shared features alone. Failures that others caused then count as label noise."""
        designs = self._designs
        spec = FeatureSpec.from_encoding(designs.encoding, designs.encoded_X)
        spec = spec._replace(bounds=spec.bounds.where(self._is_shared_input, spec.bounds[0]))
        successful_X = designs.encoded_X[designs.is_measured]
        X = torch.cat([successful_X, designs.encoded_X[designs.failed_designs]])
        labels = torch.arange(len(X)) < len(successful_X)
        return fit_classifier(X, labels, spec, has_label_noise=True)

    def _encode_features(self, features: pd.DataFrame) -> Tensor:
        """Map `n` current designs to `n x d` source inputs; unshared inputs take their means."""
        source_features = self._designs.features
        encoding = self._designs.encoding
        frame = source_features.iloc[np.zeros(len(features), int)].reset_index(drop=True)
        for name, column in self._shared.items():
            if column.constant_value is None:
                values = features[column.current_name]
            else:
                values = [column.constant_value] * len(frame)
            frame[name] = np.asarray(values, float if column.is_numeric else object)
            if not column.is_numeric and name not in self._designs.table.roles.substances:
                categories = source_features[name].cat.categories
                category_by_key = {compute_level_key(text): text for text in categories}
                source_spellings = {
                    text: category_by_key.get(compute_level_key(text), text)
                    for text in pd.unique(frame[name])
                }
                frame[name] = frame[name].map(source_spellings)
        with np.errstate(invalid="ignore", divide="ignore"):
            X = encoding(frame).nan_to_num(-1)  # The log of a value that is below its domain.
        is_numeric = torch.tensor([name in encoding.axes for name in encoding.input_features])
        return (
            X.clamp(-MAX_EXTRAPOLATION, 1 + MAX_EXTRAPOLATION)
            .where(is_numeric, X)
            .where(self._is_shared_input, self._designs.encoded_X.mean(0))
        )


# A fit takes seconds, and `tell` does not change its arguments.
_fit_cached_source_model = lru_cache(MAX_CACHED_SOURCE_MODELS)(SourceModel)


def fit_source_models(
    task: SourceTask, current: ParsedTable, current_features: pd.DataFrame
) -> tuple[list[SourceModel], list[str]]:
    """Fit a model for each measured column of the current campaign that `task` has too.

    Args:
        task: The source task.
        current: The current campaign's table.
        current_features: The features of its designs, candidates included.

    Returns:
        The models, and remarks on features whose units seem to differ.
    """
    source_columns = task.table.frame.columns
    try:
        outcome_pairs = [
            (target, source_column)
            for target in current.roles.measured
            if (source_column := match_outcome_column(target, source_columns)) is not None
        ]
        if not outcome_pairs:
            raise InputError(f"It has no column like {current.roles.measured[0]!r}.")
        shared = find_shared_columns(current, task.table)
        mismatched, remarks = compare_feature_ranges(shared, task.table, current_features)
        remarks = [format_source_message(task.name, remark) for remark in remarks]
        shared = {name: column for name, column in shared.items() if name not in mismatched}
        if all(column.constant_value is not None for column in shared.values()):
            if mismatched:
                return [], remarks
            raise InputError(f"It has none of the features {current.roles.features}.")
        current_columns = current.raw_table.frame.columns
        unshared = [name for name in source_columns if match_column(name, current_columns) is None]
        models = [
            _fit_cached_source_model(
                task, target, column, tuple(shared.items()), tuple(mismatched), tuple(unshared)
            )
            for target, column in outcome_pairs
        ]
    except InputError as error:
        raise create_source_error(task.name, error) from None
    return models, remarks


def _find_factor_columns(reader: CellReader, names: list[Hashable]) -> list[Hashable]:
    """Find the complete columns among `names` that repeat a few values, as factors do."""
    factors = []
    for name in names:
        column = reader[name]
        values = column.values if column.is_numeric else None
        is_complete = not column.is_missing.any() and (values is None or np.isfinite(values).all())
        max_count = min(MAX_FACTOR_LEVELS, len(column.text) // MIN_ROWS_PER_FACTOR_LEVEL)
        has_few_values = 1 < len(set(column.text)) <= max_count
        if is_complete and has_few_values and not classify_metadata_column(name, column, values):
            factors.append(name)
    return factors
