"""The comparison of the next experiments' expected gain with their cost."""

from typing import NamedTuple

import numpy as np

# A batch of this size shows gains that no single experiment has; each further one adds little.
MAX_LOOKAHEAD = 16


class BatchValue(NamedTuple):
    """The first `size` suggestions: their expected gain and their cost, both in units of cost."""

    size: int
    expected_gain: float
    cost: float

    @property
    def is_profitable(self) -> bool:
        return self.expected_gain > self.cost


def find_best_batch_size(values: np.ndarray, costs: np.ndarray) -> BatchValue:
    """Find the prefix of a batch with the highest net gain or, if none has any, the best ratio.

    Args:
        values: What each of `n` experiments adds to those before it, in units of cost.
        costs: Their `n` positive costs.
    """
    total_values = values.cumsum()
    total_costs = costs.cumsum()
    net_gains = total_values - total_costs
    best = int((net_gains if net_gains.max() > 0 else total_values / total_costs).argmax())
    return BatchValue(best + 1, float(total_values[best]), float(total_costs[best]))
