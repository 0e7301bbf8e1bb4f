"""A Bayesian model average of GPs, as a BoTorch model."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Self

import torch
from botorch import settings
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import ModelListGP
from botorch.models.model import Model
from botorch.models.utils import fantasize as fantasize_flag
from botorch.posteriors import Posterior, TransformedPosterior
from botorch.sampling import MCSampler
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import ModuleList

from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.models.bma.legacy_state_dict import migrate_state_dict
from botorch_mocu.models.bma.member_checks import check_members, check_same_outcomes
from botorch_mocu.models.gp.evidence import (
    EvidenceOrder,
    check_evidence_order,
    get_evidence_exponent,
    log_evidence,
)
from botorch_mocu.models.gp.inspection import count_outputs
from botorch_mocu.models.gp.mixture_posterior import MixturePosterior
from botorch_mocu.models.gp.plain_gpytorch import adapt_plain_gp
from botorch_mocu.models.gp.posterior_transforms import extract_affine_coefficients
from botorch_mocu.models.gp.prediction import compute_posterior, condition_model
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.models.gp.splitting import split_outputs
from botorch_mocu.support.checks import check_finite, check_weights


class BMAModel(Serializable, Model, pickle_name="bma_model"):
    r"""A weighted average of GPs that may differ in features, kernel, mean or prior.

    The posterior is the mixture `sum_i w_i p_i(f)`, with `w_i` proportional to member `i`'s prior
    weight times its evidence. Monte Carlo acquisition functions sample that mixture. Analytic ones
    read only its mean and variance: wrap those in `ModelAveragedAcquisition`.

    Unlike BoTorch's GPs, this model takes every noise variance in the raw units of `Y`, squared.

    Attributes:
        models: The `M` members.
        names: A label for each member.
        recipes: A label for each member that is shared by members sampled from the same prior.
        failures: The error message of each member that `fit_bma` failed to fit, by its name.
        evidence_power: The power of the members' evidence to which the weights are proportional.
        per_output: Whether each output has separate weights.

    Example:
        >>> model = BMAModel([fitted_gp_1, fitted_gp_2])
        >>> model.weights, model.posterior(test_X).mean
    """

    log_weights: Tensor
    models: Sequence[Model]

    def __init__(
        self,
        models: Sequence[Model] = (),
        weights: Tensor | Sequence[float] | None = None,
        *,
        prior_weights: Tensor | Sequence[float] | None = None,
        evidence: EvidenceOrder = "first",
        per_output: bool = False,
        **data: Any,
    ) -> None:
        r"""
        Args:
            models: `M` fitted Gaussian GPs, which all take the full `X` and have `m` outputs.
                A plain GPyTorch `ExactGP` is copied.
            weights: `M` final weights, or `m x M` for separate weights per output. If omitted
                they come from the evidence, and the members must share their training outcomes.
            prior_weights: `M` weights that multiply the evidence. Equal by default.
            evidence: "first" or "second" order, or "tempered"; see `log_evidence`.
            per_output: Weight the members by each output's evidence separately.
        """
        super().__init__()
        if data:  # `batch_cross_validation` passes `train_X` and `train_Y`.
            raise UnsupportedInputError(
                f"BMAModel takes fitted GPs, and not {min(data)}. Use fit_bma to build one from "
                "data, and botorch_mocu.models.leave_one_out to cross-validate it."
            )
        check_evidence_order(evidence)
        if isinstance(models, Model | ExactGP) or len(models) == 0:
            raise InputError("models must be a list of at least one GP.")
        models = list(map(adapt_plain_gp, models))
        check_members(models)
        self.evidence_power = get_evidence_exponent(evidence) if weights is None else 0.0
        self.models = ModuleList(models)  # type: ignore[assignment]
        self.names = [f"models[{i}]" for i in range(len(models))]
        self.recipes = list(self.names)
        self.failures: dict[str, str] = {}
        device = next(self.parameters()).device
        if weights is None:
            check_same_outcomes(models)
            logits = torch.stack([log_evidence(model, evidence) for model in models], dim=-1)
            check_finite("The evidence (outputs x members)", logits)
            if not per_output or self.num_outputs == 1:
                logits = logits.sum(0)
            if prior_weights is not None:
                prior = check_weights("prior_weights", prior_weights, len(models), device)
                logits = logits + prior.log()
        elif prior_weights is not None or evidence != "first":
            raise InputError("weights cannot be combined with prior_weights or evidence.")
        else:
            logits = check_weights("weights", weights, len(models), device).log()
            if per_output and logits.ndim == 1 and self.num_outputs > 1:
                logits = logits.expand(self.num_outputs, -1)
        if logits.shape[:-1] not in ((), (self.num_outputs,)):
            raise InputError(f"weights must have shape M or m x M, got {tuple(logits.shape)}.")
        self.per_output = logits.ndim == 2 and self.num_outputs > 1
        self.register_buffer("log_weights", torch.atleast_2d(logits).log_softmax(-1))
        self.eval()

    @property
    def weights(self) -> Tensor:
        """The `batch x M` weights, or `batch x m x M` with separate weights per output."""
        return (self.log_weights if self.per_output else self.log_weights.squeeze(-2)).exp()

    @property
    def num_outputs(self) -> int:
        return count_outputs(self.models[0])

    @property
    def batch_shape(self) -> torch.Size:
        return self.models[0].batch_shape

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        r"""Compute the mixture posterior.

        Args:
            X: A `batch x q x d` tensor of inputs.
            output_indices: The outputs to keep. All by default.
            observation_noise: True to add each member's noise, or `batch x q x m` variances to add.
            posterior_transform: An affine transform, such as `ScalarizedPosteriorTransform`.

        Returns:
            The posterior over `batch x q x m` outcomes, or `batch x q x 1` transformed ones.
        """
        if output_indices is not None:
            subset = self.subset_output(output_indices)
            return subset.posterior(X, None, observation_noise, posterior_transform)
        posteriors = [compute_posterior(model, X, observation_noise) for model in self.models]
        if posterior_transform is None:
            return MixturePosterior(posteriors, self.log_weights, X.dtype)
        if not self.per_output:
            posteriors = [posterior_transform(posterior=posterior, X=X) for posterior in posteriors]
            return MixturePosterior(posteriors, self.log_weights, X.dtype)
        weights, offset = extract_affine_coefficients(
            posterior_transform, self.num_outputs, X.device
        )
        weights = weights.unsqueeze(-1).to(X)
        offset = offset.to(X)
        return TransformedPosterior(
            MixturePosterior(posteriors, self.log_weights, X.dtype),
            sample_transform=lambda samples: samples @ weights + offset,
            mean_transform=lambda mean, _: mean @ weights + offset,
            variance_transform=lambda _, variance: variance @ weights.square(),
        )

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Self:
        r"""Condition the members and their weights on new observations.

        Args:
            X: A `batch x n x d` tensor of inputs.
            Y: A `fantasies x batch x n x m` tensor of outcomes.
            noise: Their `batch x n x m` noise variances, for members with fixed noise. By default,
                the mean of the training variances, excluding any far above their median.

        Returns:
            A new model.
        """
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            raise InputError(
                f"Y must have shape ... x {X.shape[-2]} x {self.num_outputs}, got {tuple(Y.shape)}."
            )
        check_finite("X", X)
        check_finite("Y", Y)
        predictive = self.posterior(X, observation_noise=True if noise is None else noise)
        models = [condition_model(model, X, Y, noise) for model in self.models]
        return self._replace_members(models, predictive.updated_log_weights(Y))

    def fantasize(
        self,
        X: Tensor,
        sampler: MCSampler,
        observation_noise: Tensor | None = None,
        propagate_grads: bool = False,
    ) -> Self:
        r"""Condition on outcomes that are sampled from the mixture's posterior predictive.

        Args:
            X: A `batch x n x d` tensor of inputs.
            sampler: The sampler of `num_fantasies` outcomes.
            observation_noise: Their `batch x n x m` noise variances, for members with fixed noise.
            propagate_grads: Whether gradients flow to the training inputs of the members.

        Returns:
            A new model with `batch_shape` `num_fantasies x batch`.
        """
        with fantasize_flag():
            with settings.propagate_grads(propagate_grads):
                noise = True if observation_noise is None else observation_noise
                Y = sampler(self.posterior(X, observation_noise=noise))
            return self.condition_on_observations(X, Y, noise=observation_noise)

    def subset_output(self, idcs: list[int]) -> Self:
        """Return the same average, restricted to the outputs with indices `idcs`."""
        gps_by_member = [[split_outputs(model)[j] for j in idcs] for model in self.models]
        models = [gps[0] if len(gps) == 1 else ModelListGP(*gps) for gps in gps_by_member]
        weight_rows = idcs if self.per_output else [0]
        subset = self._replace_members(models, self.log_weights[..., weight_rows, :])
        subset.per_output = self.per_output and len(idcs) > 1
        return subset

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load weights and hyperparameters into a model with the same member structure."""
        state_dict = migrate_state_dict(state_dict, self, self.recipes)
        self.train()
        # A member's `load_state_dict` re-standardizes its targets; `Module`'s recursion skips it.
        for i, model in enumerate(self.models):
            prefix = f"models.{i}."
            member_state = {
                key.removeprefix(prefix): value
                for key, value in state_dict.items()
                if key.startswith(prefix)
            }
            if member_state:
                model.load_state_dict(member_state, strict=strict, assign=assign)
        incompatible_keys = super().load_state_dict(state_dict, strict=strict, assign=assign)
        self.eval()
        return incompatible_keys

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the tensors, and clear the members' caches, which GPyTorch does not move."""
        was_training = self.training
        self.train()
        super()._apply(fn, recurse)
        return self.train(was_training)

    def _replace_members(self, models: list[Model], log_weights: Tensor) -> Self:
        """Return a shallow copy with other members and `batch x (1 or m) x M` log weights."""
        model = copy(self)
        model._modules = {"models": ModuleList(models)}
        model._buffers = {"log_weights": log_weights}
        return model
