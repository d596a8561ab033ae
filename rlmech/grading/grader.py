"""Grades responses against gold answers, within a time limit."""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from rlmech.errors import UserError
from rlmech.grading.equivalence.numeric import compare_literals
from rlmech.grading.equivalence.restatement import copies_question
from rlmech.grading.equivalence.units import extract_unit
from rlmech.grading.equivalence.worker_client import Comparison, WorkerClient
from rlmech.grading.extraction.answer import extract_final_answer, select_answer_text
from rlmech.grading.extraction.choices import extract_choice
from rlmech.grading.gold import extract_gold
from rlmech.grading.normalization import MAX_ANSWER_LENGTH, normalize_answer
from rlmech.text.prompts import Prompt

GRADER_VERSION = 2  # incremented whenever a response can receive a different grade

_SHORT_RESPONSE_LENGTH = 200  # characters; such a response is cheap, so it is processed even after the deadline
_MIN_TIME_SLICE = 0.05  # seconds
_CONCLUSIVE_TIME_SLICE = 0.5  # seconds; a timeout after a shorter slice leaves the answer ungraded, not wrong
_MAX_QUESTION_LENGTH = 4000  # characters read from the end of a question


@dataclass(frozen=True)
class Grade:
    """The result of grading one response.

    Attributes:
        correct: None if the gold holds no answer, the `budget` expired before the comparison, or `error` is set.
        answer: The extracted answer, or None if the response gives no single answer.
        timed_out: Whether the `time_limit` or the `budget` expired.
        error: Why the comparison failed, such as "MemoryError".
    """

    correct: bool | None
    answer: str | None
    timed_out: bool = False
    error: str | None = field(default=None, repr=False)


_UNGRADED = Grade(None, None, timed_out=True)


class Grader:
    r"""A thread-safe grader. Symbolic comparisons run in a worker process, for at most `time_limit` seconds each.

    >>> with Grader() as grader:
    ...     grader.grade([r"\boxed{0.75}", "It is 3 or 7."], ["3/4", 7])
    [Grade(correct=True, answer='0.75', timed_out=False), Grade(correct=False, answer=None, timed_out=False)]
    """

    def __init__(self, time_limit: float = 5.0) -> None:
        if not 0 < time_limit < math.inf:
            raise UserError(f"The grader's `time_limit` must be a positive number of seconds, not {time_limit}.")
        self.time_limit = time_limit
        self._worker: WorkerClient | None = None
        self._lock = threading.Lock()

    def grade(
        self,
        responses: Sequence[str],
        golds: Sequence[object],
        truncated: Sequence[bool] | None = None,
        budget: float | None = None,
        questions: Sequence[Prompt | None] | None = None,
    ) -> list[Grade]:
        """Grade each response against its gold answer.

        Args:
            responses: The responses, with any reasoning.
            golds: One gold answer for each response. A letter from A to J is graded as a multiple-choice option.
            truncated: Whether each response reached the token limit.
            budget: The timeout of the entire call, in seconds.
            questions: Each response's question, as text or messages. An answer that copies it is wrong.
        """
        deadline = math.inf if budget is None else time.monotonic() + budget
        truncated = [False] * len(responses) if truncated is None else truncated
        questions = [None] * len(responses) if questions is None else questions
        if not len(responses) == len(golds) == len(truncated) == len(questions):
            raise UserError(
                f"Each of the {len(responses)} responses needs one gold answer, one truncation flag and one question, "
                f"but there are {len(golds)}, {len(truncated)} and {len(questions)}."
            )
        grades = [_UNGRADED] * len(responses)
        pending_comparisons: dict[int, Comparison] = {}
        for index in sorted(range(len(responses)), key=lambda index: len(responses[index])):
            if len(responses[index]) > _SHORT_RESPONSE_LENGTH and time.monotonic() > deadline:
                break
            gold = extract_gold(golds[index])
            is_multiple_choice = gold and re.fullmatch("[A-J]", normalize_answer(gold))
            extract_answer = extract_choice if is_multiple_choice else extract_final_answer
            answer = extract_answer(responses[index], truncated[index])
            question = _get_question_text(questions[index])
            result = _compare_without_sympy(gold, answer or "", question, responses[index]) if gold else None
            if isinstance(result, Comparison):
                pending_comparisons[index] = result
                result = None
            grades[index] = Grade(result, answer)
        worker_grades = self._compare_in_worker(pending_comparisons.values(), deadline)
        for index, comparison in pending_comparisons.items():
            grades[index] = replace(worker_grades[comparison], answer=grades[index].answer)
        return grades

    def validate_golds(self, golds: Iterable[object]) -> list[bool]:
        """Return, for each of `golds`, whether it contains a parsable answer."""
        return [extract_gold(gold) is not None for gold in golds]

    def are_equivalent(self, reference: str, answer: str) -> bool:
        """Return whether two extracted answers are equivalent. `reference` is treated as the gold."""
        if reference == answer:
            return True
        if max(len(reference), len(answer)) > MAX_ANSWER_LENGTH or not normalize_answer(reference):
            return False
        result = _compare_without_sympy(reference, answer)
        if isinstance(result, Comparison):
            return bool(self._compare_in_worker([result], math.inf)[result].correct)
        return result

    def close(self) -> None:
        """Stop the worker process. A later comparison starts a new one."""
        with self._lock:
            if self._worker:
                self._worker.close()
            self._worker = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[float]]:
        return type(self), (self.time_limit,)

    def _compare_in_worker(self, comparisons: Iterable[Comparison], deadline: float) -> dict[Comparison, Grade]:
        grades = dict.fromkeys(comparisons, _UNGRADED)
        timeout = min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
        if grades and self._lock.acquire(timeout=-1 if deadline == math.inf else timeout):
            try:
                grades |= self._compare_round_robin(list(grades), deadline)
            finally:
                self._lock.release()
        return grades

    def _compare_round_robin(self, comparisons: list[Comparison], deadline: float) -> dict[Comparison, Grade]:
        """Give each comparison an equal time slice. One that exceeds it is queued again with a longer slice."""
        grades = {}
        queue = deque((comparison, _MIN_TIME_SLICE) for comparison in sorted(comparisons, key=_estimate_cost))
        while queue:
            if not (self._worker and self._worker.is_usable):
                self._worker = WorkerClient()
            is_idle = self._worker.wait_until_idle(deadline)
            remaining_time = deadline - time.monotonic()
            if not is_idle or remaining_time <= 0:
                break
            equal_time_slice = remaining_time / len(queue)
            comparison, min_time_slice = queue.popleft()
            timeout = min(max(equal_time_slice, min_time_slice), self.time_limit, remaining_time)
            result = self._worker.run_comparison(comparison, timeout, deadline)
            if not result.timed_out:
                grades[comparison] = Grade(result.is_equivalent, None, error=result.error)
                continue
            if timeout >= min(_CONCLUSIVE_TIME_SLICE, self.time_limit):
                grades[comparison] = Grade(False, None, timed_out=True)
            if timeout < self.time_limit:
                queue.append((comparison, max(4 * timeout, _CONCLUSIVE_TIME_SLICE)))
        return grades


def _get_question_text(question: Prompt | None) -> str:
    """Return the end of a text prompt, or of a conversation's last user turn, which follows any few-shot examples."""
    if isinstance(question, list):
        question = next((turn["content"] for turn in reversed(question) if turn["role"] == "user"), None)
    return question[-_MAX_QUESTION_LENGTH:] if isinstance(question, str) else ""


def _compare_without_sympy(gold: str, answer: str, question: str = "", response: str = "") -> bool | Comparison:
    """Return whether the extracted `answer` equals `gold`, or the `Comparison` to send to the worker."""
    if gold == answer:
        return True
    gold_unit = extract_unit(gold)
    if answer and any(gold_unit) and gold_unit.conflicts_with(extract_unit(answer, select_answer_text(response))):
        return False
    gold, answer = normalize_answer(gold), normalize_answer(answer)
    correct = compare_literals(gold, answer)
    if correct is False or copies_question(gold, answer, question):
        return False
    return correct or Comparison(gold, answer, question)


def _estimate_cost(comparison: Comparison) -> tuple[int, int]:
    """Return a sort key: the count of operators that can produce huge values, then the answer's length."""
    return len(re.findall(r"[\^!]|\\(?:binom|sum|prod|int)", comparison.answer)), len(comparison.answer)
