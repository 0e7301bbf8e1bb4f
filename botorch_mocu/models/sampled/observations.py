"""The data of one output: raw measurements, and the observations that a GP is conditioned on."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_mocu.models.sampled.deviation import DeviationVariance, InputRoles

CONSTANT_TOLERANCE = 1e-14  # Outcomes with a smaller relative range differ only by rounding error.


class Measurements(NamedTuple):
    """`n` measurements in raw units, sorted by design.

    Attributes:
        X: The `n x d` inputs.
        design_indices: The `n` indices of their designs, which replicates share.
        y: The `n` values.
        sd: Their `n` declared standard deviations, or NaN.
        censoring: 1 or -1 where the value lies above or below `y`, and otherwise 0.
        row_indices: Their `n` positions in the table.
        input_roles: The covariates and fidelities among the columns of `X`.
    """

    X: Tensor
    design_indices: Tensor
    y: Tensor
    sd: Tensor
    censoring: Tensor
    row_indices: Tensor
    input_roles: InputRoles = InputRoles()


class OutlierVariances(NamedTuple):
    """For each of `n` observations, the variances that an outlier adds. All are 0 for an inlier.

    Attributes:
        design: The variance of its design's deviation `u`.
        row: The variance of its noise.
        neighbor: The variance of `u` at unmeasured designs next to it.
    """

    design: Tensor
    row: Tensor
    neighbor: Tensor


class Observations(NamedTuple):
    """`n` observations of one output, in warped units.

    Attributes:
        X: The `n x d` inputs.
        y: The `n` outcomes.
        train_Yvar: The `n` fixed parts of the noise variances.
        has_inferred_noise: The `n` mask of the outcomes to which inferred noise is added.
        new_noise: The noise variance of a new measurement, if that is fixed too.
        outlier_variances: If given, the model has a design-specific deviation.
        default_sd: The prior standard deviation if the inliers are all equal.
        input_roles: As in `Measurements`.
    """

    X: Tensor
    y: Tensor
    train_Yvar: Tensor
    has_inferred_noise: Tensor
    new_noise: Tensor | None = None
    outlier_variances: OutlierVariances | None = None
    default_sd: float = 1.0
    input_roles: InputRoles = InputRoles()

    @property
    def design_keys(self) -> Tensor:
        """The `n` hashes that are equal for replicates."""
        return self.input_roles.compute_keys(self.X)

    @property
    def has_fixed_noise(self) -> bool:
        """Whether any noise variance is fixed, entirely or in part."""
        return bool(self.train_Yvar.any() or not self.has_inferred_noise.all())

    @property
    def is_inlier(self) -> Tensor:
        """The `n` mask of the observations without an extra variance."""
        if self.outlier_variances is None:
            return torch.ones_like(self.has_inferred_noise)
        return self.outlier_variances.design + self.outlier_variances.row == 0

    @property
    def inlier_sd(self) -> Tensor:
        """The standard deviation of the inliers, or `default_sd` if they are all equal."""
        y = self.y[self.is_inlier]
        is_constant = y.amax() - y.amin() <= CONSTANT_TOLERANCE * y.abs().amax()
        return y.new_tensor(self.default_sd) if is_constant else y.std()

    def select(self, rows: Tensor) -> Observations:
        """Return the observations at the indices, or the mask, `rows`."""
        outlier_variances = self.outlier_variances
        if outlier_variances is not None:
            outlier_variances = OutlierVariances(*(field[rows] for field in outlier_variances))
        return self._replace(
            X=self.X[rows],
            y=self.y[rows],
            train_Yvar=self.train_Yvar[rows],
            has_inferred_noise=self.has_inferred_noise[rows],
            outlier_variances=outlier_variances,
        )

    def build_deviation(self) -> DeviationVariance:
        """Build the variance of `u` from `outlier_variances`."""
        variances = self.outlier_variances
        assert variances is not None
        return DeviationVariance(self.X, variances.design, variances.neighbor, self.input_roles)
