"""The trainer's forward passes, generation, precision and evaluation."""

from unittest.mock import MagicMock

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from trl import GRPOTrainer

from rlmech import MechGRPOConfig, MechGRPOTrainer
from rlmech.errors import UserError
from rlmech.generation.cuda_graphs import can_replay_graph
from rlmech.models.runner import ModelRunner
from rlmech.rewards import ReasoningScore, Reward
from rlmech.signals import Entropy, Hidden
from rlmech.text.prompts import tokenize_prompts
from rlmech.training import scoring
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    RESPONSES,
    TOKENIZER,
    assert_tensors_close,
    build_lora_config,
    compute_weight_update,
    make_trainer,
    score_token_ids,
)
from tests.helpers.tiny_models import END_OF_TURN, EOS, build_model, save_model

CHATS = [[{"role": "user", "content": text}] for text in ("One?", "And two?")]


def test_trainer_computes_signals_and_kl_in_one_frozen_pass(tiny_model):
    class TwoSignalReward(Reward):
        per = "token"

        def signals(self):
            return [Entropy(), Hidden(1)]

        def score(self, rollout, reading):
            return reading[Entropy()] + reading[Hidden(1)][:, 0]

    trainer = make_trainer(
        tiny_model, [OUTCOME_REWARD, ReasoningScore(), TwoSignalReward()], lora=build_lora_config(), beta=0.1
    )
    passes = []  # whether gradients are enabled in each forward pass
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    assert passes == [False, True]
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)


def test_signals_are_computed_on_the_sampled_token_ids(tiny_model, monkeypatch):
    non_canonical = TOKENIZER.convert_tokens_to_ids(["a", "b", ".", "Ċ", "Ċ", ".ĊĊ"])
    ids = non_canonical + TOKENIZER.encode("😀", add_special_tokens=False)[:3] + [EOS]
    assert TOKENIZER.encode(TOKENIZER.decode(ids), add_special_tokens=False) != ids
    compute_signals = MagicMock(wraps=scoring.compute_signals)
    monkeypatch.setattr(scoring, "compute_signals", compute_signals)
    trainer = make_trainer(tiny_model, [score_token_ids, ReasoningScore()], responses=[ids] * 8, prompts=CHATS)
    trainer.train()
    rollouts = compute_signals.call_args.args[1]
    assert [rollout.ids for rollout in rollouts] == [ids] * 8
    trl_prompt_ids = GRPOTrainer._tokenize_prompts(trainer, CHATS)[0]
    assert [rollout.prompt_ids for rollout in rollouts[::4]] == tokenize_prompts(TOKENIZER, CHATS) == trl_prompt_ids


def test_loss_includes_exactly_one_eos_token_when_pad_token_is_eos():
    model = build_model()
    model.lm_head.weight.data[[EOS, END_OF_TURN]] *= 2.5
    trainer = make_trainer(
        model, [score_token_ids], responses=None, prompts=CHATS, per_device_train_batch_size=64, num_generations=32
    )
    trainer.processing_class.pad_token = "</s>"
    trainer.train()
    (batch,) = trainer.batches
    rows = [
        ids[mask.bool()].tolist() for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    assert {row[-1] for row in rows if len(row) < 24} == {EOS, END_OF_TURN}
    assert not {token for row in rows for token in row[:-1]} & {EOS, END_OF_TURN}


def test_generation_ignores_the_saved_generation_config(tmp_path):
    path = save_model(tmp_path)
    GenerationConfig(do_sample=True, top_k=1, eos_token_id=EOS).save_pretrained(path)
    trainer = make_trainer(path, [score_token_ids], responses=None)
    trainer.train()
    assert len({tuple(rollout.ids) for rollout in trainer.scored_batch.rollouts}) == 8


def test_training_increases_the_reward(tiny_model):
    def score_low_ids(completion_ids, **_):
        return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]

    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 25, "max_completion_length": 6}
    trainer = make_trainer(
        tiny_model,
        [score_low_ids, ReasoningScore()],
        responses=None,
        per_device_train_batch_size=32,
        num_generations=16,
        **settings,
    )
    trainer.train()
    assert trainer.state.log_history[0]["reward"] < 0.4 < 0.7 < trainer.state.log_history[-2]["reward"]


def test_use_vllm_delegates_generation_to_trl(tiny_model, monkeypatch):
    engine = MagicMock()
    engine.generate.return_value = (None, RESPONSES, [[[-5.0]] * len(ids) for ids in RESPONSES], None, None)
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **_: engine)
    monkeypatch.setattr("rlmech.training.vllm_generation.PolicyVLLMGeneration", lambda *_, **__: engine)
    settings = {"responses": None, "use_vllm": True, "vllm_importance_sampling_mode": "token_truncate", "beta": 0.1}
    actual = compute_weight_update(make_trainer(tiny_model, [OUTCOME_REWARD, ReasoningScore(weight=0)], **settings))
    assert engine.generate.call_count == engine.sync_weights.call_count == 1
    assert_tensors_close(
        actual, compute_weight_update(make_trainer(tiny_model, [OUTCOME_REWARD], GRPOTrainer, **settings))
    )


def test_evaluation_does_not_calibrate_rewards(tiny_model):
    trainer = make_trainer(tiny_model, [OUTCOME_REWARD, ReasoningScore()], beta=0.1)
    assert trainer.evaluate(trainer.train_dataset)["eval_rewards/reasoning_score/mean"] > 0
    assert trainer.rewards[0].state == {}


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
@pytest.mark.parametrize(("dtype", "autocast"), [("bfloat16", False), ("bfloat16", True), ("float32", True)])
def test_half_precision_training_gives_finite_updates(architecture, dtype, autocast, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, architecture), dtype=dtype)
    settings = {
        "responses": None,
        "bf16": autocast,
        "beta": 0.1,
        "lora": build_lora_config() if dtype == "bfloat16" else None,
    }
    trainer = make_trainer(model, [score_token_ids, ReasoningScore()], **settings)
    if dtype == "bfloat16":
        trainer.autocast_inference = trainer.accelerator.autocast  # as on a GPU
    assert 0 < compute_weight_update(trainer).norm() < torch.inf
    assert trainer.state.log_history[0]["kl"] < 0.01


def test_tools_under_zero3_are_rejected_without_vllm(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.training.arguments.get_zero_stage", lambda _: 3)
    with pytest.raises(UserError, match="different numbers of turns"):
        MechGRPOTrainer(tiny_model, OUTCOME_REWARD, MechGRPOConfig(str(tmp_path)), tools=[len])


def test_trainer_sends_no_telemetry(tiny_model, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    send_telemetry = MagicMock()
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", send_telemetry)
    make_trainer(tiny_model, [OUTCOME_REWARD])
    assert not send_telemetry.called
    make_trainer(tiny_model, [OUTCOME_REWARD], GRPOTrainer)
    assert send_telemetry.called


@pytest.mark.parametrize("adapter", [False, True])
def test_activation_checkpointing_adds_no_duplicate_hooks(tiny_model, adapter):
    settings = {"max_steps": 3, "activation_checkpointing": True, "lora": build_lora_config() if adapter else None}
    trainer = make_trainer(tiny_model, [OUTCOME_REWARD], **settings)
    trainer.train()
    assert len(trainer.model.get_input_embeddings()._forward_hooks) == 1
    assert can_replay_graph(ModelRunner(trainer.model))
