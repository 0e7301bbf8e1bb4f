"""The expected gain from one observation: the integral of the upper envelope, in closed form."""

import math

import torch
from torch import Tensor

from botorch_mocu.numerics.envelope import (
    NUM_NODES,
    Z_LIMIT,
    UpdateLines,
    compute_line_differences,
    compute_pair_differences,
    find_breakpoints,
)

#: A finite substitute for the log of zero, since BoTorch's optimizers raise on `-inf`.
LOG_ZERO = -(Z_LIMIT**2) / 2

# Smaller values count as zero: the gradient of their log would be close to overflow.
_MIN_POSITIVE = 1e-290
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def compute_safe_log(values: Tensor) -> Tensor:
    """Compute the elementwise log, with `LOG_ZERO` and zero gradient for non-positive values."""
    is_positive = values > _MIN_POSITIVE
    return values.where(is_positive, 1.0).log().where(is_positive, LOG_ZERO)


def compute_log_expected_gain(
    lines: UpdateLines, incumbent: Tensor, num_nodes: int = NUM_NODES
) -> Tensor:
    r"""Compute the log of `E_y[max_a E[f(a) | y]] - E[f(incumbent)]`.

    Each member starts from the action that is optimal at its outcome mean. Every breakpoint then
    adds the integral of the difference of its two lines, over the tail that excludes that mean, so
    that tiny gains are never a difference of large numbers. The integrand is continuous at a
    breakpoint, so holding the breakpoints fixed leaves the gradient exact.

    Args:
        lines: `b` problems, in float64, with normalized log weights.
        incumbent: The `b` indices of the actions that would be chosen without the observation.
        num_nodes: The resolution of the search for breakpoints.

    Returns:
        A tensor of `b` log gains, none below `LOG_ZERO`.
    """
    breakpoints, actions_at_means = find_breakpoints(lines, num_nodes)
    problem_index = breakpoints.problem_index
    intercept, slope = compute_line_differences(lines, problem_index, breakpoints.actions)
    mean, sd, log_weight = lines.stack_mixture_parameters()[:, problem_index]
    tail_sign = torch.where(breakpoints.y.unsqueeze(-1) >= mean, 1.0, -1.0)
    z = tail_sign * (breakpoints.y.unsqueeze(-1) - mean) / sd
    mills_ratio = torch.special.erfcx(z / math.sqrt(2)) * math.sqrt(math.pi / 2)
    tail_terms = slope + tail_sign * intercept * mills_ratio
    log_densities = log_weight - z.square() / 2 - _LOG_SQRT_2PI

    incumbents = incumbent.unsqueeze(-1).expand_as(actions_at_means)
    action_pairs = torch.stack([incumbents, actions_at_means], dim=-1)
    central_terms = compute_pair_differences(lines.intercept.gather(-1, action_pairs).mT)

    # A signed log-sum-exp: one member's term may be negative where the average is positive.
    terms = torch.cat([central_terms, tail_terms])
    log_factors = torch.cat([lines.log_weight, log_densities])
    all_problems = torch.arange(len(central_terms), device=problem_index.device)
    term_problems = torch.cat([all_problems, problem_index])
    with torch.no_grad():
        log_magnitudes = (log_factors + compute_safe_log(terms.abs())).amax(-1)
        shift = torch.full_like(central_terms[:, 0], LOG_ZERO)
        shift.scatter_reduce_(0, term_problems, log_magnitudes, "amax")
    log_factors = log_factors - shift[term_problems].unsqueeze(-1)
    factors = log_factors.where(terms.abs() > _MIN_POSITIVE, -math.inf).exp()
    total = torch.zeros_like(shift).index_add(0, term_problems, (terms * factors).sum(-1))
    return (compute_safe_log(total) + shift).clamp_min(LOG_ZERO)
