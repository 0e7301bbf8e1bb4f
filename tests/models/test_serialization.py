import io
import pickle
import pickletools
import subprocess
import sys
from copy import copy, deepcopy
from pathlib import Path

import pandas as pd
import pytest
import torch
from gpytorch.kernels import Kernel
from torch.testing import assert_close

from botorch_mocu import BMAModel, Campaign, GPClassifier, fit_bma
from botorch_mocu.exceptions import InputError
from botorch_mocu.models import restore_module
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.priors import Formula, Increasing
from tests.reference import build_three_members, make_toy_data, rand

MODEL_TYPES = ["default", "fitted", "informed", "classifier", "campaign"]
# The file format. After renaming an attribute, keep its key with `state_keys`; do not edit a key.
STATE_KEYS = {
    "bma_model": ["evidence_power", "failures", "names", "per_output", "recipes"],
    "centered_feature_map": ["_midpoint", "_span"],
    "coefficient_transform": ["names"],
    "deviation_kernel": [],
    "deviation_variance": ["_input_roles"],
    "feature_layout": [
        "_code_counts",
        "feature_count",
        "first_columns",
        "numeric_count",
        "parents",
        "relevance_weights",
    ],
    "formula_kernel": [],
    "formula_mean": [],
    "gp_classifier": ["_prior", "bounds", "train_X", "train_Y"],
    "main_effects_kernel": [],
    "response_surface_kernel": [],
    "sampled_kernel": [],
    "structured_prior": [
        "feature_variances",
        "featurize",
        "inverse_squared_lengthscales",
        "is_rbf",
        "mean_constant",
        "mean_slopes",
        "output_scale",
    ],
    "uncertain_formula": ["columns", "function", "is_user_defined", "linear_indices"],
}


class UserModel(BMAModel):
    pass


class RenamedAttribute(Serializable, pickle_name="test_renamed", state_keys={"new": "stored"}):
    def __init__(self):
        self.new = 1


def build_model(model_type):
    X, Y = make_toy_data(12)
    if model_type == "default":
        return fit_bma(X, Y)
    if model_type == "fitted":
        kernels = ["additive+matern", "quadratic+rbf", "linear+matern"]
        return fit_bma(X, Y, kernels=kernels, knowledge=[Increasing(1)])
    if model_type == "informed":
        formula = Formula("a + sin(b * x)", {"a": (0, 1), "b": (3, 7)})
        return fit_bma(X, Y, feature_names=["x", "z"], knowledge=[formula])
    if model_type == "classifier":
        return GPClassifier(X, Y.gt(Y.median()).double())
    table = pd.DataFrame(torch.cat([X, Y], dim=1).numpy(), columns=["x", "z", "y"])
    return Campaign(table, maximize="y").model


def list_pickled_model_globals(model):
    """Return the import paths inside `botorch_mocu.models` that the pickle contains."""
    data = pickle.dumps(model, protocol=2)  # The protocol of `torch.save`.
    paths = {
        argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"
    }
    return {path for path in paths if path.startswith("botorch_mocu.models")}


def collect_state_keys(model):
    """Return the keys that each registered class adds to those of its PyTorch or GPyTorch base."""
    inherited_keys = set(vars(Kernel()))
    state_keys = {}

    class KeyCollector(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, Serializable):
                _, (pickle_name,), state = value.__reduce_ex__(2)
                state_keys[pickle_name] = sorted(set(state) - inherited_keys)
            return NotImplemented

    KeyCollector(io.BytesIO()).dump(model)
    return state_keys


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_pickle_depends_only_on_stable_names(model_type):
    model = build_model(model_type)
    assert list_pickled_model_globals(model) == {"botorch_mocu.models restore_module"}
    for pickle_name, keys in collect_state_keys(model).items():
        assert keys == STATE_KEYS[pickle_name], pickle_name


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_pickle_and_deepcopy_preserve_predictions(model_type):
    model = build_model(model_type)
    test_X = rand(4, 2)
    copies = [pickle.loads(pickle.dumps(model)), deepcopy(model)]
    expected = model.posterior(test_X)
    for restored in copies:
        assert type(restored) is type(model)
        assert_close(restored.posterior(test_X).mean, expected.mean)
        assert_close(restored.posterior(test_X).variance, expected.variance)


@pytest.mark.parametrize("model_type", ["default", "fitted", "informed", "classifier"])
def test_legacy_pickle_is_saved_again_under_stable_names(model_type):
    path = Path(__file__).parents[1] / f"stored/model-0.3.0-{model_type}.pt"
    model = torch.load(path, weights_only=False)
    assert list_pickled_model_globals(model) == {"botorch_mocu.models restore_module"}
    test_X = rand(4, 2)
    restored = pickle.loads(pickle.dumps(model))
    assert_close(restored.posterior(test_X).mean, model.posterior(test_X).mean)


def test_pickle_loads_in_new_process_without_prior_import(tmp_path):
    models = [build_model(model_type) for model_type in ("fitted", "informed", "classifier")]
    test_X = rand(4, 2)
    torch.save(models, tmp_path / "models.pt")
    means = [model.posterior(test_X).mean.detach() for model in models]
    torch.save([test_X, means], tmp_path / "expected.pt")
    code = """
import sys, torch
models = torch.load(sys.argv[1], weights_only=False)
test_X, expected = torch.load(sys.argv[2])
torch.testing.assert_close([model.posterior(test_X).mean for model in models], expected)
"""
    paths = [tmp_path / "models.pt", tmp_path / "expected.pt"]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_shallow_copy_of_kernel_has_separate_attributes():
    kernel = build_model("default").models[0].covar_module
    copy(kernel).marker = True
    assert not hasattr(kernel, "marker")


def test_user_subclass_keeps_its_type():
    model = UserModel(build_three_members(*make_toy_data()))
    assert type(pickle.loads(pickle.dumps(model))) is UserModel
    assert type(deepcopy(model)) is UserModel


def test_state_keys_map_renamed_attributes():
    assert RenamedAttribute().__reduce_ex__(2)[2] == {"stored": 1}
    assert vars(pickle.loads(pickle.dumps(RenamedAttribute()))) == {"new": 1}


def test_unknown_pickle_name_raises():
    with pytest.raises(InputError, match="unknown type 'future_kernel'"):
        restore_module("future_kernel")
