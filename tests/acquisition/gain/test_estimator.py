"""The `GainEstimator` interface, which both implementations have to satisfy."""

import pytest
import torch
from torch.testing import assert_close

from botorch_mocu.acquisition.actions import ActionSet, ObjectiveSpec, build_decision
from botorch_mocu.acquisition.gain import (
    Experiments,
    LookAheadEstimator,
    NestedSamplingEstimator,
    NonlinearDecision,
)
from botorch_mocu.models.bma.to_ensembles import build_ensembles
from tests.reference import build_gp, make_toy_data, rand


def create_experiments(X):
    return Experiments(X, X.new_ones(*X.shape[:-1], 1, dtype=torch.bool))


@pytest.fixture
def model():
    return build_gp(*make_toy_data())


@pytest.fixture(params=["look-ahead", "nested sampling"])
def estimator(request, model):
    pool = rand(20, 2)
    pending = create_experiments(pool[:0])
    if request.param == "look-ahead":
        decision = build_decision(build_ensembles(model), ObjectiveSpec({0: 1.0}), pool)
        return LookAheadEstimator(decision, pending, num_fantasies=256)
    decision = NonlinearDecision(model, lambda Y, X: Y[..., 0], pool, None, 0, None)
    return NestedSamplingEstimator(decision, pending, num_fantasies=256)


@torch.no_grad()
def test_screening_ranks_best_experiment_near_top(estimator, model):
    X = estimator.decision.X
    scores = estimator.screen_candidates(ActionSet(tuple(build_ensembles(model)), (), X))
    log_gains = estimator.compute_log_gain(create_experiments(X[:, None]))
    assert scores.shape == log_gains.shape == (len(X),)
    assert log_gains.argmax() in scores.topk(3).indices


@torch.no_grad()
def test_pending_gain_and_increment_sum_to_batch_gain(estimator):
    experiments = create_experiments(rand(2, 2))
    first = experiments.select([0])
    second = experiments.select([1]).select(None)
    with_pending = estimator.add_pending(first)
    assert len(estimator.pending.X) == 0
    batch_gain = estimator.compute_log_gain(experiments.select(None)).exp()
    assert_close(with_pending.compute_log_gain(second, include_pending=True).exp(), batch_gain)
    pending_gain = estimator.compute_log_gain(first.select(None)).exp()
    increment = with_pending.compute_log_gain(second).exp()
    assert_close(pending_gain + increment, batch_gain, rtol=0.1, atol=0)
