"""Metrics for the probes, the interventions and the reduction in false claims."""
