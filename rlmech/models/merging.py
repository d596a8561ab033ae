"""Merges an adapter in float32, one layer at a time, and measures the rounding error of a weight update."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.errors import UserError

_CHUNK_SIZE = 2**22  # elements; it bounds the temporary tensors of `UpdateRounding`


@dataclass
class UpdateRounding:
    """The error of a weight update when the weights are stored in `dtype`.

    >>> rounding = UpdateRounding(torch.bfloat16)
    >>> rounding.add_weight(torch.tensor([1.0, 1.0]), torch.tensor([1.001, 1.0]))
    >>> rounding.retained_fraction, rounding.relative_error
    (0.0, 1.0)
    """

    dtype: torch.dtype
    squared_norm: float = 0.0
    squared_error: float = 0.0
    inner_product: float = 0.0  # of the exact update and the rounded one

    def add_weight(self, initial: Tensor, trained: Tensor) -> None:
        """Add the update of one parameter from `initial` to `trained`."""
        chunks = (weight.detach().flatten().split(_CHUNK_SIZE) for weight in (initial, trained))
        for initial_chunk, trained_chunk in zip(*chunks, strict=True):
            update = trained_chunk.float() - initial_chunk.float()
            rounded_update = trained_chunk.to(self.dtype).float() - initial_chunk.to(self.dtype).float()
            self.squared_norm += update.square().sum().item()
            self.squared_error += (rounded_update - update).square().sum().item()
            self.inner_product += (rounded_update * update).sum().item()

    @property
    def retained_fraction(self) -> float:
        """The projection of the rounded update on the exact one, relative to the exact one."""
        return self.inner_product / self.squared_norm if self.squared_norm else 1.0

    @property
    def relative_error(self) -> float:
        """The norm of the rounding error, relative to that of the exact update."""
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0


def merge_in_float32(
    model: PeftModel, adapter_directory: str, dtype: torch.dtype, rounding: UpdateRounding
) -> PreTrainedModel:
    """Return an equivalent model with the adapter merged. This modifies `model`, which must not be used again.

    Args:
        model: The policy, in the dtype that it was trained in.
        adapter_directory: The directory that its adapter was loaded from.
        dtype: The dtype to which each adapted weight is rounded, once. The other weights keep theirs.
        rounding: Receives the update of each adapted weight.
    """
    for option in ("alora_invocation_tokens", "layer_replication"):
        if getattr(model.active_peft_config, option, None):
            raise UserError(f"An adapter with `lora.{option}` cannot be merged. Load {adapter_directory} with peft.")
    if getattr(model.get_base_model(), "hf_quantizer", None) is not None:
        model = _dequantize_base(model, adapter_directory)
    is_untied = _untie_adapted_embeddings(model)
    for layer in _iterate_adapted_layers(model):
        _merge_layer(layer, dtype, rounding)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about merged layers and tied embeddings
        merged_model = model.merge_and_unload()
    if is_untied:
        _tie_equal_embeddings(merged_model)
    return merged_model


def _dequantize_base(model: PeftModel, adapter_directory: str) -> PeftModel:
    """Move the adapter onto the dequantized base. peft would quantize the merged weights, which erases the update."""
    config = model.active_peft_config
    base_model = model.unload()
    try:
        base_model = base_model.dequantize()
    except NotImplementedError:
        raise UserError(
            f"The base model of {adapter_directory} has a quantization that transformers cannot undo, so the adapter "
            "cannot be merged. Load it with peft."
        ) from None
    config.init_lora_weights = True  # an initialization such as OLoRA has already changed the base's weights
    return PeftModel.from_pretrained(base_model, adapter_directory, config=config, torch_device="cpu")


def _untie_adapted_embeddings(model: PeftModel) -> bool:
    """Copy the head's weights if it is tied and either side is adapted, or a merge into one would change both."""
    head = model.get_output_embeddings()
    layers = (model.get_input_embeddings(), head)
    is_adapted = any(isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper) for layer in layers)
    if not is_adapted or not model.get_base_model().all_tied_weights_keys:
        return False
    for module in head.modules():
        if isinstance(weight := dict(module.named_parameters(recurse=False)).get("weight"), nn.Parameter):
            module.weight = nn.Parameter(weight.detach().clone())
    return True


def _tie_equal_embeddings(model: PreTrainedModel) -> None:
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied


def _iterate_adapted_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost adapter layers. They nest where LoRA targets several parameters of one module."""
    for child in module.children():
        if isinstance(child, BaseTunerLayer):
            yield child
        else:
            yield from _iterate_adapted_layers(child)


@torch.no_grad()
def _merge_layer(layer: Any, dtype: torch.dtype, rounding: UpdateRounding) -> None:
    base_layer = layer.get_base_layer()
    initial_weights = {name: weight.clone() for name, weight in base_layer.named_parameters(recurse=False)}
    layer.float()
    for module in layer.modules():
        if isinstance(module, BaseTunerLayer) and not module.merged:
            module.merge()
    for name, initial_weight in initial_weights.items():
        weight = base_layer.get_parameter(name)
        rounding.add_weight(initial_weight, weight)
        weight.data = weight.data.to(dtype)
