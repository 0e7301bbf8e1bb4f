"""Morphotropic phase boundaries from a Landau free energy, after Xue et al. (2016).

That study's measurements are not public. These systems are simulated, and are not real ceramics.
"""

import torch
from botorch.models.model import Model
from torch import Tensor
from torch.distributions import Distribution, Normal

from botorch_mocu.decision import DesignProblem
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import fork_seeded_rng
from botorch_mocu.priors import Formula, Knowledge, NoiseLevel, Range, mkdip
from botorch_mocu.support.checks import check_matrix

# Prior ranges of the quadratic formula's coefficients, in K. They are deliberately wide.
_QUADRATIC_RANGES = {
    "w1": (-120, 0),
    "w2": (-160, 0),
    "c": (330, 430),
    "w2_u": (-25, 25),
    "w2_v": (-25, 25),
    "c_u": (-25, 25),
    "c_v": (-25, 25),
}
# Prior ranges of the linear formula, in K. Its slope also has to absorb the curvature.
_LINEAR_RANGES = {"w2": (-160, -40), "c": (330, 430), "c_u": (-25, 25)}
# The initial bracket of the boundary temperature, in K. The upper end exceeds every Curie point.
_TEMPERATURE_BRACKET = (-200.0, 500.0)
# Bisection steps, which shrink that bracket to under 1e-12 K.
_NUM_BISECTION_STEPS = 50
# The compositions that can be measured. The first and the last determine the cost.
_COMPOSITIONS = (0.0, 0.5, 1.0)


# A pickled model that was fitted with `LandauBoundary.knowledge` refers to this function by name.
def _quadratic(x: dict, w1: Tensor, w2: Tensor, c: Tensor, **sensitivities: Tensor) -> Tensor:
    """Evaluate a quadratic in the composition whose slope and intercept are linear in `u`, `v`.

    Args:
        x: The input columns "x", "u" and "v". All tensors broadcast against each other.
        w1: The quadratic coefficient.
        w2: The slope at `u = v = 0`.
        c: The intercept at `u = v = 0`.
        **sensitivities: The derivatives `w2_u`, `w2_v`, `c_u` and `c_v`.

    Returns:
        The boundary temperatures, with the broadcast shape.
    """
    slope = w2 + sensitivities["w2_u"] * x["u"] + sensitivities["w2_v"] * x["v"]
    baseline = w1 * x["x"] ** 2 + slope * x["x"] + c
    return baseline + sensitivities["c_u"] * x["u"] + sensitivities["c_v"] * x["v"]


def _compute_min_free_energy(alpha: Tensor, beta: Tensor, gamma: float) -> Tensor:
    """Minimise `alpha P^2 / 2 + beta P^4 / 4 + gamma P^6 / 6` over `P`, elementwise."""
    discriminant = (beta**2 - 4 * alpha * gamma).clamp_min(0)
    p_squared = ((discriminant.sqrt() - beta) / (2 * gamma)).relu()
    return alpha * p_squared / 2 + beta * p_squared**2 / 4 + gamma * p_squared**3 / 6


class LandauBoundary:
    r"""The temperature, in K, at which the tetragonal and rhombohedral phases are equally stable.

    An input is `(x, u, v)`: a composition from 0 to 1, and two descriptors of the system from -1
    to 1. They determine the Curie temperature and the fourth-order anisotropy. The boundary is
    solved from the free energy, so it is only approximately quadratic in `x`.

    Attributes:
        names: The names of the three inputs.
        bounds: Their `2 x 3` bounds.
        noise_sd: The standard deviation of a measurement, in K.
    """

    names = ("x", "u", "v")
    noise_sd = 2.0

    def __init__(self, seed: int = 0) -> None:
        """Sample the sensitivities of the free energy to the descriptors, with `seed`."""
        generator = torch.Generator().manual_seed(seed)
        self._sensitivities = 2 * torch.rand(3, 3, generator=generator, dtype=torch.float64) - 1
        self.bounds = torch.tensor([[0, -1, -1], [1, 1, 1]], dtype=torch.float64)

    def energy_gap(self, X: Tensor, temperature: Tensor) -> Tensor:
        """Compute the free energy of the tetragonal phase minus that of the rhombohedral phase.

        Args:
            X: A `... x 3` tensor of inputs.
            temperature: `...` temperatures, in K.

        Returns:
            `...` differences, which are positive where the rhombohedral phase is stable.
        """
        x = X[..., 0]
        descriptors = torch.cat([torch.ones_like(X[..., :1]), X[..., 1:]], dim=-1)
        shifts = descriptors @ self._sensitivities.to(X)
        curie_shift, curie_slope_shift, anisotropy_shift = shifts.unbind(-1)
        curie_temperature = 400 + 8 * curie_shift - (50 + 10 * curie_slope_shift) * x
        alpha = (temperature - curie_temperature) / 100
        anisotropy = -(0.03 + (0.04 + 0.01 * anisotropy_shift) * x + 0.05 * x**2)
        # Along [111], the anisotropic terms are 1/3 and 1/9 of their values along [100].
        tetragonal = _compute_min_free_energy(alpha, 1 + anisotropy, 0.2 + 0.15)
        rhombohedral = _compute_min_free_energy(alpha, 1 + anisotropy / 3, 0.2 + 0.15 / 9)
        return tetragonal - rhombohedral

    def __call__(self, X: Tensor) -> Tensor:
        """Solve for the `...` noiseless boundary temperatures of `... x 3` inputs by bisection."""
        lower, upper = (torch.full_like(X[..., 0], bound) for bound in _TEMPERATURE_BRACKET)
        for _ in range(_NUM_BISECTION_STEPS):
            midpoint = (lower + upper) / 2
            is_rhombohedral = self.energy_gap(X, midpoint) > 0
            lower = midpoint.where(is_rhombohedral, lower)
            upper = upper.where(is_rhombohedral, midpoint)
        return upper

    def knowledge(self) -> list[Knowledge]:
        """Return the quadratic formula of Qian et al. (2023), with wide ranges, and the noise.

        The formula matches the simulator almost exactly, which real knowledge seldom does.
        """
        formula = Formula(_quadratic, _QUADRATIC_RANGES)  # type: ignore[arg-type]
        return [formula, NoiseLevel(self.noise_sd)]

    def rough_knowledge(self) -> list[Knowledge]:
        """Return a misspecified formula, which is linear in `x` and ignores `v`."""
        return [Formula("c + c_u * u + w2 * x", dict(_LINEAR_RANGES))]  # type: ignore[arg-type]

    def knowledge_from(self, X: Tensor, y: Tensor) -> tuple[list[Knowledge], Tensor, Tensor]:
        """Build the coefficients' prior with `mkdip` from half of the data, as in Qian et al.

        Args:
            X: An `n x 3` tensor of inputs.
            y: The `n` measured temperatures.

        Returns:
            The knowledge, and the held-out rows of `X` and `y` to fit a model on.
        """

        def build_likelihood(samples: Tensor, X: Tensor) -> Distribution:
            """Build the `S x n` outcome distribution of `S x 7` coefficients at `n x 3` inputs."""
            coefficients = dict(zip(_QUADRATIC_RANGES, samples.T.unsqueeze(-1), strict=True))
            inputs = dict(zip(self.names, X.T, strict=True))
            return Normal(_quadratic(inputs, **coefficients), self.noise_sd)

        ranges = [Range(*bounds, of=name) for name, bounds in _QUADRATIC_RANGES.items()]
        num_prior_rows = max(len(y) // 2, 1)
        result = mkdip(
            "normal",
            ranges,
            names=list(_QUADRATIC_RANGES),
            data=(X, y),
            likelihood=build_likelihood,
            beta=num_prior_rows / (num_prior_rows + 1),  # Gives each row's log likelihood weight 1.
        )
        formula = Formula(_quadratic, {tuple(_QUADRATIC_RANGES): result.prior})
        return [formula, NoiseLevel(self.noise_sd)], result.held_out[0], result.held_out[1]


class VerticalBoundaryDesign(DesignProblem):
    r"""Select the system and composition to measure, to find the steepest phase boundary.

    The actions are the systems, and the cost is minus the temperature range that the boundary
    spans between compositions 0 and 1. The models are posterior samples of a fitted regression,
    so refit it and rebuild the problem after a few measurements.
    """

    def __init__(
        self, model: Model, systems: Tensor, noise_sd: float, num_samples: int = 2048, seed: int = 0
    ) -> None:
        """Sample the boundary temperatures of all experiments.

        Args:
            model: A fitted model that predicts the boundary temperature at `(x, *system)`.
            systems: The `A x (d - 1)` descriptors of the candidate systems.
            noise_sd: The standard deviation of a measurement.
            num_samples: The number of posterior samples, `K`.
            seed: The seed of those samples.
        """
        systems = check_matrix("systems", systems)
        compositions = systems.new_tensor(_COMPOSITIONS).repeat(len(systems)).unsqueeze(-1)
        descriptors = systems.repeat_interleave(len(_COMPOSITIONS), dim=0)
        self.experiments = torch.cat([compositions, descriptors], dim=-1)
        self.noise_sd = noise_sd
        with fork_seeded_rng(seed, systems.device), torch.no_grad():
            samples = model.posterior(self.experiments).rsample(torch.Size([num_samples]))
        self.prior = samples[..., 0]

    def cost(self, models: Tensor) -> Tensor:
        """Compute the `K x A` negated temperature ranges from `K x E` boundary temperatures."""
        temperatures = models.unflatten(1, (-1, len(_COMPOSITIONS)))
        return -(temperatures[..., -1] - temperatures[..., 0]).abs()

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the distribution of a `d`-dim experiment's temperature under `K x E` models."""
        (indices,) = (self.experiments == experiment).all(-1).nonzero(as_tuple=True)
        if len(indices) == 0:
            raise InputError(f"experiment {experiment.tolist()} is not a row of experiments.")
        return Normal(models[:, indices[0]], self.noise_sd)
