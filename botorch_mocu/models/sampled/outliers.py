r"""The heavy tails of the design-specific deviation and of the noise.

Each is a scale mixture: with probability `OUTLIER_RATE` a design, or one of its replicates, has an
extra variance of any size. Forward selection finds the most probable set of such variances, as in
relevance pursuit (Ament et al., NeurIPS 2024), so each member remains a GP.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.models.sampled.gps import TEMPERING_EXPONENT, SampledGPs
from botorch_mocu.models.sampled.observations import Measurements, OutlierVariances
from botorch_mocu.models.sampled.replicates import Aggregation
from botorch_mocu.models.sampled.warping import OutcomeWarping

OUTLIER_RATE = 0.01  # With the tempered evidence, an outlier among 30 is about six sds away.
MAX_OUTLIER_FRACTION = 0.1  # Anything more common is a pattern, which `f` must explain.
MIN_OBSERVATION_COUNT = 8  # Fewer do not determine the variance of the residuals.
MAX_PATH_LENGTH = 64  # Each step costs one pass over the Cholesky factors.
MIN_STEP_SCORE = 2.5  # In sds. Equal outliers mask each other down to 1 / sqrt(their fraction).
AGREEMENT_RATIO = 2.0  # Replicates agree on a deviation if their residuals are within this factor.
GENERALIZATION_PROBABILITY = 0.1  # That a favorable deviation also holds next to its design.
MIN_RELATIVE_PRECISION = 1e-9  # Below it, the selected groups span a group up to rounding error.
MIN_RELATIVE_RESIDUAL = 1e-12  # A smaller fraction of the sum of squares is rounding error.
MIN_ABSOLUTE_RESIDUAL = 1e-300  # Avoids 0 / 0 when the prior mean fits exactly.


class OutlierState(NamedTuple):
    """The classification of each of `n` measurements.

    Attributes:
        is_deviating: Whether it shows a large deviation of its design.
        is_contradicted: Whether its replicates show it to be mostly noise.
        expected: For either kind, the raw value that the other designs predict.
    """

    is_deviating: Tensor
    is_contradicted: Tensor
    expected: Tensor

    @classmethod
    def create_empty(cls, y: Tensor) -> OutlierState:
        """Create the state in which all the `n` measurements `y` are inliers."""
        is_outlier = torch.zeros_like(y, dtype=torch.bool)
        return cls(is_outlier, is_outlier, y)

    @property
    def is_outlier(self) -> Tensor:
        """The `n` mask of the outliers of either kind."""
        return self.is_deviating | self.is_contradicted

    def compute_log_prior(self, measurements: Measurements) -> float:
        """Compute the log prior odds of this state against that without outliers."""
        design_count = len(measurements.design_indices[self.is_deviating].unique())
        return (design_count + int(self.is_contradicted.sum())) * math.log(OUTLIER_RATE)

    def find_unconfirmed(self, measurements: Measurements) -> Tensor:
        """Return the `n` mask of the deviations that only one measurement shows."""
        counts = measurements.design_indices.bincount(self.is_deviating.double())
        return self.is_deviating & (counts[measurements.design_indices] == 1)

    def compute_variances(
        self,
        measurements: Measurements,
        warping: OutcomeWarping,
        aggregation: Aggregation,
        sign: int,
    ) -> OutlierVariances:
        """Compute the maximum likelihood variances in warped units: the squared residuals.

        Args:
            measurements: The measurements.
            warping: The warping of the outcomes.
            aggregation: The observations that summarize them.
            sign: 1 if the outcome is maximized, -1 if it is minimized, and otherwise 0.
        """
        design_indices = measurements.design_indices
        inliers = measurements.y[~self.is_outlier]
        expected = self.expected.clamp(inliers.min(), inliers.max())
        residuals = warping(measurements.y) - warping(expected)
        weights = self.is_deviating.double()
        counts = design_indices.bincount(weights).clamp_min(1)

        def average_by_design(values: Tensor) -> Tensor:
            return (design_indices.bincount(weights * values) / counts)[design_indices]

        deviations = average_by_design(residuals)
        squared_errors = (residuals - deviations).square()
        # Replicates of a deviating design may vary more than others, unless their sd is declared.
        replicate_variances = average_by_design(squared_errors) * weights * measurements.sd.isnan()
        row_variances = squared_errors.where(self.is_contradicted, replicate_variances)
        neighbor_variances = GENERALIZATION_PROBABILITY * (sign * deviations).relu().square()
        return OutlierVariances(
            design=aggregation.average_by_observation(deviations.square()),
            row=aggregation.average_by_observation(row_variances) / aggregation.indices.bincount(),
            neighbor=aggregation.average_by_observation(neighbor_variances),
        )


def propose_outliers(
    outliers: OutlierState,
    measurements: Measurements,
    warping: OutcomeWarping,
    aggregation: Aggregation,
    gps: SampledGPs,
    log_prior_odds: float,
) -> OutlierState | None:
    """Add the outliers that GPs conditioned on the current ones leave unexplained.

    Args:
        outliers: The current state of the `measurements`.
        measurements: The measurements.
        warping: The warping of the outcomes.
        aggregation: The observations that summarize them.
        gps: The GPs that test the observations.
        log_prior_odds: The log prior odds of each outlier.

    Returns:
        The new state, or None if there are no further outliers.
    """
    if len(gps.data.y) < MIN_OBSERVATION_COUNT:
        return None
    design_indices = gps.data.design_keys.unique(return_inverse=True)[1]
    is_design_selected, is_row_selected = _select_outliers(gps, design_indices, log_prior_odds)
    is_affected = torch.isin(design_indices, design_indices[is_design_selected | is_row_selected])
    if not is_affected.any():
        return None

    observation_indices = aggregation.indices
    means = _predict_held_out(gps, is_affected)[observation_indices]
    residuals = warping(measurements.y) - means
    is_deviating = outliers.is_deviating.clone()
    is_contradicted = outliers.is_contradicted.clone()
    for design_index in design_indices[is_affected].unique():
        (rows,) = (design_indices[observation_indices] == design_index).nonzero(as_tuple=True)
        observations = observation_indices[rows]
        is_noise = is_row_selected[observations] | is_contradicted[rows]
        has_deviation = is_design_selected[observations].any() or is_deviating[rows].any()
        if has_deviation or 2 * is_noise.sum() > len(rows):
            median = residuals[rows][residuals[rows].abs().median(0).indices]
            ratios = residuals[rows] / median
            is_noise = (ratios < 1 / AGREEMENT_RATIO) | (ratios > AGREEMENT_RATIO)
            is_deviating[rows] = ~is_noise
        is_contradicted[rows] = is_noise
    expected = warping.back(means).where(is_affected[observation_indices], outliers.expected)
    return OutlierState(is_deviating, is_contradicted, expected)


def _predict_held_out(gps: SampledGPs, is_held_out: Tensor) -> Tensor:
    """Return the `n` outcomes, with those in the `n` mask replaced by their mean given the rest."""
    columns = gps.posteriors.inverse_cholesky[..., is_held_out]
    coefficients = gps.posteriors.coefficients[:, 0, is_held_out]
    residuals = torch.linalg.solve(columns.mT @ columns, coefficients)
    means = gps.data.y.clone()
    means[is_held_out] -= gps.ensemble.average_members(residuals)
    return means


def _select_outliers(
    gps: SampledGPs, design_indices: Tensor, log_prior_odds: float
) -> tuple[Tensor, Tensor]:
    r"""Find the most probable further variances along a greedy path.

    A group of observations, whose studentized leave-out residual is `t` on `v` degrees of freedom,
    raises the log evidence by `(v + 1) / 2 log(1 + t^2 / v) - log|t| - 1 / 2` if it gets a separate
    variance. Outliers mask each other, so the path continues past steps that lower the posterior.

    Args:
        gps: `M` GPs, conditioned on `n` observations.
        design_indices: The `n` indices of the observations' designs.
        log_prior_odds: The log prior odds of each variance.

    Returns:
        Two `n` masks: of the observations whose design is selected, and of those that are selected
        individually.
    """
    data = gps.data
    posteriors = gps.posteriors
    weights = gps.log_weights.exp()
    replicate_counts = design_indices.bincount()
    design_count = len(replicate_counts)
    (replicate_indices,) = (replicate_counts[design_indices] > 1).nonzero(as_tuple=True)

    def sum_by_group(values: Tensor) -> Tensor:
        """Map `... x n` values to `... x G` sums: the designs, and then each replicate alone."""
        totals = values.new_zeros(*values.shape[:-1], design_count)
        totals.index_add_(-1, design_indices, values)
        return torch.cat([totals, values[..., replicate_indices]], -1)

    columns = sum_by_group(posteriors.inverse_cholesky)  # M x n x G
    precisions = torch.linalg.vector_norm(columns, dim=1).square()
    min_precisions = MIN_RELATIVE_PRECISION * precisions
    projections = sum_by_group(posteriors.coefficients[:, 0])
    fixed_noise = sum_by_group(data.train_Yvar) / sum_by_group(torch.ones_like(data.y)).square()
    sum_of_squares = posteriors.squared_mahalanobis.unsqueeze(-1)
    min_sum_of_squares = MIN_RELATIVE_RESIDUAL * sum_of_squares + MIN_ABSOLUTE_RESIDUAL
    max_count = math.ceil(MAX_OUTLIER_FRACTION * design_count)
    max_count -= len(design_indices[~data.is_inlier].unique())

    path: list[int] = []
    directions: list[Tensor] = []
    log_odds = [0.0]
    for step in range(min(max_count, MAX_PATH_LENGTH)):
        dof = len(design_indices) - step - 1
        residuals = (projections / precisions).where(precisions > min_precisions, 0)
        reductions = residuals * projections
        t_squared = dof * reductions / (sum_of_squares - reductions).maximum(min_sum_of_squares)
        # A residual within a declared error bar is not an outlier.
        t_squared = t_squared.fmin(residuals.square() / fixed_noise).clamp_min(1)
        gains = weights @ ((dof + 1) * (t_squared / dof).log1p() - t_squared.log() - 1) / 2
        best = int(gains.argmax())
        if weights @ t_squared[:, best] < MIN_STEP_SCORE**2:
            break
        path.append(best)
        log_odds.append(log_odds[-1] + TEMPERING_EXPONENT * float(gains[best]) + log_prior_odds)
        # One step of a pivoted Cholesky factorization removes the group from the others' tests.
        direction = (columns[..., best].unsqueeze(1) @ columns)[:, 0]
        for previous in directions:
            direction = direction - previous * previous[:, best, None]
        norm = precisions[:, best, None].maximum(min_precisions[:, best, None]).sqrt()
        directions.append(direction / norm)
        sum_of_squares = sum_of_squares - reductions[:, best, None]
        projections = projections - direction * residuals[:, best, None]
        precisions = precisions - directions[-1].square()

    is_selected = torch.zeros_like(fixed_noise, dtype=torch.bool)
    is_selected[path[: log_odds.index(max(log_odds))]] = True
    is_row_selected = torch.zeros_like(data.has_inferred_noise)
    is_row_selected[replicate_indices] = is_selected[design_count:]
    return is_selected[design_indices], is_row_selected
