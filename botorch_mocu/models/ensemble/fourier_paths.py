"""Differentiable posterior sample paths, from random Fourier features and Matheron's rule."""

import math
from collections.abc import Callable

import torch
from botorch.sampling.pathwise import gen_kernel_features
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

from botorch_mocu.models.ensemble.exact_gps import ExactGPBatch
from botorch_mocu.models.ensemble.priors import BatchPrior, ModulePrior, StructuredPrior

NUM_FREQUENCIES = 512  # As in BoTorch's `draw_matheron_paths`.
MATERN_DEGREES_OF_FREEDOM = 5  # The spectrum of a Matérn 5/2 kernel is this Student t.

#: Maps `b x n x d` raw inputs to `S x n` values. `b` is `S`, or 1 for inputs that all paths share.
SamplePaths = Callable[[Tensor], Tensor]


def has_spectral_density(prior: BatchPrior) -> bool:
    """Test whether random Fourier features are implemented for the kernel of `prior`."""
    if not isinstance(prior, ModulePrior):
        return isinstance(prior, StructuredPrior)
    kernel = prior.kernel.base_kernel if type(prior.kernel) is ScaleKernel else prior.kernel
    return type(kernel) in (MaternKernel, RBFKernel) and kernel.active_dims is None


def _sample_feature_map(prior: BatchPrior, train_points: Tensor) -> Callable[[Tensor], Tensor]:
    """Sample features whose inner product is an unbiased estimate of the prior covariance.

    Args:
        prior: The prior of one GP.
        train_points: Any `N x k` embedded points, for their width, dtype and device.

    Returns:
        A function from `n x k` embedded points to `n x F` features.
    """
    if isinstance(prior, ModulePrior):
        feature_map = gen_kernel_features(prior.kernel, train_points.shape[1], 2 * NUM_FREQUENCIES)
        return lambda points: prior.outcome_sd * feature_map(points)
    assert isinstance(prior, StructuredPrior)
    coordinate_count = prior.inverse_squared_lengthscales.shape[1]
    normals = train_points.new_empty(coordinate_count, NUM_FREQUENCIES).normal_()
    frequencies = prior.inverse_squared_lengthscales.T.sqrt() * normals
    if not prior.is_rbf:
        normals = train_points.new_empty(MATERN_DEGREES_OF_FREEDOM, NUM_FREQUENCIES).normal_()
        frequencies = frequencies / normals.square().mean(0).sqrt()
    phases = train_points.new_empty(NUM_FREQUENCIES).uniform_(0, 2 * math.pi)
    amplitude = (2 * prior.output_scale / NUM_FREQUENCIES).sqrt()
    trend_sds = prior.feature_variances[0].sqrt()

    def compute_features(points: Tensor) -> Tensor:
        stationary = torch.addmm(phases, points[:, :coordinate_count], frequencies).cos()
        trend = points[:, points.shape[1] - len(trend_sds) :]
        return torch.cat([amplitude * stationary, trend_sds * trend], dim=1)

    return compute_features


def sample_matheron_paths(gp: ExactGPBatch, path_count: int) -> SamplePaths:
    """Sample posterior paths with the global random number generator.

    Args:
        gp: A batch of one GP whose prior has a spectral density.
        path_count: The number `S` of paths.
    """
    prior = gp.prior
    train_points = gp.train_points
    inverse_cholesky = gp.inverse_cholesky[0]
    compute_features = _sample_feature_map(prior, train_points)
    train_features = compute_features(train_points)
    weights = train_points.new_empty(path_count, train_features.shape[1]).normal_()
    outcome_variance = torch.linalg.inv(inverse_cholesky).square().sum(1)
    noise_sd = (outcome_variance - prior.compute_variance(train_points)[0]).clamp_min(0).sqrt()
    noise = noise_sd * train_points.new_empty(path_count, len(train_points)).normal_()
    prior_outcomes = weights @ train_features.T + noise
    coefficients = gp.coefficients[0] - prior_outcomes @ inverse_cholesky.T @ inverse_cholesky

    def evaluate_paths(X: Tensor) -> Tensor:
        points = prior.embed(X.flatten(0, 1))
        covariance = prior.compute_covariance(train_points[None], points[None])[0, 0].T
        values = prior.compute_mean(points).view(X.shape[:2])
        for basis, factors in ((compute_features(points), weights), (covariance, coefficients)):
            values = values + torch.einsum("snf,sf->sn", basis.unflatten(0, X.shape[:2]), factors)
        return values

    return evaluate_paths
