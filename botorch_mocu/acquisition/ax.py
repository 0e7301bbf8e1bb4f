"""Ax integration: serialization of the MOCU classes, and access to Ax's search space.

Ax passes an input constructor the bounds, but neither its parameter constraints nor its discrete
values. Its `Acquisition` is therefore wrapped, to add those for the MOCU classes only. Post-import
hooks apply both changes, so this module does not import Ax.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from botorch_mocu.acquisition.input_constructors import ACQUISITION_CLASSES


def _register_acquisition_classes(registry: ModuleType) -> None:
    for acqf_class in ACQUISITION_CLASSES:
        registry.register_acquisition_function(acqf_class)


def _convert_linear_constraints(
    constraints: tuple[Any, Any] | None, sign: int
) -> list[tuple[Any, Any, float]]:
    """Convert Ax's `k x d` matrix and `k x 1` bounds to BoTorch's `(indices, coefficients, rhs)`.

    `sign` is -1 for Ax's `A @ x <= b`, since BoTorch uses `>=`, and 1 for `A @ x = b`.
    """
    if constraints is None:
        return []
    return [
        (row.nonzero()[:, 0], sign * row[row != 0], sign * float(rhs))
        for row, rhs in zip(*constraints, strict=True)
    ]


def _find_one_hot_groups(feature_names: list[str]) -> list[list[int]]:
    """List the columns into which Ax has encoded each unordered choice parameter."""
    from ax.adapter.transforms.one_hot import OH_PARAM_INFIX

    groups: dict[str, list[int]] = {}
    for column, name in enumerate(feature_names):
        parameter, infix, _ = name.rpartition(OH_PARAM_INFIX)
        if infix:
            groups.setdefault(parameter, []).append(column)
    return list(groups.values())


def _initialize_with_search_space(
    original_init: Callable, instance: Any, args: tuple, kwargs: dict
) -> None:
    """Call Ax's `Acquisition.__init__`, with the search space among the MOCU classes' options."""
    arguments = inspect.signature(original_init).bind(*args, **kwargs).arguments
    config = arguments["torch_opt_config"]
    equality_constraints = getattr(config, "equality_constraints", None)
    digest = arguments["search_space_digest"]
    space_options = {
        "inequality_constraints": _convert_linear_constraints(config.linear_constraints, -1),
        "equality_constraints": _convert_linear_constraints(equality_constraints, 1),
        "discrete_dims": dict(digest.discrete_choices),
        "cat_dims": _find_one_hot_groups(digest.feature_names),
    }

    def merge_options(acqf_class: Any, options: dict[str, Any] | None) -> dict[str, Any] | None:
        if inspect.isclass(acqf_class) and issubclass(acqf_class, ACQUISITION_CLASSES):
            return space_options | (options or {})
        return options

    arguments["botorch_acqf_options"] = merge_options(
        arguments["botorch_acqf_class"], arguments.get("botorch_acqf_options")
    )
    classes_with_options = arguments.get("botorch_acqf_classes_with_options")
    if classes_with_options:
        arguments["botorch_acqf_classes_with_options"] = [
            (acqf_class, merge_options(acqf_class, options))
            for acqf_class, options in classes_with_options
        ]
    original_init(**arguments)


def _wrap_acquisition_init(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "Acquisition.__init__", _initialize_with_search_space)


wrapt.register_post_import_hook(
    _register_acquisition_classes, "ax.storage.botorch_modular_registry"
)
wrapt.register_post_import_hook(
    _wrap_acquisition_init, "ax.generators.torch.botorch_modular.acquisition"
)
