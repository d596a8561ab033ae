"""Smoke tests of scripts/benchmark. They assert no durations."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from rlmech.cli import app
from scripts.benchmark import cli, commands, lower_bound, processes, workload
from scripts.benchmark.catalog import BENCHMARKS, COMMANDS
from scripts.benchmark.options import Options
from tests.helpers.tiny_models import build_model


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    """Run the program within this process, on a tiny model, and return its results."""

    def run_in_process(arguments):
        result = CliRunner().invoke(app, list(map(str, arguments[2:])), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return processes.ResourceUsage(1.0, 1.0)

    def run_script(arguments):
        out = tmp_path / "results.jsonl"
        assert cli.main([*arguments.split(), "--model", "random:tiny", "--dtype", "float32", "--out", str(out)]) == 0
        return [json.loads(line) for line in out.read_text().splitlines()]

    monkeypatch.setattr(
        processes, "call_in_subprocess", lambda *arguments, environment=None: processes.call_function(*arguments)
    )
    monkeypatch.setattr(processes, "run_python", run_in_process)
    return run_script


def test_benchmark_runs_and_checks_every_implementation(run_benchmark, capsys):
    names = ["step", "sampling", "lens", "attention", "score", "monitor", "reward"]
    results = run_benchmark(
        f"{' '.join(names)} --tokens 48 --samples 2 --prompts 2 --spread 10 --repeats 0 --only batch lora"
    )
    expected = [
        (name, implementation)
        for name in names
        for implementation in (*BENCHMARKS[name].implementations, *BENCHMARKS[name].baselines)
    ]
    assert [(result["benchmark"], result["implementation"]) for result in results] == expected
    assert capsys.readouterr().out.count("float64's") == 5
    for step in results[:2]:
        shares = [step["phases"][phase] for phase in ("sampling", "frozen_pass", "rewards", "update")]
        assert min(shares) > 0 and sum(shares) == pytest.approx(1)
    assert [result["benchmark"] for result in results if "lower_bound" in result] == ["step", "sampling", "lens"]


def test_benchmark_times_nondefault_shapes_and_end_to_end_run(run_benchmark):
    results = run_benchmark(
        "shapes-step run --only full --tokens 4 --samples 2 --micro-batch 2 --steps 2 --baselines trl"
    )
    assert [(r["case"], r["implementation"]) for r in results] == [
        (c, w) for c in ("full", "") for w in ("rlmech", "trl")
    ]


def test_step_benchmark_runs_the_transformers_backend(run_benchmark):
    results = run_benchmark("step --tokens 4 --samples 2 --repeats 0 --checks skip --baselines transformers")
    assert [result["implementation"] for result in results] == ["rlmech", "transformers"]
    assert min(results[1]["phases"][phase] for phase in ("sampling", "frozen_pass", "update")) > 0


def test_benchmark_rounds_alternate_and_count_only_warm_calls(run_benchmark, monkeypatch):
    started = []

    def measure_in_order(function, options, implementation=None):
        if implementation is None:  # making the random model
            return None
        started.append(implementation)
        return {"seconds": [100 + len(started), len(started)]}

    monkeypatch.setattr(processes, "call_in_subprocess", measure_in_order)
    actual, baseline = run_benchmark("lens --rounds 3 --baselines eager --checks skip")
    assert started == ["rlmech", "eager"] * 3
    assert (actual["seconds"], baseline["seconds"], baseline["ratio"]) == ([101, 1, 3, 5], [102, 2, 4, 6], 4 / 3)


def test_benchmark_times_every_command(run_benchmark, monkeypatch):
    monkeypatch.setitem(commands.SIZES, "small", commands.InputSize(1, 2, 24, 16, 2))
    assert [result["implementation"] for result in run_benchmark("small-commands")] == COMMANDS


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_viewer_benchmark_makes_no_network_request(run_benchmark):
    assert "0 requests" in run_benchmark("viewer --rows 2 --steps 3 --repeats 0")[0]["notes"][0]


def test_benchmark_continues_after_a_failed_implementation(tmp_path):
    """Unlike the other tests, this one starts subprocesses."""
    program = [sys.executable, Path(__file__).parents[2] / "scripts/benchmark"]
    arguments = ["grading", "help", "--data", tmp_path, "--baselines", "none", "--repeats", "0"]
    done = subprocess.run([*program, *arguments, "--out", tmp_path / "out"], capture_output=True, text=True)
    failed, finished = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert done.returncode == failed["failed"] == 1 and "processbench.jsonl is missing" in done.stderr
    assert finished["gigabytes"] > 0


def test_response_lengths_span_the_requested_ratio():
    lengths = workload.get_response_lengths(Options("", tokens=100, spread=10))
    assert (len(lengths), min(lengths), max(lengths)) == (16, 10, 100)


def test_flop_count_matches_torch_flop_counter():
    model = build_model()
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(30)[None], logits_to_keep=20)
    flop = lower_bound.count_forward_flop(model, [10], [20])
    full_attention_flop = 2 * flop.attention  # eager attention also computes the masked half
    assert flop.layers + full_attention_flop + flop.head == pytest.approx(counter.get_total_flops(), rel=1e-3)
