"""The MAP objective of a GP's hyperparameters, with closed-form gradients."""

import torch
from botorch.exceptions import ModelFittingError
from torch import Tensor

from botorch_mocu.models.gp.specs import GPSpec
from botorch_mocu.numerics.optimize import minimize_in_box

# With up to this many observations, local optima are common and restarts are cheap.
MAX_MULTISTART_OBSERVATIONS = 200
# Added to the log noise at the start: under diffuse priors, a noiseless start tends to interpolate.
NOISY_START_LOG_OFFSET = 3.0
# Added to the log lengthscales in a further start, which reaches smoother optima.
SMOOTH_START_LOG_OFFSET = 1.0
# Far above any plausible estimate; it only prevents overflow in a line search.
MAX_LOG_HYPERPARAMETER = 20.0
# GPyTorch stores bounds in float32, which may round them up by less than this factor.
LOWER_BOUND_MARGIN = 1.000001
# The relative decrease of the objective at which L-BFGS-B stops. Smaller costs more iterations.
OBJECTIVE_TOLERANCE = 1e-8


class NegativeLogPosterior:
    """The negative log of likelihood times prior, as a function of `p` log hyperparameters.

    Their order is: the `d` lengthscales; the output scale and the trend variance, if any; the noise
    variance, if it is inferred. The constant mean has a closed form, so it is profiled out.
    """

    def __init__(
        self,
        X: Tensor,
        trend_features: Tensor | None,
        y: Tensor,
        fixed_noise: Tensor | None,
        spec: GPSpec,
    ) -> None:
        """
        Args:
            X: The `n x d` normalized inputs.
            trend_features: The `n x k` features of the trend, if `spec` has one.
            y: The `n` standardized outcomes.
            fixed_noise: Their `n x 1` noise variances, or None to infer the noise.
            spec: The kernel structure and hyperpriors.
        """
        self._X = X
        self._spec = spec
        self._fixed_noise = None if fixed_noise is None else fixed_noise[:, 0]
        self._y_and_ones = torch.stack([y, torch.ones_like(y)], dim=-1)
        self._trend_gram = None if trend_features is None else trend_features @ trend_features.T
        hyperpriors = [spec.lengthscale] * X.shape[1]
        if spec.outputscale is not None:
            hyperpriors.append(spec.outputscale)
        if spec.trend is not None:
            hyperpriors.append(spec.trend.variance)
        if fixed_noise is None:
            hyperpriors.append(spec.noise)
        log_mean, log_sd, lower_bound = X.new_tensor(hyperpriors).T
        self._prior_log_mode = log_mean - log_sd.square()
        self._prior_precision = log_sd.pow(-2)
        self._log_lower_bound = (lower_bound * LOWER_BOUND_MARGIN).log()
        self._mean_constant = X.new_zeros(())  # The optimum for the latest hyperparameters.

    def find_map_estimate(self) -> tuple[Tensor, Tensor]:
        """Minimize the objective, and return the scalar mean and the `p` hyperparameters."""
        log_upper_bound = self._X.new_tensor(MAX_LOG_HYPERPARAMETER)
        results = [
            minimize_in_box(
                self, start, self._log_lower_bound, log_upper_bound, None, ftol=OBJECTIVE_TOLERANCE
            )
            for start in self._list_starting_points()
        ]
        best_log_hyperparameters, _ = min(results, key=lambda result: result[1])
        self(best_log_hyperparameters)  # Sets `_mean_constant`.
        return self._mean_constant, best_log_hyperparameters.exp()

    def _list_starting_points(self) -> list[Tensor]:
        if not self._spec.has_diffuse_priors:
            return [self._prior_log_mode]
        n, d = self._X.shape
        noisy_start = self._prior_log_mode.clone()
        if self._fixed_noise is None:
            noisy_start[-1] += NOISY_START_LOG_OFFSET
        if n > MAX_MULTISTART_OBSERVATIONS:
            return [noisy_start]
        smooth_start = noisy_start.clone()
        smooth_start[:d] += SMOOTH_START_LOG_OFFSET
        return [noisy_start, smooth_start, self._prior_log_mode]

    def _compute_correlation(self, squared_distances: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `n x n` correlations `k(r^2)` and `-2 dk / d(r^2)`. May overwrite `r^2`."""
        if self._spec.is_rbf:
            correlation = squared_distances.mul_(-0.5).exp_()
            return correlation, correlation
        scaled_distances = (5 * squared_distances).sqrt_()
        exponential = (-scaled_distances).exp_()
        decay = scaled_distances.add_(1).mul_(exponential)
        correlation = torch.addcmul(decay, squared_distances, exponential, value=5 / 3)
        return correlation, decay.mul_(5 / 3)

    @torch.no_grad()
    def __call__(self, log_hyperparameters: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the scalar objective and its gradient at `p` log hyperparameters."""
        n, d = self._X.shape
        hyperparameters = log_hyperparameters.exp()
        scaled_X = self._X / hyperparameters[:d]
        squared_X = scaled_X.square()
        norms = squared_X.sum(-1)
        squared_distances = torch.addmm(norms + norms.unsqueeze(-1), scaled_X, scaled_X.T, alpha=-2)
        stationary, decay = self._compute_correlation(squared_distances.clamp_min_(0))
        scaled_terms = []  # The covariance terms that are proportional to a hyperparameter.
        if self._spec.outputscale is not None:
            stationary = stationary * hyperparameters[d]
            decay = decay * hyperparameters[d]
            scaled_terms.append(stationary)
        if self._trend_gram is None:
            covariance = stationary.clone()
        else:
            trend = self._trend_gram * hyperparameters[d + 1]
            scaled_terms.append(trend)
            covariance = stationary + trend
        noise = hyperparameters[-1] if self._fixed_noise is None else self._fixed_noise
        covariance.diagonal().add_(noise)

        cholesky_factor, error_code = torch.linalg.cholesky_ex(covariance)
        if error_code:
            raise ModelFittingError("The kernel matrix is not positive definite.")
        precision = torch.cholesky_inverse(cholesky_factor)
        solutions = precision @ self._y_and_ones
        solution_sums = solutions.sum(0)
        self._mean_constant = solution_sums[0] / solution_sums[1]  # Generalized least squares.
        alpha = solutions[:, 0] - self._mean_constant * solutions[:, 1]
        sensitivity = precision.addr_(alpha, alpha, alpha=-1)  # 2 d(objective) / d(covariance)

        weighted = sensitivity * decay
        gradients = [weighted.sum(0) @ squared_X - (weighted @ scaled_X * scaled_X).sum(0)]
        gradients += [(sensitivity * term).sum().view(1) / 2 for term in scaled_terms]
        if self._fixed_noise is None:
            gradients.append(sensitivity.trace() * hyperparameters[-1:] / 2)
        prior_offset = log_hyperparameters - self._prior_log_mode
        prior_gradient = prior_offset * self._prior_precision
        quadratic_form = alpha @ self._y_and_ones[:, 0] + prior_gradient @ prior_offset
        objective = quadratic_form / 2 + cholesky_factor.diagonal().log().sum()
        # Without the division by `n`, the optimizer's first step would reach a bound.
        return objective / n, (torch.cat(gradients) + prior_gradient) / n
