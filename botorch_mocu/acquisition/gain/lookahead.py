"""The gain estimator for utilities that depend on the outputs only through posterior moments."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import ActionSet, Decision
from botorch_mocu.acquisition.gain.base_samples import BaseSamples, draw_base_samples
from botorch_mocu.acquisition.gain.closed_form import compute_closed_form_log_gain
from botorch_mocu.acquisition.gain.estimator import MAX_CHUNK_ELEMENTS, Experiments, GainEstimator
from botorch_mocu.acquisition.gain.fantasies import Fantasies, FixedActions
from botorch_mocu.acquisition.gain.monte_carlo import estimate_log_area_gain, estimate_log_gain
from botorch_mocu.acquisition.gain.screening import approximate_log_gain, estimate_log_relevance
from botorch_mocu.models.ensemble.conditioning import FantasyEnsemble
from botorch_mocu.numerics.envelope import NUM_NODES
from botorch_mocu.numerics.gain import LOG_ZERO

# Scoring a table against itself takes quadratic time, so larger action sets are pruned.
CLOSED_FORM_PRUNING_THRESHOLD = 10_000
CLOSED_FORM_PRUNED_COUNT = 512
# Monte Carlo evaluates every action in every fantasy, so it is pruned sooner and further.
MONTE_CARLO_PRUNING_THRESHOLD = 320
MONTE_CARLO_PRUNED_COUNT = 160
# With `max_actions`, an experiment restores only an action that equals it up to rounding.
EQUALITY_TOLERANCE = 1e-12

# The fantasies per unit of `num_fantasies` for one argmax each, which is cheaper than an area.
FANTASY_MULTIPLIER = 8
# Fantasies over so few actions are cheaper still, so their number is doubled.
MAX_SMALL_ACTION_COUNT = 32

# Working memory that does not grow with the actions, in tensor elements per member.
CLOSED_FORM_OVERHEAD = 256
MONTE_CARLO_OVERHEAD = 4


@dataclass(frozen=True, eq=False)
class LookAheadEstimator(GainEstimator):
    """The one-step look-ahead on a `Decision`.

    A single outcome is integrated in closed form (`closed_form.py`). Several outcomes, whether of
    a batch, of pending experiments or of several outputs, are integrated over fixed quasi-random
    fantasies (`monte_carlo.py`).

    Attributes:
        decision: The utility and the actions.
        pending: The `p x d` experiments whose outcomes are not yet observed.
        num_fantasies: The resolution of the Monte Carlo estimate.
        num_nodes: The resolution of the search for the breakpoints of a mixture's envelope.
        max_actions: The number of actions to keep. By default, only large sets are pruned.
    """

    decision: Decision
    num_fantasies: int = 32
    num_nodes: int = NUM_NODES
    max_actions: int | None = None
    _base_sample_cache: dict[tuple[int, int], BaseSamples] = field(default_factory=dict, init=False)

    def compute_log_gain(self, batches: Experiments, include_pending: bool = False) -> Tensor:
        """Compute the `b` log gains of `b x q x d` experiments: see `GainEstimator`.

        On a table, `gain(x_1..q) = sum_t [gain(x_1..t) - gain(x_1..t-1)]`, so the first term can
        use the closed form, and a batch scores the same as its picks in sequence. In a box, the
        batch is one term.
        """
        q = batches.X.shape[1]
        if q == 1 or self.decision.box is not None:
            log_gain = self._compute_log_increment(batches, num_earlier=0)
        else:
            increments = [
                self._compute_log_increment(batches.select((slice(None), slice(t + 1))), t)
                for t in range(q)
            ]
            log_gain = torch.stack(increments).logsumexp(0)
        log_gain = log_gain.clamp_min(LOG_ZERO)
        if include_pending and len(self.pending.X):
            return log_gain.logaddexp(self._pending_log_gain)
        return log_gain

    @torch.no_grad()
    def screen_candidates(self, candidates: ActionSet) -> Tensor:
        """Approximate the `n` log gains of single experiments: see `GainEstimator`.

        One output uses `approximate_log_gain`. Other decisions use `estimate_log_relevance`, which
        ignores the pending experiments.
        """
        if candidates.is_single_output:
            (ensemble,) = self._fantasy_ensembles
            pending_gain = self._estimate_normalized_pending_gain()
            return approximate_log_gain(self.decision, ensemble, pending_gain, candidates)
        return estimate_log_relevance(self.decision, candidates)

    def _compute_log_increment(self, batches: Experiments, num_earlier: int) -> Tensor:
        """Compute the `b` log gains of `b x q x d` experiments beyond their first `num_earlier`."""
        q = batches.X.shape[1]
        if q == 1 and self.decision.is_single_output and not len(self.pending.X):
            return self._integrate_closed_form(batches)
        return self._integrate_monte_carlo(batches, num_earlier)

    def _integrate_closed_form(self, batches: Experiments) -> Tensor:
        """Compute the `b` log gains of `b x 1 x d` experiments, in chunks."""
        decision = self._closed_form_decision
        batch_elements = self._num_members * (len(decision.action_set) + CLOSED_FORM_OVERHEAD)
        chunks = batches.X.split(max(1, MAX_CHUNK_ELEMENTS // batch_elements))
        log_gains = [compute_closed_form_log_gain(decision, X, self.num_nodes) for X in chunks]
        return torch.cat(log_gains).where(batches.evaluation_mask.view(-1), LOG_ZERO)

    def _integrate_monte_carlo(self, batches: Experiments, num_earlier: int) -> Tensor:
        """Estimate the `b` log increments of `b x q x d` experiments, in chunks."""
        decision = self._monte_carlo_decision
        q = batches.X.shape[1]
        base_samples = self._get_base_samples(q, num_earlier)
        base_samples = base_samples._replace(normals=base_samples.normals[..., -q:])
        num_actions = len(decision.action_set)
        fantasy_elements = num_actions + MONTE_CARLO_OVERHEAD * self._num_members
        loading_elements = self._num_members * q * num_actions
        batch_elements = len(base_samples.scenarios) * fantasy_elements + loading_elements
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // batch_elements)
        X_chunks = batches.X.split(chunk_size)
        mask_chunks = batches.evaluation_mask.split(chunk_size)
        log_gains = [
            self._estimate_log_gain(
                Fantasies(
                    decision,
                    self._fantasy_ensembles,
                    self._fixed_actions,
                    Experiments(X, mask),
                    num_earlier,
                    base_samples,
                )
            )
            for X, mask in zip(X_chunks, mask_chunks, strict=True)
        ]
        return torch.cat(log_gains)

    def _estimate_log_gain(self, fantasies: Fantasies) -> Tensor:
        """Average the gains of `b` batches over their fantasies, giving `b` logs."""
        estimate = estimate_log_area_gain if self._has_exact_area else estimate_log_gain
        return estimate(fantasies)

    @property
    def _num_members(self) -> int:
        return sum(map(len, self.decision.action_set.ensembles))

    @property
    def _has_exact_area(self) -> bool:
        """Whether each fantasy's hypervolume is a two-dimensional area of posterior means."""
        actions = self.decision.action_set
        uses_only_means = not (actions.objective_transforms or actions.may_be_infeasible)
        return self.decision.is_hypervolume and len(actions.ensembles) == 2 and uses_only_means

    @cached_property
    def _closed_form_decision(self) -> Decision:
        return self._prune_decision(CLOSED_FORM_PRUNING_THRESHOLD, CLOSED_FORM_PRUNED_COUNT)

    @cached_property
    def _monte_carlo_decision(self) -> Decision:
        return self._prune_decision(MONTE_CARLO_PRUNING_THRESHOLD, MONTE_CARLO_PRUNED_COUNT)

    def _prune_decision(self, threshold: int, pruned_count: int) -> Decision:
        """Prune to `max_actions`, or else to `pruned_count` if there are over `threshold`."""
        if self.max_actions:
            return self.decision.prune_actions(self.max_actions, max_distance=EQUALITY_TOLERANCE)
        if len(self.decision.action_set) > threshold:
            return self.decision.prune_actions(pruned_count)
        return self.decision

    def _get_base_samples(self, q: int, num_earlier: int) -> BaseSamples:
        """Get the cached base samples of the pending experiments and `q` further ones."""
        key = q, num_earlier
        if key not in self._base_sample_cache:
            num_samples = self.num_fantasies
            if not self._has_exact_area:
                num_samples *= FANTASY_MULTIPLIER
                if len(self._monte_carlo_decision.action_set) <= MAX_SMALL_ACTION_COUNT:
                    num_samples *= 2
            num_experiments = len(self.pending.X) + q
            self._base_sample_cache[key] = draw_base_samples(
                self.decision, num_samples, num_experiments, num_new=q - num_earlier
            )
        return self._base_sample_cache[key]

    @cached_property
    def _fantasy_ensembles(self) -> list[FantasyEnsemble]:
        """Each output's ensemble, conditioned on fantasies of the pending experiments."""
        ensembles = self.decision.action_set.ensembles
        X, mask = self.pending
        if not len(X):
            return [FantasyEnsemble(ensemble) for ensemble in ensembles]
        samples = self._get_base_samples(0, 0)
        with torch.no_grad():
            return [
                FantasyEnsemble.from_pending(
                    ensemble, X, mask[:, j], samples.member_indices[j], samples.normals[j]
                )
                for j, ensemble in enumerate(ensembles)
            ]

    @cached_property
    def _fixed_actions(self) -> FixedActions:
        """The fixed actions and the pending experiments' extra actions, in those fantasies."""
        decision = self._monte_carlo_decision
        actions = decision.action_set
        X = self.pending.X.unsqueeze(0)
        with torch.no_grad():
            if decision.generate_extra_actions is not None and X.numel():
                at_pending = [
                    ensemble.pointwise.predict_members(X) for ensemble in actions.ensembles
                ]
                extra_X = decision.generate_extra_actions(X, at_pending).flatten(0, 2)
                actions = actions.with_designs(torch.cat([actions.X, extra_X]))
            outputs = zip(self._fantasy_ensembles, actions.posteriors, strict=True)
            conditioned = [ensemble.condition_posteriors(current) for ensemble, current in outputs]
            if actions.compute_log_success:
                return FixedActions(conditioned, actions.compute_log_success(actions.X))
            return FixedActions(conditioned, None)

    @cached_property
    def _pending_log_gain(self) -> Tensor:
        """The log gain of the pending experiments alone, of shape `1`."""
        without_pending = replace(self, pending=self.pending.select(slice(0)))
        with torch.no_grad():
            return without_pending.compute_log_gain(self.pending.select(None))

    def _estimate_normalized_pending_gain(self) -> float:
        """Estimate the pending experiments' gain in normalized utility, for one output."""
        if not len(self.pending.X):
            return 0.0
        (conditioned,) = self._fantasy_ensembles
        (posteriors,) = self._fixed_actions.posteriors
        log_weights = conditioned.ensemble.log_weights.view(-1, 1, 1) + conditioned.log_likelihood
        means = (log_weights.softmax(0).unsqueeze(-1) * posteriors.mean).sum(0)[0]
        (utilities,) = self.decision.utility.normalize_objectives([means])
        sample_weights = self._get_base_samples(0, 0).log_weights.exp()
        return float(sample_weights @ utilities.amax(-1) - (sample_weights @ utilities).max())
