"""Covariates as model inputs: columns such as the day, which are recorded but never chosen."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.models.ensemble.contexts import Contexts
from botorch_mocu.space.encoding import Encoding
from botorch_mocu.tables import ParsedTable

# Each context multiplies the cost of a prediction, so further ones are merged into this many.
MAX_COVARIATE_CONTEXTS = 6
UNRECORDED_LEVEL = ""  # The category of a run that has not happened, or of an empty cell.


class CovariateInputs:
    """The `k` inputs that encode the covariates of a table's measured rows.

    Attributes:
        row_X: The `r x k` inputs of the table's rows.
        future_X: The `1 x k` inputs of a future run: a new category, or the median of a number.
        blocks: The groups of inputs that are one-hot encodings.
    """

    def __init__(self, table: ParsedTable) -> None:
        self._is_measured = table.results.notna().any(axis=1).to_numpy()
        columns = {}
        for name in table.roles.covariates:
            cells = table.values[name].where(self._is_measured).to_numpy()
            column = pd.Series([*cells, np.nan], dtype=float if table.is_numeric(name) else object)
            if table.is_numeric(name):
                column = column.fillna(column.median() if column.count() else 0)
            else:
                column = column.fillna(UNRECORDED_LEVEL).astype("category")
            if column[:-1][self._is_measured].nunique() > 1:
                columns[name] = column
        X = torch.zeros(len(self._is_measured) + 1, 0, dtype=torch.float64)
        self.blocks: list[list[int]] = []
        if columns:
            frame = pd.DataFrame(columns)
            encoding = Encoding(frame, {}, {})
            X = encoding(frame)
            self.blocks = encoding.blocks
        self.row_X = X[:-1]
        self.future_X = X[-1:]

    @property
    def input_count(self) -> int:
        return self.row_X.shape[1]

    @property
    def measured_X(self) -> Tensor:
        """The `C x k` distinct inputs of the measured rows."""
        return self.row_X[torch.tensor(self._is_measured)].unique(dim=0)

    def build_contexts(self, columns: list[int]) -> Contexts:
        """Build the contexts that average over `measured_X`, as the model inputs `columns`.

        Merged contexts take their mean input, which keeps the average of additive shifts exact.
        """
        if not self.input_count:
            return Contexts.create_uniform([], self.future_X)
        X = self.measured_X
        groups = X.tensor_split(min(len(X), MAX_COVARIATE_CONTEXTS))
        weights = X.new_tensor([len(group) / len(X) for group in groups])
        return Contexts(columns, torch.stack([group.mean(0) for group in groups]), weights)
