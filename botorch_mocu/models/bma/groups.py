"""Groups of members that come from one prior, and the model average over such groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from botorch.models import ModelListGP
from botorch.models.model import Model
from torch import Tensor
from torch.nn.functional import pad

from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.sampled.gps import EFFECT_KINDS, TEMPERING_EXPONENT, SampledGPs
from botorch_mocu.support.checks import check_finite

NO_KNOWLEDGE = "no knowledge"  # The entry of `BMAModel.recipes` for the sampled members.


class MemberGroup(NamedTuple):
    """`K` members with `m` outputs each, which share an entry of `BMAModel.recipes`."""

    name: str
    members: list[Model]
    member_names: list[str]
    log_weights: Tensor  # m x K, normalized within the group
    log_evidence: Tensor  # m


def stack_outputs(
    gps_by_output: Sequence[Sequence[Model]], log_weights_by_output: Sequence[Tensor]
) -> tuple[list[Model], Tensor]:
    """Combine single-output GPs into members. An output with fewer GPs repeats some at weight 0.

    Args:
        gps_by_output: Up to `K` GPs for each of `m` outputs.
        log_weights_by_output: A vector of their log weights for each output.

    Returns:
        `K` members with `m` outputs, and their `m x K` log weights.
    """
    member_count = max(map(len, gps_by_output))
    padded_gps = [(list(gps) * member_count)[:member_count] for gps in gps_by_output]
    members = [
        gps[0] if len(gps) == 1 else ModelListGP(*gps) for gps in zip(*padded_gps, strict=True)
    ]
    padded_log_weights = [
        pad(log_weights, (0, member_count - len(log_weights)), value=-torch.inf)
        for log_weights in log_weights_by_output
    ]
    return members, torch.stack(padded_log_weights)


def _build_sampled_group(sampled_gps: Sequence[SampledGPs]) -> MemberGroup:
    """Group the sampled members of all outputs, and name each after its dominant kind of effect."""
    log_evidence = torch.stack([gps.log_marginal_likelihood for gps in sampled_gps])
    members, log_weights = stack_outputs(
        [gps.build_models() for gps in sampled_gps], [gps.log_weights for gps in sampled_gps]
    )
    indices = torch.arange(len(members), device=log_evidence.device)
    fractions = [gps.variance_fractions[indices % len(gps.log_weights)] for gps in sampled_gps]
    dominant_kinds = torch.stack(fractions).sum(0).argmax(-1).tolist()
    names = [f"draw {i + 1}, mostly {EFFECT_KINDS[kind]}" for i, kind in enumerate(dominant_kinds)]
    return MemberGroup(NO_KNOWLEDGE, members, names, log_weights, log_evidence)


def average_groups(
    groups: Sequence[MemberGroup], prior_weights: Tensor, evidence_power: float
) -> BMAModel:
    """Build the average of all members, with each group weighted by prior weight times evidence.

    Args:
        groups: `G` groups.
        prior_weights: A `G` or `m x G` tensor.
        evidence_power: The power to which the groups' evidence has already been raised.
    """
    log_evidence = torch.stack([group.log_evidence for group in groups], dim=-1)
    check_finite("The evidence (outputs x members)", log_evidence)
    group_log_weights = (log_evidence + prior_weights.log()).log_softmax(-1)
    log_weights = torch.cat(
        [group_log_weights[:, [i]] + group.log_weights for i, group in enumerate(groups)], dim=-1
    )
    model = BMAModel([member for group in groups for member in group.members], log_weights.exp())
    model.log_weights = log_weights  # A weight that underflows to 0 could never recover.
    model.names = [name for group in groups for name in group.member_names]
    model.recipes = [group.name for group in groups for _ in group.members]
    model.evidence_power = evidence_power
    return model


def build_sampled_bma(
    sampled_gps: Sequence[SampledGPs], informed_groups: Sequence[MemberGroup] = ()
) -> BMAModel:
    """Build the average of sampled members and any informed ones.

    Args:
        sampled_gps: The sampled members of each output.
        informed_groups: Members with prior knowledge, which share half of the prior weight.
    """
    informed_count = len(informed_groups)
    prior_weights = sampled_gps[0].noise.new_tensor([max(1, informed_count)] + [1] * informed_count)
    evidence_power = 1.0 if informed_groups else TEMPERING_EXPONENT
    groups = [_build_sampled_group(sampled_gps), *informed_groups]
    return average_groups(groups, prior_weights, evidence_power)
