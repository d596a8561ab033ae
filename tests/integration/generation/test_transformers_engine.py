"""The engine of the `transformers` backend matches `generate` on each prompt alone, and the packed engine."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from rlmech.errors import UserError
from rlmech.generation import create_engine
from rlmech.generation.batching import get_batching_support
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.generation.transformers_engine import TransformersEngine
from rlmech.models.backends import set_backend
from rlmech.models.random_models import build_random_model
from rlmech.models.runner import ModelRunner
from rlmech.text.stop_strings import StopStrings
from tests.helpers.engine_runs import PROMPTS, STOP_ID, create_requests, generate_greedy_reference
from tests.helpers.tiny_models import FAMILIES, build_model, build_tokenizer

STEP_COUNT = 12
GREEDY = SamplingParams(STEP_COUNT, [STOP_ID], temperature=0)
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 3,
    "long_factor": [4.0] * 3,
    "original_max_position_embeddings": 36,
}


def run_requests(model, sampling_params, backend="transformers", requests=None, **options):
    set_backend(model, backend)
    requests = requests or create_requests(PROMPTS)
    finished_requests = list(create_engine(model, sampling_params, **options).generate(requests))
    assert sorted(map(id, finished_requests)) == sorted(map(id, requests))
    return requests


def assert_greedy_matches_generate(model):
    expected = [generate_greedy_reference(model, prompt, STEP_COUNT) for prompt in PROMPTS[1:]]
    assert [request.tokens for request in run_requests(model, GREEDY)] == [expected[0], *expected]


@pytest.mark.parametrize("backend", ["packed", "transformers"])
def test_create_engine_selects_engine_class_by_backend(backend):
    model = build_model()
    set_backend(model, backend)
    assert (
        type(create_engine(model, GREEDY)) is {"packed": GenerationEngine, "transformers": TransformersEngine}[backend]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_matches_generate_in_a_padded_batch(family):
    model = build_model(family)
    assert_greedy_matches_generate(model)
    assert get_batching_support(ModelRunner(model)).max_padded_width == 512


@pytest.mark.parametrize(
    ("model_type", "supports_padding", "supports_equal_lengths"),
    [("mamba", True, True), ("bart", False, True), ("rwkv", False, False)],
)
def test_greedy_decoding_matches_generate_with_limited_batching(model_type, supports_padding, supports_equal_lengths):
    options = {"decoder_layers": 2, "forced_eos_token_id": None} if model_type == "bart" else {}
    model = build_random_model(transformers.AutoConfig.for_model(model_type, num_hidden_layers=2, **options))
    support = get_batching_support(ModelRunner(model))

    assert_greedy_matches_generate(model)
    assert (support.max_padded_width > 0, support.supports_equal_lengths) == (supports_padding, supports_equal_lengths)


def test_greedy_decoding_matches_generate_past_the_longrope_threshold():
    model = build_model("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=36)
    assert_greedy_matches_generate(model)
    assert get_batching_support(ModelRunner(model)).max_padded_width == 36


def test_engine_applies_adapters():
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    assert_greedy_matches_generate(get_peft_model(build_model(), config).eval())


@pytest.mark.parametrize("layers", [(), (0, 4)])
def test_sampling_matches_the_packed_engine(layers):
    stop_strings = StopStrings(build_tokenizer(), ["a", "Z"])
    sampling_params = SamplingParams(20, range(40, 44), 0.8, 0.9, repetition_penalty=1.2, stop_strings=stop_strings)
    model = build_model("gpt2", max_position_embeddings=36)
    results = []
    for backend in ("packed", "transformers"):
        requests = [*create_requests(PROMPTS), GenerationRequest(PROMPTS[0], 9, [50, 51, 52], inserted_token_count=2)]
        run_requests(model, sampling_params, backend, requests, batch_size=4, layers=layers)
        results.append([(request.tokens, request.truncated, request.hidden_states) for request in requests])

    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
    assert {truncated for _, truncated, _ in results[1]} == {True, False}


def test_engine_ignores_generation_config_and_restores_the_model_and_random_state():
    sampling_params = SamplingParams(STEP_COUNT, [])
    model = build_model("qwen3_moe", attention_dropout=0.5, output_router_logits=True)
    expected = [request.tokens for request in run_requests(model, sampling_params)]
    options = {"num_beams": 2, "suppress_tokens": expected[0], "eos_token_id": expected[0][1], "use_cache": False}
    model.generation_config = generation_config = transformers.GenerationConfig(**options)
    model.train().activation_checkpointing_enable()
    random_state = torch.get_rng_state()

    assert [request.tokens for request in run_requests(model, sampling_params)] == expected
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.generation_config is generation_config
    assert model.config.output_router_logits
    assert all(module.training for module in model.modules())


def test_engine_computes_float32_logits_with_a_float32_head():
    class RecordingEngine(TransformersEngine):
        def sample_tokens(self, logits, groups):
            self.logits = logits.clone()
            return super().sample_tokens(logits, groups)

    model = build_model().bfloat16()
    set_backend(model, "transformers")
    ModelRunner(model).use_float32_head()
    engine = RecordingEngine(model, SamplingParams(1, []))
    list(engine.generate(create_requests(PROMPTS[:1])))
    final_state = model.model(torch.tensor(PROMPTS[:1])).last_hidden_state[:, -1]

    torch.testing.assert_close(engine.logits, final_state.float() @ model.lm_head.weight.float().T)


def test_preempted_request_resumes_from_its_edited_tokens():
    model = build_model("qwen3_5_text")
    engine = TransformersEngine(model, GREEDY, batch_size=1)
    edited_request, other_request = requests = create_requests([PROMPTS[0], PROMPTS[3]])
    engine.run_steps(requests, 6)
    assert [len(request.tokens) for request in requests] == [6, 6]
    engine.preempt_request(edited_request)
    edited_request.tokens[4:] = [50, 51, 52]
    prefix = list(edited_request.tokens)

    engine.run_steps(requests, 100)

    assert edited_request.tokens == prefix + generate_greedy_reference(model, PROMPTS[0] + prefix, STEP_COUNT - 7)
    assert other_request.tokens == generate_greedy_reference(model, PROMPTS[3], STEP_COUNT)


def test_step_callback_aborts_generation():
    engine = TransformersEngine(build_model("gpt_neox"), GREEDY)
    (request,) = create_requests(PROMPTS[:1])

    def abort_after_three_tokens():
        if len(request.tokens) == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        list(engine.generate([request], abort_after_three_tokens))
    assert len(request.tokens) == 3


def test_engine_rejects_a_prompt_that_fills_the_context():
    with pytest.raises(UserError, match="too long"):
        run_requests(build_model(), GREEDY, requests=create_requests([[5] * 512]))
