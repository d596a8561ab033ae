"""The scores and advantages of the probe reward."""

import pytest
import torch

from rlmech.rewards import ProbeReward
from rlmech.rewards.advantages import RolloutGroup
from rlmech.rollout import Rollout, Span
from rlmech.signals import Hidden
from tests.helpers.fixed_rollouts import TOKENIZER
from tests.helpers.untrained_probes import save_claim_probes


@pytest.mark.parametrize(("direction", "sign"), [("penalize", 1), ("reward", -1)])
def test_probe_reward_centers_claims_and_ignores_repeated_claims(tmp_path, monkeypatch, direction, sign):
    claims = iter([[(Span(1, 3), 0.2), (Span(5, 7), 0.0)], [(Span(0, 1), 0.8)], []])
    monkeypatch.setattr("rlmech.probes.claims.ClaimProbes.find_claims", lambda *_: next(claims))
    reward = ProbeReward(path=save_claim_probes(tmp_path), direction=direction, weight=2)
    rollouts = [
        Rollout([0], TOKENIZER.encode(t, add_special_tokens=False), TOKENIZER) for t in ("-xy\n-XY", "z-", "---")
    ]
    scores = reward.score_batch(rollouts, [{Hidden(2): torch.zeros(len(r.ids), 32)} for r in rollouts])
    advantages = reward.advantages(
        RolloutGroup(scores, [torch.ones(len(s), dtype=torch.long) for s in scores], None, None)
    )
    assert (sign * torch.cat(advantages)).tolist() == pytest.approx([0, 0.4, 0.4, 0, 0, 0, 0, -0.8, 0, 0, 0, 0])
    assert reward.metrics() == {"claims_per_response": pytest.approx(2 / 3)}


def test_probe_reward_distinguishes_equal_claims_in_different_sentences(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rlmech.probes.claims.ClaimProbes.find_claims", lambda *_: [(Span(2, 3), 0.25), (Span(6, 7), 0.5)]
    )
    rollout = Rollout([0], TOKENIZER.encode("A=x\nB=x", add_special_tokens=False), TOKENIZER)
    scores = ProbeReward(path=save_claim_probes(tmp_path), direction="reward").score(
        rollout, {Hidden(2): torch.zeros(7, 32)}
    )
    assert scores.tolist() == [0, 0, 0.25, 0, 0, 0, 0.5]
