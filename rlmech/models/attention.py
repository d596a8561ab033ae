"""An attention implementation for packed batches, registered with transformers' attention interface.

The model receives one flat sequence of tokens, since every other layer treats each token independently. A
`BatchLayout` is passed through `forward`, and tells the attention function which tokens belong to which sequence.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlmech.errors import UserError

ATTENTION_IMPLEMENTATION = "rlmech"
KNOWN_TENSOR_ARGUMENTS = {"position_ids", "s_aux"}
QUERY_CHUNK_SIZE = 256
# On a CPU, matrix multiplications use its bfloat16 instructions and SDPA does not. They are faster within these limits.
MIN_EAGER_QUERIES = 17
MAX_EAGER_KEYS = 512
# cuDNN's backend is excluded: it builds and caches a graph for each shape, and nearly every call has a new shape.
GPU_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(slots=True, kw_only=True)
class Attention:
    """The attention settings of one decoder layer, and the kernels that apply them.

    Queries, keys and values have shape (batch_size, num_heads, length, head_dim). With grouped-query attention, keys
    and values have fewer heads.
    """

    layer_index: int
    scale: float
    sliding_window: int | None
    softcap: float | None
    dropout: float
    sinks: Tensor | None = None  # one extra score for each query head, whose weight is dropped, shape (num_heads,)

    @property
    def _supports_sdpa(self) -> bool:
        return self.softcap is None and self.sinks is None

    def compute_causal(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute causal attention for queries at the last positions of `key`, in memory linear in the length."""
        if query.size(2) <= QUERY_CHUNK_SIZE:
            return self._compute_causal_chunk(query, key, value)
        length = key.size(2)
        past_length = length - query.size(2)
        window = self.sliding_window or length
        if self._supports_sdpa and length <= window:
            padded_query = F.pad(query, (0, 0, past_length, 0))
            return self._compute_sdpa(padded_query, key, value, is_causal=True)[:, :, past_length:]
        outputs = []
        for start, chunk in zip(
            range(past_length, length, QUERY_CHUNK_SIZE), query.split(QUERY_CHUNK_SIZE, dim=2), strict=True
        ):
            visible = slice(max(0, start - window + 1), start + QUERY_CHUNK_SIZE)
            inputs = (chunk, key[:, :, visible], value[:, :, visible])
            outputs.append(checkpoint(self._compute_causal_chunk, *inputs, use_reentrant=False))
        return torch.cat(outputs, dim=2)

    def compute_masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Compute attention to the keys where the boolean `mask`, of shape (..., num_queries, num_keys), is true."""
        is_cpu_bfloat16 = query.is_cpu and value.dtype == torch.bfloat16
        is_eager_faster = is_cpu_bfloat16 and query.size(2) >= MIN_EAGER_QUERIES and key.size(2) <= MAX_EAGER_KEYS
        if self._supports_sdpa and not is_eager_faster:
            return self._compute_sdpa(query, key, value, attn_mask=mask)
        # The query heads that share a key head are folded into its queries.
        grouped_shape = (len(query), key.size(1), -1)
        query_shape = query.shape[:3]
        scores = (query.reshape(*grouped_shape, query.size(3)) @ key.mT).view(*query_shape, -1)
        scores = self.apply_softcap(scores * self.scale).masked_fill_(~mask, torch.finfo(scores.dtype).min)
        weights = F.dropout(self._compute_weights(scores), self.dropout).view(*grouped_shape, key.size(2))
        return (weights @ value).view(*query_shape, -1)

    def compute_with_shared_prefix(
        self, query: Tensor, prefix: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        """Like `compute_masked`, where every sequence also attends to one `prefix`, which is read from memory once.

        `prefix` holds keys and values, with shape (2, num_heads, prefix_length, head_dim).
        """
        query = query * self.scale
        suffix_scores = self.apply_softcap(query @ key.mT).masked_fill_(~mask, -torch.inf)
        prefix_scores = self.apply_softcap(_multiply_by_shared(query, prefix[0].mT))
        weights = self._compute_weights(torch.cat([prefix_scores, suffix_scores], dim=-1))
        prefix_weights, suffix_weights = weights.split([prefix.size(2), key.size(2)], dim=-1)
        return _multiply_by_shared(prefix_weights, prefix[1]) + suffix_weights @ value

    def apply_softcap(self, scores: Tensor) -> Tensor:
        """Apply the layer's soft cap to attention `scores`, if it has one."""
        return scores if self.softcap is None else self.softcap * torch.tanh(scores / self.softcap)

    def compute_visibility_mask(self, distance: Tensor) -> Tensor:
        """Return whether a query attends to a key that is `distance` positions before it."""
        if self.sliding_window is None:
            return distance >= 0
        return (distance >= 0) & (distance < self.sliding_window)

    def _compute_weights(self, scores: Tensor) -> Tensor:
        """Normalize `scores` of shape (batch_size, num_heads, num_queries, num_keys).

        A decoding step folds the query heads that share a key head into `num_queries`.
        """
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype).view(scores.size(1), -1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1].contiguous()

    def _compute_causal_chunk(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        positions = torch.arange(key.size(2), device=key.device)
        mask = self.compute_visibility_mask(positions[-query.size(2) :, None] - positions)
        return self.compute_masked(query, key, value, mask)

    def _compute_sdpa(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        options |= {"dropout_p": self.dropout, "scale": self.scale}
        if query.is_cpu:
            return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
        with sdpa_kernel(GPU_SDPA_BACKENDS):  # the backend that accepts a mask does not accept grouped heads
            return F.scaled_dot_product_attention(query, *_repeat_kv_heads(query, key, value), **options)


class BatchLayout(Protocol):
    """A flat sequence of tokens, and the rule by which they attend to each other."""

    ids: Tensor  # (num_tokens,)
    positions: Tensor  # (num_tokens,)

    def compute_attention(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute one layer's attention. The inputs and the result have shape (num_tokens, num_heads, head_dim)."""


def _multiply_by_shared(batched: Tensor, shared: Tensor) -> Tensor:
    """Compute (batch_size, num_heads, m, k) @ (num_heads, k, n) with one multiplication per head."""
    product = batched.transpose(0, 1).flatten(1, 2) @ shared
    return product.unflatten(1, (batched.size(0), batched.size(2))).transpose(0, 1)


def _repeat_kv_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group_size = query.size(1) // key.size(1)
    if group_size == 1:
        return key, value
    return key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)


def create_attention(layer_index: int, query: Tensor, kwargs: dict[str, Any]) -> Attention:
    """Return the settings in the `kwargs` of a call of transformers' attention interface."""
    return Attention(
        layer_index=layer_index,
        scale=kwargs.get("scaling") or query.size(-1) ** -0.5,
        sliding_window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
        sinks=kwargs.get("s_aux"),
    )


def _validate_packed_arguments(module: nn.Module, mask: Tensor | None, kwargs: dict[str, Any]) -> None:
    """Reject an attention call with an input that a layout would ignore, such as a position bias."""
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor) and name not in KNOWN_TENSOR_ARGUMENTS]
    if mask is not None and mask.numel() > 1:
        names.append("a mask of its own")
    if names or not hasattr(module, "layer_idx"):
        raise UserError(f"the packed backend cannot run attention with {', '.join(names) or 'no layer index'}")


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    token_layout: BatchLayout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface. Some models pass `attention_mask` by keyword."""
    mask = attention_mask
    attention = create_attention(getattr(module, "layer_idx", 0), query, kwargs)
    if token_layout is not None:
        _validate_packed_arguments(module, mask, kwargs)
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        return token_layout.compute_attention(attention, query, key, value)[None].contiguous(), None

    # A call without a layout, such as from `generate` during a training step, gets standard attention.
    if attention.softcap is None and attention.sinks is None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    query_length = query.size(2)
    if mask is None and query_length > 1:
        output = attention.compute_causal(query, key[:, :, :query_length], value[:, :, :query_length])
    else:
        mask = query.new_ones(1, 1, dtype=torch.bool) if mask is None else mask
        output = attention.compute_masked(query, key, value, mask)
    return output.transpose(1, 2), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, sdpa_mask)
