"""`rlmech check-model` on tiny models."""

import json

import pytest
from typer.testing import CliRunner

from rlmech.backends import diagnostics, load_model_with_backend, selection, throughput
from rlmech.cli import app
from rlmech.models.backends import get_backend
from tests.helpers.tiny_models import build_model, save_model


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch, tmp_path):
    monkeypatch.setattr(throughput, "RESPONSE_LENGTH", 4)
    monkeypatch.setenv("RLMECH_CACHE_DIR", str(tmp_path / "cache"))


def run_check_model(*arguments):
    result = CliRunner().invoke(app, ["check-model", *arguments, "--dtype", "float32"], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_check_model_reports_both_backends_and_fills_cache(tiny_model, monkeypatch):
    result = json.loads(run_check_model(tiny_model, "--json"))

    assert (result["backend"], result["fallback_reason"]) == ("packed", None)
    assert [0 < check["error"] < 1e-5 for check in result["checks"]] == [True] * 6
    assert [support["reason"] for support in result["signals"].values()] == [None] * 6
    for backend in ("packed", "transformers"):
        assert list(result["tokens_per_second"][backend]) == ["generation", "scoring"]
    assert {"rlmech", "torch", "transformers", "trl"} <= set(result["versions"])

    monkeypatch.delattr(selection, "run_parity_check")
    assert get_backend(load_model_with_backend(tiny_model, "float32")[0]) == "packed"


def test_check_model_names_fallback_and_missing_signals_of_hybrid_model(tmp_path):
    lines = run_check_model(save_model(tmp_path / "model", "qwen3_5_text")).splitlines()

    assert "Backend: transformers" in lines
    assert any(line.startswith("The packed backend failed its parity check: ") for line in lines)
    assert any(line.startswith("HeadEntropy: ") for line in lines)
    assert lines[-1].split()[0] == "transformers"
    assert "–" not in lines[-1]


def test_check_model_prints_exception_of_full_model(tiny_model, monkeypatch):
    def raise_error(_):
        raise RuntimeError("out of memory\x1b[2J")

    monkeypatch.setattr(diagnostics, "measure_throughput", raise_error)
    assert "packed: RuntimeError: out of memory\\x1b[2J" in run_check_model(tiny_model).splitlines()


def test_measure_throughput_stops_generation_at_time_limit(monkeypatch):
    monkeypatch.setattr(throughput, "TIME_LIMIT_SECONDS", 0)
    rollouts = throughput._generate_rollouts(build_model(), [5, 6], max_tokens=50)
    assert [len(rollout.ids) for rollout in rollouts] == [1] * throughput.GROUP_SIZE
