"""A small random model of each model type, and a tokenizer for it."""

from contextlib import suppress
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from rlmech.models.random_models import build_random_model

HEAD_DIM = 32
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
SPECIAL_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 3}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 32}
INDEXER |= {"indexer_compress_ratio": 4}

# The fields without which the default config of a type does not give a working causal model.
REQUIRED_FIELDS: dict[str, dict[str, Any]] = {
    "blenderbot": {"encoder_layers": 24},
    "blt": {"encoder_config": {"hidden_size_global": 512}, "decoder_config": {"hidden_size_global": 512}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10000.0}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"attn_layers": ["local"] * 4, "axial_pos_embds": False},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    # These defaults work, but lack layer kinds that the released models have.
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
}


def build_model(model_type: str) -> PreTrainedModel:
    """Return the reduced default model of `model_type`, after one forward pass.

    Its heads have `HEAD_DIM` dimensions, which halves the survey's time, unless other sizes depend on their default.
    """
    fields = REQUIRED_FIELDS.get(model_type, {})
    config = AutoConfig.for_model(model_type, **fields)
    with suppress(Exception):
        return _build_and_run_model(AutoConfig.for_model(model_type, **fields | _get_small_head_fields(config)))
    return _build_and_run_model(config)


def _get_small_head_fields(config: PreTrainedConfig) -> dict[str, Any]:
    if text_config := getattr(config, "text_config", None):
        return {"text_config": _get_small_head_fields(text_config)}
    hidden_size_name = config.attribute_map.get("hidden_size", "hidden_size")
    has_head_dim = "head_dim" in vars(config) and "qk_rope_head_dim" not in vars(config)
    return {hidden_size_name: config.num_attention_heads * HEAD_DIM} | ({"head_dim": HEAD_DIM} if has_head_dim else {})


@torch.no_grad()
def _build_and_run_model(config: PreTrainedConfig) -> PreTrainedModel:
    # An encoder such as BERT is causal only with `is_decoder`.
    overrides = SPECIAL_TOKEN_IDS | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})
    model = build_random_model(config, **overrides)
    if not model(input_ids=torch.arange(5, 13)[None], use_cache=False).logits.isfinite().all():
        raise ArithmeticError("The logits are not finite.")
    return model


def build_tokenizer(model: PreTrainedModel) -> PreTrainedTokenizerFast:
    """Return a tokenizer for the vocabulary of `model`, in which each ordinary token's text is its id."""
    tokens = [
        *SPECIAL_TOKENS.values(),
        *map(str, range(len(SPECIAL_TOKENS), model.config.get_text_config().vocab_size)),
    ]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL_TOKENS)
