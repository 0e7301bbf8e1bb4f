"""Kuramoto oscillators with fixed frequencies: the locking threshold as a function of couplings."""

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.problems.locking import compute_locking_thresholds

# Elements per chunk of coupling matrices (32 MiB in float64). Bounds the peak memory.
_MAX_CHUNK_ELEMENTS = 2**22
# Bounds the time of the worst-case search. Each iteration solves for all active points.
_MAX_ASCENT_ITERATIONS = 40
# The search stops once the predicted relative increase of the threshold is below this.
_ASCENT_TOLERANCE = 1e-6
# Divides the step size after a rejected step. Larger values stop sooner but search more coarsely.
_BACKTRACKING_FACTOR = 3


class OscillatorNetwork:
    """`N` oscillators. A model is the vector of the couplings of their `E` pairs.

    Attributes:
        frequencies: The `N` natural frequencies.
        pairs: The `2 x E` oscillator indices `i < j` of each pair.
        pair_thresholds: The `E` couplings `|omega_i - omega_j| / 2` at which isolated pairs lock.
    """

    def __init__(self, frequencies: Tensor) -> None:
        n = len(frequencies)
        self.frequencies = frequencies
        self.pairs = torch.triu_indices(n, n, offset=1, device=frequencies.device)
        self.pair_thresholds = frequencies[self.pairs].diff(dim=0)[0].abs() / 2

    def find_pair_indices(self, experiments: Tensor) -> Tensor:
        """Find the `n` columns of `pairs` that match `n x 2` experiments, in either order."""
        matches = (experiments.sort(dim=-1).values.unsqueeze(-1) == self.pairs).all(-2)
        is_valid = matches.any(-1)
        if not is_valid.all():
            invalid_experiment = experiments[~is_valid][0].tolist()
            raise InputError(
                f"experiment {invalid_experiment} is not a pair of distinct oscillator indices."
            )
        return matches.nonzero()[:, 1]

    def _solve_thresholds(self, models: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the `...` thresholds of `... x E` models, and their `... x E` gradients."""
        n = len(self.frequencies)
        i, j = self.pairs
        thresholds = []
        gradients = []
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // n**2)
        for chunk in models.detach().reshape(-1, len(i)).split(chunk_size):
            couplings = chunk.new_zeros(len(chunk), n, n)
            couplings[:, i, j] = couplings[:, j, i] = chunk
            threshold, gradient = compute_locking_thresholds(self.frequencies, couplings)
            thresholds.append(threshold)
            gradients.append(gradient[:, i, j])
        return torch.cat(thresholds).view(models.shape[:-1]), torch.cat(gradients).view_as(models)

    def compute_thresholds(self, models: Tensor) -> Tensor:
        """Compute the minimum control strength that locks each model.

        Args:
            models: A `... x E` tensor.

        Returns:
            A tensor of shape `...`, which supports first derivatives with respect to `models`.
        """
        thresholds, gradients = self._solve_thresholds(models)
        if models.requires_grad:
            return thresholds + (gradients * (models - models.detach())).sum(-1)
        return thresholds

    def maximize_thresholds(self, lower: Tensor, upper: Tensor, starts: Tensor) -> Tensor:
        """Maximise the threshold over boxes of couplings by multi-start Frank-Wolfe ascent.

        The weakest couplings are usually the worst case, but a stronger coupling can also detach
        an oscillator from its cluster. So the search starts from `lower` and from `starts`.

        Args:
            lower: The `B x E` lower bounds.
            upper: The `B x E` upper bounds.
            starts: `B x s x E` additional starting points.

        Returns:
            The `B` largest thresholds that the search reaches.
        """
        points = torch.cat([lower.unsqueeze(1), starts], dim=1)
        batch_shape = points.shape[:2]
        lower = lower.unsqueeze(1).expand_as(points).flatten(0, 1)
        upper = upper.unsqueeze(1).expand_as(points).flatten(0, 1)
        points = points.flatten(0, 1).clamp(lower, upper)
        thresholds, gradients = self._solve_thresholds(points)
        step_sizes = torch.ones_like(thresholds)
        for _ in range(_MAX_ASCENT_ITERATIONS):
            directions = upper.where(gradients > 0, lower) - points
            predicted_gains = step_sizes * (gradients * directions).sum(-1)
            (active,) = (predicted_gains > _ASCENT_TOLERANCE * thresholds).nonzero(as_tuple=True)
            if len(active) == 0:
                break
            trial_points = points[active] + step_sizes[active, None] * directions[active]
            trial_thresholds, trial_gradients = self._solve_thresholds(trial_points)
            is_accepted = trial_thresholds > thresholds[active]
            step_sizes[active[~is_accepted]] /= _BACKTRACKING_FACTOR
            accepted = active[is_accepted]
            points[accepted] = trial_points[is_accepted]
            thresholds[accepted] = trial_thresholds[is_accepted]
            gradients[accepted] = trial_gradients[is_accepted]
        return thresholds.view(batch_shape).amax(-1)
