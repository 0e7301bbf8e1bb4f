"""The descriptor search as scikit-learn estimators."""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from botorch_mocu.afe.base import DescriptorEstimator
from botorch_mocu.afe.tasks import ClassificationTask, RegressionTask
from botorch_mocu.exceptions import InputError


def _validate_target(y: Any) -> np.ndarray:
    """Return `y` as `n` values, none of which is missing or infinite."""
    if y is None:
        raise InputError("The search requires y to be passed, but the target y is None.")
    values = column_or_1d(y, warn=True)
    is_invalid = pd.isna(values)
    if values.dtype.kind == "f":
        is_invalid |= np.isinf(values)
    if is_invalid.any():
        row_index = is_invalid.argmax()
        label = y.index[row_index] if isinstance(y, pd.Series) else row_index
        raise InputError(f"Row {label} of y is NaN or inf.")
    return values


class DescriptorRegressor(RegressorMixin, DescriptorEstimator):
    r"""Symbolic regression: a linear model of a few formulas of the columns.

    Attributes:
        n_evaluations_: The number of candidates that were scored.
        exhaustive_complexity_: The complexity up to which every allowed descriptor was scored.

    Example:
        >>> model = DescriptorRegressor(2, units={"r": "angstrom"}, time_limit=60).fit(frame, y)
        >>> model.formula_, model.predict(frame)
    """

    _task_type = RegressionTask

    def fit(self, X: Any, y: Any, domain: Any = None) -> Self:
        """Search for descriptors, and fit their coefficients.

        Args:
            X: The `n x d` inputs, as a data frame or an array.
            y: The `n` target values.
            domain: `m x d` further inputs at which the formula must be defined.

        Returns:
            The fitted estimator.
        """
        targets = torch.tensor(_validate_target(y).astype(np.float64))
        return self._fit_descriptors(X, targets, domain)

    def predict(self, X: Any) -> np.ndarray:
        """Evaluate `formula_` on `n x d` inputs. Where it is undefined, warn and return NaN."""
        return self._evaluate_formula(X)


class DescriptorClassifier(ClassifierMixin, DescriptorEstimator):
    r"""Binary logistic regression on descriptors. `formula_` is the log odds of `classes_[1]`."""

    _task_type = ClassificationTask

    def fit(self, X: Any, y: Any, domain: Any = None) -> Self:
        """Search for descriptors, and fit their coefficients.

        Args:
            X: The `n x d` inputs, as a data frame or an array.
            y: The `n` labels, from two classes.
            domain: `m x d` further inputs at which the formula must be defined.

        Returns:
            The fitted estimator.
        """
        labels = _validate_target(y)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) != 2 and len(labels):
            count_text = f"{len(self.classes_)} classes" if len(self.classes_) > 1 else "one class"
            raise InputError(f"Only binary classification is supported. y has {count_text}.")
        return self._fit_descriptors(X, torch.tensor(class_indices).double(), domain)

    def decision_function(self, X: Any) -> np.ndarray:
        """Evaluate `formula_` on `n x d` inputs, giving `n` log odds."""
        return self._evaluate_formula(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the `n x 2` class probabilities of `n x d` inputs."""
        logits = torch.from_numpy(self._evaluate_formula(X))
        return logits.outer(torch.tensor([-1.0, 1.0]).double()).sigmoid().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Predict the more probable class for each row of `n x d` inputs."""
        logits = self._evaluate_formula(X)
        is_undefined = np.isnan(logits)
        if is_undefined.any():
            raise InputError(
                f"The formula is undefined at position {is_undefined.argmax()} of X, "
                "so that row has no predicted class."
            )
        return self.classes_[(logits > 0).astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
