"""Queries about the inputs of a BoTorch model or model average."""

import torch
from botorch.models import MultiTaskGP
from botorch.models.kernels.categorical import CategoricalKernel
from botorch.models.model import Model, ModelList
from botorch.models.transforms.input import NumericToCategoricalEncoding
from torch import Tensor

from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.sampled.features import infer_category_codes
from botorch_mocu.models.sampled.kernel import SampledKernel


def get_training_inputs(model: Model) -> Tensor | None:
    """Return the `n x d` raw training inputs of the model's first GP, or None if unavailable."""
    if isinstance(model, ModelList | BMAModel):
        inputs = map(get_training_inputs, model.models)
        return next((X for X in inputs if X is not None), None)
    # The test inputs of a multi-task model may or may not include its task column.
    if not hasattr(model, "train_inputs") or hasattr(model, "_task_feature"):
        return None
    X = model._original_train_inputs if model._has_transformed_inputs else model.train_inputs[0]
    return X.detach().reshape(-1, *X.shape[-2:])[0].double()


def get_category_codes(model: Model, bounds: Tensor, train_X: Tensor | None) -> dict[int, Tensor]:
    """Map each categorical or task column to its codes, given `2 x d` bounds and `n x d` inputs."""
    codes = {}
    compared_columns = []  # Those that a kernel compares only for equality.
    for module in model.modules():
        if isinstance(module, CategoricalKernel) and module.active_dims is not None:
            compared_columns += module.active_dims.tolist()
        elif isinstance(module, SampledKernel):
            compared_columns += module.layout.coded.tolist()
        elif isinstance(module, NumericToCategoricalEncoding):
            for column, level_count in module.categorical_features.items():
                codes[column] = torch.arange(level_count).to(bounds)
        elif isinstance(module, MultiTaskGP) and module.num_non_task_features < bounds.shape[1]:
            codes[module._task_feature] = bounds.new_tensor(sorted(module._expected_task_values))
    if train_X is not None:
        for column in sorted(set(compared_columns)):
            codes[column] = infer_category_codes(bounds[:, column], train_X[:, column])
    return codes


def get_one_hot_groups(model: Model, train_X: Tensor | None) -> list[list[int]]:
    """List the groups in `fit_bma`'s `cat_dims` that are one-hot in the `n x d` `train_X`."""
    if train_X is None:
        return []
    groups = set()
    for module in model.modules():
        if isinstance(module, SampledKernel):
            layout = module.layout
            owners = layout.coordinate_owners[layout.numeric_count :][: len(layout.one_hot)]
            groups |= {tuple(layout.one_hot[owners == i].tolist()) for i in owners.unique()}
    # Other groups of columns embed the levels, or omit a reference level.
    return [list(group) for group in sorted(groups) if _is_one_hot(train_X[:, group])]


def _is_one_hot(X: Tensor) -> bool:
    return bool((X.sum(-1) == 1).all() and (X.count_nonzero(-1) == 1).all())
