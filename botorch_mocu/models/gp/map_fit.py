"""Construction of a `SingleTaskGP` at the maximum a posteriori (MAP) hyperparameters."""

from botorch.models import SingleTaskGP
from botorch.settings import validate_input_scaling
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from botorch_mocu.models.gp.feature_kernels import FeatureKernel
from botorch_mocu.models.gp.map_objective import NegativeLogPosterior
from botorch_mocu.models.gp.serialization import serializable_function
from botorch_mocu.models.gp.specs import GPSpec, KernelName, LogNormalSpec, get_gp_spec
from botorch_mocu.models.gp.transforms import build_transforms


def fit_map_gp(
    X: Tensor,
    Y: Tensor,
    Yvar: Tensor | None,
    bounds: Tensor,
    columns: list[int],
    kernel_name: KernelName,
) -> SingleTaskGP:
    """Fit a GP with the objective that `fit_gpytorch_mll` has on the returned model.

    Args:
        X: The `n x d` inputs. All tensors are float64.
        Y: The `n x 1` outcomes.
        Yvar: Their `n x 1` noise variances, or None to infer the noise.
        bounds: The `2 x d` range of the inputs.
        columns: The indices of the inputs that the kernel uses.
        kernel_name: The kernel and its hyperpriors.

    Returns:
        The fitted GP, in eval mode. It takes all `d` inputs.
    """
    input_transform, outcome_transform, input_count, Yvar = build_transforms(
        X, Y, Yvar, bounds, columns
    )
    targets, noise = outcome_transform(Y, Yvar)
    spec = get_gp_spec(kernel_name, input_count)
    unit_X = input_transform(X)
    trend_columns = columns
    if spec.trend is None:
        trend_features = None
    elif issubclass(spec.trend.kernel_class, FeatureKernel):
        # The features of a constant column are nonzero, and would change the fit.
        trend_columns = [i for i in columns if bounds[1, i] > bounds[0, i]] or columns
        trend_features = spec.trend.kernel_class.compute_features(unit_X[:, trend_columns])
    else:
        trend_features = unit_X[:, columns]
    objective = NegativeLogPosterior(unit_X[:, columns], trend_features, targets[:, 0], noise, spec)
    mean_constant, hyperparameters = objective.find_map_estimate()
    lengthscales = hyperparameters[: len(columns)]
    variances = hyperparameters[len(columns) :]
    kernel = _build_kernel(spec, columns, trend_columns, lengthscales, variances)
    likelihood = None
    if Yvar is None:
        likelihood = GaussianLikelihood(**_build_prior_options("noise", spec.noise, X)).to(X)
        likelihood.noise_covar.raw_noise.data.copy_(variances[-1])
    with validate_input_scaling(False):
        gp = SingleTaskGP(
            X,
            Y,
            Yvar,
            likelihood=likelihood,
            covar_module=kernel,
            outcome_transform=outcome_transform,
            input_transform=input_transform,
        )
    gp.mean_module.raw_constant.data.copy_(mean_constant)
    return gp.eval()


def _build_prior_options(name: str, spec: LogNormalSpec, like: Tensor) -> dict[str, object]:
    """Build GPyTorch's `<name>_prior` and `<name>_constraint` keywords, in the dtype of `like`."""
    # Priors made from Python floats stay float32 internally, and then ignore `load_state_dict`.
    prior = LogNormalPrior(like.new_tensor(spec.log_mean), like.new_tensor(spec.log_sd))
    constraint = GreaterThan(spec.lower_bound, transform=None, initial_value=prior.mode)
    return {f"{name}_prior": prior, f"{name}_constraint": constraint}


def _build_kernel(
    spec: GPSpec,
    columns: list[int],
    trend_columns: list[int],
    lengthscales: Tensor,
    variances: Tensor,
) -> Kernel:
    """Build the kernel of `spec` with fitted hyperparameters.

    Args:
        spec: The kernel structure and hyperpriors.
        columns: The `k` inputs of the stationary term.
        trend_columns: The inputs of the trend.
        lengthscales: The `k` lengthscales.
        variances: A vector that starts with the output scale and the trend variance, if any.
    """
    kernel_class = RBFKernel if spec.is_rbf else MaternKernel
    options = _build_prior_options("lengthscale", spec.lengthscale, lengthscales)
    kernel = kernel_class(ard_num_dims=len(columns), active_dims=columns, **options)
    kernel = kernel.to(lengthscales)
    kernel.raw_lengthscale.data.copy_(lengthscales)
    if spec.outputscale is not None:
        options = _build_prior_options("outputscale", spec.outputscale, lengthscales)
        kernel = ScaleKernel(kernel, **options).to(lengthscales)
        kernel.raw_outputscale.data.copy_(variances[0])
    if spec.trend is not None:
        options = _build_prior_options("variance", spec.trend.variance, lengthscales)
        trend = spec.trend.kernel_class(active_dims=trend_columns, **options).to(lengthscales)
        trend.raw_variance.data.copy_(variances[1])
        # GPyTorch registers this prior with lambdas, which `torch.save` cannot pickle.
        trend.register_prior(
            "variance_prior", trend.variance_prior, get_kernel_variance, set_kernel_variance
        )
        kernel = kernel + trend
    return kernel


@serializable_function("get_kernel_variance")
def get_kernel_variance(kernel: Kernel) -> Tensor:
    """Return the `1 x 1` variance of a linear kernel."""
    return kernel.variance


@serializable_function("set_kernel_variance")
def set_kernel_variance(kernel: Kernel, value: Tensor) -> None:
    """Set the `1 x 1` variance of a linear kernel."""
    kernel.variance = value
