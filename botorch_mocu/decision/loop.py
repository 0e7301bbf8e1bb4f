"""The sequential design loop (select, measure, update), for one real run or many simulated ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.decision.belief import Belief
from botorch_mocu.decision.policies import Policy, Selection, build_selector
from botorch_mocu.decision.priors import as_prior, draw_models
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.sampling import fork_seeded_rng
from botorch_mocu.support.checks import check_count
from botorch_mocu.support.jobs import count_workers, run_jobs

#: Maps a run index, a step index and a `d`-dim experiment to the outcome.
_Oracle = Callable[[int, int, Tensor], Tensor | float]

# Jobs per simulation. More give finer checkpoints, but each repeats the work on common histories.
_MAX_JOBS = 32
# Hashed with the seed, so that the ground-truth models differ from the first particles.
_GROUND_TRUTH_SEED_SALT = -2


@dataclass(frozen=True)
class Curves:
    """Simulated runs, one per row. Column `t` is the state after `t` experiments."""

    experiments: Tensor  #: `runs x steps` indices, or `runs x steps x d` continuous experiments.
    mocu: Tensor  #: `runs x (1 + steps)`: the MOCU of the run's posterior.
    cost: Tensor  #: `runs x (1 + steps)`: the robust action's cost under the ground-truth model.
    best_cost: Tensor  #: `runs`: the optimal cost under the ground-truth model.

    @property
    def regret(self) -> Tensor:
        """The `runs x (1 + steps)` regrets of the robust action under the ground-truth model."""
        return self.cost - self.best_cost.unsqueeze(-1)


class _HistoryNode(NamedTuple):
    """The runs that have one history in common, before its last observation is applied."""

    parent: Belief
    outcome: Tensor | None  # The outcome of `selections[-1]`, or None at the root.
    run_indices: list[int]
    selections: list[Selection]


def _traverse_histories(
    root: Belief, oracle: _Oracle, policy: Policy, horizon: int, steps: int, runs: range, seed: int
) -> Iterator[tuple[Belief, list[int], list[Selection]]]:
    """Yield each posterior that the runs reach, with their indices and the selected experiments.

    Runs with the same history reuse one posterior and one ranking. The traversal is depth-first,
    so only one chain of posteriors is in memory.
    """
    check_count("steps", steps, minimum=0)
    num_available = len(root.experiments) - len(root.history)
    if not root.problem.repeatable and steps > num_available and root.experiment_bounds is None:
        raise InputError(f"steps is {steps}, but only {num_available} experiments can be run.")
    stack = [_HistoryNode(root, None, list(runs), [])]
    while stack:
        belief, last_outcome, run_indices, selections = stack.pop()
        if last_outcome is not None:
            belief = belief.update(selections[-1], last_outcome)
        yield belief, run_indices, selections
        step = len(selections)
        if step == steps:
            continue
        select_experiment = build_selector(belief, policy, min(horizon, steps - step))
        children: dict[tuple, _HistoryNode] = {}
        for run_index in run_indices:
            selection = select_experiment(hash((seed, run_index)))
            if isinstance(selection, Tensor):
                experiment = selection
            else:
                experiment = belief.experiments[selection]
            outcome = torch.as_tensor(oracle(run_index, step, experiment), dtype=torch.float64)
            key = (*torch.as_tensor(selection).flatten().tolist(), *outcome.flatten().tolist())
            if key not in children:
                children[key] = _HistoryNode(belief, outcome, [], [*selections, selection])
            children[key].run_indices.append(run_index)
        stack.extend(children.values())


def run_design(
    belief: Belief,
    measure: Callable[[Tensor], Tensor | float],
    steps: int,
    policy: Policy = "mocu",
    seed: int = 0,
    *,
    horizon: int = 1,
) -> Iterator[Belief]:
    r"""Run experiments sequentially and lazily.

    Args:
        belief: The initial posterior, usually `problem.belief()`.
        measure: Runs one `d`-dim experiment and returns its outcome.
        steps: The maximum number of experiments. Stop iterating to end sooner.
        policy: See `choose_experiment`.
        seed: The seed of the baseline policies.
        horizon: The number of experiments to plan for, limited to the remaining `steps`.

    Returns:
        An iterator over the posterior after each experiment.

    Example:
        >>> for belief in run_design(problem.belief(), simulator, steps=10):
        ...     print(belief.robust_action(), belief.mocu())
    """

    def query_oracle(run_index: int, step: int, experiment: Tensor) -> Tensor | float:
        return measure(experiment)

    nodes = _traverse_histories(belief, query_oracle, policy, horizon, steps, range(1), seed)
    next(nodes)  # Skips the root, and validates `steps` before the first iteration.
    return (posterior for posterior, _, _ in nodes)


@torch.no_grad()
def _simulate_runs(
    belief: Belief,
    ground_truth: Tensor,
    policy: Policy,
    horizon: int,
    steps: int,
    seed: int,
    runs: range,
) -> list[list]:
    """Simulate the runs whose models are rows `runs` of the `n x p` tensor `ground_truth`.

    Returns:
        Those rows of `Curves.experiments`, `Curves.mocu` and `Curves.cost`, as JSON data.
    """

    def sample_outcome(run_index: int, step: int, experiment: Tensor) -> Tensor:
        model = ground_truth[run_index : run_index + 1]
        with fork_seeded_rng(hash((seed, run_index, step)), ground_truth.device):
            return belief.problem.likelihood(model, experiment).sample()[0]

    mocu, cost = ground_truth.new_empty(2, len(ground_truth), steps + 1)
    selection_shape = () if belief.experiment_bounds is None else belief.experiments.shape[1:]
    experiments = ground_truth.new_empty(len(ground_truth), steps, *selection_shape)
    nodes = _traverse_histories(belief, sample_outcome, policy, horizon, steps, runs, seed)
    for posterior, run_indices, selections in nodes:
        step = len(selections)
        mocu[run_indices, step] = posterior.mocu()
        cost[run_indices, step] = posterior.score(ground_truth[run_indices])[0]
        if step == steps > 0:
            experiments[run_indices] = torch.stack(
                [torch.as_tensor(selection).to(experiments) for selection in selections]
            )
    return [table[runs.start : runs.stop].tolist() for table in (experiments, mocu, cost)]


@torch.no_grad()
def simulate(
    belief: Belief,
    policy: Policy = "mocu",
    steps: int = 10,
    runs: int = 100,
    seed: int = 0,
    *,
    horizon: int = 1,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Curves:
    r"""Evaluate a policy on ground-truth models sampled from the problem's prior.

    One seed gives every policy the same models and common random numbers for the noise.

    Args:
        belief: The prior, `problem.belief()`.
        policy: See `choose_experiment`.
        steps: The number of experiments per run.
        runs: The number of runs.
        seed: The seed of the ground-truth models, the outcomes and the baseline policies.
        horizon: The number of experiments to plan for, limited to the remaining `steps`.
        n_jobs: The number of workers, or -1 for all cores. By default, as set by
            `joblib.parallel_config`. It does not change the results.
        checkpoint: A directory that stores finished runs, from which the same call resumes.

    Returns:
        The experiments, MOCU and costs of each run.
    """
    if belief.history:
        raise InputError(
            "belief must have an empty history, since the ground-truth models are sampled from "
            f"the prior; got {len(belief.history)} observations."
        )
    problem = belief.problem
    with fork_seeded_rng(hash((seed, _GROUND_TRUTH_SEED_SALT)), belief.experiments.device):
        ground_truth = draw_models(as_prior(problem.prior), check_count("runs", runs)).double()
    check_count("steps", steps, minimum=0)
    _, best_cost = belief.score(ground_truth)

    def get_cache_key() -> str:
        # A problem is code, so the outputs of its prior, cost and likelihood identify it.
        outputs = (ground_truth, best_cost, belief.experiments, belief.expected_remaining_mocu())
        fingerprint = [output.float().tolist() for output in outputs]
        return repr((type(problem).__name__, policy, horizon, steps, seed, fingerprint))

    # Runs in one job reuse the work on common histories, so split them only where it helps.
    is_serial = checkpoint is None and count_workers(n_jobs) == 1
    job_count = 1 if is_serial else min(runs, _MAX_JOBS)
    jobs = [(range(runs * i // job_count, runs * (i + 1) // job_count),) for i in range(job_count)]
    run_job = partial(_simulate_runs, belief, ground_truth, policy, horizon, steps, seed)
    job_results = run_jobs(run_job, jobs, n_jobs, checkpoint, get_cache_key)
    experiments, mocu, cost = (
        torch.cat([ground_truth.new_tensor(rows) for rows in chunks])
        for chunks in zip(*job_results, strict=True)
    )
    if belief.experiment_bounds is None:
        experiments = experiments.long()
    return Curves(experiments, mocu, cost, best_cost)
