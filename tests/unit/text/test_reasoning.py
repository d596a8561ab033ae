import re
from pathlib import Path
from random import Random

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from rlmech.grading import extract_final_answer
from rlmech.text import reasoning as reasoning_module
from rlmech.text.reasoning import DELIMITERS, THINK, find_open_delimiter, starts_with_single_block, strip_reasoning
from rlmech.text.steps import find_step_starts

parametrize_delimiters = pytest.mark.parametrize("delimiter", DELIMITERS, ids=lambda delimiter: delimiter.opening)


@parametrize_delimiters
def test_extract_final_answer_ignores_reasoning(delimiter):
    reasoning = rf"{delimiter.opening}Perhaps \boxed{{3}}."
    other_closing = "[/THINK]" if delimiter is THINK else THINK.closing
    assert extract_final_answer(f"{reasoning}{delimiter.closing}It is 7.") == "7"
    assert extract_final_answer(rf"\boxed{{3}}{delimiter.closing}It is 7.") == "7"
    assert extract_final_answer(reasoning) is None
    assert extract_final_answer(f"{reasoning}{other_closing}It is 7.") is None


@parametrize_delimiters
def test_find_step_starts_splits_after_closing_delimiter(delimiter):
    reasoning = f"{delimiter.opening}\n\nAdd them{delimiter.closing}"
    assert find_step_starts(f"{reasoning}Seven") == [len(reasoning)]


@parametrize_delimiters
def test_starts_with_single_block_requires_one_leading_block(delimiter):
    block = f"{delimiter.opening}Add.{delimiter.closing}"
    assert starts_with_single_block(f"\n{block}7")
    assert not any(map(starts_with_single_block, [f"So {block}7", f"{block}{block}7", delimiter.opening * 2, "7"]))


@parametrize_delimiters
def test_find_open_delimiter_reads_only_assistant_turn(delimiter):
    assert find_open_delimiter(f"Assistant:{delimiter.opening}\n") is delimiter
    assert find_open_delimiter(f"Assistant:{delimiter.opening}\nFirst, ", prefill="First, ") is delimiter
    assert find_open_delimiter(f"Assistant:{delimiter.opening}\n{delimiter.closing}") is None
    assert find_open_delimiter(f"User: Start with {delimiter.opening}.\nAssistant:") is None


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "inkling", "muse_glimmer", "muse_spark"])
def test_strip_reasoning_reads_trl_chat_templates(name):
    template = Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text("utf-8")
    turn = {"role": "assistant", "content": "SEVEN", "reasoning_content": "THREE", "thinking": "THREE"}
    [text], _ = render_jinja_template([[{"role": "user", "content": "Add."}, turn]], chat_template=template)
    assert strip_reasoning(text).strip().startswith("SEVEN")
    assert strip_reasoning(text[: text.index("THREE") + len("THREE")]) == ""


def test_find_delimiters_matches_full_search():
    fragments = [text for delimiter in DELIMITERS for text in (delimiter.opening, delimiter.closing)]
    fragments += [part for text in fragments for part in re.split(r"(?=<)| ", text)] + [" ", "a<b", "to=user"]
    rng = Random(0)
    for _ in range(500):
        text = "".join(rng.choices(fragments, k=8))
        expected = [match.span() for match in re.finditer(reasoning_module.DELIMITER_REGEX, text)]
        assert [match.span() for match in reasoning_module._find_delimiters(text)] == expected, text
