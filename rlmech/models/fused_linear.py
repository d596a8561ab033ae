"""Faster `forward` functions for a model's linear layers during decoding, where each input has few rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from rlmech.models.hardware import LinearFunction, build_linear, can_pack_weight, get_free_memory

# Projections that have the same input as another one, and are merged with it.
MERGE_TARGETS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


class FusedLinearLayers:
    """A snapshot of the linear layers in `decoder_layers`, which is valid until their weights change.

    The weights are copied only where the copy is faster and takes less than a third of the free memory.
    """

    def __init__(self, decoder_layers: nn.Module) -> None:
        self._forwards: dict[nn.Module, LinearFunction] = {}
        parameters = list(decoder_layers.parameters())
        if not all(parameter.numel() for parameter in parameters):  # ZeRO-3 gathers them one layer at a time
            return
        fits_in_memory = 3 * sum(parameter.nbytes for parameter in parameters) < get_free_memory(parameters[0].device)
        merge_groups: dict[str, dict[nn.Module, _LinearWeights]] = {}
        for path, layer in _find_fusable_layers(decoder_layers):
            weights = _extract_weights(layer)
            if fits_in_memory and (weights.base.is_cuda or can_pack_weight(weights.base)):
                parent_path, _, name = path.rpartition(".")
                merge_groups.setdefault(f"{parent_path}.{MERGE_TARGETS.get(name, name)}", {})[layer] = weights
            else:
                self._forwards[layer] = _build_unmerged_forward(weights)
        for group in merge_groups.values():
            merged = MergedLinear(list(group.values()))
            self._forwards |= {layer: partial(merged.compute_output, index) for index, layer in enumerate(group)}

    @contextmanager
    def install_forwards(self) -> Iterator[None]:
        """Replace each layer's `forward` for the duration of the block. The replacements have no gradients."""
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]


def _find_fusable_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each `nn.Linear` with at most one standard LoRA, and its path. Quantized layers and DoRA are skipped."""
    if "forward" in vars(module):
        return
    if type(module) is nn.Linear or (type(module) is lora.Linear and _is_standard_lora(module)):
        yield path, module
    elif not hasattr(module, "base_layer"):
        for name, child in module.named_children():
            yield from _find_fusable_layers(child, f"{path}.{name}")


def _is_standard_lora(layer: lora.Linear) -> bool:
    if layer.lora_variant or layer.merged or any(layer.lora_bias.values()):
        return False
    return type(layer.base_layer) is nn.Linear and len(layer.active_adapters) == 1


class _LinearWeights(NamedTuple):
    base: Tensor  # (out_features, in_features)
    bias: Tensor | None
    lora_a: Tensor  # (rank, in_features). A layer without an adapter has rank 0
    lora_b: Tensor  # (out_features, rank), multiplied by the adapter's scaling


@torch.no_grad()
def _extract_weights(layer: Any) -> _LinearWeights:
    """Return the weights of an `nn.Linear`, or of a LoRA layer that wraps one."""
    base_layer = layer if isinstance(layer, nn.Linear) else layer.base_layer
    base = base_layer.weight
    if base_layer is layer or layer.disable_adapters or layer.active_adapters[0] not in layer.lora_A:
        return _LinearWeights(base, base_layer.bias, base[:0], base[:, :0])
    adapter_name = layer.active_adapters[0]
    lora_a = layer.lora_A[adapter_name].weight
    lora_b = layer.lora_B[adapter_name].weight * layer.scaling[adapter_name]
    return _LinearWeights(base, base_layer.bias, lora_a.to(base.dtype), lora_b.to(base.dtype))


def _build_unmerged_forward(weights: _LinearWeights) -> LinearFunction:
    """Return a `forward` that does not copy the base weight."""
    base_forward = build_linear(weights.base, weights.bias, pack=False)
    if not len(weights.lora_a):
        return base_forward
    lora_a = weights.lora_a.T
    lora_b = weights.lora_b.T

    def compute_output(inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.size(-1))
        return torch.addmm(base_forward(rows), rows @ lora_a, lora_b).view(*inputs.shape[:-1], -1)

    return compute_output


class MergedLinear:
    """Linear layers with the same input, computed as one matrix multiplication.

    The first layer's call computes all outputs, and the other layers' calls take theirs from a cache.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[_LinearWeights]) -> None:
        base = torch.cat([layer.base for layer in layers])
        lora_a = torch.cat([layer.lora_a for layer in layers])
        lora_b = torch.block_diag(*(layer.lora_b for layer in layers))
        if base.is_cuda and torch.is_autocast_enabled("cuda"):  # cast once instead of at every step
            base, lora_a, lora_b = (weight.to(torch.get_autocast_dtype("cuda")) for weight in (base, lora_a, lora_b))
        # The adapter is merged only in float32: half precision would round its small early updates to zero.
        if base.dtype == torch.float32:
            base.addmm_(lora_b, lora_a)
            lora_a = lora_a[:0]
        bias = None
        if any(layer.bias is not None for layer in layers):
            biases = [layer.base.new_zeros(len(layer.base)) if layer.bias is None else layer.bias for layer in layers]
            bias = torch.cat([*biases, base.new_zeros(len(lora_a))]).to(base.dtype)
        self._base_and_lora_a = build_linear(torch.cat([base, lora_a]), bias)
        self._lora_b = build_linear(lora_b) if len(lora_a) else None
        self._base_and_lora_sizes = [len(base), len(lora_a)]
        self._output_sizes = [len(layer.base) for layer in layers]
        self._cached_outputs: dict[int, tuple[Tensor, Tensor]] = {}  # (input, output) by layer index

    def compute_output(self, index: int, inputs: Tensor) -> Tensor:
        """Return the output of the layer at `index` for `inputs`."""
        if index not in self._cached_outputs or self._cached_outputs[index][0] is not inputs:
            outputs = self._base_and_lora_a(inputs)
            if self._lora_b:
                outputs, low_rank_outputs = outputs.split_with_sizes(self._base_and_lora_sizes, -1)
                outputs = self._lora_b(low_rank_outputs).add_(outputs)
            if len(self._output_sizes) == 1:
                return outputs
            layer_outputs = outputs.split_with_sizes(self._output_sizes, -1)
            self._cached_outputs = {i: (inputs, output) for i, output in enumerate(layer_outputs)}
        return self._cached_outputs.pop(index)[1]
