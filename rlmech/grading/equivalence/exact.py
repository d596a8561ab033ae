"""Exact and high-precision comparison of SymPy expressions. Only the worker process imports this module."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import sympy
from sympy.core.evalf import PrecisionExhausted
from sympy.core.relational import Relational

from rlmech.compat.math_verify_internals import get_ordered_arguments, is_percentage, strip_percent
from rlmech.grading.equivalence.numeric import Number, are_numbers_equal, parse_number

_SIGNIFICANT_DIGITS = 50  # the precision to which both sides must be evaluated
_MAX_WORKING_DIGITS = 500


def are_equal(gold: Any, answer: Any) -> bool:
    """Return whether two expressions or matrices without floats are equal. 25% equals both 25 and 1/4."""
    if is_percentage(gold) != is_percentage(answer) and are_equal(strip_percent(gold), strip_percent(answer)):
        return True
    gold, answer = gold.doit(), answer.doit()
    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return gold.shape == answer.shape and all(map(are_equal, gold.flat(), answer.flat(), strict=True))
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (gold, answer)):
        return False
    if answer.has(sympy.nan, sympy.zoo, sympy.AccumBounds):
        return False
    if gold == answer:
        return True
    difference = gold - answer
    if difference.is_number:
        try:
            return bool(_evaluate_constant(difference) == 0)
        except PrecisionExhausted:
            # The sides are equal, or one side has terms that are large enough to hide the difference.
            with suppress(PrecisionExhausted):
                gold_value, answer_value = _evaluate_constant(gold), _evaluate_constant(answer)
                if gold_value.is_number and gold_value != 0:
                    return bool(abs(answer_value / gold_value - 1) < sympy.Rational(1, 10 ** (_SIGNIFICANT_DIGITS - 5)))
    return bool(sympy.simplify(difference) == 0)


def convert_number(number: Number) -> Any:
    """Convert `number` as the parser would: a decimal to a float, and a percentage to an unevaluated product."""
    value = sympy.Rational(number.value)
    if number.decimal_places:
        value = sympy.Float(value, max(15, len(str(abs(number.value) / number.resolution))))
    return (
        sympy.Mul(value, sympy.UnevaluatedExpr(sympy.Rational(1, 100)), evaluate=False)
        if number.is_percentage
        else value
    )


def match_roundings(rounded_text: str, rounded: Any, other: Any, *, is_gold: bool) -> dict[Any, Any]:
    """Map each decimal in `rounded` to a constant in `other` of which it is an accepted rounding.

    Args:
        rounded_text: The source of `rounded`, which gives each decimal's number of places.
        rounded: The expression whose decimals are matched. Zero and a decimal inside arithmetic are exact.
        other: The other side of the comparison.
        is_gold: Whether `rounded` is the gold, for which a coarser rounding is accepted.
    """
    literals = [parse_number(literal) for literal in [*re.findall(r"\d*\.\d+", rounded_text), rounded_text]]
    decimals = {abs(number.value): replace(number, value=abs(number.value)) for number in literals if number}
    roundings = {}
    for constant in find_constants(rounded):
        literal = strip_percent(constant)
        if not literal.is_Float or literal.is_zero:
            continue
        decimal = decimals.get(abs(Fraction(str(literal))))
        if decimal is None:
            continue
        candidates = [replace_floats(candidate, {}) for candidate in find_constants(other)]
        if any(are_equal(replace_floats(constant, {}), candidate) for candidate in candidates):
            continue
        for candidate in candidates:
            value = _approximate_constant(candidate.doit() * sympy.sign(literal))
            if value is None:
                continue
            gold, answer = (decimal, Number(value)) if is_gold else (Number(value), decimal)
            if are_numbers_equal(gold, answer):
                roundings[constant] = candidate
    return roundings


def replace_floats(expression: Any, roundings: Mapping[Any, Any]) -> Any:
    """Replace each float by its entry in `roundings`, or else by the rational number with the same digits."""
    if isinstance(expression, sympy.MatrixBase):
        return expression.applyfunc(lambda element: replace_floats(element, roundings))
    if not expression.has(sympy.Float):
        return expression
    if expression in roundings:
        return roundings[expression]
    if _is_constant(expression):
        with sympy.evaluate(False):
            return expression.xreplace({atom: sympy.Rational(str(atom)) for atom in expression.atoms(sympy.Float)})
    arguments = [replace_floats(part, roundings) for part in get_ordered_arguments(expression)]
    return expression.func(*arguments, **({"evaluate": False} if isinstance(expression, Relational) else {}))


def find_constants(expression: Any) -> Iterator[Any]:
    """Yield the largest subexpressions that contain no variable."""
    if _is_constant(expression):
        yield expression
    else:
        for part in expression.flat() if isinstance(expression, sympy.MatrixBase) else expression.args:
            yield from find_constants(part)


def _is_constant(expression: Any) -> bool:
    return isinstance(expression, sympy.Expr) and not expression.is_Matrix and bool(expression.is_number)


def _evaluate_constant(constant: Any) -> Any:
    return constant.evalf(_SIGNIFICANT_DIGITS, maxn=_MAX_WORKING_DIGITS, strict=True)


def _approximate_constant(constant: Any) -> Fraction | None:
    """Return a real constant's value, or None if cancellation leaves fewer than `_SIGNIFICANT_DIGITS` digits of it.

    An irrational value is offset in its last digits, so that it is never treated as a terminating decimal.
    """
    if constant.is_Rational:
        return Fraction(constant.p, constant.q)
    try:
        value = _evaluate_constant(constant)
    except PrecisionExhausted:
        return None
    return Fraction(str(value)) * (1 + Fraction(1, 3 * 10**_SIGNIFICANT_DIGITS + 1)) if value.is_Float else None
