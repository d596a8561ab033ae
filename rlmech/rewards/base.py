"""The base class of rewards."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr
from torch import Tensor
from transformers import PreTrainedModel

from rlmech.rewards.advantages import RolloutGroup, center_advantages
from rlmech.rollout import Rollout
from rlmech.signals import Signal, SignalValues

Score = float | Tensor | Sequence[float] | None


class Reward(BaseModel):
    """The base class of rewards. A subclass sets `per`, and implements `signals` and `score`.

    Its pydantic fields are its options in a YAML config.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    per: ClassVar[Literal["token", "step", "response"]] = "response"
    is_outcome: ClassVar[bool] = False  # a rollout that an outcome reward cannot score is excluded from the loss

    name: str = Field("", description="The reward's name in metrics. It defaults to the class name in snake case.")
    weight: float = Field(1.0, description="The factor by which the reward's scores are multiplied.")
    reads: Literal["frozen", "policy"] = Field(
        "frozen", description="The model on which signals are computed: the policy at step 0, or the current policy."
    )

    _state: dict[str, Any] = PrivateAttr(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        self.name = self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def state(self) -> dict[str, Any]:
        """JSON values that checkpoints save and restore."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._state = state

    @property
    def needs_frozen_model(self) -> bool:
        """Whether the trainer must keep the frozen model for this reward."""
        return self.reads == "frozen" and bool(self.signals())

    def copy_with_state(self) -> Self:
        """Return a copy with its own `state` dictionary."""
        reward = self.model_copy()
        reward.state = dict(self.state)
        return reward

    def validate_model(self, model: PreTrainedModel) -> None:
        """Raise `UserError` if the reward is incompatible with `model`."""

    def metrics(self) -> dict[str, float]:
        """Return metrics of the latest batch. Their means over ranks are logged as `rewards/NAME/KEY`."""
        return {}

    def signals(self) -> Sequence[Signal]:
        """Return the signals whose values `score` receives."""
        return ()

    @abstractmethod
    def score(self, rollout: Rollout, reading: SignalValues) -> Score:
        """Score one rollout.

        Args:
            rollout: The prompt, the response and the dataset row.
            reading: The values of `signals` for the response's tokens, keyed by signal.

        Returns:
            One number per token, per step or for the response, according to `per`; None if it cannot be scored.
        """

    def score_batch(self, rollouts: Sequence[Rollout], readings: Sequence[SignalValues]) -> Sequence[Score]:
        """Score all of this rank's `rollouts`, given the signal values `readings` of each."""
        return [self.score(rollout, reading) for rollout, reading in zip(rollouts, readings, strict=True)]

    def observe(self, scores: Tensor) -> None:
        """Receive a generation batch's token or step `scores` from all ranks, before `advantages` is called."""

    def advantages(self, group: RolloutGroup) -> list[Tensor]:
        """Return the term to add to the GRPO advantage, shape (tokens,) or (steps,) for each rollout of `group`."""
        return center_advantages([self.weight * scores for scores in group.scores], group.tokens)


def step_means(rollout: Rollout, values: Tensor) -> Tensor:
    """Average `values` of shape (tokens,) over each step of `rollout`, to shape (steps,)."""
    return torch.stack([values[step.start : step.end].mean() for step in rollout.steps])
