"""Computes attention statistics one chunk of queries at a time, without materializing an attention matrix.

They are computed in float32 from the queries and keys. The model's own attention output is unchanged.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from rlmech.compat.transformers_attention import AttentionCall, observe_attention_calls
from rlmech.errors import UserError
from rlmech.models.attention import Attention, create_attention
from rlmech.models.compilation import compile_if
from rlmech.models.hardware import compute_inner_products
from rlmech.models.packing import PackedBatch
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from rlmech.signals.types import HeadEntropy, Signal, SignalValues, StepAttention

CPU_CHUNK_ROWS = 192  # queries times heads: few enough for the CPU cache
GPU_CHUNK_SCORES = 2**26  # enough to saturate a GPU
MASKED_SCORE = -1e30  # finite, because it is multiplied by a weight of 0


class ScoreChunk(NamedTuple):
    """The attention scores of the query heads that share one key head, for a range of queries and their keys."""

    heads: slice
    queries: slice
    keys: slice
    scores: Tensor  # (num_heads, num_queries, num_keys)
    sinks: Tensor | None  # (num_heads,)


def compute_score_chunks(
    attention: Attention, query: Tensor, key: Tensor, mask: Tensor | None = None
) -> Iterator[ScoreChunk]:
    """Yield the masked attention scores, by range of queries and then by key head.

    Args:
        attention: The layer's settings.
        query: The queries at the last positions of `key`, shape (num_heads, num_queries, head_dim).
        key: Shape (num_key_heads, length, head_dim).
        mask: The model's own boolean or additive mask, shape (1 or num_heads, length, length). It applies on top of
            the causal mask and the sliding window.
    """
    group_size = len(query) // len(key)
    length = key.size(1)
    chunk_rows = CPU_CHUNK_ROWS if key.is_cpu else GPU_CHUNK_SCORES // length
    chunk_size = max(1, chunk_rows // group_size)
    window = attention.sliding_window or length
    positions = torch.arange(length, device=key.device)
    if key.is_cpu:
        key = key.float().contiguous()
    for start in range(length - query.size(1), length, chunk_size):
        end = min(start + chunk_size, length)
        key_start = max(0, start - window + 1)
        grouped_queries = query[:, start - length :][:, :chunk_size].reshape(len(key), -1, key.size(2))
        mask_start = start if end <= window else key_start  # only a sliding window masks keys before the chunk
        is_masked = ~attention.compute_visibility_mask(positions[start:end, None] - positions[mask_start:end])
        for key_head, (queries, keys) in enumerate(zip(grouped_queries, key[:, key_start:end], strict=True)):
            scores = attention.apply_softcap(compute_inner_products(queries, keys, attention.scale))
            scores = scores.view(group_size, end - start, -1)
            scores[..., mask_start - key_start :].masked_fill_(is_masked, MASKED_SCORE)
            heads = slice(key_head * group_size, (key_head + 1) * group_size)
            if mask is not None:
                _apply_mask(scores, mask.expand(len(query), -1, -1)[heads, start:end, key_start:end])
            sinks = None if attention.sinks is None else attention.sinks[heads].float()
            yield ScoreChunk(heads, slice(start, end), slice(key_start, end), scores, sinks)


def _apply_mask(scores: Tensor, mask: Tensor) -> None:
    if mask.is_floating_point():
        scores += mask
    scores.masked_fill_(~_is_visible(mask), MASKED_SCORE)


def _is_visible(mask: Tensor) -> Tensor:
    return mask > torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else mask


@compile_if(when=lambda scores: scores.is_cuda and scores.numel() >= GPU_CHUNK_SCORES // 64)
def reduce_scores(
    scores: Tensor, with_entropy: bool, with_weights: bool, sinks: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Reduce attention `scores` of shape (num_heads, num_queries, num_keys).

    With `sinks`, of shape (num_heads,), the weights of the keys sum to less than 1, as in the model's own attention.

    Returns:
        If `with_entropy`, −Σ p log p over the keys, shape (num_queries, num_heads). If `with_weights`, the attention
        weights summed over the heads, shape (num_queries, num_keys).
    """
    weights = compute_weights(scores, sinks)
    summed_weights = weights.sum(0) if with_weights else None
    if not with_entropy:
        return None, summed_weights
    if sinks is not None:
        return torch.special.entr(weights).sum(-1).T, summed_weights
    # log p = s − max s + log max p, so each row needs only one logarithm.
    mean_shifted_scores = (scores - scores.amax(-1, keepdim=True)).mul_(weights).sum(-1)
    return -(mean_shifted_scores + weights.amax(-1).log()).T, summed_weights


def compute_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Convert the `scores` and `sinks` of a `ScoreChunk` to attention weights, in the shape of `scores`."""
    if sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks[:, None, None])).exp()


def unpack_attention_call(
    layer_index: int, call: AttentionCall, row: int, length: int
) -> tuple[Attention, Tensor, Tensor, Tensor | None]:
    """Return the arguments of `compute_score_chunks` for the first `length` tokens in one `row` of a padded batch."""
    attention = create_attention(layer_index, call.query, call.kwargs)
    is_plain_mask = call.mask is None or isinstance(call.mask, Tensor)
    if call.key.size(2) != call.query.size(2) or not is_plain_mask:
        raise UserError(
            f"HeadEntropy and StepAttention cannot be computed in layer {layer_index + 1}, which does not have one key "
            "for each token and a tensor as its mask."
        )
    if "flash" not in (call.implementation or ""):  # the other implementations take any window or chunks from the mask
        attention.sliding_window = None
    mask = None
    if call.mask is not None and call.mask.dim() == 4:  # FlashAttention's 2-D mask only marks padding
        mask = call.mask.expand(len(call.query), -1, call.query.size(2), -1)[row, :, :length, :length]
    return attention, call.query[row, :, :length], call.key[row, :, :length], mask


class AttentionStatistics:
    """Accumulates the attention signals of one rollout, one decoder layer at a time."""

    def __init__(self, rollout: Rollout, signals: Sequence[Signal], num_layers: int, device: torch.device) -> None:
        self._entropy_signals = [signal for signal in signals if isinstance(signal, HeadEntropy)]
        self._layers_by_step_signal = {
            signal: set(signal.resolve_layers(num_layers)) for signal in signals if isinstance(signal, StepAttention)
        }
        self._prompt_length = len(rollout.prompt_ids)
        max_context = max((signal.context for signal in self._entropy_signals), default=0)
        self._first_query = max(0, self._prompt_length - max_context)
        self._layer_entropies: list[Tensor] = []  # each (num_queries, num_heads)
        self._visible_key_counts: list[Tensor] = []  # for each layer, (num_queries,)
        self._step_weights: dict[StepAttention, Tensor] = {}  # summed attention, (1 + num_steps, 1 + num_steps)
        if self._layers_by_step_signal:
            # The prompt is step 0 here, and is dropped from the result.
            step_lengths = [self._prompt_length, *(step.end - step.start for step in rollout.steps)]
            self._step_lengths = torch.tensor(step_lengths, device=device)
            self._step_by_position = torch.repeat_interleave(self._step_lengths)
            for signal in self._layers_by_step_signal:
                self._step_weights[signal] = torch.zeros(len(step_lengths), len(step_lengths), device=device)

    def needs_layer(self, layer_index: int) -> bool:
        """Return whether a signal depends on the attention of the decoder layer at `layer_index`."""
        step_layers = self._layers_by_step_signal.values()
        return bool(self._entropy_signals) or any(layer_index + 1 in layers for layers in step_layers)

    def add_layer(self, attention: Attention, query: Tensor, key: Tensor, mask: Tensor | None = None) -> None:
        """Add one layer's `query` and `key` of the prompt and the response, each (num_heads, length, head_dim)."""
        accumulators = [
            self._step_weights[signal]
            for signal, layers in self._layers_by_step_signal.items()
            if attention.layer_index + 1 in layers
        ]
        num_heads = len(query)
        length = key.size(1)
        entropy = query.new_empty(length, num_heads, dtype=torch.float32)
        summed_weights = torch.empty(0)
        for chunk in compute_score_chunks(attention, query[:, self._first_query :], key, mask):
            chunk_entropy, weights = reduce_scores(
                chunk.scores, bool(self._entropy_signals), bool(accumulators), chunk.sinks
            )
            if weights is not None:
                summed_weights = weights if chunk.heads.start == 0 else summed_weights.add_(weights)
                if chunk.heads.stop == num_heads:
                    self._accumulate_step_weights(accumulators, chunk, summed_weights, num_heads)
            if chunk_entropy is not None:
                entropy[chunk.queries, chunk.heads] = chunk_entropy
        if self._entropy_signals:
            self._layer_entropies.append(entropy[self._first_query :])
            if mask is None:
                key_counts = (torch.arange(length) + 1).clamp(max=attention.sliding_window or length)
            else:
                key_counts = _is_visible(mask[0]).tril().sum(-1).cpu()
            self._visible_key_counts.append(key_counts[self._first_query :])

    def _accumulate_step_weights(
        self, accumulators: list[Tensor], chunk: ScoreChunk, summed_weights: Tensor, num_heads: int
    ) -> None:
        key_steps = self._step_by_position[chunk.keys].expand_as(summed_weights)
        weights_by_key_step = summed_weights.new_zeros(len(summed_weights), len(self._step_lengths))
        weights_by_key_step.scatter_add_(1, key_steps, summed_weights)
        for accumulator in accumulators:
            accumulator.index_add_(0, self._step_by_position[chunk.queries], weights_by_key_step, alpha=1 / num_heads)

    def get_signal_values(self) -> SignalValues:
        """Return the values of the attention signals, after all layers were added."""
        values: SignalValues = {}
        for entropy_signal in self._entropy_signals:
            entropy = torch.stack(self._layer_entropies, dim=1).cpu()
            if entropy_signal.relative:
                entropy /= torch.stack(self._visible_key_counts, dim=1).clamp(min=2).log()[..., None]
            first_query = max(0, self._prompt_length - entropy_signal.context)
            values[entropy_signal] = entropy[first_query - self._first_query :]
        for step_signal, weights in self._step_weights.items():
            pair_counts = (self._step_lengths[:, None] * self._step_lengths).clamp(min=1)
            values[step_signal] = (weights / pair_counts / len(self._layers_by_step_signal[step_signal]))[1:, 1:].cpu()
        return values


class AttentionCaptureBatch(PackedBatch):
    """A packed batch of `rollouts` that also computes the attention signals among `signals`."""

    def __init__(self, rollouts: Sequence[Rollout], signals: Sequence[Signal], runner: ModelRunner) -> None:
        sequences = [rollout.prompt_ids + rollout.ids for rollout in rollouts]
        super().__init__(sequences, runner.device, share_prefixes=runner.backend == "packed")
        self._runner = runner
        self._has_attention_signals = any(isinstance(signal, HeadEntropy | StepAttention) for signal in signals)
        self._statistics = [
            AttentionStatistics(rollout, signals, len(runner.layers), runner.device) for rollout in rollouts
        ]

    def compute_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._statistics[0].needs_layer(attention.layer_index):
            with torch.autocast(query.device.type, enabled=False):
                for statistics, queries, keys in zip(
                    self._statistics, self.unpack_sequences(query), self.unpack_sequences(key), strict=True
                ):
                    statistics.add_layer(attention, queries[0], keys[0])
        return super().compute_attention(attention, query, key, value)

    def observe_attention(self) -> AbstractContextManager[None]:
        """Return the context for the forward pass. The transformers backend does not call `compute_attention`."""
        if self._runner.backend == "packed" or not self._has_attention_signals:
            return nullcontext()
        return observe_attention_calls(self._runner.layers, self._add_attention_call)

    def _add_attention_call(self, layer_index: int, call: AttentionCall) -> None:
        if self._statistics[0].needs_layer(layer_index):
            with torch.autocast(call.query.device.type, enabled=False):
                for row, (statistics, path) in enumerate(zip(self._statistics, self.paths, strict=True)):
                    statistics.add_layer(*unpack_attention_call(layer_index, call, row, len(path)))

    def get_attention_values(self) -> list[SignalValues]:
        """Return each rollout's attention signal values, after the forward pass."""
        return [statistics.get_signal_values() for statistics in self._statistics]
