"""Measures a model's tokens per second on its current backend, within a time limit."""

import time
from contextlib import suppress
from random import Random

import torch
from transformers import PreTrainedModel

from rlmech.generation import create_engine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.loading import get_context_length
from rlmech.rollout import Rollout
from rlmech.signals import LogProb, compute_signals

GROUP_SIZE = 8
PROMPT_LENGTH = 32
RESPONSE_LENGTH = 64
TIME_LIMIT_SECONDS = 5.0  # a slow model's generation stops at the first step after it


class _TimeLimitExceeded(Exception):
    """Ends a measurement of generation."""


@torch.compiler.set_stance("force_eager")  # compilation would take longer than the measurement
def measure_throughput(model: PreTrainedModel) -> dict[str, float]:
    """Return the response tokens per second of `generation` and `scoring`, for one group of responses to a prompt.

    Both include the prompt's forward pass, and generation includes the creation of its engine, as in a training step.
    """
    prompt_length = min(PROMPT_LENGTH, get_context_length(model) // 2)
    prompt = Random(0).choices(range(5, min(model.config.get_text_config().vocab_size, 1000)), k=prompt_length)
    _generate_rollouts(model, prompt, max_tokens=2)  # a warm-up
    start_time = time.perf_counter()
    rollouts = _generate_rollouts(model, prompt, RESPONSE_LENGTH)
    generation_seconds = time.perf_counter() - start_time

    compute_signals(model, rollouts[:1], [LogProb()])  # a warm-up
    start_time = time.perf_counter()
    compute_signals(model, rollouts, [LogProb()])
    scoring_seconds = time.perf_counter() - start_time
    token_count = sum(len(rollout.ids) for rollout in rollouts)
    return {"generation": token_count / generation_seconds, "scoring": token_count / scoring_seconds}


def _generate_rollouts(model: PreTrainedModel, prompt: list[int], max_tokens: int) -> list[Rollout]:
    requests = [GenerationRequest(prompt, seed) for seed in range(GROUP_SIZE)]
    deadline = time.perf_counter() + TIME_LIMIT_SECONDS

    def raise_after_deadline() -> None:
        if time.perf_counter() > deadline and all(request.tokens for request in requests):
            raise _TimeLimitExceeded

    # At a high temperature the responses differ from the first token, so that they share no computation.
    engine = create_engine(model, SamplingParams(max_tokens, [], temperature=100.0))
    with suppress(_TimeLimitExceeded):
        list(engine.generate(requests, raise_after_deadline))
    return [Rollout(prompt, request.tokens, None) for request in requests]
