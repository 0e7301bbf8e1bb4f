"""Deep copies of modules that have already been used for prediction."""

from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.nn import Module


def copy_module[ModuleT: Module](module: ModuleT) -> ModuleT:
    """Deep-copy `module` without its caches and autograd graphs, which `deepcopy` rejects."""
    memo: dict[int, Any] = {}
    for submodule in module.modules():
        cache = vars(submodule).get("_memoize_cache")
        if cache is not None:
            memo[id(cache)] = {}
        for value in (*vars(submodule).values(), *submodule._buffers.values()):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return deepcopy(module, memo)


def copy_frozen[ModuleT: Module](module: ModuleT) -> ModuleT:
    """Copy `module` in float64, with parameters that do not require gradients."""
    return copy_module(module).double().requires_grad_(False)
