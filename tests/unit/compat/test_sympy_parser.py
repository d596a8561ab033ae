import pytest
import sympy
from sympy.parsing import sympy_parser

from rlmech.compat.sympy_parser import disable_code_execution


def test_disable_code_execution_accepts_numerals_and_rejects_code(monkeypatch):
    monkeypatch.setattr(sympy_parser, "stringify_expr", sympy_parser.stringify_expr)  # restored afterwards
    disable_code_execution()
    assert sympy.sympify("1/2") == sympy.Rational(1, 2)
    with pytest.raises(ValueError, match="could be code"):
        sympy.sympify("len('abc')")
