"""Reads lengths and sizes from a text model's config, in which any of them may be missing."""

from transformers import PreTrainedConfig

CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNLIMITED_CONTEXT_LENGTH = 2**20  # for a model without a position limit, such as a recurrent one


def read_context_length(config: PreTrainedConfig) -> int:
    """Return the maximum number of tokens in a sequence."""
    lengths = (getattr(config, key, None) or 0 for key in CONTEXT_LENGTH_KEYS)
    return next((length for length in lengths if length > 0), UNLIMITED_CONTEXT_LENGTH)


def read_long_rope_threshold(config: PreTrainedConfig) -> int:
    """Return the length above which LongRoPE switches its frequencies, or the context length without LongRoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for layer_parameters in (parameters, *parameters.values()):  # they may be nested by layer type
        if isinstance(layer_parameters, dict) and layer_parameters.get("rope_type") == "longrope":
            return layer_parameters["original_max_position_embeddings"]
    return read_context_length(config)


def compute_mean_key_size(config: PreTrainedConfig) -> int:
    """Return the number of elements in one token's keys, averaged over the decoder layers."""
    layer_configs = list(config.per_layer_config) if config.is_heterogeneous else [config]
    return sum(map(_compute_key_size, layer_configs)) // len(layer_configs)


def _compute_key_size(config: PreTrainedConfig) -> int:
    num_heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    return (getattr(config, "num_key_value_heads", None) or num_heads) * head_dim
