"""Validation of the members of a model average."""

from collections.abc import Sequence

from botorch.models.model import Model
from botorch.utils.transforms import is_ensemble
from torch import Tensor

from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.models.gp.evidence import get_training_outcomes
from botorch_mocu.models.gp.inspection import check_gaussian, count_outputs
from botorch_mocu.models.gp.splitting import split_outputs

# Relative to the largest outcome. It allows the rounding error of a float32 outcome transform.
OUTCOME_TOLERANCE = 1e-5


def check_members(models: Sequence[Model]) -> None:
    """Raise `InputError` unless `models` are Gaussian GPs with equal output and batch shapes."""
    for i, model in enumerate(models):
        check_gaussian(model, f"models[{i}]")
        if is_ensemble(model):
            raise UnsupportedInputError(
                f"models[{i}] is itself an ensemble; use it directly, without BMAModel."
            )
        shape = (count_outputs(model), tuple(model.batch_shape))
        expected_shape = (count_outputs(models[0]), tuple(models[0].batch_shape))
        if shape != expected_shape:
            raise InputError(
                f"models[{i}] has (outputs, batch shape) {shape}, but models[0] has "
                f"{expected_shape}."
            )


def check_same_outcomes(models: Sequence[Model]) -> None:
    """Raise `InputError` unless `models` share their training outcomes, in any row order."""
    outcomes_by_model = [_get_sorted_outcomes(model) for model in models]
    for i, outcomes in enumerate(outcomes_by_model):
        for y, expected_y in zip(outcomes, outcomes_by_model[0], strict=True):
            tolerance = OUTCOME_TOLERANCE * expected_y.abs().max()
            if y.shape != expected_y.shape or (y - expected_y).abs().max() > tolerance:
                raise InputError(
                    f"models[{i}] was trained on other outcomes than models[0], so their evidence "
                    "cannot be compared. Pass weights instead."
                )


def _get_sorted_outcomes(model: Model) -> list[Tensor]:
    """Return the `n` sorted raw training outcomes of each output."""
    outcomes = (get_training_outcomes(gp)[0] for gp in split_outputs(model))
    return [Y.double().flatten().sort().values for Y in outcomes]
