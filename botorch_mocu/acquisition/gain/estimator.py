"""The interface through which acquisition functions and campaigns score experiments."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import ActionSet, Decision
from botorch_mocu.acquisition.gain.nonlinear_decision import NonlinearDecision

# The elements in the largest tensor of one chunk of batches: trades memory against call overhead.
MAX_CHUNK_ELEMENTS = 2**21


class Experiments(NamedTuple):
    """Designs, and the outputs that each of them measures.

    Attributes:
        X: `... x q x d` designs.
        evaluation_mask: A `... x q x m` mask, in the order of the decision's `output_indices`.
    """

    X: Tensor
    evaluation_mask: Tensor

    def select(self, index: Any) -> Self:
        """Apply a tensor index to the leading dimensions of both fields."""
        return type(self)(self.X[index], self.evaluation_mask[index])


@dataclass(frozen=True, eq=False)
class GainEstimator(ABC):
    """The expected gain of experiments `X` for a decision with utility `u`.

    `gain(X) = E_Y[max_a E[u(a) | Y at X]] - max_a E[u(a)]`, which is the expected reduction of
    MOCU. With pending experiments `P`, the gain of `X` is `gain(P + X) - gain(P)`.

    Attributes:
        decision: The utility and the actions.
        pending: The `p x d` experiments whose outcomes are not yet observed.
    """

    decision: Decision | NonlinearDecision
    pending: Experiments

    @abstractmethod
    def compute_log_gain(self, batches: Experiments, include_pending: bool = False) -> Tensor:
        """Compute the log expected gain of each batch, independently of the other batches.

        Args:
            batches: `b x q x d` experiments.
            include_pending: If True, compute `gain(P + X)`, without subtracting `gain(P)`.

        Returns:
            `b` log gains, in the user's units.
        """

    @torch.no_grad()
    def screen_candidates(self, candidates: ActionSet) -> Tensor:
        """Score candidates as single experiments, to select those for `compute_log_gain`.

        Subclasses may override this default with a cheaper approximation.

        Args:
            candidates: `n` designs, each of which would measure all outputs.

        Returns:
            `n` approximate log gains, up to a constant that all of them share.
        """
        X = candidates.X.unsqueeze(1)
        mask = X.new_ones(len(X), 1, len(self.decision.output_indices), dtype=torch.bool)
        return self.compute_log_gain(Experiments(X, mask))

    def add_pending(self, experiments: Experiments) -> Self:
        """Return a new estimator in which the `k x d` `experiments` are pending too."""
        X = torch.cat([self.pending.X, experiments.X])
        mask = torch.cat([self.pending.evaluation_mask, experiments.evaluation_mask])
        return replace(self, pending=Experiments(X, mask))
