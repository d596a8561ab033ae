"""The built-in rewards, one per module, and their base class `Reward`."""

from rlmech.rewards.accuracy import Accuracy
from rlmech.rewards.attention_entropy import AttentionEntropy
from rlmech.rewards.base import Reward, step_means
from rlmech.rewards.format import Format
from rlmech.rewards.probe import ProbeReward
from rlmech.rewards.reasoning_score import ReasoningScore

__all__ = ["Accuracy", "AttentionEntropy", "Format", "ProbeReward", "ReasoningScore", "Reward", "step_means"]
