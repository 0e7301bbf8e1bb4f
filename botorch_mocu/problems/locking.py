r"""The minimum control strength that keeps Kuramoto oscillators phase-locked.

With phases relative to the control oscillator, and frequencies `omega` relative to their mean, a
locked state solves `omega_i + sum_j a_ij sin(phi_j - phi_i) - c sin(phi_i) = 0`. As the control `c`
decreases, the stable branch ends in a fold (saddle-node) bifurcation, where the Jacobian becomes
singular. That `c` is the locking threshold.

Summing the equations gives `c sum_i sin(phi_i) = 0`. A quadratic penalty on that sum changes
neither the solutions nor their stability, and keeps the equations regular down to `c = 0`.

In the private functions, `omega` has shape `N`, `couplings` `K x N x N`, `control` `K` and `phase`
`K x N`. Frequencies, couplings and controls are in units of the largest absolute frequency.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Elements per chunk of couplings (4 MiB in float64). Small, since Newton steps make many copies.
_MAX_CHUNK_ELEMENTS = 2**19
# Frequencies with a smaller relative spread are equal up to rounding, and need no control.
_FREQUENCY_TOLERANCE = 1e-14
# Reference folds that warm-start Newton's method. Each costs one continuation.
_MAX_WARM_STARTS = 4
# Batches up to this size go directly to continuation, since a warm start would not pay off.
_SMALL_BATCH_SIZE = 64

# Newton's method converges quadratically, so a system that needs more steps has a bad start.
_MAX_NEWTON_STEPS = 10
# Damps a Newton step on the fold equations, so that it rarely jumps to another branch.
_MAX_NEWTON_STEP_SIZE = 0.5
# The step size at which the fold has converged. The remaining error is about its square.
_FOLD_TOLERANCE = 1e-6
# The step size at which a locked state at a fixed control has converged.
_LOCKED_STATE_TOLERANCE = 1e-7
# The largest phase difference, in radians, between a fold and the warm start from another system.
_MAX_WARM_START_DISTANCE = 0.8
# The same from a locked state of the same system, which is expected to be closer.
_MAX_FOLD_DISTANCE = 0.5

# The control at which continuation starts. No phase of the locked state then exceeds 30 degrees.
_INITIAL_CONTROL = 2.0
# The first decrement of the control: three steps reach zero if the state stays locked.
_INITIAL_CONTROL_STEP = 0.7
# Bounds the continuation. It leaves ample room for bisection down to `_BRACKET_TOLERANCE`.
_MAX_CONTINUATION_STEPS = 300
# A larger phase change in one continuation step, in radians, may be a jump to another branch.
_MAX_PHASE_CHANGE = 0.4
# The width at which bisection of the control stops.
_BRACKET_TOLERANCE = 1e-9
# A bracket is accepted only below this eigenvalue, which confirms a nearly singular Jacobian.
_MAX_CRITICAL_EIGENVALUE = 1e-3
# A bracketed threshold up to this, ten bracket widths, is rounded to zero.
_MIN_NONZERO_CONTROL = 1e-8


class FoldPoint(NamedTuple):
    """The states of `K` systems at their thresholds. A control of 0 means that none is needed."""

    control: Tensor  # `K`
    phase: Tensor  # `K x N`
    mode: Tensor  # `K x N`: the critical eigenvector, along which the oscillators unlock.

    def select_rows(self, indices: Tensor) -> FoldPoint:
        """Copy the systems at a tensor of indices or a `K`-dim mask."""
        return FoldPoint(*(field[indices] for field in self))

    def set_rows(self, indices: Tensor, source: FoldPoint) -> None:
        """Overwrite the systems at a tensor of indices or a `K`-dim mask with `source`."""
        for field, values in zip(self, source, strict=True):
            field[indices] = values


class _Linearization(NamedTuple):
    """The locking equations at one state of `K` systems, with reusable terms."""

    residual: Tensor  # `K x N`
    hessian: Tensor  # `K x N x N`: minus the Jacobian, positive definite at a stable state.
    torque: Tensor  # `K x N x N`: `a_ij sin(phi_j - phi_i)`.
    sin: Tensor  # `K x N`
    cos: Tensor  # `K x N`


@torch.no_grad()
def compute_locking_thresholds(frequencies: Tensor, couplings: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the minimum control strength that locks each system.

    Args:
        frequencies: The `N` natural frequencies.
        couplings: `K x N x N` symmetric, non-negative coupling matrices.

    Returns:
        The `K` thresholds, and their `K x N x N` derivatives with respect to each pair's coupling.

    Raises:
        RuntimeError: If the continuation does not converge for a system.
    """
    centered_frequencies = frequencies - frequencies.mean()
    frequency_scale = centered_frequencies.abs().max()
    num_systems, n, _ = couplings.shape
    if frequency_scale <= _FREQUENCY_TOLERANCE * frequencies.abs().max() or num_systems == 0:
        return couplings.new_zeros(num_systems), torch.zeros_like(couplings)
    omega = centered_frequencies / frequency_scale
    warm_starts: list[FoldPoint] = []
    thresholds = []
    gradients = []
    for chunk in couplings.split(max(_SMALL_BATCH_SIZE, _MAX_CHUNK_ELEMENTS // n**2)):
        control, phase, mode = _find_folds(omega, chunk / frequency_scale, warm_starts)
        # Implicit differentiation: project the equations' derivatives onto the critical mode.
        mode_differences = mode.unsqueeze(-1) - mode.unsqueeze(-2)
        coupling_derivative = mode_differences * (phase.unsqueeze(-2) - phase.unsqueeze(-1)).sin()
        gradient = coupling_derivative / (mode * phase.sin()).sum(-1)[:, None, None]
        thresholds.append(control * frequency_scale)
        gradients.append(gradient.nan_to_num_(0, 0, 0) * (control > 0)[:, None, None])
    return torch.cat(thresholds), torch.cat(gradients)


def _find_folds(omega: Tensor, couplings: Tensor, warm_starts: list[FoldPoint]) -> FoldPoint:
    """Find `K` folds by warm-started Newton's method, and by continuation where that fails.

    Args:
        omega: The `N` frequencies.
        couplings: A `K x N x N` tensor.
        warm_starts: The folds of single reference systems. New ones are appended as needed.

    Returns:
        The `K` folds.
    """
    zero_phase = torch.zeros_like(couplings[:, 0])
    folds = FoldPoint(couplings.new_zeros(len(couplings)), zero_phase, zero_phase.clone())
    unsolved = torch.arange(len(couplings), device=couplings.device)
    for attempt in range(_MAX_WARM_STARTS):
        if len(unsolved) <= _SMALL_BATCH_SIZE:
            break
        if attempt == len(warm_starts):
            reference = couplings[unsolved[:1]] if warm_starts else couplings.mean(0, keepdim=True)
            warm_starts.append(_run_continuation(omega, reference))
        if warm_starts[attempt].control > 0:
            start = warm_starts[attempt].select_rows(torch.zeros_like(unsolved))
            candidates, is_valid = _solve_fold_equations(
                omega, couplings[unsolved], start, _MAX_WARM_START_DISTANCE
            )
            folds.set_rows(unsolved[is_valid], candidates.select_rows(is_valid))
            unsolved = unsolved[~is_valid]
    if len(unsolved):
        folds.set_rows(unsolved, _run_continuation(omega, couplings[unsolved]))
    return folds


def _linearize_equations(
    omega: Tensor, couplings: Tensor, control: Tensor, phase: Tensor
) -> _Linearization:
    """Evaluate the penalised locking equations and their Jacobian at `K x N` phases."""
    sin = phase.sin()
    cos = phase.cos()
    sin_i = sin[:, :, None]
    cos_i = cos[:, :, None]
    sin_j = sin[:, None]
    cos_j = cos[:, None]
    torque = (cos_i * sin_j).addcmul_(sin_i, cos_j, value=-1).mul_(couplings)
    penalty_hessian = cos_i * cos_j
    stiffness = penalty_hessian.addcmul(sin_i, sin_j).mul_(couplings)
    control = control.unsqueeze(-1)
    sin_sum = sin.sum(-1, keepdim=True)
    residual = omega + torque.sum(-1) - control * sin - sin_sum * cos
    hessian = penalty_hessian.sub_(stiffness)
    hessian.diagonal(dim1=1, dim2=2).add_(stiffness.sum(-1) + control * cos - sin_sum * sin)
    return _Linearization(residual, hessian, torque, sin, cos)


def _solve_bordered_system(matrix: Tensor, column: Tensor, row: Tensor, rhs: Tensor) -> Tensor:
    """Solve `[[matrix, column], [row]] x = rhs`.

    Args:
        matrix: A `K x N x N` tensor.
        column: The `K x N` additional column.
        row: The `K x (N + 1)` additional row.
        rhs: The `K x (N + 1)` right-hand side.

    Returns:
        The `K x (N + 1)` solutions. A singular system does not raise an error.
    """
    upper_block = torch.cat([matrix, column.unsqueeze(-1)], dim=-1)
    return torch.linalg.solve_ex(torch.cat([upper_block, row.unsqueeze(-2)], dim=-2), rhs)[0]


def _solve_fold_equations(
    omega: Tensor, couplings: Tensor, start: FoldPoint, max_distance: float
) -> tuple[FoldPoint, Tensor]:
    """Apply Newton's method to the locking equations augmented with a singularity condition.

    Args:
        omega: The `N` frequencies.
        couplings: A `K x N x N` tensor.
        start: The `K` initial points.
        max_distance: The largest accepted phase difference from `start`.

    Returns:
        The `K` solutions, and the `K`-dim mask of those that converged, within `max_distance`, to
        the lower end of a stable branch.
    """
    folds = FoldPoint(*(field.clone() for field in start))
    is_valid = torch.zeros_like(start.control, dtype=torch.bool)
    active = torch.arange(len(couplings), device=couplings.device)
    control, phase, mode = start
    for _ in range(_MAX_NEWTON_STEPS):
        residual, hessian, torque, sin, cos = _linearize_equations(omega, couplings, control, phase)
        # Bordering with the previous mode gives a null vector estimate `v`, and a scalar test
        # function that vanishes exactly where the Hessian is singular.
        mode_row = torch.nn.functional.pad(mode, (0, 1))
        last_basis_vector = torch.zeros_like(mode_row)
        last_basis_vector[:, -1] = 1
        solution = _solve_bordered_system(hessian, mode, mode_row, last_basis_vector)
        v = solution[:, :-1]
        test_function = -solution[:, -1:]

        # The gradient of the test function is that of `v' hessian v` at a fixed `v`.
        v_squared = v.square()
        phase_gradient = (torque * (v.unsqueeze(-1) - v.unsqueeze(-2)).square_()).sum(-1)
        sin_sum = sin.sum(-1, keepdim=True)
        phase_gradient -= v_squared * (control.unsqueeze(-1) * sin + sin_sum * cos)
        phase_gradient -= 2 * (cos * v).sum(-1, keepdim=True) * v * sin
        phase_gradient -= (v_squared * sin).sum(-1, keepdim=True) * cos
        control_gradient = (v_squared * cos).sum(-1, keepdim=True)
        gradient_row = torch.cat([phase_gradient, control_gradient], dim=-1)

        rhs = torch.cat([residual, -test_function], dim=-1)
        step = _solve_bordered_system(hessian, sin, gradient_row, rhs)
        step_size = step.abs().amax(-1)
        step *= (_MAX_NEWTON_STEP_SIZE / step_size).clamp_max(1).unsqueeze(-1)
        control = control + step[:, -1]
        phase = phase + step[:, :-1]
        mode = v / v_squared.sum(-1, keepdim=True).sqrt()

        (converged,) = (step_size < _FOLD_TOLERANCE).nonzero(as_tuple=True)
        if len(converged):
            # Deflating the critical mode tests whether all other modes are stable.
            projector = mode[converged].unsqueeze(-1) * mode[converged].unsqueeze(-2)
            is_stable = torch.linalg.cholesky_ex(hessian[converged] + projector)[1] == 0
            is_lower_end = ((phase_gradient * v).sum(-1) * (sin * v).sum(-1))[converged] < 0
            is_valid[active[converged]] = is_stable & is_lower_end
            iterate = FoldPoint(control, phase, mode)
            folds.set_rows(active[converged], iterate.select_rows(converged))
        # A NaN step satisfies neither test, which drops its system as invalid.
        (unconverged,) = (step_size >= _FOLD_TOLERANCE).nonzero(as_tuple=True)
        if len(unconverged) == 0:
            break
        if len(unconverged) < len(active):
            active = active[unconverged]
            couplings = couplings[unconverged]
            control, phase, mode = FoldPoint(control, phase, mode).select_rows(unconverged)
    is_near_start = (folds.phase - start.phase).abs().amax(-1) < max_distance
    return folds, is_valid & is_near_start & (folds.control > 0)


def _solve_locked_state(
    omega: Tensor, couplings: Tensor, control: Tensor, phase: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply Newton's method at a fixed control, starting from `K x N` phases.

    Returns:
        The `K x N` phases, and the `K`-dim mask of those that converged to a stable state.
    """
    is_stable = torch.ones_like(control, dtype=torch.bool)
    for _ in range(_MAX_NEWTON_STEPS):
        residual, hessian, *_ = _linearize_equations(omega, couplings, control, phase)
        cholesky, error_codes = torch.linalg.cholesky_ex(hessian)
        is_stable &= error_codes == 0
        step = torch.cholesky_solve(residual.unsqueeze(-1), cholesky).squeeze(-1)
        step = step.where(is_stable.unsqueeze(-1), 0.0)
        phase = phase + step
        is_converged = step.abs().amax(-1) < _LOCKED_STATE_TOLERANCE
        if is_converged.all():
            break
    return phase, is_stable & is_converged


def _compute_critical_mode(
    omega: Tensor, couplings: Tensor, control: Tensor, phase: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the `K` smallest eigenvalues of the Hessians and their `K x N` eigenvectors."""
    hessian = _linearize_equations(omega, couplings, control, phase).hessian
    eigenvalues, eigenvectors = torch.linalg.eigh(hessian)
    return eigenvalues[:, 0], eigenvectors[:, :, 0]


def _run_continuation(omega: Tensor, couplings: Tensor) -> FoldPoint:
    """Find the folds of `K x N x N` couplings by following the stable branch from a high control.

    When a step loses the locked state, Newton's method looks for a fold within that step. If it
    finds none, the step is halved.
    """
    control = couplings.new_full((len(couplings),), _INITIAL_CONTROL)
    zero_phase = torch.zeros_like(couplings[:, 0])
    phase, is_locked = _solve_locked_state(omega, couplings, control, zero_phase)
    state = FoldPoint(control, phase, torch.zeros_like(phase))
    control_steps = torch.full_like(control, _INITIAL_CONTROL_STEP)
    active = torch.arange(len(couplings), device=couplings.device)
    max_steps = _MAX_CONTINUATION_STEPS if is_locked.all() else 0
    for _ in range(max_steps):
        current = state.select_rows(active)
        active_couplings = couplings[active]
        trial_control = (current.control - control_steps[active]).clamp_min(0)
        phase, is_locked = _solve_locked_state(
            omega, active_couplings, trial_control, current.phase
        )
        is_locked &= (phase - current.phase).abs().amax(-1) < _MAX_PHASE_CHANGE
        trial = FoldPoint(trial_control, phase, current.mode)
        state.set_rows(active[is_locked], trial.select_rows(is_locked))
        is_finished = is_locked & (trial_control == 0)
        (unlocked,) = (~is_locked).nonzero(as_tuple=True)
        if len(unlocked):
            last_locked = current.select_rows(unlocked)
            folds, is_located = _locate_fold_in_bracket(
                omega, active_couplings[unlocked], last_locked, trial_control[unlocked]
            )
            state.set_rows(active[unlocked[is_located]], folds.select_rows(is_located))
            is_finished[unlocked] = is_located
            control_steps[active[unlocked]] = (last_locked.control - trial_control[unlocked]) / 2
        active = active[~is_finished]
        if len(active) == 0:
            return state
    raise RuntimeError(
        "The locking threshold did not converge for the normalised couplings "
        f"{couplings[active[0]].tolist()}."
    )


def _locate_fold_in_bracket(
    omega: Tensor, couplings: Tensor, last_locked: FoldPoint, lower_control: Tensor
) -> tuple[FoldPoint, Tensor]:
    """Look for a fold between a locked state and a lower control at which locking failed.

    Args:
        omega: The `N` frequencies.
        couplings: A `K x N x N` tensor.
        last_locked: The `K` locked states at the upper end of the bracket.
        lower_control: The `K` controls at the lower end.

    Returns:
        The `K` folds, and the `K`-dim mask of those that are valid.
    """
    control, phase, _ = last_locked
    eigenvalue, mode = _compute_critical_mode(omega, couplings, control, phase)
    start = FoldPoint(control, phase, mode)
    folds, is_solved = _solve_fold_equations(omega, couplings, start, _MAX_FOLD_DISTANCE)
    is_solved &= (folds.control >= lower_control) & (folds.control <= control)
    # If two modes become critical at once, Newton's method cannot converge, but bisection does.
    is_narrow = control - lower_control < _BRACKET_TOLERANCE
    is_bisected = is_narrow & (eigenvalue < _MAX_CRITICAL_EIGENVALUE) & ~is_solved
    upper_end = start._replace(control=control.where(control > _MIN_NONZERO_CONTROL, 0.0))
    folds.set_rows(is_bisected, upper_end.select_rows(is_bisected))
    return folds, is_solved | is_bisected
