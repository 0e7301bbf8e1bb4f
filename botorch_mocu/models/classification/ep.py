"""Expectation propagation (EP) for an ensemble of GP priors with a probit likelihood."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import log_ndtr

from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.exact_gps import ExactGPBatch
from botorch_mocu.models.ensemble.priors import StructuredPrior
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.numerics.sampling import shuffle_rows

NUM_MEMBERS = 12  # The cost of every prediction is proportional to it.
MAX_LABEL_COUNT = 1000  # Each EP sweep has a cubic cost.
# The maximum numbers of priors and of labels in each stage: a cheap screening, then the final fit.
SELECTION_STAGES = ((96, 128), (NUM_MEMBERS, MAX_LABEL_COUNT))
NUM_SWEEPS = 12  # Fixed, so that the run time is predictable and the result deterministic.
DAMPING = 0.6  # Undamped parallel updates oscillate.
MIN_RELATIVE_SITE_PRECISION = 1e-4  # Label noise can make a site precision negative.
MIN_CAVITY_VARIANCE = 1e-9  # It is a difference, which rounding error can make negative.


@dataclass(frozen=True, eq=False)
class EPClassifier(Serializable, pickle_name="ep_classifier"):
    """A design is in the positive class where a latent function plus standard noise is positive.

    Attributes:
        ensemble: The Gaussian approximations of the latent function, with a noise variance of 1.
        label_noise_rate: For each member, the probability that a positive design has a negative
            label (the false-negative rate).
    """

    ensemble: Ensemble
    label_noise_rate: Tensor

    def compute_log_probability(self, X: Tensor, prior_probits: Tensor | None = None) -> Tensor:
        """Compute the log probability of the positive class.

        Args:
            X: The `n x d` inputs.
            prior_probits: Their `n` prior probits. Required if, and only if, the fit had some.

        Returns:
            The `n` log probabilities.
        """
        if prior_probits is not None:
            X = torch.column_stack([prior_probits, X])
        blocks = []
        for block_X in X.split(self.ensemble.block_size):
            latent = self.ensemble.predict_members(block_X)
            blocks.append(log_ndtr(latent.mean / (1 + latent.variance).sqrt())[:, 0])
        return (torch.cat(blocks, dim=1) + self.ensemble.log_weights[:, None]).logsumexp(0)


@torch.no_grad()
def fit_ep_classifier(
    prior: StructuredPrior, X: Tensor, labels: Tensor, label_noise_rate: Tensor
) -> EPClassifier:
    """Fit the priors by EP, and keep the `NUM_MEMBERS` with the highest evidence.

    Args:
        prior: `M` GP priors of the latent function.
        X: The `n x d` inputs.
        labels: The `n` Boolean labels.
        label_noise_rate: The `M` false-negative rates.
    """
    row_order = shuffle_rows(torch.arange(len(X), device=X.device), 0)
    indices = torch.arange(len(label_noise_rate), device=X.device)
    for max_prior_count, max_row_count in SELECTION_STAGES:
        indices = indices[:max_prior_count]
        rows = row_order[:max_row_count]
        posteriors, log_evidence = _run_expectation_propagation(
            prior.select_members(indices), X[rows], labels[rows], label_noise_rate[indices]
        )
        log_evidence, ranking = log_evidence.sort(descending=True, stable=True)
        indices = indices[ranking]
        posteriors = posteriors.select_members(ranking[:NUM_MEMBERS])
        if len(X) <= max_row_count:
            break
    ensemble = Ensemble((posteriors,), log_evidence[:NUM_MEMBERS].log_softmax(0))
    return EPClassifier(ensemble, label_noise_rate[indices[:NUM_MEMBERS]])


def _run_expectation_propagation(
    prior: StructuredPrior, X: Tensor, labels: Tensor, label_noise_rate: Tensor
) -> tuple[ExactGPBatch, Tensor]:
    """Approximate the likelihood of each label by a Gaussian site, with parallel updates.

    Args:
        prior: `M` GP priors of the latent function.
        X: The `n x d` inputs.
        labels: The `n` Boolean labels.
        label_noise_rate: The `M` false-negative rates.

    Returns:
        The `M` posteriors, and their `M` log evidences.
    """
    points = prior.embed(X)
    sign = 2 * labels.to(X) - 1
    probit_noise = torch.ones_like(label_noise_rate)
    log_uncorrupted = (-label_noise_rate).log1p()[:, None]
    log_corrupted = label_noise_rate[:, None].log().where(~labels, -math.inf)
    min_precision = MIN_RELATIVE_SITE_PRECISION / prior.compute_variance(points)
    site_precision = min_precision
    site_natural_mean = min_precision * prior.compute_mean(points)
    for _ in range(NUM_SWEEPS):
        posteriors = ExactGPBatch.from_observations(
            prior, points, site_natural_mean / site_precision, 1 / site_precision, probit_noise
        )
        site_mean, cavity_mean, loo_variance = posteriors.compute_loo_moments()
        cavity_variance = (loo_variance - 1 / site_precision).clamp_min(MIN_CAVITY_VARIANCE)

        # The log normalizer of the tilted distribution, and its derivatives in the cavity mean.
        z = sign * cavity_mean / (1 + cavity_variance).sqrt()
        log_normalizer = (log_uncorrupted + log_ndtr(z)).logaddexp(log_corrupted)
        hazard = (log_uncorrupted - z.square() / 2 - log_normalizer).exp() / math.sqrt(2 * math.pi)
        gradient = sign * hazard / (1 + cavity_variance).sqrt()
        curvature = hazard * (hazard + z) / (1 + cavity_variance)

        precision = (curvature / (1 - cavity_variance * curvature)).maximum(min_precision)
        natural_mean = precision * cavity_mean + gradient * (1 + cavity_variance * precision)
        site_precision = site_precision.lerp(precision, DAMPING)
        site_natural_mean = site_natural_mean.lerp(natural_mean, DAMPING)
    squared_scores = (site_mean - cavity_mean).square() / loo_variance
    log_site_constants = log_normalizer + (loo_variance.log() + squared_scores) / 2
    log_evidence = log_site_constants.sum(1) + posteriors.compute_unnormalized_log_likelihood()
    return posteriors, log_evidence.nan_to_num(-math.inf)
