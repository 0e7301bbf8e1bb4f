import pytest
import torch
from botorch.acquisition.objective import GenericMCObjective
from botorch.models import ModelList, ModelListGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from torch.testing import assert_close

from botorch_mocu import (
    MOCU,
    BMAModel,
    LogMOCU,
    qLogMultiObjectiveMOCU,
    qMOCU,
    remaining_mocu,
    robust_action,
)
from botorch_mocu.exceptions import InputError
from tests.reference import (
    build_gp,
    compute_moments,
    make_toy_data,
    make_unit_bounds,
    rand,
    sample_updated_means,
    tensor,
)

BOX = make_unit_bounds(2)
SUM_CONSTRAINT = [(torch.tensor([0, 1]), tensor([-1, -1]), -1.0)]
SIDE = torch.linspace(0, 1, 61, dtype=torch.float64)
GRID = torch.cartesian_prod(SIDE, SIDE)


def build_increasing_gp():
    X = rand(8, 2)
    return build_gp(X, X.sum(-1, keepdim=True) - (X[:, :1] - 0.4) ** 2, lengthscale=0.6)


def test_input_constraints_apply_to_recommendation_and_experiments():
    model = build_increasing_gp()
    pool = rand(60, 2)
    options = {"inequality_constraints": SUM_CONSTRAINT}
    feasible = pool[pool.sum(-1) <= 1]
    assert robust_action(model, pool).sum() > 1
    assert torch.equal(robust_action(model, pool, **options), robust_action(model, feasible))
    assert_close(
        MOCU(model, pool, **options)(feasible[:, None]), MOCU(model, feasible)(feasible[:, None])
    )
    picks, _ = optimize_acqf_discrete(LogMOCU(model, pool, **options), 3, pool)
    assert (picks.sum(-1) <= 1).all()
    circle = [(lambda x: 0.25 - x.square().sum(), True)]
    assert robust_action(model, pool, nonlinear_inequality_constraints=circle).norm() <= 0.5


@pytest.mark.parametrize("name", ["inequality_constraints", "equality_constraints"])
def test_box_with_linear_constraint_matches_dense_grid(name):
    model = build_increasing_gp()
    options = {name: SUM_CONSTRAINT}
    best = robust_action(model, bounds=BOX, **options)
    assert abs(best.sum() - 1) < 1e-9
    assert (best - robust_action(model, GRID, **options)).norm() < 0.03
    acqf = MOCU(model, bounds=BOX, **options)
    X = torch.stack([SIDE, 1 - SIDE], -1)[::4, None]
    dense = MOCU(model, GRID, **options)(X)
    assert_close(acqf(X), dense, rtol=0, atol=0.08 * dense.max().item())
    x, value = optimize_acqf(LogMOCU(model, bounds=BOX, **options), BOX, 1, 3, 32, **options)
    assert x.sum() <= 1 + 1e-6 and value.exp() > 0.9 * dense.max()


def build_objective_and_constraint_gps():
    X = rand(8, 2)
    return build_gp(X, X.sum(-1, keepdim=True), 0.5), build_gp(
        X, X[:, :1] + (6 * X[:, 1:]).sin() / 3, 0.35
    )


def sample_interval_probabilities(models, weights, pool, X, lower, upper):
    """Sample the `S x A` probabilities of the interval after measuring `X`, for one GP."""
    (model,) = models
    _, cross_covariance, _, covariance = compute_moments(model, pool, X)
    variance = model.posterior(pool).variance[:, 0] - (
        cross_covariance @ covariance.inverse() * cross_covariance
    ).sum(-1)
    normal = torch.distributions.Normal(
        sample_updated_means(models, weights, pool, X, seed=1), variance.sqrt()
    )
    return (normal.cdf(tensor(upper)) - normal.cdf(tensor(lower))).detach()


@pytest.mark.parametrize("q", [1, 2])
@pytest.mark.parametrize("lower", [-1e9, 0.3])
def test_outcome_constraints_match_brute_force(q, lower):
    objective_gp, constraint_gp = build_objective_and_constraint_gps()
    pool = rand(20, 2)
    X = rand(5, q, 2)
    constraints = [lambda Y: Y[..., 1] - 0.6]
    if lower > 0:
        constraints.append(lambda Y: lower - Y[..., 1])
    expected = []
    for batch in X:
        means = sample_updated_means([objective_gp], [1.0], pool, batch)
        utilities = (means[torch.randperm(len(means))] + 0.5) * sample_interval_probabilities(
            [constraint_gp], [1.0], pool, batch, lower, 0.6
        )
        expected.append(utilities.amax(-1).mean() - utilities.mean(0).max())
    options = {"constraints": constraints, "infeasible_value": -0.5, "num_fantasies": 2048}
    actual = qMOCU(ModelList(BMAModel([objective_gp] * 2), constraint_gp), pool, **options)(X)
    assert_close(actual, torch.stack(expected), rtol=0, atol=0.03 * max(expected).item())


def test_constrained_remaining_mocu_matches_brute_force():
    model = ModelListGP(*build_objective_and_constraint_gps())
    pool = rand(20, 2)
    samples = model.posterior(pool).rsample(torch.Size([10**5])).detach()
    utilities = (samples[..., 0] + 0.5) * (samples[..., 1] <= 0.6)
    options = {"constraints": [lambda Y: Y[..., 1] - 0.6], "infeasible_value": -0.5}
    expected = (utilities.amax(-1).mean() - utilities.mean(0).max()).item()
    assert remaining_mocu(model, pool, **options).item() == pytest.approx(expected, rel=0.05)
    assert torch.equal(robust_action(model, pool, **options), pool[utilities.mean(0).argmax()])


def test_box_with_outcome_constraint_matches_dense_grid():
    model = ModelListGP(*build_objective_and_constraint_gps())
    X = rand(12, 1, 2)
    options = {"constraints": [lambda Y: Y[..., 1] - 0.6], "infeasible_value": -0.5}
    # A coarser grid misses the edge of the constraint, and counts finding it as a gain.
    side = torch.linspace(0, 1, 201, dtype=torch.float64)
    dense = MOCU(model, torch.cartesian_prod(side, side), max_actions=201**2, **options)(X)
    assert_close(
        MOCU(model, bounds=BOX, **options)(X), dense, rtol=0, atol=0.1 * dense.max().item()
    )
    assert (
        robust_action(model, bounds=BOX, **options) - robust_action(model, GRID, **options)
    ).norm() < 0.04


@pytest.mark.parametrize("threshold", [2.0, 3.0, 12.0])
def test_without_feasible_data_top_score_has_high_feasibility(threshold):
    X = 0.5 * rand(8, 2)
    gps = [
        build_gp(X, -X[:, :1]),
        build_gp(X, X[:, 1:]),
        build_gp(X, X.sum(-1, keepdim=True), 1.5, 3),
    ]
    pool = rand(40, 2)
    posterior = gps[2].posterior(pool)
    top_indices = (
        ((posterior.mean - threshold) / posterior.variance.sqrt()).flatten().topk(4).indices
    )
    constraints = [lambda Y: threshold - Y[..., -1]]
    for acqf in (
        LogMOCU(ModelListGP(*gps[1:]), pool, constraints=constraints),
        qLogMultiObjectiveMOCU(ModelListGP(*gps), pool, [-2, -1], constraints=constraints),
    ):
        scores = acqf(pool[:, None])
        assert scores.isfinite().all() and scores.argmax() in top_indices


def test_infeasible_design_is_never_recommended():
    X = rand(30, 2)
    Y = [X[:, :1], X[:, 1:], X.sum(-1, keepdim=True)]
    model = ModelListGP(*(build_gp(X, y, 1.0, noise=2e-4) for y in Y))
    front = qLogMultiObjectiveMOCU(model, X, constraints=[lambda Y: Y[..., 2] - 1]).pareto_actions()
    assert len(front) > 1 and (front.sum(-1) < 1.01).all()
    first_output = GenericMCObjective(lambda Y, X=None: Y[..., 0])
    with pytest.raises(InputError, match="No action is likely"):
        robust_action(model, X, objective=first_output, constraints=[lambda Y: Y[..., 2] + 1])


def test_unsupported_arguments_are_rejected():
    single_output_gp = build_gp(*make_toy_data())
    model = ModelListGP(*build_objective_and_constraint_gps())
    pool = rand(5, 2)
    infeasible_constraint = [(torch.tensor([0]), tensor([1]), 2.0)]
    for message, arguments, options in [
        ("weighted sum", (model, pool), {"constraints": [lambda Y: Y[..., 1] ** 2 - 1]}),
        ("weighted sum", (model, pool), {"constraints": [lambda Y: Y[..., 1].abs() - 1]}),
        ("exactly one output", (model, pool), {"constraints": [lambda Y: Y.sum(-1)]}),
        ("does not accept", (model, pool), {"constraints": [lambda Y: Y[..., 5]]}),
        (
            "without outcome constraints",
            (model, pool),
            {
                "objective": GenericMCObjective(lambda Y, X=None: Y[..., 0] ** 2),
                "constraints": [lambda Y: Y[..., 1]],
            },
        ),
        ("nothing to optimize", (single_output_gp, pool), {"constraints": [lambda Y: Y[..., 0]]}),
        ("infeasible_value needs", (single_output_gp, pool), {"infeasible_value": 0.0}),
        (
            "No row of actions",
            (single_output_gp, pool),
            {"inequality_constraints": infeasible_constraint},
        ),
        (
            "No point within bounds",
            (single_output_gp,),
            {"bounds": BOX, "inequality_constraints": infeasible_constraint},
        ),
        (
            "target_fidelities has column 2, out of range",
            (single_output_gp, pool),
            {"target_fidelities": {2: 1.0}},
        ),
    ]:
        with pytest.raises(InputError, match=message):
            MOCU(*arguments, **options)
    with pytest.raises(TypeError, match="sampler"):
        MOCU(single_output_gp, pool, sampler=None)
