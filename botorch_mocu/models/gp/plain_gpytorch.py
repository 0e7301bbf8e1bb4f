"""An adapter that gives a plain GPyTorch `ExactGP` the interface of a BoTorch model."""

from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin, Model
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.gp.copying import copy_module


class ExactGPAdapter(ExactGP, GPyTorchModel, FantasizeMixin):
    """A BoTorch model with the data, prior and likelihood of a copy of a single-output GP."""

    _num_outputs = 1

    def __init__(self, gp: ExactGP) -> None:
        gp = copy_module(gp).train()  # Training mode drops the copy's prediction caches.
        if gp.train_targets is None or gp.train_targets.ndim != 1 or len(gp.train_inputs) != 1:
            raise UnsupportedInputError(
                f"{type(gp).__name__} must have one tensor of training inputs and one output, or "
                "inherit from botorch.models.gpytorch.GPyTorchModel."
            )
        super().__init__(gp.train_inputs, gp.train_targets, gp.likelihood)
        self.gp = gp

    def forward(self, X: Tensor) -> MultivariateNormal:
        """Compute the prior at `... x n x d` inputs."""
        return self.gp.forward(X)


def adapt_plain_gp(model: Model | ExactGP) -> Model:
    """Wrap an `ExactGP` that is not a BoTorch model, and return any other model unchanged."""
    is_plain = isinstance(model, ExactGP) and not isinstance(model, Model)
    return ExactGPAdapter(model) if is_plain else model
