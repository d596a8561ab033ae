"""Intervals, the bootstrap, AUC and thresholds."""
