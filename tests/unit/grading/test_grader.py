from unittest.mock import Mock

import pytest

from rlmech.errors import UserError
from rlmech.grading import Grade, Grader


@pytest.mark.parametrize(
    "gold",
    [None, "", "  ", "$$", "???", "#### ", float("nan"), [], [1, 2], {"a": 1}, r"\frac{1}{", "Any proof will do. " * 5],
)
def test_grade_returns_none_for_invalid_gold(grader, gold):
    assert grader.validate_golds([gold, 3]) == [False, True]
    assert grader.grade([r"\boxed{1}", ""], [gold, gold]) == [Grade(None, "1"), Grade(None, None)]


def test_validate_golds_skips_normalization_for_plain_numbers(monkeypatch):
    normalize_answer = Mock()
    monkeypatch.setattr("rlmech.grading.gold.normalize_answer", normalize_answer)

    assert all(Grader().validate_golds([f"A rationale.\n#### {number:,}" for number in range(0, 100_000, 100)]))
    assert normalize_answer.call_count == 0


def test_grader_rejects_invalid_arguments():
    with pytest.raises(UserError, match="time_limit"):
        Grader(time_limit=0)
    with pytest.raises(UserError, match="one gold answer"):
        Grader().grade(["1", "2"], ["1"])


def test_validate_golds_rejects_placeholders_and_accepts_words(grader):
    assert not any(grader.validate_golds(["proof", "notfound", "Not found", r"\text{Proof}", "N/A"]))
    assert all(grader.validate_golds(["yes", "Evelyn", "None", "no solution"]))


def test_grade_skips_long_responses_after_budget_expires():
    responses = ["Tom has " + "(0" * 990] * 20_000 + ["It is 12."]

    *_, long_response_grade, short_response_grade = Grader().grade(responses, [12] * len(responses), budget=0.05)

    assert long_response_grade == Grade(None, None, timed_out=True)
    assert short_response_grade.correct
