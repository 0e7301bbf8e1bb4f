"""Argument validation, atomic file writes and parallel jobs."""
