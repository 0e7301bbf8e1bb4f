"""The hyperprior of the sampled GPs, for standardized outcomes and normalized inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from botorch_mocu.models.ensemble.priors import StructuredPrior
from botorch_mocu.models.sampled.features import (
    FeatureSpec,
    RawInputFeaturizer,
    build_layout,
    find_source_features,
)
from botorch_mocu.models.sampled.kernel import FeatureLayout

NUM_PRIOR_SAMPLES = 128  # Each costs one Cholesky factorization.

# Lengthscales and signal variances. All standard deviations are those of logs or of logits.
LOG_RELEVANCE_SD = 1.2  # Of a feature's inverse lengthscale. Larger values favor sparse functions.
LOG_ROUGHNESS_MEAN = 1  # Of the sum of the inverse squared lengthscales of typical features.
LOG_ROUGHNESS_SD = 1.2  # Covers nearly linear functions as well as multimodal ones.
RELEVANCE_EXPONENT = 1.5  # A feature with a short lengthscale also has a large main effect.
# Of the variance fractions of the three kinds of effect; one often dominates.
EFFECT_LOGIT_SD = 1.5
SLOPE_LOGIT = -0.7  # Slopes typically get half the variance of either other kind.
MAIN_EFFECT_LOG_FACTOR = 0.26  # Offsets the part of a main effect that is constant on the range.
CONSTANT_VARIANCE = 3  # Broad, since the sample mean is a poor estimate of the GP's mean.
LOG_OUTPUT_SCALE_SD = 0.7  # Used only if fixed noise prevents integrating the output scale out.
NEGLIGIBLE_LOGIT = -30.0  # Finite, since the GPs are parameterized by logs.
IDENTITY_ONLY_PROBABILITY = 0.5  # Prior odds are even that descriptors are uninformative.

# The residual variance, which is the sum of the noise and the nugget.
LOG_RESIDUAL_MEAN = {"precise": -3.5, "noisy": -1.7}  # 3% and 18% of the signal variance.
LOG_RESIDUAL_SD = 1.5  # Broad, since few observations say little about the noise.
LOG_RESIDUAL_BOUNDS = (-7, 1.1)  # From 0.1% of the signal variance to 3 times that variance.
# The log odds with which the residual variance is design-specific deviation rather than noise.
# Only replicates separate the two; without them, precise measurements are mostly interpolated.
NUGGET_LOG_ODDS = {"precise": 1.0, "noisy": -1.0}
NUGGET_LOG_ODDS_SD = 2.0  # Broad, so that replicates can select either extreme.

# Transfer learning, in which the prior mean is linear in the predictions of source tasks.
SOURCE_INCLUSION_PROBABILITY = 0.75  # For one source. The other samples guard against a bad source.
SOURCE_RANGE_IN_SDS = 6  # Converts the range of the prior mean to a standard deviation.
MAX_EXPLAINED_FRACTION = 0.8  # The kernel keeps some variance, however similar the tasks are.
SOURCE_SLOPE_RELATIVE_SD = 0.6  # Lets the observations correct a sampled slope.

# Features whose effect is mostly a shift.
SHIFT_LOG_ROUGHNESS_MEAN = -2.5  # The Matérn terms of two levels typically correlate at 0.94.
SHIFT_LOG_VARIANCE_SD = 1.5  # A shift can be far smaller or larger than the signal.


class HyperparameterSamples(NamedTuple):
    """The hyperparameters of `M` GPs of standardized outcomes.

    Attributes:
        log_parameters: The `M x (T + 1)` logs of the kernel parameters and the residual variance.
        mean_slopes: The `M x numeric_count` slopes of the prior means.
        nugget_fractions: The `M x 1` fractions of the residual variance that replicates share.
    """

    log_parameters: Tensor
    mean_slopes: Tensor
    nugget_fractions: Tensor

    def select(self, indices: Tensor) -> HyperparameterSamples:
        """Return the samples at `indices`."""
        return HyperparameterSamples(*(field[indices] for field in self))

    def split_chunks(self, chunk_size: int) -> list[HyperparameterSamples]:
        """Split into chunks of at most `chunk_size` samples."""
        chunks = zip(*(field.split(chunk_size) for field in self), strict=True)
        return [HyperparameterSamples(*fields) for fields in chunks]


def sample_gp_priors(
    X: Tensor, y: Tensor, features: FeatureSpec, generator: torch.Generator
) -> StructuredPrior:
    """Sample `NUM_PRIOR_SAMPLES` zero-mean GP priors whose functions vary by about 1.

    Args:
        X: The `n x d` inputs.
        y: The `n` centered outcomes, which only order the features.
        features: The description of the columns.
        generator: The source of randomness.
    """
    layout = build_layout(X, y, features)
    log_parameters = sample_log_parameters(layout, generator, is_noisy=False, has_fixed_noise=False)
    kernel_parameters = log_parameters.to(y).exp()[:, :-1]
    return StructuredPrior(
        RawInputFeaturizer(layout, features.bounds),
        False,
        0 * kernel_parameters[:, 0],
        *layout.expand_parameters(kernel_parameters),
    )


def sample_log_parameters(
    layout: FeatureLayout, generator: torch.Generator, is_noisy: bool, has_fixed_noise: bool
) -> Tensor:
    """Sample the kernel parameters and the residual variance.

    Args:
        layout: The features.
        generator: The source of randomness.
        is_noisy: Whether to expect a large residual variance.
        has_fixed_noise: If so, the output scale is sampled. Otherwise it is 1, and the marginal
            likelihood integrates it out.

    Returns:
        The `NUM_PRIOR_SAMPLES x (T + 1)` logs, in float64 on the CPU.
    """
    # A categorical feature and its descriptors form one group.
    parents, group_indices = layout.parents.unique(return_inverse=True)
    group_weights = layout.relevance_weights[parents]
    log_group_weights = (group_weights / group_weights.sum()).log()
    widths = [len(parents), 1, 3, 1, 1]
    normals = torch.randn(
        NUM_PRIOR_SAMPLES, sum(widths), generator=generator, dtype=torch.float32, device="cpu"
    ).double()
    relevance_z, roughness_z, effect_z, residual_z, output_scale_z = normals.split(widths, dim=-1)

    # The weights sum to 1, so lengthscales grow as the diagonal of the unit cube does.
    log_relevances = LOG_RELEVANCE_SD * relevance_z
    log_inverse_squared_lengthscales = (
        LOG_ROUGHNESS_MEAN + log_group_weights + LOG_ROUGHNESS_SD * roughness_z + 2 * log_relevances
    )
    log_group_fractions = (RELEVANCE_EXPONENT * log_relevances + log_group_weights).log_softmax(-1)
    log_within_group = sample_descriptor_log_fractions(layout, NUM_PRIOR_SAMPLES, generator)
    log_inverse_squared_lengthscales = (
        log_inverse_squared_lengthscales[:, group_indices] + log_within_group
    )
    log_feature_fractions = log_group_fractions[:, group_indices] + log_within_group

    slope_logit = SLOPE_LOGIT if layout.numeric_count else NEGLIGIBLE_LOGIT
    effect_logits = EFFECT_LOGIT_SD * effect_z + effect_z.new_tensor([0, 0, slope_logit])
    log_matern, log_main_effects, log_slopes = effect_logits.log_softmax(-1).split(1, dim=-1)
    log_residual_mean = LOG_RESIDUAL_MEAN["noisy" if is_noisy else "precise"]
    log_variances = torch.cat(
        [
            log_main_effects + log_feature_fractions + MAIN_EFFECT_LOG_FACTOR,
            log_slopes + log_feature_fractions[:, : layout.numeric_count],
            torch.full_like(log_matern, math.log(CONSTANT_VARIANCE)),
            log_matern,
            (log_residual_mean + LOG_RESIDUAL_SD * residual_z).clamp(*LOG_RESIDUAL_BOUNDS),
        ],
        dim=-1,
    )
    if has_fixed_noise:
        log_variances = log_variances + LOG_OUTPUT_SCALE_SD * output_scale_z
    return torch.cat([log_inverse_squared_lengthscales, log_variances], dim=-1)


def sample_descriptor_log_fractions(
    layout: FeatureLayout, sample_count: int, generator: torch.Generator
) -> Tensor:
    """Sample how each categorical feature divides its relevance and variance with its descriptors.

    A GP either ignores all descriptors, and is then the model of plain categories, or gives the
    descriptors of each categorical feature a uniformly distributed fraction.

    Args:
        layout: The `D` features, with their `parents`.
        sample_count: The number of GPs.
        generator: Left unchanged if no feature is a descriptor of another.

    Returns:
        `sample_count x D` log fractions. The fractions of features with the same parent sum to 1.
    """
    feature_count = layout.feature_count
    log_fractions = torch.zeros(sample_count, feature_count, dtype=torch.float64, device="cpu")
    is_descriptor = layout.parents != torch.arange(feature_count, device="cpu")
    if not is_descriptor.any():
        return log_fractions
    uniforms = torch.empty_like(log_fractions).uniform_(generator=generator)
    quantiles = torch.empty_like(log_fractions[:, 0]).uniform_(generator=generator)
    is_identity_only = quantiles < IDENTITY_ONLY_PROBABILITY
    for parent in layout.parents[is_descriptor].unique().tolist():
        is_child = is_descriptor & (layout.parents == parent)
        logit = uniforms[:, parent].logit().masked_fill(is_identity_only, NEGLIGIBLE_LOGIT)
        log_dirichlet = uniforms[:, is_child].log().neg().log().log_softmax(-1)
        log_fractions[:, is_child] = logsigmoid(logit)[:, None] + log_dirichlet
        log_fractions[:, parent] = logsigmoid(-logit)
    return log_fractions


def resample_shift_features(
    log_parameters: Tensor, layout: FeatureLayout, features: FeatureSpec, generator: torch.Generator
) -> Tensor:
    """Give the `shift_columns` long lengthscales, and main effects that are independent of them.

    Args:
        log_parameters: The `M x (T + 1)` result of `sample_log_parameters`, modified in-place.
        layout: The features.
        features: The description of the columns.
        generator: Left unchanged if there is no such column.
    """
    for index, column in enumerate(layout.first_columns):
        if column in features.shift_columns:
            roughness_z, variance_z = torch.randn(
                2, len(log_parameters), generator=generator, dtype=torch.float32, device="cpu"
            ).to(log_parameters)
            log_parameters[:, index] = SHIFT_LOG_ROUGHNESS_MEAN + LOG_ROUGHNESS_SD * roughness_z
            log_parameters[:, layout.feature_count + index] = SHIFT_LOG_VARIANCE_SD * variance_z
    return log_parameters


def sample_source_slopes(
    log_parameters: Tensor, layout: FeatureLayout, features: FeatureSpec, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sample the slope of the prior mean along the prediction of each source task.

    Args:
        log_parameters: The `M x (T + 1)` result of `sample_log_parameters`.
        layout: The features.
        features: The description of the columns.
        generator: Left unchanged if there is no source task.

    Returns:
        The `M x (T + 1)` log parameters, adjusted to remove the variance that the mean explains
        and to add the uncertainty of its slopes; and the `M x numeric_count` slopes.
    """
    sample_count = len(log_parameters)
    mean_slopes = log_parameters.new_zeros(sample_count, layout.numeric_count)
    source_indices = find_source_features(layout.first_columns[: layout.numeric_count], features)
    if not source_indices:
        return log_parameters, mean_slopes
    uniforms = torch.rand(2, sample_count, len(source_indices), generator=generator, device="cpu")
    correlation_uniforms, inclusion_uniforms = uniforms.to(log_parameters)
    is_included = inclusion_uniforms < SOURCE_INCLUSION_PROBABILITY / len(source_indices) ** 0.5
    task_correlations = correlation_uniforms.sqrt() * is_included
    task_correlations /= task_correlations.sum(-1, keepdim=True).clamp_min(1)
    spans = (features.bounds[1] - features.bounds[0])[layout.numeric[source_indices]]
    mean_slopes[:, source_indices] = task_correlations * spans

    mean_sds = mean_slopes.sum(-1, keepdim=True).div(SOURCE_RANGE_IN_SDS)
    explained_fractions = mean_sds.square().clamp_max(MAX_EXPLAINED_FRACTION)
    adjusted = log_parameters.clone()
    adjusted[:, layout.feature_count :] += (1 - explained_fractions).log()
    slope_indices = [2 * layout.feature_count + index for index in source_indices]
    slope_variances = (SOURCE_SLOPE_RELATIVE_SD * mean_slopes[:, source_indices]).square() / 12
    adjusted[:, slope_indices] = (adjusted[:, slope_indices].exp() + slope_variances).log()
    return adjusted, mean_slopes


def sample_nugget_fractions(seed: int, is_noisy: bool) -> Tensor:
    """Sample the `NUM_PRIOR_SAMPLES x 1` fractions of the residual variance that are a nugget."""
    generator = torch.Generator().manual_seed(seed)
    normals = torch.randn(
        NUM_PRIOR_SAMPLES, 1, generator=generator, dtype=torch.float64, device="cpu"
    )
    log_odds = NUGGET_LOG_ODDS["noisy" if is_noisy else "precise"]
    return (log_odds + NUGGET_LOG_ODDS_SD * normals).sigmoid()
