"""One immutable state of a campaign, which connects its stages and computes each on demand.

The stages of `Campaign.ask`, in the order of this file:

1. `TrainingData` encodes the table. With ranges, `SearchSpace.generate_candidates` adds rows.
2. `fit_surrogate` fits an ensemble to each measured column.
3. `search_candidates` refines the generated rows, if the space is too large to enumerate.
4. `BatchSelector` calls `build_decision` on the designs that can be recommended.
5. `select_batch` ranks the designs that can be run by `GainEstimator.screen_candidates`, and picks
   among the finalists by `GainEstimator.compute_log_gain`.
6. `format_suggestions` returns their rows, with predictions and explanations.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from botorch_mocu.campaign.analysis.context_grid import ContextGrid, predict_context_grid
from botorch_mocu.campaign.analysis.explanations import explain_initial_design, explain_suggestions
from botorch_mocu.campaign.analysis.incumbents import drop_contradicted_results, find_incumbents
from botorch_mocu.campaign.analysis.probabilities import estimate_optimality_probabilities
from botorch_mocu.campaign.analysis.sensitivity import SensitivityAnalysis
from botorch_mocu.campaign.analysis.shifts import describe_shifts, find_grouping_columns
from botorch_mocu.campaign.analysis.stopping import MAX_LOOKAHEAD, BatchValue, find_best_batch_size
from botorch_mocu.campaign.data.search_space import generate_points
from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.formatting import format_rows, format_suggestions, predict_columns
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.selection.candidate_search import add_batch_groups, search_candidates
from botorch_mocu.campaign.selection.initial_design import select_initial_design
from botorch_mocu.campaign.selection.selector import BatchSelector
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.surrogate.feasibility import FeasibilityModel, fit_feasibility_model
from botorch_mocu.campaign.surrogate.knowledge import encode_knowledge
from botorch_mocu.campaign.surrogate.model import Surrogate, fit_surrogate
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ExclusionReason, ParsedTable


class CampaignState:
    """A table and its settings, and everything derived from them.

    Design indices refer to `data`.

    Attributes:
        user_table: The user's rows.
        settings: The settings, with resolved column names.
        roles: The role of each column.
        initial_data: The data that the surrogate is fitted to. It is `data`, except that it lacks
            the candidates of an evolutionary search.
    """

    def __init__(self, user_table: ParsedTable, settings: Settings) -> None:
        self.user_table = user_table
        self.settings = settings
        self.roles = user_table.roles
        # Each new row changes the sample, so that successive batches see different candidates.
        self._candidate_seed = settings.seed + len(user_table.values)
        if settings.ranges:
            space, points = generate_points(user_table, settings, self._candidate_seed)
            self.initial_data = TrainingData(user_table, settings, space, points)
        else:
            self.initial_data = TrainingData(user_table, settings)
        self._knowledge = encode_knowledge(settings.knowledge, self.initial_data)
        self._sensitivity_analyses: dict[Hashable, SensitivityAnalysis] = {}

    # The stages of `ask`

    @cached_property
    def has_model(self) -> bool:
        """Whether there are enough distinct results to fit a surrogate."""
        data = self.initial_data
        has_enough = data.is_observed.sum(0).min() >= POLICY.min_measured_designs
        return bool(
            has_enough
            and (
                data.observations[self.settings.measured_targets or data.measured_columns].nunique()
                > 1
            ).any()
        )

    @cached_property
    def surrogate(self) -> Surrogate:
        """The posterior of the measured columns. Raises an `InputError` unless `has_model`."""
        if not self.has_model:
            raise InputError(_describe_missing_results(self.initial_data))
        return fit_surrogate(self.initial_data, self._knowledge, self.settings)

    @property
    def _optional_surrogate(self) -> Surrogate | None:
        return self.surrogate if self.has_model else None

    @cached_property
    def feasibility_model(self) -> FeasibilityModel | None:
        """The classifier of failed runs, if there are any. It needs no measured design."""
        if self.has_model:
            return self.surrogate.feasibility_model
        return fit_feasibility_model(self.initial_data)

    @cached_property
    def data(self) -> TrainingData:
        """The user's designs and the final candidates of any ranges."""
        if not self.is_searched or not (self.has_model or self.settings.batch_constant):
            return self.initial_data
        if not self.has_model:
            return self.initial_data.with_points(
                add_batch_groups(self.initial_data, self.settings, self._candidate_seed)
            )
        return self.initial_data.with_points(
            search_candidates(
                self.initial_data, self.surrogate, self.settings, self._candidate_seed
            )
        )

    @cached_property
    def selector(self) -> BatchSelector:
        """The decision among the actions of `data`, and the gain of experiments for it."""
        return BatchSelector(self.data, self.surrogate, self.settings)

    @torch.no_grad()
    def select_batch(self, n: int, may_replicate: bool = True) -> tuple[np.ndarray, list[float]]:
        """Select the `n` designs to measure next.

        Args:
            n: The batch size.
            may_replicate: Whether the designs of `list_replicates` lead the batch.

        Returns:
            The design indices, and their scores, which are NaN without a surrogate.
        """
        data = self.data
        replicates = self.list_replicates()[:n] if may_replicate else []
        candidates = np.flatnonzero(data.get_candidate_mask(n, self.settings.replicate, replicates))
        if self.has_model:
            return self.selector.select_designs(candidates, n, replicates)
        designs = select_initial_design(data, self.feasibility_model, self.settings, candidates, n)
        return designs, [np.nan] * n

    def format_suggestions(self, designs: np.ndarray, scores: list[float]) -> pd.DataFrame:
        """Return the rows to run for a result of `select_batch`. See `Campaign.ask`."""
        if self.has_model:
            explanations = explain_suggestions(
                self.data,
                self.surrogate,
                self.selector.decision,
                self.settings,
                designs,
                self.designs_to_confirm,
            )
        else:
            explanations = explain_initial_design(len(designs))
        columns = predict_columns(
            self.data, self._optional_surrogate, self.feasibility_model, designs
        )
        columns |= {"score": scores} | explanations
        return format_suggestions(self.data, self.settings, designs, columns)

    def format_actions(
        self, actions: np.ndarray, with_intervals: bool = False, **added_columns: np.ndarray
    ) -> pd.DataFrame:
        """Return one row of each action, with its predictions and any `added_columns`.

        An action that serves several contexts is not a row of the table, so it has only conditions.
        """
        predictor = self.surrogate.action_predictor if self.has_model else None
        columns = predict_columns(self.data, predictor, self.feasibility_model, actions)
        if predictor and with_intervals:
            columns |= predictor.predict_intervals(self.data.X[actions])
        if self.settings.contexts and self.feasibility_model:
            log_probability = self.feasibility_model.compute_log_action_probability(
                self.data.X[actions]
            )
            columns["chance_to_work"] = log_probability.exp().numpy()
        positions = self.data.get_representative_rows(actions)
        rows = format_rows(self.data, positions, columns | added_columns)
        if self.settings.contexts:
            contexts = set(self.settings.contexts)
            kept = [*self.roles.features, *self.settings.computed]
            kept = [
                name
                for name in kept
                if contexts.isdisjoint(self.settings.list_dependencies([name]))
            ]
            rows[[name for name in self.user_columns if name not in kept]] = np.nan
            rows.index = pd.Index([f"conditions {action}" for action in actions])
        return rows

    def format_leading_actions(self, challenger_count: int) -> pd.DataFrame:
        """Return the rows of the recommended actions, followed by their likeliest challengers."""
        count = len(self.selector.recommend_designs()) + challenger_count
        probabilities = self.optimality_probabilities.iloc[:count]
        actions = probabilities.index.to_numpy(copy=True)
        return self.format_actions(actions, with_intervals=True, chance_best=probabilities.values)

    def predict_by_context(self, actions: np.ndarray) -> ContextGrid:
        """Predict the `actions` in each context."""
        return predict_context_grid(self.data, self.surrogate, actions, self.settings.contexts)

    # Replicates of outliers

    def list_unconfirmed_rows(self) -> np.ndarray:
        """List the positions of the rows with an outlier that no replicate has settled."""
        if not self.has_model:
            return np.array([], int)
        return np.concatenate(list(self.surrogate.unconfirmed_rows.values()))

    @cached_property
    def without_unconfirmed_outliers(self) -> CampaignState | None:
        """The state without those outliers; None if there are none, or if it has no surrogate."""
        if not len(self.list_unconfirmed_rows()):
            return None
        values = self.user_table.values.copy()
        for name, rows in self.surrogate.unconfirmed_rows.items():
            if len(rows):
                values.loc[values.index[rows], name] = np.nan
        state = CampaignState(replace(self.user_table, values=values), self.settings)
        return state if state.has_model else None

    def _find_recommended_rows(self) -> np.ndarray:
        """Return the positions of the user's rows whose designs are recommended."""
        recommended = self.selector.find_best_designs()
        actions = self.data.groups.action_of_design[self.data.design_of_user_row]
        return np.flatnonzero(np.isin(actions, recommended))

    @cached_property
    def designs_to_confirm(self) -> list[int]:
        """The designs with an unconfirmed outlier that are recommended only with it, or without."""
        rows = self.list_unconfirmed_rows()
        if not len(rows):
            return []
        alternative = self.without_unconfirmed_outliers
        is_best_with = np.isin(rows, self._find_recommended_rows())
        is_best_without = np.isin(rows, alternative._find_recommended_rows() if alternative else [])
        decisive_rows = np.concatenate(
            [rows[is_best_with & ~is_best_without], rows[is_best_without & ~is_best_with]]
        )
        return list(dict.fromkeys(self.data.design_of_row[decisive_rows].tolist()))

    def list_replicates(self) -> list[int]:
        """List the `designs_to_confirm` that can be run."""
        return [design for design in self.designs_to_confirm if self.data.is_runnable[design]]

    def count_available(self) -> int:
        """Count the designs of the largest batch that `select_batch` can suggest."""
        is_available = self.data.is_candidate.copy()
        is_available[self.list_replicates()] = True
        return self.data.count_largest_batch(is_available)

    def count_preferred_candidates(self) -> int:
        """Count the designs of the largest batch without optional replicates. One must exist."""
        mask = self.data.get_candidate_mask(1, self.settings.replicate, self.list_replicates())
        return self.data.count_largest_batch(mask)

    # Stopping

    @cached_property
    def next_batch_value(self) -> BatchValue | None:
        """The most profitable next batch; None without costs, a surrogate or any candidate."""
        unit_value = self.settings.unit_value
        if not (
            unit_value
            and self.data.cost_model.is_known
            and self.has_model
            and self.count_available()
        ):
            return None
        designs, scores = self.select_batch(min(MAX_LOOKAHEAD, self.count_preferred_candidates()))
        costs = self.data.get_costs(designs)
        return find_best_batch_size(unit_value * np.array(scores) * costs, costs)

    # Analysis

    @cached_property
    def uncontradicted_observations(self) -> pd.DataFrame:
        """`data.observations`, with NaN for each result that its replicates contradict."""
        return drop_contradicted_results(self.data, self._optional_surrogate)

    def find_incumbents(self, is_eligible: np.ndarray) -> pd.DataFrame:
        """Return the mean results, by design, of the best feasible designs in a mask."""
        return find_incumbents(self.data, self._optional_surrogate, self.settings, is_eligible)

    @cached_property
    def optimality_probabilities(self) -> pd.Series:
        """By design, the probability of being the best: the recommended ones, then challengers."""
        return estimate_optimality_probabilities(
            self.data,
            self.surrogate,
            self.selector.decision,
            self.selector.recommend_designs(),
            self.settings,
        )

    def get_sensitivity_analysis(self, target: Hashable) -> SensitivityAnalysis:
        """Return the cached sensitivity analysis of a measured column."""
        if target not in self._sensitivity_analyses:
            self._sensitivity_analyses[target] = SensitivityAnalysis(
                self.initial_data, self.surrogate, self.settings, target
            )
        return self._sensitivity_analyses[target]

    # The table

    @property
    def user_frame(self) -> pd.DataFrame:
        """The user's cells as they were given. It is not a copy."""
        return self.user_table.raw_table.frame

    @property
    def user_columns(self) -> pd.Index:
        """The table's columns and the computed ones."""
        names = [name for name in self.settings.computed if name not in self.user_frame]
        return self.user_frame.columns.append(pd.Index(names)) if names else self.user_frame.columns

    @property
    def measured_columns(self) -> list[Hashable]:
        """The measured targets, then the constrained outcomes."""
        return self.roles.measured

    @property
    def output_columns(self) -> list[Hashable]:
        """All targets, then the constrained outcomes."""
        return self.initial_data.output_columns

    @property
    def feature_names(self) -> list[Hashable]:
        """The features that vary."""
        return self.initial_data.feature_names

    @property
    def identifier_columns(self) -> list[Hashable]:
        """The `id` column, or else the columns that were detected as identifiers."""
        if self.settings.id is not None:
            return [self.settings.id]
        ignored = self.roles.ignored
        return [name for name, reason in ignored.items() if reason is ExclusionReason.IDENTIFIER]

    @property
    def remarks(self) -> list[str]:
        """Notes for the user on how the tables were read, and on columns that should be."""
        if not (find_grouping_columns(self.user_table) and self.has_model):
            return self.initial_data.remarks
        return self.initial_data.remarks + describe_shifts(self.user_table, self.surrogate)

    @property
    def is_searched(self) -> bool:
        """Whether the candidates are only a subset of the designs that the ranges allow."""
        return self.initial_data.is_sampled


def _describe_missing_results(data: TrainingData) -> str:
    """State the requirement for a surrogate, and the counts of the least measured column."""
    design_counts = data.is_observed.sum(0)
    column = data.output_columns[design_counts.argmin()]
    return (
        f"Predictions need {POLICY.min_measured_designs} measured designs, not all with the same "
        f"result. Column {column!r} has measured designs: {design_counts.min()}; distinct "
        f"results: {data.observations[column].nunique()}."
    )
