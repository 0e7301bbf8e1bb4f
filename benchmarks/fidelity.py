"""The cost of reaching the best 1% of a table with a cheap, biased screen beside the full test.

The full test is a test function on 500 random designs. The screen costs a twentieth, and reads 0.8
times as much, plus an offset, a smooth error of 0.3 sds and noise of 0.1 sds. Each run starts from
three full tests outside the best 5% and, with two levels, ten such screens. Their cost counts.
"""

import time
from functools import partial

import numpy as np
import pandas as pd
import pickers
import protocol
import torch
from botorch.acquisition import InverseCostWeightedUtility, qMultiFidelityKnowledgeGradient
from botorch.acquisition.utils import project_to_target_fidelity
from botorch.models import AffineFidelityCostModel, SingleTaskMultiFidelityGP
from botorch.optim import optimize_acqf_mixed
from botorch.test_functions import Hartmann, Michalewicz, StyblinskiTang
from common import (
    fit_model,
    format_mean_se,
    make_unit_bounds,
    parse_arguments,
    print_table,
    run_seeds,
)

FUNCTIONS = {
    "Hartmann-6": Hartmann(6),
    "Styblinski-Tang-4": StyblinskiTang(4),
    "Michalewicz-3": Michalewicz(3),
}
DESIGN_COUNT = 500
SCREEN_COST = 0.05  # In full tests.
BUDGET = 40
MAX_PICKS = 150
PEER_FANTASIES = 64  # BoTorch's default.
PEER_FINALISTS = 2  # The rows that BoTorch's class scores, after the same formula has ranked all.
PEER_REFIT_INTERVAL = 5  # In picks. In between, the hyperparameters are kept.


def make_table(name, seed):
    """Return the table of both levels, with the full tests first, and the result of each row."""
    function = FUNCTIONS[name]
    generator = np.random.default_rng([seed, 2])
    X = generator.random((DESIGN_COUNT, function.dim))
    y = -function(torch.lerp(*function.bounds, torch.from_numpy(X))).numpy()
    y = (y - y.mean()) / y.std()
    error = 0.3 * 2**0.5 * np.sin(X @ generator.normal(0, 3, function.dim))
    screen = 0.8 * y + 1 + error + generator.normal(0, 0.1, DESIGN_COUNT)
    designs = pd.DataFrame(X).add_prefix("x")
    levels = (
        designs.assign(method="full", cost=1),
        designs.assign(method="screen", cost=SCREEN_COST),
    )
    return pd.concat(levels, ignore_index=True), np.concatenate([y, screen])


def pick_by_campaign(table, rows, results):
    """Return the next row and the recommended one."""
    options = {"target_fidelity": {"method": "full"}} if len(table) > DESIGN_COUNT else {}
    features = table.drop(columns="cost")
    campaign = pickers.create_campaign(
        table, rows, results, features=list(features), cost="cost", **options
    )
    state = campaign.study
    (best,) = state.data.get_representative_rows(state.selector.recommend_designs())
    return int(campaign.ask().index[0]), best


class KnowledgeGradientPolicy:
    """`qMultiFidelityKnowledgeGradient` on all rows, with each fantasy's solution found exactly."""

    def __init__(self):
        self.hyperparameters = {}

    def build_acquisition(self, table, rows, results):
        """Return the acquisition function, and the `2 n x (d + 1)` inputs of the table's rows."""
        X = torch.tensor(table.filter(like="x").assign(s=table["method"] == "full").to_numpy(float))
        Y = torch.tensor(results)[:, None]
        model = SingleTaskMultiFidelityGP(X[rows], Y, data_fidelities=[X.shape[1] - 1])
        model.load_state_dict(self.hyperparameters, strict=False)
        if not self.hyperparameters or len(rows) % PEER_REFIT_INTERVAL == 0:
            self.hyperparameters = dict(fit_model(model).named_parameters())
        cost_model = AffineFidelityCostModel({X.shape[1] - 1: 1 - SCREEN_COST}, SCREEN_COST)
        acqf = qMultiFidelityKnowledgeGradient(
            model,
            PEER_FANTASIES,
            current_value=model.posterior(X[:DESIGN_COUNT]).mean.max().detach(),
            cost_aware_utility=InverseCostWeightedUtility(cost_model),
            project=partial(project_to_target_fidelity, target_fidelities={-1: 1.0}, d=X.shape[1]),
        )
        return acqf, X

    def __call__(self, table, rows, results):
        acqf, X = self.build_acquisition(table, rows, results)
        with torch.no_grad():
            joint = acqf.model.posterior(X).distribution
            means = joint.mean[:DESIGN_COUNT]
            noise = acqf.model.likelihood.noise * acqf.model.outcome_transform.stdvs[0] ** 2
            slopes = (
                joint.covariance_matrix[:, :DESIGN_COUNT] / (joint.variance + noise).sqrt()[:, None]
            )
            acqf.sampler(acqf.model.posterior(X[:1, None]))
            fantasies = [(means + z * slopes).max(-1) for z in acqf.sampler.base_samples.flatten()]
            values, solutions = (torch.stack(parts, -1) for parts in zip(*fantasies, strict=True))
            gains = values.mean(-1) - means.max()
            costs = torch.tensor(table["cost"].to_numpy(float))
            scores = (gains / costs).where(gains > 0, gains * costs)
            finalists = (
                scores.index_fill(0, torch.tensor(rows), -torch.inf).topk(PEER_FINALISTS).indices
            )
            scores = acqf(torch.cat([X[finalists, None], X[solutions[finalists]]], dim=1))
        return int(finalists[scores.argmax()]), int(means.argmax())


def time_picks(name, seed):
    """Return the CPU seconds of our first pick, and of the peer's through `optimize_acqf_mixed`."""
    table, results = make_table(name, seed)
    initial_rows = protocol.sample_initial_rows(results[:DESIGN_COUNT], seed)
    rows = initial_rows[:3] + [row + DESIGN_COUNT for row in initial_rows]

    def pick_by_optimizer():
        acqf, X = KnowledgeGradientPolicy().build_acquisition(table, rows, results[rows])
        levels = [{X.shape[1] - 1: fidelity} for fidelity in (0.0, 1.0)]
        optimize_acqf_mixed(acqf, make_unit_bounds(X.shape[1]), 1, 5, levels, raw_samples=128)

    pick_by_campaign(table, rows, results[rows])  # Loads the libraries.
    start = time.process_time()
    pick_by_campaign(table, rows, results[rows])
    middle = time.process_time()
    pick_by_optimizer()
    return middle - start, time.process_time() - middle


def run_campaign(_, name, method, seed):
    """Return the costs until a top design is recommended and measured, and CPU seconds a pick."""
    torch.manual_seed(seed)
    table, results = make_table(name, seed)
    is_top = results[:DESIGN_COUNT] >= np.sort(results[:DESIGN_COUNT])[-DESIGN_COUNT // 100]
    initial_rows = protocol.sample_initial_rows(results[:DESIGN_COUNT], seed)
    rows = initial_rows[:3]
    if method == "Full only":
        table = table[:DESIGN_COUNT]
    else:
        rows += [row + DESIGN_COUNT for row in initial_rows]
    is_peer = method == "qMFKG"  # It aims to know the best design, and may never measure it.
    pick = KnowledgeGradientPolicy() if is_peer else pick_by_campaign
    recommended_cost = measured_cost = BUDGET
    start = time.process_time()
    for pick_count in range(1, MAX_PICKS + 1):  # noqa: B007
        row, best = pick(table, rows, results[rows])
        if is_top[best]:
            recommended_cost = min(recommended_cost, table["cost"][rows].sum())
        rows.append(row)
        cost = table["cost"][rows].sum()
        if row < DESIGN_COUNT and is_top[row]:
            measured_cost = min(measured_cost, cost)
        if cost >= BUDGET or (recommended_cost < BUDGET and (is_peer or measured_cost < BUDGET)):
            break
    if is_peer:  # A run that ends at `MAX_PICKS` counts with what it has spent, in its favor.
        recommended_cost = min(recommended_cost, cost)
    return recommended_cost, measured_cost, (time.process_time() - start) / pick_count


if __name__ == "__main__":
    options = parse_arguments(
        __doc__, 20, methods="Campaign;Full only", functions=";".join(FUNCTIONS), part="replays"
    )
    names = options.functions.split(";")
    if options.part == "speed":
        times = np.array([time_picks(name, seed) for name in names for seed in options.seeds])
        print_table(["Campaign, s", "qMFKG, s"], [map(format_mean_se, times.T)])
        raise SystemExit
    rows = []
    for method in options.methods.split(";"):
        for name, runs in run_seeds(run_campaign, options, names, method).items():
            recommended, measured, seconds = map(format_mean_se, np.transpose(runs))
            rows.append([name, method, recommended, "" if method == "qMFKG" else measured, seconds])
    header = ["Function", "Method", "Cost, recommended", "Cost, measured", "Seconds a pick"]
    print_table(header, rows)
