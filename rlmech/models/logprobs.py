"""Computes differentiable log-probabilities of sampled tokens, without materializing a full sequence's logits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.distributions import Categorical

from rlmech.compat.patching import override_attribute
from rlmech.compat.trl_forward import call_as_forward
from rlmech.models.compilation import compile_if
from rlmech.models.hardware import get_logits_chunk_size
from rlmech.models.packing import PackedBatch
from rlmech.models.runner import ModelRunner, apply_softcap

MIN_COMPILED_LOGITS = 2**22  # one full chunk


class TokenStatistics(NamedTuple):
    """The result of `compute_token_statistics`."""

    log_probs: Tensor  # of the targets, (num_tokens,)
    entropy: Tensor  # (num_tokens,)
    gradients: Tensor | None  # of each log-probability with respect to its raw logits, (num_tokens, vocab_size)


@compile_if(when=lambda raw_logits: raw_logits.numel() >= MIN_COMPILED_LOGITS)
def compute_token_statistics(
    raw_logits: Tensor, targets: Tensor, softcap: float | None, temperature: float, with_gradients: bool = False
) -> TokenStatistics:
    """Compute each target's log-probability and each distribution's entropy, in float32.

    Args:
        raw_logits: The LM head's output before the soft cap, shape (num_tokens, vocab_size).
        targets: Token ids, shape (num_tokens,).
        softcap: The model's soft cap on logits.
        temperature: The sampling temperature.
        with_gradients: Whether to compute `gradients`, in the dtype of `raw_logits`.
    """
    logits = apply_softcap(raw_logits, softcap)
    targets = targets[:, None]
    shifted_logits = (logits - logits.amax(-1, keepdim=True)).mul_(1 / temperature)
    exponentials = shifted_logits.exp()
    normalizer = exponentials.sum(-1)
    log_probs = shifted_logits.gather(1, targets)[:, 0] - normalizer.log()
    entropy = normalizer.log() - shifted_logits.mul_(exponentials).sum(-1) / normalizer
    if not with_gradients:
        return TokenStatistics(log_probs, entropy, None)
    probs = exponentials.mul_(1 / normalizer[:, None])
    is_target = torch.arange(logits.size(1), device=logits.device) == targets
    gradients = torch.where(is_target, probs - 1, probs).mul_(-1 / temperature)
    if softcap is not None:
        gradients = gradients * (1 - (logits / softcap) ** 2)
    return TokenStatistics(log_probs, entropy, gradients.to(raw_logits.dtype))


def compute_response_logprobs(
    runner: ModelRunner, sequences: Sequence[Sequence[int]], starts: Sequence[int], temperature: float
) -> tuple[Tensor, Tensor]:
    """Compute the log-probability and the entropy at every response token.

    With activation checkpointing, hold `runner.use_packed_attention()` around the backward pass.

    Args:
        runner: The model's runner.
        sequences: The token ids of each prompt followed by its response.
        starts: The index of the first response token in each sequence.
        temperature: The sampling temperature.

    Returns:
        Log-probabilities and entropies, concatenated over the sequences, each of shape (num_response_tokens,). Only
        the log-probabilities have gradients.
    """
    batch = PackedBatch(sequences, runner.device, share_prefixes=runner.backend == "packed")
    nodes, indices = batch.select_suffixes(starts)
    with _autocast_adapters_on_cpu(runner):
        hidden_states = runner(batch).final_states.index_select(0, batch.parents[nodes])

    if runner.trace.head.is_supported:
        log_probs, entropy = _apply_lm_head(runner, hidden_states, batch.ids[nodes], temperature)
    else:  # the states are the model's own logits
        distribution = Categorical(logits=hidden_states.float() / temperature, validate_args=False)
        log_probs, entropy = distribution.log_prob(batch.ids[nodes]), distribution.entropy().detach()
    order = torch.cat(indices)
    return log_probs.index_select(0, order), entropy.index_select(0, order)


def _apply_lm_head(
    runner: ModelRunner, final_states: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each of `targets`, and the entropy."""
    device_type = final_states.device.type
    follows_autocast = torch.is_autocast_enabled(device_type) and not runner.has_float32_head
    scaling = _LogitScaling(runner.trace.logit_scale, runner.softcap, temperature)

    def compute_statistics(states: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = runner.get_lm_head_parameters()
        weight = weight if torch.is_grad_enabled() else weight.detach()
        states = states.to(torch.get_autocast_dtype(device_type) if follows_autocast else weight.dtype)
        with torch.autocast(device_type, enabled=False):
            return _ChunkedLMHead.apply(states, weight, None if bias is None else bias.to(states), targets, scaling)

    # It runs as the LM head's `forward`, so that ZeRO-3 gathers the weight now and for the backward pass.
    return call_as_forward(runner.lm_head, runner.lm_head, compute_statistics, final_states)


@contextmanager
def _autocast_adapters_on_cpu(runner: ModelRunner) -> Iterator[None]:
    """Run a bfloat16 model's adapters in bfloat16, as on a GPU. PEFT would upcast each layer's input to float32."""
    with ExitStack() as stack:
        if runner.backend == "packed" and runner.device.type == "cpu" and runner.dtype == torch.bfloat16:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
            # Activation checkpointing restores autocast when it recomputes a layer, but not this setting.
            if not runner.model.is_activation_checkpointing:
                for layer in runner.body.modules():
                    if isinstance(layer, LoraLayer):
                        stack.enter_context(override_attribute(layer, "cast_input_dtype_enabled", False))
        yield


class _LogitScaling(NamedTuple):
    """The transforms from the LM head's output to the sampling distribution's logits, in order."""

    logit_scale: float
    softcap: float | None
    temperature: float


def _compute_chunk_statistics(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scaling: _LogitScaling, with_gradients: bool
) -> TokenStatistics:
    """Compute the statistics of `states @ weight.T + bias`. The gradients are with respect to that value."""
    raw_logits = states @ weight.T
    if bias is not None:
        raw_logits += bias
    if scaling.logit_scale != 1:
        raw_logits *= scaling.logit_scale
    statistics = compute_token_statistics(raw_logits, targets, scaling.softcap, scaling.temperature, with_gradients)
    if scaling.logit_scale != 1 and statistics.gradients is not None:
        statistics.gradients.mul_(scaling.logit_scale)
    return statistics


class _ChunkedLMHead(torch.autograd.Function):
    """Applies `_compute_chunk_statistics` in the dtype of `states`, one chunk at a time.

    The outputs are preallocated: small tensors that outlive a chunk would fragment the heap by gigabytes.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scaling: _LogitScaling
    ) -> tuple[Tensor, Tensor]:
        log_probs = states.new_empty(len(states), dtype=torch.float32)
        entropy = torch.empty_like(log_probs)
        # A frozen head needs only each token's gradient with respect to its hidden state. Computing that now avoids
        # recomputing the logits in the backward pass.
        ctx.is_head_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
        state_gradients = torch.empty_like(states) if states.requires_grad and ctx.is_head_frozen else None
        cast_weight = weight.to(states.dtype)
        for chunk in _split_into_chunks(states, weight):
            statistics = _compute_chunk_statistics(
                states[chunk], cast_weight, bias, targets[chunk], scaling, state_gradients is not None
            )
            log_probs[chunk] = statistics.log_probs
            entropy[chunk] = statistics.entropy
            if state_gradients is not None and statistics.gradients is not None:
                state_gradients[chunk] = statistics.gradients @ cast_weight
        ctx.scaling = scaling
        if state_gradients is None:
            ctx.save_for_backward(states, weight, bias, targets)
        else:
            ctx.save_for_backward(state_gradients)
        ctx.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        log_prob_gradients = output_gradients[0][:, None]
        if ctx.is_head_frozen:
            return log_prob_gradients * ctx.saved_tensors[0], None, None, None, None
        states, weight, bias, targets = ctx.saved_tensors
        cast_weight = weight.to(states.dtype)
        state_gradients = torch.empty_like(states)
        weight_gradients = torch.zeros_like(weight)
        bias_gradients = None if bias is None else weight.new_zeros(len(weight), dtype=torch.float32)
        for chunk in _split_into_chunks(states, weight):
            logit_gradients = _compute_chunk_statistics(
                states[chunk], cast_weight, bias, targets[chunk], ctx.scaling, True
            ).gradients
            assert logit_gradients is not None
            logit_gradients.mul_(log_prob_gradients[chunk])
            state_gradients[chunk] = logit_gradients @ cast_weight
            if weight.dtype == states.dtype:
                weight_gradients.addmm_(logit_gradients.T, states[chunk])
            else:
                weight_gradients += logit_gradients.T @ states[chunk]
            if bias_gradients is not None:
                bias_gradients += logit_gradients.sum(0)
        return state_gradients, weight_gradients, bias_gradients, None, None


def _split_into_chunks(states: Tensor, lm_head_weight: Tensor) -> list[slice]:
    chunk_size = get_logits_chunk_size(lm_head_weight)
    return [slice(start, start + chunk_size) for start in range(0, len(states), chunk_size)]
