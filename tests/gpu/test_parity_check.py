"""The parity check on a CUDA device, where it also covers graph replay."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlmech.backends import select_backend
from rlmech.backends.diagnostics import diagnose_model
from rlmech.backends.parity import run_parity_check
from rlmech.backends.small_models import ModelSpec
from rlmech.compat.patching import override_attribute
from rlmech.generation.cuda_graphs import CapturedGraph
from rlmech.generation.kv_cache import DecodeBatch
from tests.helpers.engine_runs import PROMPTS
from tests.helpers.tiny_models import FAMILIES, build_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RLMECH_CACHE_DIR", str(tmp_path))


def list_failures(model, **options):
    results = run_parity_check(ModelSpec.from_model(model, **options), stop_at_failure=False)
    return [result.describe_failure() for result in results if not result.passed]


@DTYPES
@pytest.mark.parametrize("family", FAMILIES)
def test_select_backend_on_gpu_matches_cpu(family, dtype):
    model = build_model(family).to(dtype)
    assert select_backend(model, device=torch.device("cuda")) == select_backend(model)


@DTYPES
def test_parity_check_passes_with_adapter_and_autocast(dtype):
    model = get_peft_model(build_model().to("cuda", dtype), LoraConfig(target_modules="all-linear"))
    assert list_failures(model, autocast_dtype=torch.bfloat16) == []


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_parity_check_passes_with_quantization(option):
    pytest.importorskip("bitsandbytes")
    model = get_peft_model(build_model(hidden_size=64).to("cuda", torch.bfloat16), LoraConfig())
    model.config.quantization_config = {"quant_method": "bitsandbytes", option: True}
    assert list_failures(model) == []


def test_parity_check_passes_with_tf32_and_restores_state():
    model = build_model().cuda()
    random_state = torch.cuda.get_rng_state()

    with override_attribute(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        assert list_failures(model) == []
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@DTYPES
def test_select_backend_falls_back_on_stale_graph_input(dtype, monkeypatch, capsys):
    replay = CapturedGraph.__call__
    monkeypatch.setattr(CapturedGraph, "__call__", lambda self, _: replay(self, self._input))

    assert select_backend(build_model().to("cuda", dtype)) == "transformers"
    assert "CUDA graph replay" in capsys.readouterr().err


def test_device_stays_usable_after_failed_graph_capture(monkeypatch):
    model = build_model().cuda()
    compute_attention = DecodeBatch.compute_attention

    def compute_with_host_synchronization(self, *inputs):
        self.positions.max().item()
        return compute_attention(self, *inputs)

    with monkeypatch.context() as patch:
        patch.setattr(DecodeBatch, "compute_attention", compute_with_host_synchronization)
        assert select_backend(model) == "transformers"

    ids = torch.tensor(PROMPTS[:1]).cuda()
    assert model.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=True).size(1) == ids.size(1) + 4


def test_diagnose_model_measures_both_backends(tiny_model):
    result = diagnose_model(tiny_model)

    assert "CUDA graph replay" in [check["name"] for check in result["checks"] if check["passed"]]
    assert [list(speeds) for speeds in result["tokens_per_second"].values()] == [["generation", "scoring"]] * 2
