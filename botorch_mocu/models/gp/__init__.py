"""Utilities for a single BoTorch GP: inspection, prediction, evidence and MAP fitting."""
