"""Extracts the unit of an answer, so that `5 hours` does not match `5 minutes`."""

import re
from functools import lru_cache
from typing import NamedTuple

from rlmech.grading.normalization import split_unit

_CONTEXT_LENGTH = 60  # characters after an answer that can contain its unit

# Each unit's name, then its other spellings. A plural in -s or -es needs no entry.
_LENGTHS = (
    "nanometer nm; micrometer micron μm µm; millimeter mm 毫米; centimeter cm 厘米; decimeter dm 分米; meter m 米; "
    "kilometer km 千米 公里; inch in; foot feet ft; yard yd; mile mi"
)
_CLOCK_TIMES = "millisecond ms; second sec s 秒; minute min 分钟; hour hr h 小时"
_OTHER_UNITS = (
    "day 天; week wk 周; month mo 个月; year yr 年; decade; century centuries; am; pm; bc bce; ad ce; "
    "milligram mg; gram gramme g 克; kilogram kilo kg 千克 公斤; ton tonne 吨; ounce oz; pound lb £ gbp; "
    "milliliter ml 毫升; liter l 升; gallon gal; quart qt; pint pt; cup; teaspoon tsp; tablespoon tbsp; acre; "
    "hectare ha; dollar $ usd buck; cent ¢; euro € eur; yuan yen ¥ 元; rupee; pence; degree deg 度; radian rad; "
    "celsius centigrade c; fahrenheit f; kelvin k; newton n; kilonewton kn; joule j; kilojoule kj; calorie cal; "
    "kilocalorie kcal; electronvolt ev; kev; mev; gev; watt w; kilowatt kw; kwh; volt v; ampere amp; ohm; pascal pa; "
    "kilopascal kpa; atmosphere atm; hertz hz; kilohertz khz; megahertz mhz; gigahertz ghz; mole mol; bit; byte; "
    "kilobyte kb; megabyte mb; gigabyte gb; terabyte tb; dozen"
)
_ABBREVIATIONS = {
    r"\b([ap])\. ?m\b": r"\1m",
    r"\b(b)\.(c)\b|\b(a)\.(d)\b": r"\1\2\3\4",
    r"\bmph\b": "mile/hour",
    r"\bk(?:ph|mh|mph)\b": "km/hour",
    r"\bcc\b": "cm^3",
    r"(met|lit)re": r"\1er",
    r"\bin (?=[a-z])": "within ",  # the preposition
}
_POWER_PREFIXES = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "平方": 2, "立方": 3}
_POWER_SUFFIXES = {"squared": 2, "cubed": 3}
_DIVISIONS = {"/", "per", "a", "an", "each", "every"}


def _index_spellings(table: str) -> dict[str, str]:
    return {spelling: entry.split()[0] for entry in table.split(";") for spelling in entry.split()}


_UNIT_NAMES = _index_spellings(f"{_LENGTHS}; {_CLOCK_TIMES}; {_OTHER_UNITS}")
_LENGTH_NAMES = set(_index_spellings(_LENGTHS).values())
_CLOCK_TIME_NAMES = set(_index_spellings(_CLOCK_TIMES).values())


class Unit(NamedTuple):
    """The (name, power) factors of a unit. Both sets are empty for a missing or unknown unit."""

    numerator: frozenset[tuple[str, int]]
    denominator: frozenset[tuple[str, int]]

    def conflicts_with(self, other: Unit) -> bool:
        """Return whether the units differ. One may omit a factor, as `$90` does of `$90 per hour`, but not a speed."""
        if self.numerator and other.numerator and self._is_speed() != other._is_speed():
            return True
        return any(not (left <= right or right <= left) for left, right in zip(self, other, strict=True))

    def _is_speed(self) -> bool:
        has_length = any(name in _LENGTH_NAMES for name, _ in self.numerator)
        return has_length and any(name in _CLOCK_TIME_NAMES for name, _ in self.denominator)


def extract_unit(answer: str, context: str = "") -> Unit:
    r"""Return the unit in `answer`, or else the unit after its last occurrence in `context`.

    >>> extract_unit(r"5 \text{ sq. ft}") == extract_unit("5", "It covers 5 square feet in total.")
    True
    """
    value, unit_text = split_unit(answer)
    literal = re.escape(answer)  # it precedes the lookbehind, because a search for a literal prefix is faster
    matches = list(re.finditer(rf"{literal}(?<![\d.]{literal})(?!\.?\d)", context)) if context and not unit_text else []
    if matches:
        following_text = context[matches[-1].end() :][:_CONTEXT_LENGTH]
        unit_text = re.split(r"[\n,;(]|(?<=[a-z]{3})\. |^\W*\. ", re.sub(r"\\[ ,;)\]]|[$*]", " ", following_text))[0]
    symbols = re.findall(r"[€£¥¢]|\\\$|^\$(?!.*\$)", answer)[:1]
    if value.endswith(r"^\circ"):
        symbols.append("degree")
    return _parse_unit(" ".join([*symbols, unit_text]))


@lru_cache(maxsize=1024)
def _parse_unit(text: str) -> Unit:
    """Parse the unit at the start of `text`, up to the first word that is not part of one."""
    text = re.sub(r"\\[A-Za-z]+|[{}]", " ", text).lower()
    for pattern, replacement in _ABBREVIATIONS.items():
        text = re.sub(pattern, replacement, text)
    factors: list[tuple[str, int]] = []
    sign = power = 1
    for token in re.findall(r"\^ *-?\d|[平立]方|[^\W\d]+|[\d/$€£¥¢]", text):
        if token in _DIVISIONS:
            sign = -1
        elif token in _POWER_PREFIXES:
            power = _POWER_PREFIXES[token]
        elif factors and (token in _POWER_SUFFIXES or token.startswith("^")):
            name, exponent = factors.pop()
            factors.append((name, exponent * (_POWER_SUFFIXES.get(token) or int(token[1:]))))
        elif unit_name := _get_unit_name(token):
            factors.append((unit_name, sign * power))
            power = 1
        else:
            break
    if any(name in {"celsius", "fahrenheit"} for name, _ in factors):
        factors.append(("degree", 1))
    numerator = frozenset(factor for factor in factors if factor[1] > 0)
    return Unit(numerator, frozenset(factors) - numerator)


def _get_unit_name(word: str) -> str | None:
    singulars = [word.removesuffix("s"), word.removesuffix("es")] if len(word) > 2 else []
    return next((_UNIT_NAMES[spelling] for spelling in [word, *singulars] if spelling in _UNIT_NAMES), None)
