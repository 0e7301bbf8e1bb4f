"""Private attributes and behaviours of BoTorch, GPyTorch and Ax that the package relies on."""

import inspect
from copy import deepcopy

import pytest
import torch
from botorch.acquisition.cost_aware import InverseCostWeightedUtility
from botorch.models import MultiTaskGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.cost import FixedCostModel
from botorch.models.transforms import Log, Normalize, Standardize
from torch.testing import assert_close

from tests.reference import make_toy_data, rand


def test_eval_mode_stores_untransformed_inputs():
    X, Y = make_toy_data()
    model = SingleTaskGP(5 * X, Y, input_transform=Normalize(2))
    assert not model._has_transformed_inputs and torch.equal(model.train_inputs[0], 5 * X)
    model.eval()
    assert model._has_transformed_inputs and torch.equal(model._original_train_inputs, 5 * X)
    assert_close(model.train_inputs[0], model.input_transform(5 * X))


def test_outcome_transforms_expose_linearity():
    assert Standardize(1)._is_linear and not Log()._is_linear


def test_multi_task_gp_exposes_task_column_and_outputs():
    X, Y = make_toy_data(8, 3)
    X[:, 1] = torch.arange(8) % 2
    model = MultiTaskGP(X, Y, -2, output_tasks=[1])
    assert (model._task_feature, list(model._output_tasks)) == (1, [1])


def test_observation_noise_is_in_standardized_units():
    X, Y = make_toy_data()
    x = rand(1, 2)
    model = SingleTaskGP(X, 10 * Y)
    added = model.posterior(x, observation_noise=x[:, :1]).variance - model.posterior(x).variance
    assert_close(added, x[:, :1] * (10 * Y).var())


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
def test_posterior_call_fills_caches():
    X, Y = make_toy_data()
    exact = SingleTaskGP(X, Y)
    variational = SingleTaskVariationalGP(X, Y)
    exact.posterior(X)
    variational.posterior(X)
    assert exact.prediction_strategy is not None and deepcopy(exact).prediction_strategy is None
    assert variational.model.variational_strategy._memoize_cache


def test_cost_utility_exposes_log_flag():
    costs = FixedCostModel(torch.ones(1))
    assert [InverseCostWeightedUtility(costs, log=is_log)._log for is_log in (True, False)] == [
        1,
        0,
    ]


def test_ax_passes_search_space_to_acquisition():
    module = pytest.importorskip("ax.generators.torch.botorch_modular.acquisition")
    names = inspect.signature(module.Acquisition.__init__).parameters
    assert {"search_space_digest", "torch_opt_config", "botorch_acqf_options"} <= set(names)
    assert "discrete_choices" in module.SearchSpaceDigest.__dataclass_fields__
    assert "linear_constraints" in module.TorchOptConfig.__dataclass_fields__
