"""Signals and log-probabilities of every family on the transformers backend, against the model's own outputs."""

import pytest
import torch

from rlmech.errors import UserError
from rlmech.generation.request import SamplingParams
from rlmech.signals import Entropy, HeadEntropy, Hidden, LensDivergence, LogProb, compute_signals
from tests.helpers.engine_runs import STOP_ID, generate_greedy_reference, generate_tokens
from tests.helpers.signal_references import (
    assert_gradients_match_own_forward,
    build_random_rollout,
    compute_eager_head_entropy,
    compute_reference_divergence,
    compute_reference_log_probs,
)
from tests.helpers.tiny_models import ARCHITECTURES, FAMILIES, build_model

ROLLOUTS = [build_random_rollout(7, 33), build_random_rollout(7, 3, seed=1)]  # past every window and RoPE threshold
HYBRID_FAMILY = "qwen3_5_text"
# test_lens.py, test_attention.py and test_gradients.py cover `ARCHITECTURES` on the packed backend.
CASES = [
    *((family, "transformers") for family in FAMILIES),
    *((family, "packed") for family in FAMILIES if family not in (*ARCHITECTURES, HYBRID_FAMILY)),
]


@pytest.mark.parametrize(("family", "backend"), CASES)
def test_signals_match_float64_reference(family, backend):
    model = build_model(family, backend=backend)
    lens_signal = LensDivergence((0, 3))

    all_values = compute_signals(model, ROLLOUTS, [lens_signal, LogProb(), Entropy(), Hidden(2)])

    for rollout, values in zip(ROLLOUTS, all_values, strict=True):
        expected_divergence = compute_reference_divergence(model, rollout, lens_signal)
        torch.testing.assert_close(values[lens_signal].double(), expected_divergence, rtol=1e-4, atol=0)
        log_probs = compute_reference_log_probs(model, rollout).float()
        expected_log_probs = log_probs[range(len(rollout.ids)), rollout.ids]
        torch.testing.assert_close(values[LogProb()], expected_log_probs, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(values[Entropy()], -(log_probs.exp() * log_probs).sum(-1), rtol=1e-4, atol=0)
        output = model(torch.tensor([rollout.prompt_ids + rollout.ids]), output_hidden_states=True)
        torch.testing.assert_close(values[Hidden(2)], output.hidden_states[2][0, 7:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("family", "backend"), [case for case in CASES if case[0] != HYBRID_FAMILY])
def test_head_entropy_matches_eager_attention_weights(family, backend):
    model = build_model(family, backend=backend)

    all_values = compute_signals(model, ROLLOUTS, [HeadEntropy()])

    for rollout, values in zip(ROLLOUTS, all_values, strict=True):
        expected = compute_eager_head_entropy(model, rollout)
        torch.testing.assert_close(values[HeadEntropy()], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("family", "backend"), CASES)
def test_compute_response_logprobs_has_the_gradients_of_the_model(family, backend):
    assert_gradients_match_own_forward(build_model(family, backend=backend), ROLLOUTS)


def test_packed_backend_rejects_a_recurrent_layer():
    with pytest.raises(UserError, match="linear_attention"):
        compute_signals(build_model(HYBRID_FAMILY, backend="packed"), ROLLOUTS, [LogProb()])


@pytest.mark.parametrize("min_savings", [1, 10**9], ids=["shared_prefix", "separate_prefixes"])
def test_packed_decoding_with_attention_sinks_matches_generate(min_savings, monkeypatch):
    monkeypatch.setattr("rlmech.generation.kv_cache.MIN_SHARED_PREFIX_SAVINGS", min_savings)
    model = build_model("gpt_oss", backend="packed")
    prompts = [[5, 6, 7, 8], [5, 6, 7], [5, 6, 7, 30, 31]]
    expected = [generate_greedy_reference(model, prompt, 16) for prompt in prompts]

    assert generate_tokens(model, prompts, SamplingParams(16, [STOP_ID], temperature=0)) == expected
