"""Ensembles of an action's value over contexts, such as substrates, days or one target fidelity.

The mean `g(a) = sum_c p_c f(a, c)` is linear in `f`, so it is a GP too, and its covariance with an
outcome is the same weighted sum of covariances. Experiments still measure `f` at single inputs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, override

import torch
from torch import Tensor

from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.fourier_paths import SamplePaths
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.numerics.sampling import thin_ranking

MIN_BLOCK_SIZE = 16  # Actions per call, however many contexts each has; bounds the call overhead.
MIN_EXACT_ACTIONS = (
    32  # The leading actions are always sampled jointly, since they set the maximum.
)


class Contexts(NamedTuple):
    """`C` weighted values of `k` input columns.

    Attributes:
        columns: The `k` column indices.
        values: A `C x k` tensor.
        weights: The `C` weights, which sum to 1.
    """

    columns: list[int]
    values: Tensor
    weights: Tensor

    @classmethod
    def create_uniform(cls, columns: list[int], values: Tensor) -> Contexts:
        """Create equally weighted contexts from their `C x k` values."""
        return cls(columns, values, values.new_full((len(values),), 1 / len(values)))

    def expand(self, X: Tensor) -> Tensor:
        """Map `... x d` actions to their `... x C x d` inputs, overwriting the context columns."""
        inputs = X.unsqueeze(-2).repeat_interleave(len(self.values), dim=-2)
        inputs[..., self.columns] = self.values.to(X)
        return inputs

    def project(self, X: Tensor) -> Tensor:
        """Set `... x d` inputs to the first context, so that equal actions have equal rows."""
        return self._replace(values=self.values[:1]).expand(X)[..., 0, :]

    def combine(self, other: Contexts) -> Contexts:
        """Return the Cartesian product with contexts of `other` columns."""
        first = self.values.repeat_interleave(len(other.values), dim=0)
        second = other.values.repeat(len(self.values), 1)
        weights = torch.outer(self.weights, other.weights).flatten()
        return Contexts(self.columns + other.columns, torch.cat([first, second], dim=1), weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragedEnsemble(Ensemble):
    """The posterior of the weighted mean over `contexts`. Inputs' context columns are ignored."""

    contexts: Contexts

    @override
    @cached_property
    def pointwise(self) -> Ensemble:
        return Ensemble(self.gp_batches, self.log_weights, self.weight_group, self.evidence_power)

    @override
    @property
    def inputs_per_action(self) -> int:
        return len(self.contexts.values)

    @override
    @property
    def block_size(self) -> int:
        return max(MIN_BLOCK_SIZE, super().block_size // self.inputs_per_action)

    @override
    def expand_actions(self, X: Tensor) -> Tensor:
        return self.contexts.expand(X)

    @override
    def predict_members(self, X: Tensor) -> MemberPosteriors:
        if len(self.contexts.values) == 1:
            return super().predict_members(self.contexts.project(X))
        inputs = self.contexts.expand(X.flatten(0, -2))
        weights = self.contexts.weights.to(inputs)
        moments = tuple(gps.predict_moments(inputs, weights) for gps in self.gp_batches)
        return MemberPosteriors(moments, len(X) if X.ndim == 3 else 1)

    @override
    def sample_joint(
        self, X: Tensor, member_indices: Tensor, base_samples: Tensor, exact_count: int
    ) -> Tensor:
        max_count = max(MIN_EXACT_ACTIONS, exact_count // len(self.contexts.values))
        # The fewer exact actions must still cover the whole ranking.
        indices = torch.arange(len(X), device=X.device)
        anchors = thin_ranking(indices[:exact_count], max_count)
        order = torch.cat([anchors, indices[~torch.isin(indices, anchors)]])
        samples = super().sample_joint(X[order], member_indices, base_samples, len(anchors))
        return samples[:, order.argsort()]

    @override
    def sample_fourier_paths(self, path_count: int) -> SamplePaths:
        paths = super().sample_fourier_paths(path_count)

        def average_paths(X: Tensor) -> Tensor:
            values = paths(self.contexts.expand(X).flatten(1, 2))
            return values.unflatten(1, (X.shape[1], -1)) @ self.contexts.weights.to(values)

        return average_paths


@dataclass(frozen=True, eq=False, kw_only=True)
class WorstCaseEnsemble(AveragedEnsemble):
    """The posterior in the worst of the `cases`, each of which is averaged over `contexts`.

    Predictions are those of the case with the worst posterior mean. Each joint sample takes the
    worst of its sampled values.

    Attributes:
        cases: The contexts to take the worst of. Their weights are not used.
        preferred_interval: See `compute_shortfall`.
    """

    cases: Contexts
    preferred_interval: tuple[float, float]

    @cached_property
    def by_case(self) -> AveragedEnsemble:
        """The posterior at inputs whose case is given."""
        return average_ensemble(self, self.contexts)

    @override
    @property
    def inputs_per_action(self) -> int:
        return len(self.cases.values) * len(self.contexts.values)

    @override
    @property
    def samples_per_action(self) -> int:
        return len(self.cases.values)

    @override
    def expand_actions(self, X: Tensor) -> Tensor:
        return self.cases.combine(self.contexts).expand(X)

    @override
    def predict_members(self, X: Tensor) -> MemberPosteriors:
        inputs = self.cases.expand(X)
        means = self.average_members(self.by_case.predict_members(inputs.flatten(0, -2)).mean)
        worst = compute_shortfall(means.view(inputs.shape[:-1]), self.preferred_interval).argmax(-1)
        return self.by_case.predict_members(
            inputs.take_along_dim(worst[..., None, None], -2)[..., 0, :]
        )

    @override
    def sample_joint(
        self, X: Tensor, member_indices: Tensor, base_samples: Tensor, exact_count: int
    ) -> Tensor:
        inputs = self.cases.expand(X).flatten(0, 1)
        samples = self.by_case.sample_joint(inputs, member_indices, base_samples, exact_count)
        samples = samples.unflatten(1, (len(X), -1))
        worst = compute_shortfall(samples, self.preferred_interval).argmax(-1, keepdim=True)
        return samples.gather(-1, worst)[..., 0]


def compute_shortfall(values: Tensor, preferred_interval: tuple[float, float]) -> Tensor:
    """Compute `max(lower - value, value - upper)` elementwise, which is highest for the worst.

    The interval is `(0, inf)` to maximize, `(-inf, 0)` to minimize, and `(t, t)` to match `t`.
    """
    lower, upper = preferred_interval
    return torch.maximum(lower - values, values - upper)


def average_ensemble(ensemble: Ensemble, contexts: Contexts) -> AveragedEnsemble:
    """Return the posterior of the mean over `contexts`, replacing any earlier aggregation."""
    fields = ensemble.gp_batches, ensemble.log_weights, ensemble.weight_group
    return AveragedEnsemble(*fields, ensemble.evidence_power, contexts=contexts)


def take_worst_case(
    ensemble: Ensemble, cases: Contexts, contexts: Contexts, preferred_interval: tuple[float, float]
) -> WorstCaseEnsemble:
    """Return the posterior of the worst of the `cases`, each averaged over `contexts`."""
    fields = vars(average_ensemble(ensemble, contexts))
    return WorstCaseEnsemble(**fields, cases=cases, preferred_interval=preferred_interval)
