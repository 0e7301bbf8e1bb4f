"""Averaging of replicates, which keeps the GP small when a table has many."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.models.gp.noise import compute_typical_noise
from botorch_mocu.models.sampled.deviation import compute_design_keys
from botorch_mocu.models.sampled.observations import Measurements, Observations
from botorch_mocu.models.sampled.warping import OutcomeWarping

MAX_UNAVERAGED_ROWS = 300  # Up to here the cubic cost is small.
MIN_ROWS_PER_DESIGN = 1.2  # With fewer replicates, averaging saves little.
TYPICAL_QUANTILE = 0.95  # Of the residuals within designs; robust to a few typos.
MAX_RESIDUAL_RATIO = 5.0  # About ten sds. A row beyond it stays separate, for the outlier test.
MIN_RELATIVE_VARIANCE = 1e-12  # Keeps precisions finite when replicates agree exactly.
MIN_OUTCOME_VARIANCE = 1e-280  # Does the same when all outcomes are equal.


class Aggregation(NamedTuple):
    """`m` observations that summarize `n` measurements.

    Attributes:
        data: The observations, with each censoring limit as the outcome.
        indices: The index of the observation of each of the `n` measurements.
        censoring: 1 or -1 where one of the `m` is a lower or an upper limit, and otherwise 0.
    """

    data: Observations
    indices: Tensor
    censoring: Tensor

    def average_by_observation(self, values: Tensor) -> Tensor:
        """Average `n` values of the measurements within each of the `m` observations."""
        return _sum_by_group(values, self.indices) / self.indices.bincount()


def _sum_by_group(values: Tensor, group_indices: Tensor) -> Tensor:
    """Sum `n` values within each of the `m` groups that `n` indices assign them to."""
    return values.new_zeros(int(group_indices.max()) + 1).index_add_(0, group_indices, values)


def aggregate_replicates(
    measurements: Measurements, warping: OutcomeWarping, is_separate: Tensor
) -> Aggregation:
    """Warp measurements and, if there are many, average their replicates.

    The pooled variance of the replicates is then the noise. Equal censoring limits on one design
    become one limit.

    Args:
        measurements: The `n` measurements.
        warping: The warping of the outcomes.
        is_separate: The `n` mask of the measurements that must not be averaged with others.
    """
    y = warping(measurements.y)
    has_inferred_noise = measurements.sd.isnan()
    warped_sd = measurements.sd * warping.compute_derivative(measurements.y)
    train_Yvar = warped_sd.square().nan_to_num()
    rows = torch.arange(len(y), device=y.device)
    _, design_indices, replicate_counts = measurements.design_indices.unique_consecutive(
        return_inverse=True, return_counts=True
    )
    if len(y) <= max(MAX_UNAVERAGED_ROWS, MIN_ROWS_PER_DESIGN * len(replicate_counts)):
        data = Observations(measurements.X, y, train_Yvar, has_inferred_noise)
        return Aggregation(data, rows, measurements.censoring)

    is_censored = measurements.censoring != 0
    is_extreme = _find_extreme_replicates(y, design_indices, replicate_counts)
    is_separate = is_separate | (is_extreme & ~is_censored)
    keys = [design_indices, rows.where(is_separate, -1), measurements.censoring, y * is_censored]
    if measurements.input_roles.covariate_count:  # Only rows with equal ones are averaged.
        keys.append(compute_design_keys(measurements.X))
    group_indices = torch.stack(keys, -1).unique(dim=0, return_inverse=True)[1]
    group_sizes = group_indices.bincount()
    representative_rows = torch.zeros_like(group_sizes).scatter_(0, group_indices, rows)
    censoring = measurements.censoring[representative_rows]

    min_noise = MIN_RELATIVE_VARIANCE * y[~is_separate].var().clamp_min(MIN_OUTCOME_VARIANCE)
    residuals = y - (_sum_by_group(y, group_indices) / group_sizes)[group_indices]
    degrees_of_freedom = (group_sizes - 1)[censoring == 0].sum().clamp_min(1)
    pooled_variance = (residuals.square().sum() / degrees_of_freedom).maximum(min_noise)
    precisions = 1 / train_Yvar.where(~has_inferred_noise, pooled_variance).maximum(min_noise)
    noise = 1 / _sum_by_group(precisions, group_indices)
    means = _sum_by_group(y * precisions, group_indices) * noise
    # If k readings all pass a limit, so does their extreme: Blom's expected order statistic.
    noise = noise.where(censoring == 0, noise * group_sizes)
    expected_maxima = torch.special.ndtri((group_sizes - 0.375) / (group_sizes + 0.25))
    means = means + censoring * noise.sqrt() * expected_maxima
    if has_inferred_noise.any():
        new_noise = pooled_variance
    else:
        new_noise = compute_typical_noise(train_Yvar).maximum(min_noise)
    data = Observations(
        X=measurements.X[representative_rows],
        y=means,
        train_Yvar=noise,
        has_inferred_noise=torch.zeros_like(noise, dtype=torch.bool),
        new_noise=new_noise,
    )
    return Aggregation(data, group_indices, censoring)


def _find_extreme_replicates(y: Tensor, design_indices: Tensor, replicate_counts: Tensor) -> Tensor:
    """Find the measurements that are far from the median of their design.

    Args:
        y: The `n` outcomes, sorted by design and then by value.
        design_indices: The `n` consecutive indices of their designs.
        replicate_counts: The number of measurements of each design.

    Returns:
        The `n` mask.
    """
    starts = replicate_counts.cumsum(0) - replicate_counts
    medians = (y[starts + (replicate_counts - 1) // 2] + y[starts + replicate_counts // 2]) / 2
    residuals = (y - medians[design_indices]).abs()
    typical_residual = residuals[replicate_counts[design_indices] > 1].quantile(TYPICAL_QUANTILE)
    return residuals > MAX_RESIDUAL_RATIO * typical_residual
