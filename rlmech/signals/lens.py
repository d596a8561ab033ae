"""Applies the logit lens one chunk of tokens at a time, without materializing a full sequence's logits."""

from collections.abc import Collection, Mapping
from functools import cache, partial

import torch
from torch import Tensor

from rlmech.models.compilation import compile_if
from rlmech.models.hardware import get_logits_chunk_size
from rlmech.models.logprobs import compute_token_statistics
from rlmech.models.runner import ModelRunner, apply_softcap
from rlmech.signals.types import Entropy, LensDivergence, LogProb, Signal, SignalValues

MIN_COMPILED_VOCAB_SIZE = 4096  # below it, compilation takes longer than it saves


@compile_if(when=lambda raw_logits: raw_logits.size(-1) >= MIN_COMPILED_VOCAB_SIZE)
def compute_divergences(raw_logits: Tensor, softcap: float | None, with_jsd: bool) -> dict[str, Tensor]:
    """Compute the divergence of each layer's lens distribution q_j from the output distribution q_N.

    With m = (q_j + q_N) / 2, the JSD and ½ KL(m ‖ q_j) + ½ KL(m ‖ q_N) sum to Σ (q_j − q_N)(log q_j − log q_N) / 4,
    so the JSD is derived from the reverse KL.

    Args:
        raw_logits: Shape (1 + num_layers, num_tokens, vocab_size), with the model's output first.
        softcap: The model's soft cap on logits.
        with_jsd: Whether to compute "jsd" as well as "reverse_kl".

    Returns:
        A tensor of shape (num_layers, num_tokens) for each name of a divergence.
    """
    logits = apply_softcap(raw_logits, softcap)
    shifted_logits = logits - logits.amax(-1, keepdim=True)
    del logits  # in eager mode, this frees one chunk
    exponentials = shifted_logits.exp()
    normalizer = exponentials.sum(-1, keepdim=True)
    probs = exponentials * (1 / normalizer)
    log_probs = shifted_logits - normalizer.log()
    mixture = (probs[1:] + probs[:1]) * 0.5
    reverse_kl = (mixture * (mixture.clamp(min=1e-37).log() - (log_probs[1:] + log_probs[:1]) * 0.5)).sum(-1)
    divergences = {"reverse_kl": reverse_kl * (1e5 / raw_logits.size(-1))}
    if with_jsd:
        divergences["jsd"] = ((probs[1:] - probs[:1]) * (log_probs[1:] - log_probs[:1])).sum(-1) / 4 - reverse_kl
    return divergences


class LogitLens:
    """Computes the signals that need the LM head, with one matrix multiplication for the output and all layers."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._lm_head = runner.build_lm_head()

    def __call__(
        self, signals: Collection[Signal], final_states: Tensor, hidden_states: Mapping[int, Tensor], targets: Tensor
    ) -> SignalValues:
        """Compute `signals` for each of `targets`.

        Args:
            signals: Instances of `LogProb`, `Entropy` and `LensDivergence`.
            final_states: `ModelOutput.final_states` at the positions that predict `targets`, (num_tokens, hidden_size).
            hidden_states: The hidden states at the same positions, by layer.
            targets: Token ids, shape (num_tokens,).
        """
        runner = self._runner
        lens_signals = [signal for signal in signals if isinstance(signal, LensDivergence)]
        layers = sorted({layer for signal in lens_signals for layer in signal.resolve_layers(len(runner.layers))})
        chunk_size = max(2, self._get_chunk_rows(final_states) // (1 + len(layers)))
        # The outputs are preallocated: small tensors that outlive a chunk would fragment the heap by gigabytes.
        values = {signal: final_states.new_empty(len(targets), dtype=torch.float32) for signal in signals}
        for start in range(0, len(targets), chunk_size):
            chunk = slice(start, start + chunk_size)
            states = final_states[None, chunk]
            if layers:
                layer_states = torch.stack([hidden_states[layer][chunk].to(states.device) for layer in layers])
                states = torch.cat([states, runner.compute_final_states(layer_states)])
            for signal, chunk_values in self._compute_chunk(signals, layers, states, targets[chunk]).items():
                values[signal][chunk] = chunk_values
        return values

    def _get_chunk_rows(self, final_states: Tensor) -> int:
        are_logits = not self._runner.trace.head.is_supported
        return get_logits_chunk_size(final_states.T if are_logits else self._runner.lm_head_weight)

    def _compute_chunk(
        self, signals: Collection[Signal], layers: list[int], states: Tensor, targets: Tensor
    ) -> SignalValues:
        softcap = self._runner.softcap
        raw_logits = self._lm_head(states)  # (1 + num_layers, num_tokens, vocab_size)
        divergence_names = {signal.divergence for signal in signals if isinstance(signal, LensDivergence)}
        divergences = compute_divergences(raw_logits, softcap, "jsd" in divergence_names) if divergence_names else {}
        compute_at_temperature = cache(partial(compute_token_statistics, raw_logits[0], targets, softcap))
        values: SignalValues = {}
        for signal in signals:
            match signal:
                case LogProb(temperature):
                    values[signal] = compute_at_temperature(temperature).log_probs
                case Entropy():
                    values[signal] = compute_at_temperature(1.0).entropy
                case LensDivergence():
                    layer_indices = [layers.index(layer) for layer in signal.resolve_layers(len(self._runner.layers))]
                    values[signal] = divergences[signal.divergence][layer_indices].mean(0)
        return values
