"""The probe reward in a trainer."""

import pytest

from rlmech.errors import UserError
from rlmech.rewards import Accuracy, ProbeReward, ReasoningScore
from rlmech.rewards.registry import build_reward
from rlmech.signals import Hidden, compute_signals
from tests.helpers.fixed_rollouts import build_lora_config, compute_weight_update, make_trainer
from tests.helpers.untrained_probes import save_claim_probes, save_probe


@pytest.mark.parametrize("unit", ["claim", "step", "response"])
def test_probe_reward_reuses_the_frozen_pass_of_other_rewards(tiny_model, tmp_path, monkeypatch, unit):
    passes = []
    path = save_claim_probes(tmp_path) if unit == "claim" else save_probe(tmp_path / unit, unit)
    monkeypatch.setattr(
        "rlmech.training.scoring.compute_signals", lambda *args: passes.append(args[2]) or compute_signals(*args)
    )
    rewards = [Accuracy(), ReasoningScore(), ProbeReward(path=path, direction="penalize")]
    trainer = make_trainer(tiny_model, rewards, lora=build_lora_config(), beta=0.1)
    assert compute_weight_update(trainer).norm() > 0
    assert len(passes) == 1
    assert Hidden(2) in passes[0]
    assert trainer.state.log_history[0]["rewards/probe/advantage_share"] > 0


def test_probe_reward_rejects_missing_direction_changed_probe_and_other_model(tiny_model, tmp_path):
    with pytest.raises(UserError, match="direction' is missing"):
        build_reward("probe", "probe", None, {"path": save_probe(tmp_path, "step", seed=1)})
    with pytest.raises(UserError, match="has changed"):
        build_reward("probe", "probe", None, {"path": tmp_path, "direction": "reward", "digest": "0"})
    with pytest.raises(UserError, match="neither that model"):
        make_trainer(tiny_model, [ProbeReward(path=tmp_path, direction="reward")])
