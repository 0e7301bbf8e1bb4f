r"""The kernel of the sampled GPs: interactions, a main effect for each feature, and slopes.

    k(x, x') = a Matérn(sum_j r_j |x_j - x'_j|^2) + sum_j (c_j k_j(x_j, x'_j) + s_j x_j x'_j) + b

The main-effect kernel `k_j` of a numeric feature is a cosine series. That of a categorical feature
is the indicator of equal levels, and two of its levels are at distance 1 in the Matérn term.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from botorch.sampling.pathwise.features import FeatureMap, gen_kernel_features
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from gpytorch.kernels import Kernel, MaternKernel
from torch import Tensor
from torch.nn import Module, Parameter

from botorch_mocu.models.ensemble.priors import Matern52
from botorch_mocu.models.gp.serialization import Serializable

NUM_COSINES = 6  # Per numeric feature. Higher frequencies carry little of the variance.
COSINE_DOMAIN_WIDTH = 1.3  # In input ranges. Above 1, main effects can have a slope at the bounds.
SPECTRAL_RATE = 5  # Gives the spectrum of a Matérn 3/2 whose lengthscale is a third of the range.
COSINE_AMPLITUDE = 1.15  # The norm of the cosine weights, for a main effect of variance near 1.
MIN_WARPING_RATE = 1e-12  # The input warping is 0 / 0 at a rate of 0.
CODE_TOLERANCE = 1e-6  # Absorbs the rounding error of normalized category codes.

#: The one-hot columns of a categorical feature, or its single column and its normalized codes.
CategoricalFeature = list[int] | tuple[int, Tensor]


class FeatureLayout(Serializable, Module, pickle_name="feature_layout"):
    """The grouping of input columns in `[-1/2, 1/2]` into features, the numeric ones first.

    With `D = feature_count`, a GP has `T = 2 D + numeric_count + 2` kernel parameters, in this
    order: the `r_j`, the `c_j`, the `s_j`, `b` and `a`. The buffer names are `state_dict` keys.

    Attributes:
        numeric: The numeric columns.
        bends: The rate of the exponential input warping of each numeric column.
        one_hot: The one-hot columns.
        coded: For each level of an integer-coded feature, the column of that feature.
        levels: The normalized code of each such level.
        coordinate_owners: For each coordinate of the Matérn term, the index of its feature.
        feature_owners: For each basis function, the index of its variance among `c_j, s_j, b`.
        first_columns: The first input column of each feature.
        relevance_weights: The `D` relative prior relevances of the features.
        parents: For a descriptor, the index of the categorical feature that it describes. For any
            other feature, the index of the feature itself.
    """

    numeric: Tensor
    bends: Tensor
    one_hot: Tensor
    coded: Tensor
    levels: Tensor
    coordinate_owners: Tensor
    feature_owners: Tensor

    def __init__(
        self,
        numeric_columns: Sequence[int],
        warping_rates: Tensor,
        categories: Sequence[CategoricalFeature],
    ) -> None:
        """
        Args:
            numeric_columns: The indices of the numeric columns.
            warping_rates: One rate for each. A positive rate stretches the low end of the column,
                and a negative rate its high end.
            categories: The categorical features.
        """
        super().__init__()
        self.numeric_count = len(numeric_columns)
        self.feature_count = len(numeric_columns) + len(categories)
        one_hot_features = []
        coded_features = []
        for index, category in enumerate(categories, self.numeric_count):
            if isinstance(category, list):
                one_hot_features.append((index, category))
            else:
                coded_features.append((index, *category))
        indicator_features = [index for index, columns in one_hot_features for _ in columns]
        indicator_features += [index for index, _, codes in coded_features for _ in codes]
        indicator_features += [index for index, _, _ in coded_features]  # For unseen codes.
        numeric_features = range(self.numeric_count)
        cosine_features = [index for index in numeric_features for _ in range(NUM_COSINES)]
        slopes_and_constant = range(self.feature_count, self.feature_count + self.numeric_count + 1)
        index_buffers = {
            "numeric": numeric_columns,
            "one_hot": [column for _, columns in one_hot_features for column in columns],
            "coded": [column for _, column, codes in coded_features for _ in codes],
            "coordinate_owners": [*numeric_features, *indicator_features],
            "feature_owners": [*cosine_features, *indicator_features, *slopes_and_constant],
        }
        device = warping_rates.device
        for name, indices in index_buffers.items():
            self.register_buffer(name, torch.tensor(indices, dtype=torch.long, device=device))
        is_warped = warping_rates.abs() > MIN_WARPING_RATE
        self.register_buffer("bends", warping_rates.where(is_warped, MIN_WARPING_RATE))
        feature_codes = [codes for _, _, codes in coded_features]
        self.register_buffer("levels", torch.cat([warping_rates[:0], *feature_codes]))
        self.first_columns = [*numeric_columns, *(category[0] for category in categories)]
        self.relevance_weights = torch.ones(self.feature_count, dtype=torch.float64, device="cpu")
        self.parents = torch.arange(self.feature_count, device="cpu")
        self._code_counts = [len(codes) for codes in feature_codes]

    @property
    def parameter_counts(self) -> list[int]:
        """The numbers of kernel parameters `r_j`, `c_j`, `s_j`, `b` and `a`."""
        return [self.feature_count, self.feature_count, self.numeric_count, 1, 1]

    def forward(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the inputs of the kernel's terms.

        Args:
            X: `... x d` inputs in `[-1/2, 1/2]`.

        Returns:
            The `... x c` coordinates of the Matérn term, and the `... x F` basis functions of the
            other terms.
        """
        rates = self.bends.to(X)
        warped = torch.expm1(-rates * (X[..., self.numeric] + 0.5)) / torch.expm1(-rates)
        indicators = [X[..., self.one_hot] + 0.5]
        if self._code_counts:
            matches = ((X[..., self.coded] - self.levels).abs() < CODE_TOLERANCE).to(X)
            indicators.append(matches)
            # All unseen codes of a feature count as one further level.
            for feature_matches in matches.split(self._code_counts, -1):
                indicators.append(1 - feature_matches.sum(-1, keepdim=True))
        basis = [
            _compute_cosine_basis(warped),
            *indicators,
            (warped - 0.5) * math.sqrt(12),
            torch.ones_like(X[..., :1]),
        ]
        coordinates = [warped - 0.5, *(indicator * math.sqrt(0.5) for indicator in indicators)]
        return torch.cat(coordinates, dim=-1), torch.cat(basis, dim=-1)

    def expand_parameters(self, kernel_parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convert kernel parameters to the fields of a `StructuredPrior`.

        Args:
            kernel_parameters: `... x T` parameters.

        Returns:
            The `...` output scales, the `... x c` inverse squared lengthscales, and the `... x F`
            variances of the basis functions' weights.
        """
        return (
            kernel_parameters[..., -1],
            kernel_parameters[..., self.coordinate_owners],
            kernel_parameters[..., self.feature_count + self.feature_owners],
        )


def _compute_cosine_basis(unit_X: Tensor) -> Tensor:
    """Map `... x k` inputs in `[0, 1]` to `... x (k NUM_COSINES)` weighted cosines."""
    orders = torch.arange(1, NUM_COSINES + 1, dtype=unit_X.dtype, device=unit_X.device)
    frequencies = math.pi / COSINE_DOMAIN_WIDTH * orders
    amplitudes = 1 / (SPECTRAL_RATE**2 + frequencies.square())
    positions = (unit_X + (COSINE_DOMAIN_WIDTH - 1) / 2).clamp(0, COSINE_DOMAIN_WIDTH)
    cosines = (positions.unsqueeze(-1) * frequencies).cos()
    return (cosines * (COSINE_AMPLITUDE * amplitudes / amplitudes.norm())).flatten(-2)


class SampledKernel(Serializable, Kernel, pickle_name="sampled_kernel"):
    """The GPyTorch kernel of one sampled GP, parameterized by the logs of its hyperparameters."""

    def __init__(self, layout: FeatureLayout, hyperparameters: Tensor) -> None:
        """
        Args:
            layout: The features.
            hyperparameters: The `T` kernel parameters, in the order of `layout`.
        """
        super().__init__()
        self.layout = layout
        self.register_parameter("log_values", Parameter(hyperparameters.log()))

    @property
    def hyperparameters(self) -> Tensor:
        """The `T` kernel parameters."""
        return self.log_values.exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        """Compute the `... x n x m` covariances of `... x n x d` and `... x m x d` inputs."""
        output_scale, inverse_squared_lengthscales, basis_variances = self.layout.expand_parameters(
            self.hyperparameters
        )
        coordinates1, basis1 = self.layout(x1)
        coordinates2, basis2 = self.layout(x2)
        coordinates1 = coordinates1 * inverse_squared_lengthscales.sqrt()
        coordinates2 = coordinates2 * inverse_squared_lengthscales.sqrt()
        basis1 = basis1 * basis_variances
        if diag:
            squared_distances = (coordinates1 - coordinates2).square().sum(-1)
            basis_term = (basis1 * basis2).sum(-1)
        else:
            squared_distances = self.covar_dist(coordinates1, coordinates2, square_dist=True)
            basis_term = basis1 @ basis2.mT
        return output_scale * Matern52.apply(5 * squared_distances) + basis_term


class _SampledKernelFeatureMap(FeatureMap):
    """Random Fourier features of the Matérn term, and the exact features of the other terms."""

    batch_shape = torch.Size()
    input_transform = None
    output_transform = None

    @torch.no_grad()
    def __init__(self, kernel: SampledKernel, fourier_count: int) -> None:
        super().__init__()
        self.layout = kernel.layout
        output_scale, inverse_squared_lengthscales, basis_variances = self.layout.expand_parameters(
            kernel.hyperparameters
        )
        coordinate_count = len(inverse_squared_lengthscales)
        matern = MaternKernel(ard_num_dims=coordinate_count).to(inverse_squared_lengthscales)
        self.coordinate_factors = inverse_squared_lengthscales.sqrt() * matern.lengthscale[0]
        self.matern_sd = output_scale.sqrt()
        self.basis_sds = basis_variances.sqrt()
        self.fourier_map = gen_kernel_features(
            matern, num_inputs=coordinate_count, num_outputs=fourier_count
        )
        self.num_outputs = fourier_count + len(basis_variances)

    def forward(self, x: Tensor) -> Tensor:
        """Map `... x d` inputs to `... x num_outputs` features."""
        coordinates, basis = self.layout(x)
        fourier_features = self.fourier_map(coordinates * self.coordinate_factors)
        return torch.cat([self.matern_sd * fourier_features, self.basis_sds * basis], dim=-1)


@GenKernelFeatures.register(SampledKernel)
def _generate_features(kernel: SampledKernel, num_inputs: int, num_outputs: int) -> FeatureMap:
    return _SampledKernelFeatureMap(kernel, num_outputs)
