import pytest

from rlmech.storage.files import read_json_lines


def count_grading_errors(grader, path, with_questions):
    """Return the counts of false positives and false negatives on the labeled responses in `path`."""
    rows = list(read_json_lines(path))
    questions = [row["problem"] for row in rows] if with_questions else None
    grades = grader.grade([row["response"] for row in rows], [row["answer"] for row in rows], questions=questions)
    assert [grade.error for grade in grades if grade.error] == []
    outcomes = [(bool(grade.correct), row["expected"]) for grade, row in zip(grades, rows, strict=True)]
    return outcomes.count((True, False)), outcomes.count((False, True))


@pytest.mark.parametrize("with_questions", [False, True])
def test_grade_matches_processbench_labels(grader, shared_data, with_questions):
    false_positive_count, false_negative_count = count_grading_errors(
        grader, shared_data / "grading/processbench.jsonl", with_questions
    )
    assert false_positive_count <= 9
    assert false_negative_count <= 10


@pytest.mark.parametrize("with_questions", [False, True])
def test_grade_matches_hard_equivalent_labels(grader, shared_data, with_questions):
    false_positive_count, false_negative_count = count_grading_errors(
        grader, shared_data / "grading/hard_equivalents.jsonl", with_questions
    )
    assert false_positive_count <= 1
    assert 125 - false_negative_count >= 90


@pytest.mark.parametrize("benchmark", ["math500", "aime2024", "gsm8k", "svamp"])
def test_gold_matches_itself_and_not_previous_gold(grader, shared_data, benchmark):
    rows = list(read_json_lines(shared_data / f"benchmarks/{benchmark}.jsonl"))
    golds, questions = [row["answer"] for row in rows], [row.get("problem") or row["question"] for row in rows]
    assert all(grader.validate_golds(golds))
    boxed = [rf"\boxed{{{gold.rpartition('####')[2].strip()}}}" for gold in golds]
    assert all(grade.correct for grade in grader.grade(boxed, golds, questions=questions))
    values = [box.replace("x=", "") for box in boxed]
    distinct_indices = [index for index in range(len(golds)) if values[index] != values[index - 1]]
    grades = grader.grade(
        [boxed[index - 1] for index in distinct_indices], [golds[index] for index in distinct_indices]
    )
    assert [grade.answer for grade in grades if grade.correct is not False] == []
