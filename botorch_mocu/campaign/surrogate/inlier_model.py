"""The model average for campaigns with knowledge, feature sets or descriptors."""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from botorch_mocu.campaign.data.input_transform import InputTransform
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.models import BMAModel, fit_bma
from botorch_mocu.models.bma.fit import get_default_kernels
from botorch_mocu.models.bma.groups import build_sampled_bma
from botorch_mocu.models.bma.informed_groups import build_informed_groups
from botorch_mocu.models.sampled.fit import sample_inlier_gps
from botorch_mocu.models.sampled.outcome_model import OutcomeModel
from botorch_mocu.priors import Knowledge


def _stack_outputs(columns: list[Tensor]) -> Tensor:
    """Arrange `m` vectors of lengths `n_j` block-diagonally in a `sum(n_j) x m` matrix of NaN."""
    is_observed = torch.block_diag(*(column.new_ones(len(column), 1) for column in columns)) > 0
    return torch.cat(columns).unsqueeze(-1).where(is_observed, math.nan)


def fit_inlier_model(
    outcome_models: Mapping[Hashable, OutcomeModel],
    input_transform: InputTransform,
    knowledge: Sequence[Knowledge],
    settings: Settings,
) -> BMAModel:
    """Fit the members of the smooth function `f` to the inliers of each measured column.

    Args:
        outcome_models: The default model of each column, which identifies its inliers and noise.
        input_transform: Supplies the feature sets and the domain.
        knowledge: Statements about input and output indices.
        settings: The campaign's settings.
    """
    has_feature_subsets = bool(settings.feature_sets or settings.descriptors)
    inliers = [model.inlier_data for model in outcome_models.values()]
    train_X = torch.cat([observations.X for observations in inliers])
    train_Y = _stack_outputs([observations.y for observations in inliers])
    train_Yvar = None
    if not all(observations.has_inferred_noise.all() for observations in inliers):
        # To a member on a subset of the features, the design-specific deviation is more noise.
        train_Yvar = _stack_outputs(
            [
                model.compute_inlier_noise(include_nugget=has_feature_subsets)
                for model in outcome_models.values()
            ]
        )
    domain_X = input_transform.domain_X
    bounds = torch.stack(domain_X.aminmax(dim=0))

    if has_feature_subsets:
        kernels = get_default_kernels(bool(settings.feature_sets))
        return fit_bma(
            train_X,
            train_Y,
            train_Yvar,
            feature_sets=input_transform.feature_sets,
            kernels=kernels,
            knowledge=knowledge,
            bounds=bounds,
            prior_weights=[weight for weight in input_transform.set_prior_weights for _ in kernels],
            names=[
                f"{kernel} on {label}" if label and len(kernels) > 1 else label or kernel
                for label in input_transform.set_labels
                for kernel in kernels
            ],
        )

    sampled_gps = [
        sample_inlier_gps(model, input_transform.get_feature_spec(name), settings.replicate)
        for name, model in outcome_models.items()
    ]
    input_indices: dict[Hashable, int] = {i: i for i in range(domain_X.shape[1])}
    informed_groups = build_informed_groups(
        train_X, train_Y, train_Yvar, bounds, input_indices, knowledge, domain_X
    )
    return build_sampled_bma(sampled_gps, informed_groups)
