"""The model of one output: a weighted mixture of GPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.ensemble.exact_gps import ExactGPBatch
from botorch_mocu.models.ensemble.fourier_paths import (
    SamplePaths,
    has_spectral_density,
    sample_matheron_paths,
)
from botorch_mocu.models.ensemble.gp_batch import GPBatch
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.models.ensemble.priors import BatchPrior
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.numerics import mixtures
from botorch_mocu.numerics.linalg import unsqueeze_like
from botorch_mocu.numerics.normal import compute_log_interval_probability
from botorch_mocu.numerics.sampling import (
    draw_sobol_normal,
    resample_systematic,
    sample_categorical,
)

TARGET_BLOCK_ENTRIES = 2**18  # 2 MiB in float64, so that a block's covariances fit the CPU cache.
MIN_BLOCK_SIZE = 256  # With fewer points in a block, the overhead of each call dominates.
MAX_BLOCK_SIZE = 4096  # Bounds the callers' tensors, which also grow with the block.
PATH_BLOCK_SIZE = 512  # Bounds the memory of the covariances between anchors and inputs.


@dataclass(frozen=True, eq=False)
class Ensemble(Serializable, pickle_name="ensemble"):
    """A weighted mixture of `M` single-output GPs. Given the member, outputs are independent.

    Attributes:
        gp_batches: The members, in batches that are evaluated together. Internal to this package.
        log_weights: The `M` normalized log weights.
        weight_group: Outputs with the same value share their weights and their member index.
        evidence_power: The weights are proportional to this power of the members' evidence.
    """

    gp_batches: tuple[GPBatch, ...]
    log_weights: Tensor
    weight_group: int = 0
    evidence_power: float = 1.0

    def __len__(self) -> int:
        return len(self.log_weights)

    @property
    def block_size(self) -> int:
        """The number of points to predict in one call, for cache efficiency."""
        entry_count = sum(gps.member_count * gps.entries_per_point for gps in self.gp_batches)
        return min(MAX_BLOCK_SIZE, max(MIN_BLOCK_SIZE, TARGET_BLOCK_ENTRIES // entry_count))

    # `contexts.py` overrides the next four, where an action stands for several inputs.

    @property
    def pointwise(self) -> Ensemble:
        """The posterior at single inputs, which is what an experiment measures."""
        return self

    @property
    def inputs_per_action(self) -> int:
        """The number `C` of inputs that determine the value of one action."""
        return 1

    @property
    def samples_per_action(self) -> int:
        """The number of base samples that `sample_joint` takes for one action."""
        return 1

    def expand_actions(self, X: Tensor) -> Tensor:
        """Map `... x d` actions to their `... x C x d` inputs."""
        return X.unsqueeze(-2)

    def select_member(self, index: int) -> Self:
        """Return the ensemble that consists of member `index` alone."""
        for gps in self.gp_batches:
            if index < gps.member_count:
                break
            index -= gps.member_count
        member = gps.select_members(slice(index, index + 1))
        return replace(self, gp_batches=(member,), log_weights=self.log_weights.new_zeros(1))

    def append_members(self, gps: GPBatch, log_weights: Tensor) -> Self:
        """Return the ensemble with `K` more members `gps`, and `M + K` new `log_weights`."""
        return replace(self, gp_batches=(*self.gp_batches, gps), log_weights=log_weights)

    def get_prior(self) -> BatchPrior:
        """Return the members' priors, for an ensemble that is one batch of exact GPs."""
        return self._get_exact_batch().prior

    def _get_exact_batch(self) -> ExactGPBatch:
        (gps,) = self.gp_batches
        assert isinstance(gps, ExactGPBatch)
        return gps

    def predict_members(self, X: Tensor) -> MemberPosteriors:
        """Predict with each member at `b x n x d` raw inputs, or at `n x d` ones with `b = 1`."""
        moments = tuple(gps.predict_moments(X.flatten(0, -2)) for gps in self.gp_batches)
        return MemberPosteriors(moments, len(X) if X.ndim == 3 else 1)

    def broadcast_weights(self, like: Tensor) -> Tensor:
        """Return the weights with shape `M x 1 x ... x 1`, to broadcast with `M x ...` `like`."""
        return unsqueeze_like(self.log_weights.exp(), like)

    def average_members(self, values: Tensor) -> Tensor:
        """Reduce `M x ...` values to their `...` weighted average."""
        return torch.tensordot(self.log_weights.exp(), values, dims=1)

    def compute_mean_and_sd(self, posteriors: MemberPosteriors) -> tuple[Tensor, Tensor]:
        """Compute the mixture's `b x n` means and standard deviations."""
        weights = self.broadcast_weights(posteriors.mean)
        mean, variance = mixtures.compute_moments(weights, posteriors.mean, posteriors.variance)
        return mean, variance.sqrt()

    def compute_covariance(
        self,
        row_posteriors: MemberPosteriors,
        column_posteriors: MemberPosteriors,
        member_covariances: Tensor | None = None,
    ) -> Tensor:
        """Compute the mixture's covariances: the mean covariance plus the covariance of the means.

        Args:
            row_posteriors: The posteriors at `1 x f` inputs.
            column_posteriors: The posteriors at `1 x n` inputs.
            member_covariances: The members' `M x 1 x f x n` covariances, if already computed.

        Returns:
            An `f x n` tensor.
        """
        if member_covariances is None:
            member_covariances = row_posteriors.compute_covariance(column_posteriors)
        row_offsets, column_offsets = (
            posteriors.mean[:, 0] - self.average_members(posteriors.mean)
            for posteriors in (row_posteriors, column_posteriors)
        )
        between_members = (self.broadcast_weights(row_offsets) * row_offsets).T @ column_offsets
        return self.average_members(member_covariances)[0] + between_members

    def compute_quantile(self, posteriors: MemberPosteriors, quantile_level: float) -> Tensor:
        """Compute the mixture's `b x n` quantiles."""
        weights = self.broadcast_weights(posteriors.mean)
        return mixtures.compute_quantile(
            weights, posteriors.mean, posteriors.variance, quantile_level
        )

    def compute_log_probability(
        self, posteriors: MemberPosteriors, lower: float, upper: float
    ) -> Tensor:
        """Compute the `b x n` log probabilities that the output lies in `[lower, upper]`."""
        log_probabilities = compute_log_interval_probability(
            posteriors.mean, posteriors.variance, lower, upper
        )
        log_weights = unsqueeze_like(self.log_weights, log_probabilities)
        return (log_probabilities + log_weights).logsumexp(0)

    def compute_member_loo(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Compute each member's leave-one-out predictions of the `N` training outcomes.

        Returns:
            The outcomes, predictive means, predictive variances and unnormalized log predictive
            densities, each `M x N`.
        """
        exact_batches = [gps for gps in self.gp_batches if isinstance(gps, ExactGPBatch)]
        row_counts = {len(gps.train_points) for gps in exact_batches}
        if len(exact_batches) < len(self.gp_batches) or len(row_counts) > 1:
            raise UnsupportedInputError(
                "Leave-one-out prediction needs SingleTaskGPs with the same data."
            )
        moments = [gps.compute_loo_moments() for gps in exact_batches]
        y, means, variances = map(torch.cat, zip(*moments, strict=True))
        log_densities = -((y - means).square() / variances + variances.log()) / 2
        return y, means, variances, log_densities

    def predict_loo(self, log_densities: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Predict each training outcome, leaving it out of both the members and the weights.

        Args:
            log_densities: The `M x N` leave-one-out log densities, summed over all outputs that
                share the weights. By default, those of this output.

        Returns:
            The `N` outcomes, their `N` predictive means and their `N` predictive sds.
        """
        y, means, variances, output_log_densities = self.compute_member_loo()
        if log_densities is None:
            log_densities = output_log_densities
        weights = (self.log_weights.unsqueeze(-1) - self.evidence_power * log_densities).softmax(0)
        mean, variance = mixtures.compute_moments(weights, means, variances)
        return y[0], mean, variance.sqrt()

    def sample_joint(
        self, X: Tensor, member_indices: Tensor, base_samples: Tensor, exact_count: int
    ) -> Tensor:
        """Sample the latent function jointly at many inputs.

        Args:
            X: The `n x d` raw inputs.
            member_indices: The member for each of the `S` samples.
            base_samples: `S x (n samples_per_action)` standard normal samples.
            exact_count: The number of leading inputs that are sampled exactly. The others are
                treated as conditionally independent given those.

        Returns:
            An `S x n` float64 tensor.
        """
        samples = base_samples.new_empty(base_samples.shape, dtype=torch.float64)
        for index in member_indices.unique().tolist():
            member = self.select_member(index)
            is_selected = member_indices == index
            normals = base_samples[is_selected].double()
            anchor_normals = normals[:, :exact_count]
            anchors = member.predict_members(X[:exact_count])
            factor = anchors.compute_cholesky_factor()
            blocks = [torch.addmm(anchors.mean[0], anchor_normals, factor.T)]
            if len(X) > exact_count:
                others = member.predict_members(X[exact_count:])
                cross_covariance = anchors.compute_covariance(others)[0, 0]
                loadings = torch.linalg.solve_triangular(factor, cross_covariance, upper=False)
                residual_sd = (others.variance[0] - loadings.square().sum(0)).clamp_min(0).sqrt()
                conditional_mean = torch.addmm(others.mean[0], anchor_normals, loadings)
                blocks.append(conditional_mean.addcmul_(normals[:, exact_count:], residual_sd))
            samples[is_selected] = torch.cat(blocks, dim=1)
        return samples

    @torch.no_grad()
    def sample_interpolated_paths(
        self, anchor_X: Tensor, path_count: int, seed: int
    ) -> Callable[[Tensor], Tensor]:
        """Sample functions at anchor points, and interpolate them by their conditional mean.

        Args:
            anchor_X: The `a x d` raw inputs at which the functions are sampled jointly.
            path_count: The number `S` of functions.
            seed: The seed of the quasi-random base samples.

        Returns:
            A function from `n x d` raw inputs to `S x n` values, without gradients.
        """
        member_indices = resample_systematic(self.log_weights.exp(), path_count)
        base_samples = draw_sobol_normal(path_count, len(anchor_X), seed, anchor_X.device)
        interpolants = []
        for index in member_indices.unique().tolist():
            member = self.select_member(index)
            anchors = member.predict_members(anchor_X)
            coefficients = torch.linalg.solve_triangular(
                anchors.compute_cholesky_factor(),
                base_samples[member_indices == index],
                upper=False,
                left=False,
            )
            interpolants.append((member, anchors, coefficients))

        @torch.no_grad()
        def evaluate_paths(X: Tensor) -> Tensor:
            member_values = []
            for member, anchors, coefficients in interpolants:
                blocks = [
                    block.mean[0] + coefficients @ anchors.compute_covariance(block)[0, 0]
                    for block in map(member.predict_members, X.split(PATH_BLOCK_SIZE))
                ]
                member_values.append(torch.cat(blocks, dim=1))
            return torch.cat(member_values)

        return evaluate_paths

    @property
    def supports_fourier_paths(self) -> bool:
        """Whether every member is an exact GP whose kernel has random Fourier features."""
        return all(
            isinstance(gps, ExactGPBatch) and has_spectral_density(gps.prior)
            for gps in self.gp_batches
        )

    def sample_fourier_paths(self, path_count: int) -> SamplePaths:
        """Sample differentiable paths of a one-member ensemble, with the global generator."""
        return sample_matheron_paths(self._get_exact_batch(), path_count)


def select_member_indices(ensembles: Sequence[Ensemble], uniform_samples: Tensor) -> list[Tensor]:
    """Select members by their weights. Outputs in one weight group get the same members.

    Args:
        ensembles: One ensemble for each of `m` outputs.
        uniform_samples: `S x m` samples in `[0, 1)`.

    Returns:
        `S` member indices for each output.
    """
    groups = [ensemble.weight_group for ensemble in ensembles]
    return [
        sample_categorical(ensemble.log_weights, uniform_samples[:, groups.index(group)])
        for ensemble, group in zip(ensembles, groups, strict=True)
    ]
