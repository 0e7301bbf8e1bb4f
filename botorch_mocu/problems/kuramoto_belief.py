"""The posterior of a Kuramoto system: a uniform distribution on a box of couplings."""

from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from botorch_mocu.decision.actions import check_no_measure
from botorch_mocu.decision.belief import Belief, ScoreFunction, create_impossible_outcome_error
from botorch_mocu.decision.functional import Criterion, check_criterion
from botorch_mocu.decision.measures import Measure
from botorch_mocu.decision.protocol import ProblemProtocol
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import draw_sobol
from botorch_mocu.problems.oscillators import OscillatorNetwork
from botorch_mocu.support.checks import check_count

# Highest-threshold samples from which the worst-case search also starts. Each costs one ascent.
_NUM_ASCENT_STARTS = 2
# Resample below this fraction of `num_samples`. Higher is more accurate but solves more often.
_MIN_SAMPLE_FRACTION = 0.25
# Leaves at least two samples at that fraction.
_MIN_NUM_SAMPLES = 8
# Avoids 0 / 0 for an experiment whose outcome is certain.
_MIN_VARIANCE = 1e-300


class _Region(NamedTuple):
    """The sub-box that is consistent with some hypothetical outcomes."""

    bounds: Tensor  # `2 x E`
    sample_indices: Tensor  # The rows of `KuramotoBelief.models` inside the bounds.


class KuramotoBelief(Belief):
    """A uniform posterior on a box: an outcome truncates the interval of one coupling.

    An experiment is evaluated by partitioning one set of samples by its outcome. The samples and
    their thresholds are recomputed only when less than a quarter of them remain.

    Attributes:
        bounds: The `2 x E` bounds of the couplings.
        models: `K x E` samples within the bounds.
        thresholds: The `K` minimum control strengths that lock them.
    """

    has_finite_actions = False

    def __init__(
        self,
        problem: ProblemProtocol,
        oscillators: OscillatorNetwork,
        bounds: Tensor,
        coverage: float,
        num_samples: int,
        seed: int,
    ) -> None:
        """Sample the prior.

        Args:
            problem: The `KuramotoDesign`.
            oscillators: Its oscillator network.
            bounds: The `2 x E` bounds of the couplings.
            coverage: The probability with which the robust control must lock the system.
            num_samples: The number of Sobol samples.
            seed: The seed of the samples.
        """
        super().__init__(problem, seed)
        self.bounds = bounds
        self._oscillators = oscillators
        self._coverage = coverage
        self._num_samples = check_count("num_samples", num_samples, minimum=_MIN_NUM_SAMPLES)
        self._draw_samples()

    def _draw_samples(self) -> None:
        """Replace the samples and their thresholds by new ones within `bounds`."""
        seed = self.seed + len(self.history)
        unit_X = draw_sobol(self._num_samples, self.bounds.shape[1], seed, self.bounds.device)
        self.models = torch.lerp(self.bounds[0], self.bounds[1], unit_X)
        self.thresholds = self._oscillators.compute_thresholds(self.models)
        self._robust_control: Tensor | None = None

    def _keep_samples(self, sample_indices: Tensor) -> None:
        """Keep only the samples at `n` indices, and invalidate the cached robust control."""
        self.models = self.models[sample_indices]
        self.thresholds = self.thresholds[sample_indices]
        self._robust_control = None

    def _get_full_region(self) -> _Region:
        return _Region(self.bounds, torch.arange(len(self.models), device=self.bounds.device))

    def _truncate_region(self, region: _Region, pair_index: int, is_locked: bool) -> _Region:
        """Restrict `region` to the couplings that give one outcome for one pair."""
        threshold = self._oscillators.pair_thresholds[pair_index]
        bounds = region.bounds.clone()
        bounds[0 if is_locked else 1, pair_index] = threshold.clamp(*region.bounds[:, pair_index])
        sample_outcomes = self.models[region.sample_indices, pair_index] >= threshold
        return _Region(bounds, region.sample_indices[sample_outcomes == is_locked])

    def _split_regions(self, regions: list[_Region], pair_index: int) -> list[_Region]:
        """Split each region by the outcome for one pair, and drop those without samples."""
        subregions = [
            self._truncate_region(region, pair_index, is_locked)
            for region in regions
            for is_locked in (False, True)
        ]
        return [region for region in subregions if len(region.sample_indices)]

    def _partition_by_outcomes(self, pending: Tensor | None) -> list[_Region]:
        """Partition the box by the joint outcomes of `n x 2` pending experiments."""
        regions = [self._get_full_region()]
        pending = self._check_experiments("pending", pending)
        for pair_index in self._oscillators.find_pair_indices(pending).tolist():
            regions = self._split_regions(regions, pair_index)
        return regions

    def _compute_robust_controls(self, regions: list[_Region]) -> Tensor:
        """Compute the maximum threshold, or its `coverage` quantile, in each of `R` regions."""
        region_thresholds = [self.thresholds[region.sample_indices] for region in regions]
        if self._coverage < 1:
            return torch.stack([values.quantile(self._coverage) for values in region_thresholds])
        starts = []
        for region, thresholds in zip(regions, region_thresholds, strict=True):
            top_indices = thresholds.topk(min(_NUM_ASCENT_STARTS, len(thresholds))).indices
            worst_models = self.models[region.sample_indices[top_indices]]
            starts.append(worst_models.expand(_NUM_ASCENT_STARTS, -1))
        lower, upper = torch.stack([region.bounds for region in regions], dim=1)
        return self._oscillators.maximize_thresholds(lower, upper, torch.stack(starts))

    def _compute_mocu_terms(
        self, regions: list[_Region], controls: Tensor, measure: Measure | None
    ) -> Tensor:
        """Compute the probability times the MOCU of `R` regions, given `R` robust controls."""
        check_no_measure(measure)
        total_regrets = [
            (control - self.thresholds[region.sample_indices]).relu().sum()
            for region, control in zip(regions, controls, strict=True)
        ]
        return torch.stack(total_regrets) / len(self.models)

    def robust_action(self, criterion: Criterion = "mean", level: float = 0.9) -> Tensor:
        """Compute the scalar control strength. Locking is a constraint, so all criteria agree."""
        check_criterion(criterion, level)
        if self._robust_control is None:
            self._robust_control = self._compute_robust_controls([self._get_full_region()])[0]
        return self._robust_control

    def mocu(self, measure: Measure | None = None) -> Tensor:
        """Compute the scalar mean excess of the robust control over the threshold."""
        controls = self.robust_action().unsqueeze(0)
        return self._compute_mocu_terms([self._get_full_region()], controls, measure)[0]

    def mocu_after(self, pending: Tensor | None, measure: Measure | None = None) -> Tensor:
        """Compute the expected MOCU after `n x 2` experiments. See `Belief.mocu_after`."""
        regions = self._partition_by_outcomes(pending)
        if len(regions) == 1:
            return self.mocu(measure)
        controls = self._compute_robust_controls(regions)
        return self._compute_mocu_terms(regions, controls, measure).sum()

    def expected_remaining_mocu(
        self,
        experiments: Tensor | None = None,
        *,
        pending: Tensor | None = None,
        measure: Measure | None = None,
    ) -> Tensor:
        """Compute `n` values for `n x 2` experiments. See `Belief.expected_remaining_mocu`."""
        experiments = self.experiments if experiments is None else experiments
        experiments = self._check_experiments("experiments", experiments)
        pair_indices = self._oscillators.find_pair_indices(experiments)
        pending_regions = self._partition_by_outcomes(pending)
        remaining_mocu = self.mocu_after(pending, measure).repeat(len(pair_indices))
        experiment_indices: list[int] = []
        regions: list[_Region] = []
        for experiment_index, pair_index in enumerate(pair_indices.tolist()):
            subregions = self._split_regions(pending_regions, pair_index)
            if len(subregions) > len(pending_regions):  # Otherwise the outcome is certain.
                experiment_indices += [experiment_index] * len(subregions)
                regions += subregions
        if regions:
            controls = self._compute_robust_controls(regions)
            terms = self._compute_mocu_terms(regions, controls, measure)
            remaining_mocu.scatter_reduce_(
                0, pair_indices.new_tensor(experiment_indices), terms, "sum", include_self=False
            )
        return remaining_mocu

    def _compute_lock_probabilities(self) -> Tensor:
        """Compute the `E` probabilities that each isolated pair locks."""
        lower, upper = self.bounds
        thresholds = self._oscillators.pair_thresholds
        probabilities = ((upper - thresholds) / (upper - lower)).clamp(0, 1)
        return probabilities.where(upper > lower, (lower >= thresholds).to(probabilities))

    def _get_pair_indexer(self, experiments: Tensor | None) -> Tensor | slice:
        """Get the `n` pair indices of `n x 2` experiments, or a slice of all pairs for None."""
        if experiments is None:
            return slice(None)
        return self._oscillators.find_pair_indices(experiments)

    def _compute_interval_widths(self, experiments: Tensor | None) -> Tensor:
        """Compute the `n` widths of the coupling intervals of `n x 2` experiments."""
        return (self.bounds[1] - self.bounds[0])[self._get_pair_indexer(experiments)]

    @property
    def guides(self) -> dict[str, ScoreFunction]:
        """The baseline policies, with the published "widest", which tests the widest interval."""
        return super().guides | {"widest": self._compute_interval_widths}

    def branches(self, index: int, most: int, luck: float) -> list[tuple[int, float, Self]]:
        """Enumerate or sample the posteriors after an experiment. See `Belief.branches`."""
        branches = []
        for is_locked in (False, True):
            region = self._truncate_region(self._get_full_region(), index, is_locked)
            posterior = copy(self)
            posterior.bounds = region.bounds
            if len(region.sample_indices) < len(self.models):
                posterior._keep_samples(region.sample_indices)
            probability = len(region.sample_indices) / len(self.models)
            branches.append((int(is_locked), probability, posterior))
        if most == 1:
            _, unlocked_probability, _ = branches[0]
            outcome, _, posterior = branches[int(luck >= unlocked_probability)]
            return [(outcome, 1.0, posterior)]
        return [branch for branch in branches if branch[1] > 0]

    def information(self, experiments: Tensor | None = None) -> Tensor:
        """Compute the `n` entropies, in nats, of the noiseless outcomes of `n x 2` experiments."""
        probabilities = self._compute_lock_probabilities()[self._get_pair_indexer(experiments)]
        return torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)

    def exploitation(self, experiments: Tensor | None = None) -> Tensor:
        """Compute the `n` variances of the threshold that `n x 2` experiments explain."""
        outcomes = (self.models >= self._oscillators.pair_thresholds).double()
        outcomes = outcomes[:, self._get_pair_indexer(experiments)]
        covariance = (self.thresholds - self.thresholds.mean()) @ outcomes / len(outcomes)
        return covariance.square() / outcomes.var(0, correction=0).clamp_min(_MIN_VARIANCE)

    def score(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate the robust control against ground-truth models.

        Args:
            models: An `n x E` tensor.

        Returns:
            The robust control, repeated `n` times, and the `n` thresholds. A threshold can exceed
            the control only if `coverage < 1`.
        """
        thresholds = self._oscillators.compute_thresholds(models)
        return self.robust_action().expand_as(thresholds), thresholds

    def _apply_observation(self, experiment: Tensor, outcome: Tensor) -> None:
        """Truncate the interval of the pair `experiment` by a binary `outcome`."""
        if outcome.numel() != 1 or outcome.item() not in (0, 1):
            raise InputError(f"outcome must be 1 (locked) or 0, got {outcome.tolist()}.")
        pair_index = int(self._oscillators.find_pair_indices(experiment.unsqueeze(0)))
        is_locked = bool(outcome)
        lock_probability = self._compute_lock_probabilities()[pair_index]
        if lock_probability == (0 if is_locked else 1):
            raise create_impossible_outcome_error(experiment, outcome)
        if lock_probability == (1 if is_locked else 0):  # A certain outcome changes nothing.
            return
        region = self._truncate_region(self._get_full_region(), pair_index, is_locked)
        self.bounds = region.bounds
        self._keep_samples(region.sample_indices)
        if len(self.models) < _MIN_SAMPLE_FRACTION * self._num_samples:
            self._draw_samples()
