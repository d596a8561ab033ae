"""The internals of math-verify and of its parser, latex2sympy2_extended, that the grader uses.

Only the grader's worker process imports this module, because it imports SymPy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from math_verify import grader, parser

from rlmech.compat.patching import override_attribute


@contextmanager
def override_element_comparison(compare_elements: Callable[[Any, Any], bool]) -> Iterator[None]:
    """Make `math_verify.verify` call `compare_elements(gold, answer)` for each pair of scalars or matrices.

    math-verify's element comparison rounds, so it reports small differences and catastrophic cancellation as equality.
    Remove this when `verify` accepts a comparison function.
    """
    with (
        override_attribute(grader, "sympy_numeric_eq", lambda gold, answer, *_: compare_elements(gold, answer)),
        override_attribute(grader, "sympy_symbolic_eq", lambda *_: False),
    ):
        yield


def parse_latex(text: str) -> Any:
    """Parse all of the normalized LaTeX `text` to a SymPy expression.

    The public `math_verify.parse` searches for any substring that parses, and may pass it to `eval`. Remove this when
    it has a strict mode.
    """
    return parser.parse_latex_cached(text)


def is_percentage(expression: Any) -> bool:
    """Return whether `expression` is a parsed percentage. Remove this when math-verify exports its representation."""
    return grader.get_pct_val(expression) is not None


def strip_percent(expression: Any) -> Any:
    """Return 25 for a parsed 25%, and any other `expression` unchanged. Remove this with `is_percentage`."""
    return grader.get_pct_val(expression, expression)


def get_ordered_arguments(expression: Any) -> tuple[Any, ...]:
    """Return the arguments of `expression` in source order.

    SymPy sorts the `args` of sets and of chained relations, and the parser keeps their order in a private attribute.
    Remove this when that attribute is public.
    """
    return tuple(getattr(expression, "_unsorted_args", expression.args))
