import pytest
import torch
from safetensors.torch import save_file

from rlmech.errors import UserError
from rlmech.storage.atomic import write_json, write_text
from rlmech.storage.checkpoints import find_intact_checkpoint, read_final_step, write_completion_marker

MODEL_FILES = ["rlmech.json", "config.json", "model.safetensors", "chat_template.jinja"]
TRAINING_STATE_FILES = ["trainer_state.json", "optimizer.pt"]


@pytest.fixture
def run_directory(tmp_path):
    for name, step in {"checkpoint-9": 9, "checkpoint-10": 10, "final": 10}.items():
        for file_name in ("config.json", "trainer_state.json"):
            write_json(tmp_path / name / file_name, {"step": step})
        write_text(tmp_path / name / "chat_template.jinja", "{% generation %}{{ messages }}{% endgeneration %}")
        save_file({"weight": torch.ones(100)}, tmp_path / name / "model.safetensors")
        torch.save({"moment": torch.ones(100)}, tmp_path / name / "optimizer.pt")
        write_completion_marker(tmp_path / name, step)
    return tmp_path


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("name", MODEL_FILES + TRAINING_STATE_FILES)
def test_find_intact_checkpoint_logs_and_skips_damaged_checkpoint(run_directory, name, capsys):
    truncate_file(run_directory / "checkpoint-10" / name)

    assert find_intact_checkpoint(run_directory, for_resume=True)[0] == 9
    assert f"checkpoint-10/{name} is damaged" in capsys.readouterr().err
    assert find_intact_checkpoint(run_directory)[0] == (9 if name in MODEL_FILES else 10)
    assert read_final_step(run_directory) == 10

    truncate_file(run_directory / "checkpoint-9" / name)
    with pytest.raises(UserError, match=f"checkpoint-10/{name} is damaged"):
        find_intact_checkpoint(run_directory, for_resume=True)


@pytest.mark.parametrize("name", MODEL_FILES)
def test_read_final_step_logs_and_skips_damaged_model(run_directory, name, capsys):
    truncate_file(run_directory / "final" / name)

    assert read_final_step(run_directory) is None
    assert f"final/{name} is damaged" in capsys.readouterr().err


def test_find_intact_checkpoint_skips_checkpoint_with_missing_shard(run_directory, capsys):
    weight_map = {"a": "model.safetensors", "b": "model-2.safetensors"}
    write_json(run_directory / "checkpoint-10/model.safetensors.index.json", {"weight_map": weight_map})

    assert find_intact_checkpoint(run_directory)[0] == 9
    assert "model-2.safetensors is damaged" in capsys.readouterr().err
