"""The gain estimator for nonlinear objectives, risk measures and nonlinear outcome transforms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_mocu.acquisition.gain.estimator import MAX_CHUNK_ELEMENTS, Experiments, GainEstimator
from botorch_mocu.acquisition.gain.nonlinear_decision import NUM_INNER_SAMPLES, NonlinearDecision
from botorch_mocu.numerics.gain import compute_safe_log

# The outer samples per unit of `num_fantasies`: few, since each has `NUM_INNER_SAMPLES` inside.
OUTER_SAMPLE_MULTIPLIER = 2


@dataclass(frozen=True, eq=False)
class NestedSamplingEstimator(GainEstimator):
    """The gain by nested sampling: outer samples of outcomes, and inner samples of the objective.

    Attributes:
        decision: The objective and the actions.
        pending: The `p x d` experiments whose outcomes are not yet observed.
        num_fantasies: The resolution of the outer average.
    """

    decision: NonlinearDecision
    num_fantasies: int = 32

    def compute_log_gain(self, batches: Experiments, include_pending: bool = False) -> Tensor:
        """Compute the `b` log gains of `b x q x d` experiments: see `GainEstimator`."""
        decision = self.decision
        b = len(batches.X)
        joint_X = torch.cat([self.pending.X.expand(b, -1, -1), batches.X], dim=1)
        pending_mask = self.pending.evaluation_mask.expand(b, -1, -1)
        joint_mask = torch.cat([pending_mask, batches.evaluation_mask], dim=1)
        num_earlier = 0 if include_pending else len(self.pending.X)
        num_outer_samples = OUTER_SAMPLE_MULTIPLIER * self.num_fantasies
        batch_elements = num_outer_samples * NUM_INNER_SAMPLES * len(decision.X)
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // batch_elements)
        weights = decision.compute_fantasy_weights(num_outer_samples, joint_X.shape[1])
        gains = []
        for X, mask in zip(joint_X.split(chunk_size), joint_mask.split(chunk_size), strict=True):
            action_X = decision.X.expand(len(X), -1, -1)
            if decision.map_to_action is not None:
                action_X = torch.cat([action_X, decision.map_to_action(X)], 1)
            before, after = decision.estimate_expected_utilities(
                action_X, X, mask, [num_earlier, X.shape[1]], num_outer_samples
            )
            incumbent = before[..., : len(decision.X) + num_earlier].argmax(-1, keepdim=True)
            gains.append(weights @ (after.amax(-1) - after.gather(-1, incumbent)[..., 0]))
        return compute_safe_log(torch.cat(gains))
