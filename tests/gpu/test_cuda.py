"""Compares a GPU's results with a CPU's. The other tiers compare the CPU with transformers, TRL and float64."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl import GRPOTrainer

from rlmech.generation import cuda_graphs
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rewards import ReasoningScore
from rlmech.rollout import Rollout
from rlmech.signals import Entropy, HeadEntropy, Hidden, LensDivergence, LogProb, StepAttention, compute_signals
from tests.helpers.engine_runs import PROMPTS, run_engine
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    assert_tensors_close,
    build_lora_config,
    compute_weight_update,
    make_trainer,
)
from tests.helpers.tiny_models import ARCHITECTURES, build_model, build_tokenizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def build_lora_model(architecture, dtype=torch.float32):
    options = {"target_modules": "all-linear", "init_lora_weights": False, "fan_in_fan_out": architecture == "gpt2"}
    return get_peft_model(build_model(architecture).to(dtype), LoraConfig(r=4, lora_alpha=2, **options)).eval()


def copy_to_gpu(model):
    return copy.deepcopy(model).cuda()


def generate_requests(model, sampling_params, layers=()):
    return run_engine(model, PROMPTS * 2, sampling_params, batch_size=7, layers=layers)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_graph_replay_matches_cpu_tokens_and_hidden_states(architecture, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MIN_GRAPH_BATCH_SIZE", 2)
    monkeypatch.setattr(cuda_graphs, "MIN_POSITION_BUCKET_SIZE", 16)
    cpu_model = build_lora_model(architecture)
    gpu_model = copy_to_gpu(cpu_model)
    assert cuda_graphs.can_capture_graphs(ModelRunner(gpu_model))
    sampling_params = SamplingParams(60, range(40, 46), temperature=0.5, top_p=0.9)

    gpu_requests = generate_requests(gpu_model, sampling_params, [0, 2])

    for actual, expected in zip(gpu_requests, generate_requests(cpu_model, sampling_params, [0, 2]), strict=True):
        assert actual.tokens == expected.tokens
        torch.testing.assert_close(
            torch.stack(actual.hidden_states), torch.stack(expected.hidden_states), atol=1e-3, rtol=1e-3
        )


def test_greedy_decoding_matches_generate_across_cache_resizes():
    model = build_model().cuda()
    ids = torch.tensor([PROMPTS[3]]).cuda()
    expected = model.generate(ids, max_new_tokens=400, do_sample=False, eos_token_id=[264])[0, ids.size(1) :].tolist()

    assert generate_requests(model, SamplingParams(400, [], temperature=0))[3].tokens == expected


def test_reserved_memory_does_not_grow_across_engines():
    model = build_model().cuda()
    reserved_bytes = []
    for _ in range(12):
        generate_requests(model, SamplingParams(4, []))
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] <= reserved_bytes[2]


def test_graphs_stay_valid_after_another_engine_is_destroyed():
    model = build_model().cuda()
    sampling_params = SamplingParams(20, [])
    request = GenerationRequest(PROMPTS[0], 0)
    engine = GenerationEngine(model, sampling_params)
    for _ in range(10):
        engine.run_steps([request], 2)
        expected = generate_requests(model, sampling_params)[0]
    assert request.tokens == expected.tokens


def test_engine_decodes_in_eager_mode_with_dynamic_rope():
    cpu_model = build_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    expected = [request.tokens for request in generate_requests(cpu_model, SamplingParams(8, []))]

    assert [request.tokens for request in generate_requests(copy_to_gpu(cpu_model), SamplingParams(8, []))] == expected


def test_engine_calls_a_forward_hook_at_every_step():
    model = build_model().cuda()
    calls = []
    model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))

    run_engine(model, [[5]], SamplingParams(8, []))

    assert len(calls) == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
@torch.no_grad()
def test_autocast_greedy_tokens_match_float64_within_rounding(architecture, dtype):
    cpu_model = build_lora_model(architecture, dtype)
    gpu_model = copy_to_gpu(cpu_model)
    with torch.autocast("cuda", torch.bfloat16):
        request = generate_requests(gpu_model, SamplingParams(40, [], temperature=0))[3]

    logits = cpu_model.double()(torch.tensor([request.all_ids])).logits[0, len(request.prompt) - 1 : -1]
    assert (logits.amax(-1) - logits[range(40), request.tokens]).mean() < 0.01


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_signals_match_cpu(architecture, monkeypatch):
    monkeypatch.setattr("rlmech.models.attention.QUERY_CHUNK_SIZE", 16)
    monkeypatch.setattr("rlmech.signals.attention.GPU_CHUNK_SCORES", 1024)
    model = build_model(architecture)
    tokenizer = build_tokenizer()
    texts = ["One.\n\nTwo and two.\n\nThree, and then some more.", "No."]
    rollouts = [Rollout(PROMPTS[0], tokenizer.encode(text, add_special_tokens=False), tokenizer) for text in texts]
    lens_signals = [LensDivergence(), LensDivergence((1, 2), "jsd")]
    signals = [*lens_signals, LogProb(0.7), Entropy(), Hidden(2), HeadEntropy(2, True), StepAttention()]

    actual = compute_signals(copy_to_gpu(model), rollouts, signals)

    torch.testing.assert_close(actual, compute_signals(model, rollouts, signals), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_match_cpu(architecture, monkeypatch):
    monkeypatch.setattr("rlmech.models.attention.QUERY_CHUNK_SIZE", 16)

    def compute_gradient(model):
        sequences = [PROMPTS[3] + list(range(first, first + 25)) for first in (50, 100)]
        compute_response_logprobs(ModelRunner(model), sequences, [30, 30], 0.7)[0].sum().backward()
        return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters() if weight.grad is not None])

    cpu_model = build_lora_model(architecture)
    gpu_model = copy_to_gpu(cpu_model)
    assert_tensors_close(compute_gradient(gpu_model), compute_gradient(cpu_model))


@pytest.mark.parametrize("use_adapter", [False, True])
def test_weight_update_matches_grpo_trainer(tiny_model, use_adapter):
    settings = {"use_cpu": False, "bf16": False, "beta": 0.5, "max_steps": 2, "learning_rate": 0.1}

    def run_training(rewards, *trainer_class):
        model = build_model().cuda()
        model.config.name_or_path = tiny_model  # TRL loads its reference model by name
        lora = build_lora_config() if use_adapter else None
        return compute_weight_update(make_trainer(model, rewards, *trainer_class, lora=lora, **settings))

    assert_tensors_close(
        run_training([OUTCOME_REWARD, ReasoningScore(weight=0)]), run_training([OUTCOME_REWARD], GRPOTrainer)
    )
