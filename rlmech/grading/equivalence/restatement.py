"""Detects answers that restate the problem: unevaluated arithmetic, and copies of the question."""

import math
import re
from decimal import Decimal

from rlmech.grading.equivalence.alignment import align_notation
from rlmech.grading.equivalence.numeric import parse_number
from rlmech.grading.normalization import replace_symbols

_SHORT_FRACTION = re.compile(r"\\[dtc]?frac ?(\d) ?(\d)")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:,|\{,\}|,\\!)(?=\d{3}(?!\d))")

_ITEM_SEPARATOR = re.compile(
    r"[,;&<>]|\\\\|\bor\b|\\(?:[lgn]e|neq|[lg]t|in|c[au]p|setminus)(?![a-z])|\\(?:begin|end)\{\w+\}"
)
_VARIABLE = re.compile(r"[-+]? ?(?:[A-Za-z]|\\(?!pi)[a-z]+)?(?:_\{?\w+\}?)?")
_LARGE_OPERATOR = re.compile(r"\\(?:sum|prod|i+nt|lim)(?![a-z])")
# These patterns match text in which brackets have been replaced by spaces.
_DECIMAL = r"(?:[-+] ?)?(?:\d++(?:\.\d*+(?: ?\\overline \d++)?)?|\.\d++)(?:(?:[eE]| ?\\times ?10 ?\^ ?)[-+]?\d++)?"
_RATIONAL = rf"(?:(?:- ?)?\\frac {_DECIMAL} {_DECIMAL}|{_DECIMAL}(?: ?(?:[/:]|\\div) ?{_DECIMAL})?)"
_POWER = rf"(?:(?:\\frac 1 |1 ?/ ?)?(?:{_RATIONAL} ?\^ ?{_RATIONAL}|\\sqrt ?(?:\d++ )?{_RATIONAL}))"
_EVALUATED = re.compile(rf"(?:(?:[-+]|\\pm|\\mp) ?)?(?:{_RATIONAL}|{_POWER})(?: ?\\%| ?\^\\circ)?")

_OPERATOR_WORDS = {
    r"\b(?:times|multiplied by|divided by|over)\b": " ",
    r"\bplus\b": "+",
    r"\bminus\b": "-",
    r"\bsquared\b": "^2",
    r"\bcubed\b": "^3",
    r"\b(?:raised )?to the (?:power(?: of)?|(\d+)(?:st|nd|rd|th)(?: power)?)": r"^\1",
    r"\bsquare root of\b|\bsqrt\b": r"\\sqrt ",
    r"\*\*": "^",
}
# Grouping, spacing, products and quotients have too many spellings to be compared.
_IGNORED_TOKEN = re.compile(
    r"[(){}\[\]$*/~]|\\(?:[^a-zA-Z%]|[dtc]?frac|times|cdot|div|left|right|[bB]igg?[lr]?|displaystyle|limits)"
)
_CONVERSION = re.compile(r"\b(?:as|to|into|in) (?:an? )?(?:\w+ )?(?:decimal|fraction|percent|mixed number)", re.I)
_SIMPLIFICATION = re.compile(r"\b(?:simplify|reduce\b|(?:lowest|simplest) (?:terms|form))", re.IGNORECASE)


def is_unevaluated(gold: str, answer: str) -> bool:
    r"""Return whether `answer` contains arithmetic, other than one power or fraction, where `gold` has plain numbers.

    >>> [is_unevaluated("(4096, 1)", answer) for answer in ["(2^{12}, 1)", r"(64 \times 64, 1)"]]
    [False, True]
    """
    gold_items = [item for item in _split_items(gold, keep_left_sides=True) if not _VARIABLE.fullmatch(item)]
    if not gold_items or not all(map(parse_number, gold_items)):
        return False
    return not all(map(_is_evaluated, _split_items(answer, keep_left_sides="=" in gold)))


def adds_large_operator(gold: str, answer: str) -> bool:
    """Return whether `answer` contains a sum, product, integral or limit, and `gold` contains none."""
    return bool(_LARGE_OPERATOR.search(answer)) and not _LARGE_OPERATOR.search(gold)


def copies_question(gold: str, answer: str, question: str) -> bool:
    r"""Return whether `answer` is an expression from `question` that is not written as `gold` is.

    >>> copies_question("4096", "2^{12}", "Evaluate 2^12."), copies_question("12", "12.0", "Is 12 or 9 larger?")
    (True, False)
    """
    if not question:
        return False
    gold, answer = align_notation(gold, answer), align_notation(answer, gold)
    if gold.partition("=")[0].strip() == answer.partition("=")[0].strip():
        gold, answer = gold.partition("=")[2], answer.partition("=")[2]
    tokens = _tokenize_formula(answer.removeprefix("+"))
    if sorted(tokens) == sorted(_tokenize_formula(gold)) or re.fullmatch(r"-?[\d,]+(?:\.0+)?|[A-Za-z ]*", answer):
        return False
    for pattern, replacement in _OPERATOR_WORDS.items():
        question = re.sub(rf"(?<!\\)(?:{pattern})", replacement, question)
    question_tokens = _tokenize_formula(replace_symbols(question))
    is_copy = f" {' '.join(tokens)} " in f" {' '.join(question_tokens)} "
    if not parse_number(answer) or re.search(r"\^(?!\\circ)", answer):
        return is_copy
    numerals = [token for token in tokens if token[0].isdigit()]
    if len(numerals) > 1 and math.gcd(*map(int, numerals[-2:])) > 1:  # a fraction that is not in lowest terms
        return is_copy or bool(_SIMPLIFICATION.search(question))
    # A number in its simplest form can be both an input and the result, unless the question is about that number.
    is_only_number = numerals == [token for token in question_tokens if token[0].isdigit()]
    return is_copy and (bool(_CONVERSION.search(question)) or (len(numerals) > 1 and is_only_number))


def _split_items(text: str, keep_left_sides: bool) -> list[str]:
    """Split a tuple, set, interval, matrix or relation into its elements, without their outer brackets."""
    items = []
    for element in _ITEM_SEPARATOR.split(text if "(" in text or "[" in text else _THOUSANDS_SEPARATOR.sub("", text)):
        sides = element.split("=")
        items += [sides[0], sides[-1]] if keep_left_sides else [sides[-1]]
    return [re.sub(r"^(?:[ (\[]|\\\{)+|(?:[ )\]]|\\\})+$", "", item) for item in items]


def _is_evaluated(item: str) -> bool:
    item = re.sub(r"_(?:\{\w+\}|\w)", "", item)
    if parse_number(item) or not re.search(r"\d|\\pi", item):
        return True
    item = _SHORT_FRACTION.sub(r"\\frac \1 \2", item)
    return bool(_EVALUATED.fullmatch(re.sub(r"[ (){}\[\]]+", " ", item).strip()))


def _tokenize_formula(text: str) -> list[str]:
    """Split `text` into commands, numerals without padding zeros, and single characters."""
    text = _SHORT_FRACTION.sub(r"\1/\2", _THOUSANDS_SEPARATOR.sub("", text))
    text = re.sub(r"\\[dt]binom", r"\\binom", re.sub(r"\\([lg]e)q", r"\\\1", text)).replace(r"\%", "%")
    tokens = re.findall(r"\\[A-Za-z]+|\\.|\d*\.\d+|\d+|\S", text)
    return [_strip_zeros(token) for token in tokens if not _IGNORED_TOKEN.fullmatch(token)]


def _strip_zeros(token: str) -> str:
    if not token[-1].isdecimal() or token.startswith("\\"):
        return token
    numeral = f"{Decimal(token):f}"
    return numeral.rstrip("0").rstrip(".") if "." in numeral else numeral
