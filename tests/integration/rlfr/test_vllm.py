"""RLFR training with a fake vLLM engine."""

from unittest.mock import patch

import pytest

from rlmech.config.rlfr_loader import load_rlfr_config
from rlmech.models.loading import load_model
from rlmech.rlfr.pipeline import run_rlfr
from tests.helpers.fake_vllm import patch_vllm
from tests.helpers.run_factory import read_jsonl
from tests.helpers.toy_fact_model import build_rlfr_overrides


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_training_generates_responses_and_interventions_with_vllm(toy_fact_model, untrained_directory, mode):
    arguments = [
        *build_rlfr_overrides(toy_fact_model, untrained_directory),
        "trainer.use_vllm=true",
        f"trainer.vllm_mode={mode}",
        "trainer.max_steps=1",
    ]
    config = load_rlfr_config("rlfr-quickstart", [*arguments, "rlfr.reward={declared: [], balanced: false}"])
    with patch_vllm(load_model(config.model, "float32")[0]) as engine, patch("rlmech.runs.resolution.require_extra"):
        run_rlfr(config, "train")
    stages = [(stage.max_tokens, stage.temperature) for stage in (config.rlfr.responses, config.rlfr.interventions)]
    assert engine.requests == [stages[0]] * 2 + [stages[1]] * 8
    assert read_jsonl(untrained_directory / "train/metrics.jsonl")[0]["sampling/sampling_logp_difference/max"] < 1e-3
