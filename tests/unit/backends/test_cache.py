"""The parity check's cache on disk."""

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from rlmech.backends import cache, select_backend, selection
from rlmech.backends.parity import CheckResult
from tests.helpers.tiny_models import build_model


@pytest.fixture
def check_runs(tmp_path, monkeypatch):
    """The spec of each uncached check. The check itself is replaced by one that passes unless the model is Mistral."""
    specs = []

    def run_parity_check(spec):
        specs.append(spec)
        error = float(spec.config.model_type == "mistral")
        return [CheckResult(name="forward pass", precision="float32", error=error, tolerance=0.5)]

    monkeypatch.setenv("RLMECH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "run_parity_check", run_parity_check)
    return specs


@pytest.mark.parametrize(("family", "expected"), [("llama", "packed"), ("mistral", "transformers")])
def test_cache_is_reused_for_other_weights_and_path(check_runs, family, expected):
    other_model = build_model(family, seed=1)
    other_model.config.name_or_path = "other/name"
    assert select_backend(build_model(family)) == select_backend(other_model) == expected
    assert len(check_runs) == 1


def test_cache_key_includes_every_input_of_the_check(check_runs, monkeypatch):
    quantized_model = build_model()
    quantized_model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    adapter_configs = [LoraConfig(), LoraConfig(use_dora=True), IA3Config()]
    models = [build_model(), build_model(rms_norm_eps=0.1), build_model().bfloat16(), quantized_model]
    models += [get_peft_model(build_model(), config) for config in adapter_configs]
    for model in models:
        select_backend(model)
    select_backend(models[0], autocast_dtype=torch.bfloat16)
    select_backend(models[0], device=torch.device("meta"))
    for name in ("get_versions", "_hash_package_source"):
        monkeypatch.setattr(cache, name, lambda: "changed")
        select_backend(models[0])
    assert len(check_runs) == len(models) + 4


@pytest.mark.parametrize("text", ["", "[]", '[{"name": "forward', '[{"error": 0}]', "null"])
def test_cache_replaces_invalid_entry(check_runs, tmp_path, text):
    select_backend(build_model("mistral"))
    (path,) = (tmp_path / "cache" / "parity").iterdir()
    valid_text = path.read_text()
    path.write_text(text)
    assert select_backend(build_model("mistral")) == "transformers"
    assert (len(check_runs), path.read_text()) == (2, valid_text)


def test_cache_is_skipped_if_directory_is_not_writable(check_runs, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert select_backend(build_model()) == select_backend(build_model()) == "packed"
    assert (len(check_runs), capsys.readouterr().err) == (2, "")
