from itertools import pairwise

import pytest

from rlmech.config.benchmarks import BENCHMARKS
from rlmech.evaluation.benchmarks import load_benchmark
from rlmech.grading import Grader


@pytest.mark.parametrize(("name", "count"), [("math500", 500), ("aime2024", 30), ("gsm8k", 1319), ("svamp", 1000)])
def test_gold_answers_match_themselves_and_not_adjacent_answers(shared_data, name, count):
    problems = load_benchmark(BENCHMARKS["custom"], str(shared_data / f"benchmarks/{name}.jsonl")).problems
    golds = [problem.answer for problem in problems]
    adjacent_pairs = [(gold, other) for gold, other in pairwise(golds) if gold != other.removeprefix("x=")]
    with Grader() as grader:
        assert sum(grader.validate_golds(golds)) == count
        assert all(grade.correct for grade in grader.grade([f"\\boxed{{{gold}}}" for gold in golds], golds))
        grades = grader.grade(
            [f"\\boxed{{{other}}}" for _, other in adjacent_pairs], [gold for gold, _ in adjacent_pairs]
        )
    assert [pair for pair, grade in zip(adjacent_pairs, grades, strict=True) if grade.correct] == []
