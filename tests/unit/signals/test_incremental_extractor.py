import pytest
import torch

from rlmech.models.backends import set_backend
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from rlmech.signals import Hidden, LogProb, compute_signals
from rlmech.signals.incremental import IncrementalSignalExtractor
from tests.helpers.tiny_models import ARCHITECTURES, build_model, build_tokenizer


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [*((name, "packed") for name in [*ARCHITECTURES, "gemma4_text", "gpt_oss"]), ("qwen3_5_text", "transformers")],
)
@pytest.mark.parametrize("signals", [[Hidden(1), Hidden(3)], [Hidden(2), LogProb()]])
def test_incremental_extractor_matches_full_forward_pass(architecture, backend, signals):
    model = build_model(architecture)
    set_backend(model, backend)
    sequences = [[5, 6, 7, *range(first, first + 37)] for first in (20, 90)]
    expected_values = compute_signals(
        model, [Rollout(ids[:4], ids[4:], build_tokenizer()) for ids in sequences], signals
    )
    extractor = IncrementalSignalExtractor(ModelRunner(model), signals)
    kv_caches = [extractor.compute_prefix_cache([ids[:4] for ids in sequences])] * 2
    for start, end in [(4, 9), (9, 10), (25, 40)]:
        signal_values, kv_caches = extractor.compute_signals([ids[:end] for ids in sequences], [start] * 2, kv_caches)
        for actual, expected in zip(signal_values, expected_values, strict=True):
            for signal in signals:
                torch.testing.assert_close(actual[signal], expected[signal][start - 4 : end - 4], atol=1e-4, rtol=1e-4)
