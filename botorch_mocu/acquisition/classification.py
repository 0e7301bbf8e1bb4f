"""MOCU for a GP classifier: the expected reduction of its error rate by one label."""

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.utils.transforms import t_batch_mode_transform
from gpytorch.likelihoods import BernoulliLikelihood
from torch import Tensor
from torch.special import ndtr

from botorch_mocu.decision import Soft
from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.models.classification.gp_classifier import GPClassifier
from botorch_mocu.models.ensemble.ensemble import Ensemble
from botorch_mocu.models.ensemble.generic_gp import GenericGP
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.models.gp.copying import copy_frozen
from botorch_mocu.numerics.normal import compute_orthant_covariance
from botorch_mocu.numerics.sampling import draw_sobol, shuffle_rows
from botorch_mocu.support.checks import check_bounds, check_count, check_matrix

# The elements in one chunk's `M x b x N` tensors: trades cache use against call overhead.
MAX_CHUNK_ELEMENTS = 2**16
# Keeps the conditional probabilities finite if a label is certain.
MIN_LABEL_PROBABILITY = 1e-12
# Avoids 0 / 0 where the latent function has no variance.
MIN_LATENT_VARIANCE = 1e-300
# A label and its latent value can be almost perfectly correlated, which needs a finer quadrature.
NUM_AGREEMENT_NODES = 48


def _compute_probits(posteriors: MemberPosteriors) -> tuple[Tensor, Tensor]:
    """Compute `M x n` probits `z`, with `P(label = 1) = Phi(z)`, and `(1 + variance)^(-1/2)`."""
    inverse_sds = (1 + posteriors.variance[:, 0]).rsqrt()
    return posteriors.mean[:, 0] * inverse_sds, inverse_sds


class ClassifierMOCU(AcquisitionFunction):
    r"""The expected reduction of a classifier's error rate on a table or a box by one more label.

    With `p(a) = P(label at a is 1)`, the value is the mean over the points `a` of
    `E_y[max(p(a | y), 1 - p(a | y))] - max(p(a), 1 - p(a))`. The joint probability of two labels
    has a closed form, so no model is refitted (Zhao et al., 2021).

    Example:
        >>> acqf = ClassifierMOCU(GPClassifier(train_X, train_Y, bounds), bounds=bounds)
        >>> optimize_acqf(acqf, bounds, q=1, num_restarts=4, raw_samples=256)
    """

    def __init__(
        self,
        model: Model,
        points: Tensor | None = None,
        *,
        bounds: Tensor | None = None,
        measure: Soft | None = Soft(20.0),  # noqa: B008
        num_points: int = 1024,
        seed: int = 0,
    ) -> None:
        r"""Compute the class probabilities at the points that are to be classified.

        Args:
            model: A `GPClassifier`, or a variational GP with a `BernoulliLikelihood`.
            points: The `N x d` table that is to be classified.
            bounds: A `2 x d` box, instead of `points`.
            measure: By default soft MOCU, which also values a label that alone cannot change any
                predicted class. None gives the plain reduction of the error rate.
            num_points: The number of points that represent a box, or a longer table.
            seed: The seed that selects those points.
        """
        super().__init__(model)
        if (points is None) == (bounds is None):
            raise InputError("Pass exactly one of points (a table) and bounds (a box).")
        if not (measure is None or isinstance(measure, Soft)):
            raise UnsupportedInputError(f"measure must be Soft(k) or None, got {measure!r}.")
        num_points = check_count("num_points", num_points)
        if bounds is not None:
            bounds = check_bounds(bounds)
            unit_X = draw_sobol(num_points, bounds.shape[1], seed, bounds.device)
            points = bounds[0].lerp(bounds[1], unit_X)
        assert points is not None
        points = shuffle_rows(check_matrix("points", points), seed)[:num_points]
        if isinstance(model, GPClassifier):
            check_matrix("points", points, model.train_X.shape[1])
            self._ensemble = model.classifier.ensemble
        elif isinstance(getattr(model, "likelihood", None), BernoulliLikelihood):
            self._ensemble = Ensemble((GenericGP(copy_frozen(model).eval()),), points.new_zeros(1))
        else:
            raise UnsupportedInputError(
                "model must be a GPClassifier, or have a BernoulliLikelihood, got "
                f"{type(model).__name__}."
            )
        self.measure = measure
        self.X_pending = None
        self._input_dim = points.shape[1]
        with torch.no_grad():
            self._posteriors = self._ensemble.predict_members(points)
            self._probits, self._inverse_sds = _compute_probits(self._posteriors)
            self._probabilities = self._ensemble.average_members(ndtr(self._probits))

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Reject `p x d` pending points, which this class does not support."""
        if X_pending is not None and len(X_pending):
            raise UnsupportedInputError(
                "ClassifierMOCU selects one point at a time, and does not support X_pending."
            )

    @t_batch_mode_transform(expected_q=1)
    def forward(self, X: Tensor) -> Tensor:
        r"""Compute the expected reduction of the error rate.

        Args:
            X: `batch x 1 x d` points to label.

        Returns:
            A `batch`-shaped tensor.
        """
        flat_X = X.reshape(-1, X.shape[-1])
        check_matrix("X", flat_X, self._input_dim)
        chunks = flat_X.double().split(max(1, MAX_CHUNK_ELEMENTS // self._probits.numel()))
        gains = torch.cat([self._compute_gains(chunk) for chunk in chunks])
        return gains.view(X.shape[:-2]).to(X.dtype)

    @torch.no_grad()
    def remaining_mocu(self) -> Tensor:
        """Compute the scalar reduction of the error rate from knowing the latent function."""
        variance = self._posteriors.variance[:, 0].clamp_min(MIN_LATENT_VARIANCE)
        sign_probits = self._posteriors.mean[:, 0] / variance.sqrt()
        correlation = variance.sqrt() * self._inverse_sds
        covariance = compute_orthant_covariance(
            sign_probits, self._probits, correlation, num_nodes=NUM_AGREEMENT_NODES
        )
        # The probability that a label agrees with the sign of the latent function.
        both_positive = ndtr(sign_probits) * ndtr(self._probits)
        both_negative = ndtr(-sign_probits) * ndtr(-self._probits)
        agreement = self._ensemble.average_members(both_positive + both_negative + 2 * covariance)
        current_accuracy = torch.maximum(self._probabilities, 1 - self._probabilities)
        return (agreement - current_accuracy).mean()

    def _compute_gains(self, X: Tensor) -> Tensor:
        """Compute the `b` expected gains in accuracy from labelling `b x d` points."""
        ensemble = self._ensemble
        queries = ensemble.predict_members(X)
        probits, inverse_sds = (values.unsqueeze(-1) for values in _compute_probits(queries))
        point_probits = self._probits.unsqueeze(1)
        latent_covariance = queries.compute_covariance(self._posteriors)[:, 0]
        correlation = latent_covariance * inverse_sds * self._inverse_sds.unsqueeze(1)
        label_covariance = compute_orthant_covariance(probits, point_probits, correlation)
        # `b x N` probabilities that both labels are 1, and `b x 1` that the query's label is.
        p_both = ensemble.average_members(label_covariance + ndtr(probits) * ndtr(point_probits))
        p_query = ensemble.average_members(ndtr(probits))
        p_query = p_query.clamp(MIN_LABEL_PROBABILITY, 1 - MIN_LABEL_PROBABILITY)
        if_positive = self._compute_weighted_accuracy(p_both, p_query)
        if_negative = self._compute_weighted_accuracy(self._probabilities - p_both, 1 - p_query)
        current = self._compute_weighted_accuracy(self._probabilities, 1.0)
        return (if_positive + if_negative - current).mean(-1)

    def _compute_weighted_accuracy(self, p_joint: Tensor, p_event: Tensor | float) -> Tensor:
        """Compute `P(event) * accuracy given event` elementwise, from `P(label = 1, event)`."""
        if self.measure is None:
            return torch.maximum(p_joint, p_event - p_joint)
        p_conditional = p_joint / p_event
        k = self.measure.k
        return p_event * torch.logaddexp(k * p_conditional, k * (1 - p_conditional)) / k
