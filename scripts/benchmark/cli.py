"""Parses the command line, and runs each implementation in its own process."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from subprocess import CalledProcessError
from tempfile import TemporaryDirectory
from typing import Any

from . import __doc__ as summary
from . import processes
from .catalog import BENCHMARKS, COMMANDS, GROUPS, Benchmark
from .options import Options
from .report import Result, ResultTable, merge_rounds

SETTINGS = [option for option in fields(Options) if option.metadata]
BASELINES = sorted(
    {
        baseline
        for benchmark in BENCHMARKS.values()
        for baseline in (*benchmark.baselines, *benchmark.optional_baselines)
    }
)
CASES = [*dict.fromkeys(case for benchmark in BENCHMARKS.values() for case in benchmark.cases if case), *COMMANDS]


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    titles = {name: benchmark.title for name, benchmark in BENCHMARKS.items()}
    titles |= {name: ", ".join(members) for name, members in GROUPS.items()}
    parser = argparse.ArgumentParser(
        "python scripts/benchmark",
        description=summary,
        epilog="benchmarks:\n" + "\n".join(f"  {name:17}{title}" for name, title in titles.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        default=["targets"],
        metavar="NAME",
        help="benchmarks from the list below; the default is `targets`",
    )
    add(
        "--baselines",
        nargs="+",
        choices=["none", *BASELINES],
        metavar="BASELINE",
        help=f"none, or some of {', '.join(BASELINES)}",
    )
    add("--only", nargs="+", choices=CASES, metavar="CASE", help=f"some of {', '.join(CASES)}")
    add("--checks", choices=["first", "only", "skip"], default="first", help="the checks against float64")
    add("--rounds", type=int, default=1, help="how often to start the implementations in turn, if the speed drifts")
    add("--out", type=Path, help="a JSON Lines file to append the results to")
    for option in SETTINGS:
        keywords: dict[str, Any] = {"action": "store_true"} if option.type is bool else {"type": option.type}
        keywords |= {"nargs": "+"} if option.name == "tokens" else {}
        add("--" + option.name.replace("_", "-"), default=None, help=option.metadata["help"], **keywords)
    args = parser.parse_args(arguments)
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for name in args.names:
        if name not in titles:
            parser.error(f"there is no benchmark {name!r}")
        if (
            name in BENCHMARKS
            and (required_option := BENCHMARKS[name].required_option)
            and not getattr(args, required_option)
        ):
            parser.error(f"{name} needs --{required_option}")
    for path in filter(None, (args.traces, args.run, args.data)):
        if not Path(path).exists():
            parser.error(f"{path} does not exist")
    return args


def iterate_variants(benchmark: Benchmark, args: argparse.Namespace, workspace: str) -> Iterator[tuple[str, Options]]:
    overrides = {option.name: value for option in SETTINGS if (value := getattr(args, option.name)) is not None}
    lengths = [{"tokens": tokens} for tokens in overrides.pop("tokens", [])]
    captured = []
    for case in _filter_names(list(benchmark.cases), args.only):
        for length in lengths or [{}]:
            options = Options(workspace, **{**benchmark.presets, **overrides, **benchmark.cases[case], **length})
            if options not in captured:
                captured.append(options)
                yield case, options


def _filter_names(names: Sequence[str], only: Sequence[str] | None) -> Sequence[str]:
    """Return the `names` that are in `only`, or all of them if none is."""
    return [name for name in names if name in (only or ())] or names


def prepare_and_check(name: str, args: argparse.Namespace, workspace: str) -> None:
    benchmark = BENCHMARKS[name]
    _, options = next(iterate_variants(benchmark, args, workspace))
    kind, _, shape = options.model.partition(":")
    if kind == "random" and "model" in benchmark.relevant_options and not (options.directory / shape).exists():
        processes.call_in_subprocess("models.resolve_model_name", options)
    if benchmark.prepare:
        processes.call_in_subprocess(benchmark.prepare, options)
    if benchmark.check and args.checks != "skip":
        print(f"\n{name}: {processes.call_in_subprocess(benchmark.check, options)}", flush=True)


def measure_benchmark(name: str, args: argparse.Namespace, workspace: str) -> bool:
    """Time one benchmark, and return whether every implementation finished. A failure does not stop the others."""
    benchmark, finished = BENCHMARKS[name], True
    baselines = [
        baseline
        for baseline in (*benchmark.baselines, *benchmark.optional_baselines)
        if baseline in (args.baselines or benchmark.baselines)
    ]
    start = processes.call_function if benchmark.starts_processes else processes.call_in_subprocess
    for case, options in iterate_variants(benchmark, args, workspace):
        table = ResultTable(name, case, options, args.out)
        results: dict[str, list[Result]] = {
            implementation: [] for implementation in [*_filter_names(benchmark.implementations, args.only), *baselines]
        }
        for _ in range(args.rounds):
            for implementation, rounds in list(results.items()):
                try:
                    rounds.append(start(benchmark.measure, options, implementation))
                except CalledProcessError as error:
                    table.add_failure(implementation, error.returncode)
                    del results[implementation]
                    finished = False
                if len(rounds) == args.rounds:
                    table.add_result(implementation, merge_rounds(rounds))
    return finished


def main(arguments: Sequence[str]) -> int:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # stock TRL reports its use
    if arguments and arguments[0] == processes.WORKER:
        processes.run_worker(Path(arguments[1]))
        return 0
    args, failed = parse_arguments(arguments), []
    with TemporaryDirectory(prefix="rlmech-benchmark-") as workspace:
        for name in dict.fromkeys(member for argument in args.names for member in GROUPS.get(argument, [argument])):
            if (required_option := BENCHMARKS[name].required_option) and not getattr(args, required_option):
                continue
            try:
                prepare_and_check(name, args, workspace)
            except CalledProcessError:
                failed.append(f"{name}, in its preparation or check")
                continue
            if args.checks != "only" and not measure_benchmark(name, args, workspace):
                failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))
