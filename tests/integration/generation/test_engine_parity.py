"""The engine's output matches transformers' `generate`, and does not depend on batching, on every architecture."""

import pytest
import torch

from rlmech.generation import cuda_graphs
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.rollout import Rollout
from rlmech.signals import Hidden, compute_signals
from tests.helpers.engine_runs import (
    PROMPTS,
    STOP_ID,
    create_requests,
    generate_greedy_reference,
    generate_tokens,
    run_engine,
)
from tests.helpers.graph_replay import EmulatedGraph
from tests.helpers.tiny_models import ARCHITECTURES, FAMILIES, build_model, build_tokenizer

GREEDY = SamplingParams(24, [STOP_ID], temperature=0)


@pytest.mark.parametrize("architecture", [family for family in FAMILIES if family != "qwen3_5_text"])
def test_greedy_decoding_matches_generate_and_does_not_affect_it(architecture):
    model = build_model(architecture, backend="packed")
    expected = [generate_greedy_reference(model, prompt, 24) for prompt in PROMPTS]

    assert generate_tokens(model, PROMPTS, GREEDY, batch_size=3) == expected
    assert generate_greedy_reference(model, PROMPTS[3], 24) == expected[3]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma4_text", "gpt_oss"])
def test_shared_prefix_attention_matches_generate(architecture, monkeypatch):
    monkeypatch.setattr("rlmech.generation.kv_cache.MIN_SHARED_PREFIX_SAVINGS", 1)
    model = build_model(architecture, backend="packed")
    prompts = [[5, 6, 7, 8], [5, 6, 7], [5, 6, 7, 30, 31]]
    expected = [generate_greedy_reference(model, prompt, 24) for prompt in prompts]

    assert generate_tokens(model, prompts, GREEDY) == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("layers", [(), (0, 2)])
def test_graph_replay_matches_eager_decoding(architecture, layers, monkeypatch):
    model = build_model(architecture)
    graphs = []

    def generate_tokens_and_states():
        requests = run_engine(model, PROMPTS * 2, SamplingParams(50, range(40, 48)), batch_size=7, layers=layers)
        return [(request.tokens, request.hidden_states) for request in requests]

    def capture_graph(*args):
        graphs.append(EmulatedGraph(*args))
        return graphs[-1]

    expected = generate_tokens_and_states()
    monkeypatch.setattr("rlmech.generation.engine.can_capture_graphs", lambda runner: True)
    monkeypatch.setattr(cuda_graphs, "CapturedGraph", capture_graph)
    monkeypatch.setattr(cuda_graphs, "MIN_GRAPH_BATCH_SIZE", 2)
    monkeypatch.setattr(cuda_graphs, "MIN_POSITION_BUCKET_SIZE", 16)

    torch.testing.assert_close(generate_tokens_and_states(), expected, atol=1e-4, rtol=1e-4)
    assert {7} < {graph.input.size(1) for graph in graphs} <= {2, 4, 7}
    assert len(graphs) < 25


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stored_hidden_states_match_compute_signals_and_do_not_affect_tokens(architecture):
    model = build_model(architecture)
    tokenizer = build_tokenizer()
    sampling_params = SamplingParams(20, range(40, 60))
    requests = create_requests(PROMPTS)
    engine = GenerationEngine(model, sampling_params, batch_size=3, layers=[0, 2])

    engine.run_steps(requests, 4)
    edited_request = next(request for request in requests if not request.finished)
    engine.preempt_request(edited_request)
    edited_request.tokens[1:1] = [77, 78]
    engine.run_steps(requests, 99)

    for request, expected_tokens in zip(requests, generate_tokens(model, PROMPTS, sampling_params), strict=True):
        if request is not edited_request:
            assert request.tokens == expected_tokens
            assert request.truncated == (expected_tokens[-1] not in sampling_params.stop_ids)
        (values,) = compute_signals(model, [Rollout(request.prompt, request.tokens, tokenizer)], [Hidden(0), Hidden(2)])
        expected_states = torch.stack(list(values.values()), 1)
        torch.testing.assert_close(torch.stack(request.hidden_states), expected_states, atol=1e-4, rtol=1e-4)


def test_tokens_do_not_depend_on_batch_size():
    model = build_model("gemma2")
    sampling_params = SamplingParams(300, range(4, 7))
    expected = generate_tokens(model, PROMPTS * 3, sampling_params)

    assert len({len(tokens) for tokens in expected}) > 5
    assert generate_tokens(model, PROMPTS * 3, sampling_params, batch_size=4) == expected


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_forked_and_preempted_requests_match_single_requests(architecture):
    model = build_model(architecture)
    sampling_params = SamplingParams(30, range(4, 9), temperature=0.1, top_p=0.95)
    requests = [GenerationRequest(PROMPTS[seed // 6], seed) for seed in range(18)]
    single_engine = GenerationEngine(model, sampling_params)
    expected = [
        next(single_engine.generate([GenerationRequest(request.prompt, request.seed)])).tokens for request in requests
    ]
    assert len({tokens[0] for tokens in expected}) < len(set(map(tuple, expected)))  # some fork after the first token

    engine = GenerationEngine(model, sampling_params, batch_size=8)
    while unfinished_requests := [request for request in requests if not request.finished]:
        engine.run_steps(unfinished_requests, 2)
        for request in unfinished_requests:
            if sum(request.tokens) % 3 == 0:
                engine.preempt_request(request)

    assert [request.tokens for request in requests] == expected
