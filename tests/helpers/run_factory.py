"""Short runs of the quickstart recipe on a tiny model, and their comparison."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from rlmech import load_config, train

SHORT_RUN_OVERRIDES = ("data.holdout=0", "trainer.max_completion_length=4", "trainer.per_device_train_batch_size=4")
SHORT_RUN_OVERRIDES += (f"data.source={Path(__file__).with_name('problems.csv')}",)
NO_GRADER = "rewards.accuracy=null"  # the grader's worker process takes a second to start


def build_overrides(model, output_directory, *overrides):
    return [
        *(
            f"model={model}",
            f"trainer.output_dir={output_directory}",
            "data.holdout=4",
            "data.limit=5",
            "trainer.max_steps=2",
        ),
        *("rewards.reasoning_score.layers=[1,2]", "trainer.per_device_train_batch_size=8", "trainer.num_generations=4"),
        *("data.examples=[]", "trainer.max_completion_length=12", "trainer.lr_scheduler_type=constant", *overrides),
    ]


def run_training(model, output_directory, *overrides):
    return train(load_config("quickstart", build_overrides(model, output_directory, *overrides)))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_run_records(directory):
    """Return the deterministic text outputs of the run in `directory`."""
    metrics = read_jsonl(directory / "metrics.jsonl")
    for row in metrics:
        row.pop("step_time", None)
    return {
        "metrics": metrics,
        "rollouts": {path.name: read_jsonl(path) for path in (directory / "rollouts").iterdir()},
        "checkpoint_manifest": (directory / f"checkpoint-{metrics[-1]['step']}/rlmech.json").read_text(),
        "summary": (directory / "summary.json").read_text(),
    }


def load_final_weights(directory):
    return load_file(next((directory / "final").glob("*.safetensors")))


def assert_same_run(actual, expected):
    """Assert that two run directories have bitwise identical metrics, rollouts, summaries and final weights."""
    records = read_run_records(actual)
    assert records == read_run_records(expected)
    steps = [row["step"] for row in records["metrics"]]
    assert steps == list(range(1, len(steps) + 1))
    torch.testing.assert_close(load_final_weights(actual), load_final_weights(expected), rtol=0, atol=0)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}
