"""Selects the quantity that a masked sentence asserts as its result."""

import re
from enum import IntEnum

from rlmech.grading.equivalence.numeric import are_literals_equal, parse_number
from rlmech.grading.masking import MASK_REGEX, MaskedText
from rlmech.grading.normalization import extract_last_right_hand_side, normalize_answer

_MAX_QUANTITIES = 40  # a sentence with more is an enumeration, and asserts none
_CONTEXT_LENGTH = 40  # characters before a quantity that determine its salience

_SUBORDINATE_CLAUSE = re.compile(
    r"\([^()=]*\)|\([^()]*\)(?=\W*$)|\b(?:because|since)\b[^,]*|, (?:not|including)\b[^,]*"
    r"|\b(?:after|when|if|given|assuming|while|as)\b[^,=]*+(?!=)",
    re.IGNORECASE,
)
_CONSEQUENCE = re.compile(
    r"\b(?:so|therefore|thus|hence|then|which means|leaving|giving|making|(?:and|but) now)\b|; (?=[a-z])", re.IGNORECASE
)

_QUALIFIERS = r"(?:(?:approximately|about|exactly|only|just|now|still|also|indeed|therefore) )*[*$ ]*$"
_AFTER_EQUALS = re.compile(rf"(?:[=≈]|\bequals|\bequal to) ?{_QUALIFIERS}")
_AFTER_VERB = re.compile(rf"(?:\b(?:is|are|was|were|be|has|have|had|total of|left with)|:) {_QUALIFIERS}", re.I)
_AFTER_PREPOSITION = re.compile(
    r"\b(?:in|for|of|on|at|from|to|with|by|per|over|into|among|than|the|her|his|their|its|each|every|all|these|those"
    r"|first|last|next|remaining|other|same|and|or|day|week|year) \**$",
    re.IGNORECASE,
)
_AFTER_PURPOSE = re.compile(r"\b(?:to [a-z]+|(?:from|by|for) [a-z]+ing) $")
_AFTER_NEGATION = re.compile(
    r"(?:\bnot|n't|\bnever)(?: (?:be|have|equal|equal to))? \**$|(?:\bthan|\bleast|\bmost|[<>≤≥≠]|!=) ?$"
)
_MODIFIER = re.compile(r"-[a-z]| (?:more|fewer|less|times)(?: \w+)? (?:than|as)\b")
_OPERATOR = r"(?:[-–−+*/×÷^x]|\\times|\\div|plus|minus|times|(?:divided|multiplied) by)"
_OPERATION = re.compile(rf"({MASK_REGEX})(?: [a-z]+){{0,2}}[ )]*{_OPERATOR}[ (]*(?=({MASK_REGEX}))")
_SERIES = re.compile(rf"{MASK_REGEX}(?:(?:[,;]| and|, and) {MASK_REGEX})++")
# A second candidate and its separator: "17 18", "17 to 18", "17 apples, 18 apples".
_NEXT_CANDIDATE = re.compile(rf"\**(?:,? | to |(?: [a-z]+)?(?:,|,? and) )\**({MASK_REGEX})(?! ?[-+*/=])")


class _Salience(IntEnum):
    """The grammatical role of a quantity, ordered by how likely it is to be the sentence's result."""

    NONE = 0  # "not 5", "5 + 2"
    MODIFIER = 1  # "in her 5 baskets"
    SENTENCE_START = 2  # "5 baskets hold"
    PURPOSE = 3  # "to fill 5 baskets"
    MENTION = 4  # "she sold 5"
    PREDICATE = 5  # "the total is 5"
    RESULT = 6  # "3 + 2 = 5"
    BOLD = 7  # "**5**"


def find_value_masks(text: MaskedText, sentence: str) -> list[re.Match[str]]:
    """Return the masks in `sentence` that represent values, excluding variable names such as "the value of $x$"."""
    return [
        mask
        for mask in re.finditer(MASK_REGEX, sentence)
        if re.search(r"[\d=π]|\\pi|\\infty", text.quantities[mask[0]]) or _AFTER_VERB.search(_get_preceding_text(mask))
    ]


def select_asserted_quantity(text: MaskedText, sentence: str) -> str | None:
    """Return the most salient quantity in the last main clause of `sentence`, or None if different ones tie."""
    if len(re.findall(MASK_REGEX, sentence)) > _MAX_QUANTITIES:
        return None
    for candidate_sentence in (_SUBORDINATE_CLAUSE.sub("", sentence), sentence):
        for clause in reversed(_CONSEQUENCE.split(candidate_sentence)):
            if masks := find_value_masks(text, clause):
                return _extract_series(text, clause) or _select_most_salient(text, masks)
    return None


def _extract_series(text: MaskedText, clause: str) -> str | None:
    """Return the entire list in a `clause` such as "the roots are 1, 2 and 3". Only a list-valued gold matches it."""
    for series in _SERIES.finditer(clause):
        if _AFTER_VERB.search(_get_preceding_text(series)) and not clause[series.end() :].strip("*, "):
            return ", ".join(
                extract_last_right_hand_side(text.quantities[mask]) for mask in re.findall(MASK_REGEX, series[0])
            )
    return None


def _select_most_salient(text: MaskedText, masks: list[re.Match[str]]) -> str | None:
    """Return the quantity with the highest salience among the `masks` of one clause, or None if it is ambiguous."""
    clause = masks[0].string
    operands = {mask for pair in _OPERATION.findall(clause) for mask in pair}
    saliences = [
        _Salience.NONE if mask[0] in operands else _compute_salience(mask, text.quantities[mask[0]]) for mask in masks
    ]
    max_salience = max(saliences)
    if max_salience == _Salience.NONE:
        return None
    top_masks = [mask for mask, salience in zip(masks, saliences, strict=True) if salience == max_salience]
    if max_salience == _Salience.RESULT:  # each result of a calculation supersedes the previous one
        if masks[-1][0] in operands:
            return None  # the calculation is incomplete
        top_masks = top_masks[-1:]
    candidates = [mask[0] for mask in top_masks]
    if max_salience != _Salience.BOLD and (next_candidate := _NEXT_CANDIDATE.match(clause, top_masks[-1].end())):
        candidates.append(next_candidate[1])
    answer, *alternatives = (extract_last_right_hand_side(text.quantities[mask]) for mask in candidates)
    return answer if all(are_literals_equal(answer, alternative) for alternative in alternatives) else None


def _compute_salience(mask: re.Match[str], quantity: str) -> _Salience:
    preceding_text = _get_preceding_text(mask)
    if _AFTER_NEGATION.search(preceding_text):
        return _Salience.NONE
    if preceding_text.endswith("**") and mask.string.count("**", 0, mask.start()) % 2:
        return _Salience.BOLD
    if _AFTER_EQUALS.search(preceding_text) or ("=" in quantity and not _AFTER_PREPOSITION.search(preceding_text)):
        return _Salience.RESULT
    if _MODIFIER.match(mask.string, mask.end()) or re.fullmatch(r"\d+(?:st|nd|rd|th)", quantity):
        return _Salience.MODIFIER
    if _AFTER_VERB.search(preceding_text):
        return _Salience.PREDICATE
    if _AFTER_PREPOSITION.search(preceding_text) or not parse_number(normalize_answer(quantity)):
        return _Salience.MODIFIER
    if _AFTER_PURPOSE.search(preceding_text):
        return _Salience.PURPOSE
    return _Salience.MENTION if re.search(r"\w", preceding_text) else _Salience.SENTENCE_START


def _get_preceding_text(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - _CONTEXT_LENGTH) : match.start()]
