"""Grading of a benchmark's samples, and the metrics computed from them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from rlmech.evaluation.store import Sample
from rlmech.grading import Grader
from rlmech.statistics.intervals import compute_pass_at_k, estimate_mean
from rlmech.text.prompts import Prompt

EquivalenceCheck = Callable[[str, str], bool]


def grade_samples(samples: Sequence[Sample], prompts: Sequence[Prompt | None], grader: Grader) -> list[Sample]:
    """Return `samples` with their grades. `prompts` has each sample's prompt, or None if it is not stored."""
    responses, golds, truncated = ([sample[key] for sample in samples] for key in ("response", "answer", "truncated"))
    grades = grader.grade(responses, golds, truncated, questions=prompts)
    return [
        sample
        | {
            "extracted_answer": grade.answer,
            "correct": bool(grade.correct),
            "timed_out": grade.timed_out,
            "grade_error": grade.error,
        }
        for sample, grade in zip(samples, grades, strict=True)
    ]


def group_samples(samples: Iterable[Sample], key: str) -> dict[str, list[Sample]]:
    """Group `samples` by the value of `key`, and omit those without one."""
    groups = defaultdict(list)
    for sample in samples:
        if sample.get(key) is not None:
            groups[sample[key]].append(sample)
    return groups


def compute_problem_scores(samples: Iterable[Sample]) -> dict[str, float]:
    """Compute the fraction of correct `samples` for each problem id."""
    groups = group_samples(samples, "problem")
    return {problem_id: fmean(sample["correct"] for sample in group) for problem_id, group in groups.items()}


def summarize_accuracy(problem_scores: Iterable[float]) -> dict[str, Any]:
    """Return the mean of `problem_scores` as `accuracy`, with its `interval` and the number of `problems`."""
    scores = list(problem_scores)
    return estimate_mean(scores).to_dict("accuracy") | {"problems": len(scores)}


def score_majority_vote(samples: Sequence[Sample], are_equivalent: EquivalenceCheck) -> float:
    """Return 1 if the most common answer in one problem's `samples` is correct, and 1/n if it is in an n-way tie.

    Answers that `are_equivalent` count as one.
    """
    correct_count = sum(sample["correct"] for sample in samples)
    incorrect_votes = Counter(
        sample["extracted_answer"]
        for sample in samples
        if not (sample["correct"] or sample["timed_out"] or sample["extracted_answer"] is None)
    )
    if correct_count == 0 or correct_count < max(incorrect_votes.values(), default=0):
        return 0.0
    if correct_count > incorrect_votes.total():
        return 1.0
    votes_by_class: Counter[str] = Counter()
    for answer, votes in incorrect_votes.most_common():
        representative = next((other for other in votes_by_class if are_equivalent(other, answer)), answer)
        votes_by_class[representative] += votes
    if max(votes_by_class.values()) > correct_count:
        return 0.0
    return 1 / (1 + list(votes_by_class.values()).count(correct_count))


def summarize_samples(samples: Sequence[Sample], are_equivalent: EquivalenceCheck) -> dict[str, Any]:
    """Compute a benchmark's metrics from its graded `samples`. Every problem must have the same number of them."""
    problems = list(group_samples(samples, "problem").values())
    sample_count = len(problems[0])
    correct_counts = [sum(sample["correct"] for sample in group) for group in problems]
    k_values = sorted({2**power for power in range(sample_count.bit_length())} | {sample_count})
    token_counts = [sample["tokens"] for sample in samples if sample["tokens"] is not None]

    def summarize_by_column(column: str) -> dict[str, Any]:
        groups = sorted(group_samples(samples, column).items())
        return {name: summarize_accuracy(compute_problem_scores(group).values()) for name, group in groups}

    return summarize_accuracy(count / sample_count for count in correct_counts) | {
        "samples": sample_count,
        "truncated": fmean(sample["truncated"] for sample in samples),
        "unanswered": fmean(sample["extracted_answer"] is None for sample in samples),
        "refused": fmean(sample.get("refused", False) for sample in samples),  # format 1 has no such column
        "timed_out": fmean(sample["timed_out"] for sample in samples),
        "grade_errors": fmean(sample["grade_error"] is not None for sample in samples),
        "mean_tokens": fmean(token_counts) if token_counts else None,
        "pass_at_k": {
            str(k): summarize_accuracy(compute_pass_at_k(sample_count, count, k) for count in correct_counts)
            for k in k_values
        },
        "majority_vote": summarize_accuracy(score_majority_vote(group, are_equivalent) for group in problems),
        "by_subject": summarize_by_column("subject"),
        "by_level": summarize_by_column("level"),
    }
