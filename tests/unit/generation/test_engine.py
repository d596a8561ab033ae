import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlmech.errors import UserError
from rlmech.generation.cuda_graphs import can_replay_graph
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.runner import ModelRunner
from tests.helpers.engine_runs import (
    PROMPTS,
    STOP_ID,
    create_requests,
    generate_greedy_reference,
    generate_tokens,
    run_engine,
)
from tests.helpers.tiny_models import build_model


def limit_cached_tokens(monkeypatch, model, token_count):
    free_memory = 2 * token_count * ModelRunner(model).cache_bytes_per_token
    monkeypatch.setattr("rlmech.generation.engine.get_free_memory", lambda device: free_memory)


def test_request_grouped_with_a_preempted_one_gets_all_hidden_states():
    engine = GenerationEngine(build_model(), SamplingParams(8, [], temperature=0), layers=[1])
    request = GenerationRequest(PROMPTS[0], 0)
    engine.run_steps([request], 4)
    engine.preempt_request(request)
    identical_request = GenerationRequest(request.prompt, 0, list(request.tokens))

    list(engine.generate([request, identical_request]))

    assert torch.equal(torch.stack(identical_request.hidden_states), torch.stack(request.hidden_states))


@pytest.mark.filterwarnings("ignore:.*tie")
def test_engine_rejects_an_adapter_on_the_lm_head():
    model = get_peft_model(build_model(), LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(UserError, match="adapter on `lm_head`"):
        GenerationEngine(model, SamplingParams(8, []))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}, {"target_modules": ["v_proj"]}])
def test_engine_applies_adapters(options):
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    model = get_peft_model(build_model(), config).eval()
    expected = generate_greedy_reference(model, PROMPTS[0], 16)

    assert expected != generate_greedy_reference(build_model(), PROMPTS[0], 16)
    assert generate_tokens(model, PROMPTS[:1], SamplingParams(16, [STOP_ID], temperature=0)) == [expected]


def test_unmerged_adapters_match_merged_adapters(monkeypatch):
    model = get_peft_model(build_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    expected = generate_tokens(model, PROMPTS, SamplingParams(16, []))
    monkeypatch.setattr("rlmech.models.fused_linear.get_free_memory", lambda device: 0)

    assert generate_tokens(model, PROMPTS, SamplingParams(16, [])) == expected


def test_can_replay_is_false_only_with_an_active_hook():
    model = build_model()
    model(torch.tensor([[5, 6]]), output_hidden_states=True)
    assert can_replay_graph(ModelRunner(model))

    model.model.layers[1].register_forward_hook(lambda *_: None)
    assert not can_replay_graph(ModelRunner(model))


def test_can_replay_graph_is_false_with_experts():
    assert not can_replay_graph(ModelRunner(build_model("qwen3_moe")))


def test_scheduler_evicts_requests_when_the_cache_exceeds_memory(monkeypatch):
    model = build_model()
    sampling_params = SamplingParams(40, [])
    prompts = [PROMPTS[3], *PROMPTS[:3]]
    expected = generate_tokens(model, prompts, sampling_params)
    monkeypatch.setattr("rlmech.generation.scheduler.MIN_CAPACITY_GROWTH", 8)
    limit_cached_tokens(monkeypatch, model, 150)  # three slots of 45 tokens, and later two of 69
    requests = create_requests(prompts)
    engine = GenerationEngine(model, sampling_params)

    engine.run_steps(requests, 30)
    assert any(0 < len(request.tokens) < 30 for request in requests)  # it started, and was evicted
    engine.run_steps(requests, 1000)

    assert [request.tokens for request in requests] == expected


def test_scheduler_adds_slots_after_a_long_request_finishes(monkeypatch):
    model = build_model()
    limit_cached_tokens(monkeypatch, model, 450)
    engine = GenerationEngine(model, SamplingParams(4, []))
    list(engine.generate([GenerationRequest([5] * 400, 0)]))
    requests = create_requests([[5, 6]] * 8)

    next(engine.generate(requests))

    assert all(request.finished for request in requests)


def test_preempted_request_resumes_from_its_edited_tokens():
    model = build_model()
    engine = GenerationEngine(model, SamplingParams(20, [STOP_ID], temperature=0))
    edited_request, other_request = create_requests([PROMPTS[0], PROMPTS[3]])
    engine.run_steps([edited_request, other_request], 9)
    engine.preempt_request(edited_request)
    edited_request.tokens[4:] = [50, 51, 52]
    prefix = list(edited_request.tokens)

    list(engine.generate([edited_request]))

    assert edited_request.tokens == prefix + generate_greedy_reference(model, PROMPTS[0] + prefix, 13)
    assert other_request.tokens == generate_greedy_reference(model, PROMPTS[3], 20)


def test_engine_truncates_at_the_context_length():
    model = build_model("gpt2", max_position_embeddings=40)
    (request,) = run_engine(model, [PROMPTS[3]], SamplingParams(100, []))

    assert (request.length, request.truncated) == (40, True)
    with pytest.raises(UserError, match="too long"):
        run_engine(model, [[5] * 40], SamplingParams(1, []))
