"""Seeded sampling in float64 that does not change the state of the global random generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

# Keeps uniform samples off 0 and 1, where inverse CDFs are infinite.
_BOUNDARY_MARGIN = 1e-10
# Callers request a few shapes repeatedly; the limit bounds the memory.
_SOBOL_CACHE_SIZE = 32
# The growth of the gaps in `thin_ranking`. A higher exponent concentrates on the top ranks.
_THINNING_EXPONENT = 3


def draw_sobol(n: int, d: int, seed: int, device: torch.device) -> Tensor:
    """Draw `n x d` scrambled Sobol points in the interior of the unit cube."""
    points = SobolEngine(max(d, 1), scramble=True, seed=seed).draw(n, dtype=torch.float64)[:, :d]
    return points.clamp(_BOUNDARY_MARGIN, 1 - _BOUNDARY_MARGIN).to(device)


def draw_sobol_normal(n: int, d: int, seed: int, device: torch.device) -> Tensor:
    """Draw `n x d` quasi-random standard normal samples."""
    return torch.special.ndtri(draw_sobol(n, d, seed, device))


@lru_cache(maxsize=_SOBOL_CACHE_SIZE)
def draw_midpoint_sobol(n: int, d: int, seed: int, device: torch.device) -> Tensor:
    """Draw `n x d` Sobol points, each column rounded by rank to the `n`-point midpoint rule.

    The result is cached, so callers must not modify it.
    """
    return (draw_sobol(n, d, seed, device).argsort(0).argsort(0).double() + 0.5) / n


def shuffle_rows(rows: Tensor, seed: int) -> Tensor:
    """Permute the `n x ...` rows randomly. This decorrelates two Sobol sequences."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def sample_categorical(log_weights: Tensor, uniform: Tensor) -> Tensor:
    """Sample a categorical distribution through its inverse CDF.

    Args:
        log_weights: The `k` normalized log probabilities.
        uniform: Uniform samples in `[0, 1]`, of shape `...`.

    Returns:
        Category indices, of shape `...`.
    """
    return torch.bucketize(uniform.contiguous(), log_weights.exp().cumsum(0)[:-1])


def resample_systematic(weights: Tensor, n: int, offset: float = 0.5) -> Tensor:
    """Draw indices by systematic resampling: each count is within 1 of its expectation.

    Args:
        weights: `k` non-negative weights, which need not be normalized.
        n: The number of indices.
        offset: The position in `[0, 1)` of the sample within each of the `n` strata.

    Returns:
        `n` sorted indices into `weights`.
    """
    cumulative = weights.cumsum(0)
    positions = (torch.arange(n, dtype=cumulative.dtype, device=cumulative.device) + offset) / n
    return torch.searchsorted(cumulative, positions * cumulative[-1], right=True)


def map_to_simplex(uniform: Tensor) -> Tensor:
    """Map `n x (m - 1)` uniform samples to `n x m` points that are uniform on the simplex."""
    order_statistics = uniform.sort(dim=-1).values
    zeros = uniform.new_zeros(len(uniform), 1)
    return order_statistics.diff(prepend=zeros, append=zeros + 1)


def draw_simplex_points(n: int, m: int, seed: int, device: torch.device) -> Tensor:
    """Draw `n x m` quasi-random points on the simplex: non-negative rows that sum to 1."""
    return map_to_simplex(draw_midpoint_sobol(n, m - 1, seed, device))


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generator, which `torch.distributions` uses, and restore it on exit."""
    is_cpu = device.type == "cpu"
    set_seed = torch.default_generator.manual_seed if is_cpu else torch.manual_seed
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        set_seed(seed % 2**63)
        yield


def thin_ranking(order: Tensor, max_count: int) -> Tensor:
    """Subsample a ranking: half from its top, and half with growing gaps from the remainder.

    Args:
        order: `n` indices, the best first.
        max_count: The maximum number to keep.

    Returns:
        `min(n, max_count)` of the indices, in the same order.
    """
    if len(order) <= max_count:
        return order
    num_top = max_count // 2
    steps = torch.arange(max_count - num_top, device=order.device)
    skipped = (len(order) - max_count) * (steps.double() / len(steps)) ** _THINNING_EXPONENT
    return torch.cat([order[:num_top], order[num_top + steps + skipped.long()]])
