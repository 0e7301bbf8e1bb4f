from copy import deepcopy
from typing import get_args

import pytest
import torch
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.kernels import RQKernel
from gpytorch.means import Mean
from gpytorch.mlls import ExactMarginalLogLikelihood

from botorch_mocu import LogMOCU, fit_bma
from botorch_mocu.exceptions import InputError, MemberFitWarning
from botorch_mocu.models.gp.specs import KernelName
from tests.reference import make_toy_data, rand, tensor


def compute_map_objective(gp):
    gp.train()
    mll = ExactMarginalLogLikelihood(gp.likelihood, gp)
    return mll(gp(*gp.train_inputs), gp.train_targets).item()


class FunctionMean(Mean):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, X):
        return self.function(X)


@pytest.mark.parametrize("has_fixed_noise", [False, True])
def test_map_objective_is_at_least_that_of_botorch_fit(has_fixed_noise):
    X, Y = make_toy_data(20, 4)
    Yvar = 0.02 * rand(20, 1) if has_fixed_noise else None
    for member in fit_bma(X, Y, Yvar, kernels=get_args(KernelName)).models:
        reference = deepcopy(member)
        for _, module, prior, _, setter in reference.named_priors():
            setter(module, prior.mode)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(reference.likelihood, reference))
        assert compute_map_objective(member) > compute_map_objective(reference) - 1e-5


def test_named_kernels_are_weighted_by_fourth_root_of_likelihood():
    model = fit_bma(*make_toy_data(15), kernels=["additive+matern", "quadratic+rbf", "short-range"])
    priors = [gp.likelihood(gp.forward(*gp.train_inputs)) for gp in model.models]
    scores = torch.stack([prior.log_prob(model.models[0].train_targets) for prior in priors])
    torch.testing.assert_close(model.weights, (scores / 4).softmax(0))


def test_main_effects_generalize_to_unobserved_combinations():
    category_levels = torch.cartesian_prod(*[torch.arange(4)] * 4)
    X = torch.nn.functional.one_hot(category_levels).flatten(1).double()
    Y = X @ torch.randn(16, 1, dtype=torch.float64)
    train_indices = torch.randperm(len(X))[:30]
    error = fit_bma(X[train_indices], Y[train_indices]).posterior(X).mean - Y
    assert error.square().mean().sqrt() < 0.15 * Y.std()


def test_default_model_matches_rbf_accuracy_on_small_near_linear_data():
    errors = []
    for _ in range(8):
        X = rand(110, 3)
        Y = X @ tensor([[3.0], [1.0], [-0.5]]) + X[:, :1] ** 2
        models = [fit_bma(X[:10], Y[:10], kernels=kernels) for kernels in (None, ["rbf"])]
        errors.append([(model.posterior(X).mean - Y).norm().item() for model in models])
    default_error, rbf_error = tensor(errors).mean(0)
    assert default_error < 1.1 * rbf_error


def test_named_feature_sets_ignore_other_input_columns():
    X = rand(25, 4)
    names = list("abcd")
    feature_sets = [["a"], ["c", "d"], names]
    model = fit_bma(X, (6 * X[:, :1]).sin(), feature_sets=feature_sets, feature_names=names)
    assert len(model.models) == 3 and model.weights[1] < 1e-6
    perturbed_X = torch.cat([X[:, :1], rand(25, 3)], -1)
    torch.testing.assert_close(*(model.models[0].posterior(x).mean for x in (X, perturbed_X)))


@pytest.mark.parametrize("unit_factor", [1e-20, 1e-10, 1e23])
def test_mocu_is_invariant_to_units_and_constant_columns(unit_factor):
    X, Y = make_toy_data(12)
    candidates = rand(30, 2)

    def convert_units(X):
        return torch.cat(
            [X[:, :1] * unit_factor, X[:, 1:] + 300, torch.full_like(X[:, :1], unit_factor)], -1
        )

    unscaled = LogMOCU(fit_bma(X, Y), candidates)(candidates[:, None]).exp()
    scaled = LogMOCU(fit_bma(convert_units(X), Y * unit_factor), convert_units(candidates))(
        convert_units(candidates)[:, None]
    ).exp()
    torch.testing.assert_close(
        scaled / unit_factor, unscaled, rtol=0, atol=1e-3 * unscaled.max().item()
    )


@pytest.mark.parametrize("row_count", [1, 2, 10])
@pytest.mark.parametrize("is_constant", [False, True])
def test_float32_near_duplicates_and_small_data_give_finite_scores(row_count, is_constant):
    X, Y = make_toy_data(row_count)
    X = torch.cat([X, X + 1e-9]).float()
    Y = (0 * Y + 0.1 if is_constant else Y).repeat(2, 1).float()
    scores = LogMOCU(fit_bma(X, Y, evidence="second"), torch.rand(9, 2))(X[:, None])
    assert scores.dtype == torch.float32 and scores.isfinite().all()


def test_correct_mean_function_gains_weight_and_incorrect_one_loses_weight():
    X = 2000 * rand(7, 1)
    Y = 40 * (X / 150).sin() + 0.1 * torch.randn_like(X)
    members = [
        SingleTaskGP(
            X, Y, mean_module=FunctionMean(f), covar_module=RQKernel(), outcome_transform=None
        )
        for f in (lambda x: 40 * (x[..., 0] / 150).sin(), lambda x: -40 * (x[..., 0] / 150).sin())
    ]
    uninformed_weight, correct_weight, incorrect_weight = fit_bma(
        X, Y, kernels=["rbf"], extra_members=members
    ).weights
    assert correct_weight > 0.99 and uninformed_weight > incorrect_weight


@pytest.mark.filterwarnings("ignore:`scipy_minimize` terminated")
def test_failed_member_is_reported_and_omitted():
    X, Y = make_toy_data()
    failing_member = SingleTaskGP(X, Y, mean_module=FunctionMean(lambda x: x[..., 0] * torch.nan))
    with pytest.warns(MemberFitWarning, match=r"extra_members\[0\]"):
        model = fit_bma(X, Y, extra_members=[failing_member], prior_weights=[0, 1, 0, 5])
    assert model.weights.tolist() == [0, 1, 0] and list(model.failures) == ["extra_members[0]"]
    with pytest.raises(ModelFittingError), pytest.warns(MemberFitWarning):
        fit_bma(X, Y, kernels=[], extra_members=[failing_member])


def test_global_rng_state_is_unchanged():
    X, Y = make_toy_data()
    state = torch.get_rng_state()
    LogMOCU(fit_bma(X, Y), bounds=torch.stack(X.aminmax(dim=0)), X_pending=X[:1])(X[:, None])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"kernels": ["rbf", "matern"]}], ids=["sampled", "fitted"])
def test_names_label_leading_members_and_surplus_names_raise(options):
    X, Y = make_toy_data()
    default_names = fit_bma(X, Y, **options).names
    member_count = len(default_names)
    names = [f"member {i}" for i in range(member_count + 1)]
    assert fit_bma(X, Y, names=names[:1], **options).names == names[:1] + default_names[1:]
    assert fit_bma(X, Y, names=names[:-1], **options).names == names[:-1]
    message = f"names has {member_count + 1} entries for {member_count} members"
    with pytest.raises(InputError, match=message):
        fit_bma(X, Y, names=names, **options)


def test_errors_name_invalid_arguments():
    X, Y = make_toy_data()
    X_with_nan = X.clone()
    X_with_nan[3, 1] = torch.nan
    for message, arguments, options in [
        ("train_X has nan at row 3, column 1", (X_with_nan, Y), {}),
        ("train_Y must have shape", (X, Y[:, 0]), {}),
        ("8 rows, but train_Y has 7", (X, Y[1:]), {}),
        ("train_Yvar is negative at row 0", (X, Y, -Y.abs()), {}),
        ("no such column: 2", (X, Y), {"feature_sets": [[0, 2]]}),
        ("no such column: 'z'", (X, Y), {"feature_sets": [["z"]], "feature_names": ["a", "b"]}),
        (r"feature_sets\[0\] must be a list", (X, Y), {"feature_sets": [0, 1]}),
        ("must not be empty", (X, Y), {"feature_sets": []}),
        ("kernels has 'cubic'", (X, Y), {"kernels": ["cubic"]}),
    ]:
        with pytest.raises(InputError, match=message):
            fit_bma(*arguments, **options)
