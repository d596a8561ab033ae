"""The feature families that a detector selects from. Each has one feature vector per response or step.

| Family | Features |
|---|---|
| `confidence` | Length, and statistics of the tokens' negative log-likelihood (NLL) and entropy |
| `rhd` | RHD's four features, which are defined only for an entire response |
| `halluprune` | Each rule's maximum score, and the fraction of tokens with each signature |
| `heads` | Each head's mean attention entropy |
| `mean:J`, `last:J`, `surprising:J` | Layer J's hidden states: their mean, the last, their mean weighted by NLL² |
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlmech.config.detection import Divergence
from rlmech.detection.features.halluprune import Mask, compute_pattern_scores
from rlmech.detection.features.rhd import compute_rhd_features, compute_step_series, get_rhd_signals
from rlmech.detection.results import Arrays
from rlmech.rollout import Rollout, Span
from rlmech.signals import Entropy, Hidden, LogProb, Signal, SignalValues
from rlmech.signals.entropy_spikes import ENTROPY_SIGNAL, SPIKE_RULES, Floats, compute_entropy_statistics
from rlmech.text.steps import StepRule

Unit = Literal["response", "step"]
PROBE_LAYER_FRACTIONS = (0.4, 0.55, 0.7, 0.85)
POOLING_METHODS = ("mean", "last", "surprising")
# The names of the first features of `confidence`. Each is signed so that a higher value means a higher risk.
CONFIDENCE_BASELINES = ("length", "log_probability", "entropy")


class FeatureConfig(BaseModel):
    """Which feature families are computed, and how. It is stored in `detector.json`."""

    families: list[str]
    unit: Unit = "response"
    step_rule: StepRule = "paragraph"
    layers: list[int]  # of the logit lens

    def get_signals(self) -> list[Signal]:
        """Return the signals that the families need, without duplicates."""
        return list(dict.fromkeys(signal for family in self.families for signal in self.get_family_signals(family)))

    def compute_values(self, rollout: Rollout, signal_values: SignalValues, unit: Unit | None = None) -> Arrays:
        """Compute the features of `rollout` for each `unit`, which defaults to the configured one.

        Returns:
            Each family's features, shape (num_units, num_features), and under "ends" the character offset at which
            each unit ends. For `rhd` it holds the per-step series instead, which `add_rhd_features` converts.
        """
        is_response_level = (unit or self.unit) == "response"
        if is_response_level:
            spans = [Span(0, len(rollout.ids))]
        else:
            spans = [Span(step.start, step.end) for step in rollout.steps]
        arrays = {"ends": np.array([rollout.offsets[span.end] for span in spans])}
        for family in self.families:
            if family != "rhd":
                features = _compute_family_features(family, rollout, signal_values, spans)
                arrays[family] = np.array(features, dtype=np.float32)
            elif is_response_level:
                arrays |= compute_step_series(rollout, signal_values, self.layers)
        return arrays

    def get_family_signals(self, family: str) -> Sequence[Signal]:
        """Return the signals that the features of `family` are computed from."""
        match family.split(":"):
            case ["confidence"]:
                return [LogProb(), Entropy()]
            case ["rhd"]:
                return get_rhd_signals(self.layers)
            case ["halluprune" | "heads"]:
                return [ENTROPY_SIGNAL]
            case [pooling, layer] if pooling in POOLING_METHODS:
                return [Hidden(int(layer)), *([LogProb()] if pooling == "surprising" else [])]
        raise ValueError(f"unknown feature family {family!r}")


def get_candidate_families(method: str, num_layers: int, unit: Unit) -> list[str]:
    """Return the families that `method` selects from, for a model with `num_layers` layers.

    >>> get_candidate_families("probe", 30, "response")
    ['mean:12', 'mean:16', 'mean:21', 'mean:26']
    """
    layers = sorted({round(fraction * num_layers) for fraction in PROBE_LAYER_FRACTIONS})
    if method == "probe":
        return [f"mean:{layer}" for layer in layers]
    if method != "auto":
        return [method]
    pooled_families = [f"{pooling}:{layer}" for pooling in POOLING_METHODS for layer in layers]
    return ["confidence", *(["rhd"] if unit == "response" else []), "halluprune", "heads", *pooled_families]


def add_rhd_features(arrays: Arrays, divergence: Divergence, overthinking_threshold: float) -> Arrays:
    """Return `arrays` with the `rhd` family, in which an undefined feature is NaN.

    This is a separate step because `overthinking_threshold` is a percentile over all rows.
    """
    features = compute_rhd_features(arrays, divergence, overthinking_threshold)
    return arrays | {"rhd": np.array([list(features.values())], dtype=np.float32)}


def _compute_family_features(
    family: str, rollout: Rollout, signal_values: SignalValues, spans: Sequence[Span]
) -> list[Floats]:
    slices = [slice(*span) for span in spans]
    match family:
        case "confidence":
            nll = -signal_values[LogProb()].numpy()
            entropy = signal_values[Entropy()].numpy()
            is_numeric = np.array([any(map(str.isdigit, text)) for text in rollout.token_texts])
            return [_compute_confidence_features(nll[span], entropy[span], is_numeric[span]) for span in slices]
        case "halluprune":
            pattern_scores = compute_pattern_scores(compute_entropy_statistics(signal_values, len(rollout.ids)))
            rule_scores, signature_masks = np.split(pattern_scores, [len(SPIKE_RULES)], axis=1)
            return [
                np.r_[np.nan_to_num(rule_scores[span].max(0), neginf=np.nan), signature_masks[span].mean(0)]
                for span in slices
            ]
        case "heads":
            # The slice starts at the last prompt token, whose state predicts the first response token.
            entropy = signal_values[ENTROPY_SIGNAL][-len(rollout.ids) - 1 :].flatten(1).numpy()
            return [entropy[start : end + 1].mean(0) for start, end in spans]
    pooling, layer = family.split(":")
    hidden_states = signal_values[Hidden(int(layer))].numpy()
    if pooling == "surprising":
        weights = signal_values[LogProb()].square().numpy() + 1e-6
        return [weights[span] @ hidden_states[span] / weights[span].sum() for span in slices]
    return [hidden_states[span].mean(0) if pooling == "mean" else hidden_states[span][-1] for span in slices]


def _compute_confidence_features(nll: Floats, entropy: Floats, is_numeric: Mask) -> Floats:
    """Include maxima and statistics of numeric tokens, because an error is often one unlikely token in a number."""
    excess_nll = nll - entropy  # the entropy is the expected NLL
    features = [
        np.log(len(nll)),
        nll.mean(),
        entropy.mean(),
        np.log1p(nll.sum()),
        nll.max(),
        entropy.max(),
        excess_nll.max(),
        np.quantile(nll, 0.9),
        is_numeric.mean(),
    ]
    numeric_features: list[float | np.floating] = [np.nan] * 5
    if is_numeric.any():
        numeric_features = [
            nll[is_numeric].mean(),
            entropy[is_numeric].mean(),
            np.log1p(nll[is_numeric].sum()),
            nll[is_numeric].max(),
            excess_nll[is_numeric].max(),
        ]
    return np.array([*features, *numeric_features])
