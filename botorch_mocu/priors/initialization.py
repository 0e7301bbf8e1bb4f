"""A coordinate search for the order of magnitude of each location and scale of a prior."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_mocu.priors.families import Family, State
from botorch_mocu.priors.statements import Statement

NUM_SCAN_SAMPLES = 64  # Few suffice for an order of magnitude, and hundreds of states are scored.
MAX_SWEEPS = 12  # A location and a scale depend on each other, so the scan alternates.
MIN_IMPROVEMENT = 0.02  # Smaller improvements are left to the local search.
TIE_TOLERANCE = 1e-9  # Scores within it differ only by rounding error.
MIN_SURROGATE_MEAN = 1e-6  # Keeps the log of `Statement.guide` finite.
NARROW_PRIOR_DISCOUNT = 10  # A prior that is too narrow is feasible, and only a slow start.
MIN_INTEGRAND_SD = 1e-300  # Avoids 0 / 0 for a constant integrand.


def scan_magnitudes(family: Family, statements: Sequence[Statement], state: State) -> State:
    """Rescale one location or scale of `state` at a time, to approximately satisfy `statements`."""
    for _ in range(MAX_SWEEPS):
        axis = 0
        has_changed = False
        while (rescaled := family.list_rescaled_states(state, axis, NUM_SCAN_SAMPLES)) is not None:
            candidates, samples = rescaled
            scores = _score_violations(family, statements, candidates[0], samples)
            current_samples = family.draw_samples(state, NUM_SCAN_SAMPLES)[None]
            current_score = _score_violations(family, statements, state, current_samples)
            if scores.min() < current_score - MIN_IMPROVEMENT:
                # Of tied scales, the widest is the closest to the maximum entropy.
                ties = (scores <= scores.min() + TIE_TOLERANCE).nonzero()
                state = candidates[int(ties[-1 if axis % 2 else 0])]
                has_changed = True
            axis += 1
        if not has_changed:
            break
    return state


def _score_violations(
    family: Family, statements: Sequence[Statement], state: State, samples: Tensor
) -> Tensor:
    """Score, on a log scale, how far each of `S` priors is from satisfying the statements.

    Args:
        family: The family of the priors.
        statements: The constraints.
        state: Any of the priors, to test which statements have a closed form.
        samples: The `S x n x num_parameters` samples of the priors.

    Returns:
        `S` scores. Lower is better.
    """
    flat_samples = samples.flatten(0, 1)
    scores = samples.new_zeros(len(samples))
    for statement in statements:
        surrogate = statement.guide(family, flat_samples)
        if surrogate is not None:
            log_mean = surrogate.view(len(samples), -1).mean(-1).clamp_min(MIN_SURROGATE_MEAN).log()
            scores += log_mean.maximum(-log_mean / NARROW_PRIOR_DISCOUNT)
        elif statement.closed_form(family, state) is None:
            values = statement.integrand(family, flat_samples).view(len(samples), -1)
            mean = values.mean(-1)
            bounds = statement.lower, statement.upper
            violation = (mean - mean.clamp(*bounds)).abs()
            magnitude = max(abs(bound) for bound in bounds if math.isfinite(bound))
            scores += (violation / (magnitude or values.std(-1) + MIN_INTEGRAND_SD)).log1p()
    return scores.nan_to_num(torch.inf, torch.inf)
