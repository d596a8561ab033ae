from pathlib import Path

import pytest
import trl

from rlmech.errors import UserError
from rlmech.text.prompts import PromptBuilder, get_response_prefix, tokenize_prompts
from tests.helpers.tiny_models import BOS, TEMPLATE, build_tokenizer

TEMPLATE_NAMES = ["qwen2_5", "qwen3", "qwen3_5_think", "deepseek_r1_distill", "gemma", "gemma3", "gemma4", "llama3_2"]
TEMPLATE_NAMES += ["mistral_7b_v0_3", "gptoss", "phi3", "glm4moe", "smollm3", "tinyllama", "olmo3_think"]
TEMPLATE_WITHOUT_SYSTEM_TURN = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
QUESTION = "What is 2 + 2?"


def create_tokenizer(name):
    return build_tokenizer((Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text())


def create_messages(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


def apply_template(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)


@pytest.fixture(scope="module", params=TEMPLATE_NAMES)
def tokenizer(request):
    return create_tokenizer(request.param)


def test_prompt_builder_matches_transformers_for_ordinary_prompts(tokenizer):
    builder = PromptBuilder(tokenizer, None, "Box it.", [("1 + 1?", "2")], {"enable_thinking": False})
    expected = create_messages(user="1 + 1?", assistant="2") + create_messages(user=f"{QUESTION}\n\nBox it.")

    assert builder.build_prompt(QUESTION) == builder.build_messages(QUESTION) == expected
    assert tokenizer.decode(builder.encode_prompt(QUESTION)) == apply_template(
        tokenizer, expected, enable_thinking=False
    )


@pytest.mark.parametrize("prefill", ["It is ", "<think>\nHmm,", "First.\n<think>", "<think>a</think>\n\nSo"])
def test_prompt_builder_continues_a_prefill_as_written(tokenizer, prefill):
    builder = PromptBuilder(tokenizer, "Be brief.", "Box it.")
    prompt = create_messages(user=QUESTION, assistant=prefill)

    text = builder.render_prompt(prompt)

    assert text.endswith(prefill) and "Be brief." in text
    assert text.partition(f"{QUESTION}\n\nBox it.")[2].count("<think>") == prefill.count("<think>")
    ids = builder.encode_prompt(prompt)
    assert tokenize_prompts(tokenizer, [builder.build_prompt(prompt)]) == [ids]
    assert get_response_prefix(tokenizer, ids) == "<think>" * (prefill.count("<think>") - prefill.count("</think>"))


@pytest.mark.parametrize("name", ["gptoss", "deepseek_r1_distill", "llama3_2", "gemma3", "mistral_7b_v0_3"])
def test_prompt_builder_matches_continue_final_message_for_a_plain_prefill(name):
    tokenizer, messages = create_tokenizer(name), create_messages(user=QUESTION, assistant="It is")
    expected = apply_template(tokenizer, messages, add_generation_prompt=False, continue_final_message=True)

    assert PromptBuilder(tokenizer).render_prompt(messages) == expected


@pytest.mark.parametrize(
    ("name", "prefill", "expected_end"),
    [
        ("qwen3", "It is", "assistant\n<think>\n\n</think>\n\nIt is"),
        ("qwen3", "<think>Hmm", "assistant\n<think>Hmm"),
        ("deepseek_r1_distill", "Easy.</think>", "<｜Assistant｜><think>\nEasy.</think>"),
        ("deepseek_r1_distill", "", "<｜Assistant｜><think>\n"),
    ],
)
def test_prompt_builder_joins_a_prefill_to_the_template_reasoning_block(name, prefill, expected_end):
    builder = PromptBuilder(create_tokenizer(name), chat_template_kwargs={"enable_thinking": False})

    assert builder.render_prompt(create_messages(user=QUESTION, assistant=prefill)).endswith(expected_end)


@pytest.mark.parametrize("settings", [(), ("Be brief.", "Box it.", [("1 + 1?", "2")])])
def test_prompt_builder_applies_the_template_once_to_a_rendered_prompt(tokenizer, settings):
    builder = PromptBuilder(tokenizer, *settings)
    rendered = apply_template(tokenizer, create_messages(user=QUESTION))
    expected = builder.encode_prompt(QUESTION)

    for prompt in (rendered, rendered.removeprefix("<s>"), create_messages(user=rendered)):
        assert tokenizer.decode(builder.encode_prompt(prompt)) == tokenizer.decode(expected)
        assert tokenize_prompts(tokenizer, [builder.build_prompt(prompt)]) == [expected]
    assert expected.count(BOS) <= 1


def test_prompt_builder_adds_a_missing_generation_prompt():
    tokenizer = create_tokenizer("qwen3")
    builder = PromptBuilder(tokenizer)
    rendered = apply_template(tokenizer, create_messages(user=QUESTION), add_generation_prompt=False)

    assert builder.encode_prompt(rendered) == builder.encode_prompt(QUESTION)


def test_prompt_builder_rejects_a_second_system_prompt_in_a_rendered_prompt():
    tokenizer = create_tokenizer("qwen3")
    with pytest.raises(UserError, match="`system_prompt` and `examples` cannot be added"):
        PromptBuilder(tokenizer, "B").build_prompt(apply_template(tokenizer, create_messages(system="A", user="Q")))


def test_prompt_builder_renders_a_question_that_quotes_template_markers():
    assert not PromptBuilder(create_tokenizer("qwen3")).is_rendered("What does <|im_start|>assistant\n mean?")


@pytest.mark.parametrize("tokenizer", [create_tokenizer("gemma"), build_tokenizer(TEMPLATE_WITHOUT_SYSTEM_TURN)])
def test_prompt_builder_moves_the_system_prompt_to_the_first_user_turn(tokenizer):
    builder = PromptBuilder(tokenizer, "Be brief.", examples=[("1 + 1?", "2")])
    expected = create_messages(user="Be brief.\n\n1 + 1?", assistant="2") + create_messages(user=QUESTION)

    assert builder.build_messages(QUESTION) == expected
    assert builder.render_prompt(QUESTION) == apply_template(tokenizer, expected)


def test_prompt_builder_joins_the_turns_without_a_template():
    tokenizer = build_tokenizer(None)
    builder = PromptBuilder(tokenizer, "Be brief.", "Box it.")
    ids = builder.encode_prompt(create_messages(user="Q", assistant="It is"))

    assert tokenizer.decode(ids) == "<s>Be brief.\n\nQ\n\nBox it.\n\nIt is"


def test_prompt_builder_reports_a_template_error():
    with pytest.raises(UserError, match=r"chat template rejects a prompt \(roles: user, user\).*alternate"):
        PromptBuilder(create_tokenizer("gemma")).encode_prompt(create_messages(user="Q") * 2)


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ("", ""),
        ("[THINK]Let me see, step by step", "[THINK]"),
        ("Well.\n<think> Let me see, step by step", "<think>"),
        ("<think>Easy.</think> It is \\boxed{", "\\boxed{"),
    ],
)
def test_response_prefix_ignores_a_delimiter_that_the_user_mentions(template, prefill, expected):
    tokenizer = build_tokenizer(template)
    builder = PromptBuilder(tokenizer, instruction="Reason in <think> tags.")
    ids = builder.encode_prompt(create_messages(user=QUESTION, assistant=prefill))

    assert get_response_prefix(tokenizer, ids) == expected


def test_tokenize_prompts_adds_one_bos_token_to_each_prompt_type():
    prompts = ["Q", "<s>Q", [{"role": "user", "content": "Q"}]]
    assert [(ids[0], ids.count(BOS)) for ids in tokenize_prompts(build_tokenizer(TEMPLATE), prompts)] == [(BOS, 1)] * 3
