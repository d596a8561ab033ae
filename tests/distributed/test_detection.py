import json

import pytest

from rlmech.detection import PruneSettings, cache, prune_file, score_file
from rlmech.distributed.context import DistributedContext
from tests.helpers.labeled_rows import build_labeled_rows, read_jsonl, write_jsonl
from tests.helpers.launcher import launch_ranks


def score_and_prune(path, model, detector_directory, output_directory):
    """Run both commands on one rank, with chunks small enough for each rank to get some. Return the world size."""
    cache.MAX_CHUNK_ROWS = 2
    score_file(path, model, output_directory / "two_ranks.jsonl")
    prune_file(path, [detector_directory], output_directory, PruneSettings(verify=1))
    return DistributedContext.from_launcher().world_size


def test_score_on_two_ranks_matches_single_rank(tiny_model, detectors_directory, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", build_labeled_rows(10, seed=1))

    world_sizes = launch_ranks("ddp", score_and_prune, path, tiny_model, detectors_directory / "probe", tmp_path)
    score_file(path, tiny_model, tmp_path / "one_rank.jsonl")

    assert world_sizes == [2, 2]
    expected_rows = read_jsonl(tmp_path / "one_rank.jsonl")
    for expected, actual in zip(expected_rows, read_jsonl(tmp_path / "two_ranks.jsonl"), strict=True):
        assert actual["step_scores"] == pytest.approx(expected["step_scores"], rel=1e-4)
    assert json.loads((tmp_path / "summary.json").read_text())["rows"] == 10
