"""The posterior of a model average: a weighted mixture of Gaussians."""

from functools import cached_property
from typing import Any

import torch
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import IIDNormalSampler, MCSampler, SobolQMCNormalSampler
from botorch.sampling.get_sampler import GetSampler
from torch import Tensor
from torch.quasirandom import SobolEngine

from botorch_mocu.exceptions import NotGaussianError
from botorch_mocu.numerics import mixtures
from botorch_mocu.numerics.linalg import compute_scaled_cholesky


class MixturePosterior(Posterior):
    r"""A mixture of `M` Gaussian posteriors over the same `q` points and `m` outputs.

    Base samples have shape `batch x (1 + q) x m`. Row 0 selects the member. It comes first because
    BoTorch's samplers keep the leading rows when `q` grows, and the baseline points of `qLogNEHVI`
    must keep their member.
    """

    def __init__(
        self, members: list[GPyTorchPosterior], log_weights: Tensor, dtype: torch.dtype
    ) -> None:
        r"""
        Args:
            members: The members' posteriors.
            log_weights: A `batch x g x M` tensor. With `g = 1` all outputs come from one member,
                and with `g = m` the member is selected independently for each output.
            dtype: The dtype of the results.
        """
        self.members = members
        self._dtype = dtype
        self._means = torch.stack([member.mean for member in members])  # M x batch x q x m
        self._log_weights = log_weights.expand(*self.batch_shape, *log_weights.shape[-2:])
        self._weights = self._log_weights.exp().movedim(-1, 0).unsqueeze(-2)  # M x batch x 1 x g

    @property
    def device(self) -> torch.device:
        return self._means.device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def batch_shape(self) -> torch.Size:
        return self._means.shape[1:-2]

    @property
    def batch_range(self) -> tuple[int, int]:
        return (0, -2)

    @property
    def base_sample_shape(self) -> torch.Size:
        q, m = self._means.shape[-2:]
        return torch.Size([*self.batch_shape, 1 + q, m])

    def _extended_shape(self, sample_shape: tuple[int, ...] = ()) -> torch.Size:
        return torch.Size([*sample_shape, *self._means.shape[1:]])

    @cached_property
    def _variances(self) -> Tensor:
        # GPyTorch floors `member.variance` at 1e-10, whatever the units.
        diagonals = []
        for member in self.members:
            diagonal = member.distribution.lazy_covariance_matrix.diagonal()
            diagonals.append(diagonal[..., self._get_interleaving_indices(member)])
        return torch.stack(diagonals).view_as(self._means).clamp_min(0)

    @cached_property
    def _cholesky_factors(self) -> list[Tensor]:
        factors = []
        for member in self.members:
            indices = self._get_interleaving_indices(member)
            covariance = member.distribution.lazy_covariance_matrix.to_dense()
            factors.append(compute_scaled_cholesky(covariance[..., indices, :][..., indices]))
        return factors

    def _get_interleaving_indices(self, member: GPyTorchPosterior) -> Tensor | slice:
        """Return the `q m` indices that sort a member's covariance by point, then by output."""
        q, m = self._means.shape[-2:]
        if getattr(member.distribution, "_interleaved", True):
            return slice(None)
        return torch.arange(q * m, device=self.device).view(m, q).T.flatten()

    @property
    def mean(self) -> Tensor:
        """The `batch x q x m` mean of the mixture."""
        return (self._weights * self._means).sum(0).to(self.dtype)

    @property
    def variance(self) -> Tensor:
        """The `batch x q x m` variance, including that between the members' means."""
        _, variance = mixtures.compute_moments(self._weights, self._means, self._variances)
        return variance.to(self.dtype)

    def quantile(self, value: Tensor) -> Tensor:
        """Compute marginal quantiles.

        Args:
            value: One quantile level in `(0, 1)`, or a vector of `k` levels.

        Returns:
            A `batch x q x m` tensor for one level, or `k x batch x q x m` for several.
        """
        if value.numel() > 1:
            return torch.stack([self.quantile(quantile_level) for quantile_level in value])
        quantiles = mixtures.compute_quantile(
            self._weights, self._means, self._variances, value.reshape(())
        )
        return quantiles.to(self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name in ("distribution", "mvn"):
            raise NotGaussianError(
                "This needs one Gaussian posterior, as entropy searches do, but a BMAModel has a "
                "mixture. Use MOCU, a Monte Carlo acquisition function, or one of `model.models`."
            )
        return object.__getattribute__(self, name)

    def updated_log_weights(self, Y: Tensor) -> Tensor:
        """Update the log weights by Bayes' rule.

        Args:
            Y: The `... x batch x q x m` observed outcomes.

        Returns:
            The `... x batch x g x M` normalized log weights.
        """
        member_log_densities = []
        for mean, factor in zip(self._means, self._cholesky_factors, strict=True):
            residual = (Y - mean).flatten(-2).unsqueeze(-1)
            whitened = torch.linalg.solve_triangular(factor, residual, upper=False).squeeze(-1)
            terms = -whitened.square() / 2 - factor.diagonal(dim1=-2, dim2=-1).log()
            member_log_densities.append(terms.unflatten(-1, mean.shape[-2:]).sum(-2))
        log_densities = torch.stack(member_log_densities, dim=-1)
        if self._log_weights.shape[-2] == 1:
            log_densities = log_densities.sum(-2, keepdim=True)
        return (self._log_weights + log_densities).log_softmax(-1)

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        """Transform standard normal base samples into samples of the mixture.

        Args:
            sample_shape: The leading dimensions of `base_samples`.
            base_samples: A `sample_shape x batch x (1 + q) x m` tensor.

        Returns:
            A `sample_shape x batch x q x m` tensor.
        """
        base_samples = base_samples.to(self._means)
        uniforms = torch.special.ndtr(base_samples[..., :1, : self._log_weights.shape[-2]])
        # The samples go in the last dimension, so that the factors are not copied for each.
        event_size = self._cholesky_factors[0].shape[-1]
        normals = base_samples[..., 1:, :].reshape(-1, *self.batch_shape, event_size).movedim(0, -1)
        thresholds = self._weights.cumsum(0) - self._weights
        samples = self._means.new_zeros(())
        for i, factor in enumerate(self._cholesky_factors):
            residual = (factor @ normals).movedim(-1, 0).reshape(self._extended_shape(sample_shape))
            is_selected = (uniforms >= thresholds[i]) & (self._weights[i] > 0)
            samples = torch.where(is_selected, self._means[i] + residual, samples)
        return samples.to(self.dtype)

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        """Draw `sample_shape x batch x q x m` samples."""
        sample_shape = torch.Size([1] if sample_shape is None else sample_shape)
        base_samples = self._means.new_empty(sample_shape + self.base_sample_shape).normal_()
        return self.rsample_from_base_samples(sample_shape, base_samples)


@GetSampler.register(MixturePosterior)
def _get_sampler(
    posterior: MixturePosterior, sample_shape: torch.Size, seed: int | None = None
) -> MCSampler:
    if posterior.base_sample_shape[-2:].numel() <= SobolEngine.MAXDIM:
        return SobolQMCNormalSampler(sample_shape, seed=seed)
    return IIDNormalSampler(sample_shape, seed=seed)
