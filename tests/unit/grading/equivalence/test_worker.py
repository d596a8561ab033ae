from multiprocessing import Pipe

import pytest

from rlmech.grading.equivalence import symbolic, worker
from rlmech.grading.equivalence.worker_client import Comparison


def create_failing_function(error):
    def raise_error(*_args, **_kwargs):
        raise error

    return raise_error


@pytest.mark.parametrize("function", ["verify", "parse_latex", "are_equal"])
@pytest.mark.parametrize("error", [MemoryError(), TypeError("unexpected keyword"), AttributeError("renamed")])
def test_run_comparison_returns_error_instead_of_result(monkeypatch, function, error):
    monkeypatch.setattr(symbolic, function, create_failing_function(error))
    assert worker.run_comparison(Comparison("2x", "x + x")).error.startswith(type(error).__name__)


def test_run_comparison_reports_memory_error_inside_relation(monkeypatch):
    monkeypatch.setattr(symbolic, "are_equal", create_failing_function(MemoryError()))
    assert worker.run_comparison(Comparison("x + y < 1", "x + y < 2")).error == "MemoryError"


def test_serve_requests_reports_failed_self_test(monkeypatch):
    monkeypatch.setattr(symbolic, "verify", lambda *_args, **_kwargs: False)
    client, connection = Pipe()
    with client, connection:
        worker.serve_requests(connection)
        assert "gave False" in client.recv()
