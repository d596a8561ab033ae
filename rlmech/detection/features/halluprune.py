"""HalluPrune's four signatures, and the spans that it flags. Its statistics and rules are in `signals.entropy_spikes`.

A signature is a boolean mask over the response's tokens. HalluPrune's report describes each only qualitatively, so the
thresholds are specific to rlmech.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlmech.rollout import Span
from rlmech.signals.entropy_spikes import (
    MIN_DEVIATION,
    SPIKE_RULES,
    EntropyStatistics,
    Floats,
    get_layer_band,
    select_critical_layers,
)

type Mask = NDArray[np.bool_]

SPIKE_Z_THRESHOLD = 2.0  # in standard deviations above the running mean
RISE_WINDOW_SIZES = range(5, 11)
CYCLE_WINDOW_SIZE = 32
MIN_CYCLE_COUNT = 3


def detect_citation_signature(statistics: EntropyStatistics) -> Mask:
    """Mark the tokens with a spike in every layer from 16 to 28."""
    z_scores = statistics.z_scores
    return z_scores[:, get_layer_band(16, 28, z_scores.shape[1])].min(1) > SPIKE_Z_THRESHOLD


def detect_tool_call_signature(statistics: EntropyStatistics) -> Mask:
    """Mark the tokens with a spike in the mean of layers 12 to 14, if neither adjacent token has one."""
    z_scores = statistics.z_scores
    is_spike = np.pad(z_scores[:, get_layer_band(12, 14, z_scores.shape[1])].mean(1) > SPIKE_Z_THRESHOLD, 1)
    return is_spike[1:-1] & ~is_spike[:-2] & ~is_spike[2:]


def detect_fact_signature(statistics: EntropyStatistics) -> Mask:
    """Mark the windows of 5 to 10 tokens in which the entropy increases monotonically.

    The total increase must exceed `SPIKE_Z_THRESHOLD` standard deviations, and no increment may exceed half of it.
    """
    entropy = _average_critical_layers(statistics.entropy)
    std = _average_critical_layers(statistics.deviation)
    mask = np.zeros(len(entropy), dtype=bool)
    for window_size in RISE_WINDOW_SIZES:
        if window_size <= len(entropy):
            increments = sliding_window_view(np.diff(entropy), window_size - 1)
            total = increments.sum(1)
            is_gradual = (increments.min(1) > 0) & (increments.max(1) <= total / 2)
            mask |= _expand_windows(is_gradual & (total > SPIKE_Z_THRESHOLD * std[: len(total)]), window_size)
    return mask


def detect_circular_signature(statistics: EntropyStatistics) -> Mask:
    """Mark the windows of 32 tokens in which one frequency of at least 3 cycles explains over half the variance."""
    entropy = _average_critical_layers(statistics.entropy)
    if len(entropy) < CYCLE_WINDOW_SIZE:
        return np.zeros(len(entropy), dtype=bool)
    windows = sliding_window_view(entropy, CYCLE_WINDOW_SIZE)
    # Zero-padding to four times the length resolves periods that do not divide the window size.
    spectrum = np.abs(np.fft.rfft(windows - windows.mean(1, keepdims=True), 4 * CYCLE_WINDOW_SIZE))
    amplitude = spectrum[:, 4 * MIN_CYCLE_COUNT :].max(1)
    explained_variance = 2 * (amplitude / CYCLE_WINDOW_SIZE) ** 2
    is_periodic = (explained_variance > windows.var(1) / 2) & (windows.std(1) > MIN_DEVIATION)
    return _expand_windows(is_periodic, CYCLE_WINDOW_SIZE)


SIGNATURES = {
    "citation": detect_citation_signature,
    "tool_call": detect_tool_call_signature,
    "fact": detect_fact_signature,
    "circular": detect_circular_signature,
}
PATTERN_NAMES = [*SPIKE_RULES, *SIGNATURES]


def compute_pattern_scores(statistics: EntropyStatistics) -> Floats:
    """Return each rule's score and each signature's 0 or 1, shape (num_tokens, len(PATTERN_NAMES))."""
    columns: list[Any] = [compute_scores(statistics.z_scores) for compute_scores in SPIKE_RULES.values()]
    columns += [detect_signature(statistics) for detect_signature in SIGNATURES.values()]
    return np.stack(columns, axis=1)


def find_pattern_spans(statistics: EntropyStatistics) -> list[tuple[Span, str]]:
    """Return the span and name of each signature, cascade and sustained spike; if there is none, the highest spike."""
    masks = {name: detect_signature(statistics) for name, detect_signature in SIGNATURES.items()}
    masks |= {name: SPIKE_RULES[name](statistics.z_scores) > SPIKE_Z_THRESHOLD for name in ("cascade", "sustained")}
    spans = [(span, name) for name, mask in masks.items() for span in convert_mask_to_spans(mask)]
    peak_index = int(SPIKE_RULES["spike"](statistics.z_scores).argmax())
    return sorted(spans) or [(Span(peak_index, peak_index + 1), "spike")]


def convert_mask_to_spans(mask: Mask) -> list[Span]:
    """Return the maximal spans in which `mask` is true.

    >>> convert_mask_to_spans(np.array([True, False, True, True]))
    [Span(start=0, end=1), Span(start=2, end=4)]
    """
    return [Span(*edges) for edges in np.flatnonzero(np.diff(np.pad(mask, 1))).reshape(-1, 2).tolist()]


def _average_critical_layers(values: Floats) -> Floats:
    return values[:, select_critical_layers(values.shape[1])].mean(1)


def _expand_windows(start_mask: Mask, window_size: int) -> Mask:
    """Mark every token of the windows that start where `start_mask` is true."""
    return np.convolve(start_mask, np.ones(window_size)) > 0
