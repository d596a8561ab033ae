"""Runs inference on a ZeRO-3 model while the ranks make different numbers of forward passes.

DeepSpeed gathers a module's parameters when all ranks call it, so a rank with one extra pass would deadlock. Here each
rank announces the decoder layer that it needs next, and all ranks gather every announced layer. A rank that has
finished keeps joining those collectives until all have.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.compat.deepspeed_parameters import suspend_deepspeed_hooks
from rlmech.distributed.zero3_parameters import all_gather_parameters, get_full_numel, is_sharded
from rlmech.models.backends import unwrap_peft_model
from rlmech.models.hardware import get_free_memory
from rlmech.models.structure import find_decoder
from rlmech.models.tracing import get_trace

NO_LAYER = -1  # announced by a rank that has finished
_gathered_models: WeakSet[nn.Module] = WeakSet()


@contextmanager
def gather_for_inference(model: PreTrainedModel, gather_all_if_fits: bool = False) -> Iterator[PreTrainedModel]:
    """Allow each rank any number of forward passes of `model` without gradients. The context is re-entrant.

    Every rank must enter it, and none may start another collective inside it. A rank holds the full parameters of one
    decoder layer at a time, and all those outside the decoder layers, such as the LM head.

    Args:
        model: A model, sharded or not.
        gather_all_if_fits: Whether to gather all decoder layers at once if every rank has enough memory.
    """
    parameters = _list_sharded_parameters(model)
    base_model = unwrap_peft_model(model)
    if not parameters or base_model in _gathered_models:
        yield model
        return
    device = parameters[-1].device
    gather_all = gather_all_if_fits and _fits_on_all_ranks(parameters, device)
    layers = [] if gather_all else list(find_decoder(base_model)[1])
    gatherer = _LayerGatherer([_list_sharded_parameters(layer) for layer in layers], device)
    layer_parameter_ids = {id(parameter) for layer in gatherer.parameters_by_layer for parameter in layer}
    resident_parameters = [parameter for parameter in parameters if id(parameter) not in layer_parameter_ids]
    with ExitStack() as stack:
        _gathered_models.add(base_model)
        stack.callback(_gathered_models.remove, base_model)
        stack.enter_context(suspend_deepspeed_hooks(model))
        stack.enter_context(_override_data(resident_parameters, all_gather_parameters(resident_parameters)))
        stack.callback(gatherer.release_layer)
        for index, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_pre_hook(partial(gatherer.fetch_layer, index), prepend=True))
        get_trace(base_model)  # on all ranks, so that none needs a collective for it later
        yield model
        while layers and gatherer.gather_requested_layers(NO_LAYER):
            pass


class _LayerGatherer:
    """Holds the full parameters of at most one decoder layer."""

    def __init__(self, parameters_by_layer: list[list[nn.Parameter]], device: torch.device) -> None:
        self.parameters_by_layer = parameters_by_layer
        self._device = device
        self._current_layer = ExitStack()

    def fetch_layer(self, index: int, *_hook_args: Any) -> None:
        """Gather the layer at `index`. As a forward pre-hook, this must return None."""
        self.gather_requested_layers(index)

    def gather_requested_layers(self, local_index: int) -> bool:
        """Gather the layers that any rank requests, keep the one at `local_index`, and return whether any did."""
        self.release_layer()
        requested_indices = set(_all_gather_integer(local_index, self._device)) - {NO_LAYER}
        for index in sorted(requested_indices):
            parameters = self.parameters_by_layer[index]
            values = all_gather_parameters(parameters)
            if index == local_index:
                self._current_layer.enter_context(_override_data(parameters, values))
        return bool(requested_indices)

    def release_layer(self) -> None:
        self._current_layer.close()


def _list_sharded_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if is_sharded(parameter)]


def _all_gather_integer(value: int, device: torch.device) -> list[int]:
    values = torch.zeros(dist.get_world_size(), dtype=torch.long, device=device)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values.tolist()


def _fits_on_all_ranks(parameters: Sequence[Tensor], device: torch.device) -> bool:
    """Return whether every rank has memory for the full `parameters`, and for a KV cache of the same size."""
    required_bytes = sum(get_full_numel(parameter) * parameter.element_size() for parameter in parameters)
    return 2 * required_bytes < min(_all_gather_integer(get_free_memory(device), device))


@contextmanager
def _override_data(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Replace the `data` of `parameters` with `values` for the duration of the block."""
    with torch.inference_mode(False):
        original_values = [parameter.data for parameter in parameters]
    _assign_data(parameters, values)
    try:
        yield
    finally:
        _assign_data(parameters, original_values)


def _assign_data(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    with torch.inference_mode(False):
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
