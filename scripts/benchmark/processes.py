"""Run a command, or a function of this package, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from rlmech.utils.process_settings import configure_process

from .catalog import STOCK_BASELINES
from .options import Options

WORKER = "--worker"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


class ResourceUsage(NamedTuple):
    seconds: float
    gigabytes: float  # the peak resident memory of the process, or of its largest child


def run_python(arguments: Sequence[object], environment: Mapping[str, str] | None = None) -> ResourceUsage:
    """Run Python with these arguments. Its output is shown only if it fails."""
    command = [sys.executable, *map(str, arguments)]
    with TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(environment or {})}) as child:
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
        if child.returncode:
            log.seek(0)
            print(log.read()[-4000:], file=sys.stderr)
            raise subprocess.CalledProcessError(child.returncode, command)
    return ResourceUsage(seconds, usage.ru_maxrss * RSS_UNIT / 1e9)


def call_function(function: str, options: Options, *arguments: str) -> Any:
    """Call `function`, given as `module.name`, with `arguments` and then `options`."""
    module, name = function.split(".")
    return getattr(import_module(f".{module}", __package__), name)(*arguments, options)


def call_in_subprocess(
    function: str, options: Options, *arguments: str, environment: Mapping[str, str] | None = None
) -> Any:
    """Run `call_function` in a new process. The request and its result pass through one file."""
    path = options.directory / "request.json"
    path.write_text(json.dumps([function, asdict(options), arguments]))
    run_python([Path(__file__).parent, WORKER, path], environment)
    return json.loads(path.read_text())


def run_worker(path: Path) -> None:
    function, options, arguments = json.loads(path.read_text())
    if not STOCK_BASELINES.intersection(arguments):
        configure_process()
    path.write_text(json.dumps(call_function(function, Options(**options), *arguments)))
