"""After SIGKILL, a handled signal or a full disk, a resumed run equals an uninterrupted one."""

import os
import random
import resource
import signal
from unittest.mock import patch

import pytest

from rlmech.errors import UserError
from rlmech.generation import base_engine
from rlmech.storage.checkpoints import list_checkpoints
from rlmech.storage.manifest import CHECKPOINT
from tests.helpers.fault_injection import train_with_sigkill, train_with_signal
from tests.helpers.launcher import Job, launch_ranks
from tests.helpers.run_factory import (
    NO_GRADER,
    SHORT_RUN_OVERRIDES,
    assert_same_run,
    read_jsonl,
    run_training,
)


def test_resume_after_sigkill_is_bitwise_identical(tiny_model, tmp_path):
    settings = (*SHORT_RUN_OVERRIDES, NO_GRADER, "trainer.max_steps=24", "trainer.num_iterations=2", "trainer.beta=0.1")
    settings += ("trainer.save_steps=2", "trainer.save_total_limit=2")
    launch_ranks(None, run_training, tiny_model, tmp_path / "uninterrupted", *settings)
    rng = random.Random(0)
    output_directory = tmp_path / "sigkill"
    incomplete_count = 0
    saved_steps = set()
    kills = [(phase, rng.randint(1, 3), 0) for phase in ("save", "marking", "rotation") * 2]
    kills += [(phase, 1, rng.randrange(200_000)) for phase in ("start", "sampling", "update", "save") * 3]
    rng.shuffle(kills)
    for kill in [*kills, ("marking", 1, 0), ("final", 1, 0)]:
        assert Job(None, train_with_sigkill, *kill, tiny_model, output_directory, *settings).wait_for_exit_codes() == [
            -signal.SIGKILL
        ]
        incomplete_count += any(not CHECKPOINT.exists_in(path) for path in output_directory.glob("checkpoint-*"))
        saved_steps.add(max((step for step, _ in list_checkpoints(output_directory)), default=0))
    launch_ranks(None, run_training, tiny_model, output_directory, *settings)  # the killed processes leave no lock
    assert incomplete_count >= 4 and len(saved_steps) >= 4
    assert len(read_jsonl(output_directory / "metrics.jsonl")) == 24
    assert_same_run(output_directory, tmp_path / "uninterrupted")
    assert sorted(path.name for path in output_directory.glob("checkpoint-*")) == ["checkpoint-22", "checkpoint-24"]


@pytest.mark.parametrize(
    ("signal_number", "phase", "call_number", "overrides", "step"),
    [
        (signal.SIGTERM, "sampling", 10, [], 2),
        (signal.SIGINT, "update", 3, ["trainer.gradient_accumulation_steps=2", "data.limit=3"], 1),
        (signal.SIGTERM, "update", 1, ["trainer.num_iterations=2"], 2),  # the generation batch is completed first
        (signal.SIGTERM, "sampling", 1, [], 0),
    ],
)
def test_signal_saves_only_completed_steps(tiny_model, tmp_path, signal_number, phase, call_number, overrides, step):
    settings = (*SHORT_RUN_OVERRIDES, NO_GRADER, "trainer.max_steps=4", *overrides)
    run_training(tiny_model, tmp_path / "uninterrupted", *settings)
    with (
        patch.object(base_engine, "sample_next_tokens", wraps=base_engine.sample_next_tokens) as sample_next_tokens,
        pytest.raises(SystemExit) as exit_info,
    ):
        train_with_signal(signal_number, phase, call_number, tiny_model, tmp_path / "interrupted", *settings)
    assert exit_info.value.code == 128 + signal_number
    assert phase != "sampling" or sample_next_tokens.call_count == call_number
    assert [saved_step for saved_step, _ in list_checkpoints(tmp_path / "interrupted")] == [step] * bool(step)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    run_training(tiny_model, tmp_path / "interrupted", *settings)
    assert_same_run(tmp_path / "interrupted", tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    "max_file_bytes", [100, 50_000, 200_000]
)  # too small for the config, the weights, the optimizer
def test_full_disk_raises_user_error_and_keeps_the_last_checkpoint(tiny_model, tmp_path, max_file_bytes):
    settings = (*SHORT_RUN_OVERRIDES, NO_GRADER, "trainer.save_steps=1", "trainer.save_total_limit=1")
    run_training(tiny_model, tmp_path, *settings, "trainer.max_steps=1")
    checkpoint_files = {path: path.read_bytes() for path in (tmp_path / "checkpoint-1").iterdir()}
    (message,) = launch_ranks(None, train_with_file_size_limit, max_file_bytes, tiny_model, tmp_path, *settings)
    assert "is full" in message and "run the same command" in message
    assert {path: path.read_bytes() for path in tmp_path.glob("checkpoint-*/*")} == checkpoint_files
    run_training(tiny_model, tmp_path, *settings)
    assert [row["step"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 2]


def train_with_file_size_limit(max_file_bytes, *arguments):
    """Train with `RLIMIT_FSIZE` at `max_file_bytes`, which fails writes as a full disk does, and return the error."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # pytest's capture is a file too
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
    with pytest.raises(UserError) as error:
        run_training(*arguments)
    resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    return str(error.value)
