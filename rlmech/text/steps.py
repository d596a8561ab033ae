"""Finds the boundaries of a response's reasoning steps."""

import re
from itertools import pairwise
from typing import Literal

from rlmech.text.reasoning import CLOSING_REGEX, DELIMITER_REGEX

StepRule = Literal["paragraph", "sentence"]

# Display math is matched in order to skip it. The length bound avoids quadratic time on unclosed delimiters.
_DISPLAY_MATH = r"(?P<math>\$\$.{0,2000}?\$\$|\\\[.{0,2000}?\\\]|\\begin\{(?P<env>[\w*]+)\}.{0,2000}?\\end\{(?P=env)\})"
_SENTENCE_END = r"(?:(?<=[.!?])|\n)[^\S\n]*+"
_PARAGRAPH = rf"{CLOSING_REGEX}\s*|\n[^\S\n]*\n\s*|{_SENTENCE_END}(?=(?:Wait|But|However|Hmm+|Alternatively)\b)"
_LIST_NUMBER = r"(?P<number>^[^\S\n]{0,8}\d{1,3}\.[^\S\n]+)"
_STEP_BOUNDARIES = {
    "paragraph": re.compile(rf"{_DISPLAY_MATH}|{_PARAGRAPH}", re.S),
    "sentence": re.compile(
        rf"{_DISPLAY_MATH}|{_LIST_NUMBER}|{CLOSING_REGEX}\s*|\n\s*|(?<=[.!?])\s++(?![a-z])", re.S | re.M
    ),
}
_ABBREVIATION = re.compile(r"\b(?:St|Mt|Mr|Mrs|Ms|Dr|Prof|[A-Z]\. ?[A-Z])\. $")
_DELIMITER = re.compile(DELIMITER_REGEX)


def find_step_starts(text: str, rule: StepRule = "paragraph") -> list[int]:
    r"""Return the character offset in `text` of each step after the first, under `rule`.

    A segment that has only whitespace and reasoning delimiters is not a step.

    >>> find_step_starts("One. Two.\n\nThree. Wait, no.")
    [11, 18]
    >>> find_step_starts("It is 2.5 m. So 5.", "sentence")
    [13]
    """
    boundaries = [match.end() for match in _STEP_BOUNDARIES[rule].finditer(text) if match.lastgroup is None]
    bounds = [0, *boundaries, len(text)]
    return [start for start, end in pairwise(bounds) if _DELIMITER.sub("", text[start:end]).strip()][1:]


def find_sentence_starts(text: str) -> list[int]:
    """Return the offset of each sentence of `text` after the first. An abbreviation such as "Dr." ends no sentence.

    >>> find_sentence_starts("It is St. Gallen. Pay in U.S. Dollars.")
    [18]
    """
    return [
        start
        for start in find_step_starts(text, "sentence")
        if not _ABBREVIATION.search(text, max(0, start - 8), start)
    ]
