from collections import Counter

import pytest

from rlmech.config.benchmarks import BENCHMARKS
from rlmech.data.writers import write_rows
from rlmech.errors import UserError
from rlmech.evaluation.benchmarks import load_benchmark
from tests.helpers.mock_server import build_completion, read_jsonl

GPQA = BENCHMARKS["gpqa_diamond"]


def build_gpqa_rows(count):
    return [
        {
            "Pre-Revision Question": "A draft",
            "Question": f"Which glorp is number {n}?",
            "Correct Answer": "The right glorp\n",
            "Incorrect Answer 1": "None",
            "Incorrect Answer 2": "025",
            "Incorrect Answer 3": "NA",
            "High-level domain": "Physics",
        }
        for n in range(count)
    ]


def write_hub_dataset(path, files):
    """Write {(config, split, file name): rows} with a dataset card, as on the Hub."""
    dataset_card = "---\nconfigs:\n"
    for (config, split, name), rows in files.items():
        write_rows(path / name, rows)
        dataset_card += f"- config_name: {config}\n  data_files:\n  - split: {split}\n    path: {name}\n"
    (path / "README.md").write_text(dataset_card + "---\n")
    return str(path)


@pytest.fixture
def gpqa_directory(tmp_path):
    files = {
        (name, "train", f"{name}.csv"): build_gpqa_rows(n) for name, n in [("gpqa_main", 448), ("gpqa_diamond", 198)]
    }
    return write_hub_dataset(tmp_path / "gpqa", files)


def test_gpqa_answer_letters_are_uniformly_distributed(gpqa_directory):
    problems = load_benchmark(BENCHMARKS["gpqa_main"], gpqa_directory).problems
    assert len(problems) == 448
    assert all(f"{problem.answer}) The right glorp" in problem.prompt for problem in problems)
    answer_counts = Counter(problem.answer for problem in problems)
    assert [answer_counts[letter] / 448 for letter in "ABCD"] == pytest.approx([0.25] * 4, abs=0.06)


def test_gpqa_option_order_is_deterministic(gpqa_directory):
    (problem,) = load_benchmark(GPQA, f"{gpqa_directory}/gpqa_diamond.csv", limit=1).problems
    assert problem.prompt == "Which glorp is number 0?\n\nA) The right glorp\nB) NA\nC) 025\nD) None"


def test_gpqa_extracts_letter_after_think_block_and_stores_no_question(
    server, evaluate_with_mock_server, gpqa_directory, tmp_path
):
    server.reply = lambda request: build_completion("<think>\\boxed{C}</think>\\boxed{B}. A fine question.")
    summary = evaluate_with_mock_server(benchmarks="gpqa_diamond", data=gpqa_directory, samples=1, limit=20)
    samples = read_jsonl(tmp_path / "out/samples.jsonl")
    assert {sample["extracted_answer"] for sample in samples} == {"B"}
    assert summary["accuracy"] == sum(sample["answer"] == "B" for sample in samples) / 20
    assert list(summary["by_subject"]) == ["Physics"]
    assert not any(b"glorp" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_gpqa_error_includes_access_hint_when_gated(monkeypatch):
    import datasets

    def raise_gated_error(*args):
        raise datasets.exceptions.DatasetNotFoundError("gated")

    monkeypatch.setattr(datasets, "load_dataset_builder", raise_gated_error)
    with pytest.raises(UserError, match=r"Accept its terms.*hf auth login"):
        load_benchmark(GPQA, GPQA.hub_id)


def test_gpqa_error_omits_access_hint_when_offline(monkeypatch, tmp_path):
    def raise_connection_error(*args):
        raise ConnectionError("Couldn't reach the Hub (OfflineModeIsEnabled)")

    monkeypatch.setattr("datasets.load_dataset_builder", raise_connection_error)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="OfflineModeIsEnabled") as error:
        load_benchmark(GPQA, GPQA.hub_id)
    assert "gated" not in str(error.value)


def test_gsm8k_loads_default_config_and_split(tmp_path):
    files = {
        ("socratic", "test", "socratic/test-0.parquet"): [{"question": "Other", "answer": "#### 1"}],
        ("main", "test", "main/test-0.parquet"): [{"question": "Eggs?", "answer": "9 * 2 = <<9*2=18>>18\n#### 18"}],
    }
    (problem,) = load_benchmark(BENCHMARKS["gsm8k"], write_hub_dataset(tmp_path, files)).problems
    assert (problem.prompt, problem.answer) == ("Eggs?", "18")


def test_load_benchmark_limit_counts_distinct_problems(tmp_path):
    prompts = ["Say 1", "say  1", "Say 1", "Say 2", "Say 3"]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "answer": 1} for prompt in prompts])
    problem_set = load_benchmark(BENCHMARKS["custom"], str(tmp_path / "rows.jsonl"), limit=2)
    assert ([problem.prompt for problem in problem_set.problems], problem_set.repeated_count) == (["Say 1", "Say 2"], 2)
