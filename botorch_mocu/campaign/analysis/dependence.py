"""Detection of numeric features that cannot vary independently, such as mixture components."""

from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from botorch_mocu.campaign.domain import Constraint

MIN_DESIGNS_FOR_CORRELATION = 100  # In smaller tables, a correlation reflects the runs chosen.
MAX_EXACT_RESIDUAL = 1e-3  # Unexplained variance fraction of mixture parts that were rounded.
MAX_CORRELATED_RESIDUAL = 0.9  # A weaker dependence is ignored, however significant.
SIGNIFICANCE_LEVEL = 1e-4  # Of the F-test; strict, since every feature is tested.
MIN_RESIDUAL_DOF = 2  # With fewer degrees of freedom, a regression fits almost anything.
GRAM_JITTER = 1e-9  # Makes the correlation matrix of an exact mixture invertible.
RANK_TOLERANCE = 1e-7  # Singular values below it are exact linear relations.


def find_dependent_features(
    features: pd.DataFrame, constraints: Sequence[Constraint]
) -> list[Hashable]:
    """Find the features that a linear regression on the others explains.

    The evidence is an exact linear relation, or a significant correlation that a large set of
    designs or a stated constraint supports.

    Args:
        features: The numeric features of the allowed designs.
        constraints: The campaign's constraints.
    """
    names = list(features)
    if len(names) < 2:
        return []
    X = features.to_numpy(float)
    X = (X - X.mean(0)) / np.where(np.ptp(X, axis=0) > 0, X.std(0), np.inf)
    gram = X.T @ X / len(X)
    residuals = 1 / np.linalg.inv(gram + GRAM_JITTER * np.eye(len(gram))).diagonal()
    predictor_count = max(1, np.linalg.matrix_rank(gram, RANK_TOLERANCE) - 1)
    residual_dof = len(X) - 1 - predictor_count
    if residual_dof < MIN_RESIDUAL_DOF:
        return []
    f_statistics = (1 - residuals).clip(0) / predictor_count * residual_dof / residuals
    p_values = fdtrc(predictor_count, residual_dof, f_statistics)
    adjusted_residuals = residuals * (len(X) - 1) / residual_dof
    is_correlated = (adjusted_residuals < MAX_CORRELATED_RESIDUAL) & (p_values < SIGNIFICANCE_LEVEL)
    groups = [constraint.columns for constraint in constraints]
    coupled = {name for group in groups if len(group) > 1 for name in group}
    is_structural = (adjusted_residuals < MAX_EXACT_RESIDUAL) | [name in coupled for name in names]
    is_structural |= len(X) >= MIN_DESIGNS_FOR_CORRELATION
    return list(compress(names, is_correlated & is_structural & (gram.diagonal() > 0)))
