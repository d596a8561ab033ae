"""Extracts the final answer of a response from its boxes, or else from its free text."""

import re
from itertools import islice, pairwise

from rlmech.grading.equivalence.numeric import are_literals_equal
from rlmech.grading.extraction.boxes import Box, find_boxes
from rlmech.grading.extraction.free_text import RETRACTION, UNCERTAINTY_REGEX, WINDOW_LENGTH, extract_free_text_answer
from rlmech.grading.normalization import MAX_ANSWER_LENGTH
from rlmech.text.reasoning import strip_reasoning

_MAX_BOX_COUNT = 32  # boxes in one answer
_MAX_BOX_DISTANCE = 60  # characters between boxes that can be parts of one answer
_MAX_HEADINGS = 4  # matches of `_NEW_QUESTION` that are examined
_NEW_QUESTION = re.compile(r"\n[#* ]{0,8}(?:Question|Problem|Q|Human|User)(?: \d{1,3})?\*{0,2}:")
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[\d;]{0,32}[A-Za-z]|\x00")  # ANSI escape codes and NUL
_TRANSITION = re.compile(r"\b(?:wrong|incorrect|mistake|wait|actually|no|final|so|therefore|thus|hence|then)\b", re.I)
_CORRECTION = re.compile(r"\b(?:actually|wait|instead|mistake|correction|no,)", re.IGNORECASE)
_CONJUNCTION = re.compile(r"^[^.]*(?:[,;]|\b(?:and|or)\b)")
_ALTERNATIVE = re.compile(rf"\b(?:or|{UNCERTAINTY_REGEX})\b", re.IGNORECASE)
_OR_AFTER = re.compile(
    rf"(?:[\s$,.(]|\\[)\]])*(?:(?:or|{UNCERTAINTY_REGEX}) )+(?:it is )?\$?(-?\d(?:[\d/%]|[.,]\d)*+)(?! [a-z])", re.I
)
_PERCENT_AFTER = re.compile(r"(?:[ $]|\\[ ,)\]]){0,8}(?:\\?%|per ?cent\b)")
_OR_BEFORE = re.compile(r"(?<![\w{}./])(-?\d[\d./%]*+)[$, ]* or (?:[\s$]|\\[(\[])*$")


def extract_final_answer(response: str, truncated: bool = False) -> str | None:
    r"""Return the answer that `response` gives after its reasoning, or None if it gives no single answer.

    The answer is the last box, or else the conclusion of the free text. If the response is `truncated`, only a closed
    box or an answer stated in a complete sentence counts.

    >>> extract_final_answer(r"I first got \boxed{3}. That was wrong. Final answer: \boxed{7}")
    '7'
    >>> extract_final_answer("Tom has 12 + 7 = 19 apples."), extract_final_answer("Tom has 12 + 7 = 19", truncated=True)
    ('19', None)
    """
    text = select_answer_text(response)
    boxes = [box for box in find_boxes(text) if box.content != ""]
    trailing_text = text[boxes[-1].end :] if boxes else text
    if truncated:
        trailing_text = drop_incomplete_sentence(trailing_text)
    if not boxes:
        answer = extract_free_text_answer(trailing_text, stated_only=truncated)
    elif retraction := RETRACTION.search(trailing_text[:WINDOW_LENGTH]):
        answer = extract_free_text_answer(trailing_text[retraction.end() :], stated_only=truncated)
    else:
        has_correction = _CORRECTION.search(trailing_text)
        corrected_answer = extract_free_text_answer(trailing_text, stated_only=True) if has_correction else None
        answer = corrected_answer or _extract_boxed_answer(text, boxes)
    return answer if answer and len(answer) <= MAX_ANSWER_LENGTH else None


def select_answer_text(response: str) -> str:
    """Return the text after the reasoning, up to any new question that the model appends after its answer."""
    text = _CONTROL_SEQUENCE.sub("", strip_reasoning(response))
    for heading in islice(_NEW_QUESTION.finditer(text), _MAX_HEADINGS):
        preceding_text = text[: heading.start()]
        has_box = any(box.content for box in find_boxes(preceding_text))
        if has_box or extract_free_text_answer(preceding_text, stated_only=True):
            return preceding_text + "\n"
    return text


def drop_incomplete_sentence(text: str) -> str:
    """Remove the last sentence of a truncated `text`. A final period may be a decimal point, so it ends no sentence."""
    end = max(text.rfind(terminator) for terminator in (". ", "! ", "? ", "\n", "</answer>"))
    return text[: end + 1].removesuffix("<")


def _extract_boxed_answer(text: str, boxes: list[Box]) -> str | None:
    """Return the content of the last box, joined to the preceding boxes if they are parts of the same answer."""
    last_box = boxes[-1]
    if last_box.content is None or len(last_box.content) > MAX_ANSWER_LENGTH:
        return None
    following_text = text[last_box.end : last_box.end + _MAX_BOX_DISTANCE]
    alternative = _OR_AFTER.match(following_text) or _OR_BEFORE.search(_get_preceding_text(text, last_box))
    percent_sign = "%" if _PERCENT_AFTER.match(text, last_box.end) else ""
    spellings = (last_box.content, last_box.content + percent_sign)
    if alternative and not any(are_literals_equal(alternative[1], spelling) for spelling in spellings):
        return None
    parts = [last_box.content]
    for box, previous_box in pairwise(reversed(boxes[-_MAX_BOX_COUNT:])):
        separator = text[previous_box.end : box.start]
        if len(separator) > _MAX_BOX_DISTANCE or _TRANSITION.search(separator) or not previous_box.content:
            break
        if are_literals_equal(previous_box.content[:MAX_ANSWER_LENGTH], parts[0]):
            continue
        is_root = "=" in separator + parts[0]  # x = 3 or x = 5
        if _ALTERNATIVE.search(separator) and not is_root:
            return None
        if _CONJUNCTION.search(separator):
            parts.insert(0, previous_box.content)
        elif _extract_letters(_get_preceding_text(text, previous_box)).endswith(_extract_letters(separator)):
            return None  # competing answers: the separator is empty or repeats the previous prefix
        else:
            break
    return ", ".join(parts)


def _get_preceding_text(text: str, box: Box) -> str:
    return text[max(0, box.start - _MAX_BOX_DISTANCE) : box.start]


def _extract_letters(text: str) -> str:
    return re.sub(r"\\[a-z]+|[\W\d]", "", text).lower()
