"""The log marginal likelihood of many hyperparameter samples, and its gradient in closed form."""

import torch
from torch import Tensor

from botorch_mocu.models.sampled.hyperprior import HyperparameterSamples
from botorch_mocu.models.sampled.kernel import FeatureLayout
from botorch_mocu.numerics.linalg import compute_inverse_cholesky

OUTPUT_SCALE_PSEUDO_COUNT = 4  # The inverse gamma prior of the output scale is weak.
JITTER = 1e-6  # Keeps the covariance positive definite when the fixed noise is 0.
BASIS_CHUNK_SIZE = 128  # Limits the memory of the `n x n` outer products.
FAILED_LOG_EVIDENCE = -1e30  # For a failed factorization. Finite, so that softmax gives no NaN.


class MarginalLikelihood:
    """The evidence of `n` standardized outcomes, as a function of the hyperparameters.

    Unless some noise is fixed, the output scale of each GP is integrated out under an inverse gamma
    prior, which gives a multivariate Student-t likelihood.
    """

    def __init__(
        self,
        layout: FeatureLayout,
        coordinates: Tensor,
        basis: Tensor,
        y: Tensor,
        train_Yvar: Tensor,
        has_inferred_noise: Tensor,
        design_keys: Tensor | None = None,
        design_variances: Tensor | float = 0.0,
        row_variances: Tensor | float = 0.0,
    ) -> None:
        """
        Args:
            layout: The features.
            coordinates: The `n x c` coordinates of the Matérn term.
            basis: The `n x F` basis functions of the other terms.
            y: The `n` standardized outcomes.
            train_Yvar: The `n` fixed noise variances.
            has_inferred_noise: The `n` mask of the outcomes that also have inferred noise.
            design_keys: The `n` keys that identify replicates, if the model has a design-specific
                deviation.
            design_variances: The `n` variances `OutlierVariances.design`.
            row_variances: The `n` variances `OutlierVariances.row`.
        """
        n = len(y)
        self._feature_count = layout.feature_count
        self._y = y
        self._has_inferred_noise = has_inferred_noise.to(y)
        self._integrates_output_scale = not train_Yvar.any()
        if design_keys is None:
            self._is_replicate = torch.eye(n).to(y)
        else:
            self._is_replicate = (design_keys[:, None] == design_keys).to(y)
        noise = (train_Yvar + JITTER + row_variances).diag()
        self._fixed_covariance = noise + self._is_replicate * design_variances
        numeric_coordinates = coordinates[:, : layout.numeric_count]
        self._centered_coordinates = numeric_coordinates - numeric_coordinates.mean(0)

        # With each parameter's contribution to each pair precomputed, a GP is one matrix product.
        differences = coordinates.T.unsqueeze(1) - coordinates.T.unsqueeze(2)
        self._squared_distances = y.new_zeros(layout.feature_count, n * n).index_add_(
            0, layout.coordinate_owners, differences.square_().flatten(1), alpha=5
        )
        self._gram_matrices = y.new_zeros(layout.feature_count + layout.numeric_count + 1, n * n)
        index_chunks = layout.feature_owners.split(BASIS_CHUNK_SIZE)
        for indices, chunk in zip(index_chunks, basis.T.split(BASIS_CHUNK_SIZE), strict=True):
            outer_products = chunk.unsqueeze(1) * chunk.unsqueeze(2)
            self._gram_matrices.index_add_(0, indices, outer_products.flatten(1))

    def __len__(self) -> int:
        return len(self._y)

    def compute_log_evidence(self, samples: HyperparameterSamples) -> tuple[Tensor, Tensor]:
        """Compute the log marginal likelihood of `M` samples, up to a constant.

        Returns:
            The `M` log evidences, and the `M` estimated output scales (factors on all variances).
        """
        parameters = samples.log_parameters.exp()
        covariance = self._compute_covariance(parameters, samples.nugget_fractions)[0]
        factor, error_codes = torch.linalg.cholesky_ex(covariance)
        residuals = self._compute_residuals(samples.mean_slopes)
        whitened = torch.linalg.solve_triangular(factor, residuals, upper=False)
        data_fit = whitened.square().sum((1, 2))
        output_scale = self._estimate_output_scale(data_fit)
        if self._integrates_output_scale:
            data_fit = (OUTPUT_SCALE_PSEUDO_COUNT + len(self)) * output_scale.log()
        log_evidence = -factor.diagonal(dim1=1, dim2=2).log().sum(1) - data_fit / 2
        is_valid = error_codes == 0
        return log_evidence.where(is_valid, FAILED_LOG_EVIDENCE), output_scale.where(is_valid, 1.0)

    def compute_gradient(self, samples: HyperparameterSamples) -> Tensor:
        """Compute the `M x (T + 1)` gradient of the log evidence in `samples.log_parameters`."""
        parameters = samples.log_parameters.exp()
        covariance, matern, matern_decay = self._compute_covariance(
            parameters, samples.nugget_fractions
        )
        inverse_cholesky = compute_inverse_cholesky(covariance)
        whitened = inverse_cholesky @ self._compute_residuals(samples.mean_slopes)
        alpha = inverse_cholesky.mT @ whitened
        scaled_alpha = alpha / self._estimate_output_scale(whitened.square().sum(1, keepdim=True))
        # Twice the gradient in the covariance `K`: `alpha alpha^T / output_scale - K^-1`.
        adjoint = torch.baddbmm(
            scaled_alpha * alpha.mT, inverse_cholesky.mT, inverse_cholesky, alpha=-1
        )
        noise_gradient = adjoint.diagonal(dim1=1, dim2=2) @ self._has_inferred_noise
        adjoint = adjoint.flatten(1)
        nugget_gradient = adjoint @ self._is_replicate.view(-1, 1)
        gradients = [
            (adjoint * matern_decay) @ self._squared_distances.T / -6,
            adjoint @ self._gram_matrices.T,
            (adjoint * matern).sum(1, keepdim=True) / parameters[:, -2:-1],
            noise_gradient.unsqueeze(-1).lerp(nugget_gradient, samples.nugget_fractions),
        ]
        return torch.cat(gradients, dim=-1) * parameters / 2

    def _compute_covariance(
        self, parameters: Tensor, nugget_fractions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the covariance of the outcomes.

        Args:
            parameters: The `M x (T + 1)` kernel parameters and residual variances.
            nugget_fractions: The `M x 1` fractions of the latter that replicates share.

        Returns:
            The `M x n x n` covariances, their `M x n^2` Matérn term, and -6 times the derivative of
            that term in `r^2`, where `r` is `sqrt(5)` times the scaled distance.
        """
        n = len(self)
        r_squared = parameters[:, : self._feature_count] @ self._squared_distances
        r = r_squared.sqrt()
        exponential = r.neg().exp_().mul_(parameters[:, -2:-1])
        matern_decay = r.add_(1).mul_(exponential)
        matern = torch.addcmul(matern_decay, r_squared, exponential, value=1 / 3)
        basis_variances = parameters[:, self._feature_count : -2]
        covariance = torch.addmm(matern, basis_variances, self._gram_matrices).view(-1, n, n)
        nugget = parameters[:, -1:] * nugget_fractions
        noise = (parameters[:, -1:] - nugget) * self._has_inferred_noise
        covariance.add_(self._fixed_covariance).addcmul_(nugget.unsqueeze(-1), self._is_replicate)
        covariance.diagonal(dim1=1, dim2=2).add_(noise)
        return covariance, matern, matern_decay

    def _estimate_output_scale(self, squared_mahalanobis: Tensor) -> Tensor:
        """Estimate the output scales from the residuals' squared norms, of any shape."""
        if not self._integrates_output_scale:
            return torch.ones_like(squared_mahalanobis)
        pseudo_count = OUTPUT_SCALE_PSEUDO_COUNT
        return (pseudo_count + squared_mahalanobis) / (pseudo_count + len(self))

    def _compute_residuals(self, mean_slopes: Tensor) -> Tensor:
        """Compute the `M x n x 1` residuals of prior means with `M x numeric_count` slopes."""
        return (self._y - mean_slopes @ self._centered_coordinates.T).unsqueeze(-1)
