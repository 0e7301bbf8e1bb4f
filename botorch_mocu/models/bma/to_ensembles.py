"""Conversion of a BoTorch model to one `Ensemble` for each output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from botorch.models import SingleTaskGP
from botorch.models.deterministic import DeterministicModel
from botorch.models.model import Model, ModelList
from botorch.models.transforms import Standardize
from gpytorch.kernels import InducingPointKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from torch import Tensor
from torch.nn import Identity, Module

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.bma.kernel_structure import KernelStructure, extract_kernel_structure
from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.ensemble.deterministic import DeterministicBatch
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.exact_gps import ExactGPBatch
from botorch_mocu.models.ensemble.generic_gp import GenericGP
from botorch_mocu.models.ensemble.gp_batch import GPBatch
from botorch_mocu.models.ensemble.priors import BatchPrior, Featurizer, ModulePrior, StructuredPrior
from botorch_mocu.models.gp.copying import copy_frozen
from botorch_mocu.models.gp.inspection import check_gaussian, has_fixed_noise
from botorch_mocu.models.gp.noise import predict_fixed_noise, untransform_outcomes
from botorch_mocu.models.gp.splitting import split_hyperparameter_samples, split_outputs

# A member below this weight changes no result by more than rounding error, so it is dropped.
MIN_MEMBER_WEIGHT = 1e-14


@torch.no_grad()
def build_ensembles(model: Model, first_output_index: int = 0) -> list[Ensemble]:
    """Take an immutable snapshot of a model.

    Args:
        model: A `BMAModel`, a Gaussian GP, a fully Bayesian GP, or a `ModelList` of these and
            of deterministic models.
        first_output_index: The index from which the ensembles' weight groups are numbered.

    Returns:
        One ensemble for each output.
    """
    ensembles: list[Ensemble] = []
    if isinstance(model, ModelList):
        for submodel in model.models:
            index = first_output_index + len(ensembles)
            if isinstance(submodel, DeterministicModel):
                ensembles += _build_deterministic_ensembles(submodel, index, model)
            else:
                ensembles += build_ensembles(submodel, index)
    elif isinstance(model, BMAModel):
        gps_by_member = [split_outputs(member) for member in model.models]
        for j in range(model.num_outputs):
            weight_row = j if model.per_output else 0
            gps = [member_gps[j] for member_gps in gps_by_member]
            log_weights = model.log_weights[..., weight_row, :].double()
            weight_group = first_output_index + weight_row
            ensembles.append(_build_ensemble(gps, log_weights, weight_group, model.evidence_power))
    else:
        check_gaussian(model, "model")
        for j, gp in enumerate(split_outputs(model)):
            gps = split_hyperparameter_samples(gp)
            log_weights = next(model.parameters()).new_zeros(len(gps)).double().log_softmax(0)
            ensembles.append(_build_ensemble(gps, log_weights, first_output_index + j, 1.0))
    return ensembles


def _build_deterministic_ensembles(
    model: DeterministicModel, first_output_index: int, parent: ModelList
) -> list[Ensemble]:
    """Build one ensemble for each output of `model`, on the device of the GPs in `parent`."""
    parameter = next(parent.parameters(), None)
    if parameter is None:
        raise UnsupportedInputError("model has only deterministic outputs; it needs a GP too.")
    frozen_model = copy_frozen(model)

    def evaluate_output(j: int, X: Tensor) -> Tensor:
        return frozen_model.posterior(X).mean[..., j]

    log_weights = parameter.new_zeros(1, dtype=torch.float64)
    batches = [DeterministicBatch(partial(evaluate_output, j)) for j in range(model.num_outputs)]
    return [
        Ensemble((batch,), log_weights, first_output_index + j) for j, batch in enumerate(batches)
    ]


def _build_ensemble(
    gps: list[Model], log_weights: Tensor, weight_group: int, evidence_power: float
) -> Ensemble:
    """Batch consecutive GPs of equal structure, among `M` with these `M` log weights."""
    if gps[0].batch_shape:
        raise UnsupportedInputError(
            f"Models with batch dimensions are not supported, got {gps[0].batch_shape}."
        )
    kept_indices = (log_weights.exp() > MIN_MEMBER_WEIGHT).nonzero().flatten().tolist()
    kept_gps = [gps[i].eval() for i in kept_indices]
    structures = [extract_kernel_structure(gp) if _is_exact_gp(gp) else None for gp in kept_gps]
    # A GP without a recognized structure gets a unique key, and so forms a separate batch.
    keys = [object() if structure is None else structure.batch_key for structure in structures]
    gp_batches = []
    for _, run in groupby(range(len(keys)), keys.__getitem__):
        indices = list(run)
        batch_structures = [structures[i] for i in indices]
        gp_batches.append(
            _build_gp_batch([kept_gps[i] for i in indices], list(filter(None, batch_structures)))
        )
    kept_log_weights = log_weights[kept_indices].log_softmax(0)
    return Ensemble(tuple(gp_batches), kept_log_weights, weight_group, evidence_power)


def _is_exact_gp(gp: Model) -> bool:
    """Test whether the posterior follows from the kernel, the mean and the noise alone."""
    methods = ("__call__", "forward", "posterior", "transform_inputs")
    return (
        all(getattr(type(gp), name, None) is getattr(SingleTaskGP, name) for name in methods)
        and not any(isinstance(module, InducingPointKernel) for module in gp.modules())
        and type(gp.likelihood) in (GaussianLikelihood, FixedNoiseGaussianLikelihood)
        and (not hasattr(gp, "outcome_transform") or type(gp.outcome_transform) is Standardize)
    )


def _build_gp_batch(gps: Sequence[Model], structures: Sequence[KernelStructure]) -> GPBatch:
    """Convert GPs with matching `structures`, or a single GP with no structure, to raw units."""
    first_gp = gps[0]
    if not _is_exact_gp(first_gp):
        return GenericGP(copy_frozen(first_gp))
    train_X = first_gp.train_inputs[0].double()  # Already transformed, in eval mode.
    # Untransforming an outcome of 0 with variance 1 gives the standardization's mean and variance.
    standardizations = [untransform_outcomes(gp, train_X.new_zeros(1, 1)) for gp in gps]
    outcome_mean, outcome_variance = (
        torch.cat(moments).double()[:, 0] for moments in zip(*standardizations, strict=True)
    )
    outcome_sd = outcome_variance.sqrt()
    input_transform = copy_frozen(getattr(first_gp, "input_transform", Identity()))
    prior: BatchPrior
    if structures:
        stacked_prior = _stack_structures(gps, structures, outcome_mean, outcome_variance)
        train_points = stacked_prior.embed(train_X)
        featurize = _TransformedFeaturizer(input_transform, stacked_prior.featurize)
        prior = replace(stacked_prior, featurize=featurize)
    else:
        mean_module = copy_frozen(first_gp.mean_module)
        kernel = copy_frozen(first_gp.covar_module)
        prior = ModulePrior(input_transform, mean_module, kernel, outcome_mean, outcome_sd)
        train_points = train_X
    targets = torch.stack([gp.train_targets.double() for gp in gps])
    train_y = outcome_mean[:, None] + outcome_sd[:, None] * targets
    train_noise = torch.stack([gp.likelihood.noise.double().expand(len(train_X)) for gp in gps])
    train_noise = train_noise * outcome_variance[:, None]
    new_noise = [
        predict_fixed_noise(gp, train_X[:1])[0, 0] if has_fixed_noise(gp) else noise[0]
        for gp, noise in zip(gps, train_noise, strict=True)
    ]
    return ExactGPBatch.from_observations(
        prior, train_points, train_y, train_noise, torch.stack(new_noise).double()
    )


def _stack_structures(
    gps: Sequence[Model],
    structures: Sequence[KernelStructure],
    outcome_mean: Tensor,
    outcome_variance: Tensor,
) -> StructuredPrior:
    """Stack the priors of `M` GPs, for transformed inputs and raw outcomes.

    Args:
        gps: The GPs.
        structures: Their structures, which have equal keys.
        outcome_mean: The `M` means of their outcome transforms.
        outcome_variance: The `M` variances of their outcome transforms.
    """
    featurize = structures[0].featurize
    constants = torch.stack([gp.mean_module.constant.double().view(()) for gp in gps])
    output_scales = torch.stack([structure.output_scale for structure in structures])
    feature_variances = torch.stack([structure.feature_variances for structure in structures])
    return StructuredPrior(
        featurize=copy_frozen(featurize) if isinstance(featurize, Module) else featurize,
        is_rbf=structures[0].is_rbf,
        mean_constant=outcome_mean + outcome_variance.sqrt() * constants,
        output_scale=output_scales * outcome_variance,
        inverse_squared_lengthscales=torch.stack(
            [structure.inverse_squared_lengthscales for structure in structures]
        ),
        feature_variances=feature_variances * outcome_variance[:, None],
    )


@dataclass(frozen=True)
class _TransformedFeaturizer:
    """A featurizer that first applies an input transform to `... x d` raw inputs."""

    input_transform: Module
    featurize: Featurizer

    def __call__(self, X: Tensor) -> tuple[Tensor, Tensor]:
        return self.featurize(self.input_transform(X))
