"""Determines which signals a model supports, by comparing them with its own outputs on a short input.

Each comparison runs once per model. Under ZeRO-3, call these functions on all ranks or inside `gather_for_inference`.
"""

from collections.abc import Iterable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.compat.transformers_attention import (
    AttentionCall,
    observe_attention_calls,
    override_attention_implementation,
)
from rlmech.errors import UserError
from rlmech.models.runner import ModelRunner
from rlmech.models.structure import compute_model_logits
from rlmech.models.tracing import (
    TRACE_LENGTH,
    Verification,
    VerificationError,
    build_trace_ids,
    run_verification,
    validate_close,
)
from rlmech.models.zero3_inference import gather_for_inference
from rlmech.signals.attention import compute_score_chunks, compute_weights, unpack_attention_call
from rlmech.signals.types import (
    Entropy,
    HeadEntropy,
    Hidden,
    LensDivergence,
    LogProb,
    Signal,
    StepAttention,
    resolve_signal_layers,
)

DEFAULT_SIGNALS = (LogProb(), Entropy(), Hidden(0), LensDivergence(), HeadEntropy(), StepAttention())
HALF_PRECISION_PADDING_TOLERANCE = 0.1  # kernels round differently for each shape, in every layer

_attention_layers: WeakKeyDictionary[nn.Module, list[tuple[Verification, int]]] = WeakKeyDictionary()
_padding_verifications: WeakKeyDictionary[nn.Module, Verification] = WeakKeyDictionary()


def validate_signals(model: PreTrainedModel, signals: Iterable[Signal]) -> None:
    """Raise a `UserError` that names the first of `signals` which cannot be computed or verified for `model`."""
    for signal in signals:
        if reason := get_unsupported_reason(model, signal):
            raise UserError(
                f"The signal {type(signal).__name__} is not available for this {model.config.model_type!r} model: "
                f"{reason}. `rlmech check-model` lists the signals that are."
            )


def get_unsupported_reason(model: PreTrainedModel, signal: Signal) -> str | None:
    """Return why `model` does not support `signal`, or None. An invalid `signal` raises a `UserError`."""
    return _verify_signal(ModelRunner(model), signal).reason


def get_signal_support(model: PreTrainedModel) -> dict[str, Verification]:
    """Return the verification of each type of signal at its default layers, by the name of the type."""
    runner = ModelRunner(model)
    return {type(signal).__name__: _verify_signal(runner, signal) for signal in DEFAULT_SIGNALS}


def _verify_signal(runner: ModelRunner, signal: Signal) -> Verification:
    if isinstance(signal, LogProb | Entropy):
        return Verification(runner.trace.head.error)  # without a verified head, they use the model's own logits
    if not runner.layers or runner.trace.has_later_layers:
        return runner.trace.hidden_states
    resolve_signal_layers(signal, len(runner.layers))
    match signal:
        case LensDivergence():
            return runner.trace.lens
        case Hidden():
            return runner.trace.hidden_states
        case StepAttention():
            return _verify_attention(runner, signal.resolve_layers(len(runner.layers)))
    verification = _verify_attention(runner, range(1, len(runner.layers) + 1))
    if verification.is_supported and len({head_count for _, head_count in _attention_layers[runner.model]}) > 1:
        return Verification(reason="its layers have different numbers of attention heads")
    return verification


def _verify_attention(runner: ModelRunner, layers: Iterable[int]) -> Verification:
    """Return the verification of the attention weights in `layers`, which are counted from 1."""
    if runner.model not in _attention_layers:
        _attention_layers[runner.model] = _verify_attention_layers(runner)
    verifications = {layer: _attention_layers[runner.model][layer - 1][0] for layer in layers}
    for layer, verification in verifications.items():
        if not verification.is_supported:
            return Verification(reason=f"in layer {layer}, {verification.reason}")
    return Verification(max(verification.error or 0.0 for verification in verifications.values()))


def _verify_attention_layers(runner: ModelRunner) -> list[tuple[Verification, int]]:
    """Return each decoder layer's verification and its number of query heads."""
    layer_types = getattr(runner.config, "layer_types", None) or []
    results = []
    for index, call_count in enumerate(runner.trace.attention_call_counts):
        layer_type = f" ({layer_types[index]})" if index < len(layer_types) else ""
        reason = f"the attention is computed in {call_count} parts"
        if not call_count:
            reason = f"no softmax attention goes through transformers' attention interface{layer_type}"
        results.append((Verification(reason=reason), 0))

    def verify_call(index: int, call: AttentionCall) -> None:  # during the call, while ZeRO-3 has the sinks gathered
        if runner.trace.attention_call_counts[index] == 1:
            results[index] = run_verification(partial(_compare_with_eager_weights, index, call)), call.query.size(1)

    if any(runner.trace.attention_call_counts):
        with (
            gather_for_inference(runner.model),
            runner.disable_training(),
            torch.random.fork_rng(devices=[]),
            override_attention_implementation(runner.config, "eager"),
            observe_attention_calls(runner.layers, verify_call),
        ):
            compute_model_logits(runner.model, build_trace_ids(runner.model))
    return results


def _compare_with_eager_weights(layer_index: int, call: AttentionCall) -> float:
    """Compare the weights that the signals use with those of the model's eager function, both in float32."""
    if call.key.size(2) != TRACE_LENGTH or call.query.shape[::2] != (1, TRACE_LENGTH):
        raise VerificationError("the attention does not have one query and one key for each token")
    with torch.autocast(call.query.device.type, enabled=False):
        inputs = (call.query.float(), call.key.float(), call.value.float())
        expected = call.eager_function(call.module, *inputs, call.mask, **call.kwargs)[1][0]
        actual = torch.zeros_like(expected, dtype=torch.float32)
        for chunk in compute_score_chunks(*unpack_attention_call(layer_index, call, 0, TRACE_LENGTH)):
            actual[chunk.heads, chunk.queries, chunk.keys] = compute_weights(chunk.scores, chunk.sinks)
    description = "the queries and keys do not give the model's attention weights"
    return validate_close(actual, expected, _get_float32_tolerance(expected), description)


def _get_float32_tolerance(values: Tensor) -> float:
    """Return the tolerance between two float32 kernels. With TensorFloat-32, a GPU keeps 10 bits of their inputs."""
    return 1e-2 if values.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else 2e-4


def is_padding_invariant(runner: ModelRunner) -> bool:
    """Return whether the model's outputs for a sequence are the same alone and in a right-padded batch."""
    if runner.model not in _padding_verifications:
        with gather_for_inference(runner.model), runner.disable_training(), torch.random.fork_rng(devices=[]):
            _padding_verifications[runner.model] = run_verification(partial(_compare_with_padded_batch, runner))
    return _padding_verifications[runner.model].is_supported


def _compare_with_padded_batch(runner: ModelRunner) -> float:
    input_ids = build_trace_ids(runner.model)
    length = TRACE_LENGTH // 2
    batch = torch.cat([input_ids.flip(1), input_ids])
    attention_mask = torch.ones_like(batch)
    attention_mask[1, length:] = 0
    actual = compute_model_logits(runner.model, batch * attention_mask, attention_mask)[1:, :length]
    expected = compute_model_logits(runner.model, input_ids[:, :length])
    is_half_precision = runner.dtype.itemsize == 2 or torch.is_autocast_enabled(runner.device.type)
    tolerance = HALF_PRECISION_PADDING_TOLERANCE if is_half_precision else _get_float32_tolerance(expected)
    return validate_close(actual, expected, tolerance, "padding changes its logits")
