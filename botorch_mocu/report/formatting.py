"""Records as people read them: plain headings, and no more digits than are significant."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from botorch_mocu.campaign import Campaign
from botorch_mocu.campaign.analysis.explanations import format_probability
from botorch_mocu.campaign.descriptions import format_exact
from botorch_mocu.campaign.output_names import (
    PREDICTION_STATISTICS,
    get_output_name,
    get_statistic_name,
)
from botorch_mocu.report.records import Records

MIN_RELATIVE_SD = 1e-9  # Caps the digits of an exact prediction, whose sd is rounding error.
FIXED_POINT_EXPONENTS = range(-6, 5)  # Of the last digit. Beyond these, zeros are hard to count.

_DESIGN_TABLES = (
    "suggestions",
    "predictions",
    "recommended",
    "recommended_without_suspects",
    "by_context",
    "rivals",
    "best_measured",
    "better_outside",
)
_STATISTICS_TABLES = "effects", "interactions", "coefficients", "earlier"


def format_to_sd(value: float, sd: float) -> str:
    """Round `value` to the first digit of `sd`, or to the second where that is a 1 or a 2."""
    if not (math.isfinite(value) and 0 < sd < math.inf):
        return f"{value:.5g}"
    exponent = math.floor(math.log10(max(sd, MIN_RELATIVE_SD * abs(value)) / 3))
    value = round(value, -exponent) + 0.0
    if exponent in FIXED_POINT_EXPONENTS:
        return f"{value:.{max(0, -exponent)}f}"
    if not value:
        return "0"
    return f"{value:.{max(0, math.floor(math.log10(abs(value))) - exponent)}e}"


def format_two_digits(value: float) -> str:
    """Round `value` to two significant digits."""
    return f"{float(f'{value:.2g}'):g}"


def format_result(value: Any) -> str:
    """Format a result as it was entered, but a mean of results to five digits."""
    is_computed = isinstance(value, float) and float(f"{value:.9g}") != value
    return f"{value:.5g}" if is_computed else format_exact(value)


#: The heading and the formatter of each quantity that a campaign adds to a design.
_QUANTITIES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "line": ("line", format_exact),
    "score": ("expected gain", format_two_digits),
    "chance_to_work": ("chance to work", format_probability),
    "chance_feasible": ("chance to meet the limits", format_probability),
    "chance_to_beat_best": ("chance to beat the best", format_probability),
    "chance_best": ("chance to be the best", format_probability),
}


def _format_prediction(
    mean: float | None, sd: float | None, low: float | None, high: float | None
) -> str:
    if mean is None or sd is None:
        return ""
    if not sd:
        return format_result(mean)
    if low is None or high is None:
        return f"{format_to_sd(mean, sd)} ± {format_to_sd(sd, sd)}"
    return f"{format_to_sd(mean, sd)} ({format_to_sd(low, sd)} to {format_to_sd(high, sd)})"


def format_designs(rows: Records, campaign: Campaign) -> list[dict[str, str]]:
    """Format records with the user's columns and the campaign's. `get_reasons` has the reasons."""
    state = campaign.study
    user_columns = state.user_columns
    output_columns = state.output_columns
    specs = dict(_QUANTITIES)
    if state.settings.cost is not None:
        specs["score"] = "expected gain per cost", format_two_digits
    if state.is_searched:  # In a continuum, no single design is likely to be the best.
        del specs["chance_best"]
    quantities = {get_output_name(name, user_columns): spec for name, spec in specs.items()}
    prediction_keys = {
        column: [
            get_output_name(get_statistic_name(column, statistic), user_columns)
            for statistic in PREDICTION_STATISTICS
        ]
        for column in output_columns
    }
    column_of_mean = {keys[0]: column for column, keys in prediction_keys.items()}
    formatted_rows = []
    for row in rows:
        cells = {}
        for key, value in row.items():
            if key in user_columns:
                is_result = key in output_columns
                cells[str(key)] = format_result(value) if is_result else format_exact(value)
            elif key in column_of_mean:
                column = column_of_mean[key]
                heading = get_output_name(f"predicted {column}", user_columns)
                cells[heading] = _format_prediction(*map(row.get, prediction_keys[column]))
            elif key in quantities:
                heading, format_value = quantities[key]
                text = "" if value is None else format_value(value)
                cells[get_output_name(heading, user_columns)] = text
        formatted_rows.append(cells)
    return _drop_empty_columns(formatted_rows)


def get_reasons(rows: Records, user_columns: Collection[Hashable]) -> list[str]:
    """Return the campaign's reason for each record, or an empty list if they have none."""
    key = get_output_name("reason", user_columns)
    return [row[key] for row in rows if key in row]


def format_statistics(rows: Records) -> list[dict[str, str]]:
    """Format effects, interactions, coefficients or earlier campaigns. No key is a user's."""
    formatted_rows = []
    for row in rows:
        cells = {}
        for key, value in row.items():
            match key:
                case "share":
                    cells[key] = f"{value:.0%} ({row['share_5%']:.0%} to {row['share_95%']:.0%})"
                case "mean":
                    statistics = map(row.get, ("mean", "sd", "2.5%", "97.5%"))
                    cells["value (95% interval)"] = _format_prediction(*statistics)
                case "with_interactions":
                    cells["with interactions"] = "" if value is None else f"{value:.0%}"
                case "trust":
                    cells[key] = "" if value is None else format_two_digits(value)
                case "shared_features":
                    cells["features in common"] = format_exact(value)
                case "share_5%" | "share_95%" | "sd" | "2.5%" | "97.5%":
                    pass
                case _:
                    cells[key] = format_exact(value)
        formatted_rows.append(cells)
    return _drop_empty_columns(formatted_rows)


def _drop_empty_columns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    keys = dict.fromkeys(key for row in rows for key in row)
    filled_keys = [key for key in keys if any(row.get(key) for row in rows)]
    return [{key: row.get(key, "") for key in filled_keys} for row in rows]


def format_for_terminal(campaign: Campaign, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Round the output `fields` of a command to their significant digits."""
    state = campaign.study
    formatted = dict(fields)
    for key, value in fields.items():
        if key in _DESIGN_TABLES:
            formatted[key] = format_designs(value, campaign)
        elif key in _STATISTICS_TABLES:
            formatted[key] = format_statistics(value)
        elif key in ("remaining_mocu", "best_experiment_worth"):
            formatted[key] = format_two_digits(value)
        elif key == "model_weights":
            formatted[key] = {
                column: {name: f"{weight:.0%}" for name, weight in weights.items()}
                for column, weights in value.items()
            }
        elif key == "reference_point":
            formatted[key] = {target: f"{reference:.3g}" for target, reference in value.items()}
        elif key in (
            "leave_one_out",
            "confirms_next",
            "next_batch",
        ):  # the answers have them in words
            del formatted[key]
    formatted["reasons"] = get_reasons(fields.get("suggestions", []), state.user_columns)
    return formatted
