import errno
import shutil
from pathlib import Path

import pytest

from rlmech.config.detection import FitSettings, PruneSettings, ScoreSettings
from rlmech.detection import Detector, fit_detector, prune_file, run_detector, score_file
from rlmech.errors import UserError
from rlmech.models.metadata import ModelMetadata
from rlmech.probes import Probe
from rlmech.storage.locks import lock_directory, lock_output_file
from tests.helpers.labeled_rows import build_labeled_rows, read_jsonl, write_jsonl


@pytest.fixture
def rows_path(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", build_labeled_rows(4))


@pytest.fixture
def detector_directory(detectors_directory, tmp_path):
    return shutil.copytree(detectors_directory / "probe", tmp_path / "detector")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_fit_preserves_existing_detector_on_full_disk(detectors_directory, detector_directory, tiny_model, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = read_files(detector_directory)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)

    with pytest.raises(OSError, match="No space"):
        settings = FitSettings(method="probe", force=True, seed=1)  # its features are in the copied cache
        fit_detector(detectors_directory / "labeled.jsonl", tiny_model, detector_directory, settings)

    assert read_files(detector_directory) == expected


@pytest.mark.parametrize("name", ["detector.json", "detector.safetensors", "probe.json", "weights.safetensors"])
def test_load_error_names_truncated_file(detector_directory, name):
    path = detector_directory / name
    path.write_bytes(path.read_bytes()[:-20])

    with pytest.raises(UserError, match=f"{name} is damaged"):
        (Detector if name.startswith("detector") else Probe).load(detector_directory)


def test_commands_reject_output_that_overwrites_model_or_detector(rows_path, detector_directory, tiny_model):
    for name in ("config.json", "tokenizer.json", "adapter_config.json"):
        with pytest.raises(UserError, match="belongs to the model"):
            score_file(rows_path, tiny_model, Path(tiny_model, name))
    for name in ("detector.json", "probe.json", "summary.json"):
        with pytest.raises(UserError, match="belongs to the detector"):
            run_detector(rows_path, detector_directory, detector_directory / name)
    with pytest.raises(UserError, match="another command"):
        prune_file(rows_path, [detector_directory], Path(tiny_model))


def test_commands_reject_locked_output(rows_path, detector_directory, tiny_model, tmp_path):
    with lock_output_file(tmp_path / "out.jsonl"), pytest.raises(UserError, match="Another process"):
        score_file(rows_path, tiny_model, tmp_path / "out.jsonl")
    with lock_directory(tmp_path / "pruned"), pytest.raises(UserError, match="Another process"):
        prune_file(rows_path, [detector_directory], tmp_path / "pruned")


def test_score_removes_stale_temporary_files(rows_path, tiny_model, tmp_path):
    (tmp_path / "out.jsonl.cache/0").mkdir(parents=True)
    for name in (".out.jsonl.99.tmp", "out.jsonl.cache/0/.1.safetensors.99.tmp"):
        (tmp_path / name).touch()

    score_file(rows_path, tiny_model, tmp_path / "out.jsonl")

    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("output_format", ["rows", "sft"])
def test_prune_writes_unscored_row_to_separate_file(detector_directory, tmp_path, output_format):
    path = write_jsonl(tmp_path / "rows.jsonl", [*build_labeled_rows(4), {"prompt": "Long?", "response": "c" * 600}])

    summary = prune_file(path, [detector_directory], tmp_path / "out", PruneSettings(format=output_format))

    (row,) = read_jsonl(tmp_path / "out/unscored.jsonl")
    assert row["prompt"] == "Long?"
    assert "tokens" in row["prune_note"]
    assert len(read_jsonl(tmp_path / "out/kept.jsonl") + read_jsonl(tmp_path / "out/removed.jsonl")) == 4
    assert (summary["rows"], summary["kept"] + summary["removed"], summary["unscored"]) == (5, 4, 1)


def test_chat_template_kwargs_are_applied_and_stored(detectors_directory, tiny_model, rows_path, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    template_path = model / "chat_template.jinja"
    template_path.write_text("{{ greeting }}" + template_path.read_text())
    arguments = {"greeting": "Hello there. "}
    score_file(rows_path, str(model), tmp_path / "plain.jsonl")
    score_file(rows_path, str(model), tmp_path / "given.jsonl", ScoreSettings(chat_template_kwargs=arguments))
    ModelMetadata(chat_template_kwargs=arguments).save(model)
    score_file(rows_path, str(model), tmp_path / "trained.jsonl")

    assert (
        read_jsonl(tmp_path / "trained.jsonl")
        == read_jsonl(tmp_path / "given.jsonl")
        != read_jsonl(tmp_path / "plain.jsonl")
    )

    settings = FitSettings(method="probe", force=True, limit=40)
    fit_detector(detectors_directory / "labeled.jsonl", str(model), tmp_path / "fitted", settings)
    assert Detector.load(tmp_path / "fitted").metadata.chat_template_kwargs == arguments
