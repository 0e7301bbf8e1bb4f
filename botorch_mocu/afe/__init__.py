"""Automatic feature engineering: a physics-constrained search for descriptors."""

from botorch_mocu.afe.estimators import DescriptorClassifier, DescriptorRegressor
from botorch_mocu.afe.neighbors import NeighborFeatures
from botorch_mocu.afe.operators import DEFAULT_OPERATORS

__all__ = ["DEFAULT_OPERATORS", "DescriptorClassifier", "DescriptorRegressor", "NeighborFeatures"]
