"""Encoders, memory, heads and models, as Equinox modules that take any leading axes."""
