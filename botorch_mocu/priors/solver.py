"""The constrained optimization of a prior, by a trust-region method with an exact penalty."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.priors.families import Family, State
from botorch_mocu.priors.initialization import scan_magnitudes
from botorch_mocu.priors.statements import Statement
from botorch_mocu.priors.subproblem import Iterate, Objective

# Penalties, in nats for a violation of one spread of a constraint.
HARD_PENALTY = 1e3  # Exceeds typical Lagrange multipliers, which makes the penalty exact.
CONFLICT_PENALTY = 10.0  # With more, conflicting constraints would shrink the prior to a point.
PENALTY_GROWTH = 100  # After a stall, in case a multiplier does exceed the penalty.
MAX_PENALTY = 1e7  # Beyond it, the subproblem is ill-conditioned.

# Steps, in local coordinates.
MAX_ITERATIONS = 80  # Bounds the run time if the search does not converge.
SAMPLED_RADIUS = 0.7  # Importance weights degenerate over longer steps.
CLOSED_FORM_RADIUS = 2.0  # Without samples, only the conditioning of SLSQP limits a step.
BOUNDARY_FRACTION = 0.99  # A step of this fraction of the radius has reached the boundary.
MAX_STEP_DOUBLINGS = 7  # Lets one iteration cross many orders of magnitude.
STEP_TOLERANCE = 2e-3  # A shorter step changes the prior negligibly.
OBJECTIVE_TOLERANCE = 1e-6  # In nats. Ends the search on a flat objective.

# Violations, as fractions of a constraint's spread.
CONSTRAINT_TOLERANCE = 2e-4  # A constraint with a smaller violation is satisfied.
CONFLICT_TOLERANCE = 10 * CONSTRAINT_TOLERANCE  # A larger final violation indicates a conflict.
MAX_WEIGHTING_ERROR = 0.03  # A long step can violate by this much through its importance weights.
MAX_SCALED_SLACK = 10  # Larger violations are normalized to it, to keep the subproblem well scaled.
MIN_SLACK_SCALE = 1e-300  # Avoids 0 / 0 for a constant integrand.
STALL_RATIO = 0.98  # An iteration that leaves this fraction of the violation has stalled.
MAX_STALLS = 3  # In a row; enough for the penalty to reach `MAX_PENALTY`.
MIN_CONFLICT_MULTIPLIER = 0.01  # Of the penalty. A larger multiplier marks part of a conflict.
MAX_DELETION_FILTER_SIZE = 8  # Testing each statement's part in a conflict costs one solve.

# A prior whose dispersion leaves this range, far beyond that of the scan, is degenerate.
MIN_DISPERSION = 1e-60
MAX_DISPERSION = 1e60


class Solution(NamedTuple):
    """The result of optimizing a prior under `K` constraints.

    Attributes:
        state: The prior.
        slacks: The `K` violations, in the units of the constraints.
        conflicts: The indices of the constraints that are jointly infeasible.
        converged: Whether the search converged, with all hard constraints satisfied.
    """

    state: State
    slacks: Tensor
    conflicts: list[int]
    converged: bool


@torch.no_grad()
def optimize_prior(
    family: Family,
    objective: Objective,
    statements: Sequence[Statement],
    initial_state: State,
    penalty: float | None,
) -> Solution:
    """Minimize `objective` subject to `statements`, or find a compromise if they conflict.

    Args:
        family: The family of priors.
        objective: The function to minimize.
        statements: The constraints.
        initial_state: The state at which the search starts.
        penalty: If given, the constraints are soft, with this cost for a violation of one spread.
    """
    state = scan_magnitudes(family, statements, initial_state)
    initial = Iterate(family, objective, statements, state)
    is_finite = initial.values.isfinite()
    if not is_finite.all():
        source = ["The objective", *statements][int((~is_finite).nonzero()[0])]
        raise InputError(f"{source} is not finite on the prior's samples.")
    if penalty is not None:
        return _run_trust_region(initial, penalty, is_hard=False)
    solution = _run_trust_region(initial, HARD_PENALTY, is_hard=True)
    if not solution.conflicts:
        return solution
    conflicts = set(solution.conflicts)
    # A constraint with a multiplier of 0 can still be part of a conflict, so delete each in turn.
    if len(statements) <= MAX_DELETION_FILTER_SIZE:
        for i in set(range(len(statements))) - conflicts:
            other_statements = [*statements[:i], *statements[i + 1 :]]
            if _is_feasible(family, objective, other_statements, initial_state):
                conflicts.add(i)
    compromise = _run_trust_region(initial, CONFLICT_PENALTY, is_hard=False)
    return compromise._replace(conflicts=sorted(conflicts), converged=False)


def _is_feasible(
    family: Family, objective: Objective, statements: Sequence[Statement], initial_state: State
) -> bool:
    """Test whether the search finds a proper prior that satisfies `statements`."""
    try:
        state = scan_magnitudes(family, statements, initial_state)
        iterate = Iterate(family, objective, statements, state)
        return not _run_trust_region(iterate, HARD_PENALTY, is_hard=True).conflicts
    except InputError:  # The prior is improper, which is inconclusive.
        return False


def _run_trust_region(iterate: Iterate, penalty: float, is_hard: bool) -> Solution:
    """Minimize the penalized objective. If `is_hard`, raise `penalty` as needed for feasibility."""
    radius = SAMPLED_RADIUS if iterate.is_sampled else CLOSED_FORM_RADIUS
    slack_scales = iterate.spreads.maximum(iterate.slacks).clamp_min(MIN_SLACK_SCALE)
    stall_count = 0
    converged = False
    for _ in range(MAX_ITERATIONS):
        previous = iterate
        if is_hard:
            slack_scales = previous.spreads.maximum(previous.slacks / MAX_SCALED_SLACK)
            slack_scales = slack_scales.clamp_min(MIN_SLACK_SCALE)
        step, multipliers = previous.solve_subproblem(slack_scales, penalty, radius)
        if step.abs().max() > BOUNDARY_FRACTION * radius:
            iterate, step = _extend_step(previous, step, slack_scales, penalty)
        else:
            iterate = previous.apply_step(step)
        _check_proper(iterate)

        step_length = step.abs().max()
        previous_cost = previous.compute_penalized_objective(slack_scales, penalty)
        improvement = previous_cost - iterate.compute_penalized_objective(slack_scales, penalty)
        is_stationary = step_length < STEP_TOLERANCE or (
            abs(improvement) < OBJECTIVE_TOLERANCE and step_length < radius
        )
        is_satisfied = bool((iterate.slacks <= CONSTRAINT_TOLERANCE * iterate.spreads).all())
        converged = bool(is_stationary and (is_satisfied or not is_hard))

        violation = (iterate.slacks / slack_scales).sum()
        is_stalled = (
            not is_satisfied
            and (violation > MAX_WEIGHTING_ERROR or step_length < BOUNDARY_FRACTION * radius)
            and violation > STALL_RATIO * (previous.slacks / slack_scales).sum()
        )
        stall_count = stall_count + 1 if is_stalled else 0
        if converged or (is_hard and stall_count >= MAX_STALLS):
            break
        if is_hard and stall_count:
            penalty = min(PENALTY_GROWTH * penalty, MAX_PENALTY)

    is_violated = iterate.slacks > CONFLICT_TOLERANCE * iterate.spreads
    conflicts = []
    if is_hard and is_violated.any():
        is_conflicting = is_violated | (multipliers > MIN_CONFLICT_MULTIPLIER * penalty)
        conflicts = is_conflicting.nonzero().flatten().tolist()
    return Solution(iterate.state, iterate.slacks, conflicts, converged)


def _extend_step(
    origin: Iterate, step: Tensor, slack_scales: Tensor, penalty: float
) -> tuple[Iterate, Tensor]:
    """Double a step that reached the boundary, for as long as the penalized objective improves.

    Args:
        origin: The iterate at which the step starts.
        step: The `num_coordinates` solution of the subproblem.
        slack_scales: The `K` numbers that normalize the slacks.
        penalty: The cost of a normalized slack of 1. It is capped at `CONFLICT_PENALTY`.

    Returns:
        The best iterate, and the last step that was tried.
    """
    penalty = min(penalty, CONFLICT_PENALTY)
    best = origin.apply_step(step)
    for _ in range(MAX_STEP_DOUBLINGS):
        step = 2 * step
        try:
            candidate = origin.apply_step(step)
        except RuntimeError, ValueError:
            break
        best_cost = best.compute_penalized_objective(slack_scales, penalty)
        if candidate.compute_penalized_objective(slack_scales, penalty) >= best_cost:
            break
        best = candidate
    return best, step


def _check_proper(iterate: Iterate) -> None:
    """Raise an `InputError` if the prior diverges or collapses."""
    dispersions = iterate.family.compute_dispersions(iterate.state)
    if dispersions.isnan().any() or dispersions.max() > MAX_DISPERSION:
        names = iterate.family.names
        name = names[int(dispersions.nan_to_num(torch.inf).argmax()) % len(names)]
        raise InputError(
            f"The knowledge is too weak for a proper prior: nothing limits the spread of {name!r}. "
            "Add a Range, or an upper limit on a variance."
        )
    if dispersions.min() < MIN_DISPERSION:
        raise InputError("The prior shrinks to a point. Lower beta, or fix the concentration.")
