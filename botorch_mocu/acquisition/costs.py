"""Cost-aware gains, from a cost model or from one of BoTorch's cost-aware utilities."""

from collections.abc import Callable
from typing import Any

from botorch.acquisition.cost_aware import CostAwareUtility, InverseCostWeightedUtility
from botorch.models.deterministic import DeterministicModel
from botorch.models.model import Model
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.safe_math import logmeanexp
from torch import Size, Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.gain import compute_safe_log

# The samples of a probabilistic cost model: more lower the error, at linear cost.
NUM_COST_SAMPLES = 64


def divide_by_cost(
    cost_model: Callable[[Tensor], Tensor], X: Tensor, evaluation_mask: Tensor, log_gain: Tensor
) -> Tensor:
    """Compute `log(gain / cost)`, where the cost is summed over each batch.

    Args:
        cost_model: Maps `X` to `b x q (x 1)` costs, or to `b x q x m` costs by output. For a GP,
            the posterior mean is used.
        X: `b x q x d` experiments.
        evaluation_mask: The `q x m` mask of measured outputs, for costs by output.
        log_gain: `b` log gains.

    Returns:
        `b` log gains per cost.
    """
    if isinstance(cost_model, Model) and not isinstance(cost_model, DeterministicModel):
        costs = cost_model.posterior(X).mean
    else:
        costs = cost_model(X)
    b, q, _ = X.shape
    m = evaluation_mask.shape[1]
    if costs.shape not in ((b, q), (b, q, 1), (b, q, m)):
        raise InputError(
            f"cost_model must return one cost per design, or one for each of {m} outputs, got "
            f"shape {tuple(costs.shape)}."
        )
    costs = costs.reshape(b, q, -1)
    if costs.shape[-1] > 1:
        costs = costs * evaluation_mask
    costs = costs.sum(-1)
    is_valid = (costs > 0) & costs.isfinite()
    if not is_valid.all():
        raise InputError(f"cost_model must be positive, but is not at {X[~is_valid][0].tolist()}.")
    return log_gain - costs.double().sum(-1).log()


def apply_cost_aware_utility(
    utility: CostAwareUtility, X: Tensor, evaluation_mask: Tensor | None, log_gain: Tensor
) -> Tensor:
    """Apply `utility` to the expected gain, that is, after the average over outcomes.

    Args:
        utility: One of BoTorch's cost-aware utilities.
        X: `b x q x d` experiments.
        evaluation_mask: The `q x m` mask of measured outputs, if the user passed one.
        log_gain: `b` log gains.

    Returns:
        `b` log utilities.
    """
    options: dict[str, Any] = {"sampler": SobolQMCNormalSampler(Size([NUM_COST_SAMPLES]), seed=0)}
    if evaluation_mask is not None:
        options["X_evaluation_mask"] = evaluation_mask
    log_deltas = log_gain.unsqueeze(0)
    if getattr(utility, "_log", False):
        return logmeanexp(utility(X=X, deltas=log_deltas, **options), dim=0)
    if isinstance(utility, InverseCostWeightedUtility):
        # This utility is a factor. Adding its log keeps the ranking of gains that would underflow.
        factors = utility(X=X, deltas=log_deltas.new_ones(log_deltas.shape), **options)
        return log_gain + factors.mean(0).log()
    return compute_safe_log(utility(X=X, deltas=log_deltas.exp(), **options).mean(0))
