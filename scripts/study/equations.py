"""Finding and checking the arithmetic equations in a response. Anything other than plain arithmetic is skipped."""

import ast
import operator
import re
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
TIMES = r"\\times|\\cdot|[*×·]|(?<= )x(?= )|(?<=\d)x(?=\d)"
OPERATOR = rf"{TIMES}|\\div|[-+−–/÷]"
OPERAND = rf"(?:[-−]?\( *)*[-−]?(?:\\?\$)?(?:{NUMBER})(?: *\))*"
CHAIN = re.compile(rf"{OPERAND}(?: *(?:{OPERATOR}|=) *{OPERAND})*")
# A side adjacent to one of these is part of a larger expression, such as `y + 2 + 3`, `2^3 + 1` or `4 + 5y`.
# A dash or asterisk at the start of a line is a bullet, and two asterisks mark bold text.
CONTINUES_LEFT = re.compile(r"(?:[\w^})]|[\^_]\{|\d:|(?:%|half) of |[^\s*] *(?:[-+−–*/÷×·]|\\times|\\cdot|\\div) *)$")
CONTINUES_RIGHT = re.compile(
    r"[\w^(%]|:\d| *(?:[-+−–/÷×·%^]|\* |\\(?:times|cdot|div|d?frac|sqrt|pi|%)|\d|(?:with a )?remainder)"
)
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Equation(NamedTuple):
    start: int  # in characters
    end: int
    is_correct: bool


def find_equations(text: str, truncated: bool = False) -> list[Equation]:
    """Find each `=` in `text` with a calculation on its left and a number or calculation on its right.

    A decimal may be rounded or truncated. `2 + 3 = 5 + 4 = 9` is parsed as a running total. If `truncated` is true,
    an expression at the end of `text` is skipped.
    """
    equations = []
    for chain in CHAIN.finditer(text):
        sides = list(re.compile(r"[^= ](?:[^=]*[^= ])?").finditer(text, *chain.span()))
        if CONTINUES_LEFT.search(text[max(chain.start() - 16, 0) : chain.start()]):
            sides = sides[1:]
        if CONTINUES_RIGHT.match(text, chain.end()) or (truncated and text[chain.end() :].strip() in ("", ".", ",")):
            sides = sides[:-1]
        for left, right in pairwise(sides):
            if len(re.findall(NUMBER, left[0])) < 2:
                continue
            interpretations = [right[0]] if right is sides[-1] else [right[0], re.match(OPERAND, right[0])[0]]
            try:
                is_correct = any(_are_equal(left[0], side) for side in interpretations)
            except ZeroDivisionError:
                is_correct = False
            except SyntaxError, RecursionError, MemoryError, ValueError:  # unbalanced or too deeply nested
                continue
            equations.append(Equation(left.start(), right.end(), is_correct))
    return equations


def _are_equal(left: str, right: str) -> bool:
    difference = abs(_evaluate_side(left) - _evaluate_side(right))
    decimals = re.fullmatch(r"[-−\\$\d,]*\.(\d+)\)*", right)
    return difference < Fraction(1, 10 ** len(decimals[1])) if decimals else difference == 0


def _evaluate_side(side: str) -> Fraction:
    side = re.sub(TIMES, "*", side).replace("\\div", "/").translate(str.maketrans("−–÷", "--/", "\\$"))
    unclosed_count = side.count("(") - side.count(")")  # the entire equation is in parentheses
    side = "(" * -unclosed_count + side + ")" * unclosed_count
    quoted = re.sub(NUMBER, lambda number: repr(number[0].replace(",", "")), side)  # floats would not be exact
    return _evaluate_node(ast.parse(quoted, mode="eval").body)


def _evaluate_node(node: ast.expr) -> Fraction:
    if isinstance(node, ast.BinOp):
        return OPERATIONS[type(node.op)](_evaluate_node(node.left), _evaluate_node(node.right))
    if isinstance(node, ast.UnaryOp):
        return -_evaluate_node(node.operand)
    return Fraction(ast.literal_eval(node))
