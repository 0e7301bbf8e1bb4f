"""A factored likelihood: a discrete signal that the model determines, then a noisy channel."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Readout:
    """Experiments that each observe one integer-coded signal through a noisy channel.

    Models with the same signal are summed before the noise is applied. For many models, this is
    much faster than a dense table of likelihoods.

    Attributes:
        noise_entropy: The `K x E` entropies of the outcome given the model, in nats.
    """

    def __init__(self, levels: Tensor, outcomes: Tensor, probabilities: Tensor) -> None:
        r"""Index the signals and outcomes that can occur.

        Args:
            levels: The `K x E` signal of each model in each experiment, from 0 to `V - 1`.
            outcomes: `V x W` integers: the possible outcomes of each signal.
            probabilities: The `V x W` probabilities of those outcomes.
        """
        num_signals = len(outcomes)
        experiment_indices = torch.arange(levels.shape[1], device=levels.device)
        # A signal key encodes (experiment, signal), and an outcome key (experiment, outcome).
        signal_keys = levels + num_signals * experiment_indices
        signal_keys, self._signal_indices = signal_keys.T.unique(return_inverse=True)
        signals = signal_keys % num_signals
        signal_experiments = (signal_keys // num_signals).unsqueeze(-1)
        self._probabilities = probabilities[signals]

        outcome_codes = outcomes.unique(return_inverse=True)[1]
        num_codes = int(outcome_codes.max()) + 1
        outcome_keys = outcome_codes[signals] + num_codes * signal_experiments
        outcome_keys, self._outcome_indices = outcome_keys.unique(return_inverse=True)
        self._outcome_experiments = outcome_keys // num_codes
        self.noise_entropy = torch.special.entr(probabilities).sum(-1)[levels]

    def totals(self, models: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `sum_k p(outcome | model k) values[k]` for each outcome of each experiment.

        Args:
            models: The indices of `n` models.
            values: Their `n x C` values.

        Returns:
            The `N x C` sums of the `N` possible outcomes, and the `N` indices of their experiments.
        """
        signal_indices = self._signal_indices.index_select(1, models)
        active_signals, signal_sums = _scatter_sum_rows(
            signal_indices, [values] * len(signal_indices), len(self._outcome_indices)
        )
        weighted_sums = (
            signal_sums * probabilities.unsqueeze(-1)
            for probabilities in self._probabilities[active_signals].T
        )
        active_outcomes, outcome_sums = _scatter_sum_rows(
            self._outcome_indices[active_signals].T.contiguous(),
            weighted_sums,
            len(self._outcome_experiments),
        )
        return outcome_sums, self._outcome_experiments[active_outcomes]


def _scatter_sum_rows(
    target_indices: Tensor, sources: Iterable[Tensor], num_targets: int
) -> tuple[Tensor, Tensor]:
    """Add row `j` of source `i` to target row `target_indices[i, j]`.

    Args:
        target_indices: A `w x n` tensor of indices below `num_targets`.
        sources: `w` tensors of shape `n x C`.
        num_targets: The number of possible target rows.

    Returns:
        The `N` sorted indices that occur in `target_indices`, and their `N x C` sums.
    """
    is_active = torch.zeros(num_targets, dtype=torch.bool, device=target_indices.device)
    is_active.index_fill_(0, target_indices.flatten(), True)
    (active_targets,) = is_active.nonzero(as_tuple=True)
    compact_indices = (is_active.cumsum(0) - 1).take(target_indices)
    sums = None
    for row_indices, source in zip(compact_indices, sources, strict=True):
        if sums is None:
            sums = source.new_zeros(len(active_targets), source.shape[1])
        sums.index_add_(0, row_indices, source)
    assert sums is not None
    return active_targets, sums
