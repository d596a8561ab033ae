import operator

import pytest

from rlmech.evaluation.scoring import score_majority_vote


@pytest.mark.parametrize(
    ("answers", "are_equivalent", "expected_score"),
    [
        ("RRa", operator.eq, 1),
        ("Raa", operator.eq, 0),
        ("Rab", operator.eq, 1 / 3),
        ("R--", operator.eq, 1),
        ("---", operator.eq, 0),
        ("RRaaAb", operator.eq, 1 / 2),
        ("RRaaAb", lambda a, b: a.lower() == b.lower(), 0),
    ],
)
def test_majority_vote_merges_equivalent_answers_and_splits_ties(answers, are_equivalent, expected_score):
    samples = [
        {"correct": answer == "R", "extracted_answer": None if answer == "-" else answer, "timed_out": False}
        for answer in answers
    ]
    assert score_majority_vote(samples, are_equivalent) == pytest.approx(expected_score)
