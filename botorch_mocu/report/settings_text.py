"""A campaign's objectives, constraints and ranges, in sentences."""

from collections.abc import Hashable

from botorch_mocu.campaign.descriptions import (
    describe_conjunction,
    describe_constraint,
    format_exact,
)
from botorch_mocu.campaign.domain import (
    DiscreteRange,
    Lookup,
)
from botorch_mocu.campaign.settings import Settings


def describe_objectives(settings: Settings) -> list[str]:
    """Write a sentence about each target, and about what it is aggregated over."""
    sentences = [f"Maximize {target}." for target in settings.maximize]
    sentences += [f"Minimize {target}." for target in settings.minimize]
    for target, goal in settings.match.items():
        if target in settings.windows:
            low, high = map(format_exact, goal)
            sentences.append(f"Bring {target} between {low} and {high}.")
        else:
            sentences.append(f"Bring {target} to {format_exact(goal)}.")
    if settings.objective_weights:
        terms = [
            f"{format_exact(weight)} for {name}"
            for name, weight in settings.objective_weights.items()
        ]
        sentences.append(f"One unit of improvement is valued at {' and '.join(terms)}.")
    if settings.contexts:
        aggregate = (
            "on average over" if settings.context_aggregation == "mean" else "in the worst case of"
        )
        sentences.append(f"Conditions are judged {aggregate} {format_exact(settings.contexts)}.")
    for name, value in settings.target_fidelity.items():
        sentences.append(f"The target fidelity is {name} = {format_exact(value)}.")
    if settings.covariates:
        sentences.append(f"Predictions are averaged over {format_exact(settings.covariates)}.")
    return sentences


def describe_rules(settings: Settings) -> list[str]:
    """Write a sentence about each constraint, range, computed column and shared factor."""
    sentences = list(map(describe_constraint, settings.parsed_constraints))
    sentences += [_describe_range(feature, settings) for feature in settings.ranges]
    for name, column in settings.parsed_computed.items():
        if isinstance(column, Lookup):
            entries = [f"{format_exact(value)} for {key}" for key, value in column.values.items()]
            sentences.append(f"{name} is looked up by {column.column}: {', '.join(entries)}.")
        else:
            sentences.append(f"{name} = {settings.computed[str(name)]}.")
    if settings.batch_constant:
        sentences.append(f"All runs of a batch share {format_exact(settings.batch_constant)}.")
    return sentences


def _describe_range(feature: Hashable, settings: Settings) -> str:
    feature_range = settings.parsed_ranges[feature]
    if isinstance(feature_range, DiscreteRange):
        text = format_exact(feature_range.values)
    else:
        start = format_exact(feature_range.low)
        if feature_range.min_nonzero:
            start += f", or {format_exact(feature_range.min_nonzero)}"
        text = f"{start} to {format_exact(feature_range.high)}"
        if feature_range.step is not None:
            text += f", in steps of {format_exact(feature_range.step)}"
    if conditions := settings.activity_conditions.get(feature):
        text += f"; only if {describe_conjunction(conditions)}"
    return f"{feature}: {text}."
