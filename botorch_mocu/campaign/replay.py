"""Retrospective benchmarks: run selection policies on a table whose results are all measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
import pandas as pd
import torch

from botorch_mocu.campaign.campaign import Campaign
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.state import CampaignState
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.normal import compute_log_ei
from botorch_mocu.support.checks import check_count
from botorch_mocu.support.jobs import ProgressCallback, run_jobs
from botorch_mocu.tables import ParsedTable, RawTable
from botorch_mocu.tables.errors import create_unknown_name_error
from botorch_mocu.tables.readings import DetailKey

POLICIES = ("mocu", "ei", "random")
START_EXCLUSION_DIVISOR = 20  # No run starts in the best 5%, which would leave little to find.
SUCCESS_DIVISOR = 100  # A run succeeds once it measures a design of the best 1%.


@torch.no_grad()
def select_by_expected_improvement(state: CampaignState) -> int:
    """Return the candidate design with the highest model-averaged expected improvement."""
    data = state.data
    (sign,) = state.settings.signs
    (ensemble,) = state.surrogate.ensembles
    (warping,) = state.surrogate.warpings
    y = warping(torch.tensor(data.observations.iloc[:, 0].dropna().to_numpy()))
    best_f = (sign * y[y.isfinite()]).max()
    candidates = np.flatnonzero(data.is_candidate)
    posteriors = ensemble.predict_members(data.X[torch.from_numpy(candidates)])
    log_ei = compute_log_ei(sign * posteriors.mean - best_f, posteriors.variance.sqrt())[:, 0]
    return int(candidates[(log_ei + ensemble.log_weights[:, None]).logsumexp(0).argmax()])


@dataclass(frozen=True)
class _ReplayProblem:
    """A table with one row for each of `n` designs, whose results are revealed one at a time.

    Attributes:
        table: The designs.
        results: The `n` results that measuring them reveals.
        start_rows: The rows that a run may start from.
        settings: The settings of the simulated campaign.
        start_count: The number of rows that are measured at first.
        step_count: The number of further experiments.
    """

    table: ParsedTable
    results: np.ndarray
    start_rows: np.ndarray
    settings: Settings
    start_count: int
    step_count: int

    def run_policy(self, policy: str, run_index: int) -> list[float]:
        """Return the best result so far, at the start and after each step."""
        (sign,) = self.settings.signs
        objective = sign * self.results
        generator = np.random.default_rng([self.settings.seed, run_index])
        is_measured = np.zeros(len(objective), bool)
        is_measured[generator.choice(self.start_rows, self.start_count, replace=False)] = True
        best_values = [objective[is_measured].max()]
        for _ in range(self.step_count):
            if best_values[-1] < objective.max():
                if policy == "random":
                    row = int(generator.choice(np.flatnonzero(~is_measured)))
                else:
                    row = self._select_row(policy, is_measured)
                is_measured[row] = True
            best_values.append(objective[is_measured].max())
        return [float(sign * value) for value in best_values]

    def _select_row(self, policy: str, is_measured: np.ndarray) -> int:
        values = self.table.values.copy()
        values[self.settings.targets[0]] = np.where(is_measured, self.results, np.nan)
        state = CampaignState(replace(self.table, values=values), self.settings)
        if policy == "ei" and state.has_model:
            designs = np.array([select_by_expected_improvement(state)])
        else:
            designs, _ = state.select_batch(1, may_replicate=False)
        return int(state.data.get_rows_to_run(designs)[0])

    def get_cache_key(self) -> object:
        """Return everything that the runs depend on, which identifies their checkpoints."""
        options = self.settings, self.table.roles, self.start_count, self.step_count
        return self.table.values.to_csv(), self.results.tobytes(), repr(options)


def replay(
    campaign: Campaign,
    policies: Sequence[str] = POLICIES,
    runs: int = 10,
    start: int = 5,
    steps: int = 20,
    progress: ProgressCallback = lambda done, total: None,
    *,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> pd.DataFrame:
    r"""Hide a campaign's results, and let each policy reveal them one at a time.

    Only measured designs take part, with their replicates averaged. Each run starts from `start`
    random designs outside the best 5%, the same for every policy.

    Args:
        campaign: A campaign with one target.
        policies: Any of "mocu", "ei" and "random".
        runs: The number of runs of each policy.
        start: The number of designs that are measured at first.
        steps: The further experiments in each run.
        progress: Called with the number of runs done, and their total.
        n_jobs: The number of workers, or -1 for all cores. By default, as set by
            `joblib.parallel_config`. It does not change the results.
        checkpoint: A directory for finished runs, from which the same call resumes.

    Returns:
        One row for each policy, run and step, with the `best` result so far and whether a design
        of the best 1% has been `found`.
    """
    state = campaign.study
    settings = state.settings
    if len(state.output_columns) > 1 or settings.ranges or settings.match:
        raise InputError(
            "A replay takes one target to raise or lower, no outcome constraint and no ranges."
        )
    if settings.context_columns or settings.covariates:
        raise InputError("A replay takes no contexts, covariates or target_fidelity.")
    for policy in policies:
        if policy not in POLICIES:
            raise create_unknown_name_error("policy", policy, POLICIES)
    data = state.data
    ((target, sign),) = settings.sign_by_target.items()
    means = data.observations[target].groupby(data.design_of_row).mean().dropna()
    means = means[data.is_action[means.index]]
    rows = data.get_representative_rows(means.index.to_numpy())
    values = data.table.values.iloc[rows]
    values = values.drop(columns=[name for name in values if isinstance(name, DetailKey)])
    status_masks = data.table.status_masks.iloc[rows] & False
    table = ParsedTable(RawTable(values), state.roles, values, status_masks)

    results = means.to_numpy()
    ranking = np.argsort(-sign * results, kind="stable")
    start_rows = ranking[math.ceil(len(results) / START_EXCLUSION_DIVISOR) :]
    if check_count("start", start) + check_count("steps", steps) > len(start_rows):
        raise InputError(f"start + steps must be at most {len(start_rows)} for this table.")
    threshold = sign * results[ranking[math.ceil(len(results) / SUCCESS_DIVISOR) - 1]]

    replay_settings = replace(
        settings, cost=None, constraints=[], computed={}, unit_value=None, batch_constant=[]
    )
    problem = _ReplayProblem(table, results, start_rows, replay_settings, start, steps)
    jobs = [
        (policy, run_index)
        for run_index in range(check_count("runs", runs))
        for policy in dict.fromkeys(policies)
    ]
    curves = run_jobs(problem.run_policy, jobs, n_jobs, checkpoint, problem.get_cache_key, progress)
    history = [
        (*job, step, best, sign * best >= threshold)
        for job, curve in zip(jobs, curves, strict=True)
        for step, best in enumerate(curve)
    ]
    return pd.DataFrame(history, columns=["policy", "run", "step", "best", "found"])
