"""Data and settings that the descriptor tests have in common."""

import numpy as np
import pandas as pd
import torch

from botorch_mocu.afe.features import FeatureBatch

# Names that are not valid SymPy identifiers, or that SymPy would otherwise interpret.
COLUMN_NAMES = ["mass (kg)", "r [1]", "lambda", "E"]
SMALL_BUDGET = {"max_evaluations": 200_000, "max_memory_mb": 20}


def make_table(row_count=40, column_names=COLUMN_NAMES, seed=0):
    """Sample independent columns uniformly from [1, 3]."""
    values = np.random.default_rng(seed).uniform(1, 3, (row_count, len(column_names)))
    return pd.DataFrame(values, columns=list(column_names))


def make_noisy_problem():
    """Return inputs, and a noisy target that the default operators cannot express exactly."""
    X = make_table(60)
    return X, np.sin(3 * X["E"]) * X["lambda"] + np.random.default_rng(1).normal(0, 0.1, 60)


def make_primary_features(columns):
    """Wrap `d x n` columns as dimensionless features in one group."""
    dimensions = torch.zeros_like(columns[:, :1])
    return FeatureBatch.from_columns(columns, dimensions, torch.ones(len(columns)).long())
