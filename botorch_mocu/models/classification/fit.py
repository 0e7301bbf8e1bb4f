"""A classifier on the hyperprior of the sampled GPs, for categorical inputs and label noise."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_mocu.models.classification.ep import EPClassifier, fit_ep_classifier
from botorch_mocu.models.ensemble.priors import StructuredPrior
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.models.sampled.hyperprior import sample_gp_priors

LATENT_SD = 6.0  # Large against the probit's sd of 1, since class boundaries tend to be sharp.
MAX_RELEVANCE_FACTOR = 25.0  # Lengthscales are up to 5 times shorter than in regression.
CONSTANT_VARIANCE_FACTOR = 0.1  # Without it, the typical member would predict one class only.
MAX_LABEL_NOISE_RATE = 0.6  # At higher rates, labels would say almost nothing of the region.


@torch.no_grad()
def fit_classifier(
    X: Tensor,
    labels: Tensor,
    features: FeatureSpec,
    has_label_noise: bool = False,
    prior_probits: Tensor | None = None,
) -> EPClassifier:
    """Sample GP priors of a latent function, and fit them to binary labels.

    Args:
        X: The `n x d` inputs.
        labels: The `n` Boolean labels.
        features: The description of the input columns.
        has_label_noise: Whether false negatives occur anywhere, at an inferred rate. The prior then
            favors the positive class.
        prior_probits: If given, the prior probability of each of the `n` designs is instead about
            the normal CDF of its probit.
    """
    generator = torch.Generator().manual_seed(0)
    prior = sample_gp_priors(X, labels.to(X) - labels.to(X).mean(), features, generator)
    prior = prior.scale_variance(LATENT_SD**2)
    noise_uniforms, mean_uniforms, relevance_uniforms = torch.rand(
        3, len(prior.output_scale), generator=generator, dtype=X.dtype, device="cpu"
    ).to(X)
    if has_label_noise:
        # Half of the members have none.
        label_noise_rate = MAX_LABEL_NOISE_RATE * (2 * noise_uniforms - 1).relu() ** 2
        mean_constant = LATENT_SD * mean_uniforms
    else:
        label_noise_rate = torch.zeros_like(noise_uniforms)
        mean_constant = torch.zeros_like(mean_uniforms)
    # The constant term is small and lengthscales may be short, since otherwise only label noise
    # could explain negative labels in a narrow band or a hole.
    feature_variances = prior.feature_variances.clone()
    feature_variances[:, -1] *= CONSTANT_VARIANCE_FACTOR
    relevance_factors = MAX_RELEVANCE_FACTOR ** relevance_uniforms[:, None]
    prior = replace(
        prior,
        mean_constant=mean_constant,
        inverse_squared_lengthscales=prior.inverse_squared_lengthscales * relevance_factors,
        feature_variances=feature_variances,
    )
    if prior_probits is not None:
        prior = _add_probit_mean(prior, X)
        X = torch.column_stack([prior_probits, X])
    return fit_ep_classifier(prior, X, labels, label_noise_rate)


def _add_probit_mean(prior: StructuredPrior, X: Tensor) -> StructuredPrior:
    """Give `prior` a leading input that is its probit, calibrated at the `n x d` inputs `X`."""
    latent_sds = (1 + prior.compute_variance(prior.embed(X)).mean(1, keepdim=True)).sqrt()
    return replace(
        prior,
        featurize=partial(_featurize_with_probits, prior.featurize),
        mean_constant=torch.zeros_like(prior.mean_constant),
        inverse_squared_lengthscales=pad(prior.inverse_squared_lengthscales, (1, 0)),
        mean_slopes=latent_sds,
    )


def _featurize_with_probits(
    featurize: Callable[[Tensor], tuple[Tensor, Tensor]], X: Tensor
) -> tuple[Tensor, Tensor]:
    """Featurize `... x (1 + d)` inputs, and prepend their first column to the coordinates."""
    coordinates, basis = featurize(X[..., 1:])
    return torch.cat([X[..., :1], coordinates], dim=-1), basis
