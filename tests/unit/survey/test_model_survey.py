"""The survey of model types detects wrong signals, and survives a failing worker."""

import os
import time

import pytest

from rlmech.storage.files import read_json
from scripts.model_survey import signals
from scripts.model_survey.report import format_page, list_failures
from scripts.model_survey.workers import run_in_worker
from tests.helpers.tiny_models import build_model


def build_result(signal_results):
    return {"build": {}, "trl": {}, "signals": {"packed": signal_results}, "rlmech": {"backend": "packed"}}


@pytest.fixture(scope="module")
def verified_signals():
    return signals.check_signals(build_model("gemma2"))


def test_check_signals_verifies_correct_signals(verified_signals):
    assert {name: result["status"] for name, result in verified_signals.items()} == dict.fromkeys(
        signals.SIGNAL_NAMES, "verified"
    )


def test_check_signals_detects_error_of_one_percent(monkeypatch):
    compute_signals = signals.compute_signals

    def compute_scaled_signals(*args):
        return [{signal: 1.01 * value for signal, value in values.items()} for values in compute_signals(*args)]

    monkeypatch.setattr(signals, "compute_signals", compute_scaled_signals)
    results = signals.check_signals(build_model("gemma2"))
    assert {result["status"] for result in results.values()} == {"wrong"}
    assert len(list_failures(build_result(results))) == len(signals.SIGNAL_NAMES)


def test_format_page_counts_only_types_that_stock_trl_trains(verified_signals):
    result = build_result(verified_signals)
    results = {
        "trained": result,
        "failed": result | {"rlmech": {"error": "KeyError: a|b"}},
        "unsupported": result | {"trl": {"error": "TypeError"}, "rlmech": {"error": "TypeError"}},
        "unbuilt": {"build": {"error": "ImportError"}},
    }
    page = format_page(results, {"trl": "1"})
    assert "| Of those, rlmech trains it | 1 (50.0%) |" in page
    assert "| rlmech only | `KeyError: a\\|b` | 1 | failed |" in page
    assert [name for name, result in results.items() if list_failures(result)] == ["failed"]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("check", "timeout", "expected"),
    [
        (lambda: {"count": 1}, 60, {"count": 1}),
        (lambda: os._exit(3), 60, {"error": "The worker exited with code 3."}),
        (lambda: time.sleep(60), 0.1, {"error": "Timed out after 0.1 seconds."}),
        (lambda: {"length": len(bytes(2**32))}, 60, {"error": "MemoryError: "}),
    ],
)
def test_run_in_worker_records_outcome(tmp_path, check, timeout, expected):
    run_in_worker(check, tmp_path / "result.json", timeout, memory_limit=2**30)
    assert read_json(tmp_path / "result.json") == expected
