"""A weighted set of GPs with sampled hyperparameters, as an ensemble or as GPyTorch models."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from botorch.models import SingleTaskGP
from botorch.settings import validate_input_scaling
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import LinearMean
from torch import Tensor

from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.exact_gps import ExactGPBatch
from botorch_mocu.models.ensemble.priors import BatchPrior, StructuredPrior
from botorch_mocu.models.gp.noise import compute_typical_noise
from botorch_mocu.models.gp.transforms import MIN_NOISE, build_transforms
from botorch_mocu.models.sampled.deviation import DeviationPrior, add_deviation
from botorch_mocu.models.sampled.features import RawInputFeaturizer
from botorch_mocu.models.sampled.kernel import FeatureLayout, SampledKernel
from botorch_mocu.models.sampled.observations import Observations

#: Every member is misspecified, so weights proportional to the evidence would concentrate too soon.
TEMPERING_EXPONENT = 0.5
#: The labels that users see for the Matérn term, the main effects and the linear term.
EFFECT_KINDS = "interactions", "separate curves", "slopes"
MIN_DECLARED_NOISE = 1e-12  # Of the outcomes' variance; exact replicates need it to be positive.


@dataclass(frozen=True, eq=False)
class SampledGPs:
    """`M` weighted GPs of one output. Means and variances are in the units of `data`.

    Attributes:
        data: The `n` observations.
        bounds: The `2 x d` bounds that normalize the inputs.
        layout: The features.
        mean_constants: The `M` intercepts of the prior means.
        mean_slopes: Their `M x numeric_count` slopes along the numeric coordinates of `layout`.
        kernel_parameters: The `M x T` kernel parameters, in the order of `layout`.
        noise: The `M` inferred noise variances.
        nugget: The `M` variances of the design-specific deviation, if `data` has one.
        log_weights: The `M` normalized log weights.
        log_evidence: The tempered log evidence of all the prior samples, up to a constant.
        kl_divergence: The divergence of the weights from the hyperprior, in nats.
    """

    data: Observations
    bounds: Tensor
    layout: FeatureLayout
    mean_constants: Tensor
    mean_slopes: Tensor
    kernel_parameters: Tensor
    noise: Tensor
    nugget: Tensor
    log_weights: Tensor
    log_evidence: float
    kl_divergence: Tensor

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The variational estimate of the log probability of `data` under the hyperprior."""
        log_likelihoods = self.posteriors.compute_unnormalized_log_likelihood()
        log_normalizer = len(self.data.y) * math.log(2 * math.pi) / 2
        return self.log_weights.exp() @ log_likelihoods - log_normalizer - self.kl_divergence

    @property
    def inlier_noise(self) -> Tensor:
        """The `M x n` noise variances, without the extra variances of outliers."""
        data = self.data
        noise = data.train_Yvar + self.noise[:, None] * data.has_inferred_noise
        if not data.has_fixed_noise:
            return noise.clamp_min(0)
        min_noise = MIN_NOISE if data.outlier_variances is None else MIN_DECLARED_NOISE
        return noise.clamp_min(min_noise * data.inlier_sd.square())

    @property
    def train_noise(self) -> Tensor:
        """The `M x n` noise variances of the observations."""
        if self.data.outlier_variances is None:
            return self.inlier_noise
        return self.inlier_noise + self.data.outlier_variances.row

    @property
    def new_noise(self) -> Tensor:
        """The `M` noise variances of a new measurement."""
        if self.data.new_noise is not None:
            return self.data.new_noise.expand_as(self.noise)
        if self.data.has_inferred_noise.any():
            return self.noise
        return compute_typical_noise(self.inlier_noise)

    @property
    def variance_fractions(self) -> Tensor:
        """The `M x 3` fractions of the prior variance that belong to the `EFFECT_KINDS`."""
        _, main_effects, slopes, _, matern = self.kernel_parameters.split(
            self.layout.parameter_counts, dim=-1
        )
        variances = torch.stack([matern.sum(-1), main_effects.sum(-1), slopes.sum(-1)], dim=-1)
        return variances / variances.sum(-1, keepdim=True)

    @cached_property
    def posteriors(self) -> ExactGPBatch:
        """The batched posteriors, which avoid the cost of building GPyTorch models."""
        prior: BatchPrior = StructuredPrior(
            RawInputFeaturizer(self.layout, self.bounds),
            False,
            self.mean_constants,
            *self.layout.expand_parameters(self.kernel_parameters),
            self.mean_slopes,
        )
        if self.data.outlier_variances is not None:
            prior = DeviationPrior(prior, self.data.build_deviation(), self.nugget)
        return ExactGPBatch.from_observations(
            prior, prior.embed(self.data.X), self.data.y, self.train_noise, self.new_noise
        )

    @cached_property
    def ensemble(self) -> Ensemble:
        """The weighted mixture of the posteriors."""
        return Ensemble((self.posteriors,), self.log_weights, evidence_power=TEMPERING_EXPONENT)

    def select_best(self) -> SampledGPs:
        """Return the member with the largest weight alone."""
        index = self.log_weights.argmax(keepdim=True, dim=0)
        return replace(
            self,
            mean_constants=self.mean_constants[index],
            mean_slopes=self.mean_slopes[index],
            kernel_parameters=self.kernel_parameters[index],
            noise=self.noise[index],
            nugget=self.nugget[index],
            log_weights=self.log_weights.new_zeros(1),
        )

    def select_white_noise(self) -> SampledGPs:
        """Return one member that models the inliers as a constant plus white noise."""
        best = self.select_best()
        variance = self.data.inlier_sd.square().view(1)
        kernel_parameters = torch.zeros_like(best.kernel_parameters)
        kernel_parameters[:, -2] = variance  # The constant term.
        return replace(
            best,
            mean_constants=self.data.y[self.data.is_inlier].mean().view(1),
            mean_slopes=0 * best.mean_slopes,
            kernel_parameters=kernel_parameters,
            noise=variance / 2,
            nugget=variance / 2,
        )

    def build_models(self) -> list[SingleTaskGP]:
        """Build the `M` GPyTorch models that equal the members."""
        data = self.data
        noises = list(zip(self.train_noise, self.new_noise, strict=True))
        gps = [self._build_smooth_model(i, *noise) for i, noise in enumerate(noises)]
        if data.outlier_variances is None:
            return gps
        deviation = data.build_deviation()
        return [
            add_deviation(gp, data.X, data.y, deviation, nugget, *noise)
            for gp, nugget, noise in zip(gps, self.nugget, noises, strict=True)
        ]

    def _build_smooth_model(
        self, index: int, train_noise: Tensor, new_noise: Tensor
    ) -> SingleTaskGP:
        """Build member `index` without its design-specific deviation.

        Args:
            index: The index of the member.
            train_noise: The `n` noise variances of the observations.
            new_noise: The scalar noise variance of a new measurement.
        """
        X = self.data.X
        Y = self.data.y.unsqueeze(-1)
        Yvar = train_noise.unsqueeze(-1) if self.data.has_fixed_noise else None
        input_transform, outcome_transform, _, Yvar = build_transforms(X, Y, Yvar, self.bounds, [])
        outcome_sd = outcome_transform.stdvs.squeeze()
        likelihood = None
        if Yvar is None:
            likelihood = GaussianLikelihood(noise_constraint=GreaterThan(0.0, transform=None)).to(X)
            likelihood.noise_covar.raw_noise.data.copy_(new_noise / outcome_sd**2)
        hyperparameters = self.kernel_parameters[index].clone()
        hyperparameters[self.layout.feature_count :] /= outcome_sd**2
        kernel = SampledKernel(deepcopy(self.layout), hyperparameters)
        with validate_input_scaling(False):
            gp = SingleTaskGP(
                X,
                Y,
                Yvar,
                likelihood=likelihood,
                covar_module=kernel,
                outcome_transform=outcome_transform,
                input_transform=input_transform,
            )
        intercept = (self.mean_constants[index] - outcome_transform.means.squeeze()) / outcome_sd
        gp.mean_module.raw_constant.data.copy_(intercept)
        if self.mean_slopes.any():
            gp.mean_module = LinearMean(X.shape[1]).to(X)
            gp.mean_module.bias.data.copy_(intercept)
            slopes = self.mean_slopes[index] / outcome_sd
            gp.mean_module.weights.data.zero_()[self.layout.numeric, 0] = slopes
        if Yvar is not None:
            gp.register_buffer("new_noise", new_noise.clone())
        return gp.eval()
