"""The logit lens against float64 on every architecture, its memory use, and its compilation."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch._inductor.exc import TritonMissing

from rlmech.models.compilation import compile_if
from rlmech.signals import Entropy, Hidden, LensDivergence, LogProb, compute_signals
from tests.helpers.signal_references import (
    TensorSizeTracker,
    build_random_rollout,
    compute_reference_divergence,
    compute_reference_log_probs,
)
from tests.helpers.tiny_models import ARCHITECTURES, build_model

LENS_PROGRAM = """
import torch
from rlmech.signals.lens import compute_divergences
arguments = torch.randn(3, 4, 5000), None, True
torch.testing.assert_close(compute_divergences(*arguments), compute_divergences.__wrapped__(*arguments))
"""


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_signals_match_float64_reference(architecture, is_compiled, monkeypatch):
    if is_compiled:
        monkeypatch.setattr("rlmech.signals.lens.MIN_COMPILED_VOCAB_SIZE", 0)
    monkeypatch.setattr("rlmech.models.attention.QUERY_CHUNK_SIZE", 16)
    monkeypatch.setattr("rlmech.signals.lens.get_logits_chunk_size", lambda weight: 80)
    model = build_model(architecture)
    reference_model = copy.deepcopy(model)
    rollouts = [build_random_rollout(7, 40), build_random_rollout(7, 3, seed=1), build_random_rollout(20, 9)]
    lens_signals = [LensDivergence((0, 2, 3)), LensDivergence((1, 2), "jsd")]

    all_values = compute_signals(model, rollouts, [*lens_signals, LogProb(0.7), Entropy(), Hidden(2)])

    for rollout, values in zip(rollouts, all_values, strict=True):
        for signal in lens_signals:
            expected_divergence = compute_reference_divergence(reference_model, rollout, signal)
            torch.testing.assert_close(values[signal].double(), expected_divergence, rtol=1e-4, atol=0)
        log_probs = compute_reference_log_probs(reference_model, rollout)
        expected_log_probs = (log_probs / 0.7).log_softmax(-1)[range(len(rollout.ids)), rollout.ids]
        torch.testing.assert_close(values[LogProb(0.7)], expected_log_probs.float(), rtol=1e-4, atol=1e-4)
        expected_entropy = -(log_probs.exp() * log_probs).sum(-1)
        torch.testing.assert_close(values[Entropy()], expected_entropy.float(), rtol=1e-4, atol=0)
        output = reference_model(torch.tensor([rollout.prompt_ids + rollout.ids]), output_hidden_states=True)
        expected_states = output.hidden_states[2][0, len(rollout.prompt_ids) :]
        torch.testing.assert_close(values[Hidden(2)], expected_states, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_compute_signals_never_materializes_full_logits_or_attention(architecture):
    model = build_model(architecture, vocab_size=4000, max_position_embeddings=8192)
    with TensorSizeTracker() as tracker:
        compute_signals(model, [build_random_rollout(5, 4000)], [LensDivergence(), LogProb()])
    assert 0 < tracker.max_numel < 4000 * 4000 / 3


def run_lens_program(cache_directory, **variables):
    """Run `LENS_PROGRAM` in a subprocess with these environment variables, and return its standard error."""
    environment = os.environ | variables | {"TORCHINDUCTOR_CACHE_DIR": str(cache_directory)}
    result = subprocess.run([sys.executable, "-c", LENS_PROGRAM], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_lens_runs_in_eager_mode_without_a_cxx_compiler(tmp_path):
    assert "uncompiled" in run_lens_program(tmp_path, CXX=str(tmp_path / "missing"))


def test_compile_if_runs_in_eager_mode_without_triton(monkeypatch):
    def raise_triton_missing(*_args, **_kwargs):
        raise TritonMissing(None)

    original_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: original_compile(function, backend=raise_triton_missing)
    )

    assert compile_if(when=lambda _: True)(lambda x: x * 2 + 1)(torch.ones(1)) == 3


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="this CPU has only one SIMD width")
def test_compiler_cache_is_valid_across_simd_widths(tmp_path):
    for capability in ("avx512", "avx2"):
        assert "uncompiled" not in run_lens_program(tmp_path, ATEN_CPU_CAPABILITY=capability)
