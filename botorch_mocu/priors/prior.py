"""A GPyTorch prior whose only state is its buffers."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.priors import Prior
from torch import Tensor, distributions

from botorch_mocu.priors.normal_wishart import NormalWishart

_DISTRIBUTION_BY_KIND: dict[str, Callable[..., distributions.Distribution]] = {
    "normal": distributions.Normal,
    "multivariate-normal": distributions.MultivariateNormal,
    "log-normal": distributions.LogNormal,
    "gamma": distributions.Gamma,
    "beta": distributions.Beta,
    "dirichlet": distributions.Dirichlet,
    "normal-wishart": NormalWishart,
}


def _delegate_property(name: str) -> property:
    return property(lambda self: getattr(self.distribution, name))


class MKDIPrior(Prior):
    """A prior that builds its distribution from its buffers on every call.

    So it always follows `load_state_dict` and `to`. The buffers have the names of the PyTorch
    distribution's arguments, such as `loc` and `scale`.
    """

    arg_constraints: dict[str, distributions.constraints.Constraint] = {}
    has_rsample = True

    def __init__(self, kind: str, **parameters: Tensor) -> None:
        distribution = build_distribution(kind, parameters)
        super().__init__(distribution.batch_shape, distribution.event_shape, validate_args=False)
        self.kind = kind
        for name, value in parameters.items():
            self.register_buffer(name, value.detach().clone())

    @property
    def distribution(self) -> distributions.Distribution:
        """The prior as a plain PyTorch distribution."""
        return build_distribution(self.kind, dict(self.named_buffers()))

    mean = _delegate_property("mean")
    mode = _delegate_property("mode")
    variance = _delegate_property("variance")
    stddev = _delegate_property("stddev")
    support = _delegate_property("support")
    entropy = _delegate_property("entropy")
    cdf = _delegate_property("cdf")
    icdf = _delegate_property("icdf")
    covariance_matrix = _delegate_property("covariance_matrix")

    def log_prob(self, x: Tensor) -> Tensor:
        """Compute the log densities of values of shape `... x batch_shape x event_shape`."""
        return self.distribution.log_prob(x)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draw `sample_shape x batch_shape x event_shape` reparameterized samples."""
        return self.distribution.rsample(torch.Size(sample_shape))

    def expand(self, batch_shape: Any) -> MKDIPrior:
        """Return independent copies of the prior, for a parameter with that `batch_shape`."""
        batch_ndim = len(self.batch_shape)
        parameters = {
            name: value.expand(*batch_shape, *value.shape[batch_ndim:])
            for name, value in self.named_buffers()
        }
        return MKDIPrior(self.kind, **parameters)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value.tolist()}" for name, value in self.named_buffers())
        return f"MKDIPrior({self.kind!r}, {values})"


def build_distribution(kind: str, parameters: dict[str, Tensor]) -> Any:
    """Build the distribution of that `kind`, without PyTorch's slow argument checks."""
    options = {} if kind == "normal-wishart" else {"validate_args": False}
    return _DISTRIBUTION_BY_KIND[kind](**parameters, **options)
