"""Classification of normal and mutant cell cycles, with priors built from pathway knowledge.

The network is the ten-gene Boolean model of the mammalian cell cycle (Fauré et al., 2006).
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_mocu.numerics.sampling import fork_seeded_rng
from botorch_mocu.priors import ConditionalProbability, MKDIPrior, mkdip
from botorch_mocu.problems.boolean_network import PerturbedMarkovChain

HIDDEN_GENES = ("CycD", "p27", "Rb")  # Knocked out in the mutant, and not observed.
OBSERVED_GENES = ("E2F", "CycE", "CycA", "Cdc20", "Cdh1", "UbcH10", "CycB")

_NUM_GENES = len(HIDDEN_GENES) + len(OBSERVED_GENES)
_STATES = torch.tensor(list(itertools.product([False, True], repeat=_NUM_GENES)))

# Noise-free updates after which every trajectory is on an attractor, with a wide margin.
_NUM_BURN_IN_STEPS = 64
# The stated lower bound for the quiescent state of a normal cell, in which it is a fixed point.
_MIN_NORMAL_QUIESCENCE_PROBABILITY = 0.2
# The stated upper bound for a mutant cell, in which that state is transient.
_MAX_MUTANT_QUIESCENCE_PROBABILITY = 0.01


def _apply_update_rules(states: Tensor) -> Tensor:
    """Map `... x 10` boolean states to their `... x 10` synchronous successors."""
    cyc_d, p27, rb, e2f, cyc_e, cyc_a, cdc20, cdh1, ubc, cyc_b = states.unbind(-1)
    successors = [
        cyc_d,
        ~cyc_d & ~cyc_b & (~cyc_e & ~cyc_a | p27 & ~(cyc_e & cyc_a)),
        ~cyc_d & ~cyc_b & (p27 | ~cyc_a & ~cyc_e),
        ~rb & ~cyc_b & (p27 | ~cyc_a),
        e2f & ~rb,
        (e2f | cyc_a) & ~rb & ~cdc20 & ~(cdh1 & ubc),
        cyc_b,
        ~cyc_a & ~cyc_b | cdc20 | p27 & ~cyc_b,
        ~cdh1 | ubc & (cdc20 | cyc_a | cyc_b),
        ~cdc20 & ~cdh1,
    ]
    return torch.stack(successors, dim=-1)


def _compute_successor_indices(is_mutant: bool) -> Tensor:
    """Compute the index of the successor of each of the `2^10` states."""
    is_functional = torch.arange(_NUM_GENES) >= (len(HIDDEN_GENES) if is_mutant else 0)
    successors = _apply_update_rules(_STATES & is_functional) & is_functional
    return (successors * 2 ** torch.arange(_NUM_GENES - 1, -1, -1)).sum(-1)


class CellCycle:
    r"""Two equally likely classes, normal (0) and mutant (1), observed through seven genes.

    A sample is a state from the stationary distribution of the perturbed network.

    Attributes:
        probabilities: The `2 x 128` class-conditional probabilities of the observed states.

    Example:
        >>> problem = CellCycle()
        >>> problem.error(problem.classifier(problem.pathway_priors(), problem.sample(10)))
    """

    def __init__(self, perturbation: float = 0.01) -> None:
        """Compute the class-conditional distributions.

        Args:
            perturbation: The probability that a gene flips in one step.
        """
        successor_indices = torch.stack(
            [_compute_successor_indices(is_mutant) for is_mutant in (False, True)]
        )
        chain = PerturbedMarkovChain(_STATES.double(), perturbation)
        stationary = chain.compute_stationary_distribution(successor_indices)
        self.probabilities = stationary.view(2, 2 ** len(HIDDEN_GENES), -1).sum(1)

    @staticmethod
    def pathways(is_mutant: bool, confidence: float = 0.8) -> list[ConditionalProbability]:
        """Derive prior knowledge from the attractors of the noise-free network.

        The first statement bounds the probability of the quiescent state, in which only Cdh1 is
        on. A normal cell without growth factor stays in it, and a mutant cannot. The others are
        the implications "if gene i is on, gene j is on (or off)" that hold on every attractor.

        Args:
            is_mutant: Whether to describe the mutant class.
            confidence: The lower bound on the conditional probability of each implication.

        Returns:
            The statements, for `mkdip`.
        """
        successor_indices = _compute_successor_indices(is_mutant)
        state_indices = torch.arange(len(_STATES))
        for _ in range(_NUM_BURN_IN_STEPS):
            state_indices = successor_indices[state_indices]
        attractor_states = _STATES[state_indices.unique(), len(HIDDEN_GENES) :]
        quiescent: dict[int | str, int] = {gene: int(gene == "Cdh1") for gene in OBSERVED_GENES}
        statements = [
            ConditionalProbability(
                quiescent,
                at_least=None if is_mutant else _MIN_NORMAL_QUIESCENCE_PROBABILITY,
                at_most=_MAX_MUTANT_QUIESCENCE_PROBABILITY if is_mutant else None,
            )
        ]
        for (i, cause), (j, effect) in itertools.permutations(enumerate(OBSERVED_GENES), 2):
            effect_values = attractor_states[attractor_states[:, i], j].unique()
            if len(effect_values) == 1:
                event: dict[int | str, int] = {effect: int(effect_values)}
                statements.append(ConditionalProbability(event, {cause: 1}, at_least=confidence))
        return statements

    def pathway_priors(self, concentration: float = 16.0) -> list[MKDIPrior]:
        """Build each class's maximum-entropy Dirichlet prior subject to its `pathways`.

        Args:
            concentration: The sum of the Dirichlet parameters.

        Returns:
            The priors of the normal and the mutant class.
        """
        statements_by_class = [self.pathways(is_mutant) for is_mutant in (False, True)]
        return [
            mkdip("dirichlet", statements, names=OBSERVED_GENES, concentration=concentration).prior
            for statements in statements_by_class
        ]

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """Draw a training set.

        Args:
            n: The number of samples per class.
            seed: The random seed.

        Returns:
            The `2 x 128` counts of the observed states.
        """
        with fork_seeded_rng(seed, self.probabilities.device):
            return torch.distributions.Multinomial(n, self.probabilities).sample()

    @staticmethod
    def classifier(priors: Sequence[MKDIPrior], counts: Tensor) -> Tensor:
        """Build the optimal Bayesian classifier, which maximises the posterior predictive.

        Args:
            priors: The Dirichlet priors of the two classes.
            counts: The `2 x 128` counts of the observed states.

        Returns:
            The 128 predicted labels, one per state.
        """
        alpha = torch.stack([prior.concentration for prior in priors]) + counts
        return (alpha / alpha.sum(-1, keepdim=True)).argmax(0)

    def error(self, labels: Tensor) -> float:
        """Compute the exact error rate of a classifier.

        Args:
            labels: The 128 predicted labels, one per state.

        Returns:
            The probability of misclassification.
        """
        return float(self.probabilities.gather(0, 1 - labels.unsqueeze(0)).sum() / 2)
