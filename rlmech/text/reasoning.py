"""The delimiters that separate a model's reasoning from its answer. No other module lists them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningDelimiter:
    """The text that opens a reasoning block, and the text between the block and the answer.

    `opening_regex` and `closing_regex` replace the literal texts in searches, for formats that have variants.
    """

    opening: str
    closing: str
    opening_regex: str = ""
    closing_regex: str = ""


THINK = ReasoningDelimiter("<think>", "</think>")
DELIMITERS = (
    THINK,  # DeepSeek, Qwen, GLM, Nemotron, OLMo and most others
    ReasoningDelimiter("[THINK]", "[/THINK]"),  # Mistral
    ReasoningDelimiter("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningDelimiter("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ReasoningDelimiter("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningDelimiter("◁think▷", "◁/think▷"),  # Kimi-VL
    ReasoningDelimiter("<thought>", "</thought>"),  # EXAONE Deep
    ReasoningDelimiter("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker, Sky-T1 and Bespoke-Stratos
    ReasoningDelimiter(  # Harmony (gpt-oss), where only the final channel is the answer
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        r"<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?",
        r"(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final ?(?:<\|constrain\|>\w{1,20})?<\|message\|>",
    ),
    ReasoningDelimiter(  # Inkling
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        closing_regex=r"(?:<\|end_message\|><\|message_model\|>)?<\|content_text\|>",
    ),
    ReasoningDelimiter(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        r" ?to=self<\|message\|>",
        r"<\|eom\|><\|start\|>assistant(?: to=user)?<\|message\|>| ?to=user<\|message\|>",
    ),
)

_OPENINGS = {delimiter: re.compile(delimiter.opening_regex or re.escape(delimiter.opening)) for delimiter in DELIMITERS}
_CLOSINGS = {delimiter: re.compile(delimiter.closing_regex or re.escape(delimiter.closing)) for delimiter in DELIMITERS}
_ANSWER_MARKUP = re.compile(r"<\|(?:return|end|end_message|eot|(?:START|END)_RESPONSE|(?:begin|end)_of_solution)\|>")

# Regular expressions without capturing groups, for use inside other patterns.
CLOSING_REGEX = "(?:{})".format("|".join(pattern.pattern for pattern in _CLOSINGS.values()))
DELIMITER_REGEX = "(?:{}|{})".format("|".join(pattern.pattern for pattern in _OPENINGS.values()), CLOSING_REGEX)
_ANY_DELIMITER = re.compile(DELIMITER_REGEX)
# Every delimiter has a tag start within its first `_MAX_TAG_OFFSET` characters.
_TAG_START = re.compile(r"<[|/a-z]|\[[/A-Z]|◁")
_MAX_TAG_OFFSET = len(" to=self")


def find_answer_start(response: str) -> int | None:
    """Return the index after the last reasoning block: 0 without a block, None if a block is still open."""
    open_delimiter, answer_start = _scan_blocks(response)
    return None if open_delimiter else answer_start


def strip_reasoning(response: str) -> str:
    """Return the text after the last reasoning block, or "" if a block is still open.

    A closing delimiter without an opening one ends a block that the chat template opened.

    >>> strip_reasoning("[THINK]3?[/THINK]7"), strip_reasoning("3?</think>7"), strip_reasoning("<think>3?")
    ('7', '7', '')
    """
    answer_start = find_answer_start(response)
    return "" if answer_start is None else _ANSWER_MARKUP.sub("", response[answer_start:])


def has_reasoning(response: str) -> bool:
    """Return whether `response` contains an opening or a closing delimiter."""
    return any(_find_delimiters(response))


def starts_with_single_block(response: str) -> bool:
    """Return whether `response` starts with a closed reasoning block and contains no other delimiter."""
    text = response.lstrip()
    matches = list(_find_delimiters(text))
    if len(matches) != 2 or matches[0].start() > 0:
        return False
    delimiter = _identify_opening(matches[0][0])
    return delimiter is not None and bool(_CLOSINGS[delimiter].fullmatch(matches[1][0]))


def find_open_delimiter(prompt: str, prefill: str = "") -> ReasoningDelimiter | None:
    r"""Return the delimiter of the reasoning block that a rendered prompt ends in, if any.

    A delimiter that a system or user turn only mentions opens no block.

    Args:
        prompt: The rendered prompt, or its last few tokens, with special tokens.
        prefill: The start of the assistant's turn, if `prompt` ends with one.

    >>> find_open_delimiter("Assistant: <think>\n").opening, find_open_delimiter("Use <think> tags. Assistant:")
    ('<think>', None)
    """
    template_text = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
    opening = next((delimiter.opening for delimiter in DELIMITERS if template_text.endswith(delimiter.opening)), "")
    return _scan_blocks(opening + prefill)[0]


def _scan_blocks(text: str) -> tuple[ReasoningDelimiter | None, int]:
    """Return the delimiter that is open at the end of `text`, and the index after the last closed block."""
    open_delimiter = None
    answer_start = 0
    for match in _find_delimiters(text):
        if open_delimiter is None:
            open_delimiter = _identify_opening(match[0])
            answer_start = match.end()
        elif _CLOSINGS[open_delimiter].fullmatch(match[0]):  # another format's delimiter does not close the block
            open_delimiter = None
            answer_start = match.end()
    return open_delimiter, answer_start


def _find_delimiters(text: str) -> Iterator[re.Match[str]]:
    """Yield the matches of `_ANY_DELIMITER`. It has no literal prefix, so a search of the entire `text` is slow."""
    next_index = 0
    for tag in _TAG_START.finditer(text):
        for index in range(max(next_index, tag.start() - _MAX_TAG_OFFSET), tag.start() + 1):
            next_index = index + 1
            if match := _ANY_DELIMITER.match(text, index):
                next_index = match.end()
                yield match
                break


def _identify_opening(text: str) -> ReasoningDelimiter | None:
    return next((delimiter for delimiter, pattern in _OPENINGS.items() if pattern.fullmatch(text)), None)
