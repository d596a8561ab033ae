"""Calls transformers' `generate` on token ids, with a function that selects each step's tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteria,
    StoppingCriteriaList,
)

from rlmech.compat.patching import override_attribute
from rlmech.models.backends import unwrap_peft_model

# Maps float32 logits, (batch_size, vocab_size), to each row's next token, or to None to end the generation.
TokenSelector = Callable[[Tensor], list[int] | None]


def run_generate(
    model: PreTrainedModel,
    sequences: Sequence[list[int]],
    select_tokens: TokenSelector,
    *,
    max_steps: int,
    device: torch.device,
) -> None:
    """Extend the left-padded `sequences` by up to `max_steps` tokens. The model's `generation_config` is ignored."""
    base_model = unwrap_peft_model(model)
    text_config = base_model.config.get_text_config()
    pad_token_id = max(0, getattr(text_config, "pad_token_id", None) or 0)
    width = max(map(len, sequences))
    input_ids = [[pad_token_id] * (width - len(ids)) + ids for ids in sequences]
    attention_mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in sequences]
    processor = _SelectionProcessor(select_tokens)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        # `generate` takes every unset option from the model's `generation_config`.
        stack.enter_context(override_attribute(base_model, "generation_config", GenerationConfig()))
        if getattr(text_config, "output_router_logits", False):  # the auxiliary loss needs full sequences
            stack.enter_context(override_attribute(text_config, "output_router_logits", False))
        model.generate(
            input_ids=torch.tensor(input_ids, device=device),
            attention_mask=torch.tensor(attention_mask, device=device),
            generation_config=GenerationConfig(max_new_tokens=max_steps, do_sample=False, disable_compile=True),
            logits_processor=LogitsProcessorList([processor]),
            stopping_criteria=StoppingCriteriaList([_SelectionEnded(processor)]),
            synced_gpus=False,  # under ZeRO-3, `gather_for_inference` synchronizes the ranks
        )


class _SelectionProcessor(LogitsProcessor):
    """Makes greedy decoding take the tokens of `select_tokens`."""

    def __init__(self, select_tokens: TokenSelector) -> None:
        self._select_tokens = select_tokens
        self.has_ended = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = self._select_tokens(scores)
        if tokens is None:
            self.has_ended = True
            return scores
        return scores.zero_().scatter_(1, torch.tensor(tokens, device=scores.device)[:, None], 1.0)


class _SelectionEnded(StoppingCriteria):
    def __init__(self, processor: _SelectionProcessor) -> None:
        self._processor = processor

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        return input_ids.new_full((len(input_ids),), self._processor.has_ended, dtype=torch.bool)
