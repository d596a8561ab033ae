import numpy as np
import torch

from rlmech.rewards import ReasoningScore
from rlmech.rewards.advantages import RolloutGroup
from scripts.study.control import ShuffledScore


def test_shuffled_score_permutes_advantages_deterministically():
    reference = ReasoningScore()
    control = ShuffledScore()
    correlations = []
    for seed in range(200):
        scores = torch.rand(12, generator=torch.Generator().manual_seed(seed))
        group = RolloutGroup(list(scores.split([3, 4, 5])), list(torch.ones(12).split([3, 4, 5])), *torch.zeros(2, 3))
        reference.observe(scores)
        control.observe(scores)
        assert [len(steps) for steps in control.advantages(group)] == [3, 4, 5]
        expected, actual, repeated = (torch.cat(reward.advantages(group)) for reward in (reference, control, control))
        torch.testing.assert_close(actual.sort().values, expected.sort().values)
        assert torch.equal(actual, repeated)
        correlations.append(np.corrcoef(expected, actual)[0, 1])
    assert abs(np.mean(correlations)) < 0.06
