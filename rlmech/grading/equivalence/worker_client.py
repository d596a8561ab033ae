"""Starts the symbolic comparison worker, and exchanges requests and results with it."""

import os
import signal
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

_STARTUP_TIMEOUT = 120.0  # seconds; imports can be slow on a cluster's file system
_GRACE_PERIOD = 5.0  # seconds after a comparison's timeout within which the worker must reply


class Comparison(NamedTuple):
    """A request to the worker: a normalized gold and answer, and the question that the answer must not restate."""

    gold: str
    answer: str
    question: str = ""


@dataclass(frozen=True, kw_only=True)
class ComparisonResult:
    """The worker's reply. `is_equivalent` is None if the comparison `timed_out` or failed with `error`."""

    is_equivalent: bool | None = None
    timed_out: bool = False
    error: str | None = None


class WorkerClient:
    """Owns one worker process, which exits on `close`, on garbage collection, and when the owning process dies."""

    def __init__(self) -> None:
        self._connection, worker_connection = Pipe()
        with worker_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rlmech.grading.equivalence.worker", str(worker_connection.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[worker_connection.fileno()],
                start_new_session=True,  # Ctrl-C does not signal it, and `killpg` also kills its child
            )
        self._owner_pid = os.getpid()
        self._is_started = False
        self._has_pending_message = True  # the startup message, or a result that missed its deadline
        self.close = weakref.finalize(self, _stop_worker, self._process, self._connection, self._owner_pid)

    @property
    def is_usable(self) -> bool:
        """Whether the worker is running and belongs to this process. It is False in a forked child."""
        return self._owner_pid == os.getpid() and self._process.poll() is None

    def wait_until_idle(self, deadline: float) -> bool:
        """Wait for the worker until `deadline` on the monotonic clock, and return whether it is idle."""
        if not self._has_pending_message:
            return True
        remaining_time = deadline - time.monotonic()
        try:
            if not self._connection.poll(max(0, min(remaining_time, _STARTUP_TIMEOUT))):
                if remaining_time > _STARTUP_TIMEOUT:
                    raise TimeoutError
                return False
            message = self._connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            raise RuntimeError(
                "The grader's worker process did not start. Check that math-verify is installed."
            ) from error
        self._has_pending_message = False
        if message and not self._is_started:
            self.close()
            raise RuntimeError(f"The grader's self-test failed: {message}. Install a supported math-verify.")
        self._is_started = True
        return True

    def run_comparison(self, comparison: Comparison, timeout: float, deadline: float) -> ComparisonResult:
        """Run `comparison` in the idle worker, for at most `timeout` seconds and until `deadline` at the latest."""
        self._has_pending_message = True
        remaining_time = deadline - time.monotonic()
        with suppress(EOFError, OSError):
            self._connection.send((comparison, timeout))
            if self._connection.poll(max(0, min(timeout + _GRACE_PERIOD, remaining_time))):
                result = self._connection.recv()
                self._has_pending_message = False
                return result
            if remaining_time < timeout + _GRACE_PERIOD:
                return ComparisonResult(timed_out=True)
        self.close()  # the worker exited or hangs
        return ComparisonResult(error="the grader's worker process stopped responding")


def _stop_worker(process: subprocess.Popen[bytes], connection: Connection, owner_pid: int) -> None:
    connection.close()
    if os.getpid() != owner_pid:  # a fork of the owner must not kill the owner's worker
        return
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
