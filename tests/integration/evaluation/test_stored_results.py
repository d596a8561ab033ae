import json
import re
import shutil

import pytest

from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.evaluation import compare
from rlmech.grading import GRADER_VERSION
from rlmech.utils.hashing import hash_json
from tests.helpers.mock_server import read_jsonl, run_command

ROWS = [
    {"prompt": "Say 1", "answer": "1"},
    {"prompt": "Say 1", "answer": "1"},
    {"prompt": "Say 2", "answer": "2"},
    {"prompt": "Say 3", "answer": "proof"},
]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.json*")}


@pytest.fixture
def format_1_directory(evaluate_with_mock_server, tmp_path):
    """An evaluation of `ROWS` as format 1 stored it: every row is a problem, and the old grader failed each sample."""
    write_rows(tmp_path / "rows.jsonl", ROWS)
    summary = evaluate_with_mock_server("current", data=str(tmp_path / "rows.jsonl"))
    ids = [hash_json([row["prompt"], row["answer"]]) + ("-2" if index == 1 else "") for index, row in enumerate(ROWS)]
    new_keys = ("grader_version", "chat_template_kwargs", "stop_strings")
    settings = {key: value for key, value in summary["settings"].items() if key not in new_keys}
    settings["problems"] = hash_json([sorted(ids)])
    common = {"benchmark": "custom", "sample": 0, "truncated": False, "tokens": 3, "subject": None, "level": None}
    common |= {"extracted_answer": None, "correct": False, "timed_out": False}
    samples = [
        common | row | {"problem": problem_id, "response": f"\\boxed{{{row['answer']}}}"}
        for problem_id, row in zip(ids, ROWS, strict=True)
    ]
    directory = tmp_path / "out"
    write_rows(directory / "samples.jsonl", samples)
    (directory / "evaluation.json").write_text(json.dumps({"format": 1, "benchmarks": {"custom": settings}}))
    old_summary = {"accuracy": 0, "interval": [0, 0.49], "unreadable": 0, "settings": settings, "format": 1}
    (directory / "summary.json").write_text(json.dumps({"custom": old_summary}))
    return directory


@pytest.mark.parametrize("benchmark_name", ["custom", "gsm8k"], ids=["same_benchmark", "other_benchmark"])
def test_eval_regrades_format_1_samples(
    server, evaluate_with_mock_server, format_1_directory, tmp_path, benchmark_name
):
    server.requests.clear()
    evaluate_with_mock_server(benchmarks=benchmark_name, data=str(tmp_path / "rows.jsonl"), reuse_samples=True)

    summary = json.loads((format_1_directory / "summary.json").read_text())["custom"]
    assert [summary[key] for key in ("accuracy", "problems", "repeated", "unreadable")] == [1, 2, 1, 1]
    assert summary["settings"]["grader_version"] == GRADER_VERSION
    assert len(server.requests) == (0 if benchmark_name == "custom" else 2)
    assert [sample["answer"] for sample in read_jsonl(format_1_directory / "excluded_samples.jsonl")] == ["1", "proof"]
    assert compare(format_1_directory, tmp_path / "current")["custom"]["difference"] == 0


def test_eval_resumes_interrupted_format_1_evaluation(server, evaluate_with_mock_server, format_1_directory, tmp_path):
    write_rows(format_1_directory / "progress/custom.0.jsonl", read_jsonl(format_1_directory / "samples.jsonl")[:2])
    for name in ("samples.jsonl", "summary.json"):
        (format_1_directory / name).unlink()
    server.requests.clear()

    assert evaluate_with_mock_server(data=str(tmp_path / "rows.jsonl"), reuse_samples=True)["problems"] == 2
    assert len(server.requests) == 1


def test_eval_rejects_other_problems_for_format_1_evaluation(evaluate_with_mock_server, format_1_directory):
    files = read_files(format_1_directory)
    with pytest.raises(UserError, match="problems"):
        evaluate_with_mock_server(reuse_samples=True)
    assert read_files(format_1_directory) == files


def test_compare_regrades_read_only_format_1_evaluation(format_1_directory, tmp_path):
    files = read_files(format_1_directory)
    format_1_directory.chmod(0o555)
    result = json.loads(run_command("compare", tmp_path / "current", format_1_directory, "--json"))["custom"]
    format_1_directory.chmod(0o755)

    assert (result["b"]["accuracy"], result["problems"], result["settings_that_differ"]) == (1, 2, {})
    assert read_files(format_1_directory) == files


@pytest.mark.parametrize("kept_line_count", [0, 4, 6, 7])
def test_compare_rejects_samples_file_with_missing_lines(evaluate_with_mock_server, tmp_path, kept_line_count):
    evaluate_with_mock_server("a", limit=2, samples=2)
    evaluate_with_mock_server("a", limit=2, samples=2, benchmarks="gsm8k")
    write_rows(tmp_path / "a/samples.jsonl", read_jsonl(tmp_path / "a/samples.jsonl")[:kept_line_count])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(UserError, match=r"a/samples\.jsonl is damaged"):
        compare(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("name", ["evaluation.json", "summary.json", "samples.jsonl"])
@pytest.mark.parametrize("content", ['{"custom": {"acc', '{"custom": {}}\n', "[1]\n"])
def test_eval_and_compare_report_path_of_damaged_file(evaluate_with_mock_server, tmp_path, name, content):
    evaluate_with_mock_server(limit=1)
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(UserError, match=re.escape(f"{name} is damaged")):
        compare(tmp_path / "out", tmp_path / "out")
    with pytest.raises(UserError, match=re.escape(f"{name} is damaged")):
        evaluate_with_mock_server(limit=1, reuse_samples=True)
