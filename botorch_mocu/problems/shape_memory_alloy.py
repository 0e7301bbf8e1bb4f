"""Doping a shape-memory alloy to minimise its dissipation.

After Dehghannasiri et al., Comput. Mater. Sci. 129, 311 (2017). Dissipation is in units of 1e-6.
"""

from collections.abc import Callable

import torch
from botorch.test_functions import SyntheticTestFunction
from torch import Tensor
from torch.distributions import Distribution, constraints

from botorch_mocu.decision import DesignProblem, Readout
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems.ginzburg_landau import GinzburgLandau
from botorch_mocu.support.checks import check_count

_NUM_DOPANTS = 7  # As published.
_CONCENTRATIONS = range(500, 1001, 50)  # The published candidates.
_MIN_POTENCY = 12  # The lower end of the published prior.
_MAX_POTENCY = 25  # The upper end of the published prior.
_MAX_SPREAD = 5  # The published prior ranges from 0 to this.
_SPREAD_RANKS = (3, 4, 6, 0, 1, 5, 2)  # The published rank of each dopant's spread, ascending.
# The ranges of potency, spread and concentration on which the published surrogate was fitted.
_FITTED_RANGES = ((20.0, 30.0), (0.5, 3.0), (50.0, 2500.0))
# The `2 x 3` bounds of a surrogate of the simulator: the prior's, with the fitted spreads.
_SIMULATOR_BOUNDS = ((12, 0.5, 500), (25, 3, 1000))
# Converts a dissipation to the paper's units of 1e-6.
_DISSIPATION_FACTOR = 1e6

# The published bound on a two-sided error. Values up to it have a one-sided error instead.
_MAX_ERROR = 10
# The published probabilities of the errors -10 to 10.
_TWO_SIDED_PMF = (0.01, *[0.02] * 6, 0.04, 0.05, 0.08, 0.4, 0.08, 0.05, 0.04, *[0.02] * 6, 0.01)
# The published probabilities of the errors 0 to 20.
_ONE_SIDED_PMF = (0.4, 0.08, 0.08, 0.05, 0.05, 0.05, *[0.02] * 14, 0.01)
_NUM_ERRORS = len(_TWO_SIDED_PMF)


def _compute_denominator(potency: Tensor, spread: Tensor, concentration: Tensor | float) -> Tensor:
    """Compute the denominator of the published surrogate. The arguments broadcast."""
    interaction = potency * spread
    slope = 1.4 * potency - 11.27 * spread + 0.75 * interaction - 17.16
    return slope * concentration - 39.07 * potency + 301.18 * spread - 11.23 * interaction + 2630


def _compute_dissipation(potency: Tensor, spread: Tensor, concentration: Tensor) -> Tensor:
    """Evaluate the published surrogate, clipped at 0. The arguments broadcast."""
    return (_DISSIPATION_FACTOR / _compute_denominator(potency, spread, concentration)).clamp_min(0)


def _sample_dopants(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw `n x 7` potencies and `n x 7` spreads from the published prior."""
    # Sorted uniform draws have Dirichlet(1, ..., 1) gaps.
    uniform = torch.rand(2, n, _NUM_DOPANTS, generator=generator, dtype=torch.float64)
    unit_potency, unit_spread = uniform.sort(dim=-1).values
    potency = _MIN_POTENCY + (_MAX_POTENCY - _MIN_POTENCY) * unit_potency
    return potency, _MAX_SPREAD * unit_spread[:, _SPREAD_RANKS]


def _sample_physical_models(n: int, generator: torch.Generator) -> Tensor:
    """Draw `n x 14` models whose dissipations are positive and within the fitted range's."""
    corners = torch.cartesian_prod(*torch.tensor(_FITTED_RANGES).double())
    min_denominator = _compute_denominator(*corners.T).min()
    models = corners.new_empty(0, 2 * _NUM_DOPANTS)
    while len(models) < n:
        potency, spread = _sample_dopants(n, generator)
        # The denominator is linear in the concentration, so its minimum is at an endpoint.
        denominators = torch.minimum(
            _compute_denominator(potency, spread, _CONCENTRATIONS[0]),
            _compute_denominator(potency, spread, _CONCENTRATIONS[-1]),
        )
        is_physical = denominators.amin(-1) >= min_denominator
        models = torch.cat([models, torch.cat([potency, spread], -1)[is_physical]])
    return models[:n]


class _MeasuredDissipation(Distribution):
    """A batch of `K` dissipations, each rounded to an integer, plus a discrete error.

    Attributes:
        min_outcome: The `K` smallest possible outcomes.
        pmf_indices: The `K` rows of `error_pmfs` that apply: 1 if the error is one-sided.
        error_pmfs: The `2 x 21` probabilities of the outcomes from `min_outcome` upwards.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.nonnegative_integer

    def __init__(self, rounded_dissipation: Tensor) -> None:
        self.pmf_indices = (rounded_dissipation <= _MAX_ERROR).long()
        self.min_outcome = rounded_dissipation - _MAX_ERROR * (1 - self.pmf_indices)
        self.error_pmfs = rounded_dissipation.new_tensor([_TWO_SIDED_PMF, _ONE_SIDED_PMF])
        super().__init__(rounded_dissipation.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the `... x K` log probabilities of outcomes that broadcast against `K`."""
        # A zero at each end of a row serves all outcomes outside the support.
        log_pmfs = torch.nn.functional.pad(self.error_pmfs, (1, 1)).log()
        columns = (value - self.min_outcome).clamp(-1, _NUM_ERRORS).long() + 1
        return log_pmfs.take(columns + log_pmfs.shape[1] * self.pmf_indices)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        """Draw `sample_shape x K` outcomes by inverting the distribution function."""
        uniform = torch.rand(*sample_shape, *self.batch_shape, 1, device=self.min_outcome.device)
        cdf = self.error_pmfs.cumsum(-1)[self.pmf_indices, :-1]
        return self.min_outcome + (uniform > cdf).sum(-1)


class ShapeMemoryAlloyDesign(DesignProblem):
    r"""Select the dopant and concentration to measure, to minimise the dissipation.

    Seven dopants have uncertain potencies and spreads with a fixed ordering. A model is the 7
    potencies followed by the 7 spreads. The 77 actions are also the experiments: a dopant index
    from 0 to 6, and a concentration from 500 to 1000.

    The published prior extends far outside the range on which the surrogate was fitted, and across
    its pole, beyond which the dissipation is clipped to an unphysical 0. By default, a model is
    kept only if every dissipation is positive and at most the maximum over the fitted range.

    Example:
        >>> curves = simulate(ShapeMemoryAlloyDesign().belief(), "mocu", steps=10, runs=1000)
    """

    measures_actions = True

    def __init__(
        self, setup: str | GinzburgLandau = "physical", num_models: int = 22_500, seed: int = 0
    ) -> None:
        r"""Sample the uncertainty class.

        Args:
            setup: "physical"; "published" for the paper's models, including the clipped ones; or
                a `GinzburgLandau` simulator to fit a surrogate to, with spreads from 0.5 to 3.
            num_models: The number of models. "published" crosses every potency vector with every
                spread vector, so it rounds this to a square.
            seed: The seed of the models.
        """
        dopant_indices = torch.arange(_NUM_DOPANTS, dtype=torch.float64)
        concentrations = torch.tensor(_CONCENTRATIONS, dtype=torch.float64)
        self.experiments = torch.cartesian_prod(dopant_indices, concentrations)
        generator = torch.Generator().manual_seed(seed)
        check_count("num_models", num_models)
        self._compute_dissipation: Callable[..., Tensor] = _compute_dissipation
        if isinstance(setup, GinzburgLandau):
            self._compute_dissipation = setup.surrogate(torch.tensor(_SIMULATOR_BOUNDS))
            potency, spread = _sample_dopants(num_models, generator)
            self.prior = torch.cat([potency, 0.5 + spread / 2], -1)  # Maps [0, 5] to [0.5, 3].
        elif setup == "published":
            n = round(num_models**0.5)
            potency, spread = _sample_dopants(n, generator)
            self.prior = torch.cat([potency.repeat_interleave(n, 0), spread.repeat(n, 1)], -1)
        elif setup == "physical":
            self.prior = _sample_physical_models(num_models, generator)
        else:
            raise InputError(
                f"setup must be 'physical', 'published' or a GinzburgLandau, got {setup!r}."
            )

    def cost(self, models: Tensor) -> Tensor:
        """Compute the `K x 77` dissipations of the actions under `K x 14` models."""
        potency, spread = models.unsqueeze(-1).split(_NUM_DOPANTS, dim=1)
        concentrations = self.experiments[: len(_CONCENTRATIONS), 1]
        return self._compute_dissipation(potency, spread, concentrations).flatten(1)

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the outcome distribution of `[dopant, concentration]` under `K x 14` models."""
        if experiment[0].item() not in range(_NUM_DOPANTS):
            raise InputError(
                f"experiment[0] must be a dopant index from 0 to {_NUM_DOPANTS - 1}, "
                f"got {experiment[0].item()}."
            )
        potency, spread = models[:, int(experiment[0]) :: _NUM_DOPANTS].T
        dissipation = self._compute_dissipation(potency, spread, experiment[1])
        return _MeasuredDissipation(dissipation.round())

    def readout(self, models: Tensor) -> Readout:
        """Factor the likelihood of `K x 14` models, with the rounded dissipation as the signal."""
        signals, signal_indices = self.cost(models).round().unique(return_inverse=True)
        channel = _MeasuredDissipation(signals)
        offsets = torch.arange(_NUM_ERRORS, device=signals.device)
        outcomes = channel.min_outcome.unsqueeze(-1) + offsets
        return Readout(signal_indices, outcomes, channel.error_pmfs[channel.pmf_indices])


class ShapeMemoryAlloy(SyntheticTestFunction):
    r"""The published surrogate of the dissipation, given potency, spread and concentration.

    The bounds are the range on which the surrogate was fitted, where it has no pole.
    """

    dim = 3
    continuous_inds = [0, 1, 2]
    _bounds = list(_FITTED_RANGES)
    # The denominator is linear in each input, so its maximum is at a corner.
    _optimizers = [(30.0, 3.0, 2500.0)]
    _optimal_value = _DISSIPATION_FACTOR / 147_675.74
    _check_grad_at_opt = False

    def _evaluate_true(self, X: Tensor) -> Tensor:
        """Compute the `...` dissipations of `... x 3` dopants."""
        return _compute_dissipation(*X.unbind(-1))
