"""Resizes a base model's embeddings to the vocabulary that an adapter was trained with."""

from collections.abc import Mapping
from itertools import chain

import torch
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedModel

# The tensors that an adapter may save for an embedding layer or an output head, and the vocabulary's dimension in each.
_FULL_WEIGHTS = {"weight": 0, "base_layer.weight": 0, "token_adapter.base_layer.weight": 0}
_LORA_WEIGHTS = {"lora_embedding_A": 1, "lora_B.weight": 0}


def resize_for_adapter(
    model: PreTrainedModel, config: PeftConfig, weights: Mapping[str, Tensor], extended_tokenizer_size: int
) -> None:
    """Resize the embeddings of `model` in place, if the adapter needs it.

    Args:
        model: The base model.
        config: The adapter's config.
        weights: The adapter's saved tensors. Their size has priority: it may be padded beyond the tokenizer's.
        extended_tokenizer_size: The size of the adapter's tokenizer if it is larger than the base's, or else 0.
    """
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    prefixes = [f"base_model.model.{name}." for name, module in model.named_modules() if module in layers]
    saved_sizes = [
        weights[prefix + suffix].shape[dimension]
        for prefix in prefixes
        for suffix, dimension in (_FULL_WEIGHTS | _LORA_WEIGHTS).items()
        if prefix + suffix in weights
    ]
    indices = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    if isinstance(indices, dict):  # by layer name
        indices = chain(*indices.values())
    max_index = max(indices, default=-1)
    current_size = layers[0].num_embeddings
    required_size = saved_sizes[0] if saved_sizes else max(current_size, extended_tokenizer_size, max_index + 1)
    if required_size == current_size:
        return
    all_rows_saved = all(any(prefix + suffix in weights for suffix in _FULL_WEIGHTS) for prefix in prefixes)
    # Rows that the adapter did not save start at the mean embedding, identically in every process.
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        model.resize_token_embeddings(required_size, mean_resizing=not all_rows_saved)
