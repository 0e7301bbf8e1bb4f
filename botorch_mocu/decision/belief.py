"""The abstract posterior of a design problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.decision.functional import Criterion
from botorch_mocu.decision.measures import Measure
from botorch_mocu.decision.protocol import ProblemProtocol
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import draw_midpoint_sobol
from botorch_mocu.support.checks import check_bounds, check_finite, check_matrix

#: Maps `E x d` experiments, or None for `Belief.experiments`, to `E` scores. Higher is better.
ScoreFunction = Callable[[Tensor | None], Tensor]

# Sobol candidates per dimension of `experiment_bounds`. Few, since a local search refines the best.
_CANDIDATES_PER_DIMENSION = 16
# The relative violation of `experiment_bounds` that is accepted as float32 rounding.
_BOUNDS_TOLERANCE = 1e-6


class Index(int):
    """A row index into `Belief.experiments`, as distinct from an experiment's integer value."""


class Belief(ABC):
    """An immutable posterior over a problem's models: `update` returns a new one.

    Attributes:
        problem: The design problem.
        seed: The seed of all sampling in this posterior and its updates.
        experiments: The problem's `E x d` experiments. With `experiment_bounds`, the lower and
            upper bounds followed by Sobol points between them.
        experiment_bounds: The problem's `2 x d` bounds in float64, or None.
        history: The `(experiment, outcome)` pairs observed so far.
    """

    #: Whether the actions are a finite set, as `Soft` and `Weighted` require.
    has_finite_actions = True

    def __init__(self, problem: ProblemProtocol, seed: int) -> None:
        self.problem = problem
        self.seed = seed
        self.experiment_bounds: Tensor | None = None
        if problem.experiment_bounds is None:
            experiments = getattr(problem, "experiments", None)
            self.experiments = check_matrix("experiments", experiments)  # type: ignore[arg-type]
        else:
            bounds = check_bounds(torch.as_tensor(problem.experiment_bounds))
            d = bounds.shape[1]
            unit_X = draw_midpoint_sobol(_CANDIDATES_PER_DIMENSION * d, d, 0, bounds.device)
            self.experiment_bounds = bounds
            self.experiments = torch.cat([bounds, bounds[0].lerp(bounds[1], unit_X)])
        self.history: tuple[tuple[Tensor, Tensor], ...] = ()

    @abstractmethod
    def mocu(self, measure: Measure | None = None) -> Tensor:
        """Compute the current MOCU, the expected regret of the robust action.

        Args:
            measure: `Soft(k)` or `Weighted(c)` for those variants, or None for standard MOCU.

        Returns:
            A scalar tensor.
        """

    @abstractmethod
    def robust_action(self, criterion: Criterion = "mean", level: float = 0.9) -> Tensor:
        """Select the action that minimises a risk measure of the cost.

        Args:
            criterion: "mean", "minimax" or "cvar". See `botorch_mocu.decision.robust_action`.
            level: The confidence level of "cvar".

        Returns:
            An integer tensor with the action's index, or a float tensor with a continuous action.
        """

    @abstractmethod
    def expected_remaining_mocu(
        self,
        experiments: Tensor | None = None,
        *,
        pending: Tensor | None = None,
        measure: Measure | None = None,
    ) -> Tensor:
        """Compute the expected MOCU after each experiment.

        Args:
            experiments: An `E x d` tensor. Defaults to `self.experiments`.
            pending: `n x d` experiments whose outcomes will also have been observed.
            measure: `Soft(k)` or `Weighted(c)` for those variants, or None for standard MOCU.

        Returns:
            A tensor of `E` values.
        """

    @abstractmethod
    def mocu_after(self, pending: Tensor | None, measure: Measure | None = None) -> Tensor:
        """Compute the expected MOCU after a batch of experiments.

        Args:
            pending: `n x d` experiments that are all run, or None for the current MOCU.
            measure: `Soft(k)` or `Weighted(c)` for those variants, or None for standard MOCU.

        Returns:
            A scalar tensor.
        """

    @abstractmethod
    def information(self, experiments: Tensor | None = None) -> Tensor:
        """Compute the mutual information between the model and each experiment's outcome.

        Args:
            experiments: An `E x d` tensor. Defaults to `self.experiments`.

        Returns:
            A tensor of `E` values, in nats.
        """

    @abstractmethod
    def exploitation(self, experiments: Tensor | None = None) -> Tensor:
        """Score how informative each experiment is about the cost of the robust action.

        Args:
            experiments: An `E x d` tensor. Defaults to `self.experiments`.

        Returns:
            A tensor of `E` scores. Higher is more informative.
        """

    @property
    def guides(self) -> dict[str, ScoreFunction]:
        """The score function of each supported baseline policy, by policy name."""
        return {"entropy": self.information, "exploitation": self.exploitation}

    @abstractmethod
    def branches(self, index: int, most: int, luck: float) -> list[tuple[int, float, Self]]:
        """Enumerate or sample the posteriors after an experiment, for planning.

        Args:
            index: The index of the experiment in `self.experiments`.
            most: The maximum number of outcomes. If there are more, they are resampled.
            luck: The offset of the systematic resampling, in `[0, 1)`.

        Returns:
            `(outcome index, probability, posterior)` triples. The posteriors keep this `history`.
        """

    def for_planning(self) -> Self:
        """Return an equivalent posterior that may cache results across its `branches`."""
        return self

    def available(self) -> Tensor:
        """Compute the `E`-dim boolean mask of the `experiments` that can still be run.

        Raises:
            InputError: If no experiment is left.
        """
        is_available = torch.ones_like(self.experiments[:, 0], dtype=torch.bool)
        if not self.problem.repeatable:
            for experiment, _ in self.history:
                is_available &= (self.experiments != experiment).any(-1)
        if not is_available.any():
            raise InputError("Every experiment has been run, and repeatable is False.")
        return is_available

    @abstractmethod
    def score(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate the robust action against ground-truth models.

        Args:
            models: An `n x p` tensor.

        Returns:
            The `n` costs of the robust action, and the `n` optimal costs.
        """

    def update(self, experiment: Tensor | int, outcome: Tensor | float) -> Self:
        """Condition on the outcome of an experiment.

        Args:
            experiment: A `d`-dim tensor or an `Index`. A plain integer is read as an index, unless
                it could also be the value of another experiment.
            outcome: The observation, with as many elements as the likelihood's `event_shape`.

        Returns:
            The new posterior.

        Raises:
            InputError: If `outcome` is impossible or implausible under every model.
        """
        experiment = self._resolve_experiment(experiment)
        outcome = torch.as_tensor(outcome, dtype=torch.float64, device=experiment.device).clone()
        check_finite("outcome", torch.atleast_1d(outcome))
        posterior = copy(self)
        posterior._apply_observation(experiment, outcome)
        posterior.history = (*self.history, (experiment, outcome))
        return posterior

    @abstractmethod
    def _apply_observation(self, experiment: Tensor, outcome: Tensor) -> None:
        """Condition this shallow copy on the `outcome` of a `d`-dim `experiment`.

        Implementations must rebind attributes, not mutate them. `history` does not yet include
        the observation.
        """

    def _resolve_experiment(self, experiment: Tensor | int) -> Tensor:
        """Validate an experiment or its index, and return it as a `d`-dim float64 tensor."""
        argument = torch.as_tensor(experiment)
        if argument.ndim == 0 and not argument.is_floating_point():
            return self._get_experiment(int(argument), is_explicit=isinstance(experiment, Index))
        vector = torch.as_tensor(experiment, dtype=torch.float64, device=self.experiments.device)
        d = self.experiments.shape[1]
        vector = check_matrix("experiment", vector.reshape(1, -1), d)[0].clone()
        bounds = self.experiment_bounds
        if bounds is not None:
            violation = (vector - vector.clamp(*bounds)).abs()
            if (violation > _BOUNDS_TOLERANCE * bounds.abs().amax(0)).any():
                raise InputError(f"experiment {vector.tolist()} lies outside experiment_bounds.")
        return vector

    def _get_experiment(self, index: int, is_explicit: bool) -> Tensor:
        """Get row `index` of `experiments`. Unless `is_explicit`, it must be unambiguous."""
        num_experiments, d = self.experiments.shape
        other_rows = self.experiments[torch.arange(num_experiments).to(self.experiments) != index]
        may_be_value = self.experiment_bounds is not None or (other_rows == index).any()
        if d == 1 and may_be_value and not is_explicit:
            raise InputError(
                f"experiment {index} could be an index or a value. Write {index}.0 "
                f"for the value, or Index({index})."
            )
        if not 0 <= index < num_experiments:
            raise InputError(f"experiment must be from 0 to {num_experiments - 1}, got {index}.")
        return self.experiments[index]

    def _check_experiments(self, name: str, experiments: Tensor | None) -> Tensor:
        """Validate `n x d` experiments and cast to float64, with gradients. None gives `0 x d`."""
        if experiments is None or len(experiments) == 0:
            return self.experiments[:0]
        check_matrix(name, experiments, self.experiments.shape[1])
        return experiments.double()


def create_impossible_outcome_error(experiment: Tensor, outcome: Tensor) -> InputError:
    """Create the error for an `outcome` of a `d`-dim `experiment` that the posterior excludes."""
    return InputError(
        f"No model in the posterior allows outcome {outcome.tolist()} of experiment "
        f"{experiment.tolist()}. Check the outcome for a typo, or widen the prior or the noise."
    )
