"""Small random models with the architecture and options of any config, for fast numerical checks.

Fields are recognized by their names, which transformers' configs share, and no size ever grows. Head sizes are kept,
because they select the attention kernel and fix the length of RoPE's frequency lists.
"""

import math
import re
from collections import Counter
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassClassValidationError
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

VOCAB_SIZE = 264
MIN_LAYER_COUNT = 4
HEAD_COUNT = 4
HIDDEN_SIZE = 128  # where the head size does not determine it
MAX_DERIVED_HEAD_DIM = 128  # for configs without head_dim
WINDOW_SIZE = 12
ROPE_THRESHOLD = 32  # the position at which length-dependent RoPE changes
SOFT_CAP = 1.5  # activations have about unit variance, so they reach it
MAX_PARAMETER_COUNT = 100_000_000

# The upper limit of each numeric field whose full name matches the pattern. The first match applies.
FIELD_LIMITS: dict[str, float] = {
    r"type_vocab_size": 2,
    r".*vocab(_size.*)?": VOCAB_SIZE,
    r"codebook_size": 256,
    r"(moe|expert|shared).*(intermediate|ffn_hidden)_size|moe_latent_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|[nd]_inner|d_?ff|dim_ff": 96,
    r"feed_forward_size|mlp_dim|block_multiple_of": 96,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|n_group|num_expert_group": 2,
    r"topk_group|(mamba_)?n_?groups": 1,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|prompt_mid_dim": 32,
    r"(mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size)": 16,
    r"linear_num_key_heads|index(er)?_(n|num)_heads|o_groups": 2,
    r"linear_num_(value_)?heads": 4,
    r"linear_(key_|value_)?head_dim": 32,
    r"sliding_window(_size)?|.*window_(size|len)|attention_chunk_size|local_attention": WINDOW_SIZE,
    r"index_topk|indexer_budget|floor_scale|log_scaling_n_floor|original_max_position_embeddings": ROPE_THRESHOLD,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 512,
    r".*soft_?cap(ping)?|clip_qkv|swiglu_limit": SOFT_CAP,
    r".*(dropout|dropout_prob|dropout_rate|pdrop|layerdrop|jitter_noise)": 0,
    r"attn_layer_period": 4,
    r"attn_layer_offset": 2,
    r"(num_)?(en|de)coder_layers|depth|num_blocks": MIN_LAYER_COUNT,
}
QUERY_HEAD_FIELDS = r"(swa_|num_(en|de)coder_|(en|de)coder_)?(num_)?attention_heads(_per_layer)?|n_heads?|num_heads"
KEY_VALUE_HEAD_FIELDS = r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads"
HIDDEN_SIZE_FIELDS = r".*hidden_size.*|.*_(size|dim|width)|d_model|n_embd"  # those that equal the hidden size follow it
LAYER_INDEX_LIST_FIELDS = r"(mlp_only|moe|cross_attention|index)_layers|.*_layer_(ids|indices)|full_attn_idxs"
LEADING_LAYER_COUNT_FIELDS = (
    r"first_k_dense_replace|num_dense_layers|max_window_layers|.*layer_(start_index|index_start)"
)
LAST_LAYER_INDEX_FIELDS = r".*layer_(end_index|index_end)"
TOKEN_IDS = {
    "bos_token_id": 0,
    "decoder_start_token_id": 0,
    "eos_token_id": 1,
    "forced_eos_token_id": 1,
    "pad_token_id": 3,
}
OMITTED_FIELDS = ("model_type", "quantization_config", "auto_map", "_name_or_path")
DERIVED_FIELDS = (
    "mamba_headdim",
    "attention_hidden_size",
    "attention_head_dim",
)  # the config class computes them again


def build_small_config(config: PreTrainedConfig, **overrides: Any) -> PreTrainedConfig:
    """Return a small float32 config of the same class, with one layer of each kind and the same options.

    Soft caps, windows and RoPE limits are lowered so that an input of 64 tokens passes them, and dropout is off. With
    dynamic RoPE that limit is `max_position_embeddings` itself. `overrides` set fields of the reduced text config.
    """
    values = {name: value for name, value in config.to_dict().items() if name not in OMITTED_FIELDS + DERIVED_FIELDS}
    sub_configs = {name: value for name in values if isinstance(value := vars(config).get(name), PreTrainedConfig)}
    text_config = config.get_text_config(decoder=True)
    for name, sub_config in sub_configs.items():
        values[name] = build_small_config(sub_config, **overrides if sub_config is text_config else {})
    if text_name := next((name for name, sub_config in sub_configs.items() if sub_config is text_config), None):
        overrides = {}
        for name in sub_configs.keys() - {text_name}:
            _resize_projection(values[name], vars(text_config).get("hidden_size"), values[text_name])
    overrides = {_get_field_name(config, name): value for name, value in overrides.items()} | {"dtype": torch.float32}
    values |= _reduce_sizes(config, values)
    if "per_layer_config" in values:
        values["per_layer_config"] = {
            index: _reduce_sizes(config, layer) for index, layer in values["per_layer_config"].items()
        }
    _reduce_rope_limits(values)
    try:
        return type(config)(**values | _reduce_layers(config, values) | overrides)
    except (
        StrictDataclassClassValidationError
    ):  # its layers depend on each other, as in a looped model, so all are kept
        return type(config)(**values | overrides)


def build_random_model(
    config: PreTrainedConfig,
    *,
    model_class: type[PreTrainedModel] | None = None,
    attn_implementation: str | None = None,
    seed: int = 0,
    **overrides: Any,
) -> PreTrainedModel:
    """Return a model of `build_small_config(config, **overrides)` on the CPU, in float32 and in evaluation mode.

    Its weights depend on `seed` alone, and no random generator's state changes. `model_class` defaults to the config's
    causal language model. Raise ValueError, before any allocation, if the model would exceed `MAX_PARAMETER_COUNT`.
    """
    small_config = build_small_config(config, **overrides)
    model_class = model_class or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is type(text_config := getattr(small_config, "text_config", None)):
        small_config = text_config
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            parameter_count = model_class(small_config).num_parameters()
        if parameter_count > MAX_PARAMETER_COUNT:
            raise ValueError(f"The reduced {config.model_type} config still has {parameter_count:,} parameters.")
        torch.default_generator.manual_seed(seed)
        with torch.device("cpu"):
            model = model_class(small_config)
            _randomize_parameters(model)
            _normalize_attention_scores(model)
    if attn_implementation is not None:
        model.set_attn_implementation(attn_implementation)
    return model.float().eval()


@torch.no_grad()
def _randomize_parameters(model: PreTrainedModel) -> None:
    """Initialize for unit-variance activations. Default values would mask a skipped norm, bias or sink."""
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # such as sinusoidal position embeddings
            continue
        module = model.get_submodule(name.rpartition(".")[0])
        if "sink" in name:
            parameter.normal_(mean=2.0)
        elif parameter.ndim < 2 or "Norm" in type(module).__name__:
            is_gain = parameter.unique().numel() == 1 and parameter.all()  # some models store a gain scaled down
            parameter.add_(0.3 * torch.randn_like(parameter) * (parameter if is_gain else 1))
        elif isinstance(module, nn.Linear | nn.Embedding | nn.Conv1d | nn.Conv2d):
            parameter.normal_(std=math.prod(parameter.shape[1:]) ** -0.5)
        else:  # such as stacked experts, whose input dimension is unknown
            parameter.normal_(std=max(parameter.shape[-2:]) ** -0.5)


@torch.no_grad()
def _normalize_attention_scores(model: PreTrainedModel) -> None:
    """Rescale the queries of layers whose scale is far from `head_dim ** -0.5`, as training does.

    Otherwise the softmax is nearly uniform, and insensitive to errors, or nearly one-hot, and amplifies rounding.
    """
    for module in model.modules():
        scale, head_dim = getattr(module, "scaling", None), getattr(module, "head_dim", None)
        parameters = dict(module.named_parameters()) if head_dim else {}
        weights = [parameters[name] for name in ("q_norm.weight", "q_proj.weight") if name in parameters]
        if weights and isinstance(scale, int | float) and isinstance(head_dim, int):
            score_deviation = scale * head_dim**0.5
            if not 0.5 <= score_deviation <= 2:
                weights[0] /= score_deviation


def _get_field_name(config: PreTrainedConfig, name: str) -> str:
    return config.attribute_map.get(name, name)


def _resize_projection(tower_config: PreTrainedConfig, hidden_size: int | None, text_config: PreTrainedConfig) -> None:
    """Set the output size of a vision or audio tower, where it was `hidden_size`, to that of `text_config`."""
    for name, value in vars(tower_config).copy().items():
        if hidden_size and value == hidden_size and re.fullmatch(r".*out.*_(size|dims?)", name):
            setattr(tower_config, name, text_config.hidden_size)


def _reduce_layers(config: PreTrainedConfig, values: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that change when the first layer of each kind, the last layer and a few others are kept."""
    count_field = _get_field_name(config, "num_hidden_layers")
    layer_count = values.get(count_field) or len(values.get(_get_field_name(config, "layer_types")) or ())
    if layer_count <= MIN_LAYER_COUNT:
        return {}
    if stack_size := values.get("num_layers_per_stack"):  # the layer count includes the repetitions of each stack
        small_stack_size = min(stack_size, 2)
        return {"num_layers_per_stack": small_stack_size, count_field: layer_count // stack_size * small_stack_size}
    layer_overrides = {int(index): layer for index, layer in values.get("per_layer_config", {}).items()}
    first_shared_index = layer_count - (values.get("num_kv_shared_layers") or 0)
    lists = {name: value for name, value in values.items() if isinstance(value, list)}
    index_lists = {name: value for name, value in lists.items() if re.fullmatch(LAYER_INDEX_LIST_FIELDS, name)}
    layer_lists = {
        name: value for name, value in lists.items() if len(value) >= layer_count and name not in index_lists
    }
    integers = {name: value for name, value in values.items() if type(value) is int}
    leading_counts = {name: value for name, value in integers.items() if re.fullmatch(LEADING_LAYER_COUNT_FIELDS, name)}
    last_indices = {
        name: value for name, value in integers.items() if re.fullmatch(LAST_LAYER_INDEX_FIELDS, name) and value >= 0
    }

    def get_layer_kind(index: int) -> str:
        # A list with many distinct values holds sizes or indices, not kinds.
        kind = [value[index] for value in layer_lists.values() if len(set(map(repr, value))) <= MIN_LAYER_COUNT]
        kind += [index in value for value in index_lists.values()] + [
            index < value for value in leading_counts.values()
        ]
        return repr([kind, layer_overrides.get(index), index < first_shared_index])

    kinds = [get_layer_kind(index) for index in range(layer_count)]
    selected = {kinds.index(kind) for kind in kinds} | {layer_count - 1}
    while len(selected) < MIN_LAYER_COUNT:
        kind_counts = Counter(kinds[index] for index in selected)
        selected.add(min((kind_counts[kind], index) for index, kind in enumerate(kinds) if index not in selected)[1])
    kept = sorted(selected)

    changes: dict[str, Any] = {count_field: len(kept)}
    changes |= {name: [value[index] for index in kept] for name, value in layer_lists.items()}
    changes |= {name: [kept.index(index) for index in value if index in kept] for name, value in index_lists.items()}
    changes |= {name: sum(index < value for index in kept) for name, value in leading_counts.items()}
    changes |= {name: sum(index <= value for index in kept) - 1 for name, value in last_indices.items()}
    if "per_layer_config" in values:
        changes["per_layer_config"] = {
            kept.index(index): layer for index, layer in layer_overrides.items() if index in kept
        }
    if first_shared_index < layer_count:
        changes["num_kv_shared_layers"] = sum(index >= first_shared_index for index in kept)
    if "attention_types" in values:  # the run-length encoding of attention_layers
        changes["attention_types"] = [[changes["attention_layers"], 1]]
    return changes


def _reduce_sizes(config: PreTrainedConfig, values: dict[str, Any]) -> dict[str, Any]:
    """Return `values`, the fields of `config` or of one of its layers, with their numbers reduced."""
    fields = vars(config) | {name: value for name, value in values.items() if name == "num_attention_heads"}
    hidden_size = fields.get(_get_field_name(config, "hidden_size"))
    head_count = fields.get(_get_field_name(config, "num_attention_heads"))
    small_hidden_size = min(hidden_size or HIDDEN_SIZE, HIDDEN_SIZE)
    head_dim = None
    if isinstance(hidden_size, int) and isinstance(head_count, int):
        head_dim = fields.get("head_dim") or min(hidden_size // head_count, MAX_DERIVED_HEAD_DIM)
        if fields.get("head_dim") in (None, hidden_size // head_count):
            small_hidden_size = head_dim * min(head_count, HEAD_COUNT)

    def reduce_value(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [reduce_value(name, item) for item in value]
        if type(value) not in (int, float):
            return value
        if name in TOKEN_IDS:
            return value if value < VOCAB_SIZE else TOKEN_IDS[name]
        if re.fullmatch(QUERY_HEAD_FIELDS, name):
            return min(value, HEAD_COUNT)
        if re.fullmatch(KEY_VALUE_HEAD_FIELDS, name):
            if isinstance(head_count, int) and head_count <= HEAD_COUNT:
                return value
            return min(value, HEAD_COUNT if value == head_count else HEAD_COUNT // 2)
        for pattern, limit in FIELD_LIMITS.items():
            if re.fullmatch(pattern, name):
                return min(value, math.ceil(limit) if isinstance(value, int) else float(limit))
        if value == hidden_size and "head" not in name and re.fullmatch(HIDDEN_SIZE_FIELDS, name):
            return small_hidden_size
        return value

    changes = {name: reduce_value(name, value) for name, value in values.items()}
    if "head_dim" in values and values["head_dim"] is None:  # some models do not derive it
        changes["head_dim"] = head_dim
    return changes | _get_state_space_sizes(values, small_hidden_size)


def _get_state_space_sizes(values: dict[str, Any], hidden_size: int) -> dict[str, Any]:
    """Return the head count and size of Mamba-2 layers, whose product must equal the expanded hidden size."""
    expansion = values.get("mamba_expand") or values.get("expand")
    for count_name, size_name in (
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("num_heads", "head_dim"),
    ):
        if expansion and count_name in values:
            inner_size = int(expansion * hidden_size)
            head_dim = math.gcd(inner_size, values[size_name])
            sizes = {count_name: inner_size // head_dim, size_name: head_dim}
            return sizes | ({"mamba_d_ssm": inner_size} if "mamba_d_ssm" in values else {})
    return {}


def _reduce_rope_limits(values: dict[str, Any]) -> None:
    """Lower in `values` the lengths past which RoPE is rescaled. Its parameters may be given for each layer type."""
    rope_parameters = values.get("rope_parameters") or {}
    for parameters in [rope_parameters, *(value for value in rope_parameters.values() if isinstance(value, dict))]:
        if length := parameters.get("original_max_position_embeddings"):
            parameters["original_max_position_embeddings"] = min(length, ROPE_THRESHOLD)
        if parameters.get("rope_type") == "dynamic":
            values["max_position_embeddings"] = min(values["max_position_embeddings"], ROPE_THRESHOLD)
