"""The conjugate prior of a Gaussian's mean and precision matrix."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Wishart, constraints


class NormalWishart(Distribution):
    """`precision ~ Wishart(df, W)` and `mean ~ N(loc, (count * precision)^-1)`, in `p` dimensions.

    A value is the mean followed by the flattened precision. `scale_tril` is the Cholesky factor
    of `(df W)^-1`, the typical covariance.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, scale_tril: Tensor, count: Tensor, df: Tensor) -> None:
        self.loc = loc
        self.scale_tril = scale_tril
        self.count = count
        self.df = df
        self.p = len(loc)
        super().__init__(event_shape=torch.Size([self.p + self.p**2]), validate_args=False)

    @property
    def mean_precision(self) -> Tensor:
        return torch.cholesky_inverse(self.scale_tril)

    @property
    def mean(self) -> Tensor:
        return torch.cat([self.loc, self.mean_precision.flatten()])

    @property
    def _wishart(self) -> Wishart:
        return Wishart(self.df, self.mean_precision / self.df, validate_args=False)

    @property
    def mean_log_determinant(self) -> Tensor:
        """`E log |precision|`."""
        digammas = ((self.df - torch.arange(self.p).to(self.df)) / 2).digamma().sum()
        return digammas + self.p * (2 / self.df).log() - 2 * self.scale_tril.diagonal().log().sum()

    def transform_base_samples(self, normals: Tensor, chi_squares: Tensor) -> Tensor:
        """Construct samples by the Bartlett decomposition.

        Args:
            normals: `... x (1 + p) x p` standard normal samples.
            chi_squares: `... x p` samples. Entry `i` has `df - i` degrees of freedom.

        Returns:
            `... x (p + p^2)` samples.
        """
        root = normals[..., 1:, :].tril(-1) + chi_squares.sqrt().diag_embed()
        root = torch.linalg.solve_triangular(self.scale_tril.T, root, upper=True) / self.df.sqrt()
        offset = torch.linalg.solve(root.mT, normals[..., 0, :, None])[..., 0] / self.count.sqrt()
        return torch.cat([self.loc + offset, (root @ root.mT).flatten(-2)], dim=-1)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        """Draw `sample_shape x (p + p^2)` reparameterized samples."""
        normals = self.loc.new_empty(*sample_shape, 1 + self.p, self.p).normal_()
        chi_squared = torch.distributions.Chi2(self.df - torch.arange(self.p).to(self.df))
        return self.transform_base_samples(normals, chi_squared.rsample(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the `...` log densities of `... x (p + p^2)` values."""
        mean = value[..., : self.p]
        precision = value[..., self.p :].unflatten(-1, (self.p, self.p))
        conditional = MultivariateNormal(
            self.loc, precision_matrix=self.count * precision, validate_args=False
        )
        return self._wishart.log_prob(precision) + conditional.log_prob(mean)

    def entropy(self) -> Tensor:
        """Compute the Wishart's entropy plus the expected conditional entropy of the mean."""
        normal_constant = self.p * (math.log(2 * math.pi * math.e) - self.count.log())
        return self._wishart.entropy() + (normal_constant - self.mean_log_determinant) / 2
