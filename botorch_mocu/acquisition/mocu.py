"""MOCU as BoTorch acquisition functions.

One evaluation passes through these steps:

1. `qMOCU.__init__` calls `options.build_problem`, which validates the arguments and calls
   `actions.build_decision` for the utility and the actions.
2. `qMOCU.forward` calls `GainEstimator.compute_log_gain`, and then applies costs and constraints.
3. `gain.LookAheadEstimator` integrates one outcome over the upper envelope of the updated means
   (`gain.closed_form`), and several outcomes over fantasies (`gain.monte_carlo`).
"""

from collections.abc import Callable
from typing import Any, Self, Unpack

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.cost_aware import CostAwareUtility
from botorch.models.model import Model
from torch import Tensor
from torch.utils._pytree import tree_map_only

from botorch_mocu.acquisition.actions import Decision
from botorch_mocu.acquisition.costs import apply_cost_aware_utility, divide_by_cost
from botorch_mocu.acquisition.gain import (
    Experiments,
    GainEstimator,
    LookAheadEstimator,
    NestedSamplingEstimator,
)
from botorch_mocu.acquisition.options import DecisionOptions, DecisionProblem, build_problem
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.envelope import NUM_NODES
from botorch_mocu.numerics.gain import LOG_ZERO
from botorch_mocu.support.checks import check_count, check_finite, check_matrix

# A batch that violates an input constraint ranks below every feasible batch, even one of no gain.
LOG_INFEASIBLE = 2 * LOG_ZERO


class qMOCU(AcquisitionFunction):
    r"""The mean objective cost of uncertainty that a batch of experiments is expected to remove.

    `qMOCU(X) = E_Y[max_a E[f(a) | Y at X]] - max_a E[f(a)]`, in the units of `Y`. For one GP this
    is the knowledge gradient. For a model average, the outcomes also update the members' weights.
    The value is deterministic and differentiable. See Qian et al., Patterns 4, 100863 (2023),
    equations 12 and 15.

    Pending points count as part of the batch. A repeated design adds the gain of a replicate, and
    a batch that violates an input constraint has the value 0. The model is read once, at
    construction. Prefer `qLogMOCU` for gradient ascent, which stalls on small values.

    Example:
        >>> acqf = qMOCU(model, actions=pool)
        >>> acqf(pool[:4])
    """

    X_pending: Tensor | None
    _estimator: GainEstimator | None
    _is_single_point = False
    _default_num_fantasies = 64

    def __init__(
        self,
        model: Model,
        actions: Tensor | None = None,
        *,
        X_pending: Tensor | None = None,
        cost_model: Callable[[Tensor], Tensor] | None = None,
        cost_aware_utility: CostAwareUtility | None = None,
        X_evaluation_mask: Tensor | None = None,
        X_pending_evaluation_mask: Tensor | None = None,
        num_fantasies: int | None = None,
        num_nodes: int = NUM_NODES,
        max_actions: int | None = None,
        **options: Unpack[DecisionOptions],
    ) -> None:
        r"""Validate the arguments, and build the decision from a snapshot of the model.

        Args:
            model: A `BMAModel`, or a fitted Gaussian GP.
            actions: An `A x d` table. The final choice is one of its rows.
            X_pending: `p x d` experiments whose outcomes are not yet observed.
            cost_model: Maps `batch x q x d` experiments to their `batch x q (x 1)` positive costs,
                as BoTorch's cost models do, or to one cost for each output. The value is then the
                gain of `X` beyond the pending points, divided by the cost of what `X` measures.
            cost_aware_utility: An alternative to `cost_model`, as in `qKnowledgeGradient`.
            X_evaluation_mask: `1 x m` or `q x m` Booleans: the outputs that are measured. By
                default, all.
            X_pending_evaluation_mask: The same for the leading pending points. Any others, such
                as earlier picks, take the first row of `X_evaluation_mask`.
            num_fantasies: The resolution where there are several outcomes, which are sampled up
                to 16 times as often. By default 64, and 32 for `MOCU`.
            num_nodes: The resolution of the search for a mixture's best actions.
            max_actions: Prune `actions` to this many likely winners, plus the rows that are being
                scored. Values are then lower bounds. By default a table of over 10,000 rows is
                pruned to 512 and, where outcomes are sampled, one of over 320 to 160.
            **options: `bounds`, `maximize`, `constraints` and more: see `DecisionOptions`.
        """
        super().__init__(model)
        if cost_model is not None and cost_aware_utility is not None:
            raise InputError("Pass cost_model or cost_aware_utility, not both.")
        self._actions = actions
        self._options = options
        self._cached_problem: DecisionProblem | None = self._build_problem(actions, options)
        if num_fantasies is None:
            num_fantasies = self._default_num_fantasies
        self._num_fantasies = check_count("num_fantasies", num_fantasies)
        self._num_nodes = check_count("num_nodes", num_nodes)
        self._max_actions = None if max_actions is None else check_count("max_actions", max_actions)
        self.cost_model = cost_model
        self.cost_aware_utility = cost_aware_utility
        self.X_evaluation_mask = X_evaluation_mask
        self.X_pending_evaluation_mask = X_pending_evaluation_mask
        self.set_X_pending(X_pending)

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Set the `p x d` experiments whose outcomes are not yet observed."""
        if X_pending is not None and X_pending.numel() > 0:
            check_matrix("X_pending", X_pending, self._problem.input_dim)
        super().set_X_pending(X_pending)
        self._estimator = None

    def forward(self, X: Tensor) -> Tensor:
        r"""Evaluate the acquisition function.

        Args:
            X: `batch x q x d` experiments.

        Returns:
            A `batch`-shaped tensor of expected gains, or of their logs in the `Log` classes.
        """
        log_value = self._compute_log_value(X, include_pending=not self._is_single_point)
        return (log_value if self._log else log_value.exp()).to(X.dtype)

    def log_added_value(self, X: Tensor) -> Tensor:
        r"""Compute the log gain of experiments beyond that of the pending points.

        Args:
            X: `batch x q x d` experiments.

        Returns:
            A `batch`-shaped tensor.
        """
        return self._compute_log_value(X, include_pending=False).to(X.dtype)

    def _compute_log_value(self, X: Tensor, include_pending: bool) -> Tensor:
        """Compute the `batch`-shaped float64 log values of `batch x q x d` experiments."""
        problem = self._problem
        if self._is_single_point and X.ndim == 2:
            X = X.unsqueeze(-2)  # Not an error, since `optimize_acqf_mixed` ends with such a call.
        self._check_experiments(X)
        batch_shape = X.shape[:-2] or (1,)
        if X.numel() == 0:
            return X.new_zeros(batch_shape)
        flat_X = X.reshape(-1, *X.shape[-2:]).double()
        b, q, d = flat_X.shape
        X_pending = flat_X[0, :0] if self.X_pending is None else self.X_pending.to(flat_X)
        X_pending = X_pending.view(-1, d)
        pending_mask, mask = self._build_evaluation_masks(len(X_pending), q, X.device)

        output_indices = problem.decision.output_indices
        estimator = self._get_estimator(Experiments(X_pending, pending_mask[:, output_indices]))
        batches = Experiments(flat_X, mask.expand(b, -1, -1)[..., output_indices])
        # Only the new experiments are paid for, so only their gain is set against the cost.
        has_cost = self.cost_model is not None or self.cost_aware_utility is not None
        log_value = estimator.compute_log_gain(batches, include_pending and not has_cost)

        if self.cost_model is not None:
            log_value = divide_by_cost(self.cost_model, flat_X.to(X.dtype), mask, log_value)
        elif self.cost_aware_utility is not None:
            utility_mask = None if self.X_evaluation_mask is None else mask
            log_value = apply_cost_aware_utility(
                self.cost_aware_utility, flat_X.to(X.dtype), utility_mask, log_value
            )
        if problem.input_constraints:
            is_feasible = problem.input_constraints.is_feasible(flat_X).all(-1)
            log_value = log_value.where(is_feasible, LOG_INFEASIBLE)
        return log_value.view(batch_shape)

    def _get_estimator(self, pending: Experiments) -> GainEstimator:
        """Get the gain estimator, which is cached until the pending experiments change."""
        estimator = self._estimator
        if estimator is None or not all(map(torch.equal, estimator.pending, pending, strict=True)):
            decision = self._problem.decision
            if isinstance(decision, Decision):
                estimator = LookAheadEstimator(
                    decision, pending, self._num_fantasies, self._num_nodes, self._max_actions
                )
            else:
                estimator = NestedSamplingEstimator(decision, pending, self._num_fantasies)
            self._estimator = estimator
        return estimator

    def _check_experiments(self, X: Tensor) -> None:
        """Raise an `InputError` unless `X` is finite and of shape `batch x q x d`."""
        d = self._problem.input_dim
        if X.ndim < 2 or X.shape[-1] != d or (self._is_single_point and X.shape[-2] != 1):
            if self._is_single_point:
                raise InputError(
                    f"X must have shape batch x 1 x {d}, got {tuple(X.shape)}. "
                    "For q > 1, use qLogMOCU or sequential=True."
                )
            raise InputError(f"X must have shape batch x q x {d}, got {tuple(X.shape)}.")
        check_finite("X", X)

    def _build_evaluation_masks(
        self, p: int, q: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Build the `p x m` and `q x m` evaluation masks of the pending and new experiments."""
        m = self._problem.num_outputs
        pending_mask = torch.ones(p, m, dtype=torch.bool, device=device)
        mask = torch.ones(q, m, dtype=torch.bool, device=device)
        if self.X_evaluation_mask is not None:
            shape = tuple(self.X_evaluation_mask.shape)
            if shape not in ((1, m), (q, m)):
                raise InputError(f"X_evaluation_mask must be 1 x {m} or q x {m}, got {shape}.")
            pending_mask[:] = self.X_evaluation_mask[0]
            mask[:] = self.X_evaluation_mask
        if self.X_pending_evaluation_mask is not None:
            shape = tuple(self.X_pending_evaluation_mask.shape)
            if shape[1:] != (m,) or shape[0] > p:
                raise InputError(
                    f"X_pending_evaluation_mask must be at most {p} x {m}, got {shape}."
                )
            pending_mask[: shape[0]] = self.X_pending_evaluation_mask
        return pending_mask, mask

    def _build_problem(self, actions: Tensor | None, options: Any) -> DecisionProblem:
        """Build the decision problem over the `A x d` `actions`, or over `options["bounds"]`."""
        return build_problem(self.model, actions, **options)

    @property
    def _problem(self) -> DecisionProblem:
        if self._cached_problem is None:
            self._cached_problem = self._build_problem(self._actions, self._options)
        return self._cached_problem

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply `Module.to` to the arguments too, and rebuild the problem on its next use."""
        self._actions = tree_map_only(Tensor, fn, self._actions)
        self._options = tree_map_only(Tensor, fn, self._options)
        self.X_pending = tree_map_only(Tensor, fn, self.X_pending)
        self._cached_problem = None
        self._estimator = None
        return super()._apply(fn, recurse)


class qLogMOCU(qMOCU):
    r"""The log of `qMOCU`, computed in log space.

    Example:
        >>> acqf = qLogMOCU(model, bounds=bounds)
        >>> optimize_acqf(acqf, bounds, q=4, num_restarts=10, raw_samples=512)
    """

    _log = True


class MOCU(qMOCU):
    r"""The mean objective cost of uncertainty that one experiment is expected to remove.

    `MOCU(x) = E_y[max_a E[f(a) | y at x]] - max_a E[f(a)]`, in the units of `Y`, integrated in
    closed form. With pending points it is the gain of `x` beyond theirs. The arguments are those
    of `qMOCU`. An `n x d` tensor gives `n` values. Prefer `LogMOCU` for gradient ascent, which
    stalls on small values.

    Example:
        >>> acqf = MOCU(model, actions=pool)
        >>> acqf(pool.unsqueeze(-2))
    """

    _is_single_point = True
    _default_num_fantasies = 32


class LogMOCU(MOCU):
    r"""The log of `MOCU`, computed in log space.

    It keeps its ranking and its gradient where `MOCU` underflows. An experiment that cannot change
    the decision scores -5e11, since BoTorch's optimizers do not accept `-inf`.

    Example:
        >>> acqf = LogMOCU(model, bounds=bounds)
        >>> optimize_acqf(acqf, bounds, q=1, num_restarts=10, raw_samples=512)
    """

    _log = True
