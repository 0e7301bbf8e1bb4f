"""MOCU of a cost table of `K` weighted models by `A` actions.

Costs may also be `K x D x A`, for `D` independent, equally weighted decisions such as the labels
of `D` points. A cost may be `+inf`. Results are float64 tensors.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.distributions import Distribution

from botorch_mocu.decision.measures import Measure
from botorch_mocu.decision.outcomes import NUM_OUTCOMES, discretize_likelihood
from botorch_mocu.decision.regrets import (
    RegretTable,
    Weights,
    check_costs,
    compute_regrets,
    normalize_model_weights,
)
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import draw_simplex_points
from botorch_mocu.support.checks import check_count, check_weights

Criterion = Literal["mean", "minimax", "cvar"]

# Elements per chunk of experiments (32 MiB in float64). Trades peak memory against loop overhead.
_MAX_CHUNK_ELEMENTS = 2**22
# The allowed deviation of a sum of probabilities from 1. It admits float32 rounding.
_NORMALIZATION_TOLERANCE = 1e-4


def robust_action(
    costs: Tensor,
    weights: Weights = None,
    criterion: Criterion = "mean",
    level: float = 0.9,
) -> Tensor:
    r"""Select the action that minimises a risk measure of the cost.

    Args:
        costs: A `K x A` or `K x D x A` tensor.
        weights: The `K` probabilities of the models. Equal by default.
        criterion: "mean" minimises the expected cost, which gives the intrinsically Bayesian
            robust (IBR) action that MOCU refers to. "minimax" minimises the worst-case cost, and
            "cvar" the conditional value at risk.
        level: The confidence level of "cvar", which averages the upper `1 - level` tail.

    Returns:
        The index of the action, or `D` indices for several decisions.
    """
    losses = check_costs(costs)
    probabilities = normalize_model_weights(weights, losses)
    if criterion == "mean":
        losses = compute_regrets(losses)
    return compute_risk(losses, probabilities, criterion, level).argmin(-1).squeeze(0)


def check_criterion(criterion: Criterion, cvar_level: float) -> None:
    """Raise an `InputError` if `criterion`, or the `cvar_level` of "cvar", is invalid."""
    if criterion not in ("mean", "minimax", "cvar"):
        raise InputError(f"criterion must be 'mean', 'minimax' or 'cvar', got {criterion!r}.")
    if criterion == "cvar" and not 0 <= cvar_level < 1:
        raise InputError(f"level must be at least 0 and below 1, got {cvar_level}.")


def compute_risk(
    costs: Tensor, probabilities: Tensor, criterion: Criterion, cvar_level: float
) -> Tensor:
    """Reduce costs over the models with a risk measure.

    Args:
        costs: A `K x ...` tensor.
        probabilities: The `K` probabilities of the models. Those with zero are ignored.
        criterion: The risk measure: expectation, maximum or conditional value at risk.
        cvar_level: The confidence level of "cvar".

    Returns:
        A tensor of shape `...`.
    """
    check_criterion(criterion, cvar_level)
    if not probabilities.all():
        is_possible = probabilities > 0
        costs = costs[is_possible]
        probabilities = probabilities[is_possible]
    if criterion == "mean":
        return torch.tensordot(probabilities, costs, dims=1)
    if criterion == "minimax":
        return costs.amax(0)
    sorted_costs, order = costs.sort(dim=0, descending=True)
    mass = probabilities[order]
    tail_mass = torch.minimum(mass, 1 - cvar_level - (mass.cumsum(0) - mass))
    return (sorted_costs * tail_mass).where(tail_mass > 0, 0.0).sum(0) / (1 - cvar_level)


def mocu(costs: Tensor, weights: Weights = None, *, measure: Measure | None = None) -> Tensor:
    r"""Compute the mean objective cost of uncertainty, `min_a E[cost(a)] - E[min_a cost(a)]`.

    Args:
        costs: A `K x A` or `K x D x A` tensor.
        weights: The `K` probabilities of the models. Equal by default.
        measure: `Soft(k)` or `Weighted(c)` for those variants, or None for standard MOCU.

    Returns:
        A scalar tensor.
    """
    regrets = RegretTable(compute_regrets(check_costs(costs)))
    probabilities = normalize_model_weights(weights, regrets.statistics)
    return regrets.compute_mocu_terms(probabilities @ regrets.statistics, measure)


def expected_remaining_mocu(
    costs: Tensor,
    likelihoods: Tensor | list[Distribution],
    weights: Weights = None,
    *,
    measure: Measure | None = None,
    num_outcomes: int = NUM_OUTCOMES,
    seed: int = 0,
) -> Tensor:
    r"""Compute `sum_y p(y) MOCU(posterior given y)` for each experiment. The lowest is best.

    Args:
        costs: A `K x A` or `K x D x A` tensor.
        likelihoods: `E x K x O` probabilities of each outcome under each model. For continuous
            outcomes, a list of `E` distributions, each with `batch_shape` `K`.
        weights: The `K` probabilities of the models. Equal by default.
        measure: `Soft(k)` or `Weighted(c)` for those variants, or None for standard MOCU.
        num_outcomes: The number of quadrature nodes of a continuous outcome.
        seed: The seed of the quadrature nodes.

    Returns:
        A tensor of `E` values.
    """
    regrets = RegretTable(compute_regrets(check_costs(costs)))
    probabilities = normalize_model_weights(weights, regrets.statistics)
    weighted_statistics = regrets.statistics * probabilities.unsqueeze(-1)
    if isinstance(likelihoods, Distribution) or len(likelihoods) == 0:
        raise InputError("likelihoods must be a tensor or list with at least one experiment.")
    if isinstance(likelihoods[0], Distribution):
        check_count("num_outcomes", num_outcomes, minimum=2)
        chunks = (
            discretize_likelihood(likelihood, probabilities, num_outcomes, seed)[None]
            for likelihood in likelihoods
        )
    else:
        tables = _check_likelihoods(likelihoods, len(probabilities), probabilities.device)
        elements_per_table = tables.shape[-1] * max(weighted_statistics.shape)
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // elements_per_table)
        chunks = (chunk.double() for chunk in tables.split(chunk_size))
    remaining_mocu = [
        regrets.compute_mocu_terms(chunk.mT @ weighted_statistics, measure).sum(-1)
        for chunk in chunks
    ]
    return torch.cat(remaining_mocu)


def _check_likelihoods(likelihoods: object, num_models: int, device: torch.device) -> Tensor:
    """Validate `E x K x O` outcome probabilities, and return them as a tensor."""
    tables = likelihoods
    if not isinstance(tables, Tensor):
        tables = torch.as_tensor(tables, dtype=torch.float64, device=device)
    if tables.ndim != 3 or tables.shape[1] != num_models:
        raise InputError(
            f"likelihoods must have shape experiments x {num_models} models x outcomes, "
            f"got {tuple(tables.shape)}."
        )
    is_valid = ((tables.sum(-1) - 1).abs() < _NORMALIZATION_TOLERANCE) & (tables >= 0).all(-1)
    if not is_valid.all():
        experiment_index, model_index = (~is_valid).nonzero()[0].tolist()
        raise InputError(
            f"likelihoods of experiment {experiment_index}, model {model_index} must be "
            "non-negative and sum to 1 over the outcomes."
        )
    return tables


def scalarize(costs: Tensor, trade_offs: Tensor | int = 128) -> Tensor:
    r"""Convert multi-objective costs into one decision per linear scalarization.

    Args:
        costs: `K x A x m` costs of `m` objectives, in units that make their sum meaningful.
        trade_offs: `D x m` weight vectors, or the number `D` to spread evenly over the simplex.

    Returns:
        `K x D x A` costs. One is infinite if an objective with a positive weight is.
    """
    costs = torch.as_tensor(costs, dtype=torch.float64)
    if costs.ndim != 3:
        raise InputError(f"costs must be models x actions x objectives, got {tuple(costs.shape)}.")
    costs = check_costs(costs.mT)
    num_objectives = costs.shape[1]
    if isinstance(trade_offs, int):
        num_trade_offs = check_count("trade_offs", trade_offs)
        trade_offs = draw_simplex_points(num_trade_offs, num_objectives, 0, costs.device)
    objective_weights = torch.atleast_2d(
        check_weights("trade_offs", trade_offs, num_objectives, costs.device)
    )
    is_infinite = costs.isinf()
    finite_costs = objective_weights @ costs.where(~is_infinite, 0.0)
    return finite_costs.masked_fill(objective_weights @ is_infinite.double() > 0, torch.inf)


def multi_objective_mocu(
    costs: Tensor, weights: Weights = None, trade_offs: Tensor | int = 128
) -> Tensor:
    r"""Average MOCU over linear scalarizations, with a separate robust action for each.

    To rank experiments by it, pass `scalarize(costs)` to `expected_remaining_mocu`.

    Args:
        costs: `K x A x m` costs of `m` objectives.
        weights: The `K` probabilities of the models. Equal by default.
        trade_offs: `D x m` weight vectors, or the number `D` to spread evenly over the simplex.

    Returns:
        A scalar tensor.
    """
    return mocu(scalarize(costs, trade_offs), weights)
