"""Backend selection: sound models get `packed`, and each planted fault leads to `transformers` and one log line."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlmech.backends import checks, load_model_with_backend, parity, select_backend, selection
from rlmech.backends.small_models import ModelSpec, build_small_models
from rlmech.errors import UserError
from rlmech.generation import cuda_graphs, engine, kv_cache
from rlmech.models import attention, fused_linear, logprobs
from rlmech.models.backends import get_backend
from tests.helpers.graph_replay import EmulatedGraph
from tests.helpers.tiny_models import build_model, save_model

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """A planted fault changes no cache key, so its result must not reach the shared cache."""
    monkeypatch.setenv("RLMECH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selection, "_logged_model_names", set())


def build_two_layer_model(family="llama", dtype=torch.float32, **overrides):
    if family in ("gemma2", "gpt_oss"):
        overrides["layer_types"] = ["sliding_attention", "full_attention"]
    return build_model(family, num_hidden_layers=2, **overrides).to(dtype)


def assert_fallback(model, capsys, expected_cause):
    capsys.readouterr()
    assert select_backend(model) == get_backend(model) == "transformers"
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using the transformers backend" in line
    assert expected_cause in line


def wrap_attribute(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def replace_attention_field(name, replace_value):
    def plant_fault(monkeypatch):
        def initialize(original, self, **fields):
            original(self, **fields | {name: replace_value(fields[name])})

        wrap_attribute(monkeypatch, attention.Attention, "__init__", initialize)

    return plant_fault


def drop_final_softcap_in_decoding(monkeypatch):
    monkeypatch.setattr(engine, "apply_softcap", lambda raw_logits, *_: raw_logits.float())


def detach_keys(monkeypatch):
    def compute_causal(original, self, query, key, value):
        return original(self, query, key.detach(), value)

    wrap_attribute(monkeypatch, attention.Attention, "compute_causal", compute_causal)


def scale_head_gradient(monkeypatch):
    def backward(original, context, *gradients):
        return original(context, *(1.01 * gradient for gradient in gradients))

    wrap_attribute(monkeypatch, logprobs._ChunkedLMHead, "backward", backward)


def skip_slot_copy(monkeypatch):
    monkeypatch.setattr(kv_cache.KVCache, "copy_slot", lambda *_: None)


def ignore_shared_prefix(monkeypatch):
    def compute_with_shared_prefix(self, query, prefix, *inputs):
        return self.compute_masked(query, *inputs)

    monkeypatch.setattr(attention.Attention, "compute_with_shared_prefix", compute_with_shared_prefix)


def reuse_edited_tokens(monkeypatch):
    def get_reusable_prefix(original, self, sequence):
        return original(dataclasses.replace(self, ids=sequence[: len(self.ids)]), sequence)

    wrap_attribute(monkeypatch, kv_cache.SequenceKVCache, "get_reusable_prefix", get_reusable_prefix)


def reuse_weight_snapshot(monkeypatch):
    snapshots = {}
    wrap_attribute(
        monkeypatch,
        engine,
        "FusedLinearLayers",
        lambda original, layers: snapshots.setdefault(layers, original(layers)),
    )


def raise_in_decoding(monkeypatch):
    def compute_attention(*_):
        raise RuntimeError("no kernel image\nis available")

    monkeypatch.setattr(kv_cache.DecodeBatch, "compute_attention", compute_attention)


FAULTS = {
    "wrong_scale": ("llama", replace_attention_field("scale", lambda scale: 1.02 * scale), "forward pass"),
    "dropped_softcap": ("gemma2", replace_attention_field("softcap", lambda _: None), "forward pass"),
    "dropped_window": ("mistral", replace_attention_field("sliding_window", lambda _: None), "forward pass"),
    "dropped_sink": ("gpt_oss", replace_attention_field("sinks", lambda _: None), "forward pass"),
    "dropped_final_softcap": ("gemma2", drop_final_softcap_in_decoding, "cached decoding"),
    "detached_keys": ("llama", detach_keys, "backward pass"),
    "scaled_gradient": ("llama", scale_head_gradient, "backward pass"),
    "stale_slot": ("llama", skip_slot_copy, "cached decoding"),
    "ignored_prefix": ("llama", ignore_shared_prefix, "decoding of a large group"),
    "stale_preempted_cache": ("llama", reuse_edited_tokens, "decoding after preemption"),
    "stale_weights": ("llama", reuse_weight_snapshot, "decoding after a weight update"),
}


@DTYPES
@pytest.mark.parametrize("fault", FAULTS)
def test_select_backend_falls_back_on_planted_fault(fault, dtype, monkeypatch, capsys):
    family, plant_fault, check_name = FAULTS[fault]
    plant_fault(monkeypatch)
    assert_fallback(build_two_layer_model(family, dtype), capsys, f"the {check_name} in float32 differs")


@DTYPES
def test_select_backend_falls_back_on_exception(dtype, monkeypatch, capsys, tmp_path):
    raise_in_decoding(monkeypatch)
    assert_fallback(build_two_layer_model(dtype=dtype), capsys, "failed: RuntimeError: no kernel image.")
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(("factor", "expected_cause"), [(1.3, "bfloat16 differs"), (torch.nan, "is not finite")])
def test_select_backend_falls_back_on_fault_in_bfloat16_kernel(factor, expected_cause, monkeypatch, capsys):
    def compute_causal(original, self, query, key, value):
        return original(self, query, key, value) * (factor if value.dtype == torch.bfloat16 else 1)

    wrap_attribute(monkeypatch, attention.Attention, "compute_causal", compute_causal)
    assert_fallback(build_two_layer_model(dtype=torch.bfloat16), capsys, expected_cause)


def test_select_backend_checks_adapter_only_if_model_has_one(monkeypatch, capsys):
    def extract_weights(original, layer):
        weights = original(layer)
        return weights._replace(lora_b=weights.lora_b / 2)

    wrap_attribute(monkeypatch, fused_linear, "_extract_weights", extract_weights)
    model = build_model(num_hidden_layers=6)
    assert select_backend(model) == "packed"
    adapted_model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], layers_to_transform=[4]))
    assert_fallback(adapted_model, capsys, "cached decoding")


@pytest.mark.parametrize("is_stale", [False, True])
def test_select_backend_checks_graph_replay(is_stale, monkeypatch, capsys):
    for module in (engine, parity):
        monkeypatch.setattr(module, "can_capture_graphs", cuda_graphs.can_replay_graph)
    monkeypatch.setattr(cuda_graphs, "CapturedGraph", EmulatedGraph)
    if is_stale:
        wrap_attribute(monkeypatch, EmulatedGraph, "__call__", lambda original, self, _: original(self, self.input))
        assert_fallback(build_two_layer_model(), capsys, "CUDA graph replay")
    else:
        assert select_backend(build_two_layer_model()) == "packed"


def test_select_backend_falls_back_past_rope_threshold(capsys):
    """With LongRoPE, the longest sequence of a packed batch would select the frequencies of all."""
    rope_parameters = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    rope_parameters |= {"rope_theta": 1e4, "original_max_position_embeddings": 4096}
    model = build_two_layer_model(rope_parameters=rope_parameters, max_position_embeddings=8192)
    assert_fallback(model, capsys, "parity check")


def test_select_backend_falls_back_without_small_copy(capsys):
    model = build_two_layer_model()
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    assert_fallback(model, capsys, "small copy of the model cannot be quantized with gptq")


def test_select_backend_logs_once_for_recurrent_model(capsys):
    model = build_model("qwen3_5_text")
    assert_fallback(model, capsys, "parity check")
    assert select_backend(get_peft_model(model, LoraConfig(target_modules=["q_proj"]))) == "transformers"
    assert select_backend(build_model("qwen3_5_text")) == "transformers"
    assert capsys.readouterr().err == ""


def test_select_backend_raises_if_packed_is_requested_and_fails(monkeypatch, capsys):
    detach_keys(monkeypatch)
    with pytest.raises(UserError, match=r"backward pass in float32 differs .* `auto` or `transformers`"):
        select_backend(build_two_layer_model(), "packed")
    assert capsys.readouterr().err == ""


def test_select_backend_runs_no_check_if_transformers_is_requested(tmp_path, capsys):
    model = build_two_layer_model()
    assert select_backend(model, "transformers") == get_backend(model) == "transformers"
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr().err == ""


def test_load_model_with_backend_rejects_unknown_backend_before_loading():
    with pytest.raises(UserError, match="Did you mean 'packed'"):
        load_model_with_backend("missing/model", backend="paked")


@pytest.mark.parametrize(
    ("family", "dtype", "overrides"),
    [
        ("qwen3_moe", torch.bfloat16, {}),
        ("gpt_oss", torch.bfloat16, {}),
        ("gemma2", torch.float16, {}),
        ("gpt2", torch.float32, {"max_position_embeddings": 16, "attn_pdrop": 0.1}),
        ("llama", torch.float32, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_select_backend_accepts_sound_model(family, dtype, overrides, capsys):
    model = build_two_layer_model(family, dtype, **overrides)
    capsys.readouterr()
    assert select_backend(model) == get_backend(model) == "packed"
    assert capsys.readouterr().err == ""


def test_select_backend_accepts_outlier_in_one_attempt(monkeypatch):
    """A flipped expert routing is an error that depends on the tokens, and does not recur with others."""
    batches = []

    def compute_response_logprobs(original, runner, sequences, *args):
        batches.append(sequences)
        log_probs, entropy = original(runner, sequences, *args)
        return log_probs * (2 if sequences == batches[0] else 1), entropy

    wrap_attribute(monkeypatch, checks, "compute_response_logprobs", compute_response_logprobs)
    assert select_backend(build_two_layer_model()) == "packed"


def test_select_backend_changes_no_weight_mode_or_random_state(monkeypatch):
    model = get_peft_model(build_two_layer_model(), LoraConfig(lora_dropout=0.1)).train()
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("the check called torch.compile"))

    def capture_state():
        weights = {name: (weight.tolist(), weight.requires_grad) for name, weight in model.named_parameters()}
        random_states = (torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()))
        configs = (model.config.to_dict(), model.active_peft_config.to_dict())
        return weights, random_states, configs, [module.training for module in model.modules()]

    state = capture_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert select_backend(model, autocast_dtype=torch.bfloat16) == "packed"
    assert capture_state() == state


def test_select_backend_accepts_quantized_model_with_adapter(tmp_path):
    pytest.importorskip("bitsandbytes")
    directory = save_model(tmp_path / "model", num_hidden_layers=2)
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    model, _ = load_model_with_backend(directory, "float32", "transformers", quantization_config=quantization)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear"))

    assert build_small_models(ModelSpec.from_model(model)).run_model.is_loaded_in_4bit
    assert select_backend(model) == "packed"


def test_parity_check_compares_updated_weights_under_autocast(monkeypatch):
    """Stale casts in autocast's cache would raise the error of transformers, and the tolerance with it."""
    monkeypatch.setattr(parity, "list_checks", lambda use_graphs: checks.list_checks(use_graphs)[-2:])
    spec = ModelSpec.from_model(build_two_layer_model(), autocast_dtype=torch.bfloat16)
    result = parity.run_parity_check(spec)[-1]

    assert (result.name, result.precision) == ("decoding after a weight update", spec.precision)
    assert result.error <= result.tolerance < 0.5
