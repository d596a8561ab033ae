import numpy as np
import pytest
import torch

from rlmech.detection.features.halluprune import SIGNATURES, convert_mask_to_spans, find_pattern_spans
from rlmech.rewards.attention_entropy import AttentionEntropy
from rlmech.rollout import Rollout
from rlmech.signals import compute_signals
from rlmech.signals.entropy_spikes import (
    ENTROPY_SIGNAL,
    EntropyStatistics,
    compute_cascade_scores,
    compute_entropy_statistics,
    compute_running_statistics,
    compute_spike_scores,
    compute_sustained_scores,
)
from tests.helpers.tiny_models import build_model, build_tokenizer


def build_z_scores(token_count=8, *, token_indices, layers):
    """Build z-scores for 32 layers that are 3 at `token_indices` in `layers` (1-based), and 0 elsewhere."""
    z = np.zeros((token_count, 32))
    z[np.ix_(token_indices, np.array(layers) - 1)] = 3
    return z


def find_signature_spans(z):
    statistics = EntropyStatistics(z, np.zeros_like(z), np.ones_like(z))
    return {
        name: convert_mask_to_spans(mask)
        for name, signature in SIGNATURES.items()
        if (mask := signature(statistics)).any()
    }


def broadcast_to_layers(values):
    return np.repeat(np.array(values, dtype=float)[:, None], 32, axis=1)


def test_running_statistics_exclude_current_token():
    statistics = compute_running_statistics(
        np.array([[6.0], [0.0], [100.0]]), warm_up=np.array([[1.0], [3.0]]), alpha=0.75
    )
    assert statistics.mean.ravel().tolist() == [2, 3, 2.25]
    assert statistics.deviation.ravel() ** 2 == pytest.approx([1, 0.75 + 9 / 4, 2.25 + 2.25**2 / 4])
    assert statistics.z_scores[0, 0] == 4
    assert statistics.z_scores[2, 0] > 1 / np.sqrt(0.25)


def test_spike_score_uses_only_critical_layers():
    assert [
        layer
        for layer in range(1, 33)
        if compute_spike_scores(build_z_scores(token_indices=[2], layers=[layer]))[2] == 3
    ] == [
        *range(12, 17),
        *range(24, 29),
    ]
    assert convert_mask_to_spans(compute_spike_scores(build_z_scores(token_indices=[2], layers=[12])) > 2) == [(2, 3)]


def test_cascade_score_requires_three_consecutive_layers():
    assert compute_cascade_scores(build_z_scores(token_indices=[1], layers=[5, 6, 7])).tolist() == [
        0,
        3,
        0,
        0,
        0,
        0,
        0,
        0,
    ]
    assert not compute_cascade_scores(build_z_scores(token_indices=[1], layers=[5, 6, 8])).any()


def test_sustained_score_requires_four_tokens_in_one_layer():
    assert compute_sustained_scores(build_z_scores(token_indices=[2, 3, 4, 5], layers=[24])).tolist() == [
        0,
        0,
        3,
        3,
        3,
        3,
        0,
        0,
    ]
    assert not compute_sustained_scores(
        build_z_scores(token_indices=[2, 3, 4], layers=[24]) + build_z_scores(token_indices=[5], layers=[25])
    ).any()
    assert (compute_sustained_scores(build_z_scores(3, token_indices=[0, 1, 2], layers=[24])) == -np.inf).all()


def test_citation_signature_requires_spike_in_layers_16_to_28():
    assert find_signature_spans(build_z_scores(token_indices=[3], layers=range(16, 29))) == {"citation": [(3, 4)]}
    assert find_signature_spans(build_z_scores(token_indices=[3], layers=range(16, 28))) == {}


def test_tool_call_signature_requires_isolated_spike():
    assert find_signature_spans(build_z_scores(token_indices=[0, 4], layers=[12, 13, 14])) == {
        "tool_call": [(0, 1), (4, 5)]
    }
    assert find_signature_spans(build_z_scores(token_indices=[3, 4], layers=[12, 13, 14])) == {}


def test_fact_signature_requires_gradual_entropy_increase():
    assert find_signature_spans(broadcast_to_layers([-1, -1, -0.4, 0.2, 0.8, 1.4, 0])) == {"fact": [(1, 6)]}
    assert find_signature_spans(broadcast_to_layers([-1, -1, 0, 1, 1.9, 0])) == {}  # four tokens
    assert find_signature_spans(broadcast_to_layers([0, 0.1, 0.2, 0.3, 0.4])) == {}  # under 2σ
    assert (
        find_signature_spans(broadcast_to_layers([-1, -0.9, -0.8, -0.7, 1.9])) == {}
    )  # one increment is over half of the total


@pytest.mark.parametrize("period", [2, 4, 7])
def test_circular_signature_detects_periodic_entropy(period):
    assert find_signature_spans(broadcast_to_layers(0.5 * np.cos(2 * np.pi * np.arange(40) / period))) == {
        "circular": [(0, 40)]
    }


def test_circular_signature_ignores_noise_drift_and_constant_entropy():
    for values in (np.random.default_rng(0).normal(0, 0.3, 40), np.linspace(0, 1, 40), np.full(40, 0.1)):
        assert find_signature_spans(broadcast_to_layers(values)) == {}


def test_find_pattern_spans_returns_pattern_names():
    z = build_z_scores(token_indices=[1], layers=[12, 13, 14]) + build_z_scores(token_indices=[4, 5, 6, 7], layers=[24])
    spans = find_pattern_spans(EntropyStatistics(z, 0 * z, 1 + 0 * z))
    assert spans == [((1, 2), "cascade"), ((1, 2), "tool_call"), ((4, 8), "sustained")]


def test_entropy_z_scores_are_zero_for_uniform_attention():
    model = build_model("mistral")
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data.zero_()
    (signal_values,) = compute_signals(model, [Rollout([5, 6, 7, 8], [9] * 60, build_tokenizer())], [ENTROPY_SIGNAL])
    assert np.abs(compute_entropy_statistics(signal_values, 60).z_scores).max() < 0.01


def test_entropy_reward_penalizes_token_predicted_at_spike():
    entropy = torch.tensor([0.0, 0.4, 0.6, 0.5, 0.9, 0.1, 0.9])  # four tokens of prompt, and three of response
    rollout = Rollout([5, 6, 7, 8], [9, 9, 9], build_tokenizer())
    signal_values = {ENTROPY_SIGNAL: entropy[:, None, None].expand(-1, 4, 2)}
    assert AttentionEntropy(clip=3).score(rollout, signal_values).tolist() == pytest.approx([0, -3, 0], abs=1e-5)


def test_entropy_reward_is_zero_for_single_token_prompt_and_response():
    reward = AttentionEntropy()
    rollout = Rollout([5], [9], build_tokenizer())
    assert reward.score(rollout, compute_signals(build_model(), [rollout], reward.signals())[0]).tolist() == [0]


@pytest.mark.parametrize("prompt", [[5], [5, 6], [5, 6, 7]])
def test_entropy_z_scores_are_finite_for_short_prompt(prompt):
    (signal_values,) = compute_signals(
        build_model(), [Rollout(prompt, [9, 10, 11], build_tokenizer())], [ENTROPY_SIGNAL]
    )
    assert np.isfinite(compute_entropy_statistics(signal_values, 3).z_scores).all()
