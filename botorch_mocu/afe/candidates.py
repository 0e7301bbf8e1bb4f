"""The archive of the best descriptor sets, by number of descriptors and by complexity."""

import math
from typing import NamedTuple

import torch

from botorch_mocu.afe.expressions import Expression
from botorch_mocu.afe.features import FeatureBatch
from botorch_mocu.afe.tasks import EXACT_LOSS, Task

# Scores are rounded before sorting, so that the first of several equivalent forms is kept.
SCORE_DECIMALS = 8
# Sets whose losses agree to this relative tolerance are algebraically equivalent in practice.
LOSS_RTOL = 1e-7
# The absolute counterpart of `LOSS_RTOL`, for losses near 0.
LOSS_ATOL = EXACT_LOSS / 100


class Candidate(NamedTuple):
    """A set of descriptors, with its relative loss and its number of operators."""

    loss: float
    complexity: int
    features: FeatureBatch

    @property
    def expressions(self) -> list[Expression]:
        return self.features.expressions


class CandidateArchive:
    """The best sets so far, in increasing order of `log(loss) + operator_penalty * complexity`.

    Attributes:
        best_by_size: For each number of descriptors from 0, up to `capacity` sorted sets.
        best_by_complexity: The lowest-loss set for each `(number of descriptors, complexity)`.
    """

    def __init__(
        self,
        task: Task,
        empty_batch: FeatureBatch,
        max_descriptors: int,
        capacity: int,
        operator_penalty: float,
    ) -> None:
        self._task = task
        self._capacity = capacity
        self._operator_penalty = operator_penalty
        self.best_by_size: list[list[Candidate]] = [[] for _ in range(max_descriptors + 1)]
        self.best_by_size[0].append(Candidate(1.0, 0, empty_batch))
        self.best_by_complexity: dict[tuple[int, int], Candidate] = {}

    @property
    def incumbents(self) -> list[Candidate]:
        """The best set of each size."""
        return [candidates[0] for candidates in self.best_by_size if candidates]

    @property
    def has_exact_fit(self) -> bool:
        return any(candidate.loss < EXACT_LOSS for candidate in self.incumbents)

    def list_candidates(self) -> list[Candidate]:
        """List every archived set. A set can occur twice."""
        ranked = [candidate for candidates in self.best_by_size for candidate in candidates]
        return ranked + list(self.best_by_complexity.values())

    def list_contexts(self, size: int) -> list[FeatureBatch]:
        """List the sets that one new descriptor may complete to a set of `size` descriptors.

        These are the best sets of `size - 1`, and the best sets of `size` with one descriptor
        removed. The latter allow an early greedy choice to be replaced.
        """
        contexts = [candidate.features for candidate in self.best_by_size[size - 1]]
        for candidate in self.best_by_size[size][: 1 + self._capacity // 2]:
            contexts += [candidate.features.select(torch.arange(size) != i) for i in range(size)]
        return list({frozenset(context.expressions): context for context in contexts}.values())

    def add_features(self, features: FeatureBatch, contexts: list[FeatureBatch]) -> None:
        """Combine each feature with each context, and archive the best resulting sets."""
        if not features.size:
            return
        for context in contexts:
            losses = self._task.compute_losses(context.values, features.values)
            penalties = self._operator_penalty * features.complexity
            scores = (losses.clamp_min(EXACT_LOSS).log() + penalties).round(decimals=SCORE_DECIMALS)
            indices = scores.argsort(stable=True)[: 2 * self._capacity].tolist()
            for complexity in features.complexity.unique():
                # Relative losses do not exceed 1, so 2 masks the other complexities.
                indices.append(int(losses.where(features.complexity == complexity, 2.0).argmin()))
            context_complexity = int(context.complexity.sum())
            for index in dict.fromkeys(indices):
                set_complexity = context_complexity + int(features.complexity[index])
                self._add_set(float(losses[index]), set_complexity, context, features, index)

    def _compute_score(self, candidate: Candidate) -> float:
        log_loss = math.log(max(candidate.loss, EXACT_LOSS))
        return log_loss + self._operator_penalty * candidate.complexity

    def _add_set(
        self,
        loss: float,
        complexity: int,
        context: FeatureBatch,
        features: FeatureBatch,
        index: int,
    ) -> None:
        """Archive `context` plus feature `index`, if it ranks highly or leads its complexity."""
        size = context.size + 1
        # The new feature is attached below, only to sets that are archived.
        candidate = Candidate(loss, complexity, context)
        ranked = self.best_by_size[size]
        duplicates = [
            other for other in ranked if abs(other.loss - loss) < LOSS_RTOL * loss + LOSS_ATOL
        ]
        is_ranked = (
            len(ranked) < self._capacity
            or self._compute_score(candidate) < self._compute_score(ranked[-1])
        ) and all(complexity < duplicate.complexity for duplicate in duplicates)
        incumbent = self.best_by_complexity.get((size, complexity))
        is_improvement = incumbent is None or loss < incumbent.loss * (1 - LOSS_RTOL) - LOSS_ATOL
        if not (is_ranked or is_improvement) or features.expressions[index] in context.expressions:
            return
        descriptors = FeatureBatch.concatenate([context, features.select(torch.tensor([index]))])
        candidate = candidate._replace(features=descriptors)
        if is_improvement:
            self.best_by_complexity[size, complexity] = candidate
        if is_ranked:
            distinct = [other for other in ranked if all(other is not same for same in duplicates)]
            ranked = sorted([*distinct, candidate], key=self._compute_score)
            self.best_by_size[size] = ranked[: self._capacity]
