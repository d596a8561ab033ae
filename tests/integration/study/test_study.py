"""End-to-end test of the SmolLM2 study on a tiny model. Its commands run in-process, to avoid import time."""

import json
import shutil
import sys
from contextlib import redirect_stdout
from itertools import cycle

import pytest
import yaml

from rlmech.cli import app
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from scripts.study import phases
from scripts.study.config import load_study
from scripts.study.jobs import JobRunner
from scripts.study.report import write_report
from tests.helpers.run_factory import read_jsonl
from tests.helpers.study_configs import STUDY_DIRECTORY

TINY_OVERRIDES = [
    *("train.trainer.max_steps=2", "train.trainer.per_device_train_batch_size=4", "eval.max_tokens=4"),
    "train.trainer.num_generations=4",
    *("train.trainer.max_completion_length=6", "train.data.examples=[{prompt: One?, response: One.}]"),
    *("problems.limit=12", "validation.limit=2", "tests.held-out.limit=3", "probe.problems=12", "seeds=2"),
    "arms.grpo-r.candidates.reasoning_score={weight: [0.3], divergence: [jsd], overthinking: [cap]}",
    "arms.grpo-r.candidates.reasoning_score.layers=[[1], [2]]",
    *("arms.probe.candidates.probe.weight=[0.5]", "arms.grpo-r.audit=0", "arms.probe.audit=2", "window=1"),
]


def test_study_runs_resumes_and_writes_report(tiny_model, tmp_path, monkeypatch):
    output_directory = tmp_path / "study"
    executed_commands = []
    label_steps = phases.label_steps

    def run_in_process(self, command, output, log):
        executed_commands.append(str(output.relative_to(output_directory).with_suffix("")))
        with output.open("w") as file, redirect_stdout(file):
            return app(command.arguments, standalone_mode=False)

    def label_synthetic_equations(evaluation, config, labeled_path):  # a random model writes none
        responses = cycle(["She has 2. So 2 + 3 = 5.", "She has 2. So 2 + 3 = 7."])
        samples = [
            row | {"response": next(responses), "truncated": False} for row in read_jsonl(evaluation / "samples.jsonl")
        ]
        write_rows(evaluation / "samples.jsonl", samples)
        label_steps(evaluation, config, labeled_path)

    def run_tiny_study(*overrides):
        executed_commands.clear()
        phases.run_study(
            load_study(STUDY_DIRECTORY / "smollm2.yaml", [f"train.model={tiny_model}", *TINY_OVERRIDES, *overrides]),
            output_directory,
        )
        return executed_commands

    monkeypatch.setattr(JobRunner, "run_subprocess", run_in_process)
    monkeypatch.setattr(phases, "label_steps", label_synthetic_equations)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    arms = ["grpo", "grpo-r", "shuffled", "probe"]

    assert run_tiny_study()[-16:] == [
        f"seed-{n}/{arm}/{name}" for n in (1, 2) for arm in arms for name in ("train", "held-out")
    ]
    assert [name.rpartition("/")[2] for name in executed_commands if name.startswith("choice")] == [
        "train",
        "validation",
    ] * 2
    assert [name for name in executed_commands if name.startswith("base")] == ["base/held-out"]
    configs = {arm: yaml.safe_load((output_directory / f"seed-2/{arm}/train/config.yaml").read_text()) for arm in arms}
    assert {config["trainer"]["seed"] for config in configs.values()} == {2}
    assert configs["shuffled"]["rewards"][1] | {"type": "reasoning_score"} == configs["grpo-r"]["rewards"][1]
    first_responses = [
        [row["response"] for row in read_jsonl(output_directory / f"seed-1/{arm}/train/rollouts/step-000001.jsonl")]
        for arm in arms
    ]
    assert first_responses == first_responses[:1] * 4  # arms are paired by seed
    eval_settings = json.loads((output_directory / "seed-1/grpo/held-out/summary.json").read_text())["custom"][
        "settings"
    ]
    assert eval_settings["examples"] == [{"prompt": "One?", "response": "One."}] and eval_settings["instruction"] == ""
    assert read_jsonl(output_directory / "probe/labelled.jsonl")[1]["spans"] == [
        {"start": 14, "end": 23, "label": "wrong"}
    ]

    text = write_report(output_directory)
    assert "| grpo-r − grpo | +0.0 (" in text and "| grpo-r − shuffled |" in text and "held-out AUC" in text
    assert (output_directory / "curves.png").exists() and str(tmp_path) not in (
        output_directory / "summary.json"
    ).read_text()

    shutil.rmtree(output_directory / "seed-2/grpo")
    assert write_report(output_directory).startswith("Seeds: 1. ")
    assert run_tiny_study() == ["seed-2/grpo/train", "seed-2/grpo/held-out"]
    assert write_report(output_directory) == text
    with pytest.raises(UserError, match=r"trainer\.max_steps was 2, now 3"):
        run_tiny_study("train.trainer.max_steps=3")
