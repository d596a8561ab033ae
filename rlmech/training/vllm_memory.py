"""An estimate of the minimum GPU memory of a colocated vLLM engine."""

import math

from transformers import PreTrainedModel

from rlmech.distributed.zero3_parameters import get_full_numel
from rlmech.errors import UserError

BYTES_PER_VALUE = 2  # vLLM holds weights and the KV cache in half precision
WORKSPACE_BYTES = 4 * 2**30  # an allowance for activations, logits and CUDA graphs
PREFILL_CHUNK_TOKENS = 4096  # TRL's `max_num_batched_tokens`, which a sliding-window layer caches beyond its window
MAX_FRACTION = 0.9


def compute_memory_fraction(
    model: PreTrainedModel, max_model_length: int | None, tensor_parallel_size: int, device_bytes: float
) -> float:
    """Return the fraction of a GPU that holds the weights and the KV cache of one sequence of `max_model_length`."""
    config = model.config.get_text_config()
    length = max_model_length or config.max_position_embeddings
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    cached_tokens = sum(
        min(length, config.sliding_window + PREFILL_CHUNK_TOKENS) if layer_type == "sliding_attention" else length
        for layer_type in layer_types
    )
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    value_count = sum(map(get_full_numel, model.parameters())) + 2 * head_count * head_size * cached_tokens
    required_bytes = BYTES_PER_VALUE * value_count / tensor_parallel_size + WORKSPACE_BYTES
    if required_bytes > MAX_FRACTION * device_bytes:
        raise UserError(
            f"Colocated vLLM needs about {required_bytes / 2**30:.0f} GiB for the model and one sequence of {length:,} "
            f"tokens, and the GPU has {device_bytes / 2**30:.0f} GiB. Lower `vllm_max_model_length`, raise "
            "`vllm_tensor_parallel_size`, or set `vllm_mode: server`."
        )
    return math.ceil(100 * required_bytes / device_bytes) / 100
