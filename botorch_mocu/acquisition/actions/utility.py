"""The utility of an action: the interface, and the weighted sum of outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.numerics.normal import compute_log_ei

# A floor for divisors, whose square is still a normal float64 number.
MIN_DIVISOR = 1e-150
# The number of posterior standard deviations that is taken to bound an objective.
PLAUSIBLE_SD_COUNT = 3
# Keeps the log finite for an action that is no better than the infeasible value.
MIN_FEASIBLE_UTILITY = 1e-9


class Utility(ABC):
    """A utility that is linear in any one objective, so that it needs only posterior means.

    The value of a decision is `E_s[weight(s) * max_a utility(a, s)]`. A scenario `s` is a uniform
    sample that selects a weighting, or hypervolume thresholds. A weighted sum needs none.

    Attributes:
        weights: The `k` signed weights of the objectives.
        origin: The `k` output values at which the normalized objectives are 0.
        scale_factor: `k` factors such that `(output - origin) * scale_factor` is of order 1.
        scenario_dim: The number of uniform variates in one scenario.
        may_abstain: Whether choosing no action, with utility 0, is an option.
    """

    weights: Tensor
    origin: Tensor
    scale_factor: Tensor
    scenario_dim = 0
    may_abstain = False

    @property
    def linear_groups(self) -> list[range]:
        """A partition of the objectives into groups in which the utility is jointly linear."""
        return [range(len(self.weights))]

    def normalize_objectives(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Normalize the first `k` of `outputs` elementwise, and drop the constrained ones."""
        triples = zip(outputs, self.origin, self.scale_factor, strict=False)
        return [(output - origin) * factor for output, origin, factor in triples]

    @abstractmethod
    def compute_utility(
        self, objectives: list[Tensor], linear_index: int, scenarios: Tensor, is_exact: bool = False
    ) -> Tensor:
        """Compute the utility of each action in each scenario.

        Args:
            objectives: The `... x S x A` normalized values of each objective.
            linear_index: The objective in which the utility is to be linear.
            scenarios: `S x scenario_dim` uniform samples.
            is_exact: If True, apply thresholds exactly, without a differentiable penalty.

        Returns:
            `... x S x A` utilities.
        """

    @abstractmethod
    def compute_scenario_weights(self, linear_index: int, scenarios: Tensor) -> Tensor:
        """Compute the `S` factors that convert `compute_utility` to the user's units."""

    @abstractmethod
    def find_best_indices(self, actions: ActionSet) -> Tensor:
        """Find the index of the robust action, or the indices of the Pareto set."""

    @abstractmethod
    def compute_scalarizations(self, actions: ActionSet) -> Tensor:
        """Compute `A x L` smooth criteria, each of which is maximized by a good action."""

    @abstractmethod
    def estimate_log_ei(self, actions: ActionSet) -> Tensor:
        """Estimate the `A` log expected improvements over the best actions of the set."""


class WeightedSumUtility(Utility):
    """A fixed weighted sum of outputs.

    If actions may be infeasible, the utility is measured from the infeasible value, so that the
    expected utility is the product with the probability of feasibility.

    Attributes:
        value_range: The weighted sum's change, in the user's units, for a utility change of 1.
    """

    def __init__(
        self, actions: ActionSet, weights: Tensor, infeasible_value: Tensor | None
    ) -> None:
        """Normalize the weighted sum to its range over `actions`.

        Args:
            actions: The actions that set the normalization.
            weights: The `k` signed weights.
            infeasible_value: A scalar. By default, the lowest plausible value of any action.
        """
        means = actions.means[:, : len(weights)]
        values = means @ weights
        value_sds = (actions.sds[:, : len(weights)] * weights).norm(dim=-1)
        self.weights = weights
        self.origin = means[values.argmax()]
        self.value_range = (values.max() - values.min() + value_sds.max()).clamp_min(MIN_DIVISOR)
        self.scale_factor = weights / self.value_range
        if actions.may_be_infeasible:
            if infeasible_value is None:
                infeasible_value = (values - PLAUSIBLE_SD_COUNT * value_sds).min()
            shift = (infeasible_value - values.max()) * weights / weights.square().sum()
            self.origin = self.origin + shift

    def compute_utility(
        self, objectives: list[Tensor], linear_index: int, scenarios: Tensor, is_exact: bool = False
    ) -> Tensor:
        return sum(objectives[1:], objectives[0])

    def compute_scenario_weights(self, linear_index: int, scenarios: Tensor) -> Tensor:
        return self.value_range.expand(len(scenarios))

    def find_best_indices(self, actions: ActionSet) -> Tensor:
        return self.compute_scalarizations(actions).argmax(0)

    def compute_scalarizations(self, actions: ActionSet) -> Tensor:
        utilities = self._compute_mean_utilities(actions).unsqueeze(-1)
        if not actions.may_be_infeasible:
            return utilities
        return utilities.clamp_min(MIN_FEASIBLE_UTILITY).log() + actions.log_feasibility[:, None]

    def estimate_log_ei(self, actions: ActionSet) -> Tensor:
        if actions.is_single_output and not actions.may_be_infeasible:
            return self._compute_exact_log_ei(actions)
        utilities = self._compute_mean_utilities(actions)
        sds = actions.sds[:, : len(self.weights)] * self.scale_factor
        best_utility = (utilities * actions.log_feasibility.exp()).max()
        return compute_log_ei(utilities - best_utility, sds.norm(dim=-1)) + actions.log_feasibility

    def _compute_mean_utilities(self, actions: ActionSet) -> Tensor:
        """Compute the `A` posterior mean utilities, ignoring feasibility."""
        return (actions.means[:, : len(self.weights)] - self.origin) @ self.scale_factor

    def _compute_exact_log_ei(self, actions: ActionSet) -> Tensor:
        """Compute the `A` values `log E[(f(a) - f(incumbent))^+]` for a single output.

        Each is an upper bound on what action `a` can contribute to any gain.
        """
        (ensemble,) = actions.ensembles
        (incumbent,) = actions.with_designs(actions.X[self.find_best_indices(actions)]).posteriors

        def compute_block(block: ActionSet) -> Tensor:
            (posteriors,) = block.posteriors
            covariance = incumbent.compute_covariance(posteriors)[:, :, 0]
            variance = posteriors.variance + incumbent.variance - 2 * covariance
            sd = variance.clamp_min(0).sqrt() * self.scale_factor.abs()
            mean = (posteriors.mean - incumbent.mean) * self.scale_factor
            member_log_ei = compute_log_ei(mean, sd)[:, 0]
            return (member_log_ei + ensemble.log_weights.unsqueeze(-1)).logsumexp(0)

        return actions.map_blocks(compute_block)
