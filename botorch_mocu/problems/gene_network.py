"""Structural intervention in a Boolean gene network whose regulation is partly unknown."""

from typing import Self

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution

from botorch_mocu.decision import DesignProblem
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems.boolean_network import PerturbedMarkovChain
from botorch_mocu.support.checks import check_count

# Each cost solves a dense linear system in the `2^genes` states.
MAX_GENES = 8
# The prior enumerates all `2^edges` sign patterns.
MAX_UNKNOWN_EDGES = 8

# The in-degree of a random network: the smallest in which a majority overrules one regulator.
_NUM_REGULATORS = 3
# A random network with a lower MOCU is rejected, since its unknown signs hardly affect the action.
_MIN_RANDOM_MOCU = 1e-3
# Bounds the time of that rejection sampling. The last network is returned if all are rejected.
_MAX_RANDOM_ATTEMPTS = 100


def _enumerate_bit_vectors(n: int, device: torch.device) -> Tensor:
    """Enumerate the `2^n x n` binary vectors. Row `i` holds the bits of `i`, lowest first."""
    integers = torch.arange(2**n, device=device)[:, None]
    return ((integers >> torch.arange(n, device=device)) & 1).double()


class GeneNetworkDesign(DesignProblem):
    r"""Select the regulation to determine, so that blocking one edge best suppresses a gene.

    In each step, every gene flips with a small probability. If none does, gene `i` turns on if
    `sum_j R_ij x_j > 0`, turns off if the sum is negative, and otherwise keeps its state. A model
    is the vector of the unknown signs. Action 0 does nothing and action `1 + e` blocks `edges[e]`;
    its cost is the stationary probability that the marker gene is on. Experiment `k` returns 1 if
    it reports `unknown[k]` as activating.
    """

    def __init__(
        self,
        regulation: Tensor,
        unknown: list[tuple[int, int]],
        marker: int = 0,
        perturbation: float = 0.01,
        error: float = 0.0,
    ) -> None:
        r"""Define the problem.

        Args:
            regulation: `n x n`: `R_ij` is 1 if gene `j` activates gene `i`, -1 if it represses it,
                and otherwise 0. At most 8 genes.
            unknown: The `(i, j)` of at most 8 edges whose sign is unknown.
            marker: The index of the gene to suppress.
            perturbation: The probability that a gene flips in one step.
            error: The probability that an experiment reports the wrong sign.
        """
        regulation = torch.as_tensor(regulation, dtype=torch.float64).clone()
        n = len(regulation)
        device = regulation.device
        if regulation.shape != (n, n) or n > MAX_GENES or (regulation != regulation.sign()).any():
            raise InputError(
                f"regulation must be an n x n matrix of -1, 0 and 1 with n <= {MAX_GENES}, got "
                f"shape {tuple(regulation.shape)} and values {regulation.unique().tolist()}."
            )
        valid_edges = {(i, j) for i, j in unknown if i in range(n) and j in range(n)}
        if len(valid_edges) != len(unknown) or not 1 <= len(valid_edges) <= MAX_UNKNOWN_EDGES:
            raise InputError(
                f"unknown must contain 1 to {MAX_UNKNOWN_EDGES} distinct pairs of gene indices, "
                f"got {unknown}."
            )
        if marker not in range(n):
            raise InputError(f"marker must be a gene index from 0 to {n - 1}, got {marker}.")
        if not 0 < perturbation < 1:
            raise InputError(f"perturbation must be above 0 and below 1, got {perturbation}.")
        if not 0 <= error <= 0.5:
            raise InputError(f"error must be from 0 to 0.5, got {error}.")
        self.unknown = torch.tensor(unknown, device=device)
        regulation[*self.unknown.T] = 1
        self.regulation = regulation
        self.edges = regulation.nonzero()
        self.marker = marker
        self.perturbation = perturbation
        self.error = error
        self.repeatable = error > 0
        self.prior = 2 * _enumerate_bit_vectors(len(unknown), device) - 1
        self.experiments = torch.arange(len(unknown), device=device).double().unsqueeze(-1)

    @classmethod
    def random(cls, genes: int = 5, unknown: int = 5, seed: int = 0, error: float = 0.0) -> Self:
        """Sample a network with three regulators per gene and a non-negligible MOCU.

        Args:
            genes: The number of genes, from 3 to 8.
            unknown: The number of edges whose sign is unknown.
            seed: The random seed.
            error: The probability that an experiment reports the wrong sign.

        Returns:
            The problem.
        """
        generator = torch.Generator().manual_seed(seed)
        n = check_count("genes", genes, minimum=_NUM_REGULATORS)
        for _ in range(_MAX_RANDOM_ATTEMPTS):
            edge_draws, sign_draws, unknown_draws = torch.rand(3, n, n, generator=generator)
            regulation = (edge_draws.argsort(-1) < _NUM_REGULATORS) * (sign_draws - 0.5).sign()
            edges = regulation.nonzero()[unknown_draws[regulation != 0].argsort()[:unknown]]
            problem = cls(regulation, [(i, j) for i, j in edges.tolist()], error=error)
            if problem.belief().mocu() > _MIN_RANDOM_MOCU:
                break
        return problem

    def cost(self, models: Tensor) -> Tensor:
        """Compute the stationary probability that the marker gene is on.

        Args:
            models: `K x p` signs of the unknown edges.

        Returns:
            A `K x (1 + len(edges))` tensor.
        """
        n = len(self.regulation)
        states = _enumerate_bit_vectors(n, models.device)
        chain = PerturbedMarkovChain(states, self.perturbation)
        action_masks = self.regulation.new_ones(1 + len(self.edges), n, n)
        action_masks[1 + torch.arange(len(self.edges)), *self.edges.T] = 0
        costs = []
        for signs in models:
            regulation = self.regulation.index_put(tuple(self.unknown.T), signs)
            net_inputs = states @ (regulation * action_masks).mT
            successors = (net_inputs > 0).to(states).where(net_inputs != 0, states)
            successor_indices = (successors @ 2 ** torch.arange(n).to(states)).long()
            stationary = chain.compute_stationary_distribution(successor_indices)
            costs.append(stationary @ states[:, self.marker])
        return torch.stack(costs)

    def likelihood(self, models: Tensor, experiment: Tensor) -> Distribution:
        """Build the distribution of the reported sign of edge `[k]` under `K x p` models."""
        if experiment.item() not in range(len(self.experiments)):
            raise InputError(
                "experiment must be the index of an unknown edge, from 0 to "
                f"{len(self.experiments) - 1}, got {experiment.item()}."
            )
        return Bernoulli(0.5 + (0.5 - self.error) * models[:, int(experiment)])
