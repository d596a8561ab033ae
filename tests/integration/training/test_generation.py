"""Prompts, stop strings and environment tokens, on each of the trainer's generation backends."""

from contextlib import nullcontext

import pytest
from transformers import LlavaProcessor

from rlmech.rewards import Accuracy
from tests.helpers.fake_vllm import patch_vllm
from tests.helpers.fixed_rollouts import TOKENIZER, build_lora_config, make_trainer, score_token_ids
from tests.helpers.tiny_models import END_OF_TURN, EOS, PAD, build_model, build_tokenizer

STOP_STRINGS = list("etoinshrdlu0123456789")  # about half of a random model's short responses have one
BACKENDS = {
    "rlmech": {},
    "generate": {"generation_kwargs": {"suppress_tokens": [PAD]}},
    "generate with LoRA": {"generation_kwargs": {"suppress_tokens": [PAD]}, "lora": build_lora_config()},
    "colocated vLLM": {"use_vllm": True},
    "vLLM server": {"use_vllm": True, "vllm_mode": "server"},
}
PREFILL = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "It is"}]


def encode_text(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(("backend", "key"), [*((name, "stop_strings") for name in BACKENDS), ("generate", "stop")])
def test_response_that_ends_at_a_stop_string_is_trained_and_not_truncated(tiny_model, backend, key):
    settings = BACKENDS[backend] | {"mask_truncated_completions": True, "max_completion_length": 8}
    settings["generation_kwargs"] = settings.get("generation_kwargs", {}) | {key: STOP_STRINGS}
    with patch_vllm() if settings.get("use_vllm") else nullcontext():
        trainer = make_trainer(tiny_model, [score_token_ids], responses=None, **settings)
        trainer.train()
    stop_string_ids = {encode_text(string)[0] for string in STOP_STRINGS}
    responses = [rollout.ids for rollout in trainer.scored_batch.rollouts]
    assert responses == trainer._generation_output.completion_ids and not any(
        stop_string_ids & set(ids[:-1]) for ids in responses
    )
    finished = [ids[-1] in {EOS, *stop_string_ids} for ids in responses]
    assert any(ids[-1] in stop_string_ids for ids in responses) and not all(finished)
    assert [(record["trained"], record["truncated"]) for record in trainer.scored_batch.gather_records()] == [
        (value, not value) for value in finished
    ]
    lengths = [len(ids) for ids, value in zip(responses, finished, strict=True) if value]
    metrics = trainer.state.log_history[0]
    assert metrics["completions/clipped_ratio"] == 1 - len(lengths) / len(responses)
    assert metrics["completions/mean_terminated_length"] == pytest.approx(sum(lengths) / len(lengths))
    assert trainer.batches[0]["completion_mask"].sum() == sum(lengths)
    assert trainer.args.generation_kwargs == settings["generation_kwargs"]


def test_accuracy_ignores_a_boxed_answer_in_environment_tokens(tiny_model):
    episodes = [  # the policy's text, the environment's, and the policy's again
        ("Run it.", r"\boxed{4}", "Done."),
        (r"\boxed{4}", r"\boxed{5}", "Done."),
        (r"\boxed{5}", r"\boxed{4}", "Done."),
        ("Run it.", "Error.", r"\boxed{4}"),
    ]

    def run_episodes(prompts, trainer):
        turns = [
            (encode_text(first), encode_text(output), [*encode_text(last), EOS]) for first, output, last in episodes
        ]
        return {
            "prompt_ids": [encode_text(prompt) for prompt in prompts],
            "completion_ids": [first + output + last for first, output, last in turns],
            "env_mask": [[1] * len(first) + [0] * len(output) + [1] * len(last) for first, output, last in turns],
            "logprobs": None,
        }

    def count_environment_tokens(env_mask, **_):
        return [mask.count(False) for mask in env_mask]

    rewards = [Accuracy(), count_environment_tokens]
    trainer = make_trainer(tiny_model, rewards, prompts=["Two and two?"], per_device_train_batch_size=4)
    trainer.rollout_func = run_episodes
    trainer.train()
    scores = [record["rewards"] for record in trainer.scored_batch.gather_records()]
    assert [row["accuracy"] for row in scores] == [0, 1, 0, 1]
    assert [row["count_environment_tokens"] for row in scores] == [len(encode_text(turns[1])) for turns in episodes]


@pytest.mark.parametrize("path", ["tokenizer", "tools", "processor"])
def test_tokenize_prompts_continues_a_prefill(path):
    template = "{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}" + TOKENIZER.chat_template
    trainer = make_trainer(build_model(), [score_token_ids])
    if path == "tools":
        trainer.tools, trainer.chat_template = [{"name": "add"}], template
    elif path == "processor":
        template = TOKENIZER.chat_template.replace("m.content", "m.content[0].text")
        processor = LlavaProcessor.__new__(LlavaProcessor)
        processor.apply_chat_template = lambda conversation, processor_kwargs, **options: build_tokenizer(
            template
        ).apply_chat_template(conversation, **options)
        trainer._is_vlm, trainer.processing_class = True, processor
    (ids,), _ = trainer._tokenize_prompts([PREFILL])
    assert TOKENIZER.decode(ids) == "[add]" * (path == "tools") + "<s>user: One?<end>assistant: It is"


@pytest.mark.parametrize("use_vllm", [False, True])
def test_rendered_prompt_is_not_rendered_again_and_stops_at_the_end_of_turn(tiny_model, use_vllm):
    prompt = "<s>user: One?<end>assistant: "
    with patch_vllm():
        trainer = make_trainer(tiny_model, [score_token_ids], prompts=[prompt], use_vllm=use_vllm)
    assert trainer._tokenize_prompts([prompt])[0] == [encode_text(prompt)]
    generation = trainer.vllm_generation.generation_kwargs if use_vllm else trainer.generation_config.to_dict()
    assert generation["stop_token_ids" if use_vllm else "eos_token_id"] == [EOS, END_OF_TURN]
    assert set(trainer.generator.get_sampling_params().stop_ids) == {EOS, END_OF_TURN}


def test_generate_rollouts_passes_max_tokens_to_trl_generation(tiny_model):
    trainer = make_trainer(tiny_model, [score_token_ids], responses=None, generation_kwargs={"min_new_tokens": 2})
    assert [len(rollout.ids) for rollout in trainer.generate_rollouts([{"prompt": "a"}, {"prompt": "bc"}], 2)] == [2, 2]


@pytest.mark.parametrize("backend", ["rlmech", "generate", "colocated vLLM"])
def test_generate_rollouts_applies_temperature_to_one_call_only(tiny_model, backend):
    rows = [{"prompt": "One?"}] * 4
    with patch_vllm():
        trainer = make_trainer(tiny_model, [score_token_ids], responses=None, **BACKENDS[backend])
        nearly_greedy = trainer.generate_rollouts(rows, max_tokens=3, temperature=1e-4)
        sampled = trainer.generate_rollouts(rows, max_tokens=3)
    assert len({tuple(rollout.ids) for rollout in nearly_greedy}) == 1
    assert len({tuple(rollout.ids) for rollout in sampled}) > 1
