"""MOCU for a trade-off between several objectives."""

from collections.abc import Sequence
from typing import Any

from botorch.acquisition.multi_objective.base import MultiObjectiveAnalyticAcquisitionFunction
from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.acquisition.actions import TradeOffForm
from botorch_mocu.acquisition.mocu import qLogMOCU
from botorch_mocu.acquisition.options import DecisionProblem, build_problem


# Ax looks for this base class before it passes the objectives.
@MultiObjectiveAnalyticAcquisitionFunction.register
class qLogMultiObjectiveMOCU(qLogMOCU):
    r"""The log of the expected gain in the quality of the final trade-off, for 2 to 4 objectives.

    The quality is that of the actions' posterior means, in one of two forms:

    - "hypervolume": their hypervolume above `ref_point`, in the product of the objectives' units.
    - "weightings": their best weighted sum, averaged over uniform weightings, as in Qian et al.
      (2023). Each objective is scaled to run from 0 at `ref_point` to 1 at its best mean. This
      form gives no value to non-convex parts of the front.

    Example:
        >>> acqf = qLogMultiObjectiveMOCU(model, actions=pool, maximize=[True, False])
        >>> optimize_acqf_discrete(acqf, q=2, choices=pool), acqf.ref_point, acqf.pareto_actions()
    """

    def __init__(
        self,
        model: Model,
        actions: Tensor | None = None,
        ref_point: Tensor | Sequence[float] | None = None,
        *,
        form: TradeOffForm = "hypervolume",
        **options: Any,
    ) -> None:
        r"""Validate the arguments, and build the decision from a snapshot of the model.

        Args:
            model: A `BMAModel` or a GP with independent outputs, or a `ModelList` of them.
            actions: An `A x d` table. The final choices are among its rows.
            ref_point: The worst acceptable value of each objective, in the objective's units and
                with its sign. By default, slightly worse than the worst predicted values.
            form: How the quality of a trade-off is measured.
            **options: As for `qMOCU`.
        """
        self._form = form
        self._ref_point_argument = ref_point
        super().__init__(model, actions, **options)

    def _build_problem(self, actions: Tensor | None, options: Any) -> DecisionProblem:
        """Build the trade-off over the `A x d` `actions`, or over `options["bounds"]`."""
        return build_problem(self.model, actions, self._form, self._ref_point_argument, **options)

    @property
    def ref_point(self) -> Tensor | None:
        """The reference point in use, in the form that the argument takes."""
        return self._problem.ref_point

    def pareto_actions(self) -> Tensor:
        """Return the `n x d` probably feasible actions whose posterior means are non-dominated."""
        return self._problem.recommend_actions()

    def remaining_mocu(self, num_samples: int | None = None) -> Tensor:
        """Estimate the expected gain in quality from perfect information about all actions.

        Args:
            num_samples: The number of joint posterior samples. By default, 2,048.

        Returns:
            A scalar tensor.
        """
        return self._problem.estimate_remaining_mocu(num_samples)
