"""Policies `pick(designs, rows, results)`, which return the position of the next row to measure."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from common import fit_model

from botorch_mocu import Campaign
from botorch_mocu.campaign.replay import select_by_expected_improvement
from botorch_mocu.models.gp.map_objective import NegativeLogPosterior
from botorch_mocu.models.gp.specs import get_gp_spec
from botorch_mocu.numerics.normal import compute_log_ei

NUM_NEI_SAMPLES = 512  # As in BoTorch's Monte Carlo acquisition functions.


def encode_designs(designs):
    """Encode `designs` as `n x d` inputs in the unit cube, with categories one-hot."""
    X = torch.tensor(pd.get_dummies(designs).to_numpy(float))
    return (X - X.amin(0)) / (X.amax(0) - X.amin(0))


@torch.no_grad()
def find_best_row(acqf, X, excluded):
    """Return the row of the `n x d` inputs `X` that maximizes `acqf`, outside `excluded`."""
    scores = acqf(X.unsqueeze(1))
    scores[excluded] = -torch.inf
    return int(scores.argmax())


def create_campaign(designs, rows, results, **options):
    """Create a campaign with one row per design, and an extra row per replicate."""
    measured = pd.Series(results, rows, float)
    is_replicate = measured.index.duplicated()
    table = designs.assign(result=measured[~is_replicate])
    if is_replicate.any():
        replicates = designs.loc[measured.index[is_replicate]]
        replicates = replicates.assign(result=measured[is_replicate].to_numpy())
        table = pd.concat([table, replicates], ignore_index=True)
    return Campaign(table, "result", **{"features": list(designs)} | options)


def create_noisy_campaign(designs, rows, results):
    """Create a campaign with an empty row per design, and an extra row per measurement."""
    table = pd.concat([designs, designs.iloc[rows].assign(result=results)], ignore_index=True)
    return Campaign(table, "result", features=list(designs), replicate=True)


def pick_by_mocu(designs, rows, results, **options):
    return int(create_campaign(designs, rows, results, **options).ask().index[0])


def pick_by_noisy_mocu(designs, rows, results):
    return int(create_noisy_campaign(designs, rows, results).ask().index[0])


def pick_by_ei(designs, rows, results):
    """Maximize expected improvement on the campaign's model."""
    state = create_campaign(designs, rows, results).study
    return int(state.data.get_rows_to_run(np.array([select_by_expected_improvement(state)]))[0])


@torch.no_grad()
def pick_by_noisy_ei(designs, rows, results):
    """Maximize noisy EI on the campaign's model, from joint samples at all designs."""
    replay_campaign = create_noisy_campaign(designs, rows, results)
    X = replay_campaign.study.data.X[replay_campaign.study.data.design_of_row[: len(designs)]]
    samples = replay_campaign.model.posterior(X).rsample(torch.Size([NUM_NEI_SAMPLES]))[..., 0]
    return int((samples - samples[:, rows].amax(-1, keepdim=True)).relu().mean(0).argmax())


def fit_stock_model(designs, rows, results):
    X = encode_designs(designs)
    return fit_model(SingleTaskGP(X[rows], torch.tensor(results).unsqueeze(-1))), X


def pick_by_stock_ei(designs, rows, results):
    model, X = fit_stock_model(designs, rows, results)
    return find_best_row(LogExpectedImprovement(model, results.max()), X, rows)


@torch.no_grad()
def pick_by_fast_stock_ei(X, rows, results):
    """Reproduce `pick_by_stock_ei` on `n x d` inputs `X`, fitting with closed-form gradients."""
    y = torch.tensor((results - results.mean()) / (results.std(ddof=1) or 1))
    spec = get_gp_spec("rbf", X.shape[1])._replace(has_diffuse_priors=False)
    mean, hyperparameters = NegativeLogPosterior(X[rows], None, y, None, spec).find_map_estimate()
    scaled_X = X / hyperparameters[:-1]
    cross_covariance = torch.cdist(scaled_X, scaled_X[rows]).square().div(-2).exp()
    weights = torch.linalg.solve(
        cross_covariance[rows] + hyperparameters[-1] * torch.eye(len(rows)), cross_covariance.T
    ).T
    sd = (1 - (weights * cross_covariance).sum(1)).clamp_min(1e-12).sqrt()
    scores = compute_log_ei(mean + weights @ (y - mean) - y.max(), sd)
    scores[rows] = -torch.inf
    return int(scores.argmax())


def pick_at_random(designs, rows, results):
    return int(np.random.default_rng(rows).choice(np.setdiff1d(range(len(designs)), rows)))


@cache
def _start_peer(name):
    command = [os.environ[f"PYTHON_{name.upper()}"], Path(__file__).with_name("peers.py"), name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)


def send_request(name, data):
    """Send `data` to the subprocess of the peer `name`, and return its response."""
    print(json.dumps(data), file=_start_peer(name).stdin, flush=True)
    return json.loads(_start_peer(name).stdout.readline())


def pick_by_peer(name, designs, rows, results):
    # PHYSBO does not standardize outcomes itself.
    results = (results - results.mean()) / (results.std() or 1)
    data = {"features": designs.to_dict("list"), "X": encode_designs(designs).tolist()}
    return send_request(name, data | {"rows": rows, "results": results.tolist()})[0]
