"""The BoTorch input constructor of the MOCU classes, which Ax uses to build them."""

from collections.abc import Sequence
from typing import Any

import torch
from botorch.acquisition.input_constructors import ACQF_INPUT_CONSTRUCTOR_REGISTRY
from botorch.acquisition.objective import ConstrainedMCObjective
from botorch.models.cost import AffineFidelityCostModel
from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.acquisition.mocu import MOCU, LogMOCU, qLogMOCU, qMOCU
from botorch_mocu.acquisition.multi_objective import qLogMultiObjectiveMOCU
from botorch_mocu.exceptions import UnsupportedInputError

ACQUISITION_CLASSES = MOCU, LogMOCU, qMOCU, qLogMOCU, qLogMultiObjectiveMOCU


def construct_inputs(
    model: Model,
    training_data: object = None,
    bounds: Sequence[tuple[float, float]] | None = None,
    X_baseline: Tensor | None = None,
    constraints_tuple: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> dict[str, Any]:
    r"""Construct the keyword arguments of a MOCU class from those that Ax passes.

    Args:
        model: The fitted model.
        training_data: Unused, since `model` holds it.
        bounds: The `d` pairs `(lower, upper)` of the final choice. `actions` takes precedence.
        X_baseline: Unused, since `model` holds it.
        constraints_tuple: Ax's duplicate of `options["constraints"]`.
        **options: Passed on to the class, which rejects unexpected names.

    Returns:
        The keyword arguments that are not None.
    """
    if constraints_tuple is not None and not options.get("constraints"):
        raise UnsupportedInputError("constraints_tuple is not supported without constraints.")
    if isinstance(options.get("objective"), ConstrainedMCObjective):
        raise UnsupportedInputError("Pass objective and constraints separately.")
    if options.get("actions") is None and bounds is not None:
        device = next(model.parameters()).device
        options["bounds"] = torch.as_tensor(bounds, dtype=torch.float64, device=device).T
    fidelities = options.get("target_fidelities")
    has_cost = "cost_model" in options or "cost_aware_utility" in options
    if fidelities and not has_cost:
        weights = options.pop("fidelity_weights", None) or dict.fromkeys(fidelities, 1.0)
        options["cost_model"] = AffineFidelityCostModel(weights, options.pop("cost_intercept", 1.0))
    return {"model": model, **{name: value for name, value in options.items() if value is not None}}


# `acqf_input_constructor` is not used, since its wrapper silently drops unnamed keyword arguments.
for _acqf_class in ACQUISITION_CLASSES:
    ACQF_INPUT_CONSTRUCTOR_REGISTRY[_acqf_class] = construct_inputs
