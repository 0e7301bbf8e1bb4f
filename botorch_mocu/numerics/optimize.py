"""Local minimizers: quasi-Newton in a box, Levenberg-Marquardt and pattern search."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

from botorch_mocu.numerics.linalg import unsqueeze_like

# Levenberg-Marquardt damping, relative to the diagonal: the first step is nearly Gauss-Newton.
_INITIAL_DAMPING = 1e-2
# The damping falls after an accepted step, and rises faster after a rejected one to avoid cycles.
_DAMPING_DECREASE = 5
_DAMPING_INCREASE = 8
# The decay of pattern search's momentum step. Higher values give longer steps along a valley.
_MOMENTUM_DECAY = 0.8

_get_threadpool_controller = cache(ThreadpoolController)


def limit_blas_threads() -> AbstractContextManager:
    """Limit OpenBLAS to one thread, since SciPy's idle threads would compete with PyTorch's."""
    return _get_threadpool_controller().select(internal_api="openblas").limit(limits=1)


class LinearBounds(NamedTuple):
    """The constraints `lower <= matrix @ x <= upper` on each row `x` of an `n x d` variable."""

    matrix: Tensor  # r x d
    lower: Tensor  # r
    upper: Tensor  # r


def _to_scipy_constraints(linear_bounds: LinearBounds, num_rows: int) -> list[LinearConstraint]:
    """Replicate `linear_bounds` for the `num_rows` rows of a flattened variable."""
    matrix, lower, upper = (part.cpu().numpy() for part in linear_bounds)
    matrix = np.kron(np.eye(num_rows), matrix)
    lower = np.tile(lower, num_rows)
    upper = np.tile(upper, num_rows)
    # SLSQP expects equalities and inequalities in separate objects.
    is_equality = lower == upper
    return [
        LinearConstraint(matrix[mask], lower[mask], upper[mask])
        for mask in (is_equality, ~is_equality)
        if mask.any()
    ]


def minimize_in_box(
    function: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    lower: Tensor,
    upper: Tensor,
    linear_bounds: LinearBounds | None = None,
    **options: float,
) -> tuple[Tensor, float]:
    """Minimize `function` with L-BFGS-B, or with SLSQP if there are `linear_bounds`.

    Args:
        function: Returns the scalar value and its gradient, of the shape of `start`.
        start: The initial point: of any shape, or `n x d` with `linear_bounds`.
        lower: The lower bounds, broadcastable to `start`.
        upper: The upper bounds, broadcastable to `start`.
        linear_bounds: Linear constraints on each row.
        options: The options of `scipy.optimize.minimize`.

    Returns:
        The minimizer, of the shape of `start`, and its value.
    """

    def evaluate_flat(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(start.new_tensor(x).view_as(start))
        return value.item(), gradient.flatten().cpu().numpy()

    x0, flat_lower, flat_upper = (
        tensor.expand_as(start).flatten().cpu().numpy() for tensor in (start, lower, upper)
    )
    method = "L-BFGS-B"
    constraints = []
    if linear_bounds is not None:
        method = "SLSQP"
        constraints = _to_scipy_constraints(linear_bounds, len(start))
    with limit_blas_threads():
        result = minimize(
            evaluate_flat,
            x0,
            method=method,
            jac=True,
            bounds=Bounds(flat_lower, flat_upper),
            constraints=constraints,
            options=options,
        )
    return start.new_tensor(result.x).view_as(start), result.fun


class _Iterate(NamedTuple):
    """The state of `P` Levenberg-Marquardt runs, with Jacobian `J` and residuals `r`."""

    cost: Tensor  # P: the sum of squares, or `inf` if `J` or `r` is not finite
    x: Tensor  # P x k
    gram: Tensor  # P x k x k: `J^T J`
    gradient: Tensor  # P x k: `J^T r`


def solve_least_squares(
    function: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    max_iterations: int,
    tolerance: float = 1e-6,
    max_step: float = torch.inf,
) -> tuple[Tensor, Tensor]:
    """Solve a nonlinear least-squares problem by Levenberg-Marquardt, from `P` starts at once.

    Args:
        function: Maps `P x k` points to `P x n` residuals and their `P x n x k` Jacobians. A step
            to a point where either is not finite is rejected.
        start: The `P x k` initial points.
        max_iterations: The maximum number of steps.
        tolerance: Stop when no predicted relative decrease of the cost exceeds this.
        max_step: The maximum change of any coordinate in one step.

    Returns:
        The `P x k` solutions and their `P` sums of squares.
    """

    def evaluate_iterate(x: Tensor) -> _Iterate:
        residuals, jacobian = function(x)
        gram = jacobian.mT @ jacobian
        gradient = (residuals.unsqueeze(1) @ jacobian)[:, 0]
        # The second term propagates a non-finite Jacobian to the cost.
        cost = residuals.square().sum(1) + 0 * gram.sum((1, 2))
        return _Iterate(cost.nan_to_num(torch.inf, torch.inf), x, gram, gradient)

    current = evaluate_iterate(start)
    damping = start.new_full((len(start), 1), _INITIAL_DAMPING)
    for _ in range(max_iterations):
        cost, x, gram, gradient = current
        ridge = damping * gram.diagonal(dim1=1, dim2=2) + torch.finfo(x.dtype).tiny ** 0.5
        step = torch.linalg.solve_ex(gram + ridge.diag_embed(), gradient).result.nan_to_num(0, 0, 0)
        if not ((step * gradient).sum(1) > tolerance * cost).any():
            break
        step = step / (step.abs().amax(1, keepdim=True) / max_step).clamp_min(1)
        trial = evaluate_iterate(x - step)
        is_better = trial.cost < cost
        current = _Iterate._make(
            new.where(unsqueeze_like(is_better, new), old)
            for new, old in zip(trial, current, strict=True)
        )
        damping = torch.where(
            is_better.unsqueeze(1), damping / _DAMPING_DECREASE, damping * _DAMPING_INCREASE
        )
    return current.x, current.cost


def run_pattern_search(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    bounds: Tensor,
    initial_step: float,
    num_iterations: int,
) -> tuple[Tensor, Tensor]:
    """Minimize `B` functions in a box without derivatives. They may be non-smooth or infinite.

    Args:
        function: Maps `B x n x d` points to `B x n` values.
        start: The `B x d` initial points.
        bounds: The `2 x d` box.
        initial_step: The first step size, as a fraction of each side of the box.
        num_iterations: The number of iterations.

    Returns:
        The `B x d` minimizers and their `B` values.
    """
    x = start
    value = function(start.unsqueeze(1))[:, 0]
    d = start.shape[1]
    step_size = torch.full_like(x[:, :1], initial_step)
    rows = torch.arange(len(x), device=x.device)
    generator = torch.Generator().manual_seed(0)
    momentum = torch.zeros_like(x)
    for iteration in range(num_iterations):
        basis = torch.eye(d).to(x)
        if iteration % 2 and d > 1:  # A random rotation, to follow oblique ridges.
            basis = torch.linalg.qr(torch.randn(d, d, generator=generator, device="cpu").to(x)).Q
        steps = torch.cat([basis, -basis]) * (bounds[1] - bounds[0]) * step_size.unsqueeze(-1)
        if d > 1:
            steps = torch.cat([steps, momentum.unsqueeze(1)], dim=1)
        trials = (x.unsqueeze(1) + steps).clamp(bounds[0], bounds[1])
        best_value, best_index = function(trials).min(1)
        is_better = (best_value < value).unsqueeze(-1)
        next_x = trials[rows, best_index].where(is_better, x)
        momentum = _MOMENTUM_DECAY * momentum + next_x - x
        x = next_x
        value = value.minimum(best_value)
        step_size = step_size.where(is_better, step_size / 2)
    return x, value
