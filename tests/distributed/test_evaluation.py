from unittest.mock import patch

import pytest

from rlmech.errors import UserError
from rlmech.evaluation import EvalSettings, evaluate
from rlmech.evaluation.backends import LocalBackend
from tests.helpers.launcher import launch_ranks
from tests.helpers.mock_server import read_jsonl


def evaluate_and_count_requests(model, settings, output_directory):
    with patch.object(LocalBackend, "generate", autospec=True, side_effect=LocalBackend.generate) as generate:
        summary = evaluate(model, settings, output_directory)
    with pytest.raises(UserError, match="a different evaluation"):  # the error is raised on every rank
        evaluate(model, settings.model_copy(update={"seed": 1}), output_directory)
    return len(generate.call_args.args[2]), summary["custom"]["problems"]


def test_two_rank_samples_match_single_rank_samples(tiny_model, number_problems_path, tmp_path):
    settings = EvalSettings(
        benchmarks="custom",
        data=number_problems_path,
        limit=29,
        samples=1,
        max_tokens=6,
        instruction="",
        dtype="float32",
    )
    evaluate(tiny_model, settings, tmp_path / "one")
    assert launch_ranks("ddp", evaluate_and_count_requests, tiny_model, settings, tmp_path / "two") == [
        (15, 29),
        (14, 29),
    ]
    assert read_jsonl(tmp_path / "two/samples.jsonl") == read_jsonl(tmp_path / "one/samples.jsonl")
