"""Experiment selection: objectives, the initial design and greedy batch selection."""
