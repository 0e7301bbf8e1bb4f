"""Detection of target leakage: columns whose values exist only after an experiment."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from botorch_mocu.tables.exclusions import Confidence, Exclusion, ExclusionReason, create_exclusion
from botorch_mocu.tables.names import has_all_words
from botorch_mocu.tables.numbers import compute_resolution

# Significance levels for "filled independently of the target". Each column is a separate test.
_STRICT_P_VALUE = 0.01  # Low, since it can exclude a column without asking.
_WEAK_P_VALUE = 0.05  # Higher, since it gives only a likely exclusion.
_MIN_PLACEHOLDER_COUNT = 3  # Fewer candidates may have one setting by chance.
_MIN_SEPARATED_COUNT = 5  # The range of fewer values does not show a gap to zero.
_MIN_READING_RATIO = 4  # Readings per zero in the measured rows. An additive is more often absent.
_MIN_COPY_VALUES = 5  # Fewer distinct values may be collinear with a target by chance.
_MIN_NAMED_COPY_VALUES = 3  # A header that contains the target's name is additional evidence.
_MIN_ROUNDED_COPY_VALUES = 8  # An approximate fit needs more distinct values than an exact one.
_MIN_MONOTONIC_COPY_VALUES = 15  # A merely monotonic relation needs more again.
_MIN_DISTINCT_RATIO = 0.7  # A copy has about as many distinct values as its target.
_EXACT_COPY_RTOL = 1e-6  # Allows for floating-point error, relative to the range.
_ROUNDED_COPY_RTOL = 0.05  # Larger residuals are not attributed to rounding, however coarse.
_ROUNDING_FACTOR = 0.7  # Rounding gives half of the resolution; the fitted line adds some more.
_MIN_ORDERING_COUNT = 100  # With more possible orderings, a monotonic one is not a coincidence.


class Measurements(NamedTuple):
    """The results so far.

    Attributes:
        results: The values of the measured columns, `n x m`, with NaN where there is none.
        has_status: Which rows are pending or failed, of shape `(n,)`.
    """

    results: pd.DataFrame
    has_status: np.ndarray

    @property
    def is_measured(self) -> np.ndarray:
        """Which rows have any result, of shape `(n,)`."""
        return ~np.isnan(self.results.to_numpy()).all(1)


def classify_by_missingness(is_empty: np.ndarray, measurements: Measurements) -> Exclusion | None:
    """Classify a column as an outcome if its cells are filled where the targets' are.

    Args:
        is_empty: Which of its cells are empty, of shape `(n,)`.
        measurements: The results so far.
    """
    is_measured = measurements.is_measured
    # A pending or failed row may have some outcomes, so its filled cells are not evidence.
    is_candidate = ~is_measured & (is_empty | ~measurements.has_status)
    if not is_empty[is_candidate].any():
        return None
    measured_count = is_measured.sum()
    candidate_count = is_candidate.sum()
    filled_measured_count = (is_measured & ~is_empty).sum()
    filled_candidate_count = (is_candidate & ~is_empty).sum()
    p_value = _compute_fisher_p_value(
        filled_measured_count, filled_candidate_count, measured_count, candidate_count
    )
    if filled_candidate_count:
        is_likely = p_value < _STRICT_P_VALUE and 2 * filled_candidate_count < candidate_count
    elif p_value < _STRICT_P_VALUE or 2 * filled_measured_count > measured_count:
        return Exclusion(ExclusionReason.OUTCOME)
    else:
        empty_measured_count = measured_count - filled_measured_count
        is_likely = p_value < _WEAK_P_VALUE or candidate_count >= empty_measured_count
    return Exclusion(ExclusionReason.OUTCOME, Confidence.LIKELY) if is_likely else None


def _compute_fisher_p_value(
    filled_measured_count: int,
    filled_candidate_count: int,
    measured_count: int,
    candidate_count: int,
) -> float:
    """Compute Fisher's exact P(k <= `filled_candidate_count`) for cells filled at random."""
    filled_count = filled_measured_count + filled_candidate_count
    log_probabilities = [
        _compute_log_binomial(candidate_count, k)
        + _compute_log_binomial(measured_count, filled_count - k)
        - _compute_log_binomial(measured_count + candidate_count, filled_count)
        for k in range(max(0, filled_count - measured_count), filled_candidate_count + 1)
    ]
    return sum(map(math.exp, log_probabilities))


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def classify_by_values(
    name: Hashable, values: np.ndarray, measurements: Measurements
) -> Exclusion | None:
    """Classify a numeric column as a copy of a target, or as an outcome with a placeholder.

    A column that varies among the unmeasured rows is neither: its values precede the experiment.

    Args:
        name: The column's header.
        values: Its numbers, of shape `(n,)`.
        measurements: The results so far.
    """
    is_measured = measurements.is_measured
    candidate_values = values[~is_measured & ~np.isnan(values)]
    candidate_count = len(candidate_values)
    if candidate_count and candidate_values.min() < candidate_values.max():
        return None
    if candidate_count == 1 and candidate_values[0] != 0:
        return None
    is_observed = is_measured & ~np.isnan(values)
    if candidate_count:
        is_observed &= values != candidate_values[0]
    for target, results in measurements.results.items():
        is_paired = is_observed & results.notna().to_numpy()
        exclusion = _classify_target_copy(
            values[is_paired], results.to_numpy()[is_paired], has_all_words(name, target)
        )
        if exclusion and (exclusion.confidence is not Confidence.AMBIGUOUS or not candidate_count):
            return exclusion

    observed = values[is_observed]
    # The measured rows that are empty or have the candidates' value.
    unobserved_count = is_measured.sum() - len(observed)
    if candidate_count < _MIN_PLACEHOLDER_COUNT or candidate_count <= unobserved_count:
        return None
    if not len(observed):
        return None
    # Settings repeat, and readings do not.
    are_readings = len(observed) > 2 and len(np.unique(observed)) > len(observed) / 2
    is_placeholder_zero = candidate_values[0] == 0
    if is_placeholder_zero and are_readings:
        # An additive's amounts extend down to zero, and many measured rows omit it.
        is_far_from_zero = len(observed) >= _MIN_SEPARATED_COUNT and (
            np.abs(observed).min() > np.ptp(observed)
        )
        is_likely = is_far_from_zero or len(observed) > _MIN_READING_RATIO * unobserved_count
        confidence = Confidence.LIKELY if is_likely else Confidence.AMBIGUOUS
        return Exclusion(ExclusionReason.PLACEHOLDER, confidence)
    is_threshold_flag = any(
        _is_monotonic(values, results.to_numpy()) for _, results in measurements.results.items()
    )
    if are_readings or (is_placeholder_zero and (is_threshold_flag or not unobserved_count)):
        return Exclusion(ExclusionReason.PLACEHOLDER, Confidence.AMBIGUOUS)
    return None


def _classify_target_copy(
    values: np.ndarray, results: np.ndarray, has_target_name: bool
) -> Exclusion | None:
    """Classify `n` `values` as a copy if they are an affine or monotonic map of `n` `results`."""
    distinct_count = len(np.unique(values))
    min_count = _MIN_NAMED_COPY_VALUES if has_target_name else _MIN_COPY_VALUES
    if distinct_count < min_count or results.min() == results.max():
        return None
    x = values / np.ptp(values)
    x = x - x.mean()
    y = results / np.ptp(results)
    y = y - y.mean()
    max_residual = np.abs(x - y * (x @ y) / (y @ y)).max()
    is_one_to_one = distinct_count > _MIN_DISTINCT_RATIO * len(np.unique(results))
    if max_residual < _EXACT_COPY_RTOL and is_one_to_one:
        is_certain = distinct_count > len(values) / 2 or has_target_name
        return create_exclusion(ExclusionReason.TARGET_COPY, is_certain=is_certain)
    if max_residual < _ROUNDED_COPY_RTOL and (
        distinct_count >= _MIN_ROUNDED_COPY_VALUES or has_target_name
    ):
        resolution = sum(
            compute_resolution(array).min() / np.ptp(array) for array in (values, results)
        )
        if max_residual <= _ROUNDING_FACTOR * resolution:
            return create_exclusion(ExclusionReason.TARGET_COPY, is_certain=has_target_name)
    # The target's logarithm or rank, or else a setting that alone determines a noiseless result.
    has_enough_values = (is_one_to_one and distinct_count >= _MIN_MONOTONIC_COPY_VALUES) or (
        has_target_name and distinct_count >= _MIN_COPY_VALUES
    )
    if has_enough_values and _is_monotonic(values, results):
        confidence = Confidence.LIKELY if has_target_name else Confidence.AMBIGUOUS
        return Exclusion(ExclusionReason.TARGET_COPY, confidence)
    return None


def _is_monotonic(values: np.ndarray, results: np.ndarray) -> bool:
    """Test whether `n` `values` are monotonic in `n` `results`, beyond coincidence."""
    is_paired = ~np.isnan(values) & ~np.isnan(results)
    x = values[is_paired]
    y = results[is_paired]
    counts = np.unique(x, return_counts=True)[1]
    log_tie_count = sum(math.lgamma(count + 1) for count in counts[counts > 1])
    log_ordering_count = math.lgamma(len(x) + 1) - log_tie_count
    return log_ordering_count > math.log(_MIN_ORDERING_COUNT) and any(
        (np.diff((sign * x)[np.lexsort((sign * x, y))]) >= 0).all() for sign in (1, -1)
    )
