"""HalluPrune as a reward: a lower advantage for tokens that follow a spike in attention entropy."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from rlmech.rewards.base import Reward
from rlmech.rollout import Rollout
from rlmech.signals import HeadEntropy, SignalValues
from rlmech.signals.entropy_spikes import ALPHA, ENTROPY_SIGNAL, compute_entropy_statistics, compute_spike_scores


class AttentionEntropy(Reward):
    """Penalizes entropy spikes. It does not measure correctness, so combine it with an outcome reward."""

    per = "token"

    weight: float = Field(0.05, description="The penalty per unit of a token's spike score.")
    alpha: float = Field(ALPHA, gt=0, lt=1, description="The decay of the entropy's running mean and variance.")
    clip: PositiveFloat = Field(4.0, description="The upper bound of a token's spike score, which is a z-score.")

    def signals(self) -> Sequence[HeadEntropy]:
        return [ENTROPY_SIGNAL]

    def score(self, rollout: Rollout, reading: SignalValues) -> Tensor:
        statistics = compute_entropy_statistics(reading, len(rollout.ids), self.alpha)
        spike_scores = compute_spike_scores(statistics.z_scores)
        return -torch.from_numpy(spike_scores).float().clamp(0, self.clip)
