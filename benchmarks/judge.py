"""The gain of picks in a box, on a dense action set, using only stock BoTorch posteriors."""

import torch
from botorch.sampling.qmc import NormalQMCEngine
from torch.distributions import MultivariateNormal

# Bounds the size of the joint covariance matrices.
ACTION_CHUNK_SIZE = 256
# The Sobol actions that cover the box, and start the search for best responses.
NUM_SOBOL_ACTIONS = 2048
# The outcomes of the final estimate: more lower its Monte Carlo error, at linear cost.
NUM_GAIN_SAMPLES = 8192
# Best responses are searched for overdispersed outcomes, since gains come from the tails.
SEARCH_SD_INFLATION = 1.5
# Adam's learning rate, as a fraction of each side, decays linearly from this value.
INITIAL_LEARNING_RATE = 0.04


def get_members(model):
    """Get the `M` GPs of `model`, and their `M` weights."""
    is_average = hasattr(model, "weights")
    return (model.models, model.weights) if is_average else ([model], torch.ones(1))


@torch.no_grad()
def sample_updates(model, X, num_samples, sd_inflation, seed):
    """Sample `S` outcomes `y` at `q x d` experiments.

    Returns:
        The `M x S` posterior member weights, and the `M x S x q` coefficients `K^-1 (y - mean)`.
    """
    gps, weights = get_members(model)
    predictives = []
    for gp in gps:
        distribution = gp.posterior(X, observation_noise=True).distribution
        predictives.append(MultivariateNormal(distribution.mean, distribution.covariance_matrix))
    z = sd_inflation * NormalQMCEngine(len(X) + 1, seed=seed, inv_transform=True).draw(num_samples)
    uniform_samples = torch.special.ndtr(z[:, 0] / sd_inflation)
    member_indices = torch.bucketize(uniform_samples, weights.cumsum(0)[:-1])
    outcomes = torch.stack([normal.mean + z[:, 1:] @ normal.scale_tril.T for normal in predictives])
    y = outcomes[member_indices, range(num_samples)]
    log_likelihoods = torch.stack([normal.log_prob(y) for normal in predictives])
    coefficients = [(y - normal.mean) @ normal.precision_matrix for normal in predictives]
    return (log_likelihoods + weights.log()[:, None]).softmax(0), torch.stack(coefficients)


def compute_updated_means(model, X, actions, weights, coefficients):
    """Compute the `S x A` means of `A x d` actions, given the result of `sample_updates`."""
    q = len(X)
    gps, _ = get_members(model)
    means = []
    for chunk in actions.split(ACTION_CHUNK_SIZE):
        mean = 0
        for gp, weight, coefficient in zip(gps, weights, coefficients, strict=True):
            joint = gp.posterior(torch.cat([X, chunk]))
            member_mean = joint.mean[q:, 0] + coefficient @ joint.covariance_matrix[:q, q:]
            mean = mean + weight[:, None] * member_mean
        means.append(mean)
    return torch.cat(means, dim=-1)


def find_best_responses(model, X, pool, num_outcomes=128, num_steps=60):
    """Find `2 num_outcomes x d` maximizers of the mean after outcomes at `q x d` points `X`."""
    weights, coefficients = sample_updates(model, X, num_outcomes, SEARCH_SD_INFLATION, seed=1)
    # The first sample is replaced by the current posterior.
    _, weights[:, 0] = get_members(model)
    coefficients[:, 0] = 0
    with torch.no_grad():
        starts = pool[compute_updated_means(model, X, pool, weights, coefficients).argmax(-1)]
    actions = torch.cat([starts, X[torch.arange(num_outcomes) % len(X)]]).requires_grad_()
    optimizer = torch.optim.Adam([actions])
    for step in range(num_steps):
        optimizer.param_groups[0]["lr"] = INITIAL_LEARNING_RATE * (1 - step / num_steps)
        means = compute_updated_means(
            model, X, actions, weights.repeat(1, 2), coefficients.repeat(1, 2, 1)
        )
        (actions.grad,) = torch.autograd.grad(-means.trace(), actions)
        optimizer.step()
        actions.data.clamp_(0, 1)
    return actions.detach()


def estimate_gains(model, batches):
    """Estimate each `q x d` batch's gain, on one action set with the best responses to all."""
    d = batches[0].shape[-1]
    sobol_X = torch.quasirandom.SobolEngine(d, True, seed=0).draw(NUM_SOBOL_ACTIONS)
    pool = torch.cat([sobol_X, *batches])
    actions = torch.cat([pool, *(find_best_responses(model, X, pool) for X in batches)])
    gains = []
    with torch.no_grad():
        incumbent = model.posterior(actions[:, None]).mean.argmax()
        for X in batches:
            updates = sample_updates(model, X, NUM_GAIN_SAMPLES, 1.0, seed=2)
            means = compute_updated_means(model, X, actions, *updates)
            gains.append((means.amax(-1) - means[:, incumbent]).mean().item())
    return gains
