from unittest.mock import Mock

import pytest

from rlmech.grading import extract_choice, extract_final_answer
from rlmech.grading.extraction import free_text


@pytest.mark.parametrize(
    "response",
    [
        "19",
        "19 apples are left.",
        "Tom has 12 + 7 = 19 apples.",
        "Tom has 12 apples + 7 apples = 19 apples.",
        "He has 26-7=19.",
        "Tom has 3 * 4 + 7 = 12 + 7 = 19 apples.",
        r"The total is \(12 + 7 = 19\).",
        "He pays $12+$7=19 dollars.",
        "So, Mia has 19 apples left in her 2 baskets.",
        "After 3 days, Mia has 19 apples.",
        "If Tom has 12 apples and gets 7, he has 19 apples.",
        "Tom had 12 apples and now has 19.",
        "4 boxes hold 19 pens.",
        "The 3 friends get 19 apples each.",
        "It takes 19 minutes to walk 2 miles.",
        "It takes 19 hours, or 1140 minutes.",
        "Mia has 19 apples, which is 3 more than Tom.",
        "He has 12 + 7 apples, which is 19.",
        "Tom has 19 apples (12 + 7).",
        "Tom has 19 apples, not 20.",
        "He gave away 7, leaving 19.",
        "Of the 30 pupils, **19** walk and 11 ride.",
        "1. Tom has 12.\n2. He gets 7.\n3. Tom has 19 apples.",
        "Tom has 19 apples. I hope this helps!",
        "The answer is 19.",
        "The answer is \x1b[1m19.\x1b[0m",
        "The answer is 19\x00",
        "The answer is:\n\n19",
        "The answer is 19 because 12 + 7 = 19.",
        "The answer is 19. Check: 19 - 7 = 12.",
        "The answer is 12. Wait, he gets 7 more, so he has 19.",
        "Answer: Tom starts with 12 apples. He ends with 19.",
        "12 + 7\n#### 19",
        "<answer>19</answer>",
        r"<think>\boxed{3}</think>It is 19.",
        r"\boxed{19} of the 30 pupils.",
        r"\boxed 19",
        r"I will put it in \boxed{}. It is 19.",
        r"\boxed{19}, that is, \boxed{19}",
        r"Half of 6 is \boxed{3}. Adding 16 gives \boxed{19}.",
        r"\boxed{3}. That is wrong. It is 19.",
        r"\boxed{3}. Actually, the answer is 19.",
    ],
)
def test_extract_final_answer_finds_asserted_number(response):
    assert extract_final_answer(response) == "19"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("The answer is east.", "east"),
        ("The answer is (3, 4).", "(3, 4)"),
        ("The answer is x^2 + 1.", "x^2 + 1"),
        ("It falls to -4.5 degrees.", "-4.5"),
        ("It is 5 x 10^-8 metres.", "5 x 10^-8"),
        ("She earns $1,200.50 in 4 weeks.", "$1,200.50"),
        ("So x = 3 or x = 5.", "3, 5"),
        ("The roots are 1, 2 and 3.", "1, 2, 3"),
        (r"The roots are $\boxed{3}$ and $\boxed{5}$.", "3, 5"),
        (r"$x = \boxed{3}$ or $x = \boxed{5}$", "3, 5"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{0.5} or 50%", "0.5"),
    ],
)
def test_extract_final_answer_finds_words_formulas_and_lists(response, answer):
    assert extract_final_answer(response) == answer


@pytest.mark.parametrize(
    "response",
    [
        "",
        "I cannot tell.",
        "3 5 7",
        "3\n5\n7",
        "**3** **5** **7**",
        "The answer is 3, 5 or 7.",
        "The answer is 3. The answer is 7.",
        "The answer is 7. Or maybe 5.",
        "The answer is 7. It could also be 5.",
        "The answer is not 7.",
        "Tom has 5 apples or 7 pears.",
        "Tom has 5 apples, 6 apples, 7 apples.",
        "Tom has 5 6 7 apples.",
        "It is between 5 and 7.",
        "It is 5 to 7 apples.",
        "He has at least 7.",
        "Is it 7?",
        "It is 7. I am not sure.",
        "Tom has 12 + 7 apples.",
        "The answer is 12 + 7.",
        "Tom has 3 * 4 = 12 and then 12 + 7",
        r"\boxed{3} \boxed{5} \boxed{7}",
        r"\boxed{3} or \boxed{7}",
        r"\boxed{7} or 5",
        r"5 or \boxed{7}",
        r"The answer is \boxed{3}. The answer is \boxed{7}.",
        r"\boxed{7}. That is wrong.",
        r"\boxed{7}. Final answer: \boxed{1",
        r"<think>\boxed{7}",
        r"<think>a</think>\boxed{7}<think>But",
    ],
)
def test_extract_final_answer_rejects_ambiguous_or_incomplete_response(response):
    assert extract_final_answer(response) is None


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("Tom has 12 + 7 = 19", None),
        ("Tom has 19 apples. Then he", None),
        ("The answer is 19", None),
        ("The answer is 19.", None),
        ("The answer is 19. To check, take 7 fr", "19"),
        (r"So \boxed{19}. To check, take 7 fr", "19"),
        ("<answer>19</answer>", "19"),
    ],
)
def test_extract_final_answer_requires_complete_answer_if_truncated(response, answer):
    assert extract_final_answer(response, truncated=True) == answer


@pytest.mark.parametrize(
    "fragment",
    [
        *["1", "1 ", "1,", "1.", " ", "\n", "*", "(", "{", "$", "$1", "a", "a ", "=", "1+", "1 or ", "x=1, ", "\ue000"],
        *[r"\boxed{", r"\boxed{1}", r"\boxed{A} ", r"\(", r"\text{a}", "sqrt(", "answer is ", "Answer: A ", "<think>"],
        r" \text{a}",
    ],
)
def test_extraction_masks_bounded_window_of_repetitive_text(fragment, monkeypatch):
    masked_text_spy = Mock(wraps=free_text.MaskedText)
    monkeypatch.setattr(free_text, "MaskedText", masked_text_spy)
    stated_answer = f"The answer is 1{fragment * (1900 // len(fragment))}!"

    # A pattern with catastrophic backtracking would not terminate on these.
    for response in (fragment * 20_000, stated_answer, rf"\boxed{{1{fragment * 100}!}}"):
        extract_final_answer(response)
        extract_choice(response)

    assert all(len(call.args[0]) <= free_text.WINDOW_LENGTH for call in masked_text_spy.call_args_list)
