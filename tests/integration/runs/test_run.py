"""Training the quickstart recipe end to end."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from rlmech import load_config
from rlmech.errors import UserError
from rlmech.grading import Grader
from rlmech.models.loading import load_model, resolve_model
from rlmech.storage.locks import lock_directory
from tests.helpers.run_factory import (
    NO_GRADER,
    assert_same_run,
    read_all_files,
    read_jsonl,
    run_training,
)
from tests.helpers.tiny_models import save_model


@pytest.fixture(scope="module")
def completed_run_directory(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("completed-run")
    run_training(tiny_model, directory)
    return directory


def test_train_writes_metrics_rollouts_summary_config_and_report(completed_run_directory):
    metrics = read_jsonl(completed_run_directory / "metrics.jsonl")
    summary = json.loads((completed_run_directory / "summary.json").read_text())
    assert [row["step"] for row in metrics] == [1, 2]
    diagnostics = {
        f"rewards/reasoning_score/{key}" for key in ("length_correlation", "outcome_correlation", "advantage_share")
    }
    assert {"reward", "completions/clipped_ratio", *diagnostics} <= set(metrics[0])
    assert summary["holdout"]["problems"] == 4
    rollouts = read_jsonl(completed_run_directory / "rollouts/step-000002.jsonl")
    assert [row["group"] for row in rollouts] == [0] * 4 + [1] * 4
    assert all(len(row["steps"]) == len(row["step_scores"]["reasoning_score"]) for row in rollouts)
    assert load_config(completed_run_directory / "config.yaml").rewards[1]["layers"] == [1, 2]
    page = (completed_run_directory / "report.html").read_text()
    assert "<polyline" in page and not re.search(r"<script|src=|href=", page)


@pytest.mark.parametrize("overrides", [["trainer.beta=0.1"], ["lora=null"]])
def test_resumed_run_matches_uninterrupted_run(tiny_model, tmp_path, overrides):
    uninterrupted = tmp_path / "uninterrupted"
    resumed = tmp_path / "resumed"
    run_training(tiny_model, uninterrupted, "trainer.max_steps=4", *overrides)
    run_training(tiny_model, resumed, *overrides)
    # Simulate SIGKILL during the next checkpoint save.
    shutil.copytree(
        resumed / "checkpoint-2", resumed / "checkpoint-3", ignore=shutil.ignore_patterns("rlmech.json", "opt*")
    )
    with (resumed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')
    run_training(tiny_model, resumed, "trainer.max_steps=4", *overrides)

    assert_same_run(resumed, uninterrupted)
    log = (resumed / "train.log").read_text()
    assert re.findall(r"Rewards:|Resuming from step 2", log) == ["Rewards:", "Rewards:", "Resuming from step 2"]
    assert "threshold" in (resumed / "checkpoint-4/rlmech.json").read_text()
    assert [path.name for path in sorted(resumed.glob("checkpoint-*"))] == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("uses_adapter", [True, False])
def test_final_model_loads_with_upstream_libraries_and_can_be_fine_tuned(
    completed_run_directory, tiny_model, tmp_path, uses_adapter
):
    run_training(
        completed_run_directory, tmp_path, "trainer.learning_rate=0.01", *([] if uses_adapter else ["lora=null"])
    )
    reference_model = (AutoPeftModelForCausalLM if uses_adapter else AutoModelForCausalLM).from_pretrained(
        tmp_path / "final"
    )
    trained_model = load_model(str(tmp_path), "float32")[0].cpu()
    initial_model = load_model(str(completed_run_directory), "float32")[0].cpu()
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(reference_model.float()(ids).logits, trained_model(ids).logits)
    assert not torch.allclose(trained_model(ids).logits, initial_model(ids).logits, atol=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.learning_rate=0.5", "trainer.learning_rate was .*, now 0.5"),
        ("rewards.reasoning_score.weight=0", "rewards.reasoning_score.weight was 0.1"),
        ("rewards.reasoning_score=null", r"run: rewards was \[.*'reasoning_score'.*\], now \[[^;]*\]\. Revert"),
        ("trainer.gradient_accumulation_steps=2", "the global batch was 8, now 16"),
        ("trainer.max_steps=1", "has reached step 2"),
        ("model={other}", "the model fingerprint was"),
    ],
)
def test_resume_rejects_changed_config_without_modifying_files(
    completed_run_directory, tiny_model, tmp_path, override, message
):
    original_files = read_all_files(completed_run_directory)
    with pytest.raises(UserError, match=message):
        run_training(tiny_model, completed_run_directory, override.format(other=save_model(tmp_path, seed=1)))
    assert read_all_files(completed_run_directory) == original_files


def test_resume_rejects_changed_data(tiny_model, tmp_path):
    data_path = tmp_path / "a.csv"
    overrides = ["data.holdout=0", f"data.source={data_path}"]
    data_path.write_text("Question;Answer\n<script>x</script>;1\n<img src=x>;2\nungradable;\n")
    run_training(tiny_model, tmp_path / "run", *overrides)
    page = (tmp_path / "run/report.html").read_text()
    assert "<script" not in page and "<img" not in page
    assert "&lt;script" in page or "&lt;img" in page
    data_path.write_text("Question;Answer\na;1\nb;2\n")
    with pytest.raises(UserError, match="the data fingerprint was"):
        run_training(tiny_model, tmp_path / "run", *overrides)


def test_train_does_not_modify_completed_run(completed_run_directory, tiny_model):
    original_files = read_all_files(completed_run_directory)
    assert (
        run_training(tiny_model, completed_run_directory)["holdout"]
        == json.loads(original_files[completed_run_directory / "summary.json"])["holdout"]
    )
    assert read_all_files(completed_run_directory) == original_files


def test_resume_after_last_step_only_saves_final_model(completed_run_directory, tiny_model, tmp_path):
    directory = shutil.copytree(completed_run_directory, tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    run_training(tiny_model, directory)
    for name in ("metrics.jsonl", "summary.json", "final/rlmech.json", "final/adapter_model.safetensors"):
        assert (directory / name).read_bytes() == (completed_run_directory / name).read_bytes()


def test_load_model_rejects_adapter_with_replaced_base_model(tmp_path):
    run_training(
        save_model(tmp_path / "base"), tmp_path / "run", "trainer.log_completions=true", "trainer.save_strategy=no"
    )
    save_model(tmp_path / "base", seed=1)
    with pytest.raises(UserError, match="have changed since"):
        load_model(str(tmp_path / "run"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.target_modules=[qproj]", "qproj"),
        ("rewards.reasoning_score.layers=[40]", "Choose from 0 to 3"),
        ("eval={benchmarks: [custom], data: nope.csv}", "nope.csv"),
        ("model=./nowhere", "Cannot load the model"),
    ],
)
def test_train_rejects_invalid_model_or_data_settings_before_writing(tiny_model, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        run_training(tiny_model, tmp_path, override)
    assert not read_all_files(tmp_path)


def test_train_adds_few_shot_examples_and_instruction_to_prompts(tiny_model, tmp_path):
    run_training(tiny_model, tmp_path, "data.examples=[{prompt: a, response: 1}]", "data.instruction=Go.")
    prompt = read_jsonl(tmp_path / "rollouts/step-000001.jsonl")[0]["prompt"]
    assert [turn["role"] for turn in prompt] == ["system", "user", "assistant", "user"]
    assert prompt[2]["content"] == "1" and prompt[3]["content"].endswith("now?\n\nGo.")


def test_train_rejects_unrelated_and_locked_output_directories(completed_run_directory, tiny_model, tmp_path):
    (tmp_path / "config.yaml").write_text("unrelated: 1")
    with pytest.raises(UserError, match="not an rlmech run"):
        run_training(tiny_model, tmp_path)
    with lock_directory(completed_run_directory), pytest.raises(UserError, match="is writing to"):
        run_training(tiny_model, completed_run_directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty|no rows"),
        ('{"text": "a", "answer": 1}\n', "prompt"),
        ('{"prompt": "a"}\n', "answer"),
        ('{"prompt": "a", "answer": 1}\n', "A generation batch needs 2 prompts"),
        ('{"prompt": "a", "answer": 1}\n{"prompt": "%s", "answer": 1}\n' % ("x" * 600), "Prompt 2 is too long"),
    ],
)
def test_train_rejects_invalid_data_before_writing(tiny_model, tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        run_training(tiny_model, tmp_path / "run", f"data.source={tmp_path / 'a.jsonl'}", "data.holdout=0")
    assert not (tmp_path / "run").exists()


def test_resolve_model_selects_latest_complete_checkpoint_of_unfinished_run(completed_run_directory, tmp_path):
    directory = shutil.copytree(completed_run_directory, tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    (directory / "checkpoint-9").mkdir()
    assert resolve_model(str(directory)) == str(directory / "checkpoint-2")
    assert resolve_model(str(completed_run_directory)) == str(completed_run_directory / "final")


def test_train_evaluates_final_model_with_eval_config(tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\na,1\nb,2\n")
    settings = f"eval={{benchmarks: [custom], data: {tmp_path / 'a.csv'}, samples: 1, max_tokens: 20}}"
    result = run_training(tiny_model, tmp_path / "run", settings)["eval"]["custom"]
    assert (result["problems"], result["settings"]["max_tokens"]) == (2, 20)


def test_train_extracts_numeric_answers_from_gsm8k(tmp_path, tmp_path_factory, shared_data):
    model = save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)
    summary = run_training(model, tmp_path, f"data.source={shared_data / 'train/gsm8k.jsonl'}", "data.limit=8")
    assert summary["steps"] == 2
    assert all(re.fullmatch(r"[\d,]+", row["answer"]) for row in read_jsonl(tmp_path / "rollouts/step-000001.jsonl"))


def test_train_command_prints_dry_run_and_errors_without_traceback(tiny_model):
    def run_cli(*arguments):
        return subprocess.run([sys.executable, "-m", "rlmech", *arguments], capture_output=True, text=True)

    overrides = (f"model={tiny_model}", "rewards.reasoning_score.layers=[1]", "data.limit=64", "data.examples=[]")
    dry_run = run_cli("train", "quickstart", *overrides, "trainer.hub_token=hf_DUMMYSECRET", "--dry-run")
    assert yaml.safe_load(dry_run.stdout)["model"] == tiny_model and "Estimated GiB" in dry_run.stdout
    assert "divergence: reverse_kl" in dry_run.stdout and "DUMMYSECRET" not in dry_run.stdout + dry_run.stderr
    failed_run = run_cli("train", "quickstart", "modle=x")
    assert (failed_run.returncode, failed_run.stderr) == (1, "Error: Unknown key 'modle'. Did you mean 'model'?\n")


def test_summary_reports_holdout_accuracy_before_and_after_training(tiny_model, tmp_path, monkeypatch):
    grades_by_phase = iter([[True, False, None, False], [True, True, False, True]])

    def grade_responses(self, responses, *args, **kwargs):
        return [SimpleNamespace(correct=correct) for _, correct in zip(responses, next(grades_by_phase), strict=True)]

    monkeypatch.setattr(Grader, "grade", grade_responses)
    run_training(tiny_model, tmp_path, NO_GRADER, "trainer.max_steps=1")

    holdout = json.loads((tmp_path / "summary.json").read_text())["holdout"]
    assert (holdout["before"], holdout["after"]) == (0.25, 0.75)
    assert holdout["before_interval"][1] < holdout["after_interval"][1]
