"""The base class of the descriptor estimators: input validation, fitting and fitted attributes."""

import math
import sys
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import sympy
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from botorch_mocu.afe.cross_validation import select_validated_model
from botorch_mocu.afe.description_length import compute_description_length
from botorch_mocu.afe.expressions import (
    collect_constants,
    compute_total_complexity,
    evaluate_descriptors,
)
from botorch_mocu.afe.linear_model import LinearModel
from botorch_mocu.afe.operators import DEFAULT_OPERATORS, OPERATORS
from botorch_mocu.afe.problem import DescriptorProblem
from botorch_mocu.afe.progress import show_progress
from botorch_mocu.afe.selection import MAX_SEARCH_ROWS
from botorch_mocu.afe.serialization import load_estimator, save_estimator
from botorch_mocu.afe.settings import SearchSettings
from botorch_mocu.afe.symbolic import (
    FLOAT_DIGITS,
    SymbolicConstant,
    SymbolicExpression,
    convert_to_symbolic,
)
from botorch_mocu.afe.tasks import Task
from botorch_mocu.afe.units import encode_groups, parse_absolute_unit, parse_units
from botorch_mocu.exceptions import InputError
from botorch_mocu.support.checks import check_count

# The number of column pairs, and so the memory of a search, grows with the square of this.
MAX_COLUMNS = 2000
# The budget without an explicit limit; it bounds the searches that early stopping does not end.
DEFAULT_MAX_EVALUATIONS = 30_000_000
# The penalty stays positive, so that the simplest of equivalent formulas ranks first.
MIN_COMPLEXITY_PENALTY = 1e-3
# However much memory is allowed, a larger layer would take too much of the budget to screen.
MAX_LAYER_SIZE = 150_000
# While a layer is built, five copies of its float64 values exist.
BYTES_PER_FEATURE_VALUE = 40
# The allowance for a feature's expression tuple and metadata.
BYTES_PER_FEATURE = 400
# The unit of `max_memory_mb`.
BYTES_PER_MB = 2**20
# Seeds are sampled below this bound, which fits a 32-bit integer on every platform.
SEED_LIMIT = 2**31
# Significant digits of the formulas in the `of` column of `constants_`, which only identify them.
LABEL_DIGITS = 5


class DescriptorEstimator(TransformerMixin, BaseEstimator):
    """A generalized linear model of descriptors that a symbolic search discovers."""

    _task_type: type[Task]

    def __init__(
        self,
        n_descriptors: int = 2,
        *,
        operators: Sequence[str] = DEFAULT_OPERATORS,
        max_complexity: int = 8,
        complexity_penalty: float = 2.0,
        units: Mapping[Hashable, str] | None = None,
        groups: Sequence[Sequence[Hashable]] | None = None,
        time_limit: float | None = None,
        max_evaluations: int | None = None,
        n_candidates: int = 5,
        max_memory_mb: float = 500,
        policy: str = "dqn",
        verbose: bool | None = None,
        random_state: int | None = 0,
    ) -> None:
        r"""Configure the search.

        Args:
            n_descriptors: The maximum number of descriptors in the linear model. Model selection
                may choose fewer, or none.
            operators: Operator names from `DEFAULT_OPERATORS`, "sin" and "cos".
            max_complexity: The maximum number of operators in one descriptor.
            complexity_penalty: The penalty per operator, in units of `n log(loss)`, with which the
                search ranks candidates. The final selection applies a stricter one.
            units: Pint unit strings by column name. Other columns are dimensionless.
            groups: Lists of column names. A descriptor combines the columns of one group only. A
                column in no group is not combined with any other.
            time_limit: The time for the search and its cross-validation, in seconds.
            max_evaluations: The maximum number of candidates to score. The search then runs on one
                thread, and is reproducible. Without either limit, it stops when it no longer
                improves, or after 30 million. Each of the five folds may use as many again.
            n_candidates: The number of best descriptor sets of each size that the search extends.
            max_memory_mb: The limit on working memory, which bounds the exhaustive enumeration.
            policy: "dqn", or "random" to choose the mutations of a regression formula uniformly.
            verbose: Whether to show progress on stderr. By default, only if that is a terminal.
            random_state: The random seed.
        """
        self.n_descriptors = n_descriptors
        self.operators = operators
        self.max_complexity = max_complexity
        self.complexity_penalty = complexity_penalty
        self.units = units
        self.groups = groups
        self.time_limit = time_limit
        self.max_evaluations = max_evaluations
        self.n_candidates = n_candidates
        self.max_memory_mb = max_memory_mb
        self.policy = policy
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    @property
    def formula_(self) -> sympy.Expr:
        """The model as a formula of the column names, in the columns' original units."""
        check_is_fitted(self)
        return self._build_formula(self._model)

    @property
    def latex_(self) -> str:
        """The formula in LaTeX."""
        return sympy.latex(self.formula_)

    @property
    def descriptors_(self) -> list[sympy.Expr]:
        """The formulas of the columns of `transform`. Empty if the model is a constant."""
        check_is_fitted(self)
        return [descriptor.formula for descriptor in self._convert_descriptors(self._model)]

    @property
    def error_(self) -> float:
        """The RMSE or error rate on new rows, estimated by shorter searches in five folds."""
        check_is_fitted(self)
        return _replace_none_with_nan(self._model.validation_error)

    @property
    def baseline_error_(self) -> float:
        """The cross-validated RMSE or error rate of the constant model."""
        check_is_fitted(self)
        return _replace_none_with_nan(self._model.baseline_error)

    @property
    def constants_(self) -> pd.DataFrame:
        """The fitted parameters, with standard errors that assume the formula's form is correct.

        `kind` is an operator's name, "slope" or "intercept", and `of` is the subexpression on which
        the parameter acts. In `unit`, "y" stands for the target's unit.
        """
        check_is_fitted(self)
        model = self._model
        descriptors = self._convert_descriptors(model)
        dimensionless = parse_absolute_unit(None)
        target_unit = dimensionless.add("y", 1)
        parameters = [constant for descriptor in descriptors for constant in descriptor.constants]
        for descriptor in descriptors:
            slope_unit = target_unit / descriptor.physical_unit
            parameters.append(
                SymbolicConstant("slope", descriptor.formula, descriptor.factor, slope_unit)
            )
        parameters.append(SymbolicConstant("intercept", sympy.Integer(1), 1.0, target_unit))
        values = [*collect_constants(model.expressions), *model.slopes, model.intercept]
        standard_errors = model.standard_errors or [math.nan] * len(values)
        rows = [
            (
                parameter.kind,
                str(parameter.operand.evalf(LABEL_DIGITS)),
                value * parameter.factor,
                standard_error * parameter.factor,
                "" if parameter.physical_unit == dimensionless else str(parameter.physical_unit),
            )
            for parameter, value, standard_error in zip(
                parameters, values, standard_errors, strict=True
            )
        ]
        if not model.intercept:
            rows.pop()
        return pd.DataFrame(rows, columns=["kind", "of", "value", "standard_error", "unit"])

    @property
    def front_(self) -> pd.DataFrame:
        """The Pareto front of total complexity against the training RMSE or error rate.

        Training errors are optimistic for long formulas, which may only fit noise.
        """
        check_is_fitted(self)
        rows = [
            (
                compute_total_complexity(model.expressions),
                model.training_error,
                self._build_formula(model),
            )
            for model in self._pareto_front
        ]
        return pd.DataFrame(rows, columns=["complexity", "error", "formula"])

    @property
    def prior_weight_(self) -> float:
        """The prior probability of the descriptors, `exp(-description length)`.

        Use it as the prior weight of a model on these descriptors, where other models have weight
        1. Otherwise, the data that selected the descriptors would be counted twice.
        """
        check_is_fitted(self)
        return math.exp(-compute_description_length(self._model.expressions, self.n_features_in_))

    def transform(self, X: Any) -> np.ndarray:
        """Evaluate `descriptors_` on the `n x d` inputs `X`, giving `n x k` values."""
        values = self._evaluate_descriptors(X)
        factors = [descriptor.factor for descriptor in self._convert_descriptors(self._model)]
        return values / np.array(factors)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the descriptors as strings."""
        return np.array([str(descriptor) for descriptor in self.descriptors_], dtype=object)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model to `path` as JSON."""
        check_is_fitted(self)
        save_estimator(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a model that `save` wrote. No code from the file is executed."""
        return load_estimator(cls, path)

    @property
    def _column_names(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _fit_descriptors(self, X: Any, y: Tensor, domain: Any) -> Self:
        """Search on `n x d` inputs and `n` targets, for formulas also defined on `domain`."""
        columns = self._validate_columns(X, reset=True)
        column_count, row_count = columns.shape
        if len(y) != row_count:
            raise InputError(f"X has {row_count} rows, but y has {len(y)}.")
        if row_count < 2 or column_count > MAX_COLUMNS:
            raise InputError(
                f"X must have more than one sample and at most {MAX_COLUMNS} columns, "
                f"got shape {(row_count, column_count)}."
            )
        dimensions, self._unit_factors, self._unit_offsets = parse_units(
            self.units, self._column_names
        )
        if domain is None:
            domain_columns = columns[:, :0]
        else:
            domain_columns = self._validate_columns(domain, reset=False)
        problem = DescriptorProblem(
            columns=self._convert_to_base_units(columns),
            domain_columns=self._convert_to_base_units(domain_columns),
            dimensions=dimensions,
            group_masks=encode_groups(self.groups, self._column_names),
            task=self._task_type(y),
        )
        settings = self._create_settings(min(row_count, MAX_SEARCH_ROWS))
        is_verbose = sys.stderr.isatty() if self.verbose is None else self.verbose
        # Sums round differently with other thread counts, and the search amplifies the difference.
        is_reproducible = math.isfinite(settings.max_evaluations)
        thread_count = 1 if is_reproducible else torch.get_num_threads()
        with show_progress(is_verbose) as callback, _set_threads(thread_count), torch.no_grad():
            result = select_validated_model(problem, settings, callback)
        self._model = result.model
        self._pareto_front = result.pareto_front
        self.n_evaluations_ = result.search.evaluation_count
        self.exhaustive_complexity_ = result.search.exhaustive_complexity
        return self

    def _validate_columns(self, X: Any, reset: bool) -> Tensor:
        """Check `n x d` inputs, and return them as `d x n` columns in their original units."""
        if isinstance(X, pd.DataFrame):
            if not reset and set(self._column_names) <= set(X.columns):
                X = X[self._column_names]
            for name, column in X.items():
                if not pd.api.types.is_numeric_dtype(column):
                    is_text = pd.to_numeric(column, errors="coerce").isna() & column.notna()
                    if is_text.any():
                        label = is_text.idxmax()
                        raise InputError(f"Row {label}, column {name!r} is not a number.")
        values = validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite=False)
        nonfinite_cells = np.argwhere(~np.isfinite(values))
        if len(nonfinite_cells):
            row_index, column_index = nonfinite_cells[0]
            name = self._column_names[column_index]
            raise InputError(f"Row {_get_row_label(X, row_index)}, column {name!r} is NaN or inf.")
        return torch.tensor(values.T).contiguous()

    def _create_settings(self, row_count: int) -> SearchSettings:
        """Validate the parameters, and derive the settings of a search on `row_count` rows."""
        for name in self.operators:
            if name not in OPERATORS:
                raise InputError(f"operators has {name!r}; choose from {list(OPERATORS)}.")
        if self.policy not in ("dqn", "random"):
            raise InputError(f"policy must be 'dqn' or 'random', got {self.policy!r}.")
        for name in ("time_limit", "max_evaluations", "max_memory_mb"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive and finite, got {value!r}.")
        max_complexity = check_count("max_complexity", self.max_complexity, minimum=0)
        default_evaluations = DEFAULT_MAX_EVALUATIONS if self.time_limit is None else math.inf
        feature_bytes = BYTES_PER_FEATURE_VALUE * row_count + BYTES_PER_FEATURE
        affordable_layer_size = int(self.max_memory_mb * BYTES_PER_MB / feature_bytes)
        # For `None`, scikit-learn would advance NumPy's global generator.
        seed_source = np.random.RandomState() if self.random_state is None else self.random_state
        return SearchSettings(
            max_descriptors=check_count("n_descriptors", self.n_descriptors),
            operators=tuple(dict.fromkeys(self.operators)),
            max_complexity=max_complexity if self.operators else 0,
            operator_penalty=max(self.complexity_penalty, MIN_COMPLEXITY_PENALTY) / row_count,
            archive_capacity=check_count("n_candidates", self.n_candidates),
            max_layer_size=min(MAX_LAYER_SIZE, affordable_layer_size),
            max_evaluations=self.max_evaluations or default_evaluations,
            time_limit=self.time_limit or math.inf,
            early_stopping=not (self.max_evaluations or self.time_limit),
            use_dqn=self.policy == "dqn",
            seed=int(check_random_state(seed_source).randint(SEED_LIMIT)),
        )

    def _convert_to_base_units(self, columns: Tensor) -> Tensor:
        """Convert `d x n` columns from their original units."""
        conversions = columns.new_tensor([self._unit_factors, self._unit_offsets])
        factors, offsets = conversions.unsqueeze(-1)
        return columns * factors + offsets

    def _convert_descriptors(self, model: LinearModel) -> list[SymbolicExpression]:
        """Express the descriptors of `model` in the columns' names and original units."""
        columns = []
        for name, factor, offset in zip(
            self._column_names, self._unit_factors, self._unit_offsets, strict=True
        ):
            formula = sympy.Symbol(name if isinstance(name, str) else f"x{name}")
            if offset:
                formula += sympy.Float(f"{offset / factor:.10g}", FLOAT_DIGITS)
            physical_unit = parse_absolute_unit((self.units or {}).get(name))
            columns.append(SymbolicExpression(formula, factor, physical_unit))
        return [convert_to_symbolic(expression, columns) for expression in model.expressions]

    def _build_formula(self, model: LinearModel) -> sympy.Expr:
        terms = [
            sympy.Float(slope * descriptor.factor, FLOAT_DIGITS) * descriptor.formula
            for slope, descriptor in zip(
                model.slopes, self._convert_descriptors(model), strict=True
            )
        ]
        intercept = sympy.Float(model.intercept, FLOAT_DIGITS) if model.intercept else 0
        return sympy.Add(*terms, intercept)

    def _evaluate_descriptors(self, X: Any) -> np.ndarray:
        """Compute the `n x k` descriptors in base units, and warn if any is undefined."""
        check_is_fitted(self)
        columns = self._convert_to_base_units(self._validate_columns(X, reset=False))
        values = evaluate_descriptors(self._model.expressions, columns).T.numpy()
        undefined_cells = np.argwhere(~np.isfinite(values))
        if len(undefined_cells):
            label = _get_row_label(X, undefined_cells[0, 0])
            warnings.warn(f"The formula is undefined at row {label}.", RuntimeWarning, stacklevel=3)
        return values

    def _evaluate_formula(self, X: Any) -> np.ndarray:
        """Compute the `n` values of the linear predictor."""
        return self._evaluate_descriptors(X) @ np.array(self._model.slopes) + self._model.intercept


def _get_row_label(X: Any, row_index: int | np.integer) -> Hashable:
    return X.index[row_index] if isinstance(X, pd.DataFrame) else row_index


def _replace_none_with_nan(value: float | None) -> float:
    return math.nan if value is None else value


@contextmanager
def _set_threads(thread_count: int) -> Iterator[None]:
    """Set torch's thread count for the duration of the context."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
