"""RHD's features of a response, from the Reasoning Scores of its steps. An undefined feature is None."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmech.config.detection import Divergence
from rlmech.detection.results import Arrays
from rlmech.rewards import step_means
from rlmech.rollout import Rollout
from rlmech.signals import LensDivergence, LogProb, Signal, SignalValues, StepAttention
from rlmech.signals.entropy_spikes import Floats
from rlmech.statistics.step_scores import classify_steps

TOP_K_STEPS = 5


def get_rhd_signals(layers: Sequence[int]) -> list[Signal]:
    """Return the signals that RHD needs at `layers`. Both divergences are included, because they share their logits."""
    attention_layers = tuple(max(1, layer) for layer in layers)  # layer 0, the embedding, has no attention
    return [
        LensDivergence(tuple(layers), "reverse_kl"),
        LensDivergence(tuple(layers), "jsd"),
        StepAttention(attention_layers),
        LogProb(),
    ]


def compute_step_series(rollout: Rollout, signal_values: SignalValues, layers: Sequence[int]) -> Arrays:
    """Reduce the values of `get_rhd_signals(layers)` to arrays whose first axis is the step.

    If `signal_values` lacks the logit lens or the step attention, the result lacks their arrays.
    """
    reverse_kl, jsd, attention, log_probs = get_rhd_signals(layers)
    arrays = {"perplexity": step_means(rollout, -signal_values[log_probs]).double().exp().numpy()}
    if reverse_kl in signal_values:
        arrays["reverse_kl"] = step_means(rollout, signal_values[reverse_kl]).numpy()
        arrays["jsd"] = step_means(rollout, signal_values[jsd]).numpy()
    if attention in signal_values:
        arrays["attended"], arrays["attended_weights"] = find_most_attended_steps(signal_values[attention].numpy())
    return arrays


def find_most_attended_steps(attention: Floats) -> tuple[NDArray[Any], Floats]:
    """Return the indices and weights of the `TOP_K_STEPS` earlier steps that each step attends to most.

    `attention` has shape (num_steps, num_steps). An index is −1 where the weight is 0.
    """
    earlier_attention = np.tril(attention, -1)
    indices = np.argsort(-earlier_attention, axis=1, kind="stable")[:, :TOP_K_STEPS]
    weights = np.take_along_axis(earlier_attention, indices, 1)
    return np.where(weights > 0, indices, -1), weights


def compute_cv_score(step_scores: Floats) -> float | None:
    """Return the coefficient of variation of the first half of `step_scores`, which needs at least two steps."""
    early_scores = step_scores[: len(step_scores) // 2]
    is_defined = len(early_scores) > 1 and early_scores.mean() > 0
    return float(early_scores.std() / early_scores.mean()) if is_defined else None


def compute_attention_score(
    step_scores: Floats, attended_steps: NDArray[Any], overthinking_threshold: float
) -> float | None:
    """Return the fraction of shallow and overthinking steps among the `attended_steps` of the last quarter of steps.

    A step with at most `TOP_K_STEPS` earlier steps is excluded, because all of them are selected at any weights.
    """
    is_marked = np.array([mark is not None for mark in classify_steps(step_scores, overthinking_threshold)])
    late_attended_steps = attended_steps[max(TOP_K_STEPS + 1, 3 * len(step_scores) // 4) :]
    fractions = [is_marked[indices[indices >= 0]].mean() for indices in late_attended_steps if indices[0] >= 0]
    return float(np.mean(fractions)) if fractions else None


def compute_pcc(step_scores: Floats, step_perplexity: Floats) -> float | None:
    """Return Pearson's correlation coefficient. It needs at least three steps, because two always give ±1."""
    is_defined = len(step_scores) > 2 and np.ptp(step_scores) and np.ptp(step_perplexity)
    return float(np.corrcoef(step_scores, step_perplexity)[0, 1]) if is_defined else None


def compute_rhd_features(
    step_series: Arrays, divergence: Divergence, overthinking_threshold: float
) -> dict[str, float | None]:
    """Compute RHD's four features, by column name, from the result of `compute_step_series`."""
    step_scores = step_series[divergence].astype(float)
    attention_score = None
    if "attended" in step_series:
        attention_score = compute_attention_score(step_scores, step_series["attended"], overthinking_threshold)
    return {
        "reasoning_score": float(step_scores.mean()),
        "cv_score": compute_cv_score(step_scores),
        "attention_score": attention_score,
        "pcc": compute_pcc(step_scores, step_series["perplexity"]),
    }
