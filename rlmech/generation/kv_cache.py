"""The KV cache, and the batch layouts that fill it: prefill, extend and decode."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlmech.models.attention import Attention
from rlmech.models.packing import PackedBatch

# On a CPU, shared-prefix attention must avoid reading this many cached tokens to outweigh its extra kernel calls.
MIN_SHARED_PREFIX_SAVINGS = 768


def get_common_prefix_length(sequences: Sequence[list[int]]) -> int:
    """Return the number of leading tokens that all `sequences` have in common."""
    first = min(sequences)
    last = max(sequences)
    for index, (first_token, last_token) in enumerate(zip(first, last, strict=False)):
        if first_token != last_token:
            return index
    return len(first)


@dataclass
class SequenceKVCache:
    """The keys and values of the sequence `ids`, stored outside a `KVCache`."""

    ids: list[int] = field(default_factory=list)
    layers: dict[int, Tensor] = field(default_factory=dict)  # each (2, num_heads, length, head_dim)

    def get_reusable_prefix(self, sequence: list[int]) -> SequenceKVCache:
        """Return a view of the longest prefix that matches `sequence` and leaves at least one token to compute."""
        length = get_common_prefix_length([self.ids, sequence[:-1]])
        return SequenceKVCache(self.ids[:length], {index: layer[:, :, :length] for index, layer in self.layers.items()})


class KVCache:
    """Preallocated keys and values: `slot_count` sequences of up to `capacity` tokens.

    The running sequences occupy the first slots, so that attention reads them as one view.
    """

    def __init__(self) -> None:
        self.slot_count = 0
        self.capacity = 0
        self._layers: dict[int, Tensor] = {}

    def get_layer(self, index: int, template: Tensor) -> Tensor:
        """Return the keys and values of the layer at `index`, shape (2, slot_count, num_heads, capacity, head_dim).

        They are allocated on first use, with the dtype and device of `template` (num_tokens, num_heads, head_dim).
        """
        if index not in self._layers:
            _, num_heads, head_dim = template.shape
            self._layers[index] = template.new_zeros(2, self.slot_count, num_heads, self.capacity, head_dim)
        return self._layers[index]

    def resize(self, slot_count: int, capacity: int) -> None:
        """Reallocate the cache one layer at a time, and keep the entries that fit."""
        kept_slots = min(slot_count, self.slot_count)
        kept_length = min(capacity, self.capacity)
        self.slot_count = slot_count
        self.capacity = capacity
        for index in list(self._layers):
            old_layer = self._layers.pop(index)
            new_layer = self.get_layer(index, old_layer[0, :, :, 0])
            new_layer[:, :kept_slots, :, :kept_length] = old_layer[:, :kept_slots, :, :kept_length]

    @torch.inference_mode()  # the slots are inference tensors
    def copy_slot(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` tokens of the slot `source` to the slot `target`."""
        for layer in self._layers.values():
            layer[:, target, :, :length] = layer[:, source, :, :length]

    def export_slot(self, slot: int, ids: list[int]) -> SequenceKVCache:
        """Return a copy of the keys and values in `slot`, which starts with the tokens `ids`."""
        layers = {index: layer[:, slot, :, : len(ids)].clone() for index, layer in self._layers.items()}
        return SequenceKVCache(ids, layers)

    def import_slot(self, slot: int, sequence_cache: SequenceKVCache) -> None:
        """Copy `sequence_cache` into `slot`."""
        for index, layer in sequence_cache.layers.items():
            self._layers[index][:, slot, :, : len(sequence_cache.ids)] = layer


class PrefillBatch(PackedBatch):
    """A packed batch that stores the keys and values of its `sequences` in the slots from `first_slot` on."""

    def __init__(
        self, sequences: Sequence[Sequence[int]], device: torch.device, cache: KVCache, first_slot: int
    ) -> None:
        super().__init__(sequences, device)
        self._cache = cache
        self._first_slot = first_slot

    def compute_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for cached, packed in zip(self._cache.get_layer(attention.layer_index, value), (key, value), strict=True):
            for slot, sequence_states in enumerate(self.unpack_sequences(packed), self._first_slot):
                cached[slot, :, : sequence_states.size(2)] = sequence_states[0]
        return super().compute_attention(attention, query, key, value)


class ExtendBatch:
    """A `BatchLayout` of the tokens by which `sequences` extend their `prefix_caches`.

    Attributes:
        lengths: The number of new tokens of each sequence.
        caches: After the forward pass, the keys and values of each full sequence.
    """

    def __init__(
        self, sequences: Sequence[list[int]], prefix_caches: Sequence[SequenceKVCache], device: torch.device
    ) -> None:
        ids: list[int] = []
        positions: list[int] = []
        self.lengths: list[int] = []
        self.caches: list[SequenceKVCache] = []
        for sequence, prefix_cache in zip(sequences, prefix_caches, strict=True):
            prefix_length = len(prefix_cache.ids)
            ids += sequence[prefix_length:]
            positions += range(prefix_length, len(sequence))
            self.lengths.append(len(sequence) - prefix_length)
            self.caches.append(SequenceKVCache(list(sequence), dict(prefix_cache.layers)))
        self.ids, self.positions = torch.tensor([ids, positions], device=device)

    def compute_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query[None].transpose(1, 2).split(self.lengths, dim=2)
        new_entries = torch.stack([key.to(value.dtype), value]).transpose(1, 2).split(self.lengths, dim=2)
        outputs = []
        for cache, sequence_query, new_kv in zip(self.caches, queries, new_entries, strict=True):
            prefix_kv = cache.layers.get(attention.layer_index, new_kv[:, :, :0])
            full_kv = torch.cat([prefix_kv, new_kv], dim=2)
            cache.layers[attention.layer_index] = full_kv
            outputs.append(attention.compute_causal(sequence_query, full_kv[:1], full_kv[1:])[0].transpose(0, 1))
        return torch.cat(outputs)


class DecodeBatch:
    """A `BatchLayout` of one new token for each of the first slots of `cache`.

    Args:
        inputs: The tokens' ids and positions, shape (2, batch_size).
        position_range: A range that contains all positions.
        cache: The KV cache.
        shared_prefix_length: The number of leading tokens that all sequences have in common.
    """

    def __init__(self, inputs: Tensor, position_range: range, cache: KVCache, shared_prefix_length: int = 0) -> None:
        self.ids, self.positions = inputs
        self._cache = cache
        self._slots = torch.arange(len(self.ids), device=inputs.device)
        self._position_range = position_range
        saved_reads = shared_prefix_length * (len(self.ids) - 1)
        self._prefix_length = shared_prefix_length if inputs.is_cpu and saved_reads >= MIN_SHARED_PREFIX_SAVINGS else 0
        self._masks_by_window: dict[int | None, Tensor] = {}

    def compute_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cached = self._cache.get_layer(attention.layer_index, value)
        cached[:, self._slots, :, self.positions] = torch.stack([key.to(value.dtype), value], dim=1)
        end = self._position_range.stop
        window = attention.sliding_window or end
        prefix_length = self._prefix_length if end <= window else 0
        start = max(prefix_length, self._position_range.start - window + 1)
        mask = self._masks_by_window.get(attention.sliding_window)
        if mask is None:
            distance = self.positions[:, None] - torch.arange(start, end, device=key.device)
            mask = attention.compute_visibility_mask(distance)[:, None, None]
            self._masks_by_window[attention.sliding_window] = mask
        keys, values = cached[:, : len(query), :, start:end]
        # The query heads that share a key head are folded into its queries, so the cache is read once and not repeated.
        grouped_query = query.unflatten(1, (key.size(1), -1))
        if prefix_length:
            prefix = cached[:, 0, :, :prefix_length]
            return attention.compute_with_shared_prefix(grouped_query, prefix, keys, values, mask).flatten(1, 2)
        return attention.compute_masked(grouped_query, keys, values, mask).flatten(1, 2)
