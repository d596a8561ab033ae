"""Normalizes the different notations of an answer to one LaTeX form."""

import re
from itertools import pairwise

MAX_ANSWER_LENGTH = 1000  # characters; bounds the cost of every pattern that matches an answer

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—", "-"),
        **dict.fromkeys("×·⋅", r"\times "),
        **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},  # the fullwidth forms of ASCII
        **{"÷": r"\div ", "±": r"\pm ", "≈": r"\approx ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "},
        **{"π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\emptyset "},
        **{"√": r"\sqrt ", "°": r"^\circ ", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"},
    }
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}"
# Words that scale, negate or qualify a value, and so are never removed as a unit.
_NON_UNIT_WORDS = (
    r"(?i:or|and|not|to|maybe|perhaps|least|most|plus|minus|factorial|percent|halves|thirds|fourths|tenths"
    r"|(?:hundred|thousand|(?:[mb]|tr)illion)(?:th)?s?)|pi|sqrt|sin|cos|tan|log|ln|[ei]"
)
_CJK_UNIT = r"(?:千[克米瓦]|(?![或和到至不非以万亿千百])[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af])++"
_UNIT_WORD = rf"(?!(?:{_NON_UNIT_WORDS}|squared|cubed|или|не)\b)[A-Za-zÀ-ÖØ-öø-ÿµμА-я][A-Za-zÀ-ÖØ-öø-ÿА-я.'/-]*+"
_UNIT = rf"(?:{_UNIT_WORD}(?: (?:squared|cubed)\b)?|{_CJK_UNIT})"  # "5 squared" is a value, "5 cm squared" is not

_SHORT_UNIT = r"[mck]m|kg|m[lL]|mph|ft|lbs?|oz|hrs?|min|[ap]\.?m"  # safe to drop from "75mm", unlike the "xy" of "75xy"

# Units: \text{ cm}^2 after any value, bare words after a number, and a short unit that is attached to a number
_TEXT_UNIT = (
    rf"(?<=[\w}})!])(?:[ /]*+\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox) ?\{{[ /]*+(?:{_UNIT} ?)++(?:\^\d)?\}}"
    r"(?:\^\{?-?\d\}?)?)++$"
)
_BARE_UNIT = (
    rf"^(-?[\d.,/:]+(?:\\%| [mb]illion| thousand|\^\\circ)?+) ?"
    r"(?:(?<= )(?=[A-Za-z]{2}|[mgsL]$|m/s)|(?<=circ)(?=[CF]$)"
    rf"|(?<=circ )(?=[CF]$)|(?={_CJK_UNIT}))(?:{_UNIT} ?)++(?:\^\{{?\d\}}?)?$"
)
_ATTACHED_UNIT = rf"^(-?[\d.,:]++)(?:{_SHORT_UNIT})?(?: ?/ ?(?:{_SHORT_UNIT}|day|[a-z]{{4,}}))?$"

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Markup and spacing
        (r"\\\\(?=(?:d?frac|sqrt|pi|text|left|right|[bB]igg?)\b)(?!.*\\end)", r"\\"),  # escaped twice
        (r"^\*\*|\*\*(?!\s*[\d(-])|\\?[$€£¥]|(?<!\\)\\[()\[\]]|`", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed)(?![a-zA-Z])", ""),
        (r"(?<![\d}])(?:(0)\{,\}(\d++)|(\d++)\{,\}(?!\d{3}(?!\d))(\d++))(?!\{,)", r"\1\3.\2\4"),  # decimal comma
        (r",\\! ?|\{,\}", ","),
        (r"(?<=\d)\\,(?=\d{3}(?!\d))|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\s+", " "),
        (r"^ |[ .]+$", ""),
        # Synonyms
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\([lg]e)q(?:slant)?(?![a-z])", r"\\\1"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\*\*", "^"),
        (r"\^ ?\{ ?\\circ ?\}|\\degree", r"^\\circ"),
        (r"(?<=\d) ?(?:[x*]|\\cdot|\\times) ?(?=10 ?\^)", r"\\times "),
        (r"\^ ?\(([^()]*)\)", r"^{\1}"),
        (r"\^ ?(-?\d\d+|-\d)", r"^{\1}"),
        (r"\\sqrt (\d+)", r"\\sqrt{\1}"),
        (r"\\?sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln)(?![A-Za-z])", r"\\\1"),
        # Units
        (_TEXT_UNIT, ""),
        (_TEXT_COMMAND, r" \1 "),
        (r"\s+", " "),
        (r"^ |[ .]+$", ""),
        (r" ?(?:\\?%|percent\b)", r"\\%"),
        (r"^(\d+)(?: ?\^\{? ?| ?)(?:st|nd|rd|th)\b(?: ?\})?", r"\1"),
        (_BARE_UNIT, r"\1"),
        (_ATTACHED_UNIT, r"\1"),
        # Wording around the value
        (r"^(?:only|exactly|about|approximately|\\approx|=) ?(?![a-z]{2})|,? for (?:all|any|every) .*", ""),
        (r",? and ", ", "),
        (r"^\( ?([A-Z]) ?\)$|^\{([^{}]*)\}$", r"\1\2"),
        (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) (?=\d{3}(?!\d))", ""),
    ]
]


def normalize_answer(answer: str) -> str:
    r"""Remove markup, currency signs and units from `answer`, and convert the remainder to LaTeX.

    >>> print(normalize_answer("5 × 10^(-8)"), normalize_answer(r"\$1,\!200 \text{ a year}"))
    5\times 10^{-8} 1,200
    >>> normalize_answer(r"\text{(C)}")
    'C'
    """
    return split_unit(answer)[0]


def split_unit(answer: str) -> tuple[str, str]:
    """Return the normalized answer, and the text that was removed from its end as a unit.

    >>> split_unit("5 square feet")
    ('5', 'square feet')
    """
    if answer.isascii() and answer.isdecimal():  # the common case, which no pattern changes
        return answer, ""
    text, unit_text = replace_symbols(answer), ""
    for pattern, replacement in _REWRITES:
        rewritten = pattern.sub(replacement, text)
        if pattern.pattern in (_TEXT_UNIT, _BARE_UNIT, _ATTACHED_UNIT):
            unit_text = text.removeprefix(rewritten) + unit_text
        text = rewritten
    return text.strip(), unit_text.strip()


def replace_symbols(text: str) -> str:
    """Replace Unicode operators and superscripts by LaTeX."""
    text = re.sub("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    return text.translate(_SYMBOLS)


def find_words(text: str) -> list[str]:
    r"""Return the natural-language words in `text`, excluding variables and LaTeX commands.

    >>> find_words(r"3x + \frac{1}{2} \text{ cm} or sqrt(xy) apples")
    ['or', 'apples']
    """
    candidates = re.findall(r"(?<![\\\w{])[^\W\d_]{2,}", re.sub(_TEXT_COMMAND, " ", text))
    return [
        word for word in candidates if word not in {"sqrt", "pi", "sin", "cos", "tan", "log", "ln"} and _is_word(word)
    ]


def _is_word(letters: str) -> bool:
    return len(letters) > 2 or letters.lower() in {"or", "is", "to", "of", "in", "if", "it", "no", "so", "as", "at"}


def mask_subscripts(formula: str) -> str:
    """Replace braced subscripts in `formula` by underscores, so that a sum's `k=1` does not parse as an equation."""
    return re.sub(r"_ ?\{(?:[^{}]|\{[^{}]*+\})*+\}", lambda subscript: "_" * len(subscript[0]), formula)


def extract_last_right_hand_side(formula: str) -> str:
    r"""Return the last right-hand side of a calculation. An equation in variables is unchanged.

    >>> tuple(map(extract_last_right_hand_side, [r"\text{Total} = 12 + 7 = 19", "y = 2x + 3", "a = 1, b = 2"]))
    ('19', 'y = 2x + 3', 'a = 1, b = 2')
    """
    equals_offsets = [sign.start() for sign in re.finditer(r"(?<![<>!])=", mask_subscripts(formula))]
    *left_sides, right_side = (formula[start + 1 : end] for start, end in pairwise([-1, *equals_offsets, len(formula)]))
    if not left_sides or any(re.search(r",(?!\d{3})|;|\b(?:and|or)\b", side) for side in left_sides[1:]):
        return formula.strip()
    has_variables = re.search("[A-Za-z]", re.sub(rf"{_TEXT_COMMAND}|\\[a-zA-Z]+|[A-Za-z]{{4,}}", "", left_sides[0]))
    return (formula if has_variables and len(left_sides) == 1 else right_side).strip()
