"""The data that a campaign's surrogate is fitted to and evaluated on."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.campaign.data.columns import DesignColumns
from botorch_mocu.campaign.data.constraints import collect_outcome_constraints
from botorch_mocu.campaign.data.covariates import CovariateInputs
from botorch_mocu.campaign.data.designs import EncodedDesigns
from botorch_mocu.campaign.data.feature_encoding import FeatureDecoder
from botorch_mocu.campaign.data.input_transform import InputTransform
from botorch_mocu.campaign.data.outcome_bounds import compute_outcome_bounds
from botorch_mocu.campaign.data.search_space import (
    add_context_points,
    append_points,
    convert_points_to_features,
    get_log_flags,
)
from botorch_mocu.campaign.data.source_model import SourceModel, fit_source_models
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.models.ensemble.contexts import Contexts
from botorch_mocu.models.sampled.deviation import InputRoles
from botorch_mocu.models.sampled.observations import Measurements
from botorch_mocu.space.parameter_space import ParameterSpace
from botorch_mocu.tables import ParsedTable


class TrainingData(EncodedDesigns):
    """Encoded designs, observations, noise and status masks, and the model inputs `X`.

    `table` has the user's rows, followed by one generated row for each of `points`. See
    `EncodedDesigns` for the other attributes.

    Attributes:
        user_table: The user's rows alone.
        space: The search space of a campaign with ranges, or None.
        points: The `k x p` points of `space` that were appended as rows, or None.
        is_generated: The mask of those rows in `table`.
        feature_names: The features that vary, which are those that the model uses.
        outcome_bounds: The physical bounds of each measured column.
        source_models: One model for each source task and each measured column that it has.
        remarks: Notes for the user on how the tables were read.
    """

    def __init__(
        self,
        user_table: ParsedTable,
        settings: Settings,
        space: ParameterSpace | None = None,
        points: np.ndarray | None = None,
        *,
        parent: TrainingData | None = None,
    ) -> None:
        """
        Args:
            user_table: The user's rows.
            settings: The campaign's settings, with resolved column names.
            space: The search space, if the settings have ranges.
            points: The `k x p` points of `space` to add as candidates.
            parent: Data of the same `user_table` whose input transform is reused.
        """
        if space is None or points is None:
            super().__init__(user_table, settings, {})
        else:
            points = add_context_points(space, points, settings)
            encoding = parent.encoding if parent else get_log_flags(space)
            super().__init__(append_points(user_table, space, points), settings, encoding)
        self._settings = settings
        self._parent = parent
        self.user_table = user_table
        self.space = space
        self.points = points
        self.is_generated = np.arange(len(self.design_of_row)) >= len(user_table.values)
        self.feature_names = list(dict.fromkeys(self.encoding.input_features))
        self.outcome_bounds = compute_outcome_bounds(user_table, settings)
        self.source_models: list[SourceModel] = parent.source_models if parent else []
        self.remarks: list[str] = parent.remarks if parent else list(user_table.remarks)
        if parent is None:
            # An action's inputs must not depend on its context, so sources share only conditions.
            conditions = [
                name for name in user_table.roles.features if name not in settings.context_columns
            ]
            condition_table = replace(
                user_table, roles=replace(user_table.roles, features=conditions)
            )
            for source_task in settings.earlier:
                models, remarks = fit_source_models(source_task, condition_table, self.features)
                self.source_models += models
                self.remarks += remarks

    def with_points(self, points: np.ndarray) -> TrainingData:
        """Return the data with other `k x p` generated points, under the same input transform."""
        return TrainingData(self.user_table, self._settings, self.space, points, parent=self)

    @property
    def design_of_user_row(self) -> np.ndarray:
        """The design index of each row of `user_table`."""
        return self.design_of_row[~self.is_generated]

    @property
    def is_sampled(self) -> bool:
        """Whether `space` is too large to enumerate, so that `points` are a subset of it."""
        return self.space is not None and not self.space.is_enumerable

    @property
    def log_scaled_features(self) -> list[Hashable]:
        """The numeric features that are encoded on a log scale."""
        return [name for name, axis in self.encoding.axes.items() if axis.log_shift is not None]

    @cached_property
    def input_transform(self) -> InputTransform:
        """Maps features to model inputs. It is lazy, since a descriptor search needs results."""
        if self._parent:
            return self._parent.input_transform
        return InputTransform(self, self._settings, self.source_models, self.covariates)

    @cached_property
    def decoder(self) -> FeatureDecoder:
        """Maps model inputs back to features."""
        return FeatureDecoder(self.encoding, self.features, self.encoded_X)

    def evaluate_computed(self, name: Hashable, X: Tensor) -> Tensor:
        """Evaluate a computed target at `k x d` model inputs, giving `k` values."""
        table_columns = DesignColumns.from_table(self.table, self._settings)

        def read_column(column: Hashable) -> np.ndarray:
            if column in self.features:
                return self.decoder.decode_column(X, column)
            return table_columns[column][:1].repeat(len(X))  # It is a constant.

        return torch.from_numpy(DesignColumns(read_column, len(X), self._settings)[name])

    @cached_property
    def inactive_rows(self) -> dict[Hashable, np.ndarray]:
        """For each factor with an `active_when`, the mask of the rows in which it is inactive."""
        columns = DesignColumns.from_table(self.table, self._settings)
        return {name: ~columns.is_active(name) for name in self._settings.activity_conditions}

    @cached_property
    def covariates(self) -> CovariateInputs:
        """The encoded covariates of the user's rows."""
        return CovariateInputs(self.user_table)

    @cached_property
    def contexts(self) -> Contexts:
        """The model inputs of the contexts, at the target fidelity. Without either, it is empty."""
        columns = self.input_transform.context_inputs
        return Contexts.create_uniform(columns, self.X[self.groups.context_designs][:, columns])

    def get_training_measurements(self, column: Hashable) -> Measurements:
        """Collect the observations of one column, with the covariates of their rows as inputs."""
        measurements = self.get_measurements(column, self.X)
        inputs = self.input_transform.covariate_inputs
        if inputs:
            measurements.X[:, inputs] = self.covariates.row_X[measurements.row_indices]
        roles = InputRoles(len(inputs), tuple(self.input_transform.fidelity_inputs))
        return measurements._replace(input_roles=roles)

    @cached_property
    def X(self) -> Tensor:
        """The `n x d` model inputs of all designs. The first columns are `encoded_X`."""
        return self.encode_inputs(self.features) if self._parent else self.input_transform.X

    def encode_inputs(self, features: pd.DataFrame) -> Tensor:
        """Map any `k` rows of features in raw units to `k x d` model inputs."""
        return self.input_transform(features)

    @property
    def outcome_constraints(self) -> dict[int, tuple[float, float]]:
        """The feasible interval of each constrained or windowed measured column, by its index."""
        return collect_outcome_constraints(self._settings, self.output_columns)

    @property
    def preferred_intervals(self) -> list[tuple[float, float]]:
        """For each measured column, the raw interval whose `compute_shortfall` ranks its values."""
        settings = self._settings
        intervals = self.outcome_constraints
        for j, (name, sign) in enumerate(settings.sign_by_target.items()):
            if sign:
                intervals[j] = (0, np.inf) if sign > 0 else (-np.inf, 0)
            elif name not in settings.windows:
                intervals[j] = settings.match[name], settings.match[name]
        return [intervals[j] for j in range(len(self.output_columns))]

    def satisfies_outcome_constraints(self, Y: np.ndarray) -> np.ndarray:
        """Map `... x m` outcomes in raw units to the `...` mask of the feasible ones."""
        is_feasible = np.ones(Y.shape[:-1], bool)
        for j, (low, high) in self.outcome_constraints.items():
            is_feasible &= (Y[..., j] >= low) & (Y[..., j] <= high)
        return is_feasible

    def get_allowed_features(self) -> pd.DataFrame:
        """Return the features of the allowed designs or, with ranges, of the generated points."""
        if self.space is not None and self.points is not None:
            return convert_points_to_features(self.space, self.points)
        features = self.features[self.is_allowed].reset_index(drop=True)
        return features.astype(dict.fromkeys(features.select_dtypes("category"), object))

    def compute_range_quantiles(
        self, feature: Hashable, quantile_levels: np.ndarray
    ) -> np.ndarray | None:
        """Compute exact quantiles of an unconstrained numeric parameter of a sampled space.

        Returns:
            One value in raw units for each quantile level, or None for any other feature.
        """
        if self.space is None or not self.is_sampled or not self.user_table.is_numeric(feature):
            return None
        j = self.space.names.index(feature)
        if self.space.constraints.is_constrained[j]:
            return None
        return self.space.parameters[j].unnormalize(quantile_levels)
