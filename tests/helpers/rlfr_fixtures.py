"""Fixtures for the toy fact model and the RLFR runs on it."""

import shutil

import pytest


@pytest.fixture(scope="session")
def toy_fact_model(tmp_path_factory):
    """A directory with `facts.jsonl` and `model/`."""
    from tests.helpers.toy_fact_model import build_toy_fact_model

    return build_toy_fact_model(tmp_path_factory.mktemp("toy-fact-model"))


@pytest.fixture(scope="session")
def completed_rlfr_directory(toy_fact_model, tmp_path_factory):
    """The directory of a complete run. Copy it before modifying it."""
    from tests.helpers.toy_fact_model import run_quickstart

    output_directory = tmp_path_factory.mktemp("rlfr") / "run"
    run_quickstart(toy_fact_model, output_directory)
    return output_directory


@pytest.fixture
def untrained_directory(completed_rlfr_directory, tmp_path):
    """A copy of the complete run without the outputs of the train and eval stages."""
    return shutil.copytree(completed_rlfr_directory, tmp_path / "run", ignore=shutil.ignore_patterns("train", "eval"))
