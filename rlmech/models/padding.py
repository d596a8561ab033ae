"""Converts a packed batch to the right-padded batch that a model's own forward pass takes, and its outputs back."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlmech.models.packing import PackedBatch


class PaddedBatch:
    """The sequences of `batch`, one per row. With right padding, a causal model's tokens never see the padding.

    Attributes:
        input_ids: Shape (num_sequences, max_length).
        attention_mask: 0 for padding, in the shape of `input_ids`.

    >>> batch = PaddedBatch(PackedBatch([[7, 8, 1], [7, 2]], torch.device("cpu")))
    >>> batch.input_ids.tolist(), batch.select_nodes(batch.input_ids)
    ([[7, 8, 1], [7, 2, 0]], tensor([7, 8, 1, 2]))
    """

    def __init__(self, batch: PackedBatch) -> None:
        nodes = pad_sequence(batch.paths, batch_first=True, padding_value=-1)
        is_token = nodes >= 0
        self.input_ids = batch.ids[nodes] * is_token
        self.attention_mask = is_token.long()
        rows = is_token.nonzero()[:, 0]
        self._rows = torch.empty_like(batch.ids).scatter_reduce_(0, nodes[is_token], rows, "amin", include_self=False)
        self._columns = batch.positions

    def select_nodes(self, values: Tensor) -> Tensor:
        """Convert `values` of shape (num_sequences, max_length, ...) to (num_nodes, ...)."""
        return values[self._rows.to(values.device), self._columns.to(values.device)]
