"""Finds the parts of a causal language model from its modules, and calls them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.compat.deepspeed_parameters import get_full_numel

# Names, because a value that referred to its model would keep the model alive.
_decoder_names: WeakKeyDictionary[nn.Module, tuple[str, str | None]] = WeakKeyDictionary()


def find_decoder(model: PreTrainedModel) -> tuple[PreTrainedModel, nn.ModuleList]:
    """Return the text decoder of `model` and its decoder layers. The list is empty if the model has none.

    The decoder is the innermost transformers model that contains the token embeddings and a list of layers. Its layers
    are its outermost module list with the most parameters, preferably outside any nested model, such as a vision tower.
    """
    if model not in _decoder_names:
        _decoder_names[model] = _find_decoder_names(model)
    body_name, layers_name = _decoder_names[model]
    body = model.get_submodule(body_name)
    return body, nn.ModuleList() if layers_name is None else body.get_submodule(layers_name)


def _find_decoder_names(model: PreTrainedModel) -> tuple[str, str | None]:
    embeddings = model.get_input_embeddings()
    for body_name, body in reversed(list(model.named_modules())):
        if isinstance(body, PreTrainedModel) and embeddings in body.modules():
            towers = [module for module in body.modules() if isinstance(module, PreTrainedModel) and module is not body]
            tower_modules = {module for tower in towers for module in tower.modules()}
            priorities = {
                name: (layers not in tower_modules, sum(map(get_full_numel, layers.parameters())))
                for name, layers in find_layer_lists(body)
            }
            if priorities:
                return body_name, max(priorities, key=priorities.__getitem__)
    return "", None


def find_layer_lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    """Yield the outermost lists of composite modules in `module`, with their names. Adapter layers do not count."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from find_layer_lists(child, f"{prefix}{name}.")
        elif len(child) and all(list(layer.children()) and not hasattr(layer, "base_layer") for layer in child):
            yield prefix + name, child


def get_layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the hidden states among the arguments of a decoder layer's call."""
    return args[0] if args else kwargs.get("hidden_states")


def get_layer_output(output: Any) -> Tensor:
    """Return the hidden states in a decoder layer's output, which may be a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def compute_model_logits(model: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Run the `forward` of the class of `model` without a cache, and return its logits.

    TRL and Accelerate set a `forward` on the instance. It may change the precision, and in a copy it runs the original.
    """
    attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    return type(model).forward(model, input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def compute_head_input(lm_head: nn.Module, run_forward: Callable[[], Any]) -> Tensor:
    """Call `run_forward`, and return the input of `lm_head`. The head itself receives only one token of each row.

    An exception before the head would also skip the hooks that DeepSpeed runs after each enclosing module.
    """
    head_inputs = []

    def capture_input(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        head_inputs.append(args[0])
        return (args[0][:, :1].detach(), *args[1:])

    with lm_head.register_forward_pre_hook(capture_input, prepend=True):
        run_forward()
    return head_inputs[0]


def apply_final_modules(model: PreTrainedModel, names: Sequence[str], states: Tensor) -> Tensor:
    """Apply the submodules with `names` to `states`, in order. One that contains the LM head is applied up to it."""
    lm_head = model.get_output_embeddings()
    for module in map(model.get_submodule, names):
        states = compute_head_input(lm_head, partial(module, states)) if lm_head in module.modules() else module(states)
    return states


@contextmanager
def disable_training_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Disable gradients and dropout, and restore the training mode of each of `modules` on exit."""
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True
