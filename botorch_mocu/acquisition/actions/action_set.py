"""A finite set of designs, with the cached posterior at each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions.objectives import ObjectiveTransform
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors


@dataclass(frozen=True, eq=False)
class ActionSet:
    """The posterior of `m` outputs at `A` actions, computed on first use.

    Attributes:
        ensembles: One ensemble per output: the objectives, then the constrained outputs.
        constraint_bounds: The feasible interval of each constrained output.
        X: The `A x d` actions.
        objective_transforms: The transforms of objectives, keyed by index in `ensembles`.
        compute_log_success: Maps `n x d` designs to the `n` log probabilities that a run succeeds.
        objective_by_constraint: For each constrained output that is also an objective, the index
            of that objective. Both see the same outcomes.
    """

    ensembles: tuple[Ensemble, ...]
    constraint_bounds: tuple[tuple[float, float], ...]
    X: Tensor
    objective_transforms: Mapping[int, ObjectiveTransform] = field(default_factory=dict)
    compute_log_success: Callable[[Tensor], Tensor] | None = None
    objective_by_constraint: Mapping[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.X)

    @property
    def num_objectives(self) -> int:
        return len(self.ensembles) - len(self.constraint_bounds)

    @property
    def may_be_infeasible(self) -> bool:
        """Whether an action can fail or violate an outcome constraint."""
        return bool(self.constraint_bounds or self.compute_log_success)

    @property
    def is_single_output(self) -> bool:
        """Whether there is one output and no objective transform."""
        return len(self.ensembles) == 1 and not self.objective_transforms

    @property
    def means(self) -> Tensor:
        """The `A x m` posterior means, after any objective transforms."""
        return self._summary[:, : len(self.ensembles)]

    @property
    def sds(self) -> Tensor:
        """The `A x m` posterior standard deviations, without observation noise."""
        return self._summary[:, len(self.ensembles) : -1]

    @property
    def log_feasibility(self) -> Tensor:
        """The `A` log probabilities of succeeding and satisfying the outcome constraints."""
        return self._summary[:, -1]

    @cached_property
    def posteriors(self) -> list[MemberPosteriors]:
        """The members' posteriors at `X`, for each output."""
        return [ensemble.predict_members(self.X) for ensemble in self.ensembles]

    def with_designs(self, X: Tensor) -> Self:
        """Return the action set of `n x d` other designs, under the same ensembles."""
        return replace(self, X=X)

    def iterate_blocks(self) -> Iterator[Self]:
        """Iterate over consecutive subsets, so that only one's posteriors are in memory."""
        block_size = min(ensemble.block_size for ensemble in self.ensembles)
        if len(self) <= 2 * block_size:
            return iter([self])
        return map(self.with_designs, self.X.split(block_size))

    def map_blocks(self, function: Callable[[Self], Tensor]) -> Tensor:
        """Apply `function` to each block, and concatenate the results into `A x ...`."""
        return torch.cat([function(block) for block in self.iterate_blocks()])

    @cached_property
    def _summary(self) -> Tensor:
        return self.map_blocks(_summarize_block)


def _summarize_block(block: ActionSet) -> Tensor:
    """Compute the `n x (2 m + 1)` means, standard deviations and log feasibility of a block."""
    means = []
    sds = []
    for j, (ensemble, posteriors) in enumerate(zip(block.ensembles, block.posteriors, strict=True)):
        mean, sd = ensemble.compute_mean_and_sd(posteriors)
        transform = block.objective_transforms.get(j)
        if transform is not None:
            member_means = transform.compute_mean(posteriors.mean, posteriors.variance)
            transformed_mean = ensemble.average_members(member_means)
            sd = transform.compute_variance(transformed_mean, mean, sd**2).sqrt()
            mean = transformed_mean
        means.append(mean)
        sds.append(sd)
    log_probabilities = [
        block.ensembles[j].compute_log_probability(block.posteriors[j], lower, upper)
        for j, (lower, upper) in enumerate(block.constraint_bounds, start=block.num_objectives)
    ]
    if block.compute_log_success:
        log_probabilities.append(block.compute_log_success(block.X))
    return torch.cat([*means, *sds, sum(log_probabilities, 0 * means[0])]).T
