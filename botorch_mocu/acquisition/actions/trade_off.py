"""Multi-objective utilities: random weightings and hypervolume."""

import torch
from botorch.utils.multi_objective.pareto import is_non_dominated
from torch import Tensor

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.acquisition.actions.utility import MIN_DIVISOR, PLAUSIBLE_SD_COUNT, Utility
from botorch_mocu.numerics.normal import compute_log_ei
from botorch_mocu.numerics.sampling import draw_simplex_points, map_to_simplex

# The default reference point lies this fraction of the range below the worst mean, so that the
# ends of the Pareto front count as much as its middle.
REF_POINT_MARGIN = 0.01
# If no mean exceeds the reference point, the span is the plausible growth divided by this.
MIN_SPAN_DIVISOR = 10
# Normalized thresholds extend at least this far, which leaves the front room to grow beyond 1.
MIN_THRESHOLD_LIMIT = 1.1
# The fraction of thresholds beyond the best mean: more resolves growth, fewer the current front.
OUTER_THRESHOLD_FRACTION = 0.15
# The slope of the penalty below a normalized threshold: steeper is less biased, but less smooth.
SMOOTH_PENALTY_SLOPE = 50.0
# A slope at which the penalty acts as an exact test.
EXACT_PENALTY_SLOPE = 1e12
# The number of Chebyshev scalarizations: more cover the front better, at linear cost.
NUM_SCALARIZATIONS = 48
# The inverse temperature of their smooth maximum: higher is closer to the maximum, but less smooth.
CHEBYSHEV_SHARPNESS = 30
# An action on the Pareto front must be feasible at least as often as not.
MIN_FRONT_FEASIBILITY = 0.5
# Bounds the memory of the `n x L x k` scalarization terms.
SCALARIZATION_CHUNK_SIZE = 4096


class TradeOffUtility(Utility):
    """Several objectives, normalized to run from 0 at `ref_point` to 1 at the best mean.

    Attributes:
        ref_point: The `k` worst acceptable values of `weights * outputs`.
        span: The `k` distances from `ref_point` to the best means.
    """

    def __init__(
        self, actions: ActionSet, weights: Tensor, ref_point: Tensor | None, seed: int
    ) -> None:
        """Normalize the objectives to their ranges over `actions`.

        Args:
            actions: The actions that set the normalization.
            weights: The `k` signed weights. `weights * outputs` is maximized.
            ref_point: `k` values. By default, slightly below the worst means.
            seed: The seed of the scalarization weights.
        """
        num_objectives = len(weights)
        values = actions.means[:, :num_objectives] * weights
        sds = actions.sds[:, :num_objectives] * weights.abs()
        worst = values.amin(0)
        best = values.amax(0)
        upper_bound = (values + PLAUSIBLE_SD_COUNT * sds).amax(0)
        if ref_point is None:
            ref_point = worst - REF_POINT_MARGIN * ((values + sds).amax(0) - worst)
        min_span = (upper_bound - best) / MIN_SPAN_DIVISOR
        self.weights = weights
        self.ref_point = ref_point
        self.scenario_dim = num_objectives - 1
        self.span = torch.maximum(best - ref_point, min_span).clamp_min(MIN_DIVISOR)
        self.origin = ref_point / weights
        self.scale_factor = weights / self.span
        normalized_bound = (upper_bound - ref_point) / self.span
        self._threshold_limits = normalized_bound.clamp_min(MIN_THRESHOLD_LIMIT)
        self._ideal_point = best
        self._value_sds = values.std(0, correction=0).clamp_min(MIN_DIVISOR)
        self._chebyshev_weights = draw_simplex_points(
            NUM_SCALARIZATIONS, num_objectives, seed, weights.device
        )

    def find_best_indices(self, actions: ActionSet) -> Tensor:
        is_eligible = actions.log_feasibility.exp() >= MIN_FRONT_FEASIBILITY
        if actions.compute_log_success:
            # Dominance cannot discount by a success probability, so only the safest are eligible.
            log_success = actions.compute_log_success(actions.X)
            is_eligible &= log_success == log_success.max()
        (indices,) = is_eligible.nonzero(as_tuple=True)
        values = actions.means[indices, : len(self.weights)] * self.weights
        return indices[is_non_dominated(values)] if len(indices) else indices

    def compute_scalarizations(self, actions: ActionSet) -> Tensor:
        return self._scalarize_means(actions.means, actions.log_feasibility)

    def estimate_log_ei(self, actions: ActionSet) -> Tensor:
        num_objectives = len(self.weights)
        means = actions.means[:, :num_objectives]
        signed_sds = actions.sds[:, :num_objectives] * self.weights.sign()
        columns = means, signed_sds, actions.log_feasibility
        chunks = list(
            zip(*(column.split(SCALARIZATION_CHUNK_SIZE) for column in columns), strict=True)
        )
        chunk_maxima = [
            self._scalarize_means(mean, log_feasibility).amax(0)
            for mean, _, log_feasibility in chunks
        ]
        best = torch.stack(chunk_maxima).amax(0)

        def estimate_chunk(mean: Tensor, signed_sd: Tensor, log_feasibility: Tensor) -> Tensor:
            current = self._scalarize_means(mean, 0 * log_feasibility) - best
            optimistic = self._scalarize_means(mean + signed_sd, 0 * log_feasibility) - best
            # Each action uses the scalarization with its highest bound of two standard deviations.
            index = (2 * optimistic - current).argmax(-1, keepdim=True)
            sd = (optimistic - current).gather(1, index)
            return compute_log_ei(current.gather(1, index), sd)[:, 0] + log_feasibility

        return torch.cat([estimate_chunk(*chunk) for chunk in chunks])

    def _scalarize_means(self, means: Tensor, log_feasibility: Tensor) -> Tensor:
        """Map `n x m` means to `n x L` smooth Chebyshev scalarizations, plus `log_feasibility`."""
        values = means[:, : len(self.weights)] * self.weights
        shortfall = (self._ideal_point - values) / self._value_sds
        terms = CHEBYSHEV_SHARPNESS * shortfall.unsqueeze(-2) * self._chebyshev_weights
        return log_feasibility[:, None] - terms.logsumexp(-1) / CHEBYSHEV_SHARPNESS


class RandomWeightingUtility(TradeOffUtility):
    """The best weighted sum, averaged over uniform weightings, as in Qian et al. (2023)."""

    def compute_utility(
        self, objectives: list[Tensor], linear_index: int, scenarios: Tensor, is_exact: bool = False
    ) -> Tensor:
        weightings = map_to_simplex(scenarios).T.unsqueeze(-1).to(objectives[0])
        terms = [weight * values for weight, values in zip(weightings, objectives, strict=True)]
        return sum(terms[1:], terms[0])

    def compute_scenario_weights(self, linear_index: int, scenarios: Tensor) -> Tensor:
        return scenarios.new_ones(len(scenarios))


class HypervolumeUtility(TradeOffUtility):
    """The hypervolume of the actions' posterior means.

    For any objective `j`, `HV = ∫ max(0, max{f_j(a) : f_i(a) >= t_i for all i != j}) dt`. A
    scenario is one vector `t` of thresholds. A steep penalty replaces the threshold test, so that
    gradients exist.
    """

    may_abstain = True

    @property
    def linear_groups(self) -> list[range]:
        return [range(j, j + 1) for j in range(len(self.weights))]

    def compute_utility(
        self, objectives: list[Tensor], linear_index: int, scenarios: Tensor, is_exact: bool = False
    ) -> Tensor:
        utility = objectives[linear_index]
        other_objectives = objectives[:linear_index] + objectives[linear_index + 1 :]
        thresholds, _ = self._compute_thresholds(linear_index, scenarios)
        thresholds = thresholds.T.unsqueeze(-1).to(utility)
        slope = EXACT_PENALTY_SLOPE if is_exact else SMOOTH_PENALTY_SLOPE
        for values, threshold in zip(other_objectives, thresholds, strict=True):
            utility = utility.sub((threshold - values).relu_(), alpha=slope)
        return utility

    def compute_scenario_weights(self, linear_index: int, scenarios: Tensor) -> Tensor:
        _, jacobians = self._compute_thresholds(linear_index, scenarios)
        return jacobians.prod(-1) * self.span.prod()

    def _compute_thresholds(self, linear_index: int, scenarios: Tensor) -> tuple[Tensor, Tensor]:
        """Map `S x (k - 1)` uniform samples to thresholds, and return the map's derivatives too.

        The map is piecewise linear: dense on `[0, 1]`, where the front is, and sparse beyond.
        """
        limits = self._threshold_limits
        limits = torch.cat([limits[:linear_index], limits[linear_index + 1 :]])
        inner_slope = 1 / (1 - OUTER_THRESHOLD_FRACTION)
        outer_slope = (limits - 1) / OUTER_THRESHOLD_FRACTION
        is_inner = scenarios * inner_slope <= 1
        outer_thresholds = 1 + (scenarios - 1 / inner_slope) * outer_slope
        thresholds = (scenarios * inner_slope).where(is_inner, outer_thresholds)
        return thresholds, outer_slope.where(~is_inner, inner_slope)
