"""Running rlmech commands concurrently. Each runs once, even if several processes share the jobs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

from filelock import FileLock, Timeout

from rlmech.errors import UserError
from rlmech.storage.atomic import write_json
from rlmech.storage.files import read_json
from rlmech.utils.dicts import diff_dicts, flatten_dict
from rlmech.utils.logging import get_logger
from rlmech.utils.secrets import redact_secrets

logger = get_logger(__name__)

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
POLL_INTERVAL = 0.2  # seconds


@dataclass
class Command:
    name: str
    arguments: list[str]  # the arguments after `rlmech`
    inputs: Mapping[str, Any]  # everything that determines its result
    launcher: Sequence[str] = ()
    prepare: Callable[[], None] | None = None


@dataclass
class Job:
    """Commands that run in order. Each writes NAME.out and NAME.log in `directory`, and NAME.done on success."""

    directory: Path
    commands: list[Command]


def is_done(directory: Path, name: str) -> bool:
    """Return whether the command `name` has completed in `directory`."""
    return (directory / f"{name}.done").exists()


@dataclass
class JobRunner:
    output_directory: Path
    concurrency: int = 1
    failed: Event = field(default_factory=Event)  # if set, no new job starts
    interrupted: Event = field(default_factory=Event)  # if set, running commands are terminated too

    def validate_jobs(self, jobs: Sequence[Job]) -> None:
        """Raise `UserError` if a command of `jobs` has already completed with other inputs."""
        for job in jobs:
            for command in job.commands:
                self._is_command_done(job, command)

    def run_jobs(self, jobs: Sequence[Job]) -> None:
        """Start `jobs` in order, and return when this or another process has completed all of them."""
        self.validate_jobs(jobs)
        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                while jobs:
                    attempts = [pool.submit(self._try_run_job, job) for job in jobs]
                    jobs = [job for job, attempt in zip(jobs, attempts, strict=True) if not attempt.result()]
                    time.sleep(POLL_INTERVAL if jobs else 0)
            except KeyboardInterrupt, SystemExit:
                self.interrupted.set()
                raise

    def _try_run_job(self, job: Job) -> bool:
        """Run `job` and return True, or return False if another process holds its lock or the study is stopping."""
        if self.failed.is_set() or self.interrupted.is_set():
            return False
        try:
            job.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(job.directory / ".job.lock", blocking=False):
                for command in job.commands:
                    if not self._is_command_done(job, command):
                        self._run_command(job, command)
            return True
        except Timeout:
            return False
        except Exception:
            self.failed.set()
            raise

    def _run_command(self, job: Job, command: Command) -> None:
        label = f"{job.directory.relative_to(self.output_directory)}: {command.name}"
        start_time = time.monotonic()
        logger.info(f"{label} started")
        if command.prepare:
            command.prepare()
        log_path = job.directory / f"{command.name}.log"
        if exit_code := self.run_subprocess(command, job.directory / f"{command.name}.out", log_path):
            log_tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-5:])
            raise UserError(f"{label} exited with status {exit_code}. The end of {log_path}:\n{log_tail}")
        write_json(job.directory / f"{command.name}.done", self._serialize_inputs(command))
        logger.info(f"{label} done in {time.monotonic() - start_time:.0f} s")

    def run_subprocess(self, command: Command, output_path: Path, log_path: Path) -> int:
        # The repository is on the path so that the control's reward can be imported.
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.getenv("PYTHONPATH")]))
        }
        if self.concurrency > 1:
            environment |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        argv = [*(command.launcher or [sys.executable]), "-m", "rlmech", *command.arguments]
        with (
            output_path.open("w") as stdout,
            log_path.open("a") as stderr,
            subprocess.Popen(argv, stdout=stdout, stderr=stderr, env=environment) as process,
        ):
            while process.poll() is None:
                if self.interrupted.wait(POLL_INTERVAL):
                    process.terminate()
                    process.wait()
        return process.returncode

    def _is_command_done(self, job: Job, command: Command) -> bool:
        if not is_done(job.directory, command.name):
            return False
        if changes := diff_dicts(read_json(job.directory / f"{command.name}.done"), self._serialize_inputs(command)):
            description = "; ".join(f"{key} was {old!r}, now {new!r}" for key, (old, new) in changes.items())
            raise UserError(
                f"{job.directory} holds a different `{command.name}`: {description}. "
                "Restore the inputs, delete that directory, or choose another --out."
            )
        return True

    def _serialize_inputs(self, command: Command) -> dict[str, Any]:
        """Return the inputs for NAME.done, with paths relative to `output_directory` so that it can be moved."""
        text = json.dumps(redact_secrets(command.inputs))
        path_prefix = json.dumps(f"{self.output_directory}/").removesuffix('"')
        return flatten_dict(json.loads(text.replace(path_prefix, '"')))
