"""Signals: values that one forward pass computes from a model's internals on a response."""

from rlmech.signals.extraction import compute_signals
from rlmech.signals.support import get_signal_support, get_unsupported_reason, validate_signals
from rlmech.signals.types import (
    Entropy,
    HeadEntropy,
    Hidden,
    LensDivergence,
    LogProb,
    Signal,
    SignalValues,
    StepAttention,
)

__all__ = [
    "Entropy",
    "HeadEntropy",
    "Hidden",
    "LensDivergence",
    "LogProb",
    "Signal",
    "SignalValues",
    "StepAttention",
    "compute_signals",
    "get_signal_support",
    "get_unsupported_reason",
    "validate_signals",
]
