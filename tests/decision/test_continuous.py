import pytest
import torch
from botorch.optim import optimize_acqf
from scipy import stats
from torch.distributions import Bernoulli, Gamma, LogNormal, Normal
from torch.testing import assert_close

from botorch_mocu import LogDesignMOCU
from botorch_mocu.decision import (
    DesignProblem,
    Index,
    SampledBelief,
    choose_batch,
    choose_experiment,
    run_design,
    simulate,
)
from botorch_mocu.exceptions import InputError
from tests.reference import tensor


class LineProblem(DesignProblem):
    """Observe `intercept + slope * x` with noise of sd 0.3, then estimate the intercept."""

    prior = [Normal(tensor(0.0), 1.0), Normal(tensor(0.0), 3.0)]
    experiment_bounds = tensor([[-1.0], [2.0]])
    action_bounds = tensor([[-8.0], [8.0]])

    def cost(self, models, actions):
        return (models[..., 0] - actions[..., 0]) ** 2

    def likelihood(self, models, experiment):
        return Normal(models[:, 0] + models[:, 1] * experiment, 0.3)


class ClosedFormLineProblem(LineProblem):
    def best_action(self, models, weights):
        means = weights @ models[:, :1]
        return means, (weights * (models[:, 0] - means) ** 2).sum(-1)


class DecayProblem(DesignProblem):
    prior = LogNormal(torch.zeros(1), 0.7)
    experiments = tensor([[0.5], [1], [3]])

    def cost(self, models):
        stop_times = torch.linspace(0, 6, 50)
        return 10 * torch.exp(-models * stop_times) + stop_times

    def likelihood(self, models, experiment):
        return Normal(torch.exp(-models[:, 0] * experiment), 0.05)


@pytest.mark.parametrize("problem_class", [LineProblem, ClosedFormLineProblem])
def test_continuous_actions_match_conjugate_solution(problem_class):
    belief = problem_class().belief(2048)
    x = tensor([-1, 0, 0.2, 2])
    assert_close(belief.mocu(), belief.models[:, 0].var(correction=0))
    assert_close(belief.robust_action(), belief.models[:, :1].mean(0), atol=1e-6, rtol=0)
    remaining = belief.expected_remaining_mocu(x[:, None])
    assert_close(remaining, 1 - 1 / (1.09 + 9 * x**2), rtol=0.08, atol=0)
    assert choose_experiment(belief).abs() < 0.03


def test_nonsmooth_cost_in_three_dimensions_gives_quantile():
    class NewsvendorProblem(LineProblem):
        prior = [Gamma(tensor([2.0, 5, 9]), 100.0)]
        action_bounds = tensor([[0.0] * 3, [1.0] * 3])

        def cost(self, models, actions):  # A shortage costs three times as much as a surplus.
            return torch.maximum(3 * (models - actions), actions - models).sum(-1)

    belief = NewsvendorProblem().belief(1024)
    expected_action = belief.models.quantile(0.75, dim=0)
    assert_close(belief.robust_action(), expected_action, atol=5e-4, rtol=0)
    assert_close(
        belief.mocu(),
        NewsvendorProblem().cost(belief.models, expected_action).mean(),
        rtol=1e-4,
        atol=0,
    )


def test_minimax_and_cvar_actions_match_grid_search():
    belief = LineProblem().belief(512)
    intercepts = belief.models[:, 0]
    assert_close(belief.robust_action("minimax"), (intercepts.max() + intercepts.min())[None] / 2)
    grid = torch.linspace(-1, 1, 4001).double()
    cvar = ((intercepts[:, None] - grid) ** 2).topk(128, dim=0).values.mean(0)
    assert_close(belief.robust_action("cvar", 0.75)[0], grid[cvar.argmin()], atol=1e-3, rtol=0)
    finite_belief = DecayProblem().belief(256)
    assert (
        finite_belief.robust_action("minimax")
        == DecayProblem().cost(finite_belief.models).amax(0).argmin()
    )


def test_loops_and_batches_support_continuous_experiments():
    belief = LineProblem().belief(512)
    *_, posterior = run_design(belief, lambda x: 1.2 + 0.5 * x, steps=2)
    assert posterior.robust_action().item() == pytest.approx(1.15, abs=0.08)
    curves = simulate(belief, "random", steps=2, runs=3)
    assert curves.experiments.shape == (3, 2, 1) and curves.regret.min() >= 0
    assert len(curves.experiments.unique()) == 6 and curves.experiments.abs().max() <= 2

    def compute_posterior_variance(x):
        design_matrix = torch.stack([1 + 0 * x, x], -1)
        return (design_matrix.T @ design_matrix / 0.09 + tensor([1, 1 / 9]).diag()).inverse()[0, 0]

    finite_belief = DecayProblem().belief(256)
    assert choose_batch(finite_belief, 2).shape == (2, 1)
    coarse_belief = SampledBelief(ClosedFormLineProblem(), 256, num_outcomes=12)
    assert compute_posterior_variance(
        choose_batch(coarse_belief, 2)[:, 0]
    ) < 1.6 * compute_posterior_variance(tensor([0, 0]))
    options = {"q": 2, "num_restarts": 1, "raw_samples": 16, "options": {"maxiter": 5}}
    candidates, _ = optimize_acqf(
        LogDesignMOCU(coarse_belief), LineProblem.experiment_bounds, **options
    )
    assert compute_posterior_variance(candidates[:, 0]) < 2.2 * compute_posterior_variance(
        tensor([0, 0])
    )


def test_prior_list_mixes_continuous_and_discrete_factors():
    class MixedPriorProblem(LineProblem):
        prior = [Normal(tensor(0.0), 1.0), Bernoulli(tensor(0.3))]

    belief = MixedPriorProblem().belief().update(2.0, 1.5)
    odds = 0.3 * stats.norm.pdf(-0.5, scale=1.09**0.5) / 0.7 / stats.norm.pdf(1.5, scale=1.09**0.5)
    assert set(belief.models[:, 1].tolist()) == {0, 1}
    assert belief.weights @ belief.models[:, 1] == pytest.approx(odds / (1 + odds), abs=0.04)


def test_ambiguous_integer_experiment_is_rejected():
    belief = DecayProblem().belief(256)
    with pytest.raises(InputError, match=r"Write 1.0 .* or Index\(1\)"):
        LineProblem().belief(64).update(1, 0.3)
    problem = DecayProblem()
    problem.experiments = tensor([[1], [2], [3]])
    ambiguous = problem.belief(256)
    with pytest.raises(InputError, match="could be an index or a value"):
        ambiguous.update(1, 0.3)
    posteriors = [ambiguous.update(experiment, 0.3) for experiment in (Index(1), 1.0, 0)]
    assert [posterior.history[0][0] for posterior in posteriors] == [2, 1, 1]
    assert isinstance(choose_experiment(belief), Index)
    with pytest.raises(InputError, match="outside experiment_bounds"):
        LineProblem().belief(64).update(7.0, 0.3)


@pytest.mark.parametrize("outcome", [37.0, 1.6, -0.5])
@pytest.mark.parametrize("is_tensor_prior", [False, True])
def test_implausible_outcome_is_rejected_without_side_effects(outcome, is_tensor_prior):
    problem = DecayProblem()
    problem.prior = problem.prior.sample((500,)).double() if is_tensor_prior else problem.prior
    belief = problem.belief(1024)
    prior_mocu = belief.mocu()
    with pytest.raises(InputError, match="No model"):
        belief.update(1.0, outcome)
    assert belief.mocu() == prior_mocu and 0 < belief.update(1.0, 0.37).mocu() < prior_mocu
    assert len(belief.update(1.0, 1.1).history) == 1  # Improbable, but within the threshold.


def test_plausibility_is_conditional_on_earlier_outcomes():
    with pytest.raises(InputError, match="No model"):
        LineProblem().belief(1024).update(0.0, 0.1).update(0.0, 30.0)
