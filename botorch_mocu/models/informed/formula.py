"""A formula in raw units with uncertain coefficients, as a GP's mean and a term of its kernel."""

from collections.abc import Hashable, Mapping

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor
from torch.nn import Module

from botorch_mocu.exceptions import InputError
from botorch_mocu.models.gp.serialization import Serializable
from botorch_mocu.models.informed.coefficients import CoefficientTransform
from botorch_mocu.priors import Formula

MAX_LINEARIZATION_SD = 0.4  # In prior sds. Over a wider range, the tangent would be inaccurate.
MAX_LINEARIZATION_LOG_SD = 0.3  # The same limit in logs, so that a positive coefficient stays so.
FINITE_DIFFERENCE_STEP = 1e-6  # In prior sds. Balances truncation and rounding error in float64.
LINEARITY_TOLERANCE = 1e-7  # A smaller relative second difference is rounding error.
MAX_REPORTED_COLUMNS = 30  # Keeps error messages short on wide tables.
MAX_REPORTED_VALUES = 20  # Does the same for the coordinates of an input.


class _RawColumns(dict):
    """The input columns by name, in raw units. Each is computed on first access."""

    def __init__(self, X: Tensor, columns: Mapping[Hashable, int], input_map: Tensor) -> None:
        """Wrap `... x d` normalized inputs, with their `2 x d` offsets and factors."""
        self._X = X
        self._columns = columns
        self._input_map = input_map

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __missing__(self, name: Hashable) -> Tensor:
        if name not in self._columns:
            names = list(self._columns)[:MAX_REPORTED_COLUMNS]
            raise InputError(f"The formula has no column {name!r}. There are: {names}.")
        index = self._columns[name]
        self[name] = self._input_map[0, index] + self._X[..., index] * self._input_map[1, index]
        return self[name]


class UncertainFormula(Serializable, Module, pickle_name="uncertain_formula"):
    """A formula as a map from normalized inputs to standardized outcomes.

    Its `k` coefficients are a transform of standard normal variables `z`. Each GP linearizes the
    formula in `z` and gives `z` a local normal prior, which is the entire prior of a normal
    coefficient that enters linearly. The buffer names are `state_dict` keys.

    Attributes:
        input_map: The `2 x d` offsets and factors that convert inputs to raw units.
        outcome_map: The offset and the factor that convert outcomes to raw units.
        point: The `k` values of `z` at which the formula is linearized.
        middle: The `k` means of the local prior.
        spread: Its `k` standard deviations.
        linear_indices: The coefficients in which the formula is jointly affine.
        is_user_defined: False for the linear formula that is generated from trend statements.
    """

    input_map: Tensor
    outcome_map: Tensor
    point: Tensor
    middle: Tensor
    spread: Tensor
    is_user_defined = True

    def __init__(
        self,
        formula: Formula,
        columns: Mapping[Hashable, int],
        input_map: Tensor,
        outcome_map: Tensor,
        train_X: Tensor,
    ) -> None:
        """
        Args:
            formula: The function and the priors of its coefficients.
            columns: The index of each input column, by the name that the formula uses.
            input_map: The `2 x d` offsets and factors that convert inputs to raw units.
            outcome_map: The offset and the factor that convert outcomes to raw units.
            train_X: The `n x d` normalized inputs on which linearity and finiteness are tested.
        """
        super().__init__()
        priors = formula.coefficients or {}
        self.function = formula.as_function()
        self.columns = dict(columns)
        self.coefficients = CoefficientTransform(priors).to(train_X.device)
        self.register_buffer("input_map", input_map.to(train_X))
        self.register_buffer("outcome_map", outcome_map.to(train_X))
        self.register_buffer("point", 0 * self.coefficients.center)
        self.register_buffer("middle", 0 * self.coefficients.center)
        self.linear_indices: list[int] = []
        for i in range(len(self.coefficients.names)):
            if self._is_affine(train_X, [*self.linear_indices, i]):
                self.linear_indices.append(i)
        self.coefficients.tabulate_quantiles(priors, self.linear_indices)
        local_sds = MAX_LINEARIZATION_LOG_SD / self.coefficients.log_sds
        local_sds = local_sds.clamp_max(MAX_LINEARIZATION_SD)
        local_sds[[i for i in self.linear_indices if self.coefficients.is_normal[i]]] = 1
        self.register_buffer("spread", local_sds)
        is_finite = self.evaluate_formula(train_X, self.point[None])[0].isfinite()
        if not is_finite.all():
            raise InputError(f"The formula is not finite at row {int((~is_finite).nonzero()[0])}.")

    @property
    def is_linear_gaussian(self) -> bool:
        """Whether all coefficients are normal and enter linearly, so that one GP is exact."""
        return bool((self.spread == 1).all())

    def evaluate_formula(self, X: Tensor, z: Tensor) -> Tensor:
        """Evaluate the formula for several values of its coefficients.

        Args:
            X: `... x n x d` normalized inputs.
            z: `P x k` standard normal variables.

        Returns:
            The `P x ... x n` standardized outcomes.
        """
        raw_columns = _RawColumns(X, self.columns, self.input_map)

        def evaluate_sample(coefficients: Tensor) -> Tensor:
            keywords = dict(zip(self.coefficients.names, coefficients, strict=True))
            return self.function(raw_columns, **keywords) + 0 * X[..., 0]

        samples = self.coefficients(z)
        try:
            values = torch.vmap(evaluate_sample)(samples)
        except RuntimeError:  # The function branches on a coefficient, or converts one to a float.
            values = torch.stack([evaluate_sample(coefficients) for coefficients in samples])
        return (values - self.outcome_map[0]) / self.outcome_map[1]

    def linearize_formula(self, X: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate the formula and its Jacobian in `z`, by forward differences.

        Args:
            X: `... x n x d` normalized inputs.
            z: `P x k` standard normal variables.

        Returns:
            The `P x ... x n` values, and the `P x ... x n x k` Jacobian.
        """
        steps = self.spread.where(self.spread == 1, FINITE_DIFFERENCE_STEP)
        offsets = torch.cat([steps.new_zeros(1, len(steps)), steps.diag()])
        perturbed_z = (z + offsets.unsqueeze(1)).flatten(0, 1)
        values = self.evaluate_formula(X, perturbed_z).unflatten(0, (-1, len(z)))
        return values[0], (values[1:] - values[0]).movedim(0, -1) / steps

    def forward(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the distribution of the linearized formula under the local prior.

        Args:
            X: `... x n x d` normalized inputs.

        Returns:
            The `... x n` means, and the `... x n x k` root of the covariance.
        """
        values, jacobians = self.linearize_formula(X, self.point[None])
        mean = values[0] + jacobians[0] @ (self.middle - self.point)
        if not mean.isfinite().all():
            raw_input = self.input_map[0] + X[~mean.isfinite()][0] * self.input_map[1]
            coordinates = raw_input.tolist()[:MAX_REPORTED_VALUES]
            raise InputError(f"The formula is not finite at the input {coordinates}.")
        return mean, jacobians[0] * self.spread

    def _is_affine(self, X: Tensor, indices: list[int]) -> bool:
        """Test at `n x d` inputs whether the formula is jointly affine in `z[indices]`."""
        generator = torch.Generator().manual_seed(0)
        origin, direction = torch.rand(2, len(self.point), generator=generator).to(X)
        step = torch.zeros_like(origin)
        step[indices] = 2 + 2 * direction[indices]
        z = origin / 2 + torch.stack([-step, 0 * step, step])
        backward, central, forward = self.evaluate_formula(X, z)
        second_difference = (backward + forward - 2 * central).abs().max()
        return bool(second_difference <= LINEARITY_TOLERANCE * (forward - backward).abs().max())


class FormulaMean(Serializable, Mean, pickle_name="formula_mean"):
    """The formula, with its coefficients at the means of a GP's local prior."""

    def __init__(self, formula: UncertainFormula) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, X: Tensor) -> Tensor:
        """Compute the `... x n` means of `... x n x d` normalized inputs."""
        return self.formula(X)[0]


class FormulaKernel(Serializable, Kernel, pickle_name="formula_kernel"):
    """The covariance that results from integrating out the coefficients."""

    def __init__(self, formula: UncertainFormula) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        """Compute the `... x n x m` covariances of `... x n x d` and `... x m x d` inputs."""
        root1 = self.formula(x1)[1]
        root2 = root1 if x2 is x1 else self.formula(x2)[1]
        return (root1 * root2).sum(-1) if diag else root1 @ root2.mT
