"""A campaign's objectives: as an `ObjectiveSpec` on warped outcomes, and on raw results."""

import math
from enum import Enum, auto

import numpy as np
import pandas as pd

from botorch_mocu.acquisition.actions import (
    IntervalIndicator,
    NegativeDistance,
    ObjectiveSpec,
    ObjectiveTransform,
)
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.model import Surrogate


class GainUnit(Enum):
    """The unit of a campaign's scores and of its remaining MOCU."""

    TARGET = auto()  # The raw unit of the only objective.
    STANDARD_DEVIATIONS = auto()  # A sum of distances, each in sds of its column's results.
    WINDOW_PROBABILITY = auto()  # The probability of meeting every window.
    WEIGHTED_SUM = auto()  # The sum of the objectives, each times its `objective_weights`.
    HYPERVOLUME = auto()


def build_objective_spec(
    data: TrainingData, surrogate: Surrogate, settings: Settings
) -> ObjectiveSpec:
    """Translate the targets and the outcome constraints to the surrogate's warped outcomes.

    A value to match is an objective, and a window is a constraint. With windows alone, the
    objective is the probability of meeting them. Several values to match add up their distances,
    each in sds of its results; beside a target to maximize or minimize, they are traded off.
    With `objective_weights`, all objectives are added up.
    """
    constraint_bounds = {
        j: surrogate.warp_interval(j, interval) for j, interval in data.outcome_constraints.items()
    }
    weights: dict[int, float] = {j: sign for j, sign in enumerate(settings.signs) if sign}
    if len(data.output_columns) == 1 and weights and constraint_bounds:
        lower, upper = data.outcome_constraints[0]
        if math.isinf(upper if weights[0] > 0 else lower):  # Improving the target meets its bound.
            constraint_bounds = {}
    transforms: dict[int, ObjectiveTransform] = {}
    for j, name in enumerate(settings.targets):
        if name in settings.match and name not in settings.windows:
            target, _ = surrogate.warp_interval(j, data.preferred_intervals[j])
            transforms[j] = NegativeDistance(target)
    is_trade_off = bool(weights) and len(weights) + len(transforms) > 1
    is_sum_of_distances = len(transforms) > 1 and not is_trade_off
    for j in transforms:
        weights[j] = 1 / surrogate.outcome_sds[j] if is_sum_of_distances else 1
    if settings.objective_weights:
        is_trade_off = False
        weights = {
            j: (settings.signs[j] or 1) * settings.objective_weights[settings.targets[j]]
            for j in weights
        }
    ref_point = {}
    for name, value in settings.reference_point.items():
        j = settings.targets.index(name)
        if j in transforms:
            target = settings.match[name]
            lower, upper = surrogate.warp_interval(j, (target - value, target + value))
            ref_point[j] = (lower - upper) / 2
        else:
            ref_point[j] = weights[j] * surrogate.warp_interval(j, (value, value))[0]

    infeasible_value = None
    if not weights:
        weights[0] = 1
        transforms[0] = IntervalIndicator(*constraint_bounds.pop(0))
        infeasible_value = 0.0
    feasibility = surrogate.feasibility_model
    return ObjectiveSpec(
        weights,
        constraint_bounds,
        form="hypervolume" if is_trade_off else None,
        ref_point=ref_point or None,
        infeasible_value=infeasible_value,
        objective_transforms=transforms,
        compute_log_success=feasibility.compute_log_action_weight if feasibility else None,
    )


def get_gain_unit(spec: ObjectiveSpec, settings: Settings) -> GainUnit:
    """Return the unit of the gains under a result of `build_objective_spec`."""
    if settings.objective_weights:
        return GainUnit.WEIGHTED_SUM
    if spec.form:
        return GainUnit.HYPERVOLUME
    if isinstance(spec.objective_transforms.get(0), IntervalIndicator):
        return GainUnit.WINDOW_PROBABILITY
    return GainUnit.STANDARD_DEVIATIONS if len(spec.weights) > 1 else GainUnit.TARGET


def compute_objective_values(
    results: pd.DataFrame, settings: Settings, reference_observations: pd.DataFrame
) -> np.ndarray:
    """Evaluate the objectives on results in raw units.

    Args:
        results: `n` rows of the measured columns.
        settings: Supplies the targets.
        reference_observations: Rows whose sds normalize the distances that are added up.

    Returns:
        The `n x L` objective values, of which higher is better.
    """
    signed = [sign * results[name] for name, sign in settings.sign_by_target.items() if sign]
    negative_distances = {
        name: -(results[name] - results[name].clip(*np.resize(target, 2))).abs()
        for name, target in settings.match.items()
    }
    point_targets = [name for name in settings.match if name not in settings.windows]
    if settings.objective_weights:
        signs = settings.sign_by_target
        terms = [
            weight * (signs[name] * results[name] if signs[name] else negative_distances[name])
            for name, weight in settings.objective_weights.items()
        ]
        return np.column_stack(terms).sum(1, keepdims=True)
    if signed:
        return np.column_stack(signed + [negative_distances[name] for name in point_targets])
    terms = [
        negative_distances[name] / (reference_observations[name].std(ddof=0) or 1)
        for name in point_targets or negative_distances
    ]
    return np.column_stack(terms).sum(1, keepdims=True)
