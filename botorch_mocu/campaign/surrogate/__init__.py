"""Surrogate models of a campaign: its outcomes, and the probability that a run succeeds."""
