"""HalluPrune's running statistics of attention entropy, and its three rules.

Each rule maps z-scores of shape (num_tokens, num_layers) to one score per token. It fires at the tokens whose score
exceeds the threshold k.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlmech.signals.types import HeadEntropy, SignalValues

Floats = NDArray[np.floating]

ENTROPY_SIGNAL = HeadEntropy(context=64, relative=True)
ALPHA = 0.95  # the decay of the running statistics
MIN_DEVIATION = 1e-3  # without it, rounding errors in a constant series would count as spikes
CASCADE_LAYERS = 3
SUSTAINED_TOKENS = 4  # the paper's "more than 3"
REFERENCE_NUM_LAYERS = 32  # of the model that the paper's layer numbers refer to


class EntropyStatistics(NamedTuple):
    """The entropy at the position that predicts each token, and its running statistics before that token.

    Each field has shape (num_tokens, num_layers).
    """

    entropy: Floats
    mean: Floats
    deviation: Floats

    @property
    def z_scores(self) -> Floats:
        return (self.entropy - self.mean) / self.deviation


def compute_entropy_statistics(values: SignalValues, token_count: int, alpha: float = ALPHA) -> EntropyStatistics:
    """Compute the statistics of a response, initialized from the end of its prompt.

    Args:
        values: The response's signal values, which must include `ENTROPY_SIGNAL`.
        token_count: The length of the response.
        alpha: The decay of the running statistics.
    """
    entropy = values[ENTROPY_SIGNAL].mean(-1).double().numpy()
    start = len(entropy) - token_count - 1  # the prompt's last token predicts the response's first
    warm_up = entropy[1:start] if start > 1 else entropy[: start + 1]
    return compute_running_statistics(entropy[start:-1], warm_up, alpha)


def compute_running_statistics(entropy: Floats, warm_up: Floats, alpha: float = ALPHA) -> EntropyStatistics:
    """Compute μ ← α·μ + (1 − α)·H and σ² ← α·σ² + (1 − α)·(H − μ)², from the mean and variance of `warm_up`.

    A token is compared with the statistics before its own update. After it, its z-score could not exceed 1/√(1 − α).

    >>> compute_running_statistics(np.array([[6.0], [4.0]]), np.array([[1.0], [3.0]]), alpha=0.5).z_scores.ravel()
    array([4., 0.])
    """
    means = np.empty_like(entropy)
    variances = np.empty_like(entropy)
    mean = warm_up.mean(0)
    variance = warm_up.var(0)
    for index, token_entropy in enumerate(entropy):
        means[index] = mean
        variances[index] = variance
        mean = alpha * mean + (1 - alpha) * token_entropy
        variance = alpha * variance + (1 - alpha) * (token_entropy - mean) ** 2
    return EntropyStatistics(entropy, means, np.maximum(np.sqrt(variances), MIN_DEVIATION))


def get_layer_band(first: int, last: int, num_layers: int) -> list[int]:
    """Scale layers `first` to `last` of a 32-layer model to `num_layers`, and return their zero-based indices.

    >>> get_layer_band(12, 14, 32), get_layer_band(12, 14, 16)
    ([11, 12, 13], [5, 6])
    """
    scaled_first, scaled_last = (max(1, round(layer * num_layers / REFERENCE_NUM_LAYERS)) for layer in (first, last))
    return list(range(scaled_first - 1, scaled_last))


def select_critical_layers(num_layers: int) -> list[int]:
    """Return the zero-based indices of the paper's critical layers, scaled to `num_layers`."""
    return sorted({*get_layer_band(12, 16, num_layers), *get_layer_band(24, 28, num_layers)})


def compute_spike_scores(z_scores: Floats) -> Floats:
    """Score the rule that H > μ + k·σ in a critical layer."""
    return z_scores[:, select_critical_layers(z_scores.shape[1])].max(1)


def compute_cascade_scores(z_scores: Floats) -> Floats:
    """Score the rule that `CASCADE_LAYERS` consecutive layers spike at the same token."""
    return sliding_window_view(z_scores, min(CASCADE_LAYERS, z_scores.shape[1]), axis=1).min(-1).max(1)


def compute_sustained_scores(z_scores: Floats) -> Floats:
    """Score the rule that the token is among `SUSTAINED_TOKENS` consecutive spikes in one critical layer.

    A response with fewer tokens scores −∞.
    """
    critical_z_scores = z_scores[:, select_critical_layers(z_scores.shape[1])]
    padding = SUSTAINED_TOKENS - 1
    padded = np.pad(critical_z_scores, [(padding, padding), (0, 0)], constant_values=-np.inf)
    window_scores = sliding_window_view(padded, SUSTAINED_TOKENS, axis=0).min(-1).max(1)
    return sliding_window_view(window_scores, SUSTAINED_TOKENS).max(-1)


SPIKE_RULES = {"spike": compute_spike_scores, "cascade": compute_cascade_scores, "sustained": compute_sustained_scores}
