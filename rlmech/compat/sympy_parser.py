"""Disables code execution in SymPy's string parser. Only the grader's worker process imports this module."""

import re
from typing import Any

from sympy.parsing import sympy_parser

_NUMERAL_OR_IDENTIFIER = re.compile(r"[\d\s.eE+/-]+|[A-Za-z]\w*")


def disable_code_execution() -> None:
    """Make SymPy raise `ValueError` for any string other than a numeral or an identifier, for the entire process.

    `sympify` converts a string to Python code and evaluates it, and the LaTeX parser passes it parts of a model's
    answer. Remove this when SymPy parses strings without `eval`.
    """
    stringify_expression = sympy_parser.stringify_expr

    def validate_and_stringify(text: str, *args: Any, **kwargs: Any) -> str:
        if not _NUMERAL_OR_IDENTIFIER.fullmatch(text):
            raise ValueError(f"{text!r} is neither a numeral nor an identifier, so it could be code")
        return stringify_expression(text, *args, **kwargs)

    sympy_parser.stringify_expr = validate_and_stringify
