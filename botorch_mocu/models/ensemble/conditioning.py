"""Conditioning of an ensemble on `S` fantasy outcomes at once.

Each member whitens the outcomes in order, so its posterior mean after the first `t` of them is a
partial sum. Tensors have the leading dimensions `M x b x S`: members, batches and fantasies.
Dimensions of size 1 broadcast.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.numerics.linalg import compute_scaled_cholesky


@dataclass(frozen=True, eq=False)
class FantasyPosteriors:
    """The members' posteriors at `b x n` inputs, after `p` fantasy outcomes.

    Attributes:
        posteriors: The posteriors before those outcomes.
        loadings: The `M x b x p x n` derivatives of the means by the whitened outcomes, or None if
            there is no outcome.
        whitened_outcomes: An `M x 1 x S x p` tensor, or None.
    """

    posteriors: MemberPosteriors
    loadings: Tensor | None = None
    whitened_outcomes: Tensor | None = None
    _scaled_mean_cache: dict[tuple[float, float], Tensor] = field(default_factory=dict)

    @cached_property
    def mean(self) -> Tensor:
        """The `M x b x S x n` means."""
        mean = self.posteriors.mean.unsqueeze(2)
        if self.loadings is None:
            return mean
        return mean + torch.einsum("mcsp,mbpn->mbsn", self.whitened_outcomes, self.loadings)

    def get_scaled_float32_mean(self, origin: float, factor: float) -> Tensor:
        """Return the cached `M x b x S x n` `(mean - origin) * factor`, without gradients."""
        key = (origin, factor)
        if key not in self._scaled_mean_cache:
            self._scaled_mean_cache[key] = ((self.mean.detach() - origin) * factor).float()
        return self._scaled_mean_cache[key]

    @property
    def variance(self) -> Tensor:
        """The `M x b x n` variances, which are the same in all fantasies."""
        variance = self.posteriors.variance
        if self.loadings is None:
            return variance
        return (variance - self.loadings.square().sum(2)).clamp_min(0)

    def compute_covariance(self, other: Self) -> Tensor:
        """Compute the `M x b x f x n` covariances of these `b x f` inputs with `b x n` others."""
        covariance = self.posteriors.compute_covariance(other.posteriors)
        if self.loadings is None:
            return covariance
        return covariance - torch.einsum("mbpf,mbpn->mbfn", self.loadings, other.loadings)


class OutcomePredictive:
    """Each member's predictive distribution of the noisy outcomes of `b x q` experiments.

    Attributes:
        experiments: The posteriors of the latent function at the experiments.
        mean: The `M x b x S x q` predictive means.
        cholesky_factor: The `M x b x q x q` Cholesky factors of the predictive covariances.
    """

    def __init__(self, experiments: FantasyPosteriors, is_measured: Tensor) -> None:
        """
        Args:
            experiments: The posteriors at `b x q` inputs.
            is_measured: A `b x q` mask of the experiments that measure this output.
        """
        self.experiments = experiments
        self._is_measured = None if is_measured.all() else is_measured
        self.mean = experiments.mean
        noise = experiments.posteriors.noise
        q = noise.shape[-1]
        if q == 1:
            covariance = (experiments.variance + noise).unsqueeze(-1)
        else:
            covariance = experiments.compute_covariance(experiments) + noise.diag_embed()
        if self._is_measured is not None:
            # An unmeasured outcome is standard normal under every member, so it is uninformative.
            are_both_measured = is_measured.unsqueeze(-1) & is_measured.unsqueeze(-2)
            identity = torch.eye(is_measured.shape[-1]).to(covariance)
            covariance = covariance.where(are_both_measured, identity)
            self.mean = self.mean * is_measured.unsqueeze(1)
        if q == 1:
            self.cholesky_factor = covariance.sqrt()
            self._inverse_cholesky = 1 / self.cholesky_factor
        else:
            self.cholesky_factor = compute_scaled_cholesky(covariance)
            self._inverse_cholesky = torch.linalg.solve_triangular(
                self.cholesky_factor, torch.eye(q).to(covariance), upper=False
            )

    def compute_loadings(self, others: FantasyPosteriors, factor: Tensor | float = 1.0) -> Tensor:
        """Compute the derivatives of other posterior means by the whitened outcomes.

        Args:
            others: The posteriors at `b x n` inputs.
            factor: A scalar that multiplies the result.

        Returns:
            An `M x b x q x n` tensor.
        """
        covariance = self.experiments.compute_covariance(others)
        if self._is_measured is not None:
            covariance = covariance * self._is_measured.unsqueeze(-1)
        return _multiply_matrices(factor * self._inverse_cholesky, covariance)

    @staticmethod
    def gather_members(values: Tensor, member_indices: Tensor) -> Tensor:
        """Reduce `M x b x S x q` values to `b x S x q`, given the member of each fantasy."""
        values = values.expand(-1, -1, len(member_indices), -1)
        if len(values) == 1:
            return values[0]
        return values.gather(0, member_indices.view(1, 1, -1, 1).expand(1, *values.shape[1:]))[0]

    def sample_whitened_outcomes(
        self, member_indices: Tensor, base_samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sample each fantasy's outcomes from one member, and whiten them under every member.

        Args:
            member_indices: The member that generates each of the `S` fantasies.
            base_samples: Standard normal samples, broadcastable to `b x S x q`.

        Returns:
            The whitened outcomes and their unnormalized log densities, each `M x b x S x q`.
        """
        residuals = _multiply_matrices(self.cholesky_factor, base_samples.mT).mT
        outcomes = self.gather_members(self.mean + residuals, member_indices)
        whitened = _multiply_matrices(self._inverse_cholesky, (outcomes - self.mean).mT).mT
        conditional_sds = self.cholesky_factor.diagonal(dim1=-2, dim2=-1).unsqueeze(2)
        return whitened, torch.addcmul(-conditional_sds.log(), whitened, whitened, value=-0.5)


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Multiply `... x q x q` by `... x q x n`, using the faster elementwise product if `q = 1`."""
    return left * right if left.shape[-1] == 1 else left @ right


@dataclass(frozen=True, eq=False)
class FantasyEnsemble:
    """An ensemble conditioned on `S` fantasy outcomes of `p` pending experiments, if any.

    Attributes:
        ensemble: The ensemble before those outcomes.
        pending: The predictive distribution of the pending experiments, or None.
        whitened_outcomes: An `M x 1 x S x p` tensor, or None.
        log_likelihood: The `M x 1 x S` terms that the outcomes add to the log weights.
    """

    ensemble: Ensemble
    pending: OutcomePredictive | None = None
    whitened_outcomes: Tensor | None = None
    log_likelihood: Tensor | float = 0.0

    @classmethod
    def from_pending(
        cls,
        ensemble: Ensemble,
        X_pending: Tensor,
        is_measured: Tensor,
        member_indices: Tensor,
        base_samples: Tensor,
    ) -> Self:
        """Sample outcomes of pending experiments, and condition on them.

        Args:
            ensemble: The ensemble to condition.
            X_pending: The `p x d` raw inputs.
            is_measured: A mask of the `p` experiments that measure this output.
            member_indices: The member that generates each of the `S` fantasies.
            base_samples: Standard normal samples, broadcastable to `1 x S x p`.
        """
        experiments = FantasyPosteriors(ensemble.pointwise.predict_members(X_pending))
        pending = OutcomePredictive(experiments, is_measured.unsqueeze(0))
        whitened, log_densities = pending.sample_whitened_outcomes(member_indices, base_samples)
        return cls(ensemble, pending, whitened, log_densities.sum(-1))

    def condition_posteriors(self, posteriors: MemberPosteriors) -> FantasyPosteriors:
        """Condition posteriors of `ensemble` on the fantasy outcomes."""
        unconditioned = FantasyPosteriors(posteriors)
        if self.pending is None:
            return unconditioned
        loadings = self.pending.compute_loadings(unconditioned)
        return FantasyPosteriors(posteriors, loadings, self.whitened_outcomes)

    def compute_paired_covariance(
        self, first: MemberPosteriors, second: MemberPosteriors
    ) -> Tensor:
        """Compute the `M x n` conditioned covariances of `1 x n` inputs with `1 x n` others."""
        n = first.mean.shape[-1]
        rows, columns = (
            self.condition_posteriors(posteriors.split_into_batches(n))
            for posteriors in (first, second)
        )
        return rows.compute_covariance(columns)[..., 0, 0]
