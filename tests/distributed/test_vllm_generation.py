"""TRL's vLLM code on one or two CPU ranks, against a fake engine, since vLLM needs a GPU."""

import os
import signal

import pytest

from rlmech.rewards import ReasoningScore
from rlmech.storage.checkpoints import list_checkpoints
from tests.helpers.fake_vllm import patch_vllm
from tests.helpers.fixed_rollouts import build_lora_config, compute_weight_update, make_trainer
from tests.helpers.launcher import Job, launch_ranks
from tests.helpers.tiny_models import build_model

SETTINGS = {"responses": None, "use_vllm": True, "max_completion_length": 5, "temperature": 0.8, "learning_rate": 0.1}
SETTINGS |= {"per_device_train_batch_size": 4, "max_steps": 2}


def train_and_generate(model, mode, adapter, output_directory):
    sync_settings = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
    with patch_vllm(build_model() if adapter else None) as engine:
        settings = (
            SETTINGS
            | sync_settings
            | {"output_dir": str(output_directory), "vllm_mode": mode, "lora": build_lora_config() if adapter else None}
        )
        trainer = make_trainer(model, [ReasoningScore()], **settings)
        weight_update = compute_weight_update(trainer)
        training_requests = set(engine.requests)
        engine.requests.clear()
        rows = [{"prompt": f"{trainer.accelerator.process_index} and {i}"} for i in range(3)]
        rollouts = trainer.generate_rollouts(rows, max_tokens=2)
    assert weight_update.norm() > 0
    assert [len(rollout.ids) for rollout in rollouts] == [2] * 3 and all(rollout.truncated for rollout in rollouts)
    if trainer.accelerator.is_main_process:
        assert (training_requests, set(engine.requests)) == ({(5, 0.8)}, {(2, 0.8)})
    assert trainer.vllm_generation.max_completion_length == 5
    # The engine's log-probabilities are the policy's only if it was sent the weights of each step.
    return [row["sampling/sampling_logp_difference/max"] for row in trainer.state.log_history[:2]]


@pytest.mark.parametrize(
    ("layout", "mode", "adapter"),
    [(None, "colocate", False), (None, "server", True), ("zero3", "colocate", True), ("ddp", "server", False)],
)
def test_vllm_samples_from_the_current_weights_with_the_requested_max_tokens(
    tiny_model, tmp_path, layout, mode, adapter
):
    for differences in launch_ranks(layout, train_and_generate, tiny_model, mode, adapter, tmp_path):
        assert max(differences) < 1e-4


def train_with_signal_in_second_step(model, mode, output_directory):
    def raise_sigterm():
        if trainer.state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
            os._exit(1)  # the request was not aborted

    with patch_vllm() as engine:
        engine.on_request = raise_sigterm
        settings = {"vllm_mode": mode, "output_dir": str(output_directory), "save_strategy": "steps"}
        trainer = make_trainer(model, [ReasoningScore()], **SETTINGS | settings)
        trainer.train()


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_signal_aborts_the_running_vllm_request(tiny_model, tmp_path, mode):
    job = Job("ddp", train_with_signal_in_second_step, tiny_model, mode, tmp_path)
    assert job.wait_for_exit_codes(grace_seconds=60) == [128 + signal.SIGTERM] * 2
    assert [step for step, _ in list_checkpoints(tmp_path)] == [1]
