"""Descriptor search on the columns of a table. Importing this module loads scikit-learn."""

from typing import Any

import pandas as pd

from botorch_mocu.afe import DescriptorClassifier, DescriptorRegressor
from botorch_mocu.exceptions import InputError

MIN_LABELED_ROWS = 3  # An intercept and a slope fit two rows exactly, whatever the descriptor.


def find_descriptors(
    features: pd.DataFrame, y: pd.Series, **options: Any
) -> tuple[DescriptorRegressor | DescriptorClassifier, pd.DataFrame]:
    """Search for formulas of the numeric features that predict `y` and are finite on every row.

    Args:
        features: The `n` rows of features. Non-numeric columns are dropped.
        y: The `n` numbers or class labels, which are missing for unmeasured rows.
        **options: Keyword arguments of the estimator.

    Returns:
        The fitted estimator, and the numeric features that it takes.
    """
    X = features.select_dtypes("number").rename(columns=str)
    if X.empty:
        raise InputError("Descriptors need at least one numeric feature.")
    if y.count() < MIN_LABELED_ROWS:
        raise InputError(
            f"Descriptors need {MIN_LABELED_ROWS} rows with a value in column {y.name!r}."
        )
    is_regression = pd.api.types.is_numeric_dtype(y)
    estimator = (DescriptorRegressor if is_regression else DescriptorClassifier)(**options)
    return estimator.fit(X[y.notna()], y.dropna(), domain=X), X
