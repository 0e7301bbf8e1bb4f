"""A particle approximation of the posterior of any design problem."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from botorch_mocu.decision.actions import FiniteActionSolver, get_solver_class
from botorch_mocu.decision.belief import Belief, create_impossible_outcome_error
from botorch_mocu.decision.functional import Criterion
from botorch_mocu.decision.measures import Measure
from botorch_mocu.decision.outcomes import (
    NUM_OUTCOMES,
    compute_log_density,
    discretize_likelihood,
    is_implausible_outcome,
    is_outside_predictive_range,
)
from botorch_mocu.decision.priors import ProductPrior, as_prior, draw_models
from botorch_mocu.decision.protocol import ProblemProtocol
from botorch_mocu.decision.readout import Readout
from botorch_mocu.decision.regrets import MIN_PROBABILITY
from botorch_mocu.decision.tempering import compute_effective_sample_size, sample_by_tempering
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import fork_seeded_rng, resample_systematic
from botorch_mocu.support.checks import check_count, check_matrix

# Joint outcomes of pending experiments. More are resampled, since their number grows exponentially.
_MAX_SCENARIOS = 64
# Elements per chunk of outcome tables (32 MiB in float64). Trades memory against loop overhead.
_MAX_CHUNK_ELEMENTS = 2**22
# Elements in the outcome tables that are cached during planning (256 MiB in float64).
_MAX_CACHED_ELEMENTS = 2**25
# A noiseless observation with a smaller prior tail probability is rejected as a typo.
_MIN_TAIL_PROBABILITY = 1e-12
# Rejuvenate when `K / effective sample size` exceeds this. Lower is more accurate but slower.
_MAX_DEGENERACY_RATIO = 3


class _ParticleSet:
    """`K x p` models, with the weight-independent results that their posteriors reuse."""

    def __init__(self, problem: ProblemProtocol, models: Tensor) -> None:
        self.problem = problem
        self.models = models
        self.solver = get_solver_class(problem)(problem, models)

    @cached_property
    def readout(self) -> Readout | None:
        if not isinstance(self.solver, FiniteActionSolver):
            return None
        return self.problem.readout(self.models)


class SampledBelief(Belief):
    """A posterior represented by weighted particles.

    A prior given as a tensor of models is reweighted exactly. Particles of a distribution are
    rejuvenated by sequential Monte Carlo when the effective sample size falls below a third, and
    only then are their costs evaluated again. With `reveals_unknowns` the particles are a
    quadrature grid, so that observing one parameter leaves the others uncertain.

    Attributes:
        models: The `K x p` particles that the observations have not excluded.
        weights: Their `K` probabilities.
    """

    def __init__(
        self,
        problem: ProblemProtocol,
        num_samples: int = 4096,
        seed: int = 0,
        num_outcomes: int = NUM_OUTCOMES,
    ) -> None:
        """Represent the prior of a problem.

        Args:
            problem: A `DesignProblem`.
            num_samples: The number of particles. Ignored if the prior is a tensor of models.
            seed: The seed of the particles and of the outcome discretisation.
            num_outcomes: The number of quadrature nodes of a continuous outcome.
        """
        super().__init__(problem, seed)
        self._num_outcomes = check_count("num_outcomes", num_outcomes, minimum=2)
        self._prior = as_prior(problem.prior)
        self.has_finite_actions = get_solver_class(problem) is FiniteActionSolver
        self._table_cache: dict[tuple, Tensor] | None = None
        if isinstance(self._prior, Tensor):
            self._set_particles(check_matrix("prior", self._prior))
            return
        num_samples = check_count("num_samples", num_samples, minimum=2)
        device = self.experiments.device
        if problem.reveals_unknowns:
            self._set_particles(*self._prior.build_quadrature_grid(num_samples, device))
        else:
            with fork_seeded_rng(seed, device):
                self._set_particles(draw_models(self._prior, num_samples))

    def _set_particles(self, models: Tensor, weights: Tensor | None = None) -> None:
        """Replace the particles by `K x p` models with `K` weights, equal by default."""
        self._particles = _ParticleSet(self.problem, models)
        log_weights = torch.zeros_like(models[:, 0]) if weights is None else weights.log()
        self._set_weights(torch.arange(len(models), device=models.device), log_weights)

    def _set_weights(self, particle_indices: Tensor, log_weights: Tensor) -> None:
        """Keep the particles at `n` indices, with `n` unnormalised log weights."""
        self._particle_indices = particle_indices
        # A weight that underflows keeps its logarithm, since a later outcome may raise it again.
        self._log_weights = log_weights.log_softmax(0)
        self.weights = self._log_weights.exp()
        self._solver = self._particles.solver.reweight_models(particle_indices, self.weights)
        self.models = self._solver.models

    def mocu(self, measure: Measure | None = None) -> Tensor:
        """Compute the current MOCU, a scalar. See `Belief.mocu`."""
        return self.mocu_after(None, measure)

    def robust_action(self, criterion: Criterion = "mean", level: float = 0.9) -> Tensor:
        """Select the action that minimises a risk measure. See `Belief.robust_action`."""
        return self._solver.find_robust_action(criterion, level)

    def score(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the `n` costs of the robust action and `n` optimal costs of `n x p` models."""
        return self._solver.evaluate_robust_action(models)

    def expected_remaining_mocu(
        self,
        experiments: Tensor | None = None,
        *,
        pending: Tensor | None = None,
        measure: Measure | None = None,
    ) -> Tensor:
        """Compute `E` values for `E x d` experiments. See `Belief.expected_remaining_mocu`."""
        # Dominated actions affect a soft minimum, and `for_planning` has already pruned.
        should_prune = measure is None and self._table_cache is None
        solver = self._solver.prune_actions() if should_prune else self._solver
        if experiments is not None:
            experiments = self._check_experiments("experiments", experiments)
        return self._sum_over_outcomes(
            experiments,
            self._build_scenarios(pending),
            solver.statistics,
            lambda weighted_sums: solver.compute_mocu_terms(weighted_sums, measure),
        )

    def mocu_after(self, pending: Tensor | None, measure: Measure | None = None) -> Tensor:
        """Compute the expected MOCU after `n x d` experiments. See `Belief.mocu_after`."""
        scenarios = self._build_scenarios(pending)
        statistics = self._solver.statistics
        weighted_sums = scenarios if statistics is None else scenarios @ statistics
        return self._solver.compute_mocu_terms(weighted_sums, measure).sum()

    def information(self, experiments: Tensor | None = None) -> Tensor:
        """Compute the `E` values of `H[y] - E[H[y | model]]` for `E x d` experiments, in nats."""
        entr = torch.special.entr
        weights = self.weights
        readout = self._particles.readout if experiments is None else None
        if readout is None:
            experiments = self.experiments if experiments is None else experiments
            tables = map(self._get_outcome_table, experiments)
            return torch.stack(
                [(entr(weights @ table) - weights @ entr(table)).sum() for table in tables]
            )
        ones = torch.ones_like(self.models[:, :1])
        predictive_entropy = self._sum_over_outcomes(
            None, weights[None], ones, lambda probabilities: entr(probabilities[:, 0])
        )
        return predictive_entropy - weights @ readout.noise_entropy[self._particle_indices]

    def exploitation(self, experiments: Tensor | None = None) -> Tensor:
        """Score how informative each experiment is about the cost of the robust action.

        Args:
            experiments: An `E x d` tensor. Defaults to `self.experiments`.

        Returns:
            The `E` explained variances `Var[E[cost | outcome]]`. For the default experiments of a
            problem with `measures_actions` and finite actions, the robust action's indicator.
        """
        if self.problem.measures_actions and self.has_finite_actions and experiments is None:
            return torch.zeros_like(self.experiments[:, 0]).index_fill(0, self.robust_action(), 1)
        costs = self.score(self.models)[0].nan_to_num(posinf=0.0)
        statistics = torch.stack([torch.ones_like(costs), costs - self.weights @ costs], dim=-1)
        return self._sum_over_outcomes(
            experiments,
            self.weights[None],
            statistics,
            lambda sums: sums[:, 1] ** 2 / sums[:, 0].clamp_min(MIN_PROBABILITY),
        )

    def for_planning(self) -> Self:
        """Return a copy with pruned actions, whose `branches` reuse one cache of outcome tables."""
        belief = copy(self)
        belief._table_cache = {}
        belief._solver = self._solver.prune_actions()
        return belief

    def branches(self, index: int, most: int, luck: float) -> list[tuple[int, float, Self]]:
        """Enumerate or sample the posteriors after an experiment. See `Belief.branches`."""
        table = self._get_outcome_table(self.experiments[index])
        predictive = self.weights @ table
        probabilities = predictive
        if (predictive > 0).sum() > most:
            sampled_outcomes = resample_systematic(predictive, most, luck)
            probabilities = sampled_outcomes.bincount(minlength=len(predictive)) / most
        branches = []
        for outcome_index in probabilities.nonzero()[:, 0].tolist():
            posterior = copy(self)
            posterior.weights = self.weights * table[:, outcome_index] / predictive[outcome_index]
            posterior._solver = self._solver.reweight_models(None, posterior.weights)
            branches.append((outcome_index, float(probabilities[outcome_index]), posterior))
        return branches

    def _get_outcome_table(self, experiment: Tensor) -> Tensor:
        """Get the `K x O` outcome probabilities of a `d`-dim experiment, cached when planning."""
        cache = self._table_cache
        key = tuple(experiment.tolist())
        if cache is not None and key in cache:
            return cache[key]
        likelihood = self.problem.likelihood(self.models, experiment)
        table = discretize_likelihood(likelihood, self.weights, self._num_outcomes, self.seed)
        if cache is not None and (len(cache) + 1) * table.numel() <= _MAX_CACHED_ELEMENTS:
            cache[key] = table
        return table

    def _iterate_table_chunks(self, experiments: Tensor) -> Iterator[list[Tensor]]:
        """Yield the `K x O` outcome tables of `E x d` experiments in chunks of bounded size."""
        chunk: list[Tensor] = []
        num_elements = 0
        for index, experiment in enumerate(experiments):
            chunk.append(self._get_outcome_table(experiment))
            num_elements += chunk[-1].shape[1] * len(self.models)
            if num_elements > _MAX_CHUNK_ELEMENTS or index == len(experiments) - 1:
                yield chunk
                chunk = []
                num_elements = 0

    def _sum_over_outcomes(
        self,
        experiments: Tensor | None,
        scenarios: Tensor,
        statistics: Tensor | None,
        compute_terms: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Compute `sum_s sum_y compute_terms(sum_k scenarios[s, k] p(y | k) statistics[k])`.

        Args:
            experiments: An `E x d` tensor, or None for `self.experiments`.
            scenarios: `S x K` unnormalised weights. See `_build_scenarios`.
            statistics: `K x C` per-model statistics, or None for the `K x K` identity.
            compute_terms: Maps the `N x C` weighted sums of `N` outcomes to `N` terms.

        Returns:
            A tensor of `E` sums.
        """
        if experiments is None and statistics is not None and self._particles.readout is not None:
            totals = torch.zeros_like(self.experiments[:, 0])
            for weights in scenarios:
                weighted_sums, experiment_indices = self._particles.readout.totals(
                    self._particle_indices, statistics * weights.unsqueeze(-1)
                )
                totals.index_add_(0, experiment_indices, compute_terms(weighted_sums))
            return totals
        experiments = self.experiments if experiments is None else experiments
        experiment_sums = []
        for tables in self._iterate_table_chunks(experiments):
            likelihoods = torch.cat(tables, dim=1).T
            scenario_terms = []
            for weights in scenarios:
                if statistics is None:
                    weighted_sums = likelihoods * weights
                else:
                    weighted_sums = likelihoods @ (statistics * weights[:, None])
                scenario_terms.append(compute_terms(weighted_sums))
            outcome_counts = [table.shape[1] for table in tables]
            experiment_terms = torch.stack(scenario_terms).split(outcome_counts, dim=1)
            experiment_sums += [terms.sum() for terms in experiment_terms]
        return torch.stack(experiment_sums)

    def _build_scenarios(self, pending: Tensor | None) -> Tensor:
        """Split the weights by the joint outcomes of pending experiments.

        Args:
            pending: An `n x d` tensor, or None.

        Returns:
            The `S x K` joint probabilities of scenario and model. Beyond `_MAX_SCENARIOS`, the
            scenarios are resampled and importance-weighted.
        """
        scenarios = self.weights.unsqueeze(0)
        for experiment in self._check_experiments("pending", pending):
            table = self._get_outcome_table(experiment)
            num_outcomes = table.shape[1]
            mass = (scenarios @ table).flatten()
            flat_indices = mass.nonzero().squeeze(-1)
            counts = None
            if len(flat_indices) > _MAX_SCENARIOS:
                sampled_indices = resample_systematic(mass.detach(), _MAX_SCENARIOS)
                flat_indices, counts = sampled_indices.unique(return_counts=True)
            parents = scenarios[flat_indices // num_outcomes]
            scenarios = parents * table.T[flat_indices % num_outcomes]
            if counts is not None:
                importance_weights = counts / _MAX_SCENARIOS / mass[flat_indices].detach()
                scenarios = scenarios * importance_weights.unsqueeze(-1)
        return scenarios

    def _compute_log_likelihood(
        self, models: Tensor, experiment: Tensor, outcome: Tensor
    ) -> Tensor:
        """Compute the `n` log likelihoods of one observation under `n x p` models."""
        likelihood = self.problem.likelihood(models, experiment)
        if outcome.numel() != likelihood.event_shape.numel():
            raise InputError(
                f"outcome must have shape {tuple(likelihood.event_shape)}, "
                f"got {tuple(outcome.shape)}."
            )
        return compute_log_density(likelihood, outcome.view(likelihood.event_shape)).double()

    @torch.no_grad()
    def _apply_observation(self, experiment: Tensor, outcome: Tensor) -> None:
        """Reweight the particles by an observation, and rejuvenate them if they degenerate."""
        prior = self._prior
        if self.problem.reveals_unknowns and isinstance(prior, ProductPrior):
            self._fix_parameter(prior, experiment, outcome)
            return
        log_likelihoods = self._compute_log_likelihood(self.models, experiment, outcome)
        if log_likelihoods.isnan().any():
            raise InputError(f"The likelihood of experiment {experiment.tolist()} is NaN.")
        log_weights = self._log_weights + log_likelihoods
        likelihood = self.problem.likelihood(self.models, experiment)
        (possible_indices,) = log_weights.isfinite().nonzero(as_tuple=True)
        if len(possible_indices) == 0:
            raise create_impossible_outcome_error(experiment, outcome)
        is_implausible = is_implausible_outcome(likelihood, log_likelihoods, self.seed)
        # A precise outcome may fall between the particles, which rejuvenation can then reach.
        if is_implausible and (
            isinstance(prior, Tensor) or is_outside_predictive_range(likelihood, outcome, self.seed)
        ):
            raise create_impossible_outcome_error(experiment, outcome)

        min_size = len(self._particles.models) / _MAX_DEGENERACY_RATIO
        if isinstance(prior, Tensor) or (
            compute_effective_sample_size(log_weights) >= min_size and not is_implausible
        ):
            particle_indices = self._particle_indices[possible_indices]
            self._set_weights(particle_indices, log_weights[possible_indices])
            return

        models = self._rejuvenate_particles(prior, experiment, outcome)
        if is_implausible:
            likelihood = self.problem.likelihood(models, experiment)
            log_likelihoods = self._compute_log_likelihood(models, experiment, outcome)
            if is_implausible_outcome(likelihood, log_likelihoods, self.seed):
                raise create_impossible_outcome_error(experiment, outcome)
        self._set_particles(models)

    def _rejuvenate_particles(
        self, prior: ProductPrior, experiment: Tensor, outcome: Tensor
    ) -> Tensor:
        """Sample `K x p` equally weighted particles of the posterior after an observation."""

        def compute_past_log_likelihood(models: Tensor) -> Tensor:
            terms = (self._compute_log_likelihood(models, *pair) for pair in self.history)
            return sum(terms, torch.zeros_like(models[:, 0]))

        def compute_new_log_likelihood(models: Tensor) -> Tensor:
            return self._compute_log_likelihood(models, experiment, outcome)

        all_models = self._particles.models
        log_weights = self._log_weights.new_full((len(all_models),), -torch.inf)
        log_weights[self._particle_indices] = self._log_weights
        with fork_seeded_rng(self.seed + 1 + len(self.history), experiment.device):
            return sample_by_tempering(
                prior,
                all_models,
                log_weights,
                compute_past_log_likelihood,
                compute_new_log_likelihood,
            )

    def _fix_parameter(self, prior: ProductPrior, experiment: Tensor, outcome: Tensor) -> None:
        """Collapse one axis of the grid to `outcome`. The other parameters are independent."""
        self._compute_log_likelihood(self.models, experiment, outcome)  # Validates both arguments.
        column = int(experiment)
        marginal = prior.factors[column]
        outcome = outcome.view(())
        is_possible = compute_log_density(marginal, outcome).isfinite().all()
        if is_possible and not marginal.has_enumerate_support:
            is_possible = (marginal.cdf(outcome) - 0.5).abs() < 0.5 - _MIN_TAIL_PROBABILITY
        models = self.models.clone()
        is_already_fixed = len(models[:, column].unique()) == 1
        if not is_possible or (is_already_fixed and models[0, column] != outcome):
            raise create_impossible_outcome_error(experiment, outcome)
        models[:, column] = outcome
        models, inverse_indices = models.unique(dim=0, return_inverse=True)
        weights = torch.zeros_like(models[:, 0]).index_add(0, inverse_indices, self.weights)
        self._set_particles(models, weights)
