"""Format-1 artifacts (commit b5ee596) load and resume, both in their original directory and after a move."""

import json
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.errors import UserError

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format_1" / "project.tar.xz"
ORIGINAL_DIRECTORY = "/srv/project"
EVAL_OPTIONS = "--benchmark custom --data problems.jsonl --limit 4 --samples 2 --max-tokens 6 --dtype float32"


@pytest.fixture(params=["in_place", "moved"], autouse=True)
def project_directory(request, tmp_path, monkeypatch):
    """The extracted project. For `in_place`, its stored absolute paths name the directory that it is now in."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "project"
    if request.param == "in_place":
        for path in [*directory.rglob("*.json"), *directory.rglob("*.yaml")]:
            if path.name != "probe.json":  # runs hold a hash of this file
                path.write_text(path.read_text().replace(ORIGINAL_DIRECTORY, str(directory)))
    monkeypatch.chdir(directory)
    return directory


def run_command(command_line):
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_column(path, column):
    return [json.loads(line)[column] for line in Path(path).read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["lora", "full"])
def test_resumed_run_matches_format_1_rollouts(name):
    run_command(f"train {name}.yaml trainer.max_steps=3")

    actual, expected = f"runs/{name}/rollouts/step-000003.jsonl", f"expected-{name}-step-3.jsonl"
    assert read_column(f"runs/{name}/metrics.jsonl", "step") == [1, 2, 3]
    assert read_column(actual, "response") == read_column(expected, "response")
    advantage_pairs = zip(*(read_column(path, "token_advantages") for path in (actual, expected)), strict=True)
    for actual_advantages, expected_advantages in advantage_pairs:
        assert actual_advantages == pytest.approx(expected_advantages, abs=1e-3)


def test_eval_of_run_matches_format_1_samples():
    run_command(f"eval runs/lora {EVAL_OPTIONS} --out evals/again")

    assert read_column("evals/again/samples.jsonl", "response") == read_column("evals/lora/samples.jsonl", "response")


def test_evaluation_resumes_without_resampling():
    samples_path = Path("evals/lora/samples.jsonl")
    samples = [json.loads(line) for line in samples_path.read_bytes().splitlines()]
    samples[0] |= {"response": f"\\boxed{{{samples[0]['answer']}}}", "truncated": False}
    samples_path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))

    run_command(f"eval runs/lora {EVAL_OPTIONS} --out evals/lora")

    assert read_column(samples_path, "response") == [sample["response"] for sample in samples]
    assert read_json("evals/lora/summary.json")["custom"]["accuracy"] == 1 / 8


def test_compare_reads_format_1_evaluations():
    comparison = json.loads(run_command("compare evals/base evals/lora --json"))["custom"]

    assert (comparison["problems"], comparison["difference"], comparison["same_weights"]) == (4, 0, False)


@pytest.mark.parametrize("path", ["runs/lora", "evals/lora", "risks.jsonl"])
def test_viewer_loads_format_1_results(path):
    run_command(f"view {path} --out page.html")

    assert ("Q0-0" if path == "risks.jsonl" else "What is") in Path("page.html").read_text()


def test_detector_risks_match_format_1_risks():
    run_command("detect run labeled.jsonl --detector detector --out again.jsonl")

    assert read_column("again.jsonl", "risk") == pytest.approx(read_column("risks.jsonl", "risk"), abs=1e-4)
    assert read_column("again.jsonl", "flagged") == read_column("risks.jsonl", "flagged")


def test_rlfr_run_loads_without_rerunning_a_stage():
    def read_durations():
        return {path.name: read_json(path)["seconds"] for path in Path("runs/rlfr/stages").glob("*.json")}

    expected_summary, expected_durations = read_json("runs/rlfr/summary.json"), read_durations()

    run_command("rlfr run rlfr.yaml")

    summary = read_json("runs/rlfr/summary.json")
    assert read_durations() == expected_durations
    for key in ("labels", "probes", "reduction", "word_problems"):
        assert summary[key] == expected_summary[key]


def test_rlfr_run_resumes_training_and_generates():
    run_command("rlfr train rlfr.yaml trainer.max_steps=3")
    output = run_command("generate runs/rlfr State --probes runs/rlfr/probes --json")

    assert read_column("runs/rlfr/train/metrics.jsonl", "step") == [1, 2, 3]
    assert json.loads(output)["response"]


def test_eval_reports_path_of_truncated_run_config():
    config_path = Path("runs/lora/config.yaml")
    config_path.write_text(config_path.read_text().partition("trainer:")[0])

    with pytest.raises(UserError, match=r"config\.yaml is damaged"):
        run_command(f"eval runs/lora {EVAL_OPTIONS} --out evals/again")


def test_run_resumes_with_truncated_rollouts_and_evaluates_with_damaged_metadata():
    Path("runs/lora/rollouts/step-000001.jsonl").write_text('{"group": 0, "pro')
    run_command("train lora.yaml trainer.max_steps=3")
    Path("runs/lora/final/rlmech_model.json").write_text('{"kind": ')
    run_command(f"eval runs/lora {EVAL_OPTIONS} --out evals/again")

    assert read_json("evals/again/evaluation.json")["benchmarks"]["custom"]["model"] == "runs/lora/checkpoint-3"
