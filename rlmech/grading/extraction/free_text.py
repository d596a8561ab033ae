"""Extracts the answer from text that has no box."""

import re

from rlmech.grading.equivalence.numeric import are_literals_equal
from rlmech.grading.extraction.quantities import find_value_masks, select_asserted_quantity
from rlmech.grading.masking import MASK_REGEX, MaskedText
from rlmech.grading.normalization import extract_last_right_hand_side, find_words, normalize_answer

WINDOW_LENGTH = 2000  # characters read from the end of a response, which bounds the cost of every pattern
_MAX_TRAILING_SENTENCES = 3  # sentences without a quantity that may follow the answer

UNCERTAINTY_REGEX = r"maybe|perhaps|possibly|(?:might|could|may)(?: also)? be(?! [a-z]+e[dn]\b)|alternatively"
ANSWER_PREFIX_REGEX = (
    r"\banswer(?: to (?:the|this|your) \w+)?[* ]*+(?:(?:is|would be|should be|must be)\b[* ]*+:?|[:=])[*\s]*+"
)
RETRACTION = re.compile(
    r"\b(?:(?:that|this|it|which)(?: answer)?(?: is| was|'s) (?:wrong|incorrect|not (?:right|correct))"
    r"|I(?: am|'m) not sure|I (?:cannot|can't|don't|do not) (?:tell|know|say))\b",
    re.IGNORECASE,
)

_ANSWER_MARKER = re.compile(r"^#### *(?=\S+ *$)|<answer>", re.MULTILINE)
_STATED_ANSWER = re.compile(ANSWER_PREFIX_REGEX + "(.+)", re.IGNORECASE)
_CONCLUSION = re.compile(r"\W*(?:so|therefore|thus|hence|finally|actually|wait|no|in (?:total|conclusion))\b", re.I)
_ROOTS = re.compile(rf"\b([a-z]) ?= ?{MASK_REGEX}(?:(?:,|,? and|,? or) \1 ?= ?{MASK_REGEX})+")
_UNCERTAIN_SENTENCE = re.compile(
    rf"\b(?:{UNCERTAINTY_REGEX})\b|^\W*or\b|\bbetween {MASK_REGEX} and {MASK_REGEX}[*. ]*$|\?[*\"]*$", re.IGNORECASE
)
_ALTERNATIVES = re.compile(
    rf"({MASK_REGEX})\**( [a-z]+)?[ ,(]*\bor\b(?: [a-z]+){{0,3}} \**(?=({MASK_REGEX})\**( [a-z]+)?)", re.I
)
_MEASUREMENT_UNIT = re.compile(
    r" (?:second|minute|hour|day|week|month|year|inch|foot|feet|yard|mile|ounce|pound|gallon|cent|dollar|degree|radian"
    r"|[a-z]*(?:met(?:er|re)|lit(?:er|re)|gram)|[ckm]?[mgl])(?:e?s)?"
)
_ARITHMETIC = re.compile(r"(?=.*[\d)] ?[-+*\\])(?:[-+*\d., ()/]|\\times|\\div|\\cdot)++")  # with a binary operator


def extract_free_text_answer(free_text: str, stated_only: bool = False) -> str | None:
    """Return the last stated answer ("the answer is ...") in `free_text`, or None if there is no single answer.

    Without a stated answer, and unless `stated_only` is set, return the quantity that the last sentence asserts.

    >>> extract_free_text_answer("So, Mia has 19 apples left in her 2 baskets.")
    '19'
    >>> extract_free_text_answer("It is 3 or 5 or 7.") is None
    True
    """
    if len(free_text) > WINDOW_LENGTH:  # start on a new line, so as not to start inside a formula
        free_text = free_text.rstrip()[-WINDOW_LENGTH:].split("\n", 1)[-1]
    text = MaskedText(_ANSWER_MARKER.sub("\nAnswer: ", free_text).replace("</answer>", "\n"))
    index = _find_stated_answer_index(text)
    if index is None and not stated_only:
        index = _find_conclusion_index(text)
    if index is None or RETRACTION.search(" ".join(text.sentences[index:])):
        return None
    answer = _extract_sentence_answer(text, text.sentences[index])
    if not answer or _ARITHMETIC.fullmatch(normalize_answer(answer)):  # "12 + 7" only restates the problem
        return None
    return None if index > 0 and _contradicts_previous_sentence(text, index, answer) else answer


def _find_stated_answer_index(text: MaskedText) -> int | None:
    """Return the index of the last stated answer, or None if a later sentence concludes otherwise or is uncertain."""
    for index, sentence in reversed(list(enumerate(text.sentences))):
        if _extract_statement(sentence):
            return index
        if find_value_masks(text, sentence) and (_CONCLUSION.match(sentence) or _UNCERTAIN_SENTENCE.search(sentence)):
            break
    return None


def _find_conclusion_index(text: MaskedText) -> int | None:
    """Return the index of the last sentence with a quantity, or 0 if `text` is a single word."""
    for index in reversed(range(len(text.sentences))[-1 - _MAX_TRAILING_SENTENCES :]):
        if find_value_masks(text, text.sentences[index]):
            return index
    return 0 if len(text.sentences) == 1 and " " not in text.sentences[0] else None


def _extract_statement(sentence: str) -> str | None:
    """Return the text after "the answer is" in `sentence`, or None if it is missing or starts an explanation."""
    if not (match := _STATED_ANSWER.search(sentence)):
        return None
    statement = match[1].strip("*.! ")
    is_name = len(statement.split()) <= 2 and not statement.endswith(":") and statement not in {"correct", "right"}
    return statement if is_name or re.match(MASK_REGEX, statement) or not find_words(statement) else None


def _extract_sentence_answer(text: MaskedText, sentence: str) -> str | None:
    if roots := _ROOTS.search(sentence):
        return ", ".join(text.quantities[mask] for mask in re.findall(MASK_REGEX, roots[0]))
    if _UNCERTAIN_SENTENCE.search(sentence) or _offers_alternatives(text, sentence):
        return None
    if statement := _extract_statement(sentence):
        sentence = re.split(r",? which\b", statement)[0]
    sentence = sentence.rstrip(".! ")
    if find_value_masks(text, sentence) and (
        find_words(sentence) or re.search(rf"{MASK_REGEX}[ *]+{MASK_REGEX}", sentence)
    ):
        return select_asserted_quantity(text, sentence)
    formula_or_name = text.restore_quantities(sentence).strip("* ")
    return extract_last_right_hand_side(formula_or_name) if re.search(r"\w", formula_or_name) else None


def _offers_alternatives(text: MaskedText, sentence: str) -> bool:
    """Return True for "18 or 19 apples", and False for "0.5 or 50%" and "90 minutes, or 1.5 hours"."""
    for first, unit, second, other_unit in _ALTERNATIVES.findall(sentence):
        is_conversion = (
            unit != other_unit and _MEASUREMENT_UNIT.fullmatch(unit) and _MEASUREMENT_UNIT.fullmatch(other_unit)
        )
        if not is_conversion and not are_literals_equal(text.quantities[first], text.quantities[second]):
            return True
    return False


def _contradicts_previous_sentence(text: MaskedText, index: int, answer: str) -> bool:
    """Return whether sentence `index` repeats the previous one with another value, as in "It is 17. It is 18."."""
    previous_sentence, sentence = text.sentences[index - 1 : index + 1]
    if re.sub(MASK_REGEX, "#", previous_sentence).rstrip(".!") != re.sub(MASK_REGEX, "#", sentence).rstrip(".!"):
        return False
    return "=" not in text.restore_quantities(sentence) and not are_literals_equal(
        _extract_sentence_answer(text, previous_sentence) or answer, answer
    )
