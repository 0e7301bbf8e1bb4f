"""Candidate generation for search spaces that are too large to enumerate."""

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.campaign.data.search_space import (
    convert_features_to_points,
    convert_points_to_features,
)
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.selection.batch_groups import cross_constant_values
from botorch_mocu.campaign.selection.selector import BatchSelector
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate
from botorch_mocu.space.search import run_evolutionary_search


def search_candidates(
    data: TrainingData, surrogate: Surrogate, settings: Settings, seed: int
) -> np.ndarray:
    """Improve the gain per cost and the utility of the points of `data`, by evolutionary search.

    The search is scored by a preliminary decision among the designs of `data`.

    Returns:
        `k x p` distinct points of `data.space`: the sample, the user's rows and the search's best.
    """
    space = data.space
    assert space is not None and data.points is not None
    preliminary_selector = BatchSelector(data, surrogate, settings)

    def score_points(points: np.ndarray) -> tuple[Tensor, Tensor]:
        features = convert_points_to_features(space, points)
        X = data.encode_inputs(features)
        log_gains, utilities = preliminary_selector.screen_inputs(X)
        costs = data.cost_model.predict_costs(features, X[:, : data.encoded_X.shape[1]])
        return log_gains - torch.from_numpy(costs).log(), utilities

    user_points = convert_features_to_points(space, data.user_table.values)
    initial_points = np.concatenate([data.points, user_points])
    best_points = run_evolutionary_search(
        space,
        np.unique(initial_points, axis=0),
        score_points,
        seed,
        min_generations=POLICY.min_search_generations,
        num_survivors=POLICY.screening_pool_size,
    )
    if settings.batch_constant:
        rows = np.concatenate(list(surrogate.unconfirmed_rows.values()))
        replicates = convert_features_to_points(space, data.user_table.values.iloc[rows])
        columns = list(map(space.names.index, settings.batch_constant))
        crossed = cross_constant_values(space, best_points, replicates, columns, seed)
        best_points = np.concatenate([best_points, crossed])
    return np.unique(np.concatenate([initial_points, best_points]), axis=0)


def add_batch_groups(data: TrainingData, settings: Settings, seed: int) -> np.ndarray:
    """Extend the sampled points of `data` by groups that share their `batch_constant` values."""
    space = data.space
    assert space is not None and data.points is not None
    points = np.random.default_rng(seed).permutation(data.points)
    columns = list(map(space.names.index, settings.batch_constant))
    crossed = cross_constant_values(space, points, points[:0], columns, seed)
    return np.unique(np.concatenate([points, crossed]), axis=0)
