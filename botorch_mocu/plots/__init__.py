"""Plots. Each function draws on `ax`, or on new axes if that is `None`, and returns the axes."""

from botorch_mocu.plots.curves import convergence, model_weights, progress, remaining_mocu
from botorch_mocu.plots.factors import effects, heat_map, profile
from botorch_mocu.plots.scatters import acquisition, pareto_front, parity

__all__ = [
    "acquisition",
    "convergence",
    "effects",
    "heat_map",
    "model_weights",
    "pareto_front",
    "parity",
    "profile",
    "progress",
    "remaining_mocu",
]
