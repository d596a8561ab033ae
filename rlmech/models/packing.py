"""Packs sequences into a prefix tree, so that there is no padding and a shared prefix is computed once."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlmech.models.attention import Attention

BATCH_TOKENS = 8192
ROOT_NODE = -1


class PackedBatch:
    """A `BatchLayout` with one node for each distinct prefix of `sequences`, so that a group's prompt occurs once.

    Without `share_prefixes`, every token of every sequence is a node.

    Attributes:
        ids: Each node's token id, shape (num_nodes,).
        positions: Each node's position in its sequences, shape (num_nodes,).
        parents: The index of each node's preceding node, or `ROOT_NODE`, shape (num_nodes,).
        paths: The node indices of each sequence.

    >>> batch = PackedBatch([[7, 8, 1], [7, 8, 2, 3]], torch.device("cpu"))
    >>> batch.ids, batch.positions
    (tensor([7, 8, 1, 2, 3]), tensor([0, 1, 2, 2, 3]))
    >>> batch.paths
    [tensor([0, 1, 2]), tensor([0, 1, 3, 4])]
    """

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device, share_prefixes: bool = True) -> None:
        node_by_parent_and_token: dict[tuple[int, int], int] = {}
        nodes: list[tuple[int, int, int]] = []  # (token, position, parent)
        flat_paths = []
        self._new_node_counts = []  # of each sequence
        for sequence in sequences:
            previous_node_count = len(nodes)
            parent = ROOT_NODE
            if not share_prefixes:
                node_by_parent_and_token.clear()
            for position, token in enumerate(sequence):
                node = node_by_parent_and_token.setdefault((parent, token), len(nodes))
                if node == len(nodes):
                    nodes.append((token, position, parent))
                flat_paths.append(node)
                parent = node
            self._new_node_counts.append(len(nodes) - previous_node_count)
        self.ids, self.positions, self.parents = torch.tensor(nodes, device=device).T.contiguous()
        self._flat_paths = torch.tensor(flat_paths, device=device)
        self._lengths = [len(sequence) for sequence in sequences]
        self.paths = list(self._flat_paths.split(self._lengths))

    def unpack_sequences(self, values: Tensor) -> Sequence[Tensor]:
        """Convert `values` (num_nodes, num_heads, head_dim) to one (1, num_heads, length, head_dim) per sequence."""
        return values.index_select(0, self._flat_paths)[None].transpose(1, 2).split(self._lengths, dim=2)

    def compute_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute causal attention. The nodes that a sequence added are its suffix, and attend to all of it."""
        queries = query[None].transpose(1, 2).split(self._new_node_counts, dim=2)
        outputs = [
            attention.compute_causal(new_queries, keys, values)[0].transpose(0, 1)
            for new_queries, keys, values in zip(
                queries, self.unpack_sequences(key), self.unpack_sequences(value), strict=True
            )
            if new_queries.size(2)
        ]
        return torch.cat(outputs)

    def select_suffixes(self, starts: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Return the distinct nodes from each sequence's index in `starts` on, and each suffix's indices into them."""
        suffixes = [path[start:] for path, start in zip(self.paths, starts, strict=True)]
        nodes, indices = torch.cat(suffixes).unique(return_inverse=True)
        return nodes, list(indices.split([len(suffix) for suffix in suffixes]))


def batch_by_token_count(lengths: Sequence[int], max_tokens: int = BATCH_TOKENS) -> Iterator[slice]:
    """Yield consecutive slices of `lengths` that sum to at most `max_tokens`. A longer sequence is its own batch.

    >>> list(batch_by_token_count([2, 3, 9, 1], max_tokens=6))
    [slice(0, 2, None), slice(2, 3, None), slice(3, 4, None)]
    """
    start = 0
    token_count = 0
    for index, length in enumerate(lengths):
        if index > start and token_count + length > max_tokens:
            yield slice(start, index)
            start = index
            token_count = 0
        token_count += length
    if lengths:
        yield slice(start, len(lengths))
