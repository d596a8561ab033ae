import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from rlmech.errors import UserError
from rlmech.models.base_model import describe_model, find_run_revision, get_revision
from rlmech.models.fingerprint import get_lineage, hash_parameters
from rlmech.models.loading import load_base_model, load_model, read_model_config
from rlmech.models.metadata import read_generation_settings
from rlmech.storage.checkpoints import hash_weight_files
from tests.helpers.tiny_models import VOCAB_SIZE, build_model, build_tokenizer, save_model

OLD_COMMIT, NEW_COMMIT, ADAPTER_COMMIT = "a" * 40, "b" * 40, "c" * 40
BASE = "org/base"


class FakeHubCache:
    """A Hugging Face cache directory, which replaces the hub in offline mode."""

    def __init__(self, directory):
        self.directory = directory

    def get_snapshot(self, name, commit):
        return self.directory / f"models--{name.replace('/', '--')}" / "snapshots" / commit

    def set_reference(self, name, commit, reference="main"):
        path = self.get_snapshot(name, commit).parent.parent / "refs" / reference
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(commit)

    def publish_base(self, commit):
        """Save the base model. `NEW_COMMIT` differs in one small tensor, which `sample_parameters` misses."""
        model = build_model()
        model.model.norm.weight.data += 0.01 * (commit == NEW_COMMIT)
        for component in (model, build_tokenizer()):
            component.save_pretrained(self.get_snapshot(BASE, commit))
        self.set_reference(BASE, commit)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cache = FakeHubCache(tmp_path / "hub")
    cache.publish_base(OLD_COMMIT)
    return cache


def save_run(directory, base, run_format=2, trainer=None, **init_kwargs):
    """Store a run with a random adapter as `run_format` does, and return the policy."""
    model = load_model(base, "float32", **init_kwargs)[0]
    provenance = {
        "format": run_format,
        "base_model": base,
        "dtype": "float32",
        "model_fingerprint": hash_parameters(model),
    }
    provenance |= {"revision": get_revision(model)} if run_format > 1 else {}
    if not isinstance(model, PeftModel):
        model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))
    model.active_peft_config.revision = None
    model.save_pretrained(directory / "final", save_embedding_layers=False)
    if run_format > 1:
        describe_model(model, {"enable_thinking": False}, ["Question:"]).save(directory / "final")
    marker = {"format": run_format, "step": 1, "base": hash_weight_files(Path(base)), "lineage": get_lineage(model)}
    (directory / "final" / "rlmech.json").write_text(json.dumps(marker))
    config = {"trainer": {"model_init_kwargs": init_kwargs, **(trainer or {})}, "provenance": provenance}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return model


def assert_loads_as(name, expected_model, **kwargs):
    ids = torch.tensor([[5, 6, 7, expected_model.config.vocab_size - 1]])
    assert torch.equal(load_model(str(name), "float32", **kwargs)[0](ids).logits, expected_model.eval()(ids).logits)


@pytest.mark.parametrize("run_format", [1, 2])
@pytest.mark.parametrize("init_kwargs", [{}, {"revision": "v1", "rms_norm_eps": 0.1}])
def test_run_loads_its_base_commit_after_main_moved(hub, tmp_path, run_format, init_kwargs):
    hub.set_reference(BASE, OLD_COMMIT, "v1")
    policy = save_run(tmp_path / "run", BASE, run_format, **init_kwargs)
    hub.publish_base(NEW_COMMIT)

    assert_loads_as(tmp_path / "run", policy)
    assert find_run_revision(tmp_path / "run", BASE, init_kwargs) == OLD_COMMIT
    base = load_base_model(tmp_path / "run", "bfloat16")[0]
    assert (get_revision(base), base.config.rms_norm_eps) == (OLD_COMMIT, policy.config.rms_norm_eps)
    adapter_config = json.loads((tmp_path / "run/final/adapter_config.json").read_text())
    assert adapter_config["revision"] == (OLD_COMMIT if run_format > 1 else None)


def test_format_1_run_from_an_adapter_loads_its_base_commit(hub, tmp_path):
    save_run(tmp_path / "first", BASE, 1)
    shutil.copytree(tmp_path / "first/final", tmp_path / "warmup", ignore=shutil.ignore_patterns("rlmech.json"))
    policy = save_run(tmp_path / "run", str(tmp_path / "warmup"), 1)
    hub.publish_base(NEW_COMMIT)

    assert_loads_as(tmp_path / "run", policy)


@pytest.mark.parametrize("run_format", [1, 2])
def test_run_rejects_changed_hub_weights(hub, tmp_path, run_format):
    save_run(tmp_path / "run", BASE, run_format)
    hub.publish_base(NEW_COMMIT)
    shutil.copytree(hub.get_snapshot(BASE, NEW_COMMIT), hub.get_snapshot(BASE, OLD_COMMIT), dirs_exist_ok=True)

    with pytest.raises(UserError, match="have changed since"):
        load_model(str(tmp_path / "run"), "bfloat16")


def test_hub_adapter_revision_is_not_applied_to_its_base(hub, tmp_path):
    policy = save_run(tmp_path / "run", BASE, rms_norm_eps=0.1)
    shutil.copytree(tmp_path / "run/final", hub.get_snapshot("org/adapter", ADAPTER_COMMIT))
    hub.set_reference("org/adapter", ADAPTER_COMMIT, "step-1")
    hub.publish_base(NEW_COMMIT)
    (hub.get_snapshot(BASE, OLD_COMMIT) / "consolidated.safetensors").write_text("another program's download")

    assert_loads_as("org/adapter", policy, revision="step-1")


@pytest.mark.parametrize("run_format", [1, 2])
def test_run_restores_quantization_but_not_kernels_or_token(tmp_path, monkeypatch, run_format):
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    base = save_model(tmp_path / "base")
    from_pretrained = AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name, **_: from_pretrained(name))
    save_run(tmp_path / "run", base, run_format, quantization_config=quantization, token="DUMMY", use_kernels=True)

    assert read_model_config(str(tmp_path / "run")).base_kwargs == {
        "quantization_config": quantization,
        "revision": None,
    }
    assert not any("DUMMY" in path.read_text() for path in (tmp_path / "run/final").glob("*.json"))


@pytest.mark.parametrize("run_format", [1, 2])
def test_run_resolves_base_model_after_project_directory_moves(tmp_path, run_format):
    policy = save_run(tmp_path / "old/runs/a", save_model(tmp_path / "old/models/base"), run_format)
    (tmp_path / "old").rename(tmp_path / "new")

    assert_loads_as(tmp_path / "new/runs/a", policy)
    assert load_base_model(tmp_path / "new/runs/a")[0].name_or_path == str(tmp_path / "new/models/base")
    save_model(tmp_path / "old/models/base", seed=1)
    assert_loads_as(tmp_path / "new/runs/a", policy)
    shutil.rmtree(tmp_path / "new/models")
    for load in (load_model, load_base_model):
        with pytest.raises(UserError, match="have changed since"):
            load(tmp_path / "new/runs/a")
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(UserError, match="no longer in"):
        load_model(str(tmp_path / "new/runs/a"))


@pytest.mark.parametrize("run_format", [1, 2])
def test_read_generation_settings_returns_the_run_settings(tmp_path, run_format):
    trainer = {"chat_template_kwargs": {"enable_thinking": False}, "generation_kwargs": {"stop_strings": "Question:"}}
    base = save_model(tmp_path / "base")
    save_run(tmp_path / "run", base, run_format, trainer)

    for name in (tmp_path / "run", tmp_path / "run/final"):
        assert read_generation_settings(name) == ({"enable_thinking": False}, ["Question:"])
    assert read_generation_settings(base) == read_generation_settings("org/served") == ({}, [])


@pytest.mark.filterwarnings("ignore:.*embedding", "ignore:.*unexpected adapter keys")  # PEFT saves some twice
@pytest.mark.parametrize(
    ("size", "tied", "lora_options"),
    [
        (VOCAB_SIZE + 2, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (320, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (320, False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (320, False, {"trainable_token_indices": [VOCAB_SIZE, VOCAB_SIZE + 1]}),
        (VOCAB_SIZE + 2, True, {"trainable_token_indices": [VOCAB_SIZE, VOCAB_SIZE + 1]}),
        (VOCAB_SIZE - 4, False, {}),
    ],
)
def test_adapter_loads_with_a_resized_vocabulary(tmp_path, size, tied, lora_options):
    model, tokenizer = load_model(save_model(tmp_path / "base", tie_word_embeddings=tied), "float32")
    tokenizer.add_tokens(["<plan>", "</plan>"])
    model.resize_token_embeddings(size, mean_resizing=False)
    policy = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **lora_options))
    for parameter in policy.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    for component in (policy, tokenizer):
        component.save_pretrained(tmp_path / "adapter")

    assert_loads_as(tmp_path / "adapter", policy)


def test_adapter_without_saved_embeddings_loads_deterministically(tmp_path):
    model, tokenizer = load_model(save_model(tmp_path / "base"), "float32")
    tokenizer.add_tokens(["<plan>", "</plan>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    policy = get_peft_model(model, LoraConfig(r=2, trainable_token_indices=[VOCAB_SIZE]))
    policy.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")

    first, second = (load_model(str(tmp_path / "adapter"), "float32")[0] for _ in range(2))

    assert first.config.vocab_size == len(tokenizer) and hash_parameters(first) == hash_parameters(second)
    ids = torch.tensor([[5, VOCAB_SIZE]])
    torch.testing.assert_close(first(ids).logits[..., :VOCAB_SIZE], policy(ids).logits[..., :VOCAB_SIZE])


def test_adapter_loads_on_the_device_of_its_base(tmp_path, monkeypatch):
    policy = save_run(tmp_path / "run", save_model(tmp_path / "base"))
    for module in ("peft.peft_model", "peft.utils.save_and_load"):
        monkeypatch.setattr(f"{module}.infer_device", lambda: "cuda:99")

    assert_loads_as(tmp_path / "run", policy)
