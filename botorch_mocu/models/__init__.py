"""The Bayesian model average of GPs: its fit, its posterior and its evidence."""

from botorch_mocu.models.bma import pathwise as pathwise  # Registers with BoTorch's dispatcher.
from botorch_mocu.models.bma.coefficient_posterior import coefficient_posterior
from botorch_mocu.models.bma.cross_validation import leave_one_out
from botorch_mocu.models.bma.fit import fit_bma
from botorch_mocu.models.bma.legacy_pickles import register_legacy_names
from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.classification.gp_classifier import GPClassifier
from botorch_mocu.models.gp.evidence import log_evidence
from botorch_mocu.models.gp.mixture_posterior import MixturePosterior
from botorch_mocu.models.gp.serialization import restore_module

__all__ = [
    "BMAModel",
    "GPClassifier",
    "MixturePosterior",
    "coefficient_posterior",
    "fit_bma",
    "leave_one_out",
    "log_evidence",
    "restore_module",
]

register_legacy_names()
