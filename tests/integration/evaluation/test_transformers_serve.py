import os
import socket
import subprocess
import sys
import time

import pytest

from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from tests.helpers.mock_server import read_jsonl


@pytest.fixture(scope="module")
def transformers_server_url(greedy_default_model, tmp_path_factory):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    log_path = tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", greedy_default_model, "--device", "cpu"]
    with log_path.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=output,
            stderr=output,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
    try:
        for _ in range(1500):
            assert process.poll() is None, log_path.read_text()
            if "Uvicorn running" in log_path.read_text():
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def test_evaluate_samples_from_transformers_serve_and_reports_its_errors(
    evaluate_with_mock_server, transformers_server_url, greedy_default_model, tmp_path
):
    server_options = {"server": transformers_server_url, "model": greedy_default_model, "limit": 2, "instruction": ""}
    summary = evaluate_with_mock_server(**server_options, samples=3, max_tokens=8)
    assert (summary["problems"], summary["samples"]) == (2, 3)
    assert len({sample["response"] for sample in read_jsonl(tmp_path / "out/samples.jsonl")}) > 2, "sampled greedily"

    prefill = [{"role": "user", "content": "Say 1"}, {"role": "assistant", "content": "<think>Well"}]
    write_rows(tmp_path / "prefill.jsonl", [{"prompt": prefill, "answer": 1}])
    greedy_options = {"data": str(tmp_path / "prefill.jsonl"), "temperature": 0, "max_tokens": 4, "dtype": "float32"}
    evaluate_with_mock_server("prefill", **server_options, **greedy_options)
    evaluate_with_mock_server("local prefill", **server_options | {"server": None}, **greedy_options)
    assert read_jsonl(tmp_path / "prefill/samples.jsonl") == read_jsonl(tmp_path / "local prefill/samples.jsonl")

    assert (
        8 < evaluate_with_mock_server("uncapped", **server_options | {"limit": 1}, temperature=0)["mean_tokens"] < 512
    )
    with pytest.raises(UserError, match="pinned"):
        evaluate_with_mock_server("wrong model", **server_options | {"model": "other"})
    with pytest.raises(UserError, match="Prompt 1 is too long"):
        evaluate_with_mock_server("too long", **server_options | {"instruction": "long " * 200})
    with pytest.raises(UserError, match="timed out"):
        evaluate_with_mock_server("timeout", **server_options, timeout=0.001, retries=1)
