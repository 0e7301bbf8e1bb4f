"""The expected gain of experiments: the MOCU that they are expected to remove."""

from botorch_mocu.acquisition.gain.estimator import Experiments, GainEstimator
from botorch_mocu.acquisition.gain.lookahead import LookAheadEstimator
from botorch_mocu.acquisition.gain.nested_sampling import NestedSamplingEstimator
from botorch_mocu.acquisition.gain.nonlinear_decision import NonlinearDecision
from botorch_mocu.acquisition.gain.worst_case import WorstCaseEstimator

__all__ = [
    "Experiments",
    "GainEstimator",
    "LookAheadEstimator",
    "NestedSamplingEstimator",
    "NonlinearDecision",
    "WorstCaseEstimator",
]
