"""Fitting sampled GPs to measurements: selection of the warping and the outliers, and censoring."""

import math
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from botorch_mocu.models.sampled.censoring import update_censored
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.models.sampled.gps import SampledGPs
from botorch_mocu.models.sampled.observations import Measurements, OutlierVariances
from botorch_mocu.models.sampled.outcome_model import OutcomeModel
from botorch_mocu.models.sampled.outliers import OUTLIER_RATE, OutlierState, propose_outliers
from botorch_mocu.models.sampled.replicates import aggregate_replicates
from botorch_mocu.models.sampled.sampling import BLOCK_SIZE, sample_gps
from botorch_mocu.models.sampled.warping import OutcomeWarping, list_candidate_warpings
from botorch_mocu.numerics.sampling import shuffle_rows

MAX_OUTLIER_ROUNDS = 3  # A huge outlier can mask a smaller one until the GPs are sampled again.
CENSORING_SWEEPS = 6  # Further sweeps change the posterior less than new samples do.
# If the inliers are all equal, their sd is 0. The prior sd is then this fraction of:
OUTLIER_SD_FRACTION = 0.02  # the smallest outlier, so that it remains an outlier;
LIMIT_SD_FRACTION = 0.3  # or the distance to a limit, so that it is probably not crossed.


@torch.no_grad()
def fit_outcome_model(
    measurements: Measurements,
    features: FeatureSpec,
    bounds: tuple[float, float],
    sign: int,
    is_noisy: bool,
    required_interval: tuple[float, float],
    allow_warping: bool = True,
) -> OutcomeModel:
    """Select the warping and the outliers by evidence, and sample the GPs.

    Args:
        measurements: The measurements. None is changed or excluded.
        features: The description of their input columns.
        bounds: The interval of possible outcomes, which must contain the measurements.
        sign: 1 if the outcome is maximized, -1 if it is minimized, and otherwise 0.
        is_noisy: Whether to expect noisy measurements.
        required_interval: The feasible or target interval, which the warping's domain must overlap.
        allow_warping: If False, the outcomes are modeled in raw units.
    """

    def fit_with_warping(warping: OutcomeWarping, outliers: OutlierState) -> OutcomeModel:
        aggregation = aggregate_replicates(measurements, warping, outliers.is_contradicted)
        variances = outliers.compute_variances(measurements, warping, aggregation, sign)
        default_sd = _choose_default_sd(aggregation.data.y, variances, warping, required_interval)
        data = aggregation.data._replace(
            outlier_variances=variances,
            default_sd=default_sd,
            input_roles=measurements.input_roles,
        )
        gps = sample_gps(data, features, is_noisy)
        return OutcomeModel(gps, warping, measurements, outliers, aggregation)

    def fit_with_best_warping(outliers: OutlierState) -> tuple[float, OutcomeModel]:
        """Return the log posterior, with censoring limits as outcomes, and the censored model."""
        warpings = []
        if allow_warping:
            candidates = list_candidate_warpings(measurements.y, ~outliers.is_outlier, bounds)
            warpings = [
                warping for warping in candidates if warping.overlaps_interval(*required_interval)
            ]
        warpings = warpings or [OutcomeWarping(bounds=bounds)]
        models = [fit_with_warping(warping, outliers) for warping in warpings]
        scored_models = [(model.compute_log_posterior(), model) for model in models]
        log_posterior, model = max(scored_models, key=itemgetter(0))
        return log_posterior, _apply_censoring(model, features, is_noisy)

    log_posterior, model = fit_with_best_warping(OutlierState.create_empty(measurements.y))
    for _ in range(MAX_OUTLIER_ROUNDS):
        alternatives = [fit_with_best_warping(outliers) for outliers in _list_proposals(model)]
        if len(model.gps.data.y) <= BLOCK_SIZE:
            alternatives = [scored for scored in alternatives if scored[0] > log_posterior]
        if not alternatives:
            break
        log_posterior, model = max(alternatives, key=itemgetter(0))
    return model


def sample_inlier_gps(model: OutcomeModel, features: FeatureSpec, is_noisy: bool) -> SampledGPs:
    """Sample GPs without a design-specific deviation, conditioned on the inliers of `model`."""
    return sample_gps(model.inlier_data._replace(outlier_variances=None), features, is_noisy)


def compute_group_log_bayes_factor(
    model: OutcomeModel, groups: Tensor, features: FeatureSpec, is_noisy: bool
) -> float:
    """Compare the evidence of the inliers with and without one more categorical feature.

    Args:
        model: The model of `n` measurements.
        groups: The `n` category indices of the measurements.
        features: The description of the input columns.
        is_noisy: Whether to expect noisy measurements.

    Returns:
        The log Bayes factor in its favor, from up to `BLOCK_SIZE` observations. It is 0 unless
        the groups have two observations on average.
    """
    data = model.gps.data
    observation_groups = groups.new_zeros(len(data.y)).scatter_(
        0, model.aggregation.indices, groups
    )
    rows = shuffle_rows(model.is_inlier.nonzero()[:, 0], 0)[:BLOCK_SIZE]
    indicators = one_hot(observation_groups[rows].unique(return_inverse=True)[1]).to(data.X)
    group_count = indicators.shape[1]
    if not 1 < group_count <= len(rows) / 2:
        return 0.0
    data = data.select(rows)._replace(outlier_variances=None)
    d = data.X.shape[1]
    assert features.means is not None and features.relevance_weights is not None
    grouped_features = features._replace(
        bounds=torch.cat([features.bounds, torch.stack(indicators.aminmax(dim=0))], dim=1),
        categories=[*features.categories, list(range(d, d + group_count))],
        shift_columns=[*features.shift_columns, d],
        means=torch.cat([features.means, indicators.mean(0)]),
        relevance_weights=pad(features.relevance_weights, (0, group_count), value=1),
    )
    grouped_data = data._replace(X=torch.cat([data.X, indicators], dim=1))
    grouped = sample_gps(grouped_data, grouped_features, is_noisy)
    baseline = sample_gps(data, features, is_noisy)
    return float(grouped.log_marginal_likelihood - baseline.log_marginal_likelihood)


def _apply_censoring(model: OutcomeModel, features: FeatureSpec, is_noisy: bool) -> OutcomeModel:
    """Alternate between EP updates of the censored observations and sampling the GPs."""
    if not model.measurements.censoring.any():
        return model
    gps = model.gps
    for _ in range(CENSORING_SWEEPS):
        data = update_censored(gps.ensemble, gps.data, model.gps.data, model.aggregation.censoring)
        gps = sample_gps(data, features, is_noisy)
    return replace(model, gps=gps)


def _list_proposals(model: OutcomeModel) -> list[OutlierState]:
    """List larger sets of outliers that may have more evidence than that of `model`.

    GPs that were sampled with an outlier among their inliers understate it. So the test on them is
    lenient, and is repeated on white noise, which cannot fit an outlier. Beyond `BLOCK_SIZE`
    observations the evidence is that of a subsample, and the test on the GPs is final.
    """
    log_prior_odds = math.log(OUTLIER_RATE)
    reference_gps = [model.gps]
    if len(model.gps.data.y) <= BLOCK_SIZE:
        log_prior_odds /= 2
        reference_gps.append(model.gps.select_white_noise())
    proposals: dict[tuple[bool, ...], OutlierState] = {}
    for gps in reference_gps:
        outliers = propose_outliers(
            model.outliers,
            model.measurements,
            model.warping,
            model.aggregation,
            gps,
            log_prior_odds,
        )
        if outliers is not None:
            proposals.setdefault(tuple(outliers.is_outlier.tolist()), outliers)
    return list(proposals.values())


def _choose_default_sd(
    y: Tensor,
    variances: OutlierVariances,
    warping: OutcomeWarping,
    required_interval: tuple[float, float],
) -> float:
    """Choose the prior sd for the case that the inliers among `n` warped outcomes are all equal."""
    extra_variances = variances.design.maximum(variances.row)
    if extra_variances.any():
        return OUTLIER_SD_FRACTION * float(extra_variances[extra_variances > 0].min().sqrt())
    distances = (warping(y.new_tensor(required_interval)) - y[0]).abs().tolist()
    distances = [distance for distance in distances if 0 < distance < math.inf]
    return LIMIT_SD_FRACTION * min(distances, default=abs(float(y[0])) or 1.0)
