"""Posterior analysis: probabilities of optimality, explanations and sensitivity."""
