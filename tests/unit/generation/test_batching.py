"""The batching check does not depend on the process-wide settings of a training run."""

import pytest
import torch
from transformers.integrations import deepspeed as integration

from rlmech.compat.patching import override_attribute
from rlmech.generation import batching
from rlmech.models.runner import ModelRunner
from tests.helpers.tiny_models import build_model


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(batching, "_support_cache", {})


def test_get_batching_support_disables_tf32_and_restores_it(monkeypatch):
    precisions = set()
    run_generate = batching.run_generate

    def record_precision(*args, **kwargs):
        precisions.add(torch.backends.cuda.matmul.fp32_precision)
        return run_generate(*args, **kwargs)

    monkeypatch.setattr(batching, "run_generate", record_precision)

    with override_attribute(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        assert batching.get_batching_support(ModelRunner(build_model())).max_padded_width == 512
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert precisions == {"ieee"}


def test_get_batching_support_does_not_shard_the_small_model_under_zero3(monkeypatch):
    """Gemma 3 builds its submodels with `from_config`, which is a collective under ZeRO-3."""

    class Zero3Config:
        def is_zero3(self):
            pytest.fail("the small model was built with ZeRO-3 enabled")

    runner = ModelRunner(build_model("gemma3"))
    monkeypatch.setattr(integration, "_hf_deepspeed_config_weak_ref", Zero3Config)

    assert batching.get_batching_support(runner).max_padded_width == 512
