"""The remaining MOCU in a box: that of a finite set, plus what ascents of sample paths add."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions.decision import Decision
from botorch_mocu.acquisition.actions.joint_sampling import MAX_EXACT_POINTS
from botorch_mocu.acquisition.actions.utility import WeightedSumUtility
from botorch_mocu.models.ensemble.ensemble import select_member_indices
from botorch_mocu.numerics.sampling import (
    draw_midpoint_sobol,
    draw_sobol,
    fork_seeded_rng,
    thin_ranking,
)
from botorch_mocu.space import BoxSpace, InputConstraints

# Each group has separate ensemble members and Fourier features, so more groups average over both.
NUM_GROUPS = 32
# The paths of a group share their features, which makes them cheaper than further groups.
PATHS_PER_GROUP = 8
# Candidates for starting points, besides the actions.
NUM_SOBOL_POINTS = 768
# Projects some coordinates onto the faces, where the maxima of paths tend to lie.
SOBOL_OVERSHOOT = 0.2
# The best actions tend to share one basin, so more starts are Sobol points.
NUM_ACTION_STARTS = 2
NUM_SOBOL_STARTS = 6
# More Adam steps get closer to the maxima, at linear cost.
NUM_STEPS = 40
# The step size, as a fraction of each side, decays linearly to cross the box and then converge.
FIRST_STEP_SIZE = 0.15
LAST_STEP_SIZE = 0.005
# Lower than Adam's default betas, since there are so few steps.
FIRST_MOMENT_DECAY = 0.5
SECOND_MOMENT_DECAY = 0.8
# A floor on Adam's denominator, relative to its RMS, bounds the projection's condition number.
RELATIVE_EPSILON = 1e-2
# Avoids 0 / 0 where the whole gradient vanishes.
ABSOLUTE_EPSILON = 1e-30
# Objective ranges per range of a constrained output; above 1, so that a violation does not pay.
VIOLATION_PENALTY = 3.0
# The projection may be inexact: `BoxSpace.project_normalized` removes the remaining violation.
NUM_PROJECTION_SWEEPS = 3
NUM_BISECTION_STEPS = 24


@torch.no_grad()
def estimate_box_mocu(
    decision: Decision, constraints: InputConstraints, num_samples: int
) -> Tensor:
    """Estimate the expected regret of the robust action in `decision.box`.

    No finite set of practical size contains the maximum of a function of many inputs. The set is
    therefore only a control variate, and sample paths estimate how far their maxima exceed it.
    For trade-offs, and for kernels without sample paths, the result is that of a dense set.

    Args:
        decision: A decision with a `box`.
        constraints: The linear constraints on the designs.
        num_samples: The number of joint posterior samples on the finite set.

    Returns:
        A scalar tensor, in the units of the objective.
    """
    assert decision.box is not None
    utility = decision.utility
    dense = replace(decision, action_set=decision.box.build_dense_actions(), box=None)
    has_paths = all(ensemble.supports_fourier_paths for ensemble in dense.action_set.ensembles)
    if not (isinstance(utility, WeightedSumUtility) and has_paths):
        return dense.estimate_remaining_mocu(num_samples)
    priority = dense.log_ei.index_fill(0, dense.find_best_indices(), torch.inf)
    indices = thin_ranking(priority.argsort(descending=True, stable=True), MAX_EXACT_POINTS)
    finite = dense.with_actions(dense.X[indices], None)
    with fork_seeded_rng(decision.seed, indices.device):
        excess = _estimate_excess(finite, decision.box.space, constraints)
    return finite.estimate_remaining_mocu(num_samples) + utility.value_range * excess


def _estimate_excess(decision: Decision, space: BoxSpace, constraints: InputConstraints) -> Tensor:
    """Estimate the mean excess of a path's maximum over its best action, as normalized utility."""
    actions = decision.action_set
    device = actions.X.device
    uniform_samples = draw_midpoint_sobol(NUM_GROUPS, len(actions.ensembles), decision.seed, device)
    member_indices = torch.stack(select_member_indices(actions.ensembles, uniform_samples), 1)
    groups = [
        [
            ensemble.select_member(index).sample_fourier_paths(PATHS_PER_GROUP)
            for ensemble, index in zip(actions.ensembles, group_indices, strict=True)
        ]
        for group_indices in member_indices.tolist()
    ]
    output_ranges = actions.means.amax(0) - actions.means.amin(0) + actions.sds.amax(0)
    output_ranges = output_ranges.clamp_min(torch.finfo(output_ranges.dtype).tiny)

    def evaluate_paths(unit_X: Tensor) -> tuple[Tensor, Tensor]:
        """Map `G x b x n x d` points to `G x S x n` penalized objectives and realized values."""
        pairs = zip(groups, space.unnormalize(unit_X), strict=True)
        outputs = torch.stack([torch.stack([path(X) for path in paths]) for paths, X in pairs], 1)
        objective = torch.stack(decision.utility.normalize_objectives(list(outputs))).sum(0)
        violation = torch.zeros_like(objective)
        for j, (lower, upper) in enumerate(actions.constraint_bounds, actions.num_objectives):
            distance = (outputs[j] - outputs[j].clamp(lower, upper)).abs()
            violation = violation + distance / output_ranges[j]
        return objective - VIOLATION_PENALTY * violation, objective * (violation == 0)

    def select_starts(unit_X: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each path's best `count` of `n x d` points, and its best realized value."""
        penalized, realized = evaluate_paths(unit_X.expand(NUM_GROUPS, 1, -1, -1))
        return unit_X[penalized.topk(min(count, len(unit_X))).indices], realized.amax(-1)

    sobol_X = draw_sobol(NUM_SOBOL_POINTS, len(space.span), decision.seed + 1, device)
    sobol_X = (1 + 2 * SOBOL_OVERSHOOT) * sobol_X - SOBOL_OVERSHOOT
    sobol_X = _project_points(sobol_X, torch.ones_like(sobol_X), space, constraints)
    action_starts, best_at_actions = select_starts(space.normalize(actions.X), NUM_ACTION_STARTS)
    sobol_starts, _ = select_starts(sobol_X, NUM_SOBOL_STARTS)
    starts = torch.cat([action_starts, sobol_starts], 2)
    best = _maximize_paths(evaluate_paths, starts, space, constraints)
    return (best - best_at_actions).relu().mean()


def _maximize_paths(
    evaluate_paths: Callable[[Tensor], tuple[Tensor, Tensor]],
    unit_X: Tensor,
    space: BoxSpace,
    constraints: InputConstraints,
) -> Tensor:
    """Run projected Adam from `G x S x n x d` starts, and return the `G x S` best values."""
    first_moment = torch.zeros_like(unit_X)
    second_moment = torch.zeros_like(unit_X)
    best = unit_X.new_full(unit_X.shape[:2], -torch.inf)
    for step in range(NUM_STEPS):
        with torch.enable_grad():
            penalized, realized = evaluate_paths(unit_X.requires_grad_())
            (gradient,) = torch.autograd.grad(penalized.sum(), unit_X)
        best = best.maximum(realized.amax(-1))
        first_moment = gradient.lerp(first_moment, FIRST_MOMENT_DECAY if step else 0.0)
        second_moment = gradient.square().lerp(second_moment, SECOND_MOMENT_DECAY if step else 0.0)
        rms = second_moment.mean(-1, keepdim=True).sqrt()
        denominator = second_moment.sqrt() + RELATIVE_EPSILON * rms + ABSOLUTE_EPSILON
        step_size = FIRST_STEP_SIZE + (LAST_STEP_SIZE - FIRST_STEP_SIZE) * step / (NUM_STEPS - 2)
        rates = space.is_continuous * step_size / denominator
        unit_X = _project_points(unit_X + rates * first_moment, rates, space, constraints)
    return best


def _project_points(
    unit_X: Tensor, rates: Tensor, space: BoxSpace, constraints: InputConstraints
) -> Tensor:
    """Project `... x d` points onto the feasible set, in the metric `diag(1 / rates)`.

    This is coordinate ascent on the Lagrange multipliers. `BoxSpace.project_normalized` alone
    shrinks points towards the center, so an ascent with it would not reach the vertices.
    """
    if not space.has_constraints:
        return space.project_normalized(unit_X)
    multipliers = unit_X.new_zeros(len(constraints.rhs), *unit_X.shape[:-1], 1)
    for _ in range(NUM_PROJECTION_SWEEPS if len(constraints.rhs) > 1 else 1):
        for i, row in enumerate(constraints.matrix):
            normal = row * space.span
            direction = rates * normal
            unit_X = unit_X - multipliers[i] * direction
            # Beyond this multiplier, every coordinate that can move is clamped.
            limits = ((1 + unit_X.abs()) / direction.abs()).nan_to_num(posinf=0.0)
            upper = limits.amax(-1, keepdim=True)
            lower = -upper * constraints.is_equality[i]
            clamped_X = unit_X.clamp(0, 1)
            residual = constraints.rhs[i] - row @ space.unnormalize(clamped_X).unsqueeze(-1)
            normalized_rhs = residual + (clamped_X @ normal).unsqueeze(-1)
            for _ in range(NUM_BISECTION_STEPS):
                middle = (lower + upper) / 2
                lhs = unit_X.addcmul(middle, direction).clamp(0, 1) @ normal
                is_satisfied = lhs[..., None] >= normalized_rhs
                lower = lower.where(is_satisfied, middle)
                upper = middle.where(is_satisfied, upper)
            multipliers[i] = upper
            unit_X = unit_X + upper * direction
    return space.project_normalized(unit_X)
