"""Recognition of the GPyTorch kernels that a `StructuredPrior` can represent."""

from dataclasses import dataclass
from typing import NamedTuple

from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    LinearKernel,
    MaternKernel,
    RBFKernel,
    ScaleKernel,
)
from gpytorch.means import ConstantMean
from torch import Tensor

from botorch_mocu.models.ensemble.priors import Featurizer
from botorch_mocu.models.gp.feature_kernels import FeatureKernel
from botorch_mocu.models.sampled.kernel import SampledKernel


class KernelStructure(NamedTuple):
    """One GP's parameters of a `StructuredPrior`, for its transformed inputs and outcomes."""

    batch_key: tuple  # GPs with equal keys can be stacked into one prior.
    featurize: Featurizer
    is_rbf: bool
    output_scale: Tensor  # scalar
    inverse_squared_lengthscales: Tensor  # c
    feature_variances: Tensor  # F


@dataclass(frozen=True, eq=False)
class _TrendFeaturizer:
    """Centers the inputs, so that squared distances do not cancel, and adds trend features."""

    origin: Tensor
    trend_class: type[LinearKernel] | None
    trend_columns: list[int]

    def __call__(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Map `... x d` inputs to `... x d` coordinates and `... x F` features."""
        features = X[..., self.trend_columns]
        if self.trend_class is not None and issubclass(self.trend_class, FeatureKernel):
            features = self.trend_class.compute_features(features)
        return X - self.origin, features


def extract_kernel_structure(gp: SingleTaskGP) -> KernelStructure | None:
    """Decompose a GP into a constant mean, a stationary term and an optional linear trend.

    Args:
        gp: A single-output GP in eval mode.

    Returns:
        The structure, or None if its mean or kernel has another form.
    """
    kernel = gp.covar_module
    if type(gp.mean_module) is not ConstantMean or kernel.batch_shape:
        return None
    train_X = gp.train_inputs[0].double()
    data_key = _compute_data_key(gp, train_X)
    if type(kernel) is SampledKernel:
        layout = kernel.layout
        layout_key = _compute_tensor_key(*layout.state_dict().values())
        parameters = layout.expand_parameters(kernel.hyperparameters.double())
        return KernelStructure((*data_key, layout_key), layout, False, *parameters)

    trend = None
    if type(kernel) is AdditiveKernel and len(kernel.kernels) == 2 and kernel.active_dims is None:
        kernel, trend = kernel.kernels
        if type(trend) is not LinearKernel and not isinstance(trend, FeatureKernel):
            return None
    d = train_X.shape[1]
    columns = _get_active_columns(kernel, d)
    output_scale = train_X.new_ones(())
    if type(kernel) is ScaleKernel:
        output_scale = kernel.outputscale.double().view(())
        kernel = kernel.base_kernel
    is_rbf = type(kernel) is RBFKernel
    if not (is_rbf or (type(kernel) is MaternKernel and kernel.nu == 2.5)):
        return None
    active_inverse_squares = kernel.lengthscale.double().flatten().pow(-2).expand(len(columns))
    inverse_squared_lengthscales = train_X.new_zeros(d).index_add(
        0, train_X.new_tensor(columns).long(), active_inverse_squares
    )
    if trend is None:
        featurize = _TrendFeaturizer(train_X.mean(0), None, [])
        feature_variances = train_X.new_zeros(0)
    else:
        featurize = _TrendFeaturizer(train_X.mean(0), type(trend), _get_active_columns(trend, d))
        feature_count = featurize(train_X[:1])[1].shape[1]
        feature_variances = trend.variance.double().flatten().expand(feature_count)
    batch_key = (*data_key, is_rbf, featurize.trend_class, tuple(featurize.trend_columns))
    return KernelStructure(
        batch_key, featurize, is_rbf, output_scale, inverse_squared_lengthscales, feature_variances
    )


def _get_active_columns(kernel: Kernel, d: int) -> list[int]:
    """Return the non-negative indices of the columns, among `d`, that `kernel` uses."""
    columns = list(range(d))
    return columns if kernel.active_dims is None else [columns[i] for i in kernel.active_dims]


def _compute_data_key(gp: SingleTaskGP, train_X: Tensor) -> tuple:
    """Compute a key that is equal for GPs with the same `n x d` inputs and input transform."""
    transform = getattr(gp, "input_transform", None)
    if transform is not None and type(transform) is Normalize:
        return _compute_tensor_key(train_X, *transform.state_dict().values()), None
    # The state of another transform may not determine its behavior, so compare identities.
    return _compute_tensor_key(train_X), None if transform is None else id(transform)


def _compute_tensor_key(*tensors: Tensor) -> tuple:
    """Compute a key that is equal for tensors with the same shapes and contents."""
    return tuple((tensor.shape, tensor.cpu().numpy().tobytes()) for tensor in tensors)
