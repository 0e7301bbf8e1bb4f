"""The grouping of designs into actions, by contexts or by a target fidelity.

An action is one setting of the *conditions*: the features that are neither a context nor a
fidelity. It stands for one design in each context, and is identified by one of its designs.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from botorch_mocu.campaign.data.columns import DesignColumns, is_one_of
from botorch_mocu.campaign.data.constraints import check_category_levels
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.space.encoding import assign_design_indices
from botorch_mocu.tables.substances import ColumnKind


class DesignGroups(NamedTuple):
    """The actions and the `C` contexts of `n` designs. Without contexts, each design is an action.

    Attributes:
        action_of_design: For each design, the design that identifies its conditions.
        context_of_design: The index of each design's context, or -1 if it is in none of them.
        context_designs: One design in each context.
        is_action: The `n` mask of the identifying designs that can be recommended.
    """

    action_of_design: np.ndarray
    context_of_design: np.ndarray
    context_designs: np.ndarray
    is_action: np.ndarray

    def count_contexts(self, design_mask: np.ndarray) -> np.ndarray:
        """Count the contexts of each action that are in an `n` mask, by identifying design."""
        actions = self.action_of_design[design_mask & (self.context_of_design >= 0)]
        return np.bincount(actions, minlength=len(design_mask))


def group_designs(
    features: pd.DataFrame,
    substances: Mapping[Hashable, ColumnKind],
    is_allowed: np.ndarray,
    is_eligible: np.ndarray,
    settings: Settings,
) -> DesignGroups:
    """Group designs by their conditions. The contexts are those of the allowed designs.

    Args:
        features: The `n` designs, in raw units.
        substances: The kind of each substance column.
        is_allowed: The `n` mask of the designs within the ranges and the input constraints.
        is_eligible: The allowed ones, except those that have only failed.
        settings: Supplies the context columns and the target fidelity.
    """
    n = len(features)
    if not settings.context_columns:
        return DesignGroups(np.arange(n), np.zeros(n, int), np.zeros(1, int), is_eligible)
    conditions = features.drop(columns=settings.context_columns)
    if not conditions.shape[1]:
        raise InputError(
            f"Every feature is a context or a fidelity ({settings.context_columns}), which leaves "
            "no conditions to choose."
        )

    codes = assign_design_indices(features[settings.context_columns], substances)
    (target_designs,) = _find_target_designs(features, is_allowed, settings).nonzero()
    context_codes, first_indices = np.unique(codes[target_designs], return_index=True)
    if len(context_codes) > POLICY.max_contexts:
        raise InputError(
            f"The contexts {settings.contexts} have {len(context_codes):,} combinations; the limit "
            f"is {POLICY.max_contexts:,}."
        )
    context_of_design = pd.Index(context_codes).get_indexer(codes)

    is_in_context = context_of_design >= 0
    groups = assign_design_indices(conditions, substances)
    order = np.lexsort([~is_eligible, ~is_in_context])
    action_of_design = order[np.unique(groups[order], return_index=True)[1]][groups]
    is_action = (action_of_design == np.arange(n)) & is_eligible & is_in_context
    is_action[action_of_design[is_in_context & ~is_allowed]] = False  # It must serve every context.
    context_designs = target_designs[first_indices]
    if settings.contexts and settings.ranges:  # A sample lacks the designs that are excluded.
        is_action[is_action] = _are_allowed_in_all_contexts(
            features[is_action], features.iloc[context_designs], settings
        )
    if settings.contexts and is_eligible.any() and not is_action.any():
        raise InputError(f"No conditions meet the constraints for all of {settings.contexts}.")
    return DesignGroups(action_of_design, context_of_design, context_designs, is_action)


def _are_allowed_in_all_contexts(
    actions: pd.DataFrame, contexts: pd.DataFrame, settings: Settings
) -> np.ndarray:
    """Test `A` actions for the input constraints that involve a context, in all `C` contexts."""

    def read_column(name: Hashable) -> np.ndarray:
        if name in settings.context_columns:
            return np.tile(contexts[name].to_numpy(), len(actions))
        return actions[name].to_numpy().repeat(len(contexts))

    columns = DesignColumns(read_column, len(actions) * len(contexts), settings)
    is_allowed = np.ones(len(actions), bool)
    for constraint in settings.parsed_constraints:
        if set(settings.list_dependencies(constraint.columns)) & set(settings.contexts):
            is_allowed &= columns.satisfies(constraint).reshape(-1, len(contexts)).all(1)
    return is_allowed


def _find_target_designs(
    features: pd.DataFrame, is_allowed: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return the `n` mask of the allowed designs at the target fidelity."""
    is_target = is_allowed.copy()
    for name, value in settings.target_fidelity.items():
        column = features[name].to_numpy()
        check_category_levels(name, [value], column)
        is_target &= is_one_of(column, [value])
        if not is_target.any():
            raise InputError(f"target_fidelity needs an allowed row with {name!r} = {value!r}.")
    return is_target
