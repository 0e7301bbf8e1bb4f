"""A sentence for each suggested experiment that says why it was selected."""

import numpy as np
import torch

from botorch_mocu.acquisition.actions import Decision
from botorch_mocu.campaign.analysis.incumbents import find_incumbents
from botorch_mocu.campaign.analysis.probabilities import (
    MAX_PARETO_CHALLENGERS,
    estimate_improvement_probabilities,
)
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate

TOP_RANK_FRACTION = 0.1  # The fraction of the actions that are described as predicted to be good.
HIGH_UNCERTAINTY_RATIO = 0.5  # Posterior sd over the results' sd from which a pick is exploration.
UTILITY_TOLERANCE = 1e-9  # Normalized utilities that differ by less are equal up to rounding.
MIN_SHOWN_FRACTION = 0.01  # Whole percentages would show a smaller fraction as 0% or as 1%.


def format_probability(probability: float) -> str:
    """Format a probability as a whole percentage, and never as a certainty."""
    if probability < MIN_SHOWN_FRACTION:
        return "under 1%"
    if probability > 1 - MIN_SHOWN_FRACTION:
        return "over 99%"
    return f"{probability:.0%}"


def explain_initial_design(n: int) -> dict[str, list]:
    """Return the columns of `explain_suggestions` for `n` picks that were made without a model."""
    reason = "Explores: too little is measured to predict."
    return {"chance_to_beat_best": [np.nan] * n, "reason": [reason] * n}


@torch.no_grad()
def explain_suggestions(
    data: TrainingData,
    surrogate: Surrogate,
    decision: Decision,
    settings: Settings,
    designs: np.ndarray,
    designs_to_confirm: list[int],
) -> dict[str, list]:
    """Explain each suggested design.

    Args:
        data: The designs and their observations.
        surrogate: The posterior.
        decision: The decision among `data.action_designs`.
        settings: The campaign's settings.
        designs: The `n` suggested design indices.
        designs_to_confirm: The designs with an unconfirmed outlier that affects the recommendation.

    Returns:
        The columns `chance_to_beat_best` and `reason`, each of length `n`.
    """
    incumbent_means = find_incumbents(data, surrogate, settings, data.is_action)
    is_feasible = data.satisfies_outcome_constraints(incumbent_means.to_numpy())
    incumbents = incumbent_means.index.to_numpy()[is_feasible][:MAX_PARETO_CHALLENGERS]
    actions = data.groups.action_of_design[designs]
    improvement_probabilities = estimate_improvement_probabilities(
        data, surrogate, settings, actions, incumbents
    )
    constraint_probabilities = surrogate.compute_constraint_probability(data.X[designs])

    action_designs = data.action_designs
    action_set = decision.create_action_set(data.X[designs])
    margins = decision.compute_scalarizations()[:, None] - decision.compute_scalarizations(
        action_set
    )
    # The fraction of the actions that are predicted to be better, in the most favourable criterion.
    rank_fractions = (margins > UTILITY_TOLERANCE).double().mean(0).amin(-1).tolist()
    outcome_sds = decision.sds.new_tensor(surrogate.outcome_sds)[decision.output_indices]
    is_uncertain = (action_set.sds > HIGH_UNCERTAINTY_RATIO * outcome_sds).any(-1).tolist()
    recommended = action_designs[decision.find_best_indices().numpy()]
    event = (
        "offering a better trade-off than any so far"
        if decision.is_hypervolume
        else "beating the best so far"
    )

    reasons = []
    for i, design in enumerate(designs):
        if design in designs_to_confirm:
            reason = "Replicates a suspect result, on which the recommendation depends."
            if not data.is_candidate[design]:
                reason += " Enter it in a new row."
        elif settings.contexts and actions[i] in recommended:
            reason = "Tests the recommended conditions in this context."
        elif design != actions[i] and actions[i] in recommended:
            reason = "Tests the recommendation at a lower fidelity."
        elif design in incumbents and not settings.contexts:
            reason = "Confirms the best result so far, which may be due to noise."
        elif design in recommended and data.is_measured[design]:
            reason = "Confirms the recommendation."
        elif design in recommended:
            reason = "Confirms the recommendation, which is untried."
        elif data.is_measured[design]:
            reason = "Confirms a result that may yet prove the best."
        else:
            reason = _describe_new_design(rank_fractions[i], is_uncertain[i])
        if design in designs_to_confirm or actions[i] in incumbents:
            improvement_probabilities[i] = np.nan
        elif len(incumbents):
            probability = format_probability(improvement_probabilities[i])
            reason += f" Its chance of {event} is {probability}."
        if data.outcome_constraints:
            probability = format_probability(constraint_probabilities[i])
            reason += f" Its chance of meeting the limits is {probability}."
        reasons.append(reason)
    return {"chance_to_beat_best": list(improvement_probabilities), "reason": reasons}


def _describe_new_design(rank_fraction: float, is_uncertain: bool) -> str:
    """Classify an unmeasured design as exploration or exploitation."""
    if rank_fraction > TOP_RANK_FRACTION:
        return f"Explores: {rank_fraction:.0%} of the designs look better, but it could beat them."
    if is_uncertain:
        return "Explores: it looks good, but little is known about it."
    return (
        f"Refines: it is predicted to be in the top {max(rank_fraction, MIN_SHOWN_FRACTION):.0%}."
    )
