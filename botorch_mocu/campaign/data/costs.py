"""The cost of experiments: constant, stated for each row, computed, or estimated from past runs."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from torch import Tensor

from botorch_mocu.campaign.data.columns import DesignColumns
from botorch_mocu.campaign.data.computed import describe_inputs
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables import ParsedTable
from botorch_mocu.tables.cells import CellReader

RIDGE_PENALTY = 0.01  # Small, since a cost is nearly determined by a few features.


class CostModel:
    """The costs of a table's rows and of other designs. Without a `cost` setting, each is 1.

    Attributes:
        row_costs: The `r` costs of the rows, NaN where a cell is empty.
    """

    def __init__(
        self, table: ParsedTable, settings: Settings, row_X: Tensor, is_open_row: np.ndarray
    ) -> None:
        """Read the costs of `r` rows with the `r x d` inputs `row_X`, and check the open ones."""
        self._settings = settings
        self._column: Hashable = settings.cost if settings.cost in table.values else None
        self._is_exact = self._column in (*settings.computed, *settings.ranges)
        if self._column is None:
            self._constant = 1.0 if settings.cost is None else float(settings.cost)
            self.row_costs = np.full(len(table.values), self._constant)
            return
        self.row_costs = table.values[self._column].to_numpy()
        is_invalid = ~(self.row_costs > 0) & is_open_row
        if self._is_exact and is_invalid.any():
            columns = DesignColumns.from_table(table, settings)
            location = describe_inputs(columns, self._column, int(is_invalid.argmax()), settings)
            raise InputError(
                f"The cost {self._column!r} must be positive, but is not at {location}."
            )
        if not settings.ranges:
            reader = CellReader(table.raw_table)
            if is_invalid.any():
                reader.record_cell_errors(self._column, is_invalid, "must be a positive cost.")
            reader.raise_errors()
        is_stated = self.row_costs > 0
        self._stated_X = row_X.numpy()[is_stated]
        self._log_costs = np.log(self.row_costs[is_stated])

    @property
    def is_known(self) -> bool:
        """Whether the costs rest on a setting or on at least one cell."""
        return self._settings.cost is not None and bool((self.row_costs > 0).any())

    def predict_costs(self, features: pd.DataFrame, encoded_X: Tensor) -> np.ndarray:
        """Compute the `k` costs of any designs, from their features or their `k x d` inputs.

        Unless it is constant or a function of the features, the log cost is estimated by ridge
        regression, within the range of the stated costs.
        """
        if self._column is None:
            return np.full(len(features), self._constant)
        if self._is_exact and self._settings.ranges:
            return DesignColumns.from_frame(features, self._settings)[self._column]
        if not len(self._log_costs):
            return np.ones(len(features))
        center = self._stated_X.mean(0)
        X = self._stated_X - center
        gram = X.T @ X + RIDGE_PENALTY * np.eye(X.shape[1])
        slopes = np.linalg.solve(gram, X.T @ self._log_costs)
        log_costs = self._log_costs.mean() + (encoded_X.numpy() - center) @ slopes
        return np.exp(log_costs.clip(self._log_costs.min(), self._log_costs.max()))
