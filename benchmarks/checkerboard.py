"""Active learning on a 4 x 4 checkerboard with 20% of labels flipped: 50 starts, then 50 queries.

The figure is the error above the 20% that cannot be avoided. All policies use the same classifier:
one with a fixed kernel, or with `--known 0` the default, which has to find the squares' size.
"""

import math

import numpy as np
import torch
from common import format_mean_se, parse_arguments, print_table, run_seeds
from torch.special import entr, ndtr

from botorch_mocu import ClassifierMOCU, GPClassifier

GRID = torch.cartesian_prod(*[(torch.arange(40, dtype=torch.float64) + 0.5) / 10] * 2)
BOUNDS = torch.tensor([[0.0, 0], [4, 4]], dtype=torch.float64)
KERNELS = {"known": {"lengthscale": 0.09, "steepness": 1.0}, "default": {}}
# The protocol of the module docstring.
FLIP_RATE = 0.2
NUM_STARTS = 50
NUM_QUERIES = 50
# The candidates of one query: more approach the continuous optimum, at linear cost.
POOL_SIZE = 200
# The conditional entropy is smooth, so a short Gauss-Hermite rule suffices.
NUM_QUADRATURE_NODES = 16


def compute_labels(X):
    """Map `n x 2` points to the `n x 1` colours of their squares."""
    return X.floor().sum(-1, keepdim=True) % 2


def compute_entropy(p):
    return entr(p) + entr(1 - p)


def compute_bald(model, X):
    """Compute the `n` mutual informations of the latent function and labels at `n x 2` points."""
    ensemble = model.classifier.ensemble
    posteriors = ensemble.predict_members(X)
    z, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(NUM_QUADRATURE_NODES))
    latent = posteriors.mean[..., None] + posteriors.variance.sqrt()[..., None] * z
    member_entropies = compute_entropy(ndtr(latent)) @ weights
    conditional_entropy = ensemble.average_members(member_entropies)[0] / math.sqrt(2 * math.pi)
    return compute_entropy(model.probability(X)) - conditional_entropy


POLICIES = {
    "Soft MOCU": lambda model, X: ClassifierMOCU(model, bounds=BOUNDS, num_points=400)(X[:, None]),
    "Entropy": lambda model, X: compute_entropy(model.probability(X)),
    "BALD": compute_bald,
    "Random": lambda model, X: torch.zeros(len(X)),
}


@torch.no_grad()
def run_policy(table_directory, kernel, policy, seed):
    """Return the excess error after all queries, each the best of a fresh random pool."""
    torch.manual_seed(seed)
    flips = torch.rand(NUM_STARTS + NUM_QUERIES, 1) < FLIP_RATE
    X = 4 * torch.rand(NUM_STARTS, 2)
    pools = 4 * torch.rand(NUM_QUERIES, POOL_SIZE, 2)
    model = GPClassifier(X, (compute_labels(X) + flips[:NUM_STARTS]) % 2, BOUNDS, **KERNELS[kernel])
    for pool, flip in zip(pools, flips[NUM_STARTS:], strict=True):
        x = pool[POLICIES[policy](model, pool).argmax(), None]
        model = model.condition_on_observations(x, (compute_labels(x) + flip) % 2)
    is_misclassified = (model.probability(GRID) > 0.5) != compute_labels(GRID)[:, 0]
    return (1 - 2 * FLIP_RATE) * is_misclassified.double().mean().item()


if __name__ == "__main__":
    options = parse_arguments(__doc__, 30, known=1)
    kernel = "known" if options.known else "default"
    errors = {
        name: np.array(run_seeds(run_policy, options, [kernel], name)[kernel]) for name in POLICIES
    }
    rows = [
        [name, format_mean_se(policy_errors), format_mean_se(policy_errors - errors["Soft MOCU"])]
        for name, policy_errors in errors.items()
    ]
    print_table(["Policy", "Excess error", "Above MOCU's, paired"], rows)
