"""The parametric families within which `mkdip` optimizes a prior.

A state is a dict of the tensors that specify one distribution of a family. Optimization steps are
in local coordinates, in which 1 is about one standard deviation of that distribution. The search is
therefore invariant to the units of the parameters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from scipy.special import gammaincinv
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import draw_midpoint_sobol
from botorch_mocu.priors.prior import build_distribution

State = dict[str, Tensor]

# The locations and scales of the initial scan, four per decade. They cover physical SI quantities.
SCAN_MAGNITUDES = 10 ** torch.arange(-40, 40.1, 0.25, dtype=torch.float64)
MIN_POSITIVE_SAMPLE = 1e-300  # Keeps log densities finite when a sample underflows.
MAX_BETA_SAMPLE = 1 - 1e-16  # Does the same for a probability that rounds to 1.
DIRICHLET_DISPERSION_EXPONENT = -6  # Makes a total concentration of 1e10 count as a point mass.
MAX_REPORTED_NAMES = 30  # Keeps error messages short.


@cache
def _get_uniform_samples(n: int, d: int) -> Tensor:
    """Return `n x d` fixed quasi-random uniform samples."""
    return draw_midpoint_sobol(n, d, 0, torch.device("cpu"))


@cache
def _get_normal_samples(n: int, d: int) -> Tensor:
    """Return `n x d` fixed quasi-random normal samples whose first two moments are exact."""
    samples = torch.special.ndtri(_get_uniform_samples(n, d))
    factor = torch.linalg.cholesky(samples.T @ samples / n)
    return torch.linalg.solve_triangular(factor, samples.T, upper=False).T


def _transform_to_gamma(concentration: Tensor, uniforms: Tensor) -> Tensor:
    """Map `n x d` uniforms to gamma samples of rate 1 whose means equal the `d` concentrations."""
    samples = torch.from_numpy(gammaincinv(concentration.numpy(), uniforms.numpy()))
    samples = samples.clamp_min(MIN_POSITIVE_SAMPLE)
    return samples * (concentration / samples.mean(0))


def _create_ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float64)


class Family(ABC):
    """A family of priors of a parameter vector.

    Attributes:
        kind: The key of the distribution in `build_distribution`.
        names: The names of the parameters; for a Dirichlet or a normal-Wishart prior, of the
            variables that the parameters describe.
        num_parameters: The length of the parameter vector.
        num_coordinates: The length of an optimization step.
    """

    kind: str
    num_parameters: int
    num_coordinates: int

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def get_index(self, name: int | str) -> int:
        """Return the index of a variable that is given by name or by index."""
        if isinstance(name, int) and 0 <= name < len(self.names):
            return name
        if name not in self.names:
            names = self.names[:MAX_REPORTED_NAMES]
            raise InputError(f"There is no variable {name!r}. There are: {names}.")
        return self.names.index(name)  # type: ignore[arg-type]

    def export_state(self, state: State) -> tuple[str, State]:
        """Return the `kind` and the parameters of the `MKDIPrior` that equals `state`."""
        return self.kind, state

    def build_distribution(self, state: State) -> Any:
        """Build the PyTorch distribution that `state` specifies."""
        return build_distribution(self.kind, state)

    def compute_log_density(self, state: State, samples: Tensor) -> Tensor:
        """Compute the `n` log densities of `n x num_parameters` samples."""
        return self.build_distribution(state).log_prob(samples).reshape(len(samples), -1).sum(-1)

    def compute_entropy(self, state: State) -> Tensor:
        """Compute the scalar entropy of the prior."""
        return self.build_distribution(state).entropy().sum()

    @abstractmethod
    def create_initial_state(self) -> State:
        """Create the state at which the search starts."""

    def estimate_initial_state(self, data: Tensor) -> State:
        """Create the state at which the search starts, given `n x ...` observations."""
        return self.create_initial_state()

    @abstractmethod
    def compute_dispersions(self, state: State) -> Tensor:
        """Compute a positive measure of each variable's spread, to detect a degenerate prior."""

    @abstractmethod
    def apply_step(self, state: State, step: Tensor) -> State:
        """Return the state at the `num_coordinates` local coordinates `step` from `state`."""

    @abstractmethod
    def draw_samples(self, state: State, n: int) -> Tensor:
        """Draw `n x num_parameters` quasi-random samples from fixed base samples."""

    def list_rescaled_states(
        self, state: State, axis: int, n: int
    ) -> tuple[list[State], Tensor] | None:
        """List the states in which one location or scale is varied over `SCAN_MAGNITUDES`.

        Args:
            state: The current state.
            axis: The index of the location or scale.
            n: The number of samples of each state.

        Returns:
            The `S` states and their `S x n x num_parameters` samples, or None after the last axis.
        """
        return None

    def compute_model_entropy(self, state: State) -> Tensor | None:
        """Compute `E H[p(x | theta)]` of the conjugate model, if there is one."""
        return None

    def compute_log_likelihood(self, state: State, data: Tensor) -> Tensor | None:
        """Compute `E mean log p(x | theta)` of `n x ...` data, if there is a conjugate model."""
        return None


class Normal(Family):
    """Multivariate normal priors with a full covariance matrix."""

    kind = "multivariate-normal"

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.d = len(names)
        self.num_parameters = self.d
        self._subdiagonal_indices = tuple(torch.tril_indices(self.d, self.d, -1))
        self.num_coordinates = 2 * self.d + len(self._subdiagonal_indices[0])

    def export_state(self, state: State) -> tuple[str, State]:
        if self.num_parameters > 1:
            return self.kind, state
        return "normal", {"loc": state["loc"][0], "scale": state["scale_tril"][0, 0]}

    def create_initial_state(self) -> State:
        return {"loc": 0 * _create_ones(self.d), "scale_tril": _create_ones(self.d).diag()}

    def apply_step(self, state: State, step: Tensor) -> State:
        shift, stretch, shear = step.tensor_split([self.d, 2 * self.d])
        update = (stretch / 2).exp().diag().index_put(self._subdiagonal_indices, shear / 2)
        factor = state["scale_tril"]
        return state | {"loc": state["loc"] + factor @ shift, "scale_tril": factor @ update}

    def compute_dispersions(self, state: State) -> Tensor:
        return state["scale_tril"].diagonal()

    def draw_samples(self, state: State, n: int) -> Tensor:
        return state["loc"] + _get_normal_samples(n, self.d) @ state["scale_tril"].T

    def list_rescaled_states(
        self, state: State, axis: int, n: int
    ) -> tuple[list[State], Tensor] | None:
        if axis >= 2 * self.d:
            return None
        shifts, stretches = self._list_affine_maps(state, axis)
        locs = state["loc"] + shifts
        factors = state["scale_tril"] * stretches.unsqueeze(-1)
        states = [
            state | {"loc": loc, "scale_tril": factor}
            for loc, factor in zip(locs, factors, strict=True)
        ]
        return states, locs.unsqueeze(1) + _get_normal_samples(n, self.d) @ factors.mT

    def _list_affine_maps(self, state: State, axis: int) -> tuple[Tensor, Tensor]:
        """List `S x d` shifts and stretches. Axis `2 i` shifts variable `i`; the next scales it."""
        index, is_stretch = divmod(axis, 2)
        values = SCAN_MAGNITUDES if is_stretch else torch.cat([SCAN_MAGNITUDES, -SCAN_MAGNITUDES])
        stretches = _create_ones(len(values), self.d)
        shifts = torch.zeros_like(stretches)
        if is_stretch:
            stretches[:, index] = values / state["scale_tril"][index].norm()
        else:
            shifts[:, index] = values
        return shifts, stretches


class LogNormal(Family):
    """Independent log-normal priors.

    Attributes:
        log_entropy_indices: The scale parameters, for which the entropy is that of their log.
    """

    kind = "log-normal"
    log_entropy_indices: Sequence[int] = ()

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.num_parameters = len(names)
        self.num_coordinates = 2 * len(names)

    def export_state(self, state: State) -> tuple[str, State]:
        return self.kind, {name: value.squeeze(0) for name, value in state.items()}

    def create_initial_state(self) -> State:
        ones = _create_ones(self.num_parameters)
        return {"loc": 0 * ones, "scale": ones / 2}

    def apply_step(self, state: State, step: Tensor) -> State:
        shift, stretch = step.view(2, -1)
        log_sd = state["scale"]
        return {"loc": state["loc"] + log_sd * shift, "scale": log_sd * (stretch / 2).exp()}

    def compute_entropy(self, state: State) -> Tensor:
        entropy = super().compute_entropy(state)
        return entropy - self._compute_mean_log(state)[list(self.log_entropy_indices)].sum()

    def compute_dispersions(self, state: State) -> Tensor:
        return self.build_distribution(state).entropy().exp()

    def draw_samples(self, state: State, n: int) -> Tensor:
        return (state["loc"] + state["scale"] * _get_normal_samples(n, self.num_parameters)).exp()

    def list_rescaled_states(
        self, state: State, axis: int, n: int
    ) -> tuple[list[State], Tensor] | None:
        if axis >= self.num_parameters:
            return None
        samples = self.draw_samples(state, n)
        factors = _create_ones(len(SCAN_MAGNITUDES), self.num_parameters)
        factors[:, axis] = SCAN_MAGNITUDES / samples[:, axis].median()
        states = [self._rescale_state(state, factor) for factor in factors]
        return states, samples * factors.unsqueeze(1)

    def _compute_mean_log(self, state: State) -> Tensor:
        """Compute the `num_parameters` expected logs."""
        return state["loc"]

    def _rescale_state(self, state: State, factor: Tensor) -> State:
        """Return the prior of the parameters multiplied by `num_parameters` factors."""
        return state | {"loc": state["loc"] + factor.log()}


class Gamma(LogNormal):
    """Independent gamma priors."""

    kind = "gamma"

    def create_initial_state(self) -> State:
        ones = _create_ones(self.num_parameters)
        return {"concentration": 2 * ones, "rate": 2 * ones}

    def apply_step(self, state: State, step: Tensor) -> State:
        shift, stretch = step.view(2, -1)
        concentration = state["concentration"] * (-stretch).exp()
        mean = state["concentration"] / state["rate"]
        mean = mean * (shift / state["concentration"].clamp_min(1).sqrt()).exp()
        return {"concentration": concentration, "rate": concentration / mean}

    def draw_samples(self, state: State, n: int) -> Tensor:
        uniforms = _get_uniform_samples(n, self.num_parameters)
        return _transform_to_gamma(state["concentration"], uniforms) / state["rate"]

    def _compute_mean_log(self, state: State) -> Tensor:
        return state["concentration"].digamma() - state["rate"].log()

    def _rescale_state(self, state: State, factor: Tensor) -> State:
        return state | {"rate": state["rate"] / factor}


class Dirichlet(Family):
    """Priors of the joint probabilities of discrete variables, the last one varying fastest."""

    kind = "dirichlet"

    def __init__(
        self, names: Sequence[str], level_counts: Sequence[int], total_concentration: float | None
    ) -> None:
        """
        Args:
            names: The names of the variables.
            level_counts: The number of levels of each.
            total_concentration: The fixed sum of the concentrations, or None to optimize it.
        """
        super().__init__(names)
        self.level_counts = tuple(level_counts)
        self.total_concentration = total_concentration
        self.num_parameters = math.prod(level_counts)
        self.num_coordinates = self.num_parameters + (total_concentration is None)

    def create_initial_state(self) -> State:
        total = self.total_concentration or self.num_parameters
        return {"concentration": _create_ones(self.num_parameters) * total / self.num_parameters}

    def get_concentration_table(self, state: State) -> Tensor:
        """Return the concentrations, with the shape `level_counts`."""
        return state["concentration"].view(self.level_counts)

    def apply_step(self, state: State, step: Tensor) -> State:
        alpha = state["concentration"]
        logits = alpha.log() + step[: self.num_parameters] / alpha.clamp_min(1).sqrt()
        probabilities = logits.softmax(0)
        total = self.total_concentration or alpha.sum() * (-step[-1]).exp()
        return {"concentration": probabilities * total}

    def draw_samples(self, state: State, n: int) -> Tensor:
        uniforms = _get_uniform_samples(n, self.num_parameters)
        gammas = _transform_to_gamma(state["concentration"], uniforms)
        return (gammas / gammas.sum(-1, keepdim=True)).clamp_min(MIN_POSITIVE_SAMPLE)

    def compute_dispersions(self, state: State) -> Tensor:
        return state["concentration"].sum().view(1) ** DIRICHLET_DISPERSION_EXPONENT

    def compute_model_entropy(self, state: State) -> Tensor:
        return compute_expected_entropy(state["concentration"])

    def compute_log_likelihood(self, state: State, data: Tensor) -> Tensor:
        """Compute `E mean log p(x | theta)` of `n x len(names)` levels of the variables."""
        alpha = self.get_concentration_table(state)
        data = data.reshape(len(data), -1)
        counts = data.new_tensor(self.level_counts)
        if data.shape[1] != len(counts) or ((data % 1 != 0) | (data < 0) | (data >= counts)).any():
            raise InputError(
                f"Each row of data must be non-negative integers below {self.level_counts}."
            )
        return alpha[tuple(data.long().T)].digamma().mean() - alpha.sum().digamma()


def compute_expected_entropy(alpha: Tensor) -> Tensor:
    """Compute the expected entropy of Dirichlet probabilities, for `alpha` of any shape."""
    total = alpha.sum()
    return (total + 1).digamma() - (alpha / total * (alpha + 1).digamma()).sum()


class Beta(Dirichlet):
    """Priors of the probability that one binary variable is 1."""

    def __init__(self, names: Sequence[str], total_concentration: float | None) -> None:
        super().__init__(names, [2], total_concentration)

    def export_state(self, state: State) -> tuple[str, State]:
        concentration0, concentration1 = state["concentration"]
        return "beta", {"concentration0": concentration0, "concentration1": concentration1}

    def draw_samples(self, state: State, n: int) -> Tensor:
        return super().draw_samples(state, n)[:, 1:].clamp_max(MAX_BETA_SAMPLE)

    def compute_log_density(self, state: State, samples: Tensor) -> Tensor:
        return super().compute_log_density(state, torch.cat([1 - samples, samples], dim=-1))


class NormalWishart(Normal):
    """Priors of a Gaussian's mean and precision, with a fixed number of pseudo-observations."""

    kind = "normal-wishart"

    def __init__(self, names: Sequence[str], pseudo_count: float) -> None:
        super().__init__(names)
        self.num_parameters = self.d + self.d**2
        self._pseudo_count = pseudo_count

    def export_state(self, state: State) -> tuple[str, State]:
        return self.kind, state

    def create_initial_state(self) -> State:
        count = self._pseudo_count * _create_ones()
        return super().create_initial_state() | {"count": count, "df": count + self.d + 1}

    def estimate_initial_state(self, data: Tensor) -> State:
        data = data.reshape(len(data), -1)
        if data.shape[1] != self.d:
            raise InputError(f"data must have {self.d} columns, got {data.shape[1]}.")
        sd = data.std(0, correction=0)
        estimates = {"loc": data.mean(0), "scale_tril": sd.where(sd > 0, 1.0).diag()}
        return self.create_initial_state() | estimates

    def apply_step(self, state: State, step: Tensor) -> State:
        return super().apply_step(state, step / self._pseudo_count**0.5)

    def draw_samples(self, state: State, n: int) -> Tensor:
        uniforms = _get_uniform_samples(n, self.d * (self.d + 2)).view(n, -1, self.d)
        degrees_of_freedom = state["df"] - torch.arange(self.d)
        chi_squares = 2 * _transform_to_gamma(degrees_of_freedom / 2, uniforms[:, 0])
        normals = torch.special.ndtri(uniforms[:, 1:])
        return self.build_distribution(state).transform_base_samples(normals, chi_squares)

    def list_rescaled_states(
        self, state: State, axis: int, n: int
    ) -> tuple[list[State], Tensor] | None:
        rescaled = super().list_rescaled_states(state, axis, n)
        if rescaled is None:
            return None
        shifts, stretches = (values.unsqueeze(1) for values in self._list_affine_maps(state, axis))
        mean, precision = self.draw_samples(state, n).tensor_split([self.d], dim=-1)
        covariance_factors = (stretches.unsqueeze(-1) * stretches.unsqueeze(-2)).flatten(-2)
        mean = state["loc"] + shifts + (mean - state["loc"]) * stretches
        return rescaled[0], torch.cat([mean, precision / covariance_factors], dim=-1)

    def compute_model_entropy(self, state: State) -> Tensor:
        log_determinant = self.build_distribution(state).mean_log_determinant
        return (self.d * math.log(2 * math.pi * math.e) - log_determinant) / 2

    def compute_log_likelihood(self, state: State, data: Tensor) -> Tensor:
        data = data.reshape(len(data), -1)
        z = torch.linalg.solve_triangular(state["scale_tril"], (data - state["loc"]).T, upper=False)
        excess_squares = z.square().sum(0).mean() + self.d / state["count"] - self.d
        return -self.compute_model_entropy(state) - excess_squares / 2
