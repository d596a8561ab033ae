"""Training runs that receive a signal in a chosen phase."""

import os
import shutil
import signal
import sys
from itertools import count
from unittest.mock import patch

from rlmech import MechGRPOTrainer
from rlmech.generation import base_engine
from rlmech.runs.run_directory import RunDirectory
from rlmech.storage import checkpoints
from tests.helpers.run_factory import (
    run_training,
)

PHASES = {
    "start": (RunDirectory, "prepare_for_resume"),
    "sampling": (base_engine, "sample_next_tokens"),
    "update": (MechGRPOTrainer, "compute_loss"),
    "save": (MechGRPOTrainer, "_save_optimizer_and_scheduler"),
    "marking": (checkpoints, "sync_path"),
    "rotation": (shutil, "rmtree"),
    "final": (RunDirectory, "publish_final_model"),
}


def train_with_fault(phase, call_number, action, *arguments):
    """Train, and run `action` just before call `call_number` of the function that `PHASES[phase]` names."""
    owner, name = PHASES[phase]
    original = getattr(owner, name)
    call_numbers = count(1)

    def call_with_fault(*args, **kwargs):
        if next(call_numbers) == call_number:
            action()
        return original(*args, **kwargs)

    with patch.object(owner, name, call_with_fault):
        run_training(*arguments)


def train_with_sigkill(phase, call_number, delay, *arguments):
    """Train, and send SIGKILL after `delay` function calls and returns, which unlike seconds are reproducible."""
    events = count()

    def kill_after_delay(*_):
        if next(events) == delay:
            os.kill(os.getpid(), signal.SIGKILL)

    train_with_fault(phase, call_number, lambda: sys.setprofile(kill_after_delay), *arguments)


def train_with_signal(signal_number, phase, call_number, *arguments):
    """Train, and raise `signal_number` on the last rank only."""
    is_last_rank = int(os.environ.get("RANK", "0")) == int(os.environ.get("WORLD_SIZE", "1")) - 1
    train_with_fault(phase, call_number, lambda: is_last_rank and signal.raise_signal(signal_number), *arguments)
