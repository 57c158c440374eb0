"""The run directory: settings, metrics, checkpoints, and the policy read back from it."""
