"""Equations 6 to 8 of Qian et al. (2023): the maximum entropy prior under constraints."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution

from botorch_mocu.exceptions import InputError, KnowledgeWarning
from botorch_mocu.numerics.sampling import shuffle_rows
from botorch_mocu.priors import families
from botorch_mocu.priors.families import Family, State
from botorch_mocu.priors.prior import MKDIPrior
from botorch_mocu.priors.solver import optimize_prior
from botorch_mocu.priors.statements import Range, Statement
from botorch_mocu.priors.subproblem import Objective
from botorch_mocu.support.checks import check_count, check_finite

CONJUGATE_FAMILIES = ("beta", "dirichlet", "normal-wishart")
FAMILIES = ("normal", "log-normal", "gamma", *CONJUGATE_FAMILIES)
MAX_COORDINATES = 600  # The cost of an SLSQP iteration is cubic in their number.
DEFAULT_WISHART_PSEUDO_COUNT = 5.0  # Weak enough for a few observations to outweigh it.
# The size of the reparameterized sample of a regression, which must exceed the dimension.
BASE_REGRESSION_SAMPLES = 256
REGRESSION_SAMPLES_PER_PARAMETER = 4


@dataclass(frozen=True)
class MKDIPResult:
    """The result of `mkdip`.

    Attributes:
        prior: The optimized prior.
        slacks: The violation of each constraint, in the units of that constraint.
        converged: Whether the search converged. False also if constraints conflict.
        conflicts: Descriptions of the constraints that are jointly infeasible.
        held_out: The rows of any `data` that did not build the prior. Update it on these only.
    """

    prior: MKDIPrior
    slacks: Tensor
    converged: bool
    conflicts: list[str]
    held_out: Any


def mkdip(
    family: str,
    constraints: Sequence[Statement] = (),
    *,
    dim: int | None = None,
    names: Sequence[str] | Mapping[str, int] | None = None,
    objective: Literal["entropy", "information", "likelihood"] | None = None,
    beta: float = 0.5,
    data: Tensor | tuple[Tensor, Tensor] | None = None,
    prior_share: float = 0.5,
    likelihood: Callable[..., Distribution] | None = None,
    concentration: float | None = None,
    slack_penalty: float | None = None,
    seed: int = 0,
) -> MKDIPResult:
    r"""Build a maximal knowledge-driven information prior.

    It minimises `-(1 - beta) H[prior] + beta g` subject to the constraints, where `g` is absent
    for "entropy", the expected entropy of an observation for "information" (the maximal data
    information prior), and minus the expected mean log-likelihood of data for "likelihood".
    A log-normal or gamma parameter with a positive `Range` is a scale: `H` is that of its log.

    Args:
        family: One of `FAMILIES`.
        constraints: Statements such as `Expectation` and `Range`, in raw units.
        dim: The number of parameters: 1 by default. For "dirichlet", of categories; for
            "normal-wishart", of variables.
        names: Their names, instead of `dim`. For "dirichlet", the names of binary variables, or
            each variable's number of levels; the parameters are the probabilities of their joint
            states.
        objective: By default "likelihood" if there are data, and else "entropy".
        beta: The weight of `g`, from 0 to 1.
        data: One observation per row; or for a regression, the pair `(X, y)`.
        prior_share: The fraction of the rows, chosen at random, that builds the prior. The others
            are returned, so that no row counts twice.
        likelihood: Maps `n x parameters` samples to the distribution of one observation, with
            `batch_shape` `n`. Beta, Dirichlet and normal-Wishart priors need none. For a
            regression it takes the samples and `r x d` inputs, has `batch_shape` `n x r`, and must
            be differentiable.
        concentration: Fixes the equivalent sample size of a prior of those three families. It is
            optimized by default, except that it is 5 for "normal-wishart".
        slack_penalty: Makes the constraints soft, with this cost for violating one by the standard
            deviation of its integrand. By default they are satisfied whenever that is feasible.
        seed: Fixes the split of the data.

    Returns:
        The prior, the violations of the constraints, and the held-out data.

    Raises:
        InputError: If the knowledge is too weak to give a proper prior.

    Example:
        >>> mkdip("log-normal", [Range(0.1, 2.0, probability=0.9)]).prior
    """
    prior_family = _build_family(family.lower().replace("_", "-"), dim, names, concentration)
    if prior_family.num_coordinates > MAX_COORDINATES:
        raise InputError(
            f"The prior has {prior_family.num_coordinates} free parameters; "
            f"the limit is {MAX_COORDINATES}."
        )
    for i, statement in enumerate(constraints):
        if not isinstance(statement, Statement):
            raise InputError(
                f"constraints[{i}] must be a Statement, such as Expectation or Range, "
                f"got {statement!r}."
            )
    if not 0 <= beta <= 1:
        raise InputError(f"beta must be from 0 to 1, got {beta!r}.")
    if slack_penalty is not None and not slack_penalty > 0:
        raise InputError(f"slack_penalty must be positive, got {slack_penalty!r}.")
    objective = objective or ("entropy" if data is None else "likelihood")
    if (objective == "likelihood") != (data is not None):
        raise InputError(
            f"data must be given if, and only if, objective is 'likelihood', got {objective!r}."
        )
    if isinstance(prior_family, families.LogNormal):
        prior_family.log_entropy_indices = _find_scale_parameters(prior_family, constraints)

    initial_state = prior_family.create_initial_state()
    held_out: Any = None
    if isinstance(data, tuple) and all(isinstance(part, Tensor) for part in data):
        if len(data) != 2 or len(data[0]) != len(data[1]) or likelihood is None:
            raise InputError("A regression needs data=(X, y) of equal length, and a likelihood.")
        if prior_family.kind not in ("multivariate-normal", "log-normal"):
            raise InputError(
                f"A regression's prior must be 'normal' or 'log-normal', got {family!r}."
            )
        splits = [_split_data(part, prior_share, seed) for part in data]
        (X, y), held_out = zip(*splits, strict=True)
        compute_cost = partial(_compute_regression_cost, prior_family, beta, likelihood, X, y)
        cost = Objective(compute_cost, None)
    else:
        prior_data = None
        if data is not None:
            prior_data, held_out = _split_data(data, prior_share, seed)  # type: ignore[arg-type]
            initial_state = prior_family.estimate_initial_state(prior_data)
        cost = _build_objective(prior_family, objective, beta, prior_data, likelihood)

    solution = optimize_prior(prior_family, cost, list(constraints), initial_state, slack_penalty)
    conflicts = [f"constraints[{i}]: {constraints[i]!r}" for i in solution.conflicts]
    if conflicts:
        message = f"These cannot all hold, so the prior is a compromise: {'; '.join(conflicts)}"
        warnings.warn(message, KnowledgeWarning, stacklevel=2)
    elif not solution.converged:
        warnings.warn("The search for a prior did not converge.", KnowledgeWarning, stacklevel=2)
    kind, parameters = prior_family.export_state(solution.state)
    prior = MKDIPrior(kind, **parameters)
    return MKDIPResult(prior, solution.slacks, solution.converged, conflicts, held_out)


def _build_family(
    family: str,
    dim: int | None,
    names: Sequence[str] | Mapping[str, int] | None,
    concentration: float | None,
) -> Family:
    """Validate the arguments of `mkdip` that specify the family, and build it."""
    family = "log-normal" if family == "lognormal" else family
    if family not in FAMILIES:
        raise InputError(f"family must be one of {FAMILIES}, got {family!r}.")
    if concentration is not None and (family not in CONJUGATE_FAMILIES or not concentration > 0):
        raise InputError(
            f"concentration must be positive, and is for {CONJUGATE_FAMILIES} only, "
            f"got {concentration!r} for {family!r}."
        )
    if names is not None and (dim is not None or len(set(names)) != len(names) or not names):
        raise InputError(f"Give either dim or distinct names, got dim={dim!r} and names={names!r}.")
    if family == "dirichlet":
        if names is None:
            names = {"category": check_count("dim", dim, minimum=2)}  # type: ignore[arg-type]
        level_counts = list(names.values()) if isinstance(names, Mapping) else [2] * len(names)
        level_counts = [check_count("levels", count, minimum=2) for count in level_counts]
        return families.Dirichlet(list(names), level_counts, concentration)
    if names is None:
        names = [f"parameter {i}" for i in range(check_count("dim", 1 if dim is None else dim))]
    labels = list(names)
    if family == "beta":
        if len(labels) > 1:
            raise InputError(f"A beta prior has one parameter, got {len(labels)}.")
        return families.Beta(labels, concentration)
    if family == "normal-wishart":
        return families.NormalWishart(labels, concentration or DEFAULT_WISHART_PSEUDO_COUNT)
    if family == "normal":
        return families.Normal(labels)
    return families.Gamma(labels) if family == "gamma" else families.LogNormal(labels)


def _find_scale_parameters(family: Family, statements: Sequence[Statement]) -> list[int]:
    """Find the parameters that `Range` statements put between two positive, finite bounds.

    Maximizing their entropy in raw units would put nearly all the mass in the highest decade.
    """
    ranges = [statement for statement in statements if isinstance(statement, Range)]
    bounded_below = {family.get_index(interval.of) for interval in ranges if interval.low > 0}
    bounded_above = {
        family.get_index(interval.of) for interval in ranges if interval.high < math.inf
    }
    return sorted(bounded_below & bounded_above)


def _compute_regression_cost(
    family: Family,
    beta: float,
    likelihood: Callable[..., Distribution],
    X: Tensor,
    y: Tensor,
    state: State,
) -> Tensor:
    """Compute the "likelihood" objective of `n x d` inputs `X` and `n` outcomes `y` at `state`.

    The samples are reparameterized, because importance weights degenerate when the data constrain
    many coefficients.
    """
    sample_count = (
        BASE_REGRESSION_SAMPLES + REGRESSION_SAMPLES_PER_PARAMETER * family.num_parameters
    )
    samples = family.draw_samples(state, sample_count)
    model = likelihood(samples, X)
    if model.batch_shape != (len(samples), len(X)):
        shape = tuple(model.batch_shape)
        raise InputError(f"The likelihood must have batch_shape samples x rows, got {shape}.")
    log_likelihood = model.log_prob(y.view(-1, *model.event_shape)).mean()
    return -(1 - beta) * family.compute_entropy(state) - beta * log_likelihood


def _split_data(data: Tensor, prior_share: float, seed: int) -> tuple[Tensor, Tensor]:
    """Split `n x ...` data at random into the rows that build the prior and the held-out rows."""
    data = torch.as_tensor(data)
    check_finite("data", data)
    if data.ndim == 0 or len(data) == 0:
        raise InputError(f"data must have a row, got shape {tuple(data.shape)}.")
    if not 0 < prior_share <= 1:
        raise InputError(f"prior_share must be in (0, 1], got {prior_share!r}.")
    order = shuffle_rows(torch.arange(len(data)), seed)
    prior_rows, held_out_rows = order.tensor_split([max(1, round(prior_share * len(data)))])
    return data[prior_rows].detach().double().cpu(), data[held_out_rows.sort().values]


def _build_objective(
    family: Family,
    name: str,
    beta: float,
    data: Tensor | None,
    likelihood: Callable[[Tensor], Distribution] | None,
) -> Objective:
    """Build the objective `name`. `data` are the `n x ...` observations for "likelihood"."""
    if name == "entropy":
        return Objective(lambda state: -family.compute_entropy(state), None)
    if name not in ("information", "likelihood"):
        raise InputError(
            f"objective must be 'entropy', 'information' or 'likelihood', got {name!r}."
        )

    def compute_closed_form(state: State) -> Tensor:
        entropy_cost = -(1 - beta) * family.compute_entropy(state)
        if likelihood is not None:
            return entropy_cost
        if data is None:
            conjugate_term = family.compute_model_entropy(state)
        else:
            conjugate_term = family.compute_log_likelihood(state, data)
        if conjugate_term is None:
            raise InputError(f"objective={name!r} needs a likelihood for a {family.kind} prior.")
        return entropy_cost + (beta if data is None else -beta) * conjugate_term

    def compute_integrand(samples: Tensor) -> Tensor:
        assert likelihood is not None
        model = likelihood(samples)
        if data is None:
            return beta * model.entropy()
        return -beta * model.log_prob(data.unsqueeze(1)).mean(0)

    return Objective(compute_closed_form, None if likelihood is None else compute_integrand)
