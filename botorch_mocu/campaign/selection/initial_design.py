"""Batches before there is a surrogate: a warm start from source tasks, then space filling."""

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.domain import LinearConstraint
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.selection.risk import filter_risky_candidates
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.feasibility import FeasibilityModel
from botorch_mocu.space.encoding import Encoding
from botorch_mocu.space.space_filling import WeightedTotal, select_space_filling

# The warm start spreads its picks over a shortlist, whose size trades diversity against rank.
SHORTLIST_PER_PICK = 3  # Entries for each pick after the first.
SHORTLIST_DIVISOR = 50  # It has at least the best 2% of the candidates.


def select_initial_design(
    data: TrainingData,
    feasibility_model: FeasibilityModel | None,
    settings: Settings,
    candidates: np.ndarray,
    n: int,
) -> np.ndarray:
    """Select `n` of the `candidates`: up to half by the source models, the others space-filling.

    Args:
        data: The designs, of which the measured, pending and failed ones repel new picks.
        feasibility_model: Excludes candidates that are likely to fail.
        settings: The campaign's settings.
        candidates: Design indices.
        n: The batch size.

    Returns:
        The `n` selected design indices.
    """
    X = data.encoded_X
    groups = data.batch_groups[candidates]
    if n > 1 and np.ptp(groups):  # The first pick sets the values that the batch shares.
        first = select_initial_design(data, feasibility_model, settings, candidates, 1)
        candidates = candidates[groups == data.batch_groups[first]]
    if feasibility_model:
        log_discounts = feasibility_model.compute_log_discount(X[torch.from_numpy(candidates)])
        candidates = filter_risky_candidates(candidates, log_discounts, n)
    is_covered = (data.is_observed.all(-1) | data.is_pending) & data.is_allowed
    existing_X = X[torch.from_numpy(is_covered | data.has_failed)]
    warm_start_indices = _select_warm_start(data, settings, candidates, (n + 1) // 2, existing_X)
    remaining: np.ndarray = np.setdiff1d(candidates, warm_start_indices)
    picks = select_space_filling(
        X[remaining],
        torch.cat([existing_X, X[warm_start_indices]]),
        n - len(warm_start_indices),
        settings.seed,
        _encode_totals(settings, data.encoding),
    )
    return np.concatenate([warm_start_indices, remaining[picks]])


def _select_warm_start(
    data: TrainingData, settings: Settings, candidates: np.ndarray, n: int, existing_X: Tensor
) -> np.ndarray:
    """Select `n` diverse candidates that the source models rank highly, or none if they are flat.

    The picks keep away from the `k x d` encoded designs `existing_X`.
    """
    features = data.features.iloc[candidates]
    scores = np.zeros(len(candidates))
    for model in data.source_models:
        scores += settings.sign_by_target.get(model.target, 0) * model.predict(features).numpy()
    if scores.std() < POLICY.min_source_spread:
        return candidates[:0]
    shortlist_size = max(1 + SHORTLIST_PER_PICK * (n - 1), len(scores) // SHORTLIST_DIVISOR)
    shortlist = candidates[np.argsort(-scores, kind="stable")[:shortlist_size]]
    best, others = np.split(shortlist, [1])
    existing_X = torch.cat([existing_X, data.encoded_X[best]])
    picks = select_space_filling(data.encoded_X[others], existing_X, n - 1, settings.seed)
    return np.concatenate([best, others[picks]])


def _encode_totals(settings: Settings, encoding: Encoding) -> list[WeightedTotal]:
    """Express each sum that a constraint limits, but does not fix, in terms of encoded inputs."""
    totals = []
    for constraint in settings.parsed_constraints:
        if not isinstance(constraint, LinearConstraint):
            continue
        names = [name for name in constraint.columns if name in encoding.axes]
        if names and constraint.limits.lower < constraint.limits.upper:
            totals.append(
                WeightedTotal(
                    [encoding.input_features.index(name) for name in names],
                    [encoding.axes[name] for name in names],
                    [constraint.coefficients[name] for name in names],
                )
            )
    return totals
