"""A classifier of failed runs: the probability that a design can be made and measured."""

import math
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_mocu.campaign.data.training_data import TrainingData
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.models.classification.fit import fit_classifier
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.numerics.sampling import shuffle_rows

MAX_PRIOR_PROBIT = 2.0  # Source tasks give at most 98% certainty, so new runs can override it.
BASELINE_SAMPLE_SIZE = 1024  # Designs that estimate the failure rate of random picks.
RISK_EXPONENT = 2  # Higher values avoid the failing region more, but explore its boundary less.


class FeasibilityModel:
    """The probability that a run succeeds. Failures unrelated to the design are label noise.

    Source tasks with failed runs set the prior probability.
    """

    def __init__(self, data: TrainingData) -> None:
        self._data = data
        self._source_models = [model for model in data.source_models if model.has_failures]
        successful_X = data.encoded_X[data.is_measured]
        self._successful_keys = set(_get_row_keys(successful_X))
        train_X = torch.cat([successful_X, data.encoded_X[data.failed_designs]])
        self._classifier = None
        if len(train_X):
            self._classifier = fit_classifier(
                train_X,
                torch.arange(len(train_X)) < len(successful_X),
                FeatureSpec.from_encoding(data.encoding, data.encoded_X),
                has_label_noise=True,
                prior_probits=self._compute_prior_probits(train_X) if self._source_models else None,
            )
        allowed_designs = shuffle_rows(torch.from_numpy(np.flatnonzero(data.is_allowed)), 0)
        baseline_X = data.encoded_X[allowed_designs[:BASELINE_SAMPLE_SIZE]]
        success_rate = self.compute_log_probability(baseline_X).exp().mean().nan_to_num()
        self._baseline_risk = 1 - float(success_rate.clamp_max(POLICY.safe_success_probability))

    def _compute_prior_probits(self, X: Tensor) -> Tensor:
        """Average the source tasks' probits of success at `n x d` encoded designs, to `n`."""
        decode_column = partial(self._data.decoder.decode_column, X.detach())
        names = {name for model in self._source_models for name in model.shared_features}
        features = pd.DataFrame(
            {name: decode_column(name) for name in self._data.features if name in names},
            range(len(X)),
        )
        probabilities = [model.predict_success(features) for model in self._source_models]
        probits = torch.special.ndtri(torch.stack(probabilities).clamp_max(1))
        return probits.clamp(-MAX_PRIOR_PROBIT, MAX_PRIOR_PROBIT).mean(0)

    def compute_log_probability(self, X: Tensor) -> Tensor:
        """Compute the log probability of success, which is 0 for a measured design.

        Args:
            X: `n x d` encoded designs or model inputs. Derived inputs are ignored.

        Returns:
            The `n` log probabilities.
        """
        X = X[:, : self._data.encoded_X.shape[1]]
        if not len(X):
            return X.new_zeros(0)
        probits = self._compute_prior_probits(X) if self._source_models else None
        if self._classifier is None:
            return torch.special.log_ndtr(probits)
        has_succeeded = torch.tensor([key in self._successful_keys for key in _get_row_keys(X)])
        return self._classifier.compute_log_probability(X, probits).where(~has_succeeded, 0.0)

    def compute_log_discount(self, X: Tensor) -> Tensor:
        """Compute the log factor on the gain of each design as an experiment.

        The factor is `p / max(1, (1 - p) / r) ** RISK_EXPONENT`, with `p` the probability of
        success and `r` the risk of a random design. A failure leaves the target's variance as high
        as it was, so with `p` alone the failing region would keep the highest gains.

        Args:
            X: `n x d` encoded designs or model inputs.

        Returns:
            The `n` log factors.
        """
        log_probability = self.compute_log_probability(X)
        risk_ratio = -log_probability.expm1() / self._baseline_risk
        return log_probability - RISK_EXPONENT * risk_ratio.clamp_min(1).log()

    def compute_log_action_weight(self, X: Tensor) -> Tensor:
        """Compute the log factor on the utility of each design as an action.

        The factor is `min(1, p / POLICY.safe_success_probability)`, so a small risk has no effect.

        Args:
            X: `n x d` model inputs.

        Returns:
            The `n` log factors.
        """
        log_threshold = math.log(POLICY.safe_success_probability)
        return (self.compute_log_action_probability(X) - log_threshold).clamp_max(0)

    def compute_log_action_probability(self, X: Tensor) -> Tensor:
        """Compute the `n` log probabilities of success of `n x d` actions, over all contexts."""
        inputs = self._data.contexts.expand(X)
        log_probabilities = self.compute_log_probability(inputs.flatten(0, 1)).view(
            inputs.shape[:2]
        )
        return log_probabilities.logsumexp(-1) - math.log(inputs.shape[1])


def fit_feasibility_model(data: TrainingData) -> FeasibilityModel | None:
    """Fit the classifier, or return None if neither `data` nor a source task has a failed run."""
    if data.has_failed.any() or any(model.has_failures for model in data.source_models):
        return FeasibilityModel(data)
    return None


def _get_row_keys(X: Tensor) -> list[bytes]:
    """Return a hashable key for each row of the `n x d` `X`, equal only for equal rows."""
    return [row.tobytes() for row in X.detach().numpy() + 0.0]  # Adding 0 turns -0 into 0.
