import pytest
import torch
from botorch.models import SingleTaskVariationalGP
from botorch.optim import optimize_acqf
from gpytorch.likelihoods import BernoulliLikelihood
from torch.special import ndtr
from torch.testing import assert_close

from botorch_mocu import ClassifierMOCU, GPClassifier
from botorch_mocu.decision import Soft
from botorch_mocu.exceptions import InputError
from tests.reference import make_unit_bounds, rand


def build_classifier(kind):
    X = rand(14, 2)
    Y = (X.sum(-1, keepdim=True) > 1).double()
    if kind == "GPClassifier":
        return GPClassifier(X, Y, make_unit_bounds(2))
    model = SingleTaskVariationalGP(X, Y, likelihood=BernoulliLikelihood())
    model.model.mean_module.constant = 0.2
    return model.eval()


@pytest.mark.parametrize("measure", [None, Soft(20.0)])
@pytest.mark.parametrize("kind", ["GPClassifier", "variational"])
@torch.no_grad()
@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
def test_gain_matches_brute_force(kind, measure):
    model = build_classifier(kind)
    points = rand(25, 2)
    queries = rand(6, 2)
    latent = model.posterior(torch.cat([queries, points])).rsample(torch.Size([150_000]))[..., 0]
    query_probabilities, probabilities = ndtr(latent).split([6, 25], dim=-1)

    def compute_accuracy(weights):
        p = weights.T @ probabilities / weights.sum(0)[:, None]
        class_probabilities = torch.stack([p, 1 - p])
        return (
            class_probabilities.amax(0)
            if measure is None
            else (20 * class_probabilities).logsumexp(0) / 20
        ).mean(-1)

    current_accuracy = compute_accuracy(torch.ones_like(query_probabilities))
    expected = (
        sum(p.mean(0) * compute_accuracy(p) for p in (query_probabilities, 1 - query_probabilities))
        - current_accuracy
    )
    acqf = ClassifierMOCU(model, points, measure=measure)
    assert_close(acqf(queries[:, None]), expected, atol=0.03 * expected.max().item(), rtol=0)
    if measure is None:
        oracle_accuracy = torch.maximum(probabilities, 1 - probabilities).mean()
        assert_close(
            acqf.remaining_mocu(), oracle_accuracy - current_accuracy[0], atol=2e-3, rtol=0
        )


def test_query_in_box_lies_near_decision_boundary():
    model = build_classifier("GPClassifier")
    bounds = make_unit_bounds(2)
    acqf = ClassifierMOCU(model, bounds=bounds, num_points=128)
    x, _ = optimize_acqf(acqf, bounds, q=1, num_restarts=2, raw_samples=32)
    assert 0.2 < model.probability(x) < 0.8
    assert torch.autograd.gradcheck(acqf, rand(2, 1, 2).requires_grad_())
    conditioned = model.condition_on_observations(x, torch.ones(1, 1))
    assert conditioned.probability(x) > model.probability(x) + 0.1
    with pytest.raises(InputError, match="must be 0 or 1, but row 14"):
        model.condition_on_observations(x, 2 * torch.ones(1, 1))
