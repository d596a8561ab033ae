"""A run directory's files, and resumption after a config change, a move or file corruption."""

import gc
import json
import os
import shutil
import signal
import tarfile
import weakref
from pathlib import Path

import pytest
import trl
import yaml
from typer.testing import CliRunner

from rlmech import load_config, train
from rlmech.cli import app
from rlmech.data.writers import write_rows
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.runs.isolation import run_in_child_process
from rlmech.runs.run import build_trainer
from rlmech.text.prompts import get_prompt_key
from rlmech.training.trainer import MechGRPOTrainer
from rlmech.utils.hashing import hash_json
from rlmech.utils.secrets import mask_secrets
from tests.helpers.run_factory import assert_same_run, read_jsonl
from tests.helpers.tiny_models import build_tokenizer, save_model
from tests.integration.test_format_1 import ARCHIVE

ROWS = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(4)]
CONFIG = """
model: model
lora: {r: 2}
data: {source: rows.jsonl}
rewards: [{type: "tests.integration.runs.test_run_directory:score_completions", name: judge}]
trainer:
  {max_steps: 1, save_steps: 1, per_device_train_batch_size: 4, num_generations: 2, max_completion_length: 4,
  lr_scheduler_type: constant}
"""
SECRETS_CONFIG = """
extends: run.yaml
rewards:
  - name: judge
    authToken: DUMMY1
    password: 9911223344
    api_keys: [DUMMY2]
    auth: ${oc.env:JUDGE_CREDENTIAL}
    url: http://user:DUMMY3/slash@127.0.0.1:9/v1
    target_token: a
    style: ${oc.env:JUDGE_STYLE}
    rubric: rubric.txt
    shape_key: round
"""
RUN_DIRECTORY = Path("runs/run")


def score_completions(
    completions,
    authToken=None,
    password=None,
    api_keys=None,
    auth=None,
    url=None,
    target_token=None,
    style=None,
    rubric=None,
    shape_key=None,
    **kwargs,
):
    return [float(index % 2) for index in range(len(completions))]


@pytest.fixture(autouse=True)
def project_directory(tiny_model, tmp_path, monkeypatch):
    directory = tmp_path / "project"
    shutil.copytree(tiny_model, directory / "model")
    monkeypatch.chdir(directory)
    write_rows(Path("rows.jsonl"), ROWS)
    Path("run.yaml").write_text(CONFIG)
    return directory


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def convert_to_format_1(directory, **reward_options):
    saved = yaml.safe_load((directory / "config.yaml").read_text())
    saved["rewards"][0] |= reward_options
    new_keys = ("kind", "revision", "value_hashes", "file_hashes")
    saved["provenance"] = {key: value for key, value in saved["provenance"].items() if key not in new_keys} | {
        "format": 1
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(saved, sort_keys=False))


def test_run_stores_no_secret_and_rejects_changed_settings_by_name(monkeypatch):
    monkeypatch.setenv("JUDGE_CREDENTIAL", "DUMMY4")
    monkeypatch.setenv("JUDGE_STYLE", "DUMMY5")
    Path("secrets.yaml").write_text(SECRETS_CONFIG)
    Path("rubric.txt").write_text("Be strict.")

    output = run_command("train", "secrets.yaml") + run_command("train", "secrets.yaml", "--dry-run")

    stored = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()) + output.encode()
    assert b"DUMMY" not in stored and b"9911223344" not in stored
    assert "auth: ${oc.env:JUDGE_CREDENTIAL}" in Path("runs/secrets/config.yaml").read_text()
    assert mask_secrets("401 for DUMMY1, DUMMY4") == "401 for <hidden>, ${oc.env:JUDGE_CREDENTIAL}"
    for key in ("target_token", "style", "shape_key"):
        with pytest.raises(UserError, match=rf"different run: rewards\.judge\.{key} "):
            run_command("train", "secrets.yaml", f"rewards.judge.{key}=z")
    with pytest.raises(UserError, match=r"`rewards\.judge\.authToken` was saved as <hidden>"):
        run_command("train", "runs/secrets/config.yaml", "trainer.output_dir=again")
    Path("rubric.txt").rename("moved.txt")
    Path("rubric.txt").write_text("Be lenient.")
    with pytest.raises(UserError, match=r"the file that rewards\.judge\.rubric names"):
        run_command("train", "secrets.yaml")

    monkeypatch.setenv("JUDGE_CREDENTIAL", "rotated-credential")
    run_command(
        "train", "secrets.yaml", "rewards.judge.rubric=moved.txt", "rewards.judge.password=1", "trainer.max_steps=2"
    )
    assert len(read_jsonl(Path("runs/secrets/metrics.jsonl"))) == 2


def test_format_1_run_resumes_with_redacted_secrets():
    options = ["rewards.judge.target_token=a", "rewards.judge.authToken=DUMMY1"]
    run_command("train", "run.yaml", *options)
    convert_to_format_1(RUN_DIRECTORY, target_token="<hidden>", authToken="DUMMY1")

    run_command("train", "run.yaml", *options, "trainer.max_steps=2")

    saved_reward = yaml.safe_load((RUN_DIRECTORY / "config.yaml").read_text())["rewards"][0]
    assert (saved_reward["target_token"], saved_reward["authToken"]) == ("a", "<hidden>")


def test_format_1_run_in_inherited_directory_is_not_restarted():
    Path("parent.yaml").write_text("extends: run.yaml\ntrainer: {output_dir: inherited}")
    Path("child.yaml").write_text("extends: parent.yaml")
    run_command("train", "parent.yaml")
    convert_to_format_1(Path("inherited"))

    with pytest.raises(UserError, match="Set it to inherited to resume"):
        run_command("train", "child.yaml")
    run_command("train", "child.yaml", "trainer.learning_rate=0.5")
    assert Path("runs/child/final").is_dir()


def test_format_1_run_resumes_on_its_placeholder_golds_and_without_prefills(monkeypatch):
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in ROWS]
    rows[0]["answer"] = "proof"
    write_rows(Path("rows.jsonl"), rows)
    arguments = ["train", "run.yaml", "rewards.accuracy={type: accuracy}"]
    with monkeypatch.context() as patch:
        patch.setattr("rlmech.grading.Grader.validate_golds", lambda _, golds: [True for _ in golds])
        run_command(*arguments)
    convert_to_format_1(RUN_DIRECTORY)
    prefill = {"role": "assistant", "content": "So"}
    write_rows(Path("rows.jsonl"), [row | {"prompt": [*row["prompt"], prefill]} for row in rows])

    for step in (2, 3):
        output = run_command(*arguments, f"trainer.max_steps={step}")
        assert "placeholder such as `proof`" in output and "final assistant turn" in output
    assert len(read_jsonl(RUN_DIRECTORY / "metrics.jsonl")) == 3


def test_run_drops_placeholder_golds_records_its_prompts_and_reports_single_steps():
    write_rows(Path("rows.jsonl"), [*ROWS, {"prompt": "Show that 1 > 0.", "answer": "proof"}])
    rewards = "rewards=[{type: accuracy}, {type: reasoning_score, layers: [1]}]"

    output = run_command("train", "run.yaml", rewards, "data.instruction=Go.")

    assert "1 of 5 rows" in output
    assert "1 of 5 rows" in (RUN_DIRECTORY / "train.log").read_text()
    assert "have one step under `steps: paragraph`" in output
    expected_hashes = sorted(hash_json(get_prompt_key(row)) for row in ROWS)
    assert json.loads((RUN_DIRECTORY / "training_prompts.json").read_text()) == {"hashes": expected_hashes}


@pytest.mark.parametrize(
    ("template_name", "prompt", "system_prompt", "expected"),
    [
        (
            "qwen3",
            [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "I count"}],
            "null",
            "I count",
        ),
        ("qwen3", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>", "null", "assistant\n<think>"),
        ("gemma", "Q", "Count.", "user\nCount.\n\nQ<end_of_turn>\n<start_of_turn>model\n"),
    ],
    ids=["prefill", "rendered", "system_prompt"],
)
def test_run_samples_from_the_expected_prompt(template_name, prompt, system_prompt, expected):
    template = (Path(trl.__file__).with_name("chat_templates") / f"{template_name}.jinja").read_text()
    build_tokenizer(template).save_pretrained("model")
    write_rows(Path("rows.jsonl"), [{"prompt": prompt}] * 2)
    texts = []

    class RecordingTrainer(MechGRPOTrainer):
        def compute_loss(self, *args, **kwargs):
            texts.extend(self.processing_class.decode(rollout.prompt_ids) for rollout in self.scored_batch.rollouts)
            return super().compute_loss(*args, **kwargs)

    train(load_config("run.yaml", [f"data.system_prompt={system_prompt}"]), RecordingTrainer)

    assert len(texts) == 4
    assert all(text.endswith(expected) and text.count("user\n") == 1 for text in texts)


def test_run_recovers_from_or_reports_each_damaged_file():
    options = ["data.holdout=1", "trainer.max_steps=2"]
    run_command("train", "run.yaml", *options)
    original = shutil.copytree(RUN_DIRECTORY, Path("original"))

    def truncate_files(*names):
        shutil.rmtree(RUN_DIRECTORY)
        shutil.copytree(original, RUN_DIRECTORY)
        for name in names:
            os.truncate(RUN_DIRECTORY / name, (RUN_DIRECTORY / name).stat().st_size // 2)

    for names in [
        ("summary.json",),
        ("final/adapter_model.safetensors", "checkpoint-2/trainer_state.json"),
        ("final/rlmech.json", "checkpoint-2/rlmech.json"),
    ]:
        truncate_files(*names)
        output = run_command("train", "run.yaml", *options)
        assert all(f"{RUN_DIRECTORY / name} is damaged" in output for name in names)
        assert_same_run(RUN_DIRECTORY, original)
    truncate_files("metrics.jsonl", "checkpoint-2/optimizer.pt")
    assert "metrics.jsonl is incomplete" in run_command("train", "run.yaml", *options)
    truncate_files("config.yaml")
    with pytest.raises(UserError, match=r"config\.yaml is damaged"):
        run_command("train", "run.yaml", *options)


def test_log_records_failure_without_secrets_and_does_not_block_restart():
    class FailingTrainer(MechGRPOTrainer):
        def training_step(self, *args, **kwargs):
            raise RuntimeError("401 for DUMMY_JUDGE_KEY")

    with pytest.raises(RuntimeError, match="401"):
        train(load_config("run.yaml", ["rewards.judge.authToken=DUMMY_JUDGE_KEY"]), FailingTrainer)

    log = (RUN_DIRECTORY / "train.log").read_text()
    assert "RuntimeError: 401 for <hidden>" in log and "DUMMY" not in log
    run_command("train", "run.yaml", "trainer.learning_rate=0.5")
    assert (RUN_DIRECTORY / "final").is_dir()


def test_moved_project_resumes_and_evaluates(project_directory, monkeypatch):
    run_command("train", "run.yaml")
    monkeypatch.chdir(project_directory.rename(project_directory.with_name("moved")))

    settings = "eval={benchmarks: [custom], data: rows.jsonl, samples: 1, max_tokens: 2}"
    run_command("train", "run.yaml", "trainer.max_steps=2", settings)

    assert len(read_jsonl(RUN_DIRECTORY / "metrics.jsonl")) == 2
    assert json.loads((RUN_DIRECTORY / "summary.json").read_text())["eval"]["custom"]["problems"] == 4


def test_run_resumes_on_its_pinned_commit_after_branch_update(project_directory):
    repository = project_directory / "cache/models--owner--tiny"
    commits = ["a" * 40, "b" * 40]
    (repository / "refs").mkdir(parents=True)
    options = [
        "model=owner/tiny",
        f"trainer.model_init_kwargs={{cache_dir: {repository.parent}, local_files_only: true}}",
    ]
    for step, commit in enumerate(commits, 1):
        save_model(repository / "snapshots" / commit, seed=step)
        (repository / "refs/main").write_text(commit)
        run_command("train", "run.yaml", *options, f"trainer.max_steps={step}")

    assert yaml.safe_load((RUN_DIRECTORY / "config.yaml").read_text())["provenance"]["revision"] == commits[0]
    assert json.loads((RUN_DIRECTORY / "final/adapter_config.json").read_text())["revision"] == commits[0]
    assert len(read_jsonl(RUN_DIRECTORY / "metrics.jsonl")) == 2


@pytest.mark.parametrize("lora", ["{r: 2}", "null"])
def test_trainer_is_released_before_evaluation(monkeypatch, lora):
    references, live_counts = [], []

    class TrackedTrainer(MechGRPOTrainer):
        def __init__(self, model, *args, **kwargs):
            super().__init__(model, *args, **kwargs)
            references.extend(weakref.ref(item) for item in (self, model, *model.parameters()))

    def count_live_references(*args, **kwargs):
        live_counts.append(sum(reference() is not None for reference in references))
        return {}

    monkeypatch.setattr("rlmech.runs.run.evaluate", count_live_references)
    overrides = [f"lora={lora}", "eval={benchmarks: [custom], data: rows.jsonl}", "data.holdout=1", "trainer.beta=0.1"]
    gc.disable()
    try:
        train(
            load_config("run.yaml", [*overrides, "rewards.lens={type: reasoning_score, layers: [1]}"]), TrackedTrainer
        )
    finally:
        gc.enable()

    assert references and live_counts == [0]


def test_trainer_is_released_when_rlfr_training_returns(project_directory, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall("extracted", filter="data")
    monkeypatch.chdir(project_directory / "extracted/project")
    references, live_counts = [], []

    def build_tracked_trainer(*args):
        trainer = build_trainer(*args)
        references.extend(weakref.ref(item) for item in (trainer, *trainer.model.parameters()))
        return trainer

    def train_and_count_live_references(*args, **kwargs):
        summary = train(*args, **kwargs)
        live_counts.append(sum(reference() is not None for reference in references))
        return summary

    monkeypatch.setattr("rlmech.runs.run.build_trainer", build_tracked_trainer)
    monkeypatch.setattr("rlmech.rlfr.pipeline.train", train_and_count_live_references)
    run_command("rlfr", "train", "rlfr.yaml", "trainer.max_steps=3")

    assert references and live_counts == [0]


@pytest.mark.parametrize(("mode", "will_evaluate"), [("colocate", True), ("colocate", False), ("server", True)])
def test_train_isolates_colocated_vllm_only_before_an_evaluation(monkeypatch, mode, will_evaluate):
    monkeypatch.setattr("rlmech.runs.resolution.require_extra", lambda name: None)
    monkeypatch.setattr("rlmech.runs.run._train_in_process", lambda *args: {"process": "parent"})
    monkeypatch.setattr("rlmech.runs.run.run_in_child_process", lambda *args, context: {"process": "child"})
    config = load_config("run.yaml", ["trainer.use_vllm=true", f"trainer.vllm_mode={mode}"])

    summary = train(config, will_evaluate=will_evaluate)

    assert summary["process"] == ("child" if mode == "colocate" and will_evaluate else "parent")


def test_child_process_trains_and_returns_the_summary():
    summary = run_in_child_process(train, load_config("run.yaml"), context=DistributedContext())

    assert summary == json.loads((RUN_DIRECTORY / "summary.json").read_text()) and (RUN_DIRECTORY / "final").is_dir()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
