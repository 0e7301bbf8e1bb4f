"""Map features to model inputs: encoded features, descriptors, source predictions, covariates."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.campaign.data.covariates import CovariateInputs
from botorch_mocu.campaign.data.designs import EncodedDesigns
from botorch_mocu.campaign.data.source_model import SourceModel
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.sampled.features import FeatureSpec

SOURCE_RELEVANCE = 10.0  # An informative source task has the prior relevance of this many features.
SOURCE_VARIANCE_EXPONENT = 1.5  # Above 1, so that weak source tasks are down-weighted steeply.
MIN_SOURCE_VARIANCE = 1e-4  # Keeps the relevance of a constant prediction positive.
MAX_DESCRIPTOR_COMPLEXITY = 3  # Larger formulas overfit the few measured rows.
MAX_DESCRIPTOR_EVALUATIONS = 10**6  # Bounds the time of a search that reruns after each `tell`.
DESCRIPTOR_CLIP_RANGE = -1, 2  # Normalized; a formula may diverge at points outside the table.


class _DescriptorSet(NamedTuple):
    """A fitted descriptor estimator, its input columns, and the ranges of its `k` outputs."""

    estimator: Any
    input_columns: pd.Index
    minimum: np.ndarray
    span: np.ndarray

    def compute_inputs(self, features: pd.DataFrame) -> Tensor:
        """Evaluate the descriptors on `n` rows, and normalize them to `n x k` inputs."""
        values = self.estimator.transform(features.rename(columns=str)[self.input_columns])
        normalized = (values - self.minimum) / self.span
        return torch.from_numpy(np.nan_to_num(normalized).clip(*DESCRIPTOR_CLIP_RANGE))


class InputTransform:
    """The inputs of a campaign's surrogate, and their grouping into feature sets.

    The sets are the user's (by default one with all features), then one set of descriptors for
    each target. Every set also includes the contexts, the source models' predictions and the
    covariates. Descriptors and source predictions depend on the conditions alone.

    Attributes:
        X: The `n x d` inputs of the designs that the transform was fitted to.
        feature_sets: The column indices of `X` in each set.
        set_labels: A name for each set; empty for the default one.
        set_prior_weights: The prior weight of each set.
        source_models: The source models, by the index of the column of `X` that each fills.
        context_inputs: The columns of `X` that encode contexts and fidelities.
        fidelity_inputs: Those of the fidelities alone.
        covariate_inputs: The last columns of `X`, which have the covariates of a future run.
    """

    def __init__(
        self,
        designs: EncodedDesigns,
        settings: Settings,
        source_models: list[SourceModel],
        covariates: CovariateInputs,
    ) -> None:
        self._covariates = covariates
        self._encoding = designs.encoding
        input_features = designs.encoding.input_features
        feature_names = list(dict.fromkeys(input_features))
        feature_sets = [
            [i for i, name in enumerate(input_features) if name in columns]
            for columns in settings.feature_sets or [feature_names]
        ]
        if [] in feature_sets:
            raise InputError(f"No column of feature_sets[{feature_sets.index([])}] varies.")
        self.set_labels = [", ".join(map(str, names)) for names in settings.feature_sets] or [""]
        self.set_prior_weights = [1.0] * len(feature_sets)

        input_count = len(input_features)
        conditions = [name for name in feature_names if name not in settings.context_columns]
        self._descriptor_sets = _fit_descriptor_sets(designs, conditions, settings)
        for descriptor_set in self._descriptor_sets:
            descriptor_count = len(descriptor_set.span)
            feature_sets.append(list(range(input_count, input_count + descriptor_count)))
            input_count += descriptor_count
            self.set_labels.append(", ".join(descriptor_set.estimator.get_feature_names_out()))
            self.set_prior_weights.append(descriptor_set.estimator.prior_weight_)

        self.source_models = dict(enumerate(source_models, input_count))
        input_count += len(source_models)
        self.context_inputs = [i for i, name in enumerate(input_features) if name not in conditions]
        self.fidelity_inputs = [
            i for i, name in enumerate(input_features) if name in settings.target_fidelity
        ]
        self.covariate_inputs = list(range(input_count, input_count + covariates.input_count))
        shared_inputs = [*self.context_inputs, *self.source_models, *self.covariate_inputs]
        self.feature_sets = [
            list(dict.fromkeys(columns + shared_inputs)) for columns in feature_sets
        ]
        self.X = self._append_derived_inputs(designs.encoded_X, designs.features)

    def __call__(self, features: pd.DataFrame) -> Tensor:
        """Map `k` rows of features in raw units to `k x d` inputs."""
        return self._append_derived_inputs(self._encoding(features), features)

    def _append_derived_inputs(self, encoded_X: Tensor, features: pd.DataFrame) -> Tensor:
        """Extend `k x d_encoded` inputs by the other inputs, to `k x d`."""
        blocks = [descriptors.compute_inputs(features) for descriptors in self._descriptor_sets]
        blocks += [model.predict(features).unsqueeze(-1) for model in self.source_models.values()]
        if self.covariate_inputs:
            blocks.append(self._covariates.future_X.expand(len(features), -1))
        return torch.cat([encoded_X, *blocks], dim=-1) if blocks else encoded_X

    @cached_property
    def domain_X(self) -> Tensor:
        """Inputs that span the domain: `X`, and then `X` under the recorded covariates."""
        if not self.covariate_inputs:
            return self.X
        measured_X = self._covariates.measured_X
        indices = torch.arange(max(len(self.X), len(measured_X)))
        recorded_X = self.X[indices % len(self.X)]
        recorded_X[:, self.covariate_inputs] = measured_X[indices % len(measured_X)]
        return torch.cat([self.X, recorded_X])

    @cached_property
    def _shared_feature_spec(self) -> FeatureSpec:
        spec = FeatureSpec.from_encoding(self._encoding, self.domain_X)
        blocks = [[self.covariate_inputs[i] for i in block] for block in self._covariates.blocks]
        for block in blocks:
            spec.bounds[:, block] = self.X.new_tensor([[0.0], [1.0]])
        return spec._replace(
            categories=[*spec.categories, *blocks],
            shift_columns=self.fidelity_inputs + self.covariate_inputs,
        )

    def get_feature_spec(self, column: Hashable) -> FeatureSpec:
        """Describe the inputs to the model of one measured `column`.

        Source predictions of other columns get zero-width bounds, which disables them.
        """
        spec = self._shared_feature_spec
        active = [i for i, model in self.source_models.items() if model.target == column]
        inactive = [i for i in self.source_models if i not in active]
        bounds = spec.bounds.clone()
        bounds[1, inactive] = bounds[0, inactive]
        # An uninformative source model predicts nearly the same value everywhere.
        variances = (self.X[:, active] - self.X[:, active].mean(0)).square().mean(0)
        relevance_weights = spec.relevance_weights.clone()  # type: ignore[union-attr]
        relevance_weights[active] = (
            SOURCE_RELEVANCE * variances.clamp(MIN_SOURCE_VARIANCE, 1) ** SOURCE_VARIANCE_EXPONENT
        )
        return spec._replace(
            bounds=bounds, relevance_weights=relevance_weights, source_columns=active
        )


def _fit_descriptor_sets(
    designs: EncodedDesigns, feature_names: list[Hashable], settings: Settings
) -> list[_DescriptorSet]:
    """Search for each target's descriptors. A target for which there are none has no set."""
    if not settings.descriptors:
        return []
    from botorch_mocu.campaign.data.descriptors import find_descriptors  # loads scikit-learn

    values = designs.table.values
    descriptor_sets = []
    for target in settings.targets:
        estimator, numeric_features = find_descriptors(
            values[feature_names],
            values[target],
            n_descriptors=settings.descriptors,
            random_state=settings.seed,
            max_complexity=MAX_DESCRIPTOR_COMPLEXITY,
            max_evaluations=MAX_DESCRIPTOR_EVALUATIONS,
            verbose=False,
        )
        descriptors = estimator.transform(numeric_features)
        if descriptors.shape[1]:
            span = np.ptp(descriptors, axis=0)
            descriptor_sets.append(
                _DescriptorSet(estimator, numeric_features.columns, descriptors.min(0), span)
            )
    return descriptor_sets
