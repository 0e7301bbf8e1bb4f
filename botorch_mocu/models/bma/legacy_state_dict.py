"""Migration of a `state_dict` from release 0.2.0, which had one member for each formula."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_FORMULA_INFIX = ".formula."


def migrate_state_dict(
    state_dict: Mapping[str, Any], model: Module, recipes: Sequence[str]
) -> Mapping[str, Any]:
    """Convert an old `state_dict` to the keys of `model`. Return a current one unchanged.

    All members of one recipe become copies of the stored member, and divide its weight equally.

    Args:
        state_dict: The stored state.
        model: The `BMAModel` that will load it.
        recipes: The recipe of each member of `model`.
    """
    if not any(key.endswith(f"{_FORMULA_INFIX}fitted") for key in state_dict):
        return state_dict
    unique_recipes = list(dict.fromkeys(recipes))
    source_indices = [unique_recipes.index(recipe) for recipe in recipes]
    log_weights = state_dict["log_weights"]
    copy_counts = log_weights.new_tensor([source_indices.count(i) for i in source_indices])
    migrated = {"log_weights": log_weights[..., source_indices] - copy_counts.log()}
    for key, current_value in model.state_dict().items():
        if key in migrated:
            continue
        _, member_index, member_key = key.split(".", 2)
        source_prefix = f"models.{source_indices[int(member_index)]}."
        if _FORMULA_INFIX in member_key:
            owner_path, _, name = member_key.partition(_FORMULA_INFIX)
            formula = model.get_submodule(f"models.{member_index}.{owner_path}.formula")
            source_path = owner_path.replace("covar_module.kernels.1", "mean_module")
            formula_prefix = source_prefix + source_path + _FORMULA_INFIX
            value = _migrate_formula_buffer(
                state_dict, formula_prefix, formula, name, current_value
            )
        else:
            # Without a linear coefficient, the stored kernel was not a sum.
            single_term_key = source_prefix + member_key.replace("kernels.0.", "")
            value = state_dict.get(source_prefix + member_key, state_dict.get(single_term_key))
        if value is not None:
            migrated[key] = value
    return migrated


def _migrate_formula_buffer(
    state_dict: Mapping[str, Any], prefix: str, formula: Any, name: str, current_value: Tensor
) -> Tensor:
    """Build buffer `name` of an `UncertainFormula`, with the shape of `current_value`."""
    source_key = prefix + name.removeprefix("coefficients.")
    value = state_dict.get(source_key, torch.zeros_like(current_value))
    if name in ("point", "middle"):
        indices = range(len(formula.point))
        nonlinear_indices = [i for i in indices if i not in formula.linear_indices]
        value[nonlinear_indices] = state_dict[prefix + "fitted"].to(current_value)
    elif name == "spread":
        value[formula.linear_indices] = 1
    return value
