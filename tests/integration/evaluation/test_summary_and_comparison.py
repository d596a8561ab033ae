import json
import random
from pathlib import Path

import pytest

from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.evaluation import compare
from rlmech.storage.locks import lock_directory
from tests.helpers.mock_server import build_boxed_completion, build_completion, parse_expected_answer, read_jsonl


@pytest.mark.parametrize("samples", [1, 8, 64])
def test_pass_at_1_is_independent_of_sample_count(server, evaluate_with_mock_server, samples):
    server.reply = lambda request: build_boxed_completion(
        parse_expected_answer(request) + random.Random(request["seed"]).randrange(2)
    )
    summary = evaluate_with_mock_server(samples=samples, limit=30 if samples < 64 else 6)
    assert summary["accuracy"] == pytest.approx(0.5, abs=1.5 / len(server.requests) ** 0.5)
    assert summary["samples"] == samples
    assert summary["pass_at_k"]["1"]["accuracy"] == pytest.approx(summary["accuracy"])


def test_interval_is_unchanged_by_identical_samples(server, evaluate_with_mock_server):
    server.reply = lambda request: build_boxed_completion(parse_expected_answer(request) // 2 * 2)
    single_sample, repeated_samples = evaluate_with_mock_server("once"), evaluate_with_mock_server("often", samples=8)
    assert single_sample["interval"] == repeated_samples["interval"]
    assert (repeated_samples["accuracy"], repeated_samples["problems"]) == (0.5, 30)
    assert {name: metrics["accuracy"] for name, metrics in repeated_samples["by_subject"].items()} == {
        "even": 1,
        "odd": 0,
    }
    assert {name: metrics["problems"] for name, metrics in repeated_samples["by_level"].items()} == {
        "0": 10,
        "1": 10,
        "2": 10,
    }


def test_summary_reports_truncated_and_unanswered_rates(server, evaluate_with_mock_server, tmp_path):
    replies = [
        build_boxed_completion(0),
        build_completion("No idea"),
        build_completion(None, "length", reasoning_content="\\boxed{2}"),
        build_boxed_completion(9),
    ]
    server.reply = lambda request: replies[parse_expected_answer(request)]
    summary = evaluate_with_mock_server(limit=4)
    assert (summary["accuracy"], summary["truncated"], summary["unanswered"]) == (0.25, 0.25, 0.5)
    assert json.loads((tmp_path / "out/summary.json").read_text()) == {"custom": summary}
    assert [sample["correct"] for sample in read_jsonl(tmp_path / "out/samples.jsonl")] == [True, False, False, False]


def test_eval_counts_unreadable_golds_and_repeated_problems(evaluate_with_mock_server, tmp_path):
    write_rows(tmp_path / "a.csv", [{"prompt": "Say 1", "answer": answer} for answer in ("1", "1", "")])
    summary = evaluate_with_mock_server(data=str(tmp_path / "a.csv"))
    assert (summary["accuracy"], summary["problems"], summary["unreadable"], summary["repeated"]) == (1, 1, 1, 1)


def test_default_settings_match_benchmark_protocol(server, evaluate_with_mock_server):
    settings = evaluate_with_mock_server(benchmarks="math500", limit=1)["settings"]
    assert [settings[key] for key in ("samples", "temperature", "top_p", "max_tokens")] == [4, 0.6, 0.95, 32768]
    (message,) = server.requests[0]["messages"]
    assert "\\boxed{}" in message["content"]
    assert len({request["seed"] for request in server.requests}) == 4


@pytest.mark.parametrize("change", [{"seed": 1}, {"max_tokens": 9}, {"instruction": "Now"}, {"model": "other"}])
def test_evaluate_rejects_changed_setting_and_reports_its_key(evaluate_with_mock_server, tmp_path, change):
    evaluate_with_mock_server(limit=2)
    original_files = {path: path.read_bytes() for path in (tmp_path / "out").glob("*.json*")}
    with pytest.raises(UserError, match=next(iter(change)).replace("model", "weights")):
        evaluate_with_mock_server(limit=2, **change)
    assert original_files == {path: path.read_bytes() for path in original_files}


def test_evaluate_rejects_changed_problems(evaluate_with_mock_server, number_problems_path):
    evaluate_with_mock_server(limit=1)
    write_rows(Path(number_problems_path), [{"prompt": "Say 7", "answer": 7}])
    with pytest.raises(UserError, match="problems"):
        evaluate_with_mock_server(limit=1)


def test_evaluate_adds_benchmark_to_directory_of_same_model(evaluate_with_mock_server, tmp_path):
    evaluate_with_mock_server(limit=2)
    evaluate_with_mock_server(benchmarks="gsm8k", limit=3)
    assert list(json.loads((tmp_path / "out/summary.json").read_text())) == ["custom", "gsm8k"]
    assert len(read_jsonl(tmp_path / "out/samples.jsonl")) == 5
    with pytest.raises(UserError, match="weights"):
        evaluate_with_mock_server(benchmarks="math500", model="other")


def test_evaluate_rejects_directory_with_other_results(evaluate_with_mock_server, tmp_path):
    (tmp_path / "summary.json").write_text("a training run's")
    with pytest.raises(UserError, match="other than a single evaluation"):
        evaluate_with_mock_server(".")
    (tmp_path / "evaluation.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        evaluate_with_mock_server(".")


def test_evaluate_rejects_locked_directory(evaluate_with_mock_server, tmp_path):
    with lock_directory(tmp_path / "out"), pytest.raises(UserError, match="Another process"):
        evaluate_with_mock_server()


def test_compare_pairs_by_problem(server, evaluate_with_mock_server, number_problems_path, tmp_path):
    def answer_correctly_below(bound):
        server.reply = lambda request: build_boxed_completion(
            parse_expected_answer(request) if parse_expected_answer(request) < bound else -1
        )

    write_rows(tmp_path / "reversed.csv", read_jsonl(tmp_path / "numbers.jsonl")[::-1])
    answer_correctly_below(10)
    evaluate_with_mock_server("a")
    answer_correctly_below(18)
    evaluate_with_mock_server("$b^$", model="b", data=str(tmp_path / "reversed.csv"), temperature=0.7)
    answer_correctly_below(11)
    evaluate_with_mock_server("c")

    result = compare(tmp_path / "a", tmp_path / "$b^$", tmp_path / "plot.png")["custom"]
    assert result["difference"] == pytest.approx(8 / 30)
    assert result["a"]["interval"][1] > result["b"]["interval"][0], "unpaired, the two would overlap"
    assert (result["verdict"], result["better_on"], result["worse_on"]) == ("B is better", 8, 0)
    assert result["settings_that_differ"] == {"temperature": (0.6, 0.7)}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert compare(tmp_path / "$b^$", tmp_path / "a")["custom"]["verdict"] == "B is worse"
    assert compare(tmp_path / "a", tmp_path / "c")["custom"]["verdict"] == "no clear difference"


def test_compare_rejects_different_problems(evaluate_with_mock_server, tmp_path):
    evaluate_with_mock_server("a", limit=3)
    evaluate_with_mock_server("b", limit=2)
    evaluate_with_mock_server("c", limit=3, benchmarks="gsm8k")
    for other, message in [
        ("b", "different problems"),
        ("c", "no benchmark in common"),
        ("d", "contains no evaluation"),
    ]:
        with pytest.raises(UserError, match=message):
            compare(tmp_path / "a", tmp_path / other)
