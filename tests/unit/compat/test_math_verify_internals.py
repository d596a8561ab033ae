import pytest
import sympy
from math_verify import verify

from rlmech.compat.math_verify_internals import (
    get_ordered_arguments,
    is_percentage,
    override_element_comparison,
    parse_latex,
    strip_percent,
)


@pytest.mark.parametrize(("gold", "answer", "expected"), [("(1, 2, 3)", "(4, 5, 6)", True), ("x + x", "2x", False)])
def test_override_element_comparison_determines_result_and_restores_default(gold, answer, expected):
    expressions = parse_latex(gold), parse_latex(answer)

    with override_element_comparison(lambda _gold, _answer: expected):
        assert verify(*expressions, timeout_seconds=None) is expected
    assert verify(*expressions, timeout_seconds=None) is not expected


def test_parse_latex_rejects_text_that_parses_only_in_part():
    assert parse_latex(r"\frac{1}{2}").doit() == sympy.Rational(1, 2)
    with pytest.raises(Exception, match="I expected something else"):
        parse_latex("1 +")


def test_strip_percent_returns_face_value():
    percentage, number = parse_latex(r"25\%"), parse_latex("25")

    assert (is_percentage(percentage), is_percentage(number)) == (True, False)
    assert strip_percent(percentage) == strip_percent(number) == 25


def test_get_ordered_arguments_preserves_source_order():
    assert get_ordered_arguments(parse_latex(r"\{3, 1, 2\}")) == (3, 1, 2)
