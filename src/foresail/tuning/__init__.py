"""Searching an agent's settings with Optuna."""
