"""The state of a campaign as plain data, for the commands and the report."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from botorch_mocu.campaign import Campaign
from botorch_mocu.campaign.output_names import get_output_name
from botorch_mocu.campaign.selection.objectives import compute_objective_values
from botorch_mocu.campaign.surrogate.model import CrossValidation
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.records import Records, to_plain_records, to_records

MIN_INTERACTION_INDEX = 0.02  # A smaller Sobol index is within the estimate's error.
REFERENCE_BATCH_SIZE = 5  # The report's default, so that its table and its text agree.
MIN_FREE_PICKS = 2  # Picks beyond any required replicates, whose own scores may be small.


@dataclass(frozen=True, kw_only=True)
class CampaignStatus:
    """Everything that `botorch-mocu status` shows. Fields that need a model are None without one.

    Attributes:
        best_measured: The feasible design with the best mean result, or the Pareto set.
        recommended: The rows of `Campaign.recommend`; empty if nothing is likely to be feasible.
        by_context: With contexts, the first recommendation's result and prediction in each.
        rivals: The rows of `Campaign.rivals`.
        recommended_without_suspects: The recommendation without unconfirmed outliers, if it
            depends on one.
        better_outside: Better measured designs that the ranges or constraints exclude.
        designs: The numbers of measured, pending, open and failed designs.
        overview: The result of `summarize_model`.
        best_experiment_worth: The highest score in a batch of `REFERENCE_BATCH_SIZE`.
        confirms_next: Whether that batch starts with an untried recommendation.
        next_batch: With `cost` and `unit_value`, the fields of the best `BatchValue`, and
            `should_continue`.
        effects: The first-order Sobol indices of each target.
        interactions: The second-order ones that are not negligible.
        leave_one_out: For each measured column, the statistics of its cross-validation.
    """

    best_measured: Records
    recommended: Records | None = None
    by_context: Records | None = None
    rivals: Records | None = None
    recommended_without_suspects: Records | None = None
    better_outside: Records
    designs: dict[str, int]
    overview: dict[str, Any]
    best_experiment_worth: float | None = None
    confirms_next: bool | None = None
    next_batch: dict[str, Any] | None = None
    effects: Records | None = None
    interactions: Records | None = None
    leave_one_out: dict[Hashable, dict[str, Any]] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, with those of `overview` at the top level."""
        fields: dict[str, Any] = {}
        for name, value in vars(self).items():
            if name == "overview":
                fields |= value
            elif value is not None:
                fields[name] = value
        return fields


def compute_status(campaign: Campaign, batch: pd.DataFrame | None = None) -> CampaignStatus:
    """Compute the status of `campaign`. A `batch` of `ask` may spare scoring one again."""
    status = CampaignStatus(
        best_measured=to_records(campaign, find_best_measured(campaign), with_results=True),
        better_outside=to_records(campaign, find_better_outside(campaign), with_results=True),
        designs=_count_designs(campaign),
        overview=summarize_model(campaign),
    )
    if not campaign.has_model:
        return status
    try:
        recommended = to_records(
            campaign, campaign.study.format_leading_actions(0), with_results=True
        )
        runners_up = to_records(campaign, campaign.rivals(), with_results=True)
    except InputError:  # nothing is likely to be feasible
        recommended = []
        runners_up = []
    max_score, confirms_next = _assess_next_batch(campaign, batch)
    value = campaign.study.next_batch_value
    cross_validations = campaign.study.surrogate.cross_validate()
    return replace(
        status,
        recommended=recommended,
        by_context=_tabulate_contexts(campaign) if recommended else None,
        rivals=runners_up,
        recommended_without_suspects=_recommend_without_suspects(campaign),
        best_experiment_worth=max_score,
        confirms_next=confirms_next,
        next_batch=value._asdict() | {"should_continue": value.is_profitable} if value else None,
        effects=[
            {"target": target} | record
            for target in campaign.targets
            for record in to_plain_records(campaign.effects(target).reset_index())
        ],
        interactions=[
            {"target": target} | record
            for target in campaign.targets
            for record in to_plain_records(campaign.interactions(target))
            if record["share"] >= MIN_INTERACTION_INDEX
        ],
        leave_one_out={
            column: _summarize_cross_validation(result)
            for column, result in cross_validations.items()
        },
    )


def summarize_columns(campaign: Campaign) -> dict[str, Any]:
    """Summarize how the table was read."""
    return {
        "features": campaign.features,
        "read_as": {name: kind for name, kind in campaign.read_as.items() if kind != "number"},
        "in_logs": campaign.study.data.log_scaled_features,
        **{
            key: value
            for key in ("contexts", "covariates", "target_fidelity")
            if (value := getattr(campaign.study.settings, key))
        },
        "ignored": campaign.ignored,
        "remarks": campaign.remarks,
    }


def summarize_model(campaign: Campaign) -> dict[str, Any]:
    """Summarize the columns and, once there is a model, its weights and the remaining MOCU."""
    summary = summarize_columns(campaign)
    task_correlations = campaign.trust
    if len(task_correlations):
        summary["earlier"] = to_plain_records(task_correlations)
    if not campaign.has_model:
        return summary
    summary["suspect_results"] = describe_suspect_results(campaign)
    summary["scales"] = {
        column: warping.name
        for column, warping in campaign.scales.items()
        if warping.name != "linear"
    }
    summary["model_weights"] = campaign.weights.to_dict()
    coefficients = campaign.coefficients
    if len(coefficients):
        summary["coefficients"] = coefficients.to_dict("records")
    summary["remaining_mocu"] = campaign.remaining_mocu()
    ref_point = campaign.ref_point
    if ref_point is not None:
        summary["reference_point"] = ref_point.to_dict()
    return summary


def describe_suspect_results(campaign: Campaign) -> list[str]:
    """Write a sentence about each result that may be a typo."""
    state = campaign.study
    sentences = []
    for suspect in state.surrogate.list_suspect_results():
        if not suspect.is_unconfirmed:
            advice = "Its replicates contradict it: check it"
        elif state.data.design_of_row[suspect.row] in state.designs_to_confirm:
            advice = "The recommendation depends on it: check it, and measure it again"
        else:
            advice = "It counts for this design, but not for others: check it"
        (label,) = state.user_frame.index[[suspect.row]].tolist()
        sentences.append(
            f"{state.user_table.raw_table.format_row(label)}, column {suspect.column!r}: "
            f"{suspect.observed:.5g} is far from the {suspect.expected:.3g} that the other "
            f"results suggest. {advice}."
        )
    return sentences


def find_best_measured(campaign: Campaign) -> pd.DataFrame:
    """Find the feasible design with the best mean result, or the Pareto set of such designs."""
    state = campaign.study
    return _format_with_means(campaign, state.find_incumbents(state.data.is_action))


def find_better_outside(campaign: Campaign) -> pd.DataFrame:
    """Find the designs that would be the best measured if the constraints allowed them."""
    state = campaign.study
    data = state.data
    overall = state.find_incumbents(data.is_measured)
    allowed = state.find_incumbents(data.is_action)
    both = pd.concat([overall, allowed])
    values = compute_objective_values(both, state.settings, data.observations)
    is_dominated = (values[: len(overall), None] <= values[len(overall) :]).all(-1).any(-1)
    return _format_with_means(campaign, overall[~data.is_allowed[overall.index] & ~is_dominated])


def predict_table(campaign: Campaign) -> Records:
    """Predict every row of the table, with its 90% interval."""
    state = campaign.study
    columns = dict(campaign.table.items())
    for name in filter(state.user_table.is_numeric, state.roles.features + state.measured_columns):
        columns[name] = state.user_table.values[name]
    designs, inverse = np.unique(state.data.design_of_user_row, return_inverse=True)
    X = state.data.X[torch.from_numpy(designs)]
    for name, values in (state.surrogate.predict(X) | state.surrogate.predict_intervals(X)).items():
        columns[get_output_name(name, state.user_columns)] = values[inverse]
    return to_records(campaign, pd.DataFrame(columns), with_results=True)


def _format_with_means(campaign: Campaign, means: pd.DataFrame) -> pd.DataFrame:
    """Return one row of each design in the index of `means`, with these as its results."""
    state = campaign.study
    rows = state.format_actions(np.array(means.index)) if len(means) else campaign.table[:0]
    rows[state.output_columns] = means.to_numpy()
    return rows


def _tabulate_contexts(campaign: Campaign) -> Records | None:
    """List the first recommendation's mean result and its prediction in each context."""
    state = campaign.study
    if not state.settings.contexts:
        return None
    grid = state.predict_by_context(state.selector.recommend_designs()[:1])
    columns = dict(grid.contexts.items()) | {
        name: values[0] for name, values in grid.results.items()
    }
    for name, values in grid.predictions.items():
        columns[get_output_name(name, state.user_columns)] = values[0]
    return to_plain_records(pd.DataFrame(columns))


def _count_designs(campaign: Campaign) -> dict[str, int]:
    data = campaign.study.data
    masks = {"measured": data.is_measured, "pending": data.is_pending, "open": data.is_candidate}
    if data.has_failed.any():
        masks["failed"] = data.has_failed
    return {name: int(mask.sum()) for name, mask in masks.items()}


def _recommend_without_suspects(campaign: Campaign) -> Records:
    """Return the recommendation without the unconfirmed outliers, if it depends on one."""
    state = campaign.study.without_unconfirmed_outliers
    if state is None or not campaign.study.designs_to_confirm:
        return []
    try:
        designs = state.selector.recommend_designs()
    except InputError:  # nothing would be likely to be feasible
        return []
    return to_records(campaign, state.format_actions(designs, with_intervals=True))


def _assess_next_batch(campaign: Campaign, batch: pd.DataFrame | None) -> tuple[float, bool]:
    """Return the highest score in a batch of fixed size, and whether a confirmation leads it.

    The first score alone would not do: a confirmation is picked whatever its score, and can raise
    the scores of the picks after it.
    """
    state = campaign.study
    if not state.count_available():
        return 0.0, False
    batch_size = max(REFERENCE_BATCH_SIZE, len(state.designs_to_confirm) + MIN_FREE_PICKS)
    batch_size = min(batch_size, state.count_preferred_candidates())
    if batch is None or len(batch) != batch_size:
        batch = campaign.ask(batch_size)
    untried_rows = state.data.get_rows_to_run(state.selector.find_unconfirmed_recommendations())
    untried_labels = state.data.table.raw_table.frame.index[untried_rows]
    max_score = float(batch[get_output_name("score", state.user_columns)].max())
    return max_score, batch.index[0] in untried_labels


def _summarize_cross_validation(result: CrossValidation) -> dict[str, Any]:
    """Summarize leave-one-out predictions. `r2` is None if the observations are constant."""
    squared_error = float(np.mean((result.mean - result.observed) ** 2))
    is_constant = np.ptp(result.observed) == 0
    return {
        "rmse": squared_error**0.5,
        "r2": None if is_constant else 1 - squared_error / float(result.observed.var()),
        "within_90%_interval": float(result.is_covered.mean()),
    }
