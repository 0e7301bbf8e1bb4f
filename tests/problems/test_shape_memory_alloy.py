import pytest
import torch
from torch.testing import assert_close

from botorch_mocu.decision import choose_experiment, expected_remaining_mocu, simulate
from botorch_mocu.problems import ShapeMemoryAlloy, ShapeMemoryAlloyDesign
from tests.reference import tensor


def test_surrogate_matches_published_coefficients():
    X = tensor([[20, 0.5, 500], [20, 0.5, 1000], [30, 2, 500], [30, 2, 1000]])
    assert ShapeMemoryAlloy()(X).round().tolist() == [121, 69, 40, 21]


def test_only_published_setup_has_clipped_costs():
    physical = ShapeMemoryAlloyDesign()
    published = ShapeMemoryAlloyDesign("published")
    costs = physical.cost(physical.prior)
    assert costs.shape == published.cost(published.prior).shape == (22_500, 77)
    assert costs.min() > 5 and costs.max() < 450
    clipped_fraction = (published.cost(published.prior) == 0).any(-1).double().mean()
    assert clipped_fraction.item() == pytest.approx(0.42, abs=0.08)
    for models in (physical.prior, published.prior):
        assert (models[:, :7].diff() > 0).all()
        assert (models[:, 7:].argsort(-1) + 1 == tensor([4, 5, 7, 1, 2, 6, 3])).all()


def test_policy_regrets_match_published_trends():
    belief = ShapeMemoryAlloyDesign("published").belief()
    assert belief.experiments[choose_experiment(belief), 0] == 0
    assert belief.experiments[belief.robust_action()].tolist() == [5, 1000]
    mocu_regret, exploitation_regret, random_regret = (
        simulate(belief, policy, steps, runs=100).regret.clamp_max(50).mean(0)
        for policy, steps in (("mocu", 2), ("exploitation", 10), ("random", 10))
    )
    assert mocu_regret[0].item() == pytest.approx(33.1 - 15.9, abs=4) and mocu_regret[2] < 0.6
    assert exploitation_regret[10] > 0.7 * exploitation_regret[0]
    assert random_regret[2] > 0.4 * random_regret[0] and random_regret[10] < 0.15 * random_regret[0]


@pytest.mark.parametrize("setup", ["physical", "published"])
def test_readout_matches_dense_likelihood_table(setup):
    problem = ShapeMemoryAlloyDesign(setup, num_models=100)
    outcome = problem.likelihood(problem.prior[:1], problem.experiments[70]).sample()
    belief = problem.belief().update(70, outcome)
    remaining = belief.expected_remaining_mocu()
    information = belief.information()
    for index in (0, 10, 27, 76):
        likelihood = problem.likelihood(belief.models, problem.experiments[index])
        outcomes = (likelihood.min_outcome[:, None] + torch.arange(21)).unique()
        table = likelihood.log_prob(outcomes[:, None]).exp().T
        expected = expected_remaining_mocu(problem.cost(belief.models), table[None], belief.weights)
        assert_close(remaining[index], expected[0])
        entropy = torch.special.entr
        weights = belief.weights
        expected = (entropy(weights @ table) - weights @ entropy(table)).sum()
        assert_close(information[index], expected)


def test_samples_follow_likelihood():
    problem = ShapeMemoryAlloyDesign("published")
    costs = problem.cost(problem.prior)[:, 10]
    models = problem.prior[torch.stack([costs.argmin(), (costs - 90).abs().argmin()])]
    likelihood = problem.likelihood(models, problem.experiments[10])
    values = torch.arange(120).double()[:, None]
    frequencies = (likelihood.sample((20_000,))[:, None] == values).double().mean(0)
    assert_close(frequencies, likelihood.log_prob(values).exp(), atol=0.012, rtol=0)
    assert frequencies.argmax(0).tolist() == [0, 90]
