"""The MOCU of a design problem, as a BoTorch acquisition function."""

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from botorch_mocu.decision import Belief
from botorch_mocu.decision.measures import Measure
from botorch_mocu.exceptions import InputError

# A gain is a difference of two MOCU values, so below this fraction of them it is rounding error.
MIN_RELATIVE_GAIN = 1e-12
# Keeps the log finite if MOCU is 0.
MIN_ABSOLUTE_GAIN = 1e-300


class DesignMOCU(AcquisitionFunction):
    r"""The MOCU that an experiment is expected to remove from a design problem.

    It is differentiable where the problem's likelihood is, so `optimize_acqf` can choose an
    experiment's continuous settings. With pending points, it is the gain of `x` beyond theirs.

    Example:
        >>> acqf = DesignMOCU(problem.belief())
        >>> optimize_acqf_discrete(acqf, q=1, choices=problem.experiments)
    """

    def __init__(
        self, belief: Belief, *, measure: Measure | None = None, X_pending: Tensor | None = None
    ) -> None:
        r"""Compute the MOCU from which gains are measured.

        Args:
            belief: The state of knowledge. It replaces the BoTorch model.
            measure: `Soft(k)` or `Weighted(c)`, for problems in which plain MOCU has plateaus.
            X_pending: `p x d` experiments whose outcomes are not yet observed.
        """
        super().__init__(model=None)
        self.belief = belief
        self.measure = measure
        self.set_X_pending(X_pending)

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Set the `p x d` experiments whose outcomes are not yet observed."""
        super().set_X_pending(X_pending)
        self._baseline_mocu = self.belief.mocu_after(self.X_pending, self.measure)
        if not self._baseline_mocu.isfinite():
            raise InputError(
                "MOCU is infinite, so no experiment removes a finite amount. Use choose_experiment."
            )

    def forward(self, X: Tensor) -> Tensor:
        r"""Compute the expected reduction of MOCU.

        Args:
            X: `batch x q x d` experiments. The `q` experiments of a batch are scored jointly.

        Returns:
            A `batch`-shaped tensor.
        """
        if X.ndim < 2:
            raise InputError(f"X must have shape batch x q x d, got {tuple(X.shape)}.")
        q, d = X.shape[-2:]
        batches = X.reshape(-1, q, d)
        X_pending = X.new_zeros(0, d) if self.X_pending is None else self.X_pending
        if q == 1:
            queries = [(batches[:, 0], X_pending)]
        else:  # A batch is scored as its last experiment, with the others pending.
            queries = [(batch[-1:], torch.cat([X_pending, batch[:-1]])) for batch in batches]
        remaining_mocu = [
            self.belief.expected_remaining_mocu(experiments, pending=pending, measure=self.measure)
            for experiments, pending in queries
        ]
        values = self._transform_gain(self._baseline_mocu - torch.cat(remaining_mocu))
        return values.view(X.shape[:-2] or (1,)).to(X.dtype)

    def _transform_gain(self, gain: Tensor) -> Tensor:
        """Map `b` gains to `b` acquisition values."""
        return gain


class LogDesignMOCU(DesignMOCU):
    r"""The log of `DesignMOCU`, for `optimize_acqf`, which stalls on costs in small units.

    Gains below 1e-12 of the current MOCU are rounding errors, and all have the same value.
    """

    _log = True

    def _transform_gain(self, gain: Tensor) -> Tensor:
        min_gain = max(MIN_RELATIVE_GAIN * self._baseline_mocu.abs().item(), MIN_ABSOLUTE_GAIN)
        return gain.clamp_min(min_gain).log()
