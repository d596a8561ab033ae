"""Formats an implementation's result as a table row and as a JSON Lines record."""

import json
from pathlib import Path
from statistics import median
from typing import Any, NotRequired, TypedDict

from .catalog import BENCHMARKS, COMMANDS
from .options import Options


class Result(TypedDict):
    seconds: list[float]  # of each call, the first included
    gigabytes: NotRequired[float]
    hardware: NotRequired[str]
    phases: NotRequired[dict[str, float]]  # each one's fraction of the time
    lower_bound: NotRequired[dict[str, float]]  # `flop`, and the measured `rate` of them a second
    notes: NotRequired[list[str]]


def merge_rounds(rounds: list[Result]) -> Result:
    """Return the first round's result with the warm calls of every round."""
    warm_seconds = [seconds for result in rounds for seconds in result["seconds"][1:] or result["seconds"]]
    return {**rounds[0], "seconds": [rounds[0]["seconds"][0], *warm_seconds]} if len(rounds) > 1 else rounds[0]


class ResultTable:
    def __init__(self, name: str, case: str, options: Options, output_path: Path | None) -> None:
        benchmark = BENCHMARKS[name]
        settings = {key: getattr(options, key) for key in benchmark.relevant_options if getattr(options, key)}
        if "run" in settings:  # a run has its own model and lengths
            settings = {key: value for key, value in settings.items() if key not in ("model", "tokens")}
        self._labels, self._output_path = {"benchmark": name, "case": case, "settings": settings}, output_path
        self._baseline_name = (
            benchmark.implementations[0] if benchmark.implementations != COMMANDS else None
        )  # commands are not compared with each other
        self._baseline: float | None = None
        print(f"\n{name} {case}".rstrip() + f": {benchmark.title}")
        if settings:
            print(", ".join(f"{key} {value}" for key, value in settings.items()))
        titles = ["first", "median", "min", "max", f"× {self._baseline_name}" if self._baseline_name else "", "peak GB"]
        print(f"{'':16}" + "".join(f"{title:>10}" for title in titles), flush=True)

    def add_result(self, implementation: str, result: Result) -> None:
        first, *warm_seconds = result["seconds"]
        warm_seconds = warm_seconds or [first]
        median_seconds = median(warm_seconds)
        if implementation == self._baseline_name:
            self._baseline = median_seconds
        ratio = median_seconds / self._baseline if self._baseline else None
        measurement = [first, median_seconds, min(warm_seconds), max(warm_seconds), ratio, result.get("gigabytes")]
        cells = "".join(" " * 10 if value is None else f"{value:10.{2 + (value < 1)}f}" for value in measurement)
        notes = list(result.get("notes", []))
        if phases := result.get("phases"):
            notes.append(", ".join(f"{phase} {fraction:.0%}" for phase, fraction in phases.items()))
        if lower_bound := result.get("lower_bound"):
            lower_bound_seconds = lower_bound["flop"] / lower_bound["rate"]
            notes.append(
                f"lower bound {lower_bound_seconds:.3g} s ({lower_bound['flop'] / 1e12:.3g} TFLOP "
                f"at {lower_bound['rate'] / 1e9:,.0f} GFLOP/s); "
                f"this is {median_seconds / lower_bound_seconds:.2f}× that"
            )
        print(f"{implementation:16}{cells}  {result.get('hardware', '')}".rstrip(), *notes, sep="\n    ", flush=True)
        self._save_result({"implementation": implementation, "median": median_seconds, "ratio": ratio, **result})

    def add_failure(self, implementation: str, status: int) -> None:
        print(f"{implementation:16}failed with status {status}", flush=True)
        self._save_result({"implementation": implementation, "failed": status})

    def _save_result(self, values: dict[str, Any]) -> None:
        if self._output_path:
            self._output_path.parent.mkdir(parents=True, exist_ok=True)
            with self._output_path.open("a", encoding="utf-8") as file:
                print(json.dumps(self._labels | values), file=file)
