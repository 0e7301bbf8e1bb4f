"""The fixed quasi-random base samples of fantasies, and their importance weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from botorch_mocu.acquisition.actions import ActionSet, Decision
from botorch_mocu.models.ensemble.conditioning import OutcomePredictive
from botorch_mocu.models.ensemble.ensemble import select_member_indices
from botorch_mocu.numerics.sampling import draw_midpoint_sobol, shuffle_rows

# Gains come from rare outcomes, so the proposal's sd exceeds 1 by these amounts: first for the
# newest experiment, then for the earliest ones. Inflating all would degenerate the weights.
SD_INFLATIONS = (0.8, 0.3, 0.3, 0.3)
# Sobol points lose uniformity in high dimensions, so this many experiments share one sequence.
EXPERIMENTS_PER_SEQUENCE = 16
# Enough bits for the index of any practical number of fantasies.
NUM_INDEX_BITS = 20


class BaseSamples(NamedTuple):
    """The random variates of `S` fantasies of `q` experiments with `m` outputs.

    Attributes:
        scenarios: `S x scenario_dim` uniform samples for the utility.
        member_indices: The `m x S` members that generate the outcomes.
        normals: The `m x S x q` outcomes, whitened by those members.
        log_weights: The `S` normalized log importance weights.
    """

    scenarios: Tensor
    member_indices: Tensor
    normals: Tensor
    log_weights: Tensor


def draw_base_samples(
    decision: Decision, num_samples: int, num_experiments: int, num_new: int
) -> BaseSamples:
    """Draw base samples in which an earlier experiment's values do not depend on later ones.

    Args:
        decision: The decision, which supplies the outputs and the seed.
        num_samples: The number `S` of fantasies.
        num_experiments: The number of experiments, including the pending ones.
        num_new: The number of trailing experiments whose gain is to be estimated.

    Returns:
        The base samples, with `m x S x num_experiments` normals.
    """
    ensembles = decision.action_set.ensembles
    weights = decision.utility.weights
    m = len(ensembles)
    num_objectives = len(weights)
    device = decision.X.device

    sequence_dim = EXPERIMENTS_PER_SEQUENCE * m
    dims = [m, decision.utility.scenario_dim, m, sequence_dim]
    sobol_samples = draw_midpoint_sobol(num_samples, sum(dims), decision.seed, device)
    newest, scenarios, member_samples, first_sequence = sobol_samples.split(dims, dim=1)
    num_sequences = math.ceil(num_experiments / EXPERIMENTS_PER_SEQUENCE)
    later_sequences = [
        shuffle_rows(draw_midpoint_sobol(num_samples, sequence_dim, seed, device), seed)
        for seed in range(decision.seed + 1, decision.seed + num_sequences)
    ]
    uniform_samples = torch.cat([newest, first_sequence, *later_sequences], dim=1)
    normals = torch.special.ndtri(uniform_samples).view(num_samples, -1, m)

    # A single new experiment takes column 0: the leading Sobol dimensions, which are the best.
    columns = list(range(1, num_experiments + 1))
    if num_new == 1:
        columns[-1] = 0
    normals = normals[:, columns]
    inflations = [SD_INFLATIONS[i] if i < len(SD_INFLATIONS) else 0 for i in columns]
    proposal_sds = normals.new_ones(len(columns), m)
    proposal_sds[:, :num_objectives] += normals.new_tensor(
        [[inflation / num_objectives] for inflation in inflations]
    )
    log_weights = (normals.square() * (1 - proposal_sds.square()) / 2).sum((1, 2)).log_softmax(0)
    # With mirrored samples, minimizing `-Y` gives the same values as maximizing `Y`.
    proposal_sds[:, :num_objectives] *= torch.where(weights < 0, -1, 1)
    member_indices = torch.stack(select_member_indices(ensembles, member_samples))
    normals = (normals * proposal_sds).permute(2, 0, 1)
    for k, j in decision.action_set.objective_by_constraint.items():
        member_indices[k] = member_indices[j]
        normals[k] = normals[j]
    return BaseSamples(scenarios, member_indices, normals, log_weights)


def shift_towards_feasibility(
    base_samples: BaseSamples,
    actions: ActionSet,
    predictives: list[OutcomePredictive],
    evaluation_mask: Tensor,
    num_earlier: int,
) -> tuple[list[Tensor], Tensor]:
    """Importance-sample feasible outcomes, which may be rare and yet carry all of the gain.

    The proposal is a defensive mixture. Half of the fantasies are unchanged. Each of the others
    shifts the constrained outputs of one new experiment to the nearest feasible mean.

    Args:
        base_samples: The base samples of `S` fantasies of `q` experiments.
        actions: The action set, which supplies the outcome constraints.
        predictives: Each output's predictive distribution at the `b x q` experiments.
        evaluation_mask: The `b x q x m` mask of measured outputs.
        num_earlier: The number of leading experiments that are not shifted.

    Returns:
        Each output's `(b x) S x q` normals, and the `(b x) S` log importance weights.
    """
    normals = base_samples.normals
    if not actions.constraint_bounds:
        return list(normals), base_samples.log_weights
    num_samples, q = normals.shape[1:]
    num_objectives = actions.num_objectives
    num_new = q - num_earlier

    output_shifts = []
    for j, (lower, upper) in enumerate(actions.constraint_bounds, start=num_objectives):
        predictive = predictives[j]
        sd = predictive.cholesky_factor.norm(dim=-1).unsqueeze(2)
        shift = (predictive.mean.clamp(lower, upper) - predictive.mean) / sd
        shift = shift * (j not in actions.objective_by_constraint)
        output_shifts.append(predictive.gather_members(shift, base_samples.member_indices[j]))
    is_measured = evaluation_mask[..., num_objectives:].movedim(-1, 0).unsqueeze(2)
    shifts = torch.stack(output_shifts) * is_measured

    # Split by the parity of the index's bits, since every second Sobol point is not uniform.
    indices = torch.arange(num_samples, device=shifts.device)
    bits = indices.unsqueeze(-1) >> torch.arange(NUM_INDEX_BITS, device=shifts.device) & 1
    is_shifted = bits.sum(-1) % 2 == 1
    components = torch.where(is_shifted, indices // 2 % num_new, num_new)
    component_mask = one_hot(components, num_new + 1).to(shifts)
    experiment_mask = pad(component_mask[:, :num_new], (num_earlier, 0))
    shifted_normals = normals[num_objectives:, None] + shifts * experiment_mask

    log_ratios = (shifts * (shifted_normals - shifts / 2)).sum(0)[..., num_earlier:]
    log_mixture_ratio = (pad(log_ratios, (0, 1)) + component_mask.mean(0).log()).logsumexp(-1)
    log_weights = base_samples.log_weights - log_mixture_ratio
    return [*normals[:num_objectives], *shifted_normals], log_weights
