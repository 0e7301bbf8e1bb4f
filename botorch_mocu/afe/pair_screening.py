"""Screening all pairs of two feature batches by matrix products, without forming the pairs."""

from functools import cached_property

import torch
from torch import Tensor

from botorch_mocu.afe.features import FeatureBatch, can_combine
from botorch_mocu.afe.screening import ResidualScreen

# The action that divides the partner by the parent.
REVERSED_DIVISION = "\\"

# Absolute differences must be formed explicitly, so only this many partners are tried.
MAX_ABSOLUTE_DIFFERENCE_PARTNERS = 256
# Smaller scaled values are set to 0, since their products would be slow float32 subnormals.
FLUSH_THRESHOLD = 1e-9
# The relative error allowed for float32 sums. It regularizes norms, and is the floor on losses.
FLOAT32_TOLERANCE = 1e-5
# The clip on the log magnitude ratio of two summands; beyond it, float32 loses the smaller one.
MAX_LOG_MAGNITUDE_RATIO = 14
# The same clip for absolute differences, as the minimum and maximum ratio.
MAGNITUDE_RATIO_BOUNDS = (1e-6, 1e6)
# Avoids 0 / 0 for a pair that is identically zero.
NORM_EPSILON = 1e-30


def _normalize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Scale `N x n` values to a maximum magnitude of 1. Also return the `N` magnitudes."""
    magnitudes = values.abs().amax(-1)
    scaled = (values / magnitudes[:, None]).nan_to_num_(0, 0, 0)
    return torch.nn.functional.hardshrink(scaled, FLUSH_THRESHOLD), magnitudes


class PairScreen:
    """A `ResidualScreen` in float32, for binary operations with `M` fixed partner features.

    Each `_project_*` method takes `N x n` parent values. It returns two `N x M` tensors about the
    pairs: their inner products with the residual, and their squared norms outside the basis.
    """

    def __init__(
        self, partners: FeatureBatch, screen: ResidualScreen, operator_penalty: float
    ) -> None:
        """Prepare `partners`. Each of their operators adds `operator_penalty` to the log loss."""
        self.partners = partners
        self._screen = screen
        self._penalty_factors = (operator_penalty * partners.complexity).exp().float()
        directions = torch.cat([screen.residual[None], screen.basis])
        self._directions = (directions * screen.sqrt_weights).float()
        self._weights = screen.sqrt_weights.square().float()
        self._values, self._magnitudes = _normalize_rows(partners.values)
        self._is_valid_divisor = partners.is_in_domain("/")

    def compute_losses(
        self, action: str, parents: FeatureBatch, max_complexity: int | Tensor
    ) -> Tensor:
        """Score each parent combined with each partner.

        Args:
            action: The name of a binary operator without a constant, or `REVERSED_DIVISION`.
            parents: `N` first arguments.
            max_complexity: The limit on a pair's complexity: an integer, or `N x 1` integers.

        Returns:
            `N x M` penalized relative losses, with `inf` for pairs that are not allowed. For
            "|-|", only the first `MAX_ABSOLUTE_DIFFERENCE_PARTNERS` partners are included.
        """
        if action in ("+", "-"):
            products, squared_norms = self._project_sums(parents.values, 1 if action == "+" else -1)
        elif action == "|-|":
            products, squared_norms = self._project_absolute_differences(parents.values)
        else:
            values = 1 / parents.values if action == REVERSED_DIVISION else parents.values
            factors = self._reciprocals if action == "/" else self._factors
            products, squared_norms = self._project_products(values, *factors)
        name = "/" if action == REVERSED_DIVISION else action
        is_allowed = can_combine(name, parents, self.partners, max_complexity)
        if action == "/":
            is_allowed &= self._is_valid_divisor
        partner_count = products.shape[1]
        explained_fractions = products.square().div_(squared_norms.add_(NORM_EPSILON))
        losses = explained_fractions.neg_().add_(1).clamp_min_(FLOAT32_TOLERANCE)
        losses.mul_(self._penalty_factors[:partner_count])
        return losses.masked_fill_(~is_allowed[:, :partner_count], torch.inf)

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """The `M x n` normalized partners, and their squares."""
        values = self._values.float()
        return values, values.square()

    @cached_property
    def _reciprocals(self) -> tuple[Tensor, Tensor]:
        """The `M x n` normalized reciprocals of the partners, and their squares."""
        values = _normalize_rows(1 / self.partners.values)[0].float()
        return values, values.square()

    @cached_property
    def _summands(self) -> Tensor:
        """The `M x n` normalized partners, with the basis projected out."""
        return self._screen.orthogonalize(self._values).float()

    def _project_products(
        self, parents: Tensor, factors: Tensor, squared_factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Project the products of `N x n` parents and `M x n` factors."""
        parents = _normalize_rows(parents)[0].float()
        projections = (self._directions.unsqueeze(1) * parents) @ factors.T
        squared_norms = (parents.square() * self._weights) @ squared_factors.T
        regularizer = FLOAT32_TOLERANCE * squared_norms
        for basis_projection in projections[1:]:
            squared_norms.addcmul_(basis_projection, basis_projection, value=-1)
        return projections[0], squared_norms.clamp_min_(0).add_(regularizer)

    def _project_sums(self, parents: Tensor, sign: int) -> tuple[Tensor, Tensor]:
        """Project `parent + sign * partner` for `N x n` parents."""
        parents, magnitudes = _normalize_rows(parents)
        parents = self._screen.orthogonalize(parents).float()
        summands = self._summands
        residual = self._screen.residual.float()
        log_ratios = self._magnitudes.log().float() - magnitudes.log().float().unsqueeze(-1)
        log_ratios.clamp_(-MAX_LOG_MAGNITUDE_RATIO, MAX_LOG_MAGNITUDE_RATIO)
        ratios = log_ratios.exp_().mul_(sign)
        # |a + r b|^2 = |a|^2 + r^2 |b|^2 + 2 r <a, b>, computed in place to save memory traffic.
        squared_norms = (ratios * summands.square().sum(-1)).mul_(ratios)
        squared_norms.add_(parents.square().sum(-1, keepdim=True)).mul_(1 + FLOAT32_TOLERANCE)
        squared_norms.addcmul_(ratios, parents @ summands.T, value=2)
        products = ratios.mul_(summands @ residual).add_((parents @ residual).unsqueeze(-1))
        return products, squared_norms

    def _project_absolute_differences(self, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Project `|parent - partner|` for `N x n` parents and the leading partners."""
        parents, magnitudes = _normalize_rows(parents)
        ratios = self._magnitudes[:MAX_ABSOLUTE_DIFFERENCE_PARTNERS] / magnitudes.unsqueeze(-1)
        ratios = ratios.clamp(*MAGNITUDE_RATIO_BOUNDS).float()
        partners = self._factors[0][:MAX_ABSOLUTE_DIFFERENCE_PARTNERS]
        differences = torch.addcmul(
            parents.float().unsqueeze(1), ratios.unsqueeze(-1), partners, value=-1
        ).abs_()
        projections = differences @ self._directions.T
        squared_norms = differences.square_() @ self._weights
        orthogonal_norms = (squared_norms - projections[..., 1:].square().sum(-1)).clamp_min(0)
        return projections[..., 0], orthogonal_norms + FLOAT32_TOLERANCE * squared_norms
