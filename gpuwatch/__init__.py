"""Finds the GPUs that are not doing useful work, says why, and what it costs."""
