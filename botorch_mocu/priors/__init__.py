"""Statements of domain knowledge, and maximal knowledge-driven information priors (MKDIP)."""

from botorch_mocu.priors.knowledge import (
    Decreasing,
    Formula,
    Increasing,
    Irrelevant,
    Knowledge,
    NoiseLevel,
)
from botorch_mocu.priors.mkdip import MKDIPResult, mkdip
from botorch_mocu.priors.prior import MKDIPrior
from botorch_mocu.priors.statements import (
    ConditionalEntropy,
    ConditionalProbability,
    Correlation,
    Expectation,
    Range,
    Statement,
)

__all__ = [
    "ConditionalEntropy",
    "ConditionalProbability",
    "Correlation",
    "Decreasing",
    "Expectation",
    "Formula",
    "Increasing",
    "Irrelevant",
    "Knowledge",
    "MKDIPResult",
    "MKDIPrior",
    "NoiseLevel",
    "Range",
    "Statement",
    "mkdip",
]
