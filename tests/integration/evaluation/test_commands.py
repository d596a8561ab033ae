import json

import pytest

from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.evaluation import grade_file
from tests.helpers.mock_server import build_completion, read_jsonl, run_command


def test_eval_and_compare_print_tables_and_write_plot(server, tmp_path):
    write_rows(tmp_path / "a.csv", [{"q": "Say 1", "answer": "1", "subject": "[red]:smile:\x1b[2J"}])
    common_options = [
        "--benchmark",
        "custom",
        "--data",
        tmp_path / "a.csv",
        "--columns",
        "prompt=q",
        "--server",
        server.url,
    ]
    table = run_command("eval", "a", *common_options, "--out", tmp_path / "a", "--samples", 2)
    assert "majority vote" in table
    assert "[red]:smile:\\x1b[2J" in table
    assert (
        json.loads(run_command("eval", "b", *common_options, "--out", tmp_path / "b", "--json"))["custom"]["accuracy"]
        == 1
    )

    comparison = run_command("compare", tmp_path / "a", tmp_path / "b")
    assert "no clear difference" in comparison
    assert "samples is 2 in A and 1 in B" in comparison
    assert (tmp_path / "b/versus-a.png").exists()


def test_eval_accepts_several_benchmarks_after_one_flag(monkeypatch):
    received_settings = []
    monkeypatch.setattr(
        "rlmech.evaluation.evaluate", lambda model, settings, out: received_settings.append(settings) or {}
    )
    run_command("eval", "model", "--benchmark", "math500", "aime2024", "GSM8K", "--out", "unused", "--temperature", 0)
    assert (received_settings[0].benchmarks, received_settings[0].temperature) == (["math500", "aime2024", "gsm8k"], 0)


@pytest.mark.parametrize(
    "arguments",
    [
        "--benchmark math500 aime2024 gsm8k my/model",
        "--benchmark math500 aime2024,gsm8k my/model",
        "--benchmark math500 my/model --benchmark aime2024 gsm8k",
    ],
)
def test_eval_finds_model_after_benchmarks(monkeypatch, arguments):
    calls = []
    monkeypatch.setattr(
        "rlmech.evaluation.evaluate", lambda model, settings, out: calls.append((model, settings)) or {}
    )
    run_command("eval", *arguments.split(), "--out", "unused")
    assert (calls[0][0], calls[0][1].benchmarks) == ("my/model", ["math500", "aime2024", "gsm8k"])


def test_eval_rejects_missing_model():
    with pytest.raises(UserError, match="MODEL argument is missing"):
        run_command("eval", "--benchmark", "math500", "aime2024", "--out", "unused")


def test_eval_counts_repeated_problems_once(server, tmp_path):
    write_rows(tmp_path / "repeated.jsonl", [{"prompt": f"Say {n % 4}", "answer": 9} for n in range(64)])
    options = ["--benchmark=custom", f"--data={tmp_path / 'repeated.jsonl'}", f"--server={server.url}"]
    output = run_command("eval", "scripted", *options, f"--out={tmp_path / 'out'}")
    assert "0.0 (0.0 to 49.0)" in output
    assert "60 rows were dropped" in output
    assert len(server.requests) == 4


def test_eval_and_grade_agree_on_letter_golds_and_copied_questions(server, evaluate_with_mock_server, tmp_path):
    rows = [
        {"prompt": "Which option?", "answer": "H", "response": "The answer is (H)."},
        {"prompt": "What is 2^{10}?", "answer": "1024", "response": "\\boxed{2^{10}}"},
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    responses = {row["prompt"]: row["response"] for row in rows}
    server.reply = lambda request: build_completion(responses[request["messages"][0]["content"]])

    evaluate_with_mock_server(data=str(tmp_path / "rows.jsonl"), instruction="")
    grade_file(tmp_path / "rows.jsonl", tmp_path / "graded.jsonl")

    for path in (tmp_path / "out/samples.jsonl", tmp_path / "graded.jsonl"):
        assert [row["correct"] for row in read_jsonl(path)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("math5000", "Did you mean 'math500'"),
        ("gsm8k aime-2024", "Did you mean 'aime2024'"),
        ("gsm8k --chat-template-kwargs enable_thinking=false", "must be a mapping"),
        ("gsm8k --chat-template-kwargs {enable_thinking:false}", "must be a mapping"),
        ("custom", "has no default data source"),
        ("gsm8k math500 --data a.csv", "is a single source"),
        ("gsm8k --samples 0", "--samples: "),
        ("gsm8k --top-p 2", "--top-p: "),
        ("gsm8k --checkpoints some", "--checkpoints: "),
        ("gsm8k --server nonsense", "must be an HTTP or HTTPS base URL"),
        ("gsm8k --columns prompt", "NAME=YOUR_COLUMN"),
        ("gsm8k --data absent.csv", "does not exist"),
    ],
)
def test_eval_rejects_invalid_options_before_writing_output(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        run_command("eval", "model", "--out", tmp_path / "out", "--benchmark", *arguments.split())
    assert not (tmp_path / "out").exists()


def test_grade_preserves_all_rows_and_columns(tmp_path):
    rows = [
        {"id": 1, "Completion": "\\boxed{25}", "ANSWER": "025"},
        {"id": 2, "steps": ["Halve it.", "\\boxed{0.3}"], "answer": "1/2"},
        {"id": 3, "messages": [{"role": "assistant", "content": "\\boxed{2}"}], "answer": 2},
        {"id": 4, "response": "", "answer": "1"},
        {"id": 5, "response": "\\boxed{1}", "answer": ""},
        {"id": 6, "response": None, "answer": "1"},
        {"id": 7, "response": "So far the answer is 1", "answer": "1", "truncated": "TRUE"},
    ]
    write_rows(tmp_path / "in.jsonl", rows)
    assert (
        run_command("grade", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl")
        == "2 correct, 3 wrong, 2 ungraded\n"
    )
    graded = read_jsonl(tmp_path / "out.jsonl")
    assert [list(row.items())[:-3] for row in graded] == [list(row.items()) for row in rows]
    assert [row["correct"] for row in graded] == [True, False, True, False, None, None, False]
    assert [row["grade_note"] for row in graded[4:6]] == ["the gold answer is blank", "the response is missing"]


def test_grade_file_rejects_overwriting_input_file_or_column(tmp_path):
    input_path = tmp_path / "in.csv"
    output_path = tmp_path / "out.jsonl"
    write_rows(input_path, [{"response": "\\boxed{1}", "answer": "1", "Correct": "mine"}])
    output_path.write_text("earlier")
    with pytest.raises(UserError, match="is the input"):
        grade_file(input_path, input_path)
    with pytest.raises(UserError, match="'Correct' would be overwritten"):
        grade_file(input_path, output_path)
    assert output_path.read_text() == "earlier"
    grade_file(input_path, output_path, prefix="new_")
    assert (read_jsonl(output_path)[0]["Correct"], read_jsonl(output_path)[0]["new_correct"]) == ("mine", True)
