import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]


def grade_boxed_answer(grader, gold, answer):
    [grade] = grader.grade([rf"\boxed{{{answer}}}"], [gold])
    assert not grade.timed_out
    return grade.correct


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
def test_grade_matches_labeled_cases(grader, case):
    budget = 3 if "time limit" in case["why"] else None
    [grade] = grader.grade([case["response"]], [case["answer"]], budget=budget, questions=[case["prompt"]])
    assert grade.correct is case["expected"]


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (1e-7, "10^{-7}"),
        (18.0, "18"),
        ("１２００", "1200"),
        ("-1.5", "－１．５"),
        (np.int64(18), "18.00"),
        (Decimal("0.5"), r"\frac12"),
        (["7"], "x = 7"),
        ("NA", "NA"),
        (r"Adding gives $\boxed{\frac{1}{2}}$.", "0.5"),
        ("We add 3 and 4. The answer is 7.", "7"),
        ("\frac{1}{2}", "0.5"),
        (r"\$32,\!348", "32348"),
        (r"2400 \mbox{ cm}^2", "2400"),
        ("75", "75mm"),
        ("90", r"\$90/hour"),
        ("2500000", r"2.5 \text{ million}"),
        (r"25\%", "25"),
        (r"25\%", "1/4"),
        ("5/2", "2 1/2"),
        (r"\frac{1}{3}", "0.333333"),
        ("21.93", r"\frac{307}{14}"),
        ("1.41", r"\sqrt{2}"),
        (r"\sqrt{2}", "1.414214"),
        ("2√3", r"\sqrt{12}"),
        ("x² + 2x + 1", "(x+1)^2"),
        ("f(x) = 2x", "x + x"),
        (r"\alpha_{12}^2 < 4", "(-2, 2)"),
        ("f(x) = 2x", "f(t) = 2t"),
        ("2^{-20}", "0.00000095367431640625"),
        ("(1, 2)", "x = 1, y = 2"),
        ("(x, y) = (1, 2)", "(1, 2)"),
        ("3, 4", "Ann: 3, Tom: 4"),
        ("3, 5", r"x = 3 \text{ or } x = 5"),
        ("x > 3 or x < 1", r"x < 1 \text{ or } x > 3"),
        (r"(-\infty, 1) \cup (3, \infty)", r"x < 1 \text{ or } x > 3"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "(1, 2)"),
        (r"\\frac{\\pi}{2}", r"\pi/2"),
        (r"\frac{\pi}{6}", r"30^\circ"),
        (r"30^\circ", "30"),
        (r"\cot x", r"\frac{\cos x}{\sin x}"),
        ("(-∞, -3) ∪ (3, +∞)", r"(-\infty, -3) \cup (3, \infty)"),
        (r"\{x | -1 < x < 1\}", "(-1, 1)"),
        (r"1 \pm \sqrt{2}", r"1 - \sqrt{2}, 1 + \sqrt{2}"),
        ("-5, 7", r"7 \text{ and } -5"),
        (r"\text{Friday}", "friday"),
        (r"\text{(C)}", "C"),
        (r"\begin{pmatrix} 1/2 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 1 \end{pmatrix}"),
    ],
)
def test_grade_accepts_equivalent_answer(grader, gold, answer):
    assert grade_boxed_answer(grader, gold, answer) is True


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("0", "0.0000001"),
        ("0", "2^{-100}"),
        ("2^{-100}", "2^{-101}"),
        ("1 - 2^{-100}", "1 - 2^{-101}"),
        ("(0.0000001, 1)", "(0.0000002, 1)"),
        ("0.0000001 x", "0.0000002 x"),
        ("12345678901234567890", "12345678901234567891"),
        ("21.93", "21.934"),
        ("0.3", "1/3"),
        (r"\frac{1}{3}", "0.333"),
        ("7", r"7 \text{ or } 5"),
        ("7", r"7 \text{ or 5}"),
        ("7", r"7 \text{ or more}"),
        ("7", r"7 \text{ million}"),
        ("7", r"\text{not } 7"),
        ("7", "3, 5, 7"),
        ("7", "x = 3, x = 7"),
        ("7", "1 + 2 = 3, 3 + 4 = 7"),
        ("7", r"\pm 7"),
        ("7", "x > 7"),
        ("7", "3 4"),
        ("7", "7 t"),
        ("7", "7/0"),
        ("1200", "1, 200"),
        ("2", "2 a b"),
        ("1011_2", "1011_3"),
        ("4:30", "2:15"),
        ("f(x) = x + c", "f(c) = 2c"),
        ("f(x) = 2x", "f(t) = t + x"),
        ("(1, 2)", "x = 2, y = 1"),
        ("7", "first: 3, second: 7"),
        (r"(-\infty, 1) \cup (3, \infty)", r"x < 1 \text{ or } x > 4"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "(2, 1)"),
        ("east", "seat"),
        ("x = 1, y = 2", "x = 2, y = 1"),
        ("x^2 + y^2 = 13", "x^2 + y^2 = 12"),
        ("[2, 1]", "[3, 1]"),
        ("x > 2", "x > 3"),
        ("x > 2", r"x \ge 2"),
    ],
)
def test_grade_rejects_different_answer(grader, gold, answer):
    assert grade_boxed_answer(grader, gold, answer) is False


def test_are_equivalent_compares_extracted_answers(grader):
    assert grader.are_equivalent("0.5", r"\frac{1}{2}")
    assert grader.are_equivalent("2x", "x + x")
    assert not grader.are_equivalent("2x", "3x")


@pytest.mark.parametrize(
    "answer", [r"\frac{1}", "1 +", "(1, 2) + 3", r"x \ne 1", "3 < x < 4 < y", "x < 1 or 5", r"\unknown{2}", "0/0"]
)
def test_grade_marks_malformed_answer_wrong(grader, answer):
    grades = grader.grade([rf"\boxed{{{answer}}}"] * 4, ["12", "0 < x < 1", r"x \ne 2", "(1, 2)"])
    assert [(grade.correct, grade.error) for grade in grades] == [(False, None)] * 4
