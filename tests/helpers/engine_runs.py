"""Runs `GenerationEngine`, and transformers' `generate` as its reference."""

import torch

from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest

PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7, 8, 9], [5, 6, 30], list(range(10, 40)), [99]]
STOP_ID = 263


def create_requests(prompts):
    """Return a request for each prompt, with its index as the seed."""
    return [GenerationRequest(prompt, seed) for seed, prompt in enumerate(prompts)]


def run_engine(model, prompts, sampling_params, **engine_options):
    """Return the finished requests, in the order of `prompts`."""
    requests = create_requests(prompts)
    assert set(GenerationEngine(model, sampling_params, **engine_options).generate(requests)) == set(requests)
    return requests


def generate_tokens(model, prompts, sampling_params, **engine_options):
    """Return the engine's response to each prompt."""
    return [request.tokens for request in run_engine(model, prompts, sampling_params, **engine_options)]


def generate_greedy_reference(model, prompt, max_new_tokens):
    """Return the greedy response of transformers' `generate`, which ends at `STOP_ID`."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=[STOP_ID]
    )
    return output[0, len(prompt) :].tolist()
