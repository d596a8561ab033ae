"""Reinforcement learning from feature rewards (RLFR): label claims, fit probes, train interventions and evaluate."""
