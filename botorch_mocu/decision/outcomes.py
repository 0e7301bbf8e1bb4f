"""Evaluation of an experiment's likelihood, and its discretisation into a finite table."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import fork_seeded_rng, resample_systematic

#: The default number of quadrature nodes of a continuous outcome. Time is linear in it.
NUM_OUTCOMES = 128

# Predictive samples per node of a scalar outcome. More give steadier quantiles and cost little.
_QUANTILE_SAMPLES_PER_NODE = 16
# Importance samples per requested node of a vector or count. Each adds a column to the table.
_IMPORTANCE_SAMPLES_PER_NODE = 4
# The range of normal scores that the nodes cover: all but 0.05% of the probability.
_MAX_NORMAL_SCORE = 3.5
# Keeps the log of the spacing finite where quadrature nodes coincide.
_MIN_NODE_SPACING = 1e-300
# The log-density deficit of an implausible outcome: `z^2 / 2` at about 7 standard deviations.
_MAX_LOG_DENSITY_DEFICIT = 25
# Added per outcome dimension, since the spread of the log density grows with the dimension.
_LOG_DENSITY_DEFICIT_PER_DIMENSION = 2


@contextmanager
def _disable_validation() -> Iterator[None]:
    # PyTorch raises on a value outside one model's support, which here only excludes that model.
    was_enabled = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_enabled)


class PointMass(Distribution):
    """A batch of `K` degenerate distributions: a noiseless observation of `values`."""

    arg_constraints: dict[str, Any] = {}
    support = None  # type: ignore[assignment]

    def __init__(self, values: Tensor) -> None:
        self.values = values
        super().__init__(values.shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Repeat `values` to shape `sample_shape x K`."""
        return self.values.expand(*sample_shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return 0 where `value` equals `values` and `-inf` elsewhere, with broadcasting."""
        return (value == self.values).double().log()


def _get_category_probabilities(distribution: Distribution) -> Tensor | None:
    """Get the `K x O` probabilities of 0, 1, ..., which keep the zeros that `log_prob` clamps."""
    if isinstance(distribution, Categorical):
        return distribution.probs
    if isinstance(distribution, Bernoulli):
        return torch.stack([1 - distribution.probs, distribution.probs], dim=-1)
    return None


def has_discrete_support(distribution: Distribution) -> bool:
    """Test whether `distribution` declares a discrete support."""
    return distribution.support is not None and distribution.support.is_discrete


def compute_log_density(distribution: Distribution, value: Tensor) -> Tensor:
    """Evaluate `log_prob`, with `-inf` instead of an error outside the support.

    Args:
        distribution: Any distribution.
        value: A `... x event_shape` tensor that broadcasts against its `batch_shape`.

    Returns:
        The log densities, with the broadcast batch shape.
    """
    probabilities = _get_category_probabilities(distribution)
    if probabilities is not None:
        categories = torch.arange(probabilities.shape[-1], device=probabilities.device)
        return (probabilities * (value.unsqueeze(-1) == categories)).sum(-1).log()
    with _disable_validation():
        log_density = distribution.log_prob(value)
    support = distribution.support
    return log_density if support is None else log_density.where(support.check(value), -torch.inf)


def is_implausible_outcome(likelihood: Distribution, log_densities: Tensor, seed: int) -> bool:
    """Test whether, under every model, an outcome is far less likely than a simulated one.

    Args:
        likelihood: The outcome distribution, with `batch_shape` `K`.
        log_densities: The `K` log densities of the observed outcome.
        seed: The seed of the simulated outcomes.

    Returns:
        True if the log-density deficit exceeds the threshold under every model. For a normal
        likelihood, that is about seven standard deviations.
    """
    num_dimensions = likelihood.event_shape.numel()
    max_deficit = _MAX_LOG_DENSITY_DEFICIT + _LOG_DENSITY_DEFICIT_PER_DIMENSION * num_dimensions
    if has_discrete_support(likelihood) and log_densities.max() > -max_deficit:
        return False
    with fork_seeded_rng(seed, log_densities.device):
        typical_log_densities = compute_log_density(likelihood, likelihood.sample())
    log_ratios = log_densities - typical_log_densities
    return bool(log_ratios.nan_to_num(-torch.inf, torch.inf, -torch.inf).max() < -max_deficit)


def is_outside_predictive_range(likelihood: Distribution, outcome: Tensor, seed: int) -> bool:
    """Test whether an outcome lies outside the simulated ones by over half of their range.

    Args:
        likelihood: The outcome distribution, with `batch_shape` `K`.
        outcome: The observed outcome, with as many elements as its `event_shape`.
        seed: The seed of the simulated outcomes.

    Returns:
        True if any component of `outcome` does.
    """
    with fork_seeded_rng(seed, outcome.device):
        lower, upper = likelihood.sample().double().aminmax(dim=0)
    return bool(((outcome.view_as(lower) - (lower + upper) / 2).abs() > upper - lower).any())


def discretize_likelihood(
    likelihood: Distribution, weights: Tensor, num_outcomes: int = NUM_OUTCOMES, seed: int = 0
) -> Tensor:
    """Tabulate the probabilities of a finite set of outcomes under each model.

    A finite support is enumerated. A continuous scalar is integrated by the trapezoid rule on
    quantiles of the predictive distribution. A vector or a count is importance-sampled.

    Args:
        likelihood: The outcome distribution, with `batch_shape` `K`.
        weights: The `K` probabilities of the models.
        num_outcomes: The number of quadrature nodes of a continuous scalar.
        seed: The seed of the predictive samples.

    Returns:
        A `K x O` float64 tensor whose rows sum to 1.
    """
    if likelihood.batch_shape != weights.shape:
        raise InputError(
            f"The likelihood must have batch_shape ({len(weights)},), one entry for each model, "
            f"got {tuple(likelihood.batch_shape)}. Wrap a vector outcome in Independent."
        )
    probabilities = _get_category_probabilities(likelihood)
    if probabilities is not None:
        return probabilities.double()
    if isinstance(likelihood, PointMass):
        return (likelihood.values[:, None] == likelihood.values.unique()).double()
    if likelihood.has_enumerate_support:
        return likelihood.log_prob(likelihood.enumerate_support()).exp().T.double()

    if likelihood.event_shape or has_discrete_support(likelihood):
        log_table = _compute_importance_log_weights(likelihood, weights, num_outcomes, seed)
    else:
        log_table = _compute_quadrature_log_weights(likelihood, weights, num_outcomes, seed)
    # Normalising each row makes the table a valid likelihood of a slightly coarser experiment.
    # An extra outcome takes the mass of the models whose support contains no node.
    has_no_node = log_table.isneginf().all(-1, keepdim=True)
    table = log_table.masked_fill(has_no_node, 0.0).softmax(-1) * ~has_no_node
    return torch.cat([table, has_no_node.to(table)], dim=-1)


def _sample_predictive(likelihood: Distribution, weights: Tensor, n: int, seed: int) -> Tensor:
    """Draw `n x event_shape` outcomes from the mixture of `K` likelihoods with `K` weights."""
    with fork_seeded_rng(seed, weights.device):
        model_indices = resample_systematic(weights, n)
        # The indices are sorted, so this numbers the repeats of each model from 0.
        first_indices = torch.searchsorted(model_indices, model_indices)
        repeat_indices = torch.arange(n, device=model_indices.device) - first_indices
        draw_samples = likelihood.rsample if likelihood.has_rsample else likelihood.sample
        samples = draw_samples(torch.Size([int(repeat_indices.max()) + 1]))
        return samples[repeat_indices, model_indices]


def _compute_quadrature_log_weights(
    likelihood: Distribution, weights: Tensor, num_outcomes: int, seed: int
) -> Tensor:
    """Compute the `K x O` values of `log(p(node | model) * node spacing)` of a scalar outcome."""
    num_samples = _QUANTILE_SAMPLES_PER_NODE * num_outcomes
    samples = _sample_predictive(likelihood, weights, num_samples, seed)
    # Uniform quantile levels undersample the tails, so average them with uniform normal scores.
    normal_scores = torch.linspace(
        -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, num_outcomes, device=weights.device
    )
    uniform_levels = torch.linspace(0, 1, num_outcomes, device=weights.device)
    quantile_levels = (torch.special.ndtr(normal_scores) + uniform_levels) / 2
    nodes = samples.quantile(quantile_levels.to(samples).clamp(0, 1))
    log_densities = compute_log_density(likelihood, nodes.unsqueeze(1)).T.double()
    return log_densities + torch.gradient(nodes.double())[0].clamp_min(_MIN_NODE_SPACING).log()


def _compute_importance_log_weights(
    likelihood: Distribution, weights: Tensor, num_outcomes: int, seed: int
) -> Tensor:
    """Compute the `K x O` values of `log(p(y | model) / p(y))` at predictive samples `y`."""
    num_samples = _IMPORTANCE_SAMPLES_PER_NODE * num_outcomes
    samples = _sample_predictive(likelihood, weights, num_samples, seed)
    log_densities = compute_log_density(likelihood, samples.unsqueeze(1)).T.double()
    return log_densities - (log_densities + weights.log().unsqueeze(-1)).logsumexp(0)
