"""A campaign's status as answers to four questions, in sentences."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

from botorch_mocu.campaign import Campaign
from botorch_mocu.campaign.analysis.explanations import format_probability
from botorch_mocu.campaign.descriptions import format_exact
from botorch_mocu.campaign.output_names import (
    PREDICTION_STATISTICS,
    get_output_name,
    get_statistic_name,
)
from botorch_mocu.campaign.selection.objectives import GainUnit
from botorch_mocu.report.formatting import format_to_sd, format_two_digits
from botorch_mocu.report.records import Records
from botorch_mocu.report.status import CampaignStatus

MIN_USEFUL_R2 = 0.2  # A model that predicts less of the variance barely beats the mean.
MIN_GOOD_R2 = 0.5  # From here on, the model explains more than it leaves.
MIN_MEASURED_COUNT = 8  # With fewer designs, cross-validation says little.

_GAIN_UNITS = {
    GainUnit.HYPERVOLUME: "in hypervolume (the area that the best trade-offs cover on a plot)",
    GainUnit.WEIGHTED_SUM: "in the weighted sum of the targets",
    GainUnit.WINDOW_PROBABILITY: "in the chance of meeting every window",
    GainUnit.STANDARD_DEVIATIONS: "in standard deviations of the results",
}


def compose_answers(campaign: Campaign, status: CampaignStatus) -> dict[str, str]:
    """Say what to make, how sure that is, whether to go on, and whether the model predicts."""
    if status.leave_one_out is None:
        return {"Go on?": "Yes. Too little is measured to predict anything yet."}
    answers = {"Make": "Nothing is likely to meet the constraints yet."}
    if status.recommended and len(status.recommended) == 1:
        answers["Make"] = _describe_design(campaign, status.recommended[0])
        answers["How sure?"] = _describe_certainty(
            campaign, status.recommended[0], status.rivals or []
        )
    elif status.recommended:
        answers = _describe_front(campaign, status.recommended)
    if status.recommended_without_suspects:
        dependence = _describe_dependence(campaign, status.recommended_without_suspects)
        answers["How sure?"] = f"{answers.get('How sure?', '')} {dependence}".lstrip()
    answers["Go on?"] = _describe_remaining_gain(campaign, status)
    answers["Does the model predict?"] = " ".join(
        _describe_cross_validation(column, statistics, is_named=len(status.leave_one_out) > 1)
        for column, statistics in status.leave_one_out.items()
    )
    return answers


def describe_next_runs(campaign: Campaign, batch: Records) -> str:
    """Name the first suggestion of `batch`, and count the others."""
    if not batch:
        return "No design is left to measure."
    first = _describe_design(campaign, batch[0])
    if len(batch) == 1:
        return first
    return f"{first} With room for {len(batch)} runs, add the others that are listed below."


def _get_quantity(campaign: Campaign, record: Mapping[Any, Any], name: str) -> Any:
    """Return what the campaign added to `record` as `name`, or None; never a user's cell."""
    return record.get(get_output_name(name, campaign.study.user_columns))


def _describe_design(campaign: Campaign, record: Mapping[Any, Any]) -> str:
    id_column = campaign.study.settings.id
    identifiers = [key for key in record if key in campaign.ignored or key == id_column]
    design = ", ".join(
        f"{column} = {format_exact(record[column])}"
        for column in [*identifiers, *campaign.features]
        if record[column] is not None
    )
    line_number = _get_quantity(campaign, record, "line")
    return f"{design} (line {line_number})." if line_number else f"{design}."


def _describe_certainty(campaign: Campaign, record: Mapping[Any, Any], runners_up: Records) -> str:
    """Give the prediction of one recommended design, and its probability of being the best."""
    state = campaign.study
    sentences = []
    for column in state.measured_columns:
        mean, sd, low, high = (
            _get_quantity(campaign, record, get_statistic_name(column, statistic))
            for statistic in PREDICTION_STATISTICS
        )
        sentences.append(
            f"{column} is predicted at {format_to_sd(mean, sd)}, with a 90% interval of "
            f"{format_to_sd(low, sd)} to {format_to_sd(high, sd)}."
        )
    chance_feasible = _get_quantity(campaign, record, "chance_feasible")
    if chance_feasible is not None:
        sentences.append(
            f"Its chance of meeting the limits is {format_probability(chance_feasible)}."
        )
    if state.settings.contexts:
        sentences.append(_describe_contexts(campaign))
    else:
        is_measured = any(record[column] is not None for column in state.measured_columns)
        sentences.append("It has been measured." if is_measured else "It has not been tried.")
    if state.is_searched:  # in a continuum, no single design is likely to be the best
        return " ".join(
            [
                *sentences,
                "Similar settings should do about as well, so these need not be hit exactly.",
            ]
        )
    chance, *other_chances = (
        format_probability(_get_quantity(campaign, contender, "chance_best"))
        for contender in [record, *runners_up]
    )
    comparison = f", and the runner-up's is {other_chances[0]}" if runners_up else ""
    return " ".join([*sentences, f"Its chance of being the best is {chance}{comparison}."])


def _describe_contexts(campaign: Campaign) -> str:
    """Say what the recommendation's prediction aggregates, and how much of that is measured."""
    state = campaign.study
    groups = state.data.groups
    measured_count = groups.count_contexts(state.data.is_measured)[
        state.selector.recommend_designs()[0]
    ]
    return (
        f"That is the {state.settings.context_aggregation} of {len(groups.context_designs)} "
        f"contexts, of which it has been measured in {measured_count}."
    )


def _describe_front(campaign: Campaign, records: Records) -> dict[str, str]:
    events = {
        "chance_best": "truly being among the best trade-offs",
        "chance_feasible": "meeting the limits",
    }
    sentences = []
    for name, event in events.items():
        chances = [_get_quantity(campaign, record, name) for record in records]
        if None not in chances:
            sentences.append(
                f"Their chances of {event} run from {format_probability(min(chances))} to "
                f"{format_probability(max(chances))}."
            )
    return {
        "Make": f"One of the {len(records)} recommended trade-offs. None is predicted to beat "
        "another in every target.",
        "How sure?": " ".join(sentences),
    }


def _describe_dependence(campaign: Campaign, alternatives: Records) -> str:
    """Say what the recommendation would be without the suspect results."""
    alternative = "the trade-offs would be others."
    if len(alternatives) == 1:
        alternative = f"it would be {_describe_design(campaign, alternatives[0])}"
    return f"The recommendation depends on a suspect result. Without it, {alternative}"


def _describe_cross_validation(
    column: Hashable, statistics: Mapping[str, Any], is_named: bool
) -> str:
    r2 = statistics["r2"]
    if r2 is None:
        return f"All results of {column} are equal, so its predictions cannot be checked."
    verdict = "yes" if r2 > MIN_GOOD_R2 else "somewhat" if r2 > MIN_USEFUL_R2 else "not yet"
    opening = f"For {column}, {verdict}" if is_named else verdict.capitalize()
    baseline_rmse = statistics["rmse"] / max(1 - r2, sys.float_info.min) ** 0.5
    return (
        f"{opening}: with each result left out in turn, it misses by about "
        f"{format_two_digits(statistics['rmse'])}, where guessing the mean misses by "
        f"{format_two_digits(baseline_rmse)}."
    )


def _describe_remaining_gain(campaign: Campaign, status: CampaignStatus) -> str:
    """Give the remaining MOCU with its assumption. Only costs can lead to advice to stop."""
    state = campaign.study
    if not state.count_available():
        pending = " Some are pending." if status.designs["pending"] else ""
        return f"No design is left to measure.{pending}"
    cross_validations = (status.leave_one_out or {}).values()
    is_predictive = all((statistics["r2"] or 0) > MIN_USEFUL_R2 for statistics in cross_validations)
    verdict = "Yes. The model knows too little to judge what is left to gain."
    if is_predictive and status.designs["measured"] >= MIN_MEASURED_COUNT and status.recommended:
        verdict = (
            "That depends on what an experiment costs and what a gain is worth: set cost and "
            "unit_value for a verdict."
        )
    if status.next_batch:
        verdict = _describe_verdict(status.next_batch)
    gain_unit = _GAIN_UNITS.get(state.selector.gain_unit) or f"in {state.selector.gain_column}"
    per_cost = "" if state.settings.cost is None else " per unit cost"
    sentences = [
        verdict,
        "The true best is expected to be "
        f"{format_two_digits(status.overview['remaining_mocu'])} better {gain_unit}.",
        "This assumes that unmeasured designs resemble the measured ones under the model; an "
        "isolated peak could be far better.",
    ]
    if not status.next_batch:
        sentences.append(
            "The best of the next experiments is expected to gain "
            f"{format_two_digits(status.best_experiment_worth or 0)}{per_cost}."
        )
    if state.designs_to_confirm:
        sentences.append("A suspect result should be confirmed by a measurement.")
    untried_count = len(state.selector.find_unconfirmed_recommendations())
    if untried_count:
        sentences.append(_describe_confirmation(status, untried_count))
    return " ".join(sentences)


def _describe_verdict(batch: Mapping[str, Any]) -> str:
    """Compare the expected gain of the most profitable next batch with its cost."""
    runs = "the next run is" if batch["size"] == 1 else f"the next {batch['size']} runs are"
    comparison = (
        f"{runs} expected to gain {_format_amount(batch['expected_gain'])}, at a cost of "
        f"{_format_amount(batch['cost'])}."
    )
    if batch["should_continue"]:
        return f"Yes. In units of cost, {comparison}"
    return f"No. No batch is expected to repay its cost. At best, {comparison}"


def _format_amount(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"


def _describe_confirmation(status: CampaignStatus, untried_count: int) -> str:
    """Say when `ask` suggests an untried recommendation."""
    if len(status.recommended or []) > 1:
        return (
            f"Untried recommendations: {untried_count}. A batch of several experiments includes "
            "at least one."
        )
    if status.confirms_next:
        return "The untried recommendation should be confirmed, and is the next experiment."
    return "The recommendation is untried; a batch of several experiments includes it."
