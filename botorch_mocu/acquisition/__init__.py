"""BoTorch acquisition functions, built on `actions.Decision` and `gain.GainEstimator`."""

from botorch_mocu.acquisition import ax as ax  # registers the classes with BoTorch and Ax
from botorch_mocu.acquisition.averaged import ModelAveragedAcquisition
from botorch_mocu.acquisition.classification import ClassifierMOCU
from botorch_mocu.acquisition.design import DesignMOCU, LogDesignMOCU
from botorch_mocu.acquisition.mocu import MOCU, LogMOCU, qLogMOCU, qMOCU
from botorch_mocu.acquisition.multi_objective import qLogMultiObjectiveMOCU
from botorch_mocu.acquisition.options import DecisionOptions
from botorch_mocu.acquisition.robust import remaining_mocu, robust_action

__all__ = [
    "MOCU",
    "ClassifierMOCU",
    "DecisionOptions",
    "DesignMOCU",
    "LogDesignMOCU",
    "LogMOCU",
    "ModelAveragedAcquisition",
    "qLogMOCU",
    "qLogMultiObjectiveMOCU",
    "qMOCU",
    "remaining_mocu",
    "robust_action",
]
