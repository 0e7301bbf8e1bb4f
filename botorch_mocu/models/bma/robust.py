"""A campaign's outlier-robust model of `f + u`, as a `BMAModel` of GPyTorch models.

`f` is the smooth function and `u` the design-specific deviation; see `sampled.deviation`.
"""

from collections.abc import Sequence

from botorch.models import SingleTaskGP
from torch import Tensor

from botorch_mocu.models.bma.groups import build_sampled_bma, stack_outputs
from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.gp.inspection import has_fixed_noise
from botorch_mocu.models.gp.splitting import split_outputs
from botorch_mocu.models.sampled.deviation import add_deviation
from botorch_mocu.models.sampled.gps import SampledGPs
from botorch_mocu.models.sampled.observations import Observations
from botorch_mocu.models.sampled.outcome_model import OutcomeModel, append_typo_weight

TYPO_MEMBER_NAME = "outliers are typos"


def build_default_model(outcome_models: Sequence[OutcomeModel]) -> BMAModel:
    """Build the model whose output `j` equals `outcome_models[j].ensemble`."""
    model = build_sampled_bma([outcome_model.gps for outcome_model in outcome_models])
    gps_by_output = list(zip(*map(split_outputs, model.models), strict=True))
    typo_gps = []
    for outcome_model in outcome_models:
        typo_member = outcome_model.typo_member
        typo_gps.append(None if typo_member is None else typo_member.build_models()[0])
    return _assemble_model(model, gps_by_output, typo_gps)


def extend_to_outliers(model: BMAModel, outcome_models: Sequence[OutcomeModel]) -> BMAModel:
    """Add a design-specific deviation to each member, and condition it on all observations.

    Args:
        model: Members that were fitted to the inliers. Their weights are kept.
        outcome_models: For each output, the outliers and the noise under the sampled members.
    """
    gps_by_output = []
    typo_gps: list[SingleTaskGP | None] = []
    for j, outcome_model in enumerate(outcome_models):
        sampled_gps = outcome_model.gps
        inlier_gps = [split_outputs(member)[j] for member in model.models]
        gps_by_output.append([_extend_gp(gp, sampled_gps, sampled_gps.data) for gp in inlier_gps])
        if outcome_model.typo_data is None:
            typo_gps.append(None)
        else:
            best_gp = inlier_gps[int(model.log_weights[j].argmax())]
            typo_gps.append(_extend_gp(best_gp, sampled_gps, outcome_model.typo_data))
    return _assemble_model(model, gps_by_output, typo_gps)


def _extend_gp(gp: SingleTaskGP, sampled_gps: SampledGPs, data: Observations) -> SingleTaskGP:
    """Split the residual variance of `gp` into a nugget and noise, and condition it on `data`."""
    assert data.outlier_variances is not None
    outcome_variance = gp.outcome_transform.stdvs.square().squeeze()
    residual_variance = gp.likelihood.noise.detach() * outcome_variance
    noise = sampled_gps.ensemble.average_members(sampled_gps.inlier_noise)
    new_noise = sampled_gps.ensemble.average_members(sampled_gps.new_noise)
    if has_fixed_noise(gp):
        nugget = (residual_variance - noise[sampled_gps.data.is_inlier]).amax().relu()
    else:
        # An informed member's discrepancy term and noise prior replace the nugget.
        is_informed = hasattr(gp.mean_module, "formula")
        new_noise = residual_variance[0] if is_informed else residual_variance[0].minimum(new_noise)
        noise = new_noise.expand_as(noise)
        nugget = residual_variance[0] - new_noise
    train_noise = noise + data.outlier_variances.row
    return add_deviation(gp, data.X, data.y, data.build_deviation(), nugget, train_noise, new_noise)


def _assemble_model(
    template: BMAModel,
    gps_by_output: Sequence[Sequence[SingleTaskGP]],
    typo_gps: Sequence[SingleTaskGP | None],
) -> BMAModel:
    """Combine each output's GPs and optional typo GP, with the weights and names of `template`."""
    all_gps: list[list[SingleTaskGP]] = []
    all_log_weights: list[Tensor] = []
    for gps, typo_gp, log_weights in zip(
        gps_by_output, typo_gps, template.log_weights, strict=True
    ):
        all_gps.append([*gps] if typo_gp is None else [*gps, typo_gp])
        all_log_weights.append(log_weights if typo_gp is None else append_typo_weight(log_weights))
    members, log_weights = stack_outputs(all_gps, all_log_weights)
    model = BMAModel(members, log_weights.exp())
    model.log_weights = log_weights  # A weight that underflows to 0 could never recover.
    typo_names = [TYPO_MEMBER_NAME] * (len(members) - len(template.names))
    model.names = template.names + typo_names
    model.recipes = template.recipes + typo_names
    model.failures = template.failures
    model.evidence_power = template.evidence_power
    return model
