"""Sequential Monte Carlo with adaptive tempering, to rejuvenate degenerate particles."""

from collections.abc import Callable

import torch
from torch import Tensor

from botorch_mocu.decision.priors import ProductPrior, draw_models
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import resample_systematic

#: Maps `n x p` models to `n` log likelihoods.
LogLikelihood = Callable[[Tensor], Tensor]

# Bounds the time spent on an outcome that conflicts with the prior.
_MAX_STAGES = 200
# Metropolis steps per stage. More steps decorrelate duplicates but cost likelihood evaluations.
_BASE_METROPOLIS_STEPS = 10
# Additional steps per parameter, since a random walk mixes more slowly in higher dimensions.
_METROPOLIS_STEPS_PER_PARAMETER = 3
# One step in this many proposes from the prior, which reaches other modes but is often rejected.
_PRIOR_PROPOSAL_PERIOD = 4
# Divided by sqrt(p), the largest step size: about the optimal 2.38 / sqrt(2 p) for a Gaussian.
_MAX_STEP_SIZE = 1.7
# The ratio of the largest to the smallest step size. Small steps suit narrow or curved posteriors.
_STEP_SIZE_RATIO = 30


def compute_effective_sample_size(log_weights: Tensor) -> Tensor:
    """Compute `1 / sum_k w_k^2`, of shape `...`, from `... x K` unnormalised log weights."""
    return 1 / log_weights.softmax(-1).square().sum(-1)


def sample_by_tempering(
    prior: ProductPrior,
    models: Tensor,
    log_weights: Tensor,
    past_log_likelihood: LogLikelihood,
    new_log_likelihood: LogLikelihood,
) -> Tensor:
    """Sample the posterior after a new observation, with the global random generator.

    The exponent of the new likelihood rises from 0 to 1 in stages that each at most halve the
    effective sample size, so that even a very sharp likelihood leaves enough distinct particles.

    Args:
        prior: The prior over models.
        models: `K x p` particles of the posterior before the new observation.
        log_weights: Their `K` log weights.
        past_log_likelihood: The log likelihood of all earlier observations.
        new_log_likelihood: The log likelihood of the new observation.

    Returns:
        `K x p` equally weighted particles.
    """
    exponent = 0.0
    num_models = len(models)
    for _ in range(_MAX_STAGES):
        log_likelihoods = new_log_likelihood(models)
        possible_log_weights = log_weights.where(log_likelihoods.isfinite(), -torch.inf)
        min_size = compute_effective_sample_size(possible_log_weights) / 2
        increment = 1 - exponent
        while compute_effective_sample_size(log_weights + increment * log_likelihoods) < min_size:
            increment /= 2
        is_last_stage = increment == 1 - exponent
        exponent += increment

        def compute_tempered_log_likelihood(points: Tensor, exponent: float = exponent) -> Tensor:
            return past_log_likelihood(points) + exponent * new_log_likelihood(points)

        tempered_weights = (log_weights + increment * log_likelihoods).softmax(0)
        resampled = models[resample_systematic(tempered_weights, num_models)]
        population = models[resample_systematic(log_weights.softmax(0), num_models)]
        models = _run_metropolis(prior, resampled, compute_tempered_log_likelihood, population)
        log_weights = torch.zeros_like(models[:, 0])
        if is_last_stage:
            return models
    raise InputError(
        f"outcome is too far from the prior predictive distribution: tempering did not finish in "
        f"{_MAX_STAGES} stages. Check the outcome."
    )


def _run_metropolis(
    prior: ProductPrior, models: Tensor, log_likelihood: LogLikelihood, population: Tensor
) -> Tensor:
    """Apply Metropolis-Hastings steps that leave `prior * likelihood` invariant.

    The random-walk proposal is that of differential evolution, a scaled difference of two rows of
    `population`. It follows the posterior's covariance, and stays on a simplex or any other
    affine subspace that contains the models.

    Args:
        prior: The prior over models.
        models: The `n x p` initial states.
        log_likelihood: The log likelihood of the target distribution.
        population: `n x p` equally weighted particles that determine the proposal.

    Returns:
        The `n x p` final states.
    """
    n, p = models.shape
    is_fully_discrete = all(prior.is_discrete)
    continuous_mask = 1 - models.new_tensor(prior.is_discrete)
    log_likelihoods = log_likelihood(models)
    log_priors = prior.log_prob(models)
    for step in range(_BASE_METROPOLIS_STEPS + _METROPOLIS_STEPS_PER_PARAMETER * p):
        # Only a proposal from the prior can change a discrete parameter.
        is_prior_proposal = is_fully_discrete or step % _PRIOR_PROPOSAL_PERIOD == 0
        if is_prior_proposal:
            proposal = draw_models(prior, n)
        else:
            shrinkage = _STEP_SIZE_RATIO ** -(torch.rand_like(models[:, :1]) ** 2)
            step_size = _MAX_STEP_SIZE / p**0.5 * shrinkage
            first, second = population[torch.randint(n, (2, n), device=models.device)]
            proposal = models + step_size * continuous_mask * (first - second)
        proposed_log_priors = prior.log_prob(proposal)
        is_in_support = proposed_log_priors.isfinite()
        proposal = proposal.where(is_in_support.unsqueeze(-1), models)
        proposed_log_likelihoods = log_likelihood(proposal)
        log_ratios = proposed_log_likelihoods - log_likelihoods
        if not is_prior_proposal:  # Otherwise the proposal density cancels the prior.
            log_ratios = log_ratios + (proposed_log_priors - log_priors)
        is_accepted = is_in_support & (torch.rand_like(log_ratios).log() < log_ratios)
        models = proposal.where(is_accepted.unsqueeze(-1), models)
        log_likelihoods = proposed_log_likelihoods.where(is_accepted, log_likelihoods)
        log_priors = proposed_log_priors.where(is_accepted, log_priors)
    return models
