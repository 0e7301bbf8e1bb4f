"""Predictions of the measured columns in raw units, from ensembles of their warped values."""

import math
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from botorch_mocu.acquisition.actions import ActionSet, draw_joint_samples
from botorch_mocu.campaign.output_names import INTERVAL_QUANTILES, get_statistic_name
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.sampled.warping import OutcomeWarping

QUANTILE_BLOCK_SIZE = 4096  # Inputs per root search; trades memory for per-call overhead.


class Predictor:
    """The posterior of `m` measured columns.

    Attributes:
        columns: The names of the measured columns.
        warpings: The output warping of each.
        ensembles: The weighted GP mixture of each warped column.
    """

    def __init__(
        self,
        warpings: Mapping[Hashable, OutcomeWarping],
        ensembles: list[Ensemble],
        outcome_constraints: Mapping[int, tuple[float, float]],
    ) -> None:
        self.columns = list(warpings)
        self.warpings = list(warpings.values())
        self.ensembles = ensembles
        self._outcome_constraints = outcome_constraints

    def predict(self, X: Tensor) -> dict[str, np.ndarray]:
        """Predict each column without observation noise.

        Args:
            X: `n x d` model inputs.

        Returns:
            The `n` values of `<column>_mean` and `<column>_sd`, in raw units.
        """
        posterior = ActionSet(tuple(self.ensembles), (), X)
        predictions = {}
        for j, name in enumerate(self.columns):
            mean, sd = self.unwarp_moments(j, posterior.means[:, j], posterior.sds[:, j])
            predictions[get_statistic_name(name, "mean")] = mean
            predictions[get_statistic_name(name, "sd")] = sd
        return predictions

    def warp_interval(self, j: int, interval: tuple[float, float]) -> tuple[float, float]:
        """Map a raw interval of column `j` to warped units."""
        warped = self.warpings[j](torch.tensor(interval, dtype=torch.float64))
        lower, upper = warped.nan_to_num(posinf=math.inf, neginf=-math.inf).tolist()
        return lower, upper

    def unwarp_moments(self, j: int, mean: Tensor, sd: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Map `n` warped moments of column `j` to the centre and half-width of `mean ± sd`."""
        warping = self.warpings[j]
        if warping.name != "linear":
            sd = (warping.back(mean + sd) - warping.back(mean - sd)) / 2
        return warping.back(mean).numpy(), sd.numpy()

    def predict_quantiles(self, X: Tensor, quantile_level: float) -> dict[Hashable, np.ndarray]:
        """Compute a posterior quantile of each column, without observation noise.

        Args:
            X: `n x d` model inputs.
            quantile_level: A probability strictly between 0 and 1.

        Returns:
            The `n` quantiles in raw units, by column.
        """
        quantiles = {}
        for name, ensemble, warping in zip(
            self.columns, self.ensembles, self.warpings, strict=True
        ):
            blocks = [
                ensemble.compute_quantile(ensemble.predict_members(block), quantile_level)[0]
                for block in X.split(1 + (QUANTILE_BLOCK_SIZE - 1) // ensemble.inputs_per_action)
            ]
            quantiles[name] = warping.back(torch.cat(blocks)).numpy()
        return quantiles

    def predict_intervals(self, X: Tensor) -> dict[str, np.ndarray]:
        """Return the `n` values of `<column>_5%` and `<column>_95%` at `n x d` model inputs."""
        quantiles = {
            statistic: self.predict_quantiles(X, quantile_level)
            for statistic, quantile_level in INTERVAL_QUANTILES.items()
        }
        return {
            get_statistic_name(name, statistic): by_column[name]
            for name in self.columns
            for statistic, by_column in quantiles.items()
        }

    @torch.no_grad()
    def compute_constraint_probability(self, X: Tensor) -> np.ndarray:
        """Compute the probability that the true outcomes meet all windows and outcome constraints.

        The columns are treated as independent.

        Args:
            X: `n x d` model inputs.

        Returns:
            The `n` probabilities, without observation noise.
        """
        log_probability = X.new_zeros(len(X))
        for j, (low, high) in self._outcome_constraints.items():
            ensemble = self.ensembles[j]
            warping = self.warpings[j]
            lower, upper = warping(X.new_tensor([low, high])).tolist()
            # `warping.back` clamps to the bounds, so a limit on a bound excludes nothing.
            lower = -math.inf if low <= warping.bounds[0] else lower
            upper = math.inf if high >= warping.bounds[1] else upper
            blocks = map(ensemble.predict_members, X.split(ensemble.block_size))
            log_probability += torch.cat(
                [ensemble.compute_log_probability(block, lower, upper)[0] for block in blocks]
            )
        return log_probability.exp().clamp_max(1).numpy()

    def sample_joint(self, X: Tensor, num_samples: int, seed: int) -> np.ndarray:
        """Sample the true outcomes jointly over designs and columns.

        Args:
            X: `n x d` model inputs.
            num_samples: The number `S` of samples.
            seed: Fixes the samples.

        Returns:
            `S x n x m` samples in raw units.
        """
        samples = draw_joint_samples(self.ensembles, X, num_samples, seed)
        pairs = zip(self.warpings, samples, strict=True)
        return np.stack([warping.back(warped) for warping, warped in pairs], -1)
