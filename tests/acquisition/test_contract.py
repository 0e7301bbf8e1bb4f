"""The contract that BoTorch's optimizers rely on, checked for every acquisition class."""

import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
from botorch.generation import gen_candidates_scipy, gen_candidates_torch
from botorch.models import ModelList
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed
from torch.testing import assert_close

from botorch_mocu import MOCU, BMAModel, LogMOCU, fit_bma, qLogMOCU, qLogMultiObjectiveMOCU, qMOCU
from botorch_mocu.acquisition.gain import lookahead
from tests.reference import build_gp, build_three_members, make_toy_data, make_unit_bounds, rand

BOX = make_unit_bounds(2)
FAST_OPTIMIZER_OPTIONS = {"num_restarts": 2, "raw_samples": 16, "options": {"maxiter": 10}}
pytestmark = pytest.mark.filterwarnings("ignore:Optimization failed")


CASES = [
    (MOCU, "gp table"),
    (MOCU, "bma box"),
    (LogMOCU, "bma table"),
    (LogMOCU, "gp box"),
    (LogMOCU, "constrained table"),
    (qMOCU, "bma table"),
    (qLogMOCU, "gp box"),
    (qLogMOCU, "constrained box"),
    (qLogMultiObjectiveMOCU, "two table"),
    (qLogMultiObjectiveMOCU, "two box"),
    (partial(qLogMultiObjectiveMOCU, form="weightings"), "two table"),
]


@pytest.fixture(
    params=CASES, ids=lambda case: f"{getattr(case[0], '__name__', 'linear')} {case[1]}"
)
def acqf(request):
    acqf_class, case = request.param
    X, Y = make_toy_data()
    members = build_three_members(X, Y)
    model = members[0] if "gp" in case else BMAModel(members, [0.5, 0.3, 0.2])
    options = {"bounds": BOX} if "box" in case else {"actions": rand(30, 2)}
    if "two" in case or "constrained" in case:
        model = ModelList(model, build_gp(X, X[:, :1] - X[:, 1:]))
    if "constrained" in case:
        options["constraints"] = [lambda Y: 0.1 - Y[..., 1]]
    return acqf_class(model, **options, num_fantasies=8)


def draw_batches(acqf, *shape):
    """Draw `shape x q x 2` points, with a `q` that `acqf` accepts."""
    return rand(*shape, 1 if isinstance(acqf, MOCU) else 2, 2)


@pytest.mark.parametrize("num_pending", [0, 2])
def test_values_do_not_depend_on_the_batch(acqf, num_pending, monkeypatch):
    acqf.set_X_pending(rand(num_pending, 2))
    X = draw_batches(acqf, 2, 3)
    values = acqf(X)
    assert values.shape == (2, 3) and torch.equal(values, acqf(X))
    assert_close(values.flatten(), torch.cat([acqf(x) for x in X.flatten(0, 1)]))
    monkeypatch.setattr(lookahead, "MAX_CHUNK_ELEMENTS", 1)
    assert_close(deepcopy(acqf)(X), values)


@pytest.mark.parametrize("num_pending", [0, 1])
@pytest.mark.parametrize("num_outputs", [1, 2])
def test_values_on_pruned_table_do_not_depend_on_the_batch(num_outputs, num_pending):
    X, Y = make_toy_data()
    model = fit_bma(X, torch.cat([Y, X[:, :1]], -1)[:, :num_outputs])
    pool = rand(12_000, 2)
    acqf_class = qLogMOCU if num_outputs == 1 else qLogMultiObjectiveMOCU
    acqf = acqf_class(model, pool, X_pending=rand(num_pending, 2))
    rows = pool[:300, None]
    with torch.no_grad():
        first_value = acqf(rows[:1])
        assert_close(acqf(rows), torch.cat([first_value, acqf(rows[1:130]), acqf(rows[130:])]))


@pytest.mark.parametrize("num_pending", [0, 1])
def test_gradients_match_finite_differences(acqf, num_pending):
    acqf.set_X_pending(rand(num_pending, 2))
    assert torch.autograd.gradcheck(acqf, draw_batches(acqf, 2).requires_grad_())


def test_finite_at_measured_pending_and_corner_points(acqf):
    acqf.set_X_pending(rand(1, 2))
    train_X = next(m for m in acqf.model.modules() if hasattr(m, "train_inputs")).train_inputs[0]
    X = torch.cat([train_X.view(-1, 2), acqf.X_pending, BOX])[:, None].requires_grad_()
    for _ in range(2):
        values = acqf(X)
        values.sum().backward()
        assert values.isfinite().all() and X.grad.isfinite().all()
        assert acqf._log or (values >= 0).all()


def test_dtype_follows_the_input(acqf):
    X = torch.rand(5, 1, 2)
    assert_close(acqf(X), acqf(X.double()).float())


def test_discrete_batch_is_distinct_and_keeps_pending_points(acqf):
    choices = rand(20, 2)
    pending = rand(4, 2)
    acqf.set_X_pending(pending)
    picks, _ = optimize_acqf_discrete(acqf, q=5, choices=choices)
    assert len(picks.unique(dim=0)) == 5 and (picks[:, None] == choices).all(-1).any(-1).all()
    assert torch.equal(acqf.X_pending, pending)


def test_sequential_and_mixed_optimization_give_distinct_points(acqf):
    picks, _ = optimize_acqf(acqf, BOX, q=2, sequential=True, **FAST_OPTIMIZER_OPTIONS)
    assert torch.pdist(picks) > 1e-3
    picks, _ = optimize_acqf_mixed(
        acqf, BOX, q=2, fixed_features_list=[{1: 0.0}, {1: 1.0}], **FAST_OPTIMIZER_OPTIONS
    )
    assert set(picks[:, 1].tolist()) <= {0.0, 1.0} and torch.pdist(picks) > 1e-3


@pytest.mark.parametrize("generate", [gen_candidates_scipy, gen_candidates_torch])
def test_candidate_generators_increase_the_value(acqf, generate):
    start = draw_batches(acqf, 3)
    adam = {"optimizer_options": {"lr": 0.002}, "stopping_criterion_options": {"maxiter": 8}}
    # Where BoTorch has no batched solver for the installed SciPy, it would optimize the sum of the
    # restarts, which can rise while the best of them falls.
    lbfgs = {"maxiter": 8, "max_optimization_problem_aggregation_size": 1}
    options = lbfgs if generate is gen_candidates_scipy else adam
    with warnings.catch_warnings(record=True):  # BoTorch always warns of a line search at a kink
        _, values = generate(start, acqf, BOX[0], BOX[1], options=options)
    assert values.max() > acqf(start).max()
