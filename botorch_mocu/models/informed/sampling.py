"""Importance sampling of the hyperparameters and the formula coefficients of an informed GP.

Each prior sample of the coefficients is optimized to fit a perturbed copy of the outcomes
(randomized maximum likelihood), which samples the posterior exactly if the formula is linear. The
sample is then weighted by the evidence of the formula's linearization at the optimum.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from botorch.models import SingleTaskGP
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.models.ensemble.priors import Matern52
from botorch_mocu.models.gp.evidence import log_evidence
from botorch_mocu.models.gp.inspection import has_fixed_noise
from botorch_mocu.models.informed.formula import UncertainFormula
from botorch_mocu.models.informed.gp import MIN_LENGTHSCALE, MIN_VARIANCE, build_informed_gp
from botorch_mocu.numerics.linalg import compute_inverse_cholesky
from botorch_mocu.numerics.optimize import solve_least_squares
from botorch_mocu.numerics.sampling import draw_sobol_normal, resample_systematic, shuffle_rows
from botorch_mocu.priors import Knowledge

NUM_PRIOR_SAMPLES = 256  # Each costs one Cholesky factorization and one least-squares fit.
NUM_MEMBERS = 16  # For a nonlinear formula. The cost of predictions is proportional to it.
MAX_WEIGHTING_ROWS = 150  # A subsample of this size weights the samples, which bounds the cost.
MAX_LEAST_SQUARES_ITERATIONS = 40  # Samples that have not converged by then lose weight.
DOMAIN_CHUNK_SIZE = 4096  # Limits the memory of evaluating all samples on the domain.
MAX_RESIDUAL = 1e50  # Replaces non-finite residuals, and its square does not overflow.
MAX_UNEXPLAINED_VARIANCE = 2  # Standardized. Beyond it, a formula has not predicted the outcomes.
MAX_SQUARED_MEAN_TO_SD = 1e4  # Limits the credit for predicting the mean of nearly constant data.
SD_LOG_CREDIT = 1.5  # In nats: about the cost of inferring the sd to within a factor of 10.


class _ResidualSamples(NamedTuple):
    """`P` samples of the hyperparameters of the residual GP.

    Attributes:
        lengthscales: The `P x d` lengthscales.
        output_scales: The `P x 1` output scales.
        noise: The `P x 1` noise variances or, if they are fixed, those of the `n` observations.
    """

    lengthscales: Tensor
    output_scales: Tensor
    noise: Tensor

    def compute_covariance(self, X: Tensor) -> Tensor:
        """Compute the `P x n x n` covariances of noisy residuals at `n x d` normalized inputs."""
        scaled_X = X / self.lengthscales.unsqueeze(1)
        correlation = Matern52.apply(5 * torch.cdist(scaled_X, scaled_X).square())
        covariance = self.output_scales.unsqueeze(-1) * correlation
        covariance.diagonal(dim1=1, dim2=2).add_(self.noise)
        return covariance

    def average_samples(self, weights: Tensor, is_noise_fixed: bool) -> _ResidualSamples:
        """Return the single sample that is the average under `P` normalized `weights`."""
        return _ResidualSamples(
            lengthscales=(weights[None] @ self.lengthscales.log()).exp(),
            output_scales=weights[None] @ self.output_scales,
            noise=self.noise if is_noise_fixed else weights[None] @ self.noise,
        )


@torch.no_grad()
def sample_informed_gps(
    X: Tensor,
    Y: Tensor,
    Yvar: Tensor | None,
    bounds: Tensor,
    columns: Mapping[Hashable, int],
    knowledge: Sequence[Knowledge],
    domain: Tensor | None,
) -> tuple[list[SingleTaskGP], Tensor]:
    """Approximate the posterior of one output under `knowledge` by equally weighted GPs.

    Args:
        X: The `n x d` inputs, in raw units.
        Y: The `n x 1` outcomes.
        Yvar: Their `n x 1` noise variances, if they are fixed.
        bounds: The `2 x d` bounds of the inputs.
        columns: The index of each input column, by the name that the statements use.
        knowledge: The statements about this output, with no more than one `Formula`.
        domain: If given, `N x d` inputs at which all the GPs must be finite.

    Returns:
        The GPs, and their joint log evidence. There is one GP, unless a coefficient enters
        nonlinearly or has a non-normal prior.
    """
    template = build_informed_gp(X, Y, Yvar, bounds, columns, knowledge)
    formula = template.mean_module.formula
    rows = shuffle_rows(torch.arange(len(X), device=X.device), 0)[:MAX_WEIGHTING_ROWS]
    normalized_X = template.input_transform(X[rows])
    y = template.train_targets[rows]

    coefficient_count = len(formula.point)
    widths = [1, 1, coefficient_count, coefficient_count, X.shape[1], len(y)]
    normals = draw_sobol_normal(NUM_PRIOR_SAMPLES, sum(widths), 0, X.device)
    noise_z, output_scale_z, prior_z, offset_z, lengthscale_z, errors = normals.split(widths, -1)
    samples = _sample_residual_gps(template, rows, lengthscale_z, output_scale_z, noise_z)
    inverse_cholesky = compute_inverse_cholesky(samples.compute_covariance(normalized_X))
    z, log_weights = _sample_coefficients(
        formula, normalized_X, y, inverse_cholesky, prior_z, errors
    )

    if formula.is_user_defined:
        residual_variances = (samples.output_scales + samples.noise.mean(-1, keepdim=True))[:, 0]
        is_predictive = residual_variances < MAX_UNEXPLAINED_VARIANCE
        log_weights += _compute_standardization_credit(*formula.outcome_map) * is_predictive
    if domain is not None and not formula.is_linear_gaussian:
        for chunk in template.input_transform(domain).split(DOMAIN_CHUNK_SIZE):
            log_weights[~formula.evaluate_formula(chunk, z).isfinite().all(-1)] = -math.inf
    if not log_weights.isfinite().any():
        raise InputError("No coefficients in the formula's ranges make it finite on every row.")

    weights = log_weights.softmax(0)
    if formula.is_linear_gaussian:
        member_indices = [0]
        z = 0 * z
        samples = samples.average_samples(weights, has_fixed_noise(template))
    else:
        member_indices = _resample_along_principal_axis(z, weights, formula.spread < 1)
    # The local priors with these means mix to the entire prior, and `z` is a sample of each.
    mean_variances = 1 - formula.spread**2
    local_means = mean_variances * z + formula.spread * mean_variances.sqrt() * offset_z
    members = [_build_member(template, samples, z, local_means, i) for i in member_indices]

    if len(X) > len(rows):
        # One member's evidence on all rows, minus the divergence of the weights from the prior.
        kl_divergence = torch.xlogy(weights, weights * len(weights)).sum()
        return members, log_evidence(members[len(members) // 2])[0] - kl_divergence
    standardized_log_evidence = log_weights.logsumexp(0) - math.log(len(log_weights))
    return members, standardized_log_evidence - len(y) * formula.outcome_map[1].log()


def _sample_residual_gps(
    template: SingleTaskGP,
    rows: Tensor,
    lengthscale_z: Tensor,
    output_scale_z: Tensor,
    noise_z: Tensor,
) -> _ResidualSamples:
    """Transform standard normal variables to samples of the log-normal hyperpriors.

    Args:
        template: The GP that holds the hyperpriors.
        rows: The `n` indices of the observations whose fixed noise is needed.
        lengthscale_z: `P x d` variables.
        output_scale_z: `P x 1` variables.
        noise_z: `P x 1` variables.
    """

    def transform_normals(prior: Any, z: Tensor, lower_bound: float) -> Tensor:
        return (prior.loc + prior.scale * z).exp().clamp_min(2 * lower_bound)

    kernel = template.covar_module.kernels[0]
    if has_fixed_noise(template):
        noise = template.likelihood.noise[rows]
    else:
        noise_prior = template.likelihood.noise_covar.noise_prior
        noise = transform_normals(noise_prior, noise_z, MIN_VARIANCE)
    return _ResidualSamples(
        transform_normals(kernel.base_kernel.lengthscale_prior, lengthscale_z, MIN_LENGTHSCALE),
        transform_normals(kernel.outputscale_prior, output_scale_z, MIN_VARIANCE),
        noise,
    )


def _sample_coefficients(
    formula: UncertainFormula,
    X: Tensor,
    y: Tensor,
    inverse_cholesky: Tensor,
    prior_z: Tensor,
    errors: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sample the coefficients by randomized maximum likelihood.

    Args:
        formula: The formula, with `k` coefficients.
        X: The `n x d` normalized inputs.
        y: The `n` standardized outcomes.
        inverse_cholesky: The `P x n x n` inverse Cholesky factors of the residuals' covariance.
        prior_z: `P x k` samples of the standard normal variables of the coefficients.
        errors: The `P x n` standard normal perturbations of the whitened outcomes.

    Returns:
        The `P x k` optimized variables, and the `P` log evidences of the linearizations there.
    """
    identity = torch.eye(prior_z.shape[1]).to(prior_z).expand(len(prior_z), -1, -1)

    def compute_residuals_and_jacobian(z: Tensor) -> tuple[Tensor, Tensor]:
        values, jacobian = formula.linearize_formula(X, z)
        whitened = (inverse_cholesky @ (values - y).unsqueeze(-1))[..., 0]
        residuals = torch.cat([whitened + errors, z - prior_z], 1)
        return residuals, torch.cat([inverse_cholesky @ jacobian, identity], 1)

    z = prior_z
    if not formula.is_linear_gaussian:
        z = solve_least_squares(
            compute_residuals_and_jacobian, prior_z, max_iterations=MAX_LEAST_SQUARES_ITERATIONS
        )[0]
    perturbed_residuals, jacobian = (
        values.nan_to_num(MAX_RESIDUAL).clamp(-MAX_RESIDUAL, MAX_RESIDUAL)
        for values in compute_residuals_and_jacobian(z)
    )
    Q, R = torch.linalg.qr(jacobian)

    def compute_explained_squares(residuals: Tensor) -> Tensor:
        return (residuals.unsqueeze(1) @ Q).square().sum((1, 2))

    residuals = perturbed_residuals + torch.cat([-errors, prior_z], 1)
    sum_of_squares = residuals.square().sum(1) - compute_explained_squares(residuals)
    if not formula.is_linear_gaussian:
        # An unconverged sample gets no credit for the step that its linearization predicts.
        sum_of_squares = sum_of_squares + compute_explained_squares(perturbed_residuals)
    log_evidences = (
        inverse_cholesky.diagonal(dim1=1, dim2=2).abs().log().sum(1)
        - R.diagonal(dim1=1, dim2=2).abs().log().sum(1)
        - (sum_of_squares + len(y) * math.log(2 * math.pi)) / 2
    )
    is_valid = (perturbed_residuals.abs().amax(1) < MAX_RESIDUAL) & log_evidences.isfinite()
    return z, log_evidences.where(is_valid, -math.inf)


def _compute_standardization_credit(outcome_mean: Tensor, outcome_sd: Tensor) -> Tensor:
    """Compute the log evidence that a formula is credited, from the outcomes' scalar mean and sd.

    A formula predicts the mean and the sd, which all other members get by standardization, at no
    cost in evidence. The credit is the cost of inferring them: the mean to within its magnitude,
    and the sd to within a factor of 10.
    """
    squared_ratio = (outcome_mean / outcome_sd).square().clamp_max(MAX_SQUARED_MEAN_TO_SD)
    return (squared_ratio / 3).log1p() / 2 + SD_LOG_CREDIT


def _resample_along_principal_axis(z: Tensor, weights: Tensor, is_local: Tensor) -> list[int]:
    """Resample in the order of the first principal component, so that few samples cover it evenly.

    Args:
        z: The `P x k` samples.
        weights: Their `P` normalized weights.
        is_local: The `k` mask of the coefficients that one GP does not integrate out entirely.

    Returns:
        `NUM_MEMBERS` indices.
    """
    centered = (z - weights @ z) * is_local
    axis = torch.linalg.eigh(centered.T * weights @ centered).eigenvectors[:, -1]
    order = (centered @ axis * axis.sum().sign()).argsort(stable=True)
    return order[resample_systematic(weights[order], NUM_MEMBERS)].tolist()


def _build_member(
    template: SingleTaskGP, samples: _ResidualSamples, z: Tensor, local_means: Tensor, index: int
) -> SingleTaskGP:
    """Copy `template` with sample `index` of `samples` and of the `P x k` `z` and `local_means`."""
    member = deepcopy(template).eval()
    member.mean_module.formula.point.copy_(z[index])
    member.mean_module.formula.middle.copy_(local_means[index])
    kernel = member.covar_module.kernels[0]
    kernel.raw_outputscale.copy_(samples.output_scales[index, 0])
    kernel.base_kernel.raw_lengthscale.copy_(samples.lengthscales[index])
    if not has_fixed_noise(template):
        member.likelihood.noise_covar.raw_noise.copy_(samples.noise[index])
    return member
