"""Compares each of rlmech's signals with its reference."""

import math
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout, Step
from rlmech.signals import (
    Entropy,
    HeadEntropy,
    Hidden,
    LensDivergence,
    LogProb,
    Signal,
    StepAttention,
    compute_signals,
    get_unsupported_reason,
)

from .models import build_tokenizer
from .references import Reference
from .workers import format_error

SIGNAL_NAMES = ("LogProb", "Entropy", "Hidden", "LensDivergence", "HeadEntropy", "StepAttention")
# Both are in one batch and longer than a sliding window, and only the first is longer than a RoPE limit.
PROMPT_AND_RESPONSE_LENGTHS = ((12, 28), (5, 14))
TOLERANCE = 1e-4  # relative to the largest reference value
MIN_SCALE = 0.01  # below it, a divergence's float32 rounding exceeds the tolerance

ReferenceFunction = Callable[[Reference], Tensor]


def check_signals(model: PreTrainedModel) -> dict[str, dict[str, Any]]:
    """Return the `status` of each signal on the model's current backend, with its `error` or `reason`.

    The status is "verified" or "wrong" after a comparison, "rejected" if rlmech declines to compute the signal,
    "crashed" if it raises while computing it, and "unchecked" if the reference cannot be computed.
    """
    rollouts = [_build_rollout(model, *lengths) for lengths in PROMPT_AND_RESPONSE_LENGTHS]
    get_references = cache(lambda: [Reference(model, rollout.prompt_ids, rollout.ids) for rollout in rollouts])
    results = {}
    for name, cases in _list_cases(model):
        reasons = {signal: get_unsupported_reason(model, signal) for signal in cases}
        if supported := {signal: function for signal, function in cases.items() if reasons[signal] is None}:
            results[name] = _compare_signals(model, rollouts, get_references, supported)
        else:
            results[name] = {"status": "rejected", "reason": next(iter(reasons.values()))}
    return results


def _build_rollout(model: PreTrainedModel, prompt_length: int, response_length: int) -> Rollout:
    generator = torch.Generator().manual_seed(prompt_length)
    ids = torch.randint(8, 200, (prompt_length + response_length,), generator=generator).tolist()
    rollout = Rollout(ids[:prompt_length], ids[prompt_length:], build_tokenizer(model))
    rollout.steps = [Step(0, response_length // 2, ""), Step(response_length // 2, response_length, "")]
    return rollout


def _list_cases(model: PreTrainedModel) -> Iterator[tuple[str, dict[Signal, ReferenceFunction]]]:
    """Yield each name of `SIGNAL_NAMES` with its instances for every layer, and their reference functions."""
    layers = range(max(1, len(ModelRunner(model).layers)) + 1)
    yield "LogProb", {LogProb(): Reference.get_token_log_probs}
    yield "Entropy", {Entropy(): Reference.compute_entropy}
    yield "Hidden", {Hidden(layer): partial(Reference.get_hidden_states, layer=layer) for layer in layers[:-1]}
    yield (
        "LensDivergence",
        {
            LensDivergence((layer,), "jsd"): partial(Reference.compute_lens_divergence, layer=layer)
            for layer in layers[:-1]
        },
    )
    yield "HeadEntropy", {HeadEntropy(): Reference.compute_head_entropy}
    yield (
        "StepAttention",
        {StepAttention((layer,)): partial(Reference.compute_step_attention, layer=layer) for layer in layers[1:]},
    )


def _compare_signals(
    model: PreTrainedModel,
    rollouts: list[Rollout],
    get_references: Callable[[], list[Reference]],
    cases: dict[Signal, ReferenceFunction],
) -> dict[str, Any]:
    status = "crashed"
    try:
        values = compute_signals(model, rollouts, cases)
        status = "unchecked"
        errors = [
            _compute_relative_error(actual[signal], compute_expected(reference))
            for actual, reference in zip(values, get_references(), strict=True)
            for signal, compute_expected in cases.items()
        ]
    except Exception as error:
        traceback.print_exc()
        return {"status": status, "reason": format_error(error)}
    if max(errors) <= TOLERANCE:
        return {"status": "verified", "error": max(errors)}
    if math.isinf(max(errors)):
        return {"status": "wrong", "reason": "Its shape differs from the reference's, or a value is not finite."}
    return {"status": "wrong", "reason": f"It differs from the reference by {max(errors):.1g}."}


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not (actual.isfinite().all() and expected.isfinite().all()):
        return float("inf")
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=MIN_SCALE))
