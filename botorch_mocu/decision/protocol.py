"""The interface through which a `Belief` and its action solver access a design problem."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.distributions import Distribution

from botorch_mocu.decision.readout import Readout


class ProblemProtocol(Protocol):
    """The structural type of a design problem. `DesignProblem` documents each member.

    `DesignProblem.belief` constructs a `SampledBelief`, so the modules behind that class depend
    on this protocol to keep the imports acyclic.
    """

    prior: Distribution | Sequence[Distribution] | Tensor
    experiments: Tensor
    experiment_bounds: Tensor | None
    action_bounds: Tensor | None
    repeatable: bool
    measures_actions: bool
    reveals_unknowns: bool

    @property
    def overrides_best_action(self) -> bool:
        """Whether the problem implements `best_action`."""

    def cost(self, models: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the costs of actions under `K x p` models."""

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the outcome distribution of a `d`-dim experiment under `K x p` models."""

    def best_action(self, models: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Solve for the `B x a` Bayes actions and `B` expected costs of `B x K` weights."""

    def least_cost(self, models: Tensor) -> Tensor:
        """Compute the `K` optimal costs of `K x p` models."""

    def readout(self, models: Tensor) -> Readout | None:
        """Build the factored likelihood of `K x p` models, if the problem has one."""
