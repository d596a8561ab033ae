"""Synthetic labeled responses, and detectors that are fitted on them."""

import json
from random import Random

import pytest

from rlmech.config.detection import FitSettings
from rlmech.detection import fit_detector
from rlmech.statistics import bootstrap

TEST_RESAMPLE_COUNT = 50


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def build_labeled_rows(count, seed=0):
    """Build two responses per prompt. The positive one has an uppercase second step, and the same expected length."""
    rng = Random(seed)
    rows = []
    for index in range(count):
        is_positive = bool(index % 2)
        steps = ["".join(rng.choices("cdefg", k=rng.randint(4, 8))) + "." for _ in range(3)]
        if is_positive:
            steps[1] = steps[1].upper()
        rows.append(
            {
                "prompt": f"Q{seed}-{index // 2}",
                "response": "\n\n".join(steps),
                "hallucinated": is_positive,
                "topic": "even" if index % 4 < 2 else "odd",
            }
        )
    return rows


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", TEST_RESAMPLE_COUNT)


@pytest.fixture(scope="session")
def detectors_directory(tiny_model, tmp_path_factory):
    """A directory with `labeled.jsonl`, and for each method a detector that is fitted on it."""
    directory = tmp_path_factory.mktemp("detectors")
    path = write_jsonl(directory / "labeled.jsonl", build_labeled_rows(100))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", TEST_RESAMPLE_COUNT)
        for method in ("auto", "probe", "halluprune", "rhd"):
            fit_detector(path, tiny_model, directory / method, FitSettings(method=method, force=True))
    return directory
