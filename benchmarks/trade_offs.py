"""Two-objective campaigns on tables: 10 random starts, then two picks a round."""

import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from botorch.acquisition.multi_objective import (
    ExpectedHypervolumeImprovement,
    qLogNoisyExpectedHypervolumeImprovement,
)
from botorch.acquisition.multi_objective.parego import qLogNParEGO
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf_discrete
from botorch.test_functions import DTLZ2, BraninCurrin
from botorch.utils.multi_objective.box_decompositions import (
    DominatedPartitioning,
    FastNondominatedPartitioning,
)
from botorch.utils.multi_objective.pareto import is_non_dominated
from common import fit_model, format_mean_se, make_unit_bounds, parse_arguments, print_table
from max_phases import load_max_phases

from botorch_mocu import Campaign, ModelAveragedAcquisition, fit_bma


def make_max_phases_problem(directory, seed):
    """Return the inputs, the true outcomes, the noise sd and the budget."""
    features, targets = load_max_phases(directory)
    X = (features - features.min()) / (features.max() - features.min())
    return torch.tensor(X.to_numpy()), torch.tensor(targets.to_numpy() * [1, -1]), 0.0, 80


def make_synthetic_problem(problem, directory, seed):
    """Make 256 Sobol rows, with noise of 5% of each objective's range."""
    X = torch.quasirandom.SobolEngine(problem.dim, True, seed).draw(256)
    Y = -problem(X)
    return X, Y, 0.05 * (Y.amax(0) - Y.amin(0)), 40


def compute_ref_point(Y):
    """Place the reference point just below the nadir of `n x 2` `Y`, which suits the peers best."""
    return Y.amin(0) - 0.1 * (Y.amax(0) - Y.amin(0))


def pick_by_mocu(X, measured_rows, Y, candidate_rows):
    frame = pd.DataFrame(X.numpy()).assign(a=np.nan, b=np.nan)
    frame.loc[measured_rows, ["a", "b"]] = Y.numpy()
    frame = pd.concat(
        [frame, frame.loc[measured_rows][pd.Index(measured_rows).duplicated()]], ignore_index=True
    )
    return Campaign(frame, ["a", "b"], features=list(range(X.shape[1]))).ask(2).index.tolist()


@torch.no_grad()
def pick_by_bma_ehvi(X, measured_rows, Y, candidate_rows):
    """Pick the two highest EHVI scores on the default members, as the paper does."""
    ref_point = compute_ref_point(Y)
    partitioning = FastNondominatedPartitioning(ref_point, Y)
    acqf = ModelAveragedAcquisition(
        fit_bma(X[measured_rows], Y, bounds=make_unit_bounds(X.shape[1])),
        lambda gp: ExpectedHypervolumeImprovement(gp, ref_point.tolist(), partitioning),
    )
    return candidate_rows[acqf(X[candidate_rows, None]).topk(2).indices].tolist()


def pick_by_stock(kind, X, measured_rows, Y, candidate_rows):
    model = fit_model(SingleTaskGP(X[measured_rows], Y))
    picks = []
    options = {} if kind is qLogNParEGO else {"ref_point": compute_ref_point(Y)}
    for _ in range(2):  # ParEGO draws new weights for each pick
        pending = X[picks] if picks else None
        acqf = kind(
            model, X_baseline=X[measured_rows], X_pending=pending, prune_baseline=True, **options
        )
        x, _ = optimize_acqf_discrete(acqf, 1, X[candidate_rows], X_avoid=pending)
        picks.append(int(candidate_rows[(X[candidate_rows] == x).all(-1)][0]))
    return picks


def pick_at_random(X, measured_rows, Y, candidate_rows):
    return candidate_rows[torch.randperm(len(candidate_rows))[:2]].tolist()


PROBLEMS = {
    "MAX phases": make_max_phases_problem,
    "BraninCurrin": partial(make_synthetic_problem, BraninCurrin()),
    "DTLZ2": partial(make_synthetic_problem, DTLZ2(6)),
}
METHODS = {
    "MOCU": pick_by_mocu,
    "BMA-EHVI": pick_by_bma_ehvi,
    "qLogNEHVI": partial(pick_by_stock, qLogNoisyExpectedHypervolumeImprovement),
    "qLogNParEGO": partial(pick_by_stock, qLogNParEGO),
    "random": pick_at_random,
}


def run_campaign(problem, method, directory, seed):
    """Return the hypervolume fractions, the Pareto points measured, and CPU seconds per pick."""
    X, true_values, noise, budget = problem(directory, seed)
    torch.manual_seed(seed)
    observed = true_values + noise * torch.randn_like(true_values)
    measured_rows = torch.randperm(len(X))[:10].tolist()
    start = time.process_time()
    while len(measured_rows) < budget:
        candidate_rows = torch.tensor(np.setdiff1d(range(len(X)), measured_rows))
        measured_rows += method(X, measured_rows, observed[measured_rows], candidate_rows)
    seconds = (time.process_time() - start) / (budget - 10)
    is_front = is_non_dominated(true_values)
    ref_point = compute_ref_point(true_values[is_front])
    volumes = [
        DominatedPartitioning(ref_point, Y).compute_hypervolume().item()
        for Y in (true_values, *(true_values[measured_rows[: budget * k // 4]] for k in (2, 3, 4)))
    ]
    return *np.divide(volumes[1:], volumes[0]), int(is_front[measured_rows].sum()), seconds


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=30, problems="", methods="")
    header = ["method", "halfway", "three quarters", "at the end", "Pareto points", "s a pick"]
    for name in filter(lambda name: options.problems in name, PROBLEMS):
        rows = []
        for label in filter(lambda label: options.methods in label, METHODS):
            runs = [
                run_campaign(PROBLEMS[name], METHODS[label], options.data, seed)
                for seed in options.seeds
            ]
            rows.append([label, *map(format_mean_se, np.array(runs).T)])
        print(name)
        print_table(header, rows)
