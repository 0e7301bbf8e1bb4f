"""Laplace's approximation to a GP's evidence, integrated over its hyperparameters."""

import math

import torch
from botorch.models.model import Model
from gpytorch.constraints import GreaterThan
from torch import Tensor

# Caps a log hyperparameter's posterior sd, which is otherwise infinite at a plateau or saddle.
MAX_POSTERIOR_SD = 3.0
# For the Hessian: near the cube root of float64's epsilon, between truncation and rounding error.
FINITE_DIFFERENCE_STEP = 1e-5
# Optimizers stop just short of a bound, so one within this distance may be active.
ACTIVE_BOUND_TOLERANCE = 1e-3
# In nats. The quadratic model is unreliable far from the fit, so its predicted gain is capped.
MAX_GAIN_PER_PARAMETER = 2.0
# Keeps the log finite where the predicted mode lies far outside the bounds.
MIN_TRUNCATED_MASS = 1e-3
# Avoids a division by zero where a constraint's transform saturates.
MIN_TRANSFORM_DERIVATIVE = 1e-300

_UNCONSTRAINED = GreaterThan(-math.inf, transform=None)


def compute_log_likelihood(gp: Model) -> Tensor:
    """Compute the scalar log marginal likelihood of the transformed targets, in eval mode."""
    # In eval mode the inputs are already transformed, and `forward` still returns the prior.
    (train_X,) = gp.train_inputs
    return gp.likelihood(gp.forward(train_X), train_X).log_prob(gp.train_targets)


@torch.enable_grad()
def compute_laplace_log_evidence(gp: Model) -> Tensor:
    """Integrate a quadratic model of the log posterior, with positive parameters in log space.

    The fit is not a mode in these coordinates and may lie on a bound, so the expansion keeps its
    linear term and the Gaussian is truncated at the bounds.

    Args:
        gp: A fitted single-output GP in eval mode and float64. Its parameters are overwritten.

    Returns:
        The scalar log evidence of its transformed targets.
    """
    hyperparameters = _HyperparameterVector(gp)
    estimate = hyperparameters.get_coordinates()
    if len(estimate) == 0:
        return compute_log_likelihood(gp).detach()
    log_joint, gradients = hyperparameters.compute_log_joint(estimate)
    gradient = gradients.sum(0)
    lower, upper = hyperparameters.get_bounds()
    curvatures, axes = _decompose_hessian(hyperparameters, estimate, gradients, upper)
    covariance = axes / curvatures @ axes.T
    sd = covariance.diagonal().sqrt()

    is_at_lower = (estimate - lower < ACTIVE_BOUND_TOLERANCE) & (gradient < 0)
    is_at_upper = (upper - estimate < ACTIVE_BOUND_TOLERANCE) & (gradient > 0)
    is_at_bound = is_at_lower | is_at_upper
    free_gradient = gradient.where(~is_at_bound, 0.0)
    gain_to_mode = free_gradient @ covariance @ free_gradient / 2
    gain_to_mode = gain_to_mode.clamp_max(MAX_GAIN_PER_PARAMETER * len(estimate))
    mode = estimate + covariance @ free_gradient
    inner_mass = torch.special.ndtr((upper - mode) / sd) - torch.special.ndtr((lower - mode) / sd)
    # At an active bound, only one tail of the Gaussian is feasible.
    tail_mass = torch.special.erfcx(gradient.abs() * sd / math.sqrt(2)) / 2
    mass = tail_mass.where(is_at_bound, inner_mass.clamp_min(MIN_TRUNCATED_MASS))
    log_volume = (2 * math.pi / curvatures).log().sum() / 2
    return log_joint + gain_to_mode + log_volume + mass.log().sum()


def _decompose_hessian(
    hyperparameters: _HyperparameterVector, estimate: Tensor, gradients: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor]:
    """Eigendecompose the Hessian of the negative log joint, made positive definite.

    Args:
        hyperparameters: The `p` hyperparameters.
        estimate: The `p` coordinates at which to evaluate it.
        gradients: The `2 x p` gradients of the log prior and the log likelihood there.
        upper: The `p` upper bounds of the coordinates.

    Returns:
        The `p` eigenvalues and the `p x p` eigenvectors.
    """
    # GPyTorch's Matérn and RBF kernels have no second derivatives, so difference the gradients.
    step = FINITE_DIFFERENCE_STEP
    steps = torch.full_like(estimate, step).where(estimate + step < upper, -step)
    shifted_gradients = torch.stack(
        [hyperparameters.compute_log_joint(estimate + shift)[1] for shift in steps.diag()], dim=1
    )
    hessians = (gradients.unsqueeze(1) - shifted_gradients) / steps.unsqueeze(-1)
    prior_hessian, likelihood_hessian = (hessians + hessians.mT) / 2
    # The likelihood is bounded, so its convexity is local and must not widen the prior.
    eigenvalues, axes = torch.linalg.eigh(likelihood_hessian)
    curvatures, axes = torch.linalg.eigh(prior_hessian + axes * eigenvalues.relu() @ axes.T)
    return curvatures.clamp_min(MAX_POSTERIOR_SD**-2), axes


class _HyperparameterVector:
    """A GP's `p` trainable hyperparameters as one vector, with the positive ones in log space."""

    def __init__(self, gp: Model) -> None:
        self._gp = gp
        self._raw_parameters = []
        self._constraints = []
        for name, raw_parameter, constraint in gp.named_parameters_and_constraints():
            if raw_parameter.requires_grad and not name.startswith("input_transform"):
                self._raw_parameters.append(raw_parameter)
                self._constraints.append(constraint or _UNCONSTRAINED)
        self._empty = gp.train_targets.new_zeros(0)
        self._is_log = self._flatten([c.lower_bound for c in self._constraints]) >= 0

    def _flatten(self, values: list[Tensor]) -> Tensor:
        """Broadcast one tensor to the shape of each parameter, and concatenate to `p` values."""
        vectors = [
            value.to(raw_parameter).expand_as(raw_parameter).flatten()
            for value, raw_parameter in zip(values, self._raw_parameters, strict=True)
        ]
        return torch.cat([self._empty, *vectors])

    def _convert_to_coordinates(self, values: list[Tensor]) -> Tensor:
        """Convert one constrained tensor for each parameter to `p` coordinates."""
        vector = self._flatten(values).detach()
        return vector.log().where(self._is_log, vector)

    def _get_constrained_values(self) -> list[Tensor]:
        pairs = zip(self._constraints, self._raw_parameters, strict=True)
        return [constraint.transform(raw_parameter) for constraint, raw_parameter in pairs]

    def _differentiate_scalar(self, value: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient for each raw parameter, or None if `value` is independent of it."""
        if not value.requires_grad:
            return (None,) * len(self._raw_parameters)
        return torch.autograd.grad(value, self._raw_parameters, allow_unused=True)

    def get_coordinates(self) -> Tensor:
        """Return the `p` current coordinates."""
        return self._convert_to_coordinates(self._get_constrained_values())

    def get_bounds(self) -> tuple[Tensor, Tensor]:
        """Return the `p` lower and `p` upper bounds of the coordinates."""
        return (
            self._convert_to_coordinates([c.lower_bound for c in self._constraints]),
            self._convert_to_coordinates([c.upper_bound for c in self._constraints]),
        )

    def compute_log_joint(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Set the hyperparameters, and compute the log of likelihood times prior.

        A hyperparameter without a prior has a flat one in these coordinates.

        Args:
            coordinates: The `p` coordinates.

        Returns:
            The scalar log density, and the `2 x p` gradients of the log prior and log likelihood.
        """
        values = coordinates.exp().where(self._is_log, coordinates)
        chunks = values.split([raw_parameter.numel() for raw_parameter in self._raw_parameters])
        for raw_parameter, constraint, chunk in zip(
            self._raw_parameters, self._constraints, chunks, strict=True
        ):
            raw_parameter.data = constraint.inverse_transform(chunk.view_as(raw_parameter))
        zero = self._empty.sum()
        log_prior = zero
        for _, module, prior, closure, _ in self._gp.named_priors():
            log_prior = log_prior + prior.log_prob(closure(module)).sum()
        log_likelihood = compute_log_likelihood(self._gp)

        # The gradient of the sum holds each constraint transform's elementwise derivative.
        value_sum = self._flatten(self._get_constrained_values()).sum()
        raw_gradients = [
            self._differentiate_scalar(scalar) for scalar in (log_prior, log_likelihood, value_sum)
        ]
        has_prior = self._flatten([zero + (gradient is not None) for gradient in raw_gradients[0]])
        log_jacobian_gradient = has_prior * self._is_log
        prior_gradient, likelihood_gradient, transform_derivative = (
            self._flatten([zero if gradient is None else gradient for gradient in gradients])
            for gradients in raw_gradients
        )
        gradients = torch.stack([prior_gradient, likelihood_gradient])
        gradients = gradients / transform_derivative.clamp_min(MIN_TRANSFORM_DERIVATIVE)
        gradients = gradients * values.where(self._is_log, 1.0)
        gradients[0] += log_jacobian_gradient
        log_joint = (log_likelihood + log_prior).detach() + log_jacobian_gradient @ coordinates
        return log_joint, gradients
