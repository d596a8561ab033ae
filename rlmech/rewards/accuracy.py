"""The outcome reward for the correctness of the final answer."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

from pydantic import Field, PositiveFloat

from rlmech.errors import UserError
from rlmech.grading import Grader
from rlmech.rewards.base import Reward, Score
from rlmech.rollout import Rollout
from rlmech.signals import SignalValues
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


class Accuracy(Reward):
    """Scores 1 if the final answer equals the row's `answer`, 0 if it does not, and None if grading fails."""

    is_outcome = True

    time_limit: PositiveFloat = Field(30.0, description="The timeout in seconds for grading one generation batch.")

    _timeout_rate: float = 0.0
    _error_rate: float = 0.0

    @cached_property
    def _grader(self) -> Grader:
        return Grader()

    def metrics(self) -> dict[str, float]:
        return {"timed_out": self._timeout_rate, "error_rate": self._error_rate}

    def score(self, rollout: Rollout, reading: SignalValues) -> Score:
        return self.score_batch([rollout], [reading])[0]

    def score_batch(self, rollouts: Sequence[Rollout], readings: Sequence[SignalValues]) -> Sequence[Score]:
        if not all("answer" in rollout.row for rollout in rollouts):
            raise UserError(f"The reward {self.name!r} needs an `answer` column in the data.")
        grades = self._grader.grade(
            [rollout.policy_text for rollout in rollouts],
            [rollout.row["answer"] for rollout in rollouts],
            [rollout.truncated for rollout in rollouts],
            budget=self.time_limit,
            questions=[rollout.row.get("prompt") for rollout in rollouts],
        )
        errors = [grade.error for grade in grades if grade.error]
        if errors:
            logger.warning(
                f"The reward {self.name!r} left {len(errors)} of {len(grades)} responses ungraded: {errors[0]}"
            )
        self._error_rate = len(errors) / len(grades)
        self._timeout_rate = fmean(grade.timed_out for grade in grades)
        return [None if grade.correct is None else float(grade.correct) for grade in grades]
