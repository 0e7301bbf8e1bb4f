"""The objective and the constraints near one prior, and the trust-region subproblem there.

Expectations without a closed form are averages over fixed samples of the current prior, which are
importance-weighted to nearby priors. A user's function therefore needs no gradient, and is called
once per iterate.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from botorch_mocu.numerics.optimize import limit_blas_threads
from botorch_mocu.priors.families import Family, State
from botorch_mocu.priors.statements import Statement

NUM_SAMPLES = 8192  # Trades the error of sampled expectations against the time of each iterate.
NEGLIGIBLE_VIOLATION = 1e-9  # Rounding error, which a large penalty must not amplify.
# The subproblem is scaled down to it, since SLSQP is sensitive to scaling.
MAX_INITIAL_PENALTY = 10
SLSQP_BASE_ITERATIONS = 40  # Two are added for each coordinate, for the quasi-Newton updates.
SLSQP_TOLERANCE = 1e-11  # Tight, because the entropy is flat near its maximum.


class Objective(NamedTuple):
    """The function to minimize: a closed form, plus the expectation of an integrand.

    Attributes:
        closed_form: Maps a state to a scalar.
        integrand: If given, maps `n x num_parameters` samples to `n` values.
    """

    closed_form: Callable[[State], Tensor]
    integrand: Callable[[Tensor], Tensor] | None


class Iterate:
    """A state, with the objective and `K` constrained quantities at it and near it.

    Attributes:
        values: The objective and then the quantities, of shape `1 + K`.
        lower: The `K` lower bounds of the quantities.
        upper: Their `K` upper bounds.
        slacks: The `K` violations of those bounds, in the units of the quantities.
        spreads: The `K` standard deviations of the integrands, or 1 for a dimensionless quantity.
        is_sampled: Whether any value is estimated from samples.
    """

    def __init__(
        self, family: Family, objective: Objective, statements: Sequence[Statement], state: State
    ) -> None:
        self.family = family
        self.objective = objective
        self.statements = statements
        self.state = state
        sampled_indices = [
            i
            for i, statement in enumerate(statements)
            if statement.closed_form(family, state) is None
        ]
        self.is_sampled = bool(sampled_indices) or objective.integrand is not None
        self.spreads = torch.ones(len(statements), dtype=torch.float64)
        if self.is_sampled:
            self._samples = family.draw_samples(state, NUM_SAMPLES)
            self._log_density = family.compute_log_density(state, self._samples)
            if objective.integrand is None:
                integrands = [0 * self._samples[:, 0]]
            else:
                integrands = [objective.integrand(self._samples)]
            for i in sampled_indices:
                integrand = statements[i].integrand(family, self._samples)
                integrands.append(integrand)
                if not ((integrand == 0) | (integrand == 1)).all():
                    self.spreads[i] = integrand.std()
            self._integrands = torch.stack(integrands, dim=-1)
        with torch.no_grad():
            self.values = self.estimate_values(state)
        bounds = [[statement.lower, statement.upper] for statement in statements]
        self.lower, self.upper = torch.tensor(bounds, dtype=torch.float64).view(-1, 2).T
        self.slacks = (self.lower - self.values[1:]).relu() + (self.values[1:] - self.upper).relu()

    def estimate_values(self, state: State) -> Tensor:
        """Estimate the `1 + K` values at a nearby `state`, differentiably."""
        cost = self.objective.closed_form(state)
        expectations = iter(())
        if self.is_sampled:
            log_ratios = self.family.compute_log_density(state, self._samples) - self._log_density
            expectations = iter(log_ratios.softmax(0) @ self._integrands)
            cost = cost + next(expectations)
        values = [cost]
        for statement in self.statements:
            value = statement.closed_form(self.family, state)
            values.append(next(expectations) if value is None else value)
        return torch.stack(values)

    def apply_step(self, step: Tensor) -> Iterate:
        """Return the iterate at the `num_coordinates` local coordinates `step`."""
        state = self.family.apply_step(self.state, step)
        return Iterate(self.family, self.objective, self.statements, state)

    def compute_penalized_objective(self, slack_scales: Tensor, penalty: float) -> float:
        """Add `penalty` times the slacks, divided by `K` `slack_scales`, to the objective."""
        violation = (self.slacks / slack_scales - NEGLIGIBLE_VIOLATION).relu().sum()
        value = self.values[0] + penalty * violation
        return value.nan_to_num(torch.inf, torch.inf, torch.inf).item()

    def solve_subproblem(
        self, slack_scales: Tensor, penalty: float, radius: float
    ) -> tuple[Tensor, Tensor]:
        """Minimize the penalized objective near this state, by SLSQP with slack variables.

        Args:
            slack_scales: The `K` positive numbers that normalize the slacks.
            penalty: The cost of a normalized slack of 1.
            radius: The bound on each local coordinate, which keeps importance weights reliable.

        Returns:
            The `num_coordinates` step, and the `K` absolute Lagrange multipliers.
        """
        # The decision vector `x` is the step, followed by the slacks in units of the objective.
        step_size = self.family.num_coordinates
        constraint_count = len(slack_scales)
        value_scales = torch.cat([slack_scales.new_ones(1), slack_scales])
        value_offsets = torch.cat([self.values[:1], 0 * slack_scales])

        @lru_cache(1)
        def build_graph(x_bytes: bytes) -> tuple[Tensor, Tensor]:
            step = torch.tensor(np.frombuffer(x_bytes)[:step_size], requires_grad=True)
            values = self.estimate_values(self.family.apply_step(self.state, step))
            return step, (values - value_offsets) / value_scales

        @lru_cache(1)
        def compute_jacobian(x_bytes: bytes) -> np.ndarray:
            step, values = build_graph(x_bytes)
            rows = [torch.autograd.grad(value, step, retain_graph=True)[0] for value in values]
            return torch.stack(rows).nan_to_num().numpy()

        def compute_values(x: np.ndarray) -> np.ndarray:
            return build_graph(x.tobytes())[1].detach().numpy()

        # One inequality for each finite bound: sign * (value - bound) + slack >= 0.
        bounds = torch.cat([self.lower / slack_scales, self.upper / slack_scales]).numpy()
        (finite_indices,) = np.isfinite(bounds).nonzero()
        bounds = bounds[finite_indices]
        statement_indices = finite_indices % max(constraint_count, 1)
        signs = np.where(finite_indices < constraint_count, 1.0, -1.0)
        scaled_slacks = self.slacks / slack_scales
        weight = 1 / max(1.0, penalty * float(scaled_slacks.sum()) / MAX_INITIAL_PENALTY)
        slack_matrix = np.eye(constraint_count)[statement_indices] / penalty / weight

        def compute_margins(x: np.ndarray) -> np.ndarray:
            quantities = compute_values(x)[1 + statement_indices]
            return signs * (quantities - bounds) + slack_matrix @ x[step_size:]

        def compute_margin_jacobian(x: np.ndarray) -> np.ndarray:
            jacobian = compute_jacobian(x.tobytes())[1 + statement_indices]
            return np.hstack([signs[:, None] * jacobian, slack_matrix])

        def compute_cost(x: np.ndarray) -> float:
            return weight * compute_values(x)[0] + x[step_size:].sum()

        def compute_cost_gradient(x: np.ndarray) -> np.ndarray:
            return np.append(weight * compute_jacobian(x.tobytes())[0], np.ones(constraint_count))

        constraint = {"type": "ineq", "fun": compute_margins, "jac": compute_margin_jacobian}
        max_iterations = SLSQP_BASE_ITERATIONS + 2 * step_size
        with torch.enable_grad(), limit_blas_threads():
            result = minimize(
                compute_cost,
                np.append(np.zeros(step_size), weight * penalty * scaled_slacks.numpy()),
                jac=compute_cost_gradient,
                method="SLSQP",
                bounds=[(-radius, radius)] * step_size + [(0, None)] * constraint_count,
                constraints=[constraint] if constraint_count else [],
                options={"maxiter": max_iterations, "ftol": SLSQP_TOLERANCE},
            )
        multipliers = np.bincount(statement_indices, signs * result.multipliers, constraint_count)
        return torch.from_numpy(result.x[:step_size]), torch.from_numpy(multipliers / weight).abs()
