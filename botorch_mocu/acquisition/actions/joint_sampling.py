"""Joint posterior samples of several outputs at many designs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.ensemble import Ensemble, select_member_indices
from botorch_mocu.numerics.sampling import draw_midpoint_sobol, draw_sobol_normal, shuffle_rows

# Exact joint sampling takes cubic time, so it covers only this many designs.
MAX_EXACT_POINTS = 768
# Sobol base samples help only in low dimensions, so only this many leading designs get them.
NUM_QUASI_RANDOM_POINTS = 32


def draw_joint_samples(
    ensembles: Sequence[Ensemble],
    X: Tensor,
    num_samples: int,
    seed: int,
    exact_count: int = MAX_EXACT_POINTS,
) -> list[Tensor]:
    """Draw joint posterior samples of the latent functions.

    Args:
        ensembles: The posterior of each of `m` outputs.
        X: `n x d` designs, in order of decreasing importance.
        num_samples: The number `S` of samples.
        seed: The seed of the base samples.
        exact_count: The number of leading designs that are sampled exactly. The others are
            conditionally independent given those.

    Returns:
        `m` tensors of shape `S x n`.
    """
    m = len(ensembles)
    generator = torch.Generator().manual_seed(seed)
    uniform_samples = shuffle_rows(draw_midpoint_sobol(num_samples, m, seed, X.device), seed)
    if len({ensemble.weight_group for ensemble in ensembles}) == 1:
        # Sorting gives each member consecutive Sobol points, which have low discrepancy themselves.
        uniform_samples = uniform_samples.sort(dim=0).values
    member_indices = select_member_indices(ensembles, uniform_samples)
    sobol_normals = draw_sobol_normal(num_samples, NUM_QUASI_RANDOM_POINTS * m, seed + 1, X.device)
    samples = []
    for j, ensemble in enumerate(ensembles):
        shape = num_samples, len(X) * ensemble.samples_per_action
        base_samples = torch.randn(shape, generator=generator, dtype=torch.float32).to(X.device)
        base_samples[:, :NUM_QUASI_RANDOM_POINTS] = sobol_normals[:, j::m][:, : shape[1]]
        samples.append(ensemble.sample_joint(X, member_indices[j], base_samples, exact_count))
    return samples
