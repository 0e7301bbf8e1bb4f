"""The fitted model of one measured output: sampled GPs, their warping, and the outliers."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.sampled.gps import TEMPERING_EXPONENT, SampledGPs
from botorch_mocu.models.sampled.observations import Measurements, Observations, OutlierVariances
from botorch_mocu.models.sampled.outliers import OutlierState
from botorch_mocu.models.sampled.replicates import Aggregation
from botorch_mocu.models.sampled.warping import OutcomeWarping

TYPO_PROBABILITY = 0.1  # That an outlier without a replicate is noise. Measurements rarely are.


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """The model of `n` measurements of one output, summarized as `m` warped observations.

    Attributes:
        gps: The GPs, in which each unconfirmed outlier is a deviation of its design.
        warping: The warping of the outcomes.
        measurements: The measurements.
        outliers: Their classification.
        aggregation: The map from the measurements to the observations of `gps`.
    """

    gps: SampledGPs
    warping: OutcomeWarping
    measurements: Measurements
    outliers: OutlierState
    aggregation: Aggregation

    @cached_property
    def ensemble(self) -> Ensemble:
        """The GPs, and then any `typo_member`. A replicate shifts the weight to or from it."""
        ensemble = self.base_ensemble
        if self.typo_member is None:
            return ensemble
        log_weights = append_typo_weight(ensemble.log_weights)
        return ensemble.append_members(self.typo_member.posteriors, log_weights)

    @property
    def base_ensemble(self) -> Ensemble:
        """The ensemble without the `typo_member`."""
        return self.gps.ensemble

    @property
    def prior_mean(self) -> Tensor:
        """The intercept of the prior mean, which all GPs share if there is no source task."""
        return self.gps.mean_constants[0]

    @property
    def variance_fractions(self) -> Tensor:
        """The 3 expected fractions of the signal variance that belong to the `EFFECT_KINDS`."""
        return self.base_ensemble.average_members(self.gps.variance_fractions)

    @property
    def is_inlier(self) -> Tensor:
        """The `m` mask of the observations that are inliers."""
        return self.gps.data.is_inlier

    @property
    def inlier_sd(self) -> Tensor:
        """The standard deviation of the inliers, in warped units."""
        return self.gps.data.inlier_sd

    @property
    def inlier_data(self) -> Observations:
        """The observations that are inliers."""
        return self.gps.data.select(self.is_inlier)

    @cached_property
    def is_unconfirmed(self) -> Tensor:
        """The `n` mask of the outliers that no replicate has confirmed or contradicted."""
        return self.outliers.find_unconfirmed(self.measurements)

    @property
    def is_contradicted(self) -> Tensor:
        """The `n` mask of the measurements that their replicates contradict."""
        return self.outliers.is_contradicted

    @cached_property
    def is_suspect(self) -> Tensor:
        """The `n` mask of the measurements that are unconfirmed or contradicted."""
        return self.is_unconfirmed | self.is_contradicted

    @property
    def unconfirmed_rows(self) -> Tensor:
        """The table positions of the measurements in `is_unconfirmed`."""
        return self.measurements.row_indices[self.is_unconfirmed]

    @property
    def contradicted_rows(self) -> Tensor:
        """The table positions of the measurements in `is_contradicted`."""
        return self.measurements.row_indices[self.is_contradicted]

    @property
    def suspect_rows(self) -> Tensor:
        """The table positions of the measurements in `is_suspect`."""
        return self.measurements.row_indices[self.is_suspect]

    @cached_property
    def typo_data(self) -> Observations | None:
        """The observations if the unconfirmed outliers are noise. A declared sd rules that out."""
        data = self.gps.data
        design_indices = self.measurements.design_indices
        typo_designs = design_indices[self.is_unconfirmed & self.measurements.sd.isnan()]
        if data.outlier_variances is None or not len(typo_designs):
            return None
        indices = self.aggregation.indices[torch.isin(design_indices, typo_designs)]
        variances = OutlierVariances(*(field.clone() for field in data.outlier_variances))
        variances.row[indices] += variances.design[indices]
        variances.design[indices] = 0
        variances.neighbor[indices] = 0
        return data._replace(outlier_variances=variances)

    @cached_property
    def typo_member(self) -> SampledGPs | None:
        """The most probable GP, conditioned on `typo_data`."""
        if self.typo_data is None:
            return None
        return replace(self.gps.select_best(), data=self.typo_data)

    def compute_log_posterior(self) -> float:
        """Compute the tempered log evidence in raw units, plus the log prior of the outliers."""
        raw_y = self.warping.back(self.gps.data.y)
        log_jacobian = float(self.warping.compute_derivative(raw_y).log().sum())
        log_prior = self.outliers.compute_log_prior(self.measurements)
        return self.gps.log_evidence + TEMPERING_EXPONENT * log_jacobian + log_prior

    def compute_expected_values(self) -> Tensor:
        """Compute the `n` leave-one-out predictions of the measurements, in raw units."""
        _, loo_means, _ = self.base_ensemble.predict_loo()
        return self.warping.back(loo_means[self.aggregation.indices])

    def compute_inlier_noise(self, include_nugget: bool) -> Tensor:
        """Compute the expected noise variance of each observation in `inlier_data`.

        Args:
            include_nugget: Whether to count the design-specific deviation as noise.
        """
        noise = self.gps.inlier_noise
        if include_nugget:
            noise = noise + self.gps.nugget[:, None]
        return self.base_ensemble.average_members(noise)[self.is_inlier]


def append_typo_weight(log_weights: Tensor) -> Tensor:
    """Extend `M` normalized log weights by that of the member for which outliers are typos."""
    typo_weight = log_weights.new_tensor([math.log(TYPO_PROBABILITY)])
    return torch.cat([log_weights + math.log1p(-TYPO_PROBABILITY), typo_weight])
