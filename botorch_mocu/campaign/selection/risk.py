"""Exclusion of the candidates that are likely to fail."""

import math

import numpy as np
from torch import Tensor

from botorch_mocu.campaign.policy import POLICY

FALLBACK_CANDIDATES_PER_PICK = 4  # If all are risky; trades the risk against the choice by gain.


def filter_risky_candidates(candidates: np.ndarray, log_discounts: Tensor, n: int) -> np.ndarray:
    """Keep the candidates that are likely to succeed or, if too few are, the likeliest.

    Args:
        candidates: `c` design indices.
        log_discounts: Their `c` results of `FeasibilityModel.compute_log_discount`.
        n: The batch size.

    Returns:
        At least `n` of the `candidates`, in their order.
    """
    is_kept = log_discounts >= math.log(POLICY.min_success_discount)
    if is_kept.sum() < n:
        kept_count = min(FALLBACK_CANDIDATES_PER_PICK * n, len(log_discounts))
        is_kept = log_discounts >= log_discounts.topk(kept_count).values[-1]
    return candidates[is_kept.numpy()]
