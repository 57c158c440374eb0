"""Adapters that turn any environment into the one stream of time steps."""
