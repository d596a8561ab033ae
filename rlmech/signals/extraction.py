"""Computes all requested signals in one forward pass."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch
from transformers import PreTrainedModel

from rlmech.errors import UserError
from rlmech.models.packing import BATCH_TOKENS, batch_by_token_count
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from rlmech.signals.attention import AttentionCaptureBatch
from rlmech.signals.lens import LogitLens
from rlmech.signals.support import is_padding_invariant, validate_signals
from rlmech.signals.types import Entropy, Hidden, LensDivergence, LogProb, Signal, SignalValues, resolve_signal_layers

LM_HEAD_SIGNAL_TYPES = (LogProb, Entropy, LensDivergence)


def compute_signals(
    model: PreTrainedModel, rollouts: Sequence[Rollout], signals: Iterable[Signal]
) -> list[SignalValues]:
    """Compute `signals` on the response of each rollout, without gradients or dropout.

    Args:
        model: The model to run.
        rollouts: The prompts and responses. Adjacent rollouts with the same prompt share its computation.
        signals: The signals to compute. Duplicates are computed once.

    Returns:
        The signal values of each rollout.

    Raises:
        UserError: If a signal cannot be computed or verified for `model`.
    """
    runner = ModelRunner(model)
    unique_signals = list(dict.fromkeys(signals))
    validate_signals(model, unique_signals)
    layers = {layer for signal in unique_signals for layer in resolve_signal_layers(signal, len(runner.layers))}
    lengths = [len(rollout.prompt_ids) + len(rollout.ids) for rollout in rollouts]
    if max(lengths, default=0) > runner.context_length:
        raise UserError(
            f"A prompt and its response have {max(lengths)} tokens, but the model's context length is "
            f"{runner.context_length}."
        )
    for index, rollout in enumerate(rollouts):
        if not rollout.prompt_ids:
            raise UserError(f"`rollouts[{index}].prompt_ids` is empty. Signals require at least 1 prompt token.")
    values = []
    with runner.disable_training():
        needs_lm_head = any(isinstance(signal, LM_HEAD_SIGNAL_TYPES) for signal in unique_signals)
        lens = LogitLens(runner) if needs_lm_head else None
        for batch in _split_into_batches(runner, lengths):
            values += _compute_batch_signals(runner, lens, rollouts[batch], unique_signals, layers)
    return values


def _split_into_batches(runner: ModelRunner, lengths: list[int]) -> Iterator[slice]:
    """Yield slices of `lengths` in which no sequence's signals depend on the other sequences."""
    start = 0
    # LongRoPE selects its frequencies by the longest sequence in a batch.
    for _, group in groupby(lengths, key=lambda length: length > runner.long_rope_threshold):
        group_lengths = list(group)
        if runner.backend == "packed":
            batches = batch_by_token_count(group_lengths)
        else:
            can_pad = len(group_lengths) > 1 and runner.trace.head.is_supported and is_padding_invariant(runner)
            batches = batch_by_token_count([max(group_lengths)] * len(group_lengths), BATCH_TOKENS if can_pad else 0)
        for batch in batches:
            yield slice(start + batch.start, start + batch.stop)
        start += len(group_lengths)


def _compute_batch_signals(
    runner: ModelRunner, lens: LogitLens | None, rollouts: Sequence[Rollout], signals: list[Signal], layers: set[int]
) -> list[SignalValues]:
    batch = AttentionCaptureBatch(rollouts, signals, runner)
    nodes, rollout_indices = batch.select_suffixes([len(rollout.prompt_ids) for rollout in rollouts])
    if layers and all(isinstance(signal, Hidden) for signal in signals):
        final_states = None
        hidden_states = runner.compute_hidden_states(batch, layers)
    else:
        with batch.observe_attention():
            final_states, hidden_states = runner(batch, layers)
    node_values: SignalValues = {
        signal: hidden_states[signal.layer][nodes] for signal in signals if isinstance(signal, Hidden)
    }
    if lens and final_states is not None:
        lm_head_signals = [signal for signal in signals if isinstance(signal, LM_HEAD_SIGNAL_TYPES)]
        parents = batch.parents[nodes]
        parent_states = {layer: hidden_states[layer][parents] for layer in layers}
        node_values |= lens(lm_head_signals, final_states[parents], parent_states, batch.ids[nodes])
    node_values = {signal: values.to("cpu", torch.float32) for signal, values in node_values.items()}
    return [
        {signal: values[indices.cpu()] for signal, values in node_values.items()} | attention_values
        for indices, attention_values in zip(rollout_indices, batch.get_attention_values(), strict=True)
    ]
