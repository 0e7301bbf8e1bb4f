"""The best designs among those that have been measured."""

import numpy as np
import pandas as pd
import torch
from botorch.utils.multi_objective.pareto import is_non_dominated

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.selection.objectives import compute_objective_values
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate
from botorch_mocu.models.ensemble.contexts import compute_shortfall


def drop_contradicted_results(data: TrainingData, surrogate: Surrogate | None) -> pd.DataFrame:
    """Return `data.observations`, with NaN for each result that its replicates contradict."""
    values = data.observations.to_numpy(copy=True)
    if surrogate is not None:
        for name, rows in surrogate.contradicted_rows.items():
            values[rows, data.output_columns.index(name)] = np.nan
    return pd.DataFrame(values, data.observations.index, data.observations.columns)


def find_incumbents(
    data: TrainingData, surrogate: Surrogate | None, settings: Settings, is_eligible: np.ndarray
) -> pd.DataFrame:
    """Find the feasible design with the best mean result, or the Pareto set of such designs.

    With contexts, these are the actions that have been measured in all of them.

    Args:
        data: The designs and their observations.
        surrogate: If given, the results that it finds contradicted are left out.
        settings: Supplies the targets.
        is_eligible: The mask of the designs to consider.

    Returns:
        The mean of each measured column, indexed by design.
    """
    means = drop_contradicted_results(data, surrogate).groupby(data.design_of_row).mean().dropna()
    if settings.context_columns:
        means = _aggregate_contexts(means, data, settings)
    is_kept = is_eligible[means.index]
    # With windows alone the objective is the distance to them, so the nearest miss is the best.
    if not all(name in settings.windows for name in means):
        is_kept &= data.satisfies_outcome_constraints(means.to_numpy())
    values = torch.tensor(compute_objective_values(means, settings, data.observations)[is_kept])
    return means[is_kept][is_non_dominated(values).numpy()]


def _aggregate_contexts(
    means: pd.DataFrame, data: TrainingData, settings: Settings
) -> pd.DataFrame:
    """Reduce mean results by design to the mean or the worst by action, if it has all contexts."""
    groups = data.groups
    context_count = len(groups.context_designs)
    counts = groups.count_contexts(np.isin(np.arange(len(data.features)), means.index))
    actions = groups.action_of_design[means.index]
    is_kept = (groups.context_of_design[means.index] >= 0) & (counts[actions] == context_count)
    order = np.argsort(actions[is_kept], kind="stable")
    values = torch.tensor(means.to_numpy()[is_kept][order]).view(-1, context_count, means.shape[1])
    aggregates = values.mean(1)
    if settings.context_aggregation == "worst":
        for j, interval in enumerate(data.preferred_intervals):
            worst = compute_shortfall(values[..., j], interval).argmax(1, keepdim=True)
            aggregates[:, j] = values[..., j].gather(1, worst)[:, 0]
    return pd.DataFrame(aggregates.numpy(), np.unique(actions[is_kept]), means.columns)
