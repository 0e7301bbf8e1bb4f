"""Two objectives in a box, beside BoTorch's knowledge gradient; and the memory for four."""

import numpy as np
import torch
from botorch.acquisition.multi_objective import qHypervolumeKnowledgeGradient
from botorch.models import ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import DTLZ2, BraninCurrin
from common import (
    fit_model,
    format_mean_se,
    get_peak_memory_gb,
    make_unit_bounds,
    parse_arguments,
    print_table,
    time_call,
)

from botorch_mocu import BMAModel, fit_bma, qLogMultiObjectiveMOCU


def optimize_batch(factory, d, q):
    return optimize_acqf(factory(), make_unit_bounds(d), q, num_restarts=10, raw_samples=512)[0]


def score_four_objectives():
    pool = torch.rand(500, 6)
    feature_sets = [[i % 6, (i + 1) % 6, (i + 2 + i // 6) % 6] for i in range(8)]
    members = fit_bma(pool[:30], -DTLZ2(6, 4)(pool[:30]), feature_sets=feature_sets).models
    with torch.no_grad():
        return qLogMultiObjectiveMOCU(BMAModel(members, torch.ones(4, 8)), pool)(pool[:, None])


def compare_on_two_objectives(problem, n, seed):
    torch.manual_seed(seed)
    d = problem.dim
    ref_point = problem.ref_point
    X = torch.rand(n, d)
    model = ModelListGP(*(fit_model(SingleTaskGP(X, y[:, None])) for y in problem(X).T))
    factories = (
        lambda: qHypervolumeKnowledgeGradient(model, ref_point),
        lambda: qLogMultiObjectiveMOCU(model, ref_point=ref_point, bounds=make_unit_bounds(d)),
    )
    picks, seconds = zip(
        *(time_call(optimize_batch, factory, d, 1) for factory in factories), strict=True
    )
    pool = torch.cat([torch.quasirandom.SobolEngine(d, True, 0).draw(4096), *picks])
    with torch.no_grad():
        gains = qLogMultiObjectiveMOCU(model, pool, ref_point, num_fantasies=256)(
            torch.stack(picks)
        )
    return *seconds, *gains.exp().tolist()


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=3)
    _, seconds = time_call(score_four_objectives)
    print(
        f"4 objectives, 8 members, 500 rows: {seconds:.0f} s, {get_peak_memory_gb():.2f} GB\n",
        flush=True,
    )
    cases = {
        "BraninCurrin": lambda seed: compare_on_two_objectives(
            BraninCurrin([15.0, 0.6], True), 20, seed
        ),
        "DTLZ2": lambda seed: compare_on_two_objectives(DTLZ2(6, 2, 0.05, True), 30, seed),
    }
    rows = []
    for name, case in cases.items():
        results = np.array([case(seed) for seed in options.seeds])
        peer_seconds, mocu_seconds, peer_gains, mocu_gains = results.T
        ratio = f"{peer_seconds.sum() / mocu_seconds.sum():.1f}"
        rows.append(
            [
                name,
                format_mean_se(peer_seconds),
                format_mean_se(mocu_seconds),
                ratio,
                format_mean_se(peer_gains),
                format_mean_se(mocu_gains),
            ]
        )
    print_table(["problem", "peer, s", "MOCU, s", "ratio", "peer's gain", "MOCU's gain"], rows)
