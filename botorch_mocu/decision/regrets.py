"""Regret tables, laid out so that the expected regrets after any outcome are a matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_mocu.decision.measures import Measure, compute_min_regret
from botorch_mocu.exceptions import InputError
from botorch_mocu.support.checks import check_weights

Weights = Tensor | Sequence[float] | None

# The smallest probability used as a divisor: close to, but above, the float64 underflow.
MIN_PROBABILITY = 1e-300
# The dominance test needs memory quadratic in the actions, so larger sets are not pruned.
_MAX_PRUNABLE_ACTIONS = 1000
# Models in the pairwise dominance screen. More prune better but cost `A x A` memory each.
_NUM_SCREENING_MODELS = 64


def check_costs(costs: Tensor) -> Tensor:
    """Validate a cost table, in which `+inf` is allowed but NaN and `-inf` are not.

    Args:
        costs: A `K x A` or `K x D x A` tensor.

    Returns:
        The `K x D x A` costs in float64.
    """
    costs = torch.as_tensor(costs, dtype=torch.float64)
    if costs.ndim not in (2, 3) or costs.numel() == 0:
        raise InputError(f"costs must have shape models x actions, got {tuple(costs.shape)}.")
    is_invalid = costs.isnan() | costs.isneginf()
    if is_invalid.any():
        index = is_invalid.nonzero()[0].tolist()
        value = costs[tuple(index)].item()
        raise InputError(f"costs has {value} for model {index[0]}, action {index[-1]}.")
    return costs.unsqueeze(1) if costs.ndim == 2 else costs


def normalize_model_weights(weights: Weights, table: Tensor) -> Tensor:
    """Validate and normalise the weights of the models.

    Args:
        weights: `K` non-negative weights, or None for equal ones.
        table: A `K x ...` tensor that determines `K` and the device.

    Returns:
        `K` probabilities in float64.
    """
    num_models = len(table)
    if weights is None:
        return torch.full((num_models,), 1 / num_models, dtype=torch.float64, device=table.device)
    weights = check_weights("weights", weights, num_models, table.device)
    if weights.ndim != 1:
        raise InputError(f"weights must have shape ({num_models},), got {tuple(weights.shape)}.")
    return weights


def compute_regrets(costs: Tensor) -> Tensor:
    """Compute `cost(a) - min_a cost(a)` for each model.

    Args:
        costs: A `... x A` tensor.

    Returns:
        `... x A` regrets. They are zero for a model under which every cost is infinite.
    """
    return (costs - costs.amin(-1, keepdim=True)).nan_to_num(nan=0.0, posinf=torch.inf)


class RegretTable:
    """The regrets of `K` models for `D` independent decisions among `A` actions.

    Attributes:
        shape: `D x A`.
        statistics: `K x C` per-model statistics: a column of ones, the finite regrets and, if
            any regret is infinite, indicators of those, since `0 * inf` must count as 0. A
            weighted sum of the rows determines the mass and expected regrets of a posterior.
    """

    def __init__(self, regrets: Tensor) -> None:
        """Build the statistics of `K x D x A` regrets."""
        self.shape = regrets.shape[1:]
        flat_regrets = regrets.flatten(1)
        is_infinite = flat_regrets.isinf()
        blocks = [torch.ones_like(flat_regrets[:, :1]), flat_regrets.where(~is_infinite, 0.0)]
        if is_infinite.any():
            blocks.append(is_infinite.to(flat_regrets))
        self.statistics = torch.cat(blocks, dim=1)

    def compute_expected_regrets(self, weighted_sums: Tensor) -> Tensor:
        """Compute the expected regrets under unnormalised posteriors.

        Args:
            weighted_sums: `... x C` weighted sums of the rows of `statistics`.

        Returns:
            A `... x D x A` tensor.
        """
        end = 1 + self.shape.numel()
        mass = weighted_sums[..., :1]
        regrets = weighted_sums[..., 1:end] / mass.where(mass > MIN_PROBABILITY, 1.0)
        if weighted_sums.shape[-1] > end:
            regrets = regrets.masked_fill(weighted_sums[..., end:] > 0, torch.inf)
        return regrets.unflatten(-1, self.shape)

    def compute_mocu_terms(self, weighted_sums: Tensor, measure: Measure | None) -> Tensor:
        """Compute the mass of each unnormalised posterior times its MOCU.

        Args:
            weighted_sums: `... x C` weighted sums of the rows of `statistics`.
            measure: The reduction over actions, or None for the minimum.

        Returns:
            `...` terms. Their sum over an experiment's outcomes is its expected remaining MOCU.
        """
        regrets = self.compute_expected_regrets(weighted_sums)
        return weighted_sums[..., 0] * (measure or compute_min_regret)(regrets).mean(-1)


def find_undominated_actions(regrets: Tensor) -> Tensor:
    """Find a subset of the actions that contains a robust action of every posterior.

    An action is dominated if another is at least as good under every model. The test is
    conservative: some dominated actions may remain.

    Args:
        regrets: A `K x D x A` tensor.

    Returns:
        The sorted indices of the remaining actions.
    """
    flat_regrets = regrets.flatten(0, 1)
    indices = torch.arange(flat_regrets.shape[1], device=flat_regrets.device)
    if len(indices) > _MAX_PRUNABLE_ACTIONS:
        return indices
    order = flat_regrets.mean(0).argsort(stable=True)
    # A subsample of the models proposes one dominator per action, which all models then verify.
    stride = max(1, len(flat_regrets) // _NUM_SCREENING_MODELS)
    subsample = flat_regrets[::stride, order]
    may_dominate = (subsample.unsqueeze(-1) <= subsample.unsqueeze(-2)).all(0).triu(1)
    dominators = order[(may_dominate * (1 + indices.unsqueeze(-1))).argmax(0)]
    is_verified = (flat_regrets[:, dominators] <= flat_regrets[:, order]).all(0)
    is_dominated = may_dominate.any(0) & is_verified
    return order[~is_dominated].sort().values
