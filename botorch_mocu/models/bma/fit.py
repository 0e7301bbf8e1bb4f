"""Fitting of a model average to training data."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, get_args

import torch
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP
from botorch.models.model import Model
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from botorch_mocu.exceptions import InputError, MemberFitWarning, UnsupportedInputError
from botorch_mocu.models.bma.groups import MemberGroup, average_groups, build_sampled_bma
from botorch_mocu.models.bma.informed_groups import build_informed_groups
from botorch_mocu.models.bma.member_checks import check_members, check_same_outcomes
from botorch_mocu.models.bma.model import BMAModel
from botorch_mocu.models.bma.training_data import (
    build_column_index,
    check_training_data,
    resolve_column_sets,
    split_data_by_output,
)
from botorch_mocu.models.gp.evidence import (
    EvidenceOrder,
    check_evidence_order,
    get_evidence_exponent,
    log_evidence,
)
from botorch_mocu.models.gp.inspection import check_gaussian, get_submodels
from botorch_mocu.models.gp.map_fit import fit_map_gp
from botorch_mocu.models.gp.specs import KernelName
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.models.sampled.observations import Observations
from botorch_mocu.models.sampled.sampling import sample_gps
from botorch_mocu.numerics.sampling import fork_seeded_rng
from botorch_mocu.priors import Knowledge
from botorch_mocu.support.checks import check_bounds, check_weights

#: A name, with either a finished group or a function that fits one member.
_Candidate = tuple[str, MemberGroup | Callable[[], Model]]


def get_default_kernels(has_feature_sets: bool) -> tuple[KernelName, ...]:
    """Return the kernels of the fitted members if `fit_bma` is not given `kernels`."""
    return ("rbf",) if has_feature_sets else ("additive+matern", "quadratic+rbf", "short-range")


def fit_bma(
    train_X: Tensor,
    train_Y: Tensor,
    train_Yvar: Tensor | None = None,
    *,
    feature_sets: Sequence[Sequence[int | str]] | None = None,
    feature_names: Sequence[str] | None = None,
    cat_dims: Sequence[int | str | Sequence[int | str]] = (),
    kernels: Sequence[KernelName] | None = None,
    knowledge: Sequence[Knowledge] = (),
    extra_members: Sequence[Model] = (),
    bounds: Tensor | None = None,
    evidence: EvidenceOrder | None = None,
    prior_weights: Tensor | Sequence[float] | None = None,
    names: Sequence[str] | None = None,
) -> BMAModel:
    r"""Build an average of GPs, weighted by their evidence.

    By default the members' hyperparameters are sampled from a broad prior. With `feature_sets`,
    `kernels`, `extra_members`, `evidence` or `prior_weights` there is instead one MAP-fitted GP for
    each feature set and kernel.

    The data may be in any units, and the computation is in float64 whatever their dtype. The result
    is deterministic. A member that cannot be fitted is omitted with a `MemberFitWarning`, and is
    recorded in the result's `failures`.

    Args:
        train_X: An `n x d` tensor of inputs.
        train_Y: An `n x m` tensor of outcomes. Each output has separate weights. With several
            outputs, NaN marks one that was not measured in that row.
        train_Yvar: Their `n x m` noise variances, if known. Otherwise the noise is inferred.
        feature_sets: The columns that each member uses, by index or by name. By default, all.
        feature_names: The `d` names of the columns.
        cat_dims: For the sampled members, the categorical features. Each is a column of codes, or a
            list of one-hot columns.
        kernels: Any of "additive+matern", "quadratic+rbf", "short-range", "rbf", "matern" and
            "linear+matern". By default the first three, or with `feature_sets` just "rbf", so
            that each set is one member.
        knowledge: Statements such as `Formula` and `Increasing`, with columns and targets by index,
            or columns by name. They add one member, or one for each formula, or 16 for each
            nonlinear formula. The other members remain, so that incorrect knowledge loses weight.
        extra_members: Your GPs on the same data, which are fitted in place and come last.
        bounds: The `2 x d` range of the inputs that you will predict at. By default, the range
            of `train_X`.
        evidence: See `log_evidence`. By default "second" with `knowledge`, since the first
            order favors members with more fitted parameters; "first" with `feature_sets` or
            `extra_members`; and otherwise "tempered".
        prior_weights: One weight for each fitted member, which multiplies its evidence. By default
            equal. Members with `knowledge` share half, unless they have entries too.
        names: Labels of the leading members, for the result's `names` and `failures`. There must
            not be more labels than members.

    Returns:
        The model average, in eval mode.

    Example:
        >>> model = fit_bma(train_X, train_Y, feature_sets=[[0, 1], [2, 3]])
        >>> model.weights
    """
    X, Y, Yvar = check_training_data(train_X, train_Y, train_Yvar)
    d = X.shape[1]
    bounds = torch.stack(X.aminmax(dim=0)) if bounds is None else check_bounds(bounds, d)
    column_index = build_column_index(feature_names, d)
    names = [] if names is None else list(names)

    fitting_options = (feature_sets, kernels, evidence, prior_weights)
    if all(option is None for option in fitting_options) and not extra_members:
        column_sets: list[Any] = [
            [columns] if isinstance(columns, str | Integral) else columns for columns in cat_dims
        ]
        categories = resolve_column_sets("cat_dims", column_sets, feature_names, d)
        features = FeatureSpec(bounds, categories)
        sampled_gps = [sample_gps(data, features) for data in _build_observations(X, Y, Yvar)]
        informed_groups = build_informed_groups(X, Y, Yvar, bounds, column_index, knowledge)
        model = build_sampled_bma(sampled_gps, informed_groups)
        _check_name_count(names, len(model.names))
        model.names[: len(names)] = names
        return model

    if len(cat_dims):
        raise UnsupportedInputError(
            "cat_dims applies only to sampled members. For fitted members, use one-hot columns."
        )
    if not evidence:
        evidence = _choose_evidence_order(
            bool(knowledge), feature_sets is not None or bool(extra_members)
        )
    check_evidence_order(evidence)
    if kernels is None:
        kernels = get_default_kernels(feature_sets is not None)
    for kernel in kernels:
        if kernel not in get_args(KernelName):
            raise InputError(f"kernels has {kernel!r}; choose from {get_args(KernelName)}.")
    if feature_sets is None:
        feature_sets = [range(d)]
    candidates: list[_Candidate] = [
        (
            f"{kernel} on columns {columns}",
            partial(_fit_member, X, Y, Yvar, bounds, columns, kernel),
        )
        for columns in resolve_column_sets("feature_sets", feature_sets, feature_names, d)
        for kernel in kernels
    ]
    informed_groups = build_informed_groups(X, Y, Yvar, bounds, column_index, knowledge)
    if informed_groups:
        prior_weights = _insert_informed_weights(
            prior_weights, len(candidates), len(informed_groups), len(extra_members), like=X
        )
    candidates += [(group.name, group) for group in informed_groups]
    for i, member in enumerate(extra_members):
        check_gaussian(member, f"extra_members[{i}]")
        candidates.append((f"extra_members[{i}]", partial(_fit_extra_member, member)))
    if not candidates:
        raise InputError("feature_sets and kernels must not be empty.")
    _check_name_count(names, len(candidates))
    for i, name in enumerate(names):
        candidates[i] = (name, candidates[i][1])
    if prior_weights is None:
        prior_weights = [1.0] * len(candidates)
    prior_weights = check_weights("prior_weights", prior_weights, len(candidates), X.device)
    return _fit_and_average(candidates, prior_weights, evidence)


def _check_name_count(names: Sequence[str], member_count: int) -> None:
    if len(names) > member_count:
        raise InputError(f"names has {len(names)} entries for {member_count} members.")


def _choose_evidence_order(has_knowledge: bool, has_user_hypotheses: bool) -> EvidenceOrder:
    """Choose the default. Feature sets and extra members are hypotheses of the user."""
    if has_knowledge:
        return "second"
    return "first" if has_user_hypotheses else "tempered"


def _build_observations(X: Tensor, Y: Tensor, Yvar: Tensor | None) -> list[Observations]:
    """Split `n x m` outcomes and variances at `n x d` inputs into each output's observed rows."""
    has_inferred_noise = torch.full_like(Y[:, 0], Yvar is None, dtype=torch.bool)
    if Yvar is None:
        Yvar = torch.zeros_like(Y)
    return [
        Observations(X, y, variances, has_inferred_noise).select(y.isfinite())
        for y, variances in zip(Y.T, Yvar.T, strict=True)
    ]


def _insert_informed_weights(
    prior_weights: Tensor | Sequence[float] | None,
    fitted_count: int,
    informed_count: int,
    extra_count: int,
    like: Tensor,
) -> Tensor | Sequence[float]:
    """Insert prior weights with which the informed groups share half of the total.

    Args:
        prior_weights: The weights of the fitted and the extra members, or None for equal ones.
            Any other number of weights is returned unchanged.
        fitted_count: The number of members before the informed groups.
        informed_count: The number of informed groups.
        extra_count: The number of members after them.
        like: A tensor with the dtype and device of the result.

    Returns:
        A vector of `fitted_count + informed_count + extra_count` weights.
    """
    if prior_weights is None:
        prior_weights = [1.0] * (fitted_count + extra_count)
    if len(prior_weights) != fitted_count + extra_count:
        return prior_weights
    weights = torch.as_tensor(prior_weights).to(like)
    total_weight = float(weights.sum()) or 1
    informed_weights = weights.new_full((informed_count,), total_weight / informed_count)
    return torch.cat([weights[:fitted_count], informed_weights, weights[fitted_count:]])


def _fit_and_average(
    candidates: Sequence[_Candidate], prior_weights: Tensor, evidence: EvidenceOrder
) -> BMAModel:
    """Fit `G` candidates with `G` or `m x G` prior weights, and average those that succeed."""
    evidence_power = get_evidence_exponent(evidence)
    group_by_index = {}
    failures = {}
    for i, (name, source) in enumerate(candidates):
        if isinstance(source, MemberGroup):
            group_by_index[i] = source._replace(
                name=name,
                member_names=[name + old.removeprefix(source.name) for old in source.member_names],
                log_evidence=evidence_power * source.log_evidence,
            )
            continue
        try:
            member = source()
        except (ModelFittingError, RuntimeError, ValueError) as error:
            failures[name] = str(error)
            warnings.warn(
                f"Omitted {name}, whose fit failed: {error}", MemberFitWarning, stacklevel=3
            )
        else:
            member_log_evidence = log_evidence(member, evidence)
            log_weights = torch.zeros_like(member_log_evidence[:, None])
            group_by_index[i] = MemberGroup(
                name, [member], [name], log_weights, member_log_evidence
            )
    if not group_by_index:
        raise ModelFittingError(f"No member could be fitted: {failures}")
    groups = list(group_by_index.values())
    representatives = [group.members[0] for group in groups]
    check_members(representatives)
    check_same_outcomes(representatives)
    model = average_groups(groups, prior_weights[..., list(group_by_index)], evidence_power)
    model.failures = failures
    return model


def _fit_member(
    X: Tensor,
    Y: Tensor,
    Yvar: Tensor | None,
    bounds: Tensor,
    columns: list[int],
    kernel: KernelName,
) -> Model:
    """Apply `fit_map_gp` to each output of `n x m` outcomes and variances at `n x d` inputs."""
    gps = [fit_map_gp(*data, bounds, columns, kernel) for data in split_data_by_output(X, Y, Yvar)]
    return gps[0] if len(gps) == 1 else ModelListGP(*gps)


def _fit_extra_member(member: Model) -> Model:
    """Fit `member` in place with BoTorch. The seed is fixed, since retries sample the priors."""
    for gp in get_submodels(member):
        with fork_seeded_rng(0, gp.train_targets.device), torch.enable_grad():
            fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    return member
