"""Copies a model for use as the KL reference or the frozen model."""

import torch
from transformers import PreTrainedModel

from rlmech.distributed.zero3_parameters import create_frozen_copy as copy_frozen_module
from rlmech.models.backends import get_backend, set_backend
from rlmech.models.runner import ModelRunner


def create_frozen_copy(model: PreTrainedModel, device: torch.device, shard: bool) -> PreTrainedModel:
    """Return a copy of `model` that requires no gradients, with the same backend and dtype of logits.

    Args:
        model: The model to copy. Under ZeRO-3, every rank must call this function.
        device: The device of the copy.
        shard: Whether each rank holds only its partition of the copy's parameters.
    """
    frozen_model = copy_frozen_module(model, device, shard)
    set_backend(frozen_model, get_backend(model))
    if ModelRunner(model).has_float32_head:
        ModelRunner(frozen_model).use_float32_head()
    return frozen_model
