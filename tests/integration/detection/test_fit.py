import json
from random import Random

import numpy as np
import pytest
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.config.detection import FitSettings
from rlmech.data.responses import build_rollout_from_text
from rlmech.detection import Detector, fit_detector, run_detector
from rlmech.errors import UserError
from rlmech.models.loading import load_model
from rlmech.probes import Probe
from rlmech.signals import compute_signals
from tests.helpers.labeled_rows import build_labeled_rows, read_jsonl, write_jsonl
from tests.helpers.tiny_models import save_model


def test_fit_summary_reports_baselines_with_intervals(detectors_directory):
    summary = json.loads((detectors_directory / "auto" / "summary.json").read_text())
    assert summary["auc"] > 0.9
    assert summary["better_than_chance"]
    assert {"length", "log_probability", "entropy", "spike", "rhd", "halluprune", "probe"} <= set(summary["baselines"])
    low, high = summary["baselines"]["length"]["interval"]
    assert low < 0.5 < high
    assert summary["baselines"]["length"]["detector_gain"]["interval"][0] > 0
    assert summary["ranking"]["questions"] == summary["groups"] == 50
    assert summary["ranking"]["mc1"]["value"] > 0.9


def test_run_detector_flags_ranks_and_localizes_positive_rows(detectors_directory, tmp_path):
    rows = [*build_labeled_rows(40, seed=1), {"prompt": "Q", "response": "x" * 600}]
    counts = run_detector(
        write_jsonl(tmp_path / "in.jsonl", rows), detectors_directory / "probe", tmp_path / "out.jsonl"
    )
    *scored_rows, long_row = read_jsonl(tmp_path / "out.jsonl")
    assert counts["unscored"] == 1
    assert long_row["risk"] is None
    assert "the context length is 512" in long_row["detect_note"]
    assert np.mean([row["flagged"] == row["hallucinated"] for row in scored_rows]) >= 0.85
    assert np.mean([row["risk_rank"] == 1 + row["hallucinated"] for row in scored_rows]) >= 0.9
    true_positives = [row for row in scored_rows if row["flagged"] and row["hallucinated"]]
    assert all(
        row["response"][row["risk_spans"][0]["start"] : row["risk_spans"][0]["end"]].isupper() for row in true_positives
    )


def test_exported_probe_matches_detector_risk(detectors_directory, tiny_model, tmp_path):
    run_detector(
        write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(4, seed=1)),
        detectors_directory / "probe",
        tmp_path / "out.jsonl",
    )
    probe = Probe.load(detectors_directory / "probe")
    (model, tokenizer) = load_model(tiny_model)
    probe.validate_model(model)
    assert (probe.metadata.unit, probe.metadata.classes[0]) == ("response", "hallucinated")
    for row in read_jsonl(tmp_path / "out.jsonl"):
        rollout = build_rollout_from_text(tokenizer, row["prompt"], row["response"])
        states = probe.stack_hidden_states(compute_signals(model, [rollout], probe.get_signals())[0])
        assert probe.classify_spans(states, [(0, len(states))])[0, 0].item() == pytest.approx(row["risk"], abs=1e-4)


def test_fit_creates_step_probe_from_custom_span_labels(tiny_model, tmp_path):
    rows = build_labeled_rows(40)
    for row in rows:
        start = row["response"].index("\n\n") + 2
        row["Shouting"] = [{"start": start, "end": start + 3, "label": "loud"}] * row["hallucinated"]
    settings = FitSettings(method="probe", label="shouting", steps="paragraph")
    summary = fit_detector(write_jsonl(tmp_path / "in.jsonl", rows), tiny_model, tmp_path / "d", settings)
    assert summary["auc"] > 0.9
    assert summary["kinds_too_small"] == [""]
    assert Probe.load(tmp_path / "d").metadata.unit == "step"
    assert run_detector(tmp_path / "in.jsonl", tmp_path / "d", tmp_path / "out.jsonl")["flagged"] >= 18
    with pytest.raises(UserError, match="requires 99 negative rows"):
        run_detector(tmp_path / "in.jsonl", tmp_path / "d", tmp_path / "out.jsonl", fpr=0.01)


def test_fit_saves_chance_level_detector_only_with_force(tiny_model, tmp_path):
    rows = [row | {"hallucinated": Random(index).random() < 0.5} for index, row in enumerate(build_labeled_rows(40))]
    command = [
        "detect",
        "fit",
        str(write_jsonl(tmp_path / "in.jsonl", rows)),
        "--model",
        tiny_model,
        "--method",
        "probe",
    ]
    command += ["--out", str(tmp_path / "d"), "--kind", "topic"]
    result = CliRunner().invoke(app, command)
    assert "no better than chance" in str(result.exception)
    assert "log_probability" in result.stdout
    assert not (tmp_path / "d" / "detector.json").exists()
    assert not (tmp_path / "d" / "probe.json").exists()
    assert CliRunner().invoke(app, [*command, "--force"]).exit_code == 0
    expected_files = {path: path.read_bytes() for path in (tmp_path / "d").glob("*.json")}
    assert CliRunner().invoke(app, [*command, "--seed", "1"]).exit_code
    assert expected_files == {path: path.read_bytes() for path in expected_files}
    assert Detector.load(tmp_path / "d").metadata.kinds == ["even", "odd"]


def test_detect_commands_reject_invalid_input(detectors_directory, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(6))
    with pytest.raises(UserError, match="at most 3 and 3"):
        fit_detector(path, "unused", tmp_path / "d")
    with pytest.raises(UserError, match="no column 'rude'"):
        fit_detector(path, "unused", tmp_path / "d", FitSettings(label="rude"))
    with pytest.raises(UserError, match="neither that model"):
        run_detector(
            path, detectors_directory / "probe", tmp_path / "out.jsonl", model=save_model(tmp_path / "other", seed=1)
        )
    with pytest.raises(UserError, match="holds no detector"):
        Detector.load(tmp_path)
    (tmp_path / "detector.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        Detector.load(tmp_path)
    (tmp_path / "summary.json").write_text('{"holdout": {}}')
    with pytest.raises(UserError, match="another command"):
        fit_detector(path, "unused", tmp_path)
    result = CliRunner().invoke(app, ["detect", "fit", str(path), "--model", "x", "--out", "x", "--method", "best"])
    assert str(result.exception).startswith("--method: Input should be 'auto'")
