"""RLFR on the `transformers` backend."""

import pytest

from rlmech.rlfr.generate import generate
from rlmech.rlfr.stages.cache import read_rows
from tests.helpers.toy_fact_model import get_stage_mtimes, run_quickstart

SMALL_RUN = [
    "rlfr.probes.intervened_claims=100",
    "rlfr.test={controls: false, flagged_claims: 2, best_of: [1], word_problems: 1}",
    "trainer.max_steps=1",
]


def test_every_stage_runs_on_transformers(toy_fact_model, completed_rlfr_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("rlmech.generation.factory.GenerationEngine", lambda *_: pytest.fail("used the packed engine"))
    directory = tmp_path / "run"
    run_quickstart(toy_fact_model, directory, "backend=transformers", *SMALL_RUN)
    result = generate(str(directory), "State the colour of Bara.", directory, dtype="float32", backend="transformers")

    assert read_rows(directory / "labels/responses.jsonl") == read_rows(
        completed_rlfr_directory / "labels/responses.jsonl"
    )
    assert any(flag["action"] for row in read_rows(directory / "eval/monitored.jsonl") for flag in row["flags"])
    assert "Bara" in result["response"]


def test_completed_stages_are_reused_on_another_backend(toy_fact_model, untrained_directory):
    mtimes = get_stage_mtimes(untrained_directory)
    run_quickstart(toy_fact_model, untrained_directory, "backend=transformers", stage="fit")

    assert get_stage_mtimes(untrained_directory) == mtimes
