import pytest

from scripts.study.equations import find_equations


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("He has 21 + 4 = 25. Then 25 - 2 = 22.", [True, False]),
        ("2 + 3 + 4 = 9", [True]),
        ("2 + 3 * 4 = 14, and (2 + 3) × 4 = 20", [True, True]),
        ("2 + 3 + 4 = 5 + 4 = 9", [True, True]),
        ("2 + 3 = 5 + 4 = 8", [True, False]),
        ("0.1 + 0.2 = 0.3, 0.1 + 0.2 = 0.4, 1.5 * .5 = .75", [True, False, True]),
        ("10 / 3 = 3.33, 2 / 3 = 0.67, 10 / 3 = 3", [True, True, False]),
        ("3 - 5 = -2, -3 - -5 = 2, 3−5=2", [True, True, False]),
        ("$1,200 + $34 = $1,234.", [True]),
        (r"\(6 \times 7 = 42\) and $8 \div 2 = 3$ and 3 x 4 = 12", [True, False, True]),
        ("So (2 + 3 = 5).\n- 4 + 1 = 5\n**2 + 2 = 5**", [True, True, False]),
        ("1 / 0 = 0", [False]),
        ("y + 2 + 3 = 9; 2^3 + 1 = 9; 2 + 3 = 5y; 2x + 3 = 7; 1 + 2 = 2 + y", []),
        ("5 apples - 3 + 2 = 4; 1 / 4 = 25%; 7 / 2 = 3 remainder 1; Day 2 = 7", []),
        ("y = 2 + 3 = 5", [True]),
        ("1 + " * 5000 + "1 = 2", []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_find_equations_checks_plain_arithmetic(text, expected):
    assert [equation.is_correct for equation in find_equations(text)] == expected


def test_find_equations_skips_truncated_equation():
    text = "So 2 + 3 = 5, and 5 + 7 = 1"
    assert [text[equation.start : equation.end] for equation in find_equations(text, truncated=True)] == ["2 + 3 = 5"]
