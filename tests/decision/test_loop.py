import pytest
import torch
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from torch.distributions import Bernoulli, Categorical, Dirichlet, Normal, Uniform
from torch.testing import assert_close

from botorch_mocu import DesignMOCU, LogDesignMOCU
from botorch_mocu.decision import (
    POLICIES,
    DesignProblem,
    Index,
    Soft,
    Weighted,
    choose_experiment,
    expected_remaining_mocu,
    mocu,
    run_design,
    simulate,
)
from botorch_mocu.decision.regrets import find_undominated_actions
from botorch_mocu.exceptions import InputError
from tests.reference import rand, tensor


class LineProblem(DesignProblem):
    """Observe `intercept + slope * x`. The slope is more uncertain but does not affect the cost."""

    prior = Normal(tensor([0.0, 0.0]), tensor([1.0, 3.0]))
    experiments = tensor([[-1.0], [0.0], [2.0]])
    noise_sd = 0.3

    def cost(self, models):
        return (models[:, :1] - torch.linspace(-3, 3, 61)) ** 2

    def likelihood(self, models, experiment):
        return Normal(models[:, 0] + models[:, 1] * experiment, self.noise_sd)


class CoinProblem(DesignProblem):
    """One toss cannot change the robust action, but several can. Experiment 0 is uninformative."""

    prior = tensor([[0.6]] * 4 + [[0.4]])
    experiments = tensor([[0.0], [1.0]])

    def cost(self, models):
        return torch.cat([models < 0.5, models > 0.5], -1).double()

    def likelihood(self, models, experiment):
        return Bernoulli(0.5 + experiment * (models[:, 0] - 0.5))


def compute_moments(belief):
    return belief.weights @ belief.models, belief.models.T.cov(aweights=belief.weights)


@pytest.mark.parametrize("noise_sd", [2.0, 0.3, 1e-4])
def test_updates_match_conjugate_posterior(noise_sd):
    problem = LineProblem()
    problem.noise_sd = noise_sd
    belief = prior = problem.belief()
    x = tensor([-1, 2, 0, 2])
    y = tensor([-2.0, 7.0, 1.0, 7.0])
    for experiment, outcome in zip(x, y, strict=True):
        belief = belief.update(experiment[None], outcome)
    design_matrix = torch.stack([torch.ones_like(x), x], -1)
    covariance = (
        design_matrix.T @ design_matrix / noise_sd**2 + tensor([1, 1 / 9]).diag()
    ).inverse()
    mean, sample_covariance = compute_moments(belief)
    sd = covariance.diagonal().sqrt()
    assert ((mean - covariance @ design_matrix.T @ y / noise_sd**2).abs() < 0.12 * sd).all()
    assert ((sample_covariance - covariance).abs() < 0.15 * sd * sd[:, None]).all()
    assert len(belief.models.unique(dim=0)) > 3500 and not prior.history


def test_bounded_likelihood_on_simplex_keeps_particle_diversity():
    class SimplexProblem(LineProblem):
        prior = Dirichlet(torch.ones(3).double())

        def likelihood(self, models, experiment):
            return Uniform(models[:, 0] - 0.02, models[:, 0] + 0.02)

    belief = SimplexProblem().belief().update(Index(0), 0.5).update(Index(0), 0.53)
    first, second, _ = belief.models.T
    assert first.min() > 0.51 and first.max() < 0.52 and len(second.unique()) > 900
    assert second.std().item() == pytest.approx(0.485 / 12**0.5, rel=0.08)
    with pytest.raises(InputError, match="No model .* allows outcome 0.9"):
        belief.update(Index(0), 0.9)


def test_impossible_and_malformed_outcomes_are_rejected():
    class CategoricalProblem(CoinProblem):
        def likelihood(self, models, experiment):
            return Categorical(torch.cat([models, 1 - models, 0 * models], -1))

    belief = CategoricalProblem().belief()
    for message, arguments in [
        ("No model", (1, 2)),
        ("No model", (1, 7)),
        ("No model", (1, 0.5)),
        ("outcome has nan", (1, torch.nan)),
        ("outcome must have shape", (1, [0, 1])),
        ("from 0 to 1", (2, 0)),
        ("experiment must have shape", ([0.0, 1.0], 0)),
    ]:
        with pytest.raises(InputError, match=message):
            belief.update(*arguments)


def test_each_policy_optimizes_its_criterion():
    belief = LineProblem().belief()
    policies = ("mocu", "exploitation", "entropy")
    assert [choose_experiment(belief, policy) for policy in policies] == [1, 1, 2]
    x = belief.experiments[:, 0]
    assert_close(belief.information(), (1 + (1 + 9 * x**2) / 0.09).log() / 2, rtol=0.05, atol=0)
    assert_close(belief.expected_remaining_mocu(), 1 - 1 / (1.09 + 9 * x**2), rtol=0.06, atol=0)
    assert {choose_experiment(belief, "random", seed) for seed in range(30)} == {0, 1, 2}
    with pytest.raises(InputError, match="policy must be"):
        choose_experiment(belief, "greedy")


def test_soft_mocu_selects_experiment_when_mocu_gain_is_zero():
    belief = CoinProblem().belief()
    assert_close(belief.expected_remaining_mocu(), belief.mocu().expand(2))
    policies = ("mocu", Soft(5.0), Weighted())
    assert [choose_experiment(belief, policy) for policy in policies] == [1, 1, 1]
    curves = simulate(belief, steps=60, runs=50)
    assert curves.mocu[:, -1].mean() < 0.1
    assert curves.mocu.diff().max() > 0  # MOCU decreases only in expectation.


def test_simulated_regret_matches_mocu_on_average():
    curves = simulate(LineProblem().belief(1024), "random", steps=1, runs=150)
    standard_error = (curves.regret - curves.mocu).std(0) / 150**0.5
    assert ((curves.regret - curves.mocu).mean(0).abs() < 3.5 * standard_error).all()


def test_seed_fixes_results_and_ground_truth_across_policies():
    belief = LineProblem().belief(256)
    rng_state = torch.get_rng_state()
    runs = [simulate(belief, policy, 2, 3, seed=4) for policy in (*POLICIES, "random")]
    assert all(torch.equal(curves.cost[:, 0], runs[0].cost[:, 0]) for curves in runs)
    assert torch.equal(runs[-1].mocu, runs[-2].mocu) and torch.equal(
        rng_state, torch.get_rng_state()
    )


def test_run_design_measures_lazily():
    calls = []
    for belief in run_design(
        LineProblem().belief(), lambda x: calls.append(x) or 1.5 - x, steps=50
    ):
        if belief.mocu() < 0.04:
            break
    assert len(calls) == 3 and belief.robust_action() in (44, 45)


def test_pruning_keeps_every_action_that_can_be_robust():
    costs = rand(40, 1, 6)
    regrets = torch.cat([costs + 0.1, costs, costs[..., :1]], -1)
    assert find_undominated_actions(regrets).tolist() == list(range(6, 12))


def test_optimize_acqf_finds_optimal_experiment():
    belief = LineProblem().belief(1024)
    bounds = tensor([[-1.0], [2.0]])
    acqf = LogDesignMOCU(belief)
    x, value = optimize_acqf(acqf, bounds, q=1, num_restarts=2, raw_samples=16)
    assert x.abs() < 0.04 and value.exp() == pytest.approx(1 / 1.09, rel=0.1)
    assert optimize_acqf_discrete(acqf, 1, belief.experiments)[0] == 0
    X = rand(3, 1, 1).requires_grad_()
    assert torch.autograd.gradcheck(acqf, X, atol=1e-3)
    assert_close(acqf(X)[1:], acqf(X[1:]))


def test_pending_experiments_count_as_observed():
    problem = CoinProblem()
    belief = problem.belief()
    costs = problem.cost(problem.prior)
    tosses = torch.ones(8, 1).double()

    def compute_remaining_mocu(n):
        table = torch.distributions.Binomial(n, problem.prior).log_prob(torch.arange(n + 1)).exp()
        return expected_remaining_mocu(costs, table[None])[0]

    acqf = DesignMOCU(belief, X_pending=tosses[:5])
    assert_close(acqf(tosses[:1]), (compute_remaining_mocu(5) - compute_remaining_mocu(6))[None])
    assert_close(DesignMOCU(belief)(tosses[:6]), (mocu(costs) - compute_remaining_mocu(6))[None])
    # Together with the pending observation, one at x = 2 identifies the intercept.
    line_belief = LineProblem().belief(2048)
    gain = DesignMOCU(line_belief, X_pending=tensor([[-1.0]]))(tensor([[2.0]]))
    assert gain.item() == pytest.approx(1 - 1 / 10.09 - 0.0476, abs=0.06)
