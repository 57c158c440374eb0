"""Returns, value expansion and planning, as pure functions of time-major arrays."""
