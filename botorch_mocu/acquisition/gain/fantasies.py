"""The posterior and the best actions after sampled outcomes of candidate batches.

Dimensions are `M` members, `b` batches, `S` fantasies, `q` experiments and `n` actions. A
dimension of size 1 is broadcast.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_mocu.acquisition.actions import Decision
from botorch_mocu.acquisition.actions.objectives import MIN_FLOAT32_VARIANCE
from botorch_mocu.acquisition.actions.utility import MIN_DIVISOR
from botorch_mocu.acquisition.gain.base_samples import BaseSamples, shift_towards_feasibility
from botorch_mocu.acquisition.gain.estimator import Experiments
from botorch_mocu.models.ensemble.conditioning import (
    FantasyEnsemble,
    FantasyPosteriors,
    OutcomePredictive,
)
from botorch_mocu.numerics.envelope import compute_argmax
from botorch_mocu.numerics.normal import (
    approximate_interval_probabilities,
    compute_log_interval_probability,
)

#: For each output, the number of leading experiments of the batch that have been observed.
ObservedCounts = Sequence[int]

# The action index that stands for choosing no action.
ABSTAIN = -1
# A variance update can cancel to a negative number, so it keeps this fraction of the variance.
MIN_VARIANCE_RATIO = 1e-12
# Avoids 0 / 0 at a design that has been measured without noise.
MIN_FLOAT64_VARIANCE = 1e-300
# Keeps transformed objectives finite in float32 if all actions have the same value.
MAX_FLOAT32_FACTOR = 1e20
# Excludes an action from an argmax, and is still finite in float32.
EXCLUSION_PENALTY = -1e30


class FixedActions(NamedTuple):
    """The `A` actions that all batches share.

    Attributes:
        posteriors: Each output's posteriors, given the fantasies of the pending experiments.
        log_success: The `A` log probabilities that a run succeeds, if runs can fail.
    """

    posteriors: list[FantasyPosteriors]
    log_success: Tensor | None


class Fantasies:
    """`S` sampled outcomes of `b` batches of `q` experiments, and the decision after them.

    Actions form up to two blocks, which are indexed consecutively: the fixed actions, and the
    extra actions of each batch.

    Attributes:
        decision: The utility and the actions.
        q: The batch size.
        num_earlier: The number of leading experiments that belong to the baseline.
        num_fixed: The number of fixed actions.
        num_baseline_extras: The number of leading extra actions that the baseline may choose.
        scenarios: `S x scenario_dim` uniform samples for the utility.
        log_importance: The `(b x) S` log importance weights.
    """

    def __init__(
        self,
        decision: Decision,
        ensembles: Sequence[FantasyEnsemble],
        fixed_actions: FixedActions,
        batches: Experiments,
        num_earlier: int,
        base_samples: BaseSamples,
    ) -> None:
        """Sample the outcomes.

        Args:
            decision: The utility and the actions.
            ensembles: Each output's ensemble, given the fantasies of the pending experiments.
            fixed_actions: The posteriors of the fixed actions under `ensembles`.
            batches: `b x q x d` experiments.
            num_earlier: The number of leading experiments that belong to the baseline.
            base_samples: The base samples of the `q` experiments.
        """
        X, evaluation_mask = batches
        self.decision = decision
        self.q = X.shape[1]
        self.num_earlier = num_earlier
        self.num_fixed = fixed_actions.posteriors[0].posteriors.mean.shape[-1]
        self.num_baseline_extras = 0
        self.scenarios = base_samples.scenarios
        self._ensembles = ensembles
        # Extra actions need no success probability: an experiment with an outcome has succeeded.
        self._log_success = fixed_actions.log_success
        self._log_weight_cache: dict[tuple[tuple[int, int], ...], Tensor] = {}

        experiments = [output.ensemble.pointwise.predict_members(X) for output in ensembles]
        self._blocks = [[posteriors] for posteriors in fixed_actions.posteriors]
        if decision.generate_extra_actions is not None:
            extra_X = decision.generate_extra_actions(X, experiments)
            num_available = self.q if decision.are_extra_actions_pruned_rows else num_earlier
            self.num_baseline_extras = extra_X.shape[2] * num_available
            for blocks, output in zip(self._blocks, ensembles, strict=True):
                posteriors = output.ensemble.predict_members(extra_X.flatten(1, 2))
                blocks.append(output.condition_posteriors(posteriors))

        predictives = [
            OutcomePredictive(output.condition_posteriors(experiments[j]), evaluation_mask[..., j])
            for j, output in enumerate(ensembles)
        ]
        # By output and block, the `M x b x q x n` change of the means per whitened outcome.
        self._loadings = [
            [predictive.compute_loadings(block) for block in blocks]
            for predictive, blocks in zip(predictives, self._blocks, strict=True)
        ]
        normals, self.log_importance = shift_towards_feasibility(
            base_samples, decision.action_set, predictives, evaluation_mask, num_earlier
        )
        outcomes = [
            predictive.sample_whitened_outcomes(base_samples.member_indices[j], normals[j])
            for j, predictive in enumerate(predictives)
        ]
        # By output, both `M x b x S x q`.
        self._whitened_outcomes, self._log_densities = zip(*outcomes, strict=True)

    def select_best_actions(
        self,
        observed: ObservedCounts,
        linear_index: int,
        is_baseline: bool = False,
        excluded: Tensor | None = None,
    ) -> Tensor:
        """Select the best action in each fantasy.

        The result is only a policy, which `compute_utilities` evaluates exactly. The search
        therefore uses float32 and no gradients.

        Args:
            observed: The number of observed experiments of each output.
            linear_index: The objective in which the utility is linear.
            is_baseline: If True, omit the extra actions that need the new experiments.
            excluded: `b x S` actions that may not be selected.

        Returns:
            `b x S` action indices, or `ABSTAIN`.
        """
        utilities = self.approximate_utilities(observed, linear_index)
        if excluded is not None:
            utilities = [block.expand(*excluded.shape, -1).contiguous() for block in utilities]
            block_indices = excluded, excluded - self.num_fixed
            for block, indices in zip(utilities, block_indices, strict=False):
                is_in_block = (indices >= 0) & (indices < block.shape[-1])
                penalties = EXCLUSION_PENALTY * is_in_block.unsqueeze(-1).to(block)
                indices = indices.unsqueeze(-1).clamp(0, block.shape[-1] - 1)
                block.scatter_add_(-1, indices, penalties)
        best = compute_argmax(utilities[0])
        best_utility = utilities[0].gather(-1, best.unsqueeze(-1)).squeeze(-1)
        if len(utilities) > 1 and (self.num_baseline_extras or not is_baseline):
            num_extras = self.num_baseline_extras if is_baseline else None
            extra_utility, extra_index = utilities[1][..., :num_extras].max(-1)
            best = best.where(best_utility >= extra_utility, extra_index + self.num_fixed)
            best_utility = best_utility.maximum(extra_utility)
        if self.decision.utility.may_abstain:
            is_kept = best_utility > 0
            if excluded is not None:
                is_kept = is_kept | (excluded == ABSTAIN)
            best = best.where(is_kept, ABSTAIN)
        return best.expand(self._whitened_outcomes[0].shape[1:3])

    def compute_utilities(
        self, observed: ObservedCounts, linear_index: int, action_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the expected utilities of selected actions, in float64 and with gradients.

        Args:
            observed: The number of observed experiments of each output.
            linear_index: The objective in which the utility is linear.
            action_indices: `b x S x k` action indices, or `ABSTAIN`.

        Returns:
            `b x S x k` utilities divided by a common factor, and the `b x S` logs of that factor.
            It is the highest probability of feasibility, which could underflow.
        """
        utility = self.decision.utility
        actions = self.decision.action_set
        indices = action_indices.clamp_min(0)
        objectives = []
        log_feasibility = indices.new_zeros(1, 1, 1, dtype=torch.float64)
        for j, blocks in enumerate(self._blocks):
            log_weights = self._compute_log_weights(j, observed).unsqueeze(-1)
            mean = _gather_actions([block.mean for block in blocks], indices)
            for t in range(observed[j]):
                loadings = [block[:, :, t : t + 1] for block in self._loadings[j]]
                outcome = self._whitened_outcomes[j][..., t : t + 1]
                mean = torch.addcmul(mean, outcome, _gather_actions(loadings, indices))
            is_constrained = j >= actions.num_objectives
            if is_constrained or j in actions.objective_transforms:
                variances = self._compute_member_variances(j, observed[j])
                variance = _gather_actions([block.unsqueeze(2) for block in variances], indices)
            if is_constrained:
                bounds = actions.constraint_bounds[j - actions.num_objectives]
                log_probability = compute_log_interval_probability(mean, variance, *bounds)
                log_feasibility = log_feasibility + (log_probability + log_weights).logsumexp(0)
            else:
                if j in actions.objective_transforms:
                    mean = actions.objective_transforms[j].compute_mean(mean, variance)
                objectives.append((log_weights.exp() * mean).sum(0))
        if self._log_success is not None:
            log_success = pad(self._log_success, (0, 1))[indices.clamp_max(self.num_fixed)]
            log_feasibility = log_feasibility + log_success
        log_factor = log_feasibility.detach().amax(-1, keepdim=True)
        objectives = utility.normalize_objectives(objectives)
        utilities = utility.compute_utility(objectives, linear_index, self.scenarios)
        utilities = utilities * (log_feasibility - log_factor).exp() * (action_indices != ABSTAIN)
        return utilities, log_factor.squeeze(-1)

    def compute_means(self, j: int, observed: ObservedCounts, use_float32: bool) -> list[Tensor]:
        """Compute the mixture's means `sum_i w_i (mu_i + loadings_i^T z_i)` at all actions.

        Args:
            j: The index of the output.
            observed: The number of observed experiments of each output.
            use_float32: If True, compute in float32 and without gradients.

        Returns:
            The `b x S x n` means of each block, normalized as in `_get_normalization`.
        """
        origin, factor = self._get_normalization(j)
        num_observed = observed[j]

        def cast_values(values: Tensor) -> Tensor:
            return values.detach().float() if use_float32 else values

        weights = cast_values(self._compute_log_weights(j, observed)).exp()
        outcomes = cast_values(self._whitened_outcomes[j][..., :num_observed])
        # `b x S x (M num_observed)`, so that one product sums over members and experiments.
        weighted_outcomes = (weights.unsqueeze(-1) * outcomes).permute(1, 2, 0, 3).flatten(2)
        means = []
        for block, loadings in zip(self._blocks[j], self._loadings[j], strict=True):
            if use_float32:
                member_means = block.get_scaled_float32_mean(origin, factor)
            else:
                member_means = (block.mean - origin) * factor
            loadings = cast_values(loadings[:, :, :num_observed] * factor)
            loadings = loadings.transpose(0, 1).flatten(1, 2)
            if num_observed and member_means.shape[2] == 1:
                # All fantasies share the members' means, so these join the same product.
                batch_weights = weights.expand(-1, *weighted_outcomes.shape[:2]).permute(1, 2, 0)
                intercepts = member_means[:, :, 0].transpose(0, 1).expand(len(loadings), -1, -1)
                coefficients = torch.cat([batch_weights, weighted_outcomes], -1)
                means.append(coefficients @ torch.cat([intercepts, loadings], dim=1))
                continue
            if member_means.shape[1] == 1:
                mean = weights.permute(2, 1, 0) @ member_means[:, 0].transpose(0, 1)
                mean = mean.transpose(0, 1)
            else:
                mean = (weights.unsqueeze(-1) * member_means).sum(0)
            means.append((weighted_outcomes @ loadings).add_(mean) if num_observed else mean)
        return means

    def _compute_log_weights(self, j: int, observed: ObservedCounts) -> Tensor:
        """Compute output `j`'s `M x b x S` log member weights, by Bayes' rule over its group."""
        ensemble = self._ensembles[j].ensemble
        group_counts = tuple(
            (k, observed[k])
            for k, output in enumerate(self._ensembles)
            if output.ensemble.weight_group == ensemble.weight_group
        )
        if group_counts not in self._log_weight_cache:
            log_weights = ensemble.log_weights.view(-1, 1, 1)
            if len(ensemble) > 1:
                for k, count in group_counts:
                    log_weights = log_weights + self._ensembles[k].log_likelihood
                    if count:
                        log_weights = log_weights + self._log_densities[k][..., :count].sum(-1)
            self._log_weight_cache[group_counts] = log_weights.log_softmax(0)
        return self._log_weight_cache[group_counts]

    def _get_normalization(self, j: int) -> tuple[float, float]:
        """Get an origin and a factor that make output `j` of order 1, as float32 requires."""
        utility = self.decision.utility
        actions = self.decision.action_set
        if j < actions.num_objectives and j not in actions.objective_transforms:
            return float(utility.origin[j]), float(utility.scale_factor[j])
        posteriors = actions.posteriors[j]
        max_sd = float(posteriors.variance.max()) ** 0.5
        return float(posteriors.mean[0, 0, 0]), 1 / max(max_sd, MIN_DIVISOR)

    def _compute_member_variances(self, j: int, num_observed: int) -> list[Tensor]:
        """Compute each block's `M x b x n` variances of output `j` after some experiments."""
        variances = []
        for block, loadings in zip(self._blocks[j], self._loadings[j], strict=True):
            variance = block.variance
            if num_observed:
                reduction = loadings[:, :, :num_observed].square().sum(2)
                variance = (variance - reduction).maximum(MIN_VARIANCE_RATIO * variance)
            variances.append(variance)
        return variances

    def _approximate_variances(self, j: int, observed: ObservedCounts) -> list[Tensor]:
        """Approximate each block's `b x S x n` normalized mixture variances, in float32."""
        _, factor = self._get_normalization(j)
        ensemble = self._ensembles[j].ensemble
        weights = self._compute_log_weights(j, observed).detach().float().exp()
        member_variances = self._compute_member_variances(j, observed[j])
        variances = []
        for block, variance in zip(self._blocks[j], member_variances, strict=True):
            # The variance between members is taken to shrink at the same rate as that within them.
            current = block.posteriors
            between = (current.mean - ensemble.average_members(current.mean)).square()
            inflation = 1 + between / current.variance.clamp_min(MIN_FLOAT64_VARIANCE)
            variance = (variance * inflation * factor**2).detach().float()
            variance = variance.clamp_min(MIN_FLOAT32_VARIANCE)
            variances.append(weights.permute(1, 2, 0) @ variance.transpose(0, 1))
        return variances

    def _approximate_objective(self, j: int, observed: ObservedCounts) -> list[Tensor]:
        """Approximate each block's `b x S x n` normalized values of objective `j`, in float32."""
        means = self.compute_means(j, observed, use_float32=True)
        transform = self.decision.action_set.objective_transforms.get(j)
        if transform is None:
            return means
        transform, transform_factor = transform.rescale_input(*self._get_normalization(j))
        utility = self.decision.utility
        origin = float(utility.origin[j])
        factor = min(float(utility.scale_factor[j]), MAX_FLOAT32_FACTOR * transform_factor)
        return [
            transform.compute_mean(mean, variance) * (factor / transform_factor) - origin * factor
            for mean, variance in zip(means, self._approximate_variances(j, observed), strict=True)
        ]

    def approximate_utilities(self, observed: ObservedCounts, linear_index: int) -> list[Tensor]:
        """Approximate each block's `b x S x n` expected utilities, in float32."""
        actions = self.decision.action_set
        objectives = [
            self._approximate_objective(j, observed) for j in range(actions.num_objectives)
        ]
        utilities = [
            self.decision.utility.compute_utility(list(block), linear_index, self.scenarios)
            for block in zip(*objectives, strict=True)
        ]
        for j, bounds in enumerate(actions.constraint_bounds, start=actions.num_objectives):
            origin, factor = self._get_normalization(j)
            lower, upper = ((bound - origin) * factor for bound in bounds)
            variances = self._approximate_variances(j, observed)
            means = self.compute_means(j, observed, use_float32=True)
            probabilities = approximate_interval_probabilities(means, variances, lower, upper)
            utilities = [block * p for block, p in zip(utilities, probabilities, strict=True)]
        if self._log_success is not None:
            utilities[0] = utilities[0] * self._log_success.exp().float()
        return utilities


def _gather_actions(blocks: list[Tensor], indices: Tensor) -> Tensor:
    """Gather `M x b x S x k` values from `M x b x S x n` blocks, at `b x S x k` action indices."""
    num_members = len(blocks[0])
    b = len(indices)
    if all(block.shape[2] == 1 for block in blocks):
        values = torch.cat([block[:, :, 0].expand(-1, b, -1) for block in blocks], dim=-1)
        values = values.gather(-1, indices.flatten(1).expand(num_members, -1, -1))
        return values.view(num_members, *indices.shape)
    num_fixed = blocks[0].shape[-1]
    indices = indices.expand(num_members, -1, -1, -1)
    fixed_values = blocks[0].expand(-1, b, -1, -1).gather(-1, indices.clamp_max(num_fixed - 1))
    if len(blocks) == 1:
        return fixed_values
    extra_values = blocks[1].expand(-1, b, -1, -1).gather(-1, (indices - num_fixed).clamp_min(0))
    return fixed_values.where(indices < num_fixed, extra_values)
