"""Recovery of an RLFR run directory after a rename, a failed write or file corruption."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.errors import UserError
from rlmech.generation.request import SamplingParams
from rlmech.probes import Probe
from rlmech.rlfr.generate import generate
from rlmech.rlfr.pipeline import run_rlfr
from rlmech.rlfr.probes import ProbeSet
from rlmech.rlfr.stages.cache import read_rows
from tests.helpers.toy_fact_model import build_rlfr_overrides, get_stage_mtimes, run_quickstart


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def renamed_directory(completed_rlfr_directory, tmp_path):
    return shutil.copytree(completed_rlfr_directory, tmp_path / "renamed")


def test_renamed_run_resumes_evaluates_and_generates(toy_fact_model, renamed_directory):
    before = get_stage_mtimes(renamed_directory)

    summary = run_quickstart(toy_fact_model, renamed_directory, "trainer.max_steps=3")

    repeated = {name for name, mtime in get_stage_mtimes(renamed_directory).items() if mtime != before[name]}
    assert "eval-trained.json" in repeated
    assert all(name.startswith("eval-") for name in repeated)
    assert "reduction" in summary
    assert [row["step"] for row in read_rows(renamed_directory / "train/metrics.jsonl")] == [1, 2, 3]
    assert generate(str(renamed_directory), "State the tree of Bara.", renamed_directory, dtype="float32")["response"]


def test_probe_set_is_unchanged_after_disk_full_error_on_last_probe(toy_fact_model, untrained_directory, monkeypatch):
    before = read_files(untrained_directory / "probes") | read_files(untrained_directory / "stages")
    save = Probe.save

    def save_until_retraction(probe, directory):
        if directory.name == "retraction":
            raise OSError(errno.ENOSPC, "No space left on device")
        save(probe, directory)

    monkeypatch.setattr(Probe, "save", save_until_retraction)
    monkeypatch.setattr("rlmech.rlfr.stages.fitting.fit_probe", lambda metadata, *_: Probe(metadata))
    with pytest.raises(UserError, match=r"disk|space"):
        run_quickstart(toy_fact_model, untrained_directory, "rlfr.probes.size=8", stage="fit")

    assert read_files(untrained_directory / "probes") | read_files(untrained_directory / "stages") == before
    assert ProbeSet(untrained_directory).classifier.metadata.size == 16


def test_warmup_adapter_is_unchanged_after_failed_replacement(toy_fact_model, untrained_directory, monkeypatch):
    before = read_files(untrained_directory / "warmup") | read_files(untrained_directory / "stages")

    def fail_to_save(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", fail_to_save)
    with pytest.raises(UserError, match=r"disk|space"):
        run_quickstart(toy_fact_model, untrained_directory, "rlfr.warmup.steps=1", stage="label")

    assert read_files(untrained_directory / "warmup") | read_files(untrained_directory / "stages") == before


@pytest.mark.parametrize(
    "name",
    [
        "stages/claims.json",
        "labels/responses.jsonl",
        "labels/interventions.jsonl",
        "warmup/adapter_config.json",
        "warmup/adapter_model.safetensors",
        "probes/classification/probe.json",
        "probes/retraction/weights.safetensors",
        "eval/base.jsonl",
    ],
)
def test_run_reports_path_of_truncated_file(toy_fact_model, renamed_directory, name):
    path = renamed_directory / name
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"\n") + 1] if path.suffix == ".jsonl" else content[: len(content) // 2])

    with pytest.raises(UserError, match=name):
        run_quickstart(toy_fact_model, renamed_directory, stage="eval")


def test_generate_reports_path_of_truncated_manifest(renamed_directory):
    (renamed_directory / "probes/monitor.json").write_text("{")

    with pytest.raises(UserError, match=r"monitor\.json is damaged"):
        generate(str(renamed_directory), "State.", renamed_directory)


def test_run_rebuilds_a_truncated_summary(toy_fact_model, renamed_directory):
    path = renamed_directory / "summary.json"
    expected = json.loads(path.read_text())
    path.write_text("{")

    run_quickstart(toy_fact_model, renamed_directory, stage="eval")

    assert json.loads(path.read_text()) == expected


def test_format_1_run_in_inherited_directory_is_not_restarted(toy_fact_model, renamed_directory, monkeypatch):
    for path in renamed_directory.glob("stages/*.json"):
        path.write_text(
            json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "kind"})
        )
    monkeypatch.chdir(renamed_directory.parent)
    Path("parent.yaml").write_text("extends: rlfr-quickstart\ntrainer: {output_dir: renamed}")
    Path("child.yaml").write_text("extends: parent.yaml")
    settings = [setting for setting in build_rlfr_overrides(toy_fact_model, None) if "output_dir" not in setting]

    with pytest.raises(UserError, match="renamed holds a run with these settings"):
        run_rlfr(load_rlfr_config("child.yaml", settings), "eval")
    with pytest.raises(UserError, match="runs/child has no trained policy"):
        run_rlfr(load_rlfr_config("child.yaml", [*settings, "trainer.learning_rate=0.1"]), "eval")


def test_truncation_warning_includes_the_interventions_setting(toy_fact_model, untrained_directory, monkeypatch, capfd):
    monkeypatch.setattr(
        "rlmech.training.generation.SamplingParams", lambda _, *args, **options: SamplingParams(4, *args, **options)
    )

    run_quickstart(toy_fact_model, untrained_directory, "trainer.max_steps=1", stage="train")

    assert "`rlfr.interventions.max_tokens`" in capfd.readouterr().err
