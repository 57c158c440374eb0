"""System identification: the ranges of a simulator's parameters that a real log supports."""
