"""Measures which sequences can share a batch of `generate`. In some models, padding or other rows change the logits."""

from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlmech.distributed.zero3_parameters import disable_zero3_init
from rlmech.generation.transformers_generate import run_generate
from rlmech.models.hardware import use_ieee_float32
from rlmech.models.random_models import ROPE_THRESHOLD, build_random_model
from rlmech.models.runner import ModelRunner
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

DECODE_STEPS = 3
TOLERANCE = 1e-3  # in float32, relative to the standard deviation of the logits
TOKEN_IDS = range(4, 64)  # the lowest ids may be special tokens


class BatchingSupport(NamedTuple):
    """The batches in which each row has the logits that it has alone."""

    max_padded_width: int  # of a left-padded batch, including the generated tokens; 0 if padding has an effect
    supports_equal_lengths: bool


_support_cache: dict[tuple[type, str, torch.device], BatchingSupport] = {}


def get_batching_support(runner: ModelRunner) -> BatchingSupport:
    """Return the batches that the model of `runner` supports.

    Rounding in half precision can exceed the effect of padding, so this runs a small float32 model of the same config.
    """
    key = (type(runner.model), runner.model.config.to_json_string(use_diff=False), runner.device)
    if key not in _support_cache:
        try:
            # Other ranks may not run the check, so it must start no collective. TF32's rounding exceeds `TOLERANCE`.
            with disable_zero3_init(), use_ieee_float32():
                _support_cache[key] = _measure_batching_support(runner)
        except Exception:  # an unusual config may have no small model
            logger.debug("Padding is disabled, because the batching check raised an exception.", exc_info=True)
            _support_cache[key] = BatchingSupport(0, supports_equal_lengths=True)
    return _support_cache[key]


def _measure_batching_support(runner: ModelRunner) -> BatchingSupport:
    model = build_random_model(runner.model.config, model_class=type(runner.model)).to(runner.device)
    # Past LongRoPE's threshold, the longest row sets every row's frequencies.
    max_length = min(ROPE_THRESHOLD + 8, ModelRunner(model).long_rope_threshold) - DECODE_STEPS
    if _is_batch_invariant(model, [2, max_length * 2 // 3, max_length]):
        return BatchingSupport(runner.long_rope_threshold, supports_equal_lengths=True)
    return BatchingSupport(0, supports_equal_lengths=_is_batch_invariant(model, [max_length] * 2))


def _is_batch_invariant(model: PreTrainedModel, lengths: list[int]) -> bool:
    """Return whether the first two of random sequences with `lengths` have the same logits in a batch as alone."""
    rng = Random(0)
    sequences = [rng.choices(TOKEN_IDS, k=length) for length in lengths]
    expected = torch.cat([_compute_decode_logits(model, [ids]) for ids in sequences[:2]])
    try:
        actual = _compute_decode_logits(model, sequences)[:2]
    except Exception:  # some models reject a batch or its padding
        return False
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.std())


def _compute_decode_logits(model: PreTrainedModel, sequences: list[list[int]]) -> Tensor:
    """Return the logits of a fixed continuation of `sequences`, shape (batch_size, DECODE_STEPS, vocab_size)."""
    step_logits: list[Tensor] = []

    def record_logits(logits: Tensor) -> list[int]:
        step_logits.append(logits.clone())
        return [TOKEN_IDS[len(step_logits)]] * len(sequences)

    with torch.autocast(model.device.type, enabled=False):
        run_generate(model, sequences, record_logits, max_steps=DECODE_STEPS, device=model.device)
    return torch.stack(step_logits, dim=1)
