"""GRPO-R: a higher advantage for steps whose logit-lens distribution diverges from the output distribution."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from rlmech.config.detection import Divergence
from rlmech.rewards.advantages import RolloutGroup, center_advantages, compute_pooled_returns, compute_shaped_rewards
from rlmech.rewards.base import Reward, step_means
from rlmech.rollout import Rollout
from rlmech.signals.types import LensDivergence, SignalValues


class ReasoningScore(Reward):
    """Scores each step by the mean divergence of the logit lens at `layers` from the final distribution."""

    per = "step"

    weight: float = Field(0.3, description="The factor by which the scaled step scores are multiplied.")
    layers: tuple[int, ...] | None = Field(
        None, description="The layers of the logit lens. By default they follow from the model's number of layers."
    )
    divergence: Divergence = Field("reverse_kl", description="The divergence between the lens and the final layer.")
    overthinking: Literal["cap", "zero"] = Field(
        "cap", description="Whether a step score above `threshold` is replaced by `threshold` or by 0."
    )
    estimator: Literal["centred", "pooled"] = Field(
        "centred",
        description="Whether centered step scores are added to the GRPO advantage, or returns of the group's jointly "
        "standardized step rewards replace it.",
    )
    scale: PositiveFloat | None = Field(
        None, description="The divisor of step scores. It defaults to their mean in the first generation batch."
    )
    threshold: PositiveFloat | None = Field(
        None, description="The largest step score. It defaults to the 95th percentile in the first generation batch."
    )

    def signals(self) -> Sequence[LensDivergence]:
        return [LensDivergence(self.layers, self.divergence)]

    def score(self, rollout: Rollout, reading: SignalValues) -> Tensor:
        return step_means(rollout, reading[self.signals()[0]])

    def observe(self, scores: Tensor) -> None:
        if not self.state:
            self.state["scale"] = self.scale or max(scores.mean().item(), 1e-12)
            self.state["threshold"] = self.threshold or float(np.quantile(scores.numpy(), 0.95))

    def advantages(self, group: RolloutGroup) -> list[Tensor]:
        shaping = [self.weight * self._clip_scores(scores) / self.state["scale"] for scores in group.scores]
        if self.estimator == "centred":  # with Φ = −shaping, the shaped return from a step is outcome + shaping
            return center_advantages(shaping, group.tokens)
        rewards = [
            compute_shaped_rewards(outcome, potentials=-values)
            for outcome, values in zip(group.outcomes, shaping, strict=True)
        ]
        # The pooled return already includes the outcome, so it replaces the GRPO advantage.
        return [
            returns - grpo_advantage
            for returns, grpo_advantage in zip(compute_pooled_returns(rewards), group.grpo_advantages, strict=True)
        ]

    def _clip_scores(self, scores: Tensor) -> Tensor:
        """Replace the scores above the threshold by the threshold or by 0, according to `overthinking`."""
        threshold = self.state["threshold"]
        return torch.where(scores <= threshold, scores, threshold if self.overthinking == "cap" else 0.0)
