"""Importance sampling of GP hyperparameters.

On the tens of observations that a lab has, point estimates of hyperparameters are mostly noise, and
an average over samples from a broad hyperprior predicts better. A few samples are kept by their
evidence. If the importance weights degenerate, the kept samples are refined by gradient steps.
"""

import math

import torch
from torch import Tensor

from botorch_mocu.models.gp.transforms import MIN_NOISE
from botorch_mocu.models.sampled.features import FeatureSpec, RawInputFeaturizer, build_layout
from botorch_mocu.models.sampled.gps import TEMPERING_EXPONENT, SampledGPs
from botorch_mocu.models.sampled.hyperprior import (
    NUM_PRIOR_SAMPLES,
    HyperparameterSamples,
    resample_shift_features,
    sample_log_parameters,
    sample_nugget_fractions,
    sample_source_slopes,
)
from botorch_mocu.models.sampled.kernel import FeatureLayout
from botorch_mocu.models.sampled.likelihood import MarginalLikelihood
from botorch_mocu.models.sampled.observations import Observations
from botorch_mocu.models.sampled.refinement import refine_hyperparameters
from botorch_mocu.numerics.sampling import shuffle_rows

MAX_MEMBER_COUNT = 8  # The cost of every prediction and acquisition value is proportional to it.
MIN_MEMBER_COUNT = 2  # One member would have no hyperparameter uncertainty.
MAX_COVARIANCE_ENTRIES = 2**24  # Of all members together, so large data sets get fewer members.
MAX_CHUNK_ENTRIES = 2**19  # Of the covariance matrices that are factorized in one call.
BLOCK_SIZE = 200  # The likelihood factorizes over blocks of this size, which bounds its cubic cost.
MAX_EVALUATED_BLOCKS = 5  # Further blocks cost time, and add little about the hyperparameters.
MAX_UNREFINED_FEATURES = 20  # With more, no prior sample singles out the few relevant ones.
MIN_EFFECTIVE_SAMPLE_SIZE = 3.0  # Below it, the importance weights are degenerate.
MAX_NOISE_RATIO = 100  # An observation with this multiple of the typical variance is uninformative.


@torch.no_grad()
def sample_gps(data: Observations, features: FeatureSpec, is_noisy: bool = False) -> SampledGPs:
    """Sample GPs from the hyperprior, and keep a few by their tempered evidence.

    Args:
        data: The observations of one output.
        features: The description of the input columns.
        is_noisy: Whether to expect a large noise variance.

    Returns:
        The weighted GPs, in the units of `data`.
    """
    informative = data.select(_is_informative(data))
    n = len(informative.y)
    outcome_mean = informative.y[informative.is_inlier].mean()
    outcome_sd = informative.inlier_sd
    y = (informative.y - outcome_mean) / outcome_sd
    layout = build_layout(informative.X, y * informative.is_inlier, features)
    coordinates, basis = RawInputFeaturizer(layout, features.bounds)(informative.X)
    block_count = math.ceil(n / BLOCK_SIZE)
    likelihoods = _build_likelihoods(informative, layout, coordinates, basis, y, block_count)

    generator = torch.Generator().manual_seed(n)  # Each new observation gives new samples.
    samples = _sample_hyperprior(informative, layout, features, generator, is_noisy)
    log_evidences = _compute_tempered_log_evidences(samples, likelihoods[0])
    log_weights = log_evidences.log_softmax(0)
    kl_divergence = log_weights.exp() @ (log_weights + math.log(NUM_PRIOR_SAMPLES))
    needs_refinement = _needs_refinement(log_weights, layout, block_count)
    member_count = max(MIN_MEMBER_COUNT, min(MAX_MEMBER_COUNT, MAX_COVARIANCE_ENTRIES // n**2))
    member_indices, log_weights = _sample_without_replacement(log_weights, member_count, generator)
    samples = samples.select(member_indices)

    if needs_refinement:
        samples, penalties = refine_hyperparameters(samples, layout, likelihoods, block_count)
        block_log_evidences, output_scales = _average_over_blocks(samples, likelihoods)
        log_posteriors = TEMPERING_EXPONENT * block_count * block_log_evidences - penalties
        log_weights = TEMPERING_EXPONENT * log_posteriors
        kl_divergence = kl_divergence + penalties.mean()
    else:
        output_scales = _average_over_blocks(samples, likelihoods)[1]

    # Undo the standardization.
    parameters = samples.log_parameters.exp()
    parameters[:, layout.feature_count :] *= output_scales[:, None] * outcome_sd**2
    nugget = parameters[:, -1] * samples.nugget_fractions[:, 0]
    min_nugget = 0 if data.outlier_variances is None else MIN_NOISE * outcome_sd**2
    mean_slopes = outcome_sd * samples.mean_slopes
    log_jacobian = TEMPERING_EXPONENT * len(likelihoods[0]) * outcome_sd.log()
    return SampledGPs(
        data=data,
        bounds=features.bounds,
        layout=layout,
        mean_constants=outcome_mean - mean_slopes @ coordinates[:, : layout.numeric_count].mean(0),
        mean_slopes=mean_slopes,
        kernel_parameters=parameters[:, :-1],
        noise=parameters[:, -1] - nugget,
        nugget=nugget + min_nugget,
        log_weights=log_weights.log_softmax(0),
        log_evidence=block_count * float(log_evidences.logsumexp(0) - log_jacobian),
        kl_divergence=kl_divergence,
    )


def _is_informative(data: Observations) -> Tensor:
    """Return the `n` mask that excludes observations whose fixed noise is far above the rest."""
    fixed_noise = data.train_Yvar.where(~data.has_inferred_noise, 0)
    median_deviation = (data.y - data.y.median()).abs().median()
    return fixed_noise <= MAX_NOISE_RATIO * (fixed_noise.median() + median_deviation**2)


def _build_likelihoods(
    data: Observations,
    layout: FeatureLayout,
    coordinates: Tensor,
    basis: Tensor,
    y: Tensor,
    block_count: int,
) -> list[MarginalLikelihood]:
    """Partition the observations at random, and build the likelihoods of the first blocks.

    Args:
        data: The `n` observations.
        layout: The features.
        coordinates: The `n x c` coordinates of the Matérn term.
        basis: The `n x F` basis functions of the other terms.
        y: The `n` outcomes, standardized by `data.inlier_sd`.
        block_count: The number of blocks in the partition.
    """
    outcome_variance = data.inlier_sd**2
    tensors = [coordinates, basis, y, data.train_Yvar / outcome_variance, data.has_inferred_noise]
    if data.outlier_variances is not None:
        tensors += [
            data.design_keys,
            data.outlier_variances.design / outcome_variance,
            data.outlier_variances.row / outcome_variance,
        ]
    order = shuffle_rows(torch.arange(len(y), device=y.device), len(y))
    blocks = [order[i::block_count] for i in range(min(block_count, MAX_EVALUATED_BLOCKS))]
    return [MarginalLikelihood(layout, *(tensor[rows] for tensor in tensors)) for rows in blocks]


def _sample_hyperprior(
    data: Observations,
    layout: FeatureLayout,
    features: FeatureSpec,
    generator: torch.Generator,
    is_noisy: bool,
) -> HyperparameterSamples:
    """Draw `NUM_PRIOR_SAMPLES` samples, with the dtype and device of `data`."""
    # If all noise is fixed, the residual variance is only the nugget.
    is_noisy = is_noisy and bool(data.has_inferred_noise.any())
    has_fixed_noise = bool(data.train_Yvar.any())
    log_parameters = sample_log_parameters(layout, generator, is_noisy, has_fixed_noise).to(data.y)
    log_parameters = resample_shift_features(log_parameters, layout, features, generator)
    log_parameters, mean_slopes = sample_source_slopes(log_parameters, layout, features, generator)
    if data.outlier_variances is None:
        nugget_fractions = data.y.new_zeros(NUM_PRIOR_SAMPLES, 1)
    else:
        nugget_fractions = sample_nugget_fractions(len(data.y) + 1, is_noisy).to(data.y)
    return HyperparameterSamples(log_parameters, mean_slopes, nugget_fractions)


def _compute_tempered_log_evidences(
    samples: HyperparameterSamples, likelihood: MarginalLikelihood
) -> Tensor:
    """Compute the `M` log evidences of `samples`, times `TEMPERING_EXPONENT`."""
    chunks = samples.split_chunks(MAX_CHUNK_ENTRIES // len(likelihood) ** 2)
    log_evidences = [likelihood.compute_log_evidence(chunk)[0] for chunk in chunks]
    return TEMPERING_EXPONENT * torch.cat(log_evidences)


def _needs_refinement(log_weights: Tensor, layout: FeatureLayout, block_count: int) -> bool:
    """Test whether the samples with these `M` normalized log weights miss the posterior."""
    if block_count > 1 or layout.feature_count > MAX_UNREFINED_FEATURES:
        return True
    return bool(log_weights.mul(2).exp().sum() > 1 / MIN_EFFECTIVE_SAMPLE_SIZE)


def _sample_without_replacement(
    log_weights: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Select samples by Gumbel top-k sampling.

    Args:
        log_weights: The `M` log weights.
        count: The number of samples to select, below `M`.
        generator: The source of randomness.

    Returns:
        The `count` indices and their unnormalized log weights. A weight below the selection
        threshold is raised to it, since that sample represents those that were not selected.
    """
    uniforms = torch.rand(len(log_weights), generator=generator, dtype=torch.float64, device="cpu")
    gumbel_noise = -uniforms.log().neg().log().to(log_weights)
    perturbed_log_weights, indices = (log_weights + gumbel_noise).topk(count + 1)
    return indices[:-1], log_weights[indices[:-1]].maximum(perturbed_log_weights[-1])


def _average_over_blocks(
    samples: HyperparameterSamples, likelihoods: list[MarginalLikelihood]
) -> tuple[Tensor, Tensor]:
    """Average the `M` log evidences and the `M` output scales of `samples` over the blocks."""
    evaluations = [likelihood.compute_log_evidence(samples) for likelihood in likelihoods]
    log_evidences, output_scales = zip(*evaluations, strict=True)
    return torch.stack(log_evidences).mean(0), torch.stack(output_scales).mean(0)
