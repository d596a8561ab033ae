"""The engine of the `transformers` backend under ZeRO-3, with unequal work on the ranks."""

import pytest
import torch

from rlmech.distributed.context import DistributedContext
from rlmech.generation import create_engine
from rlmech.generation.request import SamplingParams
from rlmech.models.zero3_inference import gather_for_inference
from tests.helpers.engine_runs import PROMPTS, create_requests
from tests.helpers.launcher import launch_ranks
from tests.helpers.tiny_models import build_model

FAMILY = "qwen3_5_text"


def generate_for_rank(model, rank):
    """Give the ranks different numbers of batches, and responses of different lengths."""
    requests = create_requests(PROMPTS[4 * rank :])
    with gather_for_inference(model):
        list(create_engine(model, SamplingParams(6 - 3 * rank, []), batch_size=3, layers=[2]).generate(requests))
    return [(request.tokens, torch.stack(request.hidden_states).flatten().tolist()) for request in requests]


def generate_on_sharded_model():
    import deepspeed

    context = DistributedContext.from_launcher()
    model = build_model(FAMILY)
    deepspeed.zero.Init(module=model, dtype=torch.float32)
    return generate_for_rank(model, context.rank)


def test_sharded_generation_matches_a_single_process():
    for rank, results in enumerate(launch_ranks("ddp", generate_on_sharded_model)):
        expected = generate_for_rank(build_model(FAMILY), rank)
        assert results == [(tokens, pytest.approx(states, abs=1e-4)) for tokens, states in expected]
