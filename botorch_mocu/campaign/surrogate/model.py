"""The surrogate of a campaign: an ensemble for each measured column, read in raw units."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.feasibility import FeasibilityModel, fit_feasibility_model
from botorch_mocu.campaign.surrogate.inlier_model import fit_inlier_model
from botorch_mocu.campaign.surrogate.predictor import Predictor
from botorch_mocu.models import BMAModel, coefficient_posterior
from botorch_mocu.models.bma.robust import build_default_model, extend_to_outliers
from botorch_mocu.models.bma.to_ensembles import build_ensembles
from botorch_mocu.models.ensemble.contexts import average_ensemble, take_worst_case
from botorch_mocu.models.ensemble.deterministic import DeterministicBatch
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.sampled.fit import compute_group_log_bayes_factor, fit_outcome_model
from botorch_mocu.models.sampled.gps import EFFECT_KINDS
from botorch_mocu.models.sampled.outcome_model import OutcomeModel
from botorch_mocu.models.sampled.warping import OutcomeWarping
from botorch_mocu.priors import Knowledge

CORRELATION_SAMPLE_SIZE = 2048  # Designs that estimate a task correlation; trades time for error.
Z_90 = 1.645  # The half-width of a central 90% normal interval, in sds.


class CrossValidation(NamedTuple):
    """Leave-one-out predictions of one column's `n` inliers, in raw units."""

    observed: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    is_covered: np.ndarray  # Whether the 90% predictive interval contains the observation.


class SuspectResult(NamedTuple):
    """An outlier that may be a typo: either unconfirmed, or contradicted by its replicates."""

    column: Hashable
    row: int  # A position in the table.
    observed: float
    expected: float
    is_unconfirmed: bool


def fit_surrogate(
    data: TrainingData, knowledge: Sequence[Knowledge], settings: Settings
) -> Surrogate:
    """Fit the output warping, the outliers and the default ensemble of each measured column.

    Args:
        data: The training data.
        knowledge: The result of `encode_knowledge`.
        settings: The campaign's settings.
    """
    # A warping must be defined on the values that the constraints and targets refer to.
    required_intervals = data.outcome_constraints | {
        data.output_columns.index(name): tuple(np.resize(target, 2))
        for name, target in settings.match.items()
    }
    for name, value in settings.reference_point.items():
        required_intervals.setdefault(data.output_columns.index(name), (value, value))
    # Knowledge is stated in raw units, and so are weighted sums of contexts or targets.
    is_mean = bool(settings.contexts) and settings.context_aggregation == "mean"
    outcome_models = {
        name: fit_outcome_model(
            data.get_training_measurements(name),
            data.input_transform.get_feature_spec(name),
            data.outcome_bounds[name],
            sign=settings.sign_by_target.get(name, 0),
            is_noisy=settings.replicate,
            required_interval=required_intervals.get(j, (-math.inf, math.inf)),
            allow_warping=not (knowledge or is_mean or settings.objective_weights),
        )
        for j, name in enumerate(data.output_columns)
        if name not in settings.computed
    }
    return Surrogate(data, outcome_models, knowledge, settings)


class Surrogate(Predictor):
    """The posterior of `m` outputs: measured columns and computed targets. See `fit_surrogate`.

    It predicts designs, averaged over any covariates. `action_predictor` predicts actions.

    Attributes:
        outcome_sds: The sd of each column's warped inliers.
    """

    def __init__(
        self,
        data: TrainingData,
        outcome_models: dict[Hashable, OutcomeModel],
        knowledge: Sequence[Knowledge],
        settings: Settings,
    ) -> None:
        self._data = data
        self._outcome_models = outcome_models
        self._knowledge = knowledge
        self._settings = settings
        self._is_default = not (settings.feature_sets or settings.descriptors or knowledge)
        self.outcome_sds = [
            float(
                outcome_models[name].inlier_sd
                if name in outcome_models
                else data.table.values[name].std() or 1
            )
            for name in data.output_columns
        ]
        self._covariates = data.covariates.build_contexts(data.input_transform.covariate_inputs)
        warpings = {
            name: outcome_models[name].warping if name in outcome_models else OutcomeWarping()
            for name in data.output_columns
        }
        super().__init__(warpings, self._build_ensembles(), data.outcome_constraints)

    def _build_ensembles(self) -> list[Ensemble]:
        if self._is_default:
            models = self._outcome_models.values()
            ensembles = [replace(model.ensemble, weight_group=j) for j, model in enumerate(models)]
        else:
            ensembles = build_ensembles(self.model)
        for j, name in enumerate(self._data.output_columns):
            if name not in self._outcome_models:
                function = DeterministicBatch(partial(self._data.evaluate_computed, name))
                ensembles.insert(j, Ensemble((function,), self._data.X.new_zeros(1), -1 - j))
        if not self._covariates.columns:
            return ensembles
        return [average_ensemble(ensemble, self._covariates) for ensemble in ensembles]

    @cached_property
    def action_predictor(self) -> Predictor:
        """The posterior of the actions: aggregated over the contexts, at the target fidelity."""
        if not self._settings.context_columns:
            return self
        contexts = self._data.contexts
        ensembles: list[Ensemble] = []
        for j, ensemble in enumerate(self.ensembles):
            if self._settings.context_aggregation == "mean":
                ensembles.append(average_ensemble(ensemble, contexts.combine(self._covariates)))
                continue
            interval = self._data.preferred_intervals[j]
            if math.isfinite(sum(interval)):  # Otherwise only its direction matters.
                interval = self.warp_interval(j, interval)
            ensembles.append(take_worst_case(ensemble, contexts, self._covariates, interval))
        warpings = dict(zip(self.columns, self.warpings, strict=True))
        return Predictor(warpings, ensembles, self._outcome_constraints)

    @cached_property
    def feasibility_model(self) -> FeasibilityModel | None:
        """The probability that a run succeeds, or None if no run has failed."""
        return fit_feasibility_model(self._data)

    @cached_property
    def model(self) -> BMAModel:
        """The BoTorch model of each column's smooth function plus design-specific deviation."""
        outcome_models = list(self._outcome_models.values())
        if self._is_default:
            return build_default_model(outcome_models)
        return extend_to_outliers(self._inlier_model, outcome_models)

    @cached_property
    def _inlier_model(self) -> BMAModel:
        return fit_inlier_model(
            self._outcome_models, self._data.input_transform, self._knowledge, self._settings
        )

    def sample_paths(
        self, column: Hashable, anchor_X: Tensor, num_paths: int, seed: int
    ) -> Callable[[Tensor], np.ndarray]:
        """Sample functions from the posterior of one column, under the covariates of a future run.

        Args:
            column: One of `columns`.
            anchor_X: `k x d` model inputs, between which the functions are interpolated.
            num_paths: The number `S` of functions.
            seed: Fixes the samples.

        Returns:
            A map from `n x d` model inputs to the `S x n` function values in raw units.
        """
        j = self.columns.index(column)
        paths = self.ensembles[j].pointwise.sample_interpolated_paths(anchor_X, num_paths, seed)
        return lambda X: self.warpings[j].back(paths(X)).numpy()

    # Outliers

    def list_suspect_rows(self) -> list[int]:
        """List the positions of the rows with a result that may be a typo, in table order."""
        models = self._outcome_models.values()
        return sorted({row for model in models for row in model.suspect_rows.tolist()})

    def list_suspect_results(self) -> list[SuspectResult]:
        """List the results that may be typos, by column and then by row."""
        suspects = []
        for name, model in self._outcome_models.items():
            if not model.is_suspect.any():
                continue
            expected = model.compute_expected_values()
            measurements = model.measurements
            order = measurements.row_indices.argsort()
            suspects += [
                SuspectResult(
                    name,
                    int(measurements.row_indices[i]),
                    float(measurements.y[i]),
                    float(expected[i]),
                    bool(model.is_unconfirmed[i]),
                )
                for i in order[model.is_suspect[order]]
            ]
        return suspects

    @property
    def unconfirmed_rows(self) -> dict[Hashable, np.ndarray]:
        """By column, the positions of the outliers that no replicate has confirmed or refuted."""
        models = self._outcome_models
        return {name: model.unconfirmed_rows.numpy() for name, model in models.items()}

    @property
    def contradicted_rows(self) -> dict[Hashable, np.ndarray]:
        """By column, the positions of the results that their replicates contradict."""
        models = self._outcome_models
        return {name: model.contradicted_rows.numpy() for name, model in models.items()}

    # Diagnostics

    @property
    def weights(self) -> pd.DataFrame:
        """By column, the weight of each recipe or, by default, of each kind of effect."""
        if self._is_default:
            fractions = [model.variance_fractions for model in self._outcome_models.values()]
            values = torch.stack(fractions, -1).numpy()
            return pd.DataFrame(values, list(EFFECT_KINDS), list(self._outcome_models))
        weights = torch.atleast_2d(self._inlier_model.weights).T.numpy()
        by_member = pd.DataFrame(weights, self._inlier_model.recipes, list(self._outcome_models))
        return by_member.groupby(level=0, sort=False).sum()

    @property
    def coefficients(self) -> pd.DataFrame:
        """The posterior summary of each formula coefficient, in raw units."""
        records = coefficient_posterior(self._inlier_model) if self._knowledge else []
        rows = [
            record | {"target": self._data.measured_columns[record["output"]]} for record in records
        ]
        return pd.DataFrame(
            rows, columns=["target", "law", "coefficient", "mean", "sd", "2.5%", "97.5%"]
        )

    def _predict_inliers_loo(self, j: int) -> tuple[Tensor, ...]:
        """Return column `j`'s warped inliers, and their leave-one-out means and sds, each `n`."""
        is_inlier = self._outcome_models[self.columns[j]].is_inlier
        return tuple(values[is_inlier] for values in self.ensembles[j].predict_loo())

    @cached_property
    def residual_sds(self) -> Tensor:
        """The `m` root mean squares of the inliers' leave-one-out errors, in warped units."""
        sds = self._data.X.new_zeros(len(self.columns))
        for j in map(self.columns.index, self._outcome_models):
            y, mean, _ = self._predict_inliers_loo(j)
            sds[j] = (y - mean).square().mean().sqrt()
        return sds

    def compute_shift_evidence(self, column: Hashable, row_groups: np.ndarray) -> float:
        """Compute the log Bayes factor of a categorical covariate, given each row's group index."""
        model = self._outcome_models[column]
        groups = torch.tensor(row_groups)[model.measurements.row_indices]
        features = self._data.input_transform.get_feature_spec(column)
        return compute_group_log_bayes_factor(model, groups, features, self._settings.replicate)

    def cross_validate(self) -> dict[Hashable, CrossValidation]:
        """Predict each inlier from the other results. Outliers are unpredictable, so left out."""
        validations = {}
        for name in self._outcome_models:
            j = self.columns.index(name)
            y, mean, sd = self._predict_inliers_loo(j)
            validations[name] = CrossValidation(
                self.warpings[j].back(y).numpy(),
                *self.unwarp_moments(j, mean, sd),
                is_covered=((y - mean).abs() <= Z_90 * sd).numpy(),
            )
        return validations

    @torch.no_grad()
    def compute_task_correlations(self) -> list[float]:
        """For each source model, compute the expected correlation of its task with the truth."""
        allowed_designs = torch.from_numpy(np.flatnonzero(self._data.is_allowed))
        X = self._data.X[allowed_designs[:: 1 + len(allowed_designs) // CORRELATION_SAMPLE_SIZE]]
        correlations = []
        for input_index, source_model in self._data.input_transform.source_models.items():
            ensemble = self.ensembles[self.columns.index(source_model.target)]
            (mean,), (sd,) = ensemble.compute_mean_and_sd(ensemble.predict_members(X))
            covariance = torch.stack([mean, X[:, input_index]]).cov(correction=0)
            target_variance = covariance[0, 0] + sd.square().mean()
            # Source results are standardized, so their variance is 1 however flat the prediction.
            source_variance = covariance[1, 1].clamp_min(1)
            correlation = covariance[0, 1] / (target_variance * source_variance).sqrt()
            correlations.append(float(correlation))
        return correlations
