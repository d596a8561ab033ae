"""Measures and verifies how a model turns hidden states into logits, from one short forward pass.

The model's logits must equal `softcap(logit_scale * lm_head(x))`, and the logit lens needs
`x = input_scale * final_modules(last_layer_output)`. Each equation is verified on its own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.compat.transformers_attention import observe_attention_calls
from rlmech.models.structure import (
    apply_final_modules,
    compute_model_logits,
    disable_training_mode,
    find_decoder,
    find_layer_lists,
    get_layer_input,
    get_layer_output,
)

TRACE_LENGTH = 7
SMALL_LOGIT = 2.0**-20  # any soft cap leaves it unchanged
LARGE_LOGIT = 2.0**24  # it saturates any soft cap
FLOAT32_TOLERANCE = 2e-5

_traces: WeakKeyDictionary[nn.Module, ModelTrace] = WeakKeyDictionary()


class Verification(NamedTuple):
    """The result of comparing a computation with the model's own outputs."""

    error: float | None = None  # the largest difference, relative to the largest value; None if nothing was compared
    reason: str | None = None  # why the computation is not supported, as a clause about the model

    @property
    def is_supported(self) -> bool:
        return self.reason is None


UNVERIFIED = Verification(reason="it was not verified")


class VerificationError(Exception):
    """A part of a model cannot be found or verified. The message is a `Verification.reason`."""


@dataclass(kw_only=True)
class ModelTrace:
    """The results of a traced forward pass. A value is meaningful only if the verification above it is supported."""

    attention_call_counts: list[int]  # for each decoder layer, its calls of transformers' attention interface
    has_later_layers: bool = False  # whether another list of layers runs between these and the head
    hidden_states: Verification = UNVERIFIED

    head: Verification = UNVERIFIED
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None  # if the model drops the last rows of a padded head
    head_reads_decoder_output: bool = False

    lens: Verification = UNVERIFIED
    final_module_names: tuple[str, ...] = ()
    input_scale: float = 1.0


def get_trace(model: PreTrainedModel) -> ModelTrace:
    """Return the trace of `model`, which has no PEFT wrapper. The first call runs one forward pass."""
    if model not in _traces:
        with disable_training_mode(list(model.modules())), torch.random.fork_rng(devices=[]):
            _traces[model] = _ModelTracer(model).compute_trace()
    return _traces[model]


def is_traced(model: PreTrainedModel) -> bool:
    """Return whether `get_trace` would return without a forward pass."""
    return model in _traces


def build_trace_ids(model: PreTrainedModel) -> Tensor:
    """Return the input of a verification, shape (1, TRACE_LENGTH)."""
    return torch.arange(5, 5 + TRACE_LENGTH, device=next(model.get_input_embeddings().parameters()).device)[None]


def run_verification(compute_error: Callable[[], float]) -> Verification:
    """Call `compute_error`, and convert any exception that is not a lack of memory to a reason."""
    try:
        return Verification(error=compute_error())
    except VerificationError as error:
        return Verification(reason=str(error))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's code is arbitrary
        return Verification(reason=f"its verification raised {type(error).__name__}: {error}".splitlines()[0])


def get_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding to `dtype` explains."""
    return max(FLOAT32_TOLERANCE, 2 * torch.finfo(dtype).eps)


def validate_close(actual: Tensor, expected: Tensor, tolerance: float, description: str) -> float:
    """Return the relative error of `actual`. Raise a `VerificationError` if it exceeds `tolerance`."""
    if actual.shape != expected.shape:
        raise VerificationError(f"{description}: the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    actual, expected = actual.float().cpu(), expected.float().cpu()
    error = float((actual - expected).abs().max() / expected.abs().max().clamp(min=torch.finfo().tiny))
    if not error <= tolerance:
        raise VerificationError(f"{description}: the relative error is {error:.2g}")
    return error


class _Call(NamedTuple):
    name: str
    module: nn.Module
    input: Any
    output: Any


class _ModelTracer:
    """Records the module calls of one forward pass, in which known values replace a part of the head's output."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._body, self._layers = find_decoder(model)
        self._lm_head = model.get_output_embeddings()
        self._input_ids = build_trace_ids(model)
        self._calls: list[_Call] = []  # in the order in which they returned
        self._planted_logits = torch.empty(0)
        self._trace = ModelTrace(attention_call_counts=[0] * len(self._layers))

    def compute_trace(self) -> ModelTrace:
        trace = self._trace
        logits = self._run_forward()
        trace.has_later_layers = self._has_later_layers()
        trace.head = run_verification(partial(self._verify_head, logits))
        trace.lens = run_verification(self._verify_lens) if trace.head.is_supported else trace.head
        trace.hidden_states = run_verification(self._verify_hidden_states)
        return trace

    def _run_forward(self) -> Tensor:
        roots = [*self._layers, *([] if self._lm_head is None else [self._lm_head])]
        inner_modules = {module for root in roots for module in root.modules()} - set(roots)
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if module not in inner_modules:
                    hooks.enter_context(
                        module.register_forward_hook(partial(self._record_call, name), with_kwargs=True)
                    )
            if self._lm_head is not None:
                hooks.enter_context(self._lm_head.register_forward_hook(self._inject_logits))
            hooks.enter_context(observe_attention_calls(self._layers, self._count_attention_call))
            return compute_model_logits(self._model, self._input_ids)

    def _record_call(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if module in self._layers:
            output = get_layer_output(output).clone()  # a later layer may change it in place
        self._calls.append(_Call(name, module, get_layer_input(args, kwargs), output))

    def _count_attention_call(self, layer_index: int, _call: Any) -> None:
        self._trace.attention_call_counts[layer_index] += 1

    def _inject_logits(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        """Replace the first two tokens' raw logits. In float32, they reveal the constants in any model's dtype."""
        if not isinstance(output, Tensor) or output.shape[:-1] != self._input_ids.shape:
            return output
        self._planted_logits = output.to(torch.float32, copy=True)
        self._planted_logits[0, 0] = SMALL_LOGIT
        self._planted_logits[0, 0, 1] = LARGE_LOGIT
        self._planted_logits[0, 1] = torch.linspace(-100, 100, output.size(-1))
        return self._planted_logits.clone()

    def _get_head_call(self) -> _Call:
        calls = [call for call in self._calls if call.module is self._lm_head]
        if len(calls) != 1 or not self._planted_logits.numel():
            raise VerificationError("it does not call its output embeddings once on the sequence")
        return calls[0]

    def _verify_head(self, logits: Tensor) -> float:
        call = self._get_head_call()
        dtype = call.output.dtype
        bias = getattr(self._lm_head, "bias", None)
        raw_logits = F.linear(
            call.input.to(self._lm_head.weight.device, dtype),
            self._lm_head.weight.to(dtype),
            None if bias is None else bias.to(dtype),
        )
        tolerance = max(get_tolerance(dtype), get_tolerance(self._lm_head.weight.dtype))
        linear_error = validate_close(raw_logits, call.output, tolerance, "its head is not a linear layer")

        small_logit, large_logit = logits[0, 0, :2].tolist()
        logit_scale = _round_constant(small_logit / SMALL_LOGIT)
        softcap = _round_constant(large_logit) if large_logit < logit_scale * LARGE_LOGIT / 2 else None
        actual = logit_scale * self._planted_logits[..., : logits.size(-1)]
        actual = actual if softcap is None else softcap * torch.tanh(actual / softcap)
        description = "its logits are not a scaled and capped output of its head"
        errors = [
            validate_close(actual[:, tokens], logits[:, tokens], FLOAT32_TOLERANCE, description)
            for tokens in (slice(1, 2), slice(2, None))
        ]

        trace = self._trace
        trace.logit_scale = logit_scale
        trace.softcap = softcap
        trace.vocab_size = logits.size(-1) if logits.size(-1) < call.output.size(-1) else None
        trace.head_reads_decoder_output = any(
            torch.equal(body_call.output[0].to(call.input), call.input)
            for body_call in self._calls
            if body_call.module is self._body
        )
        return max(linear_error, *errors)

    def _has_later_layers(self) -> bool:
        """Return whether the last layer to run is in another list than the decoder layers, as in a byte-level model."""
        all_layers = {layer for _, layers in find_layer_lists(self._model) for layer in layers}
        called_layers = [call.module for call in self._calls if call.module in all_layers]
        return bool(called_layers) and called_layers[-1] not in self._layers

    def _get_layer_calls(self) -> list[_Call]:
        if self._trace.has_later_layers:
            raise VerificationError("its decoder layers are in several lists")
        calls = [call for call in self._calls if call.module in self._layers]
        if not calls or [call.module for call in calls] != list(self._layers):
            raise VerificationError("it has no list of decoder layers that run once each, in order")
        shapes = {states.shape for states in (calls[0].input, *(call.output for call in calls))}
        if len(shapes) > 1 or shapes.pop()[:2] != self._input_ids.shape:
            raise VerificationError("its hidden states do not have the shape (batch_size, length, ...) in every layer")
        return calls

    def _verify_hidden_states(self) -> float:
        """Verify that the layers' outputs are the residual stream, and not one branch of it."""
        calls = self._get_layer_calls()
        if calls[0].output.dim() != 3:
            raise VerificationError("it has several residual streams for each token")
        if self._trace.lens.error is not None:
            return self._trace.lens.error
        description = "a decoder layer's output is not the next one's input"
        errors = [
            validate_close(call.output, next_call.input, get_tolerance(call.output.dtype), description)
            for call, next_call in pairwise(calls)
        ]
        return max(errors, default=0.0)

    def _verify_lens(self) -> float:
        last_call = self._get_layer_calls()[-1]
        head_call = self._get_head_call()
        names = self._find_final_modules(last_call.module)
        # With one token per row, a module that mixes tokens fails the comparison.
        states = apply_final_modules(self._model, names, last_call.output.transpose(0, 1))
        states = states.transpose(0, 1).float().cpu()
        expected = head_call.input.float().cpu()
        input_scale = _round_constant(float((expected * states).sum() / states.square().sum()))
        description = "the lens at its last layer does not reproduce its output"
        error = validate_close(input_scale * states, expected, get_tolerance(head_call.output.dtype), description)
        self._trace.final_module_names = names
        self._trace.input_scale = input_scale
        return max(error, self._trace.head.error or 0.0)

    def _find_final_modules(self, last_layer: nn.Module) -> tuple[str, ...]:
        """Return the names of the outermost modules that ran on all tokens between `last_layer` and the head."""
        modules = [call.module for call in self._calls]
        head_index = modules.index(self._lm_head)
        head_containers = [call for call in self._calls[head_index + 1 :] if self._lm_head in call.module.modules()]
        names: list[str] = []
        for call in [*self._calls[modules.index(last_layer) + 1 : head_index], *head_containers]:
            is_per_token = isinstance(call.output, Tensor) and call.output.shape[:2] == self._input_ids.shape
            if is_per_token and self._layers not in call.module.modules():
                # A module returns after its children, and replaces them.
                names = [*(name for name in names if not name.startswith(f"{call.name}.")), call.name]
        return tuple(names)


def _round_constant(value: float) -> float:
    """Remove float32 rounding from a measured constant that has few digits.

    >>> _round_constant(0.99999994), _round_constant(1 / 3)
    (1.0, 0.3333333333333333)
    """
    rounded = float(f"{value:.4g}")
    return rounded if abs(rounded - value) <= 1e-6 * abs(value) else value
