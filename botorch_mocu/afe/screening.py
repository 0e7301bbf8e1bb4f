"""Scoring many candidate descriptors by their partial correlation with a residual."""

from typing import NamedTuple

import torch
from torch import Tensor

# A floor on divisors, near the smallest normal float64, so that zero vectors stay zero.
MIN_DIVISOR = 1e-300
# A scaled row with a smaller centered norm is constant; its rounding error is not amplified.
MIN_CENTERED_NORM = 1e-12
# A basis vector with a smaller QR pivot is linearly dependent on the preceding ones.
MIN_PIVOT = 1e-9
# A scaled feature with a smaller squared norm outside the basis lies in the span of the basis.
MIN_ORTHOGONAL_SQUARED_NORM = 1e-16


def standardize_rows(values: Tensor) -> Tensor:
    """Give each row of `... x n` values mean 0 and norm 1, without overflow."""
    values = values / values.abs().amax(-1, keepdim=True).clamp_min(MIN_DIVISOR)
    centered = values - values.mean(-1, keepdim=True)
    return centered / centered.norm(dim=-1, keepdim=True).clamp_min(MIN_CENTERED_NORM)


class ResidualScreen(NamedTuple):
    """A weighted least-squares fit, prepared for scoring one additional descriptor.

    Attributes:
        sqrt_weights: The square roots of the `n` row weights.
        basis: A `k x n` orthonormal basis of the weighted intercept and context descriptors.
        residual: The `n` weighted residuals, scaled to norm 1.
        unexplained_fraction: The fraction of the target's variance in the residual.
    """

    sqrt_weights: Tensor
    basis: Tensor
    residual: Tensor
    unexplained_fraction: float

    @classmethod
    def from_target(
        cls, target: Tensor, context: Tensor, sqrt_weights: Tensor | None = None
    ) -> ResidualScreen:
        """Regress `target` on an intercept and the `context`.

        Args:
            target: The `n` target values.
            context: The `k x n` values of the descriptors that are already in the model.
            sqrt_weights: The square roots of the `n` row weights. Defaults to ones.

        Returns:
            The screen for a descriptor that is added to `context`.
        """
        if sqrt_weights is None:
            sqrt_weights = torch.ones_like(target)
        design = torch.cat([sqrt_weights.unsqueeze(0), standardize_rows(context) * sqrt_weights])
        Q, R = torch.linalg.qr(design.T)
        basis = Q.T[R.diagonal().abs() > MIN_PIVOT]
        target = target * sqrt_weights
        residual = target - basis.T @ (basis @ target)
        centered_target = target - basis[:1].T @ (basis[:1] @ target)
        residual_norm = residual.norm().clamp_min(MIN_DIVISOR)
        norm_ratio = float(residual_norm / centered_target.norm().clamp_min(MIN_DIVISOR))
        return cls(sqrt_weights, basis, residual / residual_norm, norm_ratio**2)

    def orthogonalize(self, values: Tensor) -> Tensor:
        """Weight `N x n` feature values and project out the basis, giving `N x n` values."""
        values = values * self.sqrt_weights
        return values.addmm_(values @ self.basis.T, self.basis, alpha=-1)

    def compute_relative_losses(self, values: Tensor) -> Tensor:
        """Compute `1 - r^2`, with `r` a feature's partial correlation with the target.

        Args:
            values: The `N x n` feature values.

        Returns:
            The `N` fractions of the residual sum of squares that remain after adding a feature.
        """
        orthogonal = self.orthogonalize(values / values.abs().amax(-1, keepdim=True))
        squared_norms = orthogonal.square().sum(-1)
        losses = 1 - (orthogonal @ self.residual).square() / squared_norms
        return losses.where(squared_norms > MIN_ORTHOGONAL_SQUARED_NORM, 1.0).clamp_min(0)
