"""The contents of saved models, the checkpoint schedule, and resuming."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import TrainerCallback

from rlmech.errors import UserError
from rlmech.models.loading import load_model
from rlmech.models.metadata import read_generation_settings
from rlmech.storage.checkpoints import list_checkpoints
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    assert_tensors_close,
    build_lora_config,
    compute_weight_update,
    flatten_trainable_weights,
    make_trainer,
)
from tests.helpers.tiny_models import ARCHITECTURES, save_model

COMMIT = "a" * 40


class CheckpointRecorder(TrainerCallback):
    """Records the steps of the complete checkpoints after each save."""

    def __init__(self):
        self.saved_steps = []

    def on_save(self, args, *_, **__):
        self.saved_steps.append([step for step, _ in list_checkpoints(Path(args.output_dir))])


def create_saving_trainer(model, output_directory, **settings):
    save_settings = {
        "output_dir": str(output_directory),
        "save_strategy": "steps",
        "save_steps": 1,
        "learning_rate": 0.05,
    }
    return make_trainer(model, [OUTCOME_REWARD], **save_settings | settings)


def train_and_save(trainer):
    """Return the directories of the first checkpoint and the final model."""
    run_directory = Path(trainer.args.output_dir)
    trainer.train()
    trainer.save_model(str(run_directory / "final"))
    return run_directory / "checkpoint-1", run_directory / "final"


@pytest.mark.parametrize("adapter", [False, True])
def test_saved_gemma_3_has_the_processor_files(tmp_path, adapter):
    base = Path(save_model(tmp_path / "base", "gemma3"))
    files = {"processor_config.json": '{"image_seq_length": 4}', "preprocessor_config.json": '{"do_resize": true}'}
    for name, text in files.items():
        (base / name).write_text(text)
    for directory in train_and_save(
        create_saving_trainer(str(base), tmp_path / "run", lora=build_lora_config() if adapter else None)
    ):
        assert {name: (directory / name).read_text() for name in files} == files


def test_saved_adapter_records_its_base_commit_and_generation_settings(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *_: pytest.fail("hub request"))
    shutil.copytree(tiny_model, tmp_path / "cache/models--team--base/snapshots" / COMMIT)
    options = {"revision": COMMIT, "cache_dir": str(tmp_path / "cache"), "local_files_only": True}
    model, _ = load_model("team/base", "float32", **options)
    settings = {"chat_template_kwargs": {"enable_thinking": False}, "generation_kwargs": {"stop_strings": ["Q:"]}}
    for directory in train_and_save(
        create_saving_trainer(model, tmp_path / "run", lora=build_lora_config(), **settings)
    ):
        assert json.loads((directory / "adapter_config.json").read_text())["revision"] == COMMIT
        assert json.loads((directory / "rlmech_model.json").read_text())["base_hash"]
        assert all("lora_" in name for name in load_file(directory / "adapter_model.safetensors"))
        recorded = read_generation_settings(str(directory))
        assert (recorded.chat_template_kwargs, recorded.stop_strings) == ({"enable_thinking": False}, ["Q:"])


def test_saved_adapter_holds_resized_embeddings(tiny_model, tmp_path):
    model, _ = load_model(tiny_model, "float32")
    expected = model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False).weight.detach().clone()
    create_saving_trainer(model, tmp_path, lora=build_lora_config()).save_model(str(tmp_path / "final"))

    assert torch.equal(load_model(str(tmp_path / "final"), "float32")[0].get_input_embeddings().weight, expected)


def test_resume_skips_a_damaged_checkpoint_and_logs_its_path(tiny_model, tmp_path, capsys):
    original = create_saving_trainer(tiny_model, tmp_path, max_steps=2)
    original.train()
    damaged_path = tmp_path / "checkpoint-2/model.safetensors"
    damaged_path.write_bytes(damaged_path.read_bytes()[:-100])
    resumed = create_saving_trainer(tiny_model, tmp_path, max_steps=2)
    with pytest.raises(UserError, match=r"checkpoint-2/model\.safetensors"):
        resumed.train(resume_from_checkpoint=str(damaged_path.parent))
    resumed.train(resume_from_checkpoint=True)
    assert str(damaged_path) in capsys.readouterr().err
    assert len(resumed.batches) == 1 and torch.equal(
        flatten_trainable_weights(resumed), flatten_trainable_weights(original)
    )
    transformers.AutoModelForCausalLM.from_pretrained(damaged_path.parent)  # it was written again


def test_saved_arguments_and_tracker_config_have_no_secret(tiny_model, tmp_path):
    secrets = {"hub_token": "DUMMY1", "vllm_server_base_url": "http://user:DUMMY2@127.0.0.1:8000"}
    trainer = create_saving_trainer(tiny_model, tmp_path, model_init_kwargs={"token": "DUMMY3"}, **secrets)
    for directory in train_and_save(trainer):
        assert not [path for path in directory.iterdir() if b"DUMMY" in path.read_bytes()]
    assert "DUMMY" not in f"{trainer.args.to_dict()} {trainer.args.to_json_string()}"


def test_checkpoints_are_saved_at_generation_boundaries_and_rotated(tiny_model, tmp_path):
    save_settings = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 3, "save_total_limit": 2}
    trainer = make_trainer(
        tiny_model, [OUTCOME_REWARD], num_iterations=2, max_steps=10, learning_rate=0.01, **save_settings
    )
    recorder = CheckpointRecorder()
    trainer.add_callback(recorder)
    trainer.train()
    assert recorder.saved_steps == [[4], [4, 6], [6, 10]]


def test_automatic_checkpoint_is_deleted_by_the_next_save(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.training.checkpointing.SAVE_INTERVAL_SECONDS", 0)
    save_settings = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 3}
    trainer = make_trainer(tiny_model, [OUTCOME_REWARD], max_steps=5, learning_rate=0.01, **save_settings)
    recorder = CheckpointRecorder()
    trainer.add_callback(recorder)
    trainer.train()
    assert recorder.saved_steps == [[1], [2], [3], [3, 4], [3, 5]]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_full_fine_tuning_resumes_on_every_architecture(architecture, tmp_path):
    model = save_model(tmp_path / "model", architecture)

    def create_trainer(max_steps, directory):
        settings = {"output_dir": str(tmp_path / directory), "save_strategy": "steps", "learning_rate": 0.05}
        return make_trainer(model, [OUTCOME_REWARD], max_steps=max_steps, **settings)

    create_trainer(1, "resumed").train()
    resumed = create_trainer(2, "resumed")
    initial_weights = flatten_trainable_weights(resumed)
    resumed.train(resume_from_checkpoint=True)
    assert_tensors_close(
        flatten_trainable_weights(resumed) - initial_weights, compute_weight_update(create_trainer(2, "uninterrupted"))
    )


def test_resume_applies_new_max_steps_and_save_steps(tiny_model, tmp_path):
    settings = {"output_dir": str(tmp_path), "save_strategy": "steps", "lr_scheduler_type": "linear"}
    make_trainer(tiny_model, [OUTCOME_REWARD], max_steps=2, learning_rate=0.01, **settings).train()
    resumed = make_trainer(tiny_model, [OUTCOME_REWARD], max_steps=4, learning_rate=0.01, save_steps=1, **settings)
    resumed.train(resume_from_checkpoint=True)
    assert [row["learning_rate"] for row in resumed.state.log_history[2:4]] == pytest.approx([0.005, 0.0025])
    assert [step for step, _ in list_checkpoints(tmp_path)] == [2, 3, 4]
