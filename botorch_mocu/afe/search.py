"""The descriptor search: exhaustive at low complexity, then two alternating heuristics.

The first is `BeamSearch`, which fits constants. The second runs rollouts that extend features by
random operators, each with the best of thousands of partner features.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from botorch_mocu.afe.beam_search import BeamSearch
from botorch_mocu.afe.candidates import SCORE_DECIMALS, Candidate, CandidateArchive
from botorch_mocu.afe.description_length import compute_capped_length
from botorch_mocu.afe.dqn import load_network
from botorch_mocu.afe.expressions import Expression, iterate_subtrees
from botorch_mocu.afe.features import FeatureBatch, apply_operator, build_feature
from botorch_mocu.afe.library import UNLIMITED_COMPLEXITY, FeatureLibrary
from botorch_mocu.afe.monomials import find_monomials
from botorch_mocu.afe.operators import OPERATORS
from botorch_mocu.afe.pair_screening import REVERSED_DIVISION, PairScreen
from botorch_mocu.afe.screening import ResidualScreen
from botorch_mocu.afe.settings import SearchSettings
from botorch_mocu.afe.tasks import EXACT_LOSS, RegressionTask, Task
from botorch_mocu.numerics.envelope import compute_argmax

# Rollouts run in parallel; more of them amortize the cost of preparing the partners.
ROLLOUT_COUNT = 192
# Partners screened at each binary step; it trades the quality of a step against its cost.
PARTNER_COUNT = 4096
# The number of recently discovered features kept as starting points and partners.
DISCOVERY_BUFFER_SIZE = 2048
# In a sample of features, 1/4 comes from each of the two simplest layers and the deepest layer.
LAYER_SAMPLE_DIVISOR = 4
# Up to 1/6 of a sample comes from the discovery buffer, to balance exploitation and exploration.
DISCOVERY_SAMPLE_DIVISOR = 6
# Screened features that are rescored with the exact loss, which is costly for classification.
SHORTLIST_SIZE = 48
# The features archived after each rollout step; few, so that one step cannot fill the buffer.
ROLLOUT_SHORTLIST_SIZE = 8
# Half of the binary steps are limited to a simple partner, which leaves room for further steps.
COMPLEXITY_INCREMENTS = torch.tensor([1, 2, UNLIMITED_COMPLEXITY, UNLIMITED_COMPLEXITY])
# Screening all pairs takes quadratic time and memory, so it uses only the simplest features.
MAX_ALL_PAIRS_FEATURES = 1200
# The evaluations that one pass over the features may spend on the contexts of one set size.
SCREENING_BUDGET = 300_000
# Bounds the per-context overhead of that pass when there are few features.
MAX_CONTEXTS = 200
# Features are screened in chunks of this size to bound the memory of intermediate tensors.
SCREENING_CHUNK_SIZE = 4096
# Added to screening losses so that exact fits tie, and complexity decides between them.
LOSS_EPSILON = 1e-13
# Archived sets passed to the beam search; few, so that they do not displace its formulas.
SEED_SET_COUNT = 4
# Evaluations charged for the overhead of a step, so that every budget is eventually exhausted.
STEP_OVERHEAD_EVALUATIONS = 200
# Evaluations charged for fitting a formula's constants, which takes about as long.
CONSTANT_FIT_EVALUATIONS = 2500
# Below this relative loss the data are practically noiseless, and an exact formula may exist.
NOISELESS_LOSS = 5e-5
# On noiseless data, approximations improve indefinitely; only a gain by this factor is progress.
MIN_NOISELESS_IMPROVEMENT = 1000
# A loss at which the search stops at once, since only rounding error remains.
CONVERGED_LOSS = EXACT_LOSS**1.5
# The cost reduction, in nats, that counts as an improvement for early stopping.
MIN_COST_IMPROVEMENT = 3
# Early stopping waits for this many evaluations, plus twice those until the last improvement.
EARLY_STOPPING_EVALUATIONS = 3_000_000
# Beam steps without progress that end its first phase, which builds the simple formulas.
INITIAL_MAX_STALLED_STEPS = 3
# The same between rollouts; it is low because the beam search resumes after each of them.
INTERLEAVED_MAX_STALLED_STEPS = 2
# The same when enumeration is complete; it is higher because no further phase follows.
FINAL_MAX_STALLED_STEPS = 4

ProgressCallback = Callable[["DescriptorSearch"], None]


class _StopSearch(Exception):
    """Raised when a stopping criterion is met, to leave the nested search loops."""


class DescriptorSearch:
    """An anytime search: whenever `run` returns, `archive` and `beam_search` hold the best so far.

    Attributes:
        archive: The best descriptor sets without fitted constants.
        beam_search: The search with fitted constants, for regression only.
        evaluation_count: The budget used so far.
        evaluations_at_best: The value of `evaluation_count` at the last large cost improvement.
        exhaustive_complexity: The complexity up to which every feature has been screened.
        is_interrupted: Whether a `KeyboardInterrupt` ended the search.
    """

    def __init__(
        self,
        columns: FeatureBatch,
        task: Task,
        settings: SearchSettings,
        callback: ProgressCallback,
    ) -> None:
        """Prepare a search on the primary features `columns`. `callback` runs after each step."""
        self.columns = columns
        self._task = task
        self._settings = settings
        self._callback = callback
        self._empty_batch = columns.create_empty()
        self.archive = CandidateArchive(
            task,
            self._empty_batch,
            settings.max_descriptors,
            settings.archive_capacity,
            settings.operator_penalty,
        )
        operators = [name for name in settings.operators if not OPERATORS[name].has_constant]
        self._library = FeatureLibrary(columns, operators)
        self._actions = [*operators, REVERSED_DIVISION] if "/" in operators else operators
        self._discoveries = self._empty_batch
        self._generator = torch.Generator().manual_seed(settings.seed)
        self._best_cost = 0.0
        self.evaluation_count = 0
        self.evaluations_at_best = 0
        self.exhaustive_complexity = 0
        self.is_interrupted = False
        self.start_time = time.monotonic()
        self.beam_search: BeamSearch | None = None
        if isinstance(task, RegressionTask) and settings.max_complexity and columns.size:
            q_function = load_network() if settings.use_dqn else None
            self.beam_search = BeamSearch(columns, task.y, settings, q_function)

    @torch.no_grad()
    def run(self) -> None:
        """Search until a fit is exact, the space or the budget is exhausted, or Ctrl-C."""
        settings = self._settings
        try:
            self._search_exhaustively()
            while self.exhaustive_complexity < settings.max_complexity and self._actions:
                for size in (*range(1, settings.max_descriptors + 1), settings.max_descriptors):
                    self._run_beam_search(INTERLEAVED_MAX_STALLED_STEPS)
                    self._run_rollouts(size)
            self._run_beam_search(FINAL_MAX_STALLED_STEPS)
        except _StopSearch:
            pass
        except KeyboardInterrupt:
            self.is_interrupted = True

    def _search_exhaustively(self) -> None:
        """Enumerate and screen one layer of complexity after another, while they fit in memory."""
        settings = self._settings
        library = self._library
        self._screen_features(self.columns, uses_budget=False)
        self._add_monomials(self.columns)
        while self.exhaustive_complexity < settings.max_complexity:
            if library.estimate_next_layer_size(settings.max_layer_size) > settings.max_layer_size:
                break
            library.add_layer()
            self._add_monomials(library.layers[-1])
            self._screen_features(library.features)
            self.exhaustive_complexity += 1
            if self.exhaustive_complexity == 1 < settings.max_complexity:
                self._screen_all_pairs(library.features)
                # Long constant-free approximations would displace the beam's simple formulas.
                self._run_beam_search(INITIAL_MAX_STALLED_STEPS, use_seed_sets=False)

    def _run_beam_search(self, max_stalled_steps: int, use_seed_sets: bool = True) -> None:
        """Advance the beam search until `max_stalled_steps` consecutive steps make no progress."""
        search = self.beam_search
        if search is None:
            return
        stalled_steps = 0
        while stalled_steps < max_stalled_steps:
            previous_best = search.beam[0]
            previous_fit_count = search.fit_count
            search.run_step(self._select_seed_sets() if use_seed_sets else [])
            best = search.beam[0]
            stalled_steps = 0 if abs(best.cost - previous_best.cost) > 1 else stalled_steps + 1
            fit_count = search.fit_count - previous_fit_count
            self._consume_budget(STEP_OVERHEAD_EVALUATIONS + CONSTANT_FIT_EVALUATIONS * fit_count)
            if best.loss < NOISELESS_LOSS:
                stalled_steps = max(stalled_steps, max_stalled_steps - 1)
                if best.loss > previous_best.loss / MIN_NOISELESS_IMPROVEMENT:
                    stalled_steps += 1

    def _compute_cost(self, candidate: Candidate) -> float:
        expressions = candidate.expressions
        data_cost = self._task.compute_data_cost(candidate.loss, len(expressions))
        return data_cost + compute_capped_length(expressions, self.columns.size)

    def _select_seed_sets(self) -> list[list[Expression]]:
        """Select the lowest-cost descriptor sets of the archive for the beam search."""
        best = sorted(self.archive.list_candidates(), key=self._compute_cost)[:SEED_SET_COUNT]
        return [candidate.expressions for candidate in best if candidate.expressions]

    def _consume_budget(self, evaluation_count: int) -> None:
        """Count evaluations, report progress, and raise `_StopSearch` if the search should end."""
        settings = self._settings
        self.evaluation_count += evaluation_count
        self._callback(self)
        cost, loss = min((self._compute_cost(best), best.loss) for best in self.archive.incumbents)
        is_archive_ahead = False
        if self.beam_search is not None:
            best_fit = self.beam_search.beam[0]
            is_archive_ahead = cost < best_fit.cost
            cost, loss = min((cost, loss), (best_fit.cost, best_fit.loss))
        if cost < self._best_cost - MIN_COST_IMPROVEMENT:
            self.evaluations_at_best = self.evaluation_count
            self._best_cost = cost
        # Noiseless data may have an exact formula, and long constant-free formulas keep improving.
        expects_progress = loss < NOISELESS_LOSS or is_archive_ahead
        is_stalled = (
            settings.early_stopping
            and not expects_progress
            and self.evaluation_count > EARLY_STOPPING_EVALUATIONS + 2 * self.evaluations_at_best
        )
        if (
            is_stalled
            or loss < CONVERGED_LOSS
            or self.archive.has_exact_fit
            or self.evaluation_count >= settings.max_evaluations
            or time.monotonic() - self.start_time > settings.time_limit
        ):
            raise _StopSearch

    def _build_screen(self, context: FeatureBatch, use_incumbent: bool = False) -> ResidualScreen:
        candidates = self.archive.best_by_size[context.size + 1]
        incumbent = candidates[0].features.values if candidates and use_incumbent else None
        return self._task.build_screen(context.values, incumbent)

    def _compute_penalty_factors(self, features: FeatureBatch) -> Tensor:
        """Compute the `N` factors by which complexity multiplies the features' losses."""
        return (self._settings.operator_penalty * features.complexity).exp()

    def _add_monomials(self, extra_factors: FeatureBatch) -> None:
        """Archive products of powers of the columns and of at most one of `extra_factors`."""
        if isinstance(self._task, RegressionTask):
            monomials = find_monomials(
                self._task.y,
                self.columns,
                extra_factors,
                self._settings.operators,
                self._settings.max_complexity,
            )
            if monomials:
                features = FeatureBatch.concatenate(monomials)
                self._record_discoveries(features)
                self.archive.add_features(features, [self._empty_batch])
        self._consume_budget(extra_factors.size)

    def _screen_features(self, features: FeatureBatch, uses_budget: bool = True) -> None:
        """Screen every feature in each context, including the contexts that this creates."""
        penalty_factors = self._compute_penalty_factors(features)
        max_contexts = max(2, min(MAX_CONTEXTS, SCREENING_BUDGET // max(1, features.size)))
        for size in range(1, self._settings.max_descriptors + 1):
            visited: set[frozenset[Expression]] = set()
            for _ in range(max_contexts):
                contexts = self.archive.list_contexts(size)
                unvisited = (c for c in contexts if frozenset(c.expressions) not in visited)
                context = next(unvisited, None)
                if context is None:
                    break
                visited.add(frozenset(context.expressions))
                screen = self._build_screen(context)
                chunks = features.values.split(SCREENING_CHUNK_SIZE)
                losses = torch.cat([screen.compute_relative_losses(chunk) for chunk in chunks])
                scores = ((losses + LOSS_EPSILON) * penalty_factors).log()
                order = scores.round(decimals=SCORE_DECIMALS).argsort(stable=True)
                self.archive.add_features(features.select(order[:SHORTLIST_SIZE]), [context])
                if uses_budget:
                    self._consume_budget(features.size)

    def _screen_all_pairs(self, features: FeatureBatch) -> None:
        """Combine each of the simplest features with its best partner, by each basic operator."""
        settings = self._settings
        features = features.select_first(MAX_ALL_PAIRS_FEATURES)
        operators = [name for name in ("*", "/", "+", "-") if name in settings.operators]
        for size in range(1, settings.max_descriptors + 1):
            for context in self.archive.list_contexts(size)[:1]:
                screen = self._build_screen(context)
                pair_screen = PairScreen(features, screen, settings.operator_penalty)
                for name in operators:
                    losses = pair_screen.compute_losses(name, features, settings.max_complexity)
                    losses, partner_indices = losses.min(-1)
                    indices = losses.argsort(stable=True)[:SHORTLIST_SIZE]
                    indices = indices[losses[indices].isfinite()]
                    children = apply_operator(
                        name, features.select(indices), features.select(partner_indices[indices])
                    )
                    self.archive.add_features(children, [context])
                    self._record_discoveries(children)
                    self._consume_budget(features.size**2)

    def _record_discoveries(self, features: FeatureBatch) -> None:
        discoveries = FeatureBatch.concatenate([features, self._discoveries])
        self._discoveries = discoveries.select_first(DISCOVERY_BUFFER_SIZE)

    def _subsample_features(self, features: FeatureBatch, max_count: int) -> FeatureBatch:
        """Sample `max_count` features with replacement, unless there are no more than that."""
        if features.size <= max_count:
            return features
        indices = torch.randint(features.size, (max_count,), generator=self._generator)
        return features.select(indices)

    def _sample_features(self, count: int) -> FeatureBatch:
        """Sample about `count` features from the library's layers and the discovery buffer."""
        *shallow_layers, deepest_layer = self._library.layers
        layer_quota = count // LAYER_SAMPLE_DIVISOR
        batches = [self._subsample_features(layer, layer_quota) for layer in shallow_layers[:2]]
        batches.append(
            self._subsample_features(self._discoveries, count // DISCOVERY_SAMPLE_DIVISOR)
        )
        remaining_count = max(layer_quota, count - sum(batch.size for batch in batches))
        return FeatureBatch.concatenate(
            [*batches, self._subsample_features(deepest_layer, remaining_count)]
        )

    def _compute_action_mask(self, features: FeatureBatch) -> Tensor:
        """Compute the `N x len(actions)` mask of the actions allowed on each feature."""
        # A numerator is as unrestricted as a factor; only the denominator must be nonzero.
        domain_operators = {"/": "*", REVERSED_DIVISION: "/"}
        masks = [features.is_in_domain(domain_operators.get(name, name)) for name in self._actions]
        is_extensible = features.complexity < self._settings.max_complexity
        return torch.stack(masks, -1) & is_extensible[:, None]

    def _run_rollouts(self, size: int) -> None:
        """Extend many features by random actions, to complete a set of `size` descriptors."""
        settings = self._settings
        contexts = self.archive.list_contexts(size)
        self._consume_budget(STEP_OVERHEAD_EVALUATIONS)
        if not contexts:
            return
        # One call gives a uniform context index and a fair coin.
        samples = torch.randint(2 * len(contexts), (2,), generator=self._generator).tolist()
        context = contexts[samples[0] // 2]
        screen = self._build_screen(context, use_incumbent=bool(samples[1] % 2))
        partners = self._sample_features(PARTNER_COUNT)
        pair_screen = PairScreen(partners, screen, settings.operator_penalty)
        scores = screen.compute_relative_losses(partners.values)
        scores = scores * self._compute_penalty_factors(partners)
        features = FeatureBatch.concatenate(
            [
                self._sample_features(ROLLOUT_COUNT // 2),
                partners.select(scores.argsort(stable=True)[: ROLLOUT_COUNT // 3]),
                *self._build_incumbent_subtrees(size),
            ]
        )
        other_contexts = [c for c in contexts[: settings.archive_capacity] if c is not context]
        while features.size:
            action_mask = self._compute_action_mask(features)
            is_active = action_mask.any(-1)
            if not is_active.any():
                break
            priorities = torch.rand(action_mask.shape, generator=self._generator)
            action_indices = priorities.masked_fill(~action_mask, -1)[is_active].argmax(-1)
            features, evaluation_count = self._apply_actions(
                features.select(is_active), action_indices, pair_screen
            )
            scores = self._task.compute_losses(context.values, features.values)
            scores = scores * self._compute_penalty_factors(features)
            shortlist = features.select(scores.argsort(stable=True)[:ROLLOUT_SHORTLIST_SIZE])
            # A feature that is good in one context may be better in another.
            self.archive.add_features(shortlist, [context, *other_contexts])
            self._record_discoveries(shortlist)
            self._consume_budget(evaluation_count)

    def _apply_actions(
        self, features: FeatureBatch, action_indices: Tensor, pair_screen: PairScreen
    ) -> tuple[FeatureBatch, int]:
        """Apply one action to each feature, with its best partner if the action is binary.

        Args:
            features: `N` parent features.
            action_indices: `N` indices into the list of actions.
            pair_screen: The partners of binary actions.

        Returns:
            Up to `N` valid children, and the number of evaluations used.
        """
        children = [self._empty_batch]
        evaluation_count = STEP_OVERHEAD_EVALUATIONS
        for action_index in action_indices.unique().tolist():
            action = self._actions[action_index]
            parents = features.select(action_indices == action_index)
            if action != REVERSED_DIVISION and not OPERATORS[action].is_binary:
                children.append(apply_operator(action, parents))
                evaluation_count += parents.size
                continue
            increment_indices = torch.randint(
                len(COMPLEXITY_INCREMENTS), (parents.size,), generator=self._generator
            )
            limits = parents.complexity + COMPLEXITY_INCREMENTS[increment_indices]
            limits = limits.clamp_max(self._settings.max_complexity).unsqueeze(-1)
            scores = pair_screen.compute_losses(action, parents, limits).neg_()
            evaluation_count += scores.numel()
            partner_indices = compute_argmax(scores)
            has_partner = scores.gather(-1, partner_indices.unsqueeze(-1)).squeeze(-1) > -math.inf
            parents = parents.select(has_partner)
            partners = pair_screen.partners.select(partner_indices[has_partner])
            if action == REVERSED_DIVISION:
                children.append(apply_operator("/", partners, parents))
            else:
                children.append(apply_operator(action, parents, partners))
        return FeatureBatch.concatenate(children), evaluation_count

    def _build_incumbent_subtrees(self, size: int) -> list[FeatureBatch]:
        """Build every subtree of the two best sets, so that each can be completed differently."""
        subtrees = dict.fromkeys(
            subtree
            for candidate in self.archive.best_by_size[size][:2]
            for expression in candidate.expressions
            for subtree in iterate_subtrees(expression)
        )
        return [build_feature(subtree, self.columns) for subtree in subtrees]
