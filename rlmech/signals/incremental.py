"""Computes signals for the new tokens of responses that are still being generated."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rlmech.generation.kv_cache import ExtendBatch, SequenceKVCache, get_common_prefix_length
from rlmech.models.attention import BatchLayout
from rlmech.models.fused_linear import FusedLinearLayers
from rlmech.models.packing import PackedBatch, batch_by_token_count
from rlmech.models.runner import ModelRunner
from rlmech.signals.lens import LogitLens
from rlmech.signals.types import Hidden, LogProb, SignalValues


class IncrementalSignalExtractor:
    """Computes the same values as `compute_signals`, from a snapshot of the model's weights.

    The `packed` backend extends a KV cache. The `transformers` backend reruns each sequence, and its caches are empty.
    """

    def __init__(self, runner: ModelRunner, signals: Sequence[Hidden | LogProb]) -> None:
        self._runner = runner
        self._fused_layers = FusedLinearLayers(runner.layers) if runner.backend == "packed" else None
        self._hidden_signals = [signal for signal in signals if isinstance(signal, Hidden)]
        self._lm_head_signals = [signal for signal in signals if not isinstance(signal, Hidden)]
        self._lens = LogitLens(runner) if self._lm_head_signals else None

    def compute_prefix_cache(self, prompts: Sequence[list[int]]) -> SequenceKVCache:
        """Return the KV cache of the common prefix of `prompts`."""
        prefix = prompts[0][: get_common_prefix_length(prompts)]
        if not prefix or self._fused_layers is None:
            return SequenceKVCache()
        _, caches = self.compute_signals([prefix], [len(prefix)], [SequenceKVCache()])
        return caches[0]

    def compute_signals(
        self, sequences: Sequence[list[int]], starts: Sequence[int], caches: Sequence[SequenceKVCache]
    ) -> tuple[list[SignalValues], list[SequenceKVCache]]:
        """Compute the signals of each sequence's new tokens.

        Args:
            sequences: The token ids of each prompt and its response so far.
            starts: The index of the first new token in each sequence.
            caches: Each sequence's cache from an earlier call. Only the prefix that still matches is used.

        Returns:
            The signal values of each sequence's new tokens, and its cache for the next call.
        """
        if self._fused_layers is None:
            return self._compute_without_cache(sequences, starts), list(caches)
        prefix_caches = [
            cache.get_reusable_prefix(ids[:start]) for ids, start, cache in zip(sequences, starts, caches, strict=True)
        ]
        uncached_lengths = [len(ids) - len(cache.ids) for ids, cache in zip(sequences, prefix_caches, strict=True)]
        new_token_counts = [len(ids) - start for ids, start in zip(sequences, starts, strict=True)]
        values = []
        extended_caches = []
        for indices in batch_by_token_count(uncached_lengths):
            batch = ExtendBatch(sequences[indices], prefix_caches[indices], self._runner.device)
            ends_and_counts = zip(accumulate(batch.lengths), new_token_counts[indices], strict=True)
            new_indices = [torch.arange(end - count, end) for end, count in ends_and_counts]
            with self._runner.disable_training(), self._fused_layers.install_forwards():
                values += self._compute_batch_signals(batch, new_indices, torch.cat(new_indices) - 1)
            extended_caches += batch.caches
        return values, extended_caches

    def _compute_without_cache(self, sequences: Sequence[list[int]], starts: Sequence[int]) -> list[SignalValues]:
        values = []
        for indices in batch_by_token_count([len(ids) for ids in sequences]):
            batch = PackedBatch(sequences[indices], self._runner.device)
            new_indices = [path[start:] for path, start in zip(batch.paths, starts[indices], strict=True)]
            with self._runner.disable_training():
                values += self._compute_batch_signals(batch, new_indices, batch.parents[torch.cat(new_indices)])
        return values

    def _compute_batch_signals(
        self, batch: BatchLayout, new_indices: list[Tensor], parent_indices: Tensor
    ) -> list[SignalValues]:
        """Return the signal values of each sequence's tokens at `new_indices`, which `parent_indices` predict."""
        indices = torch.cat(new_indices)
        token_counts = [len(sequence_indices) for sequence_indices in new_indices]
        layers = [signal.layer for signal in self._hidden_signals]
        flat_values: SignalValues = {}
        if self._lens:
            final_states, hidden_states = self._runner(batch, layers)
            if len(indices):
                flat_values |= self._lens(self._lm_head_signals, final_states[parent_indices], {}, batch.ids[indices])
        else:
            hidden_states = self._runner.compute_hidden_states(batch, layers)
        flat_values |= {signal: hidden_states[signal.layer][indices] for signal in self._hidden_signals}
        split_values = {
            signal: values.to("cpu", torch.float32).split(token_counts) for signal, values in flat_values.items()
        }
        return [{signal: values[i] for signal, values in split_values.items()} for i in range(len(token_counts))]
