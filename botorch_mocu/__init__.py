"""Choose the experiment that best improves your final decision: exact MOCU for BoTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from botorch_mocu.acquisition import (
        MOCU,
        ClassifierMOCU,
        DesignMOCU,
        LogDesignMOCU,
        LogMOCU,
        ModelAveragedAcquisition,
        qLogMOCU,
        qLogMultiObjectiveMOCU,
        qMOCU,
        remaining_mocu,
        robust_action,
    )
    from botorch_mocu.campaign import Campaign
    from botorch_mocu.models import BMAModel, GPClassifier, fit_bma

__all__ = [
    "MOCU",
    "BMAModel",
    "Campaign",
    "ClassifierMOCU",
    "DesignMOCU",
    "GPClassifier",
    "LogDesignMOCU",
    "LogMOCU",
    "ModelAveragedAcquisition",
    "fit_bma",
    "qLogMOCU",
    "qLogMultiObjectiveMOCU",
    "qMOCU",
    "remaining_mocu",
    "robust_action",
]

# The subpackage of each public name that is not in `acquisition`.
_SUBPACKAGES = {
    "BMAModel": "models",
    "Campaign": "campaign",
    "GPClassifier": "models",
    "fit_bma": "models",
}


def __getattr__(name: str) -> Any:
    # Names are imported on first use, so that the command's --help does not wait for PyTorch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    subpackage = _SUBPACKAGES.get(name, "acquisition")
    return getattr(import_module(f"{__name__}.{subpackage}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
