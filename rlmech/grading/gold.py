"""Extracts the gold answer from a dataset's value, which may be a number, a formula or a worked solution."""

import re
from numbers import Number

from rlmech.data.columns import strip_gsm8k_rationale
from rlmech.grading.extraction.answer import extract_final_answer
from rlmech.grading.extraction.boxes import find_boxes
from rlmech.grading.extraction.free_text import extract_free_text_answer
from rlmech.grading.normalization import MAX_ANSWER_LENGTH, find_words, normalize_answer

_MAX_WORDS = 8  # a longer text is an explanation, which no answer matches
# Values that datasets store in place of an answer. "None" and "NA" are not among them: both can be answers.
_PLACEHOLDER = re.compile(
    r"proof|prove[dn]?|not ?(?:found|given|provided|available)|no ?answer|n/a|nan|null|todo|tbd"
    r"|see (?:the )?(?:solution|proof|above|below)|q\.?e\.?d|证明见解析|见解析|略",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"-?\d+(?:,\d+)*(?:\.\d+)?", re.ASCII)
# In JSON and YAML, "\frac" and "\text" with one backslash begin with a form feed and a tab.
_UNESCAPED_COMMANDS = {"\frac": r"\frac", "\text": r"\text", "\times": r"\times", "\boxed": r"\boxed"}


def extract_gold(gold: object) -> str | None:
    """Return `read_gold(gold)`, or None for a placeholder such as `proof`, which no correct response matches."""
    text = parse_gold(gold)
    if text is None or _PLAIN_NUMBER.fullmatch(text):  # the common case, which needs no normalization
        return text
    return None if _PLACEHOLDER.fullmatch(normalize_answer(text)) else text


def parse_gold(gold: object) -> str | None:
    r"""Return the unnormalized answer in `gold`, which is a number, a formula, a name or a worked solution, or None.

    >>> [parse_gold(gold) for gold in [18, "4 * 300 = 1200\n#### 1,200", r"So $x = \boxed{7}$.", "", float("nan")]]
    ['18', '1,200', '7', None, None]
    """
    if isinstance(gold, list | tuple) and len(gold) == 1:
        return parse_gold(gold[0])
    if not isinstance(gold, str | Number) or gold != gold:  # NaN differs from itself
        return None
    text = strip_gsm8k_rationale(str(gold))
    if len(text) <= MAX_ANSWER_LENGTH and _PLAIN_NUMBER.fullmatch(text.strip()):
        return text.strip()
    for unescaped_command, command in _UNESCAPED_COMMANDS.items():
        text = text.replace(unescaped_command, command)
    if find_boxes(text):
        text = extract_final_answer(text) or ""
    elif "answer" in text.lower():
        text = extract_free_text_answer(text, stated_only=True) or text
    if len(text) > MAX_ANSWER_LENGTH:
        return None
    normalized = normalize_answer(text)
    has_balanced_braces = len(re.findall(r"(?<!\\)\{", normalized)) == len(re.findall(r"(?<!\\)\}", normalized))
    is_answer = re.search(r"[^\W_]", normalized) and len(find_words(normalized)) <= _MAX_WORDS
    return text.strip() if has_balanced_braces and is_answer else None
