"""A binary GP classifier, as a BoTorch model."""

import math
from copy import copy
from functools import cached_property
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.models.classification.ep import MAX_LABEL_COUNT, EPClassifier, fit_ep_classifier
from botorch_mocu.models.ensemble.priors import StructuredPrior
from botorch_mocu.models.gp.mixture_posterior import MixturePosterior
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.models.gp.transforms import compute_center_and_span
from botorch_mocu.numerics.sampling import draw_sobol
from botorch_mocu.support.checks import check_bounds, check_matrix

NUM_PRIOR_SAMPLES = 64  # Each costs one run of expectation propagation.
# In diagonals of the unit cube. Shorter ones need more labels than labs have.
MIN_LENGTHSCALE = 0.06
LENGTHSCALE_RANGE_RATIO = 15  # The longest gives a nearly linear class boundary.
MIN_ANISOTROPY_SD = 0.15  # Of the log lengthscales. Half of the samples are nearly isotropic.
EXTRA_ANISOTROPY_SD = 0.6  # Added for the other half, which can ignore some inputs.
MAX_LATENT_SD = 12  # From 1, where labels are very noisy, to a sharp class boundary.
CONSTANT_VARIANCE_FRACTION = 0.25  # Of the output scale. It allows for unbalanced classes.
JITTER = 1e-8  # Keeps the joint posterior of repeated inputs positive definite.
STATE_KEYS = "train_X", "train_Y", "bounds", "output_scale", "inverse_squared_lengthscales"


class CenteredFeatureMap(Serializable, pickle_name="centered_feature_map"):
    """The featurization of a GP with a Matérn term and a constant term."""

    def __init__(self, bounds: Tensor) -> None:
        self._midpoint, self._span = compute_center_and_span(bounds)

    def __call__(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Map `... x d` inputs to `... x d` normalized coordinates and a `... x 1` constant."""
        return (X - self._midpoint) / self._span, torch.ones_like(X[..., :1])


class GPClassifier(Serializable, Model, pickle_name="gp_classifier"):
    r"""A label is 1 where a latent function, plus standard normal noise, is positive.

    The function is an average of Matérn 5/2 GPs, whose lengthscales and output scales are sampled
    and then weighted by their evidence. Expectation propagation gives their posteriors.

    The `state_dict` holds the training data, the bounds and the sampled hyperparameters. Loading it
    replaces all of them, and repeats the deterministic fit.

    Example:
        >>> model = GPClassifier(train_X, train_Y, bounds)
        >>> model.probability(test_X)
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        bounds: Tensor | None = None,
        *,
        lengthscale: float | None = None,
        steepness: float | None = None,
    ) -> None:
        r"""
        Args:
            train_X: An `n x d` tensor of inputs.
            train_Y: Their `n x 1` labels, 0 or 1.
            bounds: The `2 x d` range of the inputs. By default, that of `train_X`.
            lengthscale: Fixes the lengthscale, as a fraction of each input's range.
            steepness: Fixes the latent function's standard deviation. At 1 labels are very noisy,
                and at 10 class boundaries are sharp.
        """
        super().__init__()
        X = check_matrix("train_X", train_X)
        d = X.shape[1]
        self.bounds = torch.stack(X.aminmax(dim=0)) if bounds is None else check_bounds(bounds, d)
        for name, value in {"lengthscale": lengthscale, "steepness": steepness}.items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive and finite, got {value!r}.")
        prior = _build_prior(self.bounds, *_sample_hyperparameters(X, lengthscale, steepness))
        self._fit_labels(prior, X, train_Y)

    @cached_property
    def classifier(self) -> EPClassifier:
        """The fitted members. Copies and pickles omit them, and refit on first use."""
        return _fit_without_label_noise(self._prior, self.train_X, self.train_Y)

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def probability(self, X: Tensor) -> Tensor:
        """Compute the `...` probabilities of the label 1 at `... x d` inputs."""
        flat_X = X.reshape(-1, X.shape[-1])
        check_matrix("X", flat_X, self.train_X.shape[1])
        log_probabilities = self.classifier.compute_log_probability(flat_X.double())
        return log_probabilities.exp().view(X.shape[:-1]).to(X.dtype)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> MixturePosterior:
        """Compute the posterior of the latent function.

        Args:
            X: `batch x q x d` inputs.
            output_indices: Ignored, since there is one output.
            observation_noise: Must be False.
            posterior_transform: Must be None.

        Returns:
            A mixture of Gaussians with event shape `batch x q x 1`.
        """
        if observation_noise is not False or posterior_transform is not None:
            raise UnsupportedInputError(
                "A classifier's posterior is that of its latent function, so observation_noise "
                "and posterior_transform are not supported."
            )
        ensemble = self.classifier.ensemble
        *batch_shape, q, d = X.shape
        latent = ensemble.predict_members(X.double().reshape(-1, q, d))
        covariances = latent.compute_covariance(latent) + JITTER * torch.eye(q).to(latent.mean)
        members = []
        for mean, covariance in zip(latent.mean, covariances, strict=True):
            operator = to_linear_operator(covariance.reshape(*batch_shape, q, q))
            distribution = MultivariateNormal(mean.view(*batch_shape, q), operator)
            members.append(GPyTorchPosterior(distribution))
        return MixturePosterior(members, ensemble.log_weights[None], X.dtype)

    def condition_on_observations(self, X: Tensor, Y: Tensor) -> Self:
        """Return a model with further labels, whose members are selected again from the prior.

        Args:
            X: The `n x d` new inputs.
            Y: Their `n x 1` labels.
        """
        all_X = torch.cat([self.train_X, check_matrix("X", X, self.train_X.shape[1])])
        model = copy(self)
        model._fit_labels(self._prior, all_X, torch.cat([self.train_Y, Y.double()]))
        return model

    def _fit_labels(self, prior: StructuredPrior, X: Tensor, Y: Tensor) -> None:
        """Validate the `n x 1` labels `Y`, and fit `prior` to them at the `n x d` inputs `X`."""
        Y = check_matrix("train_Y", Y.double() if isinstance(Y, Tensor) else Y, 1)
        if len(X) != len(Y):
            raise InputError(f"train_X has {len(X)} rows, but train_Y has {len(Y)}.")
        is_invalid = (Y != 0) & (Y != 1)
        if is_invalid.any():
            row = int(is_invalid.nonzero()[0, 0])
            raise InputError(f"train_Y must be 0 or 1, but row {row} is {Y[row].item():g}.")
        if len(X) > MAX_LABEL_COUNT:
            raise InputError(f"There are {len(X)} labels; the limit is {MAX_LABEL_COUNT:,}.")
        self.classifier = _fit_without_label_noise(prior, X, Y)
        self.train_X = X
        self.train_Y = Y
        self._prior = prior

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if name != "classifier"
        }

    # The state is not in buffers: `to` would round them, and loading would require equal shapes.
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        hyperparameters = self._prior.output_scale, self._prior.inverse_squared_lengthscales
        tensors = self.train_X, self.train_Y, self.bounds, *hyperparameters
        for key, tensor in zip(STATE_KEYS, tensors, strict=True):
            destination[prefix + key] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *args: Any,
    ) -> None:
        keys = [prefix + key for key in STATE_KEYS]
        other_state = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(
            other_state, prefix, local_metadata, strict, missing_keys, *args
        )
        absent_keys = [key for key in keys if key not in state_dict]
        if not absent_keys:
            self._restore_state(*(state_dict[key].detach().to(self.bounds).clone() for key in keys))
        elif absent_keys != keys:  # Release 0.3.0 saved no keys, which leaves the model unchanged.
            missing_keys.extend(absent_keys)

    def _restore_state(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        bounds: Tensor,
        output_scale: Tensor,
        inverse_squared_lengthscales: Tensor,
    ) -> None:
        """Refit to `n x d` inputs and `n x 1` labels, with `M` and `M x d` hyperparameters."""
        X = check_matrix("train_X", train_X)
        bounds = check_bounds(bounds, X.shape[1])
        check_matrix("inverse_squared_lengthscales", inverse_squared_lengthscales, X.shape[1])
        if output_scale.shape != inverse_squared_lengthscales.shape[:1]:
            raise InputError(
                f"output_scale must have {len(inverse_squared_lengthscales)} entries, "
                f"got shape {tuple(output_scale.shape)}."
            )
        prior = _build_prior(bounds, output_scale, inverse_squared_lengthscales)
        self._fit_labels(prior, X, train_Y)
        self.bounds = bounds


def _sample_hyperparameters(
    X: Tensor, lengthscale: float | None, latent_sd: float | None
) -> tuple[Tensor, Tensor]:
    """Sample the hyperparameters that are not fixed, log-uniformly and quasi-randomly.

    Args:
        X: The `n x d` inputs.
        lengthscale: The fixed lengthscale, if any.
        latent_sd: The fixed standard deviation of the latent function, if any.

    Returns:
        The `M` output scales, and the `M x d` inverse squared lengthscales.
    """
    d = X.shape[1]
    sample_count = 1 if lengthscale and latent_sd else NUM_PRIOR_SAMPLES
    uniforms = draw_sobol(sample_count, 2 + d, 0, X.device)
    if lengthscale is None:
        is_anisotropic = torch.arange(sample_count).to(X) % 2
        anisotropy_sds = MIN_ANISOTROPY_SD + EXTRA_ANISOTROPY_SD * is_anisotropic
        log_ratios = torch.special.ndtri(uniforms[:, 2:]) * anisotropy_sds[:, None]
        medians = MIN_LENGTHSCALE * math.sqrt(d) * LENGTHSCALE_RANGE_RATIO ** uniforms[:, :1]
        lengthscales = medians * log_ratios.exp()
    else:
        lengthscales = uniforms.new_full((sample_count, d), lengthscale)
    if latent_sd is None:
        latent_sds = MAX_LATENT_SD ** uniforms[:, 1]
    else:
        latent_sds = uniforms.new_full((sample_count,), latent_sd)
    return latent_sds**2, lengthscales**-2


def _build_prior(
    bounds: Tensor, output_scale: Tensor, inverse_squared_lengthscales: Tensor
) -> StructuredPrior:
    """Build `M` zero-mean priors from `2 x d` bounds, and `M` and `M x d` hyperparameters."""
    return StructuredPrior(
        featurize=CenteredFeatureMap(bounds),
        is_rbf=False,
        mean_constant=torch.zeros_like(output_scale),
        output_scale=output_scale,
        inverse_squared_lengthscales=inverse_squared_lengthscales,
        feature_variances=CONSTANT_VARIANCE_FRACTION * output_scale[:, None],
    )


def _fit_without_label_noise(prior: StructuredPrior, X: Tensor, Y: Tensor) -> EPClassifier:
    """Fit `prior` to `n x d` inputs and `n x 1` labels."""
    return fit_ep_classifier(prior, X, Y[:, 0] > 0, torch.zeros_like(prior.output_scale))
