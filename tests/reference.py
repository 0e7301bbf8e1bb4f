"""Slow reference implementations that use only BoTorch's posteriors, and small test models."""

import mpmath
import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch.distributions import MultivariateNormal

REFERENCE_DIGITS = 60  # The gain's two terms cancel in the tails, far beyond float64's precision.
QUADRATURE_Z_LIMIT = 9  # The normal mass beyond this many sds is below float64's epsilon.
UNIFORM_MARGIN = 1e-12  # Keeps the normal quantiles of Sobol points finite.


def rand(*shape):
    """`torch.rand` in float64."""
    return torch.rand(*shape, dtype=torch.float64)


def tensor(values):
    """`torch.tensor` in float64."""
    return torch.tensor(values, dtype=torch.float64)


def make_unit_bounds(d):
    """Make the `2 x d` bounds of the unit cube."""
    return tensor([[0.0] * d, [1.0] * d])


def make_toy_data(n=8, d=2):
    """Make `n x d` random inputs and `n x 1` noisy outcomes of a smooth function."""
    X = rand(n, d)
    return X, (torch.sin(5 * X[:, :1]) + X[:, 1:].sum(-1, keepdim=True) + 0.05 * rand(n, 1))


def build_gp(
    X, Y, lengthscale=0.3, outputscale=1.0, noise=0.01, dims=None, kernel=RBFKernel, **options
):
    """Build a `SingleTaskGP` with fixed hyperparameters, in eval mode."""
    covar_module = ScaleKernel(kernel(active_dims=dims)).double()
    covar_module.base_kernel.lengthscale = tensor(lengthscale)
    covar_module.outputscale = tensor(outputscale)
    model = SingleTaskGP(X, Y, covar_module=covar_module, **options)
    if "train_Yvar" not in options:
        model.likelihood.noise = tensor(noise)
    return model.eval()


def build_three_members(X, Y, **options):
    """Build three GPs that differ in their hyperparameters and active dimensions."""
    return [
        build_gp(X, Y, lengthscale=0.3, **options),
        build_gp(X, Y, lengthscale=0.15, outputscale=2.0, noise=0.05, dims=[0], **options),
        build_gp(X, Y, lengthscale=0.8, outputscale=0.5, noise=0.2, **options),
    ]


@torch.no_grad()
def compute_moments(model, actions, X):
    """Compute the joint moments of `A x d` actions and the noisy outcomes at `q x d` inputs.

    Returns:
        The `A` action means, their `A x q` covariances with the outcomes, the `q` outcome means,
        and the `q x q` outcome covariance.
    """
    joint = model.posterior(torch.cat([actions, X])).distribution
    predictive = model.posterior(X, observation_noise=True).distribution
    action_count = len(actions)
    return (
        joint.mean[:action_count],
        joint.covariance_matrix[:action_count, action_count:],
        predictive.mean,
        predictive.covariance_matrix,
    )


def compute_log_gain_of_lines(intercepts, slopes):
    """Compute `log(E max_a(intercept_a + slope_a z) - max_a intercept_a)` for standard normal `z`.

    This is Frazier's algorithm in arbitrary precision, for `A` intercepts and `A` slopes.
    """
    with mpmath.workdps(REFERENCE_DIGITS):
        envelope = []  # Each line's slope, intercept and left breakpoint.
        for line in sorted(zip(slopes.tolist(), intercepts.tolist(), strict=True)):
            slope, intercept = map(mpmath.mpf, line)
            start = -mpmath.inf
            while envelope:
                last_slope, last_intercept, last_start = envelope[-1]
                if slope > last_slope:
                    start = (last_intercept - intercept) / (slope - last_slope)
                    if start > last_start:
                        break
                envelope.pop()
                start = -mpmath.inf
            envelope.append((slope, intercept, start))
        gain = sum(
            (slope - previous_slope) * (mpmath.npdf(z) - abs(z) * mpmath.ncdf(-abs(z)))
            for (previous_slope, _, _), (slope, _, z) in zip(envelope, envelope[1:], strict=False)
        )
        return float(mpmath.log(gain))


def compute_log_knowledge_gradient(model, actions, candidates, sign=1):
    """Compute one GP's log knowledge gradient over `A x d` actions at `n x d` candidates."""
    log_gains = []
    for x in candidates:
        means, cross_covariance, _, variance = compute_moments(model, actions, x[None])
        slopes = cross_covariance[:, 0] / variance[0].sqrt()
        log_gains.append(compute_log_gain_of_lines(sign * means, slopes))
    return tensor(log_gains)


def compute_gain_by_quadrature(weights, means, slopes, outcome_means, outcome_sds, nodes=4001):
    """Integrate a mixture's gain by the trapezoid rule, on a grid that is dense for every member.

    Args:
        weights: The `M` member weights.
        means: The `M x A` action means.
        slopes: Their `M x A` derivatives by the standardized outcome.
        outcome_means: The `M` predictive means of the outcome.
        outcome_sds: Its `M` predictive sds.
        nodes: The number of grid points for each member.
    """
    z = torch.linspace(-QUADRATURE_Z_LIMIT, QUADRATURE_Z_LIMIT, nodes, dtype=torch.float64)
    y = (outcome_means[:, None] + outcome_sds[:, None] * z).flatten().sort().values
    z = (y[:, None] - outcome_means) / outcome_sds
    densities = weights * torch.exp(-(z**2) / 2) / outcome_sds / (2 * torch.pi) ** 0.5
    integrands = densities @ means + (densities * z) @ slopes
    incumbent = (weights @ means).argmax()
    return torch.trapezoid(integrands.amax(-1) - integrands[:, incumbent], y)


def compute_mixture_gain(models, weights, actions, candidates):
    """Compute a mixture's expected gain over `A x d` actions at each of `n x d` candidates."""
    gains = []
    for x in candidates:
        moments = zip(*(compute_moments(model, actions, x[None]) for model in models), strict=True)
        means, cross_covariances, outcome_means, outcome_variances = map(torch.stack, moments)
        outcome_sds = outcome_variances.flatten().sqrt()
        slopes = cross_covariances[..., 0] / outcome_sds[:, None]
        gains.append(
            compute_gain_by_quadrature(
                tensor(weights), means, slopes, outcome_means[:, 0], outcome_sds
            )
        )
    return torch.stack(gains)


def sample_updated_means(models, weights, actions, X, samples=2**16, seed=0):
    """Sample the `samples x A` posterior means of `A x d` actions after observing `q x d` `X`."""
    weights = torch.as_tensor(weights, dtype=torch.float64)
    moments = [compute_moments(model, actions, X) for model in models]
    predictives = [MultivariateNormal(mean, covariance) for _, _, mean, covariance in moments]
    engine = torch.quasirandom.SobolEngine(len(X) + 1, scramble=True, seed=seed)
    uniforms = engine.draw(samples, dtype=torch.float64)
    normals = torch.special.ndtri(uniforms[:, 1:].clamp(UNIFORM_MARGIN, 1 - UNIFORM_MARGIN))
    member_indices = torch.bucketize(uniforms[:, 0].contiguous(), weights.cumsum(0)[:-1])
    y = torch.stack([normal.mean + normals @ normal.scale_tril.T for normal in predictives])
    y = y[member_indices, torch.arange(samples)]
    log_likelihoods = torch.stack([normal.log_prob(y) for normal in predictives])
    member_means = torch.stack(
        [
            action_means + (y - y_mean) @ torch.linalg.solve(y_covariance, cross_covariance.T)
            for action_means, cross_covariance, y_mean, y_covariance in moments
        ]
    )
    updated_weights = (log_likelihoods + weights.log()[:, None]).softmax(0)
    return (updated_weights[..., None] * member_means).sum(0)


def compute_gain_of_means(updated_means):
    """Compute the expected gain from `samples x A` updated posterior means."""
    return updated_means.amax(-1).mean() - updated_means.mean(0).max()


def compute_batch_gain(models, weights, actions, X):
    """Estimate a mixture's expected gain over `A x d` actions from observing `q x d` `X`."""
    return compute_gain_of_means(sample_updated_means(models, weights, actions, X))
