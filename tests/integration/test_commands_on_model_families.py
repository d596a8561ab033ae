"""Evaluation and detection on a hybrid and on a mixture-of-experts model."""

import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.detection import (
    FitSettings,
    PruneSettings,
    fit_detector,
    prune_file,
    run_detector,
    score_file,
)
from rlmech.detection.commands.score import SCORE_COLUMNS
from rlmech.errors import UserError
from rlmech.evaluation import EvalSettings, evaluate
from tests.helpers.labeled_rows import build_labeled_rows, read_jsonl, write_jsonl
from tests.helpers.tiny_models import save_model

HYBRID = "qwen3_5_text"
MIXTURE_OF_EXPERTS = "qwen3_moe"
ATTENTION_COLUMNS = {"attention_score", "attended_steps", "attended_weights", "attention_entropy"}


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    return {family: save_model(tmp_path_factory.mktemp(family), family) for family in (HYBRID, MIXTURE_OF_EXPERTS)}


@pytest.fixture
def labeled_path(tmp_path):
    return write_jsonl(tmp_path / "labeled.jsonl", build_labeled_rows(40))


@pytest.mark.parametrize("family", [HYBRID, MIXTURE_OF_EXPERTS])
def test_evaluation_samples_do_not_depend_on_the_backend(family, model_paths, tmp_path):
    options = {"benchmarks": "custom", "data": "builtin:word-problems", "limit": 2, "samples": 2, "max_tokens": 6}
    samples = []
    for backend in ("auto", "transformers"):
        evaluate(model_paths[family], EvalSettings(**options, dtype="float32", backend=backend), tmp_path / backend)
        samples.append(read_jsonl(tmp_path / backend / "samples.jsonl"))

    assert len({sample["response"] for sample in samples[0]}) == 4
    assert samples[0] == samples[1]


@pytest.mark.parametrize(("family", "null_columns"), [(HYBRID, ATTENTION_COLUMNS), (MIXTURE_OF_EXPERTS, set())])
def test_score_writes_null_only_for_unsupported_signals(family, null_columns, model_paths, tmp_path, caplog):
    response = "\n\n".join(f"Step {index}" for index in range(9))
    input_path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Q", "response": response}] * 2)
    score_file(input_path, model_paths[family], tmp_path / "out.jsonl")
    row = read_jsonl(tmp_path / "out.jsonl")[0]

    assert {name for name in SCORE_COLUMNS if row[name] is None} == null_columns
    assert sum("HeadEntropy" in message for message in caplog.messages) == bool(null_columns)
    arguments = ["view", str(tmp_path / "out.jsonl"), "--out", str(tmp_path / "view.html")]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize("family", [HYBRID, MIXTURE_OF_EXPERTS])
def test_detector_fits_runs_and_prunes(family, model_paths, labeled_path, tmp_path, few_resamples):
    directory = tmp_path / "detector"
    summary = fit_detector(labeled_path, model_paths[family], directory, FitSettings(fpr=0.2))
    input_path = write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(10, seed=1))
    counts = run_detector(input_path, directory, tmp_path / "out.jsonl", backend="transformers")
    prune_summary = prune_file(input_path, [directory], tmp_path / "pruned", PruneSettings(fpr=0.2, verify=2))

    assert summary["better_than_chance"]
    assert {"rhd", "halluprune"} & summary["baselines"].keys() == (set() if family == HYBRID else {"rhd", "halluprune"})
    assert prune_summary["removed"] == counts["flagged"] >= 4


@pytest.mark.parametrize(("method", "signal_name"), [("rhd", "StepAttention"), ("halluprune", "HeadEntropy")])
def test_fit_rejects_an_attention_method_on_a_hybrid_model(method, signal_name, model_paths, labeled_path, tmp_path):
    with pytest.raises(UserError, match=f"--method {method} is not available.*{signal_name}"):
        fit_detector(labeled_path, model_paths[HYBRID], tmp_path / "detector", FitSettings(method=method))
