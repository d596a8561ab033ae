"""Signals of models with unusual heads, layers and dtypes are either right or rejected by name."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from rlmech.errors import UserError
from rlmech.models.backends import set_backend
from rlmech.models.random_models import ROPE_THRESHOLD, build_random_model
from rlmech.models.runner import ModelRunner
from rlmech.signals import (
    HeadEntropy,
    Hidden,
    LensDivergence,
    LogProb,
    StepAttention,
    compute_signals,
    get_signal_support,
    validate_signals,
)
from tests.helpers.signal_references import (
    TensorSizeTracker,
    assert_gradients_match_own_forward,
    build_random_rollout,
    compute_eager_head_entropy,
    compute_own_log_probs,
)
from tests.helpers.tiny_models import VOCAB_SIZE, build_config, build_model

ROLLOUTS = [build_random_rollout(7, 33), build_random_rollout(7, 3, seed=1)]


class TanhHead(nn.Linear):
    def forward(self, states):
        return super().forward(states.tanh())


class UnpaddedLlama(transformers.LlamaForCausalLM):
    """Drops the last rows of its head, and scales and caps the rest by constants that are not in its config."""

    def forward(self, **kwargs):
        output = super().forward(**kwargs)
        output.logits = 3 * torch.tanh(output.logits[..., :VOCAB_SIZE] / 7)
        return output


def build_small_model(model_type, **overrides):
    return build_random_model(transformers.AutoConfig.for_model(model_type), **overrides)


def list_unsupported_signals(model):
    return [name for name, support in get_signal_support(model).items() if not support.is_supported]


def assert_log_probs_match_own_forward(model):
    for rollout, values in zip(ROLLOUTS, compute_signals(model, ROLLOUTS, [LogProb()]), strict=True):
        torch.testing.assert_close(values[LogProb()], compute_own_log_probs(model, rollout), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["packed", "transformers"])
@pytest.mark.parametrize("frozen_names", [(), ("weight",), ("weight", "bias")])
def test_head_with_bias_scale_softcap_and_padding_matches_the_model(backend, frozen_names):
    torch.manual_seed(0)
    model = UnpaddedLlama(build_config("llama", vocab_size=VOCAB_SIZE + 8))
    model.lm_head = nn.Linear(32, VOCAB_SIZE + 8)
    for name in frozen_names:
        getattr(model.lm_head, name).requires_grad_(False)
    set_backend(model, backend)

    assert list_unsupported_signals(model) == []
    assert_log_probs_match_own_forward(model)
    assert_gradients_match_own_forward(model, ROLLOUTS)


def test_unverified_head_gives_log_probs_from_the_model_and_no_lens():
    model = build_model(backend="transformers")
    model.lm_head = TanhHead(32, VOCAB_SIZE)

    assert list_unsupported_signals(model) == ["LensDivergence"]
    assert_log_probs_match_own_forward(model)
    assert_gradients_match_own_forward(model, ROLLOUTS)
    with pytest.raises(UserError, match=r"LensDivergence .* not a linear layer"):
        compute_signals(model, ROLLOUTS, [LensDivergence()])
    set_backend(model, "packed")
    with pytest.raises(UserError, match="packed backend cannot run"):
        compute_signals(model, ROLLOUTS, [LogProb()])


def test_lens_is_rejected_when_the_final_norm_mixes_tokens():
    model = build_model(backend="transformers")
    model.model.norm.register_forward_hook(lambda _module, _args, output: output.cumsum(1))

    assert list_unsupported_signals(model) == ["LensDivergence"]
    assert_log_probs_match_own_forward(model)


@pytest.mark.parametrize(
    ("model_type", "overrides", "expected"),
    [
        ("roberta", {"is_decoder": True}, []),  # its head is inside a module with a dense layer and a norm
        ("opt", {"word_embed_proj_dim": 16}, []),  # its head's input is narrower than its hidden states
        ("mamba", {}, ["HeadEntropy", "StepAttention"]),
        ("bloom", {"n_layer": 3}, ["HeadEntropy", "StepAttention"]),  # it does not use the attention interface
        ("deepseek_v4", {}, ["Hidden", "HeadEntropy", "StepAttention"]),  # it has several residual streams
    ],
)
def test_get_signal_support_depends_on_model_architecture(model_type, overrides, expected):
    model = build_small_model(model_type, **overrides)
    assert list_unsupported_signals(model) == expected
    assert_log_probs_match_own_forward(model)

    # With the last layer as the identity, the lens before it is the model's output.
    layers = ModelRunner(model).layers
    layers[-1].register_forward_hook(
        lambda _module, args, output: args[0] if torch.is_tensor(output) else (args[0], *output[1:])
    )
    identity_signal, other_signal = LensDivergence((len(layers) - 1,), "jsd"), LensDivergence((1,), "jsd")
    (values,) = compute_signals(model, ROLLOUTS[:1], [identity_signal, other_signal])
    assert values[identity_signal].abs().max() < 1e-6 < values[other_signal].mean()


def test_layer_signals_are_rejected_with_a_second_list_of_layers():
    model = build_model(backend="transformers")
    model.later_layers = nn.ModuleList([nn.Sequential(nn.Tanh())])
    model.model.norm.register_forward_pre_hook(lambda _module, args: model.later_layers[0](args[0]))
    assert list_unsupported_signals(model) == ["Hidden", "LensDivergence", "HeadEntropy", "StepAttention"]
    assert_log_probs_match_own_forward(model)


def test_validate_signals_reports_the_recurrent_layer():
    model = build_model("qwen3_5_text")
    with pytest.raises(UserError, match=r"HeadEntropy .* layer 1, .*linear_attention"):
        validate_signals(model, [Hidden(1), HeadEntropy()])
    with pytest.raises(UserError, match=r"StepAttention .* layer 3, "):
        compute_signals(model, ROLLOUTS, [StepAttention((2, 3))])


def test_step_attention_of_a_hybrid_model_matches_eager_attention_weights():
    model = build_model("qwen3_5_text")
    rollout = ROLLOUTS[0]
    (values,) = compute_signals(model, [rollout], [StepAttention((4,))])

    weights = model(torch.tensor([rollout.prompt_ids + rollout.ids]), output_attentions=True).attentions[-1]
    weights = weights[0, :, 7:, 7:].mean(0)
    steps = [slice(step.start, step.end) for step in rollout.steps]
    expected = torch.tensor([[weights[query, key].mean().item() for key in steps] for query in steps])
    torch.testing.assert_close(values[StepAttention((4,))], expected)


@pytest.mark.parametrize("model_type", ["mistral", "llama4_text"])
def test_head_entropy_applies_windows_and_chunks_under_sdpa(model_type):
    model = build_small_model(model_type, attn_implementation="sdpa")
    set_backend(model, "transformers")
    signals = [HeadEntropy(), HeadEntropy(relative=True)]

    all_values = compute_signals(model, ROLLOUTS, signals)

    model.set_attn_implementation("eager")
    for rollout, values in zip(ROLLOUTS, all_values, strict=True):
        for signal in signals:
            expected = compute_eager_head_entropy(model, rollout, signal.relative)
            torch.testing.assert_close(values[signal], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["packed", "transformers"])
def test_long_rope_signals_do_not_depend_on_other_sequences(backend):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": ROPE_THRESHOLD}
    rope_parameters = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 16.0, **factors}
    assert_log_probs_match_own_forward(build_model(backend=backend, rope_parameters=rope_parameters))


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "granite", "gpt_oss"])
def test_trace_of_a_bfloat16_adapter_model_equals_the_float32_trace(family):
    expected = ModelRunner(build_model(family)).trace
    model = get_peft_model(build_model(family).bfloat16(), LoraConfig(target_modules=["q_proj"], lora_dropout=0.5))
    random_state = torch.get_rng_state()

    actual = ModelRunner(model.train()).trace

    assert (actual.logit_scale, actual.softcap, actual.input_scale) == (expected.logit_scale, expected.softcap, 1)
    assert list_unsupported_signals(model) == []
    assert torch.equal(torch.get_rng_state(), random_state)


def test_transformers_backend_never_materializes_full_logits():
    model = build_model(backend="transformers", vocab_size=40000)
    with TensorSizeTracker() as tracker:
        compute_signals(model, [build_random_rollout(5, 500)], [LogProb()])
    assert 0 < tracker.max_numel < 500 * 40000 / 3
