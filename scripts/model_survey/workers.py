"""Runs a check in a forked process, so that a crash, a hang or a large allocation affects only that check."""

import multiprocessing
import os
import resource
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from rlmech.storage.atomic import write_json

MAX_MESSAGE_LENGTH = 200


def format_error(error: BaseException) -> str:
    """Return the type and the start of the message of `error`, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:MAX_MESSAGE_LENGTH]


def run_in_worker(check: Callable[[], dict[str, Any]], result_path: Path, timeout: float, memory_limit: int) -> None:
    """Write the result of `check`, or `{"error": ...}`, to `result_path`, and its output to a log next to it.

    `memory_limit` is the number of bytes of address space that the worker may add to this process's.
    """

    def run_check() -> None:
        with result_path.with_suffix(".log").open("w") as log_file:
            for descriptor in (1, 2):
                os.dup2(log_file.fileno(), descriptor)
        address_space_limit = psutil.Process().memory_info().vms + memory_limit
        resource.setrlimit(resource.RLIMIT_AS, (address_space_limit, address_space_limit))
        try:
            result = check()
        except Exception as error:
            traceback.print_exc()
            result = {"error": format_error(error)}
        write_json(result_path, result)

    worker = multiprocessing.get_context("fork").Process(target=run_check)
    worker.start()
    worker.join(timeout)
    if worker.exitcode is None:
        worker.kill()
        worker.join()
        write_json(result_path, {"error": f"Timed out after {timeout:g} seconds."})
    elif worker.exitcode:
        write_json(result_path, {"error": f"The worker exited with code {worker.exitcode}."})
