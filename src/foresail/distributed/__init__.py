"""Workers on Ray. Only a run with `workers` imports this package."""
