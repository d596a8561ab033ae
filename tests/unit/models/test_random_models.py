"""Reduction of full-size configs to small random models."""

import pytest
import torch
from transformers import AutoConfig

from rlmech.models import random_models
from rlmech.models.random_models import build_random_model, build_small_config

INPUT_IDS = torch.arange(5, 69)[None]
SMALL_HEADS = {"hidden_size": 512, "num_attention_heads": 32}
GEMMA4_LAYER_TYPES = (["sliding_attention"] * 4 + ["full_attention"]) * 7


@torch.no_grad()
def compute_logits(model, length=64):
    return model(input_ids=INPUT_IDS[:, :length], use_cache=False).logits[0]


@pytest.mark.parametrize(
    "model_type",
    [
        "gemma3",
        "gemma4",
        "gpt_oss",
        "deepseek_v3",
        "mamba2",
        "ministral",
        "nemotron_h",
        "qwen3_5_moe",
        "gpt_neo",
        "zamba2",
        "hrm_text",
    ],
)
def test_build_random_model_reduces_default_config(model_type):
    config = AutoConfig.for_model(model_type)
    original_values = config.to_dict()
    model = build_random_model(config)
    assert model.num_parameters() < 20_000_000
    assert 0.3 < compute_logits(model).std() < 3
    assert config.to_dict() == original_values


def test_build_small_config_keeps_layer_kinds_and_per_layer_attributes():
    options = {"num_kv_shared_layers": 20, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config = build_small_config(
        AutoConfig.for_model("gemma4_text", num_hidden_layers=35, layer_types=GEMMA4_LAYER_TYPES, **options)
    )
    layers = zip(config.layer_types, config.per_layer_config, config.kv_sharing_modes, strict=True)
    assert {(kind, layer.head_dim, layer.num_key_value_heads, mode) for kind, layer, mode in layers} == {
        ("sliding_attention", 256, 2, "store"),
        ("sliding_attention", 256, 2, "reuse"),
        ("full_attention", 512, 1, "store"),
        ("full_attention", 512, 1, "reuse"),
    }


def test_build_random_model_keeps_dense_and_expert_layers():
    model = build_random_model(AutoConfig.for_model("qwen3_moe", mlp_only_layers=[9], **SMALL_HEADS))
    assert {hasattr(layer.mlp, "experts") for layer in model.model.layers} == {False, True}
    config = build_small_config(AutoConfig.for_model("deepseek_v3"))
    assert 0 < config.first_k_dense_replace < config.num_hidden_layers == 4


@pytest.mark.parametrize(("key_value_head_count", "expected"), [(32, 4), (8, 2), (1, 1)])
def test_build_small_config_keeps_head_grouping_and_head_size(key_value_head_count, expected):
    config = build_small_config(AutoConfig.for_model("llama", num_key_value_heads=key_value_head_count))
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (4, expected, 128)


def test_build_small_config_keeps_all_layers_when_they_depend_on_each_other():
    config = AutoConfig.for_model("dory")
    small_config = build_small_config(config)
    assert small_config.num_hidden_layers == config.num_hidden_layers
    assert small_config.hidden_size < config.hidden_size


def test_build_small_config_resizes_vision_output_to_text_hidden_size():
    config = build_small_config(AutoConfig.for_model("qwen3_5", vision_config={"out_hidden_size": 4096}))
    assert config.vision_config.out_hidden_size == config.text_config.hidden_size < 4096


def test_build_small_config_overrides_text_config_and_drops_quantization():
    config = AutoConfig.for_model("gemma3", quantization_config={"quant_method": "mxfp4"}, dtype="bfloat16")
    small_config = build_small_config(config, vocab_size=300)
    assert (small_config.text_config.vocab_size, small_config.dtype) == (300, torch.float32)
    assert not hasattr(small_config, "quantization_config")


@pytest.mark.parametrize("option", ["attn_logit_softcapping", "final_logit_softcapping", "sliding_window"])
def test_build_random_model_output_depends_on_option(option):
    config = AutoConfig.for_model("gemma2", head_dim=16, query_pre_attn_scalar=16)
    model = build_random_model(config, attn_implementation="eager")
    disabled = build_random_model(
        config, attn_implementation="eager", **{option: 512 if option == "sliding_window" else None}
    )
    assert (compute_logits(model) - compute_logits(disabled)).abs().max() > 0.3


@pytest.mark.parametrize(
    ("model_type", "options"), [("gemma4_text", {}), ("granite", {"attention_multiplier": 1 / 128})]
)
@torch.no_grad()
def test_build_random_model_attention_is_neither_uniform_nor_one_hot(model_type, options):
    model = build_random_model(AutoConfig.for_model(model_type, **options), attn_implementation="eager")
    weights = model(input_ids=INPUT_IDS, output_attentions=True).attentions[-1][0, :, -1]
    assert 0.05 < weights.amax(-1).mean() < 0.5


def test_build_random_model_output_depends_on_sinks():
    model = build_random_model(AutoConfig.for_model("gpt_oss"))
    logits = compute_logits(model)
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-1e4)
    assert (compute_logits(model) - logits)[-1].abs().max() > 0.3


@pytest.mark.parametrize(
    ("model_type", "rope_parameters"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}),
        ("phi3", {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}),
    ],
)
def test_build_random_model_passes_rope_threshold_within_64_tokens(model_type, rope_parameters):
    model = build_random_model(AutoConfig.for_model(model_type, rope_parameters=rope_parameters, **SMALL_HEADS))
    short_logits = compute_logits(model, 16)
    torch.testing.assert_close(compute_logits(model, 24)[:16], short_logits, atol=1e-4, rtol=0)
    assert (compute_logits(model)[:16] - short_logits).abs().max() > 0.1


def test_build_random_model_depends_on_seed_alone_and_keeps_random_state():
    config = AutoConfig.for_model("llama", **SMALL_HEADS)
    state = torch.get_rng_state()
    logits = compute_logits(build_random_model(config))
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(compute_logits(build_random_model(config)), logits)
    assert not torch.equal(compute_logits(build_random_model(config, seed=1)), logits)


def test_build_random_model_rejects_config_above_parameter_limit(monkeypatch):
    monkeypatch.setattr(random_models, "MAX_PARAMETER_COUNT", 1000)
    with pytest.raises(ValueError, match="reduced llama config still has"):
        build_random_model(AutoConfig.for_model("llama"))
