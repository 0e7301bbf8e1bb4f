"""Every row of a table under six equal members: MOCU beside a sum over 64 fixed nodes."""

import torch
from common import (
    format_mean_se,
    get_peak_memory_gb,
    make_hartmann_data,
    parse_arguments,
    print_table,
    time_call,
)

from botorch_mocu import MOCU, BMAModel, fit_bma

FEATURE_SETS = [[0, 1, 2], [3, 4, 5], [0, 2, 4], [1, 3, 5], [0, 1, 4, 5], [0, 1, 2, 3, 4, 5]]
# The nodes span this many standard deviations around every member's mean.
NODE_SD_COUNT = 5


@torch.no_grad()
def integrate_on_nodes(model, pool, num_nodes=64, rows=slice(None), chunk_size=8):
    """Compute the gains of `pool[rows]` from stock posteriors, in chunks that fit the cache."""
    posteriors = [member.posterior(pool) for member in model.models]
    mean = torch.stack([posterior.mean[:, 0] for posterior in posteriors])
    covariances = [posterior.covariance_matrix for posterior in posteriors]
    noises = [gp.likelihood.noise * gp.outcome_transform.stdvs[0] ** 2 for gp in model.models]
    pairs = zip(covariances, noises, strict=True)
    sd = torch.stack([(covariance.diagonal() + noise).sqrt() for covariance, noise in pairs])
    incumbent = (model.weights @ mean).argmax()
    gains = []
    for indices in torch.arange(len(pool))[rows].split(chunk_size):
        outcome_mean = mean.T[indices, None]
        outcome_sd = sd.T[indices, None]
        low = (outcome_mean - NODE_SD_COUNT * outcome_sd).amin(-1, keepdim=True)
        high = (outcome_mean + NODE_SD_COUNT * outcome_sd).amax(-1, keepdim=True)
        nodes = low + (high - low) * torch.linspace(0, 1, num_nodes)[:, None]
        z = (nodes - outcome_mean) / outcome_sd
        mass = model.weights * torch.exp(-(z**2) / 2) / outcome_sd
        mass = mass / mass.sum((1, 2), keepdim=True)
        slopes = torch.stack([covariance[indices] for covariance in covariances], 1)
        lines = torch.cat([mean.expand(len(indices), -1, -1), slopes], 1)
        curves = torch.cat([mass, mass * z / outcome_sd], -1) @ lines
        gains.append((curves.amax(-1) - curves[..., incumbent]).sum(-1))
    return torch.cat(gains)


@torch.no_grad()
def compute_mocu(model, pool):
    return MOCU(model, pool)(pool.unsqueeze(-2))


def build_problem(seed, size):
    X, Y = make_hartmann_data(size, seed)
    return BMAModel(fit_bma(X[:30], Y[:30], feature_sets=FEATURE_SETS).models, [1] * 6), X


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=10, rows=1500)
    compute_mocu(*build_problem(0, options.rows))
    print(f"Peak memory with MOCU alone, imports included: {get_peak_memory_gb():.2f} GB\n")
    methods = {
        "MOCU": compute_mocu,
        "64 nodes, 8 rows at a elapsed": integrate_on_nodes,
        "64 nodes, 256 rows at a elapsed": lambda model, pool: integrate_on_nodes(
            model, pool, chunk_size=256
        ),
    }
    seconds = {name: [] for name in methods}
    errors = {name: [] for name in methods}
    for seed in options.seeds:
        model, pool = build_problem(seed, options.rows)
        checked_rows = slice(0, None, options.rows // 100)
        reference = integrate_on_nodes(model, pool, 4096, checked_rows, chunk_size=1)
        for name, method in methods.items():
            gains, elapsed = time_call(method, model, pool)
            seconds[name].append(elapsed)
            errors[name].append(
                ((gains[checked_rows] - reference).abs().max() / reference.max()).item()
            )
    print_table(
        ["method", "seconds", "worst error / top value"],
        [[name, format_mean_se(seconds[name]), f"{max(errors[name]):.1e}"] for name in methods],
    )
    model, pool = build_problem(0, 500)
    print(f"One GP, 500 rows: {time_call(compute_mocu, model.models[-1], pool)[1]:.3f} s")
