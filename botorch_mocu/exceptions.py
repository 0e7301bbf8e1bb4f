"""Errors and warnings. Each error also subclasses the corresponding BoTorch type."""

from botorch.exceptions import InputDataError, OptimizationWarning, UnsupportedError


class InputError(InputDataError, ValueError):
    """An argument or a table cell is invalid. The message names it.

    Attributes:
        messages: One message for each problem. `str(error)` joins them with newlines.
    """

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages: tuple[str, ...] = messages

    def __str__(self) -> str:
        return "\n".join(map(str, self.messages))


class UnsupportedInputError(UnsupportedError, InputError):
    """A model or an option is valid in BoTorch, but would give an incorrect result here."""


class NotGaussianError(UnsupportedInputError, AttributeError):
    """An attribute of a single Gaussian was requested from a Gaussian mixture."""


class NotLinearError(UnsupportedInputError):
    """An objective or a constraint is not an affine function of the outputs."""


class InputWarning(UserWarning):
    """A table or a saved campaign was interpreted in a way that the user should verify."""


class MemberFitWarning(OptimizationWarning):
    """A member of a model average failed to fit and was excluded."""


class KnowledgeWarning(OptimizationWarning):
    """Knowledge statements conflict, or the optimization of their prior did not converge."""
