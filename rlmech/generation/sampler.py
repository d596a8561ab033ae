"""Samples tokens from logits, with the same distribution as transformers' `generate` for the same settings."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor

from rlmech.generation.request import GenerationRequest, SamplingParams, SequenceGroup

MAX_BLOCK_SIZE = 256
ALL_ROWS = slice(None)


def sample_next_tokens(logits: Tensor, groups: Sequence[SequenceGroup], sampling_params: SamplingParams) -> list[int]:
    """Sample one token for each request of each group, in order.

    Args:
        logits: float32, shape (num_groups, vocab_size). They are overwritten.
        groups: The requests that each row of `logits` belongs to.
        sampling_params: The sampling settings.
    """
    requests = [request for group in groups for request in group]
    group_indices: list[int] | slice = ALL_ROWS  # indexing with a slice makes no copy
    if len(requests) > len(groups):
        group_indices = [index for index, group in enumerate(groups) for _ in group]
    if sampling_params.repetition_penalty != 1:
        _apply_repetition_penalty(logits, groups, sampling_params.repetition_penalty)
    if sampling_params.temperature == 0:
        return logits.argmax(-1)[group_indices].tolist()
    if 0 < sampling_params.top_k < logits.size(1):
        logits.masked_fill_(logits < logits.topk(sampling_params.top_k).values[:, -1:], -torch.inf)
    probs = logits.div_(sampling_params.temperature).softmax(-1)
    if sampling_params.min_p:  # not renormalized, because top-p measures the probability mass before this filter
        probs *= probs >= sampling_params.min_p * probs.amax(-1, keepdim=True)
    return _sample_top_p(probs, group_indices, requests, sampling_params.top_p).tolist()


def _apply_repetition_penalty(logits: Tensor, groups: Sequence[SequenceGroup], penalty: float) -> None:
    for group_logits, group in zip(logits, groups, strict=True):
        previous_ids = torch.tensor(group[0].all_ids, device=logits.device)
        scores = group_logits[previous_ids]
        group_logits[previous_ids] = torch.where(scores < 0, scores * penalty, scores / penalty)


def _sample_top_p(
    probs: Tensor, row_indices: list[int] | slice, requests: Sequence[GenerationRequest], top_p: float
) -> Tensor:
    """Sample a token for each request from its row of `probs`, by inverting the CDF.

    Top-p needs no sort: a token outside the nucleus is rejected, and resampled from the more probable tokens.
    """
    quantiles = torch.tensor([[1 - request.rng.random()] for request in requests], device=probs.device)  # in (0, 1]
    # Choose a block and then a token in it, because a sum is several times as fast as a cumulative sum.
    blocks = probs.unflatten(1, (-1, gcd(probs.size(1), MAX_BLOCK_SIZE)))
    block_indices, block_quantiles = _invert_cdf(blocks.sum(-1)[row_indices], quantiles)
    selected_blocks = blocks[torch.arange(len(probs), device=probs.device)[row_indices], block_indices]
    offsets, _ = _invert_cdf(selected_blocks, block_quantiles)
    tokens = block_indices * blocks.size(2) + offsets
    if top_p < 1:
        probs = probs[row_indices]
        higher_probs = probs * (probs > probs.gather(1, tokens[:, None]))
        higher_mass = higher_probs.sum(-1)
        rejected = ((higher_mass >= top_p) & (higher_mass > 0)).nonzero().flatten().tolist()
        if rejected:
            tokens[rejected] = _sample_top_p(higher_probs[rejected], ALL_ROWS, [requests[i] for i in rejected], top_p)
    return tokens


def _invert_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Find the entry of each row of the unnormalized `weights` that contains a quantile.

    Args:
        weights: Shape (num_rows, num_entries).
        quantiles: In (0, 1], shape (num_rows, 1).

    Returns:
        The entries' indices, shape (num_rows,), and the quantiles within those entries, shape (num_rows, 1).
    """
    # A GPU's parallel cumulative sum may increase at a weight of zero.
    cdf = weights.cumsum(-1).masked_fill_(weights == 0, 0).cummax(-1).values
    thresholds = quantiles * cdf[:, -1:]
    indices = torch.searchsorted(cdf, thresholds)
    inner_quantiles = 1 - (cdf.gather(1, indices) - thresholds) / weights.gather(1, indices)
    return indices[:, 0], inner_quantiles.clamp(1e-7, 1)
