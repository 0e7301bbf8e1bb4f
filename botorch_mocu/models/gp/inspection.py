"""Queries about the structure of a BoTorch GP of any class."""

from botorch.models import MultiTaskGP
from botorch.models.model import Model, ModelList
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, _GaussianLikelihoodBase

from botorch_mocu.exceptions import UnsupportedInputError


def get_submodels(model: Model) -> list[Model]:
    """Return the models of a `ModelList`, or else `[model]`."""
    return list(model.models) if isinstance(model, ModelList) else [model]


def check_gaussian(model: Model, name: str) -> None:
    """Raise `UnsupportedInputError` unless the posterior predictive of `model` is Gaussian.

    Args:
        model: The model to check.
        name: The name of the argument, for the error message.
    """
    for submodel in get_submodels(model):
        likelihood = getattr(submodel, "likelihood", None)
        if not isinstance(submodel, Model) or not isinstance(likelihood, _GaussianLikelihoodBase):
            raise UnsupportedInputError(
                f"{name} must be a BoTorch GP with a Gaussian likelihood, got "
                f"{type(submodel).__name__} with likelihood {type(likelihood).__name__}."
            )
        if not has_linear_outcomes(submodel):
            transform = submodel.outcome_transform
            raise UnsupportedInputError(
                f"{name} is not Gaussian: its outcome transform {type(transform).__name__} is not "
                "linear. Transform train_Y yourself and use Standardize."
            )


def has_linear_outcomes(model: Model) -> bool:
    """Test whether every outcome transform in `model` is linear, unlike `Log` for example."""
    transforms = (getattr(module, "outcome_transform", None) for module in model.modules())
    return all(transform is None or transform._is_linear for transform in transforms)


def has_fixed_noise(model: Model) -> bool:
    """Test whether `model` was given `train_Yvar`."""
    return isinstance(model.likelihood, FixedNoiseGaussianLikelihood)


def count_outputs(model: Model) -> int:
    """Count the outputs. A multi-task GP takes its task as a column of `X`, so it has one."""
    return sum(
        1 if isinstance(submodel, MultiTaskGP) else submodel.num_outputs
        for submodel in get_submodels(model)
    )
