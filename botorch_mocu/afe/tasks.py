"""Linear and logistic regression on many candidate descriptors at once."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from botorch_mocu.afe.screening import MIN_DIVISOR, ResidualScreen, standardize_rows

# A relative loss below this is an exact fit: smaller differences are rounding error.
EXACT_LOSS = 1e-12
# The assumed probability of a wrong label. Without it, distant rows would set the boundary.
LABEL_NOISE_RATE = 0.03
# The L2 penalty that keeps logistic coefficients finite on separable data.
RIDGE_PENALTY = 1e-3
# Newton iterations for a reported logistic model, which should have converged.
FINAL_NEWTON_STEPS = 40
# Newton iterations for ranking candidates, where speed matters more than convergence.
RANKING_NEWTON_STEPS = 7
# The largest change of a standardized coefficient in one Newton step; it prevents divergence.
MAX_NEWTON_STEP = 8
# The floor on IRLS weights, so that confidently classified rows still count in screening.
MIN_IRLS_WEIGHT = 0.02
# The clip on IRLS working residuals, which limits the influence of misclassified rows.
MAX_WORKING_RESIDUAL = 4
# The clip on logits in the IRLS working response, beyond which probabilities are saturated.
MAX_WORKING_LOGIT = 6
# The arguments of `torch.logspace` for the classifier's shrinkage factors: 20 per decade.
SHRINKAGE_GRID = (-3, 0, 61)


class Task(ABC):
    """A supervised learning task. Losses are relative: the constant model has a loss of 1."""

    def __init__(self, y: Tensor) -> None:
        """Store the `n` target values `y`."""
        self.y = y

    @abstractmethod
    def compute_losses(self, context: Tensor, candidates: Tensor) -> Tensor:
        """Compute the loss of the context together with each candidate.

        Args:
            context: The `k x n` values of the descriptors that are already in the model.
            candidates: The `N x n` values of the candidate descriptors.

        Returns:
            The `N` relative losses.
        """

    @abstractmethod
    def build_screen(self, context: Tensor, incumbent: Tensor | None) -> ResidualScreen:
        """Build a least-squares approximation of `compute_losses`.

        Args:
            context: The `k x n` values of the descriptors that are already in the model.
            incumbent: The `(k + 1) x n` values of the best descriptors, to linearize around.

        Returns:
            The screen for a descriptor that is added to `context`.
        """

    @abstractmethod
    def compute_data_cost(self, loss: float, slope_count: int, constant_count: int = 0) -> float:
        """Approximate the negative log Bayes factor of a fit against the constant model."""

    @abstractmethod
    def compute_error(self, predictions: Tensor) -> float:
        """Compute the RMSE of `n` predictions, or the error rate of `n` logits."""

    @abstractmethod
    def estimate_shrinkage_factor(self, predictions: Tensor, baseline: Tensor) -> float:
        """Estimate the weight of a formula against the constant model.

        Args:
            predictions: The formula's `n` out-of-fold predictions.
            baseline: The constant model's `n` out-of-fold predictions.

        Returns:
            A weight in `[0, 1]`. It is 0 if the formula is not significantly better.
        """

    @abstractmethod
    def _solve_coefficients(self, design: Tensor) -> Tensor:
        """Fit the `p` coefficients of a `p x n` design matrix."""

    def compute_loss(self, descriptors: Tensor) -> float:
        """Compute the relative loss of `k x n` descriptors; `inf` if any value is not finite."""
        if not descriptors.isfinite().all():
            return math.inf
        if not len(descriptors):
            return 1.0
        return float(self.compute_losses(descriptors[:-1], descriptors[-1:]))

    def fit_coefficients(
        self, descriptors: Tensor, has_intercept: bool = True, sqrt_weights: Tensor | None = None
    ) -> tuple[Tensor, float]:
        """Fit the linear predictor.

        Args:
            descriptors: The `k x n` unscaled descriptor values.
            has_intercept: If false, the intercept is fixed at 0.
            sqrt_weights: The square roots of the `n` row weights, for regression only.

        Returns:
            The `k` slopes of the unscaled descriptors, and the intercept.
        """
        intercept_indicator = float(has_intercept)
        magnitudes = descriptors.abs().amax(-1)
        scaled = descriptors / magnitudes.unsqueeze(-1)
        centers = scaled.mean(-1) * intercept_indicator
        centered = scaled - centers[:, None]
        spreads = centered.abs().mean(-1).clamp_min(MIN_DIVISOR)
        intercept_row = torch.full_like(self.y, intercept_indicator)[None]
        design = torch.cat([intercept_row, centered / spreads[:, None]])
        if sqrt_weights is None:
            coefficients = self._solve_coefficients(design)
        else:
            weighted_task = type(self)(self.y * sqrt_weights)
            coefficients = weighted_task._solve_coefficients(design * sqrt_weights)
        scaled_slopes = coefficients[1:] / spreads
        intercept = float(coefficients[0] - scaled_slopes @ centers) * intercept_indicator
        return scaled_slopes / magnitudes, intercept

    def _is_significantly_better(self, predictions: Tensor, baseline: Tensor) -> bool:
        """Test whether `n` predictions have a lower MSE than `baseline` by one standard error."""
        gains = ((baseline - self.y).square() - (predictions - self.y).square()) / self.y.var()
        return bool(gains.mean() > gains.std() / len(gains) ** 0.5)


class RegressionTask(Task):
    """Least squares. The relative loss is `1 - R^2`."""

    def build_screen(self, context: Tensor, incumbent: Tensor | None) -> ResidualScreen:
        return ResidualScreen.from_target(standardize_rows(self.y), context)

    def compute_losses(self, context: Tensor, candidates: Tensor) -> Tensor:
        screen = self.build_screen(context, None)
        return screen.unexplained_fraction * screen.compute_relative_losses(candidates)

    def compute_data_cost(self, loss: float, slope_count: int, constant_count: int = 0) -> float:
        # Approximates Zellner's g-prior on the slopes, with g at its optimum.
        n = len(self.y)
        degrees_of_freedom = max(0, n - 1 - slope_count - constant_count / 2)
        log_loss = math.log(max(loss, EXACT_LOSS))
        return degrees_of_freedom / 2 * log_loss + slope_count / 2 * math.log(n)

    def compute_error(self, predictions: Tensor) -> float:
        return float((predictions - self.y).square().mean().sqrt())

    def estimate_shrinkage_factor(self, predictions: Tensor, baseline: Tensor) -> float:
        clipped = predictions.clamp(self.y.min(), self.y.max())
        return float(self._is_significantly_better(clipped, baseline))

    def _solve_coefficients(self, design: Tensor) -> Tensor:
        return torch.linalg.pinv(design.T) @ self.y


class ClassificationTask(Task):
    """Logistic regression on labels 0 and 1, with label noise.

    The loss is the relative deviance, which ranks candidates more stably than accuracy.
    """

    @property
    def _label_entropy(self) -> Tensor:
        """The constant model's log loss per row."""
        positive_rate = self.y.mean()
        return torch.special.entr(positive_rate) + torch.special.entr(1 - positive_rate)

    def build_screen(self, context: Tensor, incumbent: Tensor | None) -> ResidualScreen:
        if incumbent is None:
            return ResidualScreen.from_target(self.y, context)
        # One step of iteratively reweighted least squares (IRLS) emphasizes the decision boundary.
        logits = self._fit_logits(incumbent[:-1], incumbent[-1:])[0]
        p = logits.sigmoid()
        weights = (p * (1 - p)).clamp_min(MIN_IRLS_WEIGHT)
        residuals = ((self.y - p) / weights).clamp(-MAX_WORKING_RESIDUAL, MAX_WORKING_RESIDUAL)
        working_response = logits.clamp(-MAX_WORKING_LOGIT, MAX_WORKING_LOGIT) + residuals
        return ResidualScreen.from_target(working_response, context, weights.sqrt())

    def compute_losses(self, context: Tensor, candidates: Tensor) -> Tensor:
        margins = self._fit_logits(context, candidates) * (2 * self.y - 1)
        likelihoods = margins.sigmoid() + LABEL_NOISE_RATE * (-margins).sigmoid()
        return (-likelihoods.log().mean(-1) / self._label_entropy).nan_to_num(1.0).clamp_max(1)

    def compute_data_cost(self, loss: float, slope_count: int, constant_count: int = 0) -> float:
        n = len(self.y)
        return n * float(self._label_entropy) * (loss - 1) + slope_count / 2 * math.log(n)

    def compute_error(self, predictions: Tensor) -> float:
        return float(((predictions > 0) != self.y.bool()).double().mean())

    def estimate_shrinkage_factor(self, predictions: Tensor, baseline: Tensor) -> float:
        # Platt scaling: smoothed labels keep the calibrated probabilities away from 0 and 1.
        class_counts = torch.stack([(1 - self.y).sum(), self.y.sum()])
        smoothed_labels = (self.y * class_counts[1] + 1) / (class_counts[self.y.long()] + 2)
        factors = torch.logspace(*SHRINKAGE_GRID, dtype=predictions.dtype)
        logits = baseline.lerp(predictions, factors.unsqueeze(-1))
        log_losses = (torch.nn.functional.softplus(logits) - smoothed_labels * logits).sum(-1)
        best_index = log_losses.argmin()
        if not self._is_significantly_better(logits[best_index].sigmoid(), baseline.sigmoid()):
            return 0.0
        return float(factors[best_index])

    def _solve_coefficients(self, design: Tensor, step_count: int = FINAL_NEWTON_STEPS) -> Tensor:
        """Fit `... x p` coefficients to `... x p x n` design matrices by damped Newton steps."""
        y = self.y.to(design)
        ridge = RIDGE_PENALTY * torch.eye(design.shape[-2]).to(design)
        coefficients = torch.zeros_like(design[..., :1])
        for _ in range(step_count):
            p = (coefficients.mT @ design).sigmoid_()
            # As in EM, weight each row by the probability that its label is not noise.
            inlier_likelihoods = (1 - 2 * LABEL_NOISE_RATE) * (1 - (y - p).abs())
            responsibilities = inlier_likelihoods / (inlier_likelihoods + LABEL_NOISE_RATE)
            hessian = (design * (responsibilities * p * (1 - p))) @ design.mT + ridge
            gradient = design @ (responsibilities * (y - p)).mT - ridge @ coefficients
            step = torch.linalg.solve_ex(hessian, gradient)[0]
            damping = (MAX_NEWTON_STEP / step.abs().amax(-2, keepdim=True)).clamp_max(1)
            coefficients = coefficients + step * damping
        return coefficients.squeeze(-1)

    def _fit_logits(self, context: Tensor, candidates: Tensor) -> Tensor:
        """Fit a `k x n` context with each of `N x n` candidates, giving `N x n` logits."""
        sqrt_n = len(self.y) ** 0.5
        common_rows = torch.cat([torch.ones_like(self.y)[None], standardize_rows(context) * sqrt_n])
        candidate_rows = standardize_rows(candidates).unsqueeze(1) * sqrt_n
        design = torch.cat(
            [common_rows.float().expand(len(candidates), -1, -1), candidate_rows.float()], dim=1
        )
        coefficients = self._solve_coefficients(design, RANKING_NEWTON_STEPS)
        return (coefficients.unsqueeze(-2) @ design).squeeze(-2).double()
