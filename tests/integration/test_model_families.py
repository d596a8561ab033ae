"""Training on every tested model family, with the backend that `auto` selects. Stock TRL is the reference."""

import pytest
from peft import LoraConfig
from trl import GRPOTrainer

from rlmech.errors import UserError
from rlmech.probes import Probe, ProbeMetadata
from rlmech.rewards import ReasoningScore, Reward
from rlmech.rewards.probe import ProbeReward
from rlmech.signals import HeadEntropy
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    assert_tensors_close,
    build_lora_config,
    compute_weight_update,
    make_trainer,
)
from tests.helpers.tiny_models import FAMILIES, build_model, save_model

# TRL passes no position ids, so left padding would shift absolute positions: these prompts are equally long.
UNPADDED_PROMPTS = ["One?", "Two?"]
MIXTURES_OF_EXPERTS = ["qwen3_moe", "gpt_oss"]


def create_probe_reward(model, directory, **options):
    metadata = ProbeMetadata.from_model(
        model, "tiny", network="linear", unit="response", classes=["bad", "good"], layers=[2], size=8
    )
    Probe(metadata).save(directory)
    return ProbeReward(path=directory, direction="penalize", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_score_and_probe_reward_train_on_sampled_rollouts(family, tmp_path):
    model = build_model(family)
    rewards = [ReasoningScore(), create_probe_reward(model, tmp_path)]
    trainer = make_trainer(model, rewards, responses=None, max_completion_length=6, router_aux_loss_coef=0.0)

    weight_update = compute_weight_update(trainer)

    assert trainer.backend == ("transformers" if family == "qwen3_5_text" else "packed")
    assert weight_update.isfinite().all() and weight_update.norm() > 1e-3
    for reward in rewards:
        assert trainer.state.log_history[0][f"rewards/{reward.name}/advantage_share"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_update_matches_trl_with_zero_shaping_weight(family, tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.models.attention.QUERY_CHUNK_SIZE", 8)
    monkeypatch.setattr("rlmech.models.logprobs.get_logits_chunk_size", lambda _: 7)
    overrides = {"final_logit_softcapping": None} if family == "gemma3" else {}  # TRL applies it; the model does not
    model = build_model(family, **overrides)
    # Without the auxiliary loss, a mixture of experts also uses its backend's log-probabilities.
    settings = {"prompts": UNPADDED_PROMPTS, "activation_checkpointing": True, "router_aux_loss_coef": 0.0}
    shaping_rewards = [ReasoningScore(weight=0), create_probe_reward(model, tmp_path, weight=0)]

    actual = compute_weight_update(make_trainer(model, [OUTCOME_REWARD, *shaping_rewards], **settings))

    trl_trainer = make_trainer(build_model(family, **overrides), [OUTCOME_REWARD], GRPOTrainer, **settings)
    assert_tensors_close(actual, compute_weight_update(trl_trainer))


@pytest.mark.parametrize(
    ("family", "backend", "has_adapter"),
    [
        ("qwen3_moe", "auto", True),
        ("qwen3_moe", "transformers", False),
        ("gpt_oss", "auto", False),
        ("gpt_oss", "auto", True),
        ("qwen3_5_text", "auto", True),
        ("gpt2", "transformers", False),
    ],
)
def test_update_matches_trl_with_padding_kl_and_auxiliary_loss(family, backend, has_adapter, tmp_path):
    """The adapter targets "all-linear", which includes the routed experts and the recurrent layers' projections."""
    model = save_model(tmp_path, family)
    settings = {"beta": 0.5, "max_steps": 2, "learning_rate": 0.05, "activation_checkpointing": True}
    if family in MIXTURES_OF_EXPERTS:
        settings["router_aux_loss_coef"] = 0.5

    def train(rewards, **options):
        trainer = make_trainer(model, rewards, lora=build_lora_config() if has_adapter else None, **settings | options)
        return compute_weight_update(trainer), trainer.state.log_history[1]

    actual, actual_metrics = train([OUTCOME_REWARD, ReasoningScore(weight=0)], backend=backend)
    expected, expected_metrics = train([OUTCOME_REWARD], base=GRPOTrainer)

    assert_tensors_close(actual, expected)
    for key in ("kl", "aux_loss") if family in MIXTURES_OF_EXPERTS else ("kl",):
        assert actual_metrics[key] == pytest.approx(expected_metrics[key], rel=1e-3)


def test_attention_signal_of_a_recurrent_layer_is_rejected_before_training():
    class HeadEntropyReward(Reward):
        def signals(self):
            return [HeadEntropy()]

        def score(self, rollout, reading):
            return 0.0

    with pytest.raises(UserError, match="HeadEntropy"):
        make_trainer(build_model("qwen3_5_text"), [HeadEntropyReward()])


@pytest.mark.parametrize("options", [{"base": GRPOTrainer}, {"backend": "auto"}, {"backend": "transformers"}])
def test_adapter_on_the_lm_head_is_rejected_as_in_trl(options):
    with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
        make_trainer(build_model(), [OUTCOME_REWARD], lora=LoraConfig(target_modules=["lm_head"]), **options)
