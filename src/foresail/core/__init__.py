"""Spaces, time steps, settings and errors. Nothing here imports JAX."""
