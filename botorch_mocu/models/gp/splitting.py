"""Splitting of multi-output and fully Bayesian GPs into unbatched single-output GPs."""

import torch
from botorch.models import SingleTaskGP
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.model import Model, ModelList
from botorch.models.transforms import Standardize
from botorch.settings import validate_input_scaling
from botorch.utils.transforms import is_ensemble
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Module, Parameter

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.gp.copying import copy_module
from botorch_mocu.models.gp.inspection import count_outputs, has_fixed_noise


def split_outputs(model: Model) -> list[Model]:
    """Split a model with independent outputs into one single-output GP for each."""
    if isinstance(model, ModelList):
        return [gp for submodel in model.models for gp in split_outputs(submodel)]
    if count_outputs(model) == 1:
        return [model]
    if not isinstance(model, SingleTaskGP):
        raise UnsupportedInputError(
            f"The outputs of {type(model).__name__} are correlated, which is not supported. "
            "Use a MultiTaskGP with the task as a column of X."
        )
    return [_unbatch_gp(model, index, model.num_outputs) for index in range(model.num_outputs)]


def split_hyperparameter_samples(model: Model) -> list[Model]:
    """Split a fully Bayesian model into one GP for each sample. Return any other as `[model]`."""
    if not is_ensemble(model):
        return [model]
    if not isinstance(model, BatchedMultiOutputGPyTorchModel) or model.num_outputs > 1:
        raise UnsupportedInputError(f"The ensemble {type(model).__name__} is not supported.")
    sample_count = model.batch_shape[0]
    return [_unbatch_gp(model, index, sample_count) for index in range(sample_count)]


def _unbatch_tensor(values: Tensor, index: int, event_ndim: int) -> Tensor:
    """Select batch entry `index`, if `values` has more than `event_ndim` dimensions."""
    return values[index] if values.ndim > event_ndim else values


def _unbatch_module(module: Module, index: int, batch_size: int) -> Module:
    """Copy `module` with entry `index` of each batched parameter."""
    module = copy_module(module)
    for submodule in module.modules():
        parameters = dict(submodule.named_parameters(recurse=False))
        has_batch_shape = isinstance(submodule, Kernel) or "batch_shape" in vars(submodule)
        # The leading size alone is ambiguous: an unbatched `Warp` may have `batch_size` inputs.
        if has_batch_shape:
            is_batched = bool(submodule.batch_shape)
        else:
            is_batched = all(parameter.ndim > 1 for parameter in parameters.values())
        for name, parameter in parameters.items():
            if is_batched and parameter.shape[:1] == (batch_size,):
                setattr(submodule, name, Parameter(parameter[index], parameter.requires_grad))
        if has_batch_shape:
            submodule.batch_shape = torch.Size()  # type: ignore[assignment]
    return module


def _unbatch_gp(model: Model, index: int, batch_size: int) -> SingleTaskGP:
    """Rebuild entry `index` of a GP with batched hyperparameters as a separate GP."""
    model.eval()
    input_transform = getattr(model, "input_transform", None)
    if input_transform is None:
        train_X = model.train_inputs[0]
    else:
        train_X = model._original_train_inputs
        input_transform = _unbatch_module(input_transform, index, batch_size)
    likelihood = _unbatch_module(model.likelihood, index, batch_size)
    if has_fixed_noise(model):
        noise = _unbatch_tensor(model.likelihood.noise_covar.noise, index, event_ndim=1)
        likelihood.noise_covar.noise = noise  # type: ignore[union-attr]
    with validate_input_scaling(False):
        gp = SingleTaskGP(
            _unbatch_tensor(train_X, index, event_ndim=2),
            _unbatch_tensor(model.train_targets, index, event_ndim=1).unsqueeze(-1),
            likelihood=likelihood,
            covar_module=_unbatch_module(model.covar_module, index, batch_size),
            mean_module=_unbatch_module(model.mean_module, index, batch_size),
            outcome_transform=None,
            input_transform=input_transform,
        )
    outcome_transform: Standardize | None = getattr(model, "outcome_transform", None)
    if outcome_transform is not None:
        outcome_transform = outcome_transform.subset_output([index if model.num_outputs > 1 else 0])
        for name, buffer in list(outcome_transform.named_buffers()):
            setattr(outcome_transform, name, _unbatch_tensor(buffer, index, event_ndim=2))
        gp.outcome_transform = outcome_transform
    return gp.eval()
