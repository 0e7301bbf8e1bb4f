"""The MAX-phase study of Talapatra et al. (2018): 10 random starts, then two picks a round."""

import numpy as np
import pandas as pd
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf_discrete
from common import configure_process, format_mean_se, parse_arguments, print_table
from joblib import Parallel, delayed

from botorch_mocu import LogMOCU, ModelAveragedAcquisition, fit_bma

FEATURE_SETS = {
    "F1": ["C", "m", "Cv", "c"],
    "F2": ["m", "Z", "I_dist", "e_a"],
    "F3": ["e_a", "a", "c", "Cv"],
    "F4": ["C", "m", "Cv", "Col_A"],
    "F5": ["Col_M", "Col_A", "Col_X", "order"],
    "F6": ["a", "c", "APF", "I_dist"],
}
# The paper's median numbers of calculations.
PUBLISHED_MEDIANS = {
    "F1": 30,
    "F2": 18,
    "F3": 38,
    "F4": 44,
    "F5": "> 80",
    "F6": 74,
    "first": 30,
    "second": 32,
}
BUDGET = 80  # Calculations, as in the paper.


def load_max_phases(directory):
    frame = pd.read_csv(directory / "max_phases" / "max_phases.csv")
    return frame.drop(columns=["phase", "K", "G"]), frame[["K", "G"]]


def run_replay(features, K, members, policy, seed, stop_at_best):
    """Return the calculations until the best K (81 if never), and the weights by round."""
    configure_process()
    X = torch.tensor(features.to_numpy())
    Y = torch.tensor(K.to_numpy()).unsqueeze(-1)
    measured_rows = np.random.default_rng(seed).permutation(len(X))[:10].tolist()
    best_row = int(Y.argmax())
    weights = {}
    while not (stop_at_best and best_row in measured_rows):
        model = fit_bma(
            X[measured_rows],
            Y[measured_rows],
            feature_sets=[FEATURE_SETS[members]]
            if members in FEATURE_SETS
            else list(FEATURE_SETS.values()),
            feature_names=list(features),
            bounds=torch.stack(X.aminmax(dim=0)),
            evidence="second" if members == "second" else "first",
        )
        weights[len(measured_rows)] = model.weights.numpy()
        if len(measured_rows) == BUDGET:
            break
        candidate_rows = np.setdiff1d(np.arange(len(X)), measured_rows)
        if policy == "EI":  # the paper's rule: the two highest scores
            best_f = Y[measured_rows].max()
            acqf = ModelAveragedAcquisition(
                model, lambda gp, f=best_f: LogExpectedImprovement(gp, f)
            )
            with torch.no_grad():
                picks = acqf(X[candidate_rows, None]).topk(2).indices.tolist()
        else:
            chosen, _ = optimize_acqf_discrete(LogMOCU(model, X), 2, X[candidate_rows])
            picks = torch.cdist(chosen, X[candidate_rows], p=1).argmin(-1).tolist()
        measured_rows += candidate_rows[picks].tolist()
    return (
        max(10, measured_rows.index(best_row) + 1) if best_row in measured_rows else BUDGET + 1
    ), weights


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=30, jobs=2)
    features, targets = load_max_phases(options.data)
    rows = []
    history = []
    for members, published in PUBLISHED_MEDIANS.items():
        row = [members if members in FEATURE_SETS else f"BMA, {members} order", published]
        for policy in ("EI", "MOCU"):
            is_traced = members not in FEATURE_SETS and policy == "EI"
            runs = Parallel(options.jobs)(
                delayed(run_replay)(features, targets["K"], members, policy, seed, not is_traced)
                for seed in options.seeds
            )
            counts = [count for count, _ in runs]
            row += [f"{np.median(counts):g}", format_mean_se(counts)]
            for n in (10, 20, 40, 60, 80) if is_traced else ():
                means = np.mean([weights[n] for _, weights in runs], axis=0)
                history.append([members, n, *(f"{w:.2f}" for w in means)])
        rows.append(row)
    header = ["members", "published median", "EI median", "EI mean", "MOCU median", "MOCU mean"]
    print_table(header, rows)
    print_table(["order", "calculations", *FEATURE_SETS], history)
