"""The effect of domain knowledge on simulated Landau boundaries, MAX phases and the cell cycle."""

import numpy as np
import pandas as pd
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from common import fit_model, format_mean_se, parse_arguments, print_table, time_call
from max_phases import load_max_phases

from botorch_mocu import Campaign, fit_bma
from botorch_mocu.priors import (
    ConditionalEntropy,
    Correlation,
    Decreasing,
    Expectation,
    Formula,
    Increasing,
    MKDIPrior,
    Range,
    mkdip,
)
from botorch_mocu.problems import CellCycle, LandauBoundary

# The boundary is said to rise with the composition, and not to depend on the system.
INCORRECT_KNOWLEDGE = [Formula(lambda x, w, c: w * x["x"] + c, {"w": (50, 100), "c": (200, 300)})]
# Stiffness rises with the density of bonding electrons, and falls as bonds lengthen.
TEXTBOOK_KNOWLEDGE = [Increasing("e_a"), Decreasing("a")]
NUM_TEST_POINTS = 200  # Makes the sampling error of an RMSE small against that between seeds.
MAX_EXPERIMENTS = 70  # Bounds the run time of a campaign that misses the best rows.


@torch.no_grad()
def run_landau_trial(n, seed):
    """Return the RMSE of each model and then three coverages, as in `report_landau`."""
    problem = LandauBoundary(seed)
    torch.manual_seed(seed)
    all_X = torch.lerp(*problem.bounds, torch.rand(n + NUM_TEST_POINTS, 3))
    X, test_X = all_X.split([n, NUM_TEST_POINTS])
    Y = (problem(X) + problem.noise_sd * torch.randn(n))[:, None]
    test_Y = problem(test_X)[:, None]
    options = {"feature_names": problem.names, "bounds": problem.bounds}
    with torch.enable_grad():
        models = [
            fit_model(SingleTaskGP(X, Y, input_transform=Normalize(3, bounds=problem.bounds)))
        ]
        for knowledge in ([], problem.knowledge(), problem.rough_knowledge(), INCORRECT_KNOWLEDGE):
            models.append(fit_bma(X, Y, knowledge=knowledge, **options))
        mkdip_knowledge, held_out_X, held_out_Y = problem.knowledge_from(X, Y)
        models.append(fit_bma(held_out_X, held_out_Y, knowledge=mkdip_knowledge, **options))
    posteriors = [model.posterior(test_X) for model in models]
    intervals = [posteriors[i].quantile(torch.tensor([0.025, 0.975])) for i in (2, 3, 5)]
    errors = [(posterior.mean - test_Y).square().mean().sqrt().item() for posterior in posteriors]
    coverages = [((low < test_Y) & (test_Y < high)).double().mean() for low, high in intervals]
    return *errors, *coverages


def run_max_phases_trial(data_directory, knowledge, seed):
    """Return the RMSE from 10 rows, and the number of experiments to reach one of the best five."""
    features, targets = load_max_phases(data_directory)
    K = targets["K"]
    initial_results = K[K.quantile(0.95) > K].sample(10, random_state=seed)
    campaign = Campaign(features.assign(K=initial_results), "K", knowledge=knowledge)
    error = ((campaign.predict()["K_mean"] - K) ** 2).mean() ** 0.5
    for experiment_count in range(1, MAX_EXPERIMENTS + 1):
        (row,) = campaign.ask().index
        if row in K.nlargest(5).index:
            return error, experiment_count
        campaign.tell(pd.Series({row: K[row]}))
    return error, MAX_EXPERIMENTS + 1


MKDIP_CASES = {
    "normal, two moments": lambda: mkdip(
        "normal", [Expectation(0, equals=2), Expectation(lambda t: (t[:, 0] - 2) ** 2, at_most=9)]
    ),
    "log-normal, a range": lambda: mkdip("log-normal", [Range(1e-9, 5e-9)]),
    "gamma, a range": lambda: mkdip("gamma", [Range(300, 320)]),
    "normal, 3 ranges and a correlation": lambda: mkdip(
        "normal", [*(Range(0, 10**i, of=i) for i in range(3)), Correlation(0, 2)], dim=3
    ),
    "Dirichlet, 16 cells": lambda: mkdip(
        "dirichlet",
        [ConditionalEntropy("a", ["b"], at_most=0.5), Correlation("a", "b")],
        names=list("abcd"),
    ),
    "normal-Wishart, 4 variables": lambda: mkdip(
        "normal-wishart", [Correlation(0, 1)], dim=4, data=torch.randn(30, 4)
    ),
}


def report_solve_times():
    MKDIP_CASES["normal, two moments"]()  # Warm up the caches.
    rows = [[name, f"{time_call(solve)[1]:.2f}"] for name, solve in MKDIP_CASES.items()]
    print_table(["prior", "seconds"], rows)


def report_landau(seeds):
    header = ["points", "SingleTaskGP", "no knowledge", "right", "rough", "wrong", "MKDIP"]
    header += ["coverage, right", "coverage, rough", "coverage, MKDIP"]
    rows = []
    for n in (5, 10, 20):
        results = np.array([run_landau_trial(n, seed) for seed in seeds])
        rows.append([n, *map(format_mean_se, results.T)])
    print_table(header, rows)


def report_cell_cycle():
    problem = CellCycle()
    flat_priors = [MKDIPrior("dirichlet", concentration=torch.ones(128))] * 2
    pathway_priors = problem.pathway_priors()
    rows = []
    for n in (2, 5, 20, 100):
        samples = [problem.sample(n, seed) for seed in range(500)]
        errors = [
            [problem.error(problem.classifier(priors, counts)) for counts in samples]
            for priors in (flat_priors, pathway_priors)
        ]
        rows.append([n, *map(format_mean_se, errors)])
    print(f"Bayes error {problem.probabilities.amin(0).sum() / 2:.3f}")
    print_table(["samples of each class", "flat prior", "pathway prior"], rows)


def report_max_phases(data_directory, seeds):
    baseline, informed = (
        np.array([run_max_phases_trial(data_directory, knowledge, seed) for seed in seeds])
        for knowledge in ([], TEXTBOOK_KNOWLEDGE)
    )
    results = {"none": baseline, "textbook": informed, "paired change": informed - baseline}
    rows = [[name, *map(format_mean_se, values.T)] for name, values in results.items()]
    print_table(["knowledge", "RMSE from 10 rows, GPa", "further experiments"], rows)


if __name__ == "__main__":
    options = parse_arguments(__doc__, seeds=20, part="")
    if options.part in "solves":
        report_solve_times()
    if options.part in "landau":
        report_landau(options.seeds)
    if options.part in "cells":
        report_cell_cycle()
    if options.part in "textbook":
        report_max_phases(options.data, options.seeds)
