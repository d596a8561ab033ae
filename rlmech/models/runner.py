"""Runs a transformers model's forward pass on either backend, and captures its hidden states."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.compat.transformers_attention import get_attention_implementation, override_attention_implementation
from rlmech.errors import UserError
from rlmech.models.attention import ATTENTION_IMPLEMENTATION, BatchLayout
from rlmech.models.backends import Backend, get_backend, unwrap_peft_model
from rlmech.models.dimensions import compute_mean_key_size, read_context_length, read_long_rope_threshold
from rlmech.models.hardware import LinearFunction, build_linear
from rlmech.models.packing import PackedBatch
from rlmech.models.padding import PaddedBatch
from rlmech.models.structure import (
    apply_final_modules,
    compute_head_input,
    compute_model_logits,
    disable_training_mode,
    find_decoder,
    get_layer_input,
    get_layer_output,
)
from rlmech.models.tracing import ModelTrace, get_trace, is_traced
from rlmech.models.zero3_inference import gather_for_inference

PACKED_LAYER_TYPES = {"full_attention", "sliding_attention"}

_models_with_float32_head: WeakSet[nn.Module] = WeakSet()


class ModelOutput(NamedTuple):
    """The result of a forward pass. Every tensor has one row for each token of the layout."""

    final_states: Tensor  # the input of the LM head, or the model's logits if its head is not verified
    hidden_states: dict[int, Tensor]  # by layer


class _StopForward(Exception):
    """Ends a forward pass once the last requested hidden states are captured."""


class ModelRunner:
    """Runs the modules of a causal language model, with or without a PEFT wrapper, and leaves the model unchanged.

    Layer 0 is the embedding's output, and layer j is the output of the j-th decoder layer, before any final norm.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = unwrap_peft_model(model)
        self.body, self.layers = find_decoder(self.model)
        self.config = self.body.config.get_text_config()
        self.context_length = read_context_length(self.config)
        self.long_rope_threshold = read_long_rope_threshold(self.config)
        if hasattr(self.lm_head, "base_layer"):
            raise UserError(
                "rlmech does not support an adapter on `lm_head`. Merge it, or use `modules_to_save` for it."
            )

    @property
    def backend(self) -> Backend:
        return get_backend(self.model)

    @cached_property
    def trace(self) -> ModelTrace:
        """The model's verified structure. Under ZeRO-3, outside `gather_for_inference`, all ranks must access it."""
        with nullcontext() if is_traced(self.model) else gather_for_inference(self.model):
            return get_trace(self.model)

    @property
    def softcap(self) -> float | None:
        """The soft cap that converts the result of `build_lm_head` to the model's logits."""
        return self.trace.softcap

    @property
    def norm(self) -> nn.Module:
        """The first module after the decoder layers, in a model with a verified lens. In most, it is the only one."""
        return self.model.get_submodule(self.trace.final_module_names[0])

    def compute_final_states(self, hidden_states: Tensor) -> Tensor:
        """Return the LM head's input if the last decoder layer returned `hidden_states`."""
        final_states = apply_final_modules(self.model, self.trace.final_module_names, hidden_states)
        return final_states if self.trace.input_scale == 1 else final_states * self.trace.input_scale

    @property
    def lm_head(self) -> Any:
        """The output embeddings. They are not cached, because the active adapter may replace them."""
        return self.model.get_output_embeddings()

    @property
    def lm_head_weight(self) -> Tensor:
        """The weight, of shape (vocab_size, hidden_size). For a float32 head, it is a copy made on first use."""
        return self._float32_lm_head_weight if self.has_float32_head else self.lm_head.weight

    @cached_property
    def _float32_lm_head_weight(self) -> Tensor:
        return self.lm_head.weight.float()

    def get_lm_head_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias of a verified head, without any rows that pad the vocabulary."""
        weight = self.lm_head_weight
        bias = getattr(self.lm_head, "bias", None)
        if self.trace.vocab_size is not None:
            weight = weight[: self.trace.vocab_size]
        return weight, None if bias is None else bias[: len(weight)].to(weight.dtype)

    def build_lm_head(self) -> LinearFunction:
        """Return a function from final states to raw logits, which lack only the soft cap. It has no gradients."""
        if not self.trace.head.is_supported:
            return nn.Identity()
        weight, bias = self.get_lm_head_parameters()
        linear = build_linear(weight, bias)
        logit_scale = self.trace.logit_scale

        def compute_raw_logits(final_states: Tensor) -> Tensor:
            raw_logits = linear(final_states.to(weight.device, weight.dtype))
            return raw_logits if logit_scale == 1 else raw_logits * logit_scale

        return compute_raw_logits

    @property
    def has_float32_head(self) -> bool:
        return self.model in _models_with_float32_head

    def use_float32_head(self) -> None:
        """Make every runner of this model compute logits in float32. The stored weights keep their dtype.

        `create_frozen_copy` passes the setting on to the copy; `copy.deepcopy` does not.
        """
        _models_with_float32_head.add(self.model)

    def use_packed_attention(self) -> AbstractContextManager[None]:
        """Return a re-entrant context in which the model calls rlmech's attention implementation.

        Each forward pass enters it. With activation checkpointing, the caller must also hold it around the backward
        pass, which recomputes the decoder layers. On the transformers backend it does nothing.
        """
        if self.backend != "packed":
            return nullcontext()
        return override_attention_implementation(self.config, ATTENTION_IMPLEMENTATION)

    @property
    def device(self) -> torch.device:
        # Under ZeRO-3, accessing a parameter by name would gather it.
        return next((self.layers[-1] if self.layers else self.model).parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the token embeddings, which quantization and adapters do not change."""
        return next(self.model.get_input_embeddings().parameters()).dtype

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of one token's keys and values, if every decoder layer stored them."""
        return 2 * max(1, len(self.layers)) * compute_mean_key_size(self.config) * self.dtype.itemsize

    def __call__(self, layout: BatchLayout, layers: Collection[int] = ()) -> ModelOutput:
        """Run all decoder layers on `layout`, and capture the hidden states at `layers`.

        On the transformers backend, `layout` must be a `PackedBatch`.
        """
        run_forward, select_nodes = self._prepare_forward(layout)
        with self.capture_hidden_states(layers, select_nodes) as hidden_states:
            return ModelOutput(select_nodes(run_forward()), hidden_states)

    def compute_hidden_states(self, layout: BatchLayout, layers: Collection[int]) -> dict[int, Tensor]:
        """Return the hidden states at `layers`, each (num_tokens, hidden_size), without running any later layer."""
        run_forward, select_nodes = self._prepare_forward(layout)
        with self.capture_hidden_states(layers, select_nodes, max(layers)) as hidden_states, suppress(_StopForward):
            run_forward()
        return hidden_states

    @contextmanager
    def capture_hidden_states(
        self, layers: Collection[int], select: Callable[[Tensor], Tensor] = Tensor.clone, last_layer: int | None = None
    ) -> Iterator[dict[int, Tensor]]:
        """Yield a dictionary that is updated with the latest forward pass's hidden states at `layers`.

        Args:
            layers: The layers to capture.
            select: Maps hidden states of shape (batch_size, length, hidden_size) to the value to store.
            last_layer: The layer after which the pass raises `_StopForward`.
        """
        hidden_states: dict[int, Tensor] = {}

        def store_hidden_states(layer: int, states: Tensor) -> None:
            hidden_states[layer] = select(states)
            if layer == last_layer:
                raise _StopForward

        def store_input(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            store_hidden_states(0, get_layer_input(args, kwargs))

        def store_output(layer: int, _module: nn.Module, _args: Any, output: Any) -> None:
            store_hidden_states(layer, get_layer_output(output))

        with ExitStack() as hooks:
            for layer in layers:
                if layer == 0:
                    hooks.enter_context(self.layers[0].register_forward_pre_hook(store_input, with_kwargs=True))
                else:
                    hooks.enter_context(self.layers[layer - 1].register_forward_hook(partial(store_output, layer)))
            yield hidden_states

    def _prepare_forward(self, layout: BatchLayout) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """Return the backend's forward pass, and the function that converts its states to (num_tokens, ...)."""
        if self.backend == "packed":
            if self._packed_unsupported_reason:
                raise UserError(f"the packed backend cannot run this model, because {self._packed_unsupported_reason}")
            return partial(self._run_packed_forward, layout), lambda states: states[0]
        if not isinstance(layout, PackedBatch):
            raise TypeError(f"The transformers backend needs a PackedBatch, not a {type(layout).__name__}.")
        batch = PaddedBatch(layout)
        run_forward = partial(compute_model_logits, self.model, batch.input_ids, batch.attention_mask)
        if self.trace.head.is_supported:
            run_forward = partial(compute_head_input, self.lm_head, run_forward)
        return run_forward, batch.select_nodes

    def _run_packed_forward(self, layout: BatchLayout) -> Tensor:
        with self.use_packed_attention():
            final_states = self.body(
                input_ids=layout.ids[None],
                position_ids=layout.positions[None],
                attention_mask=layout.ids.new_ones(1, 1, 1, 1, dtype=torch.bool),  # given a 4-D mask, it builds none
                use_cache=False,
                token_layout=layout,
            ).last_hidden_state
        if final_states.requires_grad and self._recomputes_layers():
            final_states.register_hook(self._validate_attention_in_backward)
        return final_states

    @cached_property
    def _packed_unsupported_reason(self) -> str | None:
        """Why the packed backend cannot run the model, if its structure shows that. The parity check finds the rest."""
        trace = self.trace
        if other_types := set(getattr(self.config, "layer_types", None) or ()) - PACKED_LAYER_TYPES:
            return f"it has layers of type {', '.join(sorted(other_types))}"
        if set(trace.attention_call_counts) != {1}:
            return "not every decoder layer calls transformers' attention interface once"
        if any(isinstance(module, nn.Conv1d) for module in self.layers.modules()):
            return "its decoder layers have convolutions over tokens"
        if trace.head.is_supported and not trace.head_reads_decoder_output:
            return "it transforms its decoder's output before its head"
        return trace.head.reason or trace.hidden_states.reason

    def _recomputes_layers(self) -> bool:
        return any(layer.training and getattr(layer, "gradient_checkpointing", False) for layer in self.layers)

    def _validate_attention_in_backward(self, _gradient: Tensor) -> None:
        """Reject a recomputation with another attention implementation, which would ignore the layout."""
        if get_attention_implementation(self.config) != ATTENTION_IMPLEMENTATION:
            raise RuntimeError(
                "With activation checkpointing, the backward pass must run inside "
                "`with ModelRunner(model).use_packed_attention():`."
            )

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    @contextmanager
    def disable_training(self) -> Iterator[None]:
        """Disable gradients and dropout, and restore each module's training mode on exit."""
        with disable_training_mode(self._modules), self.use_packed_attention():  # so that no pass need switch it
            yield


def apply_softcap(raw_logits: Tensor, softcap: float | None) -> Tensor:
    """Convert the LM head's `raw_logits` to the model's logits, in float32."""
    logits = raw_logits.float()
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)
