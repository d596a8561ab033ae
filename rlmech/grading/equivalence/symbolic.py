"""Symbolic comparison with math-verify. It may not terminate, so only the worker process imports this module."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from math_verify import verify

from rlmech.compat.math_verify_internals import override_element_comparison, parse_latex
from rlmech.grading.equivalence.alignment import align_notation, rename_function_argument
from rlmech.grading.equivalence.exact import are_equal, convert_number, match_roundings, replace_floats
from rlmech.grading.equivalence.numeric import parse_number
from rlmech.grading.equivalence.restatement import adds_large_operator, is_unevaluated
from rlmech.grading.masking import MaskedText
from rlmech.grading.normalization import normalize_answer

# Units are already removed, and math-verify's unit list would also remove the variables of "2 a b" and "3 t".
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_ALGEBRA_PACKAGES = {"sympy", "mpmath", "latex2sympy2_extended", "antlr4"}


class _ResourceExhausted(BaseException):
    """Propagates a `MemoryError` or `RecursionError` through math-verify's `except Exception` clauses."""


def are_symbolically_equivalent(gold: str, answer: str, question: str = "") -> bool:
    """Return whether a normalized answer equals the gold and does not restate `question`.

    Malformed mathematics equals nothing. Any other error, such as `MemoryError`, is raised.
    """
    gold, answer = align_notation(gold, answer), align_notation(rename_function_argument(answer, gold), gold)
    try:
        with _suppress_input_errors():
            return not adds_large_operator(gold, answer) and _compare_expressions(gold, answer, question)
    except _ResourceExhausted as error:
        raise error.args[0] from None
    return False


def _compare_expressions(gold: str, answer: str, question: str) -> bool:
    expected, actual = _parse_expression(gold), _parse_expression(answer)
    gold_roundings = match_roundings(gold, expected, actual, is_gold=True)
    answer_roundings = {} if gold_roundings else match_roundings(answer, actual, expected, is_gold=False)
    expected, actual = replace_floats(expected, gold_roundings), replace_floats(actual, answer_roundings)
    if not _compare_structures(expected, actual):
        return False
    # An irrational value has no plain number to be evaluated to, so any closed form of it is accepted.
    is_closed_form = any(not constant.doit().is_Rational for constant in gold_roundings.values())
    if is_unevaluated(gold, answer) and not is_closed_form:
        return False
    return not _rearranges_question(expected, actual, question)


def _compare_structures(expected: Any, actual: Any) -> bool:
    """Match the structure of tuples, sets and relations with math-verify, and their elements with `are_equal`."""

    def compare_elements(gold: Any, answer: Any) -> bool:
        try:
            return are_equal(gold, answer)
        except (MemoryError, RecursionError) as error:
            raise _ResourceExhausted(error) from None

    with override_element_comparison(compare_elements):
        return verify(expected, actual, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True)


def _rearranges_question(expected: Any, actual: Any, question: str) -> bool:
    """Return whether `actual`, unlike `expected`, is a formula of `question` with its terms reordered or padded."""
    if not (isinstance(actual, sympy.Expr) and actual.free_symbols):
        return False
    canonical = actual.doit()
    if canonical == expected.doit():
        return False
    for formula in MaskedText(question).quantities.values():
        with _suppress_input_errors():
            if replace_floats(_parse_expression(normalize_answer(formula)), {}).doit() == canonical:
                return True
    return False


def _parse_expression(text: str) -> Any:
    if "=" not in text and (number := parse_number(text)):  # the parser lacks some notation, such as "2.5 million"
        return convert_number(number)
    if " or " in text and re.search(r"[<>]|\\[lg]e", text):  # math-verify would read a list of conditions
        return sympy.Union(*(_parse_expression(condition).as_set() for condition in text.split(" or ")))
    return parse_latex(normalize_latex(text, _NORMALIZATION))


@contextmanager
def _suppress_input_errors() -> Iterator[None]:
    """Suppress the errors with which the parser, SymPy and math-verify reject malformed or mismatched input."""
    try:
        yield
    except MemoryError, RecursionError, ImportError, NameError:
        raise
    except ValueError, KeyError:  # math-verify: chains of different lengths, and relations without an inverse
        pass
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_type_mismatch = isinstance(error, AttributeError) and isinstance(error.obj, sympy.Basic | sympy.MatrixBase)
        if not is_type_mismatch and frame.f_globals["__name__"].partition(".")[0] not in _ALGEBRA_PACKAGES:
            raise
