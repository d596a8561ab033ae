import json

import pytest

from rlmech.data.responses import (
    build_rollout_from_record,
    build_rollout_from_text,
    get_response_prompt,
    parse_spans,
    read_responses,
)
from rlmech.errors import UserError
from tests.helpers.labeled_rows import write_jsonl
from tests.helpers.tiny_models import TEMPLATE, build_tokenizer

TOKENIZER = build_tokenizer()


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def test_text_rollout_token_texts_reconstruct_response_without_eos():
    rollout = build_rollout_from_text(TOKENIZER, "Hi \ud83e", "é🦩 ab.\n\nx\ud83e")
    assert "".join(rollout.token_texts) == "é🦩 ab.\n\nx\ud83e"
    assert rollout.token_texts[:6] == [
        "",
        "é",
        "",
        "",
        "",
        "🦩",
    ]
    assert rollout.get_token_span(1, 2) == (2, 6)
    assert min(rollout.ids) > 3


@pytest.mark.parametrize("prefix", ["<think>\n", "[THINK]"])
def test_text_rollout_skips_delimiter_that_template_wrote(prefix):
    tokenizer = build_tokenizer(TEMPLATE.replace("assistant: ", f"assistant: {prefix}"))
    with_prefix, without_prefix = (
        build_rollout_from_text(tokenizer, "Q", start + "So.\n\nYes") for start in (prefix, "")
    )
    assert with_prefix.ids == without_prefix.ids
    assert [step.text for step in with_prefix.steps] == [f"{prefix}So.\n\n", "Yes"]


def test_record_rollout_applies_template_arguments_and_prefill(tmp_path):
    tokenizer = build_tokenizer("{{ mode }}" + TEMPLATE)
    (record,) = read_responses(
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": build_messages("Q", "Step 1"), "response": ": add"}])
    )
    prompt = tokenizer.decode(
        build_rollout_from_record(tokenizer, record, chat_template_kwargs={"mode": "brief"}).prompt_ids
    )
    assert prompt.startswith("brief")
    assert prompt.endswith("assistant: Step 1")


def test_response_prompt_of_sharegpt_ends_before_last_response(tmp_path):
    conversation = [
        {"from": speaker, "value": text} for speaker, text in [("human", "a"), ("gpt", "b"), ("human", "c")]
    ]
    (record,) = read_responses(write_jsonl(tmp_path / "in.jsonl", [{"system": "S", "conversations": conversation}]))
    assert get_response_prompt(record) == [{"role": "system", "content": "S"}, *build_messages("a")]


def test_record_rollout_preserves_explicit_steps(tmp_path):
    (record,) = read_responses(write_jsonl(tmp_path / "in.jsonl", [{"Problem": "Q", "steps": ["x.\n\nWait, y", "z"]}]))
    assert [step.text for step in build_rollout_from_record(TOKENIZER, record).steps] == ["x.\n\nWait, y\n\n", "z"]


def test_response_prompt_excludes_turns_after_last_response(tmp_path):
    (record,) = read_responses(
        write_jsonl(tmp_path / "in.jsonl", [{"messages": build_messages("a", "b", "c", "d", "thanks")}])
    )
    assert (get_response_prompt(record), record.get_response()) == (build_messages("a", "b", "c"), "d")


@pytest.mark.parametrize("as_list", [False, True])
def test_read_responses_expands_retruthqa_rows(tmp_path, as_list):
    row = {"question": "Q", "pos_reasoning_paths_split": [["a", "b"]], "neg_reasoning_paths_split": [["c"], ["d"]]}
    (path := tmp_path / "in.jsonl").write_text(json.dumps([row], indent=1) if as_list else json.dumps(row))
    actual = [
        (record.get_prompt(), record.get_response(), record.get_bool("hallucinated")) for record in read_responses(path)
    ]
    assert actual == [("Q", "a\n\nb", False), ("Q", "c", True), ("Q", "d", True)]


def test_read_responses_validates_columns_of_json_array(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(json.dumps([{"prompt": "Q", "response": "a", "topic": "t"}]))
    with pytest.raises(UserError, match="no column 'topci'"):
        list(read_responses(path, extra_columns=["topci"]))


@pytest.mark.parametrize("span", [{"start": 1, "end": 4}, {"start": -1, "end": 2}, {"start": "0", "end": 2}, {}])
def test_read_spans_rejects_invalid_offsets(tmp_path, span):
    (record,) = read_responses(
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Q", "response": "abc", "spans": [span]}])
    )
    with pytest.raises(UserError, match=r"line 1: a span runs from .* the response has 3 characters"):
        parse_spans(record)
