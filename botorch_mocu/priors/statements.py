"""The constraints of `mkdip`: bounds on expectations under the prior."""

import math
from abc import ABC
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError, UnsupportedInputError
from botorch_mocu.priors import families
from botorch_mocu.priors.families import Family, State

Name = int | str

OUTSIDE_RANGE_WEIGHT = 20  # Makes the initial scan prefer priors within a one-sided `Range`.


class Statement(ABC):  # noqa: B024
    """A quantity that must lie between `lower` and `upper`.

    A subclass gives it in `closed_form` or, where that returns None, as the mean of `integrand`.
    """

    def __init__(
        self,
        name: str,
        equals: float | None = None,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        if (equals is None) == (at_least is None and at_most is None):
            raise InputError(f"{name}: give equals, or at_least and at_most, or one of those two.")
        if not all(math.isfinite(x) for x in (equals, at_least, at_most) if x is not None):
            raise InputError(
                f"{name}: the limits must be finite, "
                f"got equals={equals}, at_least={at_least} and at_most={at_most}."
            )
        self.name = name
        self.lower = float(next(x for x in (equals, at_least, -math.inf) if x is not None))
        self.upper = float(next(x for x in (equals, at_most, math.inf) if x is not None))
        if self.lower > self.upper:
            raise InputError(f"{name}: at_least={at_least} is above at_most={at_most}.")

    def closed_form(self, family: Family, state: State) -> Tensor | None:
        """Compute the scalar quantity under the prior `state`, or None without a closed form."""
        return None

    def integrand(self, family: Family, samples: Tensor) -> Tensor:
        """Map `n x num_parameters` samples to `n` values whose mean is the quantity."""
        raise UnsupportedInputError(f"{self.name} does not apply to a {family.kind} prior.")

    def guide(self, family: Family, samples: Tensor) -> Tensor | None:
        """Compute a surrogate for the initial scan, if `integrand` is flat far from feasibility.

        Args:
            family: The family of the prior.
            samples: `n x num_parameters` samples.

        Returns:
            `n` values whose mean is about 1 for a suitable prior, or None to use `integrand`.
        """
        return None

    def __repr__(self) -> str:
        if self.lower == self.upper:
            return f"{self.name} = {self.lower:g}"
        text = f"{self.lower:g} <= {self.name} <= {self.upper:g}"
        return text.removeprefix("-inf <= ").removesuffix(" <= inf")


def _select_parameter(family: Family, name: Name, samples: Tensor) -> Tensor:
    """Select the `n` values of one parameter from `n x num_parameters` samples."""
    is_indexed_by_position = isinstance(family, families.Dirichlet) and not isinstance(
        family, families.Beta
    )
    if is_indexed_by_position and (isinstance(name, str) or not 0 <= name < samples.shape[1]):
        raise InputError(f"A Dirichlet prior's parameters are numbered from 0, got {name!r}.")
    return samples[:, name if is_indexed_by_position else family.get_index(name)]  # type: ignore[index]


class Expectation(Statement):
    """The mean of a parameter, or of any function of the parameters.

    Example:
        >>> Expectation("slope", equals=2.0), Expectation(lambda t: t[..., 0] ** 2, at_most=9.0)
    """

    def __init__(
        self,
        of: Callable[[Tensor], Tensor] | Name,
        *,
        equals: float | None = None,
        at_least: float | None = None,
        at_most: float | None = None,
        name: str | None = None,
    ) -> None:
        """`of` is a parameter, or maps `n x num_parameters` samples to `n` values.

        The function may be discontinuous.
        """
        label = getattr(of, "__name__", "f") if callable(of) else of
        super().__init__(name or f"E[{label}]", equals, at_least, at_most)
        self.of = of

    def integrand(self, family: Family, samples: Tensor) -> Tensor:
        if not callable(self.of):
            return _select_parameter(family, self.of, samples)
        try:
            values = torch.as_tensor(self.of(samples))
        except IndexError as error:
            raise InputError(
                f"{self.name} needs more than the prior's {samples.shape[1]} parameters; set dim."
            ) from error
        if values.shape not in ((len(samples),), (len(samples), 1)):
            raise InputError(
                f"{self.name} must give one value per sample, got shape {tuple(values.shape)}."
            )
        return values.flatten().double()


class Range(Statement):
    """A parameter lies between `low` and `high` with at least this probability."""

    def __init__(
        self,
        low: float = -math.inf,
        high: float = math.inf,
        probability: float = 0.95,
        *,
        of: Name = 0,
    ) -> None:
        super().__init__(f"P({low:g} < {of!r} < {high:g})", at_least=probability)
        if not low < high or not 0 < probability < 1:
            raise InputError(
                f"{self.name}: need low < high, and a probability inside (0, 1), "
                f"got probability={probability!r}."
            )
        self.low = low
        self.high = high
        self.of = of

    def closed_form(self, family: Family, state: State) -> Tensor | None:
        if family.kind not in ("multivariate-normal", "log-normal"):
            return None
        index = family.get_index(self.of)
        mean = state["loc"][index]
        bounds = [self.low, self.high]
        if family.kind == "log-normal":
            sd = state["scale"][index]
            bounds = [math.log(bound) if bound > 0 else -math.inf for bound in bounds]
        else:
            sd = state["scale_tril"][index].norm()

        def compute_cdf(bound: float) -> Tensor:
            if math.isinf(bound):  # The general form would have a NaN gradient.
                return 0 * mean + (bound > 0)
            return torch.special.ndtr((bound - mean) / sd)

        lower_cdf, upper_cdf = map(compute_cdf, bounds)
        return upper_cdf - lower_cdf

    def integrand(self, family: Family, samples: Tensor) -> Tensor:
        values = _select_parameter(family, self.of, samples)
        return ((values > self.low) & (values < self.high)).double()

    def guide(self, family: Family, samples: Tensor) -> Tensor | None:
        values = _select_parameter(family, self.of, samples)
        width = self.high - self.low
        if math.isfinite(width):
            return ((values - self.low) / width - 0.5).square() * 12
        bound = self.low if math.isfinite(self.low) else self.high
        violations = (self.low - values).relu() + (values - self.high).relu()
        return 1 + OUTSIDE_RANGE_WEIGHT * violations / abs(bound) if bound else None


def _require_dirichlet(family: Family, name: str) -> families.Dirichlet:
    if not isinstance(family, families.Dirichlet):
        raise UnsupportedInputError(f"{name} needs a Dirichlet prior, got a {family.kind} prior.")
    return family


def _marginalize_concentrations(alpha: Tensor, kept_dims: Sequence[int]) -> Tensor:
    """Sum `alpha` over all other dimensions. The result has `kept_dims`, in that order."""
    reordered = alpha.movedim(tuple(kept_dims), tuple(range(len(kept_dims))))
    return reordered.reshape(*reordered.shape[: len(kept_dims)], -1).sum(-1)


class ConditionalProbability(Statement):
    """The expected probability of some variables' levels given others', for a Dirichlet prior.

    Example:
        >>> ConditionalProbability({"CycE": 1}, given={"E2F": 1, "Rb": 0}, at_least=0.9)
    """

    def __init__(
        self,
        event: Mapping[Name, int],
        given: Mapping[Name, int] | None = None,
        *,
        equals: float | None = None,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        self.event = dict(event)
        self.given = dict(given or {})
        super().__init__(f"P({self.event} | {self.given})", equals, at_least, at_most)
        if self.event.keys() & self.given.keys():
            raise InputError(f"{self.name} has a variable on both sides.")

    def closed_form(self, family: Family, state: State) -> Tensor:
        dirichlet = _require_dirichlet(family, self.name)

        def sum_concentrations(assignment: Mapping[Name, int]) -> Tensor:
            index: list[int | slice] = [slice(None)] * len(dirichlet.level_counts)
            for name, category_level in assignment.items():
                if category_level not in range(dirichlet.level_counts[dirichlet.get_index(name)]):
                    raise InputError(f"{self.name}: {name!r} has no level {category_level!r}.")
                index[dirichlet.get_index(name)] = int(category_level)
            return dirichlet.get_concentration_table(state)[tuple(index)].sum()

        return sum_concentrations(self.event | self.given) / sum_concentrations(self.given)


class ConditionalEntropy(Statement):
    """The expected conditional entropy of `of` given `given` does not exceed `at_most` nats.

    For a Dirichlet or a normal-Wishart prior. The latter's entropy is differential, so for a
    remaining standard deviation `s`, in the units of `of`, pass `log(4.13 s)`.
    """

    def __init__(self, of: Name, given: Sequence[Name] = (), *, at_most: float) -> None:
        self.of = of
        self.given = [given] if isinstance(given, str) else list(given)
        super().__init__(f"H({of!r} | {self.given})", at_most=at_most)
        if len({of, *self.given}) <= len(self.given):
            raise InputError(f"{self.name} names a variable twice.")

    def closed_form(self, family: Family, state: State) -> Tensor:
        order = [family.get_index(name) for name in (*self.given, self.of)]
        if isinstance(family, families.NormalWishart):
            # The last pivot of the Cholesky factor is the conditional standard deviation.
            rows = state["scale_tril"][order]
            norms = rows.norm(dim=-1, keepdim=True)
            sd = torch.linalg.cholesky((rows / norms) @ (rows / norms).T)[-1, -1] * norms[-1, 0]
            half_dof = (state["df"] - family.d + len(order)) / 2
            return sd.log() + ((math.pi * math.e * state["df"]).log() - half_dof.digamma()) / 2
        joint = _marginalize_concentrations(
            _require_dirichlet(family, self.name).get_concentration_table(state), order
        )
        return families.compute_expected_entropy(joint) - families.compute_expected_entropy(
            joint.sum(-1)
        )


class Correlation(Statement):
    """A correlation is positive (`sign=1`) or negative (`sign=-1`), with at least this `strength`.

    `first` and `second` are parameters of a normal prior. Otherwise they are variables, correlated
    under the expected covariance (normal-Wishart) or the expected probabilities (Dirichlet).
    """

    def __init__(self, first: Name, second: Name, sign: int = 1, strength: float = 0.3) -> None:
        limit = {"at_least": strength} if sign > 0 else {"at_most": -strength}
        super().__init__(f"corr({first!r}, {second!r})", **limit)
        if sign not in (1, -1) or not 0 <= strength < 1 or first == second:
            raise InputError(
                f"{self.name}: need two variables, a sign of 1 or -1 and 0 <= strength < 1, "
                f"got sign={sign!r} and strength={strength!r}."
            )
        self.pair = first, second

    def closed_form(self, family: Family, state: State) -> Tensor:
        pair = [family.get_index(name) for name in self.pair]
        if isinstance(family, families.Normal):
            first, second = state["scale_tril"][pair]
            return (first / first.norm()) @ (second / second.norm())
        joint = _marginalize_concentrations(
            _require_dirichlet(family, self.name).get_concentration_table(state), pair
        )
        category_levels = torch.cartesian_prod(*(torch.arange(n).to(joint) for n in joint.shape))
        probabilities = (joint / joint.sum()).flatten()
        centered = category_levels - probabilities @ category_levels
        return probabilities @ centered.prod(-1) / (probabilities @ centered.square()).prod().sqrt()
