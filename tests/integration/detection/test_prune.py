import json
import tracemalloc

import numpy as np
import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from typer.testing import CliRunner

from rlmech.cli import app
from rlmech.config.detection import PruneSettings
from rlmech.detection import prune_file
from rlmech.detection.features.extractor import FeatureExtractor
from rlmech.errors import UserError
from tests.helpers.labeled_rows import build_labeled_rows, read_jsonl, write_jsonl


def test_prune_partitions_input_rows(detectors_directory, tmp_path):
    rows = [*build_labeled_rows(40, seed=1), {"prompt": "Q", "response": "x" * 600}, {"prompt": "Q"}]
    path = write_jsonl(tmp_path / "in.jsonl", [row | {"id": index} for index, row in enumerate(rows)])
    detector_paths = [str(detectors_directory / method) for method in ("auto", "probe", "rhd")]
    result = CliRunner().invoke(
        app, ["prune", str(path), "--detector", *detector_paths, "--out", str(tmp_path), "--json"]
    )
    summary = json.loads(result.stdout)
    kept = read_jsonl(tmp_path / "kept.jsonl")
    removed = read_jsonl(tmp_path / "removed.jsonl")
    unscored = read_jsonl(tmp_path / "unscored.jsonl")
    for input_row, output_row in zip(
        read_jsonl(path), sorted(kept + removed + unscored, key=lambda row: row["id"]), strict=True
    ):
        assert input_row.items() <= output_row.items()
    assert sum(row["hallucinated"] for row in removed) >= 17
    assert sum(not row["hallucinated"] for row in removed) <= 3
    assert all("hallucinated with risk" in row["reason"] and row["risk_spans"] for row in removed)
    assert (summary["votes"], summary["removed"], summary["unscored"]) == (2, len(removed), 2)
    assert unscored[-1]["prune_note"] == "the response is missing"
    assert 0.5 < summary["expected_good_lost"] < 1.1
    assert [sum(bucket[key] for bucket in summary["by_length"]) for key in ("rows", "removed")] == [40, len(removed)]


def test_prune_reuses_cached_predictions_for_new_fpr(detectors_directory, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(20, seed=1))
    detector_directories = [detectors_directory / "halluprune"]
    default_summary = prune_file(path, detector_directories, tmp_path)
    monkeypatch.setattr(
        FeatureExtractor, "extract_features", lambda *_, **__: pytest.fail("recomputed cached features")
    )
    assert (
        prune_file(path, detector_directories, tmp_path, PruneSettings(fpr=0.6))["removed"] > default_summary["removed"]
    )
    spans = [span for row in read_jsonl(tmp_path / "removed.jsonl") for span in row["risk_spans"]]
    assert {"spike", "cascade"} & {span["label"] for span in spans}
    with pytest.raises(UserError, match="requires 99 negative rows in a detector's fit, not 50"):
        prune_file(path, detector_directories, tmp_path, PruneSettings(fpr=0.01))
    with pytest.raises(UserError, match="is the input"):
        prune_file(tmp_path / "kept.jsonl", detector_directories, tmp_path)


def test_prune_sft_output_loads_in_trl(detectors_directory, tiny_model, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [*build_labeled_rows(4, seed=1), {"prompt": "Q"}])
    summary = prune_file(path, [detectors_directory / "probe"], tmp_path, PruneSettings(format="sft", unscored="keep"))
    assert read_jsonl(tmp_path / "removed.jsonl")[-1]["reason"] == "the response is missing"
    rows = Dataset.from_json(str(tmp_path / "kept.jsonl"), cache_dir=str(tmp_path / "hf"))
    trainer = SFTTrainer(tiny_model, SFTConfig(str(tmp_path / "sft"), use_cpu=True, bf16=False), train_dataset=rows)
    assert len(trainer.train_dataset) == summary["kept"] == 5 - summary["removed"] > 0


def test_prune_keeps_flagged_row_if_most_samples_are_consistent(detectors_directory, tmp_path, monkeypatch):
    rows = [row for row in build_labeled_rows(8, seed=1) if row["hallucinated"]]
    monkeypatch.setattr("rlmech.detection.consistency.is_consistent", lambda prompt, *_: prompt == rows[1]["prompt"])
    settings = PruneSettings(fpr=0.5, verify=2)
    summary = prune_file(write_jsonl(tmp_path / "in.jsonl", rows), [detectors_directory / "probe"], tmp_path, settings)
    (kept,) = read_jsonl(tmp_path / "kept.jsonl")
    assert (summary["flagged"], summary["cleared"], summary["removed"]) == (4, 1, 3)
    assert (kept["prompt"], kept["prune_note"]) == (rows[1]["prompt"], "2 of 2 new samples agree with it")


def test_prune_peak_memory_is_independent_of_row_count(detectors_directory, tmp_path, monkeypatch):
    result = {
        "log_odds": np.array(9.0),
        "token_count": np.array(20),
        "top_family_index": np.array(0),
        "spans": np.array([[0, 1, 0]]),
    }
    monkeypatch.setattr(FeatureExtractor, "extract_features", lambda _, records, **__: [result] * len(records))
    peaks = []
    for count in (1050, 2100):  # both exceed the buffer of the reader
        path = write_jsonl(
            tmp_path / "in.jsonl", [{"prompt": f"{index}", "response": "x" * 999} for index in range(count)]
        )
        tracemalloc.start()
        assert prune_file(path, [detectors_directory / "probe"], tmp_path)["removed"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_prune_does_not_overwrite_user_files(detectors_directory, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(4))
    user_file = write_jsonl(tmp_path / "kept.jsonl", [{"user_column": 1}])
    with pytest.raises(UserError, match="not written by `prune`"):
        prune_file(path, [detectors_directory / "probe"], tmp_path)
    with pytest.raises(UserError, match="inside the input"):
        prune_file(tmp_path, [detectors_directory / "probe"], tmp_path / "pruned")
    assert read_jsonl(user_file) == [{"user_column": 1}]


def test_prune_rejects_model_changed_since_fit(detectors_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.detection.features.extractor.hash_parameters", lambda model: "trained further")
    with pytest.raises(UserError, match="has changed since the detector was fitted"):
        prune_file(
            write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(4)), [detectors_directory / "probe"], tmp_path / "out"
        )
