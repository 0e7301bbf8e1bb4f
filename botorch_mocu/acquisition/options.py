"""The options that all MOCU classes share, and their translation into a decision."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypedDict, Unpack

import torch
from botorch.acquisition.objective import MCAcquisitionObjective, PosteriorTransform
from botorch.acquisition.risk_measures import RiskMeasureMCObjective
from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.acquisition.actions import (
    MAX_OBJECTIVES,
    Decision,
    ObjectiveSpec,
    TradeOffForm,
    build_decision,
)
from botorch_mocu.acquisition.actions.box_regret import estimate_box_mocu
from botorch_mocu.acquisition.actions.regret import DEFAULT_NUM_SAMPLES
from botorch_mocu.acquisition.arguments import (
    OutcomeConstraint,
    build_sampled_objective,
    extract_constraint_bounds,
    extract_objective_weights,
)
from botorch_mocu.acquisition.context_arguments import (
    ContextValues,
    parse_contexts,
    resolve_column_index,
)
from botorch_mocu.acquisition.gain.nonlinear_decision import (
    NonlinearDecision,
    has_one_to_many_transform,
)
from botorch_mocu.exceptions import InputError, NotLinearError, UnsupportedInputError
from botorch_mocu.models.bma.model_inputs import (
    get_category_codes,
    get_one_hot_groups,
    get_training_inputs,
)
from botorch_mocu.models.bma.to_ensembles import build_ensembles
from botorch_mocu.models.ensemble.contexts import Contexts, average_ensemble
from botorch_mocu.models.gp.inspection import count_outputs, has_linear_outcomes
from botorch_mocu.space import BoxSpace, InputConstraints, LinearConstraints, NonlinearConstraints
from botorch_mocu.support.checks import check_bounds, check_count, check_finite, check_matrix

DiscreteDims = Mapping[int, Sequence[float]] | Sequence[int | Sequence[int]]


class DecisionOptions(TypedDict, total=False):
    r"""The objectives and the feasible actions: keywords of every MOCU class and function.

    Attributes:
        bounds: A `2 x d` box, instead of `actions`. The final choice is anywhere in it.
        discrete_dims: The columns of the box that take only some values, as in
            `optimize_acqf_mixed_alternating`: each with its values, or a list of those that take
            integers.
        cat_dims: Likewise, and an entry of the list may be a list of one-hot columns. A model's
            categorical, one-hot and task columns count as such by default.
        maximize: False to minimize; with several objectives, also one entry for each. Higher
            scores are always better.
        posterior_transform: A weighted sum of the outputs, as the objective.
        objective: An `MCAcquisitionObjective`. One that is not a weighted sum is sampled. With
            several objectives, it picks and scales one output for each. By default, the objectives
            are the unconstrained outputs.
        constraints: Functions of `... x m` outcomes that are `<= 0` where feasible, as in BoTorch.
            Each must be a linear bound on one output that is not an objective.
        infeasible_value: The value, in the objective's units, of a final choice that violates
            `constraints`. By default, three standard deviations worse than the worst action.
        inequality_constraints: Linear constraints on a design, as in `optimize_acqf`.
        equality_constraints: Likewise.
        nonlinear_inequality_constraints: Likewise, but only with `actions`.
        target_fidelities: The columns of `X` that name the source or fidelity, each with the
            value that the final decision is about.
        contexts: Columns of `X` that an experiment sets but an action does not, such as the
            substrate, each with its value in each of `C` contexts. An action's value is its mean
            over the contexts, and its entries in these columns are ignored.
        context_weights: The `C` weights of that mean, which are normalized. By default, equal.
        include_candidates: Let the final choice also be one of the experiments. With the measured
            points as `actions` and no noise, MOCU is then expected improvement.
        seed: The seed of the quasi-random samples, and of the discretization of a box.
    """

    bounds: Tensor | None
    discrete_dims: DiscreteDims | None
    cat_dims: DiscreteDims | None
    maximize: bool | Sequence[bool]
    posterior_transform: PosteriorTransform | None
    objective: MCAcquisitionObjective | None
    constraints: Sequence[OutcomeConstraint] | None
    infeasible_value: float | None
    inequality_constraints: LinearConstraints | None
    equality_constraints: LinearConstraints | None
    nonlinear_inequality_constraints: NonlinearConstraints | None
    target_fidelities: Mapping[int, float] | None
    contexts: ContextValues | None
    context_weights: Tensor | Sequence[float] | None
    include_candidates: bool
    seed: int


@dataclass(frozen=True, eq=False)
class DecisionProblem:
    """A decision, with the information needed to report results in the user's terms.

    Attributes:
        decision: The utility and the actions.
        input_constraints: The constraints on actions and experiments.
        input_dim: The number `d` of columns of an experiment.
        num_outputs: The number `m` of the model's outputs.
        dtype: The dtype of the results.
        ref_point: For a trade-off, the `k` reference values, with the user's signs and offsets.
        user_actions: With contexts, the user's `A x d` rows that `decision.X` stands for.
    """

    decision: Decision | NonlinearDecision
    input_constraints: InputConstraints
    input_dim: int
    num_outputs: int
    dtype: torch.dtype
    ref_point: Tensor | None = None
    user_actions: Tensor | None = None

    def recommend_actions(self) -> Tensor:
        """Return the `n x d` recommendation: the robust action, or the Pareto set."""
        X = self.decision.X if self.user_actions is None else self.user_actions
        return X[self.decision.recommend_indices()].to(self.dtype)

    def estimate_remaining_mocu(self, num_samples: int | None) -> Tensor:
        """Estimate the scalar MOCU from `num_samples` joint posterior samples."""
        if num_samples is None:
            num_samples = DEFAULT_NUM_SAMPLES
        num_samples = check_count("num_samples", num_samples)
        decision = self.decision
        if isinstance(decision, Decision) and decision.box is not None:
            return estimate_box_mocu(decision, self.input_constraints, num_samples).to(self.dtype)
        return decision.estimate_remaining_mocu(num_samples).to(self.dtype)


class _ActionDomain(NamedTuple):
    """The parsed `actions` or `bounds`.

    Attributes:
        argument: The `A x d` table or `2 x d` bounds, as the user passed them.
        actions: The feasible rows, or a box that cannot be enumerated.
        constraints: The input constraints.
        project_fidelities: Sets the fidelity columns of `... x d` designs to their targets.
        contexts: The contexts, of which `actions` have the first.
        user_actions: With contexts and a table, the user's rows for `actions`.
    """

    argument: Tensor
    actions: Tensor | BoxSpace
    constraints: InputConstraints
    project_fidelities: Callable[[Tensor], Tensor]
    contexts: Contexts | None
    user_actions: Tensor | None = None


def build_problem(
    model: Model,
    actions: Tensor | None,
    form: TradeOffForm | None = None,
    ref_point: Tensor | Sequence[float] | None = None,
    /,
    **options: Unpack[DecisionOptions],
) -> DecisionProblem:
    """Validate the arguments, and build the decision from a snapshot of the model.

    Args:
        model: A `BMAModel`, or a fitted Gaussian GP.
        actions: An `A x d` table, or None if `options` has `bounds`.
        form: How objectives are traded off, or None for one objective.
        ref_point: For a trade-off, the `k` worst acceptable values.
        **options: See `DecisionOptions`.

    Returns:
        A problem with a `Decision` if the objectives are linear in Gaussian outputs, and with a
        `NonlinearDecision` otherwise.
    """
    unexpected_names = options.keys() - DecisionOptions.__annotations__.keys()
    if unexpected_names:
        raise TypeError(f"Unexpected keyword argument {min(unexpected_names)!r}.")
    if not isinstance(model, Model):
        raise InputError(
            f"model must be a BoTorch GP, got {type(model).__name__}. Pass a plain GPyTorch "
            "ExactGP as BMAModel([gp])."
        )
    train_X = get_training_inputs(model)
    m = count_outputs(model)
    domain = _parse_actions(model, actions, train_X, options)
    dtype = domain.argument.dtype if domain.argument.is_floating_point() else torch.float64
    d = domain.argument.shape[1] if train_X is None else train_X.shape[1]

    try:
        _check_linear_model(model, options)
        spec, signs, offsets = _parse_objectives(
            m, domain.argument.double(), form, ref_point, options
        )
    except NotLinearError as error:
        if form is not None or options.get("constraints"):
            raise UnsupportedInputError(
                f"{error} That is supported for one objective without outcome constraints."
            ) from None
        nonlinear_decision = _build_nonlinear_decision(model, domain, train_X, d, options)
        return DecisionProblem(
            nonlinear_decision, domain.constraints, d, m, dtype, None, domain.user_actions
        )

    generate_extra_actions = None
    if options.get("include_candidates"):
        generate_extra_actions = partial(_generate_candidate_actions, domain.project_fidelities)
    seed = options.get("seed", 0)
    ensembles = build_ensembles(model)
    if domain.contexts is not None:
        ensembles = [average_ensemble(ensemble, domain.contexts) for ensemble in ensembles]
    decision = build_decision(
        ensembles, spec, domain.actions, seed, generate_extra_actions, train_X
    )
    user_ref_point = None
    if form is not None:
        user_ref_point = (signs * decision.get_ref_point() + offsets).to(dtype)
    return DecisionProblem(
        decision, domain.constraints, d, m, dtype, user_ref_point, domain.user_actions
    )


def _parse_actions(
    model: Model, actions: Tensor | None, train_X: Tensor | None, options: DecisionOptions
) -> _ActionDomain:
    """Parse the `A x d` `actions` or the bounds, with their constraints and target fidelities."""
    bounds = options.get("bounds")
    # Under a risk measure, an action may lack the columns that the environment sets.
    d = None if train_X is None or _has_risk_measure(options) else train_X.shape[1]
    if actions is not None and bounds is None:
        argument = actions
        X = check_matrix("actions", actions, d)
    elif bounds is not None and actions is None:
        argument = bounds
        X = check_bounds(bounds, d)
    else:
        raise InputError("Pass exactly one of actions (a table) and bounds (a box).")
    targets = torch.full_like(X[0], torch.nan)
    for column, value in (options.get("target_fidelities") or {}).items():
        targets[resolve_column_index("target_fidelities", column, len(targets))] = value
    constraints = InputConstraints(
        options.get("inequality_constraints") or (),
        options.get("equality_constraints") or (),
        options.get("nonlinear_inequality_constraints") or (),
        X,
    )
    project_fidelities = partial(_project_fidelities, targets)
    X = project_fidelities(X)
    contexts = parse_contexts(options.get("contexts"), options.get("context_weights"), X)
    is_fixed = ~targets.isnan()
    if contexts is not None:
        for column in contexts.columns:
            if is_fixed[column]:
                raise InputError(f"Column {column} is in both contexts and target_fidelities.")
            if bounds is not None and constraints.matrix[:, column].any():
                raise UnsupportedInputError(
                    f"An input constraint on the context column {column} needs actions, not bounds."
                )
        is_fixed[contexts.columns] = True
    domain = _ActionDomain(argument, X, constraints, project_fidelities, contexts)
    if bounds is None:
        return _filter_table(domain, X)
    if constraints.nonlinear:
        raise UnsupportedInputError("nonlinear_inequality_constraints need actions, not bounds.")
    discrete_values, one_hot_groups = _parse_discrete_columns(model, X, train_X, options)
    discrete_values = {i: values for i, values in discrete_values.items() if not is_fixed[i]}
    one_hot_groups = [group for group in one_hot_groups if not is_fixed[group].any()]
    box = X if contexts is None else contexts.project(X)
    space = BoxSpace(box, constraints, discrete_values, one_hot_groups)
    points = space.enumerate_points()
    return domain._replace(actions=space if points is None else points)


def _filter_table(domain: _ActionDomain, X: Tensor) -> _ActionDomain:
    """Keep the rows of `A x d` `X` that are feasible in every context, and one of each action."""
    contexts = domain.contexts
    if domain.constraints:
        inputs = X.unsqueeze(-2) if contexts is None else contexts.expand(X)
        X = X[domain.constraints.is_feasible(inputs).all(-1)]
    if len(X) == 0:
        raise InputError("No row of actions meets the input constraints.")
    if contexts is None:
        return domain._replace(actions=X)
    distinct, inverse = contexts.project(X).unique(dim=0, return_inverse=True)
    rows = torch.arange(len(X), device=X.device)
    first_rows = rows[: len(distinct)].scatter_reduce(0, inverse, rows, "amin", include_self=False)
    X = X[first_rows.sort().values]
    return domain._replace(actions=contexts.project(X), user_actions=X)


def _parse_discrete_columns(
    model: Model, bounds: Tensor, train_X: Tensor | None, options: DecisionOptions
) -> tuple[dict[int, Tensor | None], list[list[int]]]:
    """Parse the discrete columns of `2 x d` bounds.

    Returns:
        The values of each discrete column, or None for all integers, and the one-hot groups.
    """
    discrete_values: dict[int, Tensor | None] = dict(get_category_codes(model, bounds, train_X))
    one_hot_groups = get_one_hot_groups(model, train_X)
    arguments = {"cat_dims": options.get("cat_dims"), "discrete_dims": options.get("discrete_dims")}
    for name, dims in arguments.items():
        resolve_index = partial(resolve_column_index, name, d=bounds.shape[1])
        for entry in dims or ():
            if isinstance(entry, Sequence) and not isinstance(entry, str):
                one_hot_groups.append(list(map(resolve_index, entry)))
            elif isinstance(dims, Mapping):
                discrete_values[resolve_index(entry)] = bounds.new_tensor(list(dims[entry]))
            else:
                discrete_values[resolve_index(entry)] = None
    return discrete_values, one_hot_groups


def _check_linear_model(model: Model, options: DecisionOptions) -> None:
    """Raise a `NotLinearError` if the outcomes are not Gaussian, or a risk measure is used."""
    has_risk_measure = _has_risk_measure(options)
    if has_one_to_many_transform(model) != has_risk_measure:
        raise UnsupportedInputError(
            "A one-to-many input_transform and a risk measure as objective must be used together."
        )
    if has_risk_measure and options.get("contexts"):
        raise UnsupportedInputError("contexts cannot be combined with a risk measure as objective.")
    if has_risk_measure or not has_linear_outcomes(model):
        raise NotLinearError(
            "model has a nonlinear outcome_transform, or objective is a risk measure."
        )


def _parse_objectives(
    m: int,
    X: Tensor,
    form: TradeOffForm | None,
    ref_point: Tensor | Sequence[float] | None,
    options: DecisionOptions,
) -> tuple[ObjectiveSpec, Tensor, Tensor]:
    """Parse the objectives and the outcome constraints.

    Args:
        m: The number of the model's outputs.
        X: `n x d` designs at which the objective is tested for linearity.
        form: How objectives are traded off, or None for one objective.
        ref_point: For a trade-off, the `k` worst acceptable values.
        options: See `DecisionOptions`.

    Returns:
        The specification, `k` signs and `k` offsets. The user's objectives are
        `signs * objectives + offsets`.
    """
    constraint_bounds = extract_constraint_bounds(options.get("constraints") or (), m, X.device)
    unconstrained_outputs = [j for j in range(m) if j not in constraint_bounds]
    weights, offsets = extract_objective_weights(
        options.get("posterior_transform"), options.get("objective"), unconstrained_outputs, m, X
    )
    num_objectives = len(weights)
    infeasible_value = options.get("infeasible_value")
    if form is None and num_objectives > 1:
        raise InputError(
            f"A model with {num_objectives} objectives needs a posterior_transform, or "
            "qLogMultiObjectiveMOCU."
        )
    if form is not None and not 2 <= num_objectives <= MAX_OBJECTIVES:
        raise InputError(f"There must be 2 to {MAX_OBJECTIVES} objectives, got {num_objectives}.")
    if form not in (None, "hypervolume", "weightings"):
        raise InputError(f"form must be 'hypervolume' or 'weightings', got {form!r}.")
    if infeasible_value is not None and (form is not None or not constraint_bounds):
        raise UnsupportedInputError("infeasible_value needs constraints and one objective.")

    signs = _parse_signs(options, num_objectives, X.device)
    signed_weights = {j: float(signs[k] * weights[k, j]) for k, j in weights.nonzero().tolist()}
    if form is not None and not len(signed_weights) == weights.count_nonzero() == num_objectives:
        raise UnsupportedInputError("objective must take a different output for each entry.")
    signed_ref_point = None
    if ref_point is not None:
        point = torch.as_tensor(ref_point, dtype=torch.float64, device=X.device)
        if point.shape != (num_objectives,):
            raise InputError(
                f"ref_point must have {num_objectives} entries, got {tuple(point.shape)}."
            )
        check_finite("ref_point", point)
        signed_values = (signs * (point - offsets)).tolist()
        signed_ref_point = dict(zip(signed_weights, signed_values, strict=True))
    if infeasible_value is not None:
        infeasible_value = float(signs[0] * (infeasible_value - offsets[0]))
    spec = ObjectiveSpec(
        signed_weights, constraint_bounds, form, signed_ref_point, infeasible_value
    )
    return spec, signs, offsets


def _build_nonlinear_decision(
    model: Model, domain: _ActionDomain, train_X: Tensor | None, d: int, options: DecisionOptions
) -> NonlinearDecision:
    """Build the decision for a sampled objective, with experiments of `d` columns."""
    sign = _parse_signs(options, 1, domain.argument.device)
    objective = build_sampled_objective(
        options.get("posterior_transform"), options.get("objective"), count_outputs(model), sign
    )
    map_to_action = domain.project_fidelities if options.get("include_candidates") else None
    if isinstance(domain.actions, BoxSpace) and d == domain.argument.shape[1]:
        map_to_action = domain.actions.project
    seed = options.get("seed", 0)
    return NonlinearDecision(
        model, objective, domain.actions, map_to_action, seed, train_X, domain.contexts
    )


def _parse_signs(options: DecisionOptions, num_objectives: int, device: torch.device) -> Tensor:
    """Convert `maximize` to `num_objectives` signs: 1 to maximize, and -1 to minimize."""
    maximize = torch.as_tensor(options.get("maximize", True), device=device).bool()
    if maximize.shape not in ((), (num_objectives,)):
        raise InputError(
            f"maximize must have one entry for each of {num_objectives} objectives, got shape "
            f"{tuple(maximize.shape)}."
        )
    return 2.0 * maximize.double().expand(num_objectives) - 1


def _has_risk_measure(options: DecisionOptions) -> bool:
    return isinstance(options.get("objective"), RiskMeasureMCObjective)


def _project_fidelities(targets: Tensor, X: Tensor) -> Tensor:
    """Set the columns of `... x d` designs to the `d` `targets` that are not NaN."""
    return X.where(targets.isnan(), targets)


def _generate_candidate_actions(
    project_fidelities: Callable[[Tensor], Tensor], X: Tensor, posteriors: object
) -> Tensor:
    """Map `b x q x d` experiments to `b x q x 1 x d` actions at the target fidelities."""
    return project_fidelities(X).unsqueeze(-2)
