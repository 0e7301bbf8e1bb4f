"""Closed-form leave-one-out cross-validation."""

from collections.abc import Sequence

import torch
from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.models.bma.to_ensembles import build_ensembles
from botorch_mocu.models.ensemble.ensemble import Ensemble


@torch.no_grad()
def leave_one_out(model: Model) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Predict each training outcome from the other `n - 1`.

    The members' weights also exclude the outcome, at the model's `evidence_power`. Hyperparameters
    are not refitted, so with few observations the errors are somewhat optimistic.

    Args:
        model: A `BMAModel` of `SingleTaskGP`s, or one such GP.

    Returns:
        For each output, its `n` outcomes, their `n` predictive means and their `n` predictive sds.
    """
    ensembles = build_ensembles(model)
    return [
        ensemble.predict_loo(_sum_log_densities(ensembles, ensemble.weight_group))
        for ensemble in ensembles
    ]


def _sum_log_densities(ensembles: Sequence[Ensemble], weight_group: int) -> Tensor | None:
    """Sum the `M x n` log densities of a weight group, or return None if their shapes differ."""
    log_densities = [
        ensemble.compute_member_loo()[-1]
        for ensemble in ensembles
        if ensemble.weight_group == weight_group
    ]
    if len({values.shape for values in log_densities}) > 1:
        return None
    return torch.stack(log_densities).sum(0)
