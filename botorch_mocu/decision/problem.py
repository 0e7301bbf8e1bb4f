"""The base class of user-defined experimental design problems."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from botorch_mocu.decision.belief import Belief
from botorch_mocu.decision.outcomes import PointMass
from botorch_mocu.decision.readout import Readout
from botorch_mocu.decision.sampled import SampledBelief
from botorch_mocu.exceptions import InputError

# Models per `best_action` call in `least_cost`. The work of a call is quadratic in this number.
_OPTIMAL_COST_BATCH_SIZE = 16


class DesignProblem:
    r"""Uncertain parameters, actions and experiments, which may be three different spaces.

    A *model* is a vector of `p` parameters. A subclass sets `prior` and either `experiments` or
    `experiment_bounds`, and implements `cost` and `likelihood`.

    Attributes:
        prior: A distribution over models; a list of independent distributions, whose parameters
            are concatenated; or a `K x p` tensor of equally likely models.
        experiments: An `E x d` tensor of the candidate experiments.
        experiment_bounds: The `2 x d` bounds of continuous experiments. Replaces `experiments`.
        action_bounds: The `2 x a` bounds of continuous actions.
        repeatable: Whether a repeated experiment gives new information.
        measures_actions: Whether experiment `i` measures the cost of action `i`.
        reveals_unknowns: Whether experiment `[i]` observes parameter `i` without noise. This
            requires a list of priors, one per parameter, and no `likelihood`.
    """

    prior: Distribution | Sequence[Distribution] | Tensor
    experiments: Tensor
    experiment_bounds: Tensor | None = None
    action_bounds: Tensor | None = None
    repeatable: bool = True
    measures_actions: bool = False
    reveals_unknowns: bool = False

    @property
    def overrides_best_action(self) -> bool:
        """Whether the subclass implements `best_action`."""
        return type(self).best_action is not DesignProblem.best_action

    def cost(self, models: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the cost of each action under each model.

        With `action_bounds` or `best_action`, the signature is `cost(models, actions)`: `... x p`
        models and `... x a` actions broadcast against each other and give `...` costs.

        Args:
            models: A `K x p` tensor.

        Returns:
            `K x A` costs, or `K x D x A` for `D` independent, equally weighted decisions. A cost
            may be `+inf`.
        """
        raise InputError(f"{type(self).__name__} must implement the cost method.")

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the distribution of an experiment's outcome under each model.

        Args:
            models: A `K x p` tensor.
            experiment: A `d`-dim tensor.

        Returns:
            A distribution with `batch_shape` `K`.
        """
        if not self.reveals_unknowns:
            raise InputError(f"{type(self).__name__} must implement the likelihood method.")
        if experiment.item() not in range(models.shape[1]):
            raise InputError(
                f"experiment must be a parameter index from 0 to {models.shape[1] - 1}, "
                f"got {experiment.item()}."
            )
        return PointMass(models[:, int(experiment)])

    def best_action(self, models: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Solve for the action that minimises the expected cost. Implementing this is optional.

        Args:
            models: A `K x p` tensor.
            weights: `B x K` probabilities of the models, one posterior per row.

        Returns:
            The `B x a` Bayes actions and their `B` expected costs.
        """
        raise NotImplementedError

    def least_cost(self, models: Tensor) -> Tensor:
        """Compute each model's optimal cost with `best_action`. Override it to be faster.

        Args:
            models: A `K x p` tensor.

        Returns:
            The `K` values of `min_a cost(model, a)`.
        """
        optimal_costs = []
        for batch in models.split(_OPTIMAL_COST_BATCH_SIZE):
            one_hot_weights = torch.eye(len(batch)).to(batch)
            optimal_costs.append(self.best_action(batch, one_hot_weights)[1])
        return torch.cat(optimal_costs)

    def readout(self, models: Tensor) -> Readout | None:
        """Build a factored likelihood that ranks `experiments` faster. This is optional.

        Args:
            models: A `K x p` tensor.

        Returns:
            The likelihoods of all `experiments`, or None to use `likelihood`.
        """
        return None

    def belief(self, num_samples: int = 4096, seed: int = 0) -> Belief:
        """Create the `Belief` before any experiment.

        Args:
            num_samples: The number of particles. Ignored if `prior` is a tensor of models.
            seed: The seed of the particles and of the outcome discretisation.

        Returns:
            The prior, with an empty history.
        """
        return SampledBelief(self, num_samples, seed)
