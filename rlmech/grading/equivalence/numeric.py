"""Comparisons that need no computer algebra: identical strings, numeric literals and words."""

import re
from dataclasses import dataclass
from fractions import Fraction

from rlmech.grading.normalization import normalize_answer

_NUMBER = re.compile(
    r"""(?:[a-zA-Z]=)? (?P<sign>[-+]?)
    (?: (?P<decimal>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.(?P<decimals>\d+))?|\.(?P<bare_decimals>\d+))
        (?:(?:[eE]|\\times10\^\{?)(?P<exponent>[-+]?\d{1,3})\}?)?
      | (?P<integer_part>\d+)?\\frac
        (?:\{(?P<braced_numerator>-?\d+)\}|(?P<numerator_digit>\d))
        (?:\{(?P<braced_denominator>\d+)\}|(?P<denominator_digit>\d))
      | (?P<numerator>\d+)/(?P<denominator>\d+) )
    (?P<scale>thousand|million|billion)? (?:(?P<percent>\\%)|\^\\circ)?""",
    re.VERBOSE | re.ASCII,
)
_SCALE_EXPONENTS = {None: 0, "thousand": 3, "million": 6, "billion": 9}
_NUMBER_WORDS = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty",
)
# Numerals in a base and times of day, which the symbolic parser would misinterpret: 4:30 is not the ratio 2:15.
_LITERAL = re.compile(r"-?[\d.]+_\{?\d+\}?|[12]?\d:[0-5]\d")
_WORDS = re.compile(r"(?!.*inf)(?=.*[^\W\d_]{4})(?:[^\W\d_]|[ '-](?! ))+")


@dataclass(frozen=True)
class Number:
    """A numeric literal, with the precision to which it was written."""

    value: Fraction
    decimal_places: int = 0
    resolution: Fraction = Fraction(1)  # the value of 1 in the last written digit
    is_percentage: bool = False

    def is_rounding_of(self, exact_value: Fraction, *, min_decimal_places: int, min_significant_digits: int) -> bool:
        """Return whether this number is `exact_value` rounded, with at least the given precision."""
        return (
            self.decimal_places >= min_decimal_places
            and abs(self.value) >= self.resolution * 10 ** (min_significant_digits - 1)
            and abs(self.value - exact_value) <= self.resolution / 2
        )

    def apply_percentage(self) -> Number:
        """Return 0.25 for 25%, and any other number unchanged."""
        return Number(self.value / 100, self.decimal_places, self.resolution / 100) if self.is_percentage else self


def parse_number(text: str) -> Number | None:
    r"""Parse a normalized integer, decimal, fraction or percentage exactly. Return None for any other `text`.

    >>> [str(parse_number(text).value) for text in ["025", "1,200.5", r"-1\frac{1}{2}", "2e-3", "seven"]]
    ['25', '2401/2', '-3/2', '1/500', '7']
    """
    if text.lower() in _NUMBER_WORDS:
        return Number(Fraction(_NUMBER_WORDS.index(text.lower())))
    if not (match := _NUMBER.fullmatch(_remove_spaces(text))):
        return None
    scale = Fraction(10) ** (int(match["exponent"] or 0) + _SCALE_EXPONENTS[match["scale"]])
    decimal_places = len(match["decimals"] or match["bare_decimals"] or "")
    if match["decimal"]:
        value = Fraction(match["decimal"].replace(",", ""))
    elif denominator := int(match["braced_denominator"] or match["denominator_digit"] or match["denominator"]):
        value = Fraction(int(match["braced_numerator"] or match["numerator_digit"] or match["numerator"]), denominator)
        if match["integer_part"] and not 0 < value < 1:  # not a mixed number
            return None
        value += int(match["integer_part"] or 0)
    else:
        return None
    sign = -1 if match["sign"] == "-" else 1
    return Number(sign * value * scale, decimal_places, scale / 10**decimal_places, bool(match["percent"]))


def are_numbers_equal(gold: Number, answer: Number) -> bool:
    """Return whether `gold` and `answer` are equal up to an accepted rounding. 25% equals both 25 and 0.25."""
    has_one_percentage = gold.is_percentage != answer.is_percentage
    if has_one_percentage and are_numbers_equal(gold.apply_percentage(), answer.apply_percentage()):
        return True
    if gold.value == answer.value:
        return True
    precision = {"min_decimal_places": 6, "min_significant_digits": 5}
    if answer.resolution <= Fraction(1, 10**6) and answer.is_rounding_of(gold.value, **precision):
        return True
    if gold.is_rounding_of(answer.value, **precision):
        return True
    # A gold of 21.93 matches 307/14, but not 21.934, which the dataset could have stored exactly.
    is_non_terminating = 10**64 % answer.value.denominator != 0
    return is_non_terminating and gold.is_rounding_of(answer.value, min_decimal_places=2, min_significant_digits=3)


def compare_literals(gold: str, answer: str) -> bool | None:
    """Return whether the normalized `gold` and `answer` are equal, or None if that requires symbolic comparison.

    >>> compare_literals("3/4", "0.75"), compare_literals("0.0000001", "0.0000002")
    (True, False)
    >>> compare_literals("East", "east"), compare_literals("2x", "x + x")
    (True, None)
    """
    if re.fullmatch("[0-9]+", gold) and re.fullmatch("[0-9]+", answer):  # the common case, which needs no parsing
        return gold.lstrip("0") == answer.lstrip("0")
    if _remove_spaces(gold) == _remove_spaces(answer):
        return True
    if not answer or re.search(r"\d \d", answer):  # the parser would add or multiply "3 4"
        return False
    if re.fullmatch("[A-Z]", gold) and re.fullmatch("[A-Z]", answer):
        return False
    gold_number, answer_number = parse_number(gold), parse_number(answer)
    if gold_number and answer_number:
        return are_numbers_equal(gold_number, answer_number)
    if _WORDS.fullmatch(gold) or _WORDS.fullmatch(answer) or (_LITERAL.fullmatch(gold) and _LITERAL.fullmatch(answer)):
        return re.sub("[ {}]", "", gold).casefold() == re.sub("[ {}]", "", answer).casefold()
    return None


def are_literals_equal(first: str, second: str) -> bool:
    """Return whether the unnormalized answers `first` and `second` are equal without symbolic comparison."""
    return first == second or bool(compare_literals(normalize_answer(first), normalize_answer(second)))


def _remove_spaces(text: str) -> str:
    """Remove the spaces in `text`, except those that separate numbers: "1, 200" is a list."""
    return re.sub(r"(?<![\d,]) |(?<=,) (?!\d{3})|(?<=\d) (?!\d)", "", text)
