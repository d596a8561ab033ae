import base64
import socket
import threading
from collections import Counter

import pytest

from rlmech.errors import UserError
from rlmech.evaluation import EvalSettings
from tests.helpers.mock_server import build_boxed_completion, build_completion, parse_expected_answer


@pytest.mark.parametrize("status", [429, 503])
def test_evaluate_retries_transient_error(server, evaluate_with_mock_server, status):
    attempt_counts = Counter()

    def fail_twice(request):
        attempt_counts[request["seed"]] += 1
        return (
            (status, {})
            if attempt_counts[request["seed"]] < 3
            else build_boxed_completion(parse_expected_answer(request))
        )

    server.reply = fail_twice
    assert evaluate_with_mock_server(limit=4, retries=2)["accuracy"] == 1


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((500, {"error": "out of memory"}), "returned HTTP 500.*out of memory"),
        ((401, {}), "RLMECH_API_KEY"),
        ((200, {"choices": []}), "not a chat completion"),
        ((200, "<html>"), "not a chat completion"),
        (build_completion("\\boxed{", "abort"), "aborted a completion"),
    ],
)
def test_evaluate_raises_for_failed_request_and_resumes(server, evaluate_with_mock_server, tmp_path, failure, message):
    server.reply = lambda request: (
        failure if parse_expected_answer(request) == 3 else build_boxed_completion(parse_expected_answer(request))
    )
    with pytest.raises(UserError, match=message):
        evaluate_with_mock_server(limit=6, retries=1, batch_size=1)
    assert not (tmp_path / "out/summary.json").exists()

    server.reply = lambda request: build_boxed_completion(parse_expected_answer(request))
    server.requests.clear()
    assert evaluate_with_mock_server(limit=6, reuse_samples=True)["accuracy"] == 1
    assert sorted(map(parse_expected_answer, server.requests)) == [3, 4, 5]


def test_evaluate_retries_timeout_then_raises(server, evaluate_with_mock_server):
    released = threading.Event()
    server.reply = lambda request: released.wait() and build_boxed_completion(0)
    server.handle_error = lambda *args: None
    with pytest.raises(UserError, match="timed out"):
        evaluate_with_mock_server(limit=1, timeout=0.5, retries=1)
    released.set()
    assert len(server.requests) == 2
    assert evaluate_with_mock_server(limit=1, seed=1)["accuracy"] == 1, (
        "the settings of a directory without samples may change"
    )


def test_evaluate_raises_for_unreachable_server(evaluate_with_mock_server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"cannot be reached|timed out"):
            evaluate_with_mock_server(server=f"http://127.0.0.1:{unused.getsockname()[1]}", retries=0, timeout=2)


def test_openai_credentials_are_not_sent_to_other_servers(server, evaluate_with_mock_server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "dummy-ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: dummy-ambient\napi-key: dummy-ambient")
    monkeypatch.setenv("RLMECH_API_KEY", "dummy-expected")
    evaluate_with_mock_server(limit=1)
    assert not any("dummy-ambient" in str(headers) for headers in server.headers)
    assert server.headers[-1]["Authorization"] == "Bearer dummy-expected"


def test_credentials_are_redacted_from_files_and_errors(server, evaluate_with_mock_server, tmp_path, monkeypatch):
    monkeypatch.setenv("RLMECH_API_KEY", "dummy-key")
    url = server.url.replace("//", "//me:dummy-password@") + "?token=dummy-token"
    evaluate_with_mock_server(limit=1, server=url)
    assert server.headers[-1]["Authorization"] == "Basic " + base64.b64encode(b"me:dummy-password").decode()
    assert not any(b"dummy-" in path.read_bytes() for path in (tmp_path / "out").iterdir())
    settings = EvalSettings(benchmarks="gsm8k", server=url)
    assert "dummy-" not in f"{settings!r} {settings.model_dump()}"

    server.reply_to_preflight = lambda request: (403, {"error": "dummy-key dummy-password dummy-token"})
    with pytest.raises(UserError, match=r"403.*\*\*\*") as error:
        evaluate_with_mock_server(server=url)
    assert "dummy-" not in str(error.value)


def test_request_omits_max_tokens_above_context_length(server, evaluate_with_mock_server):
    server.model_entries = [{"id": "scripted", "max_model_len": 4096}]
    assert evaluate_with_mock_server(limit=1)["settings"]["max_tokens"] == 4096
    assert "max_tokens" not in server.requests[0]
    assert server.requests[0]["top_k"] == -1


def test_request_omits_extra_fields_that_server_rejects(server, evaluate_with_mock_server):
    server.reply_to_preflight = lambda request: (
        (400, {}) if {"top_k", "generation_config"} & set(request) else build_completion("Hi")
    )
    assert evaluate_with_mock_server(limit=1)["settings"]["server_options"] == {}
