"""A stock acquisition function, averaged over the members of a model average."""

import itertools
from collections.abc import Callable, Sequence

import torch
from botorch.acquisition import AcquisitionFunction, analytic, monte_carlo
from botorch.acquisition.acquisition import OneShotAcquisitionFunction
from botorch.acquisition.active_learning import qNegIntegratedPosteriorVariance
from botorch.acquisition.bayesian_active_learning import FullyBayesianAcquisitionFunction
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.max_value_entropy_search import MaxValueBase
from botorch.acquisition.multi_objective.joint_entropy_search import (
    LowerBoundMultiObjectiveEntropySearch,
)
from botorch.acquisition.multi_objective.parego import qLogNParEGO
from botorch.acquisition.multi_objective.predictive_entropy_search import (
    qMultiObjectivePredictiveEntropySearch,
)
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.models import ModelListGP
from botorch.models.model import Model
from botorch.utils.sampling import manual_seed
from torch import Tensor
from torch.nn import ModuleList

from botorch_mocu.acquisition.mocu import qMOCU
from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.gp.splitting import split_outputs

# Per-output weights give `M^m` combinations of members, nearly all of them of negligible weight.
MAX_DROPPED_WEIGHT = 1e-6

# These are not expectations over the posterior, so their average is not their value on a mixture.
UNSUPPORTED_CLASSES = (
    qMOCU,
    OneShotAcquisitionFunction,
    MaxValueBase,
    qJointEntropySearch,
    LowerBoundMultiObjectiveEntropySearch,
    qMultiObjectivePredictiveEntropySearch,
    FullyBayesianAcquisitionFunction,
    qNegIntegratedPosteriorVariance,
    PathwiseThompsonSampling,
    qLogNParEGO,  # It normalizes the objectives by the posterior of the model that it is given.
    analytic.UpperConfidenceBound,
    analytic.PosteriorStandardDeviation,
    monte_carlo.qUpperConfidenceBound,
    monte_carlo.qPosteriorStandardDeviation,
)


class ModelAveragedAcquisition(AcquisitionFunction):
    r"""`sum_i w_i acqf_i(X)`, with one stock acquisition function for each member.

    This is the exact value on the mixture of any expectation over the posterior, such as EI, PI,
    NEI, EHVI and NEHVI: the BMA-EI and BMA-EHVI of Talapatra et al., Phys. Rev. Mater. 2, 113803
    (2018). Log acquisition functions are summed in log space. Knowledge gradients, entropy
    searches, confidence bounds and ParEGO are rejected. If each output has separate weights, the
    sum runs over the combinations of members.

    Example:
        >>> acqf = ModelAveragedAcquisition(model, lambda gp: LogExpectedImprovement(gp, best_f))
    """

    log_weights: Tensor
    members: Sequence[AcquisitionFunction]

    def __init__(self, model: Model, factory: Callable[[Model], AcquisitionFunction]) -> None:
        r"""Build one acquisition function for each member.

        Args:
            model: A `BMAModel`, or a plain GP, which is an average of one.
            factory: Builds the acquisition function of one member. Each call starts from the
                same random state.
        """
        super().__init__(model)
        members, log_weights = _get_gaussian_components(model)
        # Whatever `factory` draws, such as scalarization weights, must be the same for all members.
        seed = int(torch.randint(2**31, ()))
        build_member = manual_seed(seed)(factory)
        self.members = ModuleList(map(build_member, members))  # type: ignore[assignment]
        self.register_buffer("log_weights", log_weights)
        first_member = self.members[0]
        if isinstance(first_member, UNSUPPORTED_CLASSES):
            raise UnsupportedInputError(
                f"The average of {type(first_member).__name__} over members is not its value on "
                "their mixture. Use MOCU, or a Monte Carlo acquisition function on the model."
            )
        self._log = first_member._log
        self.X_pending = getattr(first_member, "X_pending", None)

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Pass `p x d` pending points to every member. Analytic ones reject them."""
        if X_pending is not None or self.X_pending is not None:
            for member in self.members:
                member.set_X_pending(X_pending)
        super().set_X_pending(X_pending)

    def forward(self, X: Tensor) -> Tensor:
        r"""Evaluate the weighted average.

        Args:
            X: `batch x q x d` designs.

        Returns:
            A `batch`-shaped tensor.
        """
        inputs = X.to(next(self.model.parameters()).dtype)
        values = torch.stack([member(inputs) for member in self.members], dim=-1)
        if self._log:
            return (values + self.log_weights).logsumexp(-1).to(X.dtype)
        return (values * self.log_weights.exp()).sum(-1).to(X.dtype)


def _get_gaussian_components(model: Model) -> tuple[list[Model], Tensor]:
    """Get the `M` Gaussian models that `model` mixes, and their `M` log weights."""
    if not isinstance(model, BMAModel):
        return [model], next(model.parameters()).new_zeros(1)
    if not model.per_output:
        indices = model.log_weights[0].isfinite().nonzero().flatten().tolist()
        return [model.models[i] for i in indices], model.log_weights[0, indices]
    gps = [split_outputs(member) for member in model.models]
    output_indices = list(range(model.num_outputs))
    combinations = torch.tensor(
        list(itertools.product(range(len(gps)), repeat=model.num_outputs)),
        device=model.log_weights.device,
    )
    log_weights = model.log_weights[output_indices, combinations].sum(-1)
    log_weights, ranking = log_weights.sort(descending=True)
    count = int((log_weights.exp().cumsum(0) < 1 - MAX_DROPPED_WEIGHT).sum()) + 1
    components = [
        ModelListGP(*(gps[i][j] for j, i in enumerate(member_indices)))
        for member_indices in combinations[ranking[:count]].tolist()
    ]
    return components, log_weights[:count].log_softmax(0)
