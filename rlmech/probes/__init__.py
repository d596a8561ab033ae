"""Classifiers on a model's hidden states: their networks, training, activation store and files."""

from rlmech.probes.activations import ActivationStore
from rlmech.probes.fitting import ProbeExample, fit_probe, predict_log_probs
from rlmech.probes.probe import Probe, ProbeMetadata

__all__ = ["ActivationStore", "Probe", "ProbeExample", "ProbeMetadata", "fit_probe", "predict_log_probs"]
