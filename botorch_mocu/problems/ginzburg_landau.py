"""A time-dependent Ginzburg-Landau model of a doped shape-memory alloy.

After Dehghannasiri et al., Comput. Mater. Sci. 129, 311 (2017), which omits several constants. With
the values chosen here, only the trends are meaningful. Stresses and moduli are in GPa.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from botorch.test_functions import SyntheticTestFunction
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import draw_sobol
from botorch_mocu.support.checks import check_count, check_matrix

LANDAU_BETA = -1.7e4  # The published coefficient of `strain^4 / 4`.
LANDAU_GAMMA = 3e7  # The published coefficient of `strain^6 / 6`.
GRADIENT_COEFFICIENT = 25.0  # The published coefficient of `|grad strain|^2 / 2`.
_REFERENCE_TEMPERATURE = 285  # The published temperature, in K.

# The paper omits the remaining physical constants.
_BULK_MODULUS = 140.0  # The stiffness of the dilatational strain.
_SHEAR_MODULUS = 280.0  # The stiffness of the shear strain.
_SOFT_MODULUS = 3.0  # Makes the undoped alloy superelastic at the reference temperature.
_MODULUS_PER_KELVIN = 0.8  # Makes martensite form without a load below 281 K.
_MODULUS_PER_DOPING = 0.02  # Sets how strongly dopants suppress the transformation.
_PRESSURE_PER_DOPING = 1e-4  # Sets the internal stress around a dopant.

# The number of cells in which a concentration counts the dopants: the default grid.
_REFERENCE_AREA = 64**2
# Bounds the memory and time of a simulation, which are quadratic in the size.
_MAX_GRID_SIZE = 512
# Bounds the number of dopant positions. It is four times the largest published concentration.
_MAX_CONCENTRATION = 10_000
# Avoids a division by zero at the zero wave vector, where the numerators vanish too.
_MIN_COMPLIANCE = 1e-300
# The smallest strain bound in the stability limit: about the transformation strain.
_MIN_STRAIN_BOUND = 0.02
# The growth factor in the search for that bound. A coarser one gives needlessly small steps.
_STRAIN_BOUND_GROWTH = 1.02
# Loading steps per unloaded step before a loop, in which the internal stress relaxes.
_LOADING_STEPS_PER_REST_STEP = 50
# The standard deviation of the strain before a quench: well below the transformation strain.
_QUENCH_NOISE_SD = 5e-3
# Converts a loop area from GPa to the paper's units of 1e-6 GPa.
_DISSIPATION_FACTOR = 1e6
# Samples per simulated batch. Trades peak memory against the overhead of each time step.
_SIMULATION_BATCH_SIZE = 256
# The number of coefficients of a cubic in three inputs.
_MIN_SURROGATE_RUNS = 20
# The surrogate's design is stretched by this fraction per side and clamped, to cover the faces.
_DESIGN_MARGIN = 0.1


class HysteresisLoop(NamedTuple):
    """One cycle of loading and unloading of `B` samples."""

    stress: Tensor  #: The `n` applied stresses.
    strain: Tensor  #: The `B x n` mean strains.
    dissipation: Tensor  #: The `B` areas of the loops, in units of 1e-6 GPa.


class DopedAlloy:
    r"""`B` square, periodic samples, each with a strain field that follows a gradient flow.

    Attributes:
        size: The number of cells along a side.
        modulus: The `B x size x size` quadratic coefficient of the Landau energy.

    Example:
        >>> alloy = DopedAlloy(torch.tensor([[25.0, 2.0, 500.0]]))
        >>> alloy.loop().dissipation, DopedAlloy(..., temperature=277.0).twins()
    """

    def __init__(
        self, dopants: Tensor, size: int = 64, temperature: float = 285.0, seed: int = 0
    ) -> None:
        r"""Distribute the dopants and precompute the elastic kernels.

        Args:
            dopants: `B x 3`: the potency, the spread in cells, and the concentration, which is the
                number of dopants in 64 x 64 cells.
            size: The number of cells along a side.
            temperature: In K. Below 281 the undoped alloy turns into martensite without a load.
            seed: The seed of the dopant positions. Those of a higher concentration include those
                of a lower one.
        """
        dopants = check_matrix("dopants", dopants, 3)
        potency, spread, concentration = dopants.T
        is_invalid = (potency < 0) | (spread <= 0)
        is_invalid |= (concentration < 0) | (concentration > _MAX_CONCENTRATION)
        if is_invalid.any():
            raise InputError(
                "dopants must have non-negative potencies, positive spreads, and concentrations "
                f"from 0 to {_MAX_CONCENTRATION}, got {dopants[is_invalid][0].tolist()}."
            )
        if check_count("size", size, minimum=2) > _MAX_GRID_SIZE:
            raise InputError(f"size must be at most {_MAX_GRID_SIZE}, got {size}.")
        self.size = size
        self._seed = seed
        doping_spectrum = self._compute_doping_spectrum(potency, spread, concentration)
        self.modulus = (
            _SOFT_MODULUS
            + _MODULUS_PER_KELVIN * (temperature - _REFERENCE_TEMPERATURE)
            + _MODULUS_PER_DOPING * self._invert_spectrum(doping_spectrum)
        )

        # Compatibility ties the other strains to this one, which makes its energy long-ranged.
        wave_numbers = (2 * math.pi * torch.fft.fftfreq(size, dtype=torch.float64)).to(dopants)
        kx2 = wave_numbers.square()[:, None]
        ky2 = kx2[: size // 2 + 1].T
        compliance = (kx2 + ky2) ** 2 / _BULK_MODULUS + 8 * kx2 * ky2 / _SHEAR_MODULUS
        compliance = compliance.clamp_min(_MIN_COMPLIANCE)
        self._stiffness = GRADIENT_COEFFICIENT * (kx2 + ky2) + (kx2 - ky2) ** 2 / compliance
        coupling = (kx2 - ky2) * (kx2 + ky2) / compliance
        self._internal_stress = self._invert_spectrum(
            coupling * _PRESSURE_PER_DOPING * doping_spectrum / _BULK_MODULUS
        )

    def _compute_doping_spectrum(
        self, potency: Tensor, spread: Tensor, concentration: Tensor
    ) -> Tensor:
        """Convolve random dopant positions with a Gaussian kernel, in Fourier space.

        Args:
            potency: The `B` amplitudes of the kernel.
            spread: Its `B` standard deviations, in cells.
            concentration: The `B` numbers of dopants per `_REFERENCE_AREA`.

        Returns:
            The `B x size x (size // 2 + 1)` real FFT of the doping field.
        """
        size = self.size
        num_dopants = concentration * size**2 / _REFERENCE_AREA
        generator = torch.Generator().manual_seed(self._seed)
        positions = torch.rand(math.ceil(num_dopants.max()), generator=generator)
        cell_indices = (positions * size**2).long().to(num_dopants.device)
        # The last dopant is fractional, so that the field is continuous in the concentration.
        dopant_indices = torch.arange(len(cell_indices)).to(num_dopants)
        occupancy = (num_dopants[:, None] - dopant_indices).clamp(0, 1)
        counts = num_dopants.new_zeros(len(num_dopants), size**2)
        counts.index_add_(1, cell_indices, occupancy)
        squared_offsets = torch.fft.fftfreq(size, 1 / size).to(num_dopants).square()
        squared_distances = squared_offsets[:, None] + squared_offsets
        kernel = (-squared_distances / (2 * spread.view(-1, 1, 1) ** 2)).exp()
        kernel = kernel * (potency / (spread * math.sqrt(2 * math.pi))).view(-1, 1, 1)
        return torch.fft.rfft2(counts.view(-1, size, size)) * torch.fft.rfft2(kernel)

    def _invert_spectrum(self, spectrum: Tensor) -> Tensor:
        """Map a `B x size x (size // 2 + 1)` real FFT to its `B x size x size` field."""
        return torch.fft.irfft2(spectrum, s=(self.size, self.size))

    def energy(self, strain: Tensor, stress: float = 0.0) -> Tensor:
        """Compute the free energy per cell, up to a constant.

        Args:
            strain: A `B x size x size` tensor.
            stress: The applied stress.

        Returns:
            A tensor of `B` energies.
        """
        squared_strain = strain.square()
        elastic_stress = self._invert_spectrum(self._stiffness * torch.fft.rfft2(strain))
        higher_order = LANDAU_BETA / 4 + squared_strain * LANDAU_GAMMA / 6
        landau_energy = squared_strain * (self.modulus / 2 + squared_strain * higher_order)
        elastic_energy = strain * (elastic_stress / 2 - self._internal_stress - stress)
        return (landau_energy + elastic_energy).mean((1, 2))

    def _count_substeps(self, strain: Tensor, max_stress: float, time_step: float) -> int:
        """Count the substeps that keep the explicit Landau term stable.

        Args:
            strain: The `B x size x size` initial strain.
            max_stress: The largest magnitude of the applied stress.
            time_step: The step to subdivide.

        Returns:
            The smallest count for which `substep * curvature <= 2` at every reachable strain.
        """
        if not time_step > 0:
            raise InputError(f"time_step must be positive, got {time_step}.")
        total_stress = max_stress + float(self._internal_stress.abs().max())
        min_modulus = float(self.modulus.min())
        # The strain cannot pass a bound at which the Landau stress exceeds the total stress.
        bound = max(_MIN_STRAIN_BOUND, float(strain.abs().max()))
        while (
            bound * (min_modulus + bound**2 * (LANDAU_BETA + LANDAU_GAMMA * bound**2))
            < total_stress
        ):
            bound *= _STRAIN_BOUND_GROWTH
        nonlinear_curvature = bound**2 * (3 * LANDAU_BETA + 5 * LANDAU_GAMMA * bound**2)
        max_curvature = nonlinear_curvature + float(self.modulus.max())
        return max(1, math.ceil(time_step * max_curvature / 2))

    def relax(self, strain: Tensor, stresses: Tensor, time_step: float) -> tuple[Tensor, Tensor]:
        """Integrate the gradient flow with a semi-implicit spectral scheme.

        The elastic terms are implicit, and steps are subdivided as needed, so the energy cannot
        increase at a fixed load.

        Args:
            strain: The `B x size x size` initial strain.
            stresses: The `n` applied stresses, one per time step.
            time_step: The duration of a step.

        Returns:
            The `B x size x size` final strain, and the `B x n` mean strains before each step.
        """
        num_substeps = self._count_substeps(strain, float(stresses.abs().max()), time_step)
        dt = time_step / num_substeps
        strain_sums = [strain.sum((1, 2))]
        implicit_factor = 1 / (1 + dt * self._stiffness)
        internal_forcing = dt * self._internal_stress
        linear_factor = 1 - dt * self.modulus
        for stress in stresses.tolist():
            for _ in range(num_substeps):
                squared_strain = strain.square()
                explicit_factor = torch.addcmul(
                    linear_factor,
                    squared_strain,
                    squared_strain + LANDAU_BETA / LANDAU_GAMMA,
                    value=-dt * LANDAU_GAMMA,
                )
                explicit_update = torch.addcmul(internal_forcing, strain, explicit_factor)
                spectrum = torch.fft.rfft2(explicit_update.add_(dt * stress))
                strain = self._invert_spectrum(spectrum.mul_(implicit_factor))
            strain_sums.append(spectrum[:, 0, 0].real.clone())
        return strain, torch.stack(strain_sums[:-1], dim=1) / self.size**2

    @torch.no_grad()
    def loop(
        self, peak: float = 0.035, duration: float = 300.0, time_step: float = 0.06
    ) -> HysteresisLoop:
        """Load to a peak stress and unload, at a constant rate.

        Args:
            peak: The maximum stress.
            duration: The duration of the cycle, in relaxation times at a modulus of 1 GPa. A
                faster cycle dissipates more.
            time_step: The maximum time step.

        Returns:
            The stress-strain curves and their dissipation.
        """
        zero_strain = 0 * self.modulus
        time_step /= self._count_substeps(zero_strain, peak, time_step)
        num_loading_steps = max(1, round(duration / time_step / 2))
        ramp = torch.linspace(
            0, peak, num_loading_steps + 1, dtype=torch.float64, device=self.modulus.device
        )
        stress = torch.cat([ramp, ramp.flip(0)[1:]])
        rest_stress = ramp.new_zeros(num_loading_steps // _LOADING_STEPS_PER_REST_STEP + 1)
        initial_strain, _ = self.relax(zero_strain, rest_stress, time_step)
        _, mean_strain = self.relax(initial_strain, stress, time_step)
        area = torch.trapezoid(stress.expand_as(mean_strain), mean_strain)
        return HysteresisLoop(stress, mean_strain, _DISSIPATION_FACTOR * area)

    @torch.no_grad()
    def twins(self, duration: float = 60.0, time_step: float = 0.05) -> Tensor:
        """Simulate the microstructure after a quench without load.

        Args:
            duration: The relaxation period, in relaxation times at a modulus of 1 GPa.
            time_step: The maximum time step.

        Returns:
            The `B x size x size` strain. Martensite twins differ in its sign.
        """
        generator = torch.Generator().manual_seed(self._seed)
        noise = torch.randn(self.size, self.size, generator=generator).to(self.modulus)
        stresses = noise.new_zeros(max(1, round(duration / time_step)))
        initial_strain = (_QUENCH_NOISE_SD * noise).expand_as(self.modulus)
        return self.relax(initial_strain, stresses, time_step)[0]


class GinzburgLandau(SyntheticTestFunction):
    r"""The simulated dissipation as a function of a dopant's potency, spread and concentration.

    It has no gradient, and its exact optimum is unknown.
    """

    dim = 3
    continuous_inds = [0, 1, 2]
    _bounds = [(12.0, 30.0), (0.5, 3.0), (50.0, 2500.0)]
    _check_grad_at_opt = False

    def __init__(
        self,
        size: int = 64,
        duration: float = 300.0,
        noise_std: float | None = None,
        negate: bool = False,
        dtype: torch.dtype = torch.double,
    ) -> None:
        """Configure the simulator.

        Args:
            size: The number of cells along a side of a `DopedAlloy`.
            duration: The duration of its `loop`.
            noise_std: The standard deviation of the observation noise.
            negate: Whether to negate the function.
            dtype: The dtype of the bounds.
        """
        super().__init__(noise_std=noise_std, negate=negate, dtype=dtype)
        self.size = size
        self.duration = duration

    def _evaluate_true(self, X: Tensor) -> Tensor:
        """Simulate the `...` dissipations of `... x 3` dopants."""
        dissipations = [
            DopedAlloy(dopants, self.size).loop(duration=self.duration).dissipation
            for dopants in X.reshape(-1, 3).split(_SIMULATION_BATCH_SIZE)
        ]
        return torch.cat(dissipations).view(X.shape[:-1]).to(X.dtype)

    def surrogate(self, bounds: Tensor, runs: int = 48) -> Callable[..., Tensor]:
        """Fit a cubic in the log inputs to the log dissipation by linear regression.

        Args:
            bounds: The `2 x 3` bounds of the fit. The surrogate clamps its inputs to them.
            runs: The number of simulations, at least 20.

        Returns:
            A function of broadcastable potency, spread and concentration tensors.
        """
        log_bounds = bounds.double().log()
        num_runs = check_count("runs", runs, minimum=_MIN_SURROGATE_RUNS)
        unit_X = draw_sobol(num_runs, 3, 0, log_bounds.device)
        unit_X = ((1 + 2 * _DESIGN_MARGIN) * unit_X - _DESIGN_MARGIN).clamp(0, 1)
        log_Y = self._evaluate_true(log_bounds[0].lerp(log_bounds[1], unit_X).exp()).log()
        coefficients = torch.linalg.pinv(_build_cubic_features(unit_X)) @ log_Y
        return partial(_evaluate_surrogate, log_bounds, coefficients)


def _build_cubic_features(unit_X: Tensor) -> Tensor:
    """Map `... x 3` points in the unit cube to the `... x 20` monomials up to degree 3."""
    factors = [torch.ones_like(unit_X[..., 0]), *(2 * unit_X - 1).unbind(-1)]
    return torch.stack([a * b * c for a, b, c in combinations_with_replacement(factors, 3)], -1)


def _evaluate_surrogate(log_bounds: Tensor, coefficients: Tensor, *inputs: Tensor) -> Tensor:
    """Evaluate the cubic with `2 x 3` log bounds and 20 coefficients at 3 broadcastable inputs."""
    log_X = torch.stack(torch.broadcast_tensors(*inputs), dim=-1).log()
    unit_X = ((log_X - log_bounds[0]) / (log_bounds[1] - log_bounds[0])).clamp(0, 1)
    return (_build_cubic_features(unit_X) @ coefficients).exp()
