"""Training runs: from a config to a run directory, and the reward audit."""
