"""Tiny random models of the tested model families, and a byte-level chat tokenizer for them."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rlmech.models.backends import set_backend

BOS, EOS, END_OF_TURN, PAD = range(4)
VOCAB_SIZE = 264
ARCHITECTURES = ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3", "mistral", "gpt2"]
SLIDING_LAYERS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 32.0, "original_max_position_embeddings": 16}
# The options that distinguish each further family, with values that affect an input of a few dozen tokens.
FAMILY_OPTIONS = {
    "qwen3_moe": {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma4_text": {
        **SLIDING_LAYERS,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": {
        **SLIDING_LAYERS,
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN,
    },
    "olmo3": SLIDING_LAYERS,
    "smollm3": {"no_rope_layer_interval": 2},
    "phi3": {"sliding_window": 12, "partial_rotary_factor": 0.75},
    "granite": {
        "logits_scaling": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.25,
    },
    "ministral3": {"head_dim": 8, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "gpt_neox": {"rotary_pct": 0.5},
}
FAMILIES = [*ARCHITECTURES, *FAMILY_OPTIONS]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def build_tokenizer(template=TEMPLATE):
    """Return a tokenizer with one token per byte, and a few merges such as ".\\n\\n"."""
    special = ["<s>", "</s>", "<end>", "<pad>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", ".ĊĊ", "ab", "Ġa"]
    merges = [("Ċ", "Ċ"), (".", "ĊĊ"), ("a", "b"), ("Ġ", "a")]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def build_config(architecture, **overrides):
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    shape = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 512}
    settings = {**tokens, **shape, "initializer_range": 0.2}
    if architecture == "gpt2":
        dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        return transformers.GPT2Config(**settings | dropout | overrides)
    settings["intermediate_size"] = 48
    if architecture != "gpt_neox":
        settings["num_key_value_heads"] = 2
    if architecture in FAMILY_OPTIONS:
        options = copy.deepcopy(FAMILY_OPTIONS[architecture])  # configs modify their lists and dictionaries
        return transformers.AutoConfig.for_model(architecture, **settings | options | overrides)
    settings["head_dim"] = 8
    if architecture != "llama":
        settings |= {"sliding_window": 12}
    if architecture not in ("llama", "mistral"):
        settings |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    if architecture.startswith("qwen"):
        settings |= {"use_sliding_window": True}
    if architecture.startswith("gemma"):  # the soft cap is low enough for the logits to exceed it
        settings |= {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 6}
    if architecture == "gemma2":
        settings |= {"attn_logit_softcapping": 1.5}
    if architecture == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision |= {"image_size": 8, "patch_size": 4}
        return transformers.Gemma3Config(text_config=settings | overrides, vision_config=vision, mm_tokens_per_image=4)
    return transformers.AutoConfig.for_model(architecture, **settings | overrides)


def build_model(architecture="llama", seed=0, *, backend=None, **overrides):
    """Return a model with eager attention and random norm weights. The defaults hide a skipped or repeated norm.

    `backend` is set without a parity check. It defaults to "packed" for `ARCHITECTURES`, or else "transformers".
    """
    torch.manual_seed(seed)
    config = build_config(architecture, **overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "ln_" in name:
                weight += 0.3 * torch.randn_like(weight)
            elif name.endswith("sinks"):  # large enough to take a visible fraction of the attention
                weight.normal_(mean=2.0)
    set_backend(model, backend or ("packed" if architecture in ARCHITECTURES else "transformers"))
    return model.eval()


def save_model(path, architecture="llama", seed=0, **overrides):
    build_model(architecture, seed, **overrides).save_pretrained(path)
    build_tokenizer().save_pretrained(path)
    return str(path)
