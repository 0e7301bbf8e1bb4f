"""The robust linear filter of an uncertain stochastic differential equation (Zhao et al., 2020)."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from botorch_mocu.decision import Belief, DesignProblem
from botorch_mocu.exceptions import InputError
from botorch_mocu.support.checks import check_count, check_matrix

# The limit on `times` multiplied by the state dimension. Memory is quadratic in it, and time cubic.
MAX_SIGNAL_SIZE = 4000
# Gauss-Hermite nodes per parameter. Three integrate polynomials up to degree 5 exactly.
_MIN_NODES_PER_PARAMETER = 3

# The published prior means and standard deviations of the rates k10, k12 and k21, per hour.
_DRUG_RATE_PRIORS = ((0.2, 0.01), (0.5, 0.1), (0.25, 0.02))
_DRUG_DIFFUSION = 0.1  # The published coefficient of each compartment's Wiener process.
_DRUG_DOSE = 10  # The published initial amount in the blood.
_DRUG_NOISE_SD = 0.2  # The published standard deviation of a blood measurement.
_DRUG_DURATION = 10  # The published observation period, in hours.


class _Dynamics(NamedTuple):
    """The discretised signal process under `K` models."""

    transitions: Tensor  # `K x T x s x s`: the transition matrix over each lag.
    second_moments: Tensor  # `K x T x s x s`: `E[Y(t) Y(t)']` at each time.

    def iterate_models(self) -> Iterator[_Dynamics]:
        """Yield the dynamics of each model, with `K = 1`."""
        return map(_Dynamics, self.transitions.split(1), self.second_moments.split(1), strict=True)


class FilterDesign(DesignProblem):
    r"""Select the parameter to measure, to minimise the error of a linear filter.

    The signal follows `dY = drift(parameters) Y dt + diffusion dW` from a fixed initial state. It
    is observed as `X = observation Y` plus white noise at `T` times. An action is the flattened
    matrix that maps all of `X` to all of `Y`. Its cost is the squared error of `Y`, averaged over
    times and components. Experiment `i` observes parameter `i` exactly. All moments are exact.

    Example:
        >>> belief = FilterDesign.two_compartments().belief()
        >>> belief.mocu(), belief.expected_remaining_mocu(), belief.update(2, 0.27).mocu()
    """

    repeatable = False
    reveals_unknowns = True

    def __init__(
        self,
        drift: Callable[[Tensor], Tensor],
        prior: Sequence[Distribution],
        diffusion: Tensor,
        start: Tensor,
        observation: Tensor,
        noise_sd: float,
        step: float,
        times: int,
    ) -> None:
        r"""Define the problem.

        Args:
            drift: Maps `K x p` parameters to `K x s x s` drift matrices.
            prior: One distribution per parameter.
            diffusion: The `s x w` diffusion matrix.
            start: The `s`-dim state at time 0.
            observation: The `m x s` observation matrix.
            noise_sd: The standard deviation of the observation noise.
            step: The time between observations. The first is at time 0.
            times: The number of observation times, `T`.
        """
        self.drift = drift
        self.prior = list(prior)
        self.start = start.double().flatten()
        state_size = len(self.start)
        self.observation = check_matrix("observation", observation, state_size)
        self.diffusion = check_matrix("diffusion, transposed", diffusion.T, state_size).T
        if not (noise_sd > 0 and step > 0):
            raise InputError(f"noise_sd and step must be positive, got {noise_sd} and {step}.")
        if check_count("times", times, minimum=2) * state_size > MAX_SIGNAL_SIZE:
            raise InputError(
                f"times multiplied by the state dimension must be at most {MAX_SIGNAL_SIZE}, "
                f"got {times} x {state_size}."
            )
        self.noise_sd = noise_sd
        self.step = step
        self.times = times
        self.experiments = torch.arange(len(self.prior)).to(self.start).unsqueeze(-1)

    @classmethod
    def two_compartments(cls, step: float = 0.05, device: torch.device | None = None) -> Self:
        """Create the pharmacokinetic model of a drug in blood and tissue over 10 hours.

        Only the blood is observed. The parameters are the rates k10 (elimination), k12 (blood to
        tissue) and k21 (tissue to blood).

        Args:
            step: The time between observations, in hours.
            device: The device of the problem's tensors.

        Returns:
            The problem.
        """
        prior_parameters = torch.tensor(_DRUG_RATE_PRIORS, dtype=torch.float64, device=device)
        identity = torch.eye(2).to(prior_parameters)
        return cls(
            drift=_build_two_compartment_drift,
            prior=[Normal(mean, sd) for mean, sd in prior_parameters],
            diffusion=_DRUG_DIFFUSION * identity,
            start=_DRUG_DOSE * identity[0],
            observation=identity[:1],
            noise_sd=_DRUG_NOISE_SD,
            step=step,
            times=round(_DRUG_DURATION / step) + 1,
        )

    def belief(self, num_samples: int = 125, seed: int = 0) -> Belief:
        """Create the prior on a Gauss-Hermite grid.

        Args:
            num_samples: The budget of grid points, raised to give each parameter three nodes.
            seed: The seed of the `Belief`. The grid is deterministic.

        Returns:
            The prior, with an empty history.
        """
        min_samples = _MIN_NODES_PER_PARAMETER ** len(self.experiments)
        return super().belief(max(num_samples, min_samples), seed)

    def _compute_dynamics(self, models: Tensor) -> _Dynamics:
        """Discretise the differential equation exactly under `K x p` models."""
        drift = self.drift(models)
        s = len(self.start)
        # Van Loan's block exponential gives the transition and the process noise of one step.
        blocks = drift.new_zeros(len(models), 2 * s, 2 * s)
        blocks[:, :s, :s] = -drift
        blocks[:, s:, s:] = drift.mT
        blocks[:, :s, s:] = self.diffusion @ self.diffusion.T
        blocks = torch.linalg.matrix_exp(self.step * blocks)
        transition_power = blocks[:, None, s:, s:].mT
        process_noise = transition_power @ blocks[:, None, :s, s:]
        # Repeated squaring doubles the number of lags in each iteration.
        transitions = torch.eye(s).to(transition_power).expand_as(transition_power)
        while transitions.shape[1] < self.times:
            transitions = torch.cat([transitions, transition_power @ transitions], dim=1)
            transition_power = transition_power @ transition_power
        transitions = transitions[:, : self.times]
        mean = (transitions @ self.start).unsqueeze(-1)
        propagated_noise = transitions @ process_noise @ transitions.mT
        covariance = propagated_noise.cumsum(1) - propagated_noise
        return _Dynamics(transitions, covariance + mean * mean.mT)

    def _compute_moments(
        self, dynamics: _Dynamics, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the uncentred second moments of a mixture of models.

        Args:
            dynamics: The dynamics of `K` models.
            weights: Their `K` probabilities.

        Returns:
            The scalar `E[Y'Y]`, the `Tm x Ts` matrix `E[X Y']` and the `Tm x Tm` matrix `E[X X']`.
        """
        T, s = dynamics.transitions.shape[1:3]
        H = self.observation
        (indices,) = weights.nonzero(as_tuple=True)
        transitions = dynamics.transitions[indices]
        second_moments = dynamics.second_moments[indices] * weights[indices].view(-1, 1, 1, 1)
        # E[Y(t + lag) Y(t)'] is the transition over the lag times E[Y(t) Y(t)'].
        by_lag = torch.einsum("klab,ktbc->actl", transitions, second_moments)
        # Padding and reshaping shifts row t right by t, from index (t, lag) to (t, t + lag).
        by_time = torch.nn.functional.pad(by_lag, (0, 1)).flatten(2)[..., : T * T].view(s, s, T, T)
        signal_moments = by_time.triu().transpose(0, 1) + by_time.triu(1).mT  # `s x s x T x T`
        cross_moments = torch.einsum("ma,abtu->tmub", H, signal_moments)
        observed_moments = (cross_moments @ H.T).flatten(0, 1).flatten(1)
        identity = torch.eye(len(observed_moments)).to(observed_moments)
        observed_moments = observed_moments + self.noise_sd**2 * identity
        signal_energy = second_moments.diagonal(dim1=2, dim2=3).sum()
        return signal_energy, cross_moments.flatten(0, 1).flatten(1), observed_moments

    def _solve_wiener_filter(
        self, dynamics: _Dynamics, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Factor the normal equations of the optimal linear filter of a mixture of models.

        Args:
            dynamics: The dynamics of `K` models.
            weights: Their `K` probabilities.

        Returns:
            The minimum mean squared error, the `Tm x Tm` Cholesky factor `L` of `E[X X']`, and
            the `Tm x Ts` matrix `L^-1 E[X Y']`.
        """
        signal_energy, cross_moments, observed_moments = self._compute_moments(dynamics, weights)
        cholesky = torch.linalg.cholesky(observed_moments)
        whitened = torch.linalg.solve_triangular(cholesky, cross_moments, upper=False)
        min_error = (signal_energy - whitened.square().sum()) / cross_moments.shape[1]
        return min_error, cholesky, whitened

    def best_action(self, models: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Solve for the robust filter `E[Y X'] E[X X']^-1`.

        Args:
            models: A `K x p` tensor.
            weights: `B x K` probabilities of the models, one posterior per row.

        Returns:
            `B` flattened `Ts x Tm` filter matrices, and their `B` mean squared errors.
        """
        dynamics = self._compute_dynamics(models)
        solutions = [self._solve_wiener_filter(dynamics, row) for row in weights]
        costs, cholesky, whitened = map(torch.stack, zip(*solutions, strict=True))
        filters = torch.linalg.solve_triangular(cholesky.mT, whitened, upper=True).mT
        return filters.flatten(1), costs

    def least_cost(self, models: Tensor) -> Tensor:
        """Compute the `K` minimum mean squared errors of `K x p` models."""
        costs = [
            self._solve_wiener_filter(dynamics, models.new_ones(1))[0]
            for dynamics in self._compute_dynamics(models).iterate_models()
        ]
        return torch.stack(costs)

    def cost(self, models: Tensor, action: Tensor) -> Tensor:  # type: ignore[override]
        """Compute `(E[Y'Y] - 2 tr(G E[X Y']) + tr(G E[X X'] G')) / Ts` for a filter `G`.

        Args:
            models: A `K x p` tensor.
            action: The flattened `Ts x Tm` matrix `G`.

        Returns:
            The `K` mean squared errors.
        """
        G = action.view(self.times * len(self.start), -1)
        gram = G.T @ G
        costs = []
        for dynamics in self._compute_dynamics(models).iterate_models():
            signal_energy, cross_moments, observed_moments = self._compute_moments(
                dynamics, models.new_ones(1)
            )
            cross_term = (G * cross_moments.T).sum()
            costs.append(signal_energy - 2 * cross_term + (gram * observed_moments).sum())
        return torch.stack(costs) / len(G)


def _build_two_compartment_drift(rates: Tensor) -> Tensor:
    """Map `... x 3` rates `(k10, k12, k21)` to `... x 2 x 2` drift matrices."""
    k10, k12, k21 = rates.unbind(-1)
    return torch.stack([-k10 - k12, k21, k12, -k21], dim=-1).unflatten(-1, (2, 2))
