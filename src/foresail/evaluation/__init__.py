"""Running a policy for complete episodes, and parameter sweeps."""
