import pytest

from rlmech.grading import extract_choice


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        (r"\boxed{B} A catalyst would not help.", "B"),
        (r"\boxed{B}, A catalyst would not help.", "B"),
        ("\\boxed{B}\n\nA", "B"),
        (r"\boxed{\text{(C)}}", "C"),
        (r"\boxed{\textbf{(D) } 12 \text{ eV}}", "D"),
        (r"\boxed{C) benzene}", "C"),
        (r"\boxed{b}", "B"),
        (r"<think>The answer is A.</think>Answer: $D$", "D"),
        (r"The energy is \boxed{12}. Answer: C", "C"),
        (r"\boxed{A}. That was wrong. The answer is C.", "C"),
        (r"\boxed{A}. Wait, the answer is C.", "C"),
        ("The answer is **(B)**.", "B"),
        ("The answer is A because it is polar.", "A"),
        ("The answer is B, and A is wrong.", "B"),
        ("The answer is B. Neither A or C fits.", "B"),
        ("The correct option is C) 12 or more.", "C"),
        ("The answer is A. No, the answer is option D.", "D"),
        ("Option B is correct.", "B"),
        ("B", "B"),
        ("It must be polar.\n\n**(A)**", "A"),
        ("C. Benzene is aromatic.", "C"),
        ("", None),
        ("A catalyst speeds it up.", None),
        ("Answer: A catalyst speeds it up.", None),
        ("The answer is Benzene.", None),
        ("The answer is B or C.", None),
        ("The answer is B. Or maybe C.", None),
        ("The answer is (A), (B).", None),
        ("Answer: A B C D", None),
        ("Answer: A\nAnswer: B\nAnswer: C", None),
        ("A is correct. B is correct.", None),
        ("A) one\nB) two\nC) three\nD) four", None),
        (r"\boxed{A} \boxed{B}", None),
        (r"\boxed{A, B}", None),
        (r"\boxed{(A) or (B)}", None),
        (r"\boxed{B} or C", None),
        (r"A or \boxed{B}", None),
        (r"\boxed{J}", "J"),
        (r"\boxed{K}", None),
        ("The answer is (I).", "I"),
        ("The answer is I think unclear.", None),
        ("The answer is B, and I am sure.", "B"),
        ("The answer is F = ma.", None),
        ("The answer is E or F.", None),
        (r"<think>\boxed{B}", None),
    ],
)
def test_extract_choice_returns_single_selected_letter(response, letter):
    assert extract_choice(response) == letter


def test_extract_choice_requires_complete_sentence_if_truncated():
    assert extract_choice("The answer is A", truncated=True) is None
    assert extract_choice("The answer is B. Note th", truncated=True) == "B"
