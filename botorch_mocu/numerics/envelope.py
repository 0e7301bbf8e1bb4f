r"""The upper envelope of the actions' posterior means, as a function of one observation.

Under ensemble member `i`, the observation is `y = outcome_mean_i + outcome_sd_i z_i` with `z_i`
standard normal, and it updates the posterior mean of action `a` along the line
`intercept_ia + slope_ia z_i`. It also updates the member weights, so an action's value is a curve
in `y`, and the optimal value is the upper envelope of those curves. This module finds the
envelope's breakpoints, without gradients.

Shapes: `b` independent problems, `M` members, `A` actions, `n` breakpoints.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

#: Breakpoints beyond this many standard deviations exceed the precision of float64.
Z_LIMIT = 1e6
#: The approximate number of grid nodes for a mixture. More miss fewer actions, at linear cost.
NUM_NODES = 40

# In standard deviations. Sparse, since tail nodes only have to bracket the breakpoints there.
_TAIL_NODES = (5.0, 10.0, Z_LIMIT)
# One member's breakpoints are all found on any grid, whose size only saves rounds of splitting.
_NUM_GAUSSIAN_NODES = 17
# In standard deviations: the half-width of that grid, which covers over 99.9% of the outcomes.
_GAUSSIAN_GRID_RADIUS = 3.5
# The members of highest weight position the nodes. The cap bounds the size of the grid.
_MAX_GRID_MEMBERS = 32
# Beyond this many members the node count grows in proportion, as the curves get more complex.
_MEMBERS_PER_GRID = 8
# The minimum for each member in the pilot grid, so that a narrow member is still resolved.
_MIN_PILOT_NODES = 12
# In standard deviations: the half-width of a member's pilot grid. Tail nodes cover the rest.
_PILOT_GRID_RADIUS = 4.0
# Keeps the cumulative node density strictly increasing, and hence invertible.
_MIN_NODE_DENSITY = 1e-12
# A bracket this far below the highest log density has a relative mass under 1e-13.
_NEGLIGIBLE_LOG_DENSITY = 30.0
# Elements in one chunk of the matrix product: small enough to stay in the CPU cache.
_CHUNK_ELEMENTS = 2**19
# From this many actions the product dominates the run time, so it uses float32 and fewer nodes.
_LARGE_ACTION_COUNT = 512
# Slopes within this factor of 1 can be cast to float32 before rescaling, without overflow.
_MAX_FLOAT32_RESCALE = 2.0**40
# Smaller weights do not affect the argmax, and would give slow denormal numbers in float32.
_MIN_FLOAT32_WEIGHT = 1e-20
# Relative differences below this are float64 rounding error.
_ROUNDING_TOLERANCE = 1e-13
# Relative to the smallest outcome sd. The gain's error is quadratic in a breakpoint's error.
_ROOT_TOLERANCE = 1e-6
# A safeguard: the root search normally ends at its tolerance.
_MAX_ROOT_ITERATIONS = 80
# After this iteration Newton's method alternates with bisection, which guarantees progress.
_MAX_PURE_NEWTON_ITERATION = 8
# The block length in `compute_argmax`: a multiple of the SIMD vector widths.
_ARGMAX_BLOCK_SIZE = 32
# With fewer blocks per row, or fewer elements in total, the overhead of blocking outweighs it.
_MIN_ARGMAX_BLOCKS = 4
_MIN_ARGMAX_ELEMENTS = 2**15


class UpdateLines(NamedTuple):
    """The posterior mean of each action under each member, as a line in the z-score of `y`."""

    intercept: Tensor  # b x M x A: the current posterior mean
    slope: Tensor  # b x M x A: its change per standard deviation of `y`
    outcome_mean: Tensor  # b x M
    outcome_sd: Tensor  # b x M, including the observation noise
    log_weight: Tensor  # b x M

    def stack_mixture_parameters(self) -> Tensor:
        """Stack `outcome_mean`, `outcome_sd` and `log_weight` into a `3 x b x M` tensor."""
        return torch.stack([self.outcome_mean, self.outcome_sd, self.log_weight])


class Breakpoints(NamedTuple):
    """The outcomes at which the optimal action changes, concatenated over the problems."""

    problem_index: Tensor  # n
    actions: Tensor  # n x 2: the optimal action below the breakpoint, and above it
    y: Tensor  # n


def compute_pair_differences(pairs: Tensor) -> Tensor:
    """Subtract the first of each pair from the second. Duplicates differ by exactly zero.

    Args:
        pairs: An `n x 2 x ...` tensor.

    Returns:
        The `n x ...` differences, with those within rounding error set to zero.
    """
    first, second = pairs.unbind(1)
    delta = second - first
    return delta * (delta.abs() > _ROUNDING_TOLERANCE * first.abs())


def compute_line_differences(
    lines: UpdateLines, problem_index: Tensor, actions: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute how the optimal line changes across each breakpoint.

    Args:
        lines: The `b` problems.
        problem_index: The problem of each of `n` breakpoints.
        actions: The `n x 2` optimal actions below and above each breakpoint.

    Returns:
        The differences of the intercepts and of the slopes, both `n x M`.
    """
    rows = problem_index.unsqueeze(-1)
    return (
        compute_pair_differences(lines.intercept[rows, :, actions]),
        compute_pair_differences(lines.slope[rows, :, actions]),
    )


@torch.no_grad()
def find_breakpoints(lines: UpdateLines, num_nodes: int) -> tuple[Breakpoints, Tensor]:
    """Find the breakpoints of the upper envelope.

    Wherever adjacent grid nodes have different optimal actions, the intersection of their curves
    is solved for and all actions are compared there; a third optimal action splits the bracket.
    For one member the envelope is convex, so this finds every breakpoint. For several it can miss
    an action that is optimal only between two nodes with the same optimal action.

    Args:
        lines: The `b` problems.
        num_nodes: The approximate size of the initial grid, for more than one member.

    Returns:
        The breakpoints, and the `b x M` optimal actions at `y = lines.outcome_mean`.
    """
    evaluator = _EnvelopeEvaluator(lines)
    nodes = _build_grid(lines, num_nodes)
    node_actions = evaluator.find_best_actions(nodes)
    nodes, order = nodes.sort(dim=-1)
    node_actions = node_actions.gather(-1, order)
    action_pairs = node_actions.unfold(-1, 2, 1)
    is_bracket = action_pairs[..., 0] != action_pairs[..., 1]
    problem_index, interval_index = is_bracket.nonzero(as_tuple=True)
    actions = action_pairs[problem_index, interval_index]
    brackets = nodes.unfold(-1, 2, 1)[problem_index, interval_index]

    rounds = []
    keep_masks = []
    max_log_density = torch.full_like(nodes[:, 0], -math.inf)
    while True:
        y, needs_check = _solve_brackets(lines, problem_index, actions, brackets, max_log_density)
        rounds.append((problem_index, actions, y))
        keep_masks.append(torch.ones_like(needs_check))
        index = needs_check.nonzero().squeeze(-1)
        if len(index) == 0:
            break
        challengers = evaluator.find_best_actions_ragged(problem_index[index], y[index])
        is_third_action = (challengers.unsqueeze(-1) != actions[index]).all(-1)
        (split_rows,) = is_third_action.nonzero(as_tuple=True)
        if len(split_rows) == 0:
            break
        index = index[split_rows]
        keep_masks[-1][index] = False
        problem_index = problem_index[index].repeat_interleave(2)
        actions = _split_pairs(actions[index], challengers[split_rows])
        brackets = _split_pairs(brackets[index], y[index])
    index = torch.cat(keep_masks).nonzero().squeeze(-1)
    problem_index, actions, y = (torch.cat(field)[index] for field in zip(*rounds, strict=True))

    # A telescoping sum of action indices, from the lowest node over the breakpoints below a mean.
    increments = actions.diff() * (y.unsqueeze(-1) < lines.outcome_mean[problem_index])
    lowest_node_actions = node_actions[:, :1].expand_as(lines.outcome_mean)
    actions_at_means = lowest_node_actions.index_add(0, problem_index, increments)
    return Breakpoints(problem_index, actions, y), actions_at_means


def _split_pairs(pairs: Tensor, middle: Tensor) -> Tensor:
    """Split `n x 2` pairs at `n` middle values into `2n x 2` consecutive pairs."""
    first, last = pairs.unbind(-1)
    return torch.stack([first, middle, middle, last], dim=-1).view(-1, 2)


@cache
def _compute_midpoints(count: int, radius: float, device: torch.device) -> Tensor:
    """Compute the midpoints of `count` equal subintervals of `[-radius, radius]`."""
    ranks = torch.arange(count, dtype=torch.float64, device=device)
    return ((2 * ranks + 1) / count - 1) * radius


def _build_grid(lines: UpdateLines, num_nodes: int) -> Tensor:
    """Build an unsorted `b x G` grid of outcomes, over the central region and the tails."""
    mean = lines.outcome_mean.unsqueeze(-1)
    sd = lines.outcome_sd.unsqueeze(-1)
    if mean.shape[1] == 1:
        z = _compute_midpoints(_NUM_GAUSSIAN_NODES, _GAUSSIAN_GRID_RADIUS, mean.device)
        central_nodes = torch.addcmul(mean, sd, z)[:, 0]
    else:
        member_order = lines.log_weight.argsort(descending=True, stable=True)
        top_members = member_order[:, :_MAX_GRID_MEMBERS, None]
        count = max(num_nodes, num_nodes * top_members.shape[1] // _MEMBERS_PER_GRID)
        if lines.slope.shape[-1] < _LARGE_ACTION_COUNT:
            count += count // 2
        adaptive_nodes = _build_adaptive_nodes(lines, top_members, count)
        central_nodes = torch.cat([mean.gather(1, top_members)[..., 0], adaptive_nodes], dim=-1)
    tail = sd * mean.new_tensor(_TAIL_NODES)
    return torch.cat([central_nodes, (mean - tail).amin(1), (mean + tail).amax(1)], -1)


def _build_adaptive_nodes(lines: UpdateLines, top_members: Tensor, count: int) -> Tensor:
    """Build nodes that are dense where `y` is probable and the lines' coefficients vary fast.

    The error in a grid interval is about its probability times the squared variation of the
    coefficients. The errors are equalized by a node density proportional to their cube root.

    Args:
        lines: The `b` problems.
        top_members: The `b x k x 1` indices of the members that position the pilot grid.
        count: The number of nodes.

    Returns:
        `b x count` outcomes.
    """
    mean = lines.outcome_mean.unsqueeze(-1)
    sd = lines.outcome_sd.unsqueeze(-1)
    log_weight = lines.log_weight.unsqueeze(-1)
    nodes_per_member = max(_MIN_PILOT_NODES, 2 * count // top_members.shape[1])
    pilot_z = _compute_midpoints(nodes_per_member, _PILOT_GRID_RADIUS, mean.device)
    pilot = torch.addcmul(mean.gather(1, top_members), sd.gather(1, top_members), pilot_z)
    pilot = pilot.flatten(1).sort(dim=-1).values
    z = ((pilot.unsqueeze(1) - mean) / sd).float()
    log_density = torch.addcmul((log_weight - (sd / sd[:, :1]).log()).float(), z, z, value=-0.5)
    weight = log_density.softmax(1)
    variation = weight.diff().abs_().sum(1) + (weight * z).diff().abs_().sum(1)
    density = log_density.amax(1).exp_()
    mass = (density[:, 1:] + density[:, :-1]) * (pilot.diff() / sd[:, 0])
    node_density = (mass * variation.square()).pow_(1 / 3).add_(_MIN_NODE_DENSITY)

    # Invert the piecewise linear cumulative node density at equally spaced quantiles.
    cumulative = node_density.cumsum(-1)
    targets = cumulative[:, -1:] * (_compute_midpoints(count, 0.5, mean.device) + 0.5)
    index = torch.searchsorted(cumulative, targets)
    remainder = (cumulative.gather(-1, index) - targets) / node_density.gather(-1, index)
    return torch.lerp(pilot.gather(-1, index + 1), pilot.gather(-1, index), remainder)


class _EnvelopeEvaluator:
    """Finds the optimal action at given outcomes, with one matrix product for each problem."""

    def __init__(self, lines: UpdateLines) -> None:
        _, num_members, num_actions = lines.slope.shape
        intercept = lines.intercept
        self._slope = lines.slope
        # The argmax only brackets the breakpoints. With many curves, the error of float32 is far
        # below that of the node spacing, and float32 is twice as fast.
        if num_members > 1 and num_actions >= _LARGE_ACTION_COUNT:
            # Multiplication by a power of 2 is exact.
            factor = 2.0 ** -lines.outcome_sd.amax().log2().round().item()
            if intercept.stride(0) == 0:
                intercept = intercept[:1]
            intercept = ((intercept - intercept.amax(-1, keepdim=True)) * factor).float()
            if 1 / _MAX_FLOAT32_RESCALE < factor < _MAX_FLOAT32_RESCALE:
                self._slope = lines.slope.float().mul_(factor)
            else:
                self._slope = (lines.slope * factor).float()
        self._intercept = intercept.expand_as(self._slope)
        log_peak_density = lines.log_weight - lines.outcome_sd.log()
        parameters = [lines.outcome_mean, lines.outcome_sd, log_peak_density]
        self._mixture = torch.stack(parameters).unsqueeze(-1)

    def find_best_actions(self, y: Tensor, problem_index: Tensor | None = None) -> Tensor:
        """Find the optimal action at a grid of outcomes.

        Args:
            y: `k x G` outcomes.
            problem_index: The problem of each of the `k` rows. By default, all `b` in order.

        Returns:
            `k x G` action indices.
        """
        mixture = self._mixture if problem_index is None else self._mixture[:, problem_index]
        mean, sd, log_peak_density = mixture
        z = (y.unsqueeze(1) - mean) / sd
        weight = torch.addcmul(log_peak_density, z, z, value=-0.5).softmax(1)
        if self._slope.dtype != z.dtype:
            weight = torch.threshold(weight, _MIN_FLOAT32_WEIGHT, 0.0)
        features = torch.cat([weight, weight * z], dim=1).to(self._slope.dtype).mT
        chunk_size = max(1, _CHUNK_ELEMENTS // (max(features.shape[1:]) * self._slope.shape[-1]))
        best_actions = []
        for start in range(0, len(y), chunk_size):
            chunk = slice(start, start + chunk_size)
            rows = chunk if problem_index is None else problem_index[chunk]
            coefficients = torch.cat([self._intercept[rows], self._slope[rows]], dim=1)
            best_actions.append(compute_argmax(features[chunk] @ coefficients))
        return torch.cat(best_actions)

    def find_best_actions_ragged(self, problem_index: Tensor, y: Tensor) -> Tensor:
        """Find the `n` optimal actions at `n` outcomes `y`, whose `problem_index` is sorted."""
        problems, row, counts = problem_index.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        row_starts = torch.searchsorted(problem_index, problem_index)
        column = torch.arange(len(y), device=y.device) - row_starts
        padded = y.new_zeros(len(problems), int(counts.max())).index_put_((row, column), y)
        has_all_problems = len(problems) == len(self._slope)
        return self.find_best_actions(padded, None if has_all_problems else problems)[row, column]


def compute_argmax(values: Tensor) -> Tensor:
    """Compute `values.argmax(-1)` through `amax`, which unlike `argmax` is vectorized on a CPU.

    Args:
        values: A `... x n` tensor.

    Returns:
        The `...` indices of the maxima. Ties may be broken differently than by `argmax`.
    """
    size = values.shape[-1]
    if size < _MIN_ARGMAX_BLOCKS * _ARGMAX_BLOCK_SIZE or values.numel() < _MIN_ARGMAX_ELEMENTS:
        return values.max(-1).indices
    lane_maxima = values.unfold(-1, _ARGMAX_BLOCK_SIZE, _ARGMAX_BLOCK_SIZE).amax(-2)
    remainder_size = size % _ARGMAX_BLOCK_SIZE
    remainder_lanes = lane_maxima[..., :remainder_size]
    torch.maximum(remainder_lanes, values[..., size - remainder_size :], out=remainder_lanes)
    best_lane = lane_maxima.max(-1, keepdim=True).indices
    block_starts = torch.arange(0, size, _ARGMAX_BLOCK_SIZE, device=values.device)
    index = (best_lane + block_starts).clamp_max_(size - 1)
    return index.gather(-1, values.gather(-1, index).max(-1, keepdim=True).indices).squeeze(-1)


def _solve_brackets(
    lines: UpdateLines,
    problem_index: Tensor,
    actions: Tensor,
    brackets: Tensor,
    max_log_density: Tensor,
) -> tuple[Tensor, Tensor]:
    """Solve for the intersection of two actions' curves in each bracket.

    Args:
        lines: The `b` problems.
        problem_index: The problem of each of `n` brackets.
        actions: The `n x 2` optimal actions at the ends of the brackets.
        brackets: The `n x 2` lower and upper outcomes.
        max_log_density: The `b` highest log densities at a breakpoint so far. Updated in-place.

    Returns:
        The `n` intersections, and an `n` mask of those where a third action could matter.
    """
    intercept, slope = (
        delta.T for delta in compute_line_differences(lines, problem_index, actions)
    )
    mean, sd, log_weight = lines.stack_mixture_parameters().mT[..., problem_index]
    lower, upper = brackets.unbind(-1)
    tolerance = _ROOT_TOLERANCE * sd.amin(0)
    if len(mean) == 1:
        y = (mean - sd * intercept / slope)[0].nan_to_num_().clamp_(lower, upper)
    else:
        mixture = (mean, sd, log_weight - sd.log())
        y = _find_roots(
            intercept.contiguous(), slope.contiguous(), mixture, lower, upper, tolerance
        )
    z = (torch.stack([y.expand_as(mean), mean.clamp(lower, upper)]) - mean) / sd
    root_log_density, bracket_log_density = torch.addcmul(log_weight, z, z, value=-0.5).amax(1)
    is_distinct = intercept.any(0) | slope.any(0)
    root_log_density = root_log_density.where(is_distinct, -math.inf)
    max_log_density.scatter_reduce_(0, problem_index, root_log_density, "amax")
    is_probable = bracket_log_density > max_log_density[problem_index] - _NEGLIGIBLE_LOG_DENSITY
    # All actions were already compared at the ends of the bracket. This test also terminates the
    # splitting where many curves intersect in one point.
    is_interior = torch.minimum(y - lower, upper - y) > 2 * tolerance
    return y, is_distinct & is_probable & is_interior


def _find_roots(
    intercept: Tensor,
    slope: Tensor,
    mixture: tuple[Tensor, Tensor, Tensor],
    lower: Tensor,
    upper: Tensor,
    tolerance: Tensor,
) -> Tensor:
    """Find a root of each posterior-weighted sum of lines, by safeguarded Newton iteration.

    Args:
        intercept: The `M x n` intercepts.
        slope: The `M x n` slopes with respect to each member's z-score.
        mixture: The `M x n` outcome means, outcome sds and log peak densities.
        lower: The `n` lower ends of the brackets, where the sums are non-positive.
        upper: The `n` upper ends of the brackets, where the sums are non-negative.
        tolerance: The `n` absolute tolerances.

    Returns:
        The `n` roots.
    """
    mean, sd, log_peak_density = mixture
    gradient = slope / sd
    origin = mean.mean(0)
    max_sd = sd.amax(0)

    def bisect_brackets() -> Tensor:
        # In asinh coordinates, because tail brackets span orders of magnitude.
        end_sum = ((lower - origin) / max_sd).asinh() + ((upper - origin) / max_sd).asinh()
        return (origin + max_sd * (end_sum / 2).sinh()).clamp(lower, upper)

    y = bisect_brackets()
    for iteration in range(_MAX_ROOT_ITERATIONS):
        z = (y - mean) / sd
        weight = torch.addcmul(log_peak_density, z, z, value=-0.5).softmax(0)
        line_values = torch.addcmul(intercept, slope, z)
        residual = (weight * line_values).sum(0)
        derivative = (weight * torch.addcmul(gradient, residual - line_values, z / sd)).sum(0)
        lower = y.where(residual <= 0, lower)
        upper = y.where(residual >= 0, upper)
        previous_y = y
        y = y - residual / derivative
        is_accepted = (y >= lower) & (y <= upper)
        if iteration > _MAX_PURE_NEWTON_ITERATION and iteration % 2:
            is_accepted &= (y - previous_y).abs() <= tolerance
        if not is_accepted.all():
            y = y.where(is_accepted, bisect_brackets())
        if ((y - previous_y).abs() <= tolerance).all():
            break
    return y
