"""Conversion of a problem's prior to a canonical form, and sampling from it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from scipy.special import roots_hermitenorm
from torch import Tensor
from torch.distributions import Distribution

from botorch_mocu.decision.outcomes import compute_log_density, has_discrete_support
from botorch_mocu.exceptions import InputError

# Gauss-Hermite nodes per parameter. Higher orders reach tails where `icdf` loses precision.
_MAX_NODES_PER_PARAMETER = 15
# Keeps an exact integer root, such as 125^(1/3), from rounding down.
_ROOT_TOLERANCE = 1e-9


class ProductPrior(Distribution):
    """The product of independent priors. A model concatenates their flattened parameters.

    Attributes:
        factors: The independent priors.
        is_discrete: For each of the `p` parameters, whether its support is discrete.
    """

    arg_constraints: dict[str, Any] = {}
    support = None  # type: ignore[assignment]

    def __init__(self, factors: Sequence[Distribution]) -> None:
        if not factors or not all(hasattr(factor, "log_prob") for factor in factors):
            raise InputError("prior must be a distribution, a list of them, or a K x p tensor.")
        self.factors = list(factors)
        self._shapes = [factor.batch_shape + factor.event_shape for factor in factors]
        self._sizes = [shape.numel() for shape in self._shapes]
        self.is_discrete = [
            has_discrete_support(factor)
            for factor, size in zip(factors, self._sizes, strict=True)
            for _ in range(size)
        ]
        super().__init__(torch.Size(), torch.Size([sum(self._sizes)]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draw `sample_shape x p` models in float64."""
        blocks = [factor.sample(sample_shape).reshape(*sample_shape, -1) for factor in self.factors]
        return torch.cat([block.double() for block in blocks], dim=-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the `n` log densities of `n x p` models, with `-inf` outside the support."""
        n = len(value)
        blocks = value.split(self._sizes, -1)
        terms = [
            compute_log_density(factor, block.reshape(n, *shape)).reshape(n, -1).sum(-1)
            for factor, shape, block in zip(self.factors, self._shapes, blocks, strict=True)
        ]
        return reduce(torch.add, terms)

    def build_quadrature_grid(self, max_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Build a tensor-product Gauss-Hermite grid. A finite support is enumerated instead.

        Args:
            max_size: The budget of grid points: each axis gets `max_size^(1/p)` nodes at most.
            device: The device of the nodes.

        Returns:
            The `K x p` models and their `K` unnormalised weights.
        """
        num_nodes = int(max_size ** (1 / len(self.factors)) + _ROOT_TOLERANCE)
        if set(self._sizes) != {1} or num_nodes < 2:
            raise InputError(
                "reveals_unknowns requires one scalar prior per parameter and num_samples >= 2^p, "
                f"got priors of sizes {self._sizes} and num_samples={max_size}."
            )
        normal_nodes, normal_weights = (
            torch.tensor(array, device=device)
            for array in roots_hermitenorm(min(num_nodes, _MAX_NODES_PER_PARAMETER))
        )
        axes = []
        axis_weights = []
        for factor in self.factors:
            if factor.has_enumerate_support:
                values = factor.enumerate_support().flatten().double()
                axes.append(values)
                axis_weights.append(compute_log_density(factor, values).exp().flatten().double())
            else:
                axes.append(factor.icdf(torch.special.ndtr(normal_nodes)).flatten())
                axis_weights.append(normal_weights)
        models = torch.cartesian_prod(*axes).view(-1, len(axes))
        return models, reduce(torch.kron, axis_weights)


def as_prior(prior: Any) -> ProductPrior | Tensor:
    """Convert `DesignProblem.prior` to one distribution, unless it is a `K x p` tensor."""
    if isinstance(prior, Tensor):
        return prior
    return ProductPrior(prior if isinstance(prior, list | tuple) else [prior])


def draw_models(prior: ProductPrior | Tensor, n: int) -> Tensor:
    """Draw `n x p` models from a distribution or a `K x p` tensor, with the global generator."""
    if isinstance(prior, Tensor):
        return prior[torch.randint(len(prior), (n,), device=prior.device)]
    return prior.sample(torch.Size([n]))
