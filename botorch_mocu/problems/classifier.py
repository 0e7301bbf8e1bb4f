"""Pool-based active learning for a Bayesian classifier."""

from typing import Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from botorch_mocu.decision import DesignProblem
from botorch_mocu.exceptions import InputError
from botorch_mocu.support.checks import check_count, check_weights

# The pool size of `ClassifierDesign.bumps`, as in the soft-MOCU code (QianLab/Soft_MOCU).
_BUMPS_POOL_SIZE = 100


class ClassifierDesign(DesignProblem):
    r"""Select the point of a pool to label, to minimise the error rate on the whole pool.

    Each point's predicted label is a separate decision, whose cost is its error probability. The
    robust action is the optimal Bayesian classifier. Models and experiments are indices.

    Example:
        >>> curves = simulate(ClassifierDesign.bumps().belief(), Soft(10.0), steps=100)
    """

    def __init__(self, probabilities: Tensor) -> None:
        r"""Define the problem.

        Args:
            probabilities: `K x n x C`: for each of `K` equally likely models, the probabilities
                of `C` classes at `n` points.
        """
        if probabilities.ndim != 3:
            shape = tuple(probabilities.shape)
            raise InputError(f"probabilities must be models x points x classes, got {shape}.")
        num_models, n, num_classes = probabilities.shape
        device = probabilities.device
        self.probabilities = check_weights("probabilities", probabilities, num_classes, device)
        self.prior = torch.arange(num_models, dtype=torch.float64, device=device).unsqueeze(-1)
        self.experiments = torch.arange(n, dtype=torch.float64, device=device).unsqueeze(-1)

    @classmethod
    def bumps(cls, side: int = 30) -> Self:
        """Create a binary problem on 100 points in `[-4, 4]`.

        `p(1 | x) = 0.2 + 0.6 sigmoid(x) + a exp(-x^2) + b (exp(-(x - 4)^2) + exp(-(x + 4)^2))`.
        The parameter `a`, in `[-0.1, 0.1]`, shifts the decision boundary. The parameter `b`, in
        `[-0.2, 0.2]`, is more uncertain but does not affect the optimal labels.

        Args:
            side: The number of grid values of each parameter, which gives `side^2` models.

        Returns:
            The problem.
        """
        x = torch.linspace(-4, 4, _BUMPS_POOL_SIZE, dtype=torch.float64)
        grid = torch.linspace(-1, 1, check_count("side", side), dtype=torch.float64)
        a, b = torch.cartesian_prod(0.1 * grid, 0.2 * grid).unsqueeze(-1).unbind(1)
        edge_bumps = torch.exp(-((x - 4) ** 2)) + torch.exp(-((x + 4) ** 2))
        positive_probability = 0.2 + 0.6 * x.sigmoid() + a * torch.exp(-(x**2)) + b * edge_bumps
        return cls(torch.stack([1 - positive_probability, positive_probability], dim=-1))

    def cost(self, models: Tensor) -> Tensor:
        """Compute the `K x n x C` error probabilities of each label for `K x 1` model indices."""
        return 1 - self.probabilities[models[:, 0].long()]

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the label distribution of the point `[i]` under `K x 1` model indices."""
        if experiment.item() not in range(len(self.experiments)):
            raise InputError(
                f"experiment must be a point index from 0 to {len(self.experiments) - 1}, "
                f"got {experiment.item()}."
            )
        probabilities = self.probabilities[:, int(experiment)].index_select(0, models[:, 0].long())
        return Categorical(probabilities, validate_args=False)
