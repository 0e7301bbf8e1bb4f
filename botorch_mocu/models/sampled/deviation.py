r"""The design-specific deviation `u` in `y = f(x) + u(x) + noise`.

`u` is independent between designs and shared by replicates, and a design's value is `f + u`. Its
variance is a small nugget everywhere, and large at an outlier, so that the prediction there
follows its measurement while `f` and the neighbors do not.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.sampling.pathwise.features import FeatureMap, gen_kernel_features
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.settings import validate_input_scaling
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator import to_dense
from torch import Tensor
from torch.nn import Module

from botorch_mocu.models.ensemble.priors import BatchPrior
from botorch_mocu.models.gp.serialization import Serializable

KEY_RESOLUTION = 2**22  # Steps per unit input: far coarser than rounding, finer than any setting.
BANDWIDTH_FRACTION = 0.25  # Of the mean squared distance: about one factor of a screen.


@cache
def _get_hash_multipliers(column_count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.randint(2**62, (column_count,), generator=generator, device="cpu")
    return (2 * multipliers + 1).to(device)


def compute_design_keys(X: Tensor) -> Tensor:
    """Hash each design to a float64 that is equal for replicates.

    This is a universal multiply-shift hash, so two designs collide with probability 2^-52.

    Args:
        X: `... x d` inputs of order 1.

    Returns:
        The `...` keys.
    """
    steps = (X.detach().double() * KEY_RESOLUTION).round().long()
    return ((steps * _get_hash_multipliers(X.shape[-1], X.device)).sum(-1) >> 11).double()


class InputRoles(NamedTuple):
    """The input columns that do not fully distinguish designs.

    Attributes:
        covariate_count: The number of trailing columns in which replicates may differ.
        fidelity_columns: Designs that differ only in these have different deviations, but are the
            nearest possible neighbors.
    """

    covariate_count: int = 0
    fidelity_columns: tuple[int, ...] = ()

    def compute_keys(self, X: Tensor) -> Tensor:
        """Hash `... x d` inputs to `...` keys that are equal for replicates."""
        return compute_design_keys(X[..., : X.shape[-1] - self.covariate_count])

    def select_coordinates(self, X: Tensor) -> Tensor:
        """Select the columns of `... x d` inputs that determine the distances between designs."""
        columns = range(X.shape[-1] - self.covariate_count)
        return X[..., [j for j in columns if j not in self.fidelity_columns]]


class DeviationVariance(Serializable, Module, pickle_name="deviation_variance"):
    """The variance of `u` beyond the nugget, as a function of the design."""

    keys: Tensor
    variances: Tensor
    centers: Tensor
    neighbor_variances: Tensor
    bandwidth: Tensor

    def __init__(
        self,
        train_X: Tensor,
        variances: Tensor,
        neighbor_variances: Tensor,
        input_roles: InputRoles,
    ) -> None:
        """
        Args:
            train_X: The `n x d` measured designs.
            variances: Their `n` variances, which are 0 for inliers.
            neighbor_variances: The `n` variances that they add to unmeasured designs next to them.
                These decay with distance, and leave all means unchanged.
            input_roles: The roles of the columns.
        """
        super().__init__()
        self._input_roles: tuple = tuple(input_roles)  # Pickles without naming a class.
        keys, order = input_roles.compute_keys(train_X).sort()
        train_X = input_roles.select_coordinates(train_X)
        is_center = neighbor_variances > 0
        mean_squared_distance = 2 * train_X.var(0, correction=0).sum()
        self.register_buffer("keys", keys)
        self.register_buffer("variances", variances[order])
        self.register_buffer("centers", train_X[is_center])
        self.register_buffer("neighbor_variances", neighbor_variances[is_center])
        self.register_buffer("bandwidth", BANDWIDTH_FRACTION * mean_squared_distance)

    @property
    def input_roles(self) -> InputRoles:
        return InputRoles(*self._input_roles)

    def forward(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `...` keys and variances of `... x d` designs."""
        keys = self.input_roles.compute_keys(X)
        indices = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        unmeasured_variances = torch.zeros_like(keys)
        if len(self.centers):
            coordinates = self.input_roles.select_coordinates(X.detach()).flatten(0, -2)
            distances = torch.cdist(coordinates.double(), self.centers)
            decays = (-distances.square() / self.bandwidth).exp()
            unmeasured_variances = (decays * self.neighbor_variances).amax(-1).view_as(keys)
        is_measured = self.keys[indices] == keys
        return keys, self.variances[indices].where(is_measured, unmeasured_variances)


@dataclass(frozen=True, eq=False)
class DeviationPrior(BatchPrior):
    """`M` priors of `f + u`. An embedded point ends in its key and its variance.

    Attributes:
        base: The priors of `f`.
        deviation: The variance of `u` that the members share.
        nugget: The `M` variances that they add to it.
    """

    base: BatchPrior
    deviation: DeviationVariance
    nugget: Tensor

    def embed(self, X: Tensor) -> Tensor:
        """Map `... x d` raw inputs to `... x k` points."""
        return torch.cat([self.base.embed(X), torch.stack(self.deviation(X), -1)], -1)

    def compute_mean(self, points: Tensor) -> Tensor:
        """Compute the `M x n` means of `n x k` points."""
        return self.base.compute_mean(points[..., :-2])

    def compute_variance(self, points: Tensor) -> Tensor:
        """Compute the `M x n` variances of `n x k` points."""
        return self.base.compute_variance(points[..., :-2]) + self.nugget[:, None] + points[:, -1]

    def compute_covariance(self, row_points: Tensor, column_points: Tensor) -> Tensor:
        """Compute the `M x b x r x c` covariances of `b x r x k` and `b x c x k` points."""
        covariance = self.base.compute_covariance(row_points[..., :-2], column_points[..., :-2])
        is_same_design = row_points[..., -2, None] == column_points[..., None, :, -2]
        batch, row, column = is_same_design.nonzero(as_tuple=True)
        covariance[:, batch, row, column] += self.nugget[:, None] + row_points[batch, row, -1]
        return covariance

    def select_members(self, indices: Tensor | slice) -> Self:
        """Return the priors at `indices`."""
        return replace(self, base=self.base.select_members(indices), nugget=self.nugget[indices])


class DeviationKernel(Serializable, Kernel, pickle_name="deviation_kernel"):
    """The kernel of `f + u` for one GPyTorch model.

    Attributes:
        nugget: The variance of `u` everywhere, in raw units.
        unit: The outcome variance that standardizes the variances. Its name is a `state_dict` key.
    """

    nugget: Tensor
    unit: Tensor

    def __init__(
        self,
        base_kernel: Kernel,
        input_transform: Normalize,
        deviation: DeviationVariance,
        nugget: Tensor,
        outcome_variance: Tensor,
    ) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.input_transform = input_transform
        self.deviation = deviation
        self.register_buffer("nugget", nugget)
        self.register_buffer("unit", outcome_variance)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        """Compute the `... x n x m` covariances of `... x n x d` and `... x m x d` inputs."""
        keys, variances = self.deviation(self.input_transform.untransform(x1))
        other_keys = self.deviation.input_roles.compute_keys(self.input_transform.untransform(x2))
        variances = (variances + self.nugget) / self.unit
        if not diag:
            keys = keys.unsqueeze(-1)
            variances = variances.unsqueeze(-1)
            other_keys = other_keys.unsqueeze(-2)
        smooth_covariance = to_dense(self.base_kernel(x1, x2, diag=diag))
        return smooth_covariance + (variances * (keys == other_keys)).to(smooth_covariance)


@GenKernelFeatures.register(DeviationKernel)
def _generate_features(kernel: DeviationKernel, num_inputs: int, num_outputs: int) -> FeatureMap:
    """Generate the features of `f` alone, since prior sample paths are smooth."""
    return gen_kernel_features(kernel.base_kernel, num_inputs, num_outputs)


def add_deviation(
    gp: SingleTaskGP,
    train_X: Tensor,
    train_y: Tensor,
    deviation: DeviationVariance,
    nugget: Tensor,
    noise: Tensor,
    new_noise: Tensor,
) -> SingleTaskGP:
    """Build the GP of `f + u` that shares the mean, kernel and transforms of `gp`.

    Args:
        gp: A model of `f`, whose training data are not used.
        train_X: The `n x d` inputs.
        train_y: The `n` outcomes. They and all the variances are in raw units.
        deviation: The variance of `u` at outliers.
        nugget: The variance of `u` everywhere.
        noise: The `n` noise variances.
        new_noise: The noise variance of a new measurement.
    """
    outcome_transform = gp.outcome_transform.eval()
    input_transform = gp.input_transform
    outcome_variance = outcome_transform.stdvs.square().squeeze()
    likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(train_y))
    likelihood.noise = noise / outcome_variance  # The constructor would clamp it to 1e-6.
    kernel = DeviationKernel(gp.covar_module, input_transform, deviation, nugget, outcome_variance)
    with validate_input_scaling(False):
        model = SingleTaskGP(
            train_X,
            outcome_transform(train_y.unsqueeze(-1))[0],
            likelihood=likelihood,
            covar_module=kernel,
            mean_module=gp.mean_module,
            outcome_transform=None,
            input_transform=input_transform,
        )
    model.outcome_transform = outcome_transform
    model.register_buffer("new_noise", new_noise.clone())
    return model.eval()
