"""The stationary distribution of a Boolean network with perturbation."""

import torch
from torch import Tensor


class PerturbedMarkovChain:
    """A chain in which each gene flips independently, and the rules apply if none flips."""

    def __init__(self, states: Tensor, perturbation: float) -> None:
        """Precompute the part of the transition matrix that does not depend on the rules.

        Args:
            states: All `2^n x n` binary states, as floats.
            perturbation: The probability that a gene flips in one step.
        """
        n = states.shape[1]
        num_flips = torch.cdist(states, states, p=1)
        flip_transitions = perturbation**num_flips * (1 - perturbation) ** (n - num_flips)
        flip_transitions.fill_diagonal_(0)
        # With the all-ones matrix added, pi (I - P + 1) = 1 has the stationary pi as its solution.
        self._system_matrix = torch.eye(2**n).to(flip_transitions) - flip_transitions + 1
        self._no_flip_probability = (1 - perturbation) ** n

    def compute_stationary_distribution(self, successor_indices: Tensor) -> Tensor:
        """Solve for the stationary distribution under a batch of update rules.

        Args:
            successor_indices: `... x 2^n`: the index of the state that the rules map each state to.

        Returns:
            The `... x 2^n` probabilities of the states.
        """
        matrix = self._system_matrix
        is_successor = torch.nn.functional.one_hot(successor_indices, len(matrix)).to(matrix)
        rule_transitions = self._no_flip_probability * is_successor
        ones = torch.ones_like(successor_indices).to(matrix)
        return torch.linalg.solve((matrix - rule_transitions).mT, ones)
