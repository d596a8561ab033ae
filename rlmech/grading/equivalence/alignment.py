"""Rewrites one side of a comparison in the notation of the other, where math-verify would report a mismatch."""

import re

from rlmech.grading.normalization import extract_last_right_hand_side, mask_subscripts

_VARIABLE_NAME = r"[A-Za-z](?:_\{?\w+\}?)? ?(?:\([a-z](?:, ?[a-z])*\) ?)?"  # x, a_1, f(x)
_DEFINITION = re.compile(rf"^(?:{_VARIABLE_NAME}|\( ?{_VARIABLE_NAME}(?:, ?{_VARIABLE_NAME})+\) ?)=")
_FUNCTION = re.compile(r"[A-Za-z] ?\(([a-z])\) ?=")
_ITEM_LABEL = re.compile(rf"(?:^|(?<=,)) ?(?:{_VARIABLE_NAME}=|[A-Za-z]{{3,}}(?: \w+)? ?:)")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z](?: ?\\in ?(?:\\mathbb\{R\}|R))? ?(?:\||\\mid|:)([^|]*)\\\}")
_COLUMN_VECTOR = re.compile(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")


def align_notation(text: str, reference: str) -> str:
    r"""Remove the labels that `reference` lacks from `text`, and convert its vectors and angles to that notation.

    >>> align_notation("f(x) = 2x", "x + x"), align_notation("Ann: 3, Tom: 4", "3, 4")
    ('2x', '3, 4')
    >>> align_notation(r"30^\circ", r"\pi / 6")
    '\\frac{30\\pi}{180}'
    """
    exact, _, rounded = text.partition(r"\approx")
    text = extract_last_right_hand_side(rounded if rounded and re.fullmatch(_VARIABLE_NAME, exact) else exact)
    if condition := _SET_BUILDER.fullmatch(text):
        text = condition[1]
    has_reference_relation = re.search(r"[=:<>]|\\[lg]e", mask_subscripts(reference))
    is_inequality = re.search(r"[<>]|\\[lg]e", text)
    if not has_reference_relation and not is_inequality:
        text = _ITEM_LABEL.sub("", _DEFINITION.sub("", text))
    if (column_vector := _COLUMN_VECTOR.fullmatch(text)) and reference.startswith("("):
        text = "({})".format(column_vector[1].replace(r"\\", ","))
    if r"\pi" in reference and r"\circ" not in reference and not _TRIGONOMETRY.search(text):
        text = re.sub(r"([\d.]+) ?\^\\circ", r"\\frac{\1\\pi}{180}", text)
    return text.strip()


def rename_function_argument(answer: str, gold: str) -> str:
    r"""Rename the function argument in `answer` to the one in `gold`, unless `answer` already uses that name.

    >>> rename_function_argument(r"f(m) = \sin m + 2m", "f(n) = n")
    'f(n) = \\sin n + 2n'
    """
    answer_function = _FUNCTION.match(answer)
    gold_function = _FUNCTION.match(gold)
    tokens = re.findall(r"\\[A-Za-z]+|.", answer)
    if not (answer_function and gold_function) or gold_function[1] in tokens:
        return answer
    return "".join(gold_function[1] if token == answer_function[1] else token for token in tokens)
