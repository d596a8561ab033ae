"""The KL reference, the frozen model and the float32 head."""

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

from rlmech.errors import UserError
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rewards import ReasoningScore
from rlmech.rollout import Rollout
from rlmech.signals import LogProb
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    TOKENIZER,
    assert_tensors_close,
    build_lora_config,
    build_outcome_reward,
    compute_weight_update,
    flatten_trainable_weights,
    make_trainer,
)
from tests.helpers.tiny_models import build_model, save_model

SYNC_SETTINGS = {"beta": 1.0, "sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 4, "learning_rate": 0.05}


@pytest.mark.parametrize("alpha", [0.6, 1.0])
def test_reference_sync_matches_trl_in_full_fine_tuning(tiny_model, alpha):
    settings = SYNC_SETTINGS | {"ref_model_mixup_alpha": alpha}
    actual = compute_weight_update(make_trainer(tiny_model, [OUTCOME_REWARD], **settings))
    expected = compute_weight_update(make_trainer(tiny_model, [OUTCOME_REWARD], GRPOTrainer, **settings))
    assert_tensors_close(actual, expected)


@pytest.mark.parametrize("is_zero_initialized", [True, False])
def test_reference_sync_with_an_adapter_leaves_the_frozen_model_unchanged(tiny_model, tmp_path, is_zero_initialized):
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(tiny_model), build_lora_config(init_lora_weights=is_zero_initialized)
    )
    trainer = make_trainer(model, [OUTCOME_REWARD, ReasoningScore()], **SYNC_SETTINGS)
    trainer.train()
    log = trainer.state.log_history[:4]
    assert [row["kl"] > 1e-8 for row in log] == [False, True, False, True]
    assert len({row["rewards/reasoning_score/mean"] for row in log}) == 1
    trainer.reference.frozen_model.disable_adapter()
    (signal_values,) = trainer.compute_frozen_signals([Rollout([5], [6], TOKENIZER)], [LogProb()])
    base = build_model()(torch.tensor([[5]])).logits[0, 0].log_softmax(-1)[6]
    assert signal_values[LogProb()].item() == pytest.approx(base.item(), abs=1e-5)
    trainer.save_model(tmp_path)
    assert [path.parent for path in tmp_path.rglob("*.safetensors")] == [tmp_path]
    assert all(name.endswith(("A.weight", "B.weight")) for name in load_file(tmp_path / "adapter_model.safetensors"))


def test_fully_masked_micro_batch_does_not_affect_the_logged_kl(tiny_model):
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1}
    trainer = make_trainer(tiny_model, [build_outcome_reward([1, 0, 1, 0, *[None] * 4])], **SYNC_SETTINGS | batch)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] < 1e-8


@pytest.mark.parametrize(
    ("settings", "message"), [({"beta": 0.0}, "`beta` is 0"), ({"ref_model_mixup_alpha": 0.6}, "does not interpolate")]
)
def test_invalid_reference_sync_settings_are_rejected(tiny_model, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_model, [OUTCOME_REWARD], lora=build_lora_config(), **SYNC_SETTINGS | settings)


def test_float32_head_gives_exact_logprobs_from_bfloat16_weights(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "gemma3"), dtype="bfloat16")
    settings = {
        "responses": None,
        "bf16": True,
        "cast_lm_head_to_fp32": True,
        "loss_type": "cispo",
        "lora": build_lora_config(),
    }
    trainer = make_trainer(model, [ReasoningScore()], **settings)
    hidden_states = []
    runner = ModelRunner(model)
    with runner.norm.register_forward_hook(lambda *call: hidden_states.append(call[2])), trainer.accelerator.autocast():
        log_probs, _ = compute_response_logprobs(runner, [[5, 6, 7, 8]], [1], 1.0)
    expected = (hidden_states[0][0].double() @ model.lm_head.weight.double().T).log_softmax(-1)[range(3), [6, 7, 8]]
    torch.testing.assert_close(log_probs.double(), expected, rtol=0, atol=1e-5)
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert 0 < compute_weight_update(trainer).norm() < torch.inf


def test_float32_head_gives_the_policy_and_the_reference_exact_logprobs_on_the_transformers_backend():
    settings = {"bf16": True, "cast_lm_head_to_fp32": True, "beta": 0.1, "learning_rate": 0.0}
    model = build_model().bfloat16()
    trainer = make_trainer(model, [OUTCOME_REWARD], backend="transformers", **settings)
    hidden_states = []
    model.model.norm.register_forward_hook(lambda *call: hidden_states.append(call[2].detach()))
    trainer.train()
    (batch,) = trainer.batches
    completion_ids = batch["completion_ids"]
    logits = hidden_states[-1][:, -completion_ids.size(1) - 1 : -1].double() @ model.lm_head.weight.double().T
    expected = logits.log_softmax(-1).gather(2, completion_ids[..., None])[..., 0] * batch["completion_mask"]
    torch.testing.assert_close(batch["ref_per_token_logps"].double(), expected, rtol=0, atol=1e-5)
    assert trainer.state.log_history[0]["kl"] < 1e-9


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *((kind, "packed") for kind in ("full", "new adapter", "existing adapter", "pissa", "synchronized reference")),
        *((kind, "transformers") for kind in ("full", "existing adapter")),
    ],
)
def test_frozen_model_scores_are_constant_across_steps_and_resume(tiny_model, tmp_path, kind, backend, beta):
    def create_trainer(max_steps):
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        settings = {"beta": beta}
        if kind == "existing adapter":
            torch.manual_seed(0)
            model = get_peft_model(model, build_lora_config(init_lora_weights=False))
        elif kind == "synchronized reference":
            settings = {"beta": beta + 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
        elif kind != "full":
            settings["lora"] = build_lora_config(init_lora_weights="pissa" if kind == "pissa" else True)
        rewards = [OUTCOME_REWARD, ReasoningScore(), ReasoningScore(name="live", reads="policy", weight=0)]
        save_settings = {"output_dir": str(tmp_path), "save_strategy": "steps", "learning_rate": 0.05}
        return make_trainer(model, rewards, max_steps=max_steps, backend=backend, **settings | save_settings)

    create_trainer(2).train()
    resumed = create_trainer(3)
    resumed.train(resume_from_checkpoint=True)
    log = [row for row in resumed.state.log_history if "loss" in row]
    frozen, live = ([row[f"rewards/{name}/mean"] for row in log] for name in ("reasoning_score", "live"))
    assert frozen == pytest.approx([live[0]] * 3, rel=1e-5)
    assert live[2] != pytest.approx(live[0], rel=1e-4)


def test_synchronized_reference_is_restored_on_resume(tiny_model, tmp_path):
    def create_trainer(max_steps, directory):
        settings = {"beta": 1.0, "sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 0.05}
        return make_trainer(
            tiny_model,
            [OUTCOME_REWARD],
            max_steps=max_steps,
            output_dir=str(directory),
            save_strategy="steps",
            **settings,
        )

    uninterrupted = create_trainer(3, tmp_path / "uninterrupted")
    resumed = create_trainer(3, tmp_path / "resumed")
    initial_weights = flatten_trainable_weights(resumed)
    create_trainer(2, tmp_path / "resumed").train()
    resumed.train(resume_from_checkpoint=True)
    assert_tensors_close(flatten_trainable_weights(resumed) - initial_weights, compute_weight_update(uninterrupted))
