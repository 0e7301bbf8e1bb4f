"""The predictions and the results of actions, in each context."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.descriptions import format_exact
from botorch_mocu.campaign.surrogate.model import Surrogate


class ContextGrid(NamedTuple):
    """`A` actions by `C` contexts.

    Attributes:
        contexts: The `C` rows of the context columns.
        labels: Their values as text.
        predictions: The `A x C` values of each statistic of each measured column, by output name.
        results: The `A x C` mean results of each measured column, NaN where unmeasured.
    """

    contexts: pd.DataFrame
    labels: list[str]
    predictions: dict[str, np.ndarray]
    results: dict


def predict_context_grid(
    data: TrainingData, surrogate: Surrogate, actions: np.ndarray, context_columns: list
) -> ContextGrid:
    """Predict the `A` `actions`, which are design indices, in all contexts."""
    groups = data.groups
    contexts = data.features.iloc[groups.context_designs][context_columns].reset_index(drop=True)
    X = data.contexts.expand(data.X[actions]).flatten(0, 1)
    shape = len(actions), len(contexts)
    predictions = surrogate.predict(X) | surrogate.predict_intervals(X)

    action_indices = pd.Index(actions).get_indexer(groups.action_of_design)
    is_in_grid = (action_indices >= 0) & (groups.context_of_design >= 0)
    cells = action_indices[is_in_grid], groups.context_of_design[is_in_grid]
    results = {}
    for name, means in data.observations.groupby(data.design_of_row).mean().items():
        results[name] = np.full(shape, np.nan)
        results[name][cells] = means[is_in_grid]
    return ContextGrid(
        contexts,
        [", ".join(map(format_exact, row)) for row in contexts.to_numpy(object)],
        {name: values.reshape(shape) for name, values in predictions.items()},
        results,
    )
