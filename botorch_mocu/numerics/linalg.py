"""Scale-invariant linear algebra."""

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

# In machine epsilons. Always added, because duplicate points routinely make a covariance singular.
_BASE_JITTER = 1e3
# Each retry multiplies the jitter by 10, so the last is as large as the variances.
_MAX_JITTER_TRIES = 9


def compute_scaled_cholesky(covariance: Tensor) -> Tensor:
    """Compute the Cholesky factor, with jitter relative to each variance rather than absolute.

    Args:
        covariance: `... x n x n` positive semidefinite matrices.

    Returns:
        The `... x n x n` lower triangular factors.
    """
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    sd = variance.clamp_min(torch.finfo(variance.dtype).tiny ** 0.5).sqrt()
    correlation = (covariance / sd.unsqueeze(-1) / sd.unsqueeze(-2)).clamp(-1, 1)
    diagonal = torch.full_like(sd, 1 + _BASE_JITTER * torch.finfo(sd.dtype).eps)
    correlation = correlation.diagonal_scatter(diagonal, dim1=-2, dim2=-1)
    return psd_safe_cholesky(correlation, max_tries=_MAX_JITTER_TRIES) * sd.unsqueeze(-1)


def compute_inverse_cholesky(covariance: Tensor) -> Tensor:
    """Compute the inverse Cholesky factor, which whitens by a product instead of a slower solve.

    Args:
        covariance: `... x n x n` positive semidefinite matrices.

    Returns:
        The `... x n x n` lower triangular `L^-1`, where `covariance = L L^T`.
    """
    factor, error_codes = torch.linalg.cholesky_ex(covariance)
    if error_codes.any():
        factor = compute_scaled_cholesky(covariance)
    return torch.linalg.solve_triangular(
        factor, torch.eye(factor.shape[-1]).to(factor), upper=False
    )


def unsqueeze_like(values: Tensor, reference: Tensor) -> Tensor:
    """View `n` values as `n x 1 x ... x 1`, to broadcast against an `n x ...` `reference`."""
    return values.view(-1, *[1] * (reference.ndim - 1))
