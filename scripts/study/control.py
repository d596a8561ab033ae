"""The control for GRPO-R: the same step scores, assigned to random steps."""

from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from rlmech.rewards import ReasoningScore
from rlmech.rewards.advantages import RolloutGroup


class ShuffledScore(ReasoningScore):
    """Permutes the step scores of a group at random. Their scale and threshold are those of GRPO-R."""

    def advantages(self, group: RolloutGroup) -> list[Tensor]:
        scores = torch.cat(group.scores)
        # The scores seed their own shuffle, so all ranks agree on it, and so does a resumed run.
        permutation = Random(str(scores.tolist())).sample(range(len(scores)), len(scores))
        shuffled_scores = scores[permutation].split([len(steps) for steps in group.scores])
        return super().advantages(replace(group, scores=list(shuffled_scores)))
