"""Reads and overrides the attention implementation, which transformers keeps in a private attribute of the config.

Reason: there is no public getter, and `set_attn_implementation` visits every module, which is too slow for each
decoding step. Remove when transformers accepts the implementation as an argument of `forward`.

Also observes the calls of the attention interface. Reason: a registered implementation cannot reach a model's own eager
function, which only `get_interface` receives. Remove when the interface has hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from rlmech.compat.patching import override_attribute


def get_attention_implementation(config: PreTrainedConfig) -> str | None:
    """Return the name of the attention implementation that the layers with this `config` call."""
    return config._attn_implementation


def override_attention_implementation(config: PreTrainedConfig, name: str) -> AbstractContextManager[None]:
    """Return a re-entrant context in which the layers with this `config` call the implementation `name`."""
    if get_attention_implementation(config) == name:
        return nullcontext()
    return override_attribute(config, "_attn_implementation_internal", name)


class AttentionCall(NamedTuple):
    """One call of an attention function. Tensors have shape (batch_size, num_heads, length, head_dim)."""

    implementation: str | None
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    kwargs: dict[str, Any]
    eager_function: Callable[..., tuple[Tensor, Tensor]]  # the model's own; it returns the output and the weights


@contextmanager
def observe_attention_calls(layers: nn.ModuleList, observe: Callable[[int, AttentionCall], None]) -> Iterator[None]:
    """Call `observe(layer_index, call)` before each attention call in `layers`. The model's results are unchanged."""
    running_layers: list[int] = []
    get_interface = AttentionInterface.get_interface

    def get_observed_interface(interface: AttentionInterface, name: str, eager_function: Any) -> Any:
        function = get_interface(interface, name, eager_function)

        def call_function(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            options = dict(kwargs)
            mask = args[0] if args else options.pop("attention_mask", None)
            observe(running_layers[-1], AttentionCall(name, module, query, key, value, mask, options, eager_function))
            return function(module, query, key, value, *args, **kwargs)

        return call_function if running_layers else function

    def enter_layer(index: int, *_hook_args: Any) -> None:
        running_layers.append(index)

    with ExitStack() as stack:
        stack.enter_context(override_attribute(AttentionInterface, "get_interface", get_observed_interface))
        for index, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_pre_hook(partial(enter_layer, index)))
            stack.enter_context(layer.register_forward_hook(lambda *_: running_layers.clear()))
        yield
