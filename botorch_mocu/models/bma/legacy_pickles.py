"""Migration of whole-model pickles from release 0.3.0 and earlier, which contain import paths.

Later pickles contain registry names instead (see `gp.serialization`), so these tables never grow.
"""

import sys
from types import ModuleType

from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.classification.ep import EPClassifier
from botorch_mocu.models.classification.gp_classifier import CenteredFeatureMap, GPClassifier
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.exact_gps import ExactGPBatch
from botorch_mocu.models.ensemble.priors import StructuredPrior
from botorch_mocu.models.gp.feature_kernels import MainEffectsKernel, ResponseSurfaceKernel
from botorch_mocu.models.gp.map_fit import get_kernel_variance, set_kernel_variance
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.models.informed.coefficients import CoefficientTransform
from botorch_mocu.models.informed.formula import FormulaKernel, FormulaMean, UncertainFormula
from botorch_mocu.models.informed.gp import evaluate_linear_trend
from botorch_mocu.models.informed.raw_units import evaluate_in_raw_units
from botorch_mocu.models.sampled.kernel import FeatureLayout, SampledKernel

#: For each old module of `botorch_mocu`, the current object for each old name.
LEGACY_NAMES: dict[str, dict[str, object]] = {
    "campaign.knowledge": {"_call": evaluate_in_raw_units},
    "models.bma": {"BMAModel": BMAModel},
    "models.classifier": {"Classifier": EPClassifier},
    "models.coefficients": {"Coefficients": CoefficientTransform},
    "models.drawn_kernel": {"DrawnKernel": SampledKernel, "Layout": FeatureLayout},
    "models.ensemble": {"Ensemble": Ensemble},
    "models.formula": {
        "FormulaKernel": FormulaKernel,
        "FormulaMean": FormulaMean,
        "UncertainFormula": UncertainFormula,
    },
    "models.gp_classifier": {"GPClassifier": GPClassifier, "_Centered": CenteredFeatureMap},
    "models.informed_gp": {"_plane": evaluate_linear_trend},
    "models.priors": {"FoldedPrior": StructuredPrior},
    "models.processes": {"ExactProcesses": ExactGPBatch},
    "models.standard_gp": {"_variance": get_kernel_variance, "_set_variance": set_kernel_variance},
    "models.trends": {
        "MainEffectsKernel": MainEffectsKernel,
        "ResponseSurfaceKernel": ResponseSurfaceKernel,
    },
}

#: For each class, the current name of each old instance attribute.
LEGACY_ATTRIBUTES: dict[type[Serializable], dict[str, str]] = {
    CenteredFeatureMap: {"_middle": "_midpoint"},
    Ensemble: {"parts": "gp_batches", "group": "weight_group", "power": "evidence_power"},
    EPClassifier: {"mishaps": "label_noise_rate"},
    ExactGPBatch: {"data": "train_points", "outcomes": "train_y", "whitener": "inverse_cholesky"},
    FeatureLayout: {
        "n": "numeric_count",
        "d": "feature_count",
        "shares": "relevance_weights",
        "_sizes": "_code_counts",
    },
    StructuredPrior: {
        "describe": "featurize",
        "level": "mean_constant",
        "scale": "output_scale",
        "relevance": "inverse_squared_lengthscales",
        "variances": "feature_variances",
        "tilts": "mean_slopes",
    },
    UncertainFormula: {"linear": "linear_indices", "is_stated": "is_user_defined"},
}


def register_legacy_names() -> None:
    """Make the old import paths resolvable by `pickle`, and the old attribute names loadable."""
    for relative_name, objects in LEGACY_NAMES.items():
        module_name = f"botorch_mocu.{relative_name}"
        # `models.bma` and `models.ensemble` are now packages, and are already imported.
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        vars(module).update(objects)
    for serializable_class, attribute_by_key in LEGACY_ATTRIBUTES.items():
        serializable_class.register_legacy_keys(attribute_by_key)
