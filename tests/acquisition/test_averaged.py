import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    ProbabilityOfImprovement,
    UpperConfidenceBound,
    qKnowledgeGradient,
    qLogExpectedImprovement,
)
from botorch.acquisition.multi_objective.parego import qLogNParEGO
from botorch.models import ModelListGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from torch.testing import assert_close

from botorch_mocu import MOCU, BMAModel, ModelAveragedAcquisition
from botorch_mocu.exceptions import UnsupportedInputError
from tests.reference import build_three_members, make_toy_data, make_unit_bounds, rand, tensor

BEST_F = tensor(1.2)


@pytest.fixture
def model():
    return BMAModel(build_three_members(*make_toy_data()), [0.6, 0.3, 0.1])


def test_average_equals_expectation_over_mixture(model):
    X = rand(15, 1, 2)
    samples = model.posterior(X).rsample(torch.Size([200_000]))[..., 0, 0]
    log_ei = ModelAveragedAcquisition(model, lambda gp: LogExpectedImprovement(gp, BEST_F))
    pi = ModelAveragedAcquisition(model, lambda gp: ProbabilityOfImprovement(gp, BEST_F))
    assert_close(log_ei(X).exp(), (samples - BEST_F).relu().mean(0), atol=3e-3, rtol=0)
    assert_close(pi(X), (samples > BEST_F).double().mean(0), atol=5e-3, rtol=0)
    assert optimize_acqf(log_ei, make_unit_bounds(2), 1, 4, 64)[1] >= log_ei(X).max()


@pytest.mark.filterwarnings("ignore:A not p.d., added jitter")
def test_pending_points_are_passed_to_members(model):
    acqf = ModelAveragedAcquisition(model, lambda gp: qLogExpectedImprovement(gp, BEST_F))
    picks, _ = optimize_acqf_discrete(acqf, 3, rand(30, 2), unique=False)
    assert len(picks.unique(dim=0)) == 3
    assert acqf.members[0].X_pending is None


@pytest.mark.parametrize(
    "factory",
    [
        qKnowledgeGradient,
        lambda gp: qLogNParEGO(ModelListGP(gp, gp), rand(3, 2)),
        lambda gp: UpperConfidenceBound(gp, 2.0),
        lambda gp: MOCU(gp, rand(3, 2)),
    ],
)
def test_acquisition_that_is_not_an_expectation_is_rejected(model, factory):
    with pytest.raises(UnsupportedInputError, match="not its value on their mixture"):
        ModelAveragedAcquisition(model, factory)


def test_members_share_the_random_draws_of_the_factory(model):
    def build_with_random_threshold(gp):
        return LogExpectedImprovement(gp, torch.rand(()))

    first, second = (ModelAveragedAcquisition(model, build_with_random_threshold) for _ in range(2))
    assert len({member.best_f.item() for member in first.members}) == 1
    assert first.members[0].best_f != second.members[0].best_f
