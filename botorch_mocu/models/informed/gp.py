"""A GP whose mean function and hyperpriors come from statements of domain knowledge."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial

import torch
from botorch.models import SingleTaskGP
from botorch.settings import validate_input_scaling
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.models.gp.serialization import serializable_function
from botorch_mocu.models.gp.transforms import build_transforms
from botorch_mocu.models.informed.formula import (
    MAX_REPORTED_COLUMNS,
    FormulaKernel,
    FormulaMean,
    UncertainFormula,
)
from botorch_mocu.priors import (
    Decreasing,
    Expectation,
    Formula,
    Increasing,
    Irrelevant,
    Knowledge,
    MKDIPrior,
    NoiseLevel,
    Range,
    mkdip,
)

Z_90 = 1.644854  # `NoiseLevel.factor` gives a central 90% interval.
MIN_LENGTHSCALE = 2.5e-2  # BoTorch's default lower bound, for normalized inputs.
MIN_VARIANCE = 1e-8  # Standardized. Tiny, since a correct formula can leave almost no residual.
# Of all the standardized slopes together: they explain 9 / 12 of the variance.
TREND_MEAN_SQUARE = 9
LOG_LENGTHSCALE_OFFSET = -0.5  # The median lengthscale is 0.6 diagonals of the unit cube.
TREND_LOG_LENGTHSCALE_OFFSET = 0.7  # Doubles it, so that the residual GP cannot reverse a trend.
IRRELEVANT_LENGTHSCALE = 40  # The median; a 90% interval is 8 to 200 times the column's range.
# The mean and sd of standardized log variances. A formula leaves less unexplained than a trend.
LOG_OUTPUT_SCALE_PRIOR = {"formula": (-8.0, 4.0), "trend": (-1.0, 1.2)}
LOG_NOISE_PRIOR = {"formula": (-4.5, 3.0), "trend": (-3.5, 1.5)}


def build_informed_gp(
    X: Tensor,
    Y: Tensor,
    Yvar: Tensor | None,
    bounds: Tensor,
    columns: Mapping[Hashable, int],
    knowledge: Sequence[Knowledge],
) -> SingleTaskGP:
    """Build an unfitted GP: a formula or linear trend, plus a Matérn 5/2 residual.

    Args:
        X: The `n x d` inputs, in raw units.
        Y: The `n x 1` outcomes.
        Yvar: Their `n x 1` noise variances, if they are fixed.
        bounds: The `2 x d` bounds of the inputs.
        columns: The index of each input column, by the name that the statements use.
        knowledge: The statements about this output, with no more than one `Formula`.
    """
    input_transform, outcome_transform, input_count, Yvar = build_transforms(
        X, Y, Yvar, bounds, list(range(X.shape[1]))
    )
    outcome_sd = outcome_transform.stdvs.squeeze()
    trends = [statement for statement in knowledge if isinstance(statement, Increasing)]
    formula = next((statement for statement in knowledge if isinstance(statement, Formula)), None)
    raw_bounds = input_transform.untransform(torch.stack([0 * X[0] - 0.5, 0 * X[0] + 0.5]))
    uncertain_formula = UncertainFormula(
        formula or _build_trend_formula(trends, columns, raw_bounds, Y, outcome_sd),
        columns,
        input_map=torch.stack([raw_bounds.mean(0), input_transform.coefficient[0]]),
        outcome_map=torch.stack([outcome_transform.means.squeeze(), outcome_sd]),
        train_X=input_transform(X),
    )
    uncertain_formula.is_user_defined = formula is not None

    mean_kind = "trend" if formula is None else "formula"
    residual_kernel = _build_residual_kernel(X, input_count, columns, knowledge, mean_kind)
    noise_levels = [statement for statement in knowledge if isinstance(statement, NoiseLevel)]
    if len(noise_levels) + (Yvar is not None) > 1:
        raise InputError("Give the noise once: as one NoiseLevel, or as train_Yvar.")
    likelihood = None
    if Yvar is None:
        loc, log_sd = LOG_NOISE_PRIOR[mean_kind]
        if noise_levels:
            loc = 2 * math.log(noise_levels[0].sd / outcome_sd)
            log_sd = 2 * math.log(noise_levels[0].factor) / Z_90
        options = _build_prior_options("noise", X.new_tensor(loc), X.new_tensor(log_sd))
        likelihood = GaussianLikelihood(**options)
    with validate_input_scaling(False):
        return SingleTaskGP(
            X,
            Y,
            Yvar,
            likelihood=likelihood,
            covar_module=residual_kernel + FormulaKernel(uncertain_formula),
            mean_module=FormulaMean(uncertain_formula),
            outcome_transform=outcome_transform,
            input_transform=input_transform,
        ).to(X)


def _build_residual_kernel(
    X: Tensor,
    input_count: int,
    columns: Mapping[Hashable, int],
    knowledge: Sequence[Knowledge],
    mean_kind: str,
) -> ScaleKernel:
    """Build the kernel of the discrepancy from the mean function.

    Args:
        X: The `n x d` inputs.
        input_count: The dimension that sets the typical lengthscale.
        columns: The index of each input column, by name.
        knowledge: The statements.
        mean_kind: A key of `LOG_OUTPUT_SCALE_PRIOR`.
    """
    default_loc = math.log(input_count) / 2 + LOG_LENGTHSCALE_OFFSET
    loc = torch.full_like(X[:1], default_loc)
    for statement in knowledge:
        if isinstance(statement, Irrelevant):
            loc[0, _get_column_index(statement, columns)] = math.log(IRRELEVANT_LENGTHSCALE)
        elif isinstance(statement, Increasing):
            index = _get_column_index(statement, columns)
            loc[0, index] = default_loc + TREND_LOG_LENGTHSCALE_OFFSET
    options = _build_prior_options("lengthscale", loc, torch.ones_like(loc), MIN_LENGTHSCALE)
    matern = MaternKernel(ard_num_dims=X.shape[1], **options)
    loc, log_sd = X.new_tensor(LOG_OUTPUT_SCALE_PRIOR[mean_kind])
    return ScaleKernel(matern, **_build_prior_options("outputscale", loc, log_sd))


def _build_prior_options(
    name: str, loc: Tensor, log_sd: Tensor, lower_bound: float = MIN_VARIANCE
) -> dict[str, object]:
    """Build the GPyTorch keywords that give the parameter `name` a log-normal prior.

    Args:
        name: The name of the parameter.
        loc: The mean of its log, in the parameter's shape.
        log_sd: The standard deviation of its log, in the same shape.
        lower_bound: The bound of its constraint.
    """
    prior = MKDIPrior("log-normal", loc=loc, scale=log_sd)
    initial_value = prior.mode.clamp_min(2 * lower_bound)
    return {
        f"{name}_prior": prior,
        f"{name}_constraint": GreaterThan(lower_bound, transform=None, initial_value=initial_value),
    }


def _get_column_index(statement: Increasing | Irrelevant, columns: Mapping[Hashable, int]) -> int:
    if statement.feature not in columns:
        names = list(columns)[:MAX_REPORTED_COLUMNS]
        raise InputError(f"{statement} names no column. There are: {names}.")
    return columns[statement.feature]


@cache
def _get_positive_slope_prior() -> MKDIPrior:
    """Return the prior of a slope that is positive with probability 0.95, with mean square 1."""
    mean_square = Expectation(lambda slope: slope[:, 0] ** 2, at_most=1.0)
    return mkdip("normal", [Range(low=0.0), mean_square]).prior


def _build_trend_formula(
    trends: list[Increasing],
    columns: Mapping[Hashable, int],
    bounds: Tensor,
    Y: Tensor,
    outcome_sd: Tensor,
) -> Formula:
    """Build a linear formula with an intercept, and one slope for each trend.

    Args:
        trends: The `Increasing` and `Decreasing` statements.
        columns: The index of each input column, by name.
        bounds: The `2 x d` bounds of the inputs.
        Y: The `n x 1` outcomes.
        outcome_sd: Their standard deviation.
    """
    slope_prior = _get_positive_slope_prior()
    slope_rms = outcome_sd.item() * math.sqrt(TREND_MEAN_SQUARE / max(1, len(trends)))
    centers = bounds.mean(0).tolist()
    spans = (bounds[1] - bounds[0]).tolist()
    priors: dict[str | tuple[str, ...], MKDIPrior] = {
        "intercept": MKDIPrior("normal", loc=Y.mean(), scale=outcome_sd)
    }
    terms = []
    for i, trend in enumerate(trends):
        column = _get_column_index(trend, columns)
        sign = -1 if isinstance(trend, Decreasing) else 1
        terms.append((column, centers[column], sign * spans[column]))
        priors[f"slope{i}"] = MKDIPrior(
            "normal", loc=slope_rms * slope_prior.loc, scale=slope_rms * slope_prior.scale
        )
    return Formula(partial(evaluate_linear_trend, terms), priors)


@serializable_function("linear_trend")
def evaluate_linear_trend(
    terms: list[tuple[int, float, float]], x: Mapping[Hashable, Tensor], **coefficients: Tensor
) -> Tensor:
    """Evaluate `intercept + sum_i slope_i (x_i - center_i) / signed_span_i`.

    Args:
        terms: For each slope, its column, and the center and the signed span of that column.
        x: The columns, each of shape `... x n`.
        coefficients: The scalar intercept, and then the slopes. Only their order is used, because
            saved models hold their names.
    """
    intercept, *slopes = coefficients.values()
    return intercept + sum(
        slope * (x[column] - center) / signed_span
        for (column, center, signed_span), slope in zip(terms, slopes, strict=True)
    )
