"""The reward for a response's format."""

from pydantic import Field

from rlmech.rewards.base import Reward
from rlmech.rollout import Rollout
from rlmech.signals import SignalValues
from rlmech.text.reasoning import starts_with_single_block, strip_reasoning


class Format(Reward):
    """Scores 1 for a complete response in the expected format and 0 otherwise, regardless of correctness."""

    think: bool = Field(
        True, description="Whether to require one reasoning block at the start, opened by the model or its template."
    )
    boxed: bool = Field(False, description="Whether to require a `\\boxed{}` in the answer.")

    def score(self, rollout: Rollout, reading: SignalValues) -> float:
        answer = strip_reasoning(rollout.policy_text)
        return float(
            not rollout.truncated
            and bool(answer.strip())
            and (starts_with_single_block(rollout.policy_text) or not self.think)
            and ("\\boxed{" in answer or not self.boxed)
        )
