"""Synchronisation of Kuramoto oscillators with uncertain couplings (Hong et al., 2021)."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
from botorch.test_functions import SyntheticTestFunction
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, Independent, Uniform

from botorch_mocu.decision import Belief, DesignProblem
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems.kuramoto_belief import KuramotoBelief
from botorch_mocu.problems.oscillators import OscillatorNetwork
from botorch_mocu.support.checks import check_count, check_finite

ArrayLike = Tensor | Sequence[float] | Sequence[Sequence[float]]

# The grid of `controls` has 256 intervals. A finer one reduces the discretisation error of MOCU.
_NUM_CONTROLS = 257
# Added to the largest control, so that it locks the worst case despite rounding.
_CONTROL_MARGIN = 1e-9
# The relative asymmetry of a coupling matrix that is accepted as float32 rounding.
_SYMMETRY_TOLERANCE = 1e-6

# The natural frequencies of the published five-oscillator class.
_PUBLISHED_FREQUENCIES = (-2.5, -0.6667, 1.1667, 2.0, 5.8333)
# Its interval centres, as multiples of each pair's locking threshold.
_PUBLISHED_MULTIPLIERS = (
    (1.0, 1.0, 0.3, 0.3, 0.3),
    (1.0, 1.0, 1.0, 0.45, 0.45),
    (0.3, 1.0, 1.0, 1.0, 1.0),
    (0.3, 0.45, 1.0, 1.0, 1.0),
    (0.3, 0.45, 1.0, 1.0, 1.0),
)
# Its lower and upper bounds, as multiples of the interval centres.
_PUBLISHED_BOUND_FACTORS = (0.85, 1.15)

# About the number of strong couplings per oscillator in a random class, independent of its size.
_MEAN_STRONG_DEGREE = 2.5
# A strong coupling's multiplier is at least this, so that its interval can contain the threshold.
_MIN_STRONG_MULTIPLIER = 0.8
# The width of the range of that multiplier, which centres it on 1.
_STRONG_MULTIPLIER_RANGE = 0.4


class KuramotoDesign(DesignProblem):
    r"""Select the pair of oscillators to test, to minimise the control that locks them all.

    `N` oscillators follow `dphi_i/dt = omega_i + sum_j a_ij sin(phi_j - phi_i)`, with each coupling
    uniform between its bounds. A control oscillator at the mean frequency is coupled to all with
    strength `c`, which is both the action and its cost. An experiment `(i, j)` isolates a pair, and
    returns 1 if it locks, that is, if `a_ij >= |omega_i - omega_j| / 2`.

    A model is the vector of the `E` couplings, in the order of `experiments`.

    Attributes:
        bounds: The `2 x E` bounds of a model.

    Example:
        >>> belief = KuramotoDesign.five_oscillators().belief()
        >>> belief.robust_action(), belief.mocu(), belief.expected_remaining_mocu()
    """

    repeatable = False

    def __init__(
        self, frequencies: ArrayLike, lower: ArrayLike, upper: ArrayLike, coverage: float = 1.0
    ) -> None:
        r"""Define the uncertainty class.

        Args:
            frequencies: The `N` natural frequencies.
            lower: `N x N` symmetric, non-negative lower bounds on the couplings.
            upper: The `N x N` upper bounds. Diagonals are ignored.
            coverage: The probability with which the robust control must lock the system. The
                literature uses 0.995.
        """
        frequencies = torch.as_tensor(frequencies, dtype=torch.float64)
        if frequencies.ndim != 1 or len(frequencies) < 2:
            raise InputError(
                f"frequencies must have shape (N,) with N >= 2, got {tuple(frequencies.shape)}."
            )
        check_finite("frequencies", frequencies)
        if not 0 < coverage <= 1:
            raise InputError(f"coverage must be above 0 and at most 1, got {coverage}.")
        self.frequencies = frequencies
        self.coverage = coverage
        self.oscillators = OscillatorNetwork(frequencies)
        self.experiments = self.oscillators.pairs.T.double()
        lower = self._flatten_couplings("lower", lower, ndim=2)
        upper = self._flatten_couplings("upper", upper, ndim=2)
        self.bounds = torch.stack([lower, upper])
        is_reversed = lower > upper
        if is_reversed.any():
            pair = self.oscillators.pairs[:, is_reversed.nonzero()[0, 0]].tolist()
            raise InputError(f"lower is above upper for the pair {pair}.")
        self.prior = Independent(Uniform(lower, upper, validate_args=False), 1)

    @classmethod
    def five_oscillators(cls, coverage: float = 1.0) -> Self:
        """Create the uncertainty class of Hong et al. (2021).

        Args:
            coverage: The probability with which the robust control must lock the system.

        Returns:
            The problem.
        """
        frequencies = torch.tensor(_PUBLISHED_FREQUENCIES, dtype=torch.float64)
        multipliers = torch.tensor(_PUBLISHED_MULTIPLIERS, dtype=torch.float64)
        centers = multipliers * (frequencies - frequencies[:, None]).abs() / 2
        lower, upper = (factor * centers for factor in _PUBLISHED_BOUND_FACTORS)
        return cls(frequencies, lower, upper, coverage)

    @classmethod
    def random(
        cls, n: int, strength: float = 1.0, width: float = 0.3, seed: int = 0, coverage: float = 1.0
    ) -> Self:
        r"""Sample an uncertainty class, with frequencies uniform on `[-2 pi, 2 pi]`.

        Each pair's interval is centred on a multiple of its locking threshold. The multiplier is
        near 1 for a fraction of about `2.5 / n` of the pairs, and below `1 / n` for the others.

        Args:
            n: The number of oscillators.
            strength: A factor on all couplings.
            width: The half-width of each interval, relative to its centre.
            seed: The random seed.
            coverage: The probability with which the robust control must lock the system.

        Returns:
            The problem.
        """
        if strength < 0 or not 0 <= width <= 1:
            raise InputError(
                f"strength must be at least 0 and width from 0 to 1, got {strength} and {width}."
            )
        generator = torch.Generator().manual_seed(seed)
        n = check_count("n", n, minimum=2)
        uniform = torch.rand(2 * n + 1, n, generator=generator, dtype=torch.float64)
        frequencies = 2 * torch.pi * (2 * uniform[0] - 1)
        is_strong = uniform[1 : n + 1] < _MEAN_STRONG_DEGREE / n
        multiplier_draws = uniform[n + 1 :]
        strong_multipliers = _MIN_STRONG_MULTIPLIER + _STRONG_MULTIPLIER_RANGE * multiplier_draws
        multipliers = torch.where(is_strong, strong_multipliers, multiplier_draws / n).triu(1)
        frequency_gaps = (frequencies - frequencies[:, None]).abs()
        centers = strength * (multipliers + multipliers.T) * frequency_gaps / 2
        return cls(frequencies, (1 - width) * centers, (1 + width) * centers, coverage)

    def _flatten_couplings(
        self, name: str, couplings: ArrayLike, ndim: int | None = None
    ) -> Tensor:
        """Validate `... x N x N` coupling matrices, and convert them to `... x E` models."""
        matrices = torch.as_tensor(couplings, dtype=torch.float64, device=self.frequencies.device)
        n = len(self.frequencies)
        if matrices.shape[-2:] != (n, n) or ndim not in (None, matrices.ndim):
            raise InputError(f"{name} must be {n} x {n}, got shape {tuple(matrices.shape)}.")
        check_finite(name, matrices)
        is_asymmetric = ~torch.isclose(matrices, matrices.mT, rtol=_SYMMETRY_TOLERANCE, atol=0)
        for violation, mask in (("negative", matrices < 0), ("not symmetric", is_asymmetric)):
            if mask.any():
                raise InputError(f"{name} is {violation} at index {mask.nonzero()[0].tolist()}.")
        return matrices[..., self.oscillators.pairs[0], self.oscillators.pairs[1]]

    def control_cost(self, couplings: ArrayLike) -> Tensor:
        """Compute the minimum control strength that locks each system.

        Args:
            couplings: `K x N x N` symmetric, non-negative coupling matrices.

        Returns:
            `K` thresholds, with 0 for a system that locks without control.
        """
        return self.oscillators.compute_thresholds(self._flatten_couplings("couplings", couplings))

    @cached_property
    def controls(self) -> Tensor:
        """The actions of `cost`: 257 control strengths from 0 to the worst-case threshold."""
        lower, upper = self.bounds.split(1)
        max_threshold = self.oscillators.maximize_thresholds(lower, upper, lower.unsqueeze(1))
        grid = torch.linspace(0, 1, _NUM_CONTROLS).to(max_threshold)
        return (max_threshold + _CONTROL_MARGIN) * grid

    def cost(self, models: Tensor) -> Tensor:
        """Compute the costs of the grid of `controls`, which `belief` does not need.

        Args:
            models: A `K x E` tensor.

        Returns:
            A `K x 257` tensor: the control strength where it locks the model, and otherwise `inf`.
        """
        is_locked = self.controls >= self.oscillators.compute_thresholds(models).unsqueeze(-1)
        return self.controls.where(is_locked, torch.inf)

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the noiseless indicator that the pair `[i, j]` locks, under `K x E` models."""
        pair_index = self.oscillators.find_pair_indices(experiment.unsqueeze(0))[0]
        is_locked = models[:, pair_index] >= self.oscillators.pair_thresholds[pair_index]
        return Bernoulli(is_locked.double())

    def belief(self, num_samples: int = 20_480, seed: int = 0) -> Belief:
        """Create the prior, with a continuous control strength. See `DesignProblem.belief`."""
        return KuramotoBelief(self, self.oscillators, self.bounds, self.coverage, num_samples, seed)


class Kuramoto(SyntheticTestFunction):
    r"""The minimum control that locks a Kuramoto system, as a function of its couplings.

    The inputs are the couplings above the diagonal, row by row. The function is differentiable
    almost everywhere.
    """

    _check_grad_at_opt = False

    def __init__(
        self,
        design: KuramotoDesign | None = None,
        noise_std: float | None = None,
        negate: bool = False,
        dtype: torch.dtype = torch.double,
    ) -> None:
        """Configure the test function.

        Args:
            design: The frequencies and bounds. Defaults to the five oscillators, with `d = 10`.
            noise_std: The standard deviation of the observation noise.
            negate: Whether to negate the function.
            dtype: The dtype of the bounds.
        """
        self._is_default = design is None
        design = design or KuramotoDesign.five_oscillators()
        self.dim = design.bounds.shape[1]
        self.continuous_inds = list(range(self.dim))
        self._bounds = [tuple(interval) for interval in design.bounds.T.tolist()]
        self._frequencies = design.frequencies
        super().__init__(noise_std=noise_std, negate=negate, dtype=dtype)
        if self._is_default:
            self._optimal_value = design.oscillators.compute_thresholds(design.bounds[1]).item()

    @property
    def optimizers(self) -> Tensor:
        """The `1 x 10` minimiser for the five oscillators, which is the upper bounds."""
        if not self._is_default:
            raise NotImplementedError("optimizers is available only for design=None.")
        return self.bounds[1:]

    def _evaluate_true(self, X: Tensor) -> Tensor:
        """Compute the `...` thresholds of `... x E` couplings."""
        oscillators = OscillatorNetwork(self._frequencies.to(X.device))
        return oscillators.compute_thresholds(X.double()).to(X.dtype)
