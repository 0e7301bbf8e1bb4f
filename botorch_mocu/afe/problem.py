"""The training data of a descriptor search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from botorch_mocu.afe.expressions import Expression, evaluate_descriptors
from botorch_mocu.afe.features import FeatureBatch
from botorch_mocu.afe.linear_model import LinearModel
from botorch_mocu.afe.tasks import Task
from botorch_mocu.numerics.sampling import shuffle_rows

# An intercept below this fraction of the largest prediction is rounding error, and is set to 0.
INTERCEPT_RTOL = 1e-11
# Random recombinations of column values on which extrapolation is probed; more reduce the noise.
PROBE_COUNT = 1024
# Predictions may spread this much more on the probes without a penalty, as sampling variation.
MAX_UNPENALIZED_SD_RATIO = 1.2
# The penalty in nats per log of excess spread; it trades training fit against stable predictions.
EXTRAPOLATION_PENALTY = 10.0


@dataclass(frozen=True)
class DescriptorProblem:
    """Columns with their physical metadata, and a task.

    Attributes:
        columns: The `d x n` columns, in base units.
        domain_columns: `d x m` further values at which every formula must be defined.
        dimensions: The `d x b` exponents of the base dimensions.
        group_masks: The `d` group bit masks.
        task: The `n` target values, with their loss function.
    """

    columns: Tensor
    domain_columns: Tensor
    dimensions: Tensor
    group_masks: Tensor
    task: Task

    @property
    def row_count(self) -> int:
        return len(self.task.y)

    def select_rows(self, indices: Tensor) -> DescriptorProblem:
        """Restrict the problem to a vector of row indices. Its domain stays the same."""
        ranges = torch.cat([self.columns, self.domain_columns], -1).aminmax(dim=-1)
        return replace(
            self,
            columns=self.columns[:, indices],
            domain_columns=torch.stack(ranges, -1),
            task=type(self.task)(self.task.y[indices]),
        )

    def sample_rows(self, max_count: int, seed: int) -> DescriptorProblem:
        """Restrict the problem to up to `max_count` random rows, in their original order."""
        indices = shuffle_rows(torch.arange(self.row_count), seed)[:max_count]
        return self.select_rows(indices.sort().values)

    def build_primary_features(self) -> FeatureBatch:
        """Build one feature for each column that is not constant."""
        features = FeatureBatch.from_columns(
            self.columns, self.dimensions, self.group_masks, self.domain_columns
        )
        return features.select(features.values.amax(-1) > features.values.amin(-1))

    def compute_loss(self, expressions: Sequence[Expression]) -> float:
        """Compute the relative loss of a model with these descriptors and an intercept."""
        return self.task.compute_loss(evaluate_descriptors(expressions, self.columns))

    def fit_model(
        self,
        expressions: Sequence[Expression],
        has_intercept: bool = True,
        sqrt_weights: Tensor | None = None,
    ) -> LinearModel:
        """Fit slopes and an intercept to descriptors, optionally with `n` square-root weights."""
        descriptors = evaluate_descriptors(expressions, self.columns)
        slopes, intercept = self.task.fit_coefficients(descriptors, has_intercept, sqrt_weights)
        predictions = slopes @ descriptors + intercept
        if abs(intercept) <= INTERCEPT_RTOL * float(predictions.abs().max()):
            intercept = 0.0
        training_error = self.task.compute_error(predictions)
        return LinearModel(list(expressions), slopes.tolist(), intercept, training_error)

    def compute_extrapolation_penalty(self, expressions: Sequence[Expression]) -> float:
        """Penalize, in nats, predictions that spread more when columns are resampled separately."""
        model = self.fit_model(expressions)
        d, n = self.columns.shape
        indices = torch.randint(n, (d, PROBE_COUNT), generator=torch.Generator().manual_seed(0))
        probe_sd = model.predict(self.columns.gather(1, indices)).std()
        sd_ratio = (probe_sd / model.predict(self.columns).std()).nan_to_num(1.0)
        return EXTRAPOLATION_PENALTY * math.log(max(1, float(sd_ratio) / MAX_UNPENALIZED_SD_RATIO))
