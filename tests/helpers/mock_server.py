"""A mock OpenAI-compatible server, and fixtures that evaluate it."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.data.writers import write_rows
from rlmech.evaluation import EvalSettings, evaluate


def build_completion(text, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text, **message}}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 3}}


def parse_expected_answer(request):
    """Return the correct answer to a `request` for one of the problems of `number_problems_path`."""
    return int(request["messages"][-1]["content"].split()[1])


def build_boxed_completion(answer):
    return build_completion(f"\\boxed{{{answer}}}")


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class MockRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(200, {"data": self.server.model_entries})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        if request.get("max_tokens", request.get("max_completion_tokens")) == 1:
            self.send_json(*self.server.reply_to_preflight(request))
        else:
            self.server.requests.append(request)
            self.send_json(*self.server.reply(request))

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


class MockServer(ThreadingHTTPServer):
    """Serves the OpenAI protocol on loopback.

    A test sets `reply`, which maps a request to a status and a body. `reply_to_preflight` handles one-token requests.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.headers = []
        self.model_entries = []
        self.reply_to_preflight = lambda request: build_completion("Hi")
        self.reply = lambda request: build_boxed_completion(parse_expected_answer(request))


@pytest.fixture
def server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def number_problems_path(tmp_path):
    rows = [
        {"Problem": f"Say {number}", "answer": number, "Subject": "odd" if number % 2 else "even", "level": number % 3}
        for number in range(30)
    ]
    write_rows(tmp_path / "numbers.jsonl", rows)
    return str(tmp_path / "numbers.jsonl")


@pytest.fixture
def evaluate_with_mock_server(server, number_problems_path, tmp_path):
    """A function that evaluates the mock server into `tmp_path / out`, and returns the benchmark's summary."""

    def run_evaluation(out="out", model="scripted", **settings):
        defaults = {"benchmarks": "custom", "data": number_problems_path, "server": server.url, "batch_size": 4}
        (summary,) = evaluate(model, EvalSettings(**defaults | settings), tmp_path / out).values()
        return summary

    return run_evaluation


@pytest.fixture(scope="session")
def greedy_default_model(tiny_model, tmp_path_factory):
    """A model whose own sampling defaults would make every sample the same."""
    directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("greedy") / "model")
    config_path = directory / "generation_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"do_sample": True, "top_k": 1}))
    return str(directory)
