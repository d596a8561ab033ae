"""End-to-end timings of commands, each in a subprocess. This module does not import torch: see `catalog`."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from . import processes
from .options import Options
from .report import Result


class InputSize(NamedTuple):
    problems: int  # for `eval`, which samples each twice
    graded: int
    responses: int  # for `score`, `detect` and `prune`
    tokens: int  # of the longest response; the shortest in a file has a tenth of them
    traces: int  # for `view`


SIZES = {"small": InputSize(4, 100, 24, 64, 10), "large": InputSize(64, 5000, 96, 256, 1000)}


def _time_command(arguments: Callable[[Path], Sequence[object]], parent_directory: Path, options: Options) -> Result:
    """Time an rlmech command. Each call gets an empty output directory, so that it cannot reuse a result."""
    directories = [Path(mkdtemp(dir=parent_directory)) for _ in range(1 + options.repeats)]
    calls = [processes.run_python(["-m", "rlmech", *arguments(directory)]) for directory in directories]
    return {"seconds": [call.seconds for call in calls], "gigabytes": max(call.gigabytes for call in calls)}


def measure_help(_: str, options: Options) -> Result:
    return _time_command(lambda _: ["--help"], options.directory, options)


def _measure_command(name: str, command: str, options: Options) -> Result:
    size, inputs = SIZES[name], options.directory / name
    if not (inputs / "models.json").exists():
        processes.call_in_subprocess("inputs.write_inputs", options, name)
    model, policy = json.loads((inputs / "models.json").read_text())
    responses, detector, dtype = inputs / "responses.jsonl", inputs / "detector", ["--dtype", options.dtype]
    sampled = ["--max-tokens", size.tokens, *dtype]
    problems = ["--benchmark", "custom", "--data", inputs / "problems.jsonl", "--samples", 2]
    read = f"{size.responses} responses of {size.tokens // 10} to {size.tokens} tokens"
    fit = ["detect", "fit", responses, "--model", model, "--force", *dtype]
    arguments, out, about = {
        "eval": (["eval", model, *problems, *sampled], "eval", f"{size.problems} × 2 of up to {size.tokens} tokens"),
        "grade": (["grade", inputs / "graded.jsonl"], "graded.jsonl", f"{size.graded} responses"),
        "score": (["score", responses, "--model", model, *dtype], "scored.jsonl", read),
        "detect-fit": (fit, "detector", read),
        "detect-run": (["detect", "run", responses, "--detector", detector, *dtype], "risks.jsonl", read),
        "prune": (["prune", responses, "--detector", detector, "--fpr", 0.3, *dtype], "pruned", read),
        "generate": (
            ["generate", policy, "Tell me the history of Rome.", "--probes", policy, *sampled],
            None,
            f"up to {size.tokens} tokens, with nothing flagged",
        ),
        "view": (["view", inputs / "scored.jsonl"], "view.html", f"{size.traces} traces"),
    }[command]
    if detector in arguments and not detector.exists():
        processes.run_python(["-m", "rlmech", *fit, "--out", detector])
    measurement = _time_command(
        lambda directory: [*arguments, *(["--out", directory / out] if out else [])], inputs, options
    )
    if command == "detect-fit" and not detector.exists():  # spare the next commands a fit
        next(inputs.glob("*/detector")).rename(detector)
    return measurement | {"notes": [about]}


measure_small, measure_large = partial(_measure_command, "small"), partial(_measure_command, "large")


def measure_run(implementation: str, options: Options) -> Result:
    seconds = []
    for _ in range(1 + options.repeats):
        empty = mkdtemp(dir=options.workspace)  # precompiled headers are kept in TMPDIR, whatever the cache is
        cold = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"], empty)
        start = time.perf_counter()
        inside = processes.call_in_subprocess("training.measure_run", options, implementation, environment=cold)
        seconds.append(time.perf_counter() - start)
    first, *rest = inside["seconds"]
    outside = seconds[-1] - first - sum(rest)
    note = f"start-up and exit {outside:.1f} s, the first step {first:.1f} s, the other {len(rest)} {sum(rest):.1f} s"
    return inside | {"seconds": seconds, "notes": [note]}


def measure_stages(_: str, options: Options) -> Result:
    """Return the durations that an RLFR run recorded. Training has no stage record, so its step times are summed."""
    run = Path(options.run)
    notes = sorted(run.glob("stages/*.json"), key=lambda path: path.stat().st_mtime)
    seconds = {path.stem: json.loads(path.read_text())["seconds"] for path in notes}
    if (metrics := run / "train/metrics.jsonl").exists():
        seconds["train"] = sum(json.loads(line).get("step_time", 0) for line in metrics.read_text().splitlines())
    if not seconds:
        raise SystemExit(f"{run} contains no finished stage of an RLFR run.")
    return {"seconds": [sum(seconds.values())], "notes": [f"{name} {value:.1f} s" for name, value in seconds.items()]}
