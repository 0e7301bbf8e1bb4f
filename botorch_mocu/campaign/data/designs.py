"""The distinct designs of a table, encoded as tensors, and their observations and status."""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.campaign.data.computed import add_computed_columns
from botorch_mocu.campaign.data.constraints import compute_allowed_rows
from botorch_mocu.campaign.data.contexts import group_designs
from botorch_mocu.campaign.data.costs import CostModel
from botorch_mocu.campaign.data.feature_encoding import FeatureEncoding
from botorch_mocu.campaign.data.loading import get_noise_sources
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.settings import Settings, to_column_list
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.sampled.observations import Measurements
from botorch_mocu.space.encoding import Encoding, assign_design_indices
from botorch_mocu.tables import ParsedTable
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.readings import DetailKey, DetailKind
from botorch_mocu.tables.status import FAILED, PENDING


class EncodedDesigns:
    """A table of `r` rows grouped into `n` designs: rows with equal features are replicates.

    Rows and designs are always referred to by position, never by label. A *candidate* is a design
    that can be suggested as an experiment; an *action* is one that can be recommended.

    Attributes:
        table: The parsed rows.
        output_columns: The `m` targets and constrained outcomes.
        measured_columns: Those that are not computed.
        observations: The `r x m` values of the outputs, NaN where unmeasured.
        design_of_row: The `r` design indices.
        features: The `n` rows of features, in raw units.
        encoding: Maps features to the unit cube.
        encoded_X: The `n x d` encoded features.
        is_open_row: The `r` mask of allowed rows that lack a result and are not pending or failed.
        pending_designs: The design of each pending row, sorted.
        failed_designs: The design of each failed row, sorted.
        is_observed: The `n x m` mask of the columns that any row of a design has a value for.
        is_measured: The `n` mask of the designs with any observation.
        is_pending: Those with a pending row.
        has_failed: Those with a failed row.
        is_allowed: Those within the ranges and the input constraints.
        is_runnable: The allowed ones that are neither pending nor failed.
        is_candidate: The runnable ones that have an open row.
        batch_groups: For each design, the index of its values of `batch_constant`.
        cost_model: The costs of experiments.
        groups: The grouping of designs into actions.
        is_action: The designs that identify an allowed action, unless it has only failed.
    """

    def __init__(
        self, table: ParsedTable, settings: Settings, encoding: Encoding | Mapping[Hashable, bool]
    ) -> None:
        """
        Args:
            table: The parsed rows.
            settings: Supplies the ranges, constraints, noise and cost.
            encoding: An encoding to reuse; or, to fit a new one, whether features are log-scaled.
        """
        table = add_computed_columns(table, settings)
        is_allowed_row = compute_allowed_rows(table, settings)
        self.table = table
        self.measured_columns = table.roles.measured
        self.output_columns = to_column_list([*settings.targets, *self.measured_columns])
        self._is_measured_row = table.results.notna().any(axis=1).to_numpy()
        self.observations = table.values[self.output_columns]
        if len(self.output_columns) > len(self.measured_columns):
            self.observations = self.observations.copy()
            self.observations[~self._is_measured_row] = np.nan

        row_features = table.values[table.roles.features]
        self.design_of_row = assign_design_indices(row_features, table.roles.substances)
        self.features = row_features.iloc[np.unique(self.design_of_row, return_index=True)[1]]
        if not isinstance(encoding, Encoding):
            encoding = FeatureEncoding(self.features, encoding, table.roles, settings)
        self.encoding = encoding
        self.encoded_X = encoding(self.features)

        has_value = self.observations.notna().to_numpy()
        is_pending_row = table.status_masks[PENDING].to_numpy()
        is_failed_row = table.status_masks[FAILED].to_numpy()
        self.is_open_row = ~(has_value.all(-1) | is_pending_row | is_failed_row) & is_allowed_row
        self.pending_designs = np.sort(self.design_of_row[is_pending_row])
        self.failed_designs = np.sort(self.design_of_row[is_failed_row])

        self.is_observed = np.stack([self._to_design_mask(mask) for mask in has_value.T], -1)
        self.is_measured = self._to_design_mask(self._is_measured_row)
        self.is_pending = self._to_design_mask(is_pending_row)
        self.has_failed = self._to_design_mask(is_failed_row)
        self.is_allowed = self._to_design_mask(is_allowed_row)
        self.is_runnable = self.is_allowed & ~self.is_pending & ~self.has_failed
        self.is_candidate = self.is_runnable & self._to_design_mask(self.is_open_row)
        is_eligible = self.is_allowed & (self.is_measured | ~self.has_failed)
        self.groups = group_designs(
            self.features, table.roles.substances, self.is_allowed, is_eligible, settings
        )
        self.is_action = self.groups.is_action
        if (measured_count := self.is_measured.sum()) > POLICY.max_measured_designs:
            raise InputError(
                f"{measured_count} designs are measured; the limit is "
                f"{POLICY.max_measured_designs}."
            )

        self._noise_sources = get_noise_sources(settings, self.measured_columns)
        self._check_noise()
        row_X = (
            self.encoded_X[torch.from_numpy(self.design_of_row)]
            if settings.cost in table.values
            else self.encoded_X
        )
        self.cost_model = CostModel(table, settings, row_X, self.is_open_row)
        self._batch_constant = settings.batch_constant
        self.batch_groups = assign_design_indices(
            self.features[settings.batch_constant], table.roles.substances
        )

    def _to_design_mask(self, row_mask: np.ndarray) -> np.ndarray:
        """Map an `r` mask of rows to the `n` mask of the designs that have any such row."""
        return np.bincount(self.design_of_row[row_mask], minlength=len(self.features)) > 0

    def _check_noise(self) -> None:
        reader = CellReader(self.table.raw_table)
        for source in self._noise_sources.values():
            if isinstance(source, str):
                is_negative = self.table.values[source] < 0
                reader.record_cell_errors(source, is_negative, "must be an sd of 0 or more.")
        reader.raise_errors()

    @property
    def action_designs(self) -> np.ndarray:
        """The design index of each action, sorted. A `Decision` has its actions in this order."""
        return np.flatnonzero(self.is_action)

    @property
    def is_new_candidate(self) -> np.ndarray:
        """The `n` mask of the candidates that lack an observation of some measured column."""
        return self.is_candidate & ~self.is_observed.all(-1)

    def get_measurements(self, column: Hashable, X: Tensor) -> Measurements:
        """Collect the observations of one column, in an order independent of the row order.

        Args:
            column: One of `measured_columns`.
            X: The `n x d` inputs of all designs.
        """
        values = self.table.values

        def get_values(key: Hashable, default: float) -> np.ndarray:
            return values[key].to_numpy(float) if key in values else np.full(len(values), default)

        y = values[column].to_numpy()
        noise_source = self._noise_sources.get(column, np.nan)
        if isinstance(noise_source, str):
            default_sd = get_values(noise_source, np.nan)
        else:
            default_sd = np.array(noise_source, float)
        error_bars = get_values(DetailKey(column, DetailKind.SD), np.nan)
        sd = np.where(np.isnan(error_bars), default_sd, error_bars)
        censoring = np.nan_to_num(get_values(DetailKey(column, DetailKind.SIDE), 0))
        rows = np.flatnonzero(~np.isnan(y))
        rows = rows[np.lexsort([censoring[rows], sd[rows], y[rows], self.design_of_row[rows]])]
        design_indices = torch.tensor(self.design_of_row[rows])
        return Measurements(
            X[design_indices],
            design_indices,
            torch.tensor(y[rows]),
            torch.tensor(sd[rows]),
            torch.tensor(censoring[rows]).double(),
            torch.tensor(rows),
        )

    def get_costs(self, designs: np.ndarray) -> np.ndarray:
        """Return the cost of each design's cheapest open row."""
        costs = self.cost_model.row_costs[self.get_rows_to_run(designs)]
        # Only the open rows of a table must state a cost, so others may have to be estimated.
        is_missing = ~(costs > 0)
        if is_missing.any():
            missing = designs[is_missing]
            costs[is_missing] = self.cost_model.predict_costs(
                self.features.iloc[missing], self.encoded_X[missing]
            )
        return costs

    def get_evaluation_mask(self, designs: np.ndarray) -> Tensor:
        """Return the `k x m` mask of the columns to measure: the missing ones, or else all."""
        is_observed = self.is_observed[designs]
        return torch.from_numpy(~is_observed | is_observed.all(-1, keepdims=True))

    def get_rows_to_run(self, designs: np.ndarray) -> np.ndarray:
        """Return the position of each design's cheapest row, preferring open rows."""
        return self._get_first_rows(
            designs, np.lexsort([self.cost_model.row_costs, ~self.is_open_row])
        )

    def get_representative_rows(self, designs: np.ndarray) -> np.ndarray:
        """Return the position of each design's first row, preferring measured rows."""
        return self._get_first_rows(designs, np.lexsort([~self._is_measured_row]))

    def _get_first_rows(self, designs: np.ndarray, row_order: np.ndarray) -> np.ndarray:
        return row_order[np.unique(self.design_of_row[row_order], return_index=True)[1][designs]]

    def get_candidate_mask(
        self, n: int, allow_replicates: bool, required_designs: list[int]
    ) -> np.ndarray:
        """Return the mask of the designs to select a batch from.

        Args:
            n: The batch size.
            allow_replicates: Whether to include fully observed candidates even if there are `n`
                others.
            required_designs: Designs to include in any case.

        Raises:
            InputError: If fewer than `n` designs are available.
        """
        is_preferred = self.is_new_candidate
        is_preferred[required_designs] = True
        is_available = self.is_candidate | is_preferred
        if is_available.sum() < n:
            raise InputError(self._describe_shortage(n, is_available.sum()))
        if self.count_largest_batch(is_available) < n:
            raise InputError(
                f"{n} experiments were asked for, but at most "
                f"{self.count_largest_batch(is_available)} of the remaining designs share their "
                f"values of batch_constant {self._batch_constant}."
            )
        is_enough = self.count_largest_batch(is_preferred) >= n and not allow_replicates
        mask = is_preferred if is_enough else is_available
        return mask & (np.bincount(self.batch_groups, mask)[self.batch_groups] >= n)

    def count_largest_batch(self, design_mask: np.ndarray) -> int:
        """Count the designs of an `n` mask that one batch can have."""
        return int(np.bincount(self.batch_groups, design_mask).max())

    def _describe_shortage(self, n: int, available_count: int) -> str:
        message = (
            f"{n} experiments were asked for, but {available_count} different designs are "
            "left to measure. Rows with an empty target cell are the candidates."
        )
        exclusions = {
            "marked pending": self.is_pending,
            "marked failed": self.has_failed,
            "outside the ranges or constraints": ~self.is_allowed,
        }
        for cause, mask in exclusions.items():
            if mask.any():
                message += f" Designs {cause}: {mask.sum()}."
        if self.is_pending.any():
            message += (
                " Pending means under way: empty the cells of rows that have not been started."
            )
        return message
