"""Extracts the option letter that a response selects in a multiple-choice question."""

import re

from rlmech.grading.extraction.answer import drop_incomplete_sentence, extract_final_answer, select_answer_text
from rlmech.grading.extraction.boxes import find_boxes
from rlmech.grading.extraction.free_text import ANSWER_PREFIX_REGEX, RETRACTION, UNCERTAINTY_REGEX, WINDOW_LENGTH
from rlmech.grading.normalization import normalize_answer

# Before a lowercase word, "A" is the article and "I" the pronoun, unless that word could not follow them.
_LETTER = (
    r"(?<![^\W是为选案或和])(?<!['-])"
    r"(?:[B-HJ]|[AI](?! (?!(?:is|or|and|because|since|as|but|with)\b)[a-z]))(?![\w'’+-]| ?=)"
)
_LETTER_PREFIX = r"(?:[\s*$(\[{\"']|\\[(\[]|\\(?:text|math)[a-z]*\{|(?i:option|choice|letter)){0,12}+"
_LETTER_SUFFIX = r"[)\]*$}\\ ]{0,8}"
_CHOICE_PHRASE = (
    rf"(?i:{ANSWER_PREFIX_REGEX}|<answer>|^####"
    r"|\b(?:correct|best|right|closest|nearest|my|final) (?:option|choice)(?: is:?|:)"
    r"|\b(?:I|we)(?: would| will|['’]d|['’]ll)? (?:choose|pick|select|go with)"
    r"|[\"']answer[\"'] ?:|(?:答案[是为]?|故选)[:： ]*+)"
)

_STATED_CHOICE = re.compile(rf"(?i:the )?{_CHOICE_PHRASE}{_LETTER_PREFIX}({_LETTER}|[a-j](?=\)|\.?$))", re.MULTILINE)
_CONFIRMED_CHOICE = re.compile(rf"(?i:option )?({_LETTER})[)*]* is (?:the )?(?:correct|right|best|answer)\b")
_LABEL = re.compile(rf"{_LETTER_PREFIX}([A-J]|[a-j]$)(?:[*\s]*+$|\**[).:\]])")
_ALTERNATIVE_BEFORE = re.compile(rf"({_LETTER}){_LETTER_SUFFIX},? (?:or|and) {_LETTER_PREFIX}$")
_ALTERNATIVE_AFTER = re.compile(
    rf"(?:(?:[^\n.]{{0,60}}?|\W{{1,8}}(?:Or |It )?)\b(?i:or|{UNCERTAINTY_REGEX})\b"  # B or C
    rf"|{_LETTER_SUFFIX}(?:[,/&，、或和]|and\b)"  # B, C
    rf"|{_LETTER_SUFFIX}(?<= )(?=\(?[A-J]\b\W{{0,3}}(?:$|[A-J]\b)))"  # B C D
    rf"{_LETTER_PREFIX}({_LETTER})(?!\)? (?:is|are) (?:not|wrong|incorrect))"
)


def extract_choice(response: str, truncated: bool = False) -> str | None:
    r"""Return the letter from A to J that `response` selects after its reasoning, or None if it selects no single one.

    The letter may be boxed, stated, or the label of the first or last line. If the response is `truncated`, its
    incomplete last sentence is ignored.

    >>> extract_choice(r"\boxed{B}. A catalyst would not help."), extract_choice("The answer is B or C.")
    ('B', None)
    """
    text = select_answer_text(response)
    if boxes := find_boxes(text):
        preceding_text = text[: boxes[-1].start][-WINDOW_LENGTH:]
        text = text[boxes[-1].end :]
        content = normalize_answer(extract_final_answer(response, truncated) or "")
        if label := _LABEL.match(content) or _STATED_CHOICE.match(content):
            return _reject_if_ambiguous(label[1], preceding_text, content[label.end(1) :], text[:WINDOW_LENGTH])
    if truncated:
        text = drop_incomplete_sentence(text)
    text = re.sub(r"[^\S\n]+", " ", text.rstrip()[-WINDOW_LENGTH:]).lstrip()
    if matches := list(_STATED_CHOICE.finditer(text)) or list(_CONFIRMED_CHOICE.finditer(text)):
        return _select_last_choice(text, matches)
    return None if truncated or not text else _extract_line_label(text)


def _select_last_choice(text: str, matches: list[re.Match[str]]) -> str | None:
    """Return the letter of the last of `matches`, or None if `text` qualifies, retracts or contradicts it."""
    last_match = matches[-1]
    if len(matches) > 1 and matches[-2][1] != last_match[1]:
        separator = text[matches[-2].end() : last_match.start()]
        if not re.search(r"\w", separator):  # consecutive choices, with no reasoning between them
            return None
    sentence_prefix = re.split(r"[.;\n]", text[: last_match.start()])[-1]
    is_uncertain = re.search(rf"\b(?:{UNCERTAINTY_REGEX})\b", sentence_prefix, re.IGNORECASE)
    if is_uncertain or RETRACTION.search(text, last_match.end()):
        return None
    return _reject_if_ambiguous(last_match[1], sentence_prefix, text[last_match.end(1) :])


def _extract_line_label(text: str) -> str | None:
    """Return the label of the first or last line, as in "C. Benzene", or None if lines have different labels."""
    labels = [_LABEL.match(line) for line in text.splitlines()]
    label = labels[-1] or labels[0]
    if not label or any(other and other[1] != label[1] for other in labels):
        return None
    return _reject_if_ambiguous(label[1], "", label.string[label.end(1) :])


def _reject_if_ambiguous(letter: str, preceding_text: str, *following_texts: str) -> str | None:
    """Return `letter` in uppercase, or None if the adjacent text offers another letter as an alternative."""
    letter = letter.upper()
    alternatives = [_ALTERNATIVE_BEFORE.search(preceding_text), *map(_ALTERNATIVE_AFTER.match, following_texts)]
    return None if any(match and match[1] != letter for match in alternatives) else letter
